"""The fit on new rows."""

from collections.abc import Collection, Mapping

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.data.sample import NewRows
from pqr_cvx.errors import DataError
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.identification import normalise
from pqr_cvx.model.blocks import EFFECTS, PARAMS
from pqr_cvx.model.program import Program


def require_blocks(estimate: Estimate, model: Program) -> None:
    """Refuse to give a fit that would leave out some of the model's effects."""
    if missing := [b.name for b in model.effect_blocks if b.name not in estimate.blocks]:
        raise DataError(f"This estimator keeps no values for {missing}, so it cannot predict.")


def predict(rows: NewRows, estimate: Estimate, model: Program, centred: Collection[int]) -> Array:
    """By row and quantile, with NaN where a row is incomplete or the sample cannot tell its fit."""
    require_blocks(estimate, model)
    predicted = _fit(rows, {PARAMS: estimate.params, **estimate.blocks})
    predicted[~rows.usable] = np.nan
    if len(model.free) > 1 or np.isnan(estimate.reported).any():
        # A worker of one connected set at a firm of another, say, has no identified fit.
        moved = _fit(rows, normalise.flat_move(model, centred))
        predicted[np.abs(moved[:, 0]) > 1e-5] = np.nan
    return predicted


def _fit(rows: NewRows, values: Mapping[str, Array]) -> Array:
    fit = rows.X @ values[PARAMS]
    for name, (codes, slope) in ({EFFECTS: (rows.who, None)} | rows.factors).items():
        if name in values:
            effects = values[name].reshape(len(values[name]), -1)[codes]
            effects[codes < 0] = 0
            fit += effects if slope is None else effects * slope[:, None]
    return fit
