"""Rough costs, which only steer the choice of method, and the limit on memory."""

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.errors import DataError

DENSE_RATE = 3e10  # multiplications a second in BLAS
SKYLINE_RATE = 3e9  # and in the skyline's loops
SPARSE_RATE = 1e9  # and in a general sparse factorisation
MAX_ENTRIES = 250_000_000  # numbers in one factor: 2 GB


def skyline_work(first: Array) -> float:
    """The multiplications that factorise a skyline whose rows begin at these columns."""
    heights = np.cumsum(np.bincount(first, minlength=len(first))) - np.arange(len(first))
    return float(np.square(heights, dtype=float).sum() / 2)


def refuse_beyond_memory(entries: float) -> None:
    if entries > MAX_ENTRIES:
        raise DataError(
            f"The model links too many unknowns: solving it would take {8e-9 * entries:.1f} GB, "
            f"and the limit is {8e-9 * MAX_ENTRIES:.0f} GB. Use fewer quantiles, columns or "
            "linked effects, or let the quantiles share large blocks."
        )
