"""Three ways to solve with the linked unknowns that peeling leaves."""

import numpy as np
import qdldl
from scipy import sparse
from scipy.sparse.csgraph import minimum_spanning_tree, reverse_cuthill_mckee
from scipy.sparse.linalg import LinearOperator, cg

from pqr_cvx.arrays import Array
from pqr_cvx.errors import SolverError
from pqr_cvx.solvers.structured import dense
from pqr_cvx.solvers.structured.limits import DENSE_RATE, SPARSE_RATE, refuse_factor, skyline_work
from pqr_cvx.solvers.structured.skyline import NOISE

SMALL = 1500  # unknowns up to which a dense factor is quicker than iterating
TOLERANCE = 1e-11
PATIENCE = 500  # conjugate-gradient steps
EXTRA = 1000  # links in the preconditioner beyond a forest's
PER_LINK = 2.5e-7  # seconds that iterating takes in one step, for each link


def choose(graph: sparse.csr_array) -> "DenseCore | SparseCore | IterativeCore":
    size = graph.shape[0]
    if size > SMALL and graph.nnz < size**2 / 20:
        direct = _direct_seconds(graph)
        if min(direct) > 0.01 + PER_LINK * graph.nnz:
            return IterativeCore(graph)
    return _direct(graph)


def _direct_seconds(graph: sparse.csr_array) -> tuple[float, float]:
    """The rough cost of a dense factor, and of a sparse one."""
    # A skyline's work bounds QDLDL's, whose own ordering usually does several times better.
    return graph.shape[0] ** 3 / 6 / DENSE_RATE, skyline_work(_skyline(graph)) / 4 / SPARSE_RATE


def _skyline(graph: sparse.csr_array) -> Array:
    order = reverse_cuthill_mckee(graph, True)
    return np.minimum.reduceat(np.argsort(order)[graph.indices], graph.indptr[:-1])[order]


def _direct(graph: sparse.csr_array) -> "DenseCore | SparseCore":
    size = graph.shape[0]
    if size > 500 and np.argmin(_direct_seconds(graph)):
        refuse_factor((np.arange(size) - _skyline(graph)).sum())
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
        x[plus] = dense.solve(self.factor, x[plus])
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


class IterativeCore:
    """Conjugate gradients, for a large and well-mixed core, whose factor would be dense.

    Near the optimum a forest of links outweighs all others, so the preconditioner (Vaidya's) is
    the heaviest forest and a few more links. If that ever fails, a direct method takes over.
    """

    def __init__(self, graph: sparse.csr_array) -> None:
        self.graph = graph
        self.direct: DenseCore | SparseCore | None = None

    def factorise(self, S: sparse.csr_array, sizes: Array) -> None:
        self.S, self.sizes = S + sparse.diags_array(10 * NOISE * sizes), sizes
        if self.direct or sizes.min() < 0:
            self._go_direct()
            return
        heavy = _heaviest(sparse.triu(S, 1, format="csr"))
        # Links that would outweigh the diagonal are weakened, which keeps the factor definite.
        diagonal = np.maximum(self.S.diagonal(), NOISE * sizes)
        excess = np.maximum((abs(heavy).sum(axis=0) + abs(heavy).sum(axis=1)) / diagonal, 1.0)
        heavy.data /= np.maximum(excess[heavy.row], excess[heavy.col]) * (1 + NOISE)
        try:
            factor = qdldl.Solver(
                sparse.csc_array(heavy + sparse.diags_array(diagonal)), upper=True
            )
        except (RuntimeError, ValueError):
            self._go_direct()
            return
        self.preconditioner = LinearOperator(S.shape, factor.solve, dtype=float)

    def solve(self, g: Array) -> Array:
        if self.direct:
            return self.direct.solve(g)
        x = np.empty(g.shape)
        for k, column in enumerate(g.T):
            x[:, k], failed = cg(
                self.S, column, rtol=TOLERANCE, maxiter=PATIENCE, M=self.preconditioner
            )
            if failed:
                return self._go_direct().solve(g)
        return x

    def _go_direct(self) -> DenseCore | SparseCore:
        self.direct = self.direct or _direct(self.graph)
        self.direct.factorise(self.S, self.sizes)
        return self.direct


def _heaviest(links: sparse.csr_array) -> sparse.coo_array:
    costs = sparse.csr_array(-abs(links))
    costs.indices, costs.indptr = sparse.safely_cast_index_arrays(costs)  # SciPy 1.16 needs int32
    forest = links.multiply(minimum_spanning_tree(costs).astype(bool))
    rest = links - forest
    if rest.nnz > EXTRA:
        rest.data[np.argpartition(-np.abs(rest.data), EXTRA)[EXTRA:]] = 0
    return (forest + rest).tocoo()
