"""The normal equations as a general sparse matrix S, with a border for the dense columns.

    [ S  B ]    S has every block of effects, the sparse columns and the penalty's variables
    [ B' C ]

S is eliminated first, which leaves the dense Schur complement C - B' inv(S) B.

S itself is factorised in levels, each of which eliminates an independent set of its graph (as in
Saad 1996, but exactly). No worker is adjacent to another, so the first level takes them all, and
later levels take small firms. The *core* that remains goes to LAPACK, to QDLDL or to
preconditioned conjugate gradients.
"""

from typing import Any

import numpy as np
import qdldl
from scipy import sparse
from scipy.sparse.csgraph import minimum_spanning_tree, reverse_cuthill_mckee
from scipy.sparse.linalg import LinearOperator, cg

from pqr_cvx.arrays import Array, largest_by_column
from pqr_cvx.errors import SolverError
from pqr_cvx.solvers.structured.linear_systems import dense, envelope_ldl
from pqr_cvx.solvers.structured.linear_systems.dense import DENSE_RATE
from pqr_cvx.solvers.structured.linear_systems.envelope_ldl import EMPTY_DIAGONAL, ZERO_PIVOT
from pqr_cvx.solvers.structured.stack import Stack, too_large

SPARSE_RATE = 1e9  # multiplications a second in QDLDL
RIDGE = 10 * ZERO_PIVOT  # relative to the diagonal, for methods that cannot skip a zero pivot

MIN_LEVEL = 0.03  # the share of the unknowns below which a level costs more than it saves
LARGE_LEVEL = 0.3  # and above which it is worth any fill
MAX_FILL = 8  # entries that a smaller level may add to a large core, for each that it removes
LUBY_ROUNDS = 4  # each adds fewer unknowns to the independent set

ALWAYS_DENSE = 500  # unknowns in a core, up to which LAPACK is quicker than QDLDL
ALWAYS_DIRECT = 1500  # and than conjugate gradients
CG_TOLERANCE, CG_ITERATIONS = 1e-11, 500  # after which a direct method takes over
CG_SECONDS = 2.5e-7  # for each entry of the core, in one interior-point iteration
EXTRA_EDGES = 1000  # in the preconditioner, beyond a forest's. More save iterations, and add fill


class SparseSystem:
    """P + A'WA and its factor. Z is the sparse part of the loss's rows."""

    def __init__(self, stack: Stack) -> None:
        self.loss_rows, A = stack.loss_rows, stack.A
        self.A, self.P, self.augmented = A, stack.P, stack.augmented
        self.size = max(len(stack.q), stack.augmented.max(initial=0) + 1)
        self.border, in_border = np.unique(A.dense, return_inverse=True)
        self.border_columns = in_border.reshape(A.dense.shape)  # by group and dense column
        _refuse_beyond_limit(3 * len(self.border) * self.size)

        Z = _sparse_part(stack, self.size)
        ones = (np.ones(len(values)) for values in (stack.augmented, A.data, stack.P[2]))
        graph = abs(Z.T) @ abs(Z) + abs(self._penalty_matrix(*ones))
        leading = np.delete(np.arange(self.size), self.border)
        self.S = MultilevelFactor(sparse.csr_array(graph[leading][:, leading]))
        self.leading = leading[self.S.order]

        # With entries of one, S is a graph's Laplacian up to signs, as its preconditioner needs.
        largest = largest_by_column(Z)
        self.scales = 1 / np.where(largest > 0, largest, 1.0)
        self.scales[self.border] = 1.0
        Z.data *= self.scales[Z.indices]
        self.Z = Z[:, self.leading]
        self.Zt = self.Z.T.tocsr()
        self.Zt_by_group = [self.Z[row : row + hi - lo].T for lo, hi, row in A.spans]
        self.grams = np.empty((len(A.spans), len(A.X), len(A.X)))

    def factorise(self, W: Array) -> None:
        S, self.B, C = self._assemble(W)
        S_diagonal, C_diagonal = (
            np.where(diagonal == 0, EMPTY_DIAGONAL, diagonal)
            for diagonal in (S.diagonal(), C.diagonal())
        )
        self.S.factorise(S, S_diagonal)
        self.solved_B = self.S.solve(self.B)
        C -= self.B.T @ self.solved_B
        self.schur_factor = dense.cholesky(C.copy, C_diagonal) if len(C) else C

    def solve(self, g: Array) -> None:
        """Overwrite g with inv(P + A'WA) g."""
        g *= self.scales
        leading = self.S.solve(g[self.leading, None])[:, 0]
        border = dense.solve(self.schur_factor, g[self.border] - leading @ self.B)
        g[self.leading], g[self.border] = leading - self.solved_B @ border, border
        g *= self.scales

    def _assemble(self, W: Array) -> tuple[sparse.csr_array, Array, Array]:
        """S, B and the lower triangle of C."""
        A, leading, border = self.A, self.leading, self.border
        penalty = self._penalty_matrix(W[self.loss_rows :], A.data, self.P[2])
        penalty.data *= self.scales.repeat(np.diff(penalty.indptr)) * self.scales[penalty.indices]
        top = penalty[leading]
        weighted = self.Zt.copy()
        weighted.data *= W[weighted.indices]
        S = weighted @ self.Z + top[:, leading]
        B, C = top[:, border].toarray(), penalty[border][:, border].toarray()
        dense.gram(A.X, A.spans, W, self.grams)
        for g, (lo, hi, row) in enumerate(A.spans):
            columns = self.border_columns[g]
            B[:, columns] += self.Zt_by_group[g] @ (A.X[:, lo:hi] * W[row : row + hi - lo]).T
            C[np.ix_(columns, columns)] += np.tril(self.grams[g])
        return S, B, C

    def _penalty_matrix(self, W: Array, A_data: Array, P_data: Array) -> sparse.csr_array:
        """P + A'WA over the penalty's rows. An augmented row a adds [a', -1 / W] instead."""
        A, augmented, shape = self.A, self.augmented, (self.size, self.size)
        rows = sparse.csr_array((A_data, A.indices, A.indptr), (len(W), self.size))
        weighted = sparse.diags_array(np.where(augmented < 0, W, 0.0)) @ rows
        total = sparse.csr_array((P_data, self.P[:2]), shape) + rows.T @ weighted
        (long,) = (augmented >= 0).nonzero()
        if len(long):
            own = augmented[long]
            placed = sparse.csr_array((np.ones(len(long)), (own, long)), rows.T.shape) @ rows
            total += placed + placed.T + sparse.csr_array((-1 / W[long], (own, own)), shape)
        return sparse.csr_array(total)


