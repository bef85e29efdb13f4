"""Scores against the truth: of one fit (``Record``), and over replications (``Simulation``)."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain, product
from numbers import Real
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd

from pqr_cvx import validation
from pqr_cvx.arrays import Array, distinct_ranks, renumbered
from pqr_cvx.errors import DataError
from pqr_cvx.inference.bootstrap import WithStatistic
from pqr_cvx.inference.intervals import CoefficientTable
from pqr_cvx.model.losses import MEAN
from pqr_cvx.results.paths import Choice
from pqr_cvx.results.result import Result
from pqr_cvx.simulate.designs import DataGenerator

TABLE_KEYS = ["design", "estimator"]
FIT_KEYS = ["design", "rep", "estimator"]
SUMMARY_KEYS = [*TABLE_KEYS, "term", "quantile"]

# The fields of a Row from ``estimate`` on, by name and then by quantile (None if it has none).
Quantities = dict[str, dict[Any, list[float]]]


class Row(NamedTuple):
    """One coefficient or other quantity, at one quantile. A user's measure has no quantile."""

    term: str
    quantile: float = np.nan
    truth: float = np.nan
    estimate: float = np.nan
    std_error: float = np.nan
    conf_low: float = np.nan  # the fit's own 95% interval, which is bias-aware by default
    conf_high: float = np.nan
    conventional_low: float = np.nan  # the interval that conventional=True would give
    conventional_high: float = np.nan


class Record(NamedTuple):
    """What one estimator gave on one sample."""

    rows: list[Row]
    scores: dict[str, float]  # of the fit as a whole: its λ, and the accuracy of its effects
    error: str = ""  # what it raised, if it did

    @property
    def coefficients(self) -> list[Row]:
        return [row for row in self.rows if not np.isnan(row.quantile)]


def score(returned: Any, design: DataGenerator, columns: list[str]) -> Record:
    """Score what an estimator returned for a sample of the design, which has these columns."""
    fit, measures = _fit_and_measures(returned)
    rows, tuning, effects = [], {}, {}
    if isinstance(fit, Choice):
        if not np.isnan(fit.lam):
            tuning["lam"] = float(fit.lam)
        tuning["at_edge"] = float(fit.at_edge)
        fit = fit.fit
    if fit is not None:
        rows, effects = _rows_with_truth(fit, design), _block_scores(fit, columns)
    terms = {row.term for row in rows}
    for name, value in measures.items():
        if str(name) in terms:
            raise DataError(f"The measure {name!r} has the name of a term. Give it another.")
        rows.append(Row(str(name), estimate=_measure(name, value)))
    if fit is not None and not rows and not effects:
        raise DataError("The fit has none of the terms whose truth the design knows.")
    return Record(rows, tuning | effects)


def _fit_and_measures(returned: Any) -> tuple[Result | Choice | None, Mapping[Any, Any]]:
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


def _measure(name: Any, value: Any) -> float:
    if value is None or value is pd.NA:
        return np.nan
    try:
        return float(value)
    except (TypeError, ValueError):
        raise DataError(
            f"The measure {name!r} must be one number, not {type(value).__name__}. To return a fit "
            "as well, write: return fit, measures."
        ) from None


def _rows_with_truth(fit: Result, design: DataGenerator) -> list[Row]:
    """A row for each coefficient, or else statistic, or else extra, whose truth is known."""
    found = _extras(fit) | _statistics(fit) | _coefficients(fit)
    labels = dict.fromkeys([*fit.loss.labels, *chain.from_iterable(found.values())])
    rows = []
    for label in labels:
        tau = 0.5 if label in (MEAN, None) else label  # these are compared with the median's truth
        for name, truth in design.truth(tau).items():
            if numbers := found.get(name, {}).get(label):
                rows.append(Row(name, np.nan if label is None else tau, float(truth), *numbers))
    return rows


