"""Prediction intervals by conformalized quantile regression (Romano, Patterson and Candès 2019).

Each of m held-out rows has the score max(lower - y, y - upper), and both limits are widened by the
⌈(m + 1) level⌉-th smallest score. That is valid if new rows are exchangeable with the held-out
ones. The way that a panel's rows are held out is our own:

    A new row of          Held out                         The fit that is widened
    a known individual    each individual's last row       leaves out each individual's first row
    a new individual      each fifth of the individuals    the whole sample's population quantiles

In the first case both fits have T - 1 periods and look one period ahead, so they err alike. The
second is cross-conformal prediction (Vovk 2015).
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from pqr_cvx import arrays, validation
from pqr_cvx.arrays import Array
from pqr_cvx.data.new_data import NewRows
from pqr_cvx.errors import InferenceError
from pqr_cvx.fitting.estimate import origins
from pqr_cvx.model.blocks import EFFECTS
from pqr_cvx.results import population, prediction

if TYPE_CHECKING:
    from pqr_cvx.results.result import Result

FOLDS = 5
MOST_SCORES = 3000  # from each fit. They give the level to about 0.005
MOST_UNSCORED = 0.5  # with a larger share of held-out rows unpredicted, the rest are too selected


def interval(fit: Result, rows: NewRows, level: float) -> Array:
    """The lower and upper limits, by row."""
    validation.level(level)
    prediction.require_conditional(fit, "A prediction interval")
    panel, limits = fit.panel, np.full((len(rows.usable), 2), np.nan)
    usable = ~np.isnan(prediction.predict(fit, rows)).any(axis=1)
    # One who was seen only once has no row left once the first is dropped, and so counts as new.
    has_history = np.isin(rows.entity, panel.origin[panel.sizes > 1])
    known = usable & has_history & (EFFECTS in fit.estimate.blocks)
    new = usable & ~known

    if known.any():
        place, sizes = _place(fit), panel.sizes[panel.entity]
        last = place == sizes - 1
        scores = _scores(fit, ~last, last & (sizes > 1), level)
        recent = _limits(_refit(fit, place > 0), rows._replace(usable=known), level)
        limits[known] = _widened(recent[known], scores, level)
    if new.any():
        fold = np.random.default_rng(0).permutation(panel.n_entities)[panel.entity] % FOLDS
        if panel.n_entities == 1:
            fold = panel.place * FOLDS // len(fold)
        scores = np.vstack([_scores(fit, fold != k, fold == k, level) for k in np.unique(fold)])
        strangers = rows._replace(usable=new, entity=np.full(len(new), -1))
        limits[new] = _widened(_limits(fit, strangers, level)[new], scores, level)
    return limits


def _place(fit: Result) -> Array:
    """Each row's position in its individual's history, which is random if time gives no order."""
    panel = fit.panel
    if panel.source.chronological:
        return panel.place
    keys = np.random.default_rng(0).random(len(panel.y))
    return panel.place[np.lexsort([keys, panel.entity]).argsort()]


def _refit(fit: Result, kept: Array) -> Result:
    """The same estimator, with the same λ, on these rows."""
    panel = fit.panel.keep(kept)
    return type(fit)(fit.method, replace(fit.sample, panel=panel), fit.method(panel))


def _limits(fit: Result, rows: NewRows, level: float) -> Array:
    """The fitted quantiles nearest to (1 ± level) / 2. A level that the fit lacks is unseen."""
    panel, present = fit.panel, origins(fit.panel)
    entity = np.where(np.isin(rows.entity, present[EFFECTS]), rows.entity, -1)
    factors = {}
    for factor in panel.factors:
        codes, x = rows.factors[factor.name]
        factors[factor.name] = np.where(np.isin(codes, factor.origin[factor.codes]), codes, -1), x
    predicted = population.predict(fit, rows._replace(entity=entity, factors=factors))
    distances = np.abs(fit.loss.quantiles[:, None] - [(1 - level) / 2, (1 + level) / 2])
    return prediction.rearranged(fit, predicted)[:, distances.argmin(axis=0)]


def _scores(fit: Result, training: Array, held: Array, level: float) -> Array:
    """The score and the weight of each held-out row, from a fit to the training rows."""
    panel, source = fit.panel, fit.panel.source
    at = population.subsample(np.flatnonzero(held), MOST_SCORES)
    rows = NewRows(
        pd.Index(at),
        source.X[panel.rows[at]],
        usable=np.ones(len(at), bool),
        entity=source.entity[panel.rows[at]],
        factors={
            f.name: (f.origin[f.codes[at]], None if f.values is None else f.values[at])
            for f in panel.factors
        },
    )
    lower, upper = _limits(_refit(fit, training), rows, level).T
    y = panel.y[at]
    return np.column_stack([np.maximum(lower - y, y - upper), panel.weights[at]])


def _widened(limits: Array, scored: Array, level: float) -> Array:
    """The limits, moved apart by the scores' quantile. If it is negative, they may meet."""
    scores, weights = scored[~np.isnan(scored[:, 0])].T
    m = len(scores)
    if m < (1 - MOST_UNSCORED) * len(scored):
        raise InferenceError(
            "Most held-out rows cannot be predicted from the others. Free effects need three rows "
            "for each individual, and fewer need a penalty. If the last period has a dummy of its "
            'own, put such effects after the bar, as in "y ~ x | id + year".'
        )
    rank = np.ceil(round((m + 1) * level, 9))
    if rank > m:
        raise InferenceError(
            f"Only {m} rows can be held out, which is too few for a level of {level:g}. "
            f"The highest that they support is {m / (m + 1):.3f}."
        )
    margin = arrays.quantiles(scores, weights, np.array((rank - 0.5) / m))
    half_width = np.maximum(np.diff(limits, axis=1) / 2 + margin, 0)
    return limits.mean(axis=1, keepdims=True) + half_width * [-1, 1]
