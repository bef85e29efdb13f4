"""Columns as users hold them become plain NumPy-backed ones."""

import unicodedata
from collections.abc import Hashable
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
from pandas.io.stata import StataMissingValue

from pqr_cvx.arguments import listing, nearest
from pqr_cvx.arrays import Array
from pqr_cvx.errors import DataError

DATES = ("datetime", "datetime64", "date", "period")
INVISIBLE = " \t\r\n\0\u200b\ufeff"
DECORATION = r"[\s,.%$€£'’()−]|^-|-$"  # what a spreadsheet puts in and around a number's digits


def as_frame(data: Any) -> pd.DataFrame:
    """A pandas frame that later edits to the user's own do not reach."""
    if isinstance(data, pd.DataFrame):
        copy_on_write = int(pd.__version__.partition(".")[0]) >= 3
        return data.copy(deep=not copy_on_write)
    other = nw.from_native(data, eager_only=True, pass_through=True)
    if not isinstance(other, nw.DataFrame):
        raise DataError(f"data must be a pandas or polars DataFrame, not {type(data).__name__}.")
    return pd.DataFrame({name: _converted(other[name]) for name in other.columns})


def _converted(values: nw.Series[Any]) -> Any:
    """Another library's column, without needing pyarrow."""
    if isinstance(values.dtype, nw.Enum):
        return pd.Categorical(values.to_numpy(), list(values.dtype.categories), ordered=True)
    if values.dtype.is_integer() and values.null_count():  # as floats, long ids would merge
        return pd.arrays.IntegerArray(values.fill_null(0).to_numpy(), values.is_null().to_numpy())
    return values.to_numpy()


def names(frame: pd.DataFrame) -> list[Hashable]:
    return [*frame.columns.tolist(), *(name for name in frame.index.names if name is not None)]


def column(frame: pd.DataFrame, name: Hashable) -> pd.Series:
    """A column, or failing that an index level."""
    if not isinstance(name, Hashable):
        raise DataError(f"Give the name of a column, not a {type(name).__name__}.")
    if name in frame.columns:
        values = frame[name]
        if values.ndim > 1:
            raise DataError(f"The data has several columns named {name!r}.")
        return _without_stata_codes(values) if values.dtype == object else values
    if name is not None and name in frame.index.names:
        return pd.Series(frame.index.get_level_values(name), name=name)  # type: ignore[arg-type]
    known = names(frame)
    hint = nearest(name, known) or f" It has {listing(map(repr, known)) if known else 'none'}."
    raise DataError(f"The data has no column {name!r}.{hint}")


def _without_stata_codes(values: pd.Series) -> pd.Series:
    """Stata's ``.`` and ``.a`` to ``.z``, which ``convert_missing=True`` keeps, are missing."""
    if pd.api.types.infer_dtype(values) not in ("mixed", "mixed-integer"):
        return values
    coded = np.array([isinstance(value, StataMissingValue) for value in values])
    return values.mask(coded) if coded.any() else values


def labels(values: pd.Series) -> pd.Series:
    """A column of ids or categories, in which no label is spelt in two ways.

    Blank text, as Stata writes a missing string, is missing.
    """
    if values.dtype.kind not in "OU":
        return values
    declared = isinstance(values.dtype, pd.CategoricalDtype)
    first: dict[str, Any] = {}
    blanks, levels = [], values.unique()
    for level in levels[~pd.isna(levels)].tolist():
        key = unicodedata.normalize("NFKC", str(level)).strip(INVISIBLE)
        if not key:
            blanks.append(level)
            continue
        key = key if declared else key.casefold().removesuffix(".")
        if (other := first.setdefault(key, level)) is not level:
            raise DataError(
                f"{values.name} holds both {other!a} and {level!a}, which would count as different."
                " Give them one spelling and type."
                + " If they do differ, use .astype('category')."
                * (not declared)
            )
    return values.mask(values.isin(blanks)) if blanks else values


def plain(values: pd.Series, categorical: bool = False) -> Any:
    """Floats for numbers of any dtype, days since 1970 for dates, or else a Categorical.

    Text that is mostly numbers is refused unless the formula asked for categories.
    """
    dtype = values.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return labels(values).array
    if categorical and dtype.kind == "M":
        dated = pd.Categorical(values.astype(object))
        return dated.rename_categories(lambda date: str(date).removesuffix(" 00:00:00"))
    if categorical:
        whole = dtype.kind in "fO" and _is_whole(values)
        return pd.Categorical((values.astype("Int64") if whole else labels(values)).astype(object))
    if dtype.kind in "iufb":
        return values.to_numpy(float) if isinstance(dtype, np.dtype) else _floats(values)
    if dtype.kind == "c":
        raise DataError(f"{values.name} holds complex numbers.")
    kind = contents(values)
    if kind in DATES:
        dates = values.dt.to_timestamp() if kind == "period" else values
        since = pd.to_datetime(dates.astype(object), utc=True) - pd.Timestamp(0, tz="UTC")
        return _floats(since / pd.Timedelta(days=1))
    if kind in ("timedelta", "timedelta64"):
        return _floats(pd.to_timedelta(values.astype(object)) / pd.Timedelta(days=1))
    codes, levels = pd.factorize(values.astype(object))
    is_text = np.array([isinstance(level, str) for level in levels], bool)
    if not is_text.any():
        return _floats(values)
    bare = pd.Series(levels.astype(str), dtype=object).str.replace(DECORATION, "", regex=True)
    numeric = pd.to_numeric(bare, errors="coerce").notna().to_numpy()
    blank = bare.str.lower().isin(["", "na", "n/a", "#n/a", "nan", "null"]).to_numpy()
    rows = np.bincount(codes[codes >= 0], minlength=len(levels))
    if rows[numeric].sum() > rows[~numeric & ~blank].sum():
        odd = is_text & pd.to_numeric(pd.Series(levels), errors="coerce").isna().to_numpy()
        raise DataError(
            f"{values.name} holds numbers as text, such as "
            f"{levels[odd if odd.any() else is_text][0]!r}. Convert it with pandas.to_numeric, "
            f"or write C({values.name}) if its values are categories."
        )
    return pd.Categorical(labels(values).astype(object))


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


def codes(values: pd.Series, keep: Array, ordered: bool = False) -> tuple[Array, pd.Index]:
    """The kept rows' positions among the sorted labels that occur, and those labels.

    For periods (``ordered``), categories keep their own order and numbers held as text sort as
    numbers.
    """
    dtype = values.dtype
    raw: Any = values.to_numpy() if isinstance(dtype, np.dtype) else values.array
    if isinstance(dtype, pd.CategoricalDtype) and not (ordered and dtype.ordered):
        raw = np.asarray(raw)
    found, seen = pd.factorize(raw[keep], sort=True)
    index = pd.Index(seen, name=values.name)
    if ordered and index.inferred_type == "string" and not getattr(dtype, "ordered", False):
        numbers = pd.to_numeric(index.to_numpy(), errors="coerce")
        if not np.isnan(numbers).any():
            order = np.argsort(numbers)
            return np.argsort(order)[found], index[order]
    return found, index


def chronological(periods: pd.Index) -> bool:
    """Whether sorted periods are in order of time, as "10/1/2020" and "9/1/2020" are not."""
    if isinstance(periods, pd.CategoricalIndex) or periods.inferred_type != "string":
        return True
    text = periods.to_series()
    year_first = text.str.fullmatch(r"\d{4}(\D{1,2}\d+)+").all() and text.str.len().nunique() == 1
    return bool(year_first or pd.to_numeric(text, errors="coerce").notna().all())
