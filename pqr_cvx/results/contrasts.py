"""Contrasts of a fit's coefficients: their estimates, intervals and tests.

A linear contrast is R b, where b is ``params.ravel()``. This module builds R from what the user
asks for, and ``inference`` supplies the standard errors and the tests.
"""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
from scipy import special

from pqr_cvx import validation
from pqr_cvx.arrays import Array
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import DataError, InferenceError, PqrWarning
from pqr_cvx.fitting.method import Method
from pqr_cvx.inference import reference
from pqr_cvx.inference.bootstrap import Bootstrap, Plan
from pqr_cvx.inference.intervals import CoefficientTable, Uncertainty
from pqr_cvx.inference.jackknife import Jackknife
from pqr_cvx.inference.wald import TestResult, wald
from pqr_cvx.model.blocks import EFFECTS, PARAMS
from pqr_cvx.results import labels, restrictions
from pqr_cvx.results.restrictions import Combination, Weights

if TYPE_CHECKING:
    from pqr_cvx.results.result import Result

Expressions = str | Sequence[str] | Mapping[Any, str]
DEFAULT_INTERVAL = (0.95, "normal")  # its level and method
# The draws of each fit's Hausman contrasts, so that a test of other terms need not repeat them.
_CONTRASTS: WeakKeyDictionary[Result, dict[tuple[str, str], Uncertainty]] = WeakKeyDictionary()


def uncertainty_of(fit: Result) -> Uncertainty:
    """The fit's sampling uncertainty, or an error that says how to add it."""
    if fit.uncertainty is None:
        raise InferenceError(
            "This result has no standard errors yet. Use fit = fit.bootstrap() or "
            "fit = fit.asymptotic()."
        )
    return fit.uncertainty


def wants_inference(fit: Result, level: float, method: str) -> bool:
    """Whether to give intervals: the fit has standard errors, or the user chose an interval."""
    return fit.uncertainty is not None or (level, method) != DEFAULT_INTERVAL


# Linear and nonlinear combinations


def lincom(fit: Result, expressions: Expressions, level: float, method: str) -> pd.DataFrame:
    """R b + c, for the combinations that the user wrote."""
    rows, quantiles = _combinations(fit, expressions), fit.loss.labels
    R = restrictions.matrix([row.weights for row in rows], fit.estimate.params.shape)
    c = np.array([row.constant for row in rows])
    columns: dict[str, Any] = {
        "term": [row.label for row in rows],
        "quantile": [np.nan if row.quantile is None else quantiles[row.quantile] for row in rows],
        "estimate": R @ fit.estimate.reported.ravel() + c,
    }
    if not wants_inference(fit, level, method):
        return pd.DataFrame(columns)

    # A uniform band covers the rows of one label, which are its quantiles.
    band_sizes = set(Counter(columns["term"]).values())
    if method == "uniform" and len(band_sizes) > 1:
        raise DataError('method="uniform" needs every combination at the same quantiles.')
    table = uncertainty_of(fit).contrasts(R)
    warn_of_withheld(table, columns["term"])
    # The draws are of R b alone, so c is added to the limits afterwards.
    low, high = table.interval(level, method, band=band_sizes.pop())
    columns |= table.shifted(c).columns(level)
    return pd.DataFrame(columns | {"conf_low": low + c, "conf_high": high + c})


def _combinations(fit: Result, expressions: Expressions) -> list[Combination]:
    """The combinations in one text, a list of them, or a dict whose keys become their labels."""
    named: list[tuple[str, Any]]
    if isinstance(expressions, Mapping):
        named = list(validation.by_name(expressions).items())
    elif isinstance(expressions, Sequence) and not isinstance(expressions, str):
        named = [("", text) for text in expressions]
    else:
        named = [("", expressions)]
    if not named:
        raise DataError('Give at least one linear combination, such as "x + 2*z".')

    combinations = []
    for name, text in named:
        rows = restrictions.combinations(text, fit.panel.terms, fit.loss.labels)
        if name:
            one_label = len({row.label for row in rows}) == 1
            rows = [r._replace(label=name if one_label else f"{name}: {r.label}") for r in rows]
        combinations += rows
    return combinations


