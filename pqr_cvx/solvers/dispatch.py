"""``solve``, which takes a program through every stage, and the choice of a solver."""

import time
from collections.abc import Iterator
from functools import partial

from pqr_cvx import validation
from pqr_cvx.errors import DataError, SolverError
from pqr_cvx.model.program import Program
from pqr_cvx.solvers import cones, fenchel_young, structured, winsorising
from pqr_cvx.solvers.backends import clarabel_highs, closed_form, cvxpy_solvers, refinement
from pqr_cvx.solvers.canonicalize.penalty_structure import Structure
from pqr_cvx.solvers.certificate import TOLERANCE, Certificate, certify
from pqr_cvx.solvers.prepare import prepare
from pqr_cvx.solvers.problem import Answer, Problem, WarmStart
from pqr_cvx.solvers.scaling import Scaled
from pqr_cvx.solvers.solution import Solution, SolverStats, zero_tolerance
from pqr_cvx.solvers.verification import first_verified

SOLVERS = ("auto", "structured", "clarabel", "highs")  # those that are not called through cvxpy
# These solvers return a point in the relative interior of the optimal set. "sweeping" is least
# squares in closed form, by the within transformation.
INTERIOR = ("sweeping", "structured", "clarabel")
# A solver that is called through cvxpy may be a first-order method, which seldom reaches the
# certificate's tolerance. Its answer is tested at each of these tolerances in turn.
CVXPY_TOLERANCES = (TOLERANCE, 1e-6, 1e-5, 1e-4)
# Clarabel's time grows as the sixth power of a semidefinite cone's order, and SCS's as the third.
LARGEST_FOR_CLARABEL = 40  # the order at which both take about a third of a second


def solve(program: Program, solver: str = "auto", start: Solution | None = None) -> Solution:
    """Return a certified and verified optimum of the program, or raise a ``SolverError``.

    ``start`` is the solution of a similar program. It gives a warm start, and its scaling and
    compilation are reused where they apply.
    """
    began = time.perf_counter()

    # 1. Scale the data, and 2. canonicalize the penalty and the constraints.
    prepared = prepare(program, like=start.prepared if start else None)
    problem, objective_unit = prepared.problem(program)
    scaled = prepared.scaled
    if scaled.weak_directions:  # the effects nearly absorb a regressor: see ``preconditioning``
        problem = Structure(program, prepared).with_reference_levels(problem)

    warm_start = start.warm_start(program, scaled, problem) if start else None
    route, failures = [], []
    for name in _route(solver_name(solver), program, problem, scaled):
        route.append(name)
        try:
            # 3. Solve, and 4. certify an answer on the canonical form.
            answers = _certified(name, program, problem, scaled, warm_start)

            # 5. Verify it on the declared problem, in the user's units.
            answer, certificate, values, own = first_verified(
                program, prepared, answers, objective_unit
            )
            break
        except SolverError as failure:
            failures.append(failure)
    else:
        if len(failures) == 1:
            raise failures[0]
        *earlier, last = route
        tried = f"{', '.join(map(repr, earlier))} and {last!r}"
        raise SolverError(f"No solver found an optimum: we tried {tried}. {failures[-1]}")

    stats = SolverStats(
        solver=name,
        route=tuple(route),
        iterations=answer.iterations,
        gap=certificate.gap,
        seconds=time.perf_counter() - began,
        certified=certificate.tolerance == TOLERANCE,
        accuracy=certificate.tolerance,
    )
    return Solution(
        program=program,
        values=values,
        variables=prepared.declaration.by_name(own),
        objective=certificate.objective * objective_unit,
        size=certificate.size * objective_unit,
        stats=stats,
        tolerance=float(zero_tolerance(scaled, certificate)),
        prepared=prepared,
        problem=problem,
        answer=answer,
        interior_answer=None if name in INTERIOR else partial(_interior, program, problem, scaled),
    )


