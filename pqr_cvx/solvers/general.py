"""Clarabel and HiGHS, on the whole problem as cvxpy compiles it."""

from dataclasses import replace

import clarabel
import highspy
import numpy as np
from scipy import sparse

from pqr_cvx.arrays import Array
from pqr_cvx.errors import SolverError
from pqr_cvx.solvers.conic import LOCK, Conic, compile_problem
from pqr_cvx.solvers.scaling import Scaled, leading
from pqr_cvx.solvers.units import factored

ADVICE = "Check that the constraints can hold together, and that the penalty is bounded below."
EXTREME = "The outcome spans too many orders of magnitude for it: look for miscoded values."
REACH = 1e3  # the largest scaled number that Clarabel is shown


def solve(scaled: Scaled, solver: str) -> tuple[Array, float]:
    """The scaled variables and the objective, in the user's units."""
    program, s = scaled.program, scaled.scale
    with LOCK:
        v = scaled.variables()
        objective, factor = factored(program.objective(v, scaled.y), s)
        constraints = [factored(constraint, s)[0] for constraint in program.restrict(v)]
        c = compile_problem(objective * (factor / scaled.unit), constraints, leading(v))
    z = _zooming(c) if solver == "clarabel" else _highs(c)
    return z, float(z @ (c.P @ z) / 2 + c.q @ z + c.offset) * scaled.unit


def _zooming(c: Conic) -> Array:
    """Clarabel's tolerances follow the largest number it sees, so huge data need several looks.

    Each look solves for a correction to the last, in finer units. Inequalities that are far from
    binding are drawn in to keep the numbers small, and checked to be slack still.
    """
    z, zoom = np.zeros(len(c.q)), np.abs(c.b).max(initial=0) / REACH
    if zoom <= 1:
        return _clarabel(c)
    linear = np.arange(len(c.b)) - c.dims.zero
    linear = (linear >= 0) & (linear < c.dims.nonneg)
    for unit in np.geomspace(zoom, 1, int(np.ceil(np.log10(zoom) / 3)) + 1):
        b = (c.b - c.A @ z) / unit
        far = linear & (b > 2 * REACH)
        b[far] = 2 * REACH
        step = _clarabel(replace(c, P=c.P * unit, q=c.q + c.P @ z, b=b))
        if ((c.A @ step)[far] > 1.99 * REACH).any():
            raise SolverError(f"Clarabel did not certify an optimum. {EXTREME}")
        z += unit * step
    return z


def _clarabel(c: Conic) -> Array:
    upper = sparse.triu(c.P, format="csc")
    # Its dual residual is relative to the largest cost, which a huge λ inflates.
    tight = max(1e-9 / max(np.abs(c.q).max(), 1), 1e-13)
    # Cones seldom get past Clarabel's own tolerances, of 1e-8, and shorter steps cure a stall.
    attempts = [(True, 0.99, 1e-8, 1e-8), (True, 0.8, 1e-8, 1e-8)]
    if c.polyhedral:  # iterative refinement is then seldom needed, and costs a sixth of the time
        attempts[:1] = [(False, 0.99, 1e-9, tight), (True, 0.99, 1e-9, tight)]
    for refine, step, gap, feasible in attempts:
        settings = clarabel.DefaultSettings()
        settings.verbose, settings.max_threads = False, 1
        settings.iterative_refinement_enable, settings.max_step_fraction = refine, step
        settings.tol_gap_abs = settings.tol_gap_rel = gap
        settings.tol_feas = feasible
        solution = clarabel.DefaultSolver(upper, c.q, c.A, c.b, c.cones, settings).solve()
        if solution.status == clarabel.SolverStatus.Solved:
            return np.array(solution.x)
    raise SolverError(f"Clarabel did not certify an optimum ({solution.status}). {ADVICE}")


def _highs(c: Conic) -> Array:
    """HiGHS is given an LP's dual, min b'y with A'y = -q, which it solves several times faster."""
    rows, columns = c.A.shape
    free = np.arange(rows) < c.dims.zero
    highs, model = highspy.Highs(), highspy.HighsModel()
    lp, quadratic = model.lp_, c.P.nnz > 0
    if quadratic:
        matrix, lp.col_cost_, lp.col_lower_ = c.A, c.q, np.full(columns, -np.inf)
        lp.row_lower_, lp.row_upper_ = np.where(free, c.b, -np.inf), c.b
        lower, hessian = sparse.tril(c.P, format="csc"), model.hessian_
        hessian.dim_, hessian.format_ = columns, highspy.HessianFormat.kTriangular
        hessian.start_, hessian.index_, hessian.value_ = lower.indptr, lower.indices, lower.data
    else:
        matrix, lp.col_cost_, lp.col_lower_ = c.A.T.tocsc(), c.b, np.where(free, -np.inf, 0.0)
        lp.row_lower_ = lp.row_upper_ = -c.q
    lp.num_row_, lp.num_col_ = matrix.shape
    lp.col_upper_ = np.full(matrix.shape[1], np.inf)
    stored = lp.a_matrix_
    stored.start_, stored.index_, stored.value_ = matrix.indptr, matrix.indices, matrix.data
    options = {
        "output_flag": False,
        "primal_feasibility_tolerance": 1e-7 if quadratic else 1e-9,
        "dual_feasibility_tolerance": 1e-7 if quadratic else 1e-9,
        "qp_iteration_limit": 20 * (rows + columns),  # its active-set method can cycle
    }
    for name, value in (options if quadratic else {**options, "solver": "ipx"}).items():
        highs.setOptionValue(name, value)
    highs.passModel(model)
    highs.run()
    if (status := highs.getModelStatus()) != highspy.HighsModelStatus.kOptimal:
        advice = 'Its QP method is fragile: use solver="auto".' if quadratic else ADVICE
        raise SolverError(f"HiGHS did not certify an optimum ({status.name[1:]}). {advice}")
    solution = highs.getSolution()
    return np.array(solution.col_value if quadratic else solution.row_dual)
