"""Wald tests of linear restrictions."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse, special

from pqr_cvx.arguments import listing
from pqr_cvx.arrays import Array
from pqr_cvx.errors import InferenceError
from pqr_cvx.inference.spreads import Draws
from pqr_cvx.inference.uncertainty import Uncertainty, combined

WILD_DF = 4  # up to here a squared t ratio has no variance, so no average with others tames it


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
        f = f"F({self.df[0]}, {round(self.df[1], 1):.10g}) = {self.statistic:.3f}"
        return f"{self.hypothesis}: {f}, p = {self.pvalue:.3g}"


def wald(name: str, uncertainty: Uncertainty, R: Any, r: Array | float = 0.0) -> TestResult:
    """Test R b = r, for a dense or sparse R with a column for each flattened coefficient."""
    R = sparse.csr_array(R)
    R.eliminate_zeros()
    q, used = R.shape[0], R[:, np.unique(R.indices)].toarray()
    if not used.size or np.linalg.matrix_rank(used / np.abs(used).max(axis=0)) < q:
        raise InferenceError("There is nothing to test, or the restrictions repeat one another.")
    margins = uncertainty.contrasts(R)
    if reason := next(filter(None, margins.reasons), ""):
        raise InferenceError(f"A tested quantity has no usable standard error, because {reason}.")
    spread = margins.spread
    if isinstance(spread, Draws):
        spread = Draws(spread.values[np.isfinite(spread.values).all(axis=1)])
    df, shrink = _reference(uncertainty, R, spread.counts.min())
    if margins.df.min() <= WILD_DF:
        df = min(df, margins.df.min())

    cov = spread.among(np.arange(q))
    sd = np.sqrt(cov.diagonal())
    if not (sd > 0).all() or np.linalg.cond(cov / np.outer(sd, sd)) > 1e12:
        raise InferenceError("The restrictions' covariance is singular. Test fewer terms.")
    t = (margins.estimate - r) / sd
    F = float(t @ np.linalg.solve(cov / np.outer(sd, sd), t) * shrink / q)
    return TestResult(name, F, (q, float(df)), float(special.fdtrc(q, df, F)))


def wald_where_possible(name: str, uncertainty: Uncertainty, R: Any, labels: Array) -> TestResult:
    """Test R b = 0 on the rows that the data support. The name lists the labels of the others."""
    R = sparse.csr_array(R)
    if not R.shape[0]:
        return wald(name, uncertainty, R)
    usable = uncertainty.contrasts(R).reasons == ""
    if usable.all() or not usable.any():
        return wald(name, uncertainty, R)
    left_out = listing(dict.fromkeys(labels[~usable]))
    return wald(f"{name}, where testable (not {left_out})", uncertainty, R[np.flatnonzero(usable)])


def _reference(uncertainty: Uncertainty, R: sparse.csr_array, draws: float) -> tuple[float, float]:
    """The F test's second degrees of freedom, and the factor on its statistic.

    A covariance with ν degrees of freedom gives Hotelling's T²: (ν - q + 1) / ν of the statistic is
    F(q, ν - q + 1). That must hold for the clusters as counted and all q restrictions, and for the
    effective clusters and the combinations of terms that the restrictions involve.
    """
    q, (terms, K) = R.shape[0], uncertainty.estimate.shape
    entries = R.tocoo()
    term, quantile = np.divmod(entries.col, K)
    if classical := uncertainty.classical:
        least, usual = classical.by_term[term].min(), classical.by_term.max()
        return (classical.stacked - q if np.ptp(quantile) and least == usual else least), 1.0
    support = uncertainty.support
    assert support is not None
    cases = [(float(support.clusters), q)]
    if q > 1 and uncertainty.by_term:
        column = np.unique(entries.row * K + quantile, return_inverse=True)[1]
        directions = sparse.coo_array((entries.data, (term, column)), (terms, column.max() + 1))
        cases.append(support.joint(_distinct(directions.toarray())))
    df, shrink = np.inf, 1.0
    for clusters, size in cases:
        nu = float(combined(clusters, draws)) if min(clusters, draws) > 1 else 0.0
        if q > 1 and nu < size:
            advice = "Raise reps, or test" if clusters > size + 1 else "Test"
            behind = f"{clusters:.0f} effective clusters"
            behind += f" and {draws:.0f} usable draws" if np.isfinite(draws) else ""
            raise InferenceError(f"{q} restrictions need more than {behind}. {advice} fewer terms.")
        df, shrink = min(df, nu - size + 1), min(shrink, 1 - (size - 1) / max(nu, 1))
    return df, shrink


def _distinct(directions: Array) -> Array:
    """The columns, without multiples of one another."""
    first = directions[(directions != 0).argmax(axis=0), np.arange(directions.shape[1])]
    return np.unique(directions / first, axis=1)
