"""Iterative refinement around a general solver, for badly scaled problems.

A solver's tolerances are relative to the largest number in its input. So each round solves for a
correction to the last answer, in finer units, as Gleixner, Steffy and Wolter (2016) do for linear
programs. To keep that input small, we also clip residuals that lie far along a linear piece, and
slopes that are steeper than their multipliers need.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from pqr_cvx.arrays import Array
from pqr_cvx.errors import SolverError
from pqr_cvx.solvers.canonicalize import algebra
from pqr_cvx.solvers.problem import Answer, Problem, Rows, Terms

LARGEST = 1e3  # the largest residual that a solver is given, and at first the steepest slope
ATTEMPTS = 6  # rounds at the finest unit, each with other settings and scaling
ORDINARY = 10.0  # the largest entry that needs no equilibration


class Output(NamedTuple):
    """What a general solver returned for some terms."""

    z: Array
    d: Array  # by row of A
    y: Array  # by row of G
    iterations: int
    no_optimum: bool  # its claim that the problem is infeasible or unbounded


def answers(
    problem: Problem, solver: Callable[[Terms, int], Output], name: str
) -> Iterator[Answer]:
    """Ever more accurate answers, and then a ``SolverError``.

    ``solver`` takes terms and the number of the attempt, from zero, to choose its settings by.
    """
    stacked = _with_loss_rows(problem)
    has_weight = np.flatnonzero(stacked.rows.lo < stacked.rows.hi)
    terms = algebra.with_rows(stacked, has_weight)
    z, d = np.zeros(len(terms.q)), np.zeros(len(stacked.rows.b))
    unit = np.abs(np.r_[terms.rows.b, terms.h, LARGEST]).max() / LARGEST
    attempt, iterations, steepest = 0, 0, LARGEST
    while attempt < ATTEMPTS:
        row_sizes, column_sizes = _equilibration(terms, by_columns=attempt % 2 == 1)
        correction = _rescaled(_centred_at(terms, z), row_sizes, column_sizes, unit)
        output = solver(_clipped(correction, steepest, unit), attempt)
        iterations += output.iterations
        if _needs_steeper_slopes(correction.rows, output, steepest):
            steepest *= LARGEST
            continue
        corrected = z + unit * output.z / column_sizes
        d[has_weight] = output.d / row_sizes
        yield _answer(problem, corrected, d.copy(), output.y, iterations)

        if output.no_optimum and attempt > 1:
            break
        if not output.no_optimum and np.isfinite(corrected).all():
            z = corrected
            if np.abs(correction.A @ output.z).max(initial=0) > 1.5 * LARGEST:
                unit *= LARGEST  # the step ran into the clipping, so the optimum is further away
            elif unit > 1:  # the large residuals are now placed, so go on to smaller ones
                unit = max(unit / LARGEST, 1.0)
                continue
            elif attempt and not len(terms.h):  # finer still, but a cone's slack cannot be clipped
                unit = 1 / LARGEST
        attempt, steepest = attempt + 1, LARGEST
    raise SolverError(f"{name} did not certify an optimum. {_advice(name, terms, output)}")


def _advice(name: str, terms: Terms, output: Output) -> str:
    if name == "HiGHS" and terms.is_quadratic:
        return 'Its method for quadratic terms is fragile: use solver="auto".'
    if output.no_optimum:
        return "Check that the constraints can all hold, and that the penalty is bounded below."
    return "Look for miscoded values and for weights or a λ of extreme size, or try another solver."


def _with_loss_rows(problem: Problem) -> Terms:
    """The whole problem as terms, with the loss's rows first: by piece, quantile and row."""
    terms, pieces, has_weight = problem.terms, problem.pieces, problem.weights > 0
    c, (K, count) = np.where(has_weight, problem.weights, 1), pieces.knot.shape
    matrices = [problem.design_rows(np.ones((K, len(c)), bool))] * count if count else []
    rows = []
    for knot, lo, hi, kappa in zip(*(part.T[:, :, None] for part in pieces[:4]), strict=True):
        box = np.where(has_weight, [c * lo, c * hi], 0.0)
        rows.append(Rows(*map(np.ravel, (problem.y - knot, box[0], box[1], kappa / c))))
    A = sparse.vstack([*matrices, terms.A], "csr")
    return replace(terms, A=A, rows=algebra.joined([*rows, terms.rows]))


