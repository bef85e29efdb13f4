"""Named blocks of unknowns, and where each lies in a solver's vector."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pqr_cvx.arrays import Array, Indicators
from pqr_cvx.data.formula import INTERCEPT
from pqr_cvx.data.panel import Panel
from pqr_cvx.data.source import Factor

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
    def anchor(self) -> int | None:
        """The term whose coefficient can trade places with a constant added to this block."""
        term = self.factor.slope if self.factor and self.factor.slope else INTERCEPT
        if self.name == PARAMS or term not in self.panel.terms:
            return None
        return self.panel.terms.index(term)

    @property
    def levels(self) -> Panel:
        """The panel that a penalty on this block sees: each level is one of its individuals."""
        panel = self.panel.base or self.panel
        return panel.by(self.factor) if self.factor else panel

    def sums(self, rows: Array) -> Array:
        """The design's transpose, times values by row."""
        in_runs = self.name == EFFECTS and rows.flags.f_contiguous
        return self.panel.sums(rows) if in_runs else self.design.sums(rows)

    def totals(self, rows: Array) -> Array:
        """Each level's sum of a vector by row, which the x of g[x] does not multiply."""
        if self.design.values is None:
            return self.sums(rows)
        return np.bincount(self.design.codes, rows, self.size)

    @cached_property
    def mass(self) -> Array:
        """Each level's weighted sum of squares in the design. Zero if no row uses it."""
        values = self.design.values
        return self.sums(self.panel.weights * (1 if values is None else values))

    @cached_property
    def shares(self) -> Array | None:
        """What each level's part of a penalty is multiplied by, in a reweighted panel.

        A level that lies within one reweighted unit follows it. A block that cuts across the units
        is left alone, as it is when they are drawn.
        """
        multiples = self.panel.multiples
        if multiples is None or self.name == PARAMS:
            return None
        shares = np.ones(self.size)
        shares[self.design.codes] = multiples
        return shares if (shares[self.design.codes] == multiples).all() else None

    def fitted(self, values: Array) -> Array:
        """The block's part of the fit, by row and quantile, from values in the user's units."""
        panel = self.panel
        if self.name == PARAMS:
            whole = len(panel.rows) * 2 > len(panel.source.positions)
            X = panel.source.X
            if whole:  # stored by column, on which sums with a vector are several times quicker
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


def declared(panel: Panel, sharing: Mapping[str, bool]) -> tuple[Block, ...]:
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
        return {
            name: z[at].reshape(self.shapes[name], order="F") for name, at in self.slices.items()
        }
