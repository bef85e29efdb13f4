"""Clarabel and HiGHS: the only module that calls them."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import clarabel
import numpy as np
from scipy import sparse

from pqr_cvx.arrays import Array
from pqr_cvx.solvers.backends import forms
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
    hopeless: bool


def by_clarabel(terms: Terms, effort: int) -> Point:
    """Each ``effort``, from zero, has slower and surer settings.

    Without cones the dual is the quicker form. With them the primal is tried first.
    """
    has_cones, first_round = len(terms.h) > 0, len(CLARABEL_EFFORTS)
    is_primal = (effort < first_round) if has_cones else (effort > first_round)
    form = forms.primal(terms) if is_primal else forms.dual(terms)
    upper, lower = np.flatnonzero(form.upper < np.inf), np.flatnonzero(form.lower > -np.inf)
    eye, bounds = sparse.eye_array(len(form.c), format="csr"), len(upper) + len(lower)
    kinds = [
        clarabel.NonnegativeConeT(bounds),
        clarabel.ZeroConeT(form.equations),
        clarabel.NonnegativeConeT(len(form.b) - form.equations - len(terms.h)),
        *_clarabel_cones(terms.cones),
    ]
    chosen = CLARABEL_EFFORTS[effort % len(CLARABEL_EFFORTS)]
    settings = clarabel.DefaultSettings()
    settings.verbose, settings.max_threads = False, 1
    settings.iterative_refinement_enable = chosen.refine or has_cones
    settings.max_step_fraction, settings.static_regularization_constant = chosen.step, chosen.ridge
    tolerance = chosen.tolerance * (10 if has_cones else 1)  # cones close the gap more slowly
    settings.tol_gap_abs = settings.tol_gap_rel = tolerance
    # A slight infeasibility is worth much under a huge λ.
    settings.tol_feas = max(tolerance / np.abs(terms.q).max(initial=1.0), 1e-14)
    solver = clarabel.DefaultSolver(
        sparse.triu(form.P, format="csc"),
        form.c,
        sparse.vstack([eye[upper], -eye[lower], form.A], "csr").tocsc(),
        np.concatenate([form.upper[upper], -form.lower[lower], form.b]),
        kinds,
        settings,
    )
    with _interruptible() as interrupted:
        solver.set_termination_callback(lambda _: interrupted())
        solution = solver.solve()
    found = form.read(np.array(solution.x), np.array(solution.z)[bounds:])
    return Point(*found, hopeless="Infeasible" in str(solution.status))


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
    """A linear program goes as its dual, which is several times quicker, and ends at a vertex.

    Later efforts use the simplex method. For a quadratic program they take turns at the two forms.
    """
    import highspy  # it is slow to load, and seldom needed

    is_quadratic = bool(terms.P.nnz or terms.rows.kappa.any())
    form = forms.primal(terms) if is_quadratic and effort % 2 else forms.dual(terms)
    highs, model = highspy.Highs(), highspy.HighsModel()
    lp, (n, size) = model.lp_, form.A.shape
    lp.num_row_, lp.num_col_, lp.col_cost_ = n, size, form.c
    lp.col_lower_, lp.col_upper_ = form.lower, form.upper
    lp.row_lower_, lp.row_upper_ = np.where(np.arange(n) < form.equations, form.b, -np.inf), form.b
    _store(form.A.tocsc(), lp.a_matrix_)
    tolerance = 1e-7 if is_quadratic else 1e-9
    options: dict[str, Any] = {
        "output_flag": False,
        "primal_feasibility_tolerance": tolerance,
        "dual_feasibility_tolerance": tolerance,
        "small_matrix_value": 1e-12,
    }
    if is_quadratic:
        model.hessian_.dim_, model.hessian_.format_ = size, highspy.HessianFormat.kTriangular
        _store(sparse.tril(form.P, format="csc"), model.hessian_)
        options["qp_iteration_limit"] = 20 * (n + size)  # its active-set method can cycle
        options["qp_regularization_value"] = 1e-8 if effort else 1e-7
    else:
        options["solver"] = "simplex" if effort > 1 else "ipx"
    for name, value in options.items():
        highs.setOptionValue(name, value)
    highs.passModel(model)
    with _interruptible() as interrupted:

        def poll(_kind: Any, _message: Any, _report: Any, reply: Any, _data: Any) -> None:
            reply.user_interrupt = interrupted()

        highs.setCallback(poll, None)
        for name, kind in highspy.cb.HighsCallbackType.__members__.items():
            if name.endswith("Interrupt"):
                highs.startCallback(kind)
        highs.run()
    solution, status = highs.getSolution(), highs.getModelStatus().name[1:]
    x, multipliers = np.array(solution.col_value), -np.array(solution.row_dual)
    if (len(x), len(multipliers)) != (size, n):
        x, multipliers = np.full(size, np.nan), np.full(n, np.nan)
    hopeless = "Infeasible" in status or "Unbounded" in status
    return Point(*form.read(x, multipliers), hopeless=hopeless)


def _store(matrix: sparse.csc_array, target: Any) -> None:
    target.start_, target.index_, target.value_ = matrix.indptr, matrix.indices, matrix.data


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
