"""Predictions, fitted curves and marginal effects, with their standard errors.

Each is a linear contrast r'β(τ), so it gets the same inference as a coefficient does:

    a prediction        r is a row of the design
    a fitted curve      r is the design's mean, with one variable set to a value in every row
    a marginal effect   r is the mean derivative of the design in a variable, or its mean change

The last two are also called predictive margins (Graubard and Korn 1999) and average partial
effects. In all three the effects are held at zero, which is the centre of their block.
"""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import sparse

from pqr_cvx import validation
from pqr_cvx.arrays import Array
from pqr_cvx.data.frame import Frame
from pqr_cvx.data.scenarios import Scenarios, Setting
from pqr_cvx.errors import DataError, PqrWarning
from pqr_cvx.least_squares.collinearity import dependencies
from pqr_cvx.results import contrasts, prediction

if TYPE_CHECKING:
    from pqr_cvx.results.result import Result

At = Mapping[str, Any] | None  # by variable: one value, or several

CURVE_POINTS = 40
BATCH = 2000  # contrasts whose covariance is held at once, and so the most in a uniform band
MOST_CONTRASTS = 50_000  # each takes a pass over the sample, to count its effective clusters
ESTIMABLE = 1e-5  # the largest cosine with a null vector that a numerical derivative can explain
INFERENCE = ["std_error", "statistic", "p_value", "conf_low", "conf_high"]


def predictions(fit: Result, data: Any, unseen: str, level: float, method: str) -> pd.DataFrame:
    """The fit on new rows. One that includes an estimated effect has no standard error."""
    validation.choice("unseen", unseen, ["raise", "zero", "nan"])
    rows = prediction.new_rows(fit, data, unseen, grid=True)
    predicted = prediction.predict(fit, rows)
    known = np.zeros(len(predicted), bool)
    for name in fit.estimate.blocks:
        known |= rows.levels[name][0] >= 0
    withheld = known | np.isnan(predicted).any(axis=1)
    if known.any() and contrasts.wants_inference(fit, level, method):
        warnings.warn(
            "The fit of a known individual or level includes its estimated effect, and so has no "
            "standard error. Leave its column out of the rows to hold the effect at zero, or use "
            "prediction_interval. bootstrap(statistic=) covers a period's effect.",
            PqrWarning,
            stacklevel=3,
        )

    frame, names = Frame(data), fit.sample.coding.columns
    shown = pd.DataFrame({n: frame.column(n).array for n in names if n in frame.names})
    shown = shown.reindex(range(len(frame)))
    terms, variable = _labels("", _varying(shown) if len(shown) > 1 else shown)
    result = _tidy(fit, rows.X, terms, level, method, given=~withheld)
    result["estimate"] = predicted.ravel()
    result["row"] = rows.index.to_flat_index().repeat(predicted.shape[1])
    result = _described(result, shown)
    result.attrs = {"variable": variable, "estimand": f"Fitted {fit.sample.outcome}"}
    return result


def fitted_curve(fit: Result, variable: str, at: At, level: float, method: str) -> pd.DataFrame:
    """The mean fit along a variable: at the values in ``at``, or else across its range."""
    scenarios = Scenarios(fit.sample)
    name = _variable(fit, scenarios, variable)
    given = _values(scenarios, at)
    settings = _settings({name: scenarios.grid(name, CURVE_POINTS)} | given)
    R = np.array([scenarios.mean(setting) for setting in settings])
    # The curve's height rests on how the effects are centred, but its shape must be identified.
    _require_estimable(fit, scenarios, name, R - R[0])
    curves = _curves(fit, scenarios.recombined(R), "", pd.DataFrame(settings), level, method)
    curves.attrs["estimand"] = f"Fitted {fit.sample.outcome}"
    return curves


