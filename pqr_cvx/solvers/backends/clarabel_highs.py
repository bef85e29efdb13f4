"""Clarabel and HiGHS, called through their own interfaces."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import clarabel
import numpy as np
from scipy import sparse

from pqr_cvx.errors import SolverError
from pqr_cvx.solvers.backends import primal_dual
from pqr_cvx.solvers.backends.refinement import Output
from pqr_cvx.solvers.problem import Cones, Terms


class _Settings(NamedTuple):
    refine: bool  # refining each linear solve is seldom needed, and costs a sixth of the time
    step: float  # the fraction of the way to the boundary. Shorter steps cure a stall
    tolerance: float
    regularisation: float  # Clarabel's default overwhelms rows of tiny weight


CLARABEL_SETTINGS = [  # from the quickest to the most careful
    _Settings(refine=False, step=0.99, tolerance=1e-9, regularisation=1e-8),
    _Settings(refine=True, step=0.99, tolerance=1e-10, regularisation=1e-11),
    _Settings(refine=True, step=0.8, tolerance=1e-11, regularisation=1e-12),
]


def by_clarabel(terms: Terms, attempt: int) -> Output:
    """Clarabel's interior-point method (Goulart and Chen 2024).

    The first attempts take the quicker form: the primal if there are cones, and otherwise the dual.
    """
    has_cones, count = len(terms.h) > 0, len(CLARABEL_SETTINGS)
    is_primal = (attempt < count) if has_cones else (attempt > count)
    form = primal_dual.primal(terms) if is_primal else primal_dual.dual(terms)

    # Clarabel takes no bounds on variables, so they become the first rows.
    upper, lower = np.flatnonzero(form.upper < np.inf), np.flatnonzero(form.lower > -np.inf)
    eye, bounds = sparse.eye_array(len(form.c), format="csr"), len(upper) + len(lower)
    solver = clarabel.DefaultSolver(
        sparse.triu(form.P, format="csc"),
        form.c,
        sparse.vstack([eye[upper], -eye[lower], form.A], "csr").tocsc(),
        np.concatenate([form.upper[upper], -form.lower[lower], form.b]),
        [
            clarabel.NonnegativeConeT(bounds),
            clarabel.ZeroConeT(form.equations),
            clarabel.NonnegativeConeT(len(form.b) - form.equations - len(terms.h)),
            *_clarabel_cones(terms.cones),
        ],
        _clarabel_settings(terms, CLARABEL_SETTINGS[attempt % count]),
    )
    with _interruptible() as interrupted:
        solver.set_termination_callback(lambda _: interrupted())
        solution = solver.solve()
    z, d, y = form.recover(np.array(solution.x), np.array(solution.z)[bounds:])
    return Output(z, d, y, solution.iterations, no_optimum="Infeasible" in str(solution.status))


def _clarabel_settings(terms: Terms, chosen: _Settings) -> Any:
    has_cones = len(terms.h) > 0
    tolerance = chosen.tolerance * (10 if has_cones else 1)  # cones close the gap more slowly
    settings = clarabel.DefaultSettings()
    settings.verbose, settings.max_threads = False, 1
    settings.iterative_refinement_enable = chosen.refine or has_cones
    settings.max_step_fraction = chosen.step
    settings.static_regularization_constant = chosen.regularisation
    settings.tol_gap_abs = settings.tol_gap_rel = tolerance
    # Under a huge λ, a slight infeasibility changes the objective by much.
    settings.tol_feas = max(tolerance / np.abs(terms.q).max(initial=1.0), 1e-14)
    return settings


def _clarabel_cones(cone_set: Cones) -> list[Any]:
    kinds = [clarabel.SecondOrderConeT(size) for size in cone_set.second_order.tolist()]
    for family in cone_set.other:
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


def by_highs(terms: Terms, attempt: int) -> Output:
    """HiGHS (Huangfu and Hall 2018), which ends a linear program at a vertex.

    The dual form is several times quicker. On a quadratic program, the attempts alternate forms.
    """
    import highspy  # it is slow to load, and seldom needed

    is_primal = terms.is_quadratic and attempt % 2
    form = primal_dual.primal(terms) if is_primal else primal_dual.dual(terms)
    highs = highspy.Highs()
    for name, value in _highs_options(form, attempt).items():
        if highs.setOptionValue(name, value) != highspy.HighsStatus.kOk:
            raise SolverError(f"HiGHS {highs.version()} rejects the option {name} = {value!r}.")
    highs.passModel(_highs_model(highspy, form))
    with _interruptible() as interrupted:

        def poll(_kind: Any, _message: Any, _report: Any, reply: Any, _data: Any) -> None:
            reply.user_interrupt = interrupted()

        highs.setCallback(poll, None)
        for name, kind in highspy.cb.HighsCallbackType.__members__.items():
            if name.endswith("Interrupt"):
                highs.startCallback(kind)
        highs.run()

    solution, status, info = highs.getSolution(), highs.getModelStatus().name, highs.getInfo()
    x, multipliers = np.array(solution.col_value), -np.array(solution.row_dual)
    if (len(multipliers), len(x)) != form.A.shape:
        x, multipliers = np.full(len(form.c), np.nan), np.full(len(form.b), np.nan)
    counts = info.ipm_iteration_count, info.simplex_iteration_count, info.qp_iteration_count
    no_optimum = "Infeasible" in status or "Unbounded" in status
    return Output(*form.recover(x, multipliers), sum(max(n, 0) for n in counts), no_optimum)


def _highs_options(form: primal_dual.Form, attempt: int) -> dict[str, Any]:
    tolerance = 1e-7 if form.P.nnz else 1e-9
    options: dict[str, Any] = {
        "output_flag": False,
        "primal_feasibility_tolerance": tolerance,
        "dual_feasibility_tolerance": tolerance,
        "small_matrix_value": 1e-12,
        # On an ill-conditioned problem, each of its methods can cycle or stall without end.
        "ipm_iteration_limit": 300,
        "simplex_iteration_limit": 20 * sum(form.A.shape),
        "qp_iteration_limit": 4 * sum(form.A.shape),
    }
    if form.P.nnz:
        options["qp_regularization_value"] = 1e-8 if attempt else 1e-7
    else:
        options["solver"] = "simplex" if attempt > 1 else "ipx"
    return options


def _highs_model(highspy: Any, form: primal_dual.Form) -> Any:
    model = highspy.HighsModel()
    lp, hessian = model.lp_, model.hessian_
    lp.num_row_, lp.num_col_ = form.A.shape
    lp.col_cost_, lp.col_lower_, lp.col_upper_ = form.c, form.lower, form.upper
    is_equation = np.arange(len(form.b)) < form.equations
    lp.row_lower_, lp.row_upper_ = np.where(is_equation, form.b, -np.inf), form.b
    _store(form.A.tocsc(), lp.a_matrix_)
    if form.P.nnz:
        hessian.dim_, hessian.format_ = len(form.c), highspy.HessianFormat.kTriangular
        _store(sparse.tril(form.P, format="csc"), hessian)
    return model


def _store(matrix: sparse.csc_array, target: Any) -> None:
    target.start_, target.index_, target.value_ = matrix.indptr, matrix.indices, matrix.data


@contextmanager
def _interruptible() -> Iterator[Callable[[], bool]]:
    """Defer Ctrl-C while a solver runs, and yield a function that says whether it was pressed.

    A ``KeyboardInterrupt`` that is raised inside a solver's callback would be lost there.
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
