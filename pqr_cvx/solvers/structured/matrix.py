"""The matrix A of all rows, held by its structure, and the compiled products with it.

The loss's rows come first, in *groups*: one for each quantile and piece. A row of a group has a
dense part, one individual's effect, and one entry in each *layer* of sparse columns. The penalty's
rows follow in CSR form.

The long side of every array is contiguous, so that inner loops vectorise. Unsigned indices spare
them numba's test for negative ones.
"""

from typing import Any, NamedTuple

from numba import uint64

from pqr_cvx.arrays import Array
from pqr_cvx.solvers.structured.compiled import helper, kernel

CHUNK, BLOCK = 512, 64  # observations and columns in one pass, which then stays in cache

Four = tuple[float, float, float, float]
Ints = tuple[int, int, int, int]


class Matrix(NamedTuple):
    """Groups may share observations, or each have their own."""

    spans: Array  # by group: its first observation, one past its last, and its first row
    X: Array  # by dense column and observation
    dense: Array  # by group and dense column: the unknown
    starts: Array  # by group and run of one individual: its first observation; then the end
    effects: Array  # by group and run: the unknown
    codes: Array  # by layer and observation: the unknown, less the group's offset
    values: Array  # by layer and observation
    offsets: Array  # by group and layer
    indptr: Array
    indices: Array
    data: Array


@helper
def _four(a: int, size: int) -> Ints:
    """Columns a to a + 3. Past the end the last repeats, and the caller ignores the repeats."""
    last = size - 1
    return a, a + (a < last), a + 2 if a + 2 < last else last, a + 3 if a + 3 < last else last


@helper
def _add_scaled(total: Four, s: float, x: Four) -> Four:
    return total[0] + s * x[0], total[1] + s * x[1], total[2] + s * x[2], total[3] + s * x[3]


@helper
def _four_sums(X: Array, a: int, w: Array, shift: int, lo: int, hi: int) -> Four:
    """Σ X[a + i, j] w[shift + j] over observations lo to hi, for i from 0 to 3."""
    a0, a1, a2, a3 = _four(a, len(X))
    total = (0.0, 0.0, 0.0, 0.0)
    for j in range(uint64(lo), uint64(hi)):
        total = _add_scaled(total, w[uint64(shift) + j], (X[a0, j], X[a1, j], X[a2, j], X[a3, j]))
    return total


@helper
def _address(base: Array, i: int, j: int) -> int:
    """Where a skyline matrix keeps its entry (i, j)."""
    return uint64(base[uint64(i)] + j if i > j else base[uint64(j)] + i)


@kernel
def multiply(A: Matrix, z: Array, out: Array) -> None:
    """out = A z."""
    X, p, row = A.X, len(A.X), 0
    for g in range(len(A.spans)):
        lo, hi, row = A.spans[g, 0], A.spans[g, 1], A.spans[g, 2]
        shift = uint64(row - lo)
        if A.effects.shape[1] == 0:
            for j in range(uint64(lo), uint64(hi)):
                out[shift + j] = 0.0
        for run in range(A.effects.shape[1]):
            effect = z[A.effects[g, run]]
            for j in range(uint64(A.starts[g, run]), uint64(A.starts[g, run + 1])):
                out[shift + j] = effect
        for layer in range(len(A.codes)):
            own = z[A.offsets[g, layer] :]
            for j in range(uint64(lo), uint64(hi)):
                out[shift + j] += A.values[layer, j] * own[uint64(A.codes[layer, j])]
        for a in range(0, p, 4):
            a0, a1, a2, a3 = _four(a, p)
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
            for j in range(uint64(A.starts[g, run]), uint64(A.starts[g, run + 1])):
                total += d[shift + j]
            out[A.effects[g, run]] += total
        for layer in range(len(A.codes)):
            own = out[A.offsets[g, layer] :]
            for j in range(uint64(lo), uint64(hi)):
                own[uint64(A.codes[layer, j])] += A.values[layer, j] * d[shift + j]
        for a in range(0, p, 4):
            sums = _four_sums(A.X, a, d, row - lo, lo, hi)
            for i in range(4 if a + 4 < p else p - a):
                out[A.dense[g, a + i]] += sums[i]
        row += hi - lo
    for i in range(len(A.indptr) - 1):
        for at in range(A.indptr[i], A.indptr[i + 1]):
            out[uint64(A.indices[uint64(at)])] += A.data[uint64(at)] * d[row + i]


@helper
def _tile(X: Array, W: Array, shift: int, corner: tuple[int, int], lo: int, hi: int) -> Any:
    """Sixteen entries of X diag(W) X' from this corner, by row, over observations lo to hi."""
    (a0, a1, a2, a3), (b0, b1, b2, b3) = _four(corner[0], len(X)), _four(corner[1], len(X))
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
    """The lower triangle of out[g] becomes X diag(W) X' over group g's observations."""
    p = len(X)
    for g in range(len(spans)):
        shift, end = spans[g, 2] - spans[g, 0], spans[g, 1]
        for a in range(p):
            for b in range(a + 1):
                out[g, a, b] = 0.0
        for lo in range(spans[g, 0], end, CHUNK):
            hi = lo + CHUNK if lo + CHUNK < end else end
            for left in range(0, p, BLOCK):
                for a in range(left, p, 4):
                    for b in range(left, a + 1 if a < left + BLOCK else left + BLOCK, 4):
                        sums = _tile(X, W, shift, (a, b), lo, hi)
                        for i in range(4 if a + 4 < p else p - a):
                            for k in range(4 if b + 4 < p else p - b):
                                out[g, a + i, b + k] += sums[4 * i + k]


