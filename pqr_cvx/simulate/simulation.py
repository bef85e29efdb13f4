"""The draws of a finished simulation, and their summary."""

import os
import platform
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import version
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pqr_cvx import validation
from pqr_cvx.arrays import Array
from pqr_cvx.errors import CheckpointError, PqrWarning
from pqr_cvx.simulate.checkpoint import Batch, Checkpoint
from pqr_cvx.simulate.scoring import Row

PAIR = ["design", "estimator"]
KEYS = [*PAIR, "term", "quantile"]
FIT = ["design", "rep", "estimator"]
PACKAGES = ("pqr_cvx", "numpy", "scipy", "pandas", "numba", "cvxpy", "clarabel", "highspy")
_version = cache(version)  # which reads the disk


def versions() -> dict[str, str]:
    """The versions of Python and of the packages that a study's numbers depend on.

    >>> "cvxpy" in pq.simulate.versions()
    True
    """
    return {"python": platform.python_version()} | {name: _version(name) for name in PACKAGES}


@dataclass(frozen=True, eq=False, repr=False)
class Simulation:
    """A finished study: its tidy ``draws``, its ``failures``, and its ``settings``.

    >>> study = pq.simulate.run(pq.simulate.Design(), {"Ridge": pq.L2(0.5)}, reps=5)
    >>> study.table("rmse").shape, len(study.failures)
    ((1, 1), 0)
    """

    draws: pd.DataFrame  # one row per design, replication, estimator, term and quantile
    failures: pd.DataFrame  # one row per estimator that raised, with its message
    settings: dict[str, Any]  # the seed, the designs and the package versions
    # One row per fit that has a chosen λ, or effects whose truth is known.
    scores: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=FIT))

    def summary(self) -> pd.DataFrame:
        """Mean, bias, RMSE and 95% coverage, each with its Monte Carlo standard error ``_se``.

        ``sd`` is the spread of the estimates, and ``mean_std_error`` what their standard errors
        claimed. ``reps`` counts the replications with an estimate, and ``failures`` those that
        raised. ``coverage`` and ``rejection`` (of zero, at 5%) are shares of the ``intervals``: the
        replications that have one. ``zero`` is the share of estimates that are exactly zero. The
        mean of each of the ``scores`` follows, on all of its estimator's rows.
        """
        # An estimator that always failed has no draws, and must still be seen.
        pairs = list(product(self.settings["designs"], self.settings["estimators"]))
        table = pd.DataFrame(pairs, columns=PAIR).merge(self._by_term(), how="left", on=PAIR)
        for count in ("intervals", "reps"):
            table[count] = np.nan_to_num(table[count].to_numpy()).astype(int)
        at = _positions(table, pairs)
        by_fit = {name: values[at] for name, values in self._by_fit(pairs).items()}
        return pd.concat([table, pd.DataFrame(by_fit)], axis=1)

    def _by_term(self) -> pd.DataFrame:
        d = self.draws
        truth, estimate, std_error, low, high = (d[name].to_numpy() for name in Row._fields[2:])
        error, has_interval = estimate - truth, ~np.isnan(low) & ~np.isnan(high)
        values = {
            "estimate": estimate,
            "error": error,
            "squared": error**2,
            "covered": np.where(has_interval, (low <= truth) & (truth <= high), np.nan),
            "rejected": np.where(has_interval, (low > 0) | (high < 0), np.nan),
            "zero": np.where(np.isnan(error), np.nan, estimate == 0),
            "std_error": std_error,
        }
        groups = d.groupby(KEYS, sort=False, dropna=False).ngroup().to_numpy()
        first = np.unique(groups, return_index=True)[1]
        of = {name: _averaged(column, groups, len(first)) for name, column in values.items()}
        rmse = np.sqrt(of["squared"].mean)
        columns = {name: d[name].array.take(first) for name in [*KEYS, "truth"]} | {
            "mean": of["estimate"].mean,
            "mean_se": of["estimate"].se,
            "bias": of["error"].mean,
            "bias_se": of["error"].se,
            "rmse": rmse,
            "rmse_se": of["squared"].se / np.where(rmse > 0, 2 * rmse, np.nan),
            "coverage": of["covered"].mean,
            "coverage_se": of["covered"].se,
            "rejection": of["rejected"].mean,
            "rejection_se": of["rejected"].se,
            "zero": of["zero"].mean,
            "sd": of["estimate"].sd,
            "mean_std_error": of["std_error"].mean,
            "intervals": of["covered"].n,
            "reps": of["estimate"].n,
        }
        return pd.DataFrame(columns)

    def _by_fit(self, pairs: list[tuple[str, str]]) -> dict[str, Array]:
        """The failures and the mean scores of each design and estimator."""
        failed, scored = _positions(self.failures, pairs), _positions(self.scores, pairs)
        columns = {"failures": np.bincount(failed, minlength=len(pairs))}
        for name in self.scores.columns.drop(FIT):
            score = _averaged(self.scores[name].to_numpy(float), scored, len(pairs))
            columns |= {name: score.mean, f"{name}_se": score.se}
        return columns

    def table(
        self, statistic: str = "rmse", term: str = "x", quantile: float = 0.5
    ) -> pd.DataFrame:
        """One column of the summary as designs by estimators, like Koenker's tables.

        ``failures`` and the scores belong to a whole fit, and so need no term or quantile.
        """
        s = self.summary()
        statistics = s.columns[len(KEYS) :].tolist()
        validation.choice("statistic", statistic, statistics)
        if statistic in statistics[statistics.index("failures") :]:
            s = s.drop_duplicates(PAIR)
        elif len(self.draws):
            validation.choice("term", term, s.term.dropna().unique().tolist())
            s = s[(s.term == term) | s.term.isna()]
            if s["quantile"].notna().any():
                validation.choice("quantile", quantile, s["quantile"].dropna().unique().tolist())
            s = s[(s["quantile"] == quantile) | s["quantile"].isna()]
        wide = s.pivot(index="design", columns="estimator", values=statistic)
        return wide.reindex(
            index=list(self.settings["designs"]), columns=self.settings["estimators"]
        )

    def __repr__(self) -> str:
        s = self.summary()
        shown = [*KEYS, "mean", "bias", "rmse", "coverage", "reps", "failures"]
        if s.intervals.between(0, s.reps, inclusive="neither").any():
            shown.insert(-2, "intervals")
        return s[shown].dropna(axis=1, how="all").round(4).to_string(index=False)


