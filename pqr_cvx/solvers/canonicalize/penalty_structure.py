"""The structure of a program's penalty and constraints, read off their canonical form.

Identification, normalisation and the choice of a bootstrap scheme all ask their questions here, so
a user's penalty gets the same treatment as a built-in one:

- separability and the coupling graph: which levels of a block appear together in a summand;
- the null space: the directions d with P(θ + t d) = P(θ) for every t, such as a constant under
  fusion, or a linear trend under second differences.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import lsqr

from pqr_cvx.arrays import Array
from pqr_cvx.model.blocks import PARAMS, Block
from pqr_cvx.model.program import Program
from pqr_cvx.solvers.canonicalize import algebra
from pqr_cvx.solvers.canonicalize.affine import selection
from pqr_cvx.solvers.canonicalize.separability import level_indicators, pattern, penalty_weights
from pqr_cvx.solvers.prepare import Prepared, prepare
from pqr_cvx.solvers.problem import Problem
from pqr_cvx.tolerances import ROUNDING, SINGULAR

# The most levels in one summand for which the coupling graph is listed. A summand in m levels has
# m² links, and one that is wider than this is no longer a sparse graph.
MAX_LISTED = 8
# An auxiliary variable in more rows than this is shared, like the t of max(α) <= t, and may have to
# move along with the blocks. One in fewer is the epigraph of a single entry.
MAX_LOCAL_ROWS = 3
ROWS_AT_ONCE = 100_000  # bounds the memory that a penalty with millions of rows needs

T = TypeVar("T")


class Coupling(NamedTuple):
    """How the penalty and the constraints tie one block's levels together."""

    widest: int  # the most levels in one summand: 0 if none has the block, 1 if it is separable
    links: sparse.csr_array | None  # the graph of levels that share a summand, up to MAX_LISTED


class LevelShifts(NamedTuple):
    """The constants that can be added to a block, and subtracted from its alias, at no cost."""

    basis: Array  # for the vectors of constants, which have an entry for each column of the block
    variables: dict[str, Array]  # each named variable's change for each constant, on a last axis


@dataclass(frozen=True, eq=False)
class PenaltyNullSpace:
    """The directions d of the blocks for which M (d, u) = 0, for some change u in other variables.

    The penalty is a sum of functions of the rows of M. A constraint counts as a penalty, so a
    direction that changes an inequality is not in the null space, even where that is slack.
    """

    M: sparse.csr_array
    blocks: int  # the number of leading columns that belong to the blocks
    declared: int  # the same, with the variables that the user declared
    cache: dict[Hashable, Any] = field(default_factory=dict)

    def involves(self, at: slice) -> Array:
        """By entry of a block: whether the penalty depends on it."""
        return self._uses(alone=False)[at]

    def excludes(self, at: slice) -> Array:
        """By entry of a block: whether it has a row to itself, so that no direction can move it."""
        return self._uses(alone=True)[at]

    def contains(self, directions: Array) -> Array:
        """By column: whether that direction lies in the null space."""
        return np.count_nonzero(self._changes(self.extended(directions)), axis=0) == 0

    def intersection(self, directions: Array) -> Array:
        """An orthonormal basis for the vectors c such that ``directions @ c`` is in the null space.

        The directions should be of similar size.
        """
        moves, R = self.extended(directions), np.zeros((0, directions.shape[1]))
        for start in range(0, self.M.shape[0], ROWS_AT_ONCE):
            rows = self.M[start : start + ROWS_AT_ONCE]
            # A row's change is measured against its terms' sizes, and so is free of units.
            size = (abs(rows) @ np.abs(moves)).max(axis=1, keepdims=True)
            relative = rows @ moves / np.where(size > 0, size, 1)
            R = np.asarray(np.linalg.qr(np.vstack([R, relative]), mode="r"))
        _, singular_values, axes = np.linalg.svd(R)
        return axes[np.count_nonzero(singular_values > SINGULAR) :].T

    def extended(self, directions: Array) -> Array:
        """Each direction d as (d, u), where u is the least-squares solution of M (d, u) = 0."""
        moves = np.zeros((self.M.shape[1], directions.shape[1]))
        moves[: self.blocks] = directions
        movable = np.bincount(self.M.indices, minlength=len(moves)) > MAX_LOCAL_ROWS
        movable[: self.declared] = True
        movable[: self.blocks] = False
        if movable.any():
            columns = self.M[:, movable]
            for move, change in zip(moves.T, self._changes(moves).T, strict=True):
                u = lsqr(columns, -change, atol=0, btol=0, iter_lim=100)[0]
                move[movable] = np.where(np.abs(u) > ROUNDING * np.abs(u).max(), u, 0)
        return moves

    def _changes(self, moves: Array) -> Array:
        """M @ moves, with an exact zero wherever a row's terms cancel."""
        changes = self.M @ moves
        return np.where(np.abs(changes) > SINGULAR * (abs(self.M) @ np.abs(moves)), changes, 0)

    def _uses(self, alone: bool) -> Array:
        """By column: whether it appears in any row, or else ``alone`` in some row."""
        if alone not in self.cache:
            M = self.M
            columns = M.indices[M.indptr[:-1][np.diff(M.indptr) == 1]] if alone else M.indices
            self.cache[alone] = np.bincount(columns, minlength=M.shape[1]) > 0
        return self.cache[alone]


