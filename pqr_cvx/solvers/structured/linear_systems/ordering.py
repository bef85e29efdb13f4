"""The order in which the normal equations are eliminated: the cheapest of three, by a cost model.

- Effects first leaves a dense Schur complement in all the coefficients. It suits most panels.
- Quantiles first eliminates each quantile's own unknowns, and leaves one in the shared unknowns.
- A general sparse factorisation suits large crossed blocks, and penalties that couple widely.

A long row, such as a sum over all effects, would make A'WA dense. It is *augmented*: it keeps its
dual step as a further unknown, as in the augmented form of the Newton system.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components, reverse_cuthill_mckee

from pqr_cvx.arrays import Array
from pqr_cvx.solvers.problem import Problem
from pqr_cvx.solvers.structured import matrix, stack
from pqr_cvx.solvers.structured.linear_systems import dense, envelope_ldl
from pqr_cvx.solvers.structured.linear_systems.dense import DENSE_RATE
from pqr_cvx.solvers.structured.linear_systems.envelope_ldl import Envelope, EnvelopeSystem
from pqr_cvx.solvers.structured.linear_systems.sparse_ldl import SparseSystem
from pqr_cvx.solvers.structured.stack import Pattern, Stack

System = EnvelopeSystem | SparseSystem

LONG = 32  # a row or column with this many more entries than is usual would fill the envelope
LONG_CONE = 6  # a cone over more unknowns than this is cheaper with its extra rows augmented
MAX_LONG_SHARE = 0.25  # long rows per leading unknown, from which augmenting them saves nothing
CHEAP = 2e-4  # seconds per factorisation below which no other order is worth trying
NEGLIGIBLE = 3e-6  # and below which unused unknowns are not worth removing
CALL_SECONDS = 2e-5  # what a Newton direction takes, however few the rows


class Ordering(NamedTuple):
    augmented: Array  # as in ``Stack``
    envelope: Envelope | None  # None for the general sparse factorisation
    seconds: float  # the rough cost of one factorisation

    def system(self, rows: Stack) -> System:
        return EnvelopeSystem.of(rows, self.envelope) if self.envelope else SparseSystem(rows)

    def without(self, unknowns: Array) -> "Ordering":
        """The ordering for a stack in which no row touches these unknowns."""
        if not self.envelope or not len(unknowns):
            return self
        envelope = self.envelope.without(unknowns)
        return Ordering(self.augmented, envelope, _envelope_seconds(envelope))


def stack_and_order(problem: Problem, observations: Array | None) -> tuple[Stack, Ordering]:
    """The stack on these observations, or on all, and the ordering of its unknowns."""
    ordering = _cached(problem)
    rows = stack.build(problem, observations, ordering.augmented)
    if observations is None or ordering.seconds < NEGLIGIBLE:
        return rows, ordering
    # The effects of individuals with no observation leave, unless the penalty needs them.
    is_untouched = np.zeros(len(rows.q), bool)
    is_untouched[matrix.loss_matrix(problem).effects] = True
    is_untouched[rows.A.effects] = is_untouched[rows.A.indices] = is_untouched[rows.P[0]] = False
    return rows, ordering.without(is_untouched.nonzero()[0])


def _cached(problem: Problem) -> Ordering:
    """Problems with one penalty pattern, the same blocks and a similar size share an ordering."""
    A, cache = matrix.loss_matrix(problem), problem.terms.cache
    blocks = [(block.matrix.shape[1], block.shared) for block in problem.columns]
    shape = len(problem.pieces.lo), len(A.X), bool(A.effects.size), len(problem.y).bit_length()
    key = "ordering", *blocks, *shape
    if key not in cache:
        cache[key] = _cheapest(problem)
    return cache[key]


def _cheapest(problem: Problem) -> Ordering:
    K, pattern = len(problem.pieces.lo), stack.pattern(problem.terms)
    individuals = matrix.individual_effects(problem)
    is_shared, is_coefficient = np.zeros((2, pattern.unknowns), bool)
    for block in problem.columns:
        width = block.matrix.shape[1] * (1 if block.shared else K)
        own = slice(block.start, block.start + width)
        is_shared[own], is_coefficient[own] = block.shared, block is not individuals

    effects_first = _envelope_ordering(pattern, is_coefficient, np.full(pattern.unknowns, -1))
    if effects_first.seconds < CHEAP:
        return effects_first
    candidates = [effects_first]
    if K > 1 and (individuals is None or individuals.shared):
        quantile = matrix.quantile_of_unknowns(problem)
        candidates.append(_envelope_ordering(pattern, is_shared, quantile))
    candidates.append(_sparse_ordering(problem, pattern, int(is_coefficient.sum())))
    return min(candidates, key=lambda ordering: ordering.seconds)


def _sparse_ordering(problem: Problem, pattern: Pattern, coefficients: int) -> Ordering:
    """``coefficients`` counts the unknowns of every block but the individuals'."""
    K, N = len(problem.pieces.lo), len(problem.y)
    border = K * len(matrix.loss_matrix(problem).X)
    core = min(coefficients - border, 2000)  # a larger one costs about as much, by iteration
    assembly = 2e-3 + 5e-8 * K * N * len(problem.columns) + 1e-7 * len(pattern.indices)
    elimination = (pattern.unknowns * border**2 + (border**3 + core**3) / 6) / DENSE_RATE
    is_leading = np.arange(pattern.unknowns) >= K * problem.columns[0].matrix.shape[1]
    augmented = _augmented(pattern, _incidence(pattern, is_leading))
    return Ordering(augmented, None, assembly + elimination)


