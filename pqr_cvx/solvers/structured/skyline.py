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


@kernel
def eliminate(L: Array, envelope: Array, diagonal: Array, lo: int, hi: int) -> None:
    """Factorise columns lo to hi, once the earlier columns' products have been subtracted.

    Later rows get their entries in these columns, and the caller subtracts their products. A pivot
    lost in rounding marks a direction in which the objective is flat: it gets no step.
    """
    first, base = envelope[FIRST], envelope[BASE]
    linked = False
    for i in range(lo, len(first)):
        row, left, right = base[i], first[i] if first[i] > lo else lo, i if i < hi else hi
        if lo == 0:
            diagonal[SIZE, i] = L[row + i] = L[row + i] if L[row + i] != 0 else EMPTY
        linked |= left < i < hi
        for j in range(left, right if linked else left):
            k = first[j] if first[j] > left else left
            L[row + j] -= _dot(L, row + k, L, base[j] + k, j - k)
        pivot = L[row + i]
        for column in range(uint64(left), uint64(right if right > left else left)):
            entry = L[uint64(row) + column]
            L[uint64(row) + column] = entry * diagonal[INVERSE, column]
            pivot -= entry * entry * diagonal[INVERSE, column]
        if i < hi:
            size = diagonal[SIZE, i]
            kept = pivot > NOISE * size if size >= 0 else pivot < NOISE * size
            diagonal[PIVOT, i], diagonal[INVERSE, i] = pivot, 1 / pivot if kept else 0.0


@kernel
def solve(L: Array, envelope: Array, diagonal: Array, order: Array, g: Array) -> None:
    """g[order] becomes inv(L D L') g[order]."""
    first, base, x = envelope[FIRST], envelope[BASE], diagonal[WORK]
    for i in range(len(order)):
        x[i] = g[uint64(order[i])]
        if first[i] < i:
            x[i] -= _dot(L, base[i] + first[i], x, first[i], i - first[i])
    for i in range(len(order)):
        x[i] *= diagonal[INVERSE, i]
    for back in range(len(order)):
        last = uint64(len(order) - 1 - back)
        row, value = uint64(base[last]), x[last]
        g[uint64(order[last])] = value
        for j in range(uint64(first[last]), last):
            x[j] -= L[row + j] * value