class _Average(NamedTuple):
    """Of the values that are not NaN, by group."""

    n: Array
    mean: Array
    sd: Array
    se: Array  # of the mean


def _averaged(values: Array, groups: Array, size: int) -> _Average:
    groups, values = groups[~np.isnan(values)], values[~np.isnan(values)]
    n = np.bincount(groups, minlength=size)
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = np.bincount(groups, values, size) / n
        squares = np.bincount(groups, (values - mean[groups]) ** 2, size)
        sd = np.sqrt(squares / np.maximum(n - 1, 0))
        return _Average(n, mean, sd, sd / np.sqrt(n))


def _positions(frame: pd.DataFrame, pairs: list[tuple[str, str]]) -> Array:
    """Which of these pairs of a design and an estimator each row belongs to."""
    position = {pair: k for k, pair in enumerate(pairs)}
    own = zip(frame["design"].tolist(), frame["estimator"].tolist(), strict=True)
    return np.array([position[pair] for pair in own], int)


def assembled(batches: Iterable[Batch], settings: dict[str, Any]) -> Simulation:
    """The study that the first ``settings["reps"]`` replications in these batches make."""
    designs, draws, failures, scores = list(settings["designs"]), [], [], []
    for batch in batches:
        for rep in range(batch.reps.start, min(batch.reps.stop, settings["reps"])):
            for name in settings["estimators"]:
                fit, outcome = (designs[batch.design], rep, name), batch.outcomes[rep, name]
                draws += [(*fit, *row) for row in outcome.rows]
                if outcome.error:
                    failures.append((*fit, outcome.error))
                if outcome.scores:
                    scores.append((fit, outcome.scores))
    named = dict.fromkeys(name for _, own in scores for name in own)
    scored = [(*fit, *(own.get(name, np.nan) for name in named)) for fit, own in scores]
    return Simulation(
        _frame(draws, {"term": str} | dict.fromkeys(Row._fields[1:], float)),
        _frame(failures, {"error": str}),
        settings,
        _frame(scored, dict.fromkeys(named, float)),
    )


def _frame(rows: list[Any], kinds: dict[str, Any]) -> pd.DataFrame:
    """Rows that start with a fit's keys, in columns of these kinds even if there are no rows."""
    kinds = dict(zip(FIT, (str, int, str), strict=True)) | kinds
    columns = {}
    for k, (name, kind) in enumerate(kinds.items()):
        columns[name] = pd.Series([row[k] for row in rows], dtype=kind).array
    return pd.DataFrame(columns)


def load(folder: str | os.PathLike[str]) -> Simulation:
    """Read the study in a checkpoint folder, made by any release, without its estimators.

    It computes nothing and changes nothing. An unfinished study comes back as far as it got, with
    a warning.

    >>> from tempfile import TemporaryDirectory
    >>> with TemporaryDirectory() as folder:
    ...     study = pq.simulate.run(pq.simulate.Design(), {"L2": pq.L2()}, 2, checkpoint=folder)
    ...     pq.simulate.load(folder).draws.equals(study.draws)
    True
    """
    store = Checkpoint(folder)
    if not store.settings:
        raise CheckpointError(f"{store.folder} holds no study: it has no settings.json.")
    batches = store.batches().values()
    # Format 1 keeps the number that was first asked for, even after a study is extended.
    reps = max([store.settings["reps"], *(batch.reps.stop for batch in batches)])
    held, whole = sum(len(batch.reps) for batch in batches), reps * len(store.settings["designs"])
    if held < whole:
        message = f"The study in {store.folder} is unfinished: it has {held} of {whole} samples."
        warnings.warn(message, PqrWarning, stacklevel=2)
    if doubtful := [batch.name for batch in batches if batch.blank]:
        message = (
            f"Some replications have no measures in {validation.listing(doubtful)}. Unless an "
            "estimator returned an empty dict, records have been lost."
        )
        warnings.warn(message, PqrWarning, stacklevel=2)
    return assembled(batches, store.settings | {"reps": reps})
