"""The Newton system (P + A'WA) dz = g, built and solved through the panel's structure.

A has one row per observation and quantile, then the penalty's rows. z is a sparse *head* (the
effects and the penalty's own variables) followed by a dense *tail* (the coefficients):

    [ H  B' ]    H is a skyline matrix: diagonal when the penalty is separable
    [ B  C  ]    B holds each individual's sums of W x, and C one block X'WX per quantile

The head is eliminated first, which leaves the small dense matrix C - B inv(H) B'.
"""

from typing import NamedTuple

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.solvers.structured import kernels as la
from pqr_cvx.solvers.structured.kernels import CHUNK, kernel


class Structure(NamedTuple):
    """The matrices A and P, and where each variable sits in z."""

    X: Array  # (coefficients, observations)
    starts: Array  # each individual's first observation, then their number
    slots: Array  # (quantiles, individuals): each effect's place in the head; no columns if pooled
    indptr: Array  # the penalty's rows of A, in CSR form
    indices: Array
    data: Array
    lifted: Array  # for a long row, the head unknown that stands for it, or else -1
    P_row: Array  # the lower triangle of P
    P_col: Array
    P_data: Array
    first: Array  # the skyline of H
    base: Array


class Factors(NamedTuple):
    """Work space that holds the factorised system."""

    H: Array
    H_inverse: Array
    B: Array
    C: Array
    C_inverse: Array
    C_first: Array
    C_base: Array
    size: Array


@kernel
def allocate(A: Structure) -> Factors:
    head, tail = len(A.first), len(A.slots) * len(A.X)
    first, base = np.empty(tail, np.int64), np.empty(tail, np.int64)
    for i in range(tail):
        first[i], base[i] = 0, i * tail
    H = np.empty(A.base[head - 1] + head if head else 0)
    B, C = np.empty((tail, head)), np.empty((tail, tail))
    return Factors(H, np.empty(head), B, C, np.empty(tail), first, base, np.empty(head + tail))


@kernel
def multiply(A: Structure, z: Array, out: Array) -> None:
    """out = A z."""
    X, starts, slots, indptr, indices, data = A[:6]
    (p, N), (K, n), head = X.shape, slots.shape, len(A.first)
    for k in range(K):
        part = out[k * N : (k + 1) * N]
        if n == 0:
            la.fill(part, 0.0)
        for i in range(n):
            effect = z[slots[k, i]]
            for j in range(np.uint64(starts[i]), np.uint64(starts[i + 1])):
                part[j] = effect
    for lo in range(0, N, 4 * CHUNK):
        for k in range(K):
            la.add_combination(X, z, head + k * p, lo, min(lo + 4 * CHUNK, N), out[k * N :])
    for row in range(len(indptr) - 1):
        total = 0.0
        for at in range(indptr[row], indptr[row + 1]):
            total += data[at] * z[indices[at]]
        out[K * N + row] = total


@kernel
def _add_effect_sums(A: Structure, d: Array, out: Array) -> None:
    """Add each individual's sum of d to its effect's place in out."""
    starts, slots, N = A.starts, A.slots, A.X.shape[1]
    for k in range(len(slots)):
        part = d[k * N :]
        for i in range(slots.shape[1]):
            total = 0.0
            for j in range(np.uint64(starts[i]), np.uint64(starts[i + 1])):
                total += part[j]
            out[slots[k, i]] += total


@kernel
def imbalance(A: Structure, d: Array, z: Array, q: Array, out: Array) -> float:
    """out = A'd - Pz - q, which is zero when d is a feasible dual. Returns z'Pz."""
    X, _, slots, indptr, indices, data = A[:6]
    (p, N), K, head = X.shape, len(slots), len(A.first)
    for i in range(len(out)):
        out[i] = -q[i]
    _add_effect_sums(A, d, out)
    for lo in range(0, N, 4 * CHUNK):
        for k in range(K):
            la.add_products(X, d[k * N :], lo, min(lo + 4 * CHUNK, N), out, head + k * p)
    for row in range(len(indptr) - 1):
        for at in range(indptr[row], indptr[row + 1]):
            out[indices[at]] += data[at] * d[K * N + row]
    quadratic = 0.0
    for at in range(len(A.P_data)):
        i, j = A.P_row[at], A.P_col[at]
        value = A.P_data[at] if i != j else A.P_data[at] / 2
        out[i] -= value * z[j]
        out[j] -= value * z[i]
        quadratic += 2 * value * z[i] * z[j]
    return quadratic


