"""The only code that solves. ``solve`` returns a checked optimum as plain arrays, or raises.

    stage           modules
    scale           scaling, preconditioning
    canonicalize    canonicalize/ and prepare, which give the form in problem (with cones)
    solve           structured/ or backends/, on a problem whose outliers winsorising has clipped
    certify         certificate, with fenchel_young
    verify          verification, against the declared problem

``dispatch`` runs the stages. ``solution`` holds the result, and ``uniqueness`` examines it.
``batch`` solves and certifies many small programs that differ only in their weights and λs.
"""

from pqr_cvx.solvers.dispatch import solve, solver_name
from pqr_cvx.solvers.solution import Solution, SolverStats

__all__ = ["Solution", "SolverStats", "solve", "solver_name"]
