"""Barrodale and Roberts' (1973) simplex method, from one vertex of a wide problem to the next.

With hundreds of columns, a step of the interior-point method costs as much as hundreds of pivots,
and a similar problem's optimum is few pivots away. Every row here is a kink:

    minimise  q'z + Σ_j max(lo_j r_j, hi_j r_j),    r = b - A z

At a vertex, as many *basic* rows as there are unknowns have r = 0. The others' duals are lo or hi
by their signs, and the vertex is optimal if the duals that balance those are within their boxes.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import blas, lapack

from pqr_cvx.arrays import Array
from pqr_cvx.solvers.problem import Answer, Guess, Problem

MANY = 50  # columns from which pivots pay
TALL = 12  # rows for each column, beyond which they no longer do
PATIENCE = 8  # pivots for each column
BATCH = 32  # pivots whose changes to the tableau are made in one matrix product
AHEAD = 40  # the most rows that one pivot passes
ZERO = 1e-7  # a residual this small is on its kink, and a dual this near a side is at it


class KinkedRows(NamedTuple):
    """The loss's rows, which are dense, and then the penalty's, which hold one unknown each."""

    X: Array
    unknowns: Array
    entries: Array
    b: Array
    lo: Array
    hi: Array
    q: Array

    def residuals(self, z: Array) -> Array:
        return self.b - np.concatenate([self.X @ z, self.entries * z[self.unknowns]])

    def pull(self, d: Array) -> Array:
        """A'd."""
        N = len(self.X)
        return d[:N] @ self.X + np.bincount(self.unknowns, self.entries * d[N:], len(self.q))


def solve(problem: Problem, guess: Guess | None) -> Answer | None:
    """The optimum, if the problem suits, the guess is a vertex, and no other optimum ties."""
    if guess is None or guess.z is None or not (kinks := _kinks(problem)):
        return None
    is_basic = np.abs(kinks.residuals(guess.z)) < ZERO
    try:
        vertex = Vertex(kinks, is_basic)
        if not vertex.is_only_optimum():
            with np.errstate(all="ignore"):  # a tie leaves a residual of zero
                vertex = Vertex(kinks, Pivots(vertex).last_basis())
    except np.linalg.LinAlgError:
        return None
    if not vertex.is_only_optimum():
        return None
    loss_dual, row_dual = np.split(vertex.d, [len(kinks.X)])
    return Answer(vertex.z, loss_dual[None, None], row_dual, np.zeros(0))


def _kinks(problem: Problem) -> KinkedRows | None:
    terms, pieces, X = problem.terms, problem.pieces, problem.columns[0].matrix
    N, p = X.shape
    if p < max(MANY, N / TALL) or not isinstance(X, np.ndarray):
        return None
    is_plain = len(terms.q) == p and pieces.lo.size == 1 and not (terms.P.nnz or len(terms.h))
    if not is_plain or (np.diff(terms.A.indptr) != 1).any():
        return None
    boxes = np.r_[pieces.hi[0] - pieces.lo[0], terms.rows.hi - terms.rows.lo]
    if pieces.kappa.any() or terms.rows.kappa.any() or np.isinf(boxes).any():
        return None
    b = np.concatenate([problem.y - pieces.knot[0], terms.rows.b])
    lo = np.concatenate([problem.weights * pieces.lo[0], terms.rows.lo])
    hi = np.concatenate([problem.weights * pieces.hi[0], terms.rows.hi])
    return KinkedRows(X, terms.A.indices, terms.A.data, b, lo, hi, terms.q)


class Vertex:
    """The point z of a basis, its residuals r, and its duals d.

    A basic row of the penalty *holds* its unknown. The loss's basic rows fix the *free* ones.
    """

    def __init__(self, kinks: KinkedRows, is_basic: Array) -> None:
        self.kinks, self.is_basic, N = kinks, is_basic, len(kinks.X)
        (self.fitted,), (self.holding,) = is_basic[:N].nonzero(), is_basic[N:].nonzero()
        self.held, entries = kinks.unknowns[self.holding], kinks.entries[self.holding]
        self.free = np.delete(np.arange(len(kinks.q)), self.held)
        if is_basic.sum() != len(kinks.q) or not 0 < len(self.free) == len(self.fitted):
            raise np.linalg.LinAlgError("These rows are not a basis.")
        self.columns = kinks.X.T[self.free]
        self.lu, self.order, is_singular = lapack.dgetrf(self.columns.take(self.fitted, 1).T)
        if is_singular:
            raise np.linalg.LinAlgError("These rows are not a basis.")

        self.z = np.zeros(len(kinks.q))
        self.z[self.held] = kinks.b[N + self.holding] / entries
        self.z[self.free] = self._solved(kinks.residuals(self.z)[self.fitted], transposed=False)
        self.r = kinks.residuals(self.z)
        self.d = np.where(is_basic, 0.0, np.where(self.r > 0, kinks.hi, kinks.lo))
        wanted = (kinks.q - kinks.pull(self.d))[self.free]
        self.d[self.fitted] = self._solved(wanted, transposed=True)
        self.d[N + self.holding] = (kinks.q - kinks.pull(self.d))[self.held] / entries

    def _solved(self, right: Array, transposed: bool) -> Array:
        return lapack.dgetrs(self.lu, self.order, right, trans=transposed)[0]

    def is_only_optimum(self) -> bool:
        """Whether every basic row's dual is strictly inside its box."""
        lo, hi, d = (line[self.is_basic] for line in (self.kinks.lo, self.kinks.hi, self.d))
        return bool((np.minimum(d - lo, hi - d) > ZERO * (hi - lo)).all())

    def tableau(self, others: Array) -> Array:
        """How the other rows' residuals (the columns) move with each fitted and holding row's."""
        kinks, count = self.kinks, len(self.free)
        losses, singles = np.split(others, [others.searchsorted(len(kinks.X))])
        unknowns, entries = (a[singles - len(kinks.X)] for a in (kinks.unknowns, kinks.entries))
        inverse = lapack.dgetri(self.lu, self.order, lwork=64 * count)[0].T
        moves = np.zeros((count, len(kinks.q)))
        moves[:, self.free] = inverse
        held = kinks.X.T[self.held]
        fitting = np.hstack(
            [inverse @ self.columns.take(losses, 1), moves.take(unknowns, 1) * entries]
        )
        holding = np.hstack([held.take(losses, 1), (self.held[:, None] == unknowns) * entries])
        holding -= held.take(self.fitted, 1) @ fitting  # the fitted rows must stay so
        holding /= kinks.entries[self.holding, None]
        return np.vstack([fitting, holding])