@kernel
def add_squares(X: Array, root: Array, work: Array, out: Array) -> None:
    """out += the squared length of each column of root @ X, where root is lower triangular."""
    for lo in range(0, len(out), len(work)):
        first, count = uint64(lo), uint64(min(len(work), len(out) - lo))
        for a in range(len(X)):
            for j in range(count):
                work[j] = root[a, a] * X[a, first + j]
            for b in range(a):
                factor = root[a, b]
                for j in range(count):
                    work[j] += factor * X[b, first + j]
            for j in range(count):
                out[first + j] += work[j] * work[j]


# The kernels below add parts of A'WA to a skyline matrix L.


class Places(NamedTuple):
    """Where things are in a skyline matrix L. Its entry (i, j), for j <= i, is at base[i] + j."""

    place: Array  # by unknown: its row of L
    base: Array  # by row
    dense: Array  # by group and dense column: its place
    dense_base: Array  # and that row's base


@helper
def _dense_address(at: Places, g: int, a: int, j: int) -> int:
    """Where L keeps the product of group g's dense column a with the unknown in place j."""
    i = at.dense[g, a]
    return uint64(at.dense_base[g, a] + j if i > j else at.base[uint64(j)] + i)


@helper
def _add_four(L: Array, at: Places, g: int, columns: Ints, j: int, values: Four) -> None:
    """Add to four of those products, leaving out the columns that ``_four`` repeated."""
    a0, a1, a2, a3 = columns
    L[_dense_address(at, g, uint64(a0), j)] += values[0]
    L[_dense_address(at, g, uint64(a1), j)] += values[1] if a1 > a0 else 0.0
    L[_dense_address(at, g, uint64(a2), j)] += values[2] if a2 > a1 else 0.0
    L[_dense_address(at, g, uint64(a3), j)] += values[3] if a3 > a2 else 0.0


@kernel
def add_dense(A: Matrix, W: Array, grams: Array, at: Places, L: Array) -> None:
    """The products among dense columns and effects."""
    p = len(A.X)
    for g in range(len(A.spans)):
        shift, starts = A.spans[g, 2] - A.spans[g, 0], A.starts[g]
        for run in range(A.effects.shape[1]):
            total, effect = 0.0, at.place[uint64(A.effects[g, run])]
            for j in range(uint64(starts[run]), uint64(starts[run + 1])):
                total += W[uint64(shift) + j]
            L[uint64(at.base[uint64(effect)] + effect)] += total
        for a in range(0, p, 4):
            columns = _four(a, p)
            for run in range(A.effects.shape[1]):
                sums = _four_sums(A.X, a, W, shift, starts[run], starts[run + 1])
                _add_four(L, at, g, columns, at.place[uint64(A.effects[g, run])], sums)
        for a in range(p):
            for b in range(a + 1):
                L[_dense_address(at, g, a, at.dense[g, b])] += grams[g, a, b]


@kernel
def add_layers(A: Matrix, W: Array, at: Places, L: Array) -> None:
    """The products of each layer with the effects, the earlier layers and the dense columns."""
    X, codes, values, place, base = A.X, A.codes, A.values, at.place, at.base
    for g in range(len(A.spans)):
        lo, hi = uint64(A.spans[g, 0]), uint64(A.spans[g, 1])
        shift, first = uint64(A.spans[g, 2] - A.spans[g, 0]), len(base)
        for a in range(len(X)):
            first = at.dense[g, a] if at.dense[g, a] < first else first
        for layer in range(len(codes)):
            own = place[A.offsets[g, layer] :]
            for run in range(A.effects.shape[1]):
                effect = place[A.effects[g, run]]
                for j in range(uint64(A.starts[g, run]), uint64(A.starts[g, run + 1])):
                    i = own[uint64(codes[layer, j])]
                    L[_address(base, i, effect)] += W[shift + j] * values[layer, j]
            for other in range(layer):
                others = place[A.offsets[g, other] :]
                for j in range(lo, hi):
                    i, k = own[uint64(codes[layer, j])], others[uint64(codes[other, j])]
                    L[_address(base, i, k)] += W[shift + j] * values[layer, j] * values[other, j]
            for j in range(lo, hi):
                i, w = own[uint64(codes[layer, j])], W[shift + j] * values[layer, j]
                L[uint64(base[uint64(i)] + i)] += w * values[layer, j]
                if i < first:  # the usual order, which is twice as quick when written out
                    for a in range(uint64(len(X))):
                        L[uint64(at.dense_base[g, a] + i)] += w * X[a, j]
                else:
                    for a in range(uint64(len(X))):
                        L[_dense_address(at, g, a, i)] += w * X[a, j]


@kernel
def add_penalty(A: Matrix, W: Array, lifts: Array, at: Places, L: Array) -> None:
    """The penalty's rows. A long one is the row of an unknown of its own, ``lifts[i]``."""
    indices, data, place, base = A.indices, A.data, at.place, at.base
    for i in range(len(lifts)):
        lo, hi, w = uint64(A.indptr[i]), uint64(A.indptr[i + 1]), W[len(W) - len(lifts) + i]
        if lifts[i] >= 0:
            lift = place[lifts[i]]
            L[base[lift] + lift] = -1 / w
            for a in range(lo, hi):
                L[_address(base, lift, place[uint64(indices[a])])] = data[a]
            continue
        for a in range(lo, hi):
            row, scaled = place[uint64(indices[a])], w * data[a]
            for b in range(lo, a + uint64(1)):
                L[_address(base, row, place[uint64(indices[b])])] += scaled * data[b]
