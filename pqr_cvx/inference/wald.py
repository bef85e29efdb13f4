"""Wald tests of linear restrictions R b = r, and Hotelling's test of a zero mean.

Both are reported as F statistics. If the covariance of q restrictions has ν degrees of freedom, the
Wald statistic W is Hotelling's (1931) T², and W (ν - q + 1) / (q ν) is F(q, ν - q + 1).
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse, special
from scipy.linalg import lapack

from pqr_cvx.arrays import Array
from pqr_cvx.errors import InferenceError
from pqr_cvx.inference.covariance import Covariance, Draws
from pqr_cvx.inference.intervals import CoefficientTable, Uncertainty, degrees_of_freedom
from pqr_cvx.tolerances import MACHINE, ROUNDING, SOLVER
from pqr_cvx.validation import listing

# With at most this many degrees of freedom, t² has infinite variance. A joint test that includes
# such a restriction can have no more degrees of freedom than it has.
HEAVY_TAILED_DF = 4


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


class Reference(NamedTuple):
    """A null distribution for the Wald statistic: ``factor`` × W / q is F(q, ``df``)."""

    df: float
    factor: float = 1.0


def wald(
    name: str, uncertainty: Uncertainty, R: sparse.csr_array, r: Array | float = 0.0
) -> TestResult:
    """Test R b = r. Restrictions that follow from the others, or from the model, are dropped."""
    r = np.broadcast_to(r, R.shape[0])
    if len(kept := _independent_rows(R, r)) < len(r):
        R, r = R[kept], r[kept]
    return _wald(name, uncertainty, R, r, uncertainty.contrasts(R))


def wald_where_testable(
    name: str, uncertainty: Uncertainty, R: sparse.csr_array, labels: Array
) -> TestResult:
    """Test R b = 0 on the rows that have standard errors, and name the labels of the others."""
    table = uncertainty.contrasts(R)
    testable = table.reasons == ""
    if testable.all() or not testable.any():
        return _wald(name, uncertainty, R, np.zeros(len(labels)), table)
    left_out = listing(dict.fromkeys(labels[~testable]))
    R = R[np.flatnonzero(testable)]
    return wald(f"{name}, where testable (not {left_out})", uncertainty, R)


def hotelling(hypothesis: str, moments: Array) -> TestResult:
    """Hotelling's test that the rows of ``moments``, which are independent, have a mean of zero.

    T² follows from the R² of a regression of ones on the moments, which drops any redundant one.
    """
    n, norms = len(moments), np.linalg.norm(moments, axis=0)
    scaled = moments[:, norms > 0] / norms[norms > 0]
    slopes, _, q, _ = np.linalg.lstsq(scaled, np.ones(n), rcond=SOLVER)
    if not 0 < q < n:
        raise InferenceError(
            f"{n:,} individuals or clusters are too few or too alike for this test."
        )
    r_squared = min(float((scaled @ slopes).mean()), 1 - MACHINE)
    return _f_test(hypothesis, r_squared / (1 - r_squared) * (n - q) / q, int(q), n - int(q))


def _f_test(hypothesis: str, F: float, q: int, df: float) -> TestResult:
    return TestResult(hypothesis, float(F), (q, df), float(special.fdtrc(q, df, F)))


def _wald(
    name: str, uncertainty: Uncertainty, R: sparse.csr_array, r: Array, table: CoefficientTable
) -> TestResult:
    """The test, given the table of R b."""
    if not R.nnz:
        raise InferenceError("There is nothing to test.")
    if reason := next(filter(None, table.reasons), ""):
        raise InferenceError(f"A tested quantity has no usable standard error, because {reason}.")
    q, covariance = len(r), _from_complete_draws(table.covariance)
    basis = _basis(covariance.submatrix(np.arange(q)), table.estimate - r)
    if len(basis.kept) < q and basis.implies_rest:  # as if a constraint makes coefficients equal
        return wald(name, uncertainty, R[basis.kept], r[basis.kept])

    reference = _reference(uncertainty, R, table.df.min(), covariance.counts.min())
    if len(basis.kept) < q:
        raise InferenceError(
            "The restrictions' covariance is singular: they contradict the model's constraints, "
            "or are too many for the clusters. Test fewer terms."
        )
    return _f_test(name, reference.factor * basis.distance / q, q, reference.df)


def _from_complete_draws(covariance: Covariance) -> Covariance:
    """Without the draws that lack a value, which could make the covariance indefinite."""
    if not isinstance(covariance, Draws):
        return covariance
    return Draws(covariance.values[np.isfinite(covariance.values).all(axis=1)])


class Basis(NamedTuple):
    """A largest linearly independent subset of some restrictions."""

    kept: Array  # their positions
    implies_rest: bool  # whether the others hold whenever these do
    distance: float  # gap' V⁻¹ gap among the kept ones


def _basis(V: Array, gap: Array) -> Basis:
    """By a pivoted Cholesky factorisation of V, scaled to a unit diagonal.

    V is a Gram matrix of the restrictions, and ``gap`` is how far each is from holding. The kept
    ones imply the rest if the gap lies in V's range.
    """
    sd = np.sqrt(np.where(V.diagonal() > 0, V.diagonal(), 1))
    U, pivots, rank, _ = lapack.dpstrf(np.nan_to_num(V / np.outer(sd, sd)), tol=ROUNDING)
    if not rank:
        return Basis(np.zeros(0, int), False, np.nan)
    order = pivots - 1
    z = (gap / sd)[order]
    whitened = lapack.dtrtrs(U[:rank, :rank], z[:rank], trans=1)[0]
    unexplained = z[rank:] - U[:rank, rank:].T @ whitened
    implies_rest = (np.abs(unexplained) <= 10 * SOLVER * np.abs(z).max()).all()
    return Basis(np.sort(order[:rank]), bool(implies_rest), float(whitened @ whitened))


def _independent_rows(R: sparse.csr_array, r: Array) -> Array:
    """The positions of linearly independent equations among R b = r that imply them all."""
    if not R.nnz:
        return np.arange(len(r))
    used = R[:, np.unique(R.indices)].toarray()
    used /= np.abs(used).max(axis=0)  # so that the rank does not depend on the terms' units
    basis = _basis(used @ used.T, r)
    if not basis.implies_rest:
        raise InferenceError("The restrictions repeat one another with different values.")
    return basis.kept


def _reference(
    uncertainty: Uncertainty, R: sparse.csr_array, least_df: float, draws: float
) -> Reference:
    """The null distribution. ``least_df`` is that of the restrictions' t ratios, taken singly."""
    q = R.shape[0]
    if q == 1:
        return Reference(float(least_df))
    if uncertainty.residual_df:
        by_term, stacked = uncertainty.residual_df
        terms, quantiles = np.divmod(R.indices, uncertainty.estimate.shape[1])
        df = by_term[terms].min()
        # A rare category's fewer degrees of freedom hold across quantiles too.
        candidates = [Reference(stacked - q if np.ptp(quantiles) and df == by_term.max() else df)]
    else:
        candidates = _hotelling_references(uncertainty, R, draws)
    most = least_df if least_df <= HEAVY_TAILED_DF else np.inf
    capped = [Reference(float(min(df, most)), factor) for df, factor in candidates]
    return max(capped, key=lambda law: special.fdtri(q, law.df, 0.95) / law.factor)  # the stricter


