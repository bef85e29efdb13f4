"""Wald tests of linear restrictions."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from pqr_cvx.arrays import Array
from pqr_cvx.errors import InferenceError
from pqr_cvx.inference.uncertainty import Uncertainty


@dataclass(frozen=True)
class TestResult:
    """A Wald test as an F ``statistic``, with its two ``df`` and its ``pvalue``.

    >>> model = pq.QuantReg("foodexp ~ income", engel, quantiles=[0.25, 0.5, 0.75])
    >>> model.fit().asymptotic().test_equal_slopes()
    Equal slopes across quantiles: F(2, 703) = 15.557, p = 2.45e-07
    """

    __test__ = False  # not a test case, whatever pytest makes of the name

    hypothesis: str
    statistic: float
    df: tuple[int, float]
    pvalue: float

    def __repr__(self) -> str:
        f = f"F({self.df[0]}, {self.df[1]:.0f}) = {self.statistic:.3f}"
        return f"{self.hypothesis}: {f}, p = {self.pvalue:.3g}"


def wald(name: str, estimate: Array, spread: Uncertainty, R: Array, r: Array | float) -> TestResult:
    """Test R b = r. A covariance from draws is itself noisy, which Hotelling's T² allows for."""
    at = np.flatnonzero(np.abs(R).sum(axis=0))
    R, q = R[:, at], len(R)
    if not q or np.linalg.matrix_rank(R / np.abs(R).max(axis=0)) < q:
        raise InferenceError("There is nothing to test, or the restrictions repeat one another.")
    distance = R @ estimate[at] - r
    if spread.draws is None:
        cov, shrink = R @ spread.cov()[np.ix_(at, at)] @ R.T, 1.0
        df = spread.df if spread.joint_df is None else spread.joint_df - q
    else:
        draws = spread.draws[:, at] @ R.T
        draws = draws[~np.isnan(draws).any(axis=1)]
        count = min(len(draws), spread.df + 1)
        if count < q + 2 and not np.isnan(distance).any():
            raise InferenceError(
                f"{q} restrictions need more than the {count:.0f} usable draws or clusters. "
                "Raise reps, or test fewer terms."
            )
        cov = np.atleast_2d(np.cov(draws.T)) if len(draws) > 1 else np.full((q, q), np.nan)
        df, shrink = count - q, (count - q) / (count - 1)
    sd = np.sqrt(np.diag(cov))
    if np.isnan(distance).any() or not (sd > 0).all() or df < 1:
        raise InferenceError("The test involves a coefficient that has no usable standard error.")
    correlation = cov / np.outer(sd, sd)
    if np.linalg.cond(correlation) > 1e12:
        raise InferenceError("The restrictions' covariance is singular. Test fewer terms.")
    F = float((distance / sd) @ np.linalg.solve(correlation, distance / sd)) * shrink / q
    return TestResult(name, F, (q, df), float(special.fdtrc(q, min(df, 1e12), F)))
