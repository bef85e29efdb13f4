"""Any solver that cvxpy has installed, such as SCS, OSQP or MOSEK.

The solver gets the declared problem in its scaled canonical form, written as a ``cvxpy.Problem``.
In the user's units it could be far off and still report success. And the canonical form has a
multiplier for every row, with which the certificate can measure the accuracy of any solver.
"""

import warnings
from functools import cache
from typing import Any

import cvxpy as cp
import numpy as np
from scipy import sparse

from pqr_cvx.errors import SolverError
from pqr_cvx.solvers import cones
from pqr_cvx.solvers.backends import primal_dual
from pqr_cvx.solvers.backends.refinement import Output
from pqr_cvx.solvers.canonicalize.cache import LOCK
from pqr_cvx.solvers.problem import Cones, Terms

SCS_INTERRUPTED = -5  # its status after Ctrl-C


@cache
def installed() -> tuple[str, ...]:
    """The names of the installed solvers, in lower case."""
    return tuple(name.lower() for name in cp.installed_solvers())


def by_cvxpy(solver: str, terms: Terms, attempt: int) -> Output:
    """The attempts alternate between the primal form and the dual."""

    form = primal_dual.dual(terms) if attempt % 2 else primal_dual.primal(terms)
    options = _options(solver, terms.cones, attempt)
    with LOCK:  # cvxpy keeps global state while it builds and compiles a problem
        problem, x, rows = _as_cvxpy(form, terms.cones)
        try:
            data, chain, inverse = problem.get_problem_data(solver.upper(), solver_opts=options)
        except cp.SolverError as error:
            raise SolverError(
                f'solver="{solver}" cannot take this loss, penalty and constraints. Use "auto".'
            ) from error
    try:
        raw = chain.solve_via_data(problem, data, solver_opts=options)
        if solver == "scs" and raw["info"]["status_val"] == SCS_INTERRUPTED:
            raise KeyboardInterrupt  # SCS catches Ctrl-C, and reports it as a failure
        with LOCK, warnings.catch_warnings(action="ignore"):  # the certificate judges the accuracy
            problem.unpack_results(raw, chain, inverse)
    except cp.SolverError as error:
        raise SolverError(f'solver="{solver}" failed. Use "auto". ({error})') from error

    if x.value is None:
        values, multipliers = np.full(len(form.c), np.nan), np.full(len(form.b), np.nan)
    else:
        values, multipliers = x.value, np.concatenate([row.dual_value for row in rows])
    iterations = int(problem.solver_stats.num_iters or 0)
    return Output(*form.recover(values, multipliers), iterations, no_optimum=x.value is None)


def _options(solver: str, cone_set: Cones, attempt: int) -> dict[str, Any]:
    """Tighter tolerances for the two first-order methods that come with cvxpy."""
    if solver == "osqp":
        return {"eps_abs": 1e-8, "eps_rel": 1e-8, "max_iter": 20_000}
    if solver != "scs":
        return {}
    options = {"eps_abs": 1e-7, "eps_rel": 1e-7, "max_iters": 2500}
    if attempt == 0 and cones.largest_semidefinite(cone_set):
        # On nuclear norms, a fixed ADMM step converges several times sooner than an adaptive one.
        options |= {"adaptive_scale": False, "scale": 2.0}
    return options


def _as_cvxpy(
    form: primal_dual.Form, cone_set: Cones
) -> tuple[cp.Problem, cp.Variable, list[cp.Constraint]]:
    """The problem, its variable, and the constraints that hold the rows of A, in their order."""
    x, A, b = cp.Variable(len(form.c)), form.A, form.b
    objective = form.c @ x
    if form.P.nnz:
        objective += cp.quad_form(x, form.P, assume_PSD=True) / 2
    equations, linear = form.equations, len(b) - cones.sizes(cone_set).sum()
    rows = [
        A[:equations] @ x == b[:equations],
        A[equations:linear] @ x <= b[equations:linear],
    ]
    has_lower, has_upper = np.isfinite(form.lower), np.isfinite(form.upper)
    others = [x[has_lower] >= form.lower[has_lower], x[has_upper] <= form.upper[has_upper]]
    if linear < len(b):
        slack = cp.Variable(len(b) - linear)
        rows.append(A[linear:] @ x + slack == b[linear:])
        others += _in_cones(slack, cone_set)
    rows = [constraint for constraint in rows if constraint.size]
    others = [constraint for constraint in others if constraint.size]
    return cp.Problem(cp.Minimize(objective), rows + others), x, rows


def _in_cones(slack: cp.Variable, cone_set: Cones) -> list[cp.Constraint]:
    """The constraints that put a vector in the cones: one for all the cones of a kind and size."""
    constraints: list[cp.Constraint] = []
    sizes = cone_set.second_order
    starts = np.cumsum(sizes) - sizes
    for size in np.unique(sizes):
        points = _columns(slack, starts[sizes == size], size)
        constraints.append(cp.SOC(points[0], points[1:]))
    start = sizes.sum()
    for family in cone_set.other:
        points = _columns(slack, start + family.size * np.arange(family.number), family.size)
        start += family.size * family.number
        if family.kind == "exponential":
            constraints.append(cp.ExpCone(points[0], points[1], points[2]))
        elif family.kind == "power":
            exponents = np.tile(np.array(family.exponents)[:, None], family.number)
            constraints.append(cp.PowConeND(points[:-1], points[-1], exponents))
        else:
            constraints += [_matrix(points[:, k], family.side) >> 0 for k in range(family.number)]
    return constraints


def _columns(vector: cp.Variable, starts: Any, size: int) -> cp.Expression:
    """A matrix whose columns are the vector's stretches of this size, from each of the starts."""
    positions = starts[:, None] + np.arange(size)
    return cp.reshape(vector[positions.ravel()], (size, len(starts)), order="F")


def _matrix(triangle: cp.Expression, side: int) -> cp.Expression:
    """The symmetric matrix that a semidefinite cone's rows stand for."""
    i, j = np.tril_indices(side)
    weights = np.where(i == j, 0.5, 1 / np.sqrt(2))
    place = sparse.csr_array((weights, (i * side + j, np.arange(len(i)))), (side**2, len(i)))
    lower = cp.reshape(place @ triangle, (side, side), order="C")
    return lower + lower.T
