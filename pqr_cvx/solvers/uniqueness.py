"""Which coefficients are not unique.

An interior-point method ends in the relative interior of the set of optima, where complementarity
is strict (Güler and Ye 1993). There, a row's multiplier is strictly between lo and hi only if its
residual is the same at every optimum. We call such rows active. The optima differ by the null space
of the active rows, and a random direction in that space moves every coefficient that can move.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import qdldl
from scipy import linalg, sparse

from pqr_cvx.arrays import Array, Indicators
from pqr_cvx.solvers import cones
from pqr_cvx.solvers.canonicalize import algebra
from pqr_cvx.solvers.problem import Answer, Problem
from pqr_cvx.solvers.scaling import Scaled

NEGLIGIBLE = 1e-6  # an entry of a direction, whose entries are otherwise of size one
RIDGE = 1e-13  # a smaller eigenvalue, of a matrix with ones on its diagonal, is zero
ROUNDS = 12  # the most times that ``_with_fit_fixed`` adds rows
DENSE = 0.2  # the density above which a dense factorisation is the quicker


def not_unique(problem: Problem, answer: Answer, scaled: Scaled, candidates: Array) -> Array:
    """By term: whether it is a candidate, and differs between optima that have different fits.

    A move that leaves every fitted value alone is a matter of identification, and does not count.
    """
    is_active, none = _active_observations(problem, answer), np.zeros_like(candidates)
    if (is_active | (problem.weights == 0)).all():  # as under least squares: the fit is unique
        return none
    rng, active = np.random.default_rng(0), _active_rows(problem, answer, is_active)
    directions = _null_directions(active, rng)
    moves = _by_term(problem, directions, scaled)[:, :, :1] * candidates[:, None, None]
    if np.abs(moves).max() <= NEGLIGIBLE:
        return none

    # With the fit fixed, a term's coefficients move in 0, 1 or more dimensions across quantiles.
    # Project that one dimension out. With more, the term is not identified at any quantile.
    unidentified = _by_term(problem, _with_fit_fixed(problem, active, directions, rng), scaled)
    axes, sizes, _ = np.linalg.svd(unidentified, full_matrices=False)
    axis = axes[:, :, :1] * (sizes[:, None, :1] > NEGLIGIBLE)
    remaining = moves - axis * (axis * moves).sum(axis=1, keepdims=True)
    dimensions = (sizes > NEGLIGIBLE).sum(axis=1)
    return (np.abs(remaining).max(axis=(1, 2)) > NEGLIGIBLE) & (dimensions < 2)


def _with_fit_fixed(
    problem: Problem, active: sparse.csr_array, directions: Array, rng: np.random.Generator
) -> Array:
    """Null directions of the active rows that also move no fitted value.

    The rows that move join a few at a time, since all at once would make a far denser system.
    """
    for _ in range(ROUNDS):
        moving = _some_moving_rows(problem, directions[:, 0], rng)
        if not moving.any():
            break
        active = sparse.vstack([active, problem.design_rows(moving)], "csr")
        directions = _null_directions(active, rng)
    return directions


def _by_term(problem: Problem, directions: Array, scaled: Scaled) -> Array:
    """The coefficients' moves by term, quantile and direction, each term in a unit of its own."""
    K, p, basis = len(problem.pieces.constant), scaled.basis.shape[0], scaled.basis
    moves = directions[: K * p]
    if scaled.weak_directions:  # their unknowns come last, and move the coefficients too
        U = sparse.hstack([weak.U[: K * p] for weak in scaled.weak_directions]).toarray()
        moves = moves + U / np.abs(U).max(axis=0) @ directions[-U.shape[1] :]
    by_term = moves.reshape(K, p, -1).swapaxes(0, 1).reshape(p, -1)
    return ((basis @ by_term) / (abs(basis) @ np.ones((p, 1)))).reshape(p, K, -1)


def _active_observations(problem: Problem, answer: Answer) -> Array:
    """By quantile and row of the data: whether every optimum gives it the same residual."""
    c = problem.weights
    knot, lo, hi, kappa = (part[:, :, None] for part in problem.pieces[:4])
    r, d = problem.residuals(answer.z)[:, None], answer.loss_dual / np.where(c > 0, c, 1)
    return _is_active(r - knot - kappa * d, d, lo, hi).any(axis=1) & (c > 0)