def _coefficients(fit: Result) -> Quantities:
    columns, labels = [fit.estimate.reported.ravel()], fit.loss.labels
    if fit.uncertainty is not None:
        conventional = fit.uncertainty.conventional
        columns += _inference(fit.uncertainty.coefficients, conventional.coefficients)
    values = _stacked(columns).reshape(-1, len(labels), len(columns))
    return {
        term: dict(zip(labels, values[j].tolist(), strict=True))
        for j, term in enumerate(fit.panel.terms)
        if j not in fit.method.spec.centred  # identified only as differences across quantiles
    }


def _statistics(fit: Result) -> Quantities:
    """The values of the function that was given to ``bootstrap(statistic=)``, if any."""
    found: Quantities = {}
    if isinstance(uncertainty := fit.uncertainty, WithStatistic):
        own = uncertainty.statistics
        conventional = cast(WithStatistic, uncertainty.conventional).statistics
        values = _stacked([own.estimate, *_inference(own, conventional)])
        for (name, label), numbers in zip(uncertainty.labels, values.tolist(), strict=True):
            found.setdefault(name, {})[label] = numbers
    return found


def _extras(fit: Result) -> Quantities:
    """The estimator's extras that are a number, or a dict of numbers by quantile."""
    found = {}
    for name, value in fit.estimate.extras.items():
        is_by_quantile = isinstance(value, Mapping) and value.keys() <= set(fit.loss.labels)
        by_label = value if is_by_quantile else {None: value}
        found[name] = {label: [float(x)] for label, x in by_label.items() if isinstance(x, Real)}
    return found


def _inference(own: CoefficientTable, conventional: CoefficientTable) -> list[Array]:
    return [own.std_errors, *own.interval(0.95), *conventional.interval(0.95)]


def _stacked(columns: list[Array]) -> Array:
    """The columns side by side, with NaN for any number that is not finite."""
    values = np.column_stack(columns)
    return np.where(np.isfinite(values), values, np.nan)


def _block_scores(fit: Result, columns: list[str]) -> dict[str, float]:
    """Scores for each block whose true values are in the column "effect", or "effect: NAME"."""
    scores: dict[str, float] = {}
    if not fit.estimate.blocks:
        return scores
    _, *blocks = fit.estimate.laid_out(fit.panel)
    for block, values in blocks:
        suffix = f": {block.name}" if block.factor else ""
        if f"effect{suffix}" not in columns:
            continue
        try:
            truth_by_row = fit.panel.column(f"effect{suffix}").astype(float)
        except ValueError:  # the estimator left that column out, or it holds no numbers
            continue
        level_of_row, levels = renumbered(block.design.codes)
        truth, estimates = np.empty(len(levels)), values.reshape(block.size, -1)[levels]
        truth[level_of_row] = truth_by_row
        constant_within_levels = (truth[level_of_row] == truth_by_row).all()
        if constant_within_levels and np.isfinite(estimates).all():
            found = _effect_scores(truth, estimates, fit.estimate.tolerance)
            scores |= {name + suffix: float(value) for name, value in found.items()}
    return scores


def _effect_scores(truth: Array, estimates: Array, tolerance: float) -> dict[str, Any]:
    """``estimates`` is levels by quantiles, or has one column if the quantiles share it."""
    errors = estimates - truth[:, None]
    # A common shift is no error, since the intercept absorbs it.
    scores: dict[str, Any] = {"effects_rmse": np.sqrt(errors.var(axis=0).mean())}
    is_zero, estimated_zero = truth == 0, np.abs(estimates).max(axis=1) <= tolerance
    if is_zero.any():
        scores["zeros_found"] = estimated_zero[is_zero].mean()
    if is_zero.any() and not is_zero.all():
        scores["nonzeros_found"] = 1 - estimated_zero[~is_zero].mean()
    true_groups = distinct_ranks(truth, 0.0)
    if true_groups.max() + 1 < len(truth):
        groups = _common_refinement(*(distinct_ranks(column, tolerance) for column in estimates.T))
        scores["groups"] = groups.max() + 1
        scores["rand_index"] = _adjusted_rand_index(true_groups, groups)
    return scores