def _sparse_part(stack: Stack, width: int) -> sparse.csr_array:
    """The loss's rows without their dense columns."""
    A, groups = stack.A, []
    for g, (lo, hi, _) in enumerate(A.spans):
        codes, values = A.codes[:, lo:hi] + A.offsets[g, :, None], A.values[:, lo:hi]
        if A.effects.shape[1]:
            codes = np.vstack([np.repeat(A.effects[g], np.diff(A.starts)), codes])
            values = np.vstack([np.ones(hi - lo), values])
        indptr = np.arange(hi - lo + 1) * len(codes)
        entries = values.T.ravel(), codes.T.ravel(), indptr
        groups.append(sparse.csr_array(entries, (hi - lo, width)))
    Z = sparse.vstack(groups, format="csr")
    Z.eliminate_zeros()
    return Z


def _refuse_beyond_limit(entries: float) -> None:
    if entries > dense.MAX_ENTRIES:
        raise too_large(f"a matrix of {8e-9 * entries:.1f} GB, and the limit is 2 GB")


class MultilevelFactor:
    """L D L' of matrices with this graph. ``factorise`` and ``solve`` take them in ``order``."""

    def __init__(self, graph: sparse.csr_array) -> None:
        remaining, levels = np.arange(graph.shape[0]), []
        graph = sparse.csr_array(graph + sparse.eye_array(len(remaining))).astype(bool)
        while len(remaining):
            chosen = _independent_set(graph)
            if not _is_worth_a_level(graph, chosen):
                break
            levels.append(remaining[chosen])
            remaining, rest = remaining[~chosen], graph[~chosen]
            graph = rest[:, ~chosen] + rest[:, chosen] @ rest[:, chosen].T
        self.order = np.concatenate([*levels, remaining])
        self.level_sizes = [len(level) for level in levels]
        self.core = core_solver(graph)

    def factorise(self, S: sparse.csr_array, diagonal: Array) -> None:
        """Each pivot has the sign of S's ``diagonal``, or else it is rounding error."""
        self.levels = []
        for size in self.level_sizes:
            original, diagonal = diagonal[:size], diagonal[size:]
            pivots = np.where(original == EMPTY_DIAGONAL, EMPTY_DIAGONAL, S.diagonal()[:size])
            inverse = np.divide(1, pivots, out=np.zeros(size), where=pivots / original > ZERO_PIVOT)
            edges = S[:size, size:]
            lower = edges.T.tocsr()
            lower.data *= inverse[lower.indices]
            self.levels.append((inverse[:, None], lower, lower.T))
            S = S[size:, size:] - lower @ edges
        self.core.factorise(S, diagonal)

    def solve(self, g: Array) -> Array:
        """inv(S) g, for a matrix g."""
        x = rest = np.array(g, order="C")
        for inverse, lower, _ in self.levels:
            level, rest = rest[: len(inverse)], rest[len(inverse) :]
            rest -= lower @ level
            level *= inverse
        if rest.size:
            rest[:] = self.core.solve(rest)
        end = len(x) - len(rest)
        for inverse, _, upper in reversed(self.levels):
            x[end - len(inverse) : end] -= upper @ x[end:]
            end -= len(inverse)
        return x


