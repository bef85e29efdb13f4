"""The interior-point algebra of box rows, f(r) = max of d r - κ d² / 2 over lo <= d <= hi.

This is the Frisch-Newton method's treatment of the check loss (Portnoy and Koenker 1997), for any
box and with a quadratic term. A row's optimality conditions are

    r = u - v + κ d,    s = hi - d,    t = d - lo,    u s = v t = μ,    u, v, s, t >= 0,

with μ = 0 at the optimum. Eliminating u, v, s and t from a Newton step leaves one *Newton weight*,
W = 1 / (u/s + v/t + κ). The step then moves d to g - W e, where e is the row's entry of A dz.

The state x holds these quantities: x[U, j] is the u of row j, and x[U] is called a *line* of x, to
tell it from a row of the problem. A *ratio* is the inverse of the longest step length that keeps
the variables positive.
"""

from typing import Any

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.solvers.structured.jit import helper, kernel
from pqr_cvx.solvers.structured.stack import HI, KAPPA, LO, B

# The lines of x. The last two are where the corrector would take u and v if d stood still.
R, U, V, S, T, D, W, G, E, TARGET_U, TARGET_V = range(11)
LINES = 11

INFINITE = 1e40  # a side this far away needs no special case: its u or v is just μ / 1e40
STEEP = 3.0  # the width of a box that is well beyond that of a typical row of the loss
TILT = 1.85  # see ``_barrier_tilt``. At 2, one side would have no barrier as τ nears 0 or 1

# The starting point. Larger values are safer, and smaller ones save steps when they are right.
COLD_MU, WARM_MU = 0.25, 0.15  # μ over the mean absolute residual
DUAL_MARGIN = 0.1  # how far a one-sided dual starts from its bound, at least
MAX_PRODUCT = 10.0  # u s and v t over the residual: a steeper kink starts infeasible instead
MAX_START_WEIGHT = 100.0  # of a steep kink in the least-squares fit


@helper
def maximum(a: float, b: float) -> float:
    return a if a > b else b  # unlike the built-in, this vectorises


@helper
def minimum(a: float, b: float) -> float:
    return a if a < b else b


@helper
def clip(x: float, lo: float, hi: float) -> float:
    return minimum(maximum(x, lo), hi)


@helper
def _running_maximum(bits: int, a: float, b: float) -> Any:
    """The largest of a, b and a nonnegative float that is given, like the result, as its bits.

    Nonnegative floats have the order of their bits, and LLVM vectorises only an integer maximum.
    """
    other = np.float64(maximum(a, b)).view(np.int64)
    return bits if bits > other else other


@helper
def _from_bits(bits: int) -> float:
    return np.int64(bits).view(np.float64)


@helper
def _barrier_tilt(lo: float, hi: float) -> float:
    """Our weighting of the barrier: u s aims at μ (1 + tilt), and v t at μ (1 - tilt).

    An even barrier pushes the fit at an extreme quantile far beyond the data, and it takes many
    steps to come back. So the side with the smaller slope gets less of the barrier.
    """
    skew = (hi + lo) / (hi - lo)  # 2τ - 1 for the check loss
    beyond_quartiles = skew - clip(skew, -0.5, 0.5)
    return TILT * beyond_quartiles if (lo < 0) & (hi > 0) & (hi - lo < INFINITE) else 0.0


@kernel
def set_least_squares(x: Array, boxes: Array) -> None:
    """Set W and g so that a Newton step from zero lands on a weighted least-squares fit."""
    for j in range(boxes.shape[1]):
        lo, hi, kappa = boxes[LO, j], boxes[HI, j], boxes[KAPPA, j]
        if kappa > 0:
            weight = 1 / kappa if hi - lo > INFINITE else minimum(1 / kappa, hi - lo)
        else:
            is_inequality = (lo < -INFINITE) != (hi > INFINITE)
            weight = 1.0 if is_inequality else minimum(hi - lo, MAX_START_WEIGHT)
        x[W, j], x[G, j], x[D, j] = weight, weight * boxes[B, j], 0.0


