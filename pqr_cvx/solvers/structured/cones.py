"""One interior-point step for second-order cones, under Nesterov and Todd's scaling.

A cone holds the slack s = h - G z, and the dual y = -d. With J = diag(1, -1, ..., -1), the scaling
S has S s = inv(S) y = λ, and the cone adds G' S² G to the Newton system, where

    S² = η² (2 w w' - J) = η² (diag(δ, 1, ..., 1) + u u' - v v').

So a cone looks to the rest of the solver like its own rows and two more, u'G and v'G, with weights
of either sign. The split is that of Domahidi, Chu and Boyd's ECOS, which keeps each part definite.

The state x has a column for each of the cones' own rows, and then for each cone's extra two.
"""

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.solvers.structured import rows
from pqr_cvx.solvers.structured.compiled import helper, kernel
from pqr_cvx.solvers.structured.stack import Stack

# The lines of x. R, D, W, G and E mean what they do in ``rows``.
R, SLACK, SCALED, D, AXIS, DS, W, G, E, DY = range(10)  # SCALED is λ, and AXIS is w


@helper
def _dot(x: Array, a: int, b: int, lo: int, hi: int) -> float:
    """The product of lines a and b over a cone's rows after its first."""
    total = 0.0
    for j in range(np.uint64(lo + 1), np.uint64(hi)):
        total += x[a, j] * x[b, j]
    return total


@helper
def _radius(x: Array, a: int, lo: int, hi: int) -> float:
    """The square root of a'J a, kept off zero by the rounding in it."""
    top, rest = abs(x[a, lo]), np.sqrt(_dot(x, a, a, lo, hi))
    return np.sqrt((top - rest if top - rest > 1e-16 * top else 1e-16 * top) * (top + rest))


@helper
def _scale(x: Array, source: int, out: int, lo: int, hi: int, sign: float, factor: float) -> None:
    """Line out becomes factor × the source under S / η, or under its inverse if sign is -1."""
    w0, top, along = x[AXIS, lo], x[source, lo], _dot(x, AXIS, source, lo, hi)
    x[out, lo] = factor * (w0 * top + sign * along)
    turn = sign * top + along / (1 + w0)
    for j in range(np.uint64(lo + 1), np.uint64(hi)):
        x[out, j] = factor * (x[source, j] + turn * x[AXIS, j])


@helper
def _split(w0: float) -> tuple[float, float, float, float]:
    """δ, u's first entry, and the multiples of w's other entries that make u's and v's."""
    square = 2 * w0 * w0 - 1
    u0 = np.sqrt(square - 0.5 / square)
    return 0.5 / square, u0, 2 * w0 / u0, np.sqrt(2 + 1 / square) / u0


@helper
def _aim(x: Array, lo: int, hi: int, extra: int) -> None:
    """Turn g from the residual that the step should remove into d + W times that residual."""
    _, u0, u1, v1 = _split(x[AXIS, lo])
    along = _dot(x, AXIS, G, lo, hi)
    x[G, extra] = x[W, extra] * (u0 * x[G, lo] + u1 * along)
    x[G, extra + 1] = x[W, extra + 1] * v1 * along
    for j in range(np.uint64(lo), np.uint64(hi)):
        x[G, j] = x[D, j] + x[W, j] * x[G, j]


@helper
def _overshoot(x: Array, step: int, lo: int, hi: int) -> float:
    """The inverse of the longest length at which λ + length × step is in the cone."""
    radius = _radius(x, SCALED, lo, hi)
    top = (x[SCALED, lo] * x[step, lo] - _dot(x, SCALED, step, lo, hi)) / radius
    turn, total = (top + x[step, lo]) / (x[SCALED, lo] + radius), 0.0
    for j in range(np.uint64(lo + 1), np.uint64(hi)):
        entry = x[step, j] - turn * x[SCALED, j]
        total += entry * entry
    return (np.sqrt(total) - top) / radius


@kernel
def weigh(x: Array, bounds: Array, indptr: Array, data: Array, cells: Array) -> float:
    """Set the scaling, W, g for the predictor, and the extra rows' entries. Returns the gap."""
    gap, count = 0.0, bounds[-1]
    for c in range(len(bounds) - 1):
        lo, hi, extra = bounds[c], bounds[c + 1], count + 2 * c
        slack, dual = _radius(x, SLACK, lo, hi), _radius(x, D, lo, hi)
        product = -x[SLACK, lo] * x[D, lo] - _dot(x, SLACK, D, lo, hi)
        norm = np.sqrt(2 + 2 * abs(product) / (slack * dual))
        for j in range(np.uint64(lo), np.uint64(hi)):
            x[AXIS, j] = (-x[D, j] / dual - x[SLACK, j] / slack) / norm
            x[W, j], x[G, j] = dual / slack, x[R, j]
        x[AXIS, lo] = np.sqrt(1 + _dot(x, AXIS, AXIS, lo, hi))
        _scale(x, SLACK, SCALED, lo, hi, 1.0, np.sqrt(dual / slack))
        delta, u0, u1, v1 = _split(x[AXIS, lo])
        x[W, lo] *= delta
        x[W, extra], x[W, extra + 1] = dual / slack, -dual / slack
        _aim(x, lo, hi, extra)
        length = indptr[extra + 1] - indptr[extra]
        for at in range(indptr[extra], indptr[extra + 2]):
            data[at] = 0.0
        for j in range(lo, hi):
            u, v = (u0, 0.0) if j == lo else (u1 * x[AXIS, j], v1 * x[AXIS, j])
            for at in range(indptr[j], indptr[j + 1]):
                cell = indptr[count] + cells[at - indptr[0]]
                data[cell] += u * data[at]
                data[cell + length] += v * data[at]
        gap += product
    return gap


