"""Two searches for groups of individuals who share an effect."""

import itertools
from dataclasses import dataclass, field, replace

import numpy as np

from pqr_cvx import parallel
from pqr_cvx.arrays import Array, median, typical_size
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import DataError
from pqr_cvx.fitting.convex import minimise as solve
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.inference.densities import bandwidth
from pqr_cvx.model.losses import Check as CheckLoss
from pqr_cvx.model.penalties import Fused
from pqr_cvx.model.program import Program


@dataclass(frozen=True, eq=False)
class Step:
    """One grouping, with its unpenalised refit."""

    groups: Array  # by individual, numbered from the lowest effect up
    refit: Estimate  # its effects are by individual
    lam: float = np.nan
    fused: Array | None = None  # the penalised effects that the groups were read off
    criterion: float = np.nan

    @property
    def count(self) -> int:
        return int(self.groups.max()) + 1


def refit(program: Program, groups: Array, solver: str) -> Step:
    """The unpenalised fit with one effect for each group."""
    groups = np.unique(groups, return_inverse=True)[1]
    fit = solve(replace(program, panel=program.panel.regroup(groups)), solver)
    level, params = median(fit.effects[groups, 0]), fit.params.copy()
    params[0] += level
    by_effect = np.argsort(np.argsort(fit.effects[:, 0], kind="stable"))
    return Step(by_effect[groups], replace(fit, params=params, effects=fit.effects[groups] - level))


def best_effects(panel: Panel, loss: CheckLoss, params: Array) -> tuple[Array, Array]:
    """Each individual's interval of optimal effects, given the coefficients."""
    K = len(loss.weights)
    values, owner = (panel.y[:, None] - panel.X @ params).ravel(), np.repeat(panel.entity, K)
    order = np.lexsort([values, owner])
    shares = np.outer(panel.weights / panel.sums(panel.weights)[panel.entity], loss.weights)
    # The optimum is a weighted quantile. Individual i's shares run from i to i + 1.
    reached = np.cumsum(shares.ravel()[order])
    target = np.arange(panel.n_entities) + loss.weights @ loss.quantiles
    low, high = (values[order[np.searchsorted(reached, target + slack)]] for slack in (-1e-7, 1e-7))
    return low, high


@dataclass(frozen=True, eq=False, repr=False)
class _Adaptive(Fused):
    """Gu and Volgushev's penalty, on first-step effects that are already in the panel's order."""

    start: Array = field(default_factory=lambda: np.zeros(0), kw_only=True)

    def first_step(self, panel: Panel) -> Array:
        return self.start

    def graph(self, panel: Panel) -> tuple[Array, Array, Array]:
        # No pair can be pulled apart harder than the whole loss pulls, so the cap changes no
        # optimum. It spares the solver coefficients that span fourteen orders of magnitude.
        i, j, v = super().graph(panel)
        return i, j, np.minimum(v, panel.weights.sum() * panel.n_entities / self.lam)


def fusion_path(
    program: Program, loss: CheckLoss, neighbours: int | None, lams: Array | None, solver: str
) -> list[Step]:
    """Gu and Volgushev's (2019) steps 1 to 4, in increasing order of λ."""
    panel, n = program.panel, program.panel.n_entities
    first = solve(program, solver)
    a = np.mean(best_effects(panel, loss, first.params), axis=0)
    first = replace(first, effects=a[:, None])
    cost, refits = _cost_of_a_group(panel, loss, first), dict[bytes, Step]()

    def step(lam: float) -> Step:
        penalty = _Adaptive(lam, neighbours=neighbours, adaptive=2, start=a)
        fused = solve(replace(program, penalty=penalty), solver).effects[:, 0] if lam else a
        groups = _equal(fused, first.tolerance)
        if (key := groups.tobytes()) not in refits:
            refits[key] = refit(program, groups, solver)
        found = refits[key]
        criterion = found.refit.objective + cost * found.count
        return replace(found, lam=lam, fused=fused - median(fused), criterion=criterion)

    if lams is not None:
        return [step(lam) for lam in np.sort(lams)]
    # λ has the units of y squared. Double it until one group is left, then halve it.
    steps = [step(typical_size(a - median(a)) ** 2 * panel.weights.sum() / n)]
    while steps[-1].count > 1:
        steps.append(step(2 * steps[-1].lam))
    distinct = _equal(a, first.tolerance).max()
    while steps[0].count < 0.7 * distinct and len(steps) < 40:
        steps.insert(0, step(steps[0].lam / (2 if steps[0].count < 16 else 8)))
    while len(steps) > 1 and steps[-2].count == 1:
        steps.pop()
    for _ in range(4):  # bisect wherever a grouping that could still win may be hiding
        best = min(s.criterion for s in steps)
        gaps = [
            np.sqrt(low.lam * high.lam)
            for low, high in itertools.pairwise(steps)
            if (low.groups != high.groups).any()
            and min(low.refit.objective, high.refit.objective) + cost * high.count < best + cost / 2
        ]
        steps = sorted(steps + [step(lam) for lam in gaps], key=lambda s: s.lam)
    return steps


