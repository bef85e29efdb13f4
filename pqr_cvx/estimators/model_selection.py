"""From scored candidates to a ``Choice``: among one model's penalties, or among whole models."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from pqr_cvx.arrays import Array
from pqr_cvx.data.formula import parse, term_inputs
from pqr_cvx.errors import DataError, InferenceError, PqrWarning
from pqr_cvx.estimators.base import Model
from pqr_cvx.inference.bootstrap import Plan
from pqr_cvx.model.losses import PROBES, Loss
from pqr_cvx.results.paths import Choice
from pqr_cvx.results.prediction import has_conditional_fit
from pqr_cvx.results.result import Result
from pqr_cvx.tolerances import TIE
from pqr_cvx.tuning.criteria import Competitor, CrossValidation, Curves
from pqr_cvx.tuning.rolling_origin import RollingOrigin
from pqr_cvx.tuning.select import Candidates, ModelSelection, Selection


@dataclass(frozen=True, eq=False, repr=False)
class ForecastChoice(Choice):
    """The ``Choice`` that ``split="forward"`` makes, with the forecasts behind it.

    Attributes
    ----------
    curve : DataFrame
        By candidate: the mean loss as "criterion", and by quantile its "loss" and "hit_rate". The
        hit rate is the share of outcomes at or below the forecast, and should be near τ.
    forecasts : DataFrame
        The "candidate", "quantile", "forecast" and "outcome", indexed by individual and period.
        The period is the row's own, which for an outcome with a lead is the forecast's origin.

    Examples
    --------
    >>> model = pq.PanelQR("lead(lwage) ~ lwage", wages, "nr", "year")
    >>> choice = model.select({"free": None, "shrunken": pq.L2(10)}, split="forward")
    >>> choice.best, choice.forecasts.index.unique("year").tolist()
    ('shrunken', [1984, 1985, 1986])
    """

    forecasts: pd.DataFrame

    def bootstrap(self, reps: int = Plan.reps, **options: Any) -> Result:
        """Not available, since a draw cannot repeat a rolling origin. Use ``fit.bootstrap``."""
        raise InferenceError(
            "A draw cannot repeat the forecasts from a rolling origin. Hold the choice fixed with "
            "choice.fit.bootstrap()."
        )


def select(
    models: Mapping[Any, Model | Result],
    *,
    folds: int | None = None,
    split: str = "random",
    seed: int = 0,
    n_jobs: int | None = None,
    progress: bool = True,
) -> Choice:
    """Choose among models by their loss on rows that they were not fitted to.

    Parameters
    ----------
    models : dict
        Each value is a model, ours or your own, or a fit, which brings its penalty. They must have
        the same outcome, loss, quantiles and, unless ``split="forward"``, rows.
    folds : int, optional
        The number of folds, 5 by default. Under ``split="forward"`` it is the number of periods to
        forecast, which are the last ones: by default, the later half.
    split : {"random", "time", "forward"}
        "random" and "time" cross-validate, with the folds of ``PanelQR.select``. "forward" scores
        forecasts from a rolling origin, on the rows that every model can forecast.
    seed : int
        The seed of the random folds.
    n_jobs : int, optional
        The number of workers, or -1 for every core.
    progress : bool
        Whether to show a progress bar.

    Returns
    -------
    Choice
        The best key, its fit to all the data, and each model's loss. Under ``split="forward"`` it
        is a ``ForecastChoice``.

    Examples
    --------
    >>> formulas = {"line": "lwage ~ exper", "parabola": "lwage ~ exper + expersq"}
    >>> pq.select({name: pq.PanelQR(f, wages, "nr") for name, f in formulas.items()}).best
    'parabola'
    """
    values = list(models.values()) if isinstance(models, Mapping) else []
    if not values or not all(isinstance(value, Model | Result) for value in values):
        raise DataError('select takes a dict of models or fits, such as {"mine": Mine(...), ...}.')
    fits = [value if isinstance(value, Result) else value.fit() for value in values]
    _require_comparable(dict(zip(models, fits, strict=True)), same_rows=split != "forward")
    candidates = Candidates.of_models(list(models), [fit.penalty for fit in fits])
    if split == "forward":
        return _select_forward(fits, candidates, folds, n_jobs, progress)

    competitors = [_competitor(fit) for fit in fits]
    rule = CrossValidation.of(fits[0].panel, 5 if folds is None else folds, split, seed)
    curves = rule.compare(competitors, n_jobs, progress)
    best, _ = _best(candidates, curves)
    selection = ModelSelection(competitors, best, candidates, rule)
    return Choice("cv", selection, best, fits[best], candidates.labelled(curves))


def _select_forward(
    fits: list[Result],
    candidates: Candidates,
    folds: int | None,
    n_jobs: int | None,
    progress: bool,
) -> ForecastChoice:
    """``select``, from a rolling origin."""
    models, loss = [fit.method for fit in fits], fits[0].loss
    if not all(isinstance(model, Model) for model in models):
        raise DataError('split="forward" takes no jackknifed fit, and no reference fit.')
    rule = RollingOrigin.of(models, folds)
    forecasts = rule.forecasts(models, n_jobs, progress)
    curves = forecasts.scores(loss)
    best, _ = _best(candidates, curves, stacklevel=4)
    selection, curve = Selection(models[best], candidates, rule), candidates.labelled(curves)
    frame = forecasts.frame(candidates.keys, loss)
    return ForecastChoice("cv", selection, best, fits[best], curve, frame)


def choose_penalty(
    model: Model, by: str, selection: Selection, n_jobs: int | None, progress: bool
) -> Choice:
    """Score the candidate penalties, and fit the model under the best."""
    panel, candidates, forecasts = model.sample.panel, selection.candidates, None
    if isinstance(selection.rule, RollingOrigin):
        forecasts = selection.rule.forecasts(selection.methods, n_jobs, progress)
        curves = forecasts.scores(model.loss)
    else:
        curves = selection.scores(panel, n_jobs, progress)
    best, warning = _best(candidates, curves, stacklevel=4)
    chosen = model.replace(
        penalty=candidates.penalties[best],
        selection_note=f"The penalty was chosen by {selection.rule}. {warning}".strip(),
        draws_note="with λ held fixed",
    )
    fit = Result(chosen, model.sample, chosen(panel))
    curve = candidates.labelled(curves)
    if forecasts is None:
        return Choice(by, selection, best, fit, curve)
    frame = forecasts.frame(candidates.keys, model.loss)
    return ForecastChoice(by, selection, best, fit, curve, frame)


def _best(candidates: Candidates, curves: Curves, stacklevel: int = 3) -> tuple[int, str]:
    """The best candidate's position, and the warning given if it is at the edge of the grid."""
    best = candidates.least(curves["criterion"])
    if not (edge := candidates.edge(best)):
        return best, ""
    warning = f"The choice is at the edge of the grid: {edge} tried, and a better may lie beyond."
    warnings.warn(warning, PqrWarning, stacklevel=stacklevel)
    return best, warning


