"""Sandwiches H⁻¹ J H⁻¹, from each row's curvature and score."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from pqr_cvx.arrays import Array, times_rows
from pqr_cvx.errors import InferenceError
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.inference import clusters as clustering
from pqr_cvx.inference import sparsity
from pqr_cvx.inference.clusters import Clusters
from pqr_cvx.inference.covariances import Covariance, Explicit, Sandwich, TwoWay
from pqr_cvx.inference.effective_clusters import Support
from pqr_cvx.inference.projection import Projection, picking
from pqr_cvx.inference.uncertainty import Classical, Uncertainty, rounding
from pqr_cvx.model.program import Program

USE_BOOTSTRAP = "Use fit.bootstrap()."

# From a quantile's place and some terms, to rows by terms.
Influence = Callable[[int, Array], Array]


@dataclass(frozen=True, eq=False)
class Scores:
    """Row j's influence at quantile k: its score s_jk times H_k⁻¹ x̃_j."""

    breads: list[Projection]
    scores: Array
    uncovered: list[int]  # the terms whose level is a matter of how the effects are centred

    def __call__(self, k: int, terms: Array) -> Array:
        bread = self.breads[k]
        rows = bread.rows(picking(terms, len(bread.panel.terms)))
        rows *= self.scores[:, k, None]
        for term in self.uncovered:
            rows[:, terms == term] = np.nan
        return rows


def influence_from(
    program: Program, curvature: Array, scores: Array, level: bool = False
) -> Scores:
    """With H_k = Σ_j curvature_jk x̃_j x̃_j'. ``level`` keeps an intercept beside effects."""
    if np.isfinite(curvature).all():
        breads = [Projection(program, column) for column in curvature.T]
        anchors = breads[0].anchors
        if all(b.rank >= len(program.panel.terms) - len(anchors) for b in breads):
            only_intercept = program.panel.source.intercept and anchors == [0]
            return Scores(breads, scores, [] if level and only_intercept else anchors)
    raise InferenceError(
        "The density at a fitted quantile cannot be estimated: too few rows lie near it, or "
        f"too many are tied. {USE_BOOTSTRAP}"
    )


def clustered(
    program: Program,
    estimate: Estimate,
    influence: Influence,
    kind: str,
    ways: tuple[Clusters, ...],
    factor: float,
) -> Uncertainty:
    """J from each cluster's summed influence."""
    panel, (p, K) = program.panel, estimate.params.shape

    def by(clusters: Clusters) -> Covariance:
        sums = partial(_sums, influence, clusters)
        return Sandwich(sums, np.full((K, K), factor), p, len(panel.y))

    covariance = by(ways[0])
    if len(ways) == 2:
        covariance = TwoWay(covariance, by(ways[1]), by(ways[0].crossed(ways[1])))
    label, named = "", kind
    if kind == "cluster":
        label = " and ".join(clusters.label for clusters in ways)
        named = " and ".join(f"{c.count:,} clusters of {c.name}" for c in ways)
    noise, support = rounding(panel, estimate.tolerance), Support(program, ways)
    return Uncertainty(
        estimate.reported, covariance, support, noise, f"asymptotic, {named}", clusters=label
    )


def _sums(influence: Influence, clusters: Clusters, k: int, terms: Array) -> Array:
    return clusters.sums(influence(k, terms))


def modelled(
    program: Program, estimate: Estimate, scores: Scores, across: Array, kind: str
) -> Uncertainty:
    """J from a model of independent rows, whose scores have the covariance ``across`` quantiles."""
    panel, (p, K) = program.panel, estimate.params.shape
    covariance = _modelled_covariance(program, scores, across)
    support = None if kind == "iid" else Support(program, (clustering.rows(panel),))
    df = np.full(p, float(residual_df(program)))
    if kind == "nid":
        df = np.minimum(df, sparsity.local_df(panel, program.loss.quantiles))
    noise, classical = rounding(panel, estimate.tolerance), Classical(df, len(panel.y) * K)
    return Uncertainty(
        estimate.reported, covariance, support, noise, f"asymptotic, {kind}", classical=classical
    )


def _modelled_covariance(program: Program, scores: Scores, across: Array) -> Covariance:
    """In the smallest form that holds it."""
    panel, p = program.panel, len(program.panel.terms)
    bread, s = scores.breads[0], scores.scores[:, 0]
    if len(across) == 1 and not np.ptp(s) and not np.ptp(bread.weights):  # J is a multiple of H
        cov = across * s[0] ** 2 / bread.weights[0] * bread.inverse()
        cov[scores.uncovered] = cov[:, scores.uncovered] = np.nan
        return Explicit(cov)
    if program.free or not isinstance(panel.design, np.ndarray):
        return Sandwich(scores, across, p, len(panel.y))
    weighted = times_rows(s, panel.design)
    sizes, axes = np.linalg.eigh(weighted.T @ weighted)
    root = (axes * np.sqrt(np.maximum(sizes, 0))).T
    return Sandwich(partial(_condensed, root, scores.breads), across, p, p)


def _condensed(root: Array, breads: list[Projection], k: int, terms: Array) -> Array:
    """p rows with the same cross-products as the N rows of influence."""
    return root @ breads[k].solve(picking(terms, root.shape[1]))


def unknowns(program: Program, ways: tuple[Clusters, ...] = ()) -> int:
    """The terms, and the levels of each block that does not lie within the clusters."""
    counted = [b for b in program.free if not any(c.contain(b.design.codes) for c in ways)]
    levels = sum(int((block.mass > 0).sum()) - (block.anchor is not None) for block in counted)
    return len(program.panel.terms) + levels


def residual_df(program: Program, ways: tuple[Clusters, ...] = ()) -> int:
    df = len(program.panel.y) - unknowns(program, ways)
    if df < 1:
        raise InferenceError("The fit leaves no degrees of freedom for standard errors.")
    return df


def small_sample_factor(program: Program, ways: tuple[Clusters, ...], kind: str) -> float:
    """G / (G - 1) times (N - 1) / (N - K), as in fixest and Stata."""
    G, N = min(clusters.count for clusters in ways), len(program.panel.y)
    return G / (G - 1) * (N - 1) / residual_df(program, ways if kind == "cluster" else ())
