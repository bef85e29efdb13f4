"""Barrodale and Roberts' (1973) simplex method, to reoptimise a wide problem from a warm start.

With hundreds of columns, an interior-point iteration costs as much as hundreds of pivots, and a
similar problem's optimum is few pivots away. Every row here is a kink:

    minimise  q'z + Σ_j max(lo_j r_j, hi_j r_j),    r = b - A z

At a vertex, as many *basic* rows as there are unknowns have r = 0. The others' duals are lo or hi
by their signs, and the vertex is optimal if the duals that balance those are within their boxes.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import blas, lapack

from pqr_cvx.arrays import Array
from pqr_cvx.solvers.problem import Answer, Problem, WarmStart

MIN_COLUMNS = 50  # from which pivots are quicker than the interior-point method
MAX_ROWS_PER_COLUMN = 12  # beyond which they no longer are
MAX_PIVOTS_PER_COLUMN = 8  # after which the interior-point method takes over
BLOCK = 32  # pivots between updates of the tableau. More make each pivot dearer, and updates rarer
MAX_BREAKPOINTS = 40  # that one pivot may pass. More save pivots, and take longer to sort
ZERO = 1e-7  # a residual this small is on its kink, and a dual this near a bound is at it
DUAL_FEASIBLE = 1e-10  # how far outside its box a dual may lie when pivoting stops


class Kinks(NamedTuple):
    """The loss's rows X, which are dense, and then the penalty's, each on one unknown."""

    X: Array
    unknowns: Array  # by row of the penalty
    entries: Array
    b: Array
    lo: Array
    hi: Array
    q: Array

    def residuals(self, z: Array) -> Array:
        return self.b - np.concatenate([self.X @ z, self.entries * z[self.unknowns]])

    def dual_residual(self, d: Array) -> Array:
        """q - A'd."""
        N = len(self.X)
        from_penalty = np.bincount(self.unknowns, self.entries * d[N:], len(self.q))
        return self.q - (d[:N] @ self.X + from_penalty)


def solve(problem: Problem, warm_start: WarmStart | None) -> Answer | None:
    """The optimum, if the problem suits, the warm start is a vertex, and the optimum is unique."""
    if warm_start is None or warm_start.z is None or not (kinks := _as_kinks(problem)):
        return None
    pivots = 0
    try:
        vertex = Vertex(kinks, is_basic=np.abs(kinks.residuals(warm_start.z)) < ZERO)
        if not vertex.is_unique_optimum():
            tableau = Tableau(vertex)
            with np.errstate(all="ignore"):  # a tie leaves a residual of zero
                pivots = tableau.optimise()
            vertex = Vertex(kinks, tableau.is_basic())  # afresh, without the pivots' rounding
    except np.linalg.LinAlgError:
        return None
    if not vertex.is_unique_optimum():
        return None
    loss_dual, row_dual = np.split(vertex.d, [len(kinks.X)])
    return Answer(vertex.z, loss_dual[None, None], row_dual, np.zeros(0), pivots)


def _as_kinks(problem: Problem) -> Kinks | None:
    terms, pieces, X = problem.terms, problem.pieces, problem.columns[0].matrix
    N, p = X.shape
    if p < max(MIN_COLUMNS, N / MAX_ROWS_PER_COLUMN) or not isinstance(X, np.ndarray):
        return None
    is_one_regression = len(terms.q) == p and pieces.lo.size == 1
    if not is_one_regression or terms.P.nnz or len(terms.h) or (np.diff(terms.A.indptr) != 1).any():
        return None
    box_widths = np.r_[pieces.hi[0] - pieces.lo[0], terms.rows.hi - terms.rows.lo]
    if pieces.kappa.any() or terms.rows.kappa.any() or np.isinf(box_widths).any():
        return None
    b = np.concatenate([problem.y - pieces.knot[0], terms.rows.b])
    lo = np.concatenate([problem.weights * pieces.lo[0], terms.rows.lo])
    hi = np.concatenate([problem.weights * pieces.hi[0], terms.rows.hi])
    return Kinks(X, terms.A.indices, terms.A.data, b, lo, hi, terms.q)


