"""The panel: arrays in a canonical row order, as estimators, penalties and solvers see them."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pqr_cvx.arrays import Array, Indicators, dense, ranges, rows_of
from pqr_cvx.data import frame as columns
from pqr_cvx.data import scaling
from pqr_cvx.data.formula import INTERCEPT
from pqr_cvx.data.source import Factor, Source
from pqr_cvx.errors import DataError


@dataclass(frozen=True, eq=False, repr=False)
class Panel:
    """The data behind a fit, or behind one bootstrap draw, sorted by individual.

    A penalty's ``expression`` and an estimator's ``estimate`` receive it. Whatever they read from
    here follows each individual through resampling: ``n_entities``, ``entities``, ``sizes``,
    ``per_entity(...)``, and the rows ``y``, ``X``, ``weights``, ``entity`` and ``period``.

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
    base: "Panel | None" = None  # the panel that ``reweighted`` made this one from
    multiples: Array | None = None  # and what it multiplied each row's weight by
    memo: dict[Any, Any] = field(default_factory=dict, init=False)  # facts worked out from it

    def __post_init__(self) -> None:
        for name in ("y", "weights"):  # a step that changed them in place would spoil every draw
            if getattr(self, name).flags.writeable:
                view = getattr(self, name).view()
                view.flags.writeable = False
                object.__setattr__(self, name, view)

    def __repr__(self) -> str:
        return f"<Panel of {self.n_entities:,} individuals and {len(self.y):,} rows>"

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
        if self.source.period is None:
            raise DataError("This needs the periods: name their column with time=.")
        return self.source.period[self.rows]

    @property
    def copies(self) -> Array:
        """How many times a resample counts each row: one, unless the panel was reweighted."""
        return np.ones(len(self.y)) if self.multiples is None else self.multiples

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

    def per_entity(self, values: Hashable | pd.Series | Mapping[Any, Any]) -> Array:
        """One value per individual, from a column's name, or a Series or dict keyed by entity."""
        if isinstance(values, pd.Series | Mapping):
            series = pd.Series(values)
            if not series.index.is_unique:
                raise DataError("Per-individual values must have one entry for each individual.")
            found = series.reindex(self.source.entity_labels).to_numpy()[self.origin]
        elif isinstance(values, str):
            found = _by_entity(self.source, values)[self.origin]
        else:
            raise DataError(
                "Per-individual values need labels, so that they cannot be misaligned. Pass a "
                "column's name, or a Series or dict keyed by the entity labels."
            )
        if (missing := pd.isna(found)).any():
            label, column = self.entities[missing].tolist()[0], self.entities.name or "individual"
            raise DataError(f"No value for {column} = {label!r}. Give one for each.")
        return found

    def column(self, name: str) -> Array:
        """Any column of the user's data, in this panel's row order."""
        return columns.column(self.source.frame, name).to_numpy()[self.source.positions[self.rows]]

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

    def individuals(self) -> Iterator["Panel"]:
        """Each individual, as a panel of its own."""
        return (self.take(np.array([i])) for i in range(self.n_entities))

    def with_outcome(self, y: Array) -> "Panel":
        """The same panel with another ``y``."""
        y = np.asarray(y, float)
        if y.shape != self.y.shape or not np.isfinite(y).all():
            raise DataError(f"An outcome must be {len(self.y):,} finite numbers, one for each row.")
        other = replace(self, y=y, base=self.base and replace(self.base, y=y))
        other.memo["design"] = self.memo.setdefault("design", {})  # the facts that ignore y
        return other

    def remembered(self, key: Hashable, work: Callable[[], Any]) -> Any:
        """A fact about the design and the weights, worked out once for all outcomes."""
        known = self.memo.setdefault("design", {})
        if key not in known:
            known[key] = work()
        return known[key]

    def with_design(self, X: Array, terms: Sequence[str]) -> "Panel":
        """The same panel with other regressors. Name a first column of ones "Intercept"."""
        if X.shape != (len(self.y), len(terms)):
            raise DataError(f"X must have {len(self.y):,} rows, and a column for each term.")
        intercept = terms[0] == INTERCEPT
        design, basis = scaling.scaled(X, intercept)
        described = {"terms": tuple(terms), "intercept": intercept, "endogenous": (), "spare": ()}
        source = self.source.at(self.rows, X=X, basis=basis, noise=None, **described)
        changes: dict[str, Any] = {"source": source, "design": design, "rows": np.arange(len(X))}
        return replace(self, **changes, base=self.base and replace(self.base, **changes))

    def reweighted(self, multiples: Array) -> "Panel":
        """The same rows with their weights multiplied, as in a bootstrap draw."""
        total = multiples if self.multiples is None else multiples * self.multiples
        weights = self.weights * multiples
        return replace(self, weights=weights, base=self.base or self, multiples=total)

    def take(self, individuals: Array, units: Array | None = None) -> "Panel":
        """The panel of these individuals, in this order. A repeat is a new individual.

        ``units`` numbers the drawn cluster that brought each one, if clusters were drawn.
        """
        sizes = self.sizes[individuals]
        part = self._with(ranges(self.starts[individuals], sizes), sizes, self.origin[individuals])
        if not any(factor.nested for factor in self.factors):
            return part
        by_row = part.entity if units is None else units[part.entity]
        factors = tuple(f.copied(by_row) if f.nested else f for f in part.factors)
        return replace(
            part, factors=factors, base=part.base and replace(part.base, factors=factors)
        )

    def keep(self, mask: Array) -> "Panel":
        """The panel of these rows, without any individual who has none left."""
        mask = np.asarray(mask)
        if mask.dtype != bool or mask.shape != self.y.shape:
            raise DataError(f"keep takes True or False for each of the {len(self.y):,} rows.")
        sizes = np.bincount(self.entity[mask], minlength=self.n_entities)
        return self._with(np.flatnonzero(mask), sizes[sizes > 0], self.origin[sizes > 0])

    def by(self, factor: Factor) -> "Panel":
        """The same rows, with each of a factor's levels as one individual."""
        (whole,) = (f for f in self.source.factors if f.name == factor.name)
        source = replace(self.source, entity=whole.codes, entity_labels=factor.labels, timed=False)
        sizes = np.bincount(factor.codes, minlength=len(factor.origin))
        regrouped = self._with(np.argsort(factor.codes, kind="stable"), sizes, factor.origin)
        return replace(regrouped, source=source)

    def merged(self, groups: Array) -> "Panel":
        """The same rows, with each group of individuals as one. It goes by its first member."""
        order, members = groups.argsort(kind="stable"), np.bincount(groups)
        first, sizes = members.cumsum() - members, self.sizes[order]
        at = ranges(self.starts[order], sizes)
        return self._with(at, np.add.reduceat(sizes, first), self.origin[order[first]])

    def _with(self, at: Array, sizes: Array, origin: Array) -> "Panel":
        return Panel(
            source=self.source,
            y=self.y[at],
            design=rows_of(self.design, at),
            weights=self.weights[at],
            sizes=sizes,
            rows=self.rows[at],
            origin=origin,
            factors=tuple(factor.at(at) for factor in self.factors),
            base=self.base and self.base._with(at, sizes, origin),
            multiples=None if self.multiples is None else self.multiples[at],
        )


def _by_entity(source: Source, name: str) -> Array:
    """A column's one value for each of the source's individuals."""
    if name not in source.by_entity:
        values = columns.column(source.frame, name).to_numpy()[source.positions]
        grouped = pd.Series(values).groupby(source.entity)
        if (grouped.nunique() > 1).any():
            within = source.entity_labels.name or "individuals"
            raise DataError(f"{name} varies within {within}: it must be one value each.")
        everyone = range(len(source.entity_labels))
        source.by_entity[name] = grouped.first().reindex(everyone).to_numpy()
    return source.by_entity[name]
