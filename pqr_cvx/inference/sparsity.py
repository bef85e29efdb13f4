"""Each row's error density at a fitted quantile, which the formulas for quantiles need."""

from dataclasses import replace

import numpy as np
from scipy import special

from pqr_cvx.arrays import Array, order_within
from pqr_cvx.data.formula import INTERCEPT
from pqr_cvx.data.panel import Panel
from pqr_cvx.fitting.convex import minimise
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.model import blocks
from pqr_cvx.model.losses import Check
from pqr_cvx.model.program import Program

NARROW = 0.5  # quantreg's width oversmooths: this share of it gives errors of the right size
RARE = 0.2  # the share of the rows up to which a category counts as rare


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


def kernel(r: Array, tau: float, factor: float = 1.0) -> Array:
    """Powell's (1991) Gaussian kernel weights, at a multiple of quantreg's width."""
    N, h = len(r), bandwidth(tau, len(r))
    low, high = np.interp([0.25 * (N - 1), 0.75 * (N - 1)], np.arange(N), np.sort(r))
    scale = min(r.std(ddof=1), (high - low) / 1.34)
    width = factor * scale * (special.ndtri(tau + h) - special.ndtri(tau - h))
    return normal_density(r / width) / width if width > 0 else np.full(len(r), np.nan)


def common(panel: Panel, r: Array, tau: float, p: int, zero: float) -> float:
    """One over the slope of the residuals' quantile function near zero, by median regression."""
    N, exact = len(r), max(p, int((np.abs(r) < zero).sum()))
    ranks = np.arange(exact, exact + max(p + 1, int(np.ceil(N * hall_sheather(tau, N)))) + 1)
    if ranks[-1] >= N:
        return np.nan
    near = np.sort(r[np.argsort(np.abs(r))[ranks]])
    X = np.column_stack([np.ones(len(near)), ranks / (N - p)])
    line = panel.keep(np.arange(N) < len(near)).with_design(X, [INTERCEPT, "share"])
    line = replace(line, y=near, weights=X[:, 0])
    slope = minimise(Program(Check().at(0.5), [blocks.coefficients(line)])).params[1, 0]
    return 1 / slope if slope > zero else np.nan


def local(program: Program, estimate: Estimate, tau: float) -> Array:
    """Hendricks and Koenker's (1992) 2h over the gap between the fits at τ - h and τ + h."""
    panel = program.panel
    h = bandwidth(tau, len(panel.y))
    low, high = (
        minimise(replace(program, loss=program.loss.at(side))).fitted(panel)[:, 0]
        for side in (tau - h, tau + h)
    )
    return 2 * h / np.where(high - low > estimate.tolerance, high - low, np.inf)


def local_df(panel: Panel, taus: Array) -> Array:
    """By term: the degrees of freedom of that gap for a rare category, and otherwise infinity.

    The gap spans 2h of the category's rows, and each spacing between two rows has two.
    """
    N, rows = len(panel.y), np.ravel((panel.source.X[panel.rows] != 0).sum(axis=0))
    h = min(bandwidth(tau, N) for tau in taus)
    return np.where(rows <= RARE * N, np.maximum(4 * h * rows, 1), np.inf)


def beside_effects(panel: Panel, r: Array, tau: float) -> Array:
    """Kernel weights where each individual's own rows have set its effect.

    A residual is then no guide, since one of them is zero by construction. What moves the slopes
    is a row crossing the τ-quantile of its individual's other rows, so the kernel is on that gap.
    Where Tτ is not whole, the two neighbouring order statistics share the quantile.
    """
    order = order_within(panel.entity, r)
    ordered, first, T = r[order], panel.starts[panel.entity], panel.sizes[panel.entity]
    rank = panel.place + 1
    below = (T * tau + 1e-12).astype(int)
    fraction = T * tau - below
    density = np.zeros(len(r))
    for m, share in ((below, 1 - fraction), (below + 1, fraction)):
        at = np.flatnonzero((m >= 1) & (m < T) & (share > 1e-9))
        if len(at) > 1:
            others = ordered[first[at] + m[at] - (rank[at] > m[at])]  # the m-th of the other rows
            density[order[at]] += share[at] * kernel(ordered[at] - others, tau, NARROW)
    return density
