"""L D L' of a large sparse matrix: peel off unlinked unknowns in rounds, then factorise the core.

Workers are not linked to each other, so one round takes them all, and later rounds take small
firms. What is left is nearly dense and goes to LAPACK, or is still sparse and goes to QDLDL.
"""

import numpy as np
import qdldl
from scipy import sparse
from scipy.linalg import cho_solve
from scipy.sparse.csgraph import reverse_cuthill_mckee

from pqr_cvx.arrays import Array
from pqr_cvx.errors import SolverError
from pqr_cvx.solvers.structured import dense
from pqr_cvx.solvers.structured.limits import (
    DENSE_RATE,
    SPARSE_RATE,
    refuse_factor,
    skyline_work,
)
from pqr_cvx.solvers.structured.skyline import EMPTY, NOISE


class Peeled:
    """``factorise`` and ``solve`` take the unknowns in ``order``."""

    def __init__(self, graph: sparse.csr_array) -> None:
        left, taken = np.arange(graph.shape[0]), []
        graph = sparse.csr_array(graph + sparse.eye_array(len(left))).astype(bool)
        while len(left):
            chosen = _unlinked(graph)
            if not _worth_a_round(graph, chosen):
                break
            taken.append(left[chosen])
            left, rest = left[~chosen], graph[~chosen]
            graph = rest[:, ~chosen] + rest[:, chosen] @ rest[:, chosen].T
        self.order, self.counts = np.concatenate([*taken, left]), [len(part) for part in taken]
        self.core = _core(graph)

    def factorise(self, S: sparse.csr_array, sizes: Array) -> None:
        """sizes is the diagonal of S. Each pivot shares its sign, or is lost in rounding."""
        self.rounds = []
        for count in self.counts:
            size, sizes = sizes[:count], sizes[count:]
            pivots = np.where(size == EMPTY, EMPTY, S.diagonal()[:count])
            inverse = np.where(pivots / size > NOISE, 1 / pivots, 0.0)
            links = S[:count, count:]
            lower = links.T.tocsr()
            lower.data *= inverse[lower.indices]
            self.rounds.append((inverse[:, None], lower, lower.T))
            S = S[count:, count:] - lower @ links
        self.core.factorise(S, sizes)

    def solve(self, g: Array) -> Array:
        """inv(S) g, for a matrix g."""
        x = rest = np.array(g, order="C")
        for inverse, lower, _ in self.rounds:
            own, rest = rest[: len(inverse)], rest[len(inverse) :]
            rest -= lower @ own
            own *= inverse
        at = len(x) - len(rest)
        if rest.size:
            rest[:] = self.core.solve(rest)
        for inverse, _, upper in reversed(self.rounds):
            x[at - len(inverse) : at] -= upper @ x[at:]
            at -= len(inverse)
        return x


def _unlinked(graph: sparse.csr_array) -> Array:
    """Unknowns with few links, and none to each other. The graph has its diagonal."""
    size, degree = graph.shape[0], np.diff(graph.indptr)
    key = degree + np.random.default_rng(0).permutation(size) / size
    key[degree > max(min(size / 16, 2 * np.median(degree)), 4)] = np.inf
    chosen = np.zeros(size, bool)
    for _ in range(4):
        least = np.minimum.reduceat(key[graph.indices], graph.indptr[:-1])
        chosen |= (key == least) & (key < np.inf)
        key[graph @ chosen] = np.inf
    return chosen


def _worth_a_round(graph: sparse.csr_array, chosen: Array) -> bool:
    size, products = len(chosen), np.square(np.diff(graph.indptr)[chosen], dtype=float).sum()
    saved = (size**3 - (size - chosen.sum()) ** 3.0) / 6 / DENSE_RATE
    return bool(chosen.mean() > 0.03 and saved > 3e-4 + 2e-8 * graph.nnz + 1e-8 * products)


def _core(graph: sparse.csr_array) -> "DenseCore | SparseCore":
    size = graph.shape[0]
    if size > 500:
        order = reverse_cuthill_mckee(graph, True)
        first = np.minimum.reduceat(np.argsort(order)[graph.indices], graph.indptr[:-1])[order]
        # A skyline's work bounds QDLDL's, whose own ordering usually does several times better.
        if skyline_work(first) / 4 / SPARSE_RATE < size**3 / 6 / DENSE_RATE:
            refuse_factor((np.arange(size) - first).sum())
            return SparseCore(graph)
    refuse_factor(size**2)
    return DenseCore()


class DenseCore:
    """Lifted rows have negative pivots. Eliminating them first leaves a positive matrix."""

    def factorise(self, S: sparse.csr_array, sizes: Array) -> None:
        self.factor = np.zeros((0, 0))  # frees the last one
        self.minus, self.plus = np.flatnonzero(sizes < 0), np.flatnonzero(sizes >= 0)
        if len(self.minus):
            top = S[self.minus]
            self.inverse = np.linalg.inv(top[:, self.minus].toarray())
            self.links = top[:, self.plus].toarray()
            S, sizes = S[self.plus][:, self.plus], sizes[self.plus]
            sizes = sizes - (self.links * (self.inverse @ self.links)).sum(axis=0)

        def build() -> Array:
            whole = S.toarray(order="C")
            if len(self.minus):
                whole -= self.links.T @ (self.inverse @ self.links)
            return whole

        if len(self.plus):
            self.factor = dense.cholesky(build, sizes)

    def solve(self, g: Array) -> Array:
        x, minus, plus = g.copy(), self.minus, self.plus
        if len(minus):
            x[plus] -= self.links.T @ (self.inverse @ g[minus])
        x[plus] = cho_solve((self.factor.T, False), x[plus], check_finite=False)
        if len(minus):
            x[minus] = self.inverse @ (g[minus] - self.links @ x[plus])
        return x


class SparseCore:
    def __init__(self, graph: sparse.csr_array) -> None:
        self.pattern = sparse.triu(graph, format="csc") * 1e-300  # QDLDL needs the same entries
        self.solver: qdldl.Solver | None = None

    def factorise(self, S: sparse.csr_array, sizes: Array) -> None:
        upper = sparse.triu(S + sparse.diags_array(10 * NOISE * sizes), format="csc") + self.pattern
        try:
            if self.solver is None:
                self.solver = qdldl.Solver(upper, upper=True)
            else:
                self.solver.update(upper, upper=True)
        except (RuntimeError, ValueError) as error:
            raise SolverError('The structured solver lost its accuracy. Try "clarabel".') from error

    def solve(self, g: Array) -> Array:
        assert self.solver is not None
        return np.column_stack([self.solver.solve(column) for column in g.T.copy()])
