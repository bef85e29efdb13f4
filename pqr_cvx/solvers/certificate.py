"""The test of every solver's answer: its KKT residuals, each relative to the size of the data.

It reads the primal point z, the rows' Lagrange multipliers d, and the cones' multipliers y (which
are not the outcome). It never reads a solver's status. In the notation of ``problem.py``, with
r = b - a'z for each row of the loss or of A, and s = h - Gz, the conditions are:

    feasibility     each constraint holds, s lies in the cones, and y in the dual cones
    stationarity    g = Pz + q - Σ a d + G'y  is zero
    duality gap     Σ [ f(r) - d r + κ d² / 2 ] + y's + g'z  is zero

See Boyd and Vandenberghe (2004), section 5.5. If g were exactly zero, the gap would bound the
excess over the optimum. It is only nearly zero, so this is a scaled test of optimality and not a
proven bound. The scales are our own. They keep outliers and large multipliers from hiding an error.
"""

from typing import Any, NamedTuple

import numpy as np

from pqr_cvx.arrays import Array, Indicators
from pqr_cvx.solvers import cones, fenchel_young
from pqr_cvx.solvers.fenchel_young import LARGE, TINY, Sums
from pqr_cvx.solvers.problem import Answer, Problem, Rows, Terms

TOLERANCE = 1e-7  # of the gap, of stationarity and of the cones. Linear constraints get a tenth.
EPSILON = float(np.finfo(float).eps)
ROUNDING = 1e-14  # the rounding error of a residual, relative to the terms in it
MAGNITUDE_ROWS = 5000  # in a large problem, these rows give a lower bound on the gradient's scale
EXACT_FIT = 1e-5  # a floor per row on the gap's scale, since an exact fit's objective is zero


Numbers = Any  # a float, or an array with one for each problem of a batch


class Certificate(NamedTuple):
    """The objective and the duality gap of an answer, in the units of the canonical form."""

    objective: Numbers
    loss: Numbers  # the part of the objective that comes from the loss's pieces
    size: Numbers  # the objective with its outliers winsorised
    gap: Numbers  # relative to that size
    tolerance: float  # at which the answer passed


class _Part(NamedTuple):
    """What one part of the problem adds to the objective and to the KKT residuals."""

    value: Numbers
    size: Numbers  # the value with its outliers winsorised, which is the scale of the gap
    gap: Numbers
    gradient: Array | float  # by unknown: its terms in g
    magnitude: Array | float  # by unknown: the sum of those terms' absolute values


def certify(
    problem: Problem, answer: Answer, tolerance: float = TOLERANCE, sums: Sums = fenchel_young.sums
) -> Certificate | None:
    """The objective and the gap, if the answer meets the KKT conditions to this tolerance.

    ``sums`` adds up the rows' Fenchel-Young gaps. The structured solver passes a compiled version.
    """
    if not _is_finite(answer):
        return None
    certificate, passes = _kkt_test(problem, answer, tolerance, None, sums)
    if not passes:  # allowing for rounding error takes further passes over the design
        z_size = _plausible_size(problem, answer.z)
        certificate, passes = _kkt_test(problem, answer, tolerance, z_size, sums)
    return Certificate(*map(float, certificate)) if passes else None


def certify_each(problems: Problem, answers: Answer, sums: Sums) -> tuple[Certificate, Array]:
    """A batch's certificates, and a mask of those that pass. Rounding error is not allowed for."""
    certificates, passes = _kkt_test(problems, answers, TOLERANCE, None, sums)
    return certificates, passes & _is_finite(answers)


def _is_finite(answer: Answer) -> Any:
    numbers = np.concatenate([answer.z, answer.row_dual, answer.cone_dual], axis=-1)
    return np.isfinite(numbers).all(axis=-1)


@np.errstate(over="ignore", invalid="ignore")  # a divergent answer overflows, and fails
def _kkt_test(
    problem: Problem, answer: Answer, tolerance: float, z_size: Array | None, sums: Sums
) -> tuple[Certificate, Any]:
    """Compute the KKT residuals. Return the certificate, and whether they are within tolerance.

    ``z_size`` is the magnitude of each unknown. If it is given, the test allows for the rounding
    error in products with z.
    """
    z, terms = answer.z, problem.terms
    loss, loss_dual = _loss(problem, answer, z_size, sums)
    rows = _rows(terms, answer, tolerance, z_size, sums)
    rest = _costs_and_cones(problem, answer, tolerance)
    size = np.maximum(loss.size + rows.size + rest.size, EXACT_FIT * len(problem.y))
    gradient = np.asarray(loss.gradient + rows.gradient + rest.gradient)

    magnitude = rows.magnitude + rest.magnitude  # Σ |a d| over the penalty and the constraints
    in_full = z_size is not None
    scale = _gradient_scale(problem, in_full, size, loss.gradient, loss_dual, magnitude)
    rounding = 0.0  # the rounding error in g'z
    if z_size is not None:
        scale += _penalty_rounding(terms, z) / tolerance
        rounding = LARGE * ROUNDING * float(scale @ z_size)

    error = np.abs(gradient) * _distance(terms, z) + EPSILON * magnitude
    gap = loss.gap + rows.gap + rest.gap + np.maximum(abs(np.vecdot(gradient, z)) - rounding, 0.0)
    passes = (gap <= tolerance * size) & (error <= tolerance * scale).all(axis=-1)
    objective = loss.value + rows.value + rest.value
    return Certificate(objective, loss.value, size, np.maximum(gap, 0.0) / size, tolerance), passes


