"""Asymptotic covariances: sandwiches H⁻¹ J H⁻¹ (Huber 1967; Koenker 2005, chapter 3).

Row j has a score s_j, the slope of its loss, and a curvature d_j, which under the check loss is the
error's density. With x̃ the regressors less their fit on the free effects,

    H = Σ d_j x̃_j x̃_j'        row j's influence = H⁻¹ x̃_j s_j

A robust or clustered covariance is the cross-product of the clusters' summed influences. A
model-based one puts the scores' known variance in the place of their squares.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pqr_cvx import validation
from pqr_cvx.arrays import Array, times_rows
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import InferenceError
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.fitting.method import Method
from pqr_cvx.inference import error_density
from pqr_cvx.inference.clusters import Cluster, Clusters, by_row, clusterings
from pqr_cvx.inference.covariance import (
    Covariance,
    Explicit,
    Factored,
    TwoWay,
    psd_root,
    unit_vectors,
)
from pqr_cvx.inference.effective_clusters import EffectiveClusters
from pqr_cvx.inference.intervals import ResidualDf, Uncertainty, rounding_error
from pqr_cvx.least_squares.within import WithinRegression
from pqr_cvx.model.blocks import EFFECTS
from pqr_cvx.model.program import Program
from pqr_cvx.tolerances import SINGULAR, TINY

ROWS_BEYOND = 10  # that a block's average level needs beyond the quantile, for the theory to hold
DENSITY_FLOOR = 1e-6  # of the mean density, so that each individual has a density-weighted mean

Influence = Callable[[int, Array], Array]  # influence(k, terms) is rows by terms, at quantile k


def asymptotic(
    method: Method,
    panel: Panel,
    estimate: Estimate,
    kind: str | None = None,
    cluster: Cluster = None,
    independent: bool = False,
) -> Uncertainty:
    """The asymptotic covariance that suits this fit, or an error that says why none does."""
    program, request = method.program(panel), _Request(kind, cluster, independent)
    if program.active or program.constraints:
        raise _refusal("A penalized or constrained fit has no usable formula.")
    if (influence := method.influence(panel, estimate)) is not None:
        return _from_influence(program, estimate, request, influence, method.small_sample)
    if not method.solves_one_program:
        raise _refusal(f"No formula covers all of the steps of this fit ({method.spec.name}).")
    if np.isnan(estimate.reported).any():
        raise _refusal("No formula covers a fit with unidentified terms.")
    if len(program.loss.weights) > 1 and any(block.shared for block in program.free):
        raise _refusal("No formula covers effects that several quantiles share.")
    if not program.loss.estimates_quantiles:
        return _smooth_loss(program, estimate, request)
    require_density(program, estimate)
    if program.has_free_effects:
        return _fixed_effects_quantile(program, estimate, request)
    return _pooled_quantiles(program, estimate, request)


def _refusal(reason: str) -> InferenceError:
    return InferenceError(f"{reason} Use fit.bootstrap().")


@dataclass(frozen=True)
class _Request:
    """The arguments of ``Result.asymptotic``."""

    kind: str | None
    cluster: Cluster
    independent: bool

    def resolve(self, panel: Panel, kinds: list[str]) -> tuple[str, tuple[Clusters, ...]]:
        """The kind and its clusterings. The default is "cluster" in a panel, else ``kinds[0]``."""
        repeated = panel.sizes.max() > 1
        clustered = self.cluster is not None or (repeated and not self.independent)
        kind = self.kind or ("cluster" if clustered else kinds[0])
        validation.choice("kind", kind, [*kinds, "cluster"])
        if (self.cluster and kind != "cluster") or (self.independent and kind == "cluster"):
            raise InferenceError(
                'cluster= goes with kind="cluster", and independent=True does not.'
            )
        if kind != "cluster":
            return kind, (by_row(panel),)
        if self.cluster is None and not repeated:
            raise InferenceError("Name the clusters with cluster=, or give the model entity=.")
        return kind, clusterings(panel, self.cluster)


# The scores and curvatures of each kind of fit.


def _from_influence(
    program: Program, estimate: Estimate, request: _Request, influence: Array, small_sample: bool
) -> Uncertainty:
    """For an estimator that states its own influence function."""
    expected = (len(program.panel.y), *estimate.params.shape)
    if np.shape(influence) != expected:
        raise InferenceError(f"influence() must have shape {expected}: rows, terms and quantiles.")
    kind, ways = request.resolve(program.panel, ["robust"])
    factor = _small_sample_factor(program, kind, ways) if small_sample else 1.0
    return _clustered(program, estimate, partial(_columns, influence), kind, ways, factor)


def _columns(influence: Array, k: int, terms: Array) -> Array:
    return influence[:, terms, k]


def _smooth_loss(program: Program, estimate: Estimate, request: _Request) -> Uncertainty:
    """The M-estimator's sandwich, from the loss's two derivatives. Least squares is one case."""
    panel, pieces = program.panel, program.loss.pieces
    if pieces is None or ((pieces.kappa == 0) & (pieces.lo < pieces.hi)).any():
        raise _refusal(
            "Formulas cover the check loss, and piecewise quadratic losses without a kink. "
            f"{program.loss!r} is neither."
        )
    r, w = estimate.residuals(panel), panel.weights[:, None]
    scores, curvature, kinds = pieces.slope(r), pieces.curvature(r), ["robust"]
    if r.shape[1] == 1 and not np.ptp(curvature):  # least squares, whose curvature cancels
        scores, curvature = scores / curvature[0], np.ones(1)
        kinds = ["robust", "iid"] if np.ptp(w) else ["iid", "robust"]
    kind, ways = request.resolve(panel, kinds)
    if kind == "iid":
        variance = scores.T @ scores / _residual_df(program)
        influence = _Influence.of(program, w * curvature, w, with_intercept=True)
        return _model_based(program, estimate, influence, variance, kind)
    influence = _Influence.of(program, w * curvature, w * scores)
    factor = _small_sample_factor(program, kind, ways)
    return _clustered(program, estimate, influence, kind, ways, factor)


def _pooled_quantiles(program: Program, estimate: Estimate, request: _Request) -> Uncertainty:
    """Koenker (2005, sections 3.2 to 3.4), or with clusters Parente and Santos Silva (2016)."""
    panel, taus, zero = program.panel, program.loss.quantiles, estimate.tolerance
    r, w = estimate.residuals(panel), (panel.weights / panel.weights.mean())[:, None]
    kind, ways = request.resolve(panel, ["nid", "iid", "kernel"])
    density = np.empty(r.shape)
    for k, tau in enumerate(taus):
        if kind == "iid":
            density[:, k] = error_density.siddiqui(panel, r[:, k], tau, _unknowns(program), zero)
        elif kind == "nid":
            density[:, k] = error_density.hendricks_koenker(program, tau, zero)
        elif kind == "kernel":
            density[:, k] = w[:, 0] * error_density.powell(w[:, 0] * r[:, k], tau)
        else:
            density[:, k] = error_density.powell(r[:, k], tau, error_density.NARROW)
    if kind == "cluster":
        scores = taus - 0.5 + 0.5 * np.sign(r) * (np.abs(r) > zero)  # τ - 1{r < 0}, or τ - ½ at 0
        G = min(clusters.count for clusters in ways)
        influence = _Influence.of(program, w * density, w * scores)
        return _clustered(program, estimate, influence, kind, ways, G / (G - 1))
    score_covariance = np.minimum.outer(taus, taus) - np.outer(taus, taus)
    influence = _Influence.of(program, w * density, np.broadcast_to(w, r.shape))
    return _model_based(program, estimate, influence, score_covariance, kind)


def _fixed_effects_quantile(program: Program, estimate: Estimate, request: _Request) -> Uncertainty:
    """Kato, Galvao and Montes-Rojas (2012), with our own corrections of H and J for small T."""
    panel, (tau, *others) = program.panel, program.loss.quantiles
    asked = request.independent and request.kind in (None, "kernel") and request.cluster is None
    if others or not asked:
        raise _refusal(
            "With fixed effects, the only formula is a kernel sandwich, "
            "asymptotic(independent=True). It needs one quantile, and errors that are "
            "independent over time."
        )
    T, w = panel.sizes, panel.weights
    if (w != w[panel.starts[:-1]][panel.entity]).any():
        raise _refusal("With fixed effects, the formula needs one weight for each individual.")
    density = w * error_density.leave_one_out(panel, estimate.residuals(panel)[:, 0], tau)
    density += DENSITY_FLOOR * w * density.mean() / w.mean()

    # Centring x on its density-weighted mean removes this share of its variance from H.
    leverage = panel.sums(density**2) / np.maximum(panel.sums(density) ** 2, TINY)
    leverage = np.minimum(leverage, 1 - SINGULAR)
    curvature = density / (1 - leverage)[panel.entity]

    # An individual's scores sum to zero, which fixes the sum of their squares.
    fraction = T * tau % 1
    squares = (T * tau * (1 - tau) - fraction * (1 - fraction)).clip(0)
    score_sd = np.sqrt(squares / np.maximum(T - 2 + T * leverage, 1))

    influence = _Influence.of(program, curvature[:, None], (w * score_sd[panel.entity])[:, None])
    kind = "kernel, for independent errors"
    uncertainty = _model_based(program, estimate, influence, np.ones((1, 1)), kind)
    return replace(uncertainty, residual_df=None)  # the effective number of rows counts instead


def require_density(program: Program, estimate: Estimate) -> None:
    """Refuse what the theory leaves out: blocks of small levels, and outcomes with many ties."""
    panel, taus, N = program.panel, program.loss.quantiles, len(program.panel.y)
    for block in program.free:
        if block.name != EFFECTS and N / block.size * min(*taus, *(1 - taus)) < ROWS_BEYOND:
            raise _refusal(f"The levels of {block.name} have too few rows for a formula.")
    # A fit passes through one row for each unknown. Many more than that are ties.
    exact = (np.abs(estimate.residuals(panel)) <= estimate.tolerance).sum(axis=0)
    excess = exact - _unknowns(program)
    tied = excess > np.maximum(len(panel.terms), np.sqrt(N * taus * (1 - taus)))
    if tied.any():
        raise _refusal(
            f"At τ = {taus[tied][0]:g}, the fit passes through {excess[tied][0]:,} more rows than "
            "it has unknowns. Outcomes so tied have no density, which formulas need."
        )


# From scores and curvatures to a covariance.


@dataclass(frozen=True, eq=False)
class _Influence:
    """H_k⁻¹ x̃_j s_jk for row j at quantile k, computed for a few terms at a time."""

    breads: list[WithinRegression]  # by quantile
    scores: Array  # by row and quantile
    uncovered: list[int]  # the terms that only hold the mean of a block of effects. They get NaN

    @classmethod
    def of(
        cls, program: Program, curvature: Array, scores: Array, with_intercept: bool = False
    ) -> "_Influence":
        """``with_intercept`` covers the intercept beside free effects, as least squares can."""
        if np.isfinite(curvature).all():
            breads = [WithinRegression(program, column) for column in curvature.T]
            aliases = breads[0].aliases
            if all(bread.rank >= len(program.panel.terms) - len(aliases) for bread in breads):
                covered = with_intercept and program.panel.source.intercept and aliases == [0]
                return cls(breads, scores, [] if covered else aliases)
        raise _refusal(
            "The density at a fitted quantile cannot be estimated: too few rows lie near it, or "
            "too many are tied."
        )

    def __call__(self, k: int, terms: Array) -> Array:
        bread = self.breads[k]
        influence = bread.row_weights(unit_vectors(terms, len(bread.panel.terms)))
        influence *= self.scores[:, k, None]
        influence[:, np.isin(terms, self.uncovered)] = np.nan
        return influence


def _clustered(
    program: Program,
    estimate: Estimate,
    influence: Influence,
    kind: str,
    ways: tuple[Clusters, ...],
    factor: float,
) -> Uncertainty:
    """``factor`` times the cross-product of the clusters' summed influences."""
    panel, (p, K) = program.panel, estimate.params.shape

    def one_way(clusters: Clusters) -> Covariance:
        sums = partial(_cluster_sums, influence, clusters)
        return Factored(sums, np.full((K, K), factor), p, len(panel.y))

    covariance = one_way(ways[0])
    if len(ways) == 2:
        covariance = TwoWay(covariance, one_way(ways[1]), one_way(ways[0].intersection(ways[1])))
    label, described = "", kind
    if kind == "cluster":
        label = " and ".join(clusters.label for clusters in ways)
        described = " and ".join(f"{c.count:,} clusters of {c.name}" for c in ways)
    return Uncertainty(
        estimate.reported,
        covariance,
        EffectiveClusters(program, ways),
        rounding_error(panel, estimate.tolerance),
        f"asymptotic, {described}",
        clusters=label,
    )


