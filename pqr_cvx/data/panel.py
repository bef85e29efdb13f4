"""The panel: arrays in a canonical row order, as estimators, penalties and solvers see them.

A ``Source`` holds the whole estimation sample. A ``Panel`` selects rows from it and weights them,
so that a bootstrap draw, a fold and a half panel all share one source.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pqr_cvx.arrays import Array, Indicators, dense, lies_within, ranges, rows_of
from pqr_cvx.data import scaling
from pqr_cvx.data.formula import INTERCEPT, RESERVED_BLOCKS
from pqr_cvx.data.frame import Frame, cells, factorize
from pqr_cvx.errors import DataError


@dataclass(frozen=True, eq=False)
class Factor:
    """A term after the formula's bar, which groups the rows into levels: g, a:b or g[x]."""

    name: str
    labels: pd.Index  # the source's levels
    codes: Array  # each row's level
    origin: Array  # each level's position among the labels
    nested: bool  # whether it is nested in the resampled units, and so is copied with them
    slope: str | None = None  # the x of g[x], spelt as among the terms
    values: Array | None = None  # that x, by row

    def at(self, rows: Array) -> "Factor":
        """The same levels, on these rows."""
        values = None if self.values is None else self.values[rows]
        return replace(self, codes=self.codes[rows], values=values)

    def copied(self, units: Array) -> "Factor":
        """With a separate level for each resampled copy. ``units`` numbers each row's copy."""
        size = len(self.origin)
        pairs, codes = np.unique(units * size + self.codes, return_inverse=True)
        return replace(self, codes=codes, origin=self.origin[pairs % size])


@dataclass(frozen=True, eq=False)
class Source:
    """The estimation sample: the used rows of the user's frame, sorted by individual."""

    frame: Frame
    positions: Array  # each row's position in the frame
    X: Any  # the design in the user's units: an array, or CSR if it is wide and mostly dummies
    basis: Any  # T: the scaled design is X T, and coefficients are T b. CSR if X is sparse or wide
    terms: tuple[str, ...]  # the names of the columns of X
    intercept: bool  # whether the first of them is the intercept
    entity: Array  # each row's individual
    entity_labels: pd.Index
    chronological: bool  # whether each individual's rows are known to be in order of time
    period: Array | None = None  # each row's position among ``period_labels``
    period_labels: pd.Index | None = None  # sorted, and named after the time column
    factors: tuple[Factor, ...] = ()  # the terms after the bar, without the individuals' own
    endogenous: tuple[int, ...] = ()  # the columns of X that are instrumented
    instruments: Array | None = None  # the excluded instruments, by row
    reference_columns: tuple[int, ...] = ()  # reference levels' dummies: dropped first if collinear
    rounding_error: Array | None = None  # in each column of X, as a root mean square, if any
    cache: dict[Any, Any] = field(default_factory=dict, init=False)

    def at(self, rows: Array) -> "Source":
        """The source of these rows, which may repeat, with the same labels."""
        return replace(
            self,
            positions=self.positions[rows],
            X=rows_of(self.X, rows),
            entity=self.entity[rows],
            period=None if self.period is None else self.period[rows],
            factors=tuple(factor.at(rows) for factor in self.factors),
            instruments=None if self.instruments is None else self.instruments[rows],
        )

    def column(self, name: str) -> Array:
        """Any column of the user's data, in the source's row order."""
        return self.frame.column(name).to_numpy()[self.positions]

    def per_entity(self, name: str) -> Array:
        """A column's one value for each individual."""
        key = ("per entity", name)
        if key not in self.cache:
            grouped = pd.Series(self.column(name)).groupby(self.entity)
            if (grouped.nunique() > 1).any():
                within = self.entity_labels.name or "individuals"
                raise DataError(f"{name} varies within {within}: it must be one value each.")
            self.cache[key] = grouped.first().reindex(range(len(self.entity_labels))).to_numpy()
        return self.cache[key]


