"""Criteria for λ. Each returns columns with one value per λ; the least "criterion" wins."""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy import special

from pqr_cvx import parallel
from pqr_cvx.arrays import Array, median, typical_size
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import DataError
from pqr_cvx.fitting.within import within_regression
from pqr_cvx.inference.bootstrap import Plan, resample
from pqr_cvx.inference.clusters import individuals
from pqr_cvx.inference.densities import normal_density
from pqr_cvx.inference.schemes import Pairs
from pqr_cvx.inference.suitability import require_resamplable
from pqr_cvx.model.losses import Check as CheckLoss
from pqr_cvx.model.penalties import L1
from pqr_cvx.model.program import Program
from pqr_cvx.tuning.grid import solve_at

Columns = dict[str, Array]
WILD = 100  # typical errors. Uncapped, one miscoded outcome would flatten the BIC's log(loss)


def bic(program: Program, lams: Array, solver: str, seed: int, n_jobs: int | None) -> Columns:
    """log(loss / N) + df log(N) / 2N, with df the divergence of the fitted values in y.

    At a unique optimum that divergence is the number of exactly fitted rows, whatever the penalty:
    their fitted values follow y one for one, and no others follow their own y at all. A small
    seeded perturbation of y and the weights makes the optimum unique, so every solver agrees.
    """
    panel, rng, N = program.panel, np.random.default_rng(seed), len(program.panel.y)
    pilot = solve_at(program, solver, 0.0)
    errors = pilot.residuals(panel)
    # The errors set the scale. That of y would do harm where the model explains nearly all of it.
    size = typical_size(errors[np.abs(errors) > pilot.tolerance])
    jittered = replace(
        panel,
        y=panel.y + 2e-3 * size * rng.standard_normal(N),
        weights=panel.weights * rng.uniform(0.995, 1.005, N),
    )
    task = partial(solve_at, replace(program, panel=jittered), solver)
    loss, df = np.empty(len(lams)), np.empty(len(lams))
    for k, fit in enumerate(parallel.run(task, lams.tolist(), n_jobs, "BIC")):
        residuals = fit.residuals(jittered)
        loss[k] = program.loss.value(residuals.clip(-WILD * size, WILD * size), panel.weights)
        df[k] = (np.abs(residuals) < min(3 * fit.tolerance, 2e-5 * size)).sum()
    value = np.log(np.maximum(loss, 1e-300) / N) + df * np.log(N) / (2 * N)
    return {"criterion": np.where(df < N, value, np.inf), "loss": loss, "df": df}


def cross_validation(
    program: Program, lams: Array, solver: str, seed: int, n_jobs: int | None, folds: int
) -> Columns:
    """The mean loss on held-out periods. Every individual stays in every training set."""
    panel, rng, N = program.panel, np.random.default_rng(seed), len(program.panel.y)
    fold = np.empty(N, int)
    fold[np.lexsort([rng.random(N), panel.entity])] = np.arange(N) % folds
    if program.effects != "none":
        fold[panel.sizes[panel.entity] == 1] = -1
    if fold.max() < 0:
        raise DataError("Cross-validation needs individuals who are seen more than once.")
    tasks = [fold == k for k in range(folds) if (fold == k).any()]
    task = partial(_held_out_loss, program, lams, solver)
    total = np.sum(list(parallel.run(task, tasks, n_jobs, "cross-validation")), axis=0)
    return {"criterion": total / panel.weights[fold >= 0].sum()}


def _held_out_loss(program: Program, lams: Array, solver: str, held: Array) -> list[float]:
    panel = program.panel
    training = replace(program, panel=panel.keep(~held))
    fits = (solve_at(training, solver, lam) for lam in lams)
    return [program.loss.value(fit.residuals(panel)[held], panel.weights[held]) for fit in fits]


def has_plug_in(program: Program) -> bool:
    """Whether this is the plain ℓ1 estimator that Lamarche's formula describes."""
    part, panel = program.active[0], program.panel
    plain = len(program.active) == 1 and type(part) is L1 and part.weights is None
    return bool(
        plain
        and part.on == "effects"
        and program.effects == "shared"
        and not program.constraints
        and np.ptp(panel.weights) == 0
        and len(panel.absorbed[0]) < len(panel.terms) - 1
    )


def lamarche(program: Program, loss: CheckLoss, lams: Array | None) -> tuple[Array, Columns]:
    """Lamarche's (2010) variance, relative to λ = 0, with iid errors. Least at 2τ(1-τ) g(0) / f.

    f and g, the densities of the errors and the effects, are normal with robustly estimated scales.
    """
    panel = program.panel
    tau = loss.quantiles[0] if len(loss.quantiles) == 1 else 0.5
    sigma_u, sigma_alpha = _scales(panel)
    f, g = normal_density(special.ndtri(tau)) / sigma_u, normal_density(0.0) / sigma_alpha
    unit = program.active[0].lam / panel.weights[0]
    best = 2 * tau * (1 - tau) * g / f / unit
    if lams is None:
        lams = np.r_[0, np.geomspace(1 / 8, 8, 25) * best]
    X = np.delete(panel.X, [0, *panel.absorbed[0]], axis=1)
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    within, between = (M.T @ M for M in (panel.within(X), panel.means(X)))

    def variances(lam: float) -> Array:  # λ on rqpd's scale, as in the source
        bread = np.linalg.inv(f * within + lam * g * between)
        return np.diag(bread @ (tau * (1 - tau) * within + lam**2 * between / 4) @ bread)

    ratios = np.array([(variances(2 * unit * lam) / variances(0)).mean() for lam in lams])
    # With no variation between individuals the curve is flat, and the formula's λ should still win.
    away = np.abs(lams / best - 1)
    return lams, {"criterion": ratios + 1e-12 * away}


def _scales(panel: Panel) -> tuple[float, float]:
    """Robust standard deviations of the errors, and of the effects net of their noise."""
    effects, residuals = within_regression(panel)
    T = panel.sizes[panel.entity]
    sigma_u = 1.4826 * typical_size(residuals[T > 1] / np.sqrt(1 - 1 / T[T > 1]))
    if len(panel.absorbed[0]):  # what time-invariant regressors explain is no part of the effects
        Z = panel.means(panel.design[:, [0, *panel.absorbed[0]]])
        effects = effects - Z @ np.linalg.lstsq(Z, effects)[0]
    spread = 1.4826 * typical_size(effects - median(effects))
    variance = spread**2 - sigma_u**2 * np.mean(1 / panel.sizes)
    return sigma_u, float(np.sqrt(max(variance, sigma_u**2 / 100)))


def bootstrap_variance(
    program: Program, lams: Array, solver: str, seed: int, n_jobs: int | None, reps: int
) -> Columns:
    """The slopes' mean bootstrap variance, each relative to its value at the least λ."""
    require_resamplable(program)
    scheme = Pairs(program.panel, individuals(program.panel))
    draws = resample(partial(_along, program, lams, solver), scheme, Plan(reps, seed, n_jobs))
    by_term = draws.variances.reshape(len(program.panel.terms), -1)
    variances = by_term[int(program.panel.source.intercept) :].reshape(-1, len(lams))
    variances = variances[(variances > 0).all(axis=1)]
    if not len(variances):
        raise DataError("No slope is identified at every λ, so there is no variance to compare.")
    return {"criterion": (variances / variances[:, [lams.argmin()]]).mean(axis=0)}


def _along(program: Program, lams: Array, solver: str, panel: Panel) -> Array:
    drawn = replace(program, panel=panel)
    return np.stack([solve_at(drawn, solver, lam).reported for lam in lams], axis=-1)