def marginal_effects(
    fit: Result,
    variables: str | Sequence[str] | None,
    at: At,
    change: Any,
    level: float,
    method: str,
) -> pd.DataFrame:
    """A row for each variable's derivative or discrete change, each setting and each quantile."""
    scenarios = Scenarios(fit.sample)
    if variables is None:
        variables = list(scenarios.variables)
    names = [variables] if isinstance(variables, str) else list(variables)
    if not names or (change is not None and len(names) > 1):
        raise DataError("Name at least one variable, and only one if you give change=.")
    settings = _settings(_values(scenarios, at))

    effects: dict[str, Array] = {}  # by label, a row of R for each setting
    for name in (_variable(fit, scenarios, variable) for variable in names):
        for label, R in _effects(scenarios, name, settings, change).items():
            _require_estimable(fit, scenarios, name, R)
            effects[label] = R

    R, shown = scenarios.recombined(np.vstack(list(effects.values()))), pd.DataFrame(settings)
    if len(effects) == 1:
        result = _curves(fit, R, next(iter(effects)), shown, level, method)
    else:
        terms = [term for label in effects for term in _in_words(label, shown)]
        result = _described(_tidy(fit, R, terms, level, method), pd.concat([shown] * len(effects)))
    result.attrs["estimand"] = f"Marginal effect of {validation.listing(effects)}"
    return result


def _effects(
    scenarios: Scenarios, name: str, settings: list[Setting], change: Any
) -> dict[str, Array]:
    """By label: a variable's derivative, or each of its discrete changes, at every setting."""
    if change is None and not scenarios.is_discrete(name):
        R = np.array([scenarios.derivative(name, setting) for setting in settings])
        if not R.any() and name not in settings[0]:
            raise DataError(f"The fit is a step function of {name}. Pass change=(start, end).")
        return {name: R}
    if name in settings[0]:
        raise DataError(
            f"The effect of {name} is a change between two values, so at= cannot fix it."
        )
    if change is None:
        start, *ends = scenarios.levels(name)
    elif np.shape(change) == (2,):
        start, *ends = change
    else:
        raise DataError(f"change is a pair of values, such as (2, 10), not {change!r}.")

    def means(value: Any) -> Array:
        return np.array([scenarios.mean(setting | {name: value}) for setting in settings])

    base = means(start)
    if (start, ends) == (0, [1]):
        return {name: means(1) - base}
    return {f"{name}: {_text(end)} vs {_text(start)}": means(end) - base for end in ends}


def _variable(fit: Result, scenarios: Scenarios, variable: str) -> str:
    """The variable's name. Free slopes by level have no centre unless there is a common slope."""
    name = scenarios.name(variable)
    uncentred = [block.name for block in fit.program.free if block.alias is None]
    for bar in fit.sample.coding.slopes:
        reads_it = bar.slope and any(name in factor.names for factor in bar.slope.factors)
        if reads_it and bar.name in uncentred:
            raise DataError(f"Put the common slope of {bar.name} among the regressors too.")
    return name


def _values(scenarios: Scenarios, at: At) -> dict[str, list[Any]]:
    if not isinstance(at, Mapping | None):
        raise DataError(
            f'at is a dict of values by variable, such as {{"x": [2, 10]}}, not {at!r}.'
        )
    return {
        scenarios.name(name): list(values) if pd.api.types.is_list_like(values) else [values]
        for name, values in (at or {}).items()
    }


def _settings(values: Mapping[str, list[Any]]) -> list[Setting]:
    """Every combination of the variables' values."""
    if not 0 < np.prod([float(len(each)) for each in values.values()]) <= BATCH:
        raise DataError(f"at= must give between 1 and {BATCH:,} combinations of values.")
    return [dict(zip(values, each, strict=True)) for each in itertools.product(*values.values())]


def _require_estimable(fit: Result, scenarios: Scenarios, name: str, R: Array) -> None:
    """Refuse a change that rests on how an absorbed term was dropped or centred."""
    if not (fit.sample.dropped_terms or fit.method.spec.centred):
        return
    panel = fit.panel.with_design(scenarios.design({}), scenarios.terms)
    null_vectors = dependencies(panel, fit.program.on(panel).free).vectors
    if (np.abs(R @ null_vectors) > ESTIMABLE * (np.abs(R) @ np.abs(null_vectors))).any():
        raise DataError(
            f"The effect of {name} is not identified: the effects or the other terms absorb it."
        )