@dataclass(frozen=True, eq=False, repr=False)
class Panel:
    """The data behind a fit, or behind one bootstrap draw, sorted by individual.

    A penalty's ``expression`` and an estimator's ``estimate`` receive it. Whatever they read from
    here follows each individual through resampling: ``n_entities``, ``entities``, ``sizes``,
    ``per_entity(...)``, and the rows ``y``, ``X``, ``weights``, ``entity`` and ``period``.

    Attributes
    ----------
    y : array
        The outcome, by row.
    weights : array
        Each row's weight, which includes any from a bootstrap draw.
    sizes : array
        The number of rows of each individual.

    Examples
    --------
    >>> panel = pq.PanelQR("lwage ~ union", wages, entity="nr").panel
    >>> panel.n_entities, panel.per_entity("educ")[:3].tolist()
    (545, [14, 13, 12])
    """

    source: Source
    y: Array
    design: Any  # the scaled design, stored like ``source.X``
    weights: Array
    sizes: Array  # rows per individual
    rows: Array  # each row's position in the source
    origin: Array  # each individual's position in the source
    factors: tuple[Factor, ...] = ()
    reweighted_from: "Panel | None" = None
    multipliers: Array | None = None  # each row's bootstrap weight, set by ``reweighted``
    # By column name: labels by row that replace the frame's, so that each copy of a resampled
    # individual can have an id of its own (Stata's idcluster).
    relabelled: Mapping[str, Array] = field(default_factory=dict)
    cache: dict[Any, Any] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, source: Source, y: Array, design: Any, weights: Array) -> "Panel":
        """The panel of all the source's rows."""
        sizes = np.bincount(source.entity)
        rows, individuals = np.arange(len(y)), np.arange(len(sizes))
        return cls(source, y, design, weights, sizes, rows, individuals, source.factors)

    def __post_init__(self) -> None:
        for name in ("y", "weights"):  # read-only, since draws and folds share them
            if getattr(self, name).flags.writeable:
                view = getattr(self, name).view()
                view.flags.writeable = False
                object.__setattr__(self, name, view)

    def __repr__(self) -> str:
        return f"<Panel of {self.n_entities:,} individuals and {len(self.y):,} rows>"

    # What it holds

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
        return dense(rows_of(self.source.X, self.rows))

    @property
    def period(self) -> Array:
        """Each row's period, numbered from 0 in sorted order."""
        return _needing_time(self.source.period)[self.rows]

    @property
    def periods(self) -> pd.Index:
        """The whole sample's periods, sorted. ``period`` holds positions among them."""
        return _needing_time(self.source.period_labels)

    @property
    def counts(self) -> Array:
        """How many times a bootstrap draw counts each row: one, unless the panel was reweighted."""
        return np.ones(len(self.y)) if self.multipliers is None else self.multipliers

    @property
    def original(self) -> "Panel":
        """The same rows with the weights that they had before any reweighting."""
        return self.reweighted_from or self

    @cached_property
    def starts(self) -> Array:
        """Each individual's first row, then the number of rows."""
        starts = np.zeros(self.n_entities + 1, np.int64)
        np.cumsum(self.sizes, out=starts[1:])
        return starts

    @cached_property
    def entity(self) -> Array:
        """Each row's individual, from 0 to ``n_entities - 1``."""
        return np.arange(self.n_entities).repeat(self.sizes)

    @property
    def place(self) -> Array:
        """Each row's position among its individual's rows, from 0."""
        return np.arange(len(self.y)) - self.starts[self.entity]

    def column(self, name: str) -> Array:
        """Any column of the user's data, in this panel's row order."""
        if name in self.relabelled:
            return self.relabelled[name]
        return self.source.column(name)[self.rows]

    def per_entity(self, values: Hashable | pd.Series | Mapping[Any, Any]) -> Array:
        """One value per individual, in this panel's order.

        Parameters
        ----------
        values : str, Series or dict
            A column that is constant within individuals, or values keyed by the entity labels.
        """
        if isinstance(values, pd.Series | Mapping):
            series = pd.Series(values)
            if not series.index.is_unique:
                raise DataError("Per-individual values must have one entry for each individual.")
            found = series.reindex(self.source.entity_labels).to_numpy()[self.origin]
        elif not isinstance(values, str):
            raise DataError(
                "Per-individual values need labels, so that they cannot be misaligned. Pass a "
                "column's name, or a Series or dict keyed by the entity labels."
            )
        elif values in self.relabelled:
            found = self.relabelled[values][self.starts[:-1]]
        else:
            found = self.source.per_entity(values)[self.origin]
        if (missing := pd.isna(found)).any():
            name, label = self.entities.name or "individual", self.entities[missing].tolist()[0]
            raise DataError(f"No value for {name} = {label!r}. Give one for each.")
        return found

    def cached(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        """A quantity that depends on the design and the weights, computed once for all outcomes."""
        known = self.cache.setdefault("design", {})
        if key not in known:
            known[key] = compute()
        return known[key]

    # Statistics by individual

    def sums(self, values: Array) -> Array:
        """Each individual's sum of the rows of ``values``."""
        if self.sizes.all():
            return np.add.reduceat(values, self.starts[:-1], axis=0)
        return Indicators(self.entity, self.n_entities).sums(values)

    def means(self, values: Array) -> Array:
        """Each individual's weighted mean of the rows of ``values``; zero if it has no weight."""
        totals = self.sums(self.weights)
        return (self.sums((values.T * self.weights).T).T / np.where(totals > 0, totals, 1)).T

    def within(self, values: Array) -> Array:
        """The rows of ``values``, less their individual's weighted mean."""
        return values - np.repeat(self.means(values), self.sizes, axis=0)

    # The same rows, with other values

    def with_outcome(self, y: Array) -> "Panel":
        """The same panel with another ``y``."""
        other = self._replace(y=self._by_row(y, "An outcome"))
        other.cache["design"] = self.cache.setdefault("design", {})
        return other

    def with_design(self, X: Array, terms: Sequence[str]) -> "Panel":
        """The same panel with other regressors.

        Parameters
        ----------
        X : array
            Rows by terms, in this panel's row order.
        terms : list of str
            The columns' names. Name a first column of ones "Intercept".
        """
        if X.shape != (len(self.y), len(terms)):
            raise DataError(f"X must have {len(self.y):,} rows, and a column for each term.")
        intercept = terms[0] == INTERCEPT
        design, basis = scaling.scaled(X, intercept)
        source = replace(
            self.source.at(self.rows),
            X=X,
            basis=basis,
            terms=tuple(terms),
            intercept=intercept,
            endogenous=(),
            reference_columns=(),
            rounding_error=None,
        )
        return self._replace(source=source, design=design, rows=np.arange(len(self.y)))

    def with_block(
        self, name: str, levels: Array | tuple[Array, ...], slope: Array | None = None
    ) -> "Panel":
        """The same panel with one more block of effects, as if it were a term after the bar.

        Parameters
        ----------
        name : str
            What ``on=`` and ``blocks`` call it.
        levels : array or tuple of arrays
            Each row's label. A tuple gives the cells of its arrays, as ``a:b`` does.
        slope : array, optional
            A value by row. The block is then like ``g[x]``, except that no coefficient is its mean.

        Examples
        --------
        >>> panel = pq.PanelQR("lwage ~ union", wages, "nr", "year").panel
        >>> trends = panel.with_block("trend", panel.entity, slope=panel.period)
        >>> trends.by(trends.factors[-1])
        <Panel of 545 individuals and 4,360 rows>
        """
        if name in RESERVED_BLOCKS or any(factor.name == name for factor in self.factors):
            raise DataError(f"The model already has a block named {name!r}.")
        size, columns = len(self.y), levels if isinstance(levels, tuple) else (levels,)
        if any(np.shape(column) != (size,) or pd.isna(column).any() for column in columns):
            raise DataError(f"The levels of {name} must be {size:,} labels, one for each row.")
        codes, labels = cells([factorize(pd.Series(column), ordered=True) for column in columns])
        labels = labels.rename(name) if len(columns) == 1 else labels
        factor = Factor(
            name, labels, codes, np.arange(len(labels)), lies_within(codes, self.entity)
        )
        if slope is not None:
            role = f"The slope of {name}"
            factor = replace(factor, slope=f"slope of {name}", values=self._by_row(slope, role))
        source = self.source.at(self.rows)
        source = replace(source, factors=(*source.factors, factor))
        return self._replace(source=source, rows=np.arange(size), factors=(*self.factors, factor))

    def with_factors(self, factors: Sequence[Factor]) -> "Panel":
        """The same panel with other terms after the bar."""
        return self._replace(factors=tuple(factors))

    def with_weights(self, weights: Array) -> "Panel":
        """The same panel with other weights. Its ``counts`` and its ``original`` stay."""
        return replace(self, weights=weights, reweighted_from=self.original)

    def reweighted(self, multipliers: Array) -> "Panel":
        """The same rows with their weights multiplied, as in a bootstrap draw."""
        counts = multipliers if self.multipliers is None else multipliers * self.multipliers
        weights = self.weights * multipliers
        return replace(self, weights=weights, reweighted_from=self.original, multipliers=counts)

    def _by_row(self, values: Array, role: str) -> Array:
        values = np.asarray(values, float)
        if values.shape != self.y.shape or not np.isfinite(values).all():
            raise DataError(f"{role} must be {len(self.y):,} finite numbers, one for each row.")
        return values

    def _replace(self, **changes: Any) -> "Panel":
        """``dataclasses.replace``, applied to the ``original`` too."""
        original = self.reweighted_from and replace(self.reweighted_from, **changes)
        return replace(self, **changes, reweighted_from=original)

    # Other rows, or other individuals

    def individuals(self) -> Iterator["Panel"]:
        """Each individual, as a panel of its own."""
        return (self.take(np.array([i])) for i in range(self.n_entities))

    def take(self, individuals: Array, units: Array | None = None) -> "Panel":
        """The panel of these individuals, in this order. A repeat is a new individual.

        Parameters
        ----------
        individuals : array of int
            Positions, from 0 to ``n_entities - 1``.
        units : array of int, optional
            The drawn cluster that brought each one, if clusters were drawn.
        """
        sizes = self.sizes[individuals]
        rows = ranges(self.starts[individuals], sizes)
        part = self._select(rows, sizes, self.origin[individuals])
        if not any(factor.nested for factor in self.factors):
            return part
        by_row = part.entity if units is None else units[part.entity]
        return part.with_factors([f.copied(by_row) if f.nested else f for f in part.factors])

    def keep(self, mask: Array) -> "Panel":
        """The panel of these rows, without any individual who has none left."""
        mask = np.asarray(mask)
        if mask.dtype != bool or mask.shape != self.y.shape:
            raise DataError(f"keep takes True or False for each of the {len(self.y):,} rows.")
        sizes = np.bincount(self.entity[mask], minlength=self.n_entities)
        return self._select(np.flatnonzero(mask), sizes[sizes > 0], self.origin[sizes > 0])

    def by(self, factor: Factor) -> "Panel":
        """The same rows, with each of a factor's levels as one individual."""
        whole = {f.name: f for f in self.source.factors}[factor.name]
        source = replace(
            self.source, entity=whole.codes, entity_labels=factor.labels, chronological=False
        )
        sizes = np.bincount(factor.codes, minlength=len(factor.origin))
        regrouped = self._select(np.argsort(factor.codes, kind="stable"), sizes, factor.origin)
        return replace(regrouped, source=source)

    def merged(self, groups: Array) -> "Panel":
        """The same rows, with each group of individuals as one, labelled as its first member."""
        order, members = groups.argsort(kind="stable"), np.bincount(groups)
        first, sizes = members.cumsum() - members, self.sizes[order]
        rows = ranges(self.starts[order], sizes)
        return self._select(rows, np.add.reduceat(sizes, first), self.origin[order[first]])

    def _select(self, rows: Array, sizes: Array, origin: Array) -> "Panel":
        """These rows, as the individuals that ``sizes`` and ``origin`` describe."""
        return Panel(
            source=self.source,
            y=self.y[rows],
            design=rows_of(self.design, rows),
            weights=self.weights[rows],
            sizes=sizes,
            rows=self.rows[rows],
            origin=origin,
            factors=tuple(factor.at(rows) for factor in self.factors),
            reweighted_from=self.reweighted_from
            and self.reweighted_from._select(rows, sizes, origin),
            multipliers=None if self.multipliers is None else self.multipliers[rows],
            relabelled={name: labels[rows] for name, labels in self.relabelled.items()},
        )


def _needing_time(value: Any) -> Any:
    """A source's codes or labels of periods, which are None without ``time=``."""
    if value is None:
        raise DataError("This needs the periods: name their column with time=.")
    return value
