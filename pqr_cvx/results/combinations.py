"""Linear and nonlinear functions of a fit's coefficients, with their standard errors."""

import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pqr_cvx import validation
from pqr_cvx.arrays import Array
from pqr_cvx.errors import DataError, PqrWarning
from pqr_cvx.results import restrictions
from pqr_cvx.results.uncertain import UncertainEstimates

Expressions = str | Sequence[str] | Mapping[Any, str]


def linear(
    fit: UncertainEstimates, expressions: Expressions, level: float, method: str
) -> pd.DataFrame:
    if isinstance(expressions, Mapping):
        named = list(validation.by_name(expressions).items())
    else:
        several = isinstance(expressions, Sequence) and not isinstance(expressions, str)
        named = [("", text) for text in (expressions if several else [expressions])]
    if not named:
        raise DataError('Give at least one linear combination, such as "x + 2*z".')
    labels, rows = fit.loss.labels, []
    for name, text in named:
        found = restrictions.combinations(text, fit.panel.terms, labels)
        if name:
            alike = len({row.label for row in found}) == 1
            found = [row._replace(label=name if alike else f"{name}: {row.label}") for row in found]
        rows += found
    R = restrictions.matrix((row.weights for row in rows), fit.estimate.params.size)
    constants = np.array([row.constant for row in rows])
    columns: dict[str, Any] = {
        "term": [row.label for row in rows],
        "quantile": [np.nan if row.quantile is None else labels[row.quantile] for row in rows],
        "estimate": R @ fit.estimate.reported.ravel() + constants,
    }
    if not fit._wants_errors(level, method):
        return pd.DataFrame(columns)
    runs = set(Counter(columns["term"]).values())
    if method == "uniform" and len(runs) > 1:
        raise DataError('method="uniform" needs every combination at the same quantiles.')
    margins = fit._inference.contrasts(R)
    low, high = margins.interval(level, method, band=runs.pop())
    # The draws lack the constants, so their limits are moved afterwards.
    columns |= replace(margins, estimate=columns["estimate"]).columns(level)
    return pd.DataFrame(columns | {"conf_low": low + constants, "conf_high": high + constants})


def nonlinear(
    fit: UncertainEstimates, function: Callable[[Any], Any], across: bool, level: float, method: str
) -> pd.DataFrame:
    if not callable(function):
        raise DataError('nlcom takes a function, such as lambda b: -b["x"] / (2 * b["I(x ** 2)"]).')
    terms, labels = fit._terms, fit._quantiles

    def results(params: Array) -> list[dict[str, float]]:
        if across:
            return [_named(function, pd.DataFrame(params, terms, labels))]
        return [
            _named(function, _Coefficients(b, terms, name=k))
            for b, k in zip(params.T, labels, strict=True)
        ]

    def values(params: Array) -> Array:
        return np.array([list(result.values()) for result in results(params)]).T.ravel()

    with np.errstate(all="ignore"):
        names = list(results(fit.estimate.reported)[0])
        estimate = values(fit.estimate.reported)
    quantiles = [np.nan] if across else labels.tolist()
    columns: dict[str, Any] = {
        "term": np.repeat(names, len(quantiles)),
        "quantile": quantiles * len(names),
        "estimate": estimate,
    }
    if not fit._wants_errors(level, method):
        return pd.DataFrame(columns)

    def where_defined(params: Array) -> Array:
        try:
            found = values(params)
        except (ArithmeticError, ValueError):  # as math.log gives for a negative draw
            return np.full(len(estimate), np.nan)
        return np.where(np.isfinite(found), found, np.nan)

    margins = fit._inference.function(where_defined, by_quantile=not across)
    draws = fit._inference.covariance.counts.max()
    fewest = margins.covariance.counts[margins.reasons == ""].min(initial=draws)
    if fewest < draws:
        warnings.warn(
            f"The function has no value in {draws - fewest:.0f} of {draws:.0f} draws. They are "
            "left out, so its standard error may be too small.",
            PqrWarning,
            stacklevel=3,
        )
    return pd.DataFrame(columns | margins.columns(level, method, band=len(quantiles)))


class _Coefficients(pd.Series):
    """One quantile's coefficients, whose names may be spelt as anywhere else in the library."""

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str) and key not in self.index:
            at = validation.positions(key, self.index.tolist())
            return self.iloc[at[0] if len(at) == 1 else at]
        return super().__getitem__(key)


def _named(function: Callable[[Any], Any], coefficients: Any) -> dict[str, float]:
    """What the user's function returns, as numbers by name."""
    result = function(coefficients)
    name = validation.name_of(function, "function")
    if isinstance(result, Mapping | pd.Series):
        named = {str(key): value for key, value in result.items()}
    elif np.ndim(result) == 1:
        named = {f"{name}[{k}]": value for k, value in enumerate(result)}
    else:
        named = {name: result}
    try:
        return {key: float(value) for key, value in named.items()}
    except (TypeError, ValueError):
        raise DataError(
            f"The function must return a number, or a dict, Series or list of them, not {result!r}."
        ) from None
