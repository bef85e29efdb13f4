"""Showing a problem to Clarabel or HiGHS, as often as it takes.

Their tolerances follow the largest number that they see. So each look solves for a correction to the
last, in finer units, with far residuals and steep slopes cut down to keep the numbers small.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
from scipy import sparse

from pqr_cvx.arrays import Array
from pqr_cvx.solvers import algebra, design
from pqr_cvx.solvers.general import Point
from pqr_cvx.solvers.problem import Answer, Problem, Rows, Terms

REACH = 1e3  # the largest residual, and at first the steepest slope, that a solver is shown
RETRIES = 4  # looks beyond those that the size of the data calls for


def answers(
    problem: Problem, solver: Callable[[Terms, int], Point]
) -> Iterator[tuple[Answer, Point]]:
    """Ever closer answers, each with the solver's own report."""
    everything = _all_rows(problem)
    live = np.flatnonzero(everything.rows.lo < everything.rows.hi)
    terms = algebra.with_rows(everything, live)
    size = np.maximum(algebra.unit_rows(terms.A)[1] / 10, 1)  # a row with leverage is scaled down
    terms = _divided(terms, size)
    z, steep, effort = np.zeros(len(terms.q)), REACH, 0
    unit = max(np.abs(terms.rows.b).max(initial=0), np.abs(terms.h).max(initial=0), REACH) / REACH
    while effort <= RETRIES:
        point = solver(_correction(terms, z, unit, steep), effort)
        if _is_cut_short(terms.rows, point, steep):
            steep *= REACH
            continue
        d = np.zeros(len(everything.rows.b))
        d[live] = point.d / size
        yield _answer(problem, z + unit * point.z, d, point.y), point
        if point.hopeless and effort:
            return
        usable = not point.hopeless and np.isfinite(point.z).all()
        if usable:
            z = z + unit * point.z
        if unit > 1 and usable:
            unit = max(unit / REACH, 1.0)
            continue
        effort += 1
        if usable and not len(terms.h):  # a cone's far points cannot be cut down
            unit = 1 / REACH


def _all_rows(problem: Problem) -> Terms:
    """The terms with the loss's rows before their own: by quantile, then piece, then row."""
    terms, pieces, everyone = problem.terms, problem.pieces, np.arange(len(problem.y))
    c, has_weight = np.where(problem.weights > 0, problem.weights, 1), problem.weights > 0
    matrices, rows = [], []
    for k in range(len(pieces.knot)):
        matrix = design.rows(problem, k, everyone)
        for knot, lo, hi, kappa in zip(*(part[k] for part in pieces[:4]), strict=True):
            matrices.append(matrix)
            box = np.where(has_weight, [c * lo, c * hi], 0.0)
            rows.append(Rows(problem.y - knot, box[0], box[1], kappa / c))
    A = sparse.vstack([*matrices, terms.A], "csr")
    return replace(terms, A=A, rows=algebra.joined([*rows, terms.rows]))


def _divided(terms: Terms, size: Array) -> Terms:
    A, (b, lo, hi, kappa) = terms.A, terms.rows
    A = algebra.with_data(A, A.data / np.repeat(size, np.diff(A.indptr)))
    return replace(terms, A=A, rows=Rows(b / size, lo * size, hi * size, kappa / size**2))


def _correction(terms: Terms, z: Array, unit: float, steep: float) -> Terms:
    """The problem of the step from z, in this unit."""
    b, lo, hi, kappa = terms.rows
    r, kappa = (b - terms.A @ z) / unit, kappa / unit
    if len(terms.h) == 0 or unit > 1:
        r = np.clip(r, _bend(lo, kappa) - 2 * REACH, _bend(hi, kappa) + 2 * REACH)
    lo = np.where(np.isfinite(lo), np.maximum(lo, np.minimum(hi, 0) - steep), lo)
    hi = np.where(np.isfinite(hi), np.minimum(hi, np.maximum(lo, 0) + steep), hi)
    return replace(
        terms,
        rows=Rows(r, lo, hi, kappa),
        P=terms.P * unit,
        q=terms.q + terms.P @ z,
        h=(terms.h - terms.G @ z) / unit,
    )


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
    shape = (*problem.pieces.knot.shape, len(problem.y))
    loss_dual, row_dual = np.split(d, [np.prod(shape)])
    return Answer(z, loss_dual.reshape(shape), row_dual, y)
