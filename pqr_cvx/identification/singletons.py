"""Singletons: rows that are alone in an unpenalized effect, and so are uninformative on slopes.

With one quantile the effect fits its row exactly, and the row does no harm. An effect that several
quantiles share cannot fit the row at all of them, so the row would pull their slopes together. Such
rows get a weight of zero, and their effects are fitted afterwards. Removing one singleton can
create another, so the search is iterated, as in Correia (2015).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pqr_cvx.arrays import Array, Indicators
from pqr_cvx.least_squares.absorb import BlockValues
from pqr_cvx.model.blocks import EFFECTS, Block
from pqr_cvx.model.program import Program


@dataclass(frozen=True, eq=False)
class Singletons:
    """A program's singletons, in the order in which they were found."""

    program: Program
    found: Sequence[tuple[Block, Array]] = ()  # a block, and the rows that are alone in its levels
    free: Sequence[Block] = ()  # the blocks that may be changed to fit them

    @classmethod
    def of(cls, program: Program) -> "Singletons":
        """The singletons of the free blocks, if several quantiles share one of those blocks."""
        if len(program.loss.weights) == 1 or not any(block.shared for block in program.free):
            return cls(program)
        if not program.loss.is_elementwise:  # a zero weight would not take a row out of it
            return cls(program)
        free = program.free
        found = _search(free)
        if found and program.constraints:
            free = _unconstrained(program)
            found = _search(free)
        return cls(program, found, free)

    @classmethod
    def of_individuals(cls, program: Program) -> "Singletons":
        """The individuals with one row, who bias estimators like Canay's even at one quantile."""
        panel = program.panel
        rows = panel.starts[:-1][panel.sizes == 1]
        return cls(program, [(program.block(EFFECTS), rows)] if len(rows) else [], program.free)

    @cached_property
    def rows(self) -> Array:
        """By row: whether it is left out of the fit.

        A singleton of a quantile-specific block is fitted exactly, so it does no harm. It is left
        out only if it also belongs to a level of a shared block that has nothing but singletons.
        """
        left_out = np.zeros(len(self._core), bool)
        for block, rows in self.found:
            left_out[rows] = block.shared
            for other in self.free:
                if other.shared:
                    left_out[_in_empty_levels(other, rows, self._core)] = True
        return left_out

    @property
    def informative(self) -> Program:
        """The program with a weight of zero on the rows that are left out."""
        if not self.found or not self.rows.any():
            return self.program
        panel, key = self.program.panel, ("without singletons", self.rows.tobytes())
        if key not in panel.cache:
            panel.cache[key] = panel.with_weights(panel.weights * ~self.rows)
        return self.program.on(panel.cache[key])

    def with_their_effects(self, values: Mapping[str, Array]) -> BlockValues:
        """Complete a fit that omitted the singletons with the effects that minimise their loss."""
        program, loss = self.program, self.program.loss
        values = dict(values)
        if not self.found or not self.rows.any():
            return values

        def residuals(rows: Array) -> Array:
            fit = sum(block.fitted(values[block.name])[rows] for block in program.blocks)
            return program.panel.y[rows, None] - fit

        done = self._core.copy()
        # In reverse order, no step changes the fit of a row that an earlier step has fitted.
        for block, rows in reversed(self.found):
            if block.shared:
                change = np.zeros(block.size)
                shifts = loss.best_shifts(residuals(rows))
                change[block.design.codes[rows]] = shifts / block.design.entries[rows]
                values[block.name] = values[block.name] + change
            # A quantile-specific effect that has no other rows absorbs the remaining residual.
            for other in (other for other in self.free if not other.shared):
                alone = _in_empty_levels(other, rows, done)
                if len(alone):
                    targets = residuals(alone) + loss.best_constant(np.zeros(1), np.ones(1))
                    values[other.name] = values[other.name] + _regress(other, alone, targets)
            done[rows] = True
        return values

    @cached_property
    def _core(self) -> Array:
        """By row: whether it has a positive weight and is not a singleton."""
        core = self.program.panel.weights > 0
        for _, rows in self.found:
            core[rows] = False
        return core


def _search(blocks: Sequence[Block]) -> list[tuple[Block, Array]]:
    """Remove the rows that are alone in a level, block by block, until no such row remains."""
    found: list[tuple[Block, Array]] = []
    if not any(block.shared for block in blocks):
        return found
    remaining, count = blocks[0].panel.weights > 0, -1
    while len(found) > count:
        count = len(found)
        for block in sorted(blocks, key=lambda block: not block.shared):
            is_single = _rows_per_level(block, remaining) == 1
            if is_single.any():
                alone = remaining & (block.design.entries != 0) & is_single[block.design.codes]
                found.append((block, np.flatnonzero(alone)))
                remaining &= ~alone
    return found if remaining.any() else []


def _unconstrained(program: Program) -> list[Block]:
    """The free blocks that appear in no constraint."""
    v = program.variables()
    constrained = {x.id for constraint in program.constraints_on(v) for x in constraint.variables()}
    return [block for block in program.free if v.blocks[block.name].id not in constrained]


def _rows_per_level(block: Block, rows: Array) -> Array:
    """How many of the rows in this mask each level affects. In g[x], only x ≠ 0 counts."""
    values = block.design.values
    return block.totals((rows if values is None else rows & (values != 0)).astype(float))


def _in_empty_levels(block: Block, rows: Array, occupied: Array) -> Array:
    """Those of the rows whose level of the block has no row in the mask ``occupied``."""
    return rows[_rows_per_level(block, occupied)[block.design.codes[rows]] == 0]


def _regress(block: Block, rows: Array, targets: Array) -> Array:
    """The block's least-squares fit to targets on these rows, and zero for its other levels."""
    z = Indicators(block.design.codes[rows], block.size, block.design.entries[rows])
    squares = z.sums(z.entries)
    return z.sums(targets) / np.where(squares > 0, squares, np.inf)[:, None]
