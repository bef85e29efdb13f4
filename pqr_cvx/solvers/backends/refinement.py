"""Showing a problem to Clarabel or HiGHS, as often as it takes.

Their tolerances follow the largest number that they see. So each look solves for a correction to
the last, in finer units, with far residuals and steep slopes cut down to keep the numbers small.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
from scipy import sparse

from pqr_cvx.arrays import Array
from pqr_cvx.solvers import design
from pqr_cvx.solvers.backends.general import Point
from pqr_cvx.solvers.canonicalize import algebra
from pqr_cvx.solvers.problem import Answer, Problem, Rows, Terms

REACH = 1e3  # the largest residual, and at first the steepest slope, that a solver is shown
RETRIES = 5  # looks beyond those that the size of the data calls for


def answers(
    problem: Problem, solver: Callable[[Terms, int], Point]
) -> Iterator[tuple[Answer, Point]]:
    """Ever closer answers, each with the solver's own report."""
    everything = _all_rows(problem)
    live = np.flatnonzero(everything.rows.lo < everything.rows.hi)
    terms = algebra.with_rows(everything, live)
    z, steep, effort = np.zeros(len(terms.q)), REACH, 0
    unit = max(np.abs(terms.rows.b).max(initial=0), np.abs(terms.h).max(initial=0), REACH) / REACH
    while effort <= RETRIES:
        rows, columns = _sizes(terms, effort)
        step = _rescaled(_moved(terms, z), rows, columns, unit)
        point = solver(_cut_down(step, steep, unit), effort)
        if _is_cut_short(step.rows, point, steep):
            steep *= REACH
            continue
        d = np.zeros(len(everything.rows.b))
        d[live] = point.d / rows
        yield _answer(problem, z + unit * point.z / columns, d, point.y), point
        if point.hopeless and effort > 1:
            return
        usable = not point.hopeless and np.isfinite(point.z).all()
        if usable:
            z = z + unit * point.z / columns
        if unit > 1 and usable:
            unit = max(unit / REACH, 1.0)
            continue
        effort, steep = effort + 1, REACH
        if usable and effort > 1 and not len(terms.h):  # a cone's far points cannot be cut down
            unit = 1 / REACH


def _all_rows(problem: Problem) -> Terms:
    """The terms with the loss's rows before their own: by piece, then quantile, then row."""
    terms, pieces, has_weight = problem.terms, problem.pieces, problem.weights > 0
    c, (K, count) = np.where(has_weight, problem.weights, 1), pieces.knot.shape
    matrices = [design.rows(problem, np.ones((K, len(c)), bool))] * count if count else []
    rows = []
    for knot, lo, hi, kappa in zip(*(part.T[:, :, None] for part in pieces[:4]), strict=True):
        box = np.where(has_weight, [c * lo, c * hi], 0.0)
        rows.append(Rows(*map(np.ravel, (problem.y - knot, box[0], box[1], kappa / c))))
    A = sparse.vstack([*matrices, terms.A], "csr")
    return replace(terms, A=A, rows=algebra.joined([*rows, terms.rows]))


def _sizes(terms: Terms, effort: int) -> tuple[Array, Array]:
    """What each row and each column is divided by. The looks take turns at the two.

    An outlying row that the fit passes through is best scaled down, and weighted up. If several
    disagree, it is their column's unknown that must be tiny.
    """
    rows, columns = np.ones(len(terms.rows.b)), np.ones(len(terms.q))
    if effort % 2:
        columns = np.maximum(algebra.unit_rows(terms.A.T.tocsr())[1] / 10, 1)
        return np.minimum(algebra.unit_rows(algebra.divided(terms.A, rows, columns))[1], 1), columns
    return np.maximum(algebra.unit_rows(terms.A)[1] / 10, 1), columns


def _moved(terms: Terms, z: Array) -> Terms:
    """The problem of the step from z."""
    rows = terms.rows._replace(b=terms.rows.b - terms.A @ z)
    return replace(terms, rows=rows, q=terms.q + terms.P @ z, h=terms.h - terms.G @ z)


def _rescaled(terms: Terms, rows: Array, columns: Array, unit: float) -> Terms:
    """The problem over ``unit``, in the variables z × columns / unit, with its rows divided."""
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


def _cut_down(terms: Terms, steep: float, unit: float) -> Terms:
    """The terms with no residual far along a linear side, and no finite slope beyond ``steep``."""
    b, lo, hi, kappa = terms.rows
    if len(terms.h) == 0 or unit > 1:
        b = np.clip(b, _bend(lo, kappa) - 2 * REACH, _bend(hi, kappa) + 2 * REACH)
    lo = np.where(np.isfinite(lo), np.maximum(lo, np.minimum(hi, 0) - steep), lo)
    hi = np.where(np.isfinite(hi), np.minimum(hi, np.maximum(lo, 0) + steep), hi)
    return replace(terms, rows=Rows(b, lo, hi, kappa))


def _bend(side: Array, kappa: Array) -> Array:
    """The residual past which a row is linear on this side."""
    return side * np.where(np.isfinite(side), kappa, 1)


def _is_cut_short(rows: Rows, point: Point, steep: float) -> bool:
    """Whether a slope that was cut down may have been too gentle to hold its row."""
    side = np.where(point.d > 0, rows.hi, rows.lo)
    if point.hopeless:
        sides = np.abs(np.r_[rows.lo, rows.hi])
        return bool((np.isfinite(sides) & (sides > steep)).any())
    return bool((np.isfinite(side) & (np.abs(side) > steep) & (np.abs(point.d) > steep / 2)).any())


def _answer(problem: Problem, z: Array, d: Array, y: Array) -> Answer:
    shape = (*problem.pieces.knot.T.shape, len(problem.y))
    loss_dual, row_dual = np.split(d, [np.prod(shape)])
    return Answer(z, loss_dual.reshape(shape).swapaxes(0, 1), row_dual, y)