class Pivots:
    """Moves from a vertex. The tableau is T - U'V, where U and V have a row for each recent one."""

    def __init__(self, vertex: Vertex) -> None:
        self.kinks = kinks = vertex.kinks
        self.basic = np.concatenate([vertex.fitted, len(kinks.X) + vertex.holding])
        self.lo, self.hi, self.dual = (a[self.basic] for a in (kinks.lo, kinks.hi, vertex.d))
        (self.others,) = (~vertex.is_basic).nonzero()
        self.r, self.d, self.box = (
            a[self.others] for a in (vertex.r, vertex.d, kinks.hi - kinks.lo)
        )
        self.T = vertex.tableau(self.others)
        self.lengths = 1 + np.vecdot(self.T, self.T)  # of each edge, squared
        self.U, self.V = np.empty((BATCH, len(self.basic))), np.empty((BATCH, len(self.others)))

    def last_basis(self) -> Array:
        """Which rows are basic when no pivot is left to make, or patience is at an end."""
        for count in range(PATIENCE * len(self.basic)):
            if count and not count % BATCH:
                self.T = blas.dgemm(-1, self.V.T, self.U.T, 1, self.T.T, trans_b=1, overwrite_c=1).T
                self.lengths = 1 + np.vecdot(self.T, self.T)
            if not self._pivot(count % BATCH):
                break
        is_basic = np.zeros(len(self.kinks.b), bool)
        is_basic[self.basic] = True
        return is_basic

    def _pivot(self, done: int) -> bool:
        """Release basic row i, whose edge is the steepest, and go on to the lowest point on it.

        ``done`` pivots are in U and V already. False if no edge leads down.
        """
        excess = self.dual - np.minimum(np.maximum(self.dual, self.lo), self.hi)
        i = int((excess * excess / self.lengths).argmax())
        if abs(excess[i]) < 1e-10:
            return False
        U, V = self.U[:done], self.V[:done]
        edge = self.T[i] - U[:, i] @ V
        passed, j = self._descent(edge, excess[i])
        change = np.copysign(self.box[passed], -self.r[passed])
        self.d[passed] += change
        self.dual -= self.T[:, passed] @ change - (V[:, passed] @ change) @ U
        self.U[done], self.V[done] = self._exchange(i, j, edge, self.T[:, j] - V[:, j] @ U)
        return True

    def _descent(self, edge: Array, excess: float) -> tuple[Array, int]:
        """The rows that change sign while the objective falls, and the one at which it stops."""
        delay = edge / self.r if excess > 0 else -edge / self.r  # the lowest is reached first
        ahead = delay.argpartition(AHEAD)[:AHEAD] if len(delay) > AHEAD else np.arange(len(delay))
        ahead = ahead[delay[ahead].argsort()]
        ahead = ahead[: delay[ahead].searchsorted(0.0)]
        if not len(ahead):
            raise np.linalg.LinAlgError("The problem is unbounded.")
        rise = (np.abs(edge[ahead]) * self.box[ahead]).cumsum()
        stop = min(int(rise.searchsorted(abs(excess))), len(ahead) - 1)
        return ahead[:stop], ahead[stop]

    def _exchange(self, i: int, j: int, edge: Array, row: Array) -> tuple[Array, Array]:
        """Let row j be basic in place of row i. Returns the factors of the tableau's change."""
        pivot, length = edge[j], -self.r[j] / edge[j]
        side = self.hi[i] if length > 0 else self.lo[i]
        self.r += length * edge
        self.dual += self.d[j] * row
        self.dual[i] -= side
        self.r[j], self.d[j], self.box[j] = length, side, self.hi[i] - self.lo[i]
        self.basic[i], self.others[j] = self.others[j], self.basic[i]
        self.lo[i], self.hi[i] = self.kinks.lo[self.basic[i]], self.kinks.hi[self.basic[i]]

        square = 1 + edge @ edge
        row[i] -= 1
        edge[j] += 1
        row /= pivot
        self.dual -= self.dual[i] * row
        np.maximum(self.lengths, row * row * square, out=self.lengths)  # Harris's (1973) estimate
        self.lengths[i] = square / pivot**2
        return row, edge
