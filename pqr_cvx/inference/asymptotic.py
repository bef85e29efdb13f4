"""Closed-form covariances. Each is a sandwich inv(H) J inv(H), built on the scaled design."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import special

from pqr_cvx import arguments
from pqr_cvx.arrays import Array
from pqr_cvx.data.panel import Panel
from pqr_cvx.data.sample import build
from pqr_cvx.errors import InferenceError
from pqr_cvx.fitting.convex import minimise as solve
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.inference.uncertainty import Uncertainty
from pqr_cvx.model.losses import Check as CheckLoss
from pqr_cvx.model.program import Program

USE_BOOTSTRAP = "Use fit.bootstrap()."


def normal_density(x: Array | float) -> Array:
    return np.exp(-np.square(x) / 2) / np.sqrt(2 * np.pi)


def hall_sheather(tau: float, rows: int) -> float:
    """Hall and Sheather's (1988) bandwidth, in units of probability."""
    x = special.ndtri(tau)
    shape = 1.5 * normal_density(x) ** 2 / (2 * x * x + 1)
    return float((special.ndtri(0.975) ** 2 * shape / rows) ** (1 / 3))


def bandwidth(tau: float, rows: int) -> float:
    """Hall and Sheather's bandwidth, halved until τ ± h lies inside (0, 1), as in quantreg."""
    h = hall_sheather(tau, rows)
    while not h < tau < 1 - h:
        h /= 2
    return h


def covariance(
    program: Program, estimate: Estimate, kind: str | None, cluster: str | None, independent: bool
) -> Uncertainty:
    panel, loss, pooled = program.panel, program.loss, program.effects == "none"
    if program.active or program.constraints or estimate.unidentified.any():
        raise InferenceError(
            f"A penalized or constrained fit has no usable formula. {USE_BOOTSTRAP}"
        )
    if isinstance(loss, CheckLoss) and not pooled:
        if len(loss.quantiles) > 1 or not independent or kind not in (None, "kernel") or cluster:
            raise InferenceError(
                "With fixed effects, the only formula is a kernel sandwich that needs one quantile "
                "and errors independent over time. State that with asymptotic(independent=True). "
                f"Otherwise: {USE_BOOTSTRAP}"
            )
        return _fixed_effects(panel, estimate, loss.quantiles[0])
    kinds = ["nid", "iid", "kernel"] if isinstance(loss, CheckLoss) else ["iid"]
    repeated = panel.sizes.max() > 1 and not independent
    kind = kind or ("cluster" if cluster or repeated else kinds[0])
    arguments.choice("kind", kind, [*kinds, "cluster"])
    if (cluster and kind != "cluster") or (independent and kind == "cluster"):
        raise InferenceError('cluster= goes with kind="cluster", and independent=True does not.')
    groups = _clusters(panel, cluster) if kind == "cluster" else None
    if isinstance(loss, CheckLoss):
        return _pooled(program, estimate, loss.quantiles, kind, groups)
    return _least_squares(panel, estimate, pooled, groups)


def _clusters(panel: Panel, cluster: str | None) -> Array:
    if cluster is None and panel.sizes.max() == 1:
        raise InferenceError("Name the clusters with cluster=, or give the model entity=.")
    groups = panel.entity if cluster is None else pd.factorize(panel.column(cluster))[0]
    if groups.min() < 0 or groups.max() < 1:
        raise InferenceError("Clustering needs two or more clusters, and no missing labels.")
    return groups


def _clustered(scores: Array, groups: Array) -> Array:
    sums = np.column_stack([np.bincount(groups, column) for column in scores.T])
    return sums.T @ sums * len(sums) / (len(sums) - 1)


def _inverse(H: Array) -> Array:
    if not np.isfinite(H).all() or not np.linalg.cond(H) < 1e13:
        raise InferenceError(
            f"The density at a fitted quantile cannot be estimated: too few rows lie near it, or "
            f"too many are tied. {USE_BOOTSTRAP}"
        )
    return np.linalg.inv(H)


