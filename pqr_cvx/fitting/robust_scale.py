"""Robust scales of outcomes, residuals and regressors. Row weights count as frequencies."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse, special

from pqr_cvx import tolerances
from pqr_cvx.arrays import MAD_TO_SD, Array, dense, median, typical_size, weighted_median
from pqr_cvx.data.panel import Panel
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.least_squares.absorb import Absorber
from pqr_cvx.model.blocks import EFFECTS, PARAMS, Block
from pqr_cvx.model.losses import Loss, Smoothed

NORMAL_SCORES = special.ndtri((np.arange(400) + 0.5) / 400)  # for expectations under normal errors
WINSORISE_AT = 10  # median absolute deviations of y
# A residual below this share of the typical one counts as zero. Near a tie between optima, the
# solver leaves more than its tolerance in the rows that it interpolates.
INTERPOLATED = 1e-3
MOST_TERMS = 200  # past which least squares is too slow a step towards a bandwidth


def robust_sd(values: Array, weights: Array) -> float:
    """The median absolute deviation, scaled to estimate a normal standard deviation."""
    return MAD_TO_SD * typical_size(values - weighted_median(values, weights), weights)


def residual_sd(panel: Panel, estimate: Estimate, loss: Loss) -> float:
    """``robust_sd`` of the residuals, without singletons and the rows that are fitted exactly."""
    weights, scales = panel.weights, []
    if EFFECTS in estimate.blocks and panel.sizes.max() > 1:
        weights = weights * (panel.sizes > 1)[panel.entity]
    for residuals in estimate.residuals(panel).T:
        zero = max(estimate.tolerance, INTERPOLATED * typical_size(residuals))
        unfitted = np.flatnonzero(weights * (np.abs(residuals) > zero))
        if len(unfitted) < 3:
            return robust_sd(panel.y, panel.weights)
        scales.append(robust_sd(residuals[unfitted], weights[unfitted]))
    return float(loss.weights @ scales)


def curvature(loss: Loss, scale: float) -> Array:
    """By quantile, the second derivative of the expected loss at its minimum, for normal errors."""
    errors, step = scale * NORMAL_SCORES[:, None], scale / 8
    residuals = errors - loss.best_constant(errors[:, 0], np.ones(len(errors)))
    low, least, high = (loss.pointwise(residuals + k * step) for k in (-1, 0, 1))
    return (low - 2 * least + high).mean(axis=0) / step**2


def regressor_sd(block: Block) -> Array:
    """The standard deviation of what each term, or each level, multiplies. One for a constant."""
    panel = block.panel
    if block.name == PARAMS:
        return _column_sd(panel.source.X[panel.rows], panel.weights)
    if block.design.values is None:
        return np.ones(block.size)
    return np.repeat(_column_sd(block.design.values[:, None], panel.weights), block.size)


def _column_sd(X: Array | sparse.csr_array, weights: Array) -> Array:
    proportions = weights / weights.sum()
    means = proportions @ X
    if isinstance(X, np.ndarray):
        variances = proportions @ (X - means) ** 2
    else:
        variances = proportions @ X**2 - means**2
    return np.sqrt(np.where(variances > (tolerances.ROUNDING * means) ** 2, variances, 1.0))


def with_default_bandwidth(loss: Loss, blocks: Sequence[Block]) -> Loss:
    """The loss, with the bandwidth of He, Pan, Tan and Zhou (2023) if it is a bare ``Smoothed``."""
    if not isinstance(loss, Smoothed) or loss.bandwidth:
        return loss
    N, p = blocks[0].design.shape
    h = _least_squares_sd(blocks) * min((p + np.log(N)) / N, 1) ** 0.4
    return type(loss)(float(h)).like(loss)


def _least_squares_sd(blocks: Sequence[Block]) -> float:
    """A robust standard deviation of least-squares residuals, once y is winsorised."""
    panel, absorber = blocks[0].panel, Absorber(blocks[1:])
    y = panel.y - median(panel.y)
    limit = WINSORISE_AT * typical_size(y)
    residuals, (N, p) = absorber.residuals(y.clip(-limit, limit)), panel.design.shape
    if p <= min(N / 4, MOST_TERMS):  # a wider design would fit much of the error too
        Z = absorber.residuals(dense(panel.design))
        Z = Z[:, np.abs(Z).max(axis=0) > tolerances.SINGULAR]
        residuals -= Z @ np.linalg.lstsq(Z, residuals, rcond=tolerances.SINGULAR)[0]
    unfitted = residuals[np.abs(residuals) > tolerances.SINGULAR * limit]
    return MAD_TO_SD * typical_size(unfitted) if len(unfitted) else tolerances.SOLVER * limit
