"""Two searches for latent groups among a block's levels.

``fusion_path`` is the convex relaxation of Gu and Volgushev (2019). ``alternate`` is the k-means
iteration of Bonhomme and Manresa (2015), under the check loss.
"""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pqr_cvx import parallel, tolerances
from pqr_cvx.arrays import (
    Array,
    distinct_ranks,
    lies_within,
    renumbered,
    typical_size,
    weighted_median,
)
from pqr_cvx.errors import DataError
from pqr_cvx.fitting.convex import minimise
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.fitting.method import Specification
from pqr_cvx.fitting.tie_breaking import midpoints
from pqr_cvx.identification.normalise import centre_blocks
from pqr_cvx.identification.singletons import Singletons
from pqr_cvx.inference.error_density import bandwidth
from pqr_cvx.model.blocks import EFFECTS, PARAMS
from pqr_cvx.model.penalties.fused import Fused, OnGraph
from pqr_cvx.model.program import Program

FINEST = 0.7  # the path goes down until its groups number this share of the distinct free values
MOST_LAMS = 40  # on the path, before bisection
BISECTIONS = 4


@dataclass(frozen=True, eq=False)
class Partition:
    """An assignment of levels to groups, with its unpenalized refit."""

    groups: Array  # by level, numbered from the lowest value up
    refit: Estimate  # with a value for each level
    lam: float = np.nan
    fused: Array | None = None  # the penalized values from which the groups were read
    criterion: float = np.nan

    @property
    def n_groups(self) -> int:
        return int(self.groups.max()) + 1


class Grouping:
    """A program in which the levels of the block ``on`` are to share a few values.

    Singletons take no part in a search for groups of effects: one row would choose its group and
    then fit it.
    """

    def __init__(self, program: Program, spec: Specification, on: str) -> None:
        self.full_program, self.spec, self.on = program, spec, on
        self.program = Singletons.of_individuals(program).informative if on == EFFECTS else program
        self.block = block = self.program.block(on)
        self.z, panel = block.design.entries, self.program.panel  # z multiplies each row's level
        self.z_scale = typical_size(self.z, panel.weights)
        self._refits: dict[bytes, Partition] = {}

        # Where each individual lies in one level, its effect absorbs z's mean within it.
        self._nests_individuals = on != EFFECTS and lies_within(panel.entity, block.design.codes)
        identified = block.sums_of_squares > 0
        if self._nests_individuals:
            variation = block.sums(panel.weights * panel.within(self.z))
            identified = variation > tolerances.ROUNDING * block.sums_of_squares
        # How many times each level counts: zero if it is not identified, or not drawn.
        self.counts = identified * (1.0 if block.multipliers is None else block.multipliers)

    def solve(self, program: Program, start: Estimate | None) -> Estimate:
        return minimise(program, self.spec.solver, start, self.spec.centred)

    @cached_property
    def free(self) -> Estimate:
        """The fit with a value for each level, at the midpoint of any optimal interval."""
        fit = self.solve(self.program, self.spec.start)
        residuals = fit.residuals(self.program.panel)
        a = midpoints(self.block, self.program.loss, fit.blocks[self.on], residuals)
        return replace(fit, blocks={**fit.blocks, self.on: a})

    def refit(self, groups: Array) -> Partition:
        """The unpenalized fit with a value for each group. Unidentified levels join the largest."""
        identified = self.counts > 0
        numbers, _ = renumbered(groups[identified])
        groups = np.full(len(groups), np.bincount(numbers).argmax())
        groups[identified] = numbers
        if (key := groups.tobytes()) not in self._refits:
            latest = next(reversed(self._refits.values())).refit if self._refits else self.free
            self._refits[key] = self._by_level(self.solve(self._merged(groups), latest), groups)
        return self._refits[key]

    def _merged(self, groups: Array) -> Program:
        """The program in which the block's levels are the groups."""
        panel, factor = self.program.panel, self.block.factor
        if factor is None:
            panel = panel.merged(groups)
        else:
            merged = replace(factor, codes=groups[factor.codes], origin=np.arange(groups.max() + 1))
            panel = panel.with_factors(tuple(merged if f is factor else f for f in panel.factors))
        # Later blocks are normalised to the least norm. So with this one last, groups that no other
        # block connects get values that are close together.
        blocks = sorted(self.program.on(panel).blocks, key=lambda block: block.name == self.on)
        return replace(self.program, blocks=blocks)

    def _by_level(self, fit: Estimate, groups: Array) -> Partition:
        """A fit of ``_merged(groups)``, with each group's value given to its levels."""
        found = {PARAMS: fit.params, **fit.blocks, self.on: fit.blocks[self.on][groups]}
        values = {block.name: found[block.name] for block in self.program.blocks}
        values = centre_blocks(self.program, values, [self.on])
        ranks = fit.blocks[self.on].argsort(kind="stable").argsort()
        return Partition(ranks[groups], replace(fit, params=values.pop(PARAMS), blocks=values))

    def losses(self, program: Program, fit: Estimate, centres: Array) -> Array:
        """By level and centre: the level's loss at that value, given the rest of the fit."""
        panel, block, loss = program.panel, program.block(self.on), program.loss
        partial_residuals, columns = fit.residuals(panel) + block.fitted(fit.blocks[self.on]), []
        for centre in centres:
            residuals = partial_residuals - centre * self.z[:, None]
            if self._nests_individuals:  # a line with another slope needs another intercept
                effects = program.block(EFFECTS)
                shifts = midpoints(effects, loss, np.zeros(fit.effects.shape), residuals)
                residuals = residuals - effects.fitted(shifts)
            columns.append(block.totals(panel.weights * (loss.pointwise(residuals) @ loss.weights)))
        return np.column_stack(columns)

    def centres(self, partition: Partition) -> Array:
        """Each group's value."""
        centres = np.empty(partition.n_groups)
        centres[partition.groups] = partition.refit.blocks[self.on]
        return centres

    def with_singletons(self, partition: Partition) -> Partition:
        """The partition in which each singleton has joined the group that fits its row best."""
        if self.program is self.full_program:
            return partition
        centres, refit = self.centres(partition), partition.refit
        best = _argmin(self.losses(self.full_program, refit, centres))
        groups = np.where(self.block.sums_of_squares > 0, partition.groups, best)
        refit = replace(refit, blocks={**refit.blocks, self.on: centres[groups]})
        return replace(partition, groups=groups, refit=refit)


