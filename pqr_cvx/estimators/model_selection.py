"""From scored candidates to a ``Choice``: among one model's penalties, or among whole models."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.data.formula import parse, term_inputs
from pqr_cvx.errors import DataError, PqrWarning
from pqr_cvx.estimators.base import Model
from pqr_cvx.model.losses import PROBES, Loss
from pqr_cvx.results.paths import Choice
from pqr_cvx.results.prediction import has_conditional_fit
from pqr_cvx.results.result import Result
from pqr_cvx.tolerances import TIE
from pqr_cvx.tuning.criteria import Competitor, CrossValidation, Curves
from pqr_cvx.tuning.select import Candidates, ModelSelection, Selection


def select(
    models: Mapping[Any, Model | Result],
    *,
    folds: int = 5,
    split: str = "random",
    seed: int = 0,
    n_jobs: int | None = None,
    progress: bool = True,
) -> Choice:
    """Choose among models by cross-validation, with the folds of ``PanelQR.select``.

    Each value of ``models`` is a model, ours or your own, or a fit, which brings its penalty. They
    must have the same rows, outcome, loss and quantiles.

    >>> formulas = {"line": "lwage ~ exper", "parabola": "lwage ~ exper + expersq"}
    >>> pq.select({name: pq.PanelQR(f, wages, "nr") for name, f in formulas.items()}).best
    'parabola'
    """
    values = list(models.values()) if isinstance(models, Mapping) else []
    if not values or not all(isinstance(value, Model | Result) for value in values):
        raise DataError('select takes a dict of models or fits, such as {"mine": Mine(...), ...}.')
    fits = [value if isinstance(value, Result) else value.fit() for value in values]
    _require_comparable(dict(zip(models, fits, strict=True)))

    candidates = Candidates.of_models(list(models), [fit.penalty for fit in fits])
    competitors = [_competitor(fit) for fit in fits]
    rule = CrossValidation.of(fits[0].panel, folds, split, seed)
    curves = rule.compare(competitors, n_jobs, progress)
    best, _ = _best(candidates, curves)
    selection = ModelSelection(competitors, best, candidates, rule)
    return Choice("cv", selection, best, fits[best], candidates.labelled(curves))


def choose_penalty(
    model: Model, by: str, selection: Selection, n_jobs: int | None, progress: bool
) -> Choice:
    """Score the candidate penalties, and fit the model under the best."""
    panel, candidates = model.sample.panel, selection.candidates
    curves = selection.scores(panel, n_jobs, progress)
    best, warning = _best(candidates, curves, stacklevel=4)
    chosen = model.replace(
        penalty=candidates.penalties[best],
        selection_note=f"The penalty was chosen by {selection.rule}. {warning}".strip(),
        draws_note="with λ held fixed",
    )
    fit = Result(chosen, model.sample, chosen(panel))
    return Choice(by, selection, best, fit, candidates.labelled(curves))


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


def _require_comparable(fits: Mapping[Any, Result]) -> None:
    """Refuse models whose held-out losses would not measure the same thing."""
    first_key, first = next(iter(fits.items()))
    for key, fit in fits.items():
        if not np.array_equal(_rows(fit), _rows(first)):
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


def _rows(fit: Result) -> Array:
    """Each used row's position, outcome and weight, in the order of the user's frame."""
    panel = fit.panel
    positions = panel.source.positions[panel.rows]
    return np.array([positions, panel.y, panel.weights])[:, positions.argsort()]
