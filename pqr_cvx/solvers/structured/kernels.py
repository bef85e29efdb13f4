"""Compiled dense and skyline linear algebra, with no knowledge of panels or penalties.

Matrices are stored with their long side contiguous, so that every inner loop vectorises.
Unsigned indices spare those loops numba's test for negative ones.
"""

from typing import Any

import numpy as np
from numba import njit, uint64

from pqr_cvx.arrays import Array

# Sums may be reordered, but infinities and NaN keep their meaning: the certificate needs them.
OPTIONS: dict[str, Any] = {
    "fastmath": {"reassoc", "contract", "arcp", "nsz"},
    "error_model": "numpy",
}
# Only other kernels call these, so they need no wrappers, which would take time to compile.
OPTIONS |= {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
# Left as calls, they would round differently when freshly compiled and when loaded from the cache.
kernel = njit(forceinline=True, **OPTIONS)
outer_kernel = njit(inline="always", **OPTIONS)  # merged into its caller early, to compile sooner

CHUNK = 512  # columns per pass, so that a pass stays in cache
NOISE = 1e-14  # a pivot this small against its original diagonal entry is rounding error

Four = tuple[float, float, float, float]


@kernel
def fill(x: Array, value: float) -> None:
    for i in range(len(x)):
        x[i] = value


@kernel
def _add_scaled(total: Four, s: float, x: Four) -> Four:
    return total[0] + s * x[0], total[1] + s * x[1], total[2] + s * x[2], total[3] + s * x[3]


@kernel
def _four(a: int, size: int) -> tuple[int, int, int, int]:
    """Rows a to a + 3. Past the end the last row repeats, and the caller ignores the repeats."""
    return a, min(a + 1, size - 1), min(a + 2, size - 1), min(a + 3, size - 1)


@kernel
def add_gram(X: Array, w: Array, lo: int, hi: int, out: Array, at: int) -> None:
    """Add X diag(w) X' over columns lo to hi to the lower triangle of out[at:, at:]."""
    size = len(X)
    for a in range(0, size, 4):
        a0, a1, a2, a3 = _four(a, size)
        for b in range(0, a + 1, 4):
            b0, b1, b2, b3 = _four(b, size)
            s0 = s1 = s2 = s3 = (0.0, 0.0, 0.0, 0.0)
            for j in range(uint64(lo), uint64(hi)):
                x = (X[b0, j], X[b1, j], X[b2, j], X[b3, j])
                s0 = _add_scaled(s0, w[j] * X[a0, j], x)
                s1 = _add_scaled(s1, w[j] * X[a1, j], x)
                s2 = _add_scaled(s2, w[j] * X[a2, j], x)
                s3 = _add_scaled(s3, w[j] * X[a3, j], x)
            sums = s0 + s1 + s2 + s3
            for i in range(min(4, size - a)):
                for k in range(min(4, a + i + 1 - b)):
                    out[at + a + i, at + b + k] += sums[4 * i + k]


@kernel
def add_segment_sums(
    X: Array, w: Array, starts: Array, slots: Array, lo: int, hi: int, out: Array, at: int
) -> None:
    """For segments i from lo to hi, add X w over the segment's columns to out[at:, slots[i]]."""
    size = len(X)
    for a in range(0, size, 4):
        a0, a1, a2, a3 = _four(a, size)
        for i in range(uint64(lo), uint64(hi)):
            total = (0.0, 0.0, 0.0, 0.0)
            for j in range(uint64(starts[i]), uint64(starts[i + uint64(1)])):
                total = _add_scaled(total, w[j], (X[a0, j], X[a1, j], X[a2, j], X[a3, j]))
            slot = uint64(slots[i])
            out[at + a0, slot] += total[0]
            if a1 > a0:
                out[at + a1, slot] += total[1]
            if a2 > a1:
                out[at + a2, slot] += total[2]
            if a3 > a2:
                out[at + a3, slot] += total[3]


@kernel
def add_products(X: Array, w: Array, lo: int, hi: int, out: Array, at: int) -> None:
    """Add X w over columns lo to hi to out[at:]."""
    size = len(X)
    for a in range(0, size, 4):
        a0, a1, a2, a3 = _four(a, size)
        total = (0.0, 0.0, 0.0, 0.0)
        for j in range(uint64(lo), uint64(hi)):
            total = _add_scaled(total, w[j], (X[a0, j], X[a1, j], X[a2, j], X[a3, j]))
        for i in range(min(4, size - a)):
            out[at + a + i] += total[i]


@kernel
def add_combination(X: Array, z: Array, at: int, lo: int, hi: int, out: Array) -> None:
    """Add X' z[at:] to out, over columns lo to hi."""
    size = len(X)
    for a in range(0, size, 4):
        a0, a1, a2, a3 = _four(a, size)
        z0, z1 = z[at + a0], z[at + a1] * (a1 > a0)
        z2, z3 = z[at + a2] * (a2 > a1), z[at + a3] * (a3 > a2)
        for j in range(uint64(lo), uint64(hi)):
            out[j] += z0 * X[a0, j] + z1 * X[a1, j] + z2 * X[a2, j] + z3 * X[a3, j]


@kernel
def _dot(x: Array, i: int, y: Array, j: int, length: int) -> float:
    total = 0.0
    for k in range(uint64(length)):
        total += x[uint64(i) + k] * y[uint64(j) + k]
    return total


# A skyline matrix keeps entry (i, j), for first[i] <= j <= i, at L[base[i] + j]. Its Cholesky
# factor fills nothing outside that envelope, so one routine serves diagonal, banded and dense
# matrices at their natural cost.


@kernel
def factor(L: Array, first: Array, base: Array, size: Array, inverse: Array) -> None:
    """Overwrite a skyline matrix with the unit triangle of L D L', and put 1 / D in inverse.

    size[i] is the diagonal entry before anything was eliminated, whose sign the pivot shares. A
    pivot lost in rounding marks a direction in which the objective is flat: it gets no step.
    """
    for i in range(len(first)):
        row = base[i]
        for j in range(first[i], i):
            k = max(first[i], first[j])
            L[row + j] -= _dot(L, row + k, L, base[j] + k, j - k)
        pivot = L[row + i]
        for j in range(first[i], i):
            entry = L[row + j]
            L[row + j] = entry * inverse[j]
            pivot -= entry * L[row + j]
        inverse[i] = 1 / pivot if pivot * np.sign(size[i]) > NOISE * abs(size[i]) else 0.0


@kernel
def forward(L: Array, first: Array, base: Array, x: Array) -> None:
    """x becomes inv(L) x."""
    for i in range(len(first)):
        if first[i] < i:
            x[i] -= _dot(L, base[i] + first[i], x, first[i], i - first[i])


@kernel
def backward(L: Array, first: Array, base: Array, x: Array) -> None:
    """x becomes inv(L') x."""
    for i in range(len(first) - 1, 0, -1):
        row, value = uint64(base[i] + first[i]), x[i]
        for k in range(uint64(i - first[i])):
            x[uint64(first[i]) + k] -= L[row + k] * value