class Vertex:
    """The point z of a basis, its residuals r, and its duals d.

    A basic row of the penalty makes its unknown *fixed*. The loss's basic rows determine the *free*
    unknowns, so only that square part of X is factorised.
    """

    def __init__(self, kinks: Kinks, is_basic: Array) -> None:
        self.kinks, self.is_basic, N = kinks, is_basic, len(kinks.X)
        (self.loss_rows,), (self.penalty_rows,) = is_basic[:N].nonzero(), is_basic[N:].nonzero()
        self.fixed, entries = kinks.unknowns[self.penalty_rows], kinks.entries[self.penalty_rows]
        self.free = np.delete(np.arange(len(kinks.q)), self.fixed)
        if is_basic.sum() != len(kinks.q) or not 0 < len(self.free) == len(self.loss_rows):
            raise np.linalg.LinAlgError("These rows are not a basis.")
        self.free_columns = kinks.X.T[self.free]
        self.lu, self.swaps, is_singular = lapack.dgetrf(
            self.free_columns.take(self.loss_rows, 1).T
        )
        if is_singular:
            raise np.linalg.LinAlgError("These rows are not a basis.")

        self.z = np.zeros(len(kinks.q))
        self.z[self.fixed] = kinks.b[N + self.penalty_rows] / entries
        self.z[self.free] = self._solve(kinks.residuals(self.z)[self.loss_rows], transposed=False)
        self.r = kinks.residuals(self.z)
        self.d = np.where(is_basic, 0.0, np.where(self.r > 0, kinks.hi, kinks.lo))
        self.d[self.loss_rows] = self._solve(
            kinks.dual_residual(self.d)[self.free], transposed=True
        )
        self.d[N + self.penalty_rows] = kinks.dual_residual(self.d)[self.fixed] / entries

    def _solve(self, right_side: Array, transposed: bool) -> Array:
        return lapack.dgetrs(self.lu, self.swaps, right_side, trans=transposed)[0]

    def is_unique_optimum(self) -> bool:
        """Whether every basic row's dual is strictly inside its box."""
        lo, hi, d = (values[self.is_basic] for values in (self.kinks.lo, self.kinks.hi, self.d))
        return bool((np.minimum(d - lo, hi - d) > ZERO * (hi - lo)).all())

    def edges(self, nonbasic: Array) -> Array:
        """By basic and nonbasic row: how the second's residual changes with the first's."""
        kinks, N, count = self.kinks, len(self.kinks.X), len(self.free)
        in_loss, in_penalty = np.split(nonbasic, [nonbasic.searchsorted(N)])
        unknowns, entries = kinks.unknowns[in_penalty - N], kinks.entries[in_penalty - N]

        # A basic row of the loss moves the free unknowns.
        inverse = lapack.dgetri(self.lu, self.swaps, lwork=64 * count)[0].T
        moves = np.zeros((count, len(kinks.q)))
        moves[:, self.free] = inverse
        of_loss = np.hstack(
            [inverse @ self.free_columns.take(in_loss, 1), moves.take(unknowns, 1) * entries]
        )

        # One of the penalty moves its own unknown, and the free ones keep the loss's rows basic.
        fixed_columns = kinks.X.T[self.fixed]
        of_penalty = np.hstack(
            [fixed_columns.take(in_loss, 1), (self.fixed[:, None] == unknowns) * entries]
        )
        of_penalty -= fixed_columns.take(self.loss_rows, 1) @ of_loss
        of_penalty /= kinks.entries[self.penalty_rows, None]
        return np.vstack([of_loss, of_penalty])


