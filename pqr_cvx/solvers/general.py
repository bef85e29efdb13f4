"""Clarabel and HiGHS. Both are given the dual, in which every kind of row is one bounded variable:

    minimise  -b'd + κ d² / 2 + h'y + z'Pz / 2
    such that  A'd - G'y - Pz = q,   lo <= d <= hi,   y in the dual cones

The loss's rows are among those of A here, and z is the multiplier of the equations.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import clarabel
import highspy
import numpy as np
from scipy import sparse

from pqr_cvx.arrays import Array
from pqr_cvx.solvers import cones
from pqr_cvx.solvers.problem import Cones, Terms


class Effort(NamedTuple):
    refine: bool  # iterative refinement is seldom needed, and costs a sixth of the time
    step: float  # shorter steps cure a stall
    tolerance: float
    ridge: float  # the usual one drowns rows of tiny weight


CLARABEL_EFFORTS = [
    Effort(refine=False, step=0.99, tolerance=1e-9, ridge=1e-8),
    Effort(refine=True, step=0.99, tolerance=1e-10, ridge=1e-11),
    Effort(refine=True, step=0.8, tolerance=1e-11, ridge=1e-12),
]


class Point(NamedTuple):
    """What a solver returned. ``hopeless`` is its claim that no optimum exists."""

    z: Array
    d: Array
    y: Array
    status: str
    hopeless: bool


def by_clarabel(terms: Terms, effort: int) -> Point:
    """The dual's solution. Each ``effort``, from zero, has slower and surer settings."""
    equations, cost, curvature = _dual(terms)
    (n, size), (_, lo, hi, _) = equations.shape, terms.rows
    upper, lower = np.flatnonzero(hi < np.inf), np.flatnonzero(lo > -np.inf)
    eye = sparse.eye_array(size, format="csr")
    matrices = [equations, eye[upper], -eye[lower]]
    if len(terms.h):
        matrices.append(-cones.from_dual(terms.cones) @ eye[len(lo) : len(lo) + len(terms.h)])
    bounds = np.concatenate([terms.q, hi[upper], -lo[lower], np.zeros(len(terms.h))])
    kinds = [clarabel.ZeroConeT(n), clarabel.NonnegativeConeT(len(upper) + len(lower))]
    refine, step, tolerance, ridge = CLARABEL_EFFORTS[min(effort, len(CLARABEL_EFFORTS) - 1)]
    settings = clarabel.DefaultSettings()
    settings.verbose, settings.max_threads = False, 1
    settings.iterative_refinement_enable = refine or len(terms.h) > 0
    settings.max_step_fraction, settings.static_regularization_constant = step, ridge
    settings.tol_gap_abs = settings.tol_gap_rel = settings.tol_feas = tolerance
    solver = clarabel.DefaultSolver(
        sparse.triu(curvature, format="csc"),
        cost,
        sparse.vstack(matrices, "csr").tocsc(),
        bounds,
        kinds + _clarabel_cones(terms.cones),
        settings,
    )
    with _interruptible() as interrupted:
        solver.set_termination_callback(lambda _: interrupted())
        solution = solver.solve()
    d, y, _ = np.split(np.array(solution.x), [len(lo), len(lo) + len(terms.h)])
    status = str(solution.status)
    return Point(np.array(solution.z[:n]), d, y, status, hopeless="Infeasible" in status)


def _clarabel_cones(stated: Cones) -> list[Any]:
    kinds = [clarabel.SecondOrderConeT(size) for size in stated.second_order.tolist()]
    for family in stated.other:
        if family.kind == "exponential":
            kind = clarabel.ExponentialConeT()
        elif family.kind == "semidefinite":
            kind = clarabel.PSDTriangleConeT(family.side)
        elif family.size == 3:
            kind = clarabel.PowerConeT(family.exponents[0])
        else:
            kind = clarabel.GenPowerConeT(list(family.exponents), 1)
        kinds += [kind] * family.number
    return kinds


def by_highs(terms: Terms, effort: int) -> Point:
    """The dual's solution, at a vertex if it is linear. Later efforts use the simplex method."""
    equations, cost, curvature = _dual(terms)
    (n, size), (_, lo, hi, _) = equations.shape, terms.rows
    highs, model = highspy.Highs(), highspy.HighsModel()
    lp, free = model.lp_, np.full(size - len(lo), np.inf)
    lp.num_row_, lp.num_col_, lp.col_cost_ = n, size, cost
    lp.col_lower_, lp.col_upper_ = np.r_[lo, -free], np.r_[hi, free]
    lp.row_lower_ = lp.row_upper_ = terms.q
    _store(equations.tocsc(), lp.a_matrix_)
    tolerance = 1e-7 if curvature.nnz else 1e-9
    options: dict[str, Any] = {
        "output_flag": False,
        "primal_feasibility_tolerance": tolerance,
        "dual_feasibility_tolerance": tolerance,
        "small_matrix_value": 1e-12,
    }
    if curvature.nnz:
        model.hessian_.dim_, model.hessian_.format_ = size, highspy.HessianFormat.kTriangular
        _store(sparse.tril(curvature, format="csc"), model.hessian_)
        options["qp_iteration_limit"] = 20 * (n + size)  # its active-set method can cycle
        options["qp_regularization_value"] = 1e-10 if effort % 2 == 0 else 1e-7
    else:
        options["solver"] = "simplex" if effort > 1 else "ipx"
    for name, value in options.items():
        highs.setOptionValue(name, value)
    highs.passModel(model)
    with _interruptible() as interrupted:
        for callback in (highs.cbIpmInterrupt, highs.cbSimplexInterrupt):
            callback.subscribe(lambda event: event.interrupt(interrupted()))
        highs.run()
    solution, status = highs.getSolution(), highs.getModelStatus().name[1:]
    z, x = -np.array(solution.row_dual), np.array(solution.col_value)
    if (len(z), len(x)) != (n, size):
        z, x = np.full(n, np.nan), np.full(size, np.nan)
    hopeless = "Infeasible" in status or "Unbounded" in status
    return Point(z, x[: len(lo)], np.zeros(0), status, hopeless)


def _store(matrix: sparse.csc_array, target: Any) -> None:
    target.start_, target.index_, target.value_ = matrix.indptr, matrix.indices, matrix.data


def _dual(terms: Terms) -> tuple[Any, Array, Any]:
    """The equations, the linear cost and the quadratic one, in d, y and the z that P involves."""
    curved = np.flatnonzero(np.diff(terms.P.indptr))
    equations = sparse.vstack([terms.A, -terms.G, -terms.P[curved]], "csr").T
    cost = np.concatenate([-terms.rows.b, terms.h, np.zeros(len(curved))])
    curvature = sparse.diags_array(np.r_[terms.rows.kappa, np.zeros(len(terms.h))], format="csr")
    if len(curved):
        curvature = sparse.block_diag([curvature, terms.P[curved][:, curved]], "csr")
    curvature.eliminate_zeros()
    return equations, cost, curvature


@contextmanager
def _interruptible() -> Iterator[Callable[[], bool]]:
    """Hold Ctrl-C back while a solver runs. Yields a function that tells the solver to stop.

    An exception that is raised inside a solver's callback would be lost there.
    """
    caught: list[Any] = []
    handler = signal.getsignal(signal.SIGINT)
    listens = callable(handler) and threading.current_thread() is threading.main_thread()
    if listens:
        signal.signal(signal.SIGINT, lambda *details: caught.append(details))
    try:
        yield lambda: bool(caught)
    finally:
        if listens:
            signal.signal(signal.SIGINT, handler)
        if caught:
            signal.raise_signal(signal.SIGINT)
