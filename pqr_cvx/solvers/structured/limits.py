"""Rough costs, which only steer the choice of method, and the limit on memory."""

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.errors import DataError

DENSE_RATE = 3e10  # multiplications a second in BLAS
SKYLINE_RATE = 3e9  # and in the skyline's loops
SPARSE_RATE = 1e9  # and in a general sparse factorisation
MAX_ENTRIES = 250_000_000  # numbers in one factor: 2 GB
MAX_ROWS = 150_000_000  # of the loss, each of which takes up to 120 bytes


def skyline_work(first: Array) -> float:
    """The multiplications that factorise a skyline whose rows begin at these columns."""
    heights = np.cumsum(np.bincount(first, minlength=len(first))) - np.arange(len(first))
    return float(np.square(heights, dtype=float).sum() / 2)


def too_large(need: str) -> DataError:
    """Not a ``SolverError``, since the other solvers would need more still."""
    return DataError(
        f"The model is too large: solving it would take {need}. Use fewer quantiles, columns or "
        "linked effects, or let the quantiles share large blocks of effects."
    )


def refuse_factor(entries: float) -> None:
    if entries > MAX_ENTRIES:
        raise too_large(f"a matrix of {8e-9 * entries:.1f} GB, and the limit is 2 GB")


def refuse_rows(count: int) -> None:
    if count > MAX_ROWS:
        raise too_large(f"{count:,} rows times quantiles, and the limit is {MAX_ROWS:,}")
