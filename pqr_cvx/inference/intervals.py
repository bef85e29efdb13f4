"""From a covariance to standard errors, p-values and confidence intervals.

By our own rule, a coefficient or any function of several is referred to a t distribution with

    1 / df = 1 / (G* - 1) + 1 / (draws - 1)

where G* is the effective number of clusters behind it. Where the data cannot support a standard
error, it is withheld, with one of the reasons below.

Also by our own rule, a hypothesis is rejected only if it is rejected for every weighted average of
the estimate and its ``reference`` fit's. So an interval is the convex hull of their two intervals.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse, special

from pqr_cvx import validation
from pqr_cvx.arrays import Array, largest_by_column, median, typical_size
from pqr_cvx.data.panel import Panel
from pqr_cvx.inference.clusters import Clusters
from pqr_cvx.inference.covariance import Covariance, psd_root
from pqr_cvx.inference.effective_clusters import ClusterCount, EffectiveClusters
from pqr_cvx.tolerances import ROUNDING

# Each completes the sentence "It has no standard error, because ...".
UNIDENTIFIED = "the data do not identify it"
DOMINANT_CLUSTER = "too much of the evidence on it lies in one {}"
FEW_DRAWS = "fewer than two draws identify it"
DEGENERATE = (
    "it stays at one value, as ties, a constraint, a penalty or very few clusters can cause"
)
NO_FORMULA = "no formula covers it, though the bootstrap does"

BAND_DRAWS = 20_000  # normal draws for a uniform band, whose level is then accurate to about 0.002
CLOSED_FORM_ERROR = 100 * ROUNDING  # stands for a solver's tolerance if none was used
DERIVATIVE_STEP = 1e-4  # of the delta method's central differences, in standard errors


@dataclass(frozen=True, eq=False)
class CoefficientTable:
    """Estimates, with their standard errors, t ratios, p-values and intervals."""

    estimate: Array
    covariance: Covariance
    df: Array  # of each one's t distribution
    reasons: Array  # why each one's inference is withheld and NaN, or "" if it is given
    reference: "CoefficientTable | None" = None  # the same quantities, from the reference fit

    @cached_property
    def std_errors(self) -> Array:
        return np.where(self.reasons == "", np.sqrt(self.covariance.variances), np.nan)

    @property
    def ratios(self) -> Array:
        return self.estimate / self.std_errors

    @cached_property
    def pvalues(self) -> Array:
        """Two-sided, against zero: the size at which ``interval`` first leaves zero out."""
        own = 2 * special.stdtr(self.df, -np.abs(self.ratios))
        if self.reference is None:
            return own
        opposite_signs = np.sign(self.estimate) != np.sign(self.reference.estimate)
        joined = np.maximum(own, np.where(opposite_signs, 1, self.reference.pvalues))
        return np.where(self.reference.reasons == "", joined, own)

    def shifted(self, constant: Array) -> "CoefficientTable":
        """The table of the estimates plus a constant. Any draws stay as they are."""
        reference = self.reference and self.reference.shifted(constant)
        return replace(self, estimate=self.estimate + constant, reference=reference)

    def cov(self) -> Array:
        """The whole covariance matrix, with NaN for the estimates whose errors are withheld."""
        given = self.reasons == ""
        matrix = self.covariance.submatrix(np.arange(len(given)))
        return np.where(np.outer(given, given), matrix, np.nan)

    def interval(self, level: float, method: str = "normal", band: int = 1) -> tuple[Array, Array]:
        """Lower and upper limits. "uniform" covers each ``band`` consecutive estimates at once."""
        low, high = self._own_interval(level, method, band)
        if self.reference is None:
            return low, high
        other_low, other_high = self.reference.interval(level, method, band)
        # A comparison with NaN is false, so a withheld limit stays, and a missing one is ignored.
        low = np.where(other_low < low, other_low, low)
        return low, np.where(other_high > high, other_high, high)

    def _own_interval(self, level: float, method: str, band: int) -> tuple[Array, Array]:
        validation.choice("method", method, ["normal", "percentile", "uniform"])
        tail = (1 - validation.level(level)) / 2
        if method == "percentile":
            return self._percentile_interval(tail)
        tails = np.minimum(tail, self._sup_t_tails(level, band)) if method == "uniform" else tail
        half_width = -special.stdtrit(self.df, tails) * self.std_errors
        return self.estimate - half_width, self.estimate + half_width

    def columns(self, level: float, method: str = "normal", band: int = 1) -> dict[str, Array]:
        """The columns of a tidy frame."""
        low, high = self.interval(level, method, band)
        columns = {
            "estimate": self.estimate,
            "std_error": self.std_errors,
            "statistic": self.ratios,
            "p_value": self.pvalues,
            "conf_low": low,
            "conf_high": high,
        }
        return columns | ({"reference": self.reference.estimate} if self.reference else {})

    def _sup_t_tails(self, level: float, band: int) -> Array:
        """The tail probability of each limit of a sup-t band, from the simulated largest |t|.

        See Montiel Olea and Plagborg-Møller (2019). An estimate alone in its band gets 1.
        """
        tails = np.ones(len(self.estimate))
        normal = np.random.default_rng(0).standard_normal((band, BAND_DRAWS))
        for members in np.arange(len(tails)).reshape(-1, band):
            given = members[self.reasons[members] == ""]
            if len(given) > 1:
                cov = self.covariance.submatrix(given)
                sd = np.sqrt(cov.diagonal())
                t = psd_root(np.nan_to_num(cov / np.outer(sd, sd))) @ normal[: len(given)]
                tails[given] = special.ndtr(-np.quantile(np.abs(t).max(axis=0), level))
        return tails

    def _percentile_interval(self, tail: float) -> tuple[Array, Array]:
        """The draws' quantiles, stretched about their median by t over normal critical values."""
        given = np.flatnonzero(self.reasons == "")
        ordered = np.sort(self.covariance.draws[:, given], axis=0)  # NaN sorts last
        B = self.covariance.counts[given]

        def quantile(probability: Array | float) -> Array:
            """The k-th smallest of B draws is the quantile k / (B + 1). Between, interpolate."""
            position = probability * (B + 1) - 1
            below, column = position.astype(int).clip(0, B - 2), np.arange(len(B))
            low, high = ordered[below, column], ordered[below + 1, column]
            return low + (position - below) * (high - low)

        reached = np.maximum(tail, 1 / (B + 1))  # no draw marks a smaller tail
        stretch = special.stdtrit(self.df[given], tail) / special.ndtri(reached)
        middle, limits = quantile(0.5), np.full((2, len(self.estimate)), np.nan)
        limits[0, given] = middle + stretch * (quantile(reached) - middle)
        limits[1, given] = middle + stretch * (quantile(1 - reached) - middle)
        return limits[0], limits[1]