def _independent_set(graph: sparse.csr_array) -> Array:
    """Nonadjacent vertices of low degree, by Luby's (1986) method. The graph has its diagonal."""
    size, degree = graph.shape[0], np.diff(graph.indptr)
    priority = degree + np.random.default_rng(0).permutation(size) / size
    max_degree = max(min(size / 16, 2 * np.median(degree)), 4)  # the fill grows with its square
    priority[degree > max_degree] = np.inf
    chosen = np.zeros(size, bool)
    for _ in range(LUBY_ROUNDS):
        least_nearby = np.minimum.reduceat(priority[graph.indices], graph.indptr[:-1])
        chosen |= (priority == least_nearby) & (priority < np.inf)
        priority[graph @ chosen] = np.inf
    return chosen


def _is_worth_a_level(graph: sparse.csr_array, chosen: Array) -> bool:
    size, degrees = len(chosen), np.diff(graph.indptr)[chosen].astype(float)
    fill = degrees @ degrees
    if chosen.mean() < MIN_LEVEL:
        return False
    if size > ALWAYS_DIRECT:  # the core should stay sparse
        return bool(chosen.mean() > LARGE_LEVEL or fill < MAX_FILL * degrees.sum())
    seconds_saved = (size**3 - (size - len(degrees)) ** 3) / 6 / DENSE_RATE
    seconds_spent = 3e-4 + 2e-8 * graph.nnz + 1e-8 * fill  # in SciPy's sparse products
    return bool(seconds_saved > seconds_spent)


def core_solver(graph: sparse.csr_array) -> "DenseCore | SparseCore | IterativeCore":
    size = graph.shape[0]
    if size > ALWAYS_DIRECT and graph.nnz < size**2 / 20:
        iterative_seconds = 0.01 + CG_SECONDS * graph.nnz
        if iterative_seconds < min(_direct_seconds(graph)):
            return IterativeCore(graph)
    return _direct_solver(graph)


def _direct_solver(graph: sparse.csr_array) -> "DenseCore | SparseCore":
    size = graph.shape[0]
    if size > ALWAYS_DENSE:
        dense_seconds, sparse_seconds = _direct_seconds(graph)
        if sparse_seconds < dense_seconds:
            _refuse_beyond_limit((np.arange(size) - _envelope(graph)).sum())
            return SparseCore(graph)
    _refuse_beyond_limit(size**2)
    return DenseCore()


def _direct_seconds(graph: sparse.csr_array) -> tuple[float, float]:
    """The rough cost of a dense factor, and of a sparse one."""
    # QDLDL's own ordering usually needs several times fewer multiplications than an envelope.
    sparse_multiplications = envelope_ldl.multiplications(_envelope(graph)) / 4
    return graph.shape[0] ** 3 / 6 / DENSE_RATE, sparse_multiplications / SPARSE_RATE


def _envelope(graph: sparse.csr_array) -> Array:
    """The column at which each row begins, in reverse Cuthill-McKee order."""
    order = reverse_cuthill_mckee(graph, True)
    return np.minimum.reduceat(np.argsort(order)[graph.indices], graph.indptr[:-1])[order]


