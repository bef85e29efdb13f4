"""A compiled penalty as a sum of summands, each of which takes the weights of its own levels.

cvxpy's canonical form spreads one summand, such as the norm of one group, over several rows and
cones. They are tied together by auxiliary variables, so the summands are the connected components
of the graph that joins each row, cone and quadratic form to its auxiliary variables.

A variable that the user declared joins nothing. If it serves one level it stands for that level,
and if it serves many, as a free centre does, it stands for none.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from pqr_cvx.arrays import Array, Indicators
from pqr_cvx.errors import PenaltyError
from pqr_cvx.model.program import Program
from pqr_cvx.solvers import cones
from pqr_cvx.solvers.canonicalize import algebra
from pqr_cvx.solvers.problem import Terms


class TermWeights(NamedTuple):
    """The weights that one term of a penalty puts on the entries of its block."""

    at: slice  # where the block lies in z
    levels: int
    values: Array  # by entry: the user's weights times the bootstrap's
    bootstrap: Array | None  # the bootstrap's alone, by level


def penalty_weights(program: Program) -> list[list[TermWeights]]:
    """For each term of the penalty, its weights on each block that has any."""
    found: list[list[TermWeights]] = []
    for part, (_, by_block) in zip(program.active, program.factored, strict=True):
        found.append([])
        for block in (block for block in program.blocks if block.name in by_block):
            values, shape = by_block[block.name], program.layout.shapes[block.name]
            is_valid = (
                values.shape in (shape, shape[:1]) and 0 <= values.min() <= values.max() < np.inf
            )
            if not is_valid:
                raise PenaltyError(
                    f"{part!r} needs a finite weight, zero or more, for each of the {shape[0]} "
                    "levels that it is on."
                )
            at = program.layout.slices[block.name]
            by_entry = _repeated(values.ravel("F"), at)
            found[-1].append(TermWeights(at, block.size, by_entry, block.multipliers))
    return found


def draw_weights(program: Program, multipliers: dict[str, Array]) -> list[list[TermWeights]]:
    """The same for a batch of draws, whose blocks have these multipliers by level and draw."""
    by_block = {}
    for name, by_level in multipliers.items():
        at = program.layout.slices[name]
        by_block[name] = TermWeights(at, len(by_level), _repeated(by_level, at), by_level)
    names = ([block.name for block, _ in program.targets(part.on)] for part in program.active)
    return [[by_block[name] for name in by_block if name in own] for own in names]


def _repeated(values: Array, at: slice) -> Array:
    """Values by level, repeated for each quantile until they fill a block."""
    return np.concatenate([values] * ((at.stop - at.start) // len(values)))


@dataclass(frozen=True, eq=False)
class Summands:
    """The summand of each row, cone and quadratic form, and the variables that each involves."""

    of_row: Array
    of_cone: Array
    of_quadratic: Array  # by part, each of which has one quadratic form
    part: Array  # by summand: the term of the penalty, or the constraints, that it comes from
    entries: sparse.csr_array  # summands by the blocks' entries
    own: sparse.csr_array  # summands by the entries of the variables that the user declared
    cache: dict[tuple[int, int], Any] = field(default_factory=dict)

    @classmethod
    def of(cls, parts: Sequence[Terms], blocks: int, declared: int) -> "Summands":
        """In z, the blocks end at ``blocks``, and the user's variables at ``declared``."""
        whole = algebra.added(parts)
        lengths = cones.sizes(whole.cones)
        by_cone = Indicators(np.repeat(np.arange(len(lengths)), lengths), len(lengths)).tocsr().T
        forms = sparse.csr_array([np.diff(part.P.indptr) for part in parts])
        nodes = pattern(sparse.vstack([whole.A, by_cone @ abs(whole.G), forms], "csr"))

        auxiliary = nodes[:, declared:]
        graph = sparse.block_array([[None, auxiliary], [auxiliary.T, None]])
        count, components = connected_components(graph, directed=False)
        summand = components[: nodes.shape[0]]
        involved = pattern(Indicators(summand, count).tocsr().T @ nodes[:, :declared])

        of_row, of_cone, of_form = np.split(summand, np.cumsum([len(whole.rows.b), len(lengths)]))
        part = np.full(count, len(parts) - 1)
        part[of_row] = np.repeat(np.arange(len(parts)), [len(p.rows.b) for p in parts])
        part[of_form] = np.arange(len(parts))
        return cls(of_row, of_cone, of_form, part, involved[:, :blocks], involved[:, blocks:])

    def involved(self, at: slice, levels: int) -> sparse.csr_array:
        """Summands by the entries of one block, with those for which a user's variable stands."""
        involved, by_level = self.entries[:, at], level_indicators(at, levels)
        undecided = np.ones(self.own.shape[1], bool)
        while undecided.any():  # a variable may be tied to its level only through another variable
            served = sparse.csr_array(self.own.T @ involved)
            levels_served = np.diff(pattern(served @ by_level).indptr)
            single = np.flatnonzero(undecided & (levels_served == 1))
            if not len(single):
                break
            undecided &= levels_served == 0
            involved = pattern(involved + self.own[:, single] @ served[single])
        return involved

    def weights(self, by_term: Sequence[Sequence[TermWeights]]) -> Array:
        """Each summand's weight: the mean weight of the entries that it involves."""
        batch = max((term.values.shape[1:] for terms in by_term for term in terms), default=())
        weights = np.ones((len(self.part), *batch))
        for part, by_block in enumerate(by_term):
            for term in by_block:
                if (key := (part, term.at.start)) not in self.cache:
                    involved = self.involved(term.at, term.levels)
                    counts = np.diff(involved.indptr)
                    summands = np.flatnonzero((self.part == part) & (counts > 0))
                    self.cache[key] = summands, involved[summands], counts[summands]
                summands, involved, counts = self.cache[key]
                weights[summands] = (_total_weights(involved, term).T / counts).T
        return weights


def _total_weights(involved: sparse.csr_array, term: TermWeights) -> Array:
    """Each summand's sum of its entries' weights.

    In a bootstrap draw a link, which is a summand in two levels such as |α_i - α_j|, takes the
    product of their two weights, as in Owen's (2007) pigeonhole bootstrap.
    """
    values, starts = term.values, involved.indptr[:-1]
    totals = np.add.reduceat(values.take(involved.indices, axis=0), starts)
    if term.bootstrap is None or len(involved.indices) == len(starts):
        return totals
    w = _repeated(term.bootstrap, term.at)
    ends = w[involved.indices]
    low, high = np.minimum.reduceat(ends, starts), np.maximum.reduceat(ends, starts)
    unweighted = involved @ (values / np.where(w > 0, w, 1))
    return np.where(low < high, unweighted * low * high, totals)


def level_indicators(at: slice, levels: int) -> sparse.csr_array:
    """A block's entries by its levels. A level has an entry for each quantile, unless shared."""
    return Indicators(np.arange(at.stop - at.start) % levels, levels).tocsr()


def pattern(matrix: Any) -> sparse.csr_array:
    """The matrix with a one in place of each nonzero entry."""
    return sparse.csr_array(matrix != 0, dtype=float)