class Tableau:
    """The edges from the current vertex, as T - U'V. U and V have a row for each recent pivot.

    Basic rows are indexed by i, and have lo, hi and ``basic_dual``. Nonbasic rows are indexed by j,
    and have r, d and ``box_width``.
    """

    def __init__(self, vertex: Vertex) -> None:
        self.kinks = kinks = vertex.kinks
        self.basic = basic = np.concatenate([vertex.loss_rows, len(kinks.X) + vertex.penalty_rows])
        self.lo, self.hi, self.basic_dual = kinks.lo[basic], kinks.hi[basic], vertex.d[basic]
        self.nonbasic = nonbasic = np.flatnonzero(~vertex.is_basic)
        self.r, self.d = vertex.r[nonbasic], vertex.d[nonbasic]
        self.box_width = (kinks.hi - kinks.lo)[nonbasic]
        self.T = vertex.edges(nonbasic)
        self.squared_lengths = 1 + np.vecdot(self.T, self.T)  # of the edges
        self.U, self.V = np.empty((BLOCK, len(basic))), np.empty((BLOCK, len(nonbasic)))

    def is_basic(self) -> Array:
        is_basic = np.zeros(len(self.kinks.b), bool)
        is_basic[self.basic] = True
        return is_basic

    def optimise(self) -> int:
        """Pivot until no edge descends, or up to the limit. Returns the number of pivots."""
        limit = MAX_PIVOTS_PER_COLUMN * len(self.basic)
        for count in range(limit):
            if count and not count % BLOCK:  # T -= U'V, in place
                self.T = blas.dgemm(-1, self.V.T, self.U.T, 1, self.T.T, trans_b=1, overwrite_c=1).T
                self.squared_lengths = 1 + np.vecdot(self.T, self.T)
            if not self._pivot(recent=count % BLOCK):
                return count
        return limit

    def _pivot(self, recent: int) -> bool:
        """Follow the steepest edge to its lowest point. False if no edge descends."""
        infeasibility = self.basic_dual - np.minimum(np.maximum(self.basic_dual, self.lo), self.hi)
        i = int((infeasibility * infeasibility / self.squared_lengths).argmax())
        if abs(infeasibility[i]) < DUAL_FEASIBLE:
            return False
        U, V = self.U[:recent], self.V[:recent]
        edge = self.T[i] - U[:, i] @ V
        passed, j = self._ratio_test(edge, infeasibility[i])
        flips = np.copysign(self.box_width[passed], -self.r[passed])  # to their other bounds
        self.d[passed] += flips
        self.basic_dual -= self.T[:, passed] @ flips - (V[:, passed] @ flips) @ U
        self.U[recent], self.V[recent] = self._exchange(i, j, edge, self.T[:, j] - V[:, j] @ U)
        return True

    def _ratio_test(self, edge: Array, infeasibility: float) -> tuple[Array, int]:
        """The rows that change sign while the objective falls, and the one at which it stops."""
        # A row's breakpoint is at a distance of -1 / key, so the lowest key is reached first.
        key = edge / self.r if infeasibility > 0 else -edge / self.r
        ahead = np.arange(len(key))
        if len(key) > MAX_BREAKPOINTS:
            ahead = key.argpartition(MAX_BREAKPOINTS)[:MAX_BREAKPOINTS]
        ahead = ahead[key[ahead].argsort()]
        ahead = ahead[: key[ahead].searchsorted(0.0)]
        if not len(ahead):
            raise np.linalg.LinAlgError("The problem is unbounded.")
        slope_gained = (np.abs(edge[ahead]) * self.box_width[ahead]).cumsum()
        stop = min(int(slope_gained.searchsorted(abs(infeasibility))), len(ahead) - 1)
        return ahead[:stop], ahead[stop]

    def _exchange(self, i: int, j: int, edge: Array, column: Array) -> tuple[Array, Array]:
        """Make row j basic in place of row i. Returns the factors of the tableau's rank-one update.

        ``edge`` and ``column`` are the tableau's row i and column j.
        """
        pivot, step = edge[j], -self.r[j] / edge[j]
        bound = self.hi[i] if step > 0 else self.lo[i]
        self.r += step * edge
        self.basic_dual += self.d[j] * column
        self.basic_dual[i] -= bound
        self.r[j], self.d[j], self.box_width[j] = step, bound, self.hi[i] - self.lo[i]
        self.basic[i], self.nonbasic[j] = self.nonbasic[j], self.basic[i]
        self.lo[i], self.hi[i] = self.kinks.lo[self.basic[i]], self.kinks.hi[self.basic[i]]

        squared_length = 1 + edge @ edge
        column[i] -= 1
        edge[j] += 1
        column /= pivot
        self.basic_dual -= self.basic_dual[i] * column
        # Until the next update of T, the edges' lengths are Harris's (1973) Devex estimates.
        np.maximum(self.squared_lengths, column * column * squared_length, out=self.squared_lengths)
        self.squared_lengths[i] = squared_length / pivot**2
        return column, edge