@kernel
def reach(x: Array, bounds: Array) -> tuple[float, float, float, float]:
    """Scale the step in s and y. Returns what ``rows.predict`` does. g becomes the step in d."""
    primal = dual = on_dual = on_both = 0.0
    for c in range(len(bounds) - 1):
        lo, hi, extra = bounds[c], bounds[c + 1], bounds[-1] + 2 * c
        _, u0, u1, v1 = _split(x[AXIS, lo])
        on_u = x[G, extra] - x[W, extra] * x[E, extra]
        on_v = x[G, extra + 1] - x[W, extra + 1] * x[E, extra + 1]
        for j in range(lo, hi):
            shared = u0 * on_u if j == lo else (u1 * on_u + v1 * on_v) * x[AXIS, j]
            x[G, j] += shared - x[D, j] - x[W, j] * x[E, j]
            x[DS, j] = x[R, j] - x[E, j] - x[SLACK, j]
        eta = np.sqrt(x[W, extra])
        _scale(x, DS, DS, lo, hi, 1.0, eta)
        _scale(x, G, DY, lo, hi, -1.0, -1 / eta)
        primal = max(primal, _overshoot(x, DS, lo, hi))
        dual = max(dual, _overshoot(x, DY, lo, hi))
        on_dual += x[SCALED, lo] * x[DY, lo] + _dot(x, SCALED, DY, lo, hi)
        on_both += x[DS, lo] * x[DY, lo] + _dot(x, DS, DY, lo, hi)
    return primal, dual, on_dual, on_both


@kernel
def correct(x: Array, bounds: Array, mu: float) -> None:
    """Set g for the corrector, which adds a term t with λ ∘ t = ds ∘ dy - μ e to the residual."""
    for c in range(len(bounds) - 1):
        lo, hi, extra = bounds[c], bounds[c + 1], bounds[-1] + 2 * c
        for j in range(np.uint64(lo + 1), np.uint64(hi)):
            x[G, j] = x[DS, lo] * x[DY, j] + x[DY, lo] * x[DS, j]
        top = x[DS, lo] * x[DY, lo] + _dot(x, DS, DY, lo, hi) - mu
        radius = _radius(x, SCALED, lo, hi)
        x[G, lo] = (x[SCALED, lo] * top - _dot(x, SCALED, G, lo, hi)) / (radius * radius)
        for j in range(np.uint64(lo + 1), np.uint64(hi)):
            x[G, j] = (x[G, j] - x[G, lo] * x[SCALED, j]) / x[SCALED, lo]
        _scale(x, G, G, lo, hi, -1.0, 1 / np.sqrt(x[W, extra]))
        for j in range(np.uint64(lo), np.uint64(hi)):
            x[G, j] += x[R, j]
        _aim(x, lo, hi, extra)


class ConeRows:
    """The cones of one solve. They read and write their columns of the rows' state."""

    def __init__(self, stack: Stack, state: Array) -> None:
        self.h, self.bounds, cells = stack.cones
        first, self.count = stack.rows.shape[1], len(self.h)
        indptr = stack.A.indptr[len(stack.A.indptr) - 1 - (state.shape[1] - first) :]
        self.entries = indptr, stack.A.data, cells
        self.shared = state[:, first:]
        self.x = np.zeros(self.shared.shape)
        self.shared[:] = 0
        self.shared[rows.W] = 1
        self.shared[rows.G, : self.count] = self.h

    def start(self, mu: float, price: float) -> None:
        x, tops = self.x[:, : self.count], self.bounds[:-1]
        x[R] = x[SLACK] = self.h - self.shared[rows.E, : self.count]
        x[D, tops] = -np.minimum(np.abs(x[R, tops]), price) - 0.1
        x[SLACK, tops] += np.abs(self._excess(x[R])) + self._excess(x[R]).clip(0) - mu / x[D, tops]

    def weigh(self) -> float:
        gap = weigh(self.x, self.bounds, *self.entries)
        for line, own in (rows.W, W), (rows.G, G), (rows.D, D):
            self.shared[line] = self.x[own]
        return gap

    def reach(self) -> tuple[float, float, float, float]:
        self.x[G], self.x[E] = self.shared[rows.G], self.shared[rows.E]
        return reach(self.x, self.bounds)

    def correct(self, mu: float) -> None:
        correct(self.x, self.bounds, mu)
        self.shared[rows.G] = self.x[G]

    def move(self, primal: float, dual: float) -> None:
        x = self.x[:, : self.count]
        x[SLACK] += primal * (x[R] - x[E] - x[SLACK])
        x[R] -= primal * x[E]
        x[D] += dual * x[G]

    def gap(self, slack: float) -> float:
        """The duality gap given e = A z, or infinity if z misses a cone by more than slack."""
        s = self.h - self.shared[rows.E, : self.count]
        return abs(s @ self.x[D, : self.count]) if self._excess(s).max() < slack else np.inf

    def _excess(self, vector: Array) -> Array:
        """How far each cone's part of a vector lies outside the cone."""
        squares, tops = vector**2, self.bounds[:-1]
        squares[tops] = 0
        return np.sqrt(np.add.reduceat(squares, tops)) - vector[tops]
