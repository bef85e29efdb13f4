"""Columns as users hold them become plain NumPy-backed ones."""

from collections.abc import Callable, Hashable
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
from pandas.io.stata import StataMissingValue

from pqr_cvx.arrays import Array
from pqr_cvx.data.labels import cleaned
from pqr_cvx.errors import DataError
from pqr_cvx.validation import listing, nearest

DATES = ("datetime", "datetime64", "date", "period")
DAY = pd.Timedelta(days=1)
DECORATION = r"[\s,.%$€£'’()−]|^-|-$"  # what a spreadsheet puts in and around a number's digits
COPY_ON_WRITE = int(pd.__version__.partition(".")[0]) >= 3


class Frame:
    """The user's table, out of reach of later edits. A column is converted only when it is read."""

    def __init__(self, data: Any) -> None:
        if isinstance(data, pd.DataFrame):
            self.table: Any = data.copy(deep=not COPY_ON_WRITE)
            self.index: pd.Index = self.table.index
            names = [*data.columns.tolist(), *(n for n in data.index.names if n is not None)]
        else:
            other = nw.from_native(data, eager_only=True, pass_through=True)
            if not isinstance(other, nw.DataFrame):
                kind = type(data).__name__
                raise DataError(f"data must be a pandas or polars DataFrame, not {kind}.")
            self.table, self.index = other.clone().to_native(), pd.RangeIndex(len(other))
            names = other.columns
        self.names: dict[Hashable, None] = dict.fromkeys(names)  # columns, then index levels

    def __len__(self) -> int:
        return len(self.index)


def column(frame: Frame, name: Hashable) -> pd.Series:
    """A column, or failing that an index level."""
    if not isinstance(name, Hashable):
        raise DataError(f"Give the name of a column, not a {type(name).__name__}.")
    if name not in frame.names:
        known = listing(map(repr, frame.names)) if frame.names else "none"
        hint = nearest(name, frame.names) or f" It has {known}."
        raise DataError(f"The data has no column {name!r}.{hint}")
    if not isinstance(frame.table, pd.DataFrame):
        other = nw.from_native(frame.table, eager_only=True).get_column(str(name))
        return pd.Series(_converted(other), name=name)
    if name in frame.table.columns:
        values = frame.table[name]
    else:
        values = pd.Series(frame.index.get_level_values(name), name=name)  # type: ignore[arg-type]
    if values.ndim > 1:
        raise DataError(f"The data has several columns named {name!r}.")
    if isinstance(values.dtype, pd.ArrowDtype) and hasattr(values.dtype.pyarrow_dtype, "ordered"):
        return pd.Series(_decoded(values.array.__arrow_array__()), name=name)
    return _without_stata_codes(values) if values.dtype == object else values


def _converted(values: nw.Series[Any]) -> Any:
    """Another library's column, without needing pyarrow."""
    dtype = values.dtype
    if dtype.is_nested():
        raise DataError(f"{values.name} must hold one value in each row, not a {dtype}.")
    if isinstance(dtype, nw.Enum):
        return pd.Categorical(values.to_numpy(), list(dtype.categories), ordered=True)
    if dtype == nw.Categorical and values.implementation.is_pyarrow():
        return _decoded(values.to_native())
    if dtype in (nw.Int128, nw.UInt128):  # NumPy has no such type
        return np.array(values.to_list(), object)
    if dtype.is_integer() and values.null_count():  # as floats, long ids would merge
        return pd.arrays.IntegerArray(values.fill_null(0).to_numpy(), values.is_null().to_numpy())
    return values.to_numpy()


def _decoded(dictionary: Any) -> Any:
    """An Arrow dictionary column. Unless it is ordered, its own order is only that of the rows."""
    if dictionary.type.ordered:
        return dictionary.to_pandas().array
    return pd.Categorical(dictionary.cast(dictionary.type.value_type).to_pylist())


def _without_stata_codes(values: pd.Series) -> pd.Series:
    """Stata's ``.`` and ``.a`` to ``.z``, which ``convert_missing=True`` keeps, are missing."""
    if pd.api.types.infer_dtype(values) not in ("mixed", "mixed-integer"):
        return values
    coded = np.array([isinstance(value, StataMissingValue) for value in values])
    return values.mask(coded) if coded.any() else values


