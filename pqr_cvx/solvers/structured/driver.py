"""From a problem to an answer: make it as small as is safe, stack its rows, and solve."""

from functools import partial

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.errors import SolverError
from pqr_cvx.solvers.problem import Answer, Guess, Problem
from pqr_cvx.solvers.structured import (
    columns,
    constraints,
    design,
    elimination,
    limits,
    parts,
    pilot,
    screening,
    simplex,
    stack,
)
from pqr_cvx.solvers.structured.design import SplitDesign
from pqr_cvx.solvers.structured.elimination import Elimination
from pqr_cvx.solvers.structured.interior import Optimum
from pqr_cvx.solvers.structured.margins import MarginRule
from pqr_cvx.solvers.structured.screening import Start
from pqr_cvx.solvers.structured.stack import Stack

FEW_ROWS = 6000  # of the loss. So few are solved sooner than screened, even with a guess.
# Without a guess, a small gain is not worth it: of several optima, screening returns one a little
# off their centre, which is the one that other solvers and published tables give.
UNGUESSED = 3  # times as many rows are then few
ENOUGH = 500  # observations for each unknown, to find a z with given residuals


def solve(problem: Problem, guess: Guess | None) -> Answer:
    return _by_parts(problem, guess, _screening_columns)


def solve_in_full(problem: Problem) -> Answer | None:
    """The optimum from all the rows, whose duals can be a little more exact.

    None if ``solve`` screens no rows, or screens columns or constraints, which would take long.
    """
    is_small = problem.pieces.lo.size * len(problem.y) < FEW_ROWS
    if is_small or columns.holdable(problem) or constraints.optional(problem.terms):
        return None
    return _by_parts(problem, None, partial(_screening_rows, is_allowed=False))


def _by_parts(problem: Problem, guess: Guess | None, solver: parts.Solver) -> Answer:
    if problem.terms.cones.other:
        raise SolverError('The structured solver takes second-order cones only. Use "clarabel".')
    try:
        if apart := parts.by_quantile(problem):
            return parts.solve_apart(problem, guess, apart, solver)
        return solver(problem, guess)
    except MemoryError:
        raise limits.too_large("more memory than this process may use") from None


def _screening_columns(problem: Problem, guess: Guess | None) -> Answer:
    if kinks := columns.holdable(problem):
        return columns.solve(problem, guess, kinks, _pivoting)
    return _pivoting(problem, guess)


def _pivoting(problem: Problem, guess: Guess | None) -> Answer:
    return simplex.solve(problem, guess) or _screening_constraints(problem, guess)


def _screening_constraints(problem: Problem, guess: Guess | None) -> Answer:
    if optional := constraints.optional(problem.terms):
        return constraints.solve(problem, guess, optional, _screening_rows)
    return _screening_rows(problem, guess)


def _screening_rows(problem: Problem, guess: Guess | None, is_allowed: bool = True) -> Answer:
    whole = design.of(problem)
    plan = elimination.choose(problem, whole.entity, len(whole.X))
    used = None if problem.weights.all() else problem.weights.nonzero()[0]
    rows, fitted = _stacked(problem, whole, plan, used)
    is_small = rows.losses < (FEW_ROWS if guess else UNGUESSED * FEW_ROWS)
    if is_small or not is_allowed or not np.isfinite(problem.pieces.hi - problem.pieces.lo).all():
        return _answer(problem, rows, used, fitted.path(rows, None).finish())
    margins = MarginRule(rows, whole, problem.weights, used)
    if not fitted.gains_from_screening(rows, margins.share(screening.ROUGH)):
        return _answer(problem, rows, used, fitted.path(rows, None).finish())

    def start() -> Start | None:
        return _guessed(guess, problem, whole, plan) if guess else _piloted(problem, whole, plan)

    try:
        optimum = screening.solve(rows, fitted, margins, start)
    except SolverError:
        optimum = fitted.path(rows, None).finish()
    return _answer(problem, rows, used, optimum)


def _guessed(guess: Guess, problem: Problem, whole: SplitDesign, plan: Elimination) -> Start:
    if guess.z is not None and guess.loss_dual is not None:
        return Start(guess.z, screening.RETUNED, is_retuned=True)
    if guess.z is not None:
        return Start(guess.z, screening.REWEIGHTED)
    assert guess.residuals
    (used,) = problem.weights.nonzero()
    some = used[:: max(len(used) // (ENOUGH * len(problem.terms.q)), 1)]
    rows, fitted = _stacked(problem, whole, plan, some)
    return Start(fitted.path_to(rows, guess.residuals()[:, some]), screening.REWEIGHTED)


def _stacked(
    problem: Problem, whole: SplitDesign, plan: Elimination, used: Array | None
) -> tuple[Stack, Elimination]:
    """The stack on these observations, or on all, and the plan without the unknowns left idle."""
    if used is None:
        return stack.build(problem, whole, problem.y, problem.weights, plan.lifts), plan
    rows = stack.build(
        problem, whole.take(used), problem.y[used], problem.weights[used], plan.lifts
    )
    idle = np.zeros(len(rows.q), bool)
    idle[whole.effects] = True
    idle[rows.A.effects] = idle[rows.A.indices] = idle[rows.P[0]] = False
    return rows, plan.without(idle.nonzero()[0])


def _piloted(problem: Problem, whole: SplitDesign, plan: Elimination) -> Start | None:
    """A start from a subsample, if the problem is large enough."""
    if not (found := pilot.subsample(problem, whole.entity)):
        return None
    rows, fitted = _stacked(found.problem, whole, plan, found.observations)
    margins = MarginRule(rows, whole, problem.weights, found.observations)
    path = fitted.path(rows, None)
    screening.roughly(path, margins)
    return Start(path.z, found.reach, margins.errors)


def _answer(problem: Problem, rows: Stack, used: Array | None, optimum: Optimum) -> Answer:
    (z, d), (_, lo, hi, _) = optimum, problem.terms.rows
    losses, count, shape = rows.losses, rows.rows.shape[1], (*problem.pieces.lo.shape, -1)
    loss_dual = d[:losses].reshape(shape)
    if used is not None:
        stacked, loss_dual = loss_dual, np.zeros((*shape[:2], len(problem.y)))
        for group in np.ndindex(shape[:2]):
            loss_dual[group][used] = stacked[group]
    row_dual = d[losses:count]
    if len(row_dual) < len(lo):
        row_dual = np.minimum(np.maximum(lo, 0.0), hi)
        row_dual[stack.live(problem.terms.rows)] = d[losses:count]
    return Answer(z, loss_dual, row_dual, -d[count : count + len(problem.terms.h)])
