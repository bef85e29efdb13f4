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
FAR = 1e3  # a residual past which its own slope is a better dual than the solver's
STEEP = 1e3  # a slope this many times the dual makes a kink as good as a constraint
TINY = 1e-150  # stands in for κ = 0, so that one formula serves kinks and squares


class Certificate(NamedTuple):
    objective: float
    gap: float  # relative


class Tally(NamedTuple):
    """Some rows' part of the objective and of the gap, and the duals that give that gap."""

    value: float
    gap: float
    d: Array
    force: Any  # how much of each |d| counts towards the size of the columns that it is in


def certify(problem: Problem, answer: Answer) -> Certificate | None:
    """The objective and the gap, if the answer proves itself optimal."""
    if not np.isfinite(answer.z).all():
        return None
    # Most answers pass without the allowances, which cost a second look at the design.
    return _checked(problem, answer, None) or _checked(problem, answer, design.absolute(problem))


def _checked(problem: Problem, answer: Answer, absolute: Problem | None) -> Certificate | None:
    terms, z, y = problem.terms, answer.z, answer.cone_dual
    loss, rows = _loss(problem, answer, absolute), _rows(problem, answer, absolute is not None)
    penalty, gap = rows.value + float(terms.q @ z) + terms.offset, loss.gap + rows.gap
    balance = terms.q - design.column_sums(problem, loss.d)
    if len(rows.d):
        balance -= _transposed_times(terms.A, rows.d)
    if terms.P.nnz:
        pull = terms.P @ z
        penalty, balance = penalty + float(z @ pull) / 2, balance + pull
    if len(y):
        slack = terms.h - terms.G @ z
        dual = cones.from_dual(terms.cones) @ y if terms.cones.other else y
        if not all(cones.contain(terms.cones, point, FEASIBLE) for point in (slack, dual)):
            return None
        gap += max(abs(slack @ y) - ROUNDING * np.abs(slack) @ np.abs(y), 0.0)
        balance += _transposed_times(terms.G, y)

    # Outliers inflate the objective, and would let the slopes drift. The loss's total weight is
    # about what it would be without them. An exact fit has no objective to be measured against.
    mass = float(problem.weights.sum())
    size = max(min(abs(loss.value) + abs(penalty), mass), 1e-5 * min(mass, len(problem.y)))
    forces: Any = min(size, 1.0)
    drift = abs(float(balance @ z))  # a small imbalance counts if z has gone far along it
    if absolute is not None:
        forces += design.column_sums(absolute, loss.force) + np.abs(terms.q)
        forces += rows.force @ abs(terms.A) + np.abs(y) @ abs(terms.G)
        forces += ROUNDING / BALANCE * (abs(terms.P) @ np.abs(z))
        drift = max(drift - 1e-4 * BALANCE * float(forces @ _believable(problem, z)), 0.0)
    gap += drift
    if not (gap <= GAP * size and (np.abs(balance) <= BALANCE * forces).all()):
        return None
    return Certificate(loss.value + penalty, max(gap, 0.0) / size)


def _loss(problem: Problem, answer: Answer, absolute: Problem | None) -> Tally:
    """The loss's tally, with its duals summed over the pieces."""
    c, pieces = problem.weights, problem.pieces
    r = design.residuals(problem, answer.z)
    if absolute is not None:
        noise = ROUNDING * design.fitted(absolute, _believable(problem, answer.z))
        leverage = design.fitted(absolute, np.ones(len(answer.z)))
    value, gap = float(pieces.constant.sum() * c.sum()), 0.0
    duals, force = [], np.zeros((len(r), 0 if absolute is None else len(c)))
    for m in range(pieces.knot.shape[1]):
        knot, lo, hi, kappa = (part[:, m, None] for part in pieces[:4])
        u, d = r - knot, answer.loss_dual[:, m] / (c + TINY)
        if absolute is not None:
            u -= np.clip(u, -noise, noise)
        values, gaps, d = _fenchel(u, d, (lo, hi, kappa), careful=absolute is not None)
        value, gap = value + float((values @ c).sum()), gap + float((gaps @ c).sum())
        if absolute is not None:
            # Outlying rows that cancel must not hide what the others say, unless they can give way.
            ordinary = np.abs(d) * (FAR / (leverage + 1) + 10 * ROUNDING / BALANCE)
            force += c * np.minimum(np.abs(d), np.minimum(d - lo, hi - d) + ordinary)
        duals.append(d * c)
    return Tally(value, gap, sum(duals[1:], start=duals[0]) if duals else 0 * r, force)


def _rows(problem: Problem, answer: Answer, careful: bool) -> Tally:
    """The tally of the penalty's and the constraints' rows."""
    A, (b, lo, hi, kappa), d = problem.terms.A, problem.terms.rows, answer.row_dual
    if not len(b):
        return Tally(0.0, 0.0, d, d)
    r = b - A @ answer.z
    slack: Any = FEASIBLE
    if careful:
        noise = ROUNDING * (abs(A) @ _believable(problem, answer.z))
        r, slack = r - np.clip(r, -noise, noise), FEASIBLE * (1 + np.abs(b))
    # A constraint holds to within its slack, and a kink as steep as one to a thousandth of that.
    side = np.abs(np.where(r > 0, hi, lo))
    near = np.abs(r) <= np.where(side < np.inf, slack / 1e3, slack)
    held = near & (side > STEEP * (1 + np.abs(d))) & (kappa == 0)
    values, gaps, d = _fenchel(np.where(held, 0.0, r), d, (lo, hi, kappa), careful)
    return Tally(float(values.sum()), float(gaps.sum() + np.abs(d * r) @ held), d, np.abs(d))


def _fenchel(
    r: Array, d: Array, shape: tuple[Array, Array, Array], careful: bool
) -> tuple[Array, Array, Array]:
    """f(r), by how much d falls short of attaining it, and that d, which is put in its box."""
    lo, hi, kappa = shape
    best = np.minimum(np.maximum(r / (kappa + TINY), lo), hi)
    d = np.minimum(np.maximum(d, lo), hi)
    if careful:
        d = np.where(np.abs(r) > FAR, best, d)
    if not kappa.any():
        return best * r, (best - d) * r, d
    return best * (r - kappa * best / 2), (best - d) * (r - kappa * (best + d) / 2), d


def _believable(problem: Problem, z: Array) -> Array:
    """|z|, cut down where it is far beyond the data: such a z earns no allowance for rounding."""
    terms = problem.terms
    reach = max(np.abs(part).max(initial=1.0) for part in (problem.y, terms.rows.b, terms.h))
    return np.minimum(np.abs(z), 100 * reach)


def _transposed_times(matrix: Any, vector: Array) -> Array:
    """As ``matrix.T @ vector``, without the cost of making the transpose."""
    by_entry = vector.repeat(matrix.indptr[1:] - matrix.indptr[:-1])
    return np.bincount(matrix.indices, matrix.data * by_entry, matrix.shape[1])
