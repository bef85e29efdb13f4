"""Chernozhukov and Hansen's (2006) inverse quantile regression, with Galvao's (2011) effects."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
import scipy  # which loads optimize on first use

from pqr_cvx import tolerances, validation
from pqr_cvx.arrays import Array, dense, typical_size
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import DataError, InferenceError, SolverError
from pqr_cvx.estimators.base import SeparateQuantiles
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.inference import error_density, first_stage
from pqr_cvx.inference.clusters import Clusters, clusterings
from pqr_cvx.inference.first_stage import FirstStage
from pqr_cvx.inference.jackknife import Jackknife
from pqr_cvx.report.tables import Advice
from pqr_cvx.results.result import Result
from pqr_cvx.validation import listing

SEARCH_RADIUS = 300  # the farthest that the search moves d'a, in typical errors


@dataclass(frozen=True, eq=False, repr=False)
class InstrumentalResult(Result):
    """A ``Result`` with a first stage, and a confidence set that holds with weak instruments.

    Examples
    --------
    >>> formula = "lwage ~ exper + [union ~ lag(union)]"
    >>> fit = pq.InstrumentalQR(formula, wages, "nr", "year", effects="none").fit()
    >>> fit.first_stage.columns.tolist()
    ['F', 'partial_r2']
    """

    @property
    def _instrumented(self) -> Any:
        return self.method.inner if isinstance(self.method, Jackknife) else self.method

    @property
    def first_stage(self) -> pd.DataFrame:
        """The model's ``first_stage``: the instruments' F and partial R², by endogenous term."""
        return self._instrumented.first_stage

    def robust_set(self, level: float = 0.95, *, cluster: str | None = None) -> pd.DataFrame:
        """The model's ``robust_set``: intervals that hold however weak the instruments are."""
        return self._instrumented.robust_set(level, cluster=cluster)


