"""Which coefficients differ between optima.

An interior-point method ends inside the set of optima. There a row's dual is strictly inside its
box only if the row's residual is the same at every optimum. So the optima differ by just the
directions that leave these pinned rows alone, and a random such direction moves whatever can move.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import qdldl
from scipy import sparse
from scipy.linalg import lapack

from pqr_cvx.arrays import Array, Indicators
from pqr_cvx.solvers import cones, design
from pqr_cvx.solvers.canonicalize import algebra
from pqr_cvx.solvers.problem import Answer, Problem

MOVES = 1e-6  # a smaller entry in a direction, whose free entries are of size one, is rounding
RIDGE = 1e-13  # a smaller eigenvalue, of a matrix with ones on its diagonal, is zero
ROUNDS = 12
SMALL = 20_000  # entries in a matrix that is quicker to handle as a dense one


def moving_terms(problem: Problem, answer: Answer, basis: Any, asked: Array) -> Array:
    """By term: whether it is ``asked`` about, and moves among the optima along with the fit."""
    held, none = _held(problem, answer), np.zeros_like(asked)
    if (held | (problem.weights == 0)).all():  # as under least squares: every optimum has one fit
        return none
    rng, pinned = np.random.default_rng(0), _pinned(problem, answer, held)
    directions = _null_directions(pinned, rng)
    moves = _by_term(problem, directions, basis)[:, :, :1] * asked[:, None, None]
    if np.abs(moves).max() <= MOVES:
        return none
    # Pin some rows whose fit moves, until none does. All at once would make a far denser system.
    for _ in range(ROUNDS):
        more = _some_moving_rows(problem, directions[:, 0], rng)
        if not more.any():
            break
        pinned = sparse.vstack([pinned, design.rows(problem, more)], "csr")
        directions = _null_directions(pinned, rng)
    # With the fit still, a term's coefficients move not at all, all together, or each on its own.
    axes, sizes, _ = np.linalg.svd(_by_term(problem, directions, basis), full_matrices=False)
    together = axes[:, :, :1] * (sizes[:, None, :1] > MOVES)
    beyond = moves - together * (together * moves).sum(axis=1, keepdims=True)
    return (np.abs(beyond).max(axis=(1, 2)) > MOVES) & ((sizes > MOVES).sum(axis=1) < 2)


def _by_term(problem: Problem, directions: Array, basis: Any) -> Array:
    """The coefficients' moves by term, quantile and direction, each term in a size of its own."""
    K, p, start = len(problem.pieces.constant), basis.shape[0], problem.columns[0].start
    scaled = directions[start : start + K * p].reshape(K, p, -1).swapaxes(0, 1).reshape(p, -1)
    return ((basis @ scaled) / (abs(basis) @ np.ones((p, 1)))).reshape(p, K, -1)


def _held(problem: Problem, answer: Answer) -> Array:
    """By quantile and row of the data: whether every optimum gives it the same residual."""
    c = problem.weights
    knot, lo, hi, kappa = (part[:, :, None] for part in problem.pieces[:4])
    r, d = design.residuals(problem, answer.z)[:, None], answer.loss_dual / np.where(c > 0, c, 1)
    return _is_inside(r - knot - kappa * d, d, lo, hi).any(axis=1) & (c > 0)


def _pinned(problem: Problem, answer: Answer, held: Array) -> sparse.csr_array:
    """The rows, of the loss and of the other terms, that every optimum holds at one value."""
    terms, matrices = problem.terms, [design.rows(problem, held)]
    (b, lo, hi, kappa), d = terms.rows, answer.row_dual
    if len(b):
        matrices.append(terms.A[_is_inside(b - terms.A @ answer.z - kappa * d, d, lo, hi)])
    if terms.P.nnz:
        matrices.append(terms.P)
    if len(terms.h):
        matrices.append(_pinned_by_cones(problem, answer))
    return sparse.vstack(matrices, "csr") if len(matrices) > 1 else matrices[0]