def _equal(effects: Array, tolerance: float) -> Array:
    """Number the distinct effects, from the lowest up."""
    order, groups = np.argsort(effects), np.empty(len(effects), int)
    groups[order] = np.r_[0, np.cumsum(np.diff(effects[order]) > tolerance)]
    return groups


def _cost_of_a_group(panel: Panel, loss: CheckLoss, first: Estimate) -> float:
    """τ(1-τ) s n T^(1/4) / 10, with s the sparsity of the first step's residuals."""
    n, N, total = panel.n_entities, len(panel.y), 0.0
    for tau, w, r in zip(loss.quantiles, loss.weights, first.residuals(panel).T, strict=True):
        # Exactly fitted rows would make s zero, and groups free.
        free, h = r[np.abs(r) > first.tolerance], bandwidth(tau, N)
        if len(free):
            total += w * tau * (1 - tau) * np.ptp(np.quantile(free, [tau - h, tau + h])) / (2 * h)
    return max(total, first.tolerance) * n * (N / n) ** 0.25 / 10 * panel.weights.mean()


def alternate(
    program: Program, loss: CheckLoss, count: int, starts: int, seed: int, solver: str
) -> Step:
    """Bonhomme and Manresa's (2015) alternation, under the check loss, from several starts."""
    panel = program.panel
    if count > panel.n_entities:
        raise DataError(f"n_groups={count} exceeds the {panel.n_entities} individuals.")
    first = solve(program, solver)
    a = np.sort(np.mean(best_effects(panel, loss, first.params), axis=0))
    visited: dict[bytes, Step] = {}
    for start in range(starts):
        even = ((np.arange(count) + 0.5) * len(a) / count).astype(int)
        picks = parallel.generator(seed, start).choice(len(a), count, replace=False)
        params, centres = first.params, np.sort(a[picks if start else even])
        while (key := (groups := _assign(panel, loss, params, centres)).tobytes()) not in visited:
            found = visited[key] = refit(program, groups, solver)
            params, centres = found.refit.params, np.empty(count)
            centres[found.groups] = found.refit.effects[:, 0]
    return min(visited.values(), key=lambda s: float(f"{s.refit.objective:.8g}"))


def _assign(panel: Panel, loss: CheckLoss, params: Array, centres: Array) -> Array:
    """Each individual's best group. An empty group takes whoever is worst served."""
    residuals = panel.y[:, None] - panel.X @ params
    costs = np.column_stack(
        [
            panel.sums(panel.weights * (loss.pointwise(residuals - c) @ loss.weights))
            for c in centres
        ]
    )
    # The first group within rounding of the best, so that ties do not hang on the solver's noise.
    groups = (costs <= costs.min(axis=1, keepdims=True) * (1 + 1e-7)).argmax(axis=1)
    for empty in np.setdiff1d(np.arange(len(centres)), groups):
        spare = np.bincount(groups, minlength=len(centres))[groups] > 1
        groups[np.where(spare, costs.min(axis=1), -1).argmax()] = empty
    return groups
