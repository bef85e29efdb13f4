"""Which scheme suits a method: what its penalty and constraints allow, and what is quickest."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from pqr_cvx import parallel, validation
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import InferenceError, SolverError
from pqr_cvx.fitting.method import Method
from pqr_cvx.inference.clusters import Clusters
from pqr_cvx.inference.reordering import culprit, each_alone, require_resamplable
from pqr_cvx.inference.schemes import Counts, Pairs, Scheme, Weights
from pqr_cvx.model.program import Program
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
    validation.choice("scheme", asked, SCHEMES)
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


def _ties(program: Program, clusters: Clusters) -> list[Tie]:
    ties = []
    for alone in each_alone(program):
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
                f"{culprit(tie.alone)} ties {tie.widest:,} levels together in one piece, which "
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
    if all(plain.is_plain_norm for plain, _ in program.factored):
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
