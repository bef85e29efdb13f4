"""The matrix A of all rows, stored by its structure, and the compiled products with it.

The loss's rows come first, in *groups*: one for each quantile and piece of the loss. Such a row has

- a dense part, from the regressors X;
- a one for its individual's effect. Each individual's observations are a consecutive *run*;
- one entry in each *layer*. Layers hold the sparse columns, as in the ELLPACK format.

The penalty's rows follow in CSR format. The long side of every array is contiguous, so that inner
loops vectorise. Indices are cast to ``uint64`` to spare them numba's test for negative ones.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import uint64
from scipy import sparse

from pqr_cvx.arrays import Array, Indicators
from pqr_cvx.solvers.problem import Columns, Problem
from pqr_cvx.solvers.structured.jit import helper, kernel

ALWAYS_DENSE = 40  # columns up to which dense products are the quicker, whatever the zeros
MIN_DENSITY = 0.1  # the share of nonzeros below which a column is quicker in a layer
CACHE_OBSERVATIONS, CACHE_COLUMNS = 512, 64  # a block of X that stays in cache while it is reused

Floats4 = tuple[float, float, float, float]
Ints4 = tuple[int, int, int, int]


class Matrix(NamedTuple):
    """Groups share their observations, until ``with_loss_rows`` gives each its own."""

    spans: Array  # by group: its first observation, one past its last, and its first row
    X: Array  # by dense column and observation
    dense: Array  # by group and dense column: the unknown
    starts: Array  # by run: its first observation; then the end
    effects: Array  # by group and run: the unknown
    codes: Array  # by layer and observation: the unknown, less the group's offset
    values: Array  # by layer and observation
    offsets: Array  # by group and layer
    indptr: Array  # these three are the penalty's rows
    indices: Array
    data: Array

    def with_observations(self, observations: Array) -> "Matrix":
        """The loss's rows for these sorted observations, in every group. Empty runs are dropped."""
        starts = observations.searchsorted(self.starts)
        (runs,) = (starts[1:] > starts[:-1]).nonzero()
        return self._replace(
            spans=_shared_spans(len(self.spans), len(observations)),
            X=self.X.take(observations, axis=1),
            starts=np.concatenate([starts[runs], starts[-1:]]),
            effects=self.effects.take(runs, axis=1),
            codes=self.codes.take(observations, axis=1),
            values=self.values.take(observations, axis=1),
        )

    def with_loss_rows(self, kept: Array) -> "Matrix":
        """The matrix with these of the loss's rows, which differ from group to group.

        Runs would shrink to a row or two, over which loops are slow, so effects become a layer.
        """
        shifts = self.spans[:, 2] - self.spans[:, 0]
        spans = kept.searchsorted(self.spans.take([0, 1, 0], axis=1) + shifts[:, None])
        observations = kept - shifts.repeat(spans[:, 1] - spans[:, 0])
        X, codes, values = (a.take(observations, axis=1) for a in (self.X, self.codes, self.values))
        if not self.effects.size:
            return self._replace(spans=spans, X=X, codes=codes, values=values)
        individual = (self.effects[0] - self.effects[0, 0]).repeat(np.diff(self.starts))
        return self._replace(
            spans=spans,
            X=X,
            starts=self.starts[:1],
            effects=np.empty((len(spans), 0), np.int64),
            codes=np.concatenate([individual[None, observations], codes]),
            values=np.concatenate([np.ones((1, len(kept))), values]),
            offsets=np.concatenate([self.effects[:, :1], self.offsets], axis=1),
        )

    def with_penalty_rows(self, is_kept: Array) -> "Matrix":
        lengths = self.indptr[1:] - self.indptr[:-1]
        (entries,) = is_kept.repeat(lengths).nonzero()
        indptr = np.concatenate([self.indptr[:1], lengths[is_kept].cumsum()])
        return self._replace(indptr=indptr, indices=self.indices[entries], data=self.data[entries])


def loss_matrix(problem: Problem) -> Matrix:
    """The loss's rows on all observations, with none of the penalty's."""
    if "loss matrix" not in problem.cache:
        problem.cache["loss matrix"] = _loss_matrix(problem)
    return problem.cache["loss matrix"]


def individual_effects(problem: Problem) -> Columns | None:
    """The block that is stored as runs: the first block of effects, if its codes are sorted."""
    return problem.columns[1] if loss_matrix(problem).effects.size else None


def quantile_of_unknowns(problem: Problem) -> Array:
    """The quantile of each unknown, or -1 if it is shared or is a variable of the penalty."""
    K, quantile = len(problem.pieces.lo), np.full(len(problem.terms.q), -1)
    for matrix, shared, start in problem.columns:
        if not shared:
            quantile[start : start + K * matrix.shape[1]] = np.repeat(np.arange(K), matrix.shape[1])
    return quantile


