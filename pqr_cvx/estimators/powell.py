"""Powell's (2022) quantile regression with nonadditive fixed effects, which is Stata's ``qregpd``.

In y_it = γ_t(U_it) + x_it'β(U_it), the rank U_it may depend on an individual's effect in any way.
With instruments z, which are x unless others are named, the estimate of β(τ) solves::

    Σ_it (z_it - z̄_i) 1{y_it ≤ γ_t + x_it'b} = 0
    Σ_i  ( 1{y_it ≤ γ_t + x_it'b} - τ ) = 0        in each period t

These are step functions. As in Kaplan and Sun (2017), we smooth the indicator over a bandwidth h
and solve by Newton's method. We then halve h again and again, and follow the root towards h = 0.
The logistic kernel and the rule for stopping are ours.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

from pqr_cvx import tolerances
from pqr_cvx.arrays import Array, Indicators, dense, median, triangular_factor, typical_size
from pqr_cvx.data.formula import parse
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import DataError, SolverError
from pqr_cvx.estimators.base import Model
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.fitting.method import Specification
from pqr_cvx.inference import error_density, sandwich
from pqr_cvx.inference.first_stage import FirstStage, standardised_instruments

HALVINGS = 30  # of h, which then is about 1e-9 of the outcome's spread
NEWTON_STEPS = 20  # at one h. A root that takes more is given up
STEP_LENGTHS = 0.5 ** np.arange(10)  # for the backtracking line search
DENSITY_FLOOR = 1e-10  # keeps the Jacobian regular where no residual lies within the kernel


class Powell(Model):
    """Quantile regression with nonadditive fixed effects (Powell 2022; Stata's ``qregpd``).

    A coefficient is the effect on the τ-quantile of y given x in a period, as in a pooled fit, and
    not given the individual's effect. Only variation within individuals identifies it::

        Σ_it (z_it - z̄_i) 1{y_it ≤ γ_t + x_it'b} = 0,    γ_t the τ-quantile of y - x'b in period t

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
    weights, drop_absorbed, context
        As in ``PanelQR``.

    Notes
    -----
    No individual effect is estimated, so there is no incidental-parameter bias, even at T = 2. The
    instruments must be strictly exogenous, which a lagged outcome is not. Surplus instruments are
    combined as in two-stage least squares. ``fit.extras["bandwidth"]`` has the last h at which the
    equations were solved, by quantile. Unless that is negligible, the fit raises ``SolverError``.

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

    def __post_init__(self, data: Any) -> None:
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
        moments = _Moments(panel)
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
        sandwich._require_density(self.replace(sharing=periods).program(panel), estimate)
        moments, by_quantile = _Moments(panel), []
        for tau, u in zip(self.loss.quantiles, estimate.residuals(panel).T, strict=True):
            kernel = error_density.epanechnikov(u, moments.w, estimate.tolerance)
            Z = moments.less_period_means(moments.Z, moments.w * kernel)
            J = (Z.T * moments.w * kernel) @ moments.X
            below = (1 - np.sign(u) * (np.abs(u) > estimate.tolerance)) / 2
            scores = Z * (moments.w * (tau - below))[:, None]
            by_quantile.append(scores @ (moments.basis @ np.linalg.inv(J)).T)
        influence = np.stack(by_quantile, axis=2)
        influence[:, 0] = np.nan  # the intercept also has the error in γ
        return influence

    def facts(self, panel: Panel, estimate: Estimate) -> dict[str, str]:
        """Any instruments, and their strength."""
        if not panel.source.endogenous:
            return {}
        return FirstStage(panel, effects=True).facts(self.sample.instrument_terms)

    def notes(self, panel: Panel, estimate: Estimate) -> list[str]:
        """Weak instruments."""
        return FirstStage(panel, effects=True).notes() if panel.source.endogenous else []


class _Point(NamedTuple):
    """The slopes and the periods' intercepts, at a bandwidth."""

    b: Array
    gamma: Array
    h: float


class _Moments:
    """Powell's moment conditions on a panel, in coordinates that make Z'WZ = Z'WX = N I."""

    def __init__(self, panel: Panel) -> None:
        self.y, self.w = panel.y, panel.weights / panel.weights.mean()
        self.periods = Indicators(np.zeros(len(self.y), int), 1)
        for factor in panel.factors:
            self.periods = Indicators(factor.codes, len(factor.origin))
        self.sizes = self.periods.sums(self.w) + tolerances.TINY

        X = Z = dense(panel.design)
        if endogenous := list(panel.source.endogenous):
            FirstStage(panel, effects=True)  # refuses instruments that the effects absorb
            Z = np.column_stack([np.delete(X, endogenous, axis=1), standardised_instruments(panel)])
        # The periods' own conditions allow their means to be taken out of x and z.
        X, Z = (self.less_period_means(each, self.w) for each in (X, panel.within(Z)))

        # One instrument for each regressor: its projection on Z, as in two-stage least squares.
        Z = Z @ _whitening(Z, self.w)
        projected = Z @ ((Z.T * self.w) @ X / len(self.y))
        rotation = _whitening(projected, self.w)
        self.X, self.Z = X @ rotation, projected @ rotation
        self.basis = panel.source.basis @ rotation  # from b to the user's coefficients

    def period_means(self, columns: Array, weights: Array) -> Array:
        totals = self.periods.sums(weights) + tolerances.TINY
        return self.periods.sums(columns * weights[:, None]) / totals[:, None]

    def less_period_means(self, columns: Array, weights: Array) -> Array:
        return columns - self.periods @ self.period_means(columns, weights)

    def solve(self, tau: float) -> _Point:
        """The root at the least h to which it can be followed, starting from b = 0."""
        quantiles = pd.Series(self.y).groupby(self.periods.codes).quantile(tau)
        gamma = quantiles.reindex(range(self.periods.size), fill_value=0).to_numpy()
        guess = _Point(
            np.zeros(self.X.shape[1]), gamma, typical_size(self.y - self.periods @ gamma)
        )
        path: list[_Point] = []
        while root := self._newton(guess, tau):
            previous = path[-1] if path else root
            path.append(root)
            if len(path) == HALVINGS:
                return root
            # Near h = 0 the root is linear in h, so it will move half as far as it last did.
            b = root.b + (root.b - previous.b) / 2
            gamma = root.gamma + (root.gamma - previous.gamma) / 2
            guess = _Point(b, gamma, root.h / 2)
        # The path can turn back once few residuals are left within the kernel. Smoothing has a
        # bias of order h², so that h ≤ σ / ∛N keeps it below the order of the sampling error.
        if path and path[-1].h <= typical_size(self._residuals(path[-1])) / np.cbrt(len(self.y)):
            return path[-1]
        raise SolverError(
            f"At τ = {tau:g}, no solution of Powell's moment conditions was found. The regressors, "
            "or their instruments, vary too little within individuals near that quantile."
        )

    def _newton(self, point: _Point, tau: float) -> _Point | None:
        """The root at this point's h, by Newton's method with backtracking, or None."""
        below, violation = self._evaluate(point, tau)
        for _ in range(NEWTON_STEPS):
            if violation <= tolerances.SOLVER:
                return point
            scores = self.w * (tau - below)
            kernel = self.w * (below * (1 - below) + DENSITY_FLOOR) / point.h
            # The Newton system, with γ partialled out under the kernel's weights.
            means = self.period_means(self.X, kernel)
            Z = self.less_period_means(self.Z, kernel)
            b_step = np.linalg.lstsq((Z.T * kernel) @ self.X, Z.T @ scores)[0]
            density = self.periods.sums(kernel) + tolerances.TINY
            gamma_step = self.periods.sums(scores) / density - means @ b_step

            for length in STEP_LENGTHS:
                trial = _Point(
                    point.b + length * b_step, point.gamma + length * gamma_step, point.h
                )
                below, trial_violation = self._evaluate(trial, tau)
                if trial_violation < violation:
                    break
            else:
                return None
            point, violation = trial, trial_violation
        return None

    def _residuals(self, point: _Point) -> Array:
        return self.y - self.periods @ point.gamma - self.X @ point.b

    def _evaluate(self, point: _Point, tau: float) -> tuple[Array, float]:
        """Each row's smoothed indicator, and the norm of the moments, each over √(its rows)."""
        below = expit(-self._residuals(point) / point.h)
        scores = self.w * (tau - below)
        of_slopes = np.sum((self.Z.T @ scores) ** 2) / len(self.y)
        of_periods = np.sum(self.periods.sums(scores) ** 2 / self.sizes)
        return below, float(np.sqrt(of_slopes + of_periods))


def _whitening(columns: Array, weights: Array) -> Array:
    """The matrix that makes these columns orthonormal, without the directions that vanish."""
    R = triangular_factor(columns, weights / len(weights))
    _, singular, right = np.linalg.svd(R, full_matrices=False)
    kept = singular > tolerances.SINGULAR
    return right[kept].T / singular[kept]
