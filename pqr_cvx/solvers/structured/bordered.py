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


class Envelope(NamedTuple):
    """The order of the unknowns, and the skyline that it gives."""

    order: Array  # the unknown in each place
    place: Array  # the place of each unknown
    skyline: Array  # first and base, by place
    head: int
    entries: int


class Bordered:
    def __init__(self, stack: Stack, envelope: Envelope) -> None:
        self.stack, self.envelope = stack, envelope
        self.size, head = len(envelope.order), envelope.head
        tail, self.base = self.size - head, envelope.skyline[skyline.BASE]
        self.L, self.diagonals = np.empty(envelope.entries), np.empty((4, self.size))
        self.border = self.L[envelope.entries - tail * self.size :].reshape(tail, self.size)
        self.corner, self.span = self.border[:, head:], np.array([[0, head, 0]])
        self.grams = np.empty((len(stack.A.spans), len(stack.A.X), len(stack.A.X)))
        self.products = np.zeros((1, tail, tail))
        self.P_at = self.P_data = stack.P[2]
        if len(self.P_data):
            row, column = envelope.place[stack.P[0]], envelope.place[stack.P[1]]
            lower = row >= column
            self.P_at, self.P_data = self.base[row[lower]] + column[lower], self.P_data[lower]

    def factorise(self, W: Array) -> None:
        self._assemble(W)
        L, (_, _, outline, head, _), diagonals = self.L, self.envelope, self.diagonals
        if head:
            skyline.eliminate(L, outline, diagonals, 0, head)
            dense.gram(self.border, self.span, diagonals[skyline.PIVOT], self.products)
            self.corner -= self.products[0]
        if len(self.corner) < dense.WIDE:
            skyline.eliminate(L, outline, diagonals, head, self.size)
            return
        sizes = diagonals[skyline.SIZE, head:]
        if not head:
            sizes[:] = np.maximum(self.corner.diagonal(), skyline.EMPTY)
        root = dense.cholesky(self.corner.copy, sizes)
        np.divide(root, root.diagonal(), out=self.corner)
        diagonals[skyline.INVERSE, head:] = root.diagonal() ** -2

    def solve(self, g: Array) -> None:
        skyline.solve(self.L, self.envelope.skyline, self.diagonals, self.envelope.order, g)

    def diagonal(self) -> Array:
        return self.diagonals[skyline.SIZE, self.envelope.place]

    def _assemble(self, W: Array) -> None:
        A, L, place = self.stack.A, self.L, self.envelope.place
        L.fill(0.0)
        dense.gram(A.X, A.spans, W, self.grams)
        matrix.add_dense(A, W, self.grams, place, self.base, L)
        if len(A.codes):
            matrix.add_layers(A, W, place, self.base, L)
        if len(self.stack.lifts):
            matrix.add_penalty(A, W, self.stack.lifts, place, self.base, L)
        if len(self.P_data):
            L[self.P_at] += self.P_data