def solver_name(solver: str) -> str:
    """A solver's name in lower case, or an error that lists the solvers that can be used."""
    name = str(solver).lower()
    if name in SOLVERS or name in cvxpy_solvers.installed():
        return name
    usable = list(dict.fromkeys([*SOLVERS, *cvxpy_solvers.installed()]))
    raise DataError(
        f"solver must be one of {', '.join(map(repr, usable))}, not {solver!r}."
        f"{validation.nearest(name, usable)} Any other solver of cvxpy's has to be installed first."
    )


def _route(solver: str, program: Program, problem: Problem, scaled: Scaled) -> Iterator[str]:
    """The solvers to try, in order."""
    if solver != "auto":
        _refuse_unsuitable(solver, program, problem)
        yield solver
    elif cones.largest_semidefinite(problem.terms.cones) > LARGEST_FOR_CLARABEL:
        yield "scs"
    elif problem.terms.cones.other or program.loss.pieces is None:
        yield "clarabel"
    else:
        if closed_form.suits(program, scaled):
            yield "sweeping"
        yield "structured"
        yield "clarabel"
        if not problem.is_quadratic and not len(problem.terms.h):
            yield "highs"


def _refuse_unsuitable(solver: str, program: Program, problem: Problem) -> None:
    """Raise if the structured solver or HiGHS is named for a problem that it cannot take."""
    takes, culprit = "piecewise-linear and quadratic terms", f"the penalty ({program.penalty})"
    if solver in ("structured", "highs") and program.loss.pieces is None:
        reason = f"the loss {program.loss!r} is neither"
    elif solver == "structured" and problem.terms.cones.other:
        takes += ", and second-order cones"
        reason = f"{culprit} or a constraint needs other cones"
    elif solver == "highs" and len(problem.terms.h):
        reason = f"{culprit} or a constraint needs cones"
    else:
        return
    raise SolverError(
        f'solver="{solver}" takes only {takes}, and {reason}. Use "clarabel" or "auto".'
    )


def _certified(
    solver: str, program: Program, problem: Problem, scaled: Scaled, warm_start: WarmStart | None
) -> Iterator[tuple[Answer, Certificate]]:
    """Yield the solver's answers that pass the certificate. Raise ``SolverError`` at the end."""
    tolerances = (TOLERANCE,) if solver in (*SOLVERS, "sweeping") else CVXPY_TOLERANCES
    sums = structured.compiled_sums() if solver == "structured" else fenchel_young.sums
    # The solver may see outliers winsorised. The certificate sees the data as they are.
    answers = winsorising.answers(
        problem, scaled, partial(_answers, solver, program, scaled, warm_start)
    )
    for answer in answers:
        for tolerance in tolerances:
            if certificate := certify(problem, answer, tolerance, sums):
                yield answer, certificate
                break


def _answers(
    solver: str, program: Program, scaled: Scaled, warm_start: WarmStart | None, problem: Problem
) -> Iterator[Answer]:
    """Yield one solver's successively more accurate answers. Raise ``SolverError`` at the end."""
    if solver == "sweeping":
        yield closed_form.solve(program, problem, scaled)
        raise SolverError("Sweeping out the effects did not certify an optimum.")
    if solver == "structured":
        yield from structured.answers(problem, warm_start)
        raise SolverError('The structured solver did not certify an optimum. Try solver="auto".')
    if solver == "clarabel":
        yield from refinement.answers(problem, clarabel_highs.by_clarabel, "Clarabel")
    elif solver == "highs":
        yield from refinement.answers(problem, clarabel_highs.by_highs, "HiGHS")
    else:
        backend = partial(cvxpy_solvers.by_cvxpy, solver)
        yield from refinement.answers(problem, backend, solver.upper())


def _interior(program: Program, problem: Problem, scaled: Scaled) -> Answer | None:
    """An answer in the relative interior of the optimal set, or None if Clarabel gives none."""
    if cones.largest_semidefinite(problem.terms.cones) > LARGEST_FOR_CLARABEL:
        return None
    try:
        return next(_certified("clarabel", program, problem, scaled, None))[0]
    except SolverError:
        return None
