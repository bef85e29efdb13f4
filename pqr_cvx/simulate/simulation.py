"""The draws of a finished simulation, and their summary."""

import os
import platform
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd

from pqr_cvx import arguments
from pqr_cvx.errors import CheckpointError, PqrWarning
from pqr_cvx.simulate.checkpoint import Batch, Checkpoint
from pqr_cvx.simulate.scoring import Row

PAIR = ["design", "estimator"]
KEYS = [*PAIR, "term", "quantile"]
FIT = ["design", "rep", "estimator"]
PACKAGES = ("pqr_cvx", "numpy", "scipy", "pandas", "numba", "cvxpy", "clarabel", "highspy")


def versions() -> dict[str, str]:
    """The versions of Python and of the packages that a study's numbers depend on.

    >>> "cvxpy" in pq.simulate.versions()
    True
    """
    return {"python": platform.python_version()} | {name: version(name) for name in PACKAGES}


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
        names = [list(self.settings["designs"]), self.settings["estimators"]]
        table = pd.MultiIndex.from_product(names, names=PAIR).to_frame(index=False)
        failed = self.failures.groupby(PAIR).size().rename("failures")
        for part in (self._by_term(), failed, *self._by_fit()):
            table = table.merge(part.reset_index(), how="left", on=PAIR)
        counts = ["reps", "intervals", "failures"]
        return table.fillna(dict.fromkeys(counts, 0)).astype(dict.fromkeys(counts, int))

    def _by_term(self) -> pd.DataFrame:
        d = self.draws
        error, has_interval = d.estimate - d.truth, d.conf_low.notna() & d.conf_high.notna()
        covered = (d.conf_low <= d.truth) & (d.truth <= d.conf_high)
        rejected = (d.conf_low > 0) | (d.conf_high < 0)
        by = d.assign(
            error=error,
            squared=error**2,
            covered=covered.astype(float).where(has_interval),
            rejected=rejected.astype(float).where(has_interval),
            zero=(d.estimate == 0).astype(float).where(error.notna()),
        ).groupby(KEYS, sort=False, dropna=False)
        rmse = np.sqrt(by.squared.mean())
        columns = {
            "truth": by.truth.first(),
            "mean": by.estimate.mean(),
            "mean_se": by.estimate.sem(),
            "bias": by.error.mean(),
            "bias_se": by.error.sem(),
            "rmse": rmse,
            "rmse_se": by.squared.sem() / (2 * rmse),
            "coverage": by.covered.mean(),
            "coverage_se": by.covered.sem(),
            "rejection": by.rejected.mean(),
            "rejection_se": by.rejected.sem(),
            "zero": by.zero.mean(),
            "sd": by.estimate.std(),
            "mean_std_error": by.std_error.mean(),
            "intervals": by.covered.count(),
            "reps": by.estimate.count(),
        }
        return pd.DataFrame(columns)

    def _by_fit(self) -> list[pd.Series]:
        by, columns = self.scores.groupby(PAIR), []
        for name in self.scores.columns.drop(FIT):
            columns += [by[name].mean(), by[name].sem().rename(f"{name}_se")]
        return columns

    def table(
        self, statistic: str = "rmse", term: str = "x", quantile: float = 0.5
    ) -> pd.DataFrame:
        """One column of the summary as designs by estimators, like Koenker's tables.

        ``failures`` and the scores belong to a whole fit, and so need no term or quantile.
        """
        s = self.summary()
        statistics = s.columns[len(KEYS) :].tolist()
        arguments.choice("statistic", statistic, statistics)
        if statistic in statistics[statistics.index("failures") :]:
            s = s.drop_duplicates(PAIR)
        elif len(self.draws):
            arguments.choice("term", term, s.term.dropna().unique().tolist())
            s = s[(s.term == term) | s.term.isna()]
            if s["quantile"].notna().any():
                arguments.choice("quantile", quantile, s["quantile"].dropna().unique().tolist())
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
                    scores.append(dict(zip(FIT, fit, strict=True)) | outcome.scores)
    kinds = {"design": str, "rep": int, "estimator": str}
    numbers = dict.fromkeys(Row._fields[1:], float)
    return Simulation(
        pd.DataFrame(draws, columns=[*FIT, *Row._fields]).astype(kinds | {"term": str} | numbers),
        pd.DataFrame(failures, columns=[*FIT, "error"]).astype(kinds | {"error": str}),
        settings,
        pd.DataFrame(scores, columns=None if scores else FIT).astype(kinds),
    )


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
            f"Some replications have no measures in {arguments.listing(doubtful)}. Unless an "
            "estimator returned an empty dict, records have been lost."
        )
        warnings.warn(message, PqrWarning, stacklevel=2)
    return assembled(batches, store.settings | {"reps": reps})
