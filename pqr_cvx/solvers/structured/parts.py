"""Parts of a problem, and problems that fall apart into one for each quantile."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from pqr_cvx.arrays import Array
from pqr_cvx.model.piecewise import Pieces
from pqr_cvx.solvers.problem import Answer, Guess, Problem, Rows, Terms

Solver = Callable[[Problem, Guess | None], Answer]

SMALL = 900_000  # products in a joint step, below which one solve is sooner than one a quantile
UPKEEP = 30  # what any entry of the design costs in a step, counted in those products


class Part(NamedTuple):
    """Some of the penalty's rows, over some of the unknowns."""

    rows: Array
    unknowns: Array
    A: sparse.csr_array  # its entries are positions among the whole matrix's, counted from one
    P: sparse.csr_array
    G: sparse.csr_array
    memo: dict

    @classmethod
    def of(cls, terms: Terms, rows: Array, unknowns: Array) -> "Part":
        A, P, G = (_numbered(matrix) for matrix in (terms.A, terms.P, terms.G))
        return cls(
            rows, unknowns, A[rows][:, unknowns], P[unknowns][:, unknowns], G[:, unknowns], {}
        )

    def terms(self, whole: Terms) -> Terms:
        return Terms(
            A=_filled(self.A, whole.A),
            rows=Rows(*(line[self.rows] for line in whole.rows)),
            P=_filled(self.P, whole.P),
            q=whole.q[self.unknowns],
            offset=0.0,
            G=_filled(self.G, whole.G),
            h=whole.h,
            cones=whole.cones,
            memo=self.memo,
        )


def _numbered(matrix: sparse.csr_array) -> sparse.csr_array:
    entries = np.arange(1.0, len(matrix.data) + 1)
    return sparse.csr_array((entries, matrix.indices, matrix.indptr), matrix.shape)


def _filled(numbered: sparse.csr_array, whole: sparse.csr_array) -> sparse.csr_array:
    if not numbered.nnz:
        return numbered
    entries = whole.data[numbered.data.astype(int) - 1]
    return sparse.csr_array((entries, numbered.indices, numbered.indptr), numbered.shape)


def quantiles_of(problem: Problem) -> Array:
    """The quantile of each unknown, or -1 if it is shared or is the penalty's own."""
    K, quantile = len(problem.pieces.lo), np.full(len(problem.terms.q), -1)
    for matrix, shared, start in problem.columns:
        if not shared:
            quantile[start : start + K * matrix.shape[1]] = np.repeat(np.arange(K), matrix.shape[1])
    return quantile


def by_quantile(problem: Problem) -> list[Part] | None:
    """Each quantile's part, if nothing links the quantiles."""
    terms, K, (N, p) = problem.terms, len(problem.pieces.lo), problem.columns[0].matrix.shape
    is_small = N * K * p * max(K * p, UPKEEP) < SMALL
    if K == 1 or is_small or len(terms.h) or any(block.shared for block in problem.columns):
        return None
    key = ("parts", K, *(block.matrix.shape[1] for block in problem.columns))
    if key not in terms.memo:
        terms.memo[key] = _separated(terms, quantiles_of(problem))
    return terms.memo[key]


def _separated(terms: Terms, quantile: Array) -> list[Part] | None:
    A, size = _numbered(terms.A), len(quantile)
    graph = sparse.block_array([[_numbered(terms.P), A.T], [A, None]], format="csr")
    count, component = connected_components(graph, directed=False)
    owner, known = np.zeros(count, int), np.flatnonzero(quantile >= 0)
    owner[component[known]] = quantile[known]
    if (owner[component[known]] != quantile[known]).any():
        return None
    of_unknowns, of_rows = owner[component[:size]], owner[component[size:]]
    return [
        Part.of(terms, np.flatnonzero(of_rows == k), np.flatnonzero(of_unknowns == k))
        for k in range(quantile.max() + 1)
    ]


def solve_apart(problem: Problem, guess: Guess | None, parts: list[Part], solve: Solver) -> Answer:
    terms, columns, start = problem.terms, [], 0
    for block in problem.columns:
        columns.append(block._replace(start=start))
        start += block.matrix.shape[1]
    z, row_dual = np.empty(len(terms.q)), np.empty(len(terms.rows.b))
    loss_dual = np.empty((*problem.pieces.lo.shape, len(problem.y)))
    memo = problem.memo.setdefault("one quantile", {})
    for k, part in enumerate(parts):
        pieces = Pieces(*(line[k : k + 1] for line in problem.pieces))
        own = Problem(problem.y, problem.weights, pieces, tuple(columns), part.terms(terms), memo)
        found = solve(own, guess and narrowed(guess, part.unknowns, slice(k, k + 1)))
        z[part.unknowns], loss_dual[k], row_dual[part.rows] = (
            found.z,
            found.loss_dual[0],
            found.row_dual,
        )
    return Answer(z, loss_dual, row_dual, np.zeros(0))


def narrowed(guess: Guess, unknowns: Array, quantiles: slice = slice(None)) -> Guess:
    z, loss_dual, residuals = guess
    return Guess(
        None if z is None else z[unknowns],
        None if loss_dual is None else loss_dual[quantiles],
        residuals and (lambda: residuals()[quantiles]),
    )
