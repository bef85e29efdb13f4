"""The one rule for what the data can support, for a coefficient or any function of several.

A quantity is referred to a t distribution with

    1 / df = 1 / (G* - 1) + 1 / (draws - 1)

where G* is the effective number of clusters behind it. It gets no standard error if one cluster
alone identifies it, or if it does not vary beyond the solver's rounding.
"""

import itertools
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from pqr_cvx.arrays import Array, largest_by_column, median, typical_size
from pqr_cvx.data.panel import Panel
from pqr_cvx.inference.clusters import Clusters
from pqr_cvx.inference.covariances import Covariance
from pqr_cvx.inference.effective_clusters import ClusterCount, Support
from pqr_cvx.inference.margins import Margins

UNIDENTIFIED = "the data do not identify it"
NO_FORMULA = "no formula covers it, though the bootstrap does"
FEW_DRAWS = "fewer than two draws identify it"
STUCK = "it stays at one value, as ties, a constraint, a penalty or very few clusters can cause"
LONE = "most of the evidence on it lies in one {}"


class Classical(NamedTuple):
    """The degrees of freedom of a formula that models each row's variance, as in quantreg."""

    by_term: Array
    stacked: int  # rows times quantiles, for tests across quantiles


def combined(clusters: Any, draws: Any) -> Any:
    """The degrees of freedom of a variance from so many draws of so many clusters."""
    with np.errstate(divide="ignore"):
        df = 1 / (1 / (np.asarray(clusters, float) - 1) + 1 / (np.asarray(draws, float) - 1))
    return df.round(6)


def rounding(panel: Panel, tolerance: float) -> Array:
    """By term, as a column: the largest change in it that moves no fit past the tolerance."""
    tolerance = tolerance or 1e-10 * typical_size(panel.y - median(panel.y))
    largest = largest_by_column(panel.source.X)
    return tolerance / np.where(largest > 0, largest, 1)[:, None]


