"""Powell's (2022) quantile regression with nonadditive fixed effects, which is Stata's ``qregpd``.

In y_it = γ_t(U_it) + x_it'β(U_it), the rank U_it may depend on an individual's effect in any way.
With instruments z, which are x unless others are named, the estimate of β(τ) solves::

    Σ_it (z_it - z̄_i) 1{y_it ≤ γ_t + x_it'b} = 0
    Σ_i  ( 1{y_it ≤ γ_t + x_it'b} - τ ) = 0        in each period t

These are step functions. As in Kaplan and Sun (2017), we smooth the indicator over a bandwidth h.
The roots then form a path in h, which we follow from a large h towards zero by predictor-corrector
continuation (Allgower and Georg 1990). Unlike Newton's method at a fixed h, it can pass the folds
that regressors with little variation within individuals put in that path. The logistic kernel, the
rule for stopping and ``two_way`` are ours.
"""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from pqr_cvx import tolerances, validation
from pqr_cvx.arrays import Array, Indicators, dense, median, triangular_factor, typical_size
from pqr_cvx.data.formula import INTERCEPT, parse
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import DataError, InferenceError, SolverError
from pqr_cvx.estimators.base import Model
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.fitting.method import Method, Specification
from pqr_cvx.fitting.within import Within
from pqr_cvx.inference import error_density, sandwich
from pqr_cvx.inference.first_stage import FirstStage, standardised_instruments
from pqr_cvx.inference.reference import HasOwnReference

FIRST_BANDWIDTH, LAST_BANDWIDTH = 30, 1e-9  # in units of the outcome's typical deviation
MOST_STEPS = 400  # along the path of roots, with those that are rejected
LONGEST_STEP = 8  # it divides h by at most 9. A longer one is more apt to jump to another path
LEAST_COSINE = 0.8  # between successive tangents. A sharper turn is taken in shorter steps
NEWTON_STEPS = 8  # for a return to the path


