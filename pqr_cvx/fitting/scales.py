"""Scales of a panel and of a fit. In a reweighted panel, each is what copies would give."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse, special

from pqr_cvx.arrays import MAD_TO_SD, Array, dense, median, typical_size, weighted_median
from pqr_cvx.data.panel import Panel
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.least_squares.absorb import Absorber
from pqr_cvx.model.blocks import EFFECTS, PARAMS, Block
from pqr_cvx.model.losses import Loss, Smoothed

NORMAL = special.ndtri((np.arange(400) + 0.5) / 400)


def deviation(values: Array, weights: Array) -> float:
    """A standard deviation that outliers leave alone."""
    return MAD_TO_SD * typical_size(values - weighted_median(values, weights), weights)


def error_scale(panel: Panel, estimate: Estimate, loss: Loss) -> float:
    """The deviation of the residuals, without the rows that the fit was free to pass through."""
    weights, scales = panel.weights, []
    if EFFECTS in estimate.blocks and panel.sizes.max() > 1:
        weights = weights * (panel.sizes > 1)[panel.entity]
    for residuals in estimate.residuals(panel).T:
        unfitted = np.flatnonzero(weights * (np.abs(residuals) > estimate.tolerance))
        if len(unfitted) < 3:
            return deviation(panel.y, panel.weights)
        scales.append(deviation(residuals[unfitted], weights[unfitted]))
    return float(loss.weights @ scales)


def curvature(loss: Loss, scale: float) -> Array:
    """By quantile, the second derivative of the expected loss at its least, for normal errors."""
    errors, step = scale * NORMAL[:, None], scale / 8
    residuals = errors - loss.best_constant(errors[:, 0], np.ones(len(errors)))
    low, least, high = (loss.pointwise(residuals + k * step) for k in (-1, 0, 1))
    return (low - 2 * least + high).mean(axis=0) / step**2


def spreads(block: Block) -> Array:
    """The standard deviation of what each slope, or each level, multiplies. One for a constant."""
    panel = block.panel
    if block.name == PARAMS:
        return _deviations(panel.source.X[panel.rows], panel.weights)[int(panel.source.intercept) :]
    if block.design.values is None:
        return np.ones(block.size)
    return np.repeat(_deviations(block.design.values[:, None], panel.weights), block.size)


def _deviations(X: Array | sparse.csr_array, weights: Array) -> Array:
    shares = weights / weights.sum()
    means = shares @ X
    if isinstance(X, np.ndarray):
        variances = shares @ (X - means) ** 2
    else:
        variances = shares @ X**2 - means**2
    return np.sqrt(np.where(variances > 1e-24 * means**2, variances, 1.0))


def with_default_bandwidth(loss: Loss, blocks: Sequence[Block]) -> Loss:
    """The loss, with the bandwidth of He, Pan, Tan and Zhou (2023) if it is a bare ``Smoothed``."""
    if not isinstance(loss, Smoothed) or loss.bandwidth:
        return loss
    N, p = blocks[0].design.shape
    h = _error_scale(blocks) * min((p + np.log(N)) / N, 1) ** 0.4
    return type(loss)(float(h)).like(loss)


def _error_scale(blocks: Sequence[Block]) -> float:
    """A robust standard deviation of least-squares residuals, once wild outcomes are pulled in."""
    panel, absorber = blocks[0].panel, Absorber(blocks[1:])
    y = panel.y - median(panel.y)
    limit = 10 * typical_size(y)
    residuals, (N, p) = absorber.residuals(y.clip(-limit, limit)), panel.design.shape
    if p <= min(N / 4, 200):  # a wider design would fit much of the error too
        Z = absorber.residuals(dense(panel.design))
        Z = Z[:, np.abs(Z).max(axis=0) > 1e-9]
        residuals -= Z @ np.linalg.lstsq(Z, residuals, rcond=1e-9)[0]
    unfitted = residuals[np.abs(residuals) > 1e-10 * limit]
    return MAD_TO_SD * typical_size(unfitted) if len(unfitted) else 1e-6 * limit