def plain(values: pd.Series, categorical: bool = False) -> Any:
    """Floats for numbers of any dtype, days since 1970 for dates, or else a Categorical.

    Text that is mostly numbers is refused unless the formula asked for categories.
    """
    dtype = values.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return cleaned(values).array
    if categorical and dtype.kind == "M":
        dated = _categories(values)
        return dated.rename_categories(lambda date: str(date).removesuffix(" 00:00:00"))
    if categorical and isinstance(dtype, np.dtype) and dtype.kind in "iu":
        return pd.Categorical(values)
    if categorical:
        whole = dtype.kind in "fO" and _is_whole(values)
        return _categories(values.astype("Int64") if whole else cleaned(values))
    if dtype.kind in "iufb":
        return values.to_numpy(float) if isinstance(dtype, np.dtype) else _floats(values)
    if dtype.kind == "c":
        raise DataError(f"{values.name} holds complex numbers.")
    kind = contents(values)
    if kind in DATES:
        return _by_level(values, _days)
    if kind in ("timedelta", "timedelta64"):
        return _by_level(values, lambda spans: _floats(pd.to_timedelta(spans) / DAY))
    if kind in ("mixed", "unknown-array"):
        cleaned(values)  # refuses lists
    codes, levels = pd.factorize(values)
    levels = levels.astype(object)
    if not any(isinstance(level, str) for level in levels):
        return _floats(values)
    _refuse_numbers_as_text(values.name, levels, np.bincount(codes[codes >= 0]))
    return _categories(cleaned(values))


def _by_level(values: pd.Series, convert: Callable[[pd.Series], Any]) -> Any:
    """``convert(values)`` as Python objects, at the cost of converting only the distinct ones."""
    codes, levels = pd.factorize(values)
    return pd.api.extensions.take(convert(pd.Series(levels).astype(object)), codes, allow_fill=True)


def _categories(values: pd.Series) -> pd.Categorical:
    return _by_level(values, pd.Categorical)


def _days(dates: pd.Series) -> Array:
    """Days since 1970. A period counts from its start."""
    if contents(dates) == "period":
        dates = pd.Series(pd.PeriodIndex(dates).to_timestamp())
    return _floats((pd.to_datetime(dates, utc=True) - pd.Timestamp(0, tz="UTC")) / DAY)


def _refuse_numbers_as_text(name: Hashable, levels: pd.Index, rows: Array) -> None:
    """Refuse text that is mostly numbers. Each of its distinct values has so many ``rows``."""
    bare = pd.Series(levels.astype(str), dtype=object).str.replace(DECORATION, "", regex=True)
    numeric = pd.to_numeric(bare, errors="coerce").notna().to_numpy()
    blank = bare.str.lower().isin(["", "na", "n/a", "#n/a", "nan", "null"]).to_numpy()
    if rows[numeric].sum() > rows[~numeric & ~blank].sum():
        is_text = np.array([isinstance(level, str) for level in levels])
        odd = is_text & pd.to_numeric(pd.Series(levels), errors="coerce").isna().to_numpy()
        raise DataError(
            f"{name} holds numbers as text, such as {levels[odd if odd.any() else is_text][0]!r}. "
            f"Convert it with pandas.to_numeric, or write C({name}) if its values are categories."
        )


def contents(values: pd.Series) -> str:
    """pandas' name for what a column holds, whatever its dtype."""
    return pd.api.types.infer_dtype(values.dropna().iloc[:1000].astype(object))


def _floats(values: pd.Series) -> Array:
    return values.astype(object if values.dtype.kind == "O" else values.dtype).to_numpy(
        float, na_value=np.nan
    )


def _is_whole(values: pd.Series) -> bool:
    """Whether these are integers that a missing value turned into floats."""
    seen = values.dropna()
    if pd.api.types.infer_dtype(seen) not in ("floating", "mixed-integer-float"):
        return False
    floats = seen.to_numpy(float)
    return bool((np.abs(floats) < 2**53).all() and (floats % 1 == 0).all())
