"""Mehrotra's predictor-corrector method for

    minimise  z'Pz / 2 + q'z + Σ_j f_j(b_j - a_j'z),   f(r) = max of d r - κ d² / 2 on lo <= d <= hi

One kind of row covers everything. The check loss has [lo, hi] = c [τ - 1, τ], an absolute value a
symmetric box, an inequality one infinite side, an equality two, and a square two and κ > 0.

A row's residual is r = u - v + κ d with u, v >= 0, complementary to its dual's slacks s = hi - d
and t = d - lo. A Newton step reduces all of these to one weight, W = 1 / (u/s + v/t + κ).
"""

from typing import NamedTuple

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.solvers.structured import newton
from pqr_cvx.solvers.structured.kernels import fill, kernel, outer_kernel
from pqr_cvx.solvers.structured.newton import Factors, Structure

INFINITE = 1e40  # a side this far away needs no special case: its u or v is just μ / 1e40
MAX_ITERATIONS = 200
DAMPING = 0.9995  # the share of the way to the boundary that a step goes
GAP = 1e-9  # the duality gap that certifies an optimum, relative to the objective
FEASIBLE = 1e-8  # the dual residual that goes with it, relative to the dual
ROUNDING = 1e-15  # what floating point leaves in a residual, relative to the largest variable
SOFTNESS = 1e-4  # W stays below 1 / (this × μ), or steep rows would drown the rest in rounding


class Rows(NamedTuple):
    b: Array
    lo: Array
    hi: Array
    kappa: Array


class Point(NamedTuple):
    """The iterate, and work space, with one entry per row."""

    r: Array
    u: Array
    v: Array
    d: Array
    s: Array
    t: Array
    W: Array
    g: Array  # the dual that the step would reach if z stood still
    e: Array  # A dz
    trial: Array  # the predictor's step in d


@kernel
def _direction(A: Structure, F: Factors, x: Point, z: Array, q: Array, dz: Array) -> None:
    """Solve for dz, and set e = A dz.

    A lifted row's unknown is minus its step in d. Its huge W must multiply nothing on the way.
    """
    lifted, first = A.lifted, len(x.d) - len(A.lifted)
    d, W, g, e = x.d[first:], x.W[first:], x.g[first:], x.e[first:]
    wanted = np.empty(len(lifted))
    for j in range(len(lifted)):
        if lifted[j] >= 0:
            wanted[j] = g[j] - d[j]
            g[j] = d[j]
    newton.imbalance(A, x.g, z, q, dz)
    for j in range(len(lifted)):
        if lifted[j] >= 0:
            dz[lifted[j]] = wanted[j] / W[j]
    newton.solve(A, F, dz)
    newton.multiply(A, dz, x.e)
    for j in range(len(lifted)):
        if lifted[j] >= 0:
            g[j] += wanted[j]
            e[j] = (dz[lifted[j]] + wanted[j]) / W[j]
            dz[lifted[j]] = 0.0


@outer_kernel
def _start(A: Structure, F: Factors, rows: Rows, q: Array, x: Point, z: Array, dz: Array) -> None:
    """Start z at a least-squares fit, and every row near the central path."""
    b, lo, hi, kappa = rows
    r, u, v, d, s, t, W, g, e, _ = x
    for j in range(len(b)):
        lo[j], hi[j] = max(lo[j], -INFINITE), min(hi[j], INFINITE)
        W[j] = 1 / kappa[j] if kappa[j] > 0 else min(hi[j] - lo[j], 1e2) if hi[j] > 0 else 1.0
        g[j], d[j] = W[j] * b[j], 0.0
    newton.factorise(A, W, F)
    _direction(A, F, x, z, q, dz)
    price = 1.0  # the most that an inequality's dual should have to balance
    for i in range(len(z)):
        z[i], price = dz[i], max(price, abs(q[i]))
    total, count = 0.0, 0
    for j in range(len(b)):
        r[j] = b[j] - e[j]
        if kappa[j] == 0:
            total += abs(r[j]) * min(hi[j] - lo[j], 1.0)
            count += 1
    mu = (0.25 * total + 1e-14) / max(count, 1)
    for j in range(len(b)):
        if kappa[j] > 0:  # a square
            d[j], above, below = r[j] / kappa[j], 0.0, 0.0
        elif hi[j] == 0:  # an inequality
            d[j], above, below = -min(abs(r[j]), price) - 0.1, abs(r[j]), 0.0
        else:  # a kink, which starts infeasible if it is very steep
            d[j] = 0.0
            above = max(r[j], 0.0) * min(1.0, 10 / hi[j])
            below = max(-r[j], 0.0) * min(1.0, -10 / lo[j])
        s[j], t[j] = hi[j] - d[j], d[j] - lo[j]
        u[j], v[j] = above + mu / s[j], below + mu / t[j]


@kernel
def _weigh(x: Point, kappa: Array, floor: float) -> float:
    """Set W, and g for the predictor. Returns the complementarity gap."""
    r, u, v, d, s, t, W, g, _, _ = x
    gap = 0.0
    for j in range(len(r)):
        W[j] = 1 / max(u[j] / s[j] + v[j] / t[j] + kappa[j], floor)
        g[j] = d[j] + W[j] * (r[j] - kappa[j] * d[j])
        gap += u[j] * s[j] + v[j] * t[j]
    return gap


