"""The sampling uncertainty of a coefficient matrix, from a covariance or from draws."""

import warnings
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from pqr_cvx import arguments
from pqr_cvx.arrays import Array
from pqr_cvx.errors import InferenceError


@dataclass(frozen=True, eq=False)
class Uncertainty:
    """Coefficients are flattened term by term, with a term's quantiles side by side."""

    description: str
    covariance: Array | None = None
    draws: Array | None = None  # (draws, coefficients); NaN where a draw cannot identify one
    failed: int = 0
    df: float = np.inf  # of the t distribution behind p-values and intervals
    joint_df: float | None = None  # an F test's denominator has this less one per restriction

    @cached_property
    def std_errors(self) -> Array:
        if self.draws is None:
            return np.sqrt(np.diag(self.cov()))
        with warnings.catch_warnings(action="ignore"):  # a coefficient with no draws gets NaN
            return np.nanstd(self.draws, axis=0, ddof=1)

    def require_draws(self) -> Array:
        if self.draws is None:
            raise InferenceError("This needs bootstrap draws: call fit.bootstrap() first.")
        return self.draws

    def cov(self) -> Array:
        if self.draws is None:
            return np.asarray(self.covariance)
        masked = np.ma.cov(np.ma.masked_invalid(self.draws), rowvar=False)
        return np.atleast_2d(np.ma.filled(masked, np.nan))

    def ratios(self, estimate: Array) -> Array:
        with np.errstate(all="ignore"):
            return estimate / self.std_errors

    def pvalues(self, estimate: Array) -> Array:
        return 2 * special.stdtr(min(self.df, 1e15), -np.abs(self.ratios(estimate)))

    def interval(self, estimate: Array, level: float, method: str, K: int) -> tuple[Array, Array]:
        arguments.choice("method", method, ["normal", "percentile", "uniform"])
        tail = (1 - arguments.share("level", level)) / 2
        if method == "percentile":
            draws = self.require_draws()
            with warnings.catch_warnings(action="ignore"):
                # Plotting positions k / (draws + 1) keep the level right with few draws.
                low, high = np.nanquantile(draws, [tail, 1 - tail], axis=0, method="weibull")
            return low, high
        width = special.stdtrit(min(self.df, 1e15), 1 - tail) * np.ones(len(estimate))
        if method == "uniform":
            cov = self.cov()
            for at in range(0, len(estimate), K):
                block = cov[at : at + K, at : at + K]
                width[at : at + K] = max(width[at], _largest_of(block, level))
        return estimate - width * self.std_errors, estimate + width * self.std_errors


def _largest_of(cov: Array, level: float) -> float:
    """The quantile of max |t| over jointly normal coefficients with this covariance."""
    sd = np.sqrt(np.diag(cov))
    if len(sd) == 1 or not (sd > 0).all() or np.isnan(cov).any():
        return 0.0
    values, vectors = np.linalg.eigh(cov / np.outer(sd, sd))
    normal = np.random.default_rng(0).standard_normal((len(sd), 20_000))
    t = (vectors * np.sqrt(values.clip(0))) @ normal
    return float(np.quantile(np.abs(t).max(axis=0), level))
