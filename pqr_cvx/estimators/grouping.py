"""What the searches for groups share: the free fit, the refit on a grouping, and assignment."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from pqr_cvx.arrays import Array, lies_within, renumbered, typical_size
from pqr_cvx.fitting.convex import minimise
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.fitting.tie_breaking import midpoints
from pqr_cvx.identification import normalise
from pqr_cvx.model.blocks import EFFECTS, PARAMS, Block
from pqr_cvx.model.program import Program


@dataclass(frozen=True, eq=False)
class Step:
    """One grouping, with its unpenalised refit."""

    groups: Array  # by level, numbered from the lowest value up
    refit: Estimate  # its values are by level
    lam: float = np.nan
    fused: Array | None = None  # the penalised values that the groups were read off
    criterion: float = np.nan

    @property
    def count(self) -> int:
        return int(self.groups.max()) + 1


@dataclass(eq=False)
class Grouping:
    """A model in which the levels of the block ``on`` are to share a few values."""

    stated: Program
    on: str
    solver: str
    centred: tuple[int, ...]
    start: Estimate | None
    refits: dict[bytes, Step] = field(default_factory=dict)

    @cached_property
    def program(self) -> Program:
        """Without individuals seen once, whose one row would pick its group and then fit it."""
        panel = self.stated.panel
        once = panel.starts[:-1][panel.sizes == 1]
        if self.on != EFFECTS or not len(once):
            return self.stated
        return normalise.without_rows(self.stated, [(self.stated.block(EFFECTS), once)])

    @property
    def block(self) -> Block:
        return self.program.block(self.on)

    @cached_property
    def z(self) -> Array:
        """What each row's level is multiplied by."""
        return self.block.design.entries

    @cached_property
    def reach(self) -> float:
        """How far a typical row's fit moves with its level's value."""
        return typical_size(self.z, self.program.panel.weights)

    @cached_property
    def copies(self) -> Array:
        """How many times each level counts: zero if the data say nothing of its value."""
        panel, block = self.program.panel, self.block
        known = block.mass > 0
        if self._effects_follow:  # they take up all but z's variation within individuals
            known = block.sums(panel.weights * panel.within(self.z)) > 1e-12 * block.mass
        return known * (1.0 if block.shares is None else block.shares)

    @cached_property
    def _effects_follow(self) -> bool:
        """Whether each individual lies in one level, so that its effect goes with that value."""
        panel, codes = self.program.panel, self.block.design.codes
        return self.on != EFFECTS and lies_within(panel.entity, codes)

    @cached_property
    def free(self) -> Estimate:
        """The fit with a value for each level, at the middle of any interval."""
        fit = minimise(self.program, self.solver, self.start, self.centred)
        residuals = fit.residuals(self.program.panel)
        a = midpoints(self.block, self.program.loss, fit.blocks[self.on], residuals)
        return replace(fit, blocks={**fit.blocks, self.on: a})

    def refit(self, groups: Array) -> Step:
        """The unpenalised fit with one value for each group, started from the refit before.

        A level that the data say nothing of joins the largest group.
        """
        known = self.copies > 0
        numbers, _ = renumbered(groups[known])
        groups = np.full(len(groups), np.bincount(numbers).argmax())
        groups[known] = numbers
        if (key := groups.tobytes()) not in self.refits:
            start = next(reversed(self.refits.values())).refit if self.refits else self.free
            fit = minimise(self._grouped(groups), self.solver, start, self.centred)
            self.refits[key] = self._by_level(fit, groups)
        return self.refits[key]

    def _grouped(self, groups: Array) -> Program:
        """The program in which the block's levels are the groups.

        That block comes last, so that groups which no other block connects are put close together.
        """
        panel, factor = self.program.panel, self.block.factor
        if factor is None:
            panel = panel.merged(groups)
        else:
            merged = replace(factor, codes=groups[factor.codes], origin=np.arange(groups.max() + 1))
            factors = tuple(merged if other is factor else other for other in panel.factors)
            base = panel.base and replace(panel.base, factors=factors)
            panel = replace(panel, factors=factors, base=base)
        declared = self.program.on(panel).blocks
        return Program(self.program.loss, sorted(declared, key=lambda b: b.name == self.on))

    def _by_level(self, fit: Estimate, groups: Array) -> Step:
        found = {PARAMS: fit.params, **fit.blocks, self.on: fit.blocks[self.on][groups]}
        values = {block.name: found[block.name] for block in self.program.blocks}
        values = normalise.with_centred_blocks(self.program, values, open_levels=[self.on])
        ranks = fit.blocks[self.on].argsort(kind="stable").argsort()
        return Step(ranks[groups], replace(fit, params=values.pop(PARAMS), blocks=values))

    def costs(self, program: Program, fit: Estimate, centres: Array) -> Array:
        """Each level's loss at each of these values, with the rest of the fit held."""
        panel, block, loss = program.panel, program.block(self.on), program.loss
        rest, columns = fit.residuals(panel) + block.fitted(fit.blocks[self.on]), []
        for centre in centres:
            residuals = rest - centre * self.z[:, None]
            if self._effects_follow:  # a line with another slope needs another intercept
                effects = program.block(EFFECTS)
                shifts = midpoints(effects, loss, np.zeros(fit.effects.shape), residuals)
                residuals = residuals - effects.fitted(shifts)
            by_row = panel.weights * (loss.pointwise(residuals) @ loss.weights)
            columns.append(block.totals(by_row))
        return np.column_stack(columns)

    def centres(self, step: Step) -> Array:
        """Each group's value."""
        centres = np.empty(step.count)
        centres[step.groups] = step.refit.blocks[self.on]
        return centres

    def with_those_seen_once(self, step: Step) -> Step:
        """The grouping in which each of them has joined the group that fits its row best."""
        if self.program is self.stated:
            return step
        centres = self.centres(step)
        best = least(self.costs(self.stated, step.refit, centres))
        groups = np.where(self.stated.panel.sizes == 1, best, step.groups)
        refit = replace(step.refit, blocks={**step.refit.blocks, self.on: centres[groups]})
        return replace(step, groups=groups, refit=refit)


def least(costs: Array) -> Array:
    """Each row's first column within rounding of its least, so that no tie hangs on noise."""
    return (costs <= costs.min(axis=1, keepdims=True) * (1 + 1e-7)).argmax(axis=1)