def nlcom(
    fit: Result, function: Callable[[Any], Any], level: float, method: str, across_quantiles: bool
) -> pd.DataFrame:
    """The user's function of the coefficients, with a row for each of its values and quantile."""
    if not callable(function):
        raise DataError('nlcom takes a function, such as lambda b: -b["x"] / (2 * b["I(x ** 2)"]).')
    validation.switch("across_quantiles", across_quantiles)
    terms, quantiles = fit.params.axes

    def evaluate(params: Array) -> list[dict[str, float]]:
        """The function's values by name: at each quantile, or once across them."""
        if across_quantiles:
            return [_named_values(function, pd.DataFrame(params, terms, quantiles))]
        columns = zip(params.T, quantiles, strict=True)
        return [_named_values(function, _Coefficients(b, terms, name=tau)) for b, tau in columns]

    with np.errstate(all="ignore"):
        at_estimate = evaluate(fit.estimate.reported)
    names = list(dict.fromkeys(name for values in at_estimate for name in values))

    def flattened(results: list[dict[str, float]]) -> Array:
        """Values are matched by name, as their order may differ between quantiles and draws."""
        return np.array([values.get(name, np.nan) for name in names for values in results])

    def statistic(params: Array) -> Array:
        """The flattened values on a draw, with NaN where the function is undefined."""
        try:
            values = flattened(evaluate(params))
        except (ArithmeticError, ValueError):  # as math.log raises for a negative draw
            return np.full(len(names) * len(at_estimate), np.nan)
        return np.where(np.isfinite(values), values, np.nan)

    columns: dict[str, Any] = {
        "term": np.repeat(names, len(at_estimate)),
        "quantile": np.nan if across_quantiles else np.tile(quantiles, len(names)),
        "estimate": flattened(at_estimate),
    }
    if not wants_inference(fit, level, method):
        return pd.DataFrame(columns)
    uncertainty = uncertainty_of(fit)
    table = uncertainty.function(statistic, by_quantile=not across_quantiles)
    warn_of_withheld(table, columns["term"])
    warn_of_undefined_draws(table, draws=uncertainty.covariance.counts.max())
    return pd.DataFrame(columns | table.columns(level, method, band=len(at_estimate)))


class _Coefficients(pd.Series):
    """One quantile's coefficients, in which ``b["I(x**2)"]`` finds ``I(x ** 2)``."""

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str) and key not in self.index:
            at = validation.positions(key, self.index.tolist())
            return self.iloc[at[0] if len(at) == 1 else at]
        return super().__getitem__(key)


def _named_values(function: Callable[[Any], Any], coefficients: Any) -> dict[str, float]:
    """What the user's function returns, as numbers by name."""
    result, name = function(coefficients), validation.name_of(function, "function")
    if isinstance(result, Mapping | pd.Series):
        pairs = [(str(key), value) for key, value in result.items()]
    elif isinstance(result, list | tuple) or np.ndim(result) == 1:
        pairs = [(f"{name}[{k}]", value) for k, value in enumerate(result)]
    else:
        pairs = [(name, result)]
    try:
        values = {key: float(value) for key, value in pairs}
    except (TypeError, ValueError):
        raise DataError(
            f"The function must return a number, or a dict, Series or list of them, not {result!r}."
        ) from None
    if not values or len(values) < len(pairs):
        raise DataError(f"The function must return values with distinct names, not {result!r}.")
    return values


def warn_of_withheld(table: CoefficientTable, terms: Iterable[str]) -> None:
    """Give the reason for each standard error that is NaN, as a tidy frame has no place for it."""
    for reason in filter(None, dict.fromkeys(table.reasons)):
        rows = [label for label, own in zip(terms, table.reasons, strict=True) if own == reason]
        names = validation.listing(dict.fromkeys(rows))
        warnings.warn(f"No standard error for {names}, because {reason}.", PqrWarning, stacklevel=4)