class ResidualDf(NamedTuple):
    """The degrees of freedom that take the place of G* - 1 if rows are modelled as independent."""

    by_term: Array
    stacked: int  # rows times quantiles, for a test across quantiles, as in quantreg's anova.rq


@dataclass(frozen=True, eq=False)
class Uncertainty:
    """An estimate's sampling error, and the tables of its coefficients and of functions of them.

    Flattened, the coefficients b run term by term, with a term's quantiles side by side.
    """

    estimate: Array  # terms by quantiles
    covariance: Covariance  # of b
    effective_clusters: EffectiveClusters | None  # None if the errors are taken to be iid
    rounding: Array  # the estimate's rounding error, which broadcasts to its shape
    description: str
    _: KW_ONLY
    clusters: str = ""  # their label, such as "state (50)"
    residual_df: ResidualDf | None = None
    reps: int = 0  # the draws that were asked for
    failed: int = 0  # the draws that no solver could certify
    by_term: bool = True  # whether the estimate's rows are the model's terms
    reference: "Uncertainty | None" = None  # that of the reference fit
    is_conventional: bool = False

    @cached_property
    def conventional(self) -> "Uncertainty":
        """The same errors with textbook inference: no reference fit, and G - 1 df."""
        return replace(self, reference=None, is_conventional=True)

    @property
    def clusterings(self) -> tuple[Clusters, ...]:
        """The one or two clusterings of the rows, or none."""
        return self.effective_clusters.clusterings if self.effective_clusters else ()

    @cached_property
    def coefficients(self) -> CoefficientTable:
        """The table of b."""
        p, K = self.estimate.shape
        effective, dominant = self._count_by_term()
        if self.residual_df:
            effective = self.residual_df.by_term + 1
        count = ClusterCount(*(np.broadcast_to(x, p).repeat(K) for x in (effective, dominant)))
        table = self._table(self.estimate.ravel(), self.covariance, count, self._flat_rounding)
        return replace(table, reference=self.reference.coefficients if self.reference else None)

    def contrasts(self, R: sparse.csr_array) -> CoefficientTable:
        """The table of R b. R must store no zeros, since a coefficient may be NaN."""
        table = self._derived(R @ self.estimate.ravel(), self.covariance.linear(R), R)
        return replace(table, reference=self.reference.contrasts(R) if self.reference else None)

    def function(
        self, function: Callable[[Array], Any], by_quantile: bool = False
    ) -> CoefficientTable:
        """The table of a smooth function from terms by quantiles to one number or several.

        If it works ``by_quantile``, each of its results has the quantiles side by side.
        """

        def of_flat(b: Array) -> Array:
            with np.errstate(all="ignore"):
                return np.array(function(b.reshape(self.estimate.shape).copy()), float).ravel()

        b, K = self.estimate.ravel(), self.estimate.shape[1] if by_quantile else 1
        jacobian = self.jacobian(of_flat, K)
        table = self._derived(of_flat(b), self.covariance.nonlinear(of_flat, jacobian), jacobian)
        reference = self.reference.function(function, by_quantile) if self.reference else None
        return replace(table, reference=reference)

    def jacobian(self, function: Callable[[Array], Array], K: int = 1) -> sparse.csr_array:
        """That of a function of b at the estimate. See ``_jacobian`` for K."""
        steps = np.fmax(DERIVATIVE_STEP * np.sqrt(self.covariance.variances), self._flat_rounding)
        return _jacobian(function, self.estimate.ravel(), steps, K)

    @cached_property
    def _flat_rounding(self) -> Array:
        return np.broadcast_to(self.rounding, self.estimate.shape).ravel()

    def _derived(
        self, values: Array, covariance: Covariance, jacobian: sparse.csr_array, floor: Any = 0
    ) -> CoefficientTable:
        """The table of functions of b. Each is judged by its gradient, as one contrast.

        ``floor`` is their rounding error from any source but b.
        """
        effective, dominant = np.empty(len(values)), np.empty(len(values), object)
        for i, (start, end) in enumerate(pairwise(jacobian.indptr)):
            gradient = np.zeros(self.estimate.shape)
            gradient.flat[jacobian.indices[start:end]] = jacobian.data[start:end]
            (effective[i],), (dominant[i],) = self._count_of_contrast(gradient)
            if self.residual_df:
                used = gradient.any(axis=1)
                effective[i] = self.residual_df.by_term[used].min(initial=np.inf) + 1
        rounding = abs(jacobian) @ self._flat_rounding + floor
        return self._table(values, covariance, ClusterCount(effective, dominant), rounding)

    def _table(
        self, values: Array, covariance: Covariance, count: ClusterCount, rounding: Array
    ) -> CoefficientTable:
        """Decide which errors to withhold. Where several reasons hold, the last is given."""
        reasons = np.full(len(values), "", object)
        reasons[np.isnan(covariance.variances)] = NO_FORMULA
        reasons[covariance.degenerate(rounding)] = DEGENERATE
        reasons[covariance.counts < 2] = FEW_DRAWS
        dominated = count.dominant != ""
        reasons[dominated] = [DOMINANT_CLUSTER.format(unit) for unit in count.dominant[dominated]]
        reasons[~np.isfinite(values)] = UNIDENTIFIED
        df = _degrees_of_freedom(count.effective, covariance.counts)
        if self.is_conventional:
            df = np.full(len(values), self._conventional_df)
        return CoefficientTable(values, covariance, np.where(reasons == "", df, np.nan), reasons)

    @property
    def _conventional_df(self) -> float:
        if self.residual_df:
            return float(self.residual_df.by_term.max())
        assert self.effective_clusters is not None
        return self.effective_clusters.nominal - 1.0

    def _count_by_term(self) -> ClusterCount:
        if self.effective_clusters and self.by_term:
            return self.effective_clusters.terms
        return self._overall_count

    def _count_of_contrast(self, weights: Array) -> ClusterCount:
        if self.effective_clusters and self.by_term and weights.any():
            return self.effective_clusters.contrast(weights)
        return self._overall_count

    @cached_property
    def _overall_count(self) -> ClusterCount:
        if self.effective_clusters:
            return self.effective_clusters.overall()
        return ClusterCount(np.array([np.inf]), np.array([""], object))