def _envelope_ordering(pattern: Pattern, is_border: Array, clique: Array) -> Ordering:
    """The ordering with this border. Unknowns with one ``clique``, other than -1, are adjacent."""
    (leading,) = (~is_border).nonzero()
    incidence = _incidence(pattern, ~is_border)
    augmented = _augmented(pattern, incidence)
    short_rows, long_rows = incidence[augmented < 0], incidence[augmented >= 0]
    further = augmented[augmented >= 0]  # the long rows' unknowns

    # The graph of the leading block, and an order for it.
    P_pattern = np.ones(len(pattern.P_rows), np.float32), (pattern.P_rows, pattern.P_columns)
    P_graph = sparse.csr_array(P_pattern, (pattern.unknowns,) * 2)[leading][:, leading]
    graph = sparse.csr_array(short_rows.T @ short_rows + P_graph + sparse.eye_array(len(leading)))
    rank = _ranks(graph, incidence[_is_extra_row(pattern)], clique[leading])

    # A long row's unknown comes just after the last unknown in that row, and the border comes last.
    further_rank = _reduce_by_row(np.maximum, long_rows, rank) + 0.5
    by_rank = np.argsort(np.concatenate([rank, further_rank]), kind="stable")
    order = np.concatenate([np.append(leading, further)[by_rank], np.flatnonzero(is_border)])
    position = np.argsort(order)

    # Each row of the envelope begins at its first neighbour, in the graph or in its clique.
    first_of_clique = np.full(clique.max() + 2, len(order))
    np.minimum.at(first_of_clique, clique[leading], position[leading])
    first_of_clique[-1] = len(order)  # -1 is no clique
    first_neighbour = _reduce_by_row(np.minimum, graph, position[leading])
    first = np.zeros(len(order), np.int64)
    first[position[leading]] = np.minimum(first_neighbour, first_of_clique[clique[leading]])
    first[position[further]] = _reduce_by_row(np.minimum, long_rows, position[leading])

    envelope = Envelope.of(order, position, first, len(by_rank))
    return Ordering(augmented, envelope, _envelope_seconds(envelope))


def _envelope_seconds(envelope: Envelope) -> float:
    """The rough cost of one factorisation, which is infinite if it would take too much memory."""
    leading, border = envelope.leading, envelope.border
    if envelope.entries + 3 * border**2 >= dense.MAX_ENTRIES:
        return np.inf
    leading_entries = envelope.entries - border * (leading + border)
    in_envelope = envelope_ldl.multiplications(envelope.first[:leading]) + border * leading_entries
    in_schur_complement = leading * border**2 / 2 + border**3 / 6
    return in_envelope / envelope_ldl.ENVELOPE_RATE + in_schur_complement / DENSE_RATE


def direction_seconds(rows: Stack) -> float:
    """The rough cost of one Newton direction, apart from its triangular solves."""
    nanoseconds_per_row = 2 + 0.25 * len(rows.A.X) + 2 * len(rows.A.codes)
    return CALL_SECONDS + rows.height * nanoseconds_per_row * 1e-9


def row_seconds(rows: Stack) -> float:
    """The rough cost of all that an iteration does row by row: X'WX and about three directions."""
    gram = rows.loss_rows * len(rows.A.X) ** 2 / 2 / DENSE_RATE
    return gram + 3 * direction_seconds(rows)


def _incidence(pattern: Pattern, is_leading: Array) -> sparse.csr_array:
    """Which leading unknowns are in each row after the loss's."""
    entries = np.ones(len(pattern.indices), np.float32), pattern.indices, pattern.indptr
    rows = sparse.csr_array(entries, (len(pattern.indptr) - 1, pattern.unknowns))
    return rows[:, np.flatnonzero(is_leading)]


def _is_extra_row(pattern: Pattern) -> Array:
    rows, cones = len(pattern.indptr) - 1, len(pattern.cone_starts) - 1
    return np.arange(rows) >= rows - 2 * cones


def _augmented(pattern: Pattern, incidence: sparse.csr_array) -> Array:
    """By row, a further unknown if it is long, and otherwise -1."""
    lengths, is_extra = np.diff(incidence.indptr), _is_extra_row(pattern)
    is_long = (lengths > LONG) & ~is_extra
    if is_long.sum() >= MAX_LONG_SHARE * incidence.shape[1]:
        is_long[:] = False
    is_long |= is_extra & (lengths > LONG_CONE)
    return np.where(is_long, pattern.unknowns + np.cumsum(is_long) - 1, -1)


def _ranks(graph: sparse.csr_array, cones: sparse.csr_array, clique: Array) -> Array:
    """Each vertex's rank in an order with a small envelope: reverse Cuthill-McKee (George 1971).

    Cliques stay together, and so do a cone's unknowns. Vertices of very high degree come last.
    """
    size, degree = graph.shape[0], np.diff(graph.indptr)
    is_hub, banded, component = np.zeros(size, bool), np.arange(size), np.zeros(size)
    if graph.nnz > size:
        is_hub = degree > LONG + 10 * np.median(degree)
        rest = np.flatnonzero(~is_hub)
        banded[rest[reverse_cuthill_mckee(graph[rest][:, rest], True)]] = np.arange(len(rest))
    if cones.nnz:
        joined = sparse.block_array([[graph, cones.T], [cones, None]], format="csr")
        component = connected_components(joined, directed=False)[1][:size]
    return np.argsort(np.lexsort((banded, component, clique, is_hub)))


def _reduce_by_row(reduce: np.ufunc, rows: sparse.csr_array, values: Array) -> Array:
    """The least or greatest of the values at each row's columns. No row is empty."""
    return reduce.reduceat(values[rows.indices], rows.indptr[:-1])