@dataclass(frozen=True, eq=False)
class Uncertainty:
    """What is known of an estimate's sampling error.

    Flattened, the coefficients run term by term, with a term's quantiles side by side.
    """

    estimate: Array  # terms by quantiles
    covariance: Covariance
    support: Support | None  # None where the errors are taken to have one law
    noise: Array  # the rounding error in the estimate, by term as a column
    description: str
    _: KW_ONLY
    clusters: str = ""  # a short label for them, such as "state (50)"
    classical: Classical | None = None
    failed: int = 0  # draws that no solver could certify
    reps: int = 0  # draws that were asked for
    by_term: bool = True  # whether the estimate's rows are the model's terms
    linear: bool = True  # whether G clusters can move it in only G directions, over all quantiles

    @cached_property
    def coefficients(self) -> Margins:
        """Every coefficient, flattened."""
        K, (effective, lone) = self.estimate.shape[1], self._each_term
        if self.classical:
            effective = self.classical.by_term + 1
        each = ClusterCount(effective.repeat(K), lone.repeat(K))
        return self._margins(self.estimate.ravel(), self.covariance, each, self._noise)

    def contrasts(self, R: sparse.csr_array) -> Margins:
        """R b. R has a column for each flattened coefficient, and stores no zeros."""
        value = R @ self.estimate.ravel()
        return self._margins(value, self.covariance.linear(R), self._count(R), self._noise_in(R))

    def function(self, function: Callable[[Array], Any], by_quantile: bool = False) -> Margins:
        """Any smooth function from coefficients, terms by quantiles, to one number or several.

        It is applied to every draw, or after a formula goes through the delta method. If it
        works ``by_quantile``, each of its results has the quantiles side by side.
        """

        def flat(b: Array) -> Array:
            with np.errstate(all="ignore"):
                return np.array(function(b.reshape(self.estimate.shape).copy()), float).ravel()

        b = self.estimate.ravel()
        steps = np.fmax(1e-4 * np.sqrt(self.covariance.variances), self._noise)
        J = _jacobian(flat, b, steps, self.estimate.shape[1] if by_quantile else 1)
        covariance = self.covariance.through(flat, J)
        return self._margins(flat(b), covariance, self._count(J), self._noise_in(J))

    @property
    def ways(self) -> tuple[Clusters, ...]:
        """The one or two clusterings of the rows, or none."""
        return self.support.clusterings if self.support else ()

    @cached_property
    def _noise(self) -> Array:
        return (self.noise + np.zeros(self.estimate.shape)).ravel()

    def _noise_in(self, R: sparse.csr_array) -> Array:
        """|R| times the coefficients' rounding errors."""
        return np.bincount(entry_rows(R), np.abs(R.data) * self._noise[R.indices], R.shape[0])

    @property
    def _each_term(self) -> ClusterCount:
        if self.support and self.by_term:
            return self.support.terms
        return self._overall(len(self.estimate))

    def _overall(self, size: int) -> ClusterCount:
        if self.support is None:
            return ClusterCount(np.full(size, np.inf), np.full(size, "", object))
        return ClusterCount(*(part.repeat(size) for part in self.support.overall()))

    def _count(self, R: sparse.csr_array) -> ClusterCount:
        """A combination cannot be better founded than a term in it that one cluster identifies."""
        p, K = self.estimate.shape
        effective, lone = np.empty(R.shape[0]), np.empty(R.shape[0], object)
        each = self._each_term
        for i, (start, end) in enumerate(itertools.pairwise(R.indptr.tolist())):
            terms = sorted({j // K for j in R.indices[start:end].tolist()})
            weak = [j for j in terms if each.lone[j]]
            if weak or len(terms) == 1:
                count, at = each, (weak or terms)[0]
            elif self.support and self.by_term and terms:
                weights = np.bincount(R.indices[start:end], R.data[start:end], p * K)
                count, at = self.support.contrast(weights.reshape(p, K)), 0
            else:
                count, at = self._overall(1), 0
            effective[i], lone[i] = count.effective[at], count.lone[at]
            if self.classical:
                effective[i] = self.classical.by_term[terms].min(initial=np.inf) + 1
        return ClusterCount(effective, lone)

    def _margins(
        self, value: Array, covariance: Covariance, count: ClusterCount, noise: Array
    ) -> Margins:
        reasons = np.full(len(value), "", object)  # of several, the last is the one to give
        reasons[np.isnan(covariance.variances)] = NO_FORMULA
        reasons[covariance.stuck(noise)] = STUCK
        reasons[covariance.counts < 2] = FEW_DRAWS
        lone = count.lone != ""
        reasons[lone] = [LONE.format(name) for name in count.lone[lone]]
        reasons[~np.isfinite(value)] = UNIDENTIFIED
        df = combined(count.effective, covariance.counts)
        return Margins(value, covariance, np.where(reasons == "", df, np.nan), reasons)


def entry_rows(R: sparse.csr_array) -> Array:
    """The row of each stored entry."""
    return np.arange(R.shape[0]).repeat(R.indptr[1:] - R.indptr[:-1])


def _jacobian(
    function: Callable[[Array], Array], b: Array, steps: Array, K: int
) -> sparse.csr_array:
    """By central differences. A coefficient that is NaN, or that is not used, gets zeros.

    Of each K coefficients in a row, the k-th bears only on the k-th of each K results. So K can
    move at once.
    """
    changes = []
    for run in range(len(b) // K):
        move = steps * (np.arange(len(b)) // K == run)
        changes.append(function(b + move) - function(b - move))
    change = np.column_stack(changes)
    results, runs = np.nonzero(np.isfinite(change) & (change != 0))
    moved = runs * K + results % K
    slopes = change[results, runs] / (2 * steps[moved])
    return sparse.csr_array((slopes, (results, moved)), (len(change), len(b)))