def _common_refinement(*partitions: Array) -> Array:
    """The partition in which two items share a group if they share one in each of these."""
    return np.unique(np.column_stack(partitions), axis=0, return_inverse=True)[1].ravel()


def _adjusted_rand_index(one: Array, other: Array) -> float:
    """Hubert and Arabie's (1985) agreement of two partitions: 1 if equal, and 0 for chance."""

    def pairs_together(groups: Array) -> float:
        sizes = np.bincount(groups)
        return float(sizes @ (sizes - 1) / 2)

    all_pairs = len(one) * (len(one) - 1) / 2
    expected = pairs_together(one) * pairs_together(other) / all_pairs
    largest = (pairs_together(one) + pairs_together(other)) / 2
    if largest == expected:
        return 1.0
    return (pairs_together(_common_refinement(one, other)) - expected) / (largest - expected)


@dataclass(frozen=True, eq=False, repr=False)
class Simulation:
    """A finished Monte Carlo study.

    Attributes
    ----------
    draws : DataFrame
        One row for each design, replication, estimator, term and quantile.
    failures : DataFrame
        One row for each fit that raised an error, with its message.
    settings : dict
        The seed, the designs and the package versions.
    scores : DataFrame
        One row for each fit that has a chosen λ, or effects whose truth is known.

    Examples
    --------
    >>> study = pq.simulate.run(pq.simulate.Design(), {"Ridge": pq.L2(0.5)}, reps=5)
    >>> study.table("rmse").shape, len(study.failures)
    ((1, 1), 0)
    """

    draws: pd.DataFrame
    failures: pd.DataFrame
    settings: dict[str, Any]
    scores: pd.DataFrame

    def summary(self) -> pd.DataFrame:
        """Mean, bias, RMSE and 95% coverage, each with its Monte Carlo standard error ``_se``.

        ``sd`` is the standard deviation of the estimates, and ``mean_std_error`` the mean of their
        standard errors. ``reps`` counts the replications with an estimate, and ``failures`` those
        that raised. ``coverage``, ``rejection`` (of zero, at 5%) and ``length`` are means over the
        ``intervals``: the replications that have one. With the prefix ``conventional_``, the four
        describe the conventional interval. ``zero`` is the share of estimates that are exactly
        zero. The mean of each of the ``scores`` follows, on all of its estimator's rows.
        """
        # Start from the settings, since an estimator that always failed has no draws.
        entries = product(self.settings["designs"], self.settings["estimators"])
        table = pd.DataFrame(entries, columns=TABLE_KEYS)
        table = table.merge(self._by_term().reset_index(), how="left", on=TABLE_KEYS)
        table = table.join(
            self.failures.groupby(TABLE_KEYS).size().rename("failures"), on=TABLE_KEYS
        )
        for count in ("intervals", "conventional_intervals", "reps", "failures"):
            table[count] = table[count].fillna(0).astype(int)
        by_entry = self.scores.groupby(TABLE_KEYS)
        for name in self.scores.columns.drop(FIT_KEYS):
            averages = {name: by_entry[name].mean(), f"{name}_se": by_entry[name].sem()}
            table = table.join(pd.DataFrame(averages), on=TABLE_KEYS)
        return table

    def _by_term(self) -> pd.DataFrame:
        draws = self.draws
        error = draws.estimate - draws.truth
        by_term = draws.assign(
            error=error,
            squared_error=error**2,
            zero=np.where(error.notna(), draws.estimate == 0, np.nan),
        ).groupby(SUMMARY_KEYS, sort=False, dropna=False)
        rmse = np.sqrt(by_term.squared_error.mean())
        statistics = {
            "truth": by_term.truth.first(),
            "mean": by_term.estimate.mean(),
            "mean_se": by_term.estimate.sem(),
            "bias": by_term.error.mean(),
            "bias_se": by_term.error.sem(),
            "rmse": rmse,
            "rmse_se": by_term.squared_error.sem() / (2 * rmse),  # by the delta method
            **self._interval_scores("", draws.conf_low, draws.conf_high),
            **self._interval_scores(
                "conventional_", draws.conventional_low, draws.conventional_high
            ),
            "zero": by_term.zero.mean(),
            "sd": by_term.estimate.std(),
            "mean_std_error": by_term.std_error.mean(),
            "reps": by_term.estimate.count(),
        }
        return pd.DataFrame(statistics)

    def _interval_scores(self, prefix: str, low: pd.Series, high: pd.Series) -> dict[str, Any]:
        """The scores of one kind of interval, by term, over the replications that have one."""
        has_interval = low.notna() & high.notna()
        by_term = self.draws.assign(
            coverage=np.where(has_interval, self.draws.truth.between(low, high), np.nan),
            rejection=np.where(has_interval, (low > 0) | (high < 0), np.nan),
            length=high - low,
        ).groupby(SUMMARY_KEYS, sort=False, dropna=False)
        scores = {}
        for name in ("coverage", "rejection", "length"):
            scores[f"{prefix}{name}"] = by_term[name].mean()
            scores[f"{prefix}{name}_se"] = by_term[name].sem()
        return scores | {f"{prefix}intervals": by_term.coverage.count()}

    def table(
        self, statistic: str = "rmse", term: str = "x", quantile: float = 0.5
    ) -> pd.DataFrame:
        """One column of the summary as designs by estimators, like Koenker's tables.

        Parameters
        ----------
        statistic : str
            A column of ``summary()``.
        term : str
            The coefficient or the measure.
        quantile : float
            Its quantile, if it has one.

        Notes
        -----
        ``failures`` and the scores belong to a whole fit, and so need no term or quantile.
        """
        rows = self.summary()
        validation.choice("statistic", statistic, rows.columns.drop(SUMMARY_KEYS).tolist())
        if statistic in rows.loc[:, "failures":]:  # the scores follow that column
            rows = rows.drop_duplicates(TABLE_KEYS)
        else:
            for key, wanted in {"term": term, "quantile": quantile}.items():
                if offered := rows[key].dropna().unique().tolist():
                    validation.choice(key, wanted, offered)
                # A measure has no quantile, and an estimator that always failed has no term.
                rows = rows[(rows[key] == wanted) | rows[key].isna()]
        wide = rows.pivot(index="design", columns="estimator", values=statistic)
        return wide.reindex(
            index=list(self.settings["designs"]), columns=self.settings["estimators"]
        )

    def __repr__(self) -> str:
        summary = self.summary()
        shown = [*SUMMARY_KEYS, "mean", "bias", "rmse", "coverage", "conventional_coverage"]
        if summary.intervals.between(0, summary.reps, inclusive="neither").any():
            shown.append("intervals")
        shown += ["reps", "failures"]
        return summary[shown].dropna(axis=1, how="all").round(4).to_string(index=False)


def tabulate(
    records: Iterable[tuple[tuple[str, int, str], Record]], settings: dict[str, Any]
) -> Simulation:
    """The study made of these records, each given with its design, replication and estimator."""
    draws, failures, scores = [], [], []
    for fit, record in records:
        draws += [(*fit, *row) for row in record.rows]
        if record.error:
            failures.append((*fit, record.error))
        if record.scores:
            scores.append(dict(zip(FIT_KEYS, fit, strict=True)) | record.scores)
    score_names = [name for row in scores for name in row if name not in FIT_KEYS]
    return Simulation(
        draws=_typed_frame(draws, {"term": str} | dict.fromkeys(Row._fields[1:], float)),
        failures=_typed_frame(failures, {"error": str}),
        settings=settings,
        scores=_typed_frame(scores, dict.fromkeys(score_names, float)),
    )


def _typed_frame(rows: list[Any], dtypes: dict[str, Any]) -> pd.DataFrame:
    """A frame with the columns ``FIT_KEYS`` and then these, typed even if it has no rows."""
    dtypes = {"design": str, "rep": int, "estimator": str} | dtypes
    return pd.DataFrame(rows, columns=list(dtypes)).astype(dtypes)
