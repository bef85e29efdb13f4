"""Tie-breaking: where an effect's optimal values form an interval, take its midpoint."""

import numpy as np

from pqr_cvx import tolerances
from pqr_cvx.arrays import Array, order_within
from pqr_cvx.model.blocks import Block
from pqr_cvx.model.losses import Loss


def midpoints(block: Block, loss: Loss, values: Array, residuals: Array) -> Array:
    """A block's values, each moved to the middle of those that minimise its rows' loss.

    At even T a median is an interval, and solvers stop anywhere in it. A loss with curvature has
    no such intervals, and its values come back as they are.
    """
    if loss.pieces is None or loss.pieces.kappa.any():
        return values
    quantiles = np.arange(len(loss.weights))
    if block.shared:
        return values + _shifts(block, loss, residuals, quantiles)
    shifts = [_shifts(block, loss, residuals, quantiles[[k]]) for k in quantiles]
    return values + np.column_stack(shifts)


def _shifts(block: Block, loss: Loss, residuals: Array, quantiles: Array) -> Array:
    """By level, the middle of the shifts t that minimise Σ c w ℓ(r - z t) over these quantiles.

    This is a weighted quantile of the kinks r / z. The sum's derivative starts at ``-descent``,
    and jumps at each kink. The minimisers are where the jumps so far add up to ``descent``.
    """
    assert loss.pieces is not None
    knot, lo, hi = (part[quantiles] for part in loss.pieces[:3])
    z = block.design.entries
    rows = np.flatnonzero(block.panel.weights * z)
    levels, z = block.design.codes[rows], z[rows, None, None]
    weights = block.panel.weights[rows, None, None] * loss.weights[quantiles, None] * np.abs(z)

    def by_level(amounts: Array) -> Array:
        return np.bincount(levels, amounts.sum(axis=(1, 2)), block.size)

    jumps = weights * (hi - lo)
    totals, descent = by_level(jumps), by_level(weights * np.where(z > 0, hi, -lo))
    kinks = ((residuals[rows][:, quantiles, None] - knot) / z).ravel()
    order = order_within(np.repeat(levels, knot.size), kinks)
    # Each level's jumps are scaled to sum to one. One cumulative sum then serves all the levels:
    # it runs from m to m + 1 over the m-th of them.
    cumulative = np.cumsum((jumps / totals[levels, None, None]).ravel()[order])
    used = totals > 0
    target = np.arange(used.sum()) + descent[used] / totals[used]
    ends = np.searchsorted(cumulative, [target - tolerances.TIE, target + tolerances.TIE]).clip(
        max=len(order) - 1
    )
    shifts = np.zeros(block.size)
    shifts[used] = kinks[order[ends]].mean(axis=0)
    return shifts
