"""Estimates with their standard errors and degrees of freedom, and the intervals that follow."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from pqr_cvx import arguments
from pqr_cvx.arrays import Array
from pqr_cvx.inference.spreads import Spread


@dataclass(frozen=True, eq=False)
class Margins:
    """Some quantities. One with a reason has no standard error, p-value or interval."""

    estimate: Array
    spread: Spread
    df: Array  # of each one's t distribution, or NaN
    reasons: Array  # a clause that follows "because", or ""

    @cached_property
    def std_errors(self) -> Array:
        return np.where(self.reasons == "", np.sqrt(self.spread.variances), np.nan)

    @property
    def ratios(self) -> Array:
        return self.estimate / self.std_errors

    @cached_property
    def pvalues(self) -> Array:
        return 2 * special.stdtr(self.df, -np.abs(self.ratios))

    def cov(self) -> Array:
        cov = self.spread.among(np.arange(len(self.estimate)))
        given = self.reasons == ""
        return np.where(np.outer(given, given), cov, np.nan)

    def interval(self, level: float, method: str = "normal", band: int = 1) -> tuple[Array, Array]:
        """Lower and upper limits. "uniform" covers each run of ``band`` quantities at once."""
        arguments.choice("method", method, ["normal", "percentile", "uniform"])
        tails = np.full(len(self.estimate), (1 - arguments.level(level)) / 2)
        if method == "percentile":
            return self._percentiles(tails)
        if method == "uniform":
            for run in np.arange(len(tails)).reshape(-1, band):
                at = run[self.reasons[run] == ""]
                if len(at) > 1:
                    tails[at] = np.minimum(tails[at], _joint_tail(self.spread.among(at), level))
        width = -special.stdtrit(self.df, tails) * self.std_errors
        return self.estimate - width, self.estimate + width

    def columns(self, level: float, method: str = "normal", band: int = 1) -> dict[str, Array]:
        """The columns of a tidy frame."""
        low, high = self.interval(level, method, band)
        return {
            "estimate": self.estimate,
            "std_error": self.std_errors,
            "statistic": self.ratios,
            "p_value": self.pvalues,
            "conf_low": low,
            "conf_high": high,
        }

    def _percentiles(self, tails: Array) -> tuple[Array, Array]:
        """The draws' quantiles, stretched about their median as the t law is beyond the normal."""
        draws, limits = self.spread.draws, np.full((2, len(tails)), np.nan)
        for j in np.flatnonzero(self.reasons == ""):
            known = draws[np.isfinite(draws[:, j]), j]
            # The k-th of B draws marks the quantile k / (B + 1), and none lies further out.
            tail = max(tails[j], 1 / (len(known) + 1))
            middle, *ends = np.quantile(known, [0.5, tail, 1 - tail], method="weibull")
            stretch = special.stdtrit(self.df[j], tails[j]) / special.ndtri(tail)
            limits[:, j] = middle + stretch * (np.array(ends) - middle)
        return limits[0], limits[1]


def _joint_tail(cov: Array, level: float) -> float:
    """The tail to leave beyond each of some jointly normal estimates, to cover them all at once."""
    sd = np.sqrt(cov.diagonal())
    sizes, axes = np.linalg.eigh(np.nan_to_num(cov / np.outer(sd, sd)))
    normal = np.random.default_rng(0).standard_normal((len(sd), 20_000))
    largest = np.abs((axes * np.sqrt(sizes.clip(0))) @ normal).max(axis=0)
    return float(special.ndtr(-np.quantile(largest, level)))
