"""Tests of linear restrictions R b = r, and Hotelling's test of a zero mean.

If the covariance of q restrictions has ν degrees of freedom, the Wald statistic W is Hotelling's
(1931) T², and W (ν - q + 1) / (q ν) is F(q, ν - q + 1). With few clusters or draws, the inverse
covariance in W is too noisy for that test to have power. So by our own rule, unless ν ≥ 10 q, the
restrictions' t tests are combined instead, by the method of Simes (1986).
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy  # which loads optimize on first use
from scipy import sparse, special
from scipy.linalg import lapack

from pqr_cvx.arrays import Array
from pqr_cvx.errors import InferenceError
from pqr_cvx.inference.covariance import Draws
from pqr_cvx.inference.intervals import CoefficientTable, Uncertainty
from pqr_cvx.tolerances import MACHINE, ROUNDING, SOLVER

DF_PER_RESTRICTION = 10  # from which an F test loses little to the noise in its covariance
SIMES = "Simes"


@dataclass(frozen=True)
class TestResult:
    """The outcome of a test. It prints as a sentence.

    Attributes
    ----------
    hypothesis : str
        The null, in words.
    kind : str
        "F" for Wald's test, or "Simes" for Simes' (1986) combination of each restriction's test.
    statistic : float
        F, or under "Simes" the largest t².
    df : tuple
        The number of restrictions, and the denominator's degrees of freedom (or that t's).
    pvalue : float
        The p-value.
    estimates : DataFrame or None
        Both fits' estimates, in a test that compares two.
    allows_for_reference : bool
        Whether the test allows for bias through a reference fit.

    Examples
    --------
    >>> model = pq.QuantReg("foodexp ~ income", engel, quantiles=[0.25, 0.5, 0.75])
    >>> model.fit().asymptotic().test_equal_slopes()
    The null "Equal slopes across quantiles" is rejected at 5%: F(2, 703) = 15.557, p = 2.45e-07
    """

    __test__ = False  # not a test case, whatever pytest makes of the name

    hypothesis: str
    statistic: float
    df: tuple[int, float]
    pvalue: float
    kind: str = "F"
    estimates: pd.DataFrame | None = field(default=None, compare=False)
    allows_for_reference: bool = False  # if so, the statistic can be less than the fit's own

    def __repr__(self) -> str:
        q, df = self.df
        statistic = f"F({q}, {round(df, 1):.10g}) = {self.statistic:.3f},"
        if self.kind == SIMES:
            statistic = f"the largest |t| of {q} is {self.statistic**0.5:.3f}, and Simes'"
        if self.allows_for_reference:
            statistic = f"allowing for the reference fit, {statistic}"
        verdict = "rejected" if self.pvalue < 0.05 else "not rejected"
        line = f'The null "{self.hypothesis}" is {verdict} at 5%: {statistic} p = {self.pvalue:.3g}'
        return line if self.estimates is None else f"{line}\n{self.estimates}"


def wald(
    name: str,
    uncertainty: Uncertainty,
    R: sparse.csr_array,
    r: Array | float = 0.0,
    priority: Array | float = 1.0,
) -> TestResult:
    """Test R b = r. Restrictions that follow from the others, or from the model, are dropped.

    Simes' test shares its size among the restrictions in proportion to their ``priority``.
    """
    if not R.nnz:
        raise InferenceError("There is nothing to test.")
    r, priority = np.broadcast_to(r, R.shape[0]), np.broadcast_to(priority, R.shape[0])
    if len(kept := _independent_rows(R, r)) < len(r):
        R, r, priority = R[kept], r[kept], priority[kept]
    q, table = len(r), uncertainty.contrasts(R).shifted(-r)
    if reason := next(filter(None, table.reasons), ""):
        raise InferenceError(f"A tested quantity has no usable standard error, because {reason}.")
    V = _covariance(table)
    basis = _basis(V, table.estimate)
    if len(basis.kept) < q and basis.implies_rest:  # as if a constraint makes coefficients equal
        if _rank_in_reference(table) > len(basis.kept):  # as if a penalty does, which it leaves out
            return _simes(name, table, priority)
        return wald(name, uncertainty, R[basis.kept], r[basis.kept], priority[basis.kept])

    df, reference = float(table.df.min()), table.reference
    textbook = uncertainty.is_conventional or uncertainty.residual_df is not None
    if reference is not None:
        df = float(np.minimum(df, reference.df.min()))  # NaN if a restriction has no reference
    if q == 1 or np.isnan(df) or (df < DF_PER_RESTRICTION * q and not textbook):
        return _simes(name, table, priority)
    if len(basis.kept) < q:
        raise InferenceError(
            "The restrictions' covariance is singular: they contradict the model's constraints, "
            "or are too many for the clusters or the draws. Test fewer terms."
        )
    W = basis.distance if reference is None else _least_distance(table, V, reference)
    if textbook:
        test = _f_test(name, W / q, q, _textbook_df(uncertainty, R, df))
    else:
        test = _f_test(name, W * (df - q + 1) / (q * df), q, df - q + 1)
    return replace(test, allows_for_reference=reference is not None)


def _rank_in_reference(table: CoefficientTable) -> int:
    """How many of the restrictions are independent in the reference fit, if it has them all."""
    reference = table.reference
    if reference is None or any(reference.reasons):
        return 0
    return len(_basis(_covariance(reference), reference.estimate).kept)


def _simes(name: str, table: CoefficientTable, priority: Array) -> TestResult:
    """The least p_(i) / i, where p_(i) is the i-th smallest of the p-values over their weights.

    It needs no covariance, and one restriction keeps its own p-value.
    """
    pvalues, q = table.pvalues, len(priority)
    weighted = np.sort(pvalues * priority.sum() / priority)
    pvalue = min(float((weighted / np.arange(1, q + 1)).min()), 1.0)
    # The t ratio behind the least p-value, which allows for the reference fit.
    strongest = pvalues.argmin()
    df = float(table.df[strongest])
    t = min(abs(special.stdtrit(df, pvalues[strongest] / 2)), abs(table.ratios[strongest]))
    kind, joined = SIMES if q > 1 else "F", table.reference is not None
    return TestResult(name, float(t**2), (q, df), pvalue, kind, allows_for_reference=joined)


def _least_distance(table: CoefficientTable, V: Array, reference: CoefficientTable) -> float:
    """The least W over the weighted averages of two fits. It is convex in the weight."""
    V_reference = _covariance(reference)

    def distance(w: float) -> float:
        gap = (1 - w) * table.estimate + w * reference.estimate
        return _basis((1 - w) * V + w * V_reference, gap).distance

    inside = scipy.optimize.minimize_scalar(distance, bounds=(0, 1), method="bounded")
    return min(float(inside.fun), distance(0), distance(1))


def _textbook_df(uncertainty: Uncertainty, R: sparse.csr_array, least_df: float) -> float:
    """The t ratios' own, except across quantiles with independent rows, as in quantreg's anova."""
    if uncertainty.residual_df is None:
        return least_df
    by_term, stacked = uncertainty.residual_df
    across_quantiles = np.ptp(R.indices % uncertainty.estimate.shape[1]) > 0
    # A rare category's fewer degrees of freedom hold across quantiles too.
    return stacked - R.shape[0] if across_quantiles and least_df == by_term.max() else least_df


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


def _covariance(table: CoefficientTable) -> Array:
    """The matrix, without the draws that lack a value, which could make it indefinite."""
    covariance = table.covariance
    if isinstance(covariance, Draws):
        covariance = Draws(covariance.values[np.isfinite(covariance.values).all(axis=1)])
    return covariance.submatrix(np.arange(len(table.estimate)))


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
