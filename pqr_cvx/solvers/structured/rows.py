"""One interior-point step, row by row, for f(r) = max of d r - κ d² / 2 on lo <= d <= hi.

A row's residual is r = u - v + κ d with u, v >= 0, complementary to its dual's slacks s = hi - d
and t = d - lo. A Newton step reduces all of these to one weight, W = 1 / (u/s + v/t + κ), and moves
d to g - W e, where e is the row's part of A dz.

The state x has a line for each quantity named below, and a column for each row.
"""

from typing import Any

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.solvers.structured.compiled import helper, kernel

# The last two are where u and v go if d stands still.
R, U, V, S, T, D, W, G, E, TO_U, TO_V = range(11)
LINES = 11
B, LO, HI, KAPPA = range(4)  # the lines of ``rows``

INFINITE = 1e40  # a side this far away needs no special case: its u or v is just μ / 1e40
STRONG = 3.0  # the width of a box that is well beyond a typical row's of the loss


@helper
def _max(a: float, b: float) -> float:
    return a if a > b else b  # unlike the built-in, this vectorises


@helper
def _min(a: float, b: float) -> float:
    return a if a < b else b


@helper
def _raised(bits: int, a: float, b: float) -> Any:
    """A running maximum, kept as a float's bits: they sort alike, and only integers vectorise."""
    other = np.float64(_max(a, b)).view(np.int64)
    return bits if bits > other else other


@helper
def _number(bits: int) -> float:
    return np.int64(bits).view(np.float64)


@helper
def _lean(lo: float, hi: float) -> float:
    """How much more than μ, relatively, u s aims at, and how much less v t does.

    An even barrier pushes the fit at an extreme quantile far beyond the data, and it takes many
    steps to come back. So the side with the smaller slope gets less of the barrier.
    """
    skew = (hi + lo) / (hi - lo)
    beyond = skew - _min(_max(skew, -0.5), 0.5)  # nothing between the quartiles
    return 1.85 * beyond if (lo < 0) & (hi > 0) & (hi - lo < INFINITE) else 0.0


@kernel
def weigh_for_least_squares(x: Array, rows: Array) -> None:
    """Set W and g so that the first step lands on a least-squares fit."""
    for j in range(rows.shape[1]):
        lo, hi, kappa = rows[LO, j], rows[HI, j], rows[KAPPA, j]
        if kappa > 0:
            weight = 1 / kappa if hi - lo > INFINITE else _min(1 / kappa, hi - lo)
        else:
            weight = 1.0 if (lo < -INFINITE) != (hi > INFINITE) else _min(hi - lo, 1e2)
        x[W, j], x[G, j], x[D, j] = weight, weight * rows[B, j], 0.0


@kernel
def start(x: Array, rows: Array, price: float, warm: bool, known: float) -> float:
    """Put every row near the central path, given e = A z. Returns μ.

    price is the most that an inequality's dual should have to balance. If z is so near the optimum
    that μ is ``known``, the kinks start exactly centred.
    """
    total, count = 0.0, 0
    for j in range(rows.shape[1]):
        x[R, j] = rows[B, j] - x[E, j]
        if rows[KAPPA, j] == 0 or rows[LO, j] > -INFINITE or rows[HI, j] < INFINITE:
            total += abs(x[R, j]) * _min(rows[HI, j] - rows[LO, j], 1.0)
            count += 1
    mu = known if known else ((0.15 if warm else 0.25) * total + 1e-14) / _max(count, 1.0)
    for j in range(rows.shape[1]):
        r, kappa = x[R, j], rows[KAPPA, j]
        lo, hi = _max(rows[LO, j], -INFINITE), _min(rows[HI, j], INFINITE)
        pull = abs(r) / kappa if kappa > 0 else _min(abs(r), price)
        if lo == -INFINITE and hi == INFINITE:  # a square or an equality
            d, above, below = r / kappa if kappa > 0 else 0.0, 0.0, 0.0
        elif lo == -INFINITE:  # an inequality, or half a square
            d, above, below = hi - pull - 0.1, abs(r), 0.0
        elif hi == INFINITE:
            d, above, below = lo + pull + 0.1, 0.0, abs(r)
        elif known or (warm and hi - lo > STRONG):  # z already shows which way a strong kink pulls
            half = (hi - lo) / 2
            lever = r * half / (mu + np.sqrt(mu * mu + r * half * r * half))
            d, above, below = (
                (lo + hi) / 2 + half * _min(_max(lever, -0.999999), 0.999999),
                0.0,
                0.0,
            )
        else:  # a kink, which starts infeasible if it is very steep
            d = 0.0 if lo < 0 < hi and not warm else (lo + hi) / 2
            above = _max(r, 0.0) * _min(1.0, 10 / (hi - d))
            below = _max(-r, 0.0) * _min(1.0, 10 / (d - lo))
        x[D, j], x[S, j], x[T, j] = d, hi - d, d - lo
        lean = _lean(lo, hi)
        x[U, j], x[V, j] = above + mu * (1 + lean) / (hi - d), below + mu * (1 - lean) / (d - lo)
    return mu


