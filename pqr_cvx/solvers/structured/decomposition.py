"""Decomposition of a separable problem into one subproblem for each quantile."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from pqr_cvx.arrays import Array
from pqr_cvx.model.piecewise import Pieces
from pqr_cvx.solvers.problem import Answer, Problem, Rows, Terms, WarmStart
from pqr_cvx.solvers.structured.matrix import quantile_of_unknowns

Solver = Callable[[Problem, WarmStart | None], Answer]

MIN_WORK = 900_000  # multiplications in a joint iteration, below which one solve is the quicker
WORK_PER_ENTRY = 30  # the least that an entry of the design costs, counted in multiplications


class Subproblem(NamedTuple):
    """Some of the penalty's rows, over some of the unknowns.

    In place of each entry, the matrices hold its position in the whole matrix's data, plus one.
    So one ``Subproblem`` serves every problem with that sparsity pattern.
    """

    rows: Array
    unknowns: Array
    A: sparse.csr_array
    P: sparse.csr_array
    G: sparse.csr_array
    cache: dict

    @classmethod
    def of(cls, terms: Terms, rows: Array, unknowns: Array) -> "Subproblem":
        A, P, G = (_numbered(matrix) for matrix in (terms.A, terms.P, terms.G))
        A, P, G = A[rows][:, unknowns], P[unknowns][:, unknowns], G[:, unknowns]
        return cls(rows, unknowns, A, P, G, cache={})

    def terms(self, whole: Terms) -> Terms:
        return Terms(
            A=_filled(self.A, whole.A),
            rows=Rows(*(values[self.rows] for values in whole.rows)),
            P=_filled(self.P, whole.P),
            q=whole.q[self.unknowns],
            offset=0.0,
            G=_filled(self.G, whole.G),
            h=whole.h,
            cones=whole.cones,
            cache=self.cache,
        )

    def warm_start(self, whole: WarmStart | None, quantiles: slice) -> WarmStart | None:
        if whole is None:
            return None
        z, loss_dual, residuals = whole
        return WarmStart(
            None if z is None else z[self.unknowns],
            None if loss_dual is None else loss_dual[quantiles],
            None if residuals is None else lambda: residuals()[quantiles],
        )


def _numbered(matrix: sparse.csr_array) -> sparse.csr_array:
    numbers = np.arange(1.0, len(matrix.data) + 1)
    return sparse.csr_array((numbers, matrix.indices, matrix.indptr), matrix.shape)


def _filled(numbered: sparse.csr_array, whole: sparse.csr_array) -> sparse.csr_array:
    if not numbered.nnz:
        return numbered
    entries = whole.data[numbered.data.astype(int) - 1]
    return sparse.csr_array((entries, numbered.indices, numbered.indptr), numbered.shape)


def solve(problem: Problem, warm_start: WarmStart | None, inner: Solver) -> Answer:
    """Solve by ``inner``, one quantile at a time if that is possible and saves work."""
    subproblems = _by_quantile(problem)
    if not subproblems:
        return inner(problem, warm_start)
    terms, columns, start = problem.terms, [], 0
    for block in problem.columns:
        columns.append(block._replace(start=start))
        start += block.matrix.shape[1]
    z, row_dual, iterations = np.empty(len(terms.q)), np.empty(len(terms.rows.b)), 0
    loss_dual = np.empty((*problem.pieces.lo.shape, len(problem.y)))
    cache = problem.cache.setdefault("one quantile", {})
    for k, part in enumerate(subproblems):
        quantile = slice(k, k + 1)
        pieces = Pieces(*(values[quantile] for values in problem.pieces))
        own = Problem(problem.y, problem.weights, pieces, tuple(columns), part.terms(terms), cache)
        answer = inner(own, part.warm_start(warm_start, quantile))
        z[part.unknowns], row_dual[part.rows] = answer.z, answer.row_dual
        loss_dual[quantile] = answer.loss_dual
        iterations += answer.iterations
    return Answer(z, loss_dual, row_dual, np.zeros(0), iterations)


def _by_quantile(problem: Problem) -> list[Subproblem] | None:
    terms, K, (N, p) = problem.terms, len(problem.pieces.lo), problem.columns[0].matrix.shape
    is_small = N * K * p * max(K * p, WORK_PER_ENTRY) < MIN_WORK
    if K == 1 or is_small or len(terms.h) or any(block.shared for block in problem.columns):
        return None
    key = ("subproblems", K, *(block.matrix.shape[1] for block in problem.columns))
    if key not in terms.cache:
        terms.cache[key] = _separate(terms, quantile_of_unknowns(problem))
    return terms.cache[key]


def _separate(terms: Terms, quantile: Array) -> list[Subproblem] | None:
    """None if a connected component of the unknowns and the penalty's rows has two quantiles."""
    A, unknowns = _numbered(terms.A), len(quantile)
    graph = sparse.block_array([[_numbered(terms.P), A.T], [A, None]], format="csr")
    count, component = connected_components(graph, directed=False)
    owner, assigned = np.zeros(count, int), np.flatnonzero(quantile >= 0)
    owner[component[assigned]] = quantile[assigned]
    if (owner[component[assigned]] != quantile[assigned]).any():
        return None
    by_unknown, by_row = owner[component[:unknowns]], owner[component[unknowns:]]
    subproblems = []
    for k in range(quantile.max() + 1):
        in_blocks = np.flatnonzero(quantile == k)
        in_penalty_only = np.flatnonzero((by_unknown == k) & (quantile < 0))
        own = np.concatenate([in_blocks, in_penalty_only])
        subproblems.append(Subproblem.of(terms, np.flatnonzero(by_row == k), own))
    return subproblems
