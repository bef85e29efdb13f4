"""Array types, and order statistics that are quick on small and large arrays alike."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse

from pqr_cvx.tolerances import ROUNDING

Array: TypeAlias = np.ndarray[Any, Any]
MAD_TO_SD = 1.4826  # a normal law's standard deviation, over its median absolute deviation


def median(values: Array) -> float:
    """The median of a vector, at a fifth of ``np.median``'s cost on a short one."""
    half = len(values) // 2
    parted = np.partition(values, half)
    return float(parted[half] if len(values) % 2 else (parted[half] + parted[:half].max()) / 2)


def quantiles(values: Array, weights: Array, taus: Array) -> Array:
    """Weighted sample quantiles. Where several values would do, their midpoint."""
    if weights.min() == weights.max():
        ordered, cumulative = np.sort(values), np.arange(1, len(values) + 1)
    else:
        order = values.argsort()
        ordered, cumulative = values[order], weights[order].cumsum()
    target = taus * cumulative[-1]
    low, high = cumulative.searchsorted([target * (1 - ROUNDING), target * (1 + ROUNDING)])
    return (ordered[low] + ordered[high]) / 2


def weighted_median(values: Array, weights: Array) -> float:
    """The median, with the weights as frequencies."""
    return float(quantiles(values, weights, np.array(0.5)))


def typical_size(deviations: Array, weights: Array | None = None) -> float:
    """The median of the nonzero absolute values: a scale that is robust to ties and outliers."""
    if weights is not None and np.ptp(weights):
        counted = (deviations != 0) & (weights > 0)
        if counted.any():
            return weighted_median(np.abs(deviations[counted]), weights[counted])
    sizes = np.abs(deviations[deviations != 0])
    return median(sizes) if len(sizes) else 1.0


def distinct_ranks(values: Array, tolerance: float) -> Array:
    """Number the values from 0 up. Neighbours within the tolerance share a number."""
    order, ranks = np.argsort(values), np.zeros(len(values), int)
    ranks[order[1:]] = np.cumsum(np.diff(values[order]) > tolerance)
    return ranks


def renumbered(numbers: Array) -> tuple[Array, Array]:
    """``np.unique`` for small nonnegative integers: the inverse, and then the distinct values."""
    occurs = np.bincount(numbers) > 0
    used = occurs.nonzero()[0]
    return numbers if len(used) == len(occurs) else (occurs.cumsum() - 1).take(numbers), used


def order_within(groups: Array, values: Array) -> Array:
    """The order by group and then by value, several times quicker than by ``np.lexsort``."""
    order, bits = values.argsort(), len(values).bit_length()
    packed = groups.take(order).astype(np.int64, copy=False) << bits | np.arange(len(order))
    packed.sort()
    return order.take(packed & (2**bits - 1))


def ranges(starts: Array, lengths: Array) -> Array:
    """The integer ranges ``[start, start + length)``, one after another."""
    ends = lengths.cumsum()
    return (starts - ends + lengths).repeat(lengths) + np.arange(ends[-1] if len(ends) else 0)


def lies_within(inner: Array, outer: Array) -> bool:
    """Whether the inner factor is nested in the outer one. Both are codes by row."""
    home = np.empty(inner.max() + 1, outer.dtype)
    home[inner] = outer
    return bool((home[inner] == outer).all())


def rows_of(matrix: Any, rows: Array) -> Any:
    """These rows of a matrix. A dense one stays column-major."""
    return matrix.T.take(rows, axis=1).T if isinstance(matrix, np.ndarray) else matrix[rows]


def columns_of(matrix: Any, positions: list[int]) -> Any:
    """These columns of a matrix, without a copy if they are its last ones."""
    first = matrix.shape[1] - len(positions)
    last_ones = positions == list(range(first, matrix.shape[1]))
    return matrix[:, first:] if last_ones else matrix[:, positions]


def times_rows(weights: Array, matrix: Any) -> Any:
    """A dense or sparse matrix with each row times its weight: the same object, if they are one."""
    if (weights == 1).all():
        return matrix
    if isinstance(matrix, np.ndarray):
        return matrix * weights[:, None]
    return sparse.diags_array(weights) @ matrix


def triangular_factor(matrix: Array, weights: Array) -> Array:
    """R, with R'R = X'WX. It comes from a QR factorisation, since X'WX squares the condition."""
    return np.asarray(np.linalg.qr(matrix * np.sqrt(weights)[:, None], mode="r"))


def dense(matrix: Any) -> Array:
    """A dense or sparse matrix as an array."""
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def largest_by_column(matrix: Any) -> Array:
    """The largest absolute value in each column of a dense or sparse matrix."""
    return np.ravel(np.maximum(dense(matrix.max(axis=0)), -dense(matrix.min(axis=0))))


@dataclass(frozen=True, eq=False)
class Indicators:
    """A matrix with one entry in each row: ``values[j]``, or else one, in column ``codes[j]``."""

    codes: Array
    size: int
    values: Array | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.size

    @property
    def entries(self) -> Array:
        """Each row's one entry."""
        return np.ones(len(self.codes)) if self.values is None else self.values

    def __matmul__(self, other: Array) -> Array:
        picked = other.take(self.codes, axis=0)
        return picked if self.values is None else (picked.T * self.values).T

    def sums(self, rows: Array) -> Array:
        """The transpose of this matrix, times a vector or a matrix."""
        if rows.ndim > 1 and rows.flags.f_contiguous and rows.size:
            return np.array([self.sums(column) for column in rows.T]).T
        if rows.ndim > 1:
            return self.tocsr().T @ rows
        weighted = rows if self.values is None else rows * self.values
        return np.bincount(self.codes, weighted, self.size)

    def tocsr(self) -> sparse.csr_array:
        starts = np.arange(len(self.codes) + 1)
        return sparse.csr_array((self.entries, self.codes, starts), self.shape)