class InstrumentalQR(SeparateQuantiles):
    r"""Quantile regression with one or two endogenous terms d, written ``"y ~ x + [d ~ z]"``.

    With P the least-squares fit of d on z, x and the effects,

    .. math::

        γ(a), β(a) = \arg\min \sum_{it} ρ_τ(y_{it} - d_{it}'a - P_{it}'γ - x_{it}'β - α_i)

    The estimate is the a at which γ(a) = 0, with its β(a).

    Parameters
    ----------
    formula : str
        Such as ``"y ~ x + [d ~ z]"``, with any further blocks of effects after the bar.
    data, entity, time, weights, drop_absorbed, context
        As in ``PanelQR``.
    quantiles : float or sequence of float
        Each is fitted by itself.
    effects : {"by_quantile", "none"}, optional
        With ``entity``, or a name after the bar, each individual has an effect by default.

    References
    ----------
    Chernozhukov, V. and Hansen, C. (2006). Instrumental quantile regression inference for
    structural and treatment effect models. *Journal of Econometrics* 132.

    Galvao, A. F. (2011). Quantile regression for dynamic panel data with fixed effects. *Journal of
    Econometrics* 164.

    Examples
    --------
    >>> formula = "lwage ~ exper + [union ~ lag(union)]"
    >>> fit = pq.InstrumentalQR(formula, wages, "nr", "year", effects="none").fit()
    >>> bool(fit.first_stage.loc["union", "F"] > 100)
    True
    """

    name = "Instrumental quantile regression"
    result_type = InstrumentalResult
    takes_instruments = True

    def __post_init__(self, data: Any) -> None:
        super().__post_init__(data)
        self.spec = replace(self.spec, prefer="processes")  # the search runs in Python
        source = self.sample.panel.source
        if not source.endogenous and self.sample.dropped_terms:
            raise DataError("The effects and the other terms absorb every endogenous term.")
        if len(source.endogenous) not in (1, 2):
            raise DataError(
                f'InstrumentalQR takes one or two endogenous columns, as in "y ~ x + [d ~ z]", and '
                f"this model has {len(source.endogenous)}."
            )
        if not source.intercept:
            raise DataError('InstrumentalQR needs an intercept: remove "0 +" or "- 1".')

    def estimate(self, panel: Panel) -> Estimate:
        """The search, at each quantile."""
        stage = FirstStage(panel, self.has_effects)
        params, fits = np.zeros((len(panel.terms), len(self.loss.quantiles))), []
        for k, tau in enumerate(self.loss.quantiles):
            search = _Search(self, tau, stage)
            a, fit = search.solution()
            params[stage.endogenous_terms, k], params[stage.exogenous_terms, k] = (
                a,
                fit.params[:, 0],
            )
            fits.append(fit)
        blocks = {
            name: np.column_stack([fit.blocks[name] for fit in fits]) for name in self.spec.sharing
        }
        return Estimate(params, blocks, tolerance=max(fit.tolerance for fit in fits))

    def influence(self, panel: Panel, estimate: Estimate) -> Array:
        """J⁻¹ Ψ (τ - 1{u < 0}) for each row, with Ψ = (P, x) and J = Σ K_h(u) Ψ (d, x)'."""
        if self.spec.sharing:
            raise InferenceError(
                "With effects, the errors' density cannot be estimated well enough for a formula. "
                "Use fit.bootstrap(), or fit.robust_set() for the endogenous term."
            )
        psi = dense(FirstStage(panel, effects=False).projected().design) * panel.weights[:, None]
        residuals, by_quantile = estimate.residuals(panel), []
        signs = np.sign(residuals) * (np.abs(residuals) > estimate.tolerance)
        for tau, u, sign in zip(self.loss.quantiles, residuals.T, signs.T, strict=True):
            J = (
                psi.T * error_density.epanechnikov(u, panel.weights, estimate.tolerance)
            ) @ panel.design
            if not np.linalg.cond(J) < 0.1 / tolerances.MACHINE:
                raise InferenceError(f"Too few rows lie near τ = {tau:g}. Use fit.bootstrap().")
            bread = panel.source.basis @ np.linalg.inv(J)
            by_quantile.append((psi * (tau - 0.5 + sign / 2)[:, None]) @ bread.T)
        return np.stack(by_quantile, axis=2)

    @property
    def first_stage(self) -> pd.DataFrame:
        """By endogenous term: the instruments' F, clustered by individual, and their partial R².

        With two such terms, each F is conditional on the other (Sanderson and Windmeijer 2016).
        """
        return FirstStage(self.panel, self.has_effects).strength()

    def robust_set(self, level: float = 0.95, *, cluster: str | None = None) -> pd.DataFrame:
        """A confidence set for one endogenous coefficient that holds with weak instruments.

        It has each a at which a rank-score test finds no effect of z on y - d a. It needs no fit,
        and so no solution.

        Parameters
        ----------
        level : float
            The confidence level.
        cluster : str, optional
            A column of clusters. The default is the individuals.

        Returns
        -------
        DataFrame
            The ``lower`` and ``upper`` end of each interval. A quantile may have several, an end
            may be infinite, and an empty set has NaN.
        """
        panel, size = self.panel, 1 - validation.level(level)
        if len(panel.source.endogenous) > 1:
            raise InferenceError("A robust set is found for one endogenous term, not for two.")
        clusters, *further = clusterings(panel, cluster)
        if further:
            raise InferenceError("A robust set takes one column of clusters.")
        stage, rows = FirstStage(panel, self.has_effects), []
        for tau in self.loss.quantiles:
            search = _Search(self, tau, stage)
            intervals = search.accepted(size, clusters) or [(np.nan, np.nan)]
            rows += [(stage.names[0], tau, *interval) for interval in intervals]
        frame = pd.DataFrame(rows, columns=["term", "quantile", "lower", "upper"])
        return frame.set_index(["term", "quantile"])

    def facts(self, panel: Panel, estimate: Estimate) -> dict[str, str]:
        """The instruments, and their strength."""
        return FirstStage(panel, self.has_effects).facts(self.sample.instrument_terms)

    def notes(self, panel: Panel, estimate: Estimate) -> list[str]:
        """Weak instruments, and what free effects do to a dynamic model."""
        lines = FirstStage(panel, self.has_effects).notes()
        if lines and len(panel.source.endogenous) == 1:
            lines.append(Advice("For a confidence set that holds even so, use .robust_set()."))
        if self.has_effects and (lags := self.sample.lagged_instruments):
            lines.append(
                f"With free effects, a lagged outcome ({listing(lags)}) is a valid instrument only "
                "in long panels: its bias, of order 1/T, can exceed that of no instrument."
            )
            lines.append(Advice("Use a lag of a strictly exogenous regressor."))
        return lines