def warn_of_undefined_draws(table: CoefficientTable, draws: float) -> None:
    fewest = table.covariance.counts[table.reasons == ""].min(initial=draws)
    if fewest < draws:
        warnings.warn(
            f"The function has no value in {draws - fewest:.0f} of {draws:.0f} draws. They are "
            "left out, so its standard error may be too small.",
            PqrWarning,
            stacklevel=4,
        )


# Tests


def wald_test(fit: Result, hypothesis: str) -> TestResult:
    """The Wald test of the equations that the user wrote."""
    terms, quantiles = fit.panel.terms, fit.loss.labels
    R, r = restrictions.equations(hypothesis, terms, quantiles, fit.tested_quantiles)
    return wald(hypothesis, uncertainty_of(fit), R, r)


def equal_slopes_test(fit: Result, terms: str | Sequence[str] | None) -> TestResult:
    """Koenker and Bassett's (1982) test that slopes do not change between quantiles.

    The contrasts are orthogonal polynomials in Φ⁻¹(τ). That leaves an F test as it is. In Simes'
    test we give degree d a priority of 1 / d², since most slopes that vary do so smoothly.
    """
    tested = fit.tested_quantiles
    if len(tested) < 2:
        raise InferenceError("Comparing slopes across quantiles needs two or more quantiles.")
    scores = special.ndtri(fit.loss.quantiles[tested])
    polynomials = np.linalg.qr(np.vander(scores, increasing=True))[0].T
    slopes, degrees = _slope_positions(fit.panel, terms), np.arange(1, len(tested))
    rows = [
        {(j, k): weight for k, weight in zip(tested, polynomials[d], strict=True)}
        for j in slopes
        for d in degrees
    ]
    null = fit.loss.worded("Equal slopes across quantiles")
    priority = np.tile(1 / degrees**2, len(slopes))
    return _test_zero(null, fit, uncertainty_of(fit), rows, terms is None, priority)


def leads_test(fit: Result, term: str, before: Any) -> TestResult:
    """The test that an event study's coefficients before the event equal its base period's."""
    study = labels.levels(fit, list(labels.select([term], [fit])))
    if study is None or study.base is None:
        raise DataError(
            f"{term} is not a set of dummies with a base period, as C(rel, Treatment(-1)) is. "
            'For leads of a variable, write fit.wald_test("lead(d, 1:3) = 0").'
        )
    if before is not None:
        validation.choice("before", before, study.levels)
    end = study.base if before is None else study.levels.index(before)
    earlier = set(study.names[:end]) - {study.base_name}
    leads = [j for j, name in enumerate(fit.panel.terms) if name in earlier]
    if not leads:
        raise DataError(
            f"No {study.variable} before {study.levels[end]!r} has a coefficient to test. Name the "
            "first treated period with before=."
        )
    rows = [study.contrast(j, k) for j in leads for k in fit.tested_quantiles]
    null = f"No effect before {study.variable} = {study.levels[end]}"
    return _test_zero(null, fit, uncertainty_of(fit), rows, skip_untestable=False)


def shrinkage_bias_test(fit: Result, terms: str | Sequence[str] | None, plan: Plan) -> TestResult:
    """Hausman's (1978) contrast of the slopes under shrunken and under fixed effects.

    A penalty on the slopes is left out of both fits: it would shrink the two by different amounts,
    even if the effects were independent of x.
    """
    if fit.program.penalized <= {PARAMS}:
        raise InferenceError("This fit does not shrink effects, so it has no such bias.")
    methods = {
        "shrunken": reference.with_free_slopes(fit.method, fit.panel),
        "fixed effects": fit.method.replace(penalty=None, solver="auto"),
    }
    return _hausman_test("No shrinkage bias", fit, methods, terms, plan)