def _competitor(fit: Result) -> Competitor:
    inputs = term_inputs(parse(fit.sample.formula).outcome.factors, fit.panel.source.frame.names)
    outcome_columns = tuple(name for name, back in inputs if back == 0)
    return Competitor(fit.method, fit.panel, fit.estimate.own_fit is not None, outcome_columns)


def _require_comparable(fits: Mapping[Any, Result], same_rows: bool) -> None:
    """Refuse models whose held-out losses would not measure the same thing."""
    first_key, first = next(iter(fits.items()))
    shared = reduce(np.intersect1d, (fit.panel.source.positions for fit in fits.values()))
    for key, fit in fits.items():
        has_more_rows = same_rows and fit.nobs > len(shared)
        if has_more_rows or not np.array_equal(_rows(fit, shared), _rows(first, shared)):
            raise DataError(
                f"{key!r} and {first_key!r} differ in their rows, outcome or weights. Give them "
                "one frame, without the rows that any of them drops."
            )
        if not _same_loss(fit.loss, first.loss):
            raise DataError(
                f"{key!r} and {first_key!r} differ in their loss, their quantiles or the weights "
                "of those."
            )
        if not has_conditional_fit(fit):
            raise DataError(
                f"{key!r} gives no conditional fit for each row, so it has no held-out loss. An "
                "estimator of your own must return its effects, or pass fitted= to Estimate."
            )


def _same_loss(one: Loss, other: Loss) -> bool:
    """Whether two losses agree in their quantiles, their weights, and on probe residuals."""
    if one.labels != other.labels or not np.allclose(one.weights, other.weights):
        return False
    probes = np.r_[PROBES, -PROBES][:, None].repeat(len(one.weights), axis=1)
    return np.allclose(one.pointwise(probes), other.pointwise(probes), rtol=TIE, atol=0)


def _rows(fit: Result, positions: Array) -> Array:
    """The outcomes and weights of the rows at these positions in the user's frame."""
    panel = fit.panel
    rows = pd.Index(panel.source.positions[panel.rows]).get_indexer(positions)
    return np.array([panel.y[rows], panel.weights[rows]])
