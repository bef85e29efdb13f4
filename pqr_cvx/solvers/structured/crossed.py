"""The Newton system as a general sparse matrix S, under a border for the dense columns.

    [ S  B ]    S holds every block of effects, the sparse columns and the penalty's variables
    [ B' C ]

S is eliminated first, which leaves the dense matrix C - B' inv(S) B.
"""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from pqr_cvx.arrays import Array, largest_by_column
from pqr_cvx.solvers.structured import dense
from pqr_cvx.solvers.structured.limits import refuse_factor
from pqr_cvx.solvers.structured.peeling import Peeled
from pqr_cvx.solvers.structured.skyline import EMPTY
from pqr_cvx.solvers.structured.stack import Stack, penalty_rows


class Crossed:
    def __init__(self, stack: Stack) -> None:
        self.stack, A = stack, stack.A
        self.size = max(len(stack.q), stack.lifts.max(initial=0) + 1)
        self.tail, at = np.unique(A.dense, return_inverse=True)
        self.columns = at.reshape(A.dense.shape)
        refuse_factor(3 * len(self.tail) * self.size)
        head = np.delete(np.arange(self.size), self.tail)
        Z = _sparse_part(stack, self.size)
        ones = self._penalty(np.ones(len(stack.lifts)), np.ones(len(A.data)), np.ones_like)
        graph = (abs(Z.T) @ abs(Z) + abs(ones))[head][:, head]
        self.S = Peeled(sparse.csr_array(graph))
        self.head = head[self.S.order]
        # With entries of one, S is a graph's Laplacian, on which its preconditioner relies.
        largest = largest_by_column(Z)
        self.units = 1 / np.where(largest > 0, largest, 1.0)
        self.units[self.tail] = 1.0
        Z.data *= self.units[Z.indices]
        self.Z = Z[:, self.head]
        self.Zt = self.Z.T.tocsr()
        self.parts = [self.Z[row : row + hi - lo].T for lo, hi, row in A.spans]
        self.grams = np.empty((len(A.spans), len(A.X), len(A.X)))

    def factorise(self, W: Array) -> None:
        A, losses = self.stack.A, self.stack.losses
        penalty = self._penalty(W[losses:], A.data, np.asarray)
        rows = np.repeat(self.units, np.diff(penalty.indptr))
        penalty.data *= rows * self.units[penalty.indices]
        top = penalty[self.head]
        weighted = self.Zt.copy()
        weighted.data *= W[weighted.indices]
        S = weighted @ self.Z + top[:, self.head]
        B, C = top[:, self.tail].toarray(), penalty[self.tail][:, self.tail].toarray()
        dense.gram(A.X, A.spans, W, self.grams)
        for part, gram, at, (lo, hi, row) in zip(
            self.parts, self.grams, self.columns, A.spans, strict=True
        ):
            B[:, at] += part @ (A.X[:, lo:hi] * W[row : row + hi - lo]).T
            C[np.ix_(at, at)] += np.tril(gram)
        self.sizes = np.empty(self.size)
        self.sizes[self.head], self.sizes[self.tail] = S.diagonal(), C.diagonal()
        self.sizes[self.sizes == 0] = EMPTY
        self.S.factorise(S, self.sizes[self.head])
        self.B, self.reduced = B, self.S.solve(B)
        C -= B.T @ self.reduced
        self.root = dense.cholesky(C.copy, self.sizes[self.tail]) if len(C) else C

    def solve(self, g: Array) -> None:
        g *= self.units
        alone = self.S.solve(g[self.head, None])[:, 0]
        tail = dense.solve(self.root, g[self.tail] - alone @ self.B)
        g[self.head], g[self.tail] = alone - self.reduced @ tail, tail
        g *= self.units

    def _penalty(self, W: Array, data: Array, of: Callable[[Array], Array]) -> sparse.csr_array:
        """P + A'WA over the penalty's rows, with the lifted ones as unknowns."""
        A, lifts, (row, column, curvature) = self.stack.A, self.stack.lifts, self.stack.P
        shape, rows = (self.size, self.size), penalty_rows(A.indptr, A.indices, data, self.size)
        short = sparse.diags_array(np.where(lifts < 0, W, 0.0)) @ rows
        total = sparse.csr_array((of(curvature), (row, column)), shape) + rows.T @ short
        lifted = np.flatnonzero(lifts >= 0)
        if len(lifted):
            own = (np.ones(len(lifted)), (lifts[lifted], lifted))
            long = sparse.csr_array(own, (self.size, len(lifts))) @ rows
            total += long + long.T + sparse.csr_array((-1 / W[lifted], (lifts[lifted],) * 2), shape)
        return sparse.csr_array(total)


def _sparse_part(stack: Stack, width: int) -> sparse.csr_array:
    """The loss's rows without their dense columns."""
    A, groups = stack.A, []
    for g, (lo, hi, _) in enumerate(A.spans):
        codes, values = A.codes[:, lo:hi] + A.offsets[g, :, None], A.values[:, lo:hi]
        if A.effects.shape[1]:
            codes = np.vstack([np.repeat(A.effects[g], np.diff(A.starts[g])), codes])
            values = np.vstack([np.ones(hi - lo), values])
        indptr = np.arange(hi - lo + 1) * len(codes)
        groups.append(penalty_rows(indptr, codes.T.ravel(), values.T.ravel(), width))
    Z = sparse.vstack(groups, format="csr")
    Z.eliminate_zeros()
    return Z
