"""One convex fit, as a step of a larger estimator: declare, solve, normalise."""

from collections.abc import Collection

from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.identification.normalise import normalise, with_restrictions
from pqr_cvx.model.blocks import PARAMS
from pqr_cvx.model.program import Program
from pqr_cvx.solvers import Solution, solve


def minimise(
    program: Program,
    solver: str = "auto",
    start: Estimate | None = None,
    centred: Collection[int] = (),
) -> Estimate:
    """The certified optimum. ``start`` and ``centred`` are as in ``Specification``."""
    solution = solve(with_restrictions(program, centred), solver, start.solution if start else None)
    return normalised(program, solution, centred)


def normalised(program: Program, solution: Solution, centred: Collection[int]) -> Estimate:
    """The estimate that is reported, among all those with the solution's fit and objective."""
    values, variables, unidentified = normalise(program, solution, centred)
    return Estimate(
        params=values.pop(PARAMS),
        blocks=values,
        unidentified=unidentified,
        variables=variables,
        objective=solution.objective,
        tolerance=solution.tolerance,
        solution=solution,
    )
