"""An interior-point method that uses the panel's structure. It names no loss and no penalty."""

from pqr_cvx.solvers.problem import Answer, Guess, Problem

__all__ = ["solve"]


def solve(problem: Problem, guess: Guess | None = None) -> Answer:
    """An optimum with its duals. Raises ``SolverError`` if none is reached."""
    from pqr_cvx.solvers.structured import driver  # numba loads on the first solve

    return driver.solve(problem, guess)