def _argmin(losses: Array) -> Array:
    """Each row's first column that ties with its minimum, so that rounding decides nothing."""
    return (losses <= losses.min(axis=1, keepdims=True) * (1 + tolerances.TIE)).argmax(axis=1)


# Gu and Volgushev's fusion path


class _Fusion:
    """Their four steps, at any λ."""

    def __init__(self, model: Grouping, neighbours: int | None) -> None:
        self.model, self.warm_start = model, model.free
        self.a = model.free.blocks[model.on]  # step 1
        penalty = Fused(neighbours=neighbours, adaptive=2, on=model.on)
        penalty.check_size(model.block.levels, 1)
        self.graph = penalty.graph(model.block.levels, self.a, model.counts)
        self.cost_of_a_group = _cost_of_a_group(model)

    def at(self, lam: float) -> Partition:
        fused = self._fused(lam) if lam else self.a  # step 2
        found = self.model.refit(self.distinct(fused))  # step 3
        criterion = found.refit.objective + self.cost_of_a_group * found.n_groups  # step 4
        centred = fused - weighted_median(fused, self.model.counts)
        return replace(found, lam=lam, fused=centred, criterion=criterion)

    def _fused(self, lam: float) -> Array:
        model = self.model
        # A pair's weight beyond the bound on the loss's subgradient changes no optimum. Capping it
        # there spares the solver weights that span fourteen orders of magnitude.
        cap = model.program.panel.weights @ np.abs(model.z) * len(self.a) / lam
        graph = self.graph._replace(v=np.minimum(self.graph.v, cap))
        program = replace(model.program, penalty=OnGraph(lam, on=model.on, graph=graph))
        self.warm_start = model.solve(program, self.warm_start)
        return self.warm_start.blocks[model.on]

    def distinct(self, values: Array) -> Array:
        """Number the distinct values, from the lowest up."""
        return distinct_ranks(values, self.model.free.tolerance / self.model.z_scale)


