"""Reading a piecewise linear-quadratic (PLQ) loss off its cvxpy expression.

A convex PLQ function of one number is a constant plus a few pieces, each of which has the dual
representation of Rockafellar and Wets (1998), Variational Analysis, Example 11.18:

    f(r - knot),    f(u) = max of d u - κ d² / 2 over lo <= d <= hi

The check loss is one piece with κ = 0 and d in [τ - 1, τ]. A square has no bounds on d, and Huber's
function has both κ > 0 and bounds. This is the form in which the solvers take a loss.

``read`` works in two steps: from the expression to a quadratic spline, and from that to pieces.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import combinations, pairwise
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
from scipy import sparse

from pqr_cvx.arrays import Array, dense
from pqr_cvx.model import cvxpy_internals as internals
from pqr_cvx.tolerances import ROUNDING

TIED_WEIGHT = 1e-9  # cumulative quantile weights that are this close count as equal


class Pieces(NamedTuple):
    """A loss by quantile (the rows) and piece (the columns). ``constant`` is by quantile."""

    knot: Array
    lo: Array
    hi: Array
    kappa: Array
    constant: Array

    @property
    def rises_both_ways(self) -> bool:
        """Whether the loss is coercive at every quantile: it grows without bound on both sides."""
        return bool((self.lo.sum(axis=1) < 0).all() and (self.hi.sum(axis=1) > 0).all())

    @property
    def is_one_kink(self) -> bool:
        """Whether it is a check function, up to its scale and the place of its kink."""
        return self.knot.shape[1] == 1 and not self.kappa.any() and self.rises_both_ways

    @property
    def is_one_square(self) -> bool:
        return self.knot.shape[1] == 1 and bool((np.isinf(self.lo) & np.isinf(self.hi)).all())

    def each(self) -> Iterator[tuple[Array, Array, Array, Array]]:
        """One piece after another: its knot, lo, hi and κ, by quantile."""
        return zip(self.knot.T, self.lo.T, self.hi.T, self.kappa.T, strict=True)

    def value(self, residuals: Array) -> Array:
        """The loss of residuals that are laid out by row and quantile."""
        total = self.constant
        for knot, lo, hi, kappa in self.each():
            u = np.subtract(residuals, knot, order="F")  # so that inner loops run over the rows
            if np.count_nonzero(kappa):
                d = _slope(u, lo, hi, kappa)
                u -= kappa / 2 * d
                u *= d
            else:  # the maximum is at one end of d's interval
                np.maximum(lo * u, hi * u, out=u)
            total = np.add(total, u, out=u)
        return total

    def slope(self, residuals: Array) -> Array:
        """The loss's derivative. At a kink it is the middle of the two one-sided ones."""
        slopes = (_slope(residuals - knot, lo, hi, kappa) for knot, lo, hi, kappa in self.each())
        return reduce(np.add, slopes)

    def curvature(self, residuals: Array) -> Array:
        """The loss's second derivative, which leaves the kinks out."""
        total = np.zeros(residuals.shape)
        for knot, lo, hi, kappa in self.each():
            with np.errstate(all="ignore"):
                d = (residuals - knot) / kappa
                total += np.where((lo <= d) & (d < hi) & (kappa > 0), 1 / kappa, 0.0)
        return total

    def best_shifts(self, residuals: Array, weights: Array) -> Array:
        """By row, the t that minimises Σ_k w_k f_k(r_k - t), for a loss that ``is_one_kink``.

        It is a weighted quantile of the row's kinks, or the midpoint if several would do.
        """
        kinks, jumps = residuals - self.knot[:, 0], weights * (self.hi - self.lo)[:, 0]
        reached = np.cumsum(jumps[np.argsort(kinks, axis=1)], axis=1) / jumps.sum()
        target = weights @ self.hi[:, 0] / jumps.sum()
        ends = [(reached < target + slack).sum(axis=1) for slack in (-TIED_WEIGHT, TIED_WEIGHT)]
        return np.take_along_axis(np.sort(kinks), np.transpose(ends), axis=1).mean(axis=1)


def _slope(u: Array, lo: Array, hi: Array, kappa: Array) -> Array:
    """The d that attains a piece's maximum, which is the piece's slope at u."""
    with np.errstate(all="ignore"):
        d = np.clip(u / kappa, lo, hi)
        return np.where(np.isnan(d), (lo + hi) / 2, d)


def read(costs: Sequence[cp.Expression], r: cp.Variable) -> Pieces | None:
    """The pieces of each quantile's loss of the residuals r.

    None unless each applies one PLQ function to every entry of r.
    """
    try:
        splines = [_spline(cost, r) for cost in costs]
        by_quantile = [_pieces(spline) for spline in splines]
    except _NotPiecewise:
        return None
    most = max(map(len, by_quantile))
    for pieces in by_quantile:
        while len(pieces) < most:  # splitting a piece into two halves leaves the sum as it is
            knot, lo, hi, kappa = pieces.pop()
            pieces += [[knot, lo / 2, hi / 2, 2 * kappa]] * 2
    knots, lows, highs, kappas = np.moveaxis(np.array(by_quantile), 2, 0)
    no_constant = Pieces(knots, lows, highs, kappas, constant=np.zeros(len(costs)))
    at_zero = np.array([spline.at_zero for spline in splines])
    return no_constant._replace(constant=at_zero - no_constant.value(np.zeros((1, len(costs))))[0])


class _NotPiecewise(Exception):
    """The expression is not one PLQ function of each residual."""