def _pooled(
    program: Program, estimate: Estimate, taus: Array, kind: str, groups: Array | None
) -> Uncertainty:
    """Koenker (2005), sections 3.2 to 3.4, with quantreg's choice of densities."""
    panel = program.panel
    w = panel.weights / panel.weights.mean()
    Z, R = panel.design * w[:, None], estimate.residuals(panel) * w[:, None]
    (N, p), K, breads = Z.shape, len(taus), []
    for tau, r in zip(taus, R.T, strict=True):
        if kind == "iid":
            f = np.full(N, _iid_density(r, tau, p, estimate.tolerance))
        elif kind == "nid":
            h = bandwidth(tau, N)
            around = solve(replace(program, loss=CheckLoss.checked([tau - h, tau + h])))
            spacing = w * (panel.X @ np.diff(around.params)[:, 0])
            f = 2 * h / np.where(spacing > estimate.tolerance, spacing, np.inf)
        else:
            # quantreg's width oversmooths: half of it gave clustered errors of the right size.
            f = _kernel(r, tau, 1.0 if kind == "kernel" else 0.5)
        breads.append(panel.source.basis @ _inverse(Z.T @ (Z * f[:, None])))
    if groups is None:
        J = np.kron(np.minimum.outer(taus, taus) - np.outer(taus, taus), Z.T @ Z)
    else:
        psi = taus - 0.5 + 0.5 * np.sign(R) * (np.abs(R) > estimate.tolerance)
        J = _clustered(np.hstack([Z * column[:, None] for column in psi.T]), groups)
    cov = np.einsum("kai,kilj,lbj->akbl", breads, J.reshape(K, p, K, p), breads, optimize=True)
    df, joint = (N - p, N * K) if groups is None else (int(groups.max()), None)
    return Uncertainty(_named(kind, groups), cov.reshape(p * K, -1), df=df, joint_df=joint)


def _named(kind: str, groups: Array | None) -> str:
    return f"asymptotic, {kind if groups is None else f'{groups.max() + 1:,} clusters'}"


def _iid_density(r: Array, tau: float, p: int, zero: float) -> float:
    """One over the slope of the residuals' quantile function near zero, by median regression."""
    N, exact = len(r), max(p, int((np.abs(r) < zero).sum()))
    ranks = np.arange(exact, exact + max(p + 1, int(np.ceil(N * hall_sheather(tau, N)))) + 1)
    if ranks[-1] >= N:
        return np.nan
    near = np.sort(r[np.argsort(np.abs(r))[ranks]])
    line = {"r": near, "share": ranks / (N - p)}
    sample = build("r ~ share", pd.DataFrame(line))
    slope = solve(Program(sample.panel, CheckLoss.checked(0.5), "none")).params[1, 0]
    return 1 / slope if slope > zero else np.nan


def _kernel(r: Array, tau: float, factor: float = 1.0) -> Array:
    """Powell's (1991) Gaussian kernel weights."""
    h, (low, high) = bandwidth(tau, len(r)), np.quantile(r, [0.25, 0.75])
    width = np.ptp(special.ndtri([tau - h, tau + h])) * min(r.std(ddof=1), (high - low) / 1.34)
    width *= factor
    return normal_density(r / width) / width if width > 0 else np.full(len(r), np.nan)


def _fixed_effects(panel: Panel, estimate: Estimate, tau: float) -> Uncertainty:
    """Theorem 1, in the form of Kato, Galvao and Montes-Rojas (2012). The intercept gets NaN."""
    w, Z, r = panel.weights, panel.design[:, 1:], estimate.residuals(panel)[:, 0]
    # Each effect fits one of its rows exactly. Those zeros would pass for density.
    free = np.abs(r) > estimate.tolerance
    if free.sum() < 2 or not Z.size:
        raise InferenceError(f"Too few residuals are left to estimate a density. {USE_BOOTSTRAP}")
    k = np.zeros(len(r))
    k[free] = _kernel(r[free], tau)
    k = w * (k + ~free * k[free].mean())
    centred = Z - (panel.sums(Z * k[:, None]) / panel.sums(k + 1e-300)[:, None])[panel.entity]
    bread = panel.source.basis[1:, 1:] @ _inverse(centred.T @ (centred * k[:, None]))
    scores = centred * w[:, None]
    cov = np.full((Z.shape[1] + 1,) * 2, np.nan)
    cov[1:, 1:] = tau * (1 - tau) * bread @ (scores.T @ scores) @ bread.T
    return Uncertainty("asymptotic, kernel, for independent errors", cov)


def _least_squares(
    panel: Panel, estimate: Estimate, pooled: bool, groups: Array | None
) -> Uncertainty:
    w, Z, r = panel.weights, panel.design, estimate.residuals(panel)[:, 0]
    df = len(r) - Z.shape[1]
    if not pooled:  # with the overall means put back, the intercept is that of the mean effect
        Z, df = panel.within(Z) + np.average(Z, axis=0, weights=w), df - panel.n_entities + 1
    if df < 1:
        raise InferenceError("The fit leaves no degrees of freedom for standard errors.")
    H = Z.T @ (Z * w[:, None])
    J = H * (w @ r**2) / df if groups is None else _clustered(Z * (w * r)[:, None], groups)
    bread, df = panel.source.basis @ np.linalg.inv(H), df if groups is None else int(groups.max())
    return Uncertainty(_named("iid", groups), bread @ J @ bread.T, df=df)
