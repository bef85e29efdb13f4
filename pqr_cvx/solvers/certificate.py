"""The one check of every solver's answer. It reads the primal and dual points, and no status.

With each d in its box and y in the dual cones, the objective exceeds the optimum by at most

    Σ_rows [ f(r) - d r + κ d² / 2 ] + y's,     where r = b - a'z and s = h - G z,

provided that Pz + q - Σ_rows a d + G'y = 0. The first is the gap, and the second the balance.
"""

from typing import Any, NamedTuple

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.solvers import cones, design
from pqr_cvx.solvers.problem import Answer, Problem

GAP = 1e-7  # relative to the objective that the problem would have without outliers
BALANCE = 1e-7  # in each column, relative to the forces on it
FEASIBLE = 1e-8  # in each constraint, relative to its size
ROUNDING = 1e-14  # what floating point leaves in a residual, relative to the terms in it
TYPICAL = 5.0  # the most that a residual counts for, in that objective
FAR = 1e3  # a residual past which its own slope is a better dual than the solver's
STEEP = 1e3  # a slope this many times the dual makes a kink as good as a constraint
TINY = 1e-150  # stands in for κ = 0, so that one formula serves kinks and squares


class Certificate(NamedTuple):
    objective: float
    gap: float  # relative


class Tally(NamedTuple):
    """What one part of the problem adds to the check."""

    value: float
    size: float  # the value without outliers
    gap: float
    balance: Any  # by column
    forces: Any  # by column: the size of what the balance is a sum of. Only a careful tally has it


NOTHING = Tally(0.0, 0.0, 0.0, 0.0, 0.0)


def certify(problem: Problem, answer: Answer) -> Certificate | None:
    """The objective and the gap, if the answer proves itself optimal."""
    if not np.isfinite(answer.z).all():
        return None
    # Most answers pass without the allowances for size, which cost more looks at the design.
    return _checked(problem, answer, careful=False) or _checked(problem, answer, careful=True)


def _checked(problem: Problem, answer: Answer, careful: bool) -> Certificate | None:
    tallies = [part(problem, answer, careful) for part in (_loss, _rows, _rest)]
    totals: list[Any] = [*map(sum, zip(*tallies, strict=True))]
    value, size, gap, balance, forces = totals
    size = max(size, 1e-5 * len(problem.y))  # an exact fit has no objective to be measured against
    forces += min(size, 1.0)
    drift = abs(float(balance @ answer.z))  # a small imbalance counts if z has gone far along it
    if careful:
        drift -= min(1e-4 * BALANCE * float(forces @ _believable(problem, answer.z)), drift)
    if gap + drift <= GAP * size and (np.abs(balance) <= BALANCE * forces).all():
        return Certificate(value, max(gap + drift, 0.0) / size)
    return None


def _loss(problem: Problem, answer: Answer, careful: bool) -> Tally:
    c, pieces = problem.weights, problem.pieces
    r = design.residuals(problem, answer.z)
    if careful:
        absolute = design.absolute(problem)
        noise = ROUNDING * design.fitted(absolute, _believable(problem, answer.z))
        leverage = design.fitted(absolute, np.ones(len(answer.z)))
    value = size = gap = 0.0
    balance, forces = np.zeros((2, len(answer.z)))
    for m in range(pieces.knot.shape[1]):
        knot, lo, hi, kappa = (part[:, m, None] for part in pieces[:4])
        u, d = r - knot, answer.loss_dual[:, m] / (c + TINY)
        if careful:
            u -= np.clip(u, -noise, noise)
        values, gaps, d = _fenchel(u, d, (lo, hi, kappa), careful)
        value, gap = value + _total(values, c), gap + _total(gaps, c)
        # Under a loss that grows like a square, an outlier does move the optimum in proportion.
        typical = np.abs(d) * np.where(hi - lo < np.inf, TYPICAL, 1 / TINY)
        size += _total(np.minimum(np.abs(values, out=values), typical, out=values), c)
        if careful:
            # Outlying rows that cancel must not hide what the others say, unless they can give way.
            ordinary = np.abs(d) * (FAR / (leverage + 1) + 10 * ROUNDING / BALANCE)
            force = np.minimum(np.abs(d), np.minimum(d - lo, hi - d) + ordinary)
            forces += design.column_sums(absolute, force * c)
        balance -= design.column_sums(problem, np.multiply(d, c, out=d))
    if constant := sum(pieces.constant.tolist()):
        value += constant * float(c.sum())
    return Tally(value, size, gap, balance, forces)


