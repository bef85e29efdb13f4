"""Forecast evaluation from a rolling origin, with an expanding window (Tashman 2000).

At each origin a model is stated anew, on a frame that ends there, and is fitted. So nothing that it
learns can come from a later period: not a lead, an individual's mean, or the knots of a spline.

    Outcome        The row of period t is forecast from     The last outcome in the fit is that of
    y              the frame up to t - 1                    the row of t - 1
    lead(y, h)     the frame up to t                        the row of t - h

In both cases the forecast takes the row's own regressors as given.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
import pandas as pd

from pqr_cvx import parallel, validation
from pqr_cvx.arrays import Array
from pqr_cvx.data.formula import Side, parse, term_inputs
from pqr_cvx.data.frame import Frame, factorize
from pqr_cvx.data.panel import Panel
from pqr_cvx.data.sample import Sample
from pqr_cvx.errors import DataError
from pqr_cvx.fitting.method import Method
from pqr_cvx.model.losses import Loss
from pqr_cvx.tolerances import SINGULAR
from pqr_cvx.tuning.criteria import Curves, Rule
from pqr_cvx.tuning.grid import default_grid

# A model, with the penalty to fit it under. Its class lies in a later layer, and only its public
# ``with_data`` and ``fit`` are called here.
Forecaster = Any


class Forecasts(NamedTuple):
    """The rows that every candidate could forecast, and their forecasts."""

    panel: Panel
    values: Array  # by candidate, row and quantile

    def frame(self, keys: Sequence[Hashable], loss: Loss) -> pd.DataFrame:
        """One row for each candidate, row and quantile, indexed by individual and period."""
        panel = self.panel
        labels = [panel.entities[panel.entity], panel.periods[panel.period]]
        index = pd.MultiIndex.from_arrays([each for each in labels if each.name is not None])
        candidate, row, k = np.indices(self.values.shape).reshape(3, -1)
        columns = {
            "candidate": pd.Series(keys).to_numpy()[candidate],
            "quantile": np.array(loss.labels)[k],
            "forecast": self.values.ravel(),
            "outcome": panel.y[row],
        }
        return pd.DataFrame(columns, index[row])

    def scores(self, loss: Loss) -> Curves:
        """The mean loss and, by quantile, its parts and the share of outcomes at or below."""
        weights = self.panel.weights / self.panel.weights.sum()
        errors = self.panel.y[:, None] - self.values
        curves = {"criterion": np.array([loss.value(each, weights) for each in errors])}
        by_quantile = {}
        if len(loss.weights) > 1:
            by_quantile["loss"] = np.array([weights @ loss.pointwise(each) for each in errors])
        if loss.estimates_quantiles:
            by_quantile["hit_rate"] = weights @ (errors <= 0)
        for name, values in by_quantile.items():
            curves |= {f"{name}[{tau:g}]": values[:, k] for k, tau in enumerate(loss.quantiles)}
        return curves


@dataclass(frozen=True, eq=False)
class RollingOrigin(Rule):
    """The mean loss of forecasts, each from a fit to what was known at the time."""

    targets: pd.Index  # the periods whose rows are forecast
    horizon: int  # how many periods the outcome leads its row
    label = "Forecast loss"
    repeatable = False

    @classmethod
    def of(cls, models: Sequence[Forecaster], folds: int | None) -> "RollingOrigin":
        """The last ``folds`` of the periods that the models share: by default, the later half."""
        horizons = {_horizon(model.sample) for model in models}
        if len(horizons) > 1 or len({model.sample.time for model in models}) > 1:
            raise DataError("Forecasts to compare need the same time=, and the same lead.")
        horizon, periods = horizons.pop(), _shared_rows(models)
        labels = periods.periods[np.unique(periods.period)]
        most = len(labels) - max(horizon, 1)  # the first forecast needs a period to learn from
        if most < 1:
            raise DataError("No period has an earlier outcome from which to forecast it.")
        count = min(len(labels) // 2, most) if folds is None else validation.count("folds", folds)
        if count > most:
            raise DataError(f"folds= counts the periods to forecast, and at most {most} can be.")
        return cls(labels[-count:], horizon)

    def __str__(self) -> str:
        first, last = self.targets[0], self.targets[-1]
        return f"forecasts from a rolling origin, for {self.targets.name} {first} to {last}"

    def __call__(
        self, candidates: Sequence[Method], panel: Panel, n_jobs: int | None, progress: bool
    ) -> Curves:
        return self.forecasts(candidates, n_jobs, progress).scores(candidates[0].spec.loss)

    def forecasts(
        self, models: Sequence[Forecaster], n_jobs: int | None, progress: bool
    ) -> Forecasts:
        """Every model's forecasts. A row that one of them cannot forecast is left out for all."""
        panel = _shared_rows(models)
        period = panel.periods.get_indexer(self.targets)
        rows = [np.flatnonzero(panel.period == each) for each in period]
        positions = panel.source.positions[panel.rows]
        tasks = [(target, positions[at]) for target, at in zip(self.targets, rows, strict=True)]
        label = "forecasts" if progress else None
        done = parallel.run(partial(self._from_origin, models), tasks, n_jobs, label)

        values = np.full((len(models), len(panel.y), len(models[0].loss.weights)), np.nan)
        for at, forecasts in zip(rows, done, strict=True):
            values[:, at] = forecasts
        scored = np.isfinite(values).all(axis=(0, 2))
        if not scored.any():
            raise DataError(
                "No row can be forecast by every model. An effect or dummy of a period is not "
                "known in advance, so leave those out. Nor is the effect of a new individual."
            )
        return Forecasts(panel.keep(scored), values[:, scored])

    def grid(self, model: Forecaster) -> Array:
        """The default multiples of the penalty, found at the first origin.

        λ_max grows with the number of rows, so one more value serves the last origin.
        """
        first = self._restated(model, self.targets[0]).fit(model.spec.penalty)
        grid = default_grid(first.method, first.panel)
        return np.r_[grid, grid[-1] * len(model.sample.panel.y) / first.nobs]

    def _from_origin(self, models: Sequence[Forecaster], task: tuple[Any, Array]) -> Array:
        """Each model's forecasts of one period's rows, at these positions in the frame."""
        target, positions = task
        restated, forecasts = {}, []
        try:
            for model in models:
                if model.sample not in restated:  # the candidate penalties of a model share it
                    restated[model.sample] = self._restated(model, target)
                fit = restated[model.sample].fit(model.spec.penalty, solver=model.spec.solver)
                rows = _rows_of(model.sample.panel.source.frame, positions)
                forecasts.append(fit.predict(rows, unseen="nan").to_numpy())
        except DataError as error:
            raise DataError(
                f"{self.targets.name} = {target}, one of the last folds={len(self.targets)} "
                f"periods, cannot be forecast from the rows known by then. {error}"
            ) from None
        return np.array(forecasts)

    def _restated(self, model: Forecaster, target: Any) -> Forecaster:
        """The model of the rows that are known when this period's are forecast."""
        source = model.sample.panel.source
        periods = factorize(source.frame.column(model.sample.time), ordered=True)
        last = periods.labels.get_indexer([target])[0] - (0 if self.horizon else 1)
        known = np.flatnonzero((periods.codes >= 0) & (periods.codes <= last))
        restated = model.with_data(_rows_of(source.frame, known))

        then = restated.sample.panel
        now = pd.Series(model.sample.panel.y, source.positions)[known[then.source.positions]]
        if not np.allclose(then.y, now, rtol=SINGULAR, atol=0):
            raise DataError(
                f"{model.sample.outcome} changes as later rows are added. Leave it unscaled."
            )
        return restated.replace(parameters=model.spec.parameters)


def _horizon(sample: Sample) -> int:
    """The longest lead in the outcome. No other part of the formula may have one."""
    source, formula = sample.panel.source, parse(sample.formula)
    if not source.chronological:
        raise DataError(
            'split="forward" needs periods in a known order: give the model a time= of numbers, '
            "dates or an ordered Categorical."
        )

    def longest_lead(side: Side) -> int:
        return max([0, *(-back for _, back in term_inputs(side.factors, source.frame.names))])

    if any(longest_lead(side) for side in formula.sides if side is not formula.outcome):
        raise DataError("A forecast cannot use a lead as a regressor, since it is not yet known.")
    return longest_lead(formula.outcome)


def _shared_rows(models: Sequence[Forecaster]) -> Panel:
    """The first model's panel, without the rows that any other drops."""
    panels = [model.sample.panel for model in models]
    shared = reduce(np.intersect1d, (panel.source.positions for panel in panels))
    return panels[0].keep(np.isin(panels[0].source.positions, shared))


def _rows_of(frame: Frame, positions: Array) -> Any:
    """These rows of the user's table."""
    if isinstance(frame.table, pd.DataFrame):
        return frame.table.iloc[positions]
    return nw.from_native(frame.table, eager_only=True)[positions.tolist()].to_native()
