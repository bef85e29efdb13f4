"""The choice of elimination: which unknowns go first, judged by the arithmetic that it takes.

- Effects first leaves a dense system in all the coefficients. It suits most panels.
- Quantiles first eliminates each quantile's own unknowns, and leaves a dense system in the shared.
- A general sparse elimination suits large crossed blocks, and penalties that link widely.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components, reverse_cuthill_mckee

from pqr_cvx.arrays import Array
from pqr_cvx.solvers.problem import Columns, Problem
from pqr_cvx.solvers.structured.bordered import Bordered, Envelope, outline
from pqr_cvx.solvers.structured.crossed import Crossed
from pqr_cvx.solvers.structured.interior import CentralPath
from pqr_cvx.solvers.structured.limits import DENSE_RATE, MAX_ENTRIES, SKYLINE_RATE, skyline_work
from pqr_cvx.solvers.structured.parts import quantiles_of
from pqr_cvx.solvers.structured.skyline import FIRST
from pqr_cvx.solvers.structured.stack import Pattern, Stack, pattern, penalty_rows

LONG = 32  # a row or column with this many more entries than is usual would fill the skyline
SHORT_CONE = 6  # a cone over more unknowns than this is cheaper with its extra rows lifted
DEAR = 8  # directions that a factorisation must cost before further correctors pay
UPKEEP = 2e-5  # seconds that a direction takes, however few the rows
CACHED = 30_000  # rows beyond which a step waits for memory
LEFT = 7  # about how many steps a further stage of screening makes cheaper
INSTANT = 3e-6  # seconds per factorisation below which idle unknowns are not worth removing
QUICK = 2e-4  # seconds per factorisation below which no other elimination is tried


class Elimination(NamedTuple):
    lifts: Array  # as in ``Stack``
    envelope: Envelope | None  # None for the general sparse elimination
    seconds: float  # a rough cost of one factorisation

    def path(self, stack: Stack, z: Array | None, mu: float = 0.0) -> CentralPath:
        """The central path, entered near z or else at a least-squares fit."""
        path = self._unstarted(stack)
        path.start(z, mu)
        return path

    def resumed(self, stack: Stack, earlier: CentralPath, sources: Array) -> CentralPath:
        """The central path, entered where one on nearly the same rows stopped."""
        path = self._unstarted(stack)
        path.resume(earlier, sources)
        return path

    def path_to(self, stack: Stack, residuals: Array) -> Array:
        """A z with about these residuals, which are by quantile and observation."""
        return self._unstarted(stack._replace(q=0 * stack.q)).explain(residuals)

    def without(self, idle: Array) -> "Elimination":
        """The plan without these unknowns, which no row touches."""
        if not self.envelope or not len(idle) or self.seconds < INSTANT:
            return self
        envelope = self.envelope.without(idle)
        return Elimination(self.lifts, envelope, _seconds(envelope))

    def gains_from_screening(self, stack: Stack, share: float) -> bool:
        """Whether keeping this share of the loss's rows would save a good part of each step."""
        if not self.envelope:  # a crossed level with few rows can move far beyond its margin
            return share < 0.2
        return share < 0.4 and row_seconds(stack) > self.seconds / 2

    def gains_from_a_stage(self, stack: Stack, whole: Stack, is_linked: bool) -> bool:
        """Whether sorting the whole again would cost less than it saves in this stack's steps."""
        if not self.envelope:
            return False
        saved = (row_seconds(stack) - 3 * UPKEEP) * stack.losses / stack.height
        saved *= 2.5 if stack.height > CACHED else 1
        if is_linked:  # no effect will settle, and each keeps several rows
            saved /= 3
        else:
            saved += self.seconds - self.envelope.tail**3 / 6 / DENSE_RATE
        return LEFT * saved > 2.5e-4 + 5 * pass_seconds(whole)

    def _unstarted(self, stack: Stack) -> CentralPath:
        system = Bordered(stack, self.envelope) if self.envelope else Crossed(stack)
        # Further correctors save factorisations, at the price of passes over the rows.
        is_dear = self.seconds + gram_seconds(stack) > DEAR * pass_seconds(stack)
        return CentralPath(stack, system, correctors=3 if is_dear else 0)


def pass_seconds(stack: Stack) -> float:
    """The rough cost of one direction, apart from the triangular solves."""
    return UPKEEP + stack.height * (2 + 0.25 * len(stack.A.X) + 2 * len(stack.A.codes)) * 1e-9


def gram_seconds(stack: Stack) -> float:
    return stack.losses * len(stack.A.X) ** 2 / 2 / DENSE_RATE


def row_seconds(stack: Stack) -> float:
    """The rough cost of all that a step does row by row."""
    return 3 * pass_seconds(stack) + gram_seconds(stack)


def choose(problem: Problem, entity: Columns | None, dense_columns: int) -> Elimination:
    K, memo = len(problem.pieces.lo), problem.terms.memo
    blocks = tuple((block.matrix.shape[1], block.shared) for block in problem.columns)
    key = ("plan", K, blocks, entity is None, dense_columns, len(problem.y).bit_length())
    if key not in memo:
        memo[key] = _cheapest(problem, entity, dense_columns)
    return memo[key]