def _answer(problem: Problem, z: Array, d: Array, y: Array, iterations: int) -> Answer:
    """The answer, with d split again between the loss's rows and the others."""
    shape = (*problem.pieces.knot.T.shape, len(problem.y))
    loss_dual, row_dual = np.split(d, [np.prod(shape)])
    return Answer(z, loss_dual.reshape(shape).swapaxes(0, 1), row_dual, y, iterations)


def _equilibration(terms: Terms, by_columns: bool) -> tuple[Array, Array]:
    """The divisors of A's rows and columns that bring its outlying entries down.

    Scaling rows suits a high-leverage row that the fit passes through. Scaling columns suits
    several such rows that disagree, since they force their column's unknown to be tiny.
    """
    rows, columns = np.ones(len(terms.rows.b)), np.ones(len(terms.q))
    if not by_columns:
        return np.maximum(_largest_by_row(terms.A) / ORDINARY, 1), columns
    columns = np.maximum(_largest_by_row(terms.A.T.tocsr()) / ORDINARY, 1)
    return np.minimum(_largest_by_row(algebra.divided(terms.A, rows, columns)), 1), columns


def _largest_by_row(A: sparse.csr_array) -> Array:
    return algebra.unit_rows(A)[1]


def _centred_at(terms: Terms, z: Array) -> Terms:
    """The terms as a function of the step from z."""
    rows = terms.rows._replace(b=terms.rows.b - terms.A @ z)
    return replace(terms, rows=rows, q=terms.q + terms.P @ z, h=terms.h - terms.G @ z)


def _rescaled(terms: Terms, rows: Array, columns: Array, unit: float) -> Terms:
    """The terms over ``unit``, in the variables z × columns / unit, with A divided by ``rows``."""
    b, lo, hi, kappa = terms.rows
    return replace(
        terms,
        A=algebra.divided(terms.A, rows, columns),
        rows=Rows(b / (rows * unit), lo * rows, hi * rows, kappa / (rows**2 * unit)),
        P=algebra.divided(terms.P, columns / unit, columns),
        q=terms.q / columns,
        G=algebra.divided(terms.G, np.ones(len(terms.h)), columns),
        h=terms.h / unit,
    )


def _clipped(terms: Terms, steepest: float, unit: float) -> Terms:
    """The terms with far residuals clipped, and with finite slopes clipped to ``steepest``."""
    b, lo, hi, kappa = terms.rows
    if len(terms.h) == 0 or unit > 1:
        b = np.clip(b, _linear_from(lo, kappa) - 2 * LARGEST, _linear_from(hi, kappa) + 2 * LARGEST)
    lo = np.where(np.isfinite(lo), np.maximum(lo, np.minimum(hi, 0) - steepest), lo)
    hi = np.where(np.isfinite(hi), np.minimum(hi, np.maximum(lo, 0) + steepest), hi)
    return replace(terms, rows=Rows(b, lo, hi, kappa))


def _linear_from(slope: Array, kappa: Array) -> Array:
    """The residual at which a row reaches this slope, and becomes linear. It may be infinite."""
    return slope * np.where(np.isfinite(slope), kappa, 1)


def _needs_steeper_slopes(rows: Rows, output: Output, steepest: float) -> bool:
    """Whether clipping the slopes may have changed the optimum, or left none."""
    if output.no_optimum:
        slopes = np.abs(np.r_[rows.lo, rows.hi])
        return bool((np.isfinite(slopes) & (slopes > steepest)).any())
    slopes = np.abs(np.where(output.d > 0, rows.hi, rows.lo))
    was_clipped = np.isfinite(slopes) & (slopes > steepest)
    return bool((was_clipped & (np.abs(output.d) > steepest / 2)).any())
