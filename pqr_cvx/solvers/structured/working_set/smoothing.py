"""A pilot estimate from a few gradient steps on the smoothed loss.

Convolving a kink with a uniform kernel of width h gives it a continuous derivative (Fernandes,
Guerre and Horta 2021). As in conquer (He, Pan, Tan and Zhou 2023), we descend with Barzilai and
Borwein's (1988) step lengths. A step takes two products with X, where an interior-point iteration
takes X'WX. We precondition by X'X, and narrow the *window* |r| < h / 2 until it holds a few rows
for each column. The exact optimum then moves a typical residual by less than h.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_solve

from pqr_cvx.arrays import Array
from pqr_cvx.solvers.problem import Problem
from pqr_cvx.solvers.structured import matrix
from pqr_cvx.solvers.structured.interior_point.boxes import clip
from pqr_cvx.solvers.structured.jit import kernel
from pqr_cvx.solvers.structured.working_set.bands import gram_factor

WINDOW_ROWS_PER_COLUMN = 3  # at the least. With fewer, the smoothed loss is ill conditioned
MIN_ROWS_PER_COLUMN = 10  # of the data. With fewer, too many of them stay in doubt
MAX_STEPS = 12
# Distances from the smoothed optimum, in standard errors: at which to stop, and still of use.
CONVERGED, NEAR = 0.1, 0.3
MIN_BANDWIDTH = 1e-6  # ties could otherwise make it zero
CACHED_RESIDUALS = 400_000  # that are computed at once


class Smoothed(NamedTuple):
    """By quantile."""

    z: Array
    h: Array
    is_near: Array  # false if the steps ran out, or if tied residuals fill the window


def suits(problem: Problem) -> bool:
    """Whether each quantile is a long, mostly dense regression on one kink, with no other term."""
    terms, pieces, X = problem.terms, problem.pieces, problem.columns[0].matrix
    has_terms = len(terms.q) > len(pieces.lo) * X.shape[1] or len(terms.rows.b) or len(terms.h)
    if has_terms or terms.P.nnz or terms.q.any() or not isinstance(X, np.ndarray):
        return False
    if not pieces.is_one_kink or pieces.knot.any():
        return False
    is_long = np.count_nonzero(problem.weights) >= MIN_ROWS_PER_COLUMN * X.shape[1]
    return bool(is_long) and 2 * len(matrix.loss_matrix(problem).X) > X.shape[1]


def minimise(problem: Problem) -> Smoothed:
    """A rough optimum of the smoothed loss, for a problem that ``suits``."""
    y, weights, X = problem.y, problem.weights / problem.weights.mean(), problem.columns[0].matrix
    tau = (problem.pieces.hi / (problem.pieces.hi - problem.pieces.lo))[:, 0]
    variance, design_effect = tau * (1 - tau), weights @ weights / len(y)
    precondition = partial(
        cho_solve, (gram_factor(X.T, problem.cache).T, False), check_finite=False
    )

    # As shares of the rows: a fitted quantile's standard error, and the window to end with.
    leverage = design_effect * X.shape[1] / len(y)
    error = np.sqrt(variance * leverage)
    window = np.minimum(np.maximum(error, WINDOW_ROWS_PER_COLUMN * leverage), 2 * variance)

    # Start from least squares, shifted to each quantile of its residuals, and with a wide window.
    slopes, constant = precondition(y @ X), precondition(np.ones(len(y)) @ X)
    residuals, half = np.sort(y - X @ slopes), np.maximum(window, variance) / 2
    positions = np.array([tau - half, tau, tau + half]) * (len(y) - 1)
    below, centre, above = residuals[positions.astype(int)]
    z, h = slopes + np.outer(centre, constant), np.maximum(above - below, MIN_BANDWIDTH)

    descent, share, previous = np.empty_like(z), np.empty(len(z)), None
    on = np.arange(len(z))  # the quantiles that have yet to converge
    for _ in range(MAX_STEPS):
        for part in split(on, CACHED_RESIDUALS // len(y) + 1):
            duals, shares = z[part] @ X.T, np.empty(len(part))
            _smoothed_duals(y, weights, tau[part], h[part], duals, shares)
            descent[part], share[part] = duals @ X, shares
        direction = precondition(descent.T).T
        length = h / share  # the sparsity, which gives Newton's step if the errors are iid
        if previous:
            length = _barzilai_borwein(length, z, descent, direction, previous)
        previous = z.copy(), descent.copy(), direction
        z[on] += length[on, None] * direction[on]

        distance = np.sqrt(np.vecdot(descent, direction) / len(y)) / error
        wanted = np.maximum(window, np.minimum(2 * distance * error, variance))
        h[on] = np.maximum(h * np.clip(wanted / share, 0.5, 2), MIN_BANDWIDTH)[on]
        (on,) = ((distance > CONVERGED) | (share > 1.5 * window)).nonzero()
        if not len(on):
            break
    return Smoothed(z, h, (distance < NEAR) & (share < 2 * window))


def split(quantiles: Array, size: int) -> list[Array]:
    """Nearly equal parts, of at most this size."""
    return np.array_split(quantiles, math.ceil(len(quantiles) / size)) if len(quantiles) else []


def _barzilai_borwein(
    sparsity: Array, z: Array, descent: Array, direction: Array, previous: tuple[Array, ...]
) -> Array:
    """By quantile, the step length that the last secant suggests, kept near the sparsity."""
    moved, change, preconditioned = z - previous[0], previous[1] - descent, previous[2] - direction
    length = np.vecdot(moved, change) / (np.vecdot(change, preconditioned) + 1e-300)
    return np.clip(length, sparsity / 10, 3 * sparsity)


@kernel
def _smoothed_duals(
    y: Array, weights: Array, tau: Array, h: Array, fit: Array, share: Array
) -> None:
    """Overwrite the fit with the smoothed loss's derivatives, and set each window's share."""
    for k in range(len(tau)):
        inside, bandwidth, middle = 1.0, h[k], tau[k] - 0.5
        for j in range(len(y)):
            u = (y[j] - fit[k, j]) / bandwidth
            inside += weights[j] * (abs(u) < 0.5)
            fit[k, j] = weights[j] * (middle + clip(u, -0.5, 0.5))
        share[k] = inside / len(y)
