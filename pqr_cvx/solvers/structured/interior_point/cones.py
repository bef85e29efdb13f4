"""The interior-point algebra of second-order cones, under Nesterov and Todd's (1997) scaling.

A cone holds the slack s = h - G z, and the dual y = -d. With J = diag(1, -1, ..., -1), the scaling
S has S s = inv(S) y = λ, and the cone adds G' S² G to the normal equations, where

    S² = η² (2 w w' - J) = η² (diag(δ, 1, ..., 1) + u u' - v v').

So to the rest of the solver a cone is its own rows of G and two *extra rows*, u'G and v'G, with
Newton weights η² and -η². The split is that of ECOS (Domahidi, Chu and Boyd 2013), which keeps the
system sparse and quasidefinite.

The state x has a column for each row of G, and then for each extra row. One cone has the columns
from lo to hi, and its *tail* is all of those but the first.
"""

import numpy as np
from numba import uint64

from pqr_cvx.arrays import Array
from pqr_cvx.solvers.structured.interior_point import boxes
from pqr_cvx.solvers.structured.jit import helper, kernel
from pqr_cvx.solvers.structured.stack import Stack

# The lines of x. R, D, W, G and E are as in ``boxes``, POINT is the scaling point w, and DS and DY
# are the scaled steps in s and y.
R, SLACK, LAMBDA, D, POINT, DS, W, G, E, DY = range(10)


class ConeRows:
    """The cones of one solve. Each method does for them what its namesake in ``boxes`` does.

    ``shared`` is their columns of the box rows' state, where Newton steps are read and written.
    """

    def __init__(self, stack: Stack, state: Array) -> None:
        self.h, self.starts, self.count = stack.h, stack.cone_starts, len(stack.h)
        indptr = stack.A.indptr[stack.box_rows - stack.loss_rows :]
        self.entries = indptr, stack.A.data, stack.extra_entries
        self.shared = state[:, stack.box_rows :]
        self.x = np.zeros(self.shared.shape)
        # As ``boxes.set_least_squares``, with a weight of one on each row.
        self.shared[:] = 0
        self.shared[boxes.W] = 1
        self.shared[boxes.G, : self.count] = self.h

    def start(self, mu: float, max_dual: float) -> None:
        x, firsts = self.x[:, : self.count], self.starts[:-1]
        x[R] = x[SLACK] = self.h - self.shared[boxes.E, : self.count]
        x[D, firsts] = -np.minimum(np.abs(x[R, firsts]), max_dual) - boxes.DUAL_MARGIN
        violation = self._violation(x[R])
        x[SLACK, firsts] += np.abs(violation) + violation.clip(0) - mu / x[D, firsts]

    def set_predictor(self) -> float:
        gap = _set_predictor(self.x, self.starts, *self.entries)
        for shared, own in (boxes.W, W), (boxes.G, G), (boxes.D, D):
            self.shared[shared] = self.x[own]
        return gap

    def ratios(self) -> tuple[float, float, float, float]:
        """As ``boxes.predictor_ratios``, for the predictor or the corrector."""
        self.x[G], self.x[E] = self.shared[boxes.G], self.shared[boxes.E]
        return _ratios(self.x, self.starts)

    def set_corrector(self, mu: float) -> None:
        _set_corrector(self.x, self.starts, mu)
        self.shared[boxes.G] = self.x[G]

    def take_step(self, primal: float, dual: float) -> None:
        x = self.x[:, : self.count]
        x[SLACK] += primal * (x[R] - x[E] - x[SLACK])
        x[R] -= primal * x[E]
        x[D] += dual * x[G]

    def gap(self, tolerance: float) -> float:
        """The duality gap given e = A z, or infinity if z misses a cone by the tolerance."""
        s = self.h - self.shared[boxes.E, : self.count]
        return abs(s @ self.x[D, : self.count]) if self._violation(s).max() < tolerance else np.inf

    def _violation(self, vector: Array) -> Array:
        """By cone, the norm of a vector's tail less its first entry."""
        squares, firsts = vector**2, self.starts[:-1]
        squares[firsts] = 0
        return np.sqrt(np.add.reduceat(squares, firsts)) - vector[firsts]


