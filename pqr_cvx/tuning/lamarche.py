"""Lamarche's (2010) rule, the least variance of the slopes: by formula, or by the bootstrap."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import special

from pqr_cvx.arrays import MAD_TO_SD, Array, typical_size
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import DataError
from pqr_cvx.fitting import scales
from pqr_cvx.fitting.method import Method
from pqr_cvx.fitting.within import within_regression
from pqr_cvx.inference.bootstrap import Plan, resample
from pqr_cvx.inference.clusters import individuals
from pqr_cvx.inference.sparsity import normal_density
from pqr_cvx.inference.suitability import scheme_for
from pqr_cvx.least_squares import collinearity
from pqr_cvx.model.blocks import EFFECTS, effects
from pqr_cvx.model.losses import Loss
from pqr_cvx.model.penalties import L1
from pqr_cvx.model.program import Program
from pqr_cvx.tuning.chains import chain
from pqr_cvx.tuning.criteria import Curves, Rule

LABEL = "Relative variance of the slopes"


def has_formula(program: Program) -> bool:
    """Whether this is Koenker's plain ℓ1 estimator, with a slope that varies within individuals."""
    part, *others = program.active
    plain = not others and type(part) is L1 and part.weights is None and not program.constraints
    one_block = [(block.name, block.shared) for block in program.effect_blocks] == [(EFFECTS, True)]
    return bool(
        plain
        and one_block
        and program.penalized == {EFFECTS}
        and program.loss.estimates_quantiles
        and len(_absorbed(program.panel)) < len(program.panel.terms)
    )


def _absorbed(panel: Panel) -> Array:
    """The intercept, and the terms that free effects would absorb."""
    return np.union1d([0], collinearity.relations(panel, [effects(panel)]).dependent).astype(int)


class Variance:
    """The slopes' variance under iid errors and row weights c, as a function of λ::

        (f W₁ + 2λ g B)⁻¹ (τ(1-τ) W₂ + λ² B) (f W₁ + 2λ g B)⁻¹

    W_k is Σ c^k x x' within individuals, and B is Σ x x' between them. f and g, the densities of
    the errors and the effects, are normal with robustly estimated scales.
    """

    def __init__(self, panel: Panel, loss: Loss) -> None:
        tau = loss.quantiles[0] if len(loss.quantiles) == 1 else 0.5
        absorbed, c, copies = _absorbed(panel), (panel.base or panel).weights, panel.copies
        each = panel.sums(copies) / panel.sizes
        sigma_u, sigma_alpha = _deviations(panel, absorbed, each)
        self.f = normal_density(special.ndtri(tau)) / sigma_u
        self.g = normal_density(0) / sigma_alpha
        X = np.delete(panel.X, absorbed, axis=1)
        X = X - np.average(X, axis=0, weights=panel.weights)
        X /= np.sqrt(np.average(X**2, axis=0, weights=panel.weights))
        within, means = panel.within(X), panel.means(X)
        self.slope = within.T * (copies * c) @ within
        self.noise = tau * (1 - tau) * within.T * (copies * c**2) @ within
        self.between = means.T * each @ means

    @property
    def best(self) -> float:
        """The λ of least variance. Without weights it is 2τ(1-τ) g / f."""
        return float(2 * self.g / self.f * np.trace(self.noise) / np.trace(self.slope))

    def __call__(self, lams: Array) -> Array:
        """By λ and slope."""
        lam = lams[:, None, None]
        bread = np.linalg.inv(self.f * self.slope + 2 * lam * self.g * self.between)
        return np.diagonal(bread @ (self.noise + lam**2 * self.between) @ bread, axis1=1, axis2=2)


def variance_of(panel: Panel, loss: Loss) -> Variance:
    """The one that the default grid and the rule share."""
    key = ("lamarche", *loss.labels)
    if key not in panel.memo:
        panel.memo[key] = Variance(panel, loss)
    return panel.memo[key]


def _deviations(panel: Panel, absorbed: Array, each: Array) -> tuple[float, float]:
    """Those of the errors, and of the effects net of their noise. ``each`` counts individuals."""
    fit, c = within_regression(panel), (panel.base or panel).weights
    a, residuals = fit.effects, fit.residuals(panel)[:, 0]
    share = c / (panel.base or panel).sums(c)[panel.entity]
    noise = panel.sums(share**2)  # an effect's variance over an error's: 1 / T without weights
    repeated = (panel.sizes > 1)[panel.entity]
    left = np.maximum(1 - 2 * share + noise[panel.entity], 1e-12)  # and a residual's
    errors = (residuals / np.sqrt(left))[repeated]
    sigma_u = MAD_TO_SD * typical_size(errors, panel.copies[repeated])
    Z, root = panel.means(panel.X[:, absorbed]), np.sqrt(each)
    Z /= np.abs(Z).max(axis=0).clip(1e-300)
    a = a - Z @ np.linalg.lstsq(Z * root[:, None], a * root)[0]  # less what those terms explain
    variance = scales.deviation(a, each) ** 2 - sigma_u**2 * np.average(noise, weights=each)
    return sigma_u, float(np.sqrt(max(variance, sigma_u**2 / 100)))


class FormulaVariance(Rule):
    """The slopes' mean variance by ``Variance``, each relative to its value at λ = 0."""

    label = LABEL

    def __str__(self) -> str:
        return "Lamarche's formula"

    def __call__(
        self, candidates: Sequence[Method], panel: Panel, n_jobs: int | None, progress: bool
    ) -> Curves:
        variance = variance_of(panel, candidates[0].loss)
        lams = np.array(
            [sum(p.lam for p in m.penalty.parts) if m.penalty else 0 for m in candidates]
        )
        ratios = (variance(lams) / variance(np.zeros(1))).mean(axis=1)
        # With no variation between individuals the curve is flat, and the formula's λ should win.
        return {"criterion": ratios + 1e-5 * np.abs(lams / variance.best - 1)}


@dataclass(frozen=True)
class BootstrapVariance(Rule):
    """The slopes' mean bootstrap variance, each relative to that of the last candidate."""

    reps: int
    seed: int
    whole: Method  # with every candidate's terms, which the resampling must suit
    label = LABEL
    repeatable = False

    def __str__(self) -> str:
        return f"Lamarche's rule in {self.reps:,} bootstrap draws"

    def __call__(
        self, candidates: Sequence[Method], panel: Panel, n_jobs: int | None, progress: bool
    ) -> Curves:
        scheme = scheme_for(self.whole, panel, individuals(panel))
        plan = Plan(self.reps, self.seed, n_jobs, progress=progress)
        draws = resample(partial(_stacked, candidates), scheme, plan)
        by_term = draws.variances.reshape(len(panel.terms), -1)
        variances = by_term[int(panel.source.intercept) :].reshape(-1, len(candidates))
        variances = variances[(variances > 0).all(axis=1)]
        if not len(variances):
            raise DataError(
                "No slope is identified, and varies between draws, under every candidate, so there "
                'is no variance to compare. Use by="cv".'
            )
        return {"criterion": (variances / variances[:, [-1]]).mean(axis=0)}


def _stacked(candidates: Sequence[Method], panel: Panel) -> Array:
    return np.stack([estimate.reported for estimate in chain(candidates, panel)], axis=-1)
