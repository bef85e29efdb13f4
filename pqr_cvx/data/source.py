"""What every resample of one data set shares."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from pqr_cvx.arrays import Array
from pqr_cvx.data.frame import Frame


@dataclass(frozen=True, eq=False)
class Factor:
    """A term after the formula's bar, which sorts the rows into levels: g, a:b or g[x]."""

    name: str
    labels: pd.Index  # the source's levels
    codes: Array  # each row's level
    origin: Array  # each level's position among the labels
    nested: bool  # whether each level lies in one resampled unit, and so is copied with it
    slope: str | None = None  # the x of g[x], spelt as among the terms
    values: Array | None = None  # that x, by row

    def at(self, rows: Array) -> "Factor":
        """The same levels, on these rows."""
        values = None if self.values is None else self.values[rows]
        return replace(self, codes=self.codes[rows], values=values)

    def copied(self, units: Array) -> "Factor":
        """With a new level for each unit in which a level occurs. ``units`` is by row."""
        size = len(self.origin)
        pairs, codes = np.unique(units * size + self.codes, return_inverse=True)
        return replace(self, codes=codes, origin=self.origin[pairs % size])


@dataclass(frozen=True, eq=False)
class Source:
    """The used rows of the user's frame, sorted by individual."""

    frame: Frame
    positions: Array  # each row's position in the frame
    X: Any  # the design in the user's units: an array, or CSR if it is mostly dummies and wide
    basis: Any  # T: the scaled design is X T, and coefficients are T b. CSR if X is sparse or wide
    terms: tuple[str, ...]
    intercept: bool
    entity: Array  # each row's individual
    entity_labels: pd.Index
    timed: bool  # whether each individual's rows are known to be in order of time
    period: Array | None = None  # each row's position among ``period_labels``
    period_labels: pd.Index | None = None  # sorted, and named after the time column
    factors: tuple[Factor, ...] = ()  # without the individuals' own
    endogenous: tuple[int, ...] = ()  # the columns of X that are instrumented
    instruments: Array | None = None  # the excluded instruments, by row
    spare: tuple[int, ...] = ()  # columns of X for a base category, the first to go if one must
    noise: Array | None = None  # the rounding error in each column of X, as a root mean square
    by_entity: dict[str, Array] = field(default_factory=dict, init=False)  # columns already read
    memo: dict[str, Any] = field(default_factory=dict, init=False)  # facts worked out from X

    def at(self, rows: Array, **changes: Any) -> "Source":
        """The source of these rows alone."""
        by_row = {
            name: getattr(self, name)[rows]
            for name in ("positions", "X", "entity", "period", "instruments")
            if name not in changes and getattr(self, name) is not None
        }
        factors = tuple(factor.at(rows) for factor in self.factors)
        return replace(self, **by_row, **changes, factors=factors)
