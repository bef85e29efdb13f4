"""Wald tests of linear restrictions."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse, special
from scipy.linalg import lapack

from pqr_cvx.arrays import Array
from pqr_cvx.errors import InferenceError
from pqr_cvx.inference.covariances import Draws
from pqr_cvx.inference.margins import Margins
from pqr_cvx.inference.uncertainty import Uncertainty, combined, entry_rows
from pqr_cvx.validation import listing

HEAVY_DF = 4  # up to here a squared t ratio has no variance, so no average with others tames it


@dataclass(frozen=True)
class TestResult:
    """A Wald test as an F ``statistic``, with its two ``df`` and its ``pvalue``.

    >>> model = pq.QuantReg("foodexp ~ income", engel, quantiles=[0.25, 0.5, 0.75])
    >>> model.fit().asymptotic().test_equal_slopes()
    The null "Equal slopes across quantiles" is rejected at 5%: F(2, 703) = 15.557, p = 2.45e-07
    """

    __test__ = False  # not a test case, whatever pytest makes of the name

    hypothesis: str
    statistic: float
    df: tuple[int, float]
    pvalue: float

    def __repr__(self) -> str:
        f = f"F({self.df[0]}, {round(self.df[1], 1):.10g}) = {self.statistic:.3f}"
        verdict = "rejected" if self.pvalue < 0.05 else "not rejected"
        return f'The null "{self.hypothesis}" is {verdict} at 5%: {f}, p = {self.pvalue:.3g}'


def wald(
    name: str, uncertainty: Uncertainty, R: sparse.csr_array, r: Array | float = 0.0
) -> TestResult:
    """Test R b = r. R has a column for each flattened coefficient, and stores no zeros."""
    _require_independent(R)
    return _tested(name, uncertainty, R, uncertainty.contrasts(R), r)


def _require_independent(R: sparse.csr_array) -> None:
    is_used = np.bincount(R.indices) > 0
    used = np.zeros((R.shape[0], is_used.sum()))
    used[entry_rows(R), is_used.cumsum()[R.indices] - 1] = R.data
    if used.size:
        used /= np.abs(used).max(axis=0)
        used /= np.maximum(np.abs(used).max(axis=1, keepdims=True), 1e-300)
        *_, rank, _ = lapack.dpstrf(used @ used.T)
        if rank == len(used):
            return
    raise InferenceError("There is nothing to test, or the restrictions repeat one another.")


def _tested(
    name: str, uncertainty: Uncertainty, R: sparse.csr_array, margins: Margins, r: Array | float
) -> TestResult:
    """The test of independent restrictions, from the margins of R b."""
    q = R.shape[0]
    if reason := next(filter(None, margins.reasons), ""):
        raise InferenceError(f"A tested quantity has no usable standard error, because {reason}.")
    covariance = margins.covariance
    if isinstance(covariance, Draws) and covariance.counts.min() < len(covariance.values):
        covariance = Draws(covariance.values[np.isfinite(covariance.values).all(axis=1)])
    references = _references(uncertainty, R, covariance.counts.min()) if q > 1 else [(np.inf, 1.0)]
    most = margins.df.min() if q == 1 or margins.df.min() <= HEAVY_DF else np.inf

    squared = _squared_distance(margins.estimate - r, covariance.among(np.arange(q)))
    df, shrink = max(
        ((float(min(df, most)), shrink) for df, shrink in references),
        key=lambda reference: special.fdtri(q, reference[0], 0.95) / reference[1],
    )
    F = float(squared * shrink / q)
    return TestResult(name, F, (q, df), float(special.fdtrc(q, df, F)))


def _squared_distance(gap: Array, cov: Array) -> float:
    """gap' cov⁻¹ gap, by way of the correlations, which do not depend on the units."""
    sd = np.sqrt(cov.diagonal())
    if (sd > 0).all():
        correlations = cov / sd / sd[:, None]
        root, failed = lapack.dpotrf(correlations)
        inverse_condition, _ = lapack.dpocon(root, np.abs(correlations).sum(axis=0).max())
        if not failed and inverse_condition > 1e-12:
            return float(gap / sd @ lapack.dpotrs(root, gap / sd)[0])
    raise InferenceError("The restrictions' covariance is singular. Test fewer terms.")


def wald_where_possible(
    name: str, uncertainty: Uncertainty, R: sparse.csr_array, labels: Array
) -> TestResult:
    """Test R b = 0 on the rows that the data support. The name lists the labels of the others."""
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
    if classical := uncertainty.classical:
        term, quantile = np.divmod(R.indices, K)
        least, usual = classical.by_term[term].min(), classical.by_term.max()
        return [(classical.stacked - q if np.ptp(quantile) and least == usual else least, 1.0)]
    support = uncertainty.support
    assert support is not None
    if uncertainty.by_term:
        effective, rank = support.joint(_directions(R, terms, K))
        size = q if uncertainty.linear else min(rank, q)
    else:
        effective, size = float(support.overall().effective[0]), q

    nu = float(combined(support.clusters, draws)) if draws > 1 else 0.0
    if nu < q or effective < size + 1 - 1e-6:
        behind = f"{min(effective, support.clusters):.0f} effective clusters"
        behind += f" and {draws:.0f} usable draws" if np.isfinite(draws) else ""
        advice = "Test" if effective < size + 1 or support.clusters <= q else "Raise reps, or test"
        raise InferenceError(f"{q} restrictions need more than {behind}. {advice} fewer terms.")
    df = 1 / (1 / (effective - size) + 1 / (draws - q))
    shrink = (1 - (size - 1) / (effective - 1)) * (1 - (q - 1) / (draws - 1))
    return [(nu - q + 1, 1 - (q - 1) / nu), (df, shrink)]


def _directions(R: sparse.csr_array, terms: int, K: int) -> Array:
    """As columns: each restriction's weights on the terms at each quantile, without multiples."""
    parts: dict[tuple[int, int], list[tuple[int, float]]] = {}
    for row, j, weight in zip(entry_rows(R).tolist(), R.indices.tolist(), R.data, strict=True):
        parts.setdefault((row, j % K), []).append((j // K, weight))
    distinct = {
        tuple((j, weight / min(part)[1]) for j, weight in sorted(part)) for part in parts.values()
    }
    directions = np.zeros((terms, len(distinct)))
    for column, part in enumerate(sorted(distinct)):
        for j, weight in part:
            directions[j, column] = weight
    return directions
