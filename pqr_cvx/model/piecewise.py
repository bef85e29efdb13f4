"""Reading a piecewise-linear or quadratic function of one number off its cvxpy expression.

Such a function is a constant plus a few pieces, each of the one form that the fast solver takes:

    f(r - knot),    f(u) = max of d u - κ d² / 2 over lo <= d <= hi
"""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import combinations, pairwise
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.model import atoms


class Pieces(NamedTuple):
    """A loss by quantile (the rows) and piece (the columns). ``constant`` is by quantile."""

    knot: Array
    lo: Array
    hi: Array
    kappa: Array
    constant: Array

    @property
    def rises_both_ways(self) -> bool:
        """Whether the loss ends by rising in each direction, at every quantile."""
        return bool((self.lo.sum(axis=1) < 0).all() and (self.hi.sum(axis=1) > 0).all())

    def each(self) -> Iterator[tuple[Array, Array, Array, Array]]:
        """One piece after another: its knot, lo, hi and κ, by quantile."""
        return zip(self.knot.T, self.lo.T, self.hi.T, self.kappa.T, strict=True)

    def value(self, residuals: Array) -> Array:
        """The loss of residuals that are laid out by row and quantile."""
        total = self.constant + np.zeros(residuals.shape)
        for knot, lo, hi, kappa in self.each():
            u = residuals - knot
            d = _slope(u, lo, hi, kappa)
            total += d * (u - kappa * d / 2)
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


def _slope(u: Array, lo: Array, hi: Array, kappa: Array) -> Array:
    with np.errstate(all="ignore"):
        d = np.clip(u / kappa, lo, hi)
        return np.where(np.isnan(d), (lo + hi) / 2, d)


class Curve(NamedTuple):
    """c0 + c1 r + c2 r² between knots: row k of ``terms`` holds from knot k - 1 to knot k."""

    knots: Array
    terms: Array

    def on(self, knots: Array) -> Array:
        """The terms between finer knots."""
        return self.terms[np.searchsorted(self.knots, _inside(knots))]


class NotPiecewise(Exception):
    """The expression is not piecewise linear or quadratic."""


def _inside(knots: Array) -> Array:
    """One point in each interval that the knots make."""
    if not len(knots):
        return np.zeros(1)
    reach = 1 + np.abs(knots).max()
    return np.r_[knots[0] - reach, (knots[1:] + knots[:-1]) / 2, knots[-1] + reach]


def _polynomial(*terms: float) -> Curve:
    return Curve(np.zeros(0), np.array([[*terms, 0.0, 0.0][:3]], float))


def _combined(curves: Sequence[Curve], rule: Callable[..., Array]) -> Curve:
    knots = np.unique(np.concatenate([curve.knots for curve in curves]))
    return Curve(knots, rule(*(curve.on(knots) for curve in curves)))


def _product(a: Array, b: Array) -> Array:
    full = np.array([np.convolve(one, other) for one, other in zip(a, b, strict=True)])
    if full[:, 3:].any():
        raise NotPiecewise
    return full[:, :3]


def _maximum(*curves: Curve) -> Curve:
    knots = [curve.knots for curve in curves]
    for pair in combinations(curves, 2):
        for difference in _combined(pair, np.subtract).terms:
            roots = np.roots(difference[::-1])
            knots.append(roots[np.isreal(roots)].real)
    finer = np.unique(np.concatenate(knots))
    terms = np.array([curve.on(finer) for curve in curves])
    values = (terms * _inside(finer)[:, None] ** np.arange(3)).sum(axis=2)
    return Curve(finer, terms[values.argmax(axis=0), np.arange(len(finer) + 1)])


def _negated(curve: Curve) -> Curve:
    return Curve(curve.knots, -curve.terms)


