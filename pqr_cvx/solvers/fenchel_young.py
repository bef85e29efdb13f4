"""The Fenchel-Young gap f(r) - d r + κ d² / 2, which is one row's part of the duality gap.

It is zero if and only if d is a subgradient of f at r. ``of_row`` is the formula. ``sums`` adds it
up with NumPy, and ``structured/certificate_kernel.py`` does the same in a compiled loop.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from pqr_cvx.arrays import Array

TINY = 1e-150  # stands in for κ = 0, so that one formula serves kinks and squares
BATCH = 16_000  # residuals that are handled at once, few enough to stay in the processor's cache

# These are in the problem's own units, where a typical residual, unknown or slope is one.
TYPICAL = 5.0  # the most that one residual counts for in the size of the objective
LARGE = 1e3  # a residual, row, unknown or slope beyond this is treated as an outlier

Sums = Callable[[Array, Array, Array, Array, bool, Array, Array], None]


def of_row(
    r: Any, dual: Any, lo: Any, hi: Any, kappa: Any, weight: Any, is_loss: bool
) -> tuple[Any, Any, Any, Any]:
    """f(r), its size, the gap and d, each times the weight. It takes numbers or arrays.

    ``dual`` is the weight times the multiplier, and d is that multiplier clipped to [lo, hi].
    """
    derivative = np.minimum(np.maximum(r * (1 / (kappa + TINY)), lo), hi)
    d = np.minimum(np.maximum(dual * (1 / (weight + TINY)), lo), hi)

    # At an outlier d is f'(r), since r would magnify any error in it.
    is_finite = np.abs(derivative) * TINY < 1  # f(r) is infinite at a violated constraint
    is_outlier = (np.abs(r) > LARGE) & is_finite
    d = is_outlier * derivative + np.logical_not(is_outlier) * d

    # f(r) = f'(r) u, and the gap is (f'(r) - d) v. At a kink, u = v = r.
    u = r - kappa / 2 * derivative
    v = u - kappa / 2 * d
    slope = weight * derivative

    # Under a loss with a quadratic tail an outlier counts in full, since it moves the optimum.
    limit = TYPICAL + (is_loss & (hi - lo == np.inf)) / TINY
    size = np.abs(slope) * np.minimum(np.abs(u), limit)
    return slope * u, size, (derivative - d) * weight * v, weight * d


def sums(
    r: Array, dual: Array, f: Array, weights: Array, is_loss: bool, d: Array, totals: Array
) -> None:
    """Fill in d, and each problem's ``totals`` of f(r), its size and the gap.

    r has a matrix for each problem. Each of its rows has its own lo, hi and κ, in ``f``, and each
    column has its own weight.
    """
    lo, hi, kappa = f[..., None]
    totals[:], step = 0.0, BATCH // (r.shape[1] or 1) + 1
    for first in range(0, r.shape[2], step):
        at = np.s_[..., first : first + step]
        *parts, d[at] = of_row(r[at], dual[at], lo, hi, kappa, weights[:, None][at], is_loss)
        totals += [part.sum(axis=(1, 2)) for part in parts]
