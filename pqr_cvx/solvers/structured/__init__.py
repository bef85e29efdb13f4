"""An interior-point method that uses the panel's structure. It names no loss and no penalty."""

from collections.abc import Iterator

from pqr_cvx.solvers.problem import Answer, Guess, Problem

__all__ = ["answers", "solve"]


def solve(problem: Problem, guess: Guess | None = None) -> Answer:
    """An optimum with its duals. Raises ``SolverError`` if none is reached."""
    from pqr_cvx.solvers.structured import driver  # numba loads on the first solve

    return driver.solve(problem, guess)


def answers(problem: Problem, guess: Guess | None) -> Iterator[Answer]:
    """The quickest answer, and then any that is slower and may be more exact."""
    yield solve(problem, guess)
    from pqr_cvx.solvers.structured import driver

    if answer := driver.solve_in_full(problem):
        yield answer
