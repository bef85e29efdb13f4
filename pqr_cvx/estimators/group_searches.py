"""Two searches for groups: along a fusion path, and by alternation."""

import itertools
from dataclasses import replace

import numpy as np

from pqr_cvx import parallel
from pqr_cvx.arrays import Array, distinct_ranks, typical_size, weighted_median
from pqr_cvx.errors import DataError
from pqr_cvx.estimators.grouping import Grouping, Step, least
from pqr_cvx.fitting.convex import minimise
from pqr_cvx.inference.sparsity import bandwidth
from pqr_cvx.model.penalties.fused import Fused, OnGraph


class _Fusion:
    """Gu and Volgushev's (2019) steps 1 to 4, at any λ."""

    def __init__(self, model: Grouping, neighbours: int | None) -> None:
        self.model, self.latest = model, model.free
        self.a = model.free.blocks[model.on]
        adaptive, levels = Fused(neighbours=neighbours, adaptive=2, on=model.on), model.block.levels
        adaptive.check_size(levels, 1)
        self.graph = adaptive.graph(levels, self.a, model.copies)
        self.price = _price_of_a_group(model)

    def step(self, lam: float) -> Step:
        fused = self._fused(lam) if lam else self.a
        found = self.model.refit(self.equal(fused))
        criterion = found.refit.objective + self.price * found.count
        centred = fused - weighted_median(fused, self.model.copies)
        return replace(found, lam=lam, fused=centred, criterion=criterion)

    def _fused(self, lam: float) -> Array:
        model = self.model
        # No pair can be pulled apart harder than the whole loss pulls, so the cap changes no
        # optimum. It spares the solver coefficients that span fourteen orders of magnitude.
        cap = model.program.panel.weights @ np.abs(model.z) * len(self.a) / lam
        graph = self.graph._replace(v=np.minimum(self.graph.v, cap))
        program = replace(model.program, penalty=OnGraph(lam, on=model.on, graph=graph))
        self.latest = minimise(program, model.solver, self.latest, model.centred)
        return self.latest.blocks[model.on]

    def equal(self, values: Array) -> Array:
        """Number the distinct values, from the lowest up."""
        return distinct_ranks(values, self.model.free.tolerance / self.model.reach)


def fusion_path(model: Grouping, neighbours: int | None, lams: Array | None) -> list[Step]:
    """The groupings along λ, in increasing order of it."""
    fusion, copies = _Fusion(model, neighbours), model.copies
    if lams is not None:
        return [fusion.step(lam) for lam in np.sort(lams)]
    # λ has the units of a value squared. Double it until one group is left, then halve it.
    size = typical_size(fusion.a - weighted_median(fusion.a, copies), copies)
    steps = [fusion.step(size**2 * model.reach * model.program.panel.weights.sum() / copies.sum())]
    while steps[-1].count > 1:
        steps.append(fusion.step(2 * steps[-1].lam))
    distinct = fusion.equal(fusion.a[copies > 0]).max()
    while steps[0].count < 0.7 * distinct and len(steps) < 40:
        steps.insert(0, fusion.step(steps[0].lam / (2 if steps[0].count < 16 else 8)))
    while len(steps) > 1 and steps[-2].count == 1:
        steps.pop()
    for _ in range(4):  # bisect wherever a grouping that could still win may be hiding
        to_beat = min(s.criterion for s in steps) + fusion.price / 2
        gaps = [
            np.sqrt(low.lam * high.lam)
            for low, high in itertools.pairwise(steps)
            if (low.groups != high.groups).any()
            and min(low.refit.objective, high.refit.objective) + fusion.price * high.count < to_beat
        ]
        steps = sorted(steps + [fusion.step(lam) for lam in gaps], key=lambda s: s.lam)
    return steps


def _price_of_a_group(model: Grouping) -> float:
    """τ(1-τ) s n T^(1/4) / 10, with s the sparsity of the free fit's residuals."""
    panel, loss, free = model.program.panel, model.program.loss, model.free
    copies = panel.copies * (panel.weights > 0) * (model.copies > 0)[model.block.design.codes]
    n, N, total = model.copies.sum(), copies.sum(), 0.0
    for tau, w, r in zip(loss.quantiles, loss.weights, free.residuals(panel).T, strict=True):
        # Exactly fitted rows would make s zero, and groups free.
        counted, h = (np.abs(r) > free.tolerance) & (copies > 0), bandwidth(tau, round(N))
        if counted.any():
            ends = _interpolated(r[counted], copies[counted], [tau - h, tau + h])
            total += w * tau * (1 - tau) * np.ptp(ends) / (2 * h)
    weight = np.average((panel.base or panel).weights, weights=copies)
    return max(total, free.tolerance) * n * (N / n) ** 0.25 / 10 * weight


def _interpolated(values: Array, copies: Array, taus: list[float]) -> Array:
    """Sample quantiles that move smoothly with τ. With single copies they are NumPy's default."""
    order = np.argsort(values)
    places = np.cumsum(copies[order]) - copies[order] / 2
    return np.interp(taus, (places - places[0]) / (np.ptp(places) or 1), values[order])


def alternate(model: Grouping, count: int, starts: int, seed: int) -> Step:
    """Bonhomme and Manresa's (2015) alternation, under the check loss, from several starts."""
    a = np.sort(model.free.blocks[model.on][model.copies > 0])
    if count > len(a):
        levels = "individuals" if model.block.factor is None else f"levels of {model.on}"
        raise DataError(f"n_groups={count} exceeds the {len(a)} {levels} that can be grouped.")
    visited: dict[bytes, Step] = {}
    for start in range(starts):
        even = ((np.arange(count) + 0.5) * len(a) / count).astype(int)
        picks = parallel.generator(seed, start).choice(len(a), count, replace=False)
        fit, centres = model.free, np.sort(a[picks if start else even])
        while True:
            groups = _assign(model.costs(model.program, fit, centres), model.copies > 0)
            if groups.tobytes() in visited:
                break
            found = visited[groups.tobytes()] = model.refit(groups)
            fit, centres = found.refit, model.centres(found)
    return min(visited.values(), key=lambda s: float(f"{s.refit.objective:.8g}"))


def _assign(costs: Array, known: Array) -> Array:
    """Each known level's best group. An empty group takes whoever is worst served."""
    groups, count = least(costs) * known, costs.shape[1]
    for empty in np.flatnonzero(np.bincount(groups[known], minlength=count) == 0):
        spare = known & (np.bincount(groups[known], minlength=count)[groups] > 1)
        groups[np.where(spare, costs.min(axis=1), -1).argmax()] = empty
    return groups
