"""Standard errors from formulas. Each is a sandwich H⁻¹ J H⁻¹, or is refused where it is wrong."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pqr_cvx import arguments
from pqr_cvx.arrays import Array
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import InferenceError
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.fitting.method import Method
from pqr_cvx.inference import clusters as clustering
from pqr_cvx.inference import densities
from pqr_cvx.inference.clusters import Cluster, Clusters
from pqr_cvx.inference.projection import Projection, picking
from pqr_cvx.inference.spreads import Sandwich, Spread, TwoWay
from pqr_cvx.inference.support import Support
from pqr_cvx.inference.uncertainty import Classical, Uncertainty, rounding
from pqr_cvx.model.blocks import EFFECTS
from pqr_cvx.model.program import Program

USE_BOOTSTRAP = "Use fit.bootstrap()."
ROWS_BEYOND = 10  # that the levels of a block need past the quantile, on average, to count as large

Influence = Callable[
    [int, Array], Array
]  # from a quantile's place and some terms, to rows by terms


@dataclass(frozen=True)
class Request:
    """The arguments of ``Result.asymptotic``."""

    kind: str | None = None
    cluster: Cluster = None
    independent: bool = False

    def settled(self, panel: Panel, kinds: list[str]) -> tuple[str, tuple[Clusters, ...]]:
        """The kind, and its clusters. The default is the first kind, unless rows are clustered."""
        repeated = panel.sizes.max() > 1
        clustered = self.cluster is not None or (repeated and not self.independent)
        kind = self.kind or ("cluster" if clustered else kinds[0])
        arguments.choice("kind", kind, [*kinds, "cluster"])
        if self.independent if kind == "cluster" else self.cluster is not None:
            raise InferenceError(
                'cluster= goes with kind="cluster", and independent=True does not.'
            )
        if kind != "cluster":
            return kind, (clustering.rows(panel),)
        if self.cluster is None and not repeated:
            raise InferenceError("Name the clusters with cluster=, or give the model entity=.")
        return kind, clustering.stated(panel, self.cluster)


def asymptotic(method: Method, panel: Panel, estimate: Estimate, request: Request) -> Uncertainty:
    """The formula that suits this method, if there is one."""
    program, loss = method.program(panel), method.loss
    if program.active or program.constraints:
        raise InferenceError(
            f"A penalized or constrained fit has no usable formula. {USE_BOOTSTRAP}"
        )
    if (influence := method.influence(panel, estimate)) is not None:
        return from_influence(program, estimate, influence, request, method.small_sample)
    if not method.one_step:
        raise InferenceError(f"No formula covers all of its steps. {USE_BOOTSTRAP}")
    if np.isnan(estimate.reported).any():
        raise InferenceError(f"No formula covers a fit with unidentified terms. {USE_BOOTSTRAP}")
    if len(loss.weights) > 1 and any(block.shared for block in program.free):
        raise InferenceError(
            f"No formula covers effects that several quantiles share. {USE_BOOTSTRAP}"
        )
    if loss.estimates_quantiles:
        return _quantiles(program, estimate, request)
    pieces = loss.pieces
    if pieces is None or ((pieces.kappa == 0) & (pieces.lo < pieces.hi)).any():
        raise InferenceError(
            f"Formulas cover the check loss, and piecewise quadratic losses without a kink. "
            f"{loss!r} is neither. {USE_BOOTSTRAP}"
        )
    return _smooth(program, estimate, request)


def from_influence(
    program: Program, estimate: Estimate, influence: Array, request: Request, small_sample: bool
) -> Uncertainty:
    """Robust or clustered errors from each row's influence, as rows by terms by quantiles."""
    expected = (len(program.panel.y), *estimate.params.shape)
    if np.shape(influence) != expected:
        raise InferenceError(f"influence() must have shape {expected}: rows, terms and quantiles.")
    kind, ways = request.settled(program.panel, ["robust"])
    factor = _small_sample(program, ways, kind) if small_sample else 1.0
    return _clustered(program, estimate, partial(_part, influence), kind, ways, factor)


def _part(influence: Array, k: int, terms: Array) -> Array:
    return influence[:, :, k] if len(terms) == influence.shape[1] else influence[:, terms, k]


@dataclass(frozen=True, eq=False)
class _Scores:
    """Row j's influence at quantile k: its score s_jk times H_k⁻¹ x̃_j."""

    breads: list[Projection]
    scores: Array
    uncovered: list[int]  # the terms whose level is a matter of how the effects are centred

    def __call__(self, k: int, terms: Array) -> Array:
        bread = self.breads[k]
        rows = bread.rows(picking(terms, len(bread.panel.terms))) * self.scores[:, [k]]
        rows[:, np.isin(terms, self.uncovered)] = np.nan
        return rows


