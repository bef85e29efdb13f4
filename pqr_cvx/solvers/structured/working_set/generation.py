"""Column generation and constraint generation, two working-set methods that are dual to each other.

Of many coefficients with a kink at zero, most stay there. Of many inequalities on few unknowns, few
bind. So the problem is solved with a working set of each. The columns or constraints that violate
the whole problem's optimality conditions are then added, until none does.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.errors import SolverError
from pqr_cvx.solvers.problem import Answer, Problem, Rows, Terms, WarmStart
from pqr_cvx.solvers.structured.decomposition import Solver, Subproblem

MIN_COLUMNS = 100  # from which column generation pays
MAX_ROWS_PER_COLUMN = 30  # beyond which too few coefficients are zero for it to pay
COLUMN_BATCH = 30  # a round may double the working set, and add this many more columns
NEARLY_VIOLATED = 0.9  # a column enters at this share of its dual's bound, to save a round
ZERO = 1e-7  # a warm start's coefficient that is this small starts outside the set

MIN_CONSTRAINTS = 2000  # from which constraint generation pays
CONSTRAINT_BATCH = 20  # constraints that enter at first, for each unknown in them
MAX_VIOLATION = 1e-10  # of a constraint outside the set


class SparseColumns(NamedTuple):
    """The regressors that may be fixed at zero."""

    columns: Array
    unknowns: Array  # by quantile and column
    kinks: Array  # by quantile and column: the penalty's row that has the kink


def sparse_columns(problem: Problem) -> SparseColumns | None:
    """The columns with a kink at zero and a separable penalty, if there are enough of them."""
    terms, K, (design, _, start) = problem.terms, len(problem.pieces.lo), problem.columns[0]
    N, p = design.shape
    if p < max(MIN_COLUMNS, N / MAX_ROWS_PER_COLUMN):
        return None
    A, (b, lo, hi, kappa) = terms.A, terms.rows
    lengths = np.diff(A.indptr)
    is_simple = (lengths == 1) & (b == 0) & (lo <= 0) & (hi >= 0)  # on one unknown, least at zero
    (kinks,) = (is_simple & (kappa == 0) & (lo < 0) & (hi > 0)).nonzero()
    kink = np.full(len(terms.q), -1)  # by unknown
    kink[A.indices[A.indptr[kinks]]] = kinks
    for coupled in A.indices[np.repeat(~is_simple, lengths)], terms.P.indices, terms.G.indices:
        kink[coupled] = -1
    unknowns = start + np.arange(K * p).reshape(K, p)
    (columns,) = (kink[unknowns] >= 0).all(axis=0).nonzero()
    unknowns = unknowns[:, columns]
    return SparseColumns(columns, unknowns, kink[unknowns]) if len(columns) >= MIN_COLUMNS else None


def generate_columns(problem: Problem, warm_start: WarmStart | None, inner: Solver) -> Answer:
    """Solve by ``inner``, on a working set of columns if that saves work."""
    candidates = sparse_columns(problem)
    if not candidates:
        return inner(problem, warm_start)
    in_set, iterations = np.zeros(len(candidates.columns), bool), 0
    if warm_start is not None and warm_start.z is not None:
        in_set |= (np.abs(warm_start.z[candidates.unknowns]) > ZERO).any(axis=0)
        if warm_start.loss_dual is not None:
            _add_columns(in_set, _price(problem, candidates, warm_start.loss_dual)[1])
    if not in_set.any() and len(in_set) == problem.columns[0].matrix.shape[1]:
        in_set[0] = True  # a problem needs a column
    while not in_set.all():
        answer = _solve_without(problem, warm_start, candidates, ~in_set, inner)
        iterations += answer.iterations
        duals, dual_over_bound = _price(problem, candidates, answer.loss_dual)
        if dual_over_bound[~in_set].max() <= 1:
            answer.row_dual[candidates.kinks[:, ~in_set]] = duals[:, ~in_set]
            return answer._replace(iterations=iterations)
        _add_columns(in_set, dual_over_bound)
        warm_start = WarmStart(answer.z, answer.loss_dual)
    answer = inner(problem, warm_start)
    return answer._replace(iterations=iterations + answer.iterations)


def _price(problem: Problem, candidates: SparseColumns, loss_dual: Array) -> tuple[Array, Array]:
    """The kinks' duals that would balance the loss's, and by column their ratio to their bounds."""
    A, (_, lo, hi, _), kinks = problem.terms.A, problem.terms.rows, candidates.kinks
    gradient = problem.terms.q - problem.column_sums(loss_dual.sum(axis=1))
    duals = gradient[candidates.unknowns] / A.data[A.indptr[kinks]]
    return duals, np.maximum(duals / lo[kinks], duals / hi[kinks]).max(axis=0)


def _add_columns(in_set: Array, dual_over_bound: Array) -> None:
    worst_first = np.argsort(np.where(in_set, 0.0, -dual_over_bound), kind="stable")
    worst = worst_first[: COLUMN_BATCH + in_set.sum()]
    in_set[worst[dual_over_bound[worst] > NEARLY_VIOLATED]] = True


def _solve_without(
    problem: Problem,
    warm_start: WarmStart | None,
    candidates: SparseColumns,
    is_zero: Array,
    inner: Solver,
) -> Answer:
    """The optimum with these candidates fixed at zero. Their rows' duals are left at zero."""
    terms, (regressors, *others) = problem.terms, problem.columns
    is_fixed = np.zeros(len(terms.q), bool)
    is_fixed[candidates.unknowns[:, is_zero]] = True
    row_of_entry = np.repeat(np.arange(len(terms.rows.b)), np.diff(terms.A.indptr))
    rows = np.delete(np.arange(len(terms.rows.b)), row_of_entry[is_fixed[terms.A.indices]])
    part = Subproblem.of(terms, rows, np.flatnonzero(~is_fixed))
    kept = np.delete(np.arange(regressors.matrix.shape[1]), candidates.columns[is_zero])
    blocks = [regressors._replace(matrix=regressors.matrix[:, kept])]
    blocks += [block._replace(start=block.start - int(is_fixed.sum())) for block in others]
    smaller = Problem(problem.y, problem.weights, problem.pieces, tuple(blocks), part.terms(terms))
    answer = inner(smaller, part.warm_start(warm_start, quantiles=slice(None)))
    z, row_dual = np.zeros(len(terms.q)), np.zeros(len(terms.rows.b))
    z[part.unknowns], row_dual[part.rows] = answer.z, answer.row_dual
    return answer._replace(z=z, row_dual=row_dual)


