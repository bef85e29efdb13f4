"""How far apart periods are: the step by which a lag moves."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from pqr_cvx.arrays import Array
from pqr_cvx.data.frame import DATES, contents
from pqr_cvx.errors import DataError

JITTER = 0.02  # of a step: what rounding, as of months written 2020.083, may move a period by
WAY_OUT = (
    "Hold the periods as dates, as pandas periods or as consecutive integers, or as an ordered "
    "category if each one follows the one before."
)


def chronological(periods: pd.Index) -> bool:
    """Whether sorted periods are in order of time, as "10/1/2020" and "9/1/2020" are not."""
    if isinstance(periods, pd.CategoricalIndex) or periods.inferred_type != "string":
        return True
    text = periods.to_series()
    year_first = text.str.fullmatch(r"\d{4}(\D{1,2}\d+)+").all() and text.str.len().nunique() == 1
    return bool(year_first or pd.to_numeric(text, errors="coerce").notna().all())


@dataclass(frozen=True, eq=False)
class Clock:
    """Counts periods in whole steps from the first."""

    unit: str  # what periods are measured in: see ``_unit``
    sample: pd.Index  # the periods that it was set by
    origin: float = 0.0
    step: float = 1.0

    @classmethod
    def of(cls, periods: pd.Index) -> "Clock":
        """The clock whose step is the common spacing of these sorted, distinct periods."""
        clock = cls(_unit(periods), periods)
        times = clock._measured(periods)
        if clock.unit == "category" or len(times) < 2:
            return replace(clock, origin=times[0] if len(times) else 0.0)
        gaps = np.diff(times)
        if clock.unit == "number":
            _refuse_calendar_codes(periods, times)
        if clock.unit == "day":
            _refuse_working_days(periods, times)
        shortest = int(gaps.argmin())
        if gaps[shortest] <= 0:
            raise _ambiguous(periods, shortest, "are the same period")
        steps = np.round(gaps / gaps[shortest])
        uneven = np.abs(gaps / gaps[shortest] - steps) > JITTER * np.minimum(steps, 10)
        if uneven.any():
            first, second = periods[shortest : shortest + 2]
            unlike = f"are not a whole number of steps apart, if {first} to {second} is one step"
            raise _ambiguous(periods, int(uneven.argmax()), unlike)
        return replace(clock, origin=times[0], step=(times[-1] - times[0]) / steps.sum())

    def ticks(self, periods: pd.Index) -> Array:
        """Each period's number of steps from the first."""
        steps = (self._measured(periods) - self.origin) / self.step
        if (between := ~(np.abs(steps - np.round(steps)) <= 10 * JITTER)).any():
            raise DataError(
                f"{periods.name} = {periods[between][0]} is not a whole number of steps from the "
                f"first period, {self.sample[0]}, so it has no lag. {WAY_OUT}"
            )
        return np.round(steps).astype(np.int64)

    def _measured(self, periods: pd.Index) -> Array:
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
        return _local(periods).to_numpy().astype(calendar).astype(np.int64).astype(float)


def _kind(periods: pd.Index) -> str:
    held = contents(periods.to_series())
    if held == "period":
        return str(pd.PeriodIndex(periods).dtype)
    if held in DATES:
        return "dates"
    if held.startswith("timedelta"):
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
            f"as {periods[-1]!r}. {WAY_OUT}"
        )
    if kind != "dates":
        return {"numbers": "number", "durations": "duration"}.get(kind, "period")
    dates = _local(periods)
    if not dates.normalize().is_unique:
        return "second"
    # A month's first or last working day moves by up to four days.
    steady = min(np.ptp(dates.day), np.ptp(dates.days_in_month - dates.day)) <= 4
    return "month" if steady and (dates.year * 12 + dates.month).is_unique else "day"


def _local(periods: pd.Index) -> pd.DatetimeIndex:
    return pd.DatetimeIndex(periods.astype(object)).tz_localize(None)


def _ranks(periods: pd.Index, sample: pd.Index) -> Array:
    """Positions among the declared categories, which new rows may add to at the end."""
    declared = pd.CategoricalIndex(sample).categories
    if isinstance(periods, pd.CategoricalIndex):
        extended = periods.categories[: len(declared)].equals(declared)
        declared = periods.categories if extended else declared
    ranks = declared.get_indexer(periods.astype(object))
    return np.where(ranks < 0, np.nan, ranks)


def _refuse_calendar_codes(periods: pd.Index, times: Array) -> None:
    """Refuse a year with a quarter, month, week or day after it: 20204, 202012, 2020.4."""
    for per_year, most in ((10, 4), (100, 53), (10_000, 1231)):
        for codes in (times, np.round(times * per_year, 1)):  # the second reads 2020.4 as 20204
            year, part = np.divmod(codes, per_year)
            plausible = (year >= 1000) & (year < 2500) & (part >= 1) & (part <= most)
            if not plausible.all() or (part % 1).any() or part.min() == part.max():
                continue
            # Within a year, only the days of different months are spaced unevenly.
            block = codes // 100 if per_year == 10_000 else year
            if np.diff(block).any():
                at = int(np.flatnonzero(np.diff(block))[0])
                raise _ambiguous(periods, at, "look like calendar codes, which skip numbers")


def _refuse_working_days(periods: pd.Index, days: Array) -> None:
    weekend = np.diff(days) == 3
    if np.diff(days).min() == 1 and weekend.any() and _local(periods).day_of_week.max() < 5:
        raise _ambiguous(
            periods, int(weekend.argmax()), "may be one working day apart, or three days"
        )


def _ambiguous(periods: pd.Index, at: int, reason: str) -> DataError:
    return DataError(
        f"The spacing of {periods.name} is ambiguous, so lags cannot be taken: {periods[at]} and "
        f"{periods[at + 1]} {reason}. {WAY_OUT}"
    )