def _cheapest(problem: Problem, entity: Columns | None, dense_columns: int) -> Elimination:
    K, where = len(problem.pieces.lo), pattern(problem.terms)
    quantile = quantiles_of(problem)
    shared, others = np.zeros((2, len(quantile)), bool)
    for block in problem.columns:
        width = block.matrix.shape[1]
        own = slice(block.start, block.start + width * (1 if block.shared else K))
        shared[own], others[own] = block.shared, block is not entity
    best = _bordered(where, tail=others, clique=np.full(len(quantile), -1))
    if best.seconds < QUICK:
        return best
    plans = [best]
    if K > 1 and (entity is None or entity.shared):
        plans.append(_bordered(where, tail=shared, clique=quantile))
    border, rest = K * dense_columns, others.sum() - K * dense_columns
    seconds = 2e-3 + 5e-8 * K * len(problem.y) * len(problem.columns) + 1e-7 * len(where.indices)
    seconds += (len(quantile) * border**2 + (border**3 + min(rest, 2000) ** 3) / 6) / DENSE_RATE
    head = np.ones(len(quantile), bool)
    head[: K * problem.columns[0].matrix.shape[1]] = False
    plans.append(Elimination(_lifts(where, _links(where, head)), None, min(seconds, 1e6)))
    return min(plans, key=lambda plan: plan.seconds)


def _links(where: Pattern, head: Array) -> sparse.csr_array:
    """Which of the head's unknowns each of the penalty's rows holds."""
    ones = np.ones(len(where.indices), np.float32)
    return penalty_rows(where.indptr, where.indices, ones, len(head))[:, np.flatnonzero(head)]


def _in_cone(where: Pattern) -> Array:
    """Which rows are a cone's extra two."""
    count = len(where.indptr) - 1
    return np.arange(count) >= count - 2 * (len(where.bounds) - 1)


def _lifts(where: Pattern, links: sparse.csr_array) -> Array:
    """Number the long rows, such as a sum over all effects, that would make the head dense.

    Each is lifted to an unknown of its own. Unlifted rows get -1.
    """
    lengths, in_cone = np.diff(links.indptr), _in_cone(where)
    long = (lengths > LONG) & ~in_cone
    if 4 * long.sum() >= links.shape[1]:
        long[:] = False
    long |= in_cone & (lengths > SHORT_CONE)
    return np.where(long, where.width + np.cumsum(long) - 1, -1)


def _bordered(where: Pattern, tail: Array, clique: Array) -> Elimination:
    """The plan with this tail. Unknowns with one ``clique``, other than -1, are all linked."""
    head = np.flatnonzero(~tail)
    links = _links(where, ~tail)
    lifts = _lifts(where, links)
    short, long = links[lifts < 0], links[lifts >= 0]
    curved = (np.ones(len(where.P_row), np.float32), (where.P_row, where.P_column))
    graph = short.T @ short + sparse.csr_array(curved, (len(tail),) * 2)[head][:, head]
    graph = sparse.csr_array(graph + sparse.eye_array(len(head)))
    rank = _ranks(graph, links[_in_cone(where)], clique[head])

    # A lifted row comes just after the last of its unknowns.
    after = _by_row(np.maximum, long, rank) + 0.5
    within = np.argsort(np.concatenate([rank, after]), kind="stable")
    order = np.concatenate([np.append(head, lifts[lifts >= 0])[within], np.flatnonzero(tail)])
    place = np.argsort(order)

    first = np.zeros(len(order), np.int64)
    leftmost = np.full(clique.max() + 2, len(order))
    np.minimum.at(leftmost, clique[head], place[head])
    leftmost[-1] = len(order)
    linked = _by_row(np.minimum, graph, place[head])
    first[place[head]] = np.minimum(linked, leftmost[clique[head]])
    first[place[lifts[lifts >= 0]]] = _by_row(np.minimum, long, place[head])

    envelope = outline(order, place, first, len(within))
    return Elimination(lifts, envelope, _seconds(envelope))


def _seconds(envelope: Envelope) -> float:
    """The rough cost of one factorisation, which is infinite if it would take too much memory."""
    h, t, entries = envelope.head, envelope.tail, envelope.entries
    if entries + 3 * t**2 >= MAX_ENTRIES:
        return np.inf
    skyline = skyline_work(envelope.skyline[FIRST, :h]) + t * (entries - t * (h + t))
    return skyline / SKYLINE_RATE + (h * t**2 / 2 + t**3 / 6) / DENSE_RATE


def _ranks(graph: sparse.csr_array, cones: sparse.csr_array, clique: Array) -> Array:
    """An order with a low skyline. A cone's unknowns stay together, and hubs come last."""
    size, degree = graph.shape[0], np.diff(graph.indptr)
    hub, banded, part = np.zeros(size, bool), np.arange(size), np.zeros(size)
    if graph.nnz > size:
        hub = degree > LONG + 10 * np.median(degree)
        rest = np.flatnonzero(~hub)
        banded[rest[reverse_cuthill_mckee(graph[rest][:, rest], True)]] = np.arange(len(rest))
    if cones.nnz:
        joined = sparse.block_array([[graph, cones.T], [cones, None]], format="csr")
        part = connected_components(joined, directed=False)[1][:size]
    return np.argsort(np.lexsort((banded, part, clique, hub)))


def _by_row(reduce: np.ufunc, matrix: sparse.csr_array, values: Array) -> Array:
    """The least or greatest value over each row's columns. No row is empty."""
    return reduce.reduceat(values[matrix.indices], matrix.indptr[:-1])