@helper
def _tail_dot(x: Array, a: int, b: int, lo: int, hi: int) -> float:
    """The inner product of the tails of lines a and b."""
    total = 0.0
    for j in range(uint64(lo + 1), uint64(hi)):
        total += x[a, j] * x[b, j]
    return total


@helper
def _hyperbolic_norm(x: Array, a: int, lo: int, hi: int) -> float:
    """The square root of a'J a, which is no smaller than its own rounding error."""
    first, tail = abs(x[a, lo]), np.sqrt(_tail_dot(x, a, a, lo, hi))
    return np.sqrt(boxes.maximum(first - tail, 1e-16 * first) * (first + tail))


@helper
def _scale(x: Array, source: int, out: int, lo: int, hi: int, sign: float, factor: float) -> None:
    """Line ``out`` becomes factor × (S / η) ** sign × line ``source``, where sign is ±1."""
    w0, first, along = x[POINT, lo], x[source, lo], _tail_dot(x, POINT, source, lo, hi)
    x[out, lo] = factor * (w0 * first + sign * along)
    multiple = sign * first + along / (1 + w0)
    for j in range(uint64(lo + 1), uint64(hi)):
        x[out, j] = factor * (x[source, j] + multiple * x[POINT, j])


@helper
def _split(w0: float) -> tuple[float, float, float, float]:
    """δ, u's first entry, and the multiples of w's tail that make the tails of u and v."""
    square = 2 * w0 * w0 - 1
    u0 = np.sqrt(square - 0.5 / square)
    return 0.5 / square, u0, 2 * w0 / u0, np.sqrt(2 + 1 / square) / u0


@helper
def _weight_residual(x: Array, lo: int, hi: int, extra: int) -> None:
    """Turn line G from the residual that the step should remove into d + W × that residual."""
    _, u0, u1, v1 = _split(x[POINT, lo])
    along = _tail_dot(x, POINT, G, lo, hi)
    x[G, extra] = x[W, extra] * (u0 * x[G, lo] + u1 * along)
    x[G, extra + 1] = x[W, extra + 1] * v1 * along
    for j in range(uint64(lo), uint64(hi)):
        x[G, j] = x[D, j] + x[W, j] * x[G, j]


@helper
def _ratio(x: Array, step: int, lo: int, hi: int) -> float:
    """The inverse of the longest length at which λ + length × line ``step`` is in the cone."""
    norm = _hyperbolic_norm(x, LAMBDA, lo, hi)
    first = (x[LAMBDA, lo] * x[step, lo] - _tail_dot(x, LAMBDA, step, lo, hi)) / norm
    multiple, squares = (first + x[step, lo]) / (x[LAMBDA, lo] + norm), 0.0
    for j in range(uint64(lo + 1), uint64(hi)):
        entry = x[step, j] - multiple * x[LAMBDA, j]
        squares += entry * entry
    return (np.sqrt(squares) - first) / norm


