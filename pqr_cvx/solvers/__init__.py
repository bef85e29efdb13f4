"""The only code that solves. It returns plain arrays with a certificate, or raises."""

from pqr_cvx.solvers.canonicalize.separability import Reach
from pqr_cvx.solvers.dispatch import SOLVERS, costless, reach, solve, solver_name
from pqr_cvx.solvers.solution import Solution, SolverStats

__all__ = [
    "SOLVERS",
    "Reach",
    "Solution",
    "SolverStats",
    "costless",
    "reach",
    "solve",
    "solver_name",
]