def _is_inside(excess: Array, d: Array, lo: Array, hi: Array) -> Array:
    """Whether the dual's room in its box outweighs the residual. At an optimum one is zero."""
    return np.minimum(d - lo, hi - d) > np.abs(excess) * np.minimum(hi - lo, 1)


def _pinned_by_cones(problem: Problem, answer: Answer) -> sparse.csr_array:
    """A cone that binds keeps its slack on one ray, or at zero. The ray is left free only in a
    second-order cone: the others serve strictly convex functions."""
    G, stated = problem.terms.G, problem.terms.cones
    lengths, slack = cones.sizes(stated), problem.terms.h - G @ answer.z
    heads = np.cumsum(lengths) - lengths
    force = np.maximum.reduceat(np.abs(answer.cone_dual), heads)
    has_ray = (np.arange(len(heads)) < len(stated.second_order)) & (slack[heads] > 10 * MOVES)
    along = slack / np.repeat(np.where(has_ray, slack[heads], np.inf), lengths)
    across = G - sparse.diags_array(along) @ G[np.repeat(heads, lengths)]
    return across[np.repeat(force > MOVES, lengths)]


def _null_directions(M: sparse.csr_array, rng: np.random.Generator) -> Array:
    """Two random z with M z = 0, found by inverse iteration."""
    directions, lengths = rng.normal(size=(M.shape[1], 2)), np.diff(M.indptr)
    fixed = np.zeros(M.shape[1], bool)
    alone = M.indptr[:-1][lengths == 1]  # entries with a row to themselves, as a lasso's zeros have
    fixed[M.indices[alone][M.data[alone] != 0]] = True
    directions[fixed] = 0
    # The rest of the work is on the columns that some row ties to others.
    kept = ~fixed[M.indices] & (M.data != 0)
    tied = np.bincount(M.indices[kept], minlength=M.shape[1]) > 0
    if not tied.any():
        return directions
    columns, ends = (tied.cumsum() - 1)[M.indices[kept]], np.append(0, kept.cumsum())[M.indptr]
    rest = sparse.csr_array((M.data[kept], columns, ends), (M.shape[0], tied.sum()))
    solve, ridge = _factored(algebra.unit_rows(rest)[0])
    found = directions[tied]
    for _ in range(4):
        found = solve(ridge[:, None] * found)
    directions[tied] = found
    return directions


def _factored(M: sparse.csr_array) -> tuple[Callable[[Array], Array], Array]:
    """A solver for M'M plus a slight ridge, and that ridge. No column of M may be empty."""
    ridge = RIDGE * np.maximum(np.bincount(M.indices, M.data**2), 1)
    if max(M.shape) * M.shape[1] < max(5 * M.nnz, SMALL):
        rows = M.toarray()
        lu, pivots, _ = lapack.dgetrf(rows.T @ rows + np.diag(ridge))
        return lambda right: lapack.dgetrs(lu, pivots, right)[0], ridge
    gram = (M.T @ M).tocoo()
    gram.data[gram.row == gram.col] += ridge
    factor = qdldl.Solver(sparse.triu(gram, format="csc"), upper=True)
    return lambda right: np.column_stack([factor.solve(column) for column in right.T]), ridge


def _some_moving_rows(problem: Problem, direction: Array, rng: np.random.Generator) -> Array:
    """Of the rows whose fit moves in this direction: one for each level, and two for each term."""
    moves = (np.abs(design.fitted(problem, direction)) > MOVES) & (problem.weights > 0)
    chosen = np.zeros_like(moves)
    for k, mask in enumerate(moves):
        moving, is_first = rng.permutation(np.flatnonzero(mask)), not chosen.any()
        chosen[k, moving[: 2 * problem.columns[0].matrix.shape[1]]] = True
        for matrix, shared, _ in problem.columns:
            if isinstance(matrix, Indicators) and (is_first or not shared):
                chosen[k, moving[np.unique(matrix.codes[moving], return_index=True)[1]]] = True
    return chosen