@kernel
def _add_loss(A: Structure, W: Array, F: Factors) -> None:
    X, starts, slots = A[:3]
    (p, N), (K, n) = X.shape, slots.shape
    done = 0
    for lo in range(0, N, CHUNK):
        hi, begun = min(lo + CHUNK, N), done
        while done < n and starts[done + 1] <= hi:
            done += 1
        for k in range(K):
            la.add_gram(X, W[k * N :], lo, hi, F.C, k * p)
            la.add_segment_sums(X, W[k * N :], starts, slots[k], begun, done, F.B, k * p)
    la.fill(F.size, 0.0)
    _add_effect_sums(A, W, F.size)
    for i in range(len(A.first)):
        F.H[A.base[i] + i] = F.size[i]


@kernel
def _add_penalty(A: Structure, W: Array, F: Factors) -> None:
    H, B, C, base, head = F.H, F.B, F.C, A.base, len(A.first)
    indptr, indices, data, lifted = A[3:7]

    def add(i: int, j: int, value: float) -> None:
        i, j = max(i, j), min(i, j)
        if i < head:
            H[base[i] + j] += value
        elif j < head:
            B[i - head, j] += value
        else:
            C[i - head, j - head] += value

    for row in range(len(lifted)):
        lo, hi = indptr[row], indptr[row + 1]
        if lifted[row] >= 0:
            add(lifted[row], lifted[row], -1 / W[row])
            for a in range(lo, hi):
                add(lifted[row], indices[a], data[a])
            continue
        for a in range(lo, hi):
            i, scaled = indices[a], W[row] * data[a]
            # Indices are sorted, so a run of neighbours can be added as one vector.
            if a - lo > 8 and i < head and i - indices[lo] == a - lo:
                run = np.uint64(base[i] + indices[lo])
                for k in range(np.uint64(a - lo + 1)):
                    H[run + k] += scaled * data[np.uint64(lo) + k]
            else:
                for b in range(lo, a + 1):
                    add(i, indices[b], scaled * data[b])
    for at in range(len(A.P_data)):
        add(A.P_row[at], A.P_col[at], A.P_data[at])


@kernel
def factorise(A: Structure, W: Array, F: Factors) -> None:
    """Build P + A'WA and factorise it into F."""
    head, tail = len(A.first), len(F.C)
    la.fill(F.H, 0.0)
    la.fill(F.B.ravel(), 0.0)
    la.fill(F.C.ravel(), 0.0)
    _add_loss(A, W, F)
    _add_penalty(A, W[len(A.slots) * A.X.shape[1] :], F)
    for i in range(head):
        F.size[i] = F.H[A.base[i] + i]
    for i in range(tail):
        F.size[head + i] = F.C[i, i]
    la.factor(F.H, A.first, A.base, F.size, F.H_inverse)
    if len(F.H) > head:
        for i in range(tail):
            la.forward(F.H, A.first, A.base, F.B[i])
    for i in range(head):
        F.size[i] = -F.H_inverse[i]
    for lo in range(0, head, CHUNK):
        la.add_gram(F.B, F.size, lo, min(lo + CHUNK, head), F.C, np.int64(0))
    la.factor(F.C.ravel(), F.C_first, F.C_base, F.size[head:], F.C_inverse)


@kernel
def solve(A: Structure, F: Factors, g: Array) -> None:
    """g becomes inv(P + A'WA) g."""
    head, zero = len(A.first), np.int64(0)
    tail, work, C = g[head:], F.size, F.C.ravel()
    la.forward(F.H, A.first, A.base, g)
    for i in range(head):
        work[i] = -F.H_inverse[i] * g[i]
    la.add_products(F.B, work, zero, head, g, head)
    la.forward(C, F.C_first, F.C_base, tail)
    for i in range(len(tail)):
        tail[i] *= F.C_inverse[i]
    la.backward(C, F.C_first, F.C_base, tail)
    la.fill(work, 0.0)
    la.add_combination(F.B, g, head, zero, head, work)
    for i in range(head):
        g[i] = F.H_inverse[i] * (g[i] - work[i])
    la.backward(F.H, A.first, A.base, g)
