"""Join the loss to the presolved penalty, and run the interior-point method."""

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.errors import SolverError
from pqr_cvx.losses import CheckLoss, Loss
from pqr_cvx.solvers.scaling import Scaled
from pqr_cvx.solvers.structured import screening
from pqr_cvx.solvers.structured.presolve import Presolved, without_penalty

MAX_SKYLINE = 30_000_000  # entries; a wider system is better served by a general sparse solver


def solve(scaled: Scaled, terms: Presolved, lam: float) -> tuple[Array, float]:
    """The scaled effects and coefficients, and the objective in the user's units."""
    program, s = scaled.program, scaled.scale
    panel, loss = program.panel, program.loss
    if len(terms.base) and terms.base[-1] > MAX_SKYLINE:
        raise SolverError('The penalty links too many effects for "structured". Use "clarabel".')
    X, y = np.ascontiguousarray(panel.design.T), scaled.y / s
    weights = panel.weights * (len(y) / panel.weights.sum())
    K, n = len(loss.weights), program.shapes[0][0]
    if n == 0 and not program.active and not program.constraints and isinstance(loss, CheckLoss):
        fits = [screening.solve(X, y, weights, tau, _one_quantile) for tau in loss.quantiles]
        objective = float(loss.weights @ [value for _, value in fits])
        return np.concatenate([beta for beta, _ in fits]), objective * scaled.unit
    slots = terms.place[: len(terms.place) - K * len(X)]
    slots = np.tile(slots, K) if len(slots) == n else slots
    starts = panel.starts if n else panel.starts[:1]
    z, objective = _minimise(
        X, y, weights, loss, starts, slots.reshape(K, n), terms, s, lam / scaled.unit
    )
    return z[terms.place], objective * scaled.unit + lam * terms.offset


def _one_quantile(X: Array, y: Array, weights: Array, tau: float) -> tuple[Array, float]:
    loss, none = CheckLoss(np.array([tau]), np.ones(1)), np.zeros((1, 0), np.int64)
    return _minimise(X, y, weights, loss, none[0], none, without_penalty(len(X)), 1.0, 1.0)


def _minimise(
    X: Array,
    y: Array,
    weights: Array,
    loss: Loss,
    starts: Array,
    slots: Array,
    terms: Presolved,
    s: float,
    lam: float,
) -> tuple[Array, float]:
    """Minimise loss(y - fit(z)) + lam * terms(s z)."""
    from pqr_cvx.solvers.structured.entry import minimise  # numba loads on the first solve

    lo, hi, kappa = loss.conjugate(weights)
    rows = (
        np.concatenate([y] * len(slots) + [terms.b / s]),
        np.concatenate([lo.ravel(), terms.lo * (lam * s)]),
        np.concatenate([hi.ravel(), terms.hi * (lam * s)]),
        np.concatenate([kappa.ravel(), terms.kappa / (lam * s * s)]),
    )
    del lo, hi, kappa
    P = (*terms.P[:2], terms.P[2] * (lam * s * s))
    structure = (X, starts, slots, *terms.A, terms.lifted, *P, terms.first, terms.base)
    z, objective, iterations = minimise(structure, rows, terms.q * (lam * s), float(weights.sum()))
    if iterations < 0:
        raise SolverError(
            'The structured solver did not certify an optimum. Try solver="clarabel".'
        )
    return z, objective