def _loss_matrix(problem: Problem) -> Matrix:
    N, (K, pieces) = len(problem.y), problem.pieces.lo.shape
    quantile = np.arange(K * pieces)[:, None] // pieces  # by group

    def first_unknown(block: Columns) -> Array:
        return quantile * (0 if block.shared else block.matrix.shape[1]) + block.start

    regressors, *blocks = problem.columns
    starts, effects = np.array([N]), np.empty((len(quantile), 0), np.int64)
    if blocks and _is_runs(blocks[0].matrix):
        individuals = blocks.pop(0)
        levels = np.arange(individuals.matrix.size + 1)
        starts = individuals.matrix.codes.searchsorted(levels)
        effects = first_unknown(individuals) + levels[:-1]

    X, dense_columns, sparse_layers = _split_by_density(regressors.matrix)
    layers = [regressors._replace(matrix=layer) for layer in sparse_layers] + blocks
    codes, values = np.empty((len(layers), N), np.int64), np.empty((len(layers), N))
    offsets = np.empty((len(quantile), len(layers)), np.int64)
    for at, layer in enumerate(layers):
        codes[at], values[at] = layer.matrix.codes, layer.matrix.entries
        offsets[:, at] = first_unknown(layer)[:, 0]

    spans, dense = _shared_spans(len(quantile), N), first_unknown(regressors) + dense_columns
    no_penalty = np.zeros(1, np.int64), np.zeros(0, np.int64), np.zeros(0)
    return Matrix(spans, X, dense, starts, effects, codes, values, offsets, *no_penalty)


def _shared_spans(groups: int, N: int) -> Array:
    return np.array([(0, N, group * N) for group in range(groups)])


def _is_runs(block: Indicators) -> bool:
    return block.values is None and bool((block.codes[1:] >= block.codes[:-1]).all())


def _split_by_density(columns: Any) -> tuple[Array, Array, list[Indicators]]:
    """The dense columns, transposed; their positions; and the other columns as layers."""
    N, width = columns.shape
    if sparse.issparse(columns):
        is_dense = np.bincount(columns.indices, minlength=width) > MIN_DENSITY * N
        X = columns[:, np.flatnonzero(is_dense)].toarray(order="F").T
    else:
        is_dense = np.ones(width, bool)
        if width > ALWAYS_DENSE:
            is_dense = np.count_nonzero(columns, axis=0) > MIN_DENSITY * N
        X = columns.T if is_dense.all() else columns.T[is_dense]
    X = np.require(X, float, ["C", "W"])  # any other kind of array would be compiled for anew
    if len(X) == width:
        return X, np.arange(width), []
    others = np.flatnonzero(~is_dense)
    rest = sparse.csr_array(columns[:, others])
    lengths = np.diff(rest.indptr)
    layers = []
    for depth in range(lengths.max()):  # layer k holds each row's kth nonzero, or else a zero
        codes, values, rows = np.full(N, others[0]), np.zeros(N), np.flatnonzero(lengths > depth)
        at = rest.indptr[rows] + depth
        codes[rows], values[rows] = others[rest.indices[at]], rest.data[at]
        layers.append(Indicators(codes, width, values))
    return X, np.flatnonzero(is_dense), layers


# The products take four dense columns at a time, which share each load from memory.


@helper
def four_columns(a: int, size: int) -> Ints4:
    """Columns a to a + 3. Past the end the last repeats, and the caller ignores the repeats."""
    last = size - 1
    return a, a + (a < last), a + 2 if a + 2 < last else last, a + 3 if a + 3 < last else last


@helper
def _add_scaled(total: Floats4, s: float, x: Floats4) -> Floats4:
    return total[0] + s * x[0], total[1] + s * x[1], total[2] + s * x[2], total[3] + s * x[3]


@helper
def four_sums(X: Array, a: int, w: Array, shift: int, lo: int, hi: int) -> Floats4:
    """Σ X[a + i, j] w[shift + j] over observations lo to hi, for i from 0 to 3."""
    a0, a1, a2, a3 = four_columns(a, len(X))
    total = (0.0, 0.0, 0.0, 0.0)
    for j in range(uint64(lo), uint64(hi)):
        total = _add_scaled(total, w[uint64(shift) + j], (X[a0, j], X[a1, j], X[a2, j], X[a3, j]))
    return total


