"""Lags, leads and differences: by period, and never across a gap or an individual."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from pqr_cvx.arrays import Array
from pqr_cvx.data import rounding
from pqr_cvx.data.factors import Categories, Transform, Variables, complete, read_variables
from pqr_cvx.data.formula import Shift
from pqr_cvx.data.frame import Coded, Frame, as_variable, factorize
from pqr_cvx.data.periods import Clock, advice
from pqr_cvx.errors import DataError

ONE_STEP_APART = 0.1  # the least share of individuals' successive rows for a step to be believed


class Timeline:
    """Finds a frame's rows by individual and period."""

    def __init__(self, entity: Coded | None, time: Coded, clock: Clock) -> None:
        self.entity = entity or Coded(np.zeros(len(time.codes), int), pd.Index([0]))
        self.time, self.clock = time, clock
        self.ticks = clock.ticks(time.labels)  # of each period
        distinct, period = np.unique(self.ticks, return_inverse=True)
        rows = np.flatnonzero((self.entity.codes >= 0) & (time.codes >= 0))
        keys = self.entity.codes[rows] * len(distinct) + period[time.codes[rows]]
        order = np.argsort(keys)
        self.rows = rows[order]  # those with an individual and a period, sorted by both
        self.keys = keys[order]  # one number for each of those rows' individual and period

    def find(self, other: "Timeline", back: int) -> Array:
        """For each row of ``other``, its individual's row here ``back`` periods before, or -1."""
        distinct = pd.Index(np.unique(self.ticks))
        entity = self.entity.labels.get_indexer(other.entity.labels)[other.entity.codes[other.rows]]
        period = distinct.get_indexer(other.ticks - back)[other.time.codes[other.rows]]
        wanted = np.where((entity >= 0) & (period >= 0), entity * len(distinct) + period, -1)
        keys = np.append(self.keys, [-2, -2])  # so that a search may run off the end
        first = self.keys.searchsorted(wanted)
        if (several := keys[first + 1] == wanted).any():
            raise self._repeated(self.rows[first[several][0]])
        found, exists = np.full(len(other.time.codes), -1), keys[first] == wanted
        found[other.rows[exists]] = self.rows[first[exists]]
        return found

    def check(self) -> None:
        """Refuse repeated periods, and a step that hardly any individual's rows follow."""
        if (repeats := np.diff(self.keys) == 0).any():
            raise self._repeated(self.rows[repeats.argmax()])
        periods = self.time.codes[self.rows]
        successive = np.flatnonzero(np.diff(self.entity.codes[self.rows]) == 0)
        steps = np.diff(self.ticks[periods])[successive]
        if self.clock.unit != "category" and (steps == 1).sum() < ONE_STEP_APART * len(steps):
            labels, closest = self.time.labels, int(np.diff(self.ticks).argmin())
            typical = successive[np.argsort(steps)[len(steps) // 2]]
            raise DataError(
                f"The spacing of {labels.name} is ambiguous, so lags cannot be taken: "
                f"{labels[closest]} to {labels[closest + 1]} is one step, but individuals mostly "
                f"move as from {labels[periods[typical]]} to {labels[periods[typical + 1]]}. "
                f"{advice(labels)}"
            )

    def _repeated(self, row: int) -> DataError:
        if self.entity.labels.name is None:
            return DataError(
                f"More than one row has {self.time.describe(row)}, so its lag is not defined. Name "
                "the column that identifies individuals with entity=."
            )
        return DataError(
            f"{self.entity.describe(row)} has more than one row with {self.time.describe(row)}. "
            "Remove the repeats, whose lag is not defined."
        )


class Lags:
    """A formula's lags as columns of a frame, taken before any row is dropped.

    The lags of new rows come from those rows and, failing that, from the ``fitted`` frame.
    """

    def __init__(self, frame: Frame, timeline: Timeline, fitted: "Lags | None" = None) -> None:
        self.frame, self.timeline, self.fitted = frame, timeline, fitted
        self.transforms: dict[str, Transform] = fitted.transforms if fitted else {}
        self.columns: dict[str, pd.Series] = {}
        self.unshifted: dict[str, pd.Series] = {}  # what each column is the lag of
        self.errors: dict[str, float] = {}  # each column's relative rounding error

    @classmethod
    def of_sample(
        cls,
        shifts: Iterable[Shift],
        frame: Frame,
        entity: Coded | None,
        time: Coded | None,
        context: Mapping[str, Any],
    ) -> "Lags | None":
        """The sample's lags, or None if the formula has none."""
        distinct = {shift.text: shift for shift in shifts}
        if not distinct:
            return None
        if time is None:
            first = next(iter(distinct))
            raise DataError(f"{first} needs the periods: name their column with time=.")
        for name in (text.partition("(")[0] for text in distinct):
            if callable(context.get(name)):
                raise DataError(f"{name}() is built in. Give your function in context= a new name.")
        lags = cls(frame, Timeline(entity, time, Clock.of(time.labels)))
        lags.timeline.check()
        for shift in distinct.values():
            if shift.inner.code:
                lags.transforms[shift.text] = Transform(shift.inner, context)
            lags._add(shift)
        return lags

    def of_new_rows(self, shifts: Iterable[Shift], frame: Frame, entity: Hashable | None) -> "Lags":
        individuals = None if entity is None else factorize(frame.column(entity))
        time = factorize(frame.column(self.timeline.time.labels.name), ordered=True)
        lags = Lags(frame, Timeline(individuals, time, self.timeline.clock), fitted=self)
        for shift in shifts:
            lags._add(shift)
        return lags

    def _add(self, shift: Shift) -> None:
        current = self.unshifted[shift.text] = self._unshifted(shift)
        shifted = _take(current, self.timeline.find(self.timeline, shift.back))
        if self.fitted:
            rows = self.fitted.timeline.find(self.timeline, shift.back)
            shifted = _fill(shifted, _take(self.fitted.unshifted[shift.text], rows))
        if shift.difference:
            shifted = _difference(shift, current, shifted)
            if error := self.errors.get(shift.text):
                levels = as_variable(current)
                self.errors[shift.text] = rounding.of_difference(error, levels, shifted.to_numpy())
        self.columns[shift.text] = shifted.rename(shift.text)

    def _unshifted(self, shift: Shift) -> pd.Series:
        """What a shift moves, in each row's own period."""
        inner = shift.inner
        absent = set(inner.names) - self.frame.names.keys()
        if self.fitted and absent & self.fitted.frame.names.keys():
            return self._missing()  # a forecast's rows need not hold the outcome
        if inner.code:
            return self._evaluated(shift)
        series = self.columns[inner.text] if inner.shifts else self.frame.column(inner.text)
        if not self.fitted and series.dtype.kind == "f" and len(self.timeline.rows):
            variable = Variables({inner.text: as_variable(series)}, len(series))
            errors = rounding.of_variables(variable, self.timeline.rows) | self.errors
            self.errors[shift.text] = errors.get(inner.text, 0.0)
        return series

    def _evaluated(self, shift: Shift) -> pd.Series:
        """The code inside a shift, run on every row that has its variables."""
        transform, size = self.transforms[shift.text], len(self.frame)
        variables = read_variables([shift.inner], self.frame, transform.context, self.columns)
        rows = self.timeline.rows
        rows = rows[complete(variables.columns.values(), size)[rows]]
        if not len(rows):
            return self._missing()
        present = variables.at(rows)
        value = transform.apply(present) if self.fitted else transform.fit(present)
        positions = np.full(size, -1)
        positions[rows] = np.arange(len(rows))
        if isinstance(value, Categories) and not shift.inner.text.startswith("C("):
            return _take(pd.Series(value.values), positions)
        if isinstance(value, Categories) or len(value.names) != 1:
            raise DataError(
                f"{shift.text} must move one column. Put the lag inside, as in C(lag(kind)) or "
                "poly(lag(x), 2)."
            )
        if not self.fitted:
            errors = rounding.of_variables(variables, rows) | self.errors
            self.errors[shift.text] = rounding.of_transform(transform, present, errors)
        # An undefined value would pass for a missing one as NaN. As infinity it is refused.
        numbers = np.where(np.isnan(value.column(0)), np.inf, value.column(0))
        return _take(pd.Series(numbers), positions)

    def _missing(self) -> pd.Series:
        return pd.Series(np.full(len(self.frame), np.nan))


def _take(series: pd.Series, rows: Array) -> pd.Series:
    """The values in these rows, and missing ones for -1."""
    if series.dtype.kind in "iub":
        series = series.convert_dtypes()
    values: Any = series.to_numpy() if isinstance(series.dtype, np.dtype) else series.array
    return pd.Series(pd.api.extensions.take(values, rows, allow_fill=True), name=series.name)


def _fill(values: pd.Series, fallback: pd.Series) -> pd.Series:
    if values.isna().all():
        return fallback
    if values.dtype != fallback.dtype:
        values, fallback = values.astype(object), fallback.astype(object)
    return values.where(values.notna(), fallback)


def _difference(shift: Shift, current: pd.Series, shifted: pd.Series) -> pd.Series:
    later, earlier = as_variable(current), as_variable(shifted)
    if isinstance(later, pd.Categorical) or isinstance(earlier, pd.Categorical):
        raise DataError(f"{shift.text} needs numbers, and {shift.inner.text} holds categories.")
    with np.errstate(invalid="ignore"):  # ∞ − ∞ must stay undefined, and not become missing
        return pd.Series(np.where(np.isinf(later) & np.isinf(earlier), np.inf, later - earlier))