class _Search:
    """The regressions of y - d a at one quantile, as a is varied."""

    def __init__(self, model: InstrumentalQR, tau: float, stage: FirstStage) -> None:
        self.tau, self.stage, self.projected = tau, stage, stage.projected()
        self.solve = partial(model.solve, loss=model.loss.at(tau))
        ordinary = self.solve(stage.panel)
        residuals = ordinary.residuals(stage.panel)
        self.scale = typical_size(residuals[np.abs(residuals) > ordinary.tolerance])
        self.start = ordinary.params[stage.endogenous_terms, 0]
        self.radius = SEARCH_RADIUS * self.scale / stage.rms(stage.partialled)
        self.unit = self.scale / stage.rms(stage.fitted)  # the γ that moves the fit by one error

    def purged(self, panel: Panel, a: Array) -> Panel:
        return panel.with_outcome(panel.y - self.stage.d @ a)

    def gamma(self, a: Array) -> Array:
        return self.solve(self.purged(self.projected, a)).params[self.stage.endogenous_terms, 0]

    def root(self) -> Array:
        return _root(self.gamma, self.start, self.radius, tolerances.SOLVER * self.unit)

    def solution(self) -> tuple[Array, Estimate]:
        """The a at which γ is zero, and the fit of y - d a on x alone."""
        with suppress(_NoRoot):
            a = self.root()
            without = self.solve(self.purged(self.stage.exogenous, a))
            with_p = self.solve(self.purged(self.projected, a))
            # γ can jump across zero. At a true zero, P lowers the loss by next to nothing.
            allowed = (
                0.01 * self.scale * self.projected.weights.mean()
                + tolerances.SOLVER * without.objective
            )
            if without.objective - with_p.objective <= allowed:
                return a, without
        remedy = " and model.robust_set()" if len(self.start) == 1 else ""
        raise SolverError(
            f"At τ = {self.tau:g}, no coefficient of {listing(self.stage.names)} "
            "was found that leaves the instruments without effect. They are too weak at that "
            f"quantile, or not valid. See model.first_stage{remedy}."
        )

    def accepted(self, size: float, clusters: Clusters) -> list[tuple[float, float]]:
        """The intervals of a in which z has no significant effect."""

        def accepts(a: float) -> bool:
            purged = self.purged(self.stage.exogenous, np.array([a]))
            return self.stage.pvalue(purged, self.solve(purged), clusters) > size

        centre = self.start
        with suppress(_NoRoot):
            centre = self.root()
        step = 4 * self.unit[0] / np.sqrt(len(self.projected.y))  # about two standard errors
        return first_stage.invert_test(accepts, centre[0], step, 2 * self.radius[0])


class _NoRoot(Exception):
    """The function keeps one sign within the radius of the search."""


def _root(
    function: Callable[[Array], Array], start: Array, radius: Array, precision: Array
) -> Array:
    """A zero within ``radius`` of ``start``, by Brent's method, which needs no derivative.

    With two unknowns, the second equation is solved anew for each trial value of the first.
    """

    @cache
    def completed(first: float) -> Array:
        if len(start) == 1:
            return np.array([first])
        rest = _root(lambda a: function(np.r_[first, a])[1:], start[1:], radius[1:], precision[1:])
        return np.r_[first, rest]

    @cache
    def first_equation(first: float) -> float:
        value = function(completed(first))[0]
        return 0.0 if abs(value) < precision[0] else value

    ends = _bracket(first_equation, start[0], radius[0])
    return completed(scipy.optimize.brentq(first_equation, *ends, xtol=precision[0], maxiter=500))


def _bracket(
    function: Callable[[float], float], start: float, radius: float
) -> tuple[float, float]:
    """Two points on either side of a zero, from doubling steps in both directions.

    The first step takes the function's value for the distance to its zero, as γ(a) roughly is.
    """
    distance = function(start)
    step, inner = 1.5 * distance, {1: start, -1: start}
    while True:
        step = np.clip(step, -radius, radius)
        for side in (1, -1):
            trial = start + side * step
            if function(trial) * np.sign(distance) <= 0:
                return inner[side], trial
            inner[side] = trial
        if abs(step) == radius:
            raise _NoRoot
        step *= 2
