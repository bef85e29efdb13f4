"""The normal equations by an envelope L D L' factorisation (Jennings 1966; George and Liu 1981).

    [ H  B' ]    the *leading* block H is diagonal, for shared effects under a separable penalty
    [ B  C  ]    the dense *border* then has each individual's sums of W x in B, and X'WX in C

H is eliminated first, which leaves the dense Schur complement C - B inv(H) B'.

Row i is stored from its first nonzero to the diagonal, with entry (i, j) at L[base[i] + j]. The
factor has no fill outside that envelope, so one routine serves a diagonal, banded or dense H at
its natural cost.
"""

from typing import NamedTuple

import numpy as np
from numba import uint64

from pqr_cvx.arrays import Array
from pqr_cvx.solvers.structured.jit import compiled_as, helper, kernel
from pqr_cvx.solvers.structured.linear_systems import dense
from pqr_cvx.solvers.structured.matrix import Floats4, Ints4, Matrix, four_columns, four_sums
from pqr_cvx.solvers.structured.stack import Stack

ORIGINAL, PIVOT, INVERSE, WORK = range(4)  # the lines of ``diagonals``: A'WA's, D, inv(D), scratch
ZERO_PIVOT = 1e-14  # a pivot this small against its original diagonal entry is rounding error
EMPTY_DIAGONAL = 1e-8  # the diagonal entry given to an unknown that has none
ENVELOPE_RATE = 3e9  # multiplications a second in ``_eliminate``
LAPACK_COLUMNS = 128  # from which LAPACK factorises the Schur complement the quicker
SMALL_ENTRIES = 100_000  # in a factor that takes a few milliseconds at most


class Envelope(NamedTuple):
    """An order of the unknowns, and the envelope that it gives. A *position* is a row of L."""

    order: Array  # the unknown in each position
    position: Array  # of each unknown
    first: Array  # by position: the column at which its row begins
    base: Array  # by position
    leading: int  # how many positions H has
    entries: int

    @classmethod
    def of(cls, order: Array, position: Array, first: Array, leading: int) -> "Envelope":
        lengths = np.arange(1, len(order) + 1) - first
        lengths[leading:] = len(order)  # the border is stored as a rectangle
        ends = lengths.cumsum()
        return cls(order, position, first, ends - lengths - first, leading, int(ends[-1]))

    @property
    def border(self) -> int:
        return len(self.order) - self.leading

    def without(self, unknowns: Array) -> "Envelope":
        """The envelope without these unknowns, which no row may touch."""
        is_kept = np.ones(len(self.order), bool)
        is_kept[self.position[unknowns]] = False
        moved_to = is_kept.cumsum() - is_kept
        first, leading = moved_to[self.first[is_kept]], np.count_nonzero(is_kept[: self.leading])
        return Envelope.of(self.order[is_kept], moved_to[self.position], first, int(leading))


def multiplications(first: Array) -> float:
    """How many it takes to factorise an envelope whose rows begin at these columns."""
    heights = np.cumsum(np.bincount(first, minlength=len(first))) - np.arange(len(first))
    return float(np.square(heights, dtype=float).sum() / 2)


class Addresses(NamedTuple):
    """What assembly needs to find an entry of L. The dense columns' are looked up in advance."""

    position: Array
    base: Array
    dense_position: Array  # by group and dense column
    dense_base: Array


