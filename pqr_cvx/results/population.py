"""The quantiles of a new individual, whose effect is unknown.

Its distribution is a mixture over the effects, F(y | x) = E F(y | x, α), as in Chernozhukov,
Fernández-Val and Melly (2013). The way that we compute it is our own. Each row j of the sample is
moved to the new x, and keeps its individual and its rank u_j among its own fitted quantiles:

    y_j(x) = y_j + Q(u_j | x, α_j) - Q(u_j | x_j, α_j)

The population's quantiles are those of y_j(x) over j. An effect and an error enter only through
their sum, so the noise in a short panel's estimated effects does not widen the mixture.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from scipy import special

from pqr_cvx.arrays import Array, dense
from pqr_cvx.data.new_data import NewRows
from pqr_cvx.model.blocks import EFFECTS
from pqr_cvx.results import prediction
from pqr_cvx.tolerances import TINY

if TYPE_CHECKING:
    from pqr_cvx.results.result import Result

# Each new row sorts the moved rows. With this many, a quantile's rank is right to about 0.007.
MOST_ROWS = 5000
TAIL = 2.0  # how far Q is extrapolated beyond the outer quantiles, in normal scores


def predict(fit: Result, rows: NewRows) -> Array:
    """``prediction.predict``, mixed over each block in which a row's level is unseen."""
    prediction.require_conditional(fit, 'unseen="population"')
    panel, estimate = fit.panel, fit.estimate
    predicted = prediction.predict(fit, rows)
    moved = subsample(np.flatnonzero(panel.weights > 0), MOST_ROWS)
    own = estimate.fitted(panel)[moved]
    at_rank = _interpolation(fit, own, panel.y[moved])

    def interpolated(values: Array) -> Array:
        return (at_rank * values).sum(axis=1)

    # By block: each moved row's effect, and what multiplies it in each new row.
    effects, multipliers = [], []
    for block, values in estimate.laid_out(panel)[1:]:
        codes, x = rows.levels[block.name]
        effects.append(interpolated(values.reshape(block.size, -1)[block.design.codes[moved]]))
        multipliers.append((codes < 0) * (1.0 if x is None else x))
    if means := list(fit.sample.averaged):  # Mundlak's means are part of an individual's effect
        is_new, slopes = rows.levels[EFFECTS][0] < 0, estimate.params[means]
        predicted[is_new] -= (rows.X[:, means] @ slopes)[is_new]
        effects.append(interpolated(dense(panel.source.X[:, means])[panel.rows[moved]] @ slopes))
        multipliers.append(is_new * 1.0)
    if not effects:
        return predicted

    by_moved, by_new = np.column_stack(effects), np.column_stack(multipliers)
    remainder, weights = panel.y[moved] - interpolated(own), panel.weights[moved]
    for i in np.flatnonzero(by_new.any(axis=1) & ~np.isnan(predicted).any(axis=1)):
        outcomes = remainder + at_rank @ predicted[i] + by_moved @ by_new[i]
        is_known = not np.isnan(outcomes).any()  # weighted draws keep no effects
        predicted[i] = fit.loss.best_constant(outcomes, weights) if is_known else np.nan
    return predicted


def subsample(rows: Array, most: int) -> Array:
    """These rows or, if they are too many, a seeded sample of them."""
    return rows if len(rows) <= most else np.random.default_rng(0).choice(rows, most, replace=False)


def _interpolation(fit: Result, fitted: Array, y: Array) -> Array:
    """By row, the weights on the fitted quantiles that give Q at that row's rank.

    Q is linear between the quantiles, and continues into each tail with its mean slope in Φ⁻¹(τ).
    """
    order = fit.loss.quantiles.argsort()
    if len(order) == 1:
        return np.ones((len(y), 1))
    inner = np.eye(len(order))[order]
    tail = (inner[-1] - inner[0]) * TAIL / np.ptp(special.ndtri(fit.loss.quantiles))
    knots = np.vstack([inner[0] - tail, inner, inner[-1] + tail])  # as weights on the quantiles

    # How far y has passed through each segment. It is halfway through one that has no length.
    Q, tolerance = np.sort(fitted @ knots.T, axis=1), max(fit.estimate.tolerance, TINY)
    passed = (y[:, None] - Q[:, :-1] + tolerance) / (np.diff(Q, axis=1) + 2 * tolerance)
    return knots[0] + passed.clip(0, 1) @ np.diff(knots, axis=0)