class _Spline(NamedTuple):
    """c0 + c1 r + c2 r² between knots: row k of ``coefficients`` holds from knot k - 1 to k."""

    knots: Array
    coefficients: Array

    @property
    def at_zero(self) -> float:
        return float(self.coefficients[np.searchsorted(self.knots, 0.0), 0])

    def between(self, finer_knots: Array) -> Array:
        """The coefficients on each interval of a finer partition."""
        return self.coefficients[np.searchsorted(self.knots, _interior_points(finer_knots))]

    def __neg__(self) -> "_Spline":
        return _Spline(self.knots, -self.coefficients)


def _spline(node: Any, r: cp.Variable) -> _Spline:
    """An expression as a spline in one residual, built up from the splines of its arguments."""
    if node is r:
        return _line(0.0, 1.0)
    if node.is_constant():
        return _line(_common_value(node), 0.0)
    if node.size != r.size or type(node) is cp.MulExpression:  # it mixes the rows
        raise _NotPiecewise
    args = [_spline(arg, r) for arg in node.args]
    first = args[0]
    if isinstance(node, internals.RESHAPES):
        return first
    if isinstance(node, internals.Negation):
        return -first
    if isinstance(node, internals.Addition):
        return _combined(args, lambda *summands: np.sum(summands, axis=0))
    if isinstance(node, cp.multiply):
        return _combined(args, _product)
    if isinstance(node, internals.Quotient):
        return _Spline(first.knots, first.coefficients / args[1].at_zero)
    if isinstance(node, cp.abs):
        return _maximum(first, -first)
    if isinstance(node, cp.maximum):
        return _maximum(*args)
    if isinstance(node, cp.minimum):
        return -_maximum(*(-arg for arg in args))
    if isinstance(node, internals.Power) and internals.exponent(node) in (1, 2):
        return _combined([first, first], _product) if internals.exponent(node) == 2 else first
    if isinstance(node, internals.Huber):  # u (2 x - u), where u is x clipped to [-M, M]
        floor = _line(-internals.huber_threshold(node), 0.0)
        clipped = -_maximum(-_maximum(first, floor), floor)
        return _combined([clipped, first], lambda u, x: _product(u, 2 * x - u))
    raise _NotPiecewise


def _common_value(constant: Any) -> float:
    """The number that a constant has in every row."""
    value = constant.value
    entries = np.ravel(dense(value) if sparse.issparse(value) else value)
    if (entries != entries[0]).any():
        raise _NotPiecewise
    return float(entries[0])


def _line(intercept: float, slope: float) -> _Spline:
    return _Spline(np.zeros(0), np.array([[intercept, slope, 0.0]]))


def _interior_points(knots: Array) -> Array:
    """One point in each interval that the knots make."""
    if not len(knots):
        return np.zeros(1)
    beyond = 1 + np.abs(knots).max()
    return np.r_[knots[0] - beyond, (knots[1:] + knots[:-1]) / 2, knots[-1] + beyond]


def _combined(splines: Sequence[_Spline], rule: Callable[..., Array]) -> _Spline:
    """The spline whose coefficients are a function of these splines', interval by interval."""
    knots = np.unique(np.concatenate([spline.knots for spline in splines]))
    return _Spline(knots, rule(*(spline.between(knots) for spline in splines)))


def _product(a: Array, b: Array) -> Array:
    """The coefficients of the product of two polynomials, on each interval."""
    full = np.array([np.convolve(one, other) for one, other in zip(a, b, strict=True)])
    if full[:, 3:].any():
        raise _NotPiecewise
    return full[:, :3]


def _maximum(*splines: _Spline) -> _Spline:
    """The pointwise maximum, which has a further knot wherever two of the splines cross."""
    knots = [spline.knots for spline in splines]
    for pair in combinations(splines, 2):
        for difference in _combined(pair, np.subtract).coefficients:
            roots = np.roots(difference[::-1])
            knots.append(roots[np.isreal(roots)].real)
    finer = np.unique(np.concatenate(knots))
    coefficients = np.array([spline.between(finer) for spline in splines])
    values = (coefficients * _interior_points(finer)[:, None] ** np.arange(3)).sum(axis=2)
    return _Spline(finer, coefficients[values.argmax(axis=0), np.arange(len(finer) + 1)])


def _pieces(spline: _Spline) -> list[list[float]]:
    """[knot, lo, hi, κ] for each jump in the spline's slope, and each interval where it curves."""
    changes = np.diff(spline.coefficients[:, 1:], axis=0).any(axis=1)
    knots, coefficients = spline.knots[changes], spline.coefficients[np.r_[True, changes]]
    # On interval k, the slope at r is linear[k] + curvature[k] * r.
    linear, curvature = coefficients[:, 1], 2 * coefficients[:, 2]
    if not len(knots) and curvature[0] > 0:
        return [[-linear[0] / curvature[0], -np.inf, np.inf, 1 / curvature[0]]]
    pieces = []
    for k, (left, right) in enumerate(pairwise(np.r_[-np.inf, knots, np.inf])):
        if curvature[k] > 0 and k == 0:
            pieces.append([right, -np.inf, 0.0, 1 / curvature[k]])
        elif curvature[k] > 0:
            pieces.append([left, 0.0, curvature[k] * (right - left), 1 / curvature[k]])
        if k < len(knots):
            before, after = linear[k : k + 2] + curvature[k : k + 2] * right
            if after - before > ROUNDING * max(abs(linear[k : k + 2])):
                pieces.append([right, 0.0, after - before, 0.0])
    if not pieces:
        raise _NotPiecewise
    # These pieces have a slope of zero just left of the first knot. Add the spline's slope there
    # to the first piece.
    slope = linear[0] + curvature[0] * knots[0]
    knot, lo, hi, kappa = pieces[0]
    pieces[0] = [knot - kappa * slope, lo + slope, hi + slope, kappa]
    return pieces
