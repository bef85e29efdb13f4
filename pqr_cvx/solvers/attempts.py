"""Which solvers suit a problem, and one solver's attempts at an answer that can be certified."""

from collections.abc import Iterator

import numpy as np

from pqr_cvx.errors import SolverError
from pqr_cvx.model.program import Program
from pqr_cvx.solvers import structured, winsorising
from pqr_cvx.solvers.backends import general, refinement, sweeping
from pqr_cvx.solvers.certificate import Certificate, certify
from pqr_cvx.solvers.problem import Answer, Guess, Problem
from pqr_cvx.solvers.scaling import Scaled

GENERAL = {"clarabel": general.by_clarabel, "highs": general.by_highs}
NAMES = {"clarabel": "Clarabel", "highs": "HiGHS"}
NO_OPTIMUM = "Check that the constraints can hold together, and that the penalty is bounded below."
EXTREME = "Look for miscoded values, and for weights or a λ of extreme size."


def suitable(program: Program, problem: Problem, scaled: Scaled, solver: str) -> list[str]:
    """The solvers to try, in order."""
    terms, takers = problem.terms, ["structured", "clarabel", "highs"]
    if program.loss.pieces is None or terms.cones.other:
        takers = ["clarabel"]
    elif len(terms.h):
        takers = ["structured", "clarabel"]
    if solver == "auto" and sweeping.suits(program, scaled):
        return ["sweeping", *takers[:2]]
    if solver == "auto":
        return takers[:2] if _is_quadratic(problem) else takers
    if solver in takers:
        return [solver]
    takes = "piecewise-linear and quadratic terms"
    if program.loss.pieces is None:
        reason = f"the loss {program.loss!r} is neither"
    elif solver == "structured":
        takes += ", and second-order cones"
        reason = f"the penalty ({program.penalty}) or a constraint needs other cones"
    else:
        reason = f"the penalty ({program.penalty}) or a constraint needs cones"
    raise SolverError(
        f'solver="{solver}" takes only {takes}, and {reason}. Use "clarabel" or "auto".'
    )


def certified(
    program: Program, problem: Problem, scaled: Scaled, solver: str, guess: Guess | None
) -> tuple[Answer, Certificate]:
    """One solver's answer. It may see wild outcomes pulled in, which the certificate never does."""
    limit = winsorising.WILD
    while True:
        pulled = winsorising.pulled_in(problem, scaled, limit)
        try:
            for answer in _answers(program, pulled, scaled, solver, guess):
                if certificate := certify(problem, answer):
                    return answer, certificate
                if pulled is not problem and not winsorising.is_harmless(
                    problem, pulled, answer.z, limit
                ):
                    break
        except SolverError:
            if pulled.terms is problem.terms:  # a bound that was pulled in can shut out every z
                raise
        limit *= winsorising.WILD


def _answers(
    program: Program, problem: Problem, scaled: Scaled, solver: str, guess: Guess | None
) -> Iterator[Answer]:
    """A solver's attempts, and then an error."""
    if solver == "sweeping":
        yield sweeping.solve(program, problem, scaled)
        raise SolverError("Sweeping out the effects did not certify an optimum.")
    if solver == "structured":
        yield from structured.answers(problem, guess)
        raise SolverError('The structured solver did not certify an optimum. Try solver="auto".')
    advice = EXTREME
    for answer, point in refinement.answers(problem, GENERAL[solver]):
        advice = NO_OPTIMUM if point.hopeless else EXTREME
        yield answer
    if solver == "highs" and _is_quadratic(problem):
        advice = 'Its method for quadratic terms is fragile: use solver="auto".'
    raise SolverError(f"{NAMES[solver]} did not certify an optimum. {advice}")


def _is_quadratic(problem: Problem) -> bool:
    curvatures = problem.terms.P.data, problem.terms.rows.kappa, problem.pieces.kappa
    return any(map(np.count_nonzero, curvatures))