def _cluster_sums(influence: Influence, clusters: Clusters, k: int, terms: Array) -> Array:
    return clusters.sums(influence(k, terms))


def _model_based(
    program: Program, estimate: Estimate, influence: _Influence, across: Array, kind: str
) -> Uncertainty:
    """For independent rows, whose scores are ``influence.scores`` times a random vector.

    That vector has an entry for each quantile, and the covariance ``across``.
    """
    panel, (p, K) = program.panel, estimate.params.shape
    df = np.full(p, float(_residual_df(program)))
    if kind == "nid":
        df = np.minimum(df, error_density.hendricks_koenker_df(panel, program.loss.quantiles))
    return Uncertainty(
        estimate.reported,
        _model_based_covariance(program, influence, across),
        None if kind == "iid" else EffectiveClusters(program, (by_row(panel),)),
        rounding_error(panel, estimate.tolerance),
        f"asymptotic, {kind}",
        residual_df=ResidualDf(df, len(panel.y) * K),
    )


def _model_based_covariance(program: Program, influence: _Influence, across: Array) -> Covariance:
    """The cross-product of the influences, without their N rows wherever that is possible."""
    panel, p = program.panel, len(program.panel.terms)
    bread, s = influence.breads[0], influence.scores[:, 0]
    if len(across) == 1 and not np.ptp(s) and not np.ptp(bread.weights):  # J is a multiple of H
        matrix = across * s[0] ** 2 / bread.weights[0] * bread.inverse_gram()
        matrix[influence.uncovered] = matrix[:, influence.uncovered] = np.nan
        return Explicit(matrix)
    if program.free or not isinstance(panel.design, np.ndarray):
        return Factored(influence, across, p, len(panel.y))
    weighted = times_rows(s, panel.design)  # with no effects to sweep out, all quantiles share J
    root = psd_root(weighted.T @ weighted).T
    return Factored(partial(_root_times_bread, root, influence.breads), across, p, p)


