"""What an estimator returned for one sample, scored against the design's truth."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pqr_cvx.arrays import Array, distinct_ranks
from pqr_cvx.errors import DataError
from pqr_cvx.results.result import Result
from pqr_cvx.results.sequences import Choice
from pqr_cvx.simulate.designs import DataGenerator

NAN = float("nan")


class Row(NamedTuple):
    """One coefficient at one quantile, or one of the user's measures."""

    term: str
    quantile: float = NAN
    truth: float = NAN
    estimate: float = NAN
    std_error: float = NAN
    conf_low: float = NAN
    conf_high: float = NAN


class Outcome(NamedTuple):
    """One estimator on one sample."""

    rows: list[Row]
    scores: dict[str, float]  # of the fit as a whole: its λ, and how near its effects came
    error: str = ""  # what it raised, if it did

    @property
    def has_fit(self) -> bool:
        """Whether it holds coefficients, and not only the user's measures."""
        return any(not np.isnan(row.quantile) for row in self.rows)


Outcomes = dict[tuple[int, str], Outcome]  # by replication and estimator


def scored(returned: Any, design: DataGenerator, columns: list[str]) -> Outcome:
    """Score a fit, a choice, a dict of measures, or a pair. ``columns`` are the sample's."""
    fit, measures = _parts(returned)
    rows, scores, effects = [], {}, {}
    if isinstance(fit, Choice):
        if not np.isnan(fit.lam):
            scores["lam"] = float(fit.lam)
        scores["at_edge"] = float(fit.at_edge)
        fit = fit.fit
    if fit is not None:
        rows = _coefficients(fit, design)
        effects = _blocks(fit, columns)
    terms = {row.term for row in rows}
    for name, value in measures.items():
        if str(name) in terms:
            raise DataError(f"The measure {name!r} has the name of a term. Give it another.")
        rows.append(Row(str(name), estimate=_number(name, value)))
    if not rows and not effects and fit is not None:
        raise DataError("The fit has none of the terms whose truth the design knows.")
    return Outcome(rows, scores | effects)


def _parts(returned: Any) -> tuple[Result | Choice | None, Mapping[Any, Any]]:
    match returned:
        case Result() | Choice():
            return returned, {}
        case Mapping():
            return None, returned
        case (Result() | Choice() as fit, Mapping() as measures):
            return fit, measures
    raise DataError(
        "An estimator must return a Result, a Choice, a dict of numbers, or a pair such as "
        f"(fit, measures), not {type(returned).__name__}."
    )


def _number(name: Any, value: Any) -> float:
    if value is None or value is pd.NA:
        return NAN
    try:
        return float(value)
    except (TypeError, ValueError):
        raise DataError(
            f"The measure {name!r} must be one number, not {type(value).__name__}. To return a fit "
            "as well, write: return fit, measures."
        ) from None


def _coefficients(fit: Result, design: DataGenerator) -> list[Row]:
    estimates, taus = fit.estimate.reported.ravel(), fit.loss.quantiles.tolist()
    values = np.full((len(estimates), 4), np.nan)
    values[:, 0] = estimates
    if fit.uncertainty is not None:
        margins = fit.uncertainty.coefficients
        values[:, 1:] = np.column_stack([margins.std_errors, *margins.interval(0.95)])
    values[~np.isfinite(values)] = np.nan
    by_term = values.reshape(-1, len(taus), 4)
    # A centred term's coefficients are differences across quantiles, which is not what truth gives.
    position = {term: j for j, term in enumerate(fit.panel.terms) if j not in fit.method.centred}
    rows = []
    for k, tau in enumerate(taus):
        for term, truth in design.truth(tau).items():
            if term in position:
                rows.append(Row(term, tau, float(truth), *by_term[position[term], k].tolist()))
    return rows


def _blocks(fit: Result, columns: list[str]) -> dict[str, float]:
    """Scores for each block whose true values are in the column "effect", or "effect: NAME"."""
    scores: dict[str, float] = {}
    if not fit.estimate.blocks:
        return scores
    for block, values in fit.estimate.laid_out(fit.panel)[1:]:
        suffix = f": {block.name}" if block.factor else ""
        if f"effect{suffix}" not in columns:
            continue
        try:
            by_row = fit.panel.column(f"effect{suffix}").astype(float)
        except ValueError:  # the estimator left that column out, or it holds no numbers
            continue
        codes, truth = block.design.codes, np.empty(block.size)
        truth[codes] = by_row
        seen = np.bincount(codes, minlength=block.size) > 0
        estimates = values.reshape(block.size, -1)[seen]
        if (truth[codes] == by_row).all() and np.isfinite(estimates).all():
            found = _effect_scores(truth[seen], estimates, fit.estimate.tolerance)
            scores |= {name + suffix: float(score) for name, score in found.items()}
    return scores


def _effect_scores(truth: Array, estimates: Array, tolerance: float) -> dict[str, Any]:
    """``estimates`` is levels by quantiles, or has one column if the quantiles share it."""
    errors = estimates - truth[:, None]
    # Their common level is left out, since it can trade places with the intercept.
    scores: dict[str, Any] = {"effects_rmse": np.sqrt(errors.var(axis=0).mean())}
    is_zero, called_zero = truth == 0, np.abs(estimates).max(axis=1) <= tolerance
    if is_zero.any():
        scores["zeros_found"] = called_zero[is_zero].mean()
    if is_zero.any() and not is_zero.all():
        scores["nonzeros_found"] = 1 - called_zero[~is_zero].mean()
    true_groups = distinct_ranks(truth, 0.0)
    if true_groups.max() + 1 < len(truth):
        groups = _groups(estimates, tolerance)
        scores["groups"] = groups.max() + 1
        scores["rand_index"] = _adjusted_rand_index(true_groups, groups)
    return scores


def _groups(values: Array, tolerance: float) -> Array:
    """Each row's group, from 0. Rows are together if no gap above the tolerance parts them."""
    groups = np.zeros(len(values), int)
    for column in values.T:
        groups = _crossed(groups, distinct_ranks(column, tolerance))
    return groups


def _crossed(one: Array, other: Array) -> Array:
    return np.unique(one * len(other) + other, return_inverse=True)[1]


def _adjusted_rand_index(one: Array, other: Array) -> float:
    """Agreement on which pairs are together: 1 for the same groups, and 0 for chance."""

    def pairs(groups: Array) -> float:
        sizes = np.bincount(groups)
        return float(sizes @ (sizes - 1) / 2)

    by_chance = pairs(one) * pairs(other) / pairs(np.zeros_like(one))
    at_best = (pairs(one) + pairs(other)) / 2
    if at_best == by_chance:
        return 1.0
    return (pairs(_crossed(one, other)) - by_chance) / (at_best - by_chance)