class EnvelopeSystem(NamedTuple):
    """P + A'WA and its factor. This is a tuple of arrays, so that compiled code can take it."""

    A: Matrix
    augmented: Array
    P: tuple[Array, Array, Array]
    envelope: Envelope
    addresses: Addresses
    L: Array
    border: Array  # [B C], a view of L
    diagonals: Array
    grams: Array  # X'WX by group
    leading_span: Array  # H's columns, as one group for ``dense.gram``
    update: Array  # B inv(H) B'

    @classmethod
    def of(cls, stack: Stack, envelope: Envelope) -> "EnvelopeSystem":
        A, border, width = stack.A, envelope.border, len(envelope.order)
        L, dense_position = np.empty(envelope.entries), envelope.position[A.dense]
        dense_base = envelope.base[dense_position]
        return cls(
            A=A,
            augmented=stack.augmented,
            P=stack.P,
            envelope=envelope,
            addresses=Addresses(envelope.position, envelope.base, dense_position, dense_base),
            L=L,
            border=L[len(L) - border * width :].reshape(border, width),
            diagonals=np.empty((4, width)),
            grams=np.empty((len(A.spans), len(A.X), len(A.X))),
            leading_span=np.array([[0, envelope.leading, 0]]),
            update=np.zeros((1, border, border)),
        )

    @property
    def size(self) -> int:
        return len(self.envelope.position)

    @property
    def is_small(self) -> bool:
        """Whether a factorisation is quick, and needs neither BLAS nor LAPACK."""
        return self.envelope.border < LAPACK_COLUMNS and len(self.L) < SMALL_ENTRIES

    def factorise(self, W: Array) -> None:
        A, L, at = self.A, self.L, self.addresses
        L.fill(0.0)
        dense.gram(A.X, A.spans, W, self.grams)
        _add_dense_and_effects(A, W, self.grams, at, L)
        if len(A.codes):
            _add_layers(A, W, at, L)
        if len(self.augmented) or len(self.P[2]):
            _add_penalty(A, W, self.augmented, self.P, at, L)

        leading = self.envelope.leading
        if leading:
            zero = np.int64(0)  # for a literal, numba would compile ``_eliminate`` again
            _eliminate(L, self.envelope, self.diagonals, zero, leading)
            dense.gram(self.border, self.leading_span, self.diagonals[PIVOT], self.update)
            _subtract_update(self.border, self.update, leading)
        _factorise_schur_complement(self)

    def solve(self, g: Array) -> None:
        """Overwrite g with inv(P + A'WA) g."""
        _substitute(self.L, self.envelope, self.diagonals, g)


# Factorisation


@helper
def _dot(x: Array, i: int, y: Array, j: int, length: int) -> float:
    total = 0.0
    for k in range(uint64(length)):
        total += x[uint64(i) + k] * y[uint64(j) + k]
    return total


@helper
def _four_rows_begin_by(first: Array, i: int, lo: int) -> bool:
    return (first[i] <= lo) & (first[i + 1] <= lo) & (first[i + 2] <= lo) & (first[i + 3] <= lo)


@helper
def _reduce_four_rows(L: Array, first: Array, base: Array, i: int, lo: int, hi: int) -> None:
    """Forward substitution in columns lo to hi of rows i to i + 3, which share each load."""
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
def _eliminate(L: Array, envelope: Envelope, diagonals: Array, lo: int, hi: int) -> None:
    """Factorise columns lo to hi row by row, once the earlier columns' update has been subtracted.

    Rows past hi get their entries in these columns too. A pivot that is lost in rounding marks a
    direction in which the objective is flat, and its inverse is taken as zero.
    """
    first, base = envelope.first, envelope.base
    is_diagonal = True  # whether the block is so far. If it is, there is nothing to substitute
    done_rows = done_columns = lo  # how far ``_reduce_four_rows`` has worked ahead
    for i in range(lo, len(first)):
        row, left, right = base[i], max(first[i], lo), min(i, hi)
        if lo == 0:  # the diagonal is still that of P + A'WA
            if L[row + i] == 0:
                L[row + i] = EMPTY_DIAGONAL
            diagonals[ORIGINAL, i] = L[row + i]

        # Forward substitution turns the row into that of L D.
        if left < i < hi:
            is_diagonal = False
        if not is_diagonal:
            if done_rows <= i < len(first) - 3 and _four_rows_begin_by(first, i, lo):
                _reduce_four_rows(L, first, base, i, lo, right)
                done_rows, done_columns = i + 4, right
            for j in range(done_columns if i < done_rows else left, right):
                k = max(first[j], left)
                L[row + j] -= _dot(L, row + k, L, base[j] + k, j - k)

        # Dividing by D gives the row of L, and the pivot.
        pivot = L[row + i]
        for column in range(uint64(left), uint64(max(right, left))):
            entry = L[uint64(row) + column]
            L[uint64(row) + column] = entry * diagonals[INVERSE, column]
            pivot -= entry * entry * diagonals[INVERSE, column]
        if i < hi:
            least = ZERO_PIVOT * diagonals[ORIGINAL, i]  # negative for an augmented row
            is_nonzero = pivot > least if least >= 0 else pivot < least
            diagonals[PIVOT, i], diagonals[INVERSE, i] = pivot, 1 / pivot if is_nonzero else 0.0


