"""Estimates with their standard errors and degrees of freedom, and the intervals that follow."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from pqr_cvx import validation
from pqr_cvx.arrays import Array
from pqr_cvx.inference.covariances import Covariance


@dataclass(frozen=True, eq=False)
class Margins:
    """Some quantities. One with a reason has no standard error, p-value or interval."""

    estimate: Array
    covariance: Covariance
    df: Array  # of each one's t distribution, or NaN
    reasons: Array  # a clause that follows "because", or ""

    @cached_property
    def std_errors(self) -> Array:
        return np.where(self.reasons == "", np.sqrt(self.covariance.variances), np.nan)

    @property
    def ratios(self) -> Array:
        return self.estimate / self.std_errors

    @cached_property
    def pvalues(self) -> Array:
        return 2 * special.stdtr(self.df, -np.abs(self.ratios))

    def cov(self) -> Array:
        cov = self.covariance.among(np.arange(len(self.estimate)))
        given = self.reasons == ""
        return np.where(np.outer(given, given), cov, np.nan)

    def interval(self, level: float, method: str = "normal", band: int = 1) -> tuple[Array, Array]:
        """Lower and upper limits. "uniform" covers each run of ``band`` quantities at once."""
        validation.choice("method", method, ["normal", "percentile", "uniform"])
        tails = np.full(len(self.estimate), (1 - validation.level(level)) / 2)
        if method == "percentile":
            return self._percentiles(tails)
        if method == "uniform":
            normal = np.random.default_rng(0).standard_normal((band, 20_000))
            for run in np.arange(len(tails)).reshape(-1, band):
                at = run[self.reasons[run] == ""]
                if len(at) > 1:
                    joint = _joint_tail(self.covariance.among(at), level, normal[: len(at)])
                    tails[at] = np.minimum(tails[at], joint)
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
        given, limits = np.flatnonzero(self.reasons == ""), np.full((2, len(tails)), np.nan)
        ordered, B = np.sort(self.covariance.draws[:, given], axis=0), self.covariance.counts[given]
        # The k-th of B draws marks the quantile k / (B + 1), and none lies further out.
        tail = np.maximum(tails[given], 1 / (B + 1))
        place = np.array([np.full(len(B), 0.5), tail, 1 - tail]) * (B + 1) - 1
        below = place.astype(int).clip(0, B - 2)
        low, high = (np.take_along_axis(ordered, at, axis=0) for at in (below, below + 1))
        middle, *ends = low + (place - below) * (high - low)
        stretch = special.stdtrit(self.df[given], tails[given]) / special.ndtri(tail)
        limits[:, given] = middle + stretch * (np.array(ends) - middle)
        return limits[0], limits[1]


def _joint_tail(cov: Array, level: float, normal: Array) -> float:
    """The tail to leave beyond each of some jointly normal estimates, to cover them all at once.

    It is simulated from ``normal``, which holds a row of standard normal numbers for each.
    """
    sd = np.sqrt(cov.diagonal())
    sizes, axes = np.linalg.eigh(np.nan_to_num(cov / np.outer(sd, sd)))
    largest = np.abs((axes * np.sqrt(sizes.clip(0))) @ normal).max(axis=0)
    return float(special.ndtr(-np.quantile(largest, level)))