def _scores(program: Program, curvature: Array, scores: Array, level: bool = False) -> _Scores:
    """With H_k = Σ_j curvature_jk x̃_j x̃_j'. ``level`` keeps an intercept beside effects."""
    if np.isfinite(curvature).all():
        breads = [Projection(program, column) for column in curvature.T]
        anchors = breads[0].anchors
        if all(b.rank >= len(program.panel.terms) - len(anchors) for b in breads):
            only_intercept = program.panel.source.intercept and anchors == [0]
            return _Scores(breads, scores, [] if level and only_intercept else anchors)
    raise InferenceError(
        "The density at a fitted quantile cannot be estimated: too few rows lie near it, or "
        f"too many are tied. {USE_BOOTSTRAP}"
    )


def _clustered(
    program: Program,
    estimate: Estimate,
    influence: Influence,
    kind: str,
    ways: tuple[Clusters, ...],
    factor: float,
) -> Uncertainty:
    """J from each cluster's summed influence."""
    panel, (p, K) = program.panel, estimate.params.shape

    def by(clusters: Clusters) -> Spread:
        sums = partial(_sums, influence, clusters)
        return Sandwich(sums, np.full((K, K), factor), p, len(panel.y))

    spread = by(ways[0])
    if len(ways) == 2:
        spread = TwoWay(spread, by(ways[1]), by(ways[0].crossed(ways[1])))
    label, named = "", kind
    if kind == "cluster":
        label = " and ".join(clusters.label for clusters in ways)
        named = " and ".join(f"{c.count:,} clusters of {c.name}" for c in ways)
    noise, support = rounding(panel, estimate.tolerance), Support(program, ways)
    return Uncertainty(
        estimate.reported, spread, support, noise, f"asymptotic, {named}", clusters=label
    )


def _sums(influence: Influence, clusters: Clusters, k: int, terms: Array) -> Array:
    return clusters.sums(influence(k, terms))


def _modelled(
    program: Program, estimate: Estimate, scores: _Scores, across: Array, kind: str
) -> Uncertainty:
    """J from a model of independent rows, whose scores have the covariance ``across`` quantiles."""
    panel, (p, K) = program.panel, estimate.params.shape
    spread = Sandwich(scores, across, p, len(panel.y))
    if not program.free and isinstance(panel.design, np.ndarray):
        root = np.asarray(np.linalg.qr(panel.design * scores.scores[:, :1], mode="r"))
        spread = Sandwich(partial(_condensed, root, scores.breads), across, p, p)
    support = None if kind == "iid" else Support(program, (clustering.rows(panel),))
    df = np.full(p, float(_residual_df(program)))
    if kind == "nid":
        df = np.minimum(df, densities.local_df(panel, program.loss.quantiles))
    noise, classical = rounding(panel, estimate.tolerance), Classical(df, len(panel.y) * K)
    return Uncertainty(
        estimate.reported, spread, support, noise, f"asymptotic, {kind}", classical=classical
    )


def _condensed(root: Array, breads: list[Projection], k: int, terms: Array) -> Array:
    """p rows with the same cross-products as the N rows of influence."""
    return root @ breads[k].solve(picking(terms, root.shape[1]))


def _unknowns(program: Program, ways: tuple[Clusters, ...] = ()) -> int:
    """The terms, and the levels of each block that does not lie within the clusters."""
    counted = [b for b in program.free if not any(c.contain(b.design.codes) for c in ways)]
    levels = sum(int((block.mass > 0).sum()) - (block.anchor is not None) for block in counted)
    return len(program.panel.terms) + levels


def _residual_df(program: Program, ways: tuple[Clusters, ...] = ()) -> int:
    df = len(program.panel.y) - _unknowns(program, ways)
    if df < 1:
        raise InferenceError("The fit leaves no degrees of freedom for standard errors.")
    return df


def _small_sample(program: Program, ways: tuple[Clusters, ...], kind: str) -> float:
    """G / (G - 1) times (N - 1) / (N - K), as in fixest and Stata."""
    G, N = min(clusters.count for clusters in ways), len(program.panel.y)
    return G / (G - 1) * (N - 1) / _residual_df(program, ways if kind == "cluster" else ())


def _smooth(program: Program, estimate: Estimate, request: Request) -> Uncertainty:
    """The M-estimator's sandwich, from the loss's two derivatives. Least squares is one case."""
    panel, pieces = program.panel, program.loss.pieces
    assert pieces is not None
    r, w = estimate.residuals(panel), panel.weights[:, None]
    slope, curvature = pieces.slope(r), pieces.curvature(r)
    linear = r.shape[1] == 1 and not np.ptp(curvature)
    kinds = ["robust"]
    if linear:
        kinds = ["robust", "iid"] if np.ptp(w) else ["iid", "robust"]
    kind, ways = request.settled(panel, kinds)
    if kind == "iid":
        variance = slope.T @ slope / _residual_df(program)
        return _modelled(
            program, estimate, _scores(program, w * curvature, w, level=True), variance, kind
        )
    scores = _scores(program, w * curvature, w * slope)
    return _clustered(program, estimate, scores, kind, ways, _small_sample(program, ways, kind))