@kernel
def weigh(x: Array, rows: Array, floor: float) -> float:
    """Set W, at most 1 / floor, and g for the predictor. Returns the complementarity gap."""
    gap = 0.0
    for j in range(rows.shape[1]):
        u, v, d, s, t, kappa = x[U, j], x[V, j], x[D, j], x[S, j], x[T, j], rows[KAPPA, j]
        weight = 1 / _max(u / s + v / t + kappa, floor)
        x[W, j], x[G, j] = weight, d + weight * (x[R, j] - kappa * d)
        gap += u * s + v * t
    return gap


@kernel
def predict(x: Array, count: int) -> tuple[float, float, float, float]:
    """The step towards μ = 0.

    Returns the inverses of the longest primal and dual lengths, the gap's slope in the dual
    length, and its slope in the product of both.
    """
    primal = dual = 0
    on_dual = on_both = 0.0
    for j in range(count):
        dd = x[G, j] - x[D, j] - x[W, j] * x[E, j]
        ds, dt = -dd / x[S, j], dd / x[T, j]  # relative changes; u's and v's are -1 less these
        us, vt = x[U, j] * x[S, j], x[V, j] * x[T, j]
        primal, dual = _raised(primal, ds, dt), _raised(dual, -ds, -dt)
        on_dual += us * ds + vt * dt
        on_both -= us * ds * (1 + ds) + vt * dt * (1 + dt)
    return 1 + _number(primal), _number(dual), on_dual, on_both


@kernel
def correct(x: Array, rows: Array, mu: float) -> None:
    """Turn the predictor into the corrector: aim at μ, with Mehrotra's second-order term."""
    for j in range(rows.shape[1]):
        s, t, dd = x[S, j], x[T, j], x[G, j] - x[D, j] - x[W, j] * x[E, j]
        lean = _lean(rows[LO, j], rows[HI, j])
        to_u = (mu * (1 + lean) - x[U, j] * (1 - dd / s) * dd) / s
        to_v = (mu * (1 - lean) + x[V, j] * (1 + dd / t) * dd) / t
        x[TO_U, j], x[TO_V, j] = to_u, to_v
        x[G, j] += x[W, j] * (to_v - to_u)


@helper
def _changes(x: Array, j: int) -> tuple[float, float, float]:
    """The corrector's full step in u, v and d."""
    dd = x[G, j] - x[D, j] - x[W, j] * x[E, j]
    return x[TO_U, j] + x[U, j] * (dd / x[S, j] - 1), x[TO_V, j] - x[V, j] * (dd / x[T, j] + 1), dd


@helper
def _towards(product: float, mu: float) -> float:
    """The change that brings a complementary product within a factor of ten of μ."""
    return _max(_min(_max(product, 0.1 * mu), 10 * mu) - product, -10 * mu)


@kernel
def recentre(x: Array, count: int, mu: float, primal: float, dual: float) -> None:
    """Gondzio's further corrector: aim the rows that would block these lengths back inside."""
    for j in range(count):
        du, dv, dd = _changes(x, j)
        on_u = _towards((x[U, j] + primal * du) * (x[S, j] - dual * dd), mu) / x[S, j]
        on_v = _towards((x[V, j] + primal * dv) * (x[T, j] + dual * dd), mu) / x[T, j]
        x[TO_U, j] += on_u
        x[TO_V, j] += on_v
        x[G, j] += x[W, j] * (on_v - on_u)


@kernel
def reach(x: Array, count: int) -> tuple[float, float]:
    """The inverses of the longest primal and dual lengths that keep u, v, s and t positive."""
    primal = dual = 0
    for j in range(count):
        du, dv, dd = _changes(x, j)
        primal = _raised(primal, -du / x[U, j], -dv / x[V, j])
        dual = _raised(dual, dd / x[S, j], -dd / x[T, j])
    return _number(primal), _number(dual)


@kernel
def move(x: Array, count: int, primal: float, dual: float) -> None:
    """Take the corrector's step, at these lengths."""
    for j in range(count):
        du, dv, dd = _changes(x, j)
        x[R, j] -= primal * x[E, j]
        x[U, j] += primal * du
        x[V, j] += primal * dv
        x[D, j] += dual * dd
        x[S, j] -= dual * dd
        x[T, j] += dual * dd


@kernel
def measure(x: Array, rows: Array, slack: float) -> tuple[float, float, float]:
    """Σ f(b - e), the duality gap that d leaves, and Σ |d|. A constraint may miss by slack."""
    objective = gap = force = 0.0
    for j in range(rows.shape[1]):
        r, d, kappa = rows[B, j] - x[E, j], x[D, j], rows[KAPPA, j]
        lo, hi = _max(rows[LO, j], -INFINITE), _min(rows[HI, j], INFINITE)
        best = _min(_max(r / kappa, lo), hi) if kappa > 0 else (hi if r > 0 else lo)
        force += abs(d)
        if kappa == 0 and abs(best) > 1e3 * (1 + abs(d)) and abs(r) < slack:
            gap += abs(d * r)  # a constraint that holds, or a kink as steep as one
        else:
            objective += best * (r - kappa * best / 2)
            gap += abs((best - d) * (r - kappa * (best + d) / 2))
    return objective, gap, force