def _total(by_quantile: Array, weights: Array) -> float:
    return sum(by_quantile.dot(weights).tolist())


def _rows(problem: Problem, answer: Answer, careful: bool) -> Tally:
    """The tally of the penalty's and the constraints' rows."""
    A, (b, lo, hi, kappa), d = problem.terms.A, problem.terms.rows, answer.row_dual
    if not len(b):
        return NOTHING
    r, gap = b - A @ answer.z, 0.0
    extent = 1 + np.abs(b)
    if careful:
        extent += abs(A) @ _believable(problem, answer.z)
        r -= np.clip(r, -ROUNDING * extent, ROUNDING * extent)
    side = np.where(r > 0, hi, -lo)
    if side.max() > STEEP:
        # A constraint holds to within its slack, and a steep kink to a thousandth of that.
        slack = np.where(side < np.inf, FEASIBLE / 1e3, FEASIBLE) * extent
        held = (np.abs(r) <= slack) & (side > STEEP * (1 + np.abs(d))) & (kappa == 0)
        gap, r = float(np.abs(d * r) @ held), np.where(held, 0.0, r)
    values, gaps, d = _fenchel(r, d, (lo, hi, kappa), careful)
    return Tally(
        value=float(values.sum()),
        size=float(np.minimum(np.abs(values), TYPICAL * np.abs(d)).sum()),
        gap=gap + float(gaps.sum()),
        balance=_transposed_times(A, -d),
        forces=np.abs(d) @ abs(A) if careful else 0.0,
    )


def _rest(problem: Problem, answer: Answer, careful: bool) -> Tally:
    """The tally of the linear and quadratic costs, and of the cones."""
    terms, z, y = problem.terms, answer.z, answer.cone_dual
    value, gap, balance = float(terms.q @ z), 0.0, terms.q
    if len(terms.P.data):
        pull = terms.P @ z
        value, balance = value + float(z @ pull) / 2, balance + pull
    if len(y):
        slack = terms.h - terms.G @ z
        dual = cones.from_dual(terms.cones) @ y if terms.cones.other else y
        inside = all(cones.contain(terms.cones, point, 10 * FEASIBLE) for point in (slack, dual))
        gap = float(np.abs(cones.totals(terms.cones, slack * y)).sum()) if inside else np.inf
        gap -= min(ROUNDING * np.abs(slack) @ np.abs(y), gap)
        balance = balance + _transposed_times(terms.G, y)
    forces: Any = 0.0
    if careful:
        forces = np.abs(terms.q) + np.abs(y) @ abs(terms.G)
        forces += ROUNDING / BALANCE * (abs(terms.P) @ np.abs(z))
    return Tally(value + terms.offset, min(abs(value), len(problem.y)), gap, balance, forces)


def _fenchel(
    r: Array, d: Array, shape: tuple[Array, Array, Array], careful: bool
) -> tuple[Array, Array, Array]:
    """f(r), by how much d falls short of attaining it, and that d, which is put in its box."""
    lo, hi, kappa = shape
    best, d = r / (kappa + TINY), np.maximum(d, lo)
    np.minimum(np.maximum(best, lo, out=best), hi, out=best)
    np.minimum(d, hi, out=d)
    if careful:
        d = np.where(np.abs(r) > FAR, best, d)
    if not np.count_nonzero(kappa):
        return best * r, np.multiply(np.subtract(best, d, out=best), r, out=best), d
    return best * (r - kappa * best / 2), (best - d) * (r - kappa * (best + d) / 2), d


def _believable(problem: Problem, z: Array) -> Array:
    """|z|, cut down where it is far beyond the data: such a z earns no allowance for rounding."""
    terms = problem.terms
    binding = terms.rows.b[(terms.rows.b < 0) | (terms.rows.hi > 0)]
    reach = max(np.abs(part).max(initial=1.0) for part in (problem.y, binding, terms.h))
    return np.minimum(np.abs(z), 100 * reach)


def _transposed_times(matrix: Any, vector: Array) -> Array:
    """As ``matrix.T @ vector``, without the cost of making the transpose."""
    by_entry = vector.repeat(matrix.indptr[1:] - matrix.indptr[:-1])
    return np.bincount(matrix.indices, matrix.data * by_entry, matrix.shape[1])
