"""From a convex program to an estimate: solve it, then settle what it leaves open."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import cvxpy as cp
import numpy as np

from pqr_cvx.arrays import Array, largest_by_column
from pqr_cvx.data.panel import Panel
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.identification import normalise
from pqr_cvx.model.blocks import PARAMS
from pqr_cvx.model.program import Constraints, Program, Variables
from pqr_cvx.solvers import Solution, solve


def minimise(
    program: Program,
    solver: str = "auto",
    start: Estimate | None = None,
    centred: Collection[int] = (),
) -> Estimate:
    """The certified optimum. ``start``, from a similar problem, can only make it quicker.

    The ``centred`` terms have coefficients whose weighted mean over the quantiles is zero.
    """
    alone = normalise.seen_once(program)
    informative = with_centring(normalise.without_rows(program, alone), centred)
    solution = solve(informative, solver, start.solution if start else None)
    values = normalise.settled(informative, solution.values, swept=solution.solver == "sweeping")
    values = normalise.with_centred_blocks(
        informative, values, solution.level_free, solution.level_shared
    )
    variables = _following(solution, values)
    values[PARAMS] = exact_zeros(program.panel, values[PARAMS], solution.tolerance)
    normalise.fit_rows(program, values, alone)
    return Estimate(
        params=values.pop(PARAMS),
        blocks=values,
        unidentified=normalise.unidentified(informative, centred),
        variables=variables,
        objective=solution.objective,
        tolerance=solution.tolerance,
        solution=solution,
    )


@dataclass(frozen=True)
class _Centring:
    """The user's constraints, and Σ_k w_k β_k = 0 for some terms."""

    stated: Constraints | None
    terms: tuple[int, ...]

    def __call__(self, v: Variables) -> list[cp.Constraint]:
        stated = replace(v.program, constraints=self.stated).restrict(v)
        return [*stated, v.params[list(self.terms)] @ v.program.loss.weights == 0]


def with_centring(program: Program, centred: Collection[int]) -> Program:
    """The program with the centring as a constraint, unless normalising will give it for free."""
    if not centred:
        return program
    common = normalise.flat(program).common
    if not program.constraints and set(centred) <= set(common.dependent[common.exact]):
        return program
    return replace(program, constraints=_Centring(program.constraints, tuple(centred)))


def _following(solution: Solution, values: dict[str, Array]) -> dict[str, Array]:
    """A penalty's own variables, moved along with any block that has been centred."""
    variables = dict(solution.variables)
    for block, moves in solution.level_free.items():
        for name, move in moves.items():
            shift = (values[block] - solution.values[block])[0]
            variables[name] = variables[name] + np.dot(move, shift)
    return variables


def exact_zeros(panel: Panel, params: Array, tolerance: float) -> Array:
    """The coefficients, with zero for each that moves no fitted value beyond the tolerance."""
    source = panel.source
    if "largest" not in source.memo:
        source.memo["largest"] = largest_by_column(source.X)[:, None]
    return np.where(np.abs(params) * source.memo["largest"] <= tolerance, 0.0, params)