def _root_times_bread(root: Array, breads: list[WithinRegression], k: int, terms: Array) -> Array:
    """Some columns of J^½ H_k⁻¹."""
    return root @ breads[k].solve(unit_vectors(terms, root.shape[1]))


def _unknowns(program: Program, ways: tuple[Clusters, ...] = ()) -> int:
    """The number of terms and free effects, leaving out the blocks nested in these clusterings."""
    counted = [b for b in program.free if not any(c.contain(b.design.codes) for c in ways)]
    levels = sum(
        int((block.sums_of_squares > 0).sum()) - (block.alias is not None) for block in counted
    )
    return len(program.panel.terms) + levels


def _residual_df(program: Program, ways: tuple[Clusters, ...] = ()) -> int:
    df = len(program.panel.y) - _unknowns(program, ways)
    if df < 1:
        raise InferenceError("The fit leaves no degrees of freedom for standard errors.")
    return df


def _small_sample_factor(program: Program, kind: str, ways: tuple[Clusters, ...]) -> float:
    """G / (G - 1) × (N - 1) / (N - K), as in fixest and Stata."""
    G, N = min(clusters.count for clusters in ways), len(program.panel.y)
    return G / (G - 1) * (N - 1) / _residual_df(program, ways if kind == "cluster" else ())