@kernel
def multiply(A: Matrix, z: Array, out: Array) -> None:
    """out = A z."""
    X, p, row = A.X, len(A.X), 0
    for g in range(len(A.spans)):
        lo, hi, row = A.spans[g, 0], A.spans[g, 1], A.spans[g, 2]
        shift = uint64(row - lo)  # from an observation to its row
        if A.effects.shape[1] == 0:
            for j in range(uint64(lo), uint64(hi)):
                out[shift + j] = 0.0
        for run in range(A.effects.shape[1]):
            effect = z[A.effects[g, run]]
            for j in range(uint64(A.starts[run]), uint64(A.starts[run + 1])):
                out[shift + j] = effect
        for layer in range(len(A.codes)):
            offset = A.offsets[g, layer]
            for j in range(uint64(lo), uint64(hi)):
                out[shift + j] += A.values[layer, j] * z[uint64(offset + A.codes[layer, j])]
        for a in range(0, p, 4):
            a0, a1, a2, a3 = four_columns(a, p)
            z0, z1 = z[A.dense[g, a0]], z[A.dense[g, a1]] if a1 > a0 else 0.0
            z2, z3 = z[A.dense[g, a2]] if a2 > a1 else 0.0, z[A.dense[g, a3]] if a3 > a2 else 0.0
            for j in range(uint64(lo), uint64(hi)):
                out[shift + j] += z0 * X[a0, j] + z1 * X[a1, j] + z2 * X[a2, j] + z3 * X[a3, j]
        row += hi - lo
    for i in range(len(A.indptr) - 1):
        total = 0.0
        for at in range(A.indptr[i], A.indptr[i + 1]):
            total += A.data[uint64(at)] * z[uint64(A.indices[uint64(at)])]
        out[row + i] = total


@kernel
def add_transposed(A: Matrix, d: Array, out: Array) -> None:
    """out += A'd."""
    p, row = len(A.X), 0
    for g in range(len(A.spans)):
        lo, hi, row = A.spans[g, 0], A.spans[g, 1], A.spans[g, 2]
        shift = uint64(row - lo)
        for run in range(A.effects.shape[1]):
            total = 0.0
            for j in range(uint64(A.starts[run]), uint64(A.starts[run + 1])):
                total += d[shift + j]
            out[A.effects[g, run]] += total
        for layer in range(len(A.codes)):
            offset = A.offsets[g, layer]
            for j in range(uint64(lo), uint64(hi)):
                out[uint64(offset + A.codes[layer, j])] += A.values[layer, j] * d[shift + j]
        for a in range(0, p, 4):
            sums = four_sums(A.X, a, d, row - lo, lo, hi)
            for i in range(4 if a + 4 < p else p - a):
                out[A.dense[g, a + i]] += sums[i]
        row += hi - lo
    for i in range(len(A.indptr) - 1):
        for at in range(A.indptr[i], A.indptr[i + 1]):
            out[uint64(A.indices[uint64(at)])] += A.data[uint64(at)] * d[row + i]


@helper
def _tile(X: Array, W: Array, shift: int, a: int, b: int, lo: int, hi: int) -> Any:
    """The 4 × 4 entries of X diag(W) X' from (a, b) on, by row, over observations lo to hi."""
    (a0, a1, a2, a3), (b0, b1, b2, b3) = four_columns(a, len(X)), four_columns(b, len(X))
    s0 = s1 = s2 = s3 = (0.0, 0.0, 0.0, 0.0)
    for j in range(uint64(lo), uint64(hi)):
        w, x = W[uint64(shift) + j], (X[b0, j], X[b1, j], X[b2, j], X[b3, j])
        s0 = _add_scaled(s0, w * X[a0, j], x)
        s1 = _add_scaled(s1, w * X[a1, j], x)
        s2 = _add_scaled(s2, w * X[a2, j], x)
        s3 = _add_scaled(s3, w * X[a3, j], x)
    return s0 + s1 + s2 + s3


@kernel
def gram(X: Array, spans: Array, W: Array, out: Array) -> None:
    """The lower triangle of out[g] becomes X diag(W) X' over group g's observations.

    It is written by hand because it measured 3.5 to 17 times OpenBLAS's speed at 4 to 32 columns.
    """
    p = len(X)
    for g in range(len(spans)):
        shift, end = spans[g, 2] - spans[g, 0], spans[g, 1]
        for a in range(p):
            for b in range(a + 1):
                out[g, a, b] = 0.0
        for lo in range(spans[g, 0], end, CACHE_OBSERVATIONS):
            hi = min(lo + CACHE_OBSERVATIONS, end)
            for left in range(0, p, CACHE_COLUMNS):
                for a in range(left, p, 4):
                    for b in range(left, min(a + 1, left + CACHE_COLUMNS), 4):
                        sums = _tile(X, W, shift, a, b, lo, hi)
                        for i in range(4 if a + 4 < p else p - a):
                            for k in range(4 if b + 4 < p else p - b):
                                out[g, a + i, b + k] += sums[4 * i + k]
