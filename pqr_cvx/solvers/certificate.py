"""The one check of every solver's answer. It reads the primal and dual points, and no status.

With each d in its box and y in the dual cones, the objective exceeds the optimum by at most

    Σ_rows [ f(r) - d r + κ d² / 2 ] + y's,     where r = b - a'z and s = h - G z,

provided that Pz + q - Σ_rows a d + G'y = 0. The first is the gap, and the second the balance.
"""

from functools import cache
from types import ModuleType
from typing import NamedTuple

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.solvers import cones, design
from pqr_cvx.solvers.problem import Answer, Problem

GAP = 1e-7  # relative to the objective that the problem would have without outliers
BALANCE = 1e-7  # in each column, relative to the forces on it
INSIDE = 1e-7  # how far outside a cone a point may lie, relative to its size
SOME = 1000  # rows


class Certificate(NamedTuple):
    objective: float
    gap: float  # relative


class Tally(NamedTuple):
    """What one part of the problem adds to the objective and to the gap."""

    value: float
    size: float  # the value without outliers
    gap: float


def certify(problem: Problem, answer: Answer) -> Certificate | None:
    """The objective and the gap, if the answer proves itself optimal."""
    # Most answers pass without any allowance for the size of z or of the design.
    return _checked(problem, answer, reach=0.0) or _checked(problem, answer, _reach(problem))


def _checked(problem: Problem, answer: Answer, reach: float) -> Certificate | None:
    """Each part adds to ``sums``: by column, the balance, and the size of the forces in it."""
    z, sums, N = answer.z, np.zeros((2, len(answer.z))), len(problem.y)
    largest = float(np.abs(z).max())
    if not largest < np.inf:
        return None
    loss, d = _loss(problem, answer, reach, sums)
    rows, rest = _rows(problem, answer, reach, sums), _rest(problem, answer, reach, sums)
    size = max(
        loss.size + rows.size + rest.size, 1e-5 * N
    )  # an exact fit has no objective to go by
    balance, forces = sums[0], sums[1] + min(size, 1.0)
    drift = abs(float(balance.dot(z)))  # a small imbalance counts if z has gone far along it
    if reach:
        forces += _forces(problem, d)
        drift -= min(1e-4 * BALANCE * float(forces @ np.minimum(np.abs(z), reach)), drift)
    gap = loss.gap + rows.gap + rest.gap + drift
    # Where z is huge, a better one may lie as far away, and a slighter imbalance would lead there.
    imbalance = np.abs(balance) * (min(max(largest / 1e3, 1.0), 1e4) / BALANCE)
    is_balanced = (imbalance <= forces).all()
    if not is_balanced and not reach:  # the forces in some rows are a floor, and usually enough
        some = _forces(design.first_rows(problem, SOME), d[:, :SOME])
        is_balanced = (imbalance <= forces + some).all()
    if gap <= GAP * size and is_balanced:
        return Certificate(loss.value + rows.value + rest.value, max(gap, 0.0) / size)
    return None


def _loss(problem: Problem, answer: Answer, reach: float, sums: Array) -> tuple[Tally, Array]:
    """The loss's tally, and its duals by quantile and row."""
    kkt, c, pieces = _kkt(), problem.weights, problem.pieces
    r = design.residuals(problem, answer.z)
    if reach:
        sizes = design.fitted(design.absolute(problem), np.minimum(np.abs(answer.z), reach))
        for knot in pieces.knot.T[:, :, None]:
            r = np.where(np.abs(r - knot) <= kkt.ROUNDING * sizes, knot, r)
    d = np.zeros(r.shape)
    value, size, gap = kkt.of_loss(r, np.ascontiguousarray(answer.loss_dual), c, pieces[:4], d)
    sums[0] -= design.column_sums(problem, d)
    if constant := sum(pieces.constant.tolist()):
        value += constant * float(c.sum())
    return Tally(value, size, gap), d


def _forces(problem: Problem, d: Array) -> Array | float:
    """By column, the size of the loss's forces.

    Outlying rows that cancel must not hide what the others say, unless they can give way.
    """
    kkt, c, pieces = _kkt(), problem.weights, problem.pieces
    if not pieces.knot.size:
        return 0.0
    absolute = design.absolute(problem)
    leverage, slope = (
        design.fitted(absolute, np.ones(len(absolute.terms.q))),
        d / (c + kkt.TINY),
    )
    lo, hi = pieces.lo.sum(axis=1, keepdims=True), pieces.hi.sum(axis=1, keepdims=True)
    ordinary = np.abs(slope) * (kkt.FAR / (leverage + 1) + 10 * kkt.ROUNDING / BALANCE)
    force = np.minimum(np.abs(slope), np.abs(np.minimum(slope - lo, hi - slope)) + ordinary)
    return design.column_sums(absolute, force * c)


def _rows(problem: Problem, answer: Answer, reach: float, sums: Array) -> Tally:
    """The tally of the penalty's and the constraints' rows."""
    A, rows = problem.terms.A, problem.terms.rows
    if not len(rows.b):
        return Tally(0.0, 0.0, 0.0)
    stored = A.indptr.astype(np.int64, copy=False), A.indices.astype(np.int64, copy=False), A.data
    d, z = np.ascontiguousarray(answer.row_dual), np.ascontiguousarray(answer.z)
    return Tally(*_kkt().of_rows(stored, rows[:], d, z, reach, sums))


def _rest(problem: Problem, answer: Answer, reach: float, sums: Array) -> Tally:
    """The tally of the linear and quadratic costs, and of the cones."""
    terms, z, y, rounding = problem.terms, answer.z, answer.cone_dual, _kkt().ROUNDING
    value, gap = float(terms.q.dot(z)), 0.0
    sums[0] += terms.q
    if len(terms.P.data):
        pull = terms.P @ z
        value += float(z @ pull) / 2
        sums[0] += pull
    if len(y):
        slack = terms.h - terms.G @ z
        dual = cones.from_dual(terms.cones) @ y if terms.cones.other else y
        inside = all(cones.contain(terms.cones, point, INSIDE) for point in (slack, dual))
        gap = float(np.abs(cones.totals(terms.cones, slack * y)).sum()) if inside else np.inf
        gap -= min(rounding * np.abs(slack) @ np.abs(y), gap)
        sums[0] += y @ terms.G
    if reach:
        sums[1] += np.abs(terms.q) + np.abs(y) @ abs(terms.G)
        sums[1] += rounding / BALANCE * (abs(terms.P) @ np.abs(z))
    return Tally(value + terms.offset, min(abs(value), len(problem.y)), gap)


def _reach(problem: Problem) -> float:
    """The largest entry of z that is believable. Beyond it, z earns no allowance for rounding."""
    terms = problem.terms
    binding = terms.rows.b[(terms.rows.b < 0) | (terms.rows.hi > 0)]
    return 100 * max(float(np.abs(v).max(initial=1.0)) for v in (problem.y, binding, terms.h))


@cache
def _kkt() -> ModuleType:

    from pqr_cvx.solvers import kkt  # numba loads on the first solve

    return kkt
