"""Lamarche's (2010) rule: the λ that minimises the slopes' variance, by formula or bootstrap."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import special

from pqr_cvx.arrays import MAD_TO_SD, Array, typical_size
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import DataError
from pqr_cvx.fitting import robust_scale
from pqr_cvx.fitting.method import Method
from pqr_cvx.fitting.within import within_regression
from pqr_cvx.inference.bootstrap import Plan, resample
from pqr_cvx.inference.clusters import by_individual
from pqr_cvx.inference.error_density import normal_density
from pqr_cvx.inference.resampling import scheme_for
from pqr_cvx.least_squares import collinearity
from pqr_cvx.model.blocks import EFFECTS, effects
from pqr_cvx.model.penalties import L1
from pqr_cvx.model.program import Program
from pqr_cvx.tolerances import ROUNDING, TIE, TINY
from pqr_cvx.tuning.criteria import Curves, Rule
from pqr_cvx.tuning.warm_start import warm_started

LABEL = "Relative variance of the slopes"
LEAST_VARIANCE_RATIO = 0.01  # of the effects to the errors, whose estimate may be negative


def has_formula(program: Program) -> bool:
    """Whether this is Koenker's plain ℓ1 estimator, with a slope that varies within individuals."""
    if len(program.active) != 1 or program.constraints or not program.loss.estimates_quantiles:
        return False
    (penalty,), blocks = program.active, [(b.name, b.shared) for b in program.effect_blocks]
    plain_l1 = type(penalty) is L1 and penalty.weights is None  # the theory is for it alone
    on_shared_effects = blocks == [(EFFECTS, True)] and program.penalized == {EFFECTS}
    return plain_l1 and on_shared_effects and bool(_time_varying(program.panel).any())


def _time_varying(panel: Panel) -> Array:
    """By term: whether it would be identified beside free effects."""
    varying = np.arange(len(panel.terms)) > 0
    varying[collinearity.dependencies(panel, [effects(panel)]).dependent] = False
    return varying


class Variance:
    """The slopes' asymptotic variance under iid errors and row weights c, as a function of λ::

        (f W₁ + 2λ g B)⁻¹ (τ(1-τ) W₂ + λ² B) (f W₁ + 2λ g B)⁻¹

    W_k is Σ c^k x x' within individuals, and B is Σ x x' between them. f and g, the densities of
    the errors and the effects, are normal with robustly estimated scales. The median stands in for
    several quantiles.
    """

    def __init__(self, panel: Panel, quantiles: Array) -> None:
        self.tau = quantiles[0] if len(quantiles) == 1 else 0.5
        varying, c = _time_varying(panel), panel.original.weights
        counts = panel.sums(panel.counts) / panel.sizes  # of each individual, in a weighted draw
        error_sd, effect_sd = _variance_components(panel, varying, counts)
        self.f = normal_density(special.ndtri(self.tau)) / error_sd
        self.g = normal_density(0) / effect_sd

        X = panel.X[:, varying]
        X = X - np.average(X, axis=0, weights=panel.weights)
        X /= np.sqrt(np.average(X**2, axis=0, weights=panel.weights))
        within, means = panel.within(X), panel.means(X)
        self.W1 = within.T * (panel.counts * c) @ within
        self.W2 = within.T * (panel.counts * c**2) @ within
        self.B = means.T * counts @ means

    @classmethod
    def of(cls, program: Program) -> "Variance":
        """Cached, since the default grid and the rule both need it."""
        panel, quantiles = program.panel, program.loss.quantiles
        key = ("lamarche", *quantiles)
        if key not in panel.cache:
            panel.cache[key] = cls(panel, quantiles)
        return panel.cache[key]

    @property
    def best(self) -> float:
        """The λ of least variance. Without weights it is 2τ(1-τ) g / f."""
        unweighted = 2 * self.tau * (1 - self.tau) * self.g / self.f
        return float(unweighted * np.trace(self.W2) / np.trace(self.W1))

    def __call__(self, lams: Array) -> Array:
        """By λ and slope."""
        lam = lams[:, None, None]
        bread = np.linalg.inv(self.f * self.W1 + 2 * lam * self.g * self.B)
        meat = self.tau * (1 - self.tau) * self.W2 + lam**2 * self.B
        return np.diagonal(bread @ meat @ bread, axis1=1, axis2=2)