# The frames


def _curves(
    fit: Result, X: Any, name: str, settings: pd.DataFrame, level: float, method: str
) -> pd.DataFrame:
    """``_tidy`` along the first variable that varies, with a curve for each setting of the rest."""
    others = _varying(settings).iloc[:, 1:]
    terms, variable = _labels(name, settings.drop(columns=others.columns))
    frame, attrs = _tidy(fit, X, terms, level, method), {"variable": variable}
    if not others.empty:
        frame["setting"] = np.repeat(_in_words("", others), len(fit.loss.labels))
        attrs["by"] = "setting"
    frame = _described(frame, settings)
    frame.attrs = attrs
    return frame


def _tidy(
    fit: Result, X: Any, terms: list[str], level: float, method: str, given: Array | None = None
) -> pd.DataFrame:
    """X β(τ) by row and quantile, with inference for the rows that are ``given`` or for all."""
    K = len(fit.loss.labels)
    R = sparse.csr_array(sparse.kron(sparse.csr_array(X), sparse.eye_array(K)))
    R.eliminate_zeros()  # since zero times an unidentified coefficient would be NaN
    frame = pd.DataFrame(
        {"term": np.repeat(terms, K), "quantile": list(fit.loss.labels) * len(terms)}
    )
    frame["estimate"] = R @ fit.estimate.reported.ravel()
    if not contrasts.wants_inference(fit, level, method):
        return frame

    uncertainty = contrasts.uncertainty_of(fit)
    rows = np.arange(len(frame)) if given is None else np.flatnonzero(given.repeat(K))
    if len(rows) > (most := BATCH if method == "uniform" else MOST_CONTRASTS):
        raise DataError(
            f"These are {len(rows):,} values, and {method} intervals take at most {most:,}. Use a "
            "coarser grid, or predict() for the estimates alone."
        )
    parts = [pd.DataFrame(columns=INFERENCE, dtype=float)]  # the columns, even if no row has any
    for start in range(0, len(rows), BATCH):
        batch = rows[start : start + BATCH]
        table = uncertainty.contrasts(R[batch])
        contrasts.warn_of_withheld(table, frame.term[batch])
        columns = table.columns(level, method, band=len(batch))
        parts.append(pd.DataFrame(columns, batch).drop(columns="estimate"))
    return frame.join(pd.concat(parts))


def _labels(name: str, settings: pd.DataFrame) -> tuple[list[str], str]:
    """Each setting's term and, if they run along one variable, its name. Terms are then values."""
    varying = _varying(settings)
    if varying.shape[1] == 1:
        return [_text(value) for value in varying.iloc[:, 0]], str(varying.columns[0])
    return _in_words(name, settings), ""


def _varying(settings: pd.DataFrame) -> pd.DataFrame:
    return settings.loc[:, settings.nunique(dropna=False) > 1]


def _in_words(name: str, settings: pd.DataFrame) -> list[str]:
    """Terms such as "union at exper = 2, black = 1"."""
    columns = [[f"{n} = {_text(value)}" for value in values] for n, values in settings.items()]
    stated = [", ".join(column[i] for column in columns) for i in range(len(settings))]
    return [" at ".join(filter(None, [name, words])) for words in stated]


def _text(value: Any) -> str:
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def _described(frame: pd.DataFrame, settings: pd.DataFrame) -> pd.DataFrame:
    """The frame with the settings' columns, repeated over the quantiles. A clash gains a "_"."""
    repeated = settings.iloc[np.arange(len(settings)).repeat(len(frame) // max(len(settings), 1))]
    renamed = repeated.rename(columns={name: f"{name}_" for name in frame.columns})
    return frame.join(renamed.reset_index(drop=True))