def _distance(terms: Terms, z: Array) -> Array:
    """The factor, from 1 to 1e4, that tightens the test of stationarity when z or Az is huge.

    The excess over the optimum is at most the gap plus |g| times the distance to the optimum. That
    distance is unknown, so the largest entry of z and Az, over ``LARGE``, stands in for it. Az can
    be huge though z is not, as when penalized effects offset a regressor's large level.
    """
    sizes = np.abs(np.concatenate([z, (terms.A @ z.T).T], axis=-1))
    return np.minimum(sizes.max(axis=-1, keepdims=True, initial=LARGE) / LARGE, 1e4)


def _gradient_scale(
    problem: Problem,
    in_full: bool,
    size: Numbers,
    loss_gradient: Array | float,
    loss_dual: Array,
    magnitude: Array | float,
) -> Array:
    """The scale of each entry of g. Stationarity holds if |g| is a small fraction of this scale.

    It adds a floor, the loss's Σ |a d|, and ``magnitude``, which is the like sum for the penalty
    and the constraints. Huge multipliers that cancel would loosen the test, so their sum is capped
    at the number of observations, plus the objective's size, plus the gradients that they offset.

    Unless ``in_full``, the loss's sum is skipped, or in a large problem is taken over the first
    rows only, and the cap is not widened for large columns. That is faster, and no less strict.
    """
    n, terms = len(problem.y), problem.terms
    floor = np.minimum(size, 1.0)[..., None]
    cap = n + size[..., None] + np.abs(loss_gradient) + np.abs(terms.q)
    if in_full:
        scale = floor + np.minimum(magnitude, cap * _column_sizes(terms))
        return scale + _loss_magnitude(problem, loss_dual, slice(None))
    scale = floor + np.minimum(magnitude, cap)
    if n > 10 * MAGNITUDE_ROWS:  # a long sum has a larger error
        scale += _loss_magnitude(problem, loss_dual, slice(MAGNITUDE_ROWS))
    return scale