@helper
def _central_dual(r: float, lo: float, hi: float, mu: float) -> float:
    """The dual of a kink on the central path, which solves r = μ / (hi - d) - μ / (d - lo)."""
    half = (hi - lo) / 2
    position = r * half / (mu + np.sqrt(mu * mu + r * half * r * half))
    return (lo + hi) / 2 + half * clip(position, -0.999999, 0.999999)


@kernel
def start(x: Array, boxes: Array, max_dual: float, is_warm: bool, given_mu: float) -> float:
    """Put every row near the central path, given e = A z. Returns μ.

    An inequality's dual starts within about ``max_dual`` of zero. If z is so near the optimum that
    μ can be given, the kinks start exactly on the path. Otherwise ``given_mu`` is zero.
    """
    total, count = 0.0, 0
    for j in range(boxes.shape[1]):
        x[R, j] = boxes[B, j] - x[E, j]
        if boxes[KAPPA, j] == 0 or boxes[LO, j] > -INFINITE or boxes[HI, j] < INFINITE:
            total += abs(x[R, j]) * minimum(boxes[HI, j] - boxes[LO, j], 1.0)
            count += 1
    mu = given_mu
    if not mu:
        mu = ((WARM_MU if is_warm else COLD_MU) * total + 1e-14) / maximum(count, 1.0)

    for j in range(boxes.shape[1]):
        r, kappa = x[R, j], boxes[KAPPA, j]
        lo, hi = maximum(boxes[LO, j], -INFINITE), minimum(boxes[HI, j], INFINITE)
        size = abs(r) / kappa if kappa > 0 else minimum(abs(r), max_dual)
        u = v = 0.0  # before the barrier's part is added
        if lo == -INFINITE and hi == INFINITE:  # a square or an equality
            d = r / kappa if kappa > 0 else 0.0
        elif lo == -INFINITE:  # an inequality, or half a square
            d, u = hi - size - DUAL_MARGIN, abs(r)
        elif hi == INFINITE:
            d, v = lo + size + DUAL_MARGIN, abs(r)
        elif given_mu or (is_warm and hi - lo > STEEP):  # a kink whose sign z already shows
            d = _central_dual(r, lo, hi, mu)
        else:  # any other kink
            d = 0.0 if lo < 0 < hi and not is_warm else (lo + hi) / 2
            u = maximum(r, 0.0) * minimum(1.0, MAX_PRODUCT / (hi - d))
            v = maximum(-r, 0.0) * minimum(1.0, MAX_PRODUCT / (d - lo))
        tilt = _barrier_tilt(lo, hi)
        x[D, j], x[S, j], x[T, j] = d, hi - d, d - lo
        x[U, j], x[V, j] = u + mu * (1 + tilt) / (hi - d), v + mu * (1 - tilt) / (d - lo)
    return mu


@kernel
def set_predictor(x: Array, boxes: Array, regularisation: float) -> float:
    """Set W, at most 1 / regularisation, and g for the step to μ = 0. Returns Σ u s + v t."""
    gap = 0.0
    for j in range(boxes.shape[1]):
        u, v, d, s, t, kappa = x[U, j], x[V, j], x[D, j], x[S, j], x[T, j], boxes[KAPPA, j]
        weight = 1 / maximum(u / s + v / t + kappa, regularisation)
        x[W, j], x[G, j] = weight, d + weight * (x[R, j] - kappa * d)
        gap += u * s + v * t
    return gap


