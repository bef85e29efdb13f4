"""From a problem to an answer. Each stage makes the problem smaller if it can, and passes it on.

Each stage receives the next one as an argument. They run in this order:

1. ``many_quantiles.solve`` and ``decomposition.solve`` separate quantiles that nothing links.
2. ``generation.generate_columns`` leaves out coefficients that a sparse penalty sets to zero.
3. ``simplex.solve`` pivots from a warm start, if there are many regressors.
4. ``generation.generate_constraints`` leaves out slack inequalities.
5. ``_by_interior_point`` solves what remains, with Portnoy-Koenker preprocessing if it is large.

A small panel with shared effects and a penalty on them passes unchanged to the last stage.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from pqr_cvx.errors import SolverError
from pqr_cvx.solvers.problem import Answer, Problem, WarmStart
from pqr_cvx.solvers.structured import decomposition, jit, simplex, stack
from pqr_cvx.solvers.structured.interior_point.mehrotra import CentralPath
from pqr_cvx.solvers.structured.linear_systems.ordering import stack_and_order
from pqr_cvx.solvers.structured.working_set import generation, many_quantiles, preprocessing


def solve(problem: Problem, warm_start: WarmStart | None) -> Answer:
    """Pass the problem through the stages above, and return its primal and dual optimum."""
    if jit.IS_DISABLED:
        raise SolverError('The structured solver needs NUMBA_DISABLE_JIT unset. Use "clarabel".')
    if problem.terms.cones.other:
        raise SolverError('The structured solver takes second-order cones only. Use "clarabel".')
    with _within_memory():
        return many_quantiles.solve(problem, warm_start, _by_column_generation)


def solve_on_all_rows(problem: Problem) -> Answer | None:
    """The optimum without preprocessing, whose duals can be a little more accurate.

    None if ``solve`` did no preprocessing, or if it would take long without a working set.
    """
    if problem.pieces.lo.size * len(problem.y) < preprocessing.MIN_ROWS:
        return None
    if generation.sparse_columns(problem) or generation.lazy_constraints(problem.terms):
        return None
    with _within_memory():
        return decomposition.solve(problem, None, partial(_by_interior_point, preprocess=False))


@contextmanager
def _within_memory() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise stack.too_large("more memory than this process may use") from None


def _by_column_generation(problem: Problem, warm_start: WarmStart | None) -> Answer:
    return generation.generate_columns(problem, warm_start, _by_simplex_or_constraint_generation)


def _by_simplex_or_constraint_generation(problem: Problem, warm_start: WarmStart | None) -> Answer:
    if answer := simplex.solve(problem, warm_start):
        return answer
    return generation.generate_constraints(problem, warm_start, _by_interior_point)


def _by_interior_point(
    problem: Problem, warm_start: WarmStart | None, preprocess: bool = True
) -> Answer:
    observations = None if problem.weights.all() else problem.weights.nonzero()[0]
    rows, ordering = stack_and_order(problem, observations)
    optimum = None
    if preprocess:
        optimum = preprocessing.solve(problem, rows, ordering, warm_start)
    if optimum is None:
        optimum = CentralPath(rows, ordering).start().finish()
    return stack.answer(problem, rows, optimum)