def _curve(node: Any, residual: cp.Variable) -> Curve:
    """The expression as a curve in the residual."""
    if node is residual:
        return _polynomial(0.0, 1.0)
    if node.size != 1 or (not node.args and not node.is_constant()):
        raise NotPiecewise
    if node.is_constant():
        return _polynomial(float(np.ravel(node.value)[0]))
    args = [_curve(arg, residual) for arg in node.args]
    if isinstance(node, cp.multiply | cp.MulExpression):
        return _combined(args, _product)
    if isinstance(node, atoms.Quotient):
        return Curve(args[0].knots, args[0].terms / args[1].terms[0, 0])
    if isinstance(node, atoms.Addition):
        return _combined(args, lambda *terms: np.sum(terms, axis=0))
    if isinstance(node, atoms.Negation):
        return _negated(args[0])
    if isinstance(node, atoms.RESHAPES):
        return args[0]
    if isinstance(node, cp.abs):
        return _maximum(args[0], _negated(args[0]))
    if isinstance(node, cp.maximum):
        return _maximum(*args)
    if isinstance(node, cp.minimum):
        return _negated(_maximum(*map(_negated, args)))
    if isinstance(node, atoms.Power) and float(node.p.value) in (1, 2):
        return _combined([args[0], args[0]], _product) if node.p.value == 2 else args[0]
    if isinstance(node, atoms.Huber):  # u (2 x - u), where u is x clipped to [-M, M]
        (x,), floor = args, _polynomial(-float(node.M.value))
        u = _negated(_maximum(_negated(_maximum(x, floor)), floor))
        return _combined([u, x], lambda u, x: _product(u, 2 * x - u))
    raise NotPiecewise


def _split(curve: Curve) -> list[list[float]]:
    """[knot, lo, hi, κ] for each jump of the curve's slope, and each stretch on which it rises."""
    changes = np.diff(curve.terms[:, 1:], axis=0).any(axis=1)
    knots, terms = curve.knots[changes], curve.terms[np.r_[True, changes]]
    c1, c2, edges = terms[:, 1], 2 * terms[:, 2], np.r_[-np.inf, knots, np.inf]
    if not len(knots) and c2[0] > 0:
        return [[-c1[0] / c2[0], -np.inf, np.inf, 1 / c2[0]]]
    pieces = []
    for k, (left, right) in enumerate(pairwise(edges)):
        if c2[k] > 0 and k == 0:
            pieces.append([right, -np.inf, 0.0, 1 / c2[k]])
        elif c2[k] > 0:
            pieces.append([left, 0.0, c2[k] * (right - left), 1 / c2[k]])
        if k < len(knots):
            before, after = c1[k : k + 2] + c2[k : k + 2] * right
            if after - before > 1e-12 * max(abs(c1[k : k + 2])):
                pieces.append([right, 0.0, after - before, 0.0])
    if not pieces:
        raise NotPiecewise
    # The pieces so far have no slope just left of the first knot. The first takes the curve's.
    tilt = c1[0] + c2[0] * knots[0]
    knot, lo, hi, kappa = pieces[0]
    pieces[0] = [knot - kappa * tilt, lo + tilt, hi + tilt, kappa]
    return pieces


def read(function: Callable[[cp.Expression, float], Any], taus: Sequence[float]) -> Pieces | None:
    """The pieces of ``function(r, τ)`` at each τ, or None if it has another form."""
    residual = cp.Variable(1)
    try:
        curves = [_curve(function(residual, tau), residual) for tau in taus]
        found = [_split(curve) for curve in curves]
    except NotPiecewise:
        return None
    for pieces in found:  # halving a piece gives every quantile as many
        while len(pieces) < max(map(len, found)):
            knot, lo, hi, kappa = pieces.pop()
            pieces += [[knot, lo / 2, hi / 2, 2 * kappa]] * 2
    knots, lows, highs, kappas = np.moveaxis(np.array(found), 2, 0)
    bare = Pieces(knots, lows, highs, kappas, constant=np.zeros(len(taus)))
    at_zero = np.array([curve.terms[np.searchsorted(curve.knots, 0.0), 0] for curve in curves])
    return bare._replace(constant=at_zero - bare.value(np.zeros((1, len(taus))))[0])