def _active_rows(problem: Problem, answer: Answer, observations: Array) -> sparse.csr_array:
    """The active observations' rows of the design, then the active rows of the other terms."""
    terms, matrices = problem.terms, [problem.design_rows(observations)]
    (b, lo, hi, kappa), d = terms.rows, answer.row_dual
    if len(b):
        matrices.append(terms.A[_is_active(b - terms.A @ answer.z - kappa * d, d, lo, hi)])
    if terms.P.nnz:
        matrices.append(terms.P)
    if len(terms.h):
        matrices.append(_active_in_cones(problem, answer))
    return sparse.vstack(matrices, "csr") if len(matrices) > 1 else matrices[0]


def _is_active(residual: Array, d: Array, lo: Array, hi: Array) -> Array:
    """Whether d's distance from its bounds exceeds the residual. At an optimum, one is zero."""
    return np.minimum(d - lo, hi - d) > np.abs(residual) * np.minimum(hi - lo, 1)


def _active_in_cones(problem: Problem, answer: Answer) -> sparse.csr_array:
    """The rows that fix the slack of each cone with a nonzero multiplier.

    In a second-order cone, a nonzero slack may still move along its own ray. We fix the slack of
    any other cone wholly, since those serve strictly convex functions.
    """
    G, cone_set = problem.terms.G, problem.terms.cones
    lengths, slack = cones.sizes(cone_set), problem.terms.h - G @ answer.z
    heads = np.cumsum(lengths) - lengths
    multiplier = np.maximum.reduceat(np.abs(answer.cone_dual), heads)
    is_second_order = np.arange(len(heads)) < len(cone_set.second_order)
    has_ray = is_second_order & (slack[heads] > 10 * NEGLIGIBLE)
    along = slack / np.repeat(np.where(has_ray, slack[heads], np.inf), lengths)
    across = G - sparse.diags_array(along) @ G[np.repeat(heads, lengths)]
    return across[np.repeat(multiplier > NEGLIGIBLE, lengths)]


def _null_directions(M: sparse.csr_array, rng: np.random.Generator) -> Array:
    """Two random z with M z = 0, by inverse iteration on M'M plus a slight ridge."""
    # A row with one entry fixes that unknown at zero. A lasso leaves few others to solve for.
    is_free = np.ones(M.shape[1], bool)
    is_free[M[np.diff(M.indptr) == 1].nonzero()[1]] = False
    directions = rng.normal(size=(M.shape[1], 2)) * is_free[:, None]
    if is_free.any():
        M = algebra.unit_rows(M[:, is_free])[0]
        ridge = RIDGE * np.maximum(M.power(2).sum(axis=0), 1)
        solve = _ridge_solver(M, ridge)
        for _ in range(4):
            directions[is_free] = solve(ridge[:, None] * directions[is_free])
    return directions


def _ridge_solver(M: sparse.csr_array, ridge: Array) -> Callable[[Array], Array]:
    """A function that solves (M'M + diag(ridge)) X = B for X."""
    if M.nnz > DENSE * max(M.shape) * M.shape[1]:
        rows = M.toarray()
        return partial(linalg.lu_solve, linalg.lu_factor(rows.T @ rows + np.diag(ridge)))
    upper = sparse.triu(M.T @ M + sparse.diags_array(ridge), format="csc")
    factor = qdldl.Solver(upper, upper=True)
    return lambda B: np.column_stack([factor.solve(column) for column in B.T])


def _some_moving_rows(problem: Problem, direction: Array, rng: np.random.Generator) -> Array:
    """Of the rows whose fit moves in this direction: one for each level, and two for each term."""
    moves = (np.abs(problem.fitted(direction)) > NEGLIGIBLE) & (problem.weights > 0)
    chosen = np.zeros_like(moves)
    for k, mask in enumerate(moves):
        moving, is_first = rng.permutation(np.flatnonzero(mask)), not chosen.any()
        chosen[k, moving[: 2 * problem.columns[0].matrix.shape[1]]] = True
        for matrix, shared, _ in problem.columns:
            if isinstance(matrix, Indicators) and (is_first or not shared):
                chosen[k, moving[np.unique(matrix.codes[moving], return_index=True)[1]]] = True
    return chosen
