"""Winsorising extreme outcomes and distant bounds, which would dominate a solver's duality gap.

On a linear tail of the loss, the optimum depends only on a residual's sign (Koenker 2005, section
2.3). So we may clip an outcome whose residuals stay on that tail, or a bound that stays slack.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.errors import SolverError
from pqr_cvx.solvers.problem import Answer, Problem
from pqr_cvx.solvers.scaling import Scaled

LIMIT = 100.0  # typical deviations of y: the first limit, and the factor by which it widens
MARGIN = 1e-3  # of the limit: how far a clipped row must stay from its kink


def answers(
    problem: Problem, scaled: Scaled, solver: Callable[[Problem], Iterator[Answer]]
) -> Iterator[Answer]:
    """Yield the solver's answers to the winsorised problem, with a wider limit if necessary.

    The limit is widened when clipping may have changed the optimum. The solver must raise a
    ``SolverError`` after its last answer, and that error also ends this generator.
    """
    limit = LIMIT
    while True:
        clipped = winsorised(problem, scaled, limit)
        try:
            for answer in solver(clipped):
                yield answer
                if not _is_equivalent(problem, clipped, answer.z, MARGIN * limit):
                    break
        except SolverError:
            has_clipped_bounds = clipped.terms is not problem.terms  # they can leave no feasible z
            if not has_clipped_bounds:
                raise
        limit *= LIMIT


def winsorised(problem: Problem, scaled: Scaled, limit: float = LIMIT) -> Problem:
    """The problem with outcomes and bounds clipped at the limit. Unchanged parts are not copied."""
    if scaled.degree == 1 and scaled.largest > limit:
        largest = limit + _start_of_tails(problem)
        problem = replace(problem, y=np.clip(problem.y, -largest, largest))
    b, _, hi, kappa = problem.terms.rows
    is_distant_bound = (b > limit) & (hi == 0) & (kappa == 0)
    if np.count_nonzero(is_distant_bound):
        rows = problem.terms.rows._replace(b=np.where(is_distant_bound, limit, b))
        problem = replace(problem, terms=replace(problem.terms, rows=rows))
    return problem


def _is_equivalent(problem: Problem, clipped: Problem, z: Array, margin: float) -> bool:
    """Whether, at z, each clipped outcome is on its linear tail and each clipped bound is slack."""
    side = np.sign(problem.y - clipped.y) * (problem.weights > 0)
    if side.any():
        outward = (clipped.residuals(z) * side)[:, side != 0]
        if (outward <= margin + _start_of_tails(problem)).any():
            return False
    slack = clipped.terms.rows.b - clipped.terms.A @ z
    return bool((slack[problem.terms.rows.b > clipped.terms.rows.b] > margin).all())


def _start_of_tails(problem: Problem) -> float:
    """The size of residual beyond which the loss is linear."""
    knot, lo, hi, kappa, _ = problem.pieces
    return float((np.abs(knot) + kappa * np.maximum(-lo, hi)).max())
