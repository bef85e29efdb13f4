"""The effective number of clusters behind an estimate (Carter, Schnepel and Steigerwald 2017).

Least squares would estimate a coefficient, or a contrast of several, by Σ a_j y_j over the rows.
If the errors in a cluster had a correlation of 1/2, cluster g would add γ_g ∝ Σ a_j² + (Σ a_j)² to
its variance. An individual with an effect of its own adds only the first part. Then

    G* = (Σ γ_g)² / Σ γ_g²

Clustered errors measure the variation between clusters, so they miss the noise in an estimate that
rests on one. Our rule calls a cluster dominant, and withholds the standard error, if

- it holds two thirds of Σ γ, or all of a term's nonzero rows; or
- the clusters that dominate a contrast's terms hold, between them, a fifth of the contrast's Σ γ.

Blocks of periods have fixed-b critical values (Kiefer and Vogelsang 2005). By our own rule, b is a
block's length over the effective number of periods.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import special

from pqr_cvx.arrays import Array, dense, times_rows
from pqr_cvx.data.scaling import sums_of_squares
from pqr_cvx.inference.clusters import Clusters
from pqr_cvx.inference.covariance import term_batches, unit_vectors
from pqr_cvx.least_squares import collinearity
from pqr_cvx.least_squares.within import WithinRegression
from pqr_cvx.model.blocks import EFFECTS, PARAMS
from pqr_cvx.model.program import Program
from pqr_cvx.tolerances import SINGULAR, TINY

DOMINANT_SHARE = 2 / 3 - SINGULAR  # one treated cluster holds this much even beside two controls
MISSED_SHARE = 1 / 5  # an error that misses this much of the variance makes a 5% test an 8% one
# Kiefer and Vogelsang's two-sided 5% critical value for the Bartlett kernel, as a cubic in b.
FIXED_B = np.polynomial.Polynomial([1.96, 2.9694, 0.4160, -0.5324])
NONE = -1  # in place of a dominant cluster's number


class ClusterCount(NamedTuple):
    """For each of some estimates, G*, and ``Clusters.unit`` if a cluster is dominant, else ""."""

    effective: Array
    dominant: Array


@dataclass(frozen=True, eq=False)
class EffectiveClusters:
    """G* for a model's terms and their contrasts. Of two clusterings, the smaller G* counts."""

    program: Program
    clusterings: tuple[Clusters, ...]

    @property
    def nominal(self) -> int:
        """G, the number of clusters as counted."""
        return min(clusters.count for clusters in self.clusterings)

    @cached_property
    def terms(self) -> ClusterCount:
        """For each term's coefficient."""
        effective, dominant = self._by_term
        return self._combined(effective, dominant != NONE)

    def contrast(self, weights: Array) -> ClusterCount:
        """For one linear combination of the coefficients, with ``weights`` by term and quantile."""
        terms = np.flatnonzero(weights.any(axis=1))
        if len(terms) == 1:
            return ClusterCount(self.terms.effective[terms], self.terms.dominant[terms])
        return self._of_sum(self._linear_weights(weights[:, weights.any(axis=0)]), terms)

    def overall(self) -> ClusterCount:
        """For a statistic to which every row contributes alike, as to a mean."""
        return self._of_sum(self.program.panel.weights[:, None], terms=np.zeros(0, int))

    @cached_property
    def _by_term(self) -> tuple[Array, Array]:
        """G*, and the number of the dominant cluster, each by clustering and term."""
        panel, p = self.program.panel, len(self.program.panel.terms)
        effective = np.empty((len(self.clusterings), p))
        dominant = np.array([self._sole_clusters(clusters) for clusters in self._independent])
        for terms in term_batches(p, len(panel.y)):
            a = self._linear_weights(unit_vectors(terms, p))
            for c, clusters in enumerate(self.clusterings):
                shares, effective[c, terms] = self._shares_and_count(clusters, a)
                found = (shares.max(axis=0) >= DOMINANT_SHARE) & (dominant[c, terms] == NONE)
                dominant[c, terms[found]] = shares[:, found].argmax(axis=0)
        return effective, dominant

    def _sole_clusters(self, clusters: Clusters) -> Array:
        """By term: the number of the cluster that holds all of its nonzero rows, or NONE."""
        panel, X = self.program.panel, self.program.panel.source.X
        sole = np.full(X.shape[1], NONE)
        with_zeros = np.flatnonzero(np.ravel((X != 0).sum(axis=0, dtype=np.int32)) < X.shape[0])
        if len(with_zeros):
            occurs = clusters.sums(X[:, with_zeros][panel.rows] != 0) != 0  # clusters by terms
            once = np.flatnonzero(np.ravel(occurs.sum(axis=0)) == 1)
            sole[with_zeros[once]] = np.arange(clusters.count) @ occurs[:, once]
        return sole

    def _of_sum(self, a: Array, terms: Array) -> ClusterCount:
        """For one estimate that involves these terms. ``a`` has a column for each quantile."""
        effective, dominated = [], []
        for c, clusters in enumerate(self.clusterings):
            shares, count = self._shares_and_count(clusters, a, summed=True)
            behind_terms = np.setdiff1d(self._by_term[1][c, terms], NONE)
            missed = shares[behind_terms].sum()
            effective.append(count)
            dominated.append([shares.max() >= DOMINANT_SHARE or missed >= MISSED_SHARE])
        return self._combined(np.array(effective), np.array(dominated))

    def _combined(self, effective: Array, dominated: Array) -> ClusterCount:
        """One count from those of each clustering, which are the rows of both arguments."""
        units = np.full(effective.shape[1], "", object)
        for clusters, where in zip(self._independent, dominated, strict=True):
            units[where] = clusters.unit
        return ClusterCount(effective.min(axis=0), units)

    @property
    def _independent(self) -> list[Clusters]:
        return [clusters.independent for clusters in self.clusterings]

    def _shares_and_count(
        self, clusters: Clusters, a: Array, summed: bool = False
    ) -> tuple[Array, Array]:
        """γ_g / Σ γ by independent unit, and G*: for each column of a, or for their sum."""

        def shares_of(units: Clusters) -> Array:
            gamma = units.sums(a**2) + self._cluster_sums(units, a) ** 2
            gamma = gamma.sum(axis=1, keepdims=True) if summed else gamma
            return gamma / np.maximum(gamma.sum(axis=0), TINY)

        shares = shares_of(clusters)
        effective = 1 / np.maximum(sums_of_squares(shares), TINY)
        if clusters.block == 1:
            return shares, effective
        # G* - 1 is then the df of the t distribution that has the fixed-b critical value.
        critical = FIXED_B(np.minimum(clusters.block / effective, 1))
        return shares_of(clusters.independent), 1 + special.stdtridf(0.975, critical)

    def _cluster_sums(self, clusters: Clusters, a: Array) -> Array:
        """Σ a_j, which multiplies a cluster's common error. An individual's effect absorbs that."""
        if clusters in self._individuals_with_effects:
            return np.zeros_like(a, shape=(clusters.count, a.shape[1]))
        return clusters.sums(a)

    @cached_property
    def _individuals_with_effects(self) -> list[Clusters]:
        """The clusterings that are by individual, in a model with individual effects."""
        panel = self.program.panel
        if EFFECTS not in self.program.layout.shapes:
            return []
        ways = self._independent
        return [c for c in ways if c.count == panel.n_entities and c.contain(panel.entity)]

    def _linear_weights(self, contrasts: Array) -> Array:
        """The a_j by row, for each column of weights on the terms."""
        regression, collinear = self._regression, self._collinear
        if contrasts[~collinear].any():
            a = regression.row_weights(contrasts * ~collinear[:, None])
        else:
            a = np.zeros((len(regression.weights), contrasts.shape[1]))
        if len(terms := np.flatnonzero(collinear & contrasts.any(axis=1))):
            a += self._marginal_weights(terms) @ contrasts[terms]
        return times_rows(regression.weights, a)

    def _marginal_weights(self, terms: Array) -> Array:
        """x̃ / Σ w x̃² for each of these collinear terms, as in a regression on it alone.

        x̃ is x less its fit on the free effects. If that leaves nothing, it is x less its mean.
        """
        panel, w = self.program.panel, self._regression.weights
        X = dense(panel.source.X[:, terms][panel.rows])
        centred = X - w @ X / w.sum()
        for residuals in (centred, self._regression.absorber.residuals(centred)):
            X = np.where(w @ residuals**2 > SINGULAR**2 * (w @ X**2), residuals, X)
        return X / np.maximum(w @ X**2, TINY)

    @cached_property
    def _regression(self) -> WithinRegression:
        return WithinRegression(self.program)

    @cached_property
    def _collinear(self) -> Array:
        """By term: whether least squares could not tell it from the others and the effects."""
        panel = self.program.panel
        if PARAMS in self.program.penalized:  # there may be more terms than rows
            return np.ones(len(panel.terms), bool)
        collinear = collinearity.dependencies(panel, self.program.free).involved.copy()
        collinear[[j for j in self._regression.aliases if j >= panel.source.intercept]] = True
        return collinear