def lazy_constraints(terms: Terms) -> tuple[Array, int] | None:
    """Which rows are inequalities and how many enter at first, if generating them saves work."""
    _, lo, hi, kappa = terms.rows
    if len(lo) < MIN_CONSTRAINTS:
        return None
    is_inequality = (lo == -np.inf) & (hi == 0) & (kappa == 0)
    is_constrained = np.zeros(len(terms.q), bool)
    is_constrained[terms.A.indices[np.repeat(is_inequality, np.diff(terms.A.indptr))]] = True
    count, batch = np.count_nonzero(is_inequality), CONSTRAINT_BATCH * int(is_constrained.sum())
    return (is_inequality, batch) if count >= MIN_CONSTRAINTS and count > 3 * batch else None


def generate_constraints(problem: Problem, warm_start: WarmStart | None, inner: Solver) -> Answer:
    """Solve by ``inner``, on a working set of inequalities if that saves work."""
    terms, lazy = problem.terms, lazy_constraints(problem.terms)
    if not lazy:
        return inner(problem, warm_start)
    is_inequality, batch = lazy
    in_set, iterations = ~is_inequality, 0
    if warm_start is None or warm_start.z is None:
        # Start from evenly spaced inequalities, a quarter of a batch, to keep the problem bounded.
        (inequalities,) = is_inequality.nonzero()
        in_set[inequalities[:: len(inequalities) // batch * 4 + 1]] = True
    else:
        _add_tightest(in_set, terms.rows.b - terms.A @ warm_start.z, batch)
    while not in_set.all():
        (rows,) = in_set.nonzero()
        kept = Rows(*(values[rows] for values in terms.rows))
        relaxed = replace(problem, terms=replace(terms, A=terms.A[rows], rows=kept, cache={}))
        try:
            answer = inner(relaxed, warm_start)
        except SolverError:  # the relaxation may be unbounded
            break
        iterations += answer.iterations
        slack = terms.rows.b - terms.A @ answer.z
        if slack[~in_set].min() > -MAX_VIOLATION:
            row_dual = np.zeros(len(in_set))
            row_dual[rows] = answer.row_dual
            return answer._replace(row_dual=row_dual, iterations=iterations)
        _add_tightest(in_set, slack, batch)
        warm_start, batch = None, 2 * batch  # a constraint that binds can move the fit far
    answer = inner(problem, None)
    return answer._replace(iterations=iterations + answer.iterations)


def _add_tightest(in_set: Array, slack: Array, count: int) -> None:
    (outside,) = (~in_set).nonzero()
    if count < len(outside):
        outside = outside[np.argpartition(slack[outside], count)[:count]]
    in_set[outside] = True
