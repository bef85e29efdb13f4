"""The panel: arrays in a canonical row order, as the solvers and the penalties see them."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pqr_cvx.arrays import Array, ranges
from pqr_cvx.data import frame as columns
from pqr_cvx.data import rank
from pqr_cvx.errors import DataError


@dataclass(frozen=True, eq=False)
class Source:
    """What every resample of one data set shares."""

    frame: pd.DataFrame
    positions: Array  # each used row's position in the frame
    X: Array  # the design, in the user's units
    basis: Array  # T, such that the scaled design is X T and the user's coefficients are T b
    terms: tuple[str, ...]
    intercept: bool
    entity_labels: pd.Index
    timed: bool  # whether each individual's rows are known to be in order of time


@dataclass(frozen=True, eq=False)
class Panel:
    """The data behind a fit, or behind one bootstrap draw, sorted by individual.

    A penalty's ``expression`` receives it. Whatever the penalty reads from here follows each
    individual through resampling: ``n_entities``, ``entities``, ``sizes``, ``per_entity(...)``,
    and the rows ``y``, ``X``, ``weights`` and ``entity``.

    >>> panel = pq.PanelQR("lwage ~ union", wages, entity="nr").panel
    >>> panel.n_entities, panel.per_entity("educ")[:3].tolist()
    (545, [14, 13, 12])
    """

    source: Source
    y: Array
    design: Array  # the scaled design
    weights: Array
    sizes: Array  # rows per individual
    rows: Array  # each row's position in the source
    origin: Array  # each individual's position in the source

    @property
    def n_entities(self) -> int:
        """The number of individuals."""
        return len(self.sizes)

    @property
    def entities(self) -> pd.Index:
        """The individuals' labels. One drawn twice by the bootstrap appears twice."""
        return self.source.entity_labels[self.origin]

    @property
    def terms(self) -> tuple[str, ...]:
        """The names of the columns of ``X``."""
        return self.source.terms

    @property
    def X(self) -> Array:
        """The design in the user's units."""
        return self.source.X[self.rows]

    @cached_property
    def starts(self) -> Array:
        """Each individual's first row, then the number of rows."""
        starts = np.zeros(self.n_entities + 1, np.int64)
        np.cumsum(self.sizes, out=starts[1:])
        return starts

    @cached_property
    def entity(self) -> Array:
        """Each row's individual, from 0 to ``n_entities - 1``."""
        return np.repeat(np.arange(self.n_entities), self.sizes)

    def per_entity(self, values: Hashable | pd.Series | Mapping[Any, Any]) -> Array:
        """One value per individual, from a column's name, or a Series or dict keyed by entity."""
        if isinstance(values, pd.Series | Mapping):
            series = pd.Series(values)
            if not series.index.is_unique:
                raise DataError("Per-individual values must have one entry for each individual.")
            found = series.reindex(self.source.entity_labels).to_numpy()[self.origin]
        elif isinstance(values, str):
            grouped = pd.Series(self.column(values)).groupby(self.entity)
            if (grouped.nunique() > 1).any():
                raise DataError(f"{values} varies within individuals: it must be one value each.")
            found = grouped.first().to_numpy()
        else:
            raise DataError(
                "Per-individual values need labels, so that they cannot be misaligned. Pass a "
                "column's name, or a Series or dict keyed by the entity labels."
            )
        if (missing := pd.isna(found)).any():
            raise DataError(f"No per-individual value for {self.entities[missing].tolist()[0]!r}.")
        return found

    def column(self, name: str) -> Array:
        """Any column of the user's data, in this panel's row order."""
        return columns.column(self.source.frame, name).to_numpy()[self.source.positions[self.rows]]

    def sums(self, values: Array) -> Array:
        """Each individual's sum of the rows of ``values``."""
        return np.add.reduceat(values, self.starts[:-1], axis=0)

    def means(self, values: Array) -> Array:
        """Each individual's weighted mean of the rows of ``values``."""
        return (self.sums((values.T * self.weights).T).T / self.sums(self.weights)).T

    def within(self, values: Array) -> Array:
        """The rows of ``values``, less their individual's weighted mean."""
        return values - np.repeat(self.means(values), self.sizes, axis=0)

    @cached_property
    def absorbed(self) -> tuple[Array, Array]:
        """The slopes that the effects absorb, and directions in which the fit is then flat."""
        dependent, null = rank.null_space(self.within(self.design[:, 1:]))
        return dependent + 1, np.vstack([np.zeros((1, null.shape[1])), null])

    def involved(self, null: Array) -> Array:
        """Which coefficients move along these null vectors of the design."""
        if not null.size:
            return np.zeros(len(null), bool)
        basis = self.source.basis
        return rank.involved(null, basis, np.linalg.norm(np.linalg.inv(basis), axis=0))

    def take(self, individuals: Array) -> "Panel":
        """The panel of these individuals, in this order. A repeat is a new individual."""
        sizes = self.sizes[individuals]
        return self._with(ranges(self.starts[individuals], sizes), sizes, self.origin[individuals])

    def keep(self, mask: Array) -> "Panel":
        """The panel of these rows, without any individual who has none left."""
        sizes = self.sums(mask.astype(np.int64))
        return self._with(np.flatnonzero(mask), sizes[sizes > 0], self.origin[sizes > 0])

    def regroup(self, groups: Array) -> "Panel":
        """The same rows, with each group (numbered from 0, none empty) as one individual."""
        by_row = groups[self.entity]
        leaders = np.unique(groups, return_index=True)[1]
        order = np.argsort(by_row, kind="stable")
        return self._with(order, np.bincount(by_row), self.origin[leaders])

    def _with(self, at: Array, sizes: Array, origin: Array) -> "Panel":
        design = self.design.T.take(at, axis=1).T
        return Panel(
            self.source, self.y[at], design, self.weights[at], sizes, self.rows[at], origin
        )
