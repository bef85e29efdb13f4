"""The Newton system as a skyline *head* under a dense *tail*.

    [ H  B' ]    H is diagonal for shared effects under a separable penalty
    [ B  C  ]    B then holds each individual's sums of W x, and C one block X'WX per quantile

The head is eliminated first, which leaves the dense matrix C - B inv(H) B'.
"""

from typing import NamedTuple

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.solvers.structured import dense, matrix, skyline
from pqr_cvx.solvers.structured.stack import Stack

SIGNS = np.random.default_rng(0).choice([-1.0, 1.0], 4099)  # steers the work, not the answer


class Envelope(NamedTuple):
    """The order of the unknowns, and the skyline that it gives."""

    order: Array  # the unknown in each place
    place: Array  # the place of each unknown
    skyline: Array  # first and base, by place
    head: int
    entries: int

    @property
    def tail(self) -> int:
        return len(self.order) - self.head

    def without(self, idle: Array) -> "Envelope":
        """The same, less these unknowns, which no row touches."""
        kept = np.ones(len(self.order), bool)
        kept[self.place[idle]] = False
        before = kept.cumsum() - kept
        first = before[self.skyline[skyline.FIRST][kept]]
        head = int(np.count_nonzero(kept[: self.head]))
        return outline(self.order[kept], before[self.place], first, head)


def outline(order: Array, place: Array, first: Array, head: int) -> Envelope:
    """The envelope of rows that begin at these columns. The tail's rows are stored whole."""
    lengths = np.arange(1, len(order) + 1) - first
    lengths[head:] = len(order)
    ends = lengths.cumsum()
    return Envelope(order, place, np.array([first, ends - lengths - first]), head, int(ends[-1]))


class Bordered:
    def __init__(self, stack: Stack, envelope: Envelope) -> None:
        self.stack, self.envelope = stack, envelope
        self.size, base = len(envelope.place), envelope.skyline[skyline.BASE]
        columns = envelope.place[stack.A.dense]
        self.places = matrix.Places(envelope.place, base, columns, base[columns])
        head, tail, width = envelope.head, envelope.tail, len(envelope.order)
        self.L, self.diagonals = np.empty(envelope.entries), np.empty((4, width))
        self.border = self.L[envelope.entries - tail * width :].reshape(tail, width)
        self.corner, self.span = self.border[:, head:], np.array([[0, head, 0]])
        self.grams = np.empty((len(stack.A.spans), len(stack.A.X), len(stack.A.X)))
        self.products = np.zeros((1, tail, tail))
        self.P_at = self.P_data = stack.P[2]
        if len(self.P_data):
            row, column = envelope.place[stack.P[0]], envelope.place[stack.P[1]]
            lower = row >= column
            self.P_at, self.P_data = base[row[lower]] + column[lower], self.P_data[lower]

    def factorise(self, W: Array) -> None:
        self._assemble(W)
        L, (order, _, shape, head, _), diagonals = self.L, self.envelope, self.diagonals
        if head:
            skyline.eliminate(L, shape, diagonals, 0, head)
            dense.gram(self.border, self.span, diagonals[skyline.PIVOT], self.products)
            self.corner -= self.products[0]
        if len(self.corner) < dense.LARGE:
            skyline.eliminate(L, shape, diagonals, head, len(order))
            return
        sizes = diagonals[skyline.SIZE, head:]
        if not head:
            sizes[:] = np.maximum(self.corner.diagonal(), skyline.EMPTY)
        root = dense.cholesky(self.corner.copy, sizes)
        np.divide(root, root.diagonal(), out=self.corner)
        diagonals[skyline.INVERSE, head:] = root.diagonal() ** -2

    def solve(self, g: Array) -> None:
        factor = self.L, self.envelope.skyline, self.diagonals, self.envelope.order
        skyline.forward(*factor, g)
        skyline.backward(*factor, g)

    def probe(self, quiet: Array) -> Array:
        """A random move with the inverse of the system as its variance, so largest where it is
        weak. ``quiet`` unknowns in the head only follow the others."""
        order, _, shape, head, _ = self.envelope
        noise = np.sqrt(np.abs(self.diagonals[skyline.INVERSE])) * np.resize(SIGNS, len(order))
        is_quiet = np.zeros(self.size, bool)
        is_quiet[quiet] = True
        noise[:head][is_quiet[order[:head]]] = 0
        self.diagonals[skyline.WORK], move = noise, np.zeros(self.size)
        skyline.backward(self.L, shape, self.diagonals, order, move)
        return move

    def _assemble(self, W: Array) -> None:
        A, L = self.stack.A, self.L
        L.fill(0.0)
        dense.gram(A.X, A.spans, W, self.grams)
        matrix.add_dense(A, W, self.grams, self.places, L)
        if len(A.codes):
            matrix.add_layers(A, W, self.places, L)
        if len(self.stack.lifts):
            matrix.add_penalty(A, W, self.stack.lifts, self.places, L)
        if len(self.P_data):
            L[self.P_at] += self.P_data
