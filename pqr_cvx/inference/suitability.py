"""Which scheme suits a method: what its penalty and constraints allow, and what is quickest."""

from dataclasses import replace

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
from pqr_cvx.solvers import Reach, reach

SCHEMES = ["auto", "pairs", "weights"]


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
    graph = any(_is_fixed_graph(*tie) for tie in ties if tie[0].active)
    if graph and asked == "pairs":
        raise InferenceError(
            "Drawing individuals deletes over a third of the nodes of the penalty's graph, which "
            'overstates the errors. Use scheme="weights".'
        )
    if asked == "weights" or graph or not whole:
        for alone, _, found in ties:
            if found.links is None and found.widest > 1:
                raise InferenceError(
                    f"{_culprit(alone)} ties {found.widest:,} levels together in one piece, which "
                    "cannot carry each one's weight, so weights would misstate the errors."
                    + ("" if graph else ' Use scheme="pairs".')
                )
        return Weights(panel, clusters)
    require_resamplable(program, clusters)
    pairs = Pairs(panel, clusters)
    separable = all(found.widest <= 1 for _, _, found in ties)
    if method.one_step and separable and not program.constraints and _counts_agree(method, pairs):
        return Counts(panel, clusters)
    return pairs


def _each_alone(program: Program) -> list[Program]:
    """The program with each term of its penalty alone, and with its constraints alone."""
    alone = [replace(program, penalty=part, constraints=None) for part in program.active]
    return [*alone, replace(program, penalty=None)] if program.constraints else alone


def _culprit(alone: Program) -> str:
    return repr(alone.penalty) if alone.active else "A constraint"


def _ties(program: Program, clusters: Clusters) -> list[tuple[Program, str, Reach]]:
    """How each term and the constraints reach across each block that is resampled with the rows."""
    nested = [b.name for b in program.effect_blocks if clusters.contain(b.design.codes)]
    return [
        (alone, name, reach(alone, name))
        for alone in _each_alone(program)
        for name in nested
        if alone.constraints or name in alone.penalized
    ]


def _is_fixed_graph(alone: Program, block: str, found: Reach) -> bool:
    """Whether a term links some pairs of levels and not others, whatever the outcomes are."""
    links = found.links
    if links is None or not links.nnz or _all_cliques(links):
        return False
    panel = alone.panel
    other = reach(
        alone.on(panel.with_outcome(np.random.default_rng(0).permutation(panel.y))), block
    )
    return other.links is not None and not ((other.links != 0) != (links != 0)).nnz


def _all_cliques(links: sparse.csr_array) -> bool:
    """Whether the links only say who is in which group, as they do in any resample too."""
    sizes = np.bincount(connected_components(links, directed=False)[1])
    return bool(links.nnz == sizes @ (sizes - 1))


def _counts_agree(method: Method, pairs: Pairs) -> bool:
    """Whether a draw has the same optimum as copies and as weights.

    It does not if, say, the penalty divides by a mean over the individuals.
    """
    if not method.program(pairs.panel).active:
        return True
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
