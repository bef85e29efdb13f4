"""Which scheme suits a method: what its penalty and constraints allow, and what is quickest."""

from dataclasses import replace
from typing import NamedTuple

import cvxpy as cp
import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from pqr_cvx import arguments, parallel
from pqr_cvx.arrays import Array, median, typical_size
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import InferenceError, PenaltyError, SolverError
from pqr_cvx.fitting.convex import minimise
from pqr_cvx.fitting.method import Method
from pqr_cvx.inference.clusters import Clusters, individuals
from pqr_cvx.inference.schemes import Counts, Pairs, Scheme, Weights
from pqr_cvx.model.blocks import Block
from pqr_cvx.model.program import Program, Variables
from pqr_cvx.solvers import reach

SCHEMES = ["auto", "pairs", "weights"]


class Tie(NamedTuple):
    """How one term of the penalty, or the constraints, join the levels of a resampled block."""

    alone: Program  # with that term, or the constraints, and nothing else
    block: str
    widest: int  # the most levels in one piece
    links: sparse.csr_array | None  # the pairs of levels that share a piece, unless it is wide
    crosses: bool  # whether a piece may span two clusters


def scheme_for(method: Method, panel: Panel, clusters: Clusters, asked: str = "auto") -> Scheme:
    """Pairs, unless the clusters cut across individuals or a fixed graph links them."""
    arguments.choice("scheme", asked, SCHEMES)
    program, whole = method.program(panel), clusters.contain(panel.entity)
    if asked == "pairs" and not whole:
        raise InferenceError(
            f"The clusters of {clusters.name} split individuals or overlap, so they cannot be "
            'drawn. Use scheme="weights".'
        )
    ties = _ties(program, clusters)
    graph = any(map(_is_fixed_graph, ties))
    if asked == "pairs" and graph:
        raise InferenceError(
            "Drawing individuals deletes over a third of the nodes of the penalty's graph, which "
            'overstates the errors. Use scheme="weights".'
        )
    if asked == "weights" or graph or not whole:
        _require_weighable(ties, drawable=whole and not graph)
        return Weights(panel, clusters)
    require_resamplable(program, clusters)
    pairs = Pairs(panel, clusters)
    if _counts_serve(method, pairs, ties):
        return Counts(panel, clusters)
    return pairs


def _each_alone(program: Program) -> list[Program]:
    """The program with each term of its penalty alone, and with its constraints alone."""
    alone = [replace(program, penalty=part, constraints=None) for part in program.active]
    return [*alone, replace(program, penalty=None)] if program.constraints else alone


def _culprit(alone: Program) -> str:
    return repr(alone.penalty) if alone.active else "A constraint"


def _ties(program: Program, clusters: Clusters) -> list[Tie]:
    ties = []
    for alone in _each_alone(program):
        for block in program.effect_blocks:
            held = alone.constraints or block.name in alone.penalized
            if held and clusters.contain(block.design.codes):
                widest, links = reach(alone, block.name)
                home = np.zeros(block.size, int)
                home[block.design.codes] = clusters.codes
                crosses = links is None or np.diff(home[np.array(links.nonzero())], axis=0).any()
                ties.append(Tie(alone, block.name, widest, links, bool(crosses)))
    return ties


def _require_weighable(ties: list[Tie], drawable: bool) -> None:
    """A piece can follow the weight of one cluster, or of two individuals, and no more."""
    for tie in ties:
        if tie.crosses and tie.widest > 2:
            way_out = 'Use scheme="pairs".'
            if not drawable:
                way_out = "Nor can they be drawn. Write it as a sum over pairs of levels."
            raise InferenceError(
                f"{_culprit(tie.alone)} ties {tie.widest:,} levels together in one piece, which "
                f"cannot follow each one's weight, so weights would misstate the errors. {way_out}"
            )


def _is_fixed_graph(tie: Tie) -> bool:
    """Whether a term links some pairs of levels and not others, whatever the outcomes are."""
    if not (tie.alone.active and tie.crosses) or tie.links is None or _all_cliques(tie.links):
        return False
    panel = tie.alone.panel
    shuffled = panel.with_outcome(np.random.default_rng(0).permutation(panel.y))
    links = reach(tie.alone.on(shuffled), tie.block).links
    return links is not None and not ((links != 0) != (tie.links != 0)).nnz


