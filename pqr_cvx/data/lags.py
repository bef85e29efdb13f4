"""Lags, leads and differences: by period, and never across a gap or an individual.

A ``Clock`` numbers the periods, a ``Timeline`` finds an individual's row in a given period, and
``Lags`` makes the shifted columns.
"""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from pqr_cvx.arrays import Array
from pqr_cvx.data import rounding_error
from pqr_cvx.data.factors import Categories, Transform, Variables, complete, read_variables
from pqr_cvx.data.formula import Shift
from pqr_cvx.data.frame import DATES, Coded, Frame, as_variable, factorize
from pqr_cvx.errors import DataError

ONE_STEP_APART = 0.1  # at least this share of individuals' successive rows must be one step apart
JITTER = 0.02  # of a step: how far rounding, as of months written 2020.083, may move a period
RECURRENCES = 3  # evenly spaced gaps that make a cycle. Two can be a coincidence
# In codes such as 20204, 202012 and 20201231: what the digits after the year count up to.
CALENDAR_CODES = {10: range(4, 5), 100: range(12, 54), 10_000: range(1201, 1232)}


class Timeline:
    """Finds a frame's rows by individual and period."""

    def __init__(self, entity: Coded | None, time: Coded, clock: "Clock") -> None:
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
        keys = np.append(self.keys, [-2, -2])  # sentinels, for searches that end past the last key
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
                f"{_advice(labels)}"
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
                levels, changes = as_variable(current), shifted.to_numpy()
                self.errors[shift.text] = rounding_error.of_difference(error, levels, changes)
        self.columns[shift.text] = shifted.rename(shift.text)

    def _unshifted(self, shift: Shift) -> pd.Series:
        """The x of ``lag(x)``, in each row's own period."""
        inner = shift.inner
        absent = set(inner.names) - self.frame.names.keys()
        if self.fitted and absent & self.fitted.frame.names.keys():
            return self._missing()  # a forecast's rows need not hold the outcome
        if inner.code:
            return self._evaluated(shift)
        series = self.columns[inner.text] if inner.shifts else self.frame.column(inner.text)
        if not self.fitted and series.dtype.kind == "f" and len(self.timeline.rows):
            variable = Variables({inner.text: as_variable(series)}, len(series))
            errors = rounding_error.of_variables(variable, self.timeline.rows) | self.errors
            self.errors[shift.text] = errors.get(inner.text, 0.0)
        return series

    def _evaluated(self, shift: Shift) -> pd.Series:
        """The f(x) of ``lag(f(x))``, on every row where x is present."""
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
            errors = rounding_error.of_variables(variables, rows) | self.errors
            self.errors[shift.text] = rounding_error.of_transform(transform, present, errors)
        # NaN would drop the row as missing, so undefined values become infinity, which is refused.
        numbers = np.where(np.isnan(value.matrix), np.inf, value.matrix)[:, 0]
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


# The spacing of the periods


def chronological(periods: pd.Index) -> bool:
    """Whether sorted periods are in order of time, as "10/1/2020" and "9/1/2020" are not."""
    if isinstance(periods, pd.CategoricalIndex) or periods.inferred_type != "string":
        return True
    text = periods.to_series()
    year_first = text.str.fullmatch(r"\d{4}(\D{1,2}\d+)+").all() and text.str.len().nunique() == 1
    return bool(year_first or pd.to_numeric(text, errors="coerce").notna().all())


@dataclass(frozen=True, eq=False)
class Clock:
    """Numbers the periods by their ticks: the whole steps since the sample's first period."""

    unit: str  # "category", "number", "period", "duration", "second", "day" or "month"
    sample: pd.Index  # the sample's periods: sorted and distinct
    origin: float = 0.0
    step: float = 1.0

    @classmethod
    def of(cls, periods: pd.Index) -> "Clock":
        """The clock whose step is the shortest distance between these periods."""
        clock = cls(_unit(periods), periods)
        times = clock._times(periods)
        if clock.unit == "category" or len(times) < 2:
            return replace(clock, origin=times[0] if len(times) else 0.0)
        steps = _steps(periods, times)
        if (at := clock._calendar_gap(times, steps)) is not None:
            reason = "may be consecutive, since the gap between them follows the calendar"
            raise _ambiguous(periods, at, reason)
        return replace(clock, origin=times[0], step=(times[-1] - times[0]) / steps.sum())

    def ticks(self, periods: pd.Index) -> Array:
        """Each period's number of steps from the sample's first."""
        steps = (self._times(periods) - self.origin) / self.step
        if (between := ~(np.abs(steps - np.round(steps)) <= 10 * JITTER)).any():
            raise DataError(
                f"{periods.name} = {periods[between][0]} is not a whole number of steps from the "
                f"first period, {self.sample[0]}, so it has no lag. {_advice(self.sample)}"
            )
        return np.round(steps).astype(np.int64)

    def _times(self, periods: pd.Index) -> Array:
        """The periods in this clock's unit."""
        if self.unit == "category":
            return _ranks(periods, self.sample)
        if not len(periods):
            return np.zeros(0)
        if _kind(periods) != _kind(self.sample):
            raise DataError(f"Hold {periods.name} as it was held in the fit: {_kind(self.sample)}.")
        if self.unit == "number":
            return np.asarray(pd.to_numeric(periods.to_numpy(object)), float)
        if self.unit == "period":
            return pd.PeriodIndex(periods).asi8.astype(float)  # type: ignore[attr-defined]
        if self.unit == "duration":
            return pd.to_timedelta(periods.astype(object)).total_seconds().to_numpy()
        if self.unit == "second":
            instants = pd.to_datetime(periods.astype(object), utc=True)
            return (instants - pd.Timestamp(0, tz="UTC")).total_seconds().to_numpy()
        calendar = "datetime64[M]" if self.unit == "month" else "datetime64[D]"
        return _local_dates(periods).to_numpy().astype(calendar).astype(np.int64).astype(float)

    def _calendar_gap(self, times: Array, steps: Array) -> int | None:
        """The position of the period before a calendar gap, such as a weekend, or None.

        Our rule: a gap that every individual shares is suspect if it recurs in a cycle, as nights
        and holidays do. A short panel cannot show a cycle, so the two commonest, weekends and the
        turn of the year in a code such as 202012, are suspect even if seen once.
        """
        gaps = np.flatnonzero(steps > 1)
        if not len(gaps):
            return None
        suspect = _recurring(np.append(0, steps.cumsum()), gaps)
        if self.unit == "number":
            suspect |= _turns_of_the_year(times, gaps)
        elif self.unit == "day" or _kind(self.sample) == "period[D]":
            weekday = (times + 3) % 7  # day 0 was a Thursday
            suspect |= (weekday.max() < 5) & (np.diff(times)[gaps] == 3) & (steps[gaps] == 3)
        return int(gaps[suspect][0]) if suspect.any() else None


