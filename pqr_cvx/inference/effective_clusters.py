"""How many clusters really identify a coefficient (Carter, Schnepel and Steigerwald 2017).

Least squares would estimate it by Σ a_j y_j. If the errors in a cluster had a correlation of 1/2,
cluster g would add γ_g ∝ Σ a_j² + (Σ a_j)² to its variance. An individual with an effect of
its own adds only the first part. The effective number of clusters is

    G* = (Σ γ_g)² / Σ γ_g²
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pqr_cvx.arrays import Array, times_rows
from pqr_cvx.data.matrices import sums_of_squares
from pqr_cvx.inference.clusters import Clusters
from pqr_cvx.inference.projection import Projection, chunks, picking
from pqr_cvx.least_squares import collinearity
from pqr_cvx.model.blocks import EFFECTS, PARAMS
from pqr_cvx.model.program import Program

# One treated cluster holds at least this share of Σ γ, however few the others are.
LONE_SHARE = 2 / 3 - 1e-9


class ClusterCount(NamedTuple):
    """For each quantity: G*, and the kind of cluster of which one alone identifies it, or ""."""

    effective: Array
    lone: Array


@dataclass(frozen=True, eq=False)
class Support:
    """The clusters behind a model's terms. With two clusterings, the poorer one counts."""

    program: Program
    clusterings: tuple[Clusters, ...]

    @property
    def clusters(self) -> int:
        return min(clusters.independent.count for clusters in self.clusterings)

    @cached_property
    def terms(self) -> ClusterCount:
        panel = self.program.panel
        p = len(panel.terms)
        parts = [self._count(self._rows(picking(at, p))) for at in chunks(p, len(panel.y))]
        effective, lone = map(np.concatenate, zip(*parts, strict=True))
        X = panel.source.X
        zeros = len(panel.source.positions) - np.ravel((X != 0).sum(axis=0, dtype=np.int32))
        if len(partly := np.flatnonzero(zeros)):
            used = X[:, partly][panel.rows] != 0
            for clusters in (c.independent for c in self.clusterings):
                homes = np.ravel((clusters.sums(used) != 0).sum(axis=0))
                lone[partly[homes == 1]] = clusters.unit
        return ClusterCount(effective, lone)

    def overall(self) -> ClusterCount:
        """For a statistic to which every row contributes alike."""
        return self._count(self.program.panel.weights[:, None])

    def contrast(self, weights: Array) -> ClusterCount:
        """For one combination of coefficients, with ``weights`` by term and quantile."""
        return self._count(self._rows(weights[:, weights.any(axis=0)]), together=True)

    def joint(self, directions: Array) -> tuple[float, int]:
        """G* for several combinations of terms at once, and how many of them are independent.

        With Γ_g the matrix form of γ_g, scaled to sum to I, the q by q covariance is as noisy as
        one from q (q + 1) / Σ_g [ tr(Γ_g²) + tr(Γ_g)² ] equal clusters. That is Tipton and
        Pustejovsky's (2015) way of matching its total variance.
        """
        rows, least, q = self._rows(directions), np.inf, 1
        rows /= np.maximum(np.sqrt(sums_of_squares(rows)), 1e-300)
        for clusters in (c.independent for c in self.clusterings):
            sums = self._common(clusters, rows)
            sizes, axes = np.linalg.eigh(rows.T @ rows + sums.T @ sums)
            kept = sizes > 1e-10 * sizes[-1]
            whiten, q = axes[:, kept] / np.sqrt(sizes[kept]), int(kept.sum())
            A, S = (whiten.T @ rows.T).T, sums @ whiten
            squares, traces = 0.0, np.zeros(clusters.count)
            for s in range(q):
                # Column s of every Γ_g, from the diagonal down. The part above mirrors it.
                column = clusters.sums(A[:, s:] * A[:, s, None]) + S[:, s:] * S[:, s, None]
                squares += 2 * (column**2).sum() - column[:, 0] @ column[:, 0]
                traces += column[:, 0]
            least = min(least, q * (q + 1) / float(squares + traces @ traces))
        return least, q

    def _count(self, rows: Array, together: bool = False) -> ClusterCount:
        width = 1 if together else rows.shape[1]
        effective, lone = np.full(width, np.inf), np.full(width, "", object)
        for clusters in (c.independent for c in self.clusterings):
            gamma = clusters.sums(rows**2)
            gamma += self._common(clusters, rows) ** 2
            gamma = gamma.sum(axis=1, keepdims=True) if together else gamma
            gamma /= np.maximum(gamma.sum(axis=0), 1e-300)  # each cluster's share
            effective = np.minimum(effective, 1 / np.maximum(sums_of_squares(gamma), 1e-300))
            lone[gamma.max(axis=0) >= LONE_SHARE] = clusters.unit
        return ClusterCount(effective, lone)

    def _common(self, clusters: Clusters, rows: Array) -> Array:
        """Σ a_j, which multiplies the part of the errors that a cluster's rows share."""
        if clusters in self._with_own_effects:
            return np.zeros_like(rows, shape=(clusters.count, rows.shape[1]))
        return clusters.sums(rows)

    @cached_property
    def _with_own_effects(self) -> list[Clusters]:
        """The clusterings that are the individuals, if those have effects."""
        panel = self.program.panel
        if EFFECTS not in self.program.layout.shapes:
            return []
        ways = (clusters.independent for clusters in self.clusterings)
        return [c for c in ways if c.count == panel.n_entities and c.contain(panel.entity)]

    def _rows(self, contrasts: Array) -> Array:
        """The a_j of each column of weights on terms."""
        projection, apart = self._projection, self._apart
        if contrasts[~apart].any():
            rows = projection.rows(contrasts * ~apart[:, None])
        else:
            rows = np.zeros((len(projection.weights), contrasts.shape[1]))
        if len(terms := np.flatnonzero(apart & contrasts.any(axis=1))):
            rows += projection.alone(terms) @ contrasts[terms]
        return times_rows(projection.weights, rows)

    @cached_property
    def _projection(self) -> Projection:
        return Projection(self.program)

    @cached_property
    def _apart(self) -> Array:
        """By term: whether least squares could not tell it from the others and the effects."""
        panel = self.program.panel
        if PARAMS in self.program.penalized:
            return np.ones(len(panel.terms), bool)
        apart = collinearity.relations(panel, self.program.free).involved
        apart[[j for j in self._projection.anchors if j >= panel.source.intercept]] = True
        return apart