@dataclass(frozen=True, eq=False)
class Structure:
    """Answers about one program. They are cached with its compiled terms, which many fits share."""

    program: Program
    prepared: Prepared

    @classmethod
    def of(cls, program: Program) -> "Structure":
        return cls(program, prepare(program))

    def is_separable(self, block: str) -> bool:
        """Whether the penalty and the constraints are a sum of functions of one level each."""
        return self.coupling(block).widest <= 1

    def coupling(self, block: str) -> Coupling:
        """Which levels of this block appear together in a summand."""
        found = self.program.block(block)
        return self._cached(("coupling", found.name), lambda: self._coupling(found))

    def null_space(self, constraints: bool = True) -> PenaltyNullSpace:
        """The null space of the penalty, with or without the constraints.

        A summand with a weight of zero does not count.
        """
        weights = penalty_weights(self.program)
        if all(on_block.values.all() for term in weights for on_block in term):
            return self._unweighted_null_space(constraints)
        summands = self.prepared.compiled.summands
        return self._null_space(constraints, summands.weights(weights)[summands.of_row] > 0)

    def level_shifts(self, block: Block) -> LevelShifts:
        """The constants that this block can trade with its alias, whatever its levels' weights."""
        space, key = self._unweighted_null_space(constraints=True), (block.name, block.alias)
        if key not in space.cache:
            directions = level_directions(self.program, block)
            space.cache[key] = space.intersection(directions), space.extended(directions)
        basis, moves = space.cache[key]
        own = [
            moves[at].reshape((*shape, -1), order="F") for at, shape in self.prepared.compiled.own
        ]
        return LevelShifts(basis, self.prepared.declaration.by_name(own))

    def with_reference_levels(self, problem: Problem) -> Problem:
        """The problem with one level at zero in each orthogonalised block that can shift freely.

        The unknowns of such a block may be in units of 1e6. A solver that drifted along the shift
        would leave too few digits for the differences between the levels.
        """
        terms = problem.terms
        for block in self.program.effect_blocks:
            design = self.prepared.scaled.orthogonalised.designs.get(block.name)
            if design is None or block.alias is None:
                continue
            heaviest = design.sums(problem.weights * design.entries).argmax()
            at, n = self.program.layout.slices[block.name], len(terms.q)
            entries = selection(np.arange(at.start + heaviest, at.stop, block.size), n).M
            shifts = sparse.csr_array(self.level_shifts(block).basis.T)
            terms = algebra.with_equations(terms, shifts @ entries)
        return replace(problem, terms=terms)

    def _coupling(self, block: Block) -> Coupling:
        at = self.program.layout.slices[block.name]
        entries = self.prepared.compiled.summands.involved(at, block.size)
        levels = pattern(entries @ level_indicators(at, block.size))
        widest = int(np.diff(levels.indptr).max())
        if widest > MAX_LISTED:
            return Coupling(widest, None)
        upper = sparse.triu(levels.T @ levels, 1)
        return Coupling(widest, pattern(upper + upper.T))

    @property
    def _has_weights(self) -> bool:
        return any(weights for _, weights in self.program.factored)

    def _unweighted_null_space(self, constraints: bool) -> PenaltyNullSpace:
        key = ("null space", constraints, self._has_weights)
        return self._cached(key, lambda: self._null_space(constraints, counted=None))

    def _null_space(self, constraints: bool, counted: Array | None) -> PenaltyNullSpace:
        """Stack M from the cones, the quadratic forms, and the rows of A that are ``counted``."""
        compiled, rows = self.prepared.compiled, []
        parts = list(range(len(self.program.active)))
        if constraints:
            parts.append(len(compiled.user_units) - 1)
        ends = np.cumsum([len(part.rows.b) for part in compiled.user_units])
        counted_by_part = np.split(np.ones(ends[-1], bool) if counted is None else counted, ends)
        for k in parts:
            part, kept = compiled.user_units[k], counted_by_part[k]
            is_linear = part.rows.lo == part.rows.hi
            if is_linear.any() and not self._has_weights:
                # Only the sum of the linear costs must stay constant, as in max(α) - min(α).
                rows.append(sparse.csr_array((np.where(is_linear, part.rows.lo, 0) @ part.A)[None]))
                kept &= ~is_linear
            rows += [part.A[kept], part.G, part.P[np.diff(part.P.indptr) > 0]]
        M = sparse.vstack([sparse.csr_array((0, len(compiled.sizes))), *rows], "csr")
        M.eliminate_zeros()
        return PenaltyNullSpace(M, compiled.n_block_entries, compiled.n_declared)

    def _cached(self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self.prepared.compiled.analyses:
            self.prepared.compiled.analyses[key] = compute()
        return self.prepared.compiled.analyses[key]


def level_directions(program: Program, block: Block) -> Array:
    """For each column of a block, the direction that adds 1 to it and takes 1 from its alias."""
    quantiles = len(program.loss.weights)
    constants = np.ones((quantiles, 1)) if block.shared else np.eye(quantiles)
    directions = np.zeros((program.layout.size, constants.shape[1]))
    for direction, by_quantile in zip(directions.T, constants.T, strict=True):
        values = program.layout.unpack(direction)  # views of the direction
        values[block.name][:] = 1 if block.shared else by_quantile
        values[PARAMS][block.alias] = -by_quantile
    return directions