def _advice(periods: pd.Index) -> str:
    """How to hold these periods so that their spacing is clear."""
    ordered = "an ordered category if each one follows the one before"
    if _kind(periods) in ("numbers", "text"):
        return f"Hold the periods as dates or as consecutive integers, or as {ordered}."
    year = f'data["{periods.name}"].dt.year'
    return f"Number the periods, as {year} does for yearly rows, or make them {ordered}."


def _steps(periods: pd.Index, times: Array) -> Array:
    """The distance from each period to the next, as a multiple of the shortest."""
    distances = np.diff(times)
    shortest = int(distances.argmin())
    if distances[shortest] <= 0:
        raise _ambiguous(periods, shortest, "are the same period")
    steps = np.round(distances / distances[shortest])
    uneven = np.abs(distances / distances[shortest] - steps) > JITTER * np.minimum(steps, 10)
    if uneven.any():
        first, second = periods[shortest : shortest + 2]
        reason = f"are not a whole number of steps apart, if {first} to {second} is one step"
        raise _ambiguous(periods, int(uneven.argmax()), reason)
    return steps


def _recurring(ticks: Array, gaps: Array) -> Array:
    """Which gaps recur: they start at a phase of the gaps' commonest cycle that no period has."""
    cycles, counts = np.unique(np.diff(ticks[gaps + 1]), return_counts=True)
    if counts.max(initial=0) < RECURRENCES - 1:
        return np.zeros(len(gaps), bool)
    cycle = cycles[counts.argmax()]
    return ~np.isin((ticks[gaps] + 1) % cycle, ticks % cycle)


def _turns_of_the_year(numbers: Array, gaps: Array) -> Array:
    """Which gaps look like a new year in a date code, as from 202012 to 202101."""
    for base, last_parts in CALENDAR_CODES.items():
        for codes in (numbers, np.round(numbers * base, 1)):  # the second reads 2020.4 as 20204
            year, part = np.divmod(codes, base)
            turns = np.diff(year)[gaps] == 1
            if turns.any() and part.min() >= 1 and part.max() in last_parts:
                return turns
    return np.zeros(len(gaps), bool)


def _kind(periods: pd.Index) -> str:
    """How the periods are held: "dates", "durations", "numbers", "text" or a period dtype."""
    if periods.dtype.kind in "iu":
        return "numbers"
    inferred = pd.api.types.infer_dtype(periods.astype(object))
    if inferred == "period":
        return str(pd.PeriodIndex(periods).dtype)
    if inferred in DATES:
        return "dates"
    if inferred.startswith("timedelta"):
        return "durations"
    numbers = pd.to_numeric(periods.astype(object), errors="coerce")
    return "numbers" if np.isfinite(numbers.to_numpy(float)).all() else "text"


def _unit(periods: pd.Index) -> str:
    """Dates are counted in months if they keep their place in the month, and else in days."""
    if isinstance(periods, pd.CategoricalIndex):
        return "category"
    kind = _kind(periods)
    if kind == "text":
        raise DataError(
            f"Lags need to know which period follows which, and {periods.name} holds labels such "
            f"as {periods[-1]!r}. {_advice(periods)}"
        )
    if kind != "dates":
        return {"numbers": "number", "durations": "duration"}.get(kind, "period")
    dates = _local_dates(periods)
    if not dates.normalize().is_unique:
        return "second"
    # A month's first or last working day moves by up to four days.
    steady = min(np.ptp(dates.day), np.ptp(dates.days_in_month - dates.day)) <= 4
    return "month" if steady and (dates.year * 12 + dates.month).is_unique else "day"


def _local_dates(periods: pd.Index) -> pd.DatetimeIndex:
    return pd.DatetimeIndex(periods.astype(object)).tz_localize(None)


def _ranks(periods: pd.Index, sample: pd.Index) -> Array:
    """Positions among the declared categories, which new rows may add to at the end."""
    declared = pd.CategoricalIndex(sample).categories
    if isinstance(periods, pd.CategoricalIndex):
        extended = periods.categories[: len(declared)].equals(declared)
        declared = periods.categories if extended else declared
    ranks = declared.get_indexer(periods.astype(object))
    return np.where(ranks < 0, np.nan, ranks)


def _ambiguous(periods: pd.Index, at: int, reason: str) -> DataError:
    return DataError(
        f"The spacing of {periods.name} is ambiguous, so lags cannot be taken: {periods[at]} and "
        f"{periods[at + 1]} {reason}. {_advice(periods)}"
    )
