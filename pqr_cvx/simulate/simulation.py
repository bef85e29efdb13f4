"""The draws of a finished simulation, and their summary."""

import platform
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd

from pqr_cvx import arguments

KEYS = ["design", "estimator", "term", "quantile"]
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

    def summary(self) -> pd.DataFrame:
        """Mean, bias, RMSE and 95% coverage, each with its Monte Carlo standard error ``_se``.

        ``sd`` is the spread of the estimates, and ``mean_std_error`` what their standard errors
        claimed. ``reps`` counts the replications with an estimate, and ``failures`` those that
        raised.
        """
        d = self.draws.assign(error=self.draws.estimate - self.draws.truth)
        covered = (d.conf_low <= d.truth) & (d.truth <= d.conf_high)
        d = d.assign(squared=d.error**2, covered=covered.where(d.conf_low.notna()).astype(float))
        by = d.groupby(KEYS, sort=False, dropna=False)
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
            "sd": by.estimate.std(),
            "mean_std_error": by.std_error.mean(),
            "reps": by.estimate.count(),
        }
        failed = self.failures.groupby(KEYS[:2]).size().rename("failures").reset_index()
        # An estimator that always failed has no draws, and must still be seen.
        cells = pd.MultiIndex.from_product(
            [list(self.settings["designs"]), self.settings["estimators"]], names=KEYS[:2]
        ).to_frame(index=False)
        table = cells.merge(pd.DataFrame(columns).reset_index(), how="left").merge(
            failed, how="left"
        )
        return table.fillna({"reps": 0, "failures": 0}).astype({"reps": int, "failures": int})

    def table(
        self, statistic: str = "rmse", term: str = "x", quantile: float = 0.5
    ) -> pd.DataFrame:
        """One column of the summary as designs by estimators, like Koenker's tables."""
        s = self.summary()
        arguments.choice("statistic", statistic, s.columns[len(KEYS) :].tolist())
        if len(self.draws):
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
        shown = self.summary()[[*KEYS, "mean", "bias", "rmse", "coverage", "reps", "failures"]]
        return shown.dropna(axis=1, how="all").round(4).to_string(index=False)