def _variance_components(panel: Panel, varying: Array, counts: Array) -> tuple[float, float]:
    """Robust standard deviations of the errors and the effects, from within least squares."""
    fit, c = within_regression(panel), panel.original.weights

    # In units of an error's variance: 1 / T and 1 - 1 / T, if there are no weights.
    leverage = c / panel.sums(c)[panel.entity]
    effect_noise = panel.sums(leverage**2)
    residual_variance = np.maximum(1 - 2 * leverage + effect_noise[panel.entity], ROUNDING)

    errors = fit.residuals(panel)[:, 0] / np.sqrt(residual_variance)
    informative = (panel.sizes > 1)[panel.entity]
    error_sd = MAD_TO_SD * typical_size(errors[informative], panel.counts[informative])

    # The estimated effects include those of the time-invariant terms Z, and their own noise.
    Z, root = panel.means(panel.X[:, ~varying]), np.sqrt(counts)
    Z /= np.abs(Z).max(axis=0).clip(TINY)
    alpha = fit.effects - Z @ np.linalg.lstsq(Z * root[:, None], fit.effects * root)[0]
    noise = error_sd**2 * np.average(effect_noise, weights=counts)
    variance = robust_scale.robust_sd(alpha, counts) ** 2 - noise
    return error_sd, float(np.sqrt(max(variance, LEAST_VARIANCE_RATIO * error_sd**2)))


class FormulaVariance(Rule):
    """The slopes' mean variance by ``Variance``, each relative to its value at λ = 0."""

    label = LABEL

    def __str__(self) -> str:
        return "Lamarche's formula"

    def __call__(
        self, candidates: Sequence[Method], panel: Panel, n_jobs: int | None, progress: bool
    ) -> Curves:
        programs = [method.program(panel) for method in candidates]
        variance = Variance.of(programs[0])
        lams = np.array([sum(part.lam for part in program.active) for program in programs])
        ratios = (variance(lams) / variance(np.zeros(1))).mean(axis=1)
        # With no variation between individuals the curve is flat, and the formula's λ should win.
        tie_break = 100 * TIE * np.abs(lams / variance.best - 1)
        return {"criterion": ratios + tie_break}


@dataclass(frozen=True)
class BootstrapVariance(Rule):
    """The slopes' mean bootstrap variance, each relative to that under the last candidate."""

    reps: int
    seed: int
    method: Method  # with every candidate's terms, all of which the resampling scheme must suit
    label = LABEL
    repeatable = False

    def __str__(self) -> str:
        return f"Lamarche's rule in {self.reps:,} bootstrap draws"

    def __call__(
        self, candidates: Sequence[Method], panel: Panel, n_jobs: int | None, progress: bool
    ) -> Curves:
        scheme = scheme_for(self.method, panel, by_individual(panel))
        plan = Plan(self.reps, self.seed, n_jobs, progress=progress)
        draws = resample(partial(_coefficients, candidates), scheme, plan)
        by_term = draws.variances.reshape(len(panel.terms), -1)
        variances = by_term[int(panel.source.intercept) :].reshape(-1, len(candidates))
        variances = variances[(variances > 0).all(axis=1)]
        if not len(variances):
            raise DataError(
                "No slope is identified, and varies between draws, under every candidate, so there "
                'is no variance to compare. Use by="cv".'
            )
        return {"criterion": (variances / variances[:, [-1]]).mean(axis=0)}


def _coefficients(candidates: Sequence[Method], panel: Panel) -> Array:
    """By term, quantile and candidate."""
    return np.stack([fit.reported for fit in warm_started(candidates, panel)], axis=-1)