class DenseCore:
    """LAPACK's Cholesky factor. Augmented rows have negative pivots, and are eliminated first."""

    def factorise(self, S: sparse.csr_array, diagonal: Array) -> None:
        self.factor = np.zeros((0, 0))  # frees the last one
        self.negative, self.positive = np.flatnonzero(diagonal < 0), np.flatnonzero(diagonal >= 0)
        if len(self.negative):
            top = S[self.negative]
            self.inverse = np.linalg.inv(top[:, self.negative].toarray())
            self.coupling = top[:, self.positive].toarray()
            S, diagonal = S[self.positive][:, self.positive], diagonal[self.positive]
            diagonal = diagonal - (self.coupling * (self.inverse @ self.coupling)).sum(axis=0)

        def schur_complement() -> Array:
            whole = S.toarray(order="C")
            if len(self.negative):
                whole -= self.coupling.T @ (self.inverse @ self.coupling)
            return whole

        if len(self.positive):
            self.factor = dense.cholesky(schur_complement, diagonal)

    def solve(self, g: Array) -> Array:
        x, negative, positive = g.copy(), self.negative, self.positive
        if len(negative):
            x[positive] -= self.coupling.T @ (self.inverse @ g[negative])
        x[positive] = dense.solve(self.factor, x[positive])
        if len(negative):
            x[negative] = self.inverse @ (g[negative] - self.coupling @ x[positive])
        return x


class SparseCore:
    """QDLDL's sparse factor of a quasidefinite matrix. It is ordered once, and then updated."""

    def __init__(self, graph: sparse.csr_array) -> None:
        self.pattern = sparse.triu(graph, format="csc") * 1e-300  # an update needs the same entries
        self.factor: Any = None

    def factorise(self, S: sparse.csr_array, diagonal: Array) -> None:
        upper = sparse.triu(S + sparse.diags_array(RIDGE * diagonal), format="csc") + self.pattern
        if self.factor is None:
            self.factor = _qdldl(upper)
            return
        self.factor.update(upper, upper=True)
        _, pivots, _ = self.factor.factors()
        if not pivots.all():  # at which an update stops, with no error
            raise dense.lost_accuracy()

    def solve(self, g: Array) -> Array:
        return np.column_stack([self.factor.solve(column) for column in g.T.copy()])


def _qdldl(upper: sparse.sparray) -> qdldl.Solver:
    try:
        return qdldl.Solver(sparse.csc_array(upper), upper=True)
    except (RuntimeError, ValueError) as error:  # a zero pivot
        raise dense.lost_accuracy() from error


class IterativeCore:
    """Conjugate gradients, for a large and well-connected core, whose factor would be dense.

    Near the optimum a forest of edges outweighs all others. So the preconditioner is Vaidya's: the
    maximum spanning forest and a few more edges. If that ever fails, a direct method takes over.
    """

    def __init__(self, graph: sparse.csr_array) -> None:
        self.graph = graph
        self.direct: DenseCore | SparseCore | None = None

    def factorise(self, S: sparse.csr_array, diagonal: Array) -> None:
        self.S, self.diagonal = S + sparse.diags_array(RIDGE * diagonal), diagonal
        if self.direct or diagonal.min() < 0:
            self._factorise_directly()
            return
        edges = _heaviest_edges(sparse.triu(S, 1, format="csr"))
        # Edges are weakened until the diagonal dominates, which keeps the preconditioner definite.
        own = np.maximum(self.S.diagonal(), ZERO_PIVOT * diagonal)
        excess = np.maximum((abs(edges).sum(axis=0) + abs(edges).sum(axis=1)) / own, 1.0)
        edges.data /= np.maximum(excess[edges.row], excess[edges.col]) * (1 + ZERO_PIVOT)
        try:
            factor = _qdldl(edges + sparse.diags_array(own))
        except SolverError:
            self._factorise_directly()
            return
        self.preconditioner = LinearOperator(S.shape, factor.solve, dtype=float)

    def solve(self, g: Array) -> Array:
        if self.direct:
            return self.direct.solve(g)
        x = np.empty(g.shape)
        for k, column in enumerate(g.T):
            x[:, k], failed = cg(
                self.S, column, rtol=CG_TOLERANCE, maxiter=CG_ITERATIONS, M=self.preconditioner
            )
            if failed:
                return self._factorise_directly().solve(g)
        return x

    def _factorise_directly(self) -> DenseCore | SparseCore:
        self.direct = self.direct or _direct_solver(self.graph)
        self.direct.factorise(self.S, self.diagonal)
        return self.direct


def _heaviest_edges(edges: sparse.csr_array) -> sparse.coo_array:
    """The maximum spanning forest, and the heaviest of the other edges."""
    costs = sparse.csr_array(-abs(edges))
    costs.indices, costs.indptr = sparse.safely_cast_index_arrays(costs)  # SciPy 1.16 needs int32
    forest = edges.multiply(minimum_spanning_tree(costs).astype(bool))
    rest = edges - forest
    if rest.nnz > EXTRA_EDGES:
        rest.data[np.argpartition(-np.abs(rest.data), EXTRA_EDGES)[EXTRA_EDGES:]] = 0
    return (forest + rest).tocoo()
