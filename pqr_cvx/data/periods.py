"""The spacing of the periods: the step by which a lag moves."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from pqr_cvx.arrays import Array
from pqr_cvx.data.frame import DATES, inferred_type
from pqr_cvx.errors import DataError

JITTER = 0.02  # of a step: how far rounding, as of months written 2020.083, may move a period
RECURRENCES = 3  # evenly spaced gaps that make a cycle. Two can be a coincidence
# In codes such as 20204, 202012 and 20201231: what the digits after the year count up to.
CALENDAR_CODES = {10: range(4, 5), 100: range(12, 54), 10_000: range(1201, 1232)}


def chronological(periods: pd.Index) -> bool:
    """Whether sorted periods are in order of time, as "10/1/2020" and "9/1/2020" are not."""
    if isinstance(periods, pd.CategoricalIndex) or periods.inferred_type != "string":
        return True
    text = periods.to_series()
    year_first = text.str.fullmatch(r"\d{4}(\D{1,2}\d+)+").all() and text.str.len().nunique() == 1
    return bool(year_first or pd.to_numeric(text, errors="coerce").notna().all())


@dataclass(frozen=True, eq=False)
class Clock:
    """Counts periods in whole steps, or ticks, from the sample's first."""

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
                f"first period, {self.sample[0]}, so it has no lag. {advice(self.sample)}"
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
            return pd.to_numeric(periods.astype(object)).to_numpy(float)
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
        """The period before a gap that may be the calendar's doing, and not missing data.

        Our rule: a gap that every individual shares is suspect if it recurs in a cycle, as nights
        and holidays do. A short panel cannot show a cycle, so the two commonest, weekends and the
        turn of the year in a code such as 202012, are suspect at first sight.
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


def advice(periods: pd.Index) -> str:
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
    """By gap: whether it starts at a phase of some cycle at which no period ever falls."""
    cycles, counts = np.unique(np.diff(ticks[gaps + 1]), return_counts=True)
    if counts.max(initial=0) < RECURRENCES - 1:
        return np.zeros(len(gaps), bool)
    cycle = cycles[counts.argmax()]
    return ~np.isin((ticks[gaps] + 1) % cycle, ticks % cycle)


def _turns_of_the_year(numbers: Array, gaps: Array) -> Array:
    """By gap: whether it reads as the start of a new year, as from 202012 to 202101."""
    for base, last_parts in CALENDAR_CODES.items():
        for codes in (numbers, np.round(numbers * base, 1)):  # the second reads 2020.4 as 20204
            year, part = np.divmod(codes, base)
            turns = np.diff(year)[gaps] == 1
            if turns.any() and part.min() >= 1 and part.max() in last_parts:
                return turns
    return np.zeros(len(gaps), bool)


def _kind(periods: pd.Index) -> str:
    """How the periods are held: "dates", "durations", "numbers", "text" or a period dtype."""
    inferred = inferred_type(periods.to_series())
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
            f"as {periods[-1]!r}. {advice(periods)}"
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
        f"{periods[at + 1]} {reason}. {advice(periods)}"
    )