class Powell(Model, HasOwnReference):
    r"""Quantile regression with nonadditive fixed effects (Powell 2022; Stata's ``qregpd``).

    A coefficient is the effect on the τ-quantile of y given x in a period, as in a pooled fit, and
    not given the individual's effect. Only variation within individuals identifies it:

    .. math::

        \sum_{it} (z_{it} - \bar z_i) \, 1\{y_{it} \le γ_t + x_{it}'b\} = 0

    where :math:`γ_t` is the τ-quantile of y - x'b in period t, and z is x by default.

    Parameters
    ----------
    formula : str
        Such as ``"y ~ x"``, or ``"y ~ x + [d ~ z]"`` with instruments. One term after the bar, such
        as ``region:year``, may take the place of the periods.
    data : DataFrame
        A pandas or polars frame.
    entity : str
        The column that identifies individuals.
    time : str, optional
        The column of periods, each of which has an intercept. Without it there is one intercept.
    quantiles : float or sequence of float
        Each is fitted by itself.
    two_way : bool
        Take the residuals of z on both the individuals' and the periods' dummies, in place of
        z_it - z̄_i. In a balanced panel that changes nothing. In an unbalanced one it removes the
        bias that arises when the mix of individuals changes over time.
    weights, drop_absorbed, context
        As in ``PanelQR``.

    Notes
    -----
    No individual effect is estimated, so there is no incidental-parameter bias, even at T = 2. The
    reference fit behind intervals and tests is ``two_way`` if the panel is unbalanced. It is
    jackknifed if a regressor is the outcome's lag, which is not strictly exogenous.

    Surplus instruments are combined as in two-stage least squares. ``fit.extras["bandwidth"]`` has
    the last h at which the equations were solved, by quantile. That is at most σ / √N, for N rows
    with a typical residual of σ. If no such root is found, the fit raises ``SolverError``.

    References
    ----------
    Powell, D. (2022). Quantile regression with nonadditive fixed effects. *Empirical Economics* 63.

    Kaplan, D. M. and Sun, Y. (2017). Smoothed estimating equations for instrumental variables
    quantile regression. *Econometric Theory* 33.

    Examples
    --------
    >>> fit = pq.Powell("lwage ~ union + married", wages, "nr", "year").fit()
    >>> fit.params.loc["union"].round(2).tolist()
    [0.09]
    """

    name = "Powell's quantile regression with nonadditive effects"
    effects = "by_quantile"  # none is estimated, but the same terms are identified as with them
    takes_instruments = True
    takes_solver = False

    quantiles: Any = 0.5
    two_way: bool = False

    def __post_init__(self, data: Any) -> None:
        self.two_way = validation.switch("two_way", self.two_way)
        if isinstance(self.time, str) and isinstance(self.formula, str):
            bars = parse(self.formula).bars
            if not any(self.time in bar.groups for bar in bars):
                self.formula += f" {'+' if bars else '|'} `{self.time}`"
        super().__post_init__(data)

    def _specification(self, panel: Panel) -> Specification:
        if len(panel.factors) > 1 or any(factor.slope for factor in panel.factors):
            raise DataError(
                "Beside the individuals, Powell takes only the periods after the bar, or one term "
                "such as region:year. Write any other as a regressor, such as C(industry)."
            )
        return replace(super()._specification(panel), conditional=False, prefer="processes")

    def estimate(self, panel: Panel) -> Estimate:
        """The root of the moment conditions, at each quantile."""
        moments = _Moments(panel, self.two_way)
        b, gamma, h = zip(*map(moments.solve, self.loss.quantiles), strict=True)
        slopes = moments.basis @ np.transpose(b)
        fitted = moments.X @ np.transpose(b) + moments.periods @ np.transpose(gamma)

        # The intercept is the mean of the periods' own, and their effects are the rest.
        intercepts = fitted - panel.X @ slopes
        mean = np.average(intercepts, axis=0, weights=panel.weights)
        effects = moments.period_means(intercepts - mean, moments.w)
        return Estimate(
            np.vstack([slopes[0] + mean, slopes[1:]]),
            {factor.name: effects for factor in panel.factors},
            fitted=fitted,
            extras={"bandwidth": pd.Series(h, self.loss.labels)},
            tolerance=tolerances.SOLVER * typical_size(panel.y - median(panel.y)),
        )

    def influence(self, panel: Panel, estimate: Estimate) -> Array:
        """J⁻¹ z̊ (τ - 1{u < 0}) for each row, where z̊ is z less its density-weighted period mean."""
        periods = dict.fromkeys((factor.name for factor in panel.factors), False)
        sandwich.require_density(self.replace(sharing=periods).program(panel), estimate)
        moments, by_quantile = _Moments(panel, self.two_way), []
        for tau, u in zip(self.loss.quantiles, estimate.residuals(panel).T, strict=True):
            kernel = error_density.epanechnikov(u, moments.w, estimate.tolerance)
            Z = moments.less_period_means(moments.Z, moments.w * kernel)
            J = (Z.T * moments.w * kernel) @ moments.X
            if np.linalg.matrix_rank(J, tolerances.SINGULAR * kernel.sum()) < len(J):
                raise InferenceError(f"Too few rows lie near τ = {tau:g}. Use fit.bootstrap().")
            row_weights = (Z * moments.w[:, None]) @ (moments.basis @ np.linalg.inv(J)).T
            # Our rule: a term's effective rows, by Kish's formula, must leave some beyond τ.
            squares = (row_weights / (np.abs(row_weights).max(axis=0) + tolerances.TINY)) ** 2
            rows = squares.sum(axis=0) ** 2 / ((squares**2).sum(axis=0) + tolerances.TINY)
            row_weights[:, rows * min(tau, 1 - tau) < sandwich.ROWS_BEYOND] = np.nan
            below = (1 - np.sign(u) * (np.abs(u) > estimate.tolerance)) / 2
            by_quantile.append(row_weights * (tau - below)[:, None])
        influence = np.stack(by_quantile, axis=2)
        influence[:, 0] = np.nan  # the intercept also has the error in γ
        return influence

    def own_reference(self, panel: Panel) -> tuple[Method, str, str] | None:
        """The ``two_way`` fit, if some individual lacks some period."""
        if self.two_way or all(len(f.origin) == panel.sizes.min() for f in panel.factors):
            return None
        other = copy.copy(self)
        other.two_way = True
        return other, "two-way demeaning", "a mix of individuals that changes over time"

    def facts(self, panel: Panel, estimate: Estimate) -> dict[str, str]:
        """Any instruments, and their strength."""
        facts = {"Demeaning": "by individual and period"} if self.two_way else {}
        if panel.source.endogenous:
            facts |= FirstStage(panel, effects=True).facts(self.sample.instrument_terms)
        return facts

    def notes(self, panel: Panel, estimate: Estimate) -> list[str]:
        """Weak instruments."""
        return FirstStage(panel, effects=True).notes() if panel.source.endogenous else []


