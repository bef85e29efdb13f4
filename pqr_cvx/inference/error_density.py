"""Estimates of the errors' density at a fitted quantile, whose reciprocal is called the sparsity.

The asymptotic covariance of regression quantiles needs one for each row. ``siddiqui``,
``hendricks_koenker`` and ``powell`` are the "iid", "nid" and "ker" of quantreg's ``summary.rq``
(Koenker 2005, section 3.4).
"""

from dataclasses import replace

import numpy as np
from scipy import special

from pqr_cvx import arrays
from pqr_cvx.arrays import Array, order_within
from pqr_cvx.data.formula import INTERCEPT
from pqr_cvx.data.panel import Panel
from pqr_cvx.fitting.convex import minimise
from pqr_cvx.model import blocks
from pqr_cvx.model.losses import Check
from pqr_cvx.model.program import Program
from pqr_cvx.tolerances import ROUNDING, SINGULAR

NARROW = 0.5  # quantreg's kernel oversmooths. At this share of its width, errors are the right size
RARE = 0.2  # a term that is nonzero in at most this share of the rows is a rare category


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


def silverman_scale(sd: float, iqr: float, normal_iqr: float = 1.349) -> float:
    """Silverman's (1986) min(sd, IQR / 1.349). quantreg rounds that divisor to 1.34."""
    return min(sd, iqr / normal_iqr)


def silverman_bandwidth(values: Array, weights: Array, factor: float) -> float:
    """factor × Silverman's scale × N^(-1/5), as in Stata. If the quartiles tie, the sd serves."""
    N, deviations = len(values), values - np.average(values, weights=weights)
    sd = np.sqrt(np.average(deviations**2, weights=weights) * N / max(N - 1, 1))
    iqr = np.ptp(arrays.quantiles(values, weights, np.array([0.25, 0.75])))
    return float(factor * (silverman_scale(sd, iqr) or sd) * N**-0.2)


def siddiqui(panel: Panel, residuals: Array, tau: float, unknowns: int, tolerance: float) -> float:
    """For iid errors: one over the slope of the residuals' quantile function (Siddiqui 1960).

    The slope comes from a median regression of the residuals nearest zero on their ranks, leaving
    out those that are fitted exactly.
    """
    N = len(residuals)
    exact = max(unknowns, int((np.abs(residuals) < tolerance).sum()))
    window = max(unknowns + 1, int(np.ceil(N * hall_sheather(tau, N))))
    ranks = np.arange(exact, exact + window + 1)
    if ranks[-1] >= N:
        return np.nan
    nearest = np.sort(residuals[np.argsort(np.abs(residuals))[ranks]])
    ones = np.ones(len(ranks))
    X = np.column_stack([ones, ranks / (N - unknowns)])
    line = panel.keep(np.arange(N) < len(ranks)).with_design(X, [INTERCEPT, "rank"])
    line = replace(line, y=nearest, weights=ones)
    sparsity = minimise(Program(Check().at(0.5), [blocks.coefficients(line)])).params[1, 0]
    return 1 / sparsity if sparsity > tolerance else np.nan


def hendricks_koenker(program: Program, tau: float, tolerance: float) -> Array:
    """2h over the gap between the fits at τ - h and τ + h (Hendricks and Koenker 1992).

    A row at which the two fits cross gets a density of zero.
    """
    panel = program.panel
    h = bandwidth(tau, len(panel.y))
    low, high = (
        minimise(replace(program, loss=program.loss.at(side))).fitted(panel)[:, 0]
        for side in (tau - h, tau + h)
    )
    return 2 * h / np.where(high - low > tolerance, high - low, np.inf)


def powell(residuals: Array, tau: float, factor: float = 1.0) -> Array:
    """Powell's (1991) Gaussian kernel weights, at ``factor`` times quantreg's width."""
    N, h = len(residuals), bandwidth(tau, len(residuals))
    low, high = np.quantile(residuals, [0.25, 0.75])
    scale = silverman_scale(residuals.std(ddof=1), high - low, normal_iqr=1.34)
    width = factor * scale * (special.ndtri(tau + h) - special.ndtri(tau - h))
    return normal_density(residuals / width) / width if width > 0 else np.full(N, np.nan)


def hendricks_koenker_df(panel: Panel, taus: Array) -> Array:
    """By term: the degrees of freedom of that density in a rare category, and else infinity.

    This is our own rule. In a category of m rows the gap spans 2hm spacings between order
    statistics. Each is about exponential, which is χ² with two degrees of freedom.
    """
    N, m = len(panel.y), np.ravel((panel.source.X[panel.rows] != 0).sum(axis=0))
    h = min(bandwidth(tau, N) for tau in taus)
    return np.where(m <= RARE * N, np.maximum(4 * h * m, 1), np.inf)


def leave_one_out(panel: Panel, residuals: Array, tau: float) -> Array:
    """Our version of Powell's weights for a fit with individual effects.

    One of each individual's residuals is zero by construction, which would inflate the density.
    So the kernel is on each row's distance from the τ-quantile of its individual's other rows.
    Where Tτ is not whole, it is averaged over the two order statistics on either side.
    """
    order = order_within(panel.entity, residuals)
    ordered, first, T = residuals[order], panel.starts[panel.entity], panel.sizes[panel.entity]
    rank = panel.place + 1
    below = (T * tau + ROUNDING).astype(int)
    fraction = T * tau - below
    density = np.zeros(len(residuals))
    for m, weight in ((below, 1 - fraction), (below + 1, fraction)):
        rows = np.flatnonzero((m >= 1) & (m < T) & (weight > SINGULAR))
        if len(rows) > 1:
            mth_of_others = ordered[first[rows] + m[rows] - (rank[rows] > m[rows])]
            distance = ordered[rows] - mth_of_others
            density[order[rows]] += weight[rows] * powell(distance, tau, NARROW)
    return density


def epanechnikov(residuals: Array, weights: Array, tolerance: float) -> Array:
    """Epanechnikov's kernel weights at zero, with Stata's support of ±√5 and its bandwidth."""
    residuals = np.where(np.abs(residuals) > tolerance, residuals, 0)
    h = silverman_bandwidth(residuals, weights, 0.9) or 1.0
    return np.maximum(1 - (residuals / h) ** 2 / 5, 0) * 0.75 / (np.sqrt(5) * h)