def fusion_path(model: Grouping, neighbours: int | None, lams: Array | None) -> list[Partition]:
    """The partitions in increasing order of λ. The automatic grid is ours."""
    fusion, counts = _Fusion(model, neighbours), model.counts
    if lams is not None:
        return [fusion.at(lam) for lam in np.sort(lams)]

    # λ has the units of a value squared. Double it until one group is left, then go down.
    spread = typical_size(fusion.a - weighted_median(fusion.a, counts), counts)
    path = [fusion.at(spread**2 * model.z_scale * model.program.panel.weights.sum() / counts.sum())]
    while path[-1].n_groups > 1:
        path.append(fusion.at(2 * path[-1].lam))
    enough = FINEST * fusion.distinct(fusion.a[counts > 0]).max()
    while path[0].n_groups < enough and len(path) < MOST_LAMS:
        path.insert(0, fusion.at(path[0].lam / (2 if path[0].n_groups < 16 else 8)))
    while len(path) > 1 and path[-2].n_groups == 1:
        path.pop()

    # Bisect each interval of λ in which a partition could have the least criterion.
    cost = fusion.cost_of_a_group
    for _ in range(BISECTIONS):
        to_beat = min(partition.criterion for partition in path) + cost / 2
        lams_between = [
            np.sqrt(low.lam * high.lam)
            for low, high in itertools.pairwise(path)
            if (low.groups != high.groups).any()
            and min(low.refit.objective, high.refit.objective) + cost * high.n_groups < to_beat
        ]
        path = sorted([*path, *map(fusion.at, lams_between)], key=lambda partition: partition.lam)
    return path


def _cost_of_a_group(model: Grouping) -> float:
    """The criterion's τ(1-τ) s n T^(1/4) / 10, with s the sparsity of the free fit's residuals."""
    panel, loss, free = model.program.panel, model.program.loss, model.free
    counts = panel.counts * (panel.weights > 0) * (model.counts > 0)[model.block.design.codes]
    n, N, total = model.counts.sum(), counts.sum(), 0.0
    for tau, w, r in zip(loss.quantiles, loss.weights, free.residuals(panel).T, strict=True):
        # The rows that are fitted exactly are left out, since they would make s zero.
        used, h = (np.abs(r) > free.tolerance) & (counts > 0), bandwidth(tau, round(N))
        if used.any():
            low, high = _interpolated_quantiles(r[used], counts[used], [tau - h, tau + h])
            total += w * tau * (1 - tau) * (high - low) / (2 * h)
    row_weight = np.average(panel.original.weights, weights=counts)
    return max(total, free.tolerance) * n * (N / n) ** 0.25 / 10 * row_weight


def _interpolated_quantiles(values: Array, counts: Array, taus: list[float]) -> Array:
    """Weighted quantiles that are continuous in τ. With unit counts they are NumPy's default."""
    order = np.argsort(values)
    ranks = np.cumsum(counts[order]) - counts[order] / 2
    return np.interp(taus, (ranks - ranks[0]) / (np.ptp(ranks) or 1), values[order])


# Bonhomme and Manresa's alternation


def alternate(model: Grouping, n_groups: int, starts: int, seed: int) -> Partition:
    """Assign and refit in turn until a partition recurs, and keep the best of several starts.

    The first start has evenly spaced quantiles of the free values as centres. The rest are random.
    """
    identified = model.counts > 0
    a = np.sort(model.free.blocks[model.on][identified])
    if n_groups > len(a):
        levels = "individuals" if model.block.factor is None else f"levels of {model.on}"
        raise DataError(f"n_groups={n_groups} exceeds the {len(a)} {levels} that can be grouped.")
    evenly_spaced = ((np.arange(n_groups) + 0.5) * len(a) / n_groups).astype(int)
    visited: dict[bytes, Partition] = {}
    for start in range(starts):
        random = parallel.generator(seed, start).choice(len(a), n_groups, replace=False)
        fit, centres = model.free, np.sort(a[random if start else evenly_spaced])
        while True:
            groups = _assign(model.losses(model.program, fit, centres), identified)
            if groups.tobytes() in visited:
                break
            found = visited[groups.tobytes()] = model.refit(groups)
            fit, centres = found.refit, model.centres(found)
    # Rounding to eight digits gives a tie to the earlier start, whichever solver ran.
    return min(visited.values(), key=lambda found: float(f"{found.refit.objective:.8g}"))


def _assign(losses: Array, identified: Array) -> Array:
    """Each identified level's best group. An empty group takes the level with the largest loss."""
    groups, n_groups = _argmin(losses) * identified, losses.shape[1]
    for empty in np.flatnonzero(np.bincount(groups[identified], minlength=n_groups) == 0):
        movable = identified & (np.bincount(groups[identified], minlength=n_groups)[groups] > 1)
        groups[np.where(movable, losses.min(axis=1), -1).argmax()] = empty
    return groups
