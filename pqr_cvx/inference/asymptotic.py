"""Which formula gives a fit's standard errors, and where none does."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pqr_cvx import validation
from pqr_cvx.arrays import Array
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import InferenceError
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.fitting.method import Method
from pqr_cvx.inference import clusters as clustering
from pqr_cvx.inference import sandwiches, sparsity
from pqr_cvx.inference.clusters import Cluster, Clusters
from pqr_cvx.inference.sandwiches import USE_BOOTSTRAP, influence_from, unknowns
from pqr_cvx.inference.uncertainty import Uncertainty
from pqr_cvx.model.blocks import EFFECTS
from pqr_cvx.model.program import Program

ROWS_BEYOND = 10  # that the levels of a block need past the quantile, on average, to count as large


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
        validation.choice("kind", kind, [*kinds, "cluster"])
        if (self.cluster and kind != "cluster") or (self.independent and kind == "cluster"):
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
        raise InferenceError(
            f"No formula covers all of the steps of this fit ({method.name}). {USE_BOOTSTRAP}"
        )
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
    factor = sandwiches.small_sample_factor(program, ways, kind) if small_sample else 1.0
    return sandwiches.clustered(program, estimate, partial(_part, influence), kind, ways, factor)


def _part(influence: Array, k: int, terms: Array) -> Array:
    return influence[:, :, k] if len(terms) == influence.shape[1] else influence[:, terms, k]


def _smooth(program: Program, estimate: Estimate, request: Request) -> Uncertainty:
    """The M-estimator's sandwich, from the loss's two derivatives. Least squares is one case."""
    panel, pieces = program.panel, program.loss.pieces
    assert pieces is not None
    r, w = estimate.residuals(panel), panel.weights[:, None]
    slope, curvature = pieces.slope(r), pieces.curvature(r)
    linear = r.shape[1] == 1 and not np.ptp(curvature)
    kinds = ["robust"]
    if linear:  # the curvature cancels, which leaves the weights of the fit itself
        slope, curvature = slope / curvature[0], np.ones(1)
        kinds = ["robust", "iid"] if np.ptp(w) else ["iid", "robust"]
    kind, ways = request.settled(panel, kinds)
    if kind == "iid":
        variance = slope.T @ slope / sandwiches.residual_df(program)
        scores = influence_from(program, w * curvature, w, level=True)
        return sandwiches.modelled(program, estimate, scores, variance, kind)
    scores = influence_from(program, w * curvature, w * slope)
    factor = sandwiches.small_sample_factor(program, ways, kind)
    return sandwiches.clustered(program, estimate, scores, kind, ways, factor)


def _quantiles(program: Program, estimate: Estimate, request: Request) -> Uncertainty:
    """Koenker (2005), sections 3.2 to 3.4, with quantreg's choice of densities."""
    panel, taus = program.panel, program.loss.quantiles
    r, w = estimate.residuals(panel), (panel.weights / panel.weights.mean())[:, None]
    _require_regular(program, r, estimate.tolerance)
    if program.has_free_effects:
        return _fixed_effects(program, estimate, r[:, 0], request)
    kind, ways = request.settled(panel, ["nid", "iid", "kernel"])
    f = np.empty(r.shape)
    for k, tau in enumerate(taus):
        if kind == "iid":
            f[:, k] = sparsity.common(panel, r[:, k], tau, unknowns(program), estimate.tolerance)
        elif kind == "nid":
            f[:, k] = sparsity.local(program, estimate, tau)
        elif kind == "kernel":
            f[:, k] = w[:, 0] * sparsity.kernel(w[:, 0] * r[:, k], tau)
        else:
            f[:, k] = sparsity.kernel(r[:, k], tau, sparsity.NARROW)
    if kind != "cluster":
        across = np.minimum.outer(taus, taus) - np.outer(taus, taus)
        scores = influence_from(program, w * f, np.broadcast_to(w, r.shape))
        return sandwiches.modelled(program, estimate, scores, across, kind)
    signs = taus - 0.5 + 0.5 * np.sign(r) * (np.abs(r) > estimate.tolerance)
    scores, G = influence_from(program, w * f, w * signs), min(way.count for way in ways)
    return sandwiches.clustered(program, estimate, scores, kind, ways, G / (G - 1))


def _require_regular(program: Program, r: Array, zero: float) -> None:
    """Refuse what the theory leaves out: blocks of small levels, and errors with no density."""
    taus, N = program.loss.quantiles, len(r)
    for block in program.free:
        if block.name != EFFECTS and N / block.size * min(*taus, *(1 - taus)) < ROWS_BEYOND:
            raise InferenceError(
                f"The levels of {block.name} have too few rows for a formula. {USE_BOOTSTRAP}"
            )
    # A fit passes through one row for each unknown. Many more than that are ties.
    excess = (np.abs(r) <= zero).sum(axis=0) - unknowns(program)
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
    d = w * sparsity.beside_effects(panel, r, tau)
    d += 1e-6 * w * d.mean() / w.mean()  # so that every individual has a weighted mean
    # Centring on a mean with these weights takes the share s of x's variance within an individual.
    s = np.minimum(panel.sums(d**2) / np.maximum(panel.sums(d) ** 2, 1e-300), 1 - 1e-9)
    fraction = T * tau % 1
    squared_scores = T * tau * (1 - tau) - fraction * (1 - fraction)
    size = np.sqrt(squared_scores.clip(0) / np.maximum(T - 2 + T * s, 1))
    curvature = d / (1 - s)[panel.entity]
    scores = influence_from(program, curvature[:, None], (w * size[panel.entity])[:, None])
    found = sandwiches.modelled(
        program, estimate, scores, np.ones((1, 1)), "kernel, for independent errors"
    )
    return replace(found, classical=None)