def _degrees_of_freedom(clusters: Any, draws: Any) -> Any:
    """Those of a variance estimated from so many bootstrap draws of so many clusters."""
    with np.errstate(divide="ignore"):
        df = 1 / (1 / (np.asarray(clusters, float) - 1) + 1 / (np.asarray(draws, float) - 1))
    return df.round(6)  # so that whole numbers stay whole


def rounding_error(panel: Panel, tolerance: float) -> Array:
    """By term, as a column: the change in its coefficient that moves a fitted value this much."""
    tolerance = tolerance or CLOSED_FORM_ERROR * typical_size(panel.y - median(panel.y))
    largest = largest_by_column(panel.source.X)
    return tolerance / np.where(largest > 0, largest, 1)[:, None]


def _jacobian(
    function: Callable[[Array], Array], b: Array, steps: Array, K: int
) -> sparse.csr_array:
    """By central differences, with zeros for a coefficient that is NaN or is not used.

    If the function works on each of K quantiles apart, a term's K coefficients move at once.
    """
    term = np.arange(len(b)) // K
    moves = (steps * (term == j) for j in range(len(b) // K))
    changes = np.column_stack([function(b + move) - function(b - move) for move in moves])
    results, terms = np.nonzero(np.isfinite(changes) & (changes != 0))
    coefficients = terms * K + results % K
    slopes = changes[results, terms] / (2 * steps[coefficients])
    return sparse.csr_array((slopes, (results, coefficients)), (len(changes), len(b)))
