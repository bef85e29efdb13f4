"""Wald tests of linear restrictions."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse, special

from pqr_cvx.arguments import listing
from pqr_cvx.arrays import Array
from pqr_cvx.errors import InferenceError
from pqr_cvx.inference.margins import Margins
from pqr_cvx.inference.spreads import Draws
from pqr_cvx.inference.uncertainty import Uncertainty, combined

WILD_DF = 4  # up to here a squared t ratio has no variance, so no average with others tames it


@dataclass(frozen=True)
class TestResult:
    """A Wald test as an F ``statistic``, with its two ``df`` and its ``pvalue``.

    >>> model = pq.QuantReg("foodexp ~ income", engel, quantiles=[0.25, 0.5, 0.75])
    >>> model.fit().asymptotic().test_equal_slopes()
    Null hypothesis: Equal slopes across quantiles
    F(2, 703) = 15.557, p = 2.45e-07: rejected at 5%
    """

    __test__ = False  # not a test case, whatever pytest makes of the name

    hypothesis: str
    statistic: float
    df: tuple[int, float]
    pvalue: float

    def __repr__(self) -> str:
        f = f"F({self.df[0]}, {round(self.df[1], 1):.10g}) = {self.statistic:.3f}"
        verdict = "rejected" if self.pvalue < 0.05 else "not rejected"
        return f"Null hypothesis: {self.hypothesis}\n{f}, p = {self.pvalue:.3g}: {verdict} at 5%"


def wald(name: str, uncertainty: Uncertainty, R: Any, r: Array | float = 0.0) -> TestResult:
    """Test R b = r, for a dense or sparse R with a column for each flattened coefficient."""
    R = sparse.csr_array(R)
    R.eliminate_zeros()
    _require_independent(R)
    return _tested(name, uncertainty, R, uncertainty.contrasts(R), r)


def _require_independent(R: sparse.csr_array) -> None:
    used = R[:, np.unique(R.indices)].toarray()
    if not used.size or np.linalg.matrix_rank(used / np.abs(used).max(axis=0)) < len(used):
        raise InferenceError("There is nothing to test, or the restrictions repeat one another.")


def _tested(
    name: str, uncertainty: Uncertainty, R: sparse.csr_array, margins: Margins, r: Array | float
) -> TestResult:
    """The test of independent restrictions, from the margins of R b."""
    q = R.shape[0]
    if reason := next(filter(None, margins.reasons), ""):
        raise InferenceError(f"A tested quantity has no usable standard error, because {reason}.")
    spread = margins.spread
    if isinstance(spread, Draws):
        spread = Draws(spread.values[np.isfinite(spread.values).all(axis=1)])
    references = _references(uncertainty, R, spread.counts.min()) if q > 1 else [(np.inf, 1.0)]
    most = margins.df.min() if q == 1 or margins.df.min() <= WILD_DF else np.inf

    cov = spread.among(np.arange(q))
    sd = np.sqrt(cov.diagonal())
    if not (sd > 0).all() or np.linalg.cond(cov / np.outer(sd, sd)) > 1e12:
        raise InferenceError("The restrictions' covariance is singular. Test fewer terms.")
    t = (margins.estimate - r) / sd
    squared = t @ np.linalg.solve(cov / np.outer(sd, sd), t)
    df, shrink = max(
        ((float(min(df, most)), shrink) for df, shrink in references),
        key=lambda reference: special.fdtri(q, reference[0], 0.95) / reference[1],
    )
    F = float(squared * shrink / q)
    return TestResult(name, F, (q, df), float(special.fdtrc(q, df, F)))


def wald_where_possible(name: str, uncertainty: Uncertainty, R: Any, labels: Array) -> TestResult:
    """Test R b = 0 on the rows that the data support. The name lists the labels of the others."""
    R = sparse.csr_array(R)
    R.eliminate_zeros()
    if not R.shape[0]:
        return wald(name, uncertainty, R)
    margins = uncertainty.contrasts(R)
    usable = margins.reasons == ""
    if usable.all() or not usable.any():
        _require_independent(R)
        return _tested(name, uncertainty, R, margins, 0.0)
    left_out = listing(dict.fromkeys(labels[~usable]))
    return wald(f"{name}, where testable (not {left_out})", uncertainty, R[np.flatnonzero(usable)])


def _references(
    uncertainty: Uncertainty, R: sparse.csr_array, draws: float
) -> list[tuple[float, float]]:
    """F laws, as second degrees of freedom and a factor on the statistic. The strictest holds.

    A covariance with ν degrees of freedom gives Hotelling's T²: (ν - q + 1) / ν of the statistic is
    F(q, ν - q + 1). One law takes the clusters as counted, and one the effective clusters.
    """
    q, (terms, K) = R.shape[0], uncertainty.estimate.shape
    row = np.repeat(np.arange(q), np.diff(R.indptr))
    term, quantile = np.divmod(R.indices, K)
    if classical := uncertainty.classical:
        least, usual = classical.by_term[term].min(), classical.by_term.max()
        return [(classical.stacked - q if np.ptp(quantile) and least == usual else least, 1.0)]
    support = uncertainty.support
    assert support is not None
    effective, size = float(support.overall().effective[0]), q
    if uncertainty.by_term:
        column = np.unique(row * K + quantile, return_inverse=True)[1]
        directions = np.zeros((terms, column.max() + 1))
        np.add.at(directions, (term, column), R.data)
        effective, rank = support.joint(_distinct(directions))
        size = q if uncertainty.linear else min(rank, q)

    nu = float(combined(support.clusters, draws)) if draws > 1 else 0.0
    if nu < q or effective < size + 1 - 1e-6:
        behind = f"{min(effective, support.clusters):.0f} effective clusters"
        behind += f" and {draws:.0f} usable draws" if np.isfinite(draws) else ""
        advice = "Test" if effective < size + 1 or support.clusters <= q else "Raise reps, or test"
        raise InferenceError(f"{q} restrictions need more than {behind}. {advice} fewer terms.")
    df = 1 / (1 / (effective - size) + 1 / (draws - q))
    shrink = (1 - (size - 1) / (effective - 1)) * (1 - (q - 1) / (draws - 1))
    return [(nu - q + 1, 1 - (q - 1) / nu), (df, shrink)]


def _distinct(directions: Array) -> Array:
    """The columns, without multiples of one another."""
    first = directions[(directions != 0).argmax(axis=0), np.arange(directions.shape[1])]
    return np.unique(directions / first, axis=1)
