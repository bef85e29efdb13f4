"""Lags, leads and differences: by period, and never across a gap or an individual."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pqr_cvx.arrays import Array
from pqr_cvx.data import noise
from pqr_cvx.data.evaluation import Categories, Transform, complete, gather
from pqr_cvx.data.expressions import Shift
from pqr_cvx.data.frame import Frame, column, plain
from pqr_cvx.data.labels import Coded, coded
from pqr_cvx.data.periods import WAY_OUT, Clock
from pqr_cvx.data.rows import repeated
from pqr_cvx.errors import DataError

ONE_APART = 0.1  # the share of neighbouring rows one step apart, under which the step is in doubt


@dataclass(frozen=True, eq=False)
class Timeline:
    """Finds a frame's rows by individual and period."""

    who: Coded
    when: Coded
    ticks: Array  # of each period
    order: Array  # the rows that have both, sorted
    keys: Array  # a number for each of those rows' individual and period

    @classmethod
    def of(cls, who: Coded | None, when: Coded, clock: Clock) -> "Timeline":
        who = who or Coded(np.zeros(len(when.codes), int), pd.Index([0]))
        ticks = clock.ticks(when.labels)
        distinct, period = np.unique(ticks, return_inverse=True)
        rows = np.flatnonzero((who.codes >= 0) & (when.codes >= 0))
        keys = who.codes[rows] * len(distinct) + period[when.codes[rows]]
        by_key = np.argsort(keys)
        return cls(who, when, ticks, rows[by_key], keys[by_key])

    def find(self, asking: "Timeline", back: int) -> Array:
        """For each row of ``asking``, its individual's row here ``back`` periods before, or -1."""
        distinct = pd.Index(np.unique(self.ticks))
        who = self.who.labels.get_indexer(asking.who.labels)[asking.who.codes[asking.order]]
        period = distinct.get_indexer(asking.ticks - back)[asking.when.codes[asking.order]]
        wanted = np.where((who >= 0) & (period >= 0), who * len(distinct) + period, -1)
        keys = np.append(self.keys, [-2, -2])  # so that a search may run off the end
        first = self.keys.searchsorted(wanted)
        if (several := keys[first + 1] == wanted).any():
            raise self.repeated(first[several][0])
        found, there = np.full(len(asking.when.codes), -1), keys[first] == wanted
        found[asking.order[there]] = self.order[first[there]]
        return found

    def repeated(self, at: int) -> DataError:
        who = None if self.who.labels.name is None else self.who
        return repeated(
            who, self.when, self.order[at], "Remove the repeats, which have no one lag."
        )

    def check(self, clock: Clock) -> None:
        """Refuse repeated periods, and a step that hardly any individual's rows follow."""
        if (same := np.diff(self.keys) == 0).any():
            raise self.repeated(int(same.argmax()))
        periods = self.when.codes[self.order]
        neighbours = np.flatnonzero(np.diff(self.who.codes[self.order]) == 0)
        gaps = np.diff(self.ticks[periods])[neighbours]
        if clock.unit != "category" and (gaps == 1).sum() < ONE_APART * len(gaps):
            labels, closest = self.when.labels, int(np.diff(self.ticks).argmin())
            typical = neighbours[np.argsort(gaps)[len(gaps) // 2]]
            raise DataError(
                f"The spacing of {labels.name} is ambiguous, so lags cannot be taken: "
                f"{labels[closest]} to {labels[closest + 1]} is one step, but rows mostly follow "
                f"as {labels[periods[typical + 1]]} does {labels[periods[typical]]}. {WAY_OUT}"
            )


class Lags:
    """A formula's lags as columns of a frame, taken before any row is dropped."""

    def __init__(self, frame: Frame, timeline: Timeline, clock: Clock) -> None:
        self.frame, self.timeline, self.clock = frame, timeline, clock
        self.columns: dict[str, pd.Series] = {}
        self.unshifted: dict[str, pd.Series] = {}  # what each one is the lag of
        self.transforms: dict[str, Transform] = {}
        self.errors: dict[str, float] = {}  # each one's relative rounding error

    @classmethod
    def taken(
        cls,
        shifts: Iterable[Shift],
        frame: Frame,
        who: Coded | None,
        when: Coded | None,
        context: Mapping[str, Any],
    ) -> "Lags | None":
        """The sample's lags, or None if the formula has none."""
        distinct = {shift.text: shift for shift in shifts}
        if not distinct:
            return None
        if when is None:
            first = next(iter(distinct))
            raise DataError(f"{first} needs the periods: name their column with time=.")
        for name in (text.partition("(")[0] for text in distinct):
            if callable(context.get(name)):
                raise DataError(f"{name}() is built in. Give your function in context= a new name.")
        clock = Clock.of(when.labels)
        lags = cls(frame, Timeline.of(who, when, clock), clock)
        lags.timeline.check(clock)
        for shift in distinct.values():
            if shift.inner.code:
                lags.transforms[shift.text] = Transform(shift.inner, context)
            lags._add(shift, fitted=None)
        return lags

    def on(self, shifts: Iterable[Shift], frame: Frame, entity: Hashable | None) -> "Lags":
        """New rows' lags: from those rows themselves and, failing that, from the fitted frame."""
        who = None if entity is None else coded(column(frame, entity))
        when = coded(column(frame, self.timeline.when.labels.name), ordered=True)
        lags = Lags(frame, Timeline.of(who, when, self.clock), self.clock)
        lags.transforms = self.transforms
        for shift in shifts:
            lags._add(shift, fitted=self)
        return lags

    def _add(self, shift: Shift, fitted: "Lags | None") -> None:
        now = self.unshifted[shift.text] = self._unshifted(shift, fitted)
        then = _take(now, self.timeline.find(self.timeline, shift.back))
        if fitted:
            earlier = fitted.timeline.find(self.timeline, shift.back)
            then = _filled(then, _take(fitted.unshifted[shift.text], earlier))
        if shift.difference:
            then = _difference(shift, now, then)
            if self.errors.get(shift.text):
                self.errors[shift.text] *= noise.magnified(plain(now), then.to_numpy())
        self.columns[shift.text] = then.rename(shift.text)

    def _unshifted(self, shift: Shift, fitted: "Lags | None") -> pd.Series:
        """What a shift moves, in each row's own period."""
        inner = shift.inner
        absent = set(inner.names) - self.frame.names.keys()
        if fitted and not shift.difference and absent & fitted.frame.names.keys():
            # A forecast's rows need not hold the outcome.
            return pd.Series(np.full(len(self.frame), np.nan))
        if inner.code:
            return self._evaluated(shift, learning=fitted is None)
        series = self.columns[inner.text] if inner.shifts else column(self.frame, inner.text)
        if not fitted and series.dtype.kind == "f":
            own = noise.of_variables({inner.text: plain(series)}, self.timeline.order)
            self.errors[shift.text] = (own | self.errors).get(inner.text, 0.0)
        return series

    def _evaluated(self, shift: Shift, learning: bool) -> pd.Series:
        """The code inside a shift, run on every row that has its variables."""
        inner, transform = shift.inner, self.transforms[shift.text]
        rows, size = self.timeline.order, len(self.frame)
        values = gather([inner], self.frame, transform.context, self.columns)
        rows = rows[complete(values.values(), size)[rows]]
        if not len(rows):
            return pd.Series(np.full(size, np.nan))
        result = transform.learn(values, rows) if learning else transform.apply(values, rows)
        places = np.full(size, -1)
        places[rows] = np.arange(len(rows))
        if isinstance(result, Categories) and not inner.text.startswith("C("):
            return _take(pd.Series(result.values), places)
        if isinstance(result, Categories) or len(result) != 1:
            raise DataError(
                f"{shift.text} must move one column. Put the lag inside, as in C(lag(kind)) or "
                "poly(lag(x), 2)."
            )
        if learning:
            errors = noise.of_variables(values, rows) | self.errors
            self.errors[shift.text] = noise.carried(transform, values, rows, errors)
        (numbers,) = result.values()
        # NaN would pass for missing, and drop its row. Infinity is refused wherever it is used.
        return _take(pd.Series(np.where(np.isnan(numbers), np.inf, numbers)), places)


def _take(series: pd.Series, rows: Array) -> pd.Series:
    """The values in these rows, and missing ones for -1."""
    if series.dtype.kind in "iub":
        series = series.convert_dtypes()
    values: Any = series.to_numpy() if isinstance(series.dtype, np.dtype) else series.array
    return pd.Series(pd.api.extensions.take(values, rows, allow_fill=True), name=series.name)


def _filled(own: pd.Series, fallback: pd.Series) -> pd.Series:
    if own.isna().all():
        return fallback
    if own.dtype != fallback.dtype:
        own, fallback = own.astype(object), fallback.astype(object)
    return own.where(own.notna(), fallback)


def _difference(shift: Shift, now: pd.Series, then: pd.Series) -> pd.Series:
    later, earlier = plain(now), plain(then)
    if isinstance(later, pd.Categorical) or isinstance(earlier, pd.Categorical):
        raise DataError(f"{shift.text} needs numbers, and {shift.inner.text} holds categories.")
    with np.errstate(invalid="ignore"):
        return pd.Series(np.where(np.isinf(later) & np.isinf(earlier), np.inf, later - earlier))
