"""Fitted quantiles: their values on new rows, and how well they fit the sample."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.data.new_data import NewRows, all_cells
from pqr_cvx.errors import DataError
from pqr_cvx.fitting.estimate import origins
from pqr_cvx.identification.null_space import NullSpace
from pqr_cvx.model.blocks import EFFECTS
from pqr_cvx.model.penalty_targets import missing_cells

if TYPE_CHECKING:
    from pqr_cvx.results.result import Result


def require_effects(fit: Result) -> None:
    """Refuse fitted values that would leave out some of the model's effects."""
    missing = [name for name in fit.method.spec.sharing if name not in fit.estimate.blocks]
    if missing and fit.estimate.own_fit is None:
        raise DataError(f"This estimator keeps no values for {missing}, so it cannot predict.")


def has_conditional_fit(fit: Result) -> bool:
    """Whether the fit is known on every row, and estimates a quantile of y given x."""
    spec, blocks = fit.method.spec, fit.estimate.blocks
    is_known = (name in blocks and not np.isnan(blocks[name]).any() for name in spec.sharing)
    return spec.conditional and (fit.estimate.own_fit is not None or all(is_known))


def require_conditional(fit: Result, purpose: str) -> None:
    """Refuse a fit such as an unconditional quantile regression's, which does not describe y."""
    if not fit.method.spec.conditional:
        raise DataError(f"{purpose} needs a model of y given x, and this estimator fits none.")


def new_rows(fit: Result, data: Any, unseen: str, grid: bool = False) -> NewRows:
    """The user's rows, coded as the sample was. A ``grid`` need not name individuals or levels."""
    effects = EFFECTS in fit.estimate.blocks
    return fit.sample.new_rows(data, unseen, effects, grid=grid, completed=_completed(fit))


def predict(fit: Result, rows: NewRows) -> Array:
    """The fit by row and quantile, with NaN where a row is incomplete or is not estimable.

    A level that is not in the sample has an effect of zero.
    """
    if fit.estimate.own_fit is not None:
        raise DataError(
            "This estimator's fit is not x'β plus effects, and it gives it only for the sample's "
            "rows. So it has fitted_values, but cannot predict."
        )
    require_effects(fit)
    levels, predicted = rows.levels, rows.X @ fit.estimate.params
    for name, values in fit.estimate.blocks.items():
        in_sample, x = levels[name]  # each row's level and, in a block such as id[x], its x
        codes = _positions(in_sample, origins(fit.panel)[name])
        levels[name] = codes, x
        if name in _completed(fit):
            effects = _cells(fit, name)[in_sample]
        else:
            effects = values.reshape(len(values), -1)[codes]
            effects[codes < 0] = np.nan  # a bootstrap draw lacks some individuals
        effects[in_sample < 0] = 0
        predicted += effects if x is None else effects * x[:, None]
    # A worker of one connected set at a firm of another, say, has no identified fit.
    estimable = NullSpace(fit.program).estimable(rows.X, levels, fit.method.spec.centred)
    predicted[~(rows.usable & estimable)] = np.nan
    return predicted


def rearranged(fit: Result, predicted: Array) -> Array:
    """Each row's values sorted to rise with τ (Chernozhukov, Fernández-Val and Galichon 2010)."""
    ranks = fit.loss.quantiles.argsort().argsort()
    return np.sort(predicted, axis=1)[:, ranks]


def _completed(fit: Result) -> list[str]:
    """The blocks whose missing cells have been filled in by a penalty with ``matrix=True``."""
    return [name for name in fit.estimate.blocks if missing_cells(name) in fit.estimate.variables]


def _cells(fit: Result, name: str) -> Array:
    """A completed block by cell and quantile, with NaN for any line that a draw lacks."""
    cells = all_cells(next(f.labels for f in fit.panel.factors if f.name == name))
    columns = []
    for k in range(len(fit.loss.labels)):
        entries = fit.estimate.matrix(name, fit.panel, k).T.unstack()
        columns.append(entries[~entries.index.duplicated()].reindex(cells))  # copies are alike
    return np.column_stack(columns)


def _positions(codes: Array, origin: Array) -> Array:
    """Where some copy of each of these levels of the sample lies in a draw, or else -1."""
    position = np.full(max(origin.max(), codes.max(initial=0)) + 2, -1)  # the last is for code -1
    position[origin] = np.arange(len(origin))
    return position[codes]


def pseudo_r2(fit: Result) -> Array:
    """By quantile, 1 - loss / the loss of the best constant (Koenker and Machado 1999)."""
    panel, loss = fit.panel, fit.program.loss
    if not has_conditional_fit(fit):
        return np.full(len(loss.labels), np.nan)
    constant = loss.best_constant(panel.y, panel.weights)
    # Both are measured from the loss of a perfect fit, which is not zero for a smoothed loss.
    perfect = panel.weights.sum() * loss.least()
    model = panel.weights @ loss.pointwise(fit.estimate.residuals(panel)) - perfect
    null = panel.weights @ loss.pointwise(panel.y[:, None] - constant) - perfect
    return 1 - model / np.where(null > 0, null, np.nan)