def _loss(
    problem: Problem, answer: Answer, z_size: Array | None, sums: Sums
) -> tuple[_Part, Array]:
    """The loss's part of the KKT residuals, and its multipliers by quantile and row.

    The part's ``magnitude`` is left at zero. ``_loss_magnitude`` computes it when it is needed.
    """
    c, (knot, lo, hi, kappa, constant) = problem.weights, problem.pieces
    r = problem.residuals(answer.z)[..., None, :] - knot[..., None]  # by quantile, piece and row
    if z_size is not None:
        r[np.abs(r) <= ROUNDING * problem.absolute().fitted(z_size)[:, None]] = 0

    f = np.array([lo, hi, kappa]).reshape(3, 1, knot.size).repeat(c.size // c.shape[-1], axis=1)
    value, size, gap, d = _fenchel_young(sums, r, answer.loss_dual, f, c, is_loss=True)
    if np.count_nonzero(constant):
        value += constant.sum() * c.sum(axis=-1)
    loss_dual = d[..., 0, :] if knot.shape[1] == 1 else d.sum(axis=-2)
    return _Part(value, size, gap, -problem.column_sums(loss_dual), 0.0), loss_dual


def _rows(
    terms: Terms, answer: Answer, tolerance: float, z_size: Array | None, sums: Sums
) -> _Part:
    """What the rows of A add to the KKT residuals. A violated constraint makes the gap huge."""
    A, (b, lo, hi, kappa), dual = terms.A, terms.rows, answer.row_dual
    if not len(b):
        return _Part(0.0, 0.0, 0.0, 0.0, 0.0)
    r, violation_cost = b - (A @ answer.z.T).T, 0.0
    if (hi - lo).max() > LARGE:  # a constraint or a steep slope magnifies any error in r
        row_size = 1 + np.abs(b) + (0 if z_size is None else abs(A) @ z_size)
        r -= r.clip(-ROUNDING * row_size, ROUNDING * row_size)
        violation = _tolerated_violation(terms.rows, r, dual, tolerance / 10 * row_size)
        r, violation_cost = r - violation, np.vecdot(np.abs(dual), np.abs(violation))
    f, ones = np.array([lo, hi, kappa]).reshape(3, -1, len(b)), np.ones((*r.shape[:-1], 1))
    value, size, gap, d = _fenchel_young(sums, r, dual, f, ones, is_loss=False)
    products = (A.data * d.repeat(A.indptr[1:] - A.indptr[:-1], axis=-1)).T.copy()  # by entry of A
    by_unknown = Indicators(A.indices, A.shape[1])
    gradient, magnitude = -by_unknown.sums(products).T, by_unknown.sums(np.abs(products)).T
    return _Part(value, size, gap + violation_cost, gradient, magnitude)


def _fenchel_young(
    sums: Sums, r: Array, dual: Array, f: Array, weights: Array, is_loss: bool
) -> tuple[Numbers, Numbers, Numbers, Array]:
    """Return the sums over the rows of f(r), of its size and of the gap, and the multipliers d.

    A single problem is treated as a batch of one.
    """
    shape = *f.shape[1:], weights.shape[-1]
    d, totals = np.empty(shape), np.empty((3, shape[0]))
    residuals, dual = (np.ascontiguousarray(array).reshape(shape) for array in (r, dual))
    sums(residuals, dual, f, weights.reshape(shape[0], -1), is_loss, d, totals)
    value, size, gap = totals.reshape(3, *weights.shape[:-1])
    return value, size, gap, d.reshape(r.shape)


def _tolerated_violation(rows: Rows, r: Array, d: Array, slack: Array) -> Array:
    """r where it violates a constraint by no more than the slack, and zero elsewhere.

    A kink that is far steeper than its multiplier acts as a constraint. It gets much less slack.
    """
    slope = np.where(r > 0, rows.hi, -rows.lo)
    is_steep = (rows.kappa == 0) & (slope > LARGE * (1 + np.abs(d)))
    is_slight = np.abs(r) <= np.where(slope == np.inf, slack, slack / LARGE)
    return np.where(is_steep & is_slight, r, 0.0)


def _costs_and_cones(problem: Problem, answer: Answer, tolerance: float) -> _Part:
    """What z'Pz / 2 + q'z and the cones add. A point outside the cones makes the gap infinite."""
    terms, z, y = problem.terms, answer.z, answer.cone_dual
    value, gap, gradient, magnitude = z @ terms.q, 0.0, terms.q, np.abs(terms.q)
    if len(terms.P.data):
        Pz = terms.P @ z
        value, gradient = value + float(z @ Pz) / 2, gradient + Pz
    if len(terms.h):
        s = terms.h - terms.G @ z
        mapped = cones.from_dual(terms.cones) @ y if terms.cones.other else y
        if all(cones.contain(terms.cones, point, tolerance) for point in (s, mapped)):
            complementarity = np.abs(cones.totals(terms.cones, s * y)).sum()
            gap = max(float(complementarity - ROUNDING * np.abs(s) @ np.abs(y)), 0.0)
        else:
            gap = np.inf
        gradient, magnitude = gradient + y @ terms.G, magnitude + np.abs(y) @ abs(terms.G)
    size = np.minimum(abs(value), len(problem.y))
    return _Part(value + terms.offset, size, gap, gradient, magnitude)


def _loss_magnitude(problem: Problem, loss_dual: Array, rows: slice) -> Array | float:
    """The loss's share of each gradient entry's scale: Σ |a d| over these observations.

    Two rows of high leverage could cancel in g, yet inflate this sum enough to hide an error in the
    other rows. So a row whose ℓ1 norm exceeds ``LARGE`` has its |d| shrunk by about LARGE / norm.
    If d is inside [lo, hi], a small change in d could remove an error in g. So its distance to the
    nearer bound is added back, up to the original |d|.
    """
    c, pieces = problem.weights[rows], problem.pieces
    if not pieces.knot.size:
        return 0.0
    absolute, d = problem.absolute(rows), loss_dual[:, rows] / (c + TINY)
    norm = absolute.fitted(np.ones(len(problem.terms.q)))
    lo, hi = pieces.lo.sum(axis=1, keepdims=True), pieces.hi.sum(axis=1, keepdims=True)
    to_bound = np.abs(np.minimum(d - lo, hi - d))
    capped_dual = np.abs(d) * (LARGE / (norm + 1) + 10 * ROUNDING / TOLERANCE)
    return absolute.column_sums(c * np.minimum(np.abs(d), capped_dual + to_bound))


def _column_sizes(terms: Terms) -> Array:
    """By unknown, its largest entry in A or G, clipped to lie between 1 and ``LARGE``.

    It exceeds 1 only for the unknown of a weak direction (see ``preconditioning``).
    """
    largest = np.ones(len(terms.q))
    for matrix in (terms.A, terms.G):
        np.maximum.at(largest, matrix.indices, np.abs(matrix.data))
    return np.minimum(largest, LARGE)


def _penalty_rounding(terms: Terms, z: Array) -> Array:
    """By unknown, the rounding error that a huge λ leaves in the gradient."""
    slopes = np.abs([terms.rows.lo, terms.rows.hi])
    steepest = np.where(np.isfinite(slopes), slopes, 0.0).max(axis=0)
    return ROUNDING * (steepest @ abs(terms.A) + abs(terms.P) @ np.abs(z))


def _plausible_size(problem: Problem, z: Array) -> Array:
    """|z|, capped at 100 times the largest outcome or bound, to limit the rounding allowance."""
    b, _, hi, _ = problem.terms.rows
    binding = b[(b < 0) | (hi > 0)]  # all but the inequalities that z = 0 meets
    largest = max(np.abs(data).max(initial=1.0) for data in (problem.y, binding, problem.terms.h))
    return np.minimum(np.abs(z), 100 * largest)