@kernel
def predictor_ratios(x: Array, count: int) -> tuple[float, float, float, float]:
    """The predictor's primal and dual ratios, and two coefficients of the gap along its step.

    At lengths α and β, the gap becomes (1 - α) gap + (β - α) linear + α β bilinear.
    """
    primal = dual = 0
    linear = bilinear = 0.0
    for j in range(count):
        dd = x[G, j] - x[D, j] - x[W, j] * x[E, j]
        ds, dt = -dd / x[S, j], dd / x[T, j]  # relative changes. Those of u and v are -1 less these
        us, vt = x[U, j] * x[S, j], x[V, j] * x[T, j]
        primal, dual = _running_maximum(primal, ds, dt), _running_maximum(dual, -ds, -dt)
        linear += us * ds + vt * dt
        bilinear -= us * ds * (1 + ds) + vt * dt * (1 + dt)
    return 1 + _from_bits(primal), _from_bits(dual), linear, bilinear


@kernel
def set_corrector(x: Array, boxes: Array, mu: float) -> None:
    """Turn the predictor's g into the corrector's: aim at μ, with Mehrotra's second-order term."""
    for j in range(boxes.shape[1]):
        s, t, dd = x[S, j], x[T, j], x[G, j] - x[D, j] - x[W, j] * x[E, j]
        tilt = _barrier_tilt(boxes[LO, j], boxes[HI, j])
        target_u = (mu * (1 + tilt) - x[U, j] * (1 - dd / s) * dd) / s
        target_v = (mu * (1 - tilt) + x[V, j] * (1 + dd / t) * dd) / t
        x[TARGET_U, j], x[TARGET_V, j] = target_u, target_v
        x[G, j] += x[W, j] * (target_v - target_u)


@helper
def _corrector_step(x: Array, j: int) -> tuple[float, float, float]:
    """The corrector's full step in u, v and d."""
    dd = x[G, j] - x[D, j] - x[W, j] * x[E, j]
    du = x[TARGET_U, j] + x[U, j] * (dd / x[S, j] - 1)
    dv = x[TARGET_V, j] - x[V, j] * (dd / x[T, j] + 1)
    return du, dv, dd


@kernel
def corrector_ratios(x: Array, count: int) -> tuple[float, float]:
    """The corrector's primal ratio, from u and v, and its dual ratio, from s and t."""
    primal = dual = 0
    for j in range(count):
        du, dv, dd = _corrector_step(x, j)
        primal = _running_maximum(primal, -du / x[U, j], -dv / x[V, j])
        dual = _running_maximum(dual, dd / x[S, j], -dd / x[T, j])
    return _from_bits(primal), _from_bits(dual)


@kernel
def take_step(x: Array, count: int, primal: float, dual: float) -> None:
    """Take the corrector's step, at these lengths."""
    for j in range(count):
        du, dv, dd = _corrector_step(x, j)
        x[R, j] -= primal * x[E, j]
        x[U, j] += primal * du
        x[V, j] += primal * dv
        x[D, j] += dual * dd
        x[S, j] -= dual * dd
        x[T, j] += dual * dd


@kernel
def objective_and_gap(x: Array, boxes: Array, tolerance: float) -> tuple[float, float, float]:
    """Σ f(r), the duality gap that d leaves, and Σ |d|, given e = A z.

    A constraint counts as holding if it is violated by less than the tolerance.
    """
    objective = gap = dual_norm = 0.0
    for j in range(boxes.shape[1]):
        r, d, kappa = boxes[B, j] - x[E, j], x[D, j], boxes[KAPPA, j]
        lo, hi = maximum(boxes[LO, j], -INFINITE), minimum(boxes[HI, j], INFINITE)
        slope = clip(r / kappa, lo, hi) if kappa > 0 else (hi if r > 0 else lo)  # f'(r)
        dual_norm += abs(d)
        acts_as_constraint = kappa == 0 and abs(slope) > 1e3 * (1 + abs(d))  # or is a steep kink
        if acts_as_constraint and abs(r) < tolerance:
            gap += abs(d * r)
        else:
            objective += slope * (r - kappa * slope / 2)
            gap += abs((slope - d) * (r - kappa * (slope + d) / 2))
    return objective, gap, dual_norm
