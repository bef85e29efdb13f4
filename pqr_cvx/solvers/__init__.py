"""The only code that solves. ``solve`` returns a checked optimum as plain arrays, or raises.

    stage           modules
    scale           scaling, preconditioning
    canonicalize    canonicalize/ and prepare, whose output is defined in problem and cones
    solve           structured/ or backends/, after winsorising has clipped any outliers
    certify         certificate, with fenchel_young
    verify          verification, against the declared problem

``dispatch`` runs the stages. ``solution`` holds the result, and ``uniqueness`` finds the
coefficients that differ between optima.
``batch`` solves and certifies many small programs that differ only in their weights and λs.
"""

from pqr_cvx.solvers.dispatch import solve, solver_name
from pqr_cvx.solvers.solution import Solution, SolverStats

__all__ = ["Solution", "SolverStats", "solve", "solver_name"]
