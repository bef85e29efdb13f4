"""The blocks of unknowns in a model, and their layout in a solver's vector.

The fit is x'β + Σ_b Z_b θ_b. The coefficients β are one block. The individual effects α are
another, and so is each term after the formula's bar, such as ``year`` or the slopes ``id[x]``.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pqr_cvx.arrays import Array, Indicators
from pqr_cvx.data.formula import INTERCEPT
from pqr_cvx.data.panel import Factor, Panel

PARAMS, EFFECTS = "params", "effects"


@dataclass(frozen=True, eq=False)
class Block:
    """Unknowns θ that add ``design @ θ`` to the fit: a vector if shared, or a column per quantile.

    The coefficients' design is the scaled one, so that the user's are ``panel.source.basis @ θ``.
    """

    name: str
    panel: Panel
    design: Any  # rows by levels: Indicators, or for the coefficients an array or a CSR matrix
    shared: bool
    factor: Factor | None = None

    @property
    def size(self) -> int:
        return int(self.design.shape[1])

    def shape(self, quantiles: int) -> tuple[int, ...]:
        return (self.size,) if self.shared else (self.size, quantiles)

    @property
    def title(self) -> str:
        """What the user calls it. The individuals' effects go by the entity's name."""
        return str(self.panel.source.entity_labels.name) if self.name == EFFECTS else self.name

    @property
    def caption(self) -> str:
        """What one of its effects is called on an axis."""
        return f"Effect of {self.name}" if self.factor else "Individual effect"

    @property
    def labels(self) -> pd.Index:
        if self.factor:
            return self.factor.labels[self.factor.origin]
        if self.name == PARAMS:
            return pd.Index(self.panel.terms, name="term")
        return self.panel.entities

    @property
    def alias(self) -> int | None:
        """The term that is collinear with this block's sum: the intercept, or the x of g[x]."""
        term = self.factor.slope if self.factor and self.factor.slope else INTERCEPT
        if self.name == PARAMS or term not in self.panel.terms:
            return None
        return self.panel.terms.index(term)

    @property
    def levels(self) -> Panel:
        """The panel that a penalty on this block sees: each level is one of its individuals."""
        panel = self.panel.original
        return panel.by(self.factor) if self.factor else panel

    def sums(self, rows: Array) -> Array:
        """The design's transpose, times values by row."""
        if self.name == EFFECTS and self.design.values is None and rows.flags.f_contiguous:
            return self.panel.sums(rows)  # quicker, since each individual's rows are adjacent
        return self.design.sums(rows)

    def totals(self, rows: Array) -> Array:
        """Each level's plain sum of a vector by row, without the factor x of g[x]."""
        if self.design.values is None:
            return self.sums(rows)
        return np.bincount(self.design.codes, rows, self.size)

    @cached_property
    def sums_of_squares(self) -> Array:
        """Each level's weighted sum of squares in the design. Zero if no row uses it."""
        values = self.design.values
        return self.sums(self.panel.weights * (1 if values is None else values))

    @cached_property
    def multipliers(self) -> Array | None:
        """Each level's bootstrap count or weight, which multiplies its part of a penalty.

        It is None in the sample itself, and for a block that is not nested in the resampled units.
        """
        multipliers = self.panel.multipliers
        if multipliers is None or self.name == PARAMS:
            return None
        by_level = np.ones((self.size, *multipliers.shape[1:]))
        by_level[self.design.codes] = multipliers
        return by_level if (by_level[self.design.codes] == multipliers).all() else None

    def fitted(self, values: Array) -> Array:
        """The block's part of the fit, by row and quantile, from values in the user's units."""
        panel = self.panel
        if self.name == PARAMS:
            most_rows = len(panel.rows) * 2 > len(panel.source.positions)
            X = panel.source.X
            if most_rows:  # multiply first, and pick the rows after
                return (values.T @ X.T).take(panel.rows, axis=-1).T
            return X[panel.rows] @ values
        return self.design @ values.reshape(self.size, -1)


def coefficients(panel: Panel) -> Block:
    """β_k: the formula's terms, at each quantile."""
    return Block(PARAMS, panel, panel.design, shared=False)


def effects(panel: Panel, shared: bool = True) -> Block:
    """α_i: one effect for each individual."""
    return Block(EFFECTS, panel, Indicators(panel.entity, panel.n_entities), shared)


def further(panel: Panel, factor: Factor, shared: bool = False) -> Block:
    """θ_b: the levels of a term after the formula's bar."""
    design = Indicators(factor.codes, len(factor.origin), factor.values)
    return Block(factor.name, panel, design, shared, factor)


def make_blocks(panel: Panel, sharing: Mapping[str, bool]) -> tuple[Block, ...]:
    """The coefficients, then each block that ``sharing`` names, shared by the quantiles or not."""
    own = [effects(panel, sharing[EFFECTS])] if EFFECTS in sharing else []
    rest = [further(panel, f, sharing[f.name]) for f in panel.factors if f.name in sharing]
    return (coefficients(panel), *own, *rest)


def named(name: str, known: Sequence[str], panel: Panel) -> str | None:
    """The known block that a user means. The entity's own name stands for its effects."""

    def spelling(text: object) -> str:
        return str(text).replace(" ", "").replace("`", "").replace("^", ":")

    if name in known:
        return name
    spellings = {spelling(block): block for block in known}
    if EFFECTS in known:
        spellings[spelling(panel.source.entity_labels.name)] = EFFECTS
    return spellings.get(spelling(name))


class Layout:
    """Name to slice: the blocks one after another, each of them column by column."""

    def __init__(self, blocks: Sequence[Block], quantiles: int) -> None:
        self.shapes = {block.name: block.shape(quantiles) for block in blocks}
        self.slices: dict[str, slice] = {}
        self.size = 0
        for block in blocks:
            length = block.size * (1 if block.shared else quantiles)
            self.slices[block.name] = slice(self.size, self.size + length)
            self.size += length

    def unpack(self, z: Array) -> dict[str, Array]:
        """Each block's values, as views of z. Any further axis of z comes last."""
        return {
            name: z[at].reshape(self.shapes[name] + z.shape[1:], order="F")
            for name, at in self.slices.items()
        }
