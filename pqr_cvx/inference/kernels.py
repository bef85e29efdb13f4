"""Kernel densities with Silverman's rule of thumb, as Stata's commands take them."""

import numpy as np

from pqr_cvx import arrays
from pqr_cvx.arrays import Array


def rule_of_thumb(values: Array, weights: Array, factor: float) -> float:
    """factor × min(sd, IQR / 1.349) × N^(-1/5), with the sd alone if the quartiles are tied."""
    deviations = values - np.average(values, weights=weights)
    N = len(values)
    sd = np.sqrt(np.average(deviations**2, weights=weights) * N / max(N - 1, 1))
    iqr = np.ptp(arrays.quantiles(values, weights, np.array([0.25, 0.75])))
    spread = min(sd, iqr / 1.349) if iqr > 0 else sd
    return float(factor * spread * N**-0.2)


def epanechnikov(residuals: Array, weights: Array, tolerance: float) -> Array:
    """Each row's part in the density at zero, from a kernel on ±√5."""
    residuals = np.where(np.abs(residuals) > tolerance, residuals, 0)
    h = rule_of_thumb(residuals, weights, 0.9) or 1.0
    return np.maximum(1 - (residuals / h) ** 2 / 5, 0) * 0.75 / (np.sqrt(5) * h)