def _hotelling_references(
    uncertainty: Uncertainty, R: sparse.csr_array, draws: float
) -> list[Reference]:
    """Two versions of Hotelling's law: for the nominal clusters, and for the effective ones.

    In the second, which is our own, the noise from few clusters and that from few draws each have
    Hotelling's factor and degrees of freedom. The factors multiply, and the reciprocal df add.
    """
    q, clusters = R.shape[0], uncertainty.effective_clusters
    assert clusters is not None
    if uncertainty.by_term:
        effective, rank = clusters.joint(_term_contrasts(R, uncertainty.estimate.shape[1]))
        # G clusters move a smooth estimate in only G directions over all quantiles. Quantile fits
        # can move in G directions at each, so one contrast at several quantiles counts once.
        dimension = q if uncertainty.smooth else min(rank, q)
    else:
        effective, dimension = float(clusters.overall().effective[0]), q

    nu = float(degrees_of_freedom(clusters.nominal, draws)) if draws > 1 else 0.0
    few_clusters = effective < dimension + 1 - SOLVER
    if nu < q or few_clusters:
        available = f"{min(effective, clusters.nominal):.0f} effective clusters"
        available += f" and {draws:.0f} usable draws" if np.isfinite(draws) else ""
        advice = "Test" if few_clusters or clusters.nominal <= q else "Raise reps, or test"
        raise InferenceError(f"{q} restrictions need more than {available}. {advice} fewer terms.")
    df = 1 / (1 / (effective - dimension) + 1 / (draws - q))
    factor = (1 - (dimension - 1) / (effective - 1)) * (1 - (q - 1) / (draws - 1))
    return [Reference(nu - q + 1, 1 - (q - 1) / nu), Reference(df, factor)]


def _term_contrasts(R: sparse.csr_array, K: int) -> Array:
    """As columns: the distinct contrasts of terms, up to scale, that R takes at any quantile."""
    contrasts = []
    for k in range(K):
        at_quantile = R[:, k::K].toarray()
        contrasts.append(at_quantile[at_quantile.any(axis=1)])
    stacked = np.vstack(contrasts)
    leading = stacked[np.arange(len(stacked)), (stacked != 0).argmax(axis=1)]
    return np.unique(stacked / leading[:, None], axis=0).T