@kernel
def _subtract_update(border: Array, update: Array, leading: int) -> None:
    """Turn C into the Schur complement."""
    for i in range(len(border)):
        for j in range(uint64(i + 1)):
            border[i, uint64(leading) + j] -= update[0, i, j]


def _eliminate_border(system: EnvelopeSystem) -> None:
    envelope = system.envelope
    _eliminate(system.L, envelope, system.diagonals, envelope.leading, len(envelope.order))


@compiled_as(_eliminate_border)
def _factorise_schur_complement(system: EnvelopeSystem) -> None:
    if system.envelope.border < LAPACK_COLUMNS:
        _eliminate_border(system)
        return
    leading = system.envelope.leading
    schur, original = system.border[:, leading:], system.diagonals[ORIGINAL, leading:]
    if not leading:
        original[:] = np.maximum(schur.diagonal(), EMPTY_DIAGONAL)
    factor = dense.cholesky(schur.copy, original)
    np.divide(factor, factor.diagonal(), out=schur)
    system.diagonals[INVERSE, leading:] = factor.diagonal() ** -2


@kernel
def _substitute(L: Array, envelope: Envelope, diagonals: Array, g: Array) -> None:
    """Forward and back substitution: g becomes inv(L D L') g."""
    order, first, base, x = envelope.order, envelope.first, envelope.base, diagonals[WORK]
    for i in range(len(order)):
        x[i] = g[uint64(order[i])]
        if first[i] < i:
            x[i] -= _dot(L, base[i] + first[i], x, first[i], i - first[i])
    for i in range(len(order)):
        x[i] *= diagonals[INVERSE, i]
    for back in range(len(order)):
        last = uint64(len(order) - 1 - back)
        row, value = uint64(base[last]), x[last]
        g[uint64(order[last])] = value
        for j in range(uint64(first[last]), last):
            x[j] -= L[row + j] * value


# Assembly: each kernel adds a part of P + A'WA to L.


@helper
def _address(base: Array, i: int, j: int) -> int:
    """Where L keeps the entry for positions i and j, in either order."""
    return uint64(base[uint64(i)] + j if i > j else base[uint64(j)] + i)


@helper
def _dense_address(at: Addresses, g: int, a: int, j: int) -> int:
    """Where L keeps the entry for group g's dense column a and position j."""
    i = at.dense_position[g, a]
    return uint64(at.dense_base[g, a] + j if i > j else at.base[uint64(j)] + i)


@helper
def _add_four(L: Array, at: Addresses, g: int, columns: Ints4, j: int, values: Floats4) -> None:
    """Add to four such entries, leaving out the columns that ``four_columns`` repeated."""
    a0, a1, a2, a3 = columns
    L[_dense_address(at, g, uint64(a0), j)] += values[0]
    L[_dense_address(at, g, uint64(a1), j)] += values[1] if a1 > a0 else 0.0
    L[_dense_address(at, g, uint64(a2), j)] += values[2] if a2 > a1 else 0.0
    L[_dense_address(at, g, uint64(a3), j)] += values[3] if a3 > a2 else 0.0


