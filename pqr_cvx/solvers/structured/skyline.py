"""L D L' of a skyline matrix, which keeps entry (i, j), for first[i] <= j <= i, at base[i] + j.

The factor fills nothing outside that envelope, so one routine serves diagonal, banded and dense
matrices at their natural cost.
"""

from numba import uint64

from pqr_cvx.arrays import Array
from pqr_cvx.solvers.structured.compiled import helper, kernel

FIRST, BASE = range(2)  # the lines of ``envelope``
SIZE, PIVOT, INVERSE, WORK = range(4)  # the lines of ``diagonal``
NOISE = 1e-14  # a pivot this small against its original diagonal entry is rounding error
EMPTY = 1e-8  # the curvature given to an unknown that has none of its own


@helper
def _dot(x: Array, i: int, y: Array, j: int, length: int) -> float:
    total = 0.0
    for k in range(uint64(length)):
        total += x[uint64(i) + k] * y[uint64(j) + k]
    return total


@helper
def _begin_by(first: Array, i: int, lo: int) -> bool:
    return first[i] <= lo and first[i + 1] <= lo and first[i + 2] <= lo and first[i + 3] <= lo


@helper
def _reduce_four(L: Array, envelope: Array, i: int, lo: int, hi: int) -> None:
    """Columns lo to hi of rows i to i + 3, which share each load. The rows begin by column lo."""
    first, base = envelope[FIRST], envelope[BASE]
    r0, r1, r2, r3 = uint64(base[i]), uint64(base[i + 1]), uint64(base[i + 2]), uint64(base[i + 3])
    for j in range(uint64(lo), uint64(hi)):
        s0 = s1 = s2 = s3 = 0.0
        for k in range(uint64(first[j] if first[j] > lo else lo), j):
            entry = L[uint64(base[j]) + k]
            s0, s1 = s0 + L[r0 + k] * entry, s1 + L[r1 + k] * entry
            s2, s3 = s2 + L[r2 + k] * entry, s3 + L[r3 + k] * entry
        L[r0 + j] -= s0
        L[r1 + j] -= s1
        L[r2 + j] -= s2
        L[r3 + j] -= s3


@kernel
def eliminate(L: Array, envelope: Array, diagonal: Array, lo: int, hi: int) -> None:
    """Factorise columns lo to hi, once the earlier columns' products have been subtracted.

    Later rows get their entries in these columns, and the caller subtracts their products. A pivot
    lost in rounding marks a direction in which the objective is flat: it gets no step.
    """
    first, base = envelope[FIRST], envelope[BASE]
    linked, reduced, until = False, lo, lo  # rows before ``until`` are done up to ``reduced``
    for i in range(lo, len(first)):
        row, left, right = base[i], max(first[i], lo), min(i, hi)
        if lo == 0:
            diagonal[SIZE, i] = L[row + i] = L[row + i] if L[row + i] != 0 else EMPTY
        linked |= left < i < hi
        if linked and until <= i < len(first) - 3 and _begin_by(first, i, lo):
            _reduce_four(L, envelope, i, lo, right)
            reduced, until = right, i + 4
        if linked:  # or else these columns are a diagonal matrix so far, with nothing to subtract
            for j in range(reduced if i < until else left, right):
                k = max(first[j], left)
                L[row + j] -= _dot(L, row + k, L, base[j] + k, j - k)
        pivot = L[row + i]
        for column in range(uint64(left), uint64(max(right, left))):
            entry = L[uint64(row) + column]
            L[uint64(row) + column] = entry * diagonal[INVERSE, column]
            pivot -= entry * entry * diagonal[INVERSE, column]
        if i < hi:
            size = diagonal[SIZE, i]
            kept = pivot > NOISE * size if size >= 0 else pivot < NOISE * size
            diagonal[PIVOT, i], diagonal[INVERSE, i] = pivot, 1 / pivot if kept else 0.0


@kernel
def forward(L: Array, envelope: Array, diagonal: Array, order: Array, g: Array) -> None:
    """The work line becomes inv(L D) g[order]."""
    first, base, x = envelope[FIRST], envelope[BASE], diagonal[WORK]
    for i in range(len(order)):
        x[i] = g[uint64(order[i])]
        if first[i] < i:
            x[i] -= _dot(L, base[i] + first[i], x, first[i], i - first[i])
    for i in range(len(order)):
        x[i] *= diagonal[INVERSE, i]


@kernel
def backward(L: Array, envelope: Array, diagonal: Array, order: Array, g: Array) -> None:
    """g[order] becomes inv(L') times the work line."""
    first, base, x = envelope[FIRST], envelope[BASE], diagonal[WORK]
    for back in range(len(order)):
        last = uint64(len(order) - 1 - back)
        row, value = uint64(base[last]), x[last]
        g[uint64(order[last])] = value
        for j in range(uint64(first[last]), last):
            x[j] -= L[row + j] * value