class _Point(NamedTuple):
    """The slopes and the periods' intercepts, at a bandwidth."""

    b: Array
    gamma: Array
    h: float

    def moved(self, step: Array) -> "_Point":
        """A step (e, δ, g) adds e v + x'δ + g_t to each row's index v = (γ_t + x'b - y) / h."""
        e, delta, g = np.split(step, [1, 1 + len(self.b)])
        h = self.h / (1 + e[0])
        return _Point(self.b + h * delta, self.gamma + h * g, h)


class _Moments:
    """Powell's moment conditions on a panel, with orthonormal regressors X and instruments Z."""

    def __init__(self, panel: Panel, two_way: bool) -> None:
        self.y, self.w = panel.y, panel.weights / panel.weights.mean()
        self.periods = Indicators(np.zeros(len(self.y), int), 1)
        for factor in panel.factors:
            self.periods = Indicators(factor.codes, len(factor.origin))
        self.sizes = self.periods.sums(self.w) + tolerances.TINY

        X = Z = dense(panel.design)
        if endogenous := list(panel.source.endogenous):
            FirstStage(panel, effects=True)  # refuses instruments that the effects absorb
            Z = np.column_stack([np.delete(X, endogenous, axis=1), standardised_instruments(panel)])
        if two_way:
            Z = Within(panel.with_design(np.ones((len(Z), 1)), [INTERCEPT])).residuals(Z)
        # The periods' own conditions allow their means to be taken out of x and z.
        X, Z = (self.less_period_means(each, self.w) for each in (X, panel.within(Z)))

        # One instrument for each regressor: its projection on Z, as in two-stage least squares.
        Z = Z @ _whitening(Z, self.w)
        projected = Z @ ((Z.T * self.w) @ X / len(self.y))
        rotation = _whitening(projected, self.w)
        self.Z = np.asfortranarray(projected @ rotation)
        rotation = rotation @ _whitening(X @ rotation, self.w)
        self.X = np.asfortranarray(X @ rotation)
        self.basis = panel.source.basis @ rotation  # from b to the user's coefficients

    def period_means(self, columns: Array, weights: Array) -> Array:
        totals = self.periods.sums(weights) + tolerances.TINY
        return self.periods.sums(columns * weights[:, None]) / totals[:, None]

    def less_period_means(self, columns: Array, weights: Array) -> Array:
        return columns - self.periods @ self.period_means(columns, weights)

    def solve(self, tau: float) -> _Point:
        """The root at an h that is negligible."""
        scale = typical_size(self.y - median(self.y))
        best = None
        for root in self._path(tau, FIRST_BANDWIDTH * scale):
            if root.h <= LAST_BANDWIDTH * scale:
                return root
            if best and root.h > best.h:  # the path turns back, as it may do again and again
                break
            # σ / √N is the order of the sampling error, and the bias of smoothing is of order h².
            sigma = min(scale, root.h * typical_size(self._index(root)))
            if best or root.h <= sigma / np.sqrt(len(self.y)):
                best = root
        if best is None:
            raise SolverError(
                f"At τ = {tau:g}, no solution of Powell's moment conditions was found. The "
                "regressors, or their instruments, may vary too little within individuals. If the "
                "panel is unbalanced, two_way=True often has a solution."
            )
        return best

    def _path(self, tau: float, h: float) -> Iterator[_Point]:
        """Roots along the path from a large h, where the equations are about linear."""
        p, T = self.X.shape[1], self.periods.size
        gamma = np.full(T, median(self.y) + h * logit(tau))
        root = self._newton(_Point(np.zeros(p), gamma, h), tau)
        if root is None:
            return
        tangent, length = self._tangent(root, np.r_[1, np.zeros(p + T)]), 1.0
        for _ in range(MOST_STEPS):
            trial = self._newton(root.moved(length * tangent), tau)
            turned = self._tangent(trial, tangent) if trial else -tangent
            if trial and turned[: 1 + p] @ tangent[: 1 + p] >= LEAST_COSINE:
                root, tangent, length = trial, turned, min(2 * length, LONGEST_STEP)
                yield root
            else:
                length /= 3
            if root.h > 10 * h or length < tolerances.SOLVER:  # it has turned back, or is lost
                return

    def _newton(self, point: _Point, tau: float) -> _Point | None:
        """A root near this point, by Newton's method, or None if that does not converge."""
        previous = np.inf
        for _ in range(NEWTON_STEPS):
            index = self._index(point)
            scores = self.w * (tau - expit(index))
            of_slopes = np.sum((self.Z.T @ scores) ** 2) / len(self.y)
            of_periods = np.sum(self.periods.sums(scores) ** 2 / self.sizes)
            violation = np.sqrt(of_slopes + of_periods)  # each moment is over √(its rows)
            if not (point.h > 0 and violation < previous):
                return None
            if violation <= tolerances.SOLVER:
                return point
            step = self._least_step(index, self._kernel(index), scores)
            point, previous = point.moved(step), violation
        return None

    def _tangent(self, root: _Point, previous: Array) -> Array:
        """The previous direction, projected on those that keep the moments at zero."""
        index, p = self._index(root), len(root.b)
        kernel = self._kernel(index)
        e, delta, g = np.split(previous, [1, 1 + p])
        change = e * index + self.X @ delta + self.periods @ g
        tangent = previous - self._least_step(index, kernel, kernel * change)
        return tangent / np.linalg.norm(tangent[: 1 + p])

    def _least_step(self, index: Array, kernel: Array, scores: Array) -> Array:
        """The shortest step that offsets these scores' moments, to first order."""
        regressors = np.column_stack([index, self.X])
        density = self.periods.sums(kernel) + tolerances.SINGULAR
        # The periods' intercepts are partialled out, under the kernel's weights.
        means = self.periods.sums(regressors * kernel[:, None]) / density[:, None]
        shifts = self.periods.sums(scores) / density
        jacobian = (self.Z.T * kernel) @ (regressors - self.periods @ means)
        moments = self.Z.T @ (scores - kernel * (self.periods @ shifts))
        step = np.linalg.lstsq(jacobian, moments, tolerances.SINGULAR)[0]
        return np.r_[step, shifts - means @ step]

    def _index(self, point: _Point) -> Array:
        return (self.periods @ point.gamma + self.X @ point.b - self.y) / point.h

    def _kernel(self, index: Array) -> Array:
        below = expit(index)
        return self.w * below * (1 - below)


def _whitening(columns: Array, weights: Array) -> Array:
    """The matrix that makes these columns orthonormal, without the directions that vanish."""
    R = triangular_factor(columns, weights / len(weights))
    _, singular, right = np.linalg.svd(R, full_matrices=False)
    kept = singular > tolerances.SINGULAR
    return right[kept].T / singular[kept]