@kernel
def _add_dense_and_effects(A: Matrix, W: Array, grams: Array, at: Addresses, L: Array) -> None:
    """The products among the dense columns and the effects."""
    p, starts = len(A.X), A.starts
    for g in range(len(A.spans)):
        shift = A.spans[g, 2] - A.spans[g, 0]
        for run in range(A.effects.shape[1]):
            total, effect = 0.0, at.position[uint64(A.effects[g, run])]
            for j in range(uint64(starts[run]), uint64(starts[run + 1])):
                total += W[uint64(shift) + j]
            L[uint64(at.base[uint64(effect)] + effect)] += total
        for a in range(0, p, 4):
            columns = four_columns(a, p)
            for run in range(A.effects.shape[1]):
                sums = four_sums(A.X, a, W, shift, starts[run], starts[run + 1])
                _add_four(L, at, g, columns, at.position[uint64(A.effects[g, run])], sums)
        for a in range(p):
            for b in range(a + 1):
                L[_dense_address(at, g, a, at.dense_position[g, b])] += grams[g, a, b]


@kernel
def _add_layers(A: Matrix, W: Array, at: Addresses, L: Array) -> None:
    """The products of each layer with the effects, the earlier layers, itself and X."""
    X, codes, values, position, base = A.X, A.codes, A.values, at.position, at.base
    for g in range(len(A.spans)):
        lo, hi = uint64(A.spans[g, 0]), uint64(A.spans[g, 1])
        shift, first_dense = uint64(A.spans[g, 2] - A.spans[g, 0]), len(base)
        for a in range(len(X)):
            first_dense = min(first_dense, at.dense_position[g, a])
        for layer in range(len(codes)):
            offset = A.offsets[g, layer]
            for run in range(A.effects.shape[1]):
                effect = position[A.effects[g, run]]
                for j in range(uint64(A.starts[run]), uint64(A.starts[run + 1])):
                    i = position[uint64(offset + codes[layer, j])]
                    L[_address(base, i, effect)] += W[shift + j] * values[layer, j]
            for other in range(layer):
                other_offset = A.offsets[g, other]
                for j in range(lo, hi):
                    i = position[uint64(offset + codes[layer, j])]
                    k = position[uint64(other_offset + codes[other, j])]
                    L[_address(base, i, k)] += W[shift + j] * values[layer, j] * values[other, j]
            for j in range(lo, hi):
                i, w = position[uint64(offset + codes[layer, j])], W[shift + j] * values[layer, j]
                L[uint64(base[uint64(i)] + i)] += w * values[layer, j]
                if i < first_dense:  # the usual order, and twice as quick without the test
                    for a in range(uint64(len(X))):
                        L[uint64(at.dense_base[g, a] + i)] += w * X[a, j]
                else:
                    for a in range(uint64(len(X))):
                        L[_dense_address(at, g, a, i)] += w * X[a, j]


@kernel
def _add_penalty(
    A: Matrix, W: Array, augmented: Array, P: tuple[Array, Array, Array], at: Addresses, L: Array
) -> None:
    """The penalty's rows, and P. An augmented row a adds the row [a', -1 / W] of its own."""
    indices, data, position, base = A.indices, A.data, at.position, at.base
    for i in range(len(augmented)):
        lo, hi, w = uint64(A.indptr[i]), uint64(A.indptr[i + 1]), W[len(W) - len(augmented) + i]
        if augmented[i] >= 0:
            own = position[augmented[i]]
            L[base[own] + own] = -1 / w
            for a in range(lo, hi):
                L[_address(base, own, position[uint64(indices[a])])] = data[a]
            continue
        for a in range(lo, hi):
            row, scaled = position[uint64(indices[a])], w * data[a]
            for b in range(lo, a + uint64(1)):
                L[_address(base, row, position[uint64(indices[b])])] += scaled * data[b]
    rows, columns, entries = P
    for k in range(len(entries)):
        if rows[k] >= columns[k]:
            L[_address(base, position[rows[k]], position[columns[k]])] += entries[k]