@kernel
def _predict(x: Point, gap: float, together: bool) -> float:
    """The gap that the longest feasible step towards μ = 0 would leave."""
    _, u, v, d, s, t, W, g, e, trial = x
    above = below = on_dual = on_both = 0.0
    for j in range(len(u)):
        dd = g[j] - d[j] - W[j] * e[j]
        trial[j] = dd
        ds, dt = -dd / s[j], dd / t[j]  # relative changes; those of u and v are -1 less these
        above, below = max(above, max(ds, dt)), max(below, max(-ds, -dt))
        us, vt = u[j] * s[j], v[j] * t[j]
        on_dual += us * ds + vt * dt
        on_both += us * ds * ds + vt * dt * dt
    on_primal, on_both = -gap - on_dual, -on_dual - on_both
    primal, dual = 1 / (1 + above), 1 / max(1.0, below)
    if together:
        primal = dual = min(primal, dual)
    return gap + primal * on_primal + dual * on_dual + primal * dual * on_both


@kernel
def _targets(
    u: float, v: float, s: float, t: float, trial: float, mu: float
) -> tuple[float, float]:
    """Where u and v should go if d stood still: μ / slack, with Mehrotra's second-order term."""
    return (mu - u * (1 - trial / s) * trial) / s, (mu + v * (1 + trial / t) * trial) / t


@kernel
def _correct(x: Point, mu: float) -> None:
    """Turn the predictor's g into the corrector's."""
    _, u, v, _, s, t, W, g, _, trial = x
    for j in range(len(u)):
        to_u, to_v = _targets(u[j], v[j], s[j], t[j], trial[j], mu)
        g[j] += W[j] * (to_v - to_u)


@kernel
def _step(x: Point, mu: float, together: bool) -> float:
    """Move as far as keeps u, v, s and t positive. Returns the primal step's length."""
    r, u, v, d, s, t, W, g, e, trial = x
    primal = dual = DAMPING
    for j in range(len(u)):
        dd = g[j] - d[j] - W[j] * e[j]
        to_u, to_v = _targets(u[j], v[j], s[j], t[j], trial[j], mu)
        du, dv = to_u + u[j] * (dd / s[j] - 1), to_v - v[j] * (dd / t[j] + 1)
        primal = max(primal, max(-du / u[j], -dv / v[j]))
        dual = max(dual, max(dd / s[j], -dd / t[j]))
        g[j], W[j], trial[j] = dd, du, dv
    primal, dual = DAMPING / primal, DAMPING / dual
    if together:
        primal = dual = min(primal, dual)
    for j in range(len(u)):
        r[j] -= primal * e[j]
        u[j] += primal * W[j]
        v[j] += primal * trial[j]
    for j in range(len(u)):
        d[j] += dual * g[j]
        s[j] -= dual * g[j]
        t[j] += dual * g[j]
    return primal


@kernel
def _certify(
    A: Structure, rows: Rows, q: Array, x: Point, z: Array, work: Array, mass: float
) -> float:
    """The objective if z and d, taken by themselves, prove it optimal, and otherwise NaN.

    mass is the total weight of the loss, and so the size of an objective without outliers. The
    gap is held to it when outliers inflate the objective, since the slopes would otherwise drift.
    """
    b, lo, hi, kappa = rows
    newton.multiply(A, z, x.e)
    objective = newton.imbalance(A, x.d, z, q, work) / 2
    gap = dual = 0.0
    force, largest, reach = mass, 0.0, 1.0
    for j in range(len(b)):
        reach = max(reach, 100 * abs(b[j]))  # a z far beyond the data earns no allowance
    for i in range(len(z)):
        objective += q[i] * z[i]
        dual, largest = dual + abs(work[i]), max(largest, min(abs(z[i]), reach))
    for j in range(len(b)):
        r, d = b[j] - x.e[j], x.d[j]
        side = hi[j] if r > 0 else lo[j]
        force += abs(d)
        if kappa[j] > 0:
            objective += r * r / (2 * kappa[j])
            gap += (r - kappa[j] * d) ** 2 / (2 * kappa[j])
        elif abs(side) > 1e3 * (1 + abs(d)) and abs(r) < GAP + ROUNDING * largest:
            gap += abs(d * r)  # a constraint that holds, or a kink as steep as one
        else:
            objective += side * r
            gap += abs(r) * (x.s[j] if r > 0 else x.t[j])
    allowed = GAP * min(mass, max(abs(objective), 1e-5 * mass)) + ROUNDING * largest * force
    return objective if gap <= allowed and dual <= FEASIBLE * force else np.nan


@outer_kernel
def minimise(A: Structure, rows: Rows, q: Array, mass: float) -> tuple[Array, float, int]:
    """Returns z, the objective and the iterations taken, or -1 for those without a certificate."""
    M = len(rows.b)
    w = np.empty((10, M))
    x = Point(w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9])
    z, dz, F = np.empty(len(q)), np.empty(len(q)), newton.allocate(A)
    fill(z, 0.0)
    _start(A, F, rows, q, x, z, dz)
    together = len(A.P_data) > 0  # a quadratic term ties the primal and dual steps
    for j in range(M):
        together |= rows.kappa[j] > 0
    gap = 1.0 * M
    for iteration in range(MAX_ITERATIONS):
        gap = _weigh(x, rows.kappa, SOFTNESS * min(gap / M, 1e-2))
        if gap < GAP * mass:
            objective = _certify(A, rows, q, x, z, dz, mass)
            if objective == objective:
                return z, objective, iteration
        if not gap > 1e-60:
            break
        newton.factorise(A, x.W, F)
        _direction(A, F, x, z, q, dz)
        shrink = max(_predict(x, gap, together) / gap, 0.0)
        mu = shrink**3 * gap / (2 * M)
        _correct(x, mu)
        _direction(A, F, x, z, q, dz)
        length = _step(x, mu, together)
        for i in range(len(z)):
            z[i] += length * dz[i]
    return z, np.nan, -1