def _quantiles(program: Program, estimate: Estimate, request: Request) -> Uncertainty:
    """Koenker (2005), sections 3.2 to 3.4, with quantreg's choice of densities."""
    panel, taus = program.panel, program.loss.quantiles
    r, w = estimate.residuals(panel), (panel.weights / panel.weights.mean())[:, None]
    _require_regular(program, r, estimate.tolerance)
    if EFFECTS in (block.name for block in program.free):
        return _fixed_effects(program, estimate, r[:, 0], request)
    kind, ways = request.settled(panel, ["nid", "iid", "kernel"])
    f = np.empty(r.shape)
    for k, tau in enumerate(taus):
        if kind == "iid":
            f[:, k] = densities.common(r[:, k], tau, _unknowns(program), estimate.tolerance)
        elif kind == "nid":
            f[:, k] = densities.local(program, estimate, tau)
        elif kind == "kernel":
            f[:, k] = w[:, 0] * densities.kernel(w[:, 0] * r[:, k], tau)
        else:
            f[:, k] = densities.kernel(r[:, k], tau, densities.NARROW)
    if kind != "cluster":
        across = np.minimum.outer(taus, taus) - np.outer(taus, taus)
        scores = _scores(program, w * f, np.broadcast_to(w, r.shape))
        return _modelled(program, estimate, scores, across, kind)
    signs = taus - 0.5 + 0.5 * np.sign(r) * (np.abs(r) > estimate.tolerance)
    G = min(clusters.count for clusters in ways)
    return _clustered(
        program, estimate, _scores(program, w * f, w * signs), kind, ways, G / (G - 1)
    )


def _require_regular(program: Program, r: Array, zero: float) -> None:
    """Refuse what the theory leaves out: blocks of small levels, and errors with no density."""
    taus, N = program.loss.quantiles, len(r)
    for block in program.free:
        if block.name != EFFECTS and N / block.size * min(*taus, *(1 - taus)) < ROWS_BEYOND:
            raise InferenceError(
                f"The levels of {block.name} have too few rows for a formula. {USE_BOOTSTRAP}"
            )
    # A fit passes through one row for each unknown. Many more than that are ties.
    excess = (np.abs(r) <= zero).sum(axis=0) - _unknowns(program)
    tied = excess > np.maximum(len(program.panel.terms), np.sqrt(N * taus * (1 - taus)))
    if tied.any():
        raise InferenceError(
            f"At τ = {taus[tied][0]:g}, the fit passes through {excess[tied][0]:,} more rows than "
            "it has unknowns. Outcomes so tied have no density, which formulas need. "
            f"{USE_BOOTSTRAP}"
        )


def _fixed_effects(program: Program, estimate: Estimate, r: Array, request: Request) -> Uncertainty:
    """Kato, Galvao and Montes-Rojas (2012), with each individual's part made unbiased at its T."""
    panel, (tau, *others) = program.panel, program.loss.quantiles
    stated = request.independent and request.kind in (None, "kernel") and request.cluster is None
    if others or not stated:
        raise InferenceError(
            "With fixed effects, the only formula is a kernel sandwich that needs one quantile "
            "and errors independent over time. State that with asymptotic(independent=True). "
            f"Otherwise: {USE_BOOTSTRAP}"
        )
    T, w = panel.sizes, panel.weights
    if (w != w[panel.starts[:-1]][panel.entity]).any():
        raise InferenceError(
            f"With fixed effects, the formula needs one weight for each individual. {USE_BOOTSTRAP}"
        )
    d = w * densities.beside_effects(panel, r, tau)
    d += 1e-6 * w * d.mean() / w.mean()  # so that every individual has a weighted mean
    # Centring on a mean with these weights takes the share s of x's variance within an individual.
    s = np.minimum(panel.sums(d**2) / np.maximum(panel.sums(d) ** 2, 1e-300), 1 - 1e-9)
    fraction = T * tau % 1
    squared_scores = T * tau * (1 - tau) - fraction * (1 - fraction)
    size = np.sqrt(squared_scores.clip(0) / np.maximum(T - 2 + T * s, 1))
    curvature = d / (1 - s)[panel.entity]
    scores = _scores(program, curvature[:, None], (w * size[panel.entity])[:, None])
    found = _modelled(program, estimate, scores, np.ones((1, 1)), "kernel, for independent errors")
    return replace(found, classical=None)