@kernel
def _set_predictor(
    x: Array, starts: Array, indptr: Array, data: Array, extra_entries: Array
) -> float:
    """Set the scaling, W, g and the extra rows' entries in A. Returns Σ s'y."""
    gap, count = 0.0, starts[-1]
    for cone in range(len(starts) - 1):
        lo, hi, extra = starts[cone], starts[cone + 1], count + 2 * cone
        slack, dual = _hyperbolic_norm(x, SLACK, lo, hi), _hyperbolic_norm(x, D, lo, hi)
        product = -x[SLACK, lo] * x[D, lo] - _tail_dot(x, SLACK, D, lo, hi)
        gap += product

        # The scaling point w, and λ. The ratio of the two norms is η².
        norm = np.sqrt(2 + 2 * abs(product) / (slack * dual))
        for j in range(uint64(lo), uint64(hi)):
            x[POINT, j] = (-x[D, j] / dual - x[SLACK, j] / slack) / norm
            x[W, j], x[G, j] = dual / slack, x[R, j]
        x[POINT, lo] = np.sqrt(1 + _tail_dot(x, POINT, POINT, lo, hi))
        _scale(x, SLACK, LAMBDA, lo, hi, 1.0, np.sqrt(dual / slack))

        delta, u0, u1, v1 = _split(x[POINT, lo])
        x[W, lo] *= delta
        x[W, extra], x[W, extra + 1] = dual / slack, -dual / slack
        _weight_residual(x, lo, hi, extra)

        # The extra rows u'G and v'G, which have one length and one pattern.
        length = indptr[extra + 1] - indptr[extra]
        for at in range(indptr[extra], indptr[extra + 2]):
            data[at] = 0.0
        for j in range(lo, hi):
            u, v = (u0, 0.0) if j == lo else (u1 * x[POINT, j], v1 * x[POINT, j])
            for at in range(indptr[j], indptr[j + 1]):
                entry = indptr[count] + extra_entries[at - indptr[0]]
                data[entry] += u * data[at]
                data[entry + length] += v * data[at]
    return gap


@kernel
def _ratios(x: Array, starts: Array) -> tuple[float, float, float, float]:
    """Besides finding the ratios, this sets DS and DY, and turns line G into the step in d."""
    primal = dual = linear = bilinear = 0.0
    for cone in range(len(starts) - 1):
        lo, hi, extra = starts[cone], starts[cone + 1], starts[-1] + 2 * cone
        _, u0, u1, v1 = _split(x[POINT, lo])
        along_u = x[G, extra] - x[W, extra] * x[E, extra]
        along_v = x[G, extra + 1] - x[W, extra + 1] * x[E, extra + 1]
        for j in range(lo, hi):
            from_extra = u0 * along_u if j == lo else (u1 * along_u + v1 * along_v) * x[POINT, j]
            x[G, j] += from_extra - x[D, j] - x[W, j] * x[E, j]
            x[DS, j] = x[R, j] - x[E, j] - x[SLACK, j]
        eta = np.sqrt(x[W, extra])
        _scale(x, DS, DS, lo, hi, 1.0, eta)
        _scale(x, G, DY, lo, hi, -1.0, -1 / eta)
        primal = max(primal, _ratio(x, DS, lo, hi))
        dual = max(dual, _ratio(x, DY, lo, hi))
        linear += x[LAMBDA, lo] * x[DY, lo] + _tail_dot(x, LAMBDA, DY, lo, hi)
        bilinear += x[DS, lo] * x[DY, lo] + _tail_dot(x, DS, DY, lo, hi)
    return primal, dual, linear, bilinear


@kernel
def _set_corrector(x: Array, starts: Array, mu: float) -> None:
    """Add inv(S) t to the residual, where λ ∘ t = ds ∘ dy - (μ, 0) and ∘ is the Jordan product."""
    for cone in range(len(starts) - 1):
        lo, hi, extra = starts[cone], starts[cone + 1], starts[-1] + 2 * cone
        first = x[DS, lo] * x[DY, lo] + _tail_dot(x, DS, DY, lo, hi) - mu
        for j in range(uint64(lo + 1), uint64(hi)):
            x[G, j] = x[DS, lo] * x[DY, j] + x[DY, lo] * x[DS, j]

        # Solve for t, in line G.
        norm = _hyperbolic_norm(x, LAMBDA, lo, hi)
        x[G, lo] = (x[LAMBDA, lo] * first - _tail_dot(x, LAMBDA, G, lo, hi)) / (norm * norm)
        for j in range(uint64(lo + 1), uint64(hi)):
            x[G, j] = (x[G, j] - x[G, lo] * x[LAMBDA, j]) / x[LAMBDA, lo]

        _scale(x, G, G, lo, hi, -1.0, 1 / np.sqrt(x[W, extra]))
        for j in range(uint64(lo), uint64(hi)):
            x[G, j] += x[R, j]
        _weight_residual(x, lo, hi, extra)