def _all_cliques(links: sparse.csr_array) -> bool:
    """Whether the links only say who is in which group, as they do in any resample too."""
    sizes = np.bincount(connected_components(links, directed=False)[1])
    return bool(links.nnz == sizes @ (sizes - 1))


def _counts_serve(method: Method, pairs: Pairs, ties: list[Tie]) -> bool:
    """Whether a draw has the same optimum as copies and as weights.

    It takes a penalty that is a sum over the levels. Even that may, say, divide by a mean over
    them, so one draw is fitted both ways.
    """
    program = method.program(pairs.panel)
    if not method.weights_are_copies or program.constraints:
        return False
    if not program.active:
        return True
    if not method.one_step and method.start and method.start.solution:
        ties = _ties(method.start.solution.program, pairs.clusters)  # what the last step solved
    if any(tie.widest > 1 for tie in ties):
        return False
    try:
        copied, counted = (
            method(scheme.draw(parallel.generator(0, 0))).objective
            for scheme in (pairs, Counts(pairs.panel, pairs.clusters))
        )
    except SolverError:
        return False
    return bool(np.isclose(copied, counted, rtol=1e-6, atol=0))


def require_resamplable(program: Program, clusters: Clusters | None = None) -> None:
    """Refuse a penalty or constraint that ties data to positions, not to individuals.

    Shuffling the individuals together with their effects must change no value.
    """
    if not program.active and not program.constraints:
        return
    pairs = Pairs(program.panel, clusters or individuals(program.panel))
    rng = np.random.default_rng(0)
    shuffled = pairs.of(rng.permutation(pairs.clusters.count))
    if (shuffled.origin == program.panel.origin).all():
        shuffled = pairs.of(np.roll(np.random.default_rng(0).permutation(pairs.clusters.count), 1))
    for alone in _each_alone(program):
        if not _unchanged(alone, alone.on(shuffled), rng):
            raise PenaltyError(
                f"{_culprit(alone)} changes when individuals are reordered, so it holds "
                "per-individual data that cannot follow a resample. Read that data from the panel "
                "(v.panel in a constraint):\n\n"
                "    class Mine(pq.Penalty):\n"
                "        def expression(self, effects, panel):\n"
                '            return cp.norm1(cp.multiply(panel.per_entity("column"), effects))'
            )


def _unchanged(alone: Program, shuffled: Program, rng: np.random.Generator) -> bool:
    y = alone.panel.y
    size = typical_size(y - median(y))
    noise = {name: size * rng.normal(size=shape) for name, shape in alone.layout.shapes.items()}
    variables = [program.variables() for program in (alone, shuffled)]
    before, after = map(_expressions, variables)
    blocks = {id(x) for x in variables[0].blocks.values()}
    if any(id(x) not in blocks for node in before for x in node.variables()):
        # Only the optimum says what values a penalty's own variables should take.
        return bool(np.isclose(minimise(alone).objective, minimise(shuffled).objective, 1e-6, 0))
    for change in (lambda v: v, lambda v: 1e3 * v, lambda v: np.abs(v) / 10):
        for block, moved in zip(alone.blocks, shuffled.blocks, strict=True):
            values = change(noise[block.name])
            variables[0].blocks[block.name].value = values
            variables[1].blocks[block.name].value = values[_places(block, moved)]
        one, other = _values(before), _values(after)
        slack = 1e-12 * np.abs(one[np.isfinite(one)]).sum()
        if one.shape != other.shape or not np.allclose(one, other, 1e-9, slack, equal_nan=True):
            return False
    return True


def _expressions(v: Variables) -> list[cp.Expression]:
    """The penalty's terms, and what each constraint bounds."""
    program = v.program
    nodes = [program.expression(part, v) for part in program.active]
    for constraint in program.restrict(v):
        two_sided = isinstance(constraint, cp.constraints.Inequality | cp.constraints.Equality)
        nodes += [constraint.expr] if two_sided else constraint.args
    return nodes


def _values(nodes: list[cp.Expression]) -> Array:
    with np.errstate(all="ignore"):
        return np.sort(np.concatenate([np.zeros(0), *(np.ravel(node.value) for node in nodes)]))


def _places(block: Block, moved: Block) -> Array:
    """Where each level of a reordered block stood before."""
    return block.labels.get_indexer(moved.labels)