def shared_effects_test(fit: Result, terms: str | Sequence[str] | None, plan: Plan) -> TestResult:
    """Our contrast of the slopes with and without the individuals' means of the regressors.

    The means' coefficients vary by quantile, and so take up any spread that follows them. Both fits
    leave out the penalty, and in a short panel are jackknifed, so that no other bias parts them.
    """
    if not fit.method.spec.location_shift:
        raise InferenceError("This fit does not share individual effects between quantiles.")
    own = fit.method.inner if isinstance(fit.method, Jackknife) else fit.method
    shared = own.replace(penalty=None, constraints=None)
    with_means = reference.Mundlak(shared, fit.panel, [fit.program.block(EFFECTS)])
    if not with_means.names:
        raise InferenceError(
            "Individuals have the same mean of every regressor, so none is biased."
        )
    methods: dict[str, Method] = {"shared": shared, "with means": with_means}
    if reference.has_incidental_parameter_bias(shared, fit.sample):
        corrected = reference.terms_to_jackknife(shared, fit.sample, plan.seed)
        if corrected.any():
            methods = {name: Jackknife(m, plan.seed, corrected) for name, m in methods.items()}
    return _hausman_test("Shared effects bias no slope", fit, methods, terms, plan)


def _hausman_test(
    null: str,
    fit: Result,
    methods: dict[str, Method],
    terms: str | Sequence[str] | None,
    plan: Plan,
) -> TestResult:
    """The test that two methods estimate the same slopes, from both on the same draws."""
    panel, (first, second) = fit.panel, methods.values()
    estimates = first(panel), second(panel)
    difference = estimates[0].reported - estimates[1].reported
    slopes = _slope_positions(panel, terms)
    absorbed = [j for j in slopes if np.isnan(difference[j]).any()]
    if absorbed and (terms is not None or absorbed == slopes):
        names = validation.listing(panel.terms[j] for j in absorbed)
        raise InferenceError(f"Fixed effects absorb {names}, so they give no benchmark.")

    drawn, key = _CONTRASTS.setdefault(fit, {}), (null, repr(plan))
    if key not in drawn:
        # The second method uses only variation within individuals, so its effective clusters count.
        draws = Bootstrap(first.inner if isinstance(first, Jackknife) else first, panel, plan)
        drawn[key] = draws.of_difference([first, second], estimates)
    uncertainty = drawn[key]
    cells = [(j, k) for j in slopes if j not in absorbed for k in fit.tested_quantiles]
    test = _test_zero(null, fit, uncertainty, [{cell: 1.0} for cell in cells], terms is None)

    index = [(panel.terms[j], fit.loss.labels[k]) for j, k in cells]
    both = [[estimate.reported[cell] for estimate in estimates] for cell in cells]
    rows = pd.MultiIndex.from_tuples(index, names=["term", "quantile"])
    return replace(test, estimates=pd.DataFrame(both, rows, list(methods)))


def _slope_positions(panel: Panel, terms: str | Sequence[str] | None) -> list[int]:
    """The positions of these terms' coefficients: by default, of all but the intercept."""
    if terms is None:
        return list(range(panel.source.intercept, len(panel.terms)))
    names = [terms] if isinstance(terms, str) or not isinstance(terms, Iterable) else terms
    return [j for name in names for j in validation.positions(name, panel.terms)]


def _test_zero(
    null: str,
    fit: Result,
    uncertainty: Uncertainty,
    rows: Sequence[Weights],
    skip_untestable: bool,
    priority: Array | float = 1.0,
) -> TestResult:
    """The test that these contrasts, each within one term, are all zero."""
    R = restrictions.matrix(rows, fit.estimate.params.shape)
    priority = np.broadcast_to(priority, len(rows))
    if skip_untestable and rows:
        testable = uncertainty.contrasts(R).reasons == ""
        if testable.any() and not testable.all():
            terms = np.array([fit.panel.terms[j] for (j, _), *_ in rows])
            null += f", where testable (not {validation.listing(dict.fromkeys(terms[~testable]))})"
            R, priority = R[np.flatnonzero(testable)], priority[testable]
    return wald(null, uncertainty, R, priority=priority)
