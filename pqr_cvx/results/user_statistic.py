"""A user's function of a fit: its values by label, on the sample and on each bootstrap draw."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pqr_cvx import validation
from pqr_cvx.arrays import Array
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import DataError, InferenceError, PqrWarning
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.inference.bootstrap import WithStatistic
from pqr_cvx.inference.jackknife import Jackknife, Jackknifed
from pqr_cvx.results import contrasts

if TYPE_CHECKING:
    from pqr_cvx.results.result import Result

Label = tuple[str, Any]  # a term, and a quantile or None
# What a function that works on the sample may raise on a draw, or on the reference fit.
UNDEFINED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


@dataclass(frozen=True, eq=False)
class FitFunction:
    """The user's function, as a map from a panel and its estimate to a vector."""

    function: Callable[[Result], Any]
    fit: Result
    labels: list[Label]  # of its values on the sample
    variable: str  # the name of their index, if they have one

    @classmethod
    def of(cls, function: Any, fit: Result) -> FitFunction:
        """Evaluate it on the sample, where any error reaches the user."""
        if not callable(function):
            raise DataError("statistic is a function, such as lambda fit: fit.effects.var().")
        value = function(fit)
        is_pandas = isinstance(value, pd.Series | pd.DataFrame)
        variable = str(value.index.name or "") if is_pandas else ""
        return cls(function, fit, list(_by_label(function, value, fit)), variable)

    def __call__(self, panel: Panel, estimate: Estimate) -> Array:
        """The values under those labels. Those of a reference fit are jackknifed if it is."""
        values, method = self._values(panel, estimate), self.fit.method
        if not (
            isinstance(method, Jackknife)
            and method.is_reference
            and isinstance(estimate, Jackknifed)
        ):
            return values
        corrected = method.of_statistic(self._values, estimate)
        return np.where(np.isnan(corrected), values, corrected)  # a half lacks some periods

    def _values(self, panel: Panel, estimate: Estimate) -> Array:
        """With NaN for any value that is missing or not finite."""
        draw = _result_on(self.fit, panel, estimate)
        try:
            with np.errstate(all="ignore"):
                found = _by_label(self.function, self.function(draw), draw)
        except UNDEFINED:
            found = {}
        values = np.array([found.get(label, np.nan) for label in self.labels])
        return np.where(np.isfinite(values), values, np.nan)


def frame(fit: Result, level: float, method: str) -> pd.DataFrame:
    """The statistic's values with their inference. A uniform band covers them all at once."""
    uncertainty = fit.uncertainty
    if not isinstance(uncertainty, WithStatistic):
        raise InferenceError("This result has none. Use fit = fit.bootstrap(statistic=function).")
    table, (terms, quantiles) = uncertainty.statistics, zip(*uncertainty.labels, strict=True)
    contrasts.warn_of_withheld(table, terms)
    contrasts.warn_of_undefined_draws(table, draws=uncertainty.covariance.counts.max())
    lacking = (table.reasons == "") & ((table.reference or table).reasons != "")
    if lacking.any():
        names = validation.listing(dict.fromkeys(np.array(terms)[lacking]))
        message = f"The reference fit gives no error for {names}, so no bias is allowed for."
        warnings.warn(message, PqrWarning, stacklevel=3)
    labels = {"term": terms, "quantile": [np.nan if tau is None else tau for tau in quantiles]}
    tidy = pd.DataFrame(labels | table.columns(level, method, band=len(terms)))
    tidy.attrs["variable"] = uncertainty.variable
    return tidy


# A draw as a result


def _result_on(fit: Result, panel: Panel, estimate: Estimate) -> Result:
    """The same model's result on a draw, with NaN for whatever the draw cannot give.

    A free level that was not drawn has no value. Weights, unlike copies, would not show in a plain
    summary of the weighted levels, so those have none either. Extras keep only their numbers.
    """
    blocks = dict(estimate.blocks)
    for block, values in estimate.laid_out(panel)[1:]:
        drawn = np.bincount(block.design.codes, minlength=block.size) > 0
        known = (drawn | (block.name in fit.program.penalized)) & (block.multipliers is None)
        blocks[block.name] = np.where(known, values.T, np.nan).T
    estimate = replace(estimate, blocks=blocks)
    if panel.multipliers is not None:
        extras, variables = _numbers(estimate.extras), _numbers(estimate.variables)
        estimate = replace(estimate, extras=extras, variables=variables, details=None)
    return type(fit)(fit.method, replace(fit.sample, panel=panel), estimate)


def _numbers(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in values.items() if not isinstance(x, Mapping) and not np.ndim(x)}


# Labels


def _by_label(function: Any, value: Any, fit: Result) -> dict[Label, float]:
    """What a statistic returned, as numbers by label. A label that occurs twice has NaN."""
    default = getattr(value, "name", None) or validation.name_of(function, "statistic")
    found: dict[Label, float] = {}
    for names, tau, number in _entries(value, fit):
        label = ", ".join(map(_text, names or [default])), tau
        found[label] = np.nan if label in found else number
    if not found:
        raise DataError("The statistic returned no values.")
    return found


def _entries(value: Any, fit: Result) -> Iterator[tuple[Sequence[Any], Any, float]]:
    """Each number, after its keys and labels and after its quantile."""
    if isinstance(value, Mapping):
        for key, part in value.items():
            yield from (((key, *names), tau, x) for names, tau, x in _entries(part, fit))
        return
    numbers = np.asarray(value)
    if numbers.dtype.kind not in "biuf" and not all(map(pd.api.types.is_number, numbers.flat)):
        raise DataError(
            "A statistic returns a number, or a dict, Series, DataFrame or array of numbers, not "
            f"{value!r}."
        )
    axes = getattr(value, "axes", None)
    if axes is None and {fit.n_entities, fit.nobs}.intersection(numbers.shape):
        raise DataError(
            "The statistic's array has an entry for each individual or row, and a draw reorders "
            "those. Return a Series, whose values are matched by label."
        )
    axes = axes or [pd.RangeIndex(length) for length in numbers.shape]
    # The quantiles are a frame's columns, or an index of that name, as in params.loc["x"].
    candidates = (k for k, axis in enumerate(axes) if k == 1 or axis.name == "quantile")
    at = next((k for k in candidates if set(axes[k]) <= set(fit.loss.labels)), None)
    for labels, number in zip(itertools.product(*axes), numbers.flat, strict=True):
        names = list(labels)
        tau = None if at is None else names.pop(at)
        yield names, tau, float(number)


def _text(label: Any) -> str:
    if isinstance(label, tuple):
        return ", ".join(map(_text, label))
    # Rounding makes np.linspace(0, 1, 11)[3] read 0.3.
    return str(float(f"{label:.12g}") if isinstance(label, float) else label)
