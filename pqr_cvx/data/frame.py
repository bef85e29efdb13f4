"""Columns as users hold them become plain arrays: floats, categories, or codes for ids."""

import unicodedata
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
import pandas as pd
from pandas.io.stata import StataMissingValue

from pqr_cvx.arrays import Array, renumbered
from pqr_cvx.errors import DataError
from pqr_cvx.validation import listing, nearest

DATES = ("datetime", "datetime64", "date", "period")  # as ``inferred_type`` names them
DAY = pd.Timedelta(days=1)
NUMBER_FORMATTING = r"[\s,.%$€£'’()−]|^-|-$"  # what a spreadsheet puts in and around the digits
INVISIBLE = " \t\r\n\0\u200b\ufeff"
COPY_ON_WRITE = int(pd.__version__.partition(".")[0]) >= 3


class Frame:
    """A private copy of the user's table. A column is converted only when it is read."""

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

    def column(self, name: Hashable) -> pd.Series:
        """A column, or failing that an index level."""
        if not isinstance(name, Hashable):
            raise DataError(f"Give the name of a column, not a {type(name).__name__}.")
        if name not in self.names:
            known = listing(map(repr, self.names)) if self.names else "none"
            hint = nearest(name, self.names) or f" It has {known}."
            raise DataError(f"The data has no column {name!r}.{hint}")
        if not isinstance(self.table, pd.DataFrame):
            other = nw.from_native(self.table, eager_only=True).get_column(str(name))
            return pd.Series(_from_narwhals(other), name=name)
        if name in self.table.columns:
            values = self.table[name]
        else:
            values = pd.Series(self.index.get_level_values(name), name=name)  # type: ignore[arg-type]
        if values.ndim > 1:
            raise DataError(f"The data has several columns named {name!r}.")
        dtype = values.dtype
        if isinstance(dtype, pd.ArrowDtype) and hasattr(dtype.pyarrow_dtype, "ordered"):
            return pd.Series(_from_arrow_dictionary(values.array.__arrow_array__()), name=name)
        return _without_stata_codes(values) if values.dtype == object else values


def _from_narwhals(values: nw.Series[Any]) -> Any:
    """A polars or Arrow column as an array for pandas, without needing pyarrow."""
    dtype = values.dtype
    if dtype.is_nested():
        raise DataError(f"{values.name} must hold one value in each row, not a {dtype}.")
    if isinstance(dtype, nw.Enum):
        return pd.Categorical(values.to_numpy(), list(dtype.categories), ordered=True)
    if dtype == nw.Categorical and values.implementation.is_pyarrow():
        return _from_arrow_dictionary(values.to_native())
    if dtype in (nw.Int128, nw.UInt128):  # NumPy has no such type
        return np.array(values.to_list(), object)
    if dtype.is_integer() and values.null_count():  # as floats, long ids would merge
        return pd.arrays.IntegerArray(values.fill_null(0).to_numpy(), values.is_null().to_numpy())
    return values.to_numpy()


def _from_arrow_dictionary(dictionary: Any) -> Any:
    """A Categorical. Unordered levels are sorted, since Arrow lists them in the rows' order."""
    if dictionary.type.ordered:
        return dictionary.to_pandas().array
    return pd.Categorical(dictionary.cast(dictionary.type.value_type).to_pylist())


def _without_stata_codes(values: pd.Series) -> pd.Series:
    """Stata's ``.`` and ``.a`` to ``.z``, which ``convert_missing=True`` keeps, are missing."""
    if pd.api.types.infer_dtype(values) not in ("mixed", "mixed-integer"):
        return values
    missing = np.array([isinstance(value, StataMissingValue) for value in values])
    return values.mask(missing) if missing.any() else values


def inferred_type(values: pd.Series) -> str:
    """pandas' name for what a column holds, whatever its dtype."""
    return pd.api.types.infer_dtype(values.dropna().iloc[:1000].astype(object))


# A formula's variables


def as_variable(values: pd.Series) -> Any:
    """Floats for numbers of any dtype, days since 1970 for dates, or else a Categorical."""
    dtype = values.dtype
    if dtype.kind in "iufb":
        return values.to_numpy(float) if isinstance(dtype, np.dtype) else _floats(values)
    if dtype.kind == "c":
        raise DataError(f"{values.name} holds complex numbers.")
    if isinstance(dtype, pd.CategoricalDtype):
        return as_categorical(values)
    kind = inferred_type(values)
    if kind in DATES:
        return _by_distinct_value(values, _days)
    if kind in ("timedelta", "timedelta64"):
        return _by_distinct_value(values, lambda spans: _floats(pd.to_timedelta(spans) / DAY))
    if kind in ("mixed", "unknown-array"):
        _checked_labels(values)  # refuses lists, which cannot be factorized
    codes, levels = pd.factorize(values)
    levels = levels.astype(object)
    if not any(isinstance(level, str) for level in levels):
        return _floats(values)
    _refuse_numbers_as_text(values.name, levels, np.bincount(codes[codes >= 0]))
    return as_categorical(values)


def as_categorical(values: pd.Series) -> Any:
    """A column of any dtype as a Categorical, with levels that read well in a dummy's name."""
    dtype = values.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return _checked_labels(values).array
    if isinstance(dtype, np.dtype) and dtype.kind in "iu":
        return pd.Categorical(values)
    if dtype.kind == "M":
        dates = _by_distinct_value(values, pd.Categorical)
        return dates.rename_categories(lambda date: str(date).removesuffix(" 00:00:00"))
    if dtype.kind in "fO" and _are_integers(values):
        values = values.astype("Int64")
    return _by_distinct_value(_checked_labels(values), pd.Categorical)


def _by_distinct_value(values: pd.Series, convert: Callable[[pd.Series], Any]) -> Any:
    """``convert(values.astype(object))``, at the cost of converting only the distinct values."""
    codes, levels = pd.factorize(values)
    return pd.api.extensions.take(convert(pd.Series(levels).astype(object)), codes, allow_fill=True)


def _floats(values: pd.Series) -> Array:
    if values.dtype.kind == "O":
        values = values.astype(object)
    return values.to_numpy(float, na_value=np.nan)


def _days(dates: pd.Series) -> Array:
    """Days since 1970. A period counts from its start."""
    if inferred_type(dates) == "period":
        dates = pd.Series(pd.PeriodIndex(dates).to_timestamp())
    return _floats((pd.to_datetime(dates, utc=True) - pd.Timestamp(0, tz="UTC")) / DAY)


def _are_integers(values: pd.Series) -> bool:
    """Whether these are whole numbers held as floats, as pandas holds integers beside a NaN."""
    present = values.dropna()
    if pd.api.types.infer_dtype(present) not in ("floating", "mixed-integer-float"):
        return False
    floats = present.to_numpy(float)
    return bool((np.abs(floats) < 2**53).all() and (floats % 1 == 0).all())


def _refuse_numbers_as_text(name: Hashable, levels: pd.Index, counts: Array) -> None:
    """Refuse text in which most rows are numbers. ``counts`` holds the rows of each level."""
    text = pd.Series(levels.astype(str), dtype=object)
    bare = text.str.replace(NUMBER_FORMATTING, "", regex=True)
    numeric = pd.to_numeric(bare, errors="coerce").notna().to_numpy()
    blank = bare.str.lower().isin(["", "na", "n/a", "#n/a", "nan", "null"]).to_numpy()
    if counts[numeric].sum() > counts[~numeric & ~blank].sum():
        is_text = np.array([isinstance(level, str) for level in levels])
        unreadable = is_text & pd.to_numeric(pd.Series(levels), errors="coerce").isna().to_numpy()
        example = levels[unreadable if unreadable.any() else is_text][0]
        raise DataError(
            f"{name} holds numbers as text, such as {example!r}. Convert it with "
            f"pandas.to_numeric, or write C({name}) if its values are categories."
        )


# Labels of individuals, periods and levels


class Coded(NamedTuple):
    """A column of labels, as integer codes."""

    codes: Array  # each row's position among the labels, or -1 where it is missing
    labels: pd.Index  # sorted, and named after the column

    def at(self, rows: Array) -> "Coded":
        """These rows, none of them missing, with only the labels that they use."""
        codes, used = renumbered(self.codes.take(rows))
        return Coded(codes, self.labels[used])

    def describe(self, row: int) -> str:
        """One row's label, as in ``year = 1980``."""
        return f"{self.labels.name} = {self.labels[self.codes[row]]}"


def factorize(values: pd.Series, ordered: bool = False) -> Coded:
    """Each row's position among the sorted labels that occur.

    If ``ordered``, as periods are, ordered categories keep their order, and numbers held as text
    sort as numbers.
    """
    dtype = values.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "iuf":
        codes, numbers = pd.factorize(values.to_numpy(), sort=True)
        return Coded(codes, pd.Index(numbers, name=values.name, copy=False))
    values = _checked_labels(values)
    keeps_order = ordered and getattr(dtype, "ordered", False)
    array: Any = values.to_numpy() if isinstance(dtype, np.dtype) else values.array
    codes, distinct = pd.factorize(array, sort=True)
    ranks = np.arange(len(distinct))
    if isinstance(dtype, pd.CategoricalDtype) and not keeps_order:
        ranks, distinct = pd.factorize(np.asarray(distinct), sort=True)
    labels = pd.Index(distinct, name=values.name)
    if ordered and not keeps_order and labels.inferred_type == "string":
        numbers = pd.to_numeric(labels.to_numpy(), errors="coerce")
        if not np.isnan(numbers).any():
            order = np.argsort(numbers)
            ranks, labels = np.argsort(order)[ranks], labels[order]
    return Coded(np.append(ranks, -1)[codes], labels)  # the last entry keeps -1 as -1


def cells(columns: Sequence[Coded]) -> Coded:
    """The combinations that occur of several complete columns' labels, sorted."""
    if len(columns) == 1:
        return columns[0]
    codes = columns[0].codes
    for column in columns[1:]:  # numbering the cells afresh each time prevents overflow
        codes, _ = pd.factorize(codes * len(column.labels) + column.codes, sort=True)
    example_row = np.empty(codes.max() + 1, int)
    example_row[codes] = np.arange(len(codes))
    levels: Any = [column.labels for column in columns]
    positions: Any = [column.codes[example_row] for column in columns]
    names = [column.labels.name for column in columns]
    return Coded(codes, pd.MultiIndex(levels, positions, names=names, verify_integrity=False))


def _checked_labels(values: pd.Series) -> pd.Series:
    """The labels, with blank text set to missing as in Stata. Two spellings of one are refused."""
    if values.dtype.kind not in "OU":
        return values
    declared = isinstance(values.dtype, pd.CategoricalDtype)
    levels = _distinct(values)
    texts = [unicodedata.normalize("NFKC", str(level)).strip(INVISIBLE) for level in levels]
    texts = [" ".join(text.split()) for text in texts]
    keys = texts if declared else [text.casefold().removesuffix(".") for text in texts]
    if len(set(keys)) == len(keys) and all(texts):
        return values
    first: dict[str, Any] = {}
    for level, text, key in zip(levels, texts, keys, strict=True):
        if text and (other := first.setdefault(key, level)) is not level:
            otherwise = "" if declared else " If they do differ, use .astype('category')."
            raise DataError(
                f"{values.name} holds both {other!a} and {level!a}, which would count as different."
                f" Give them one spelling and type.{otherwise}"
            )
    blanks = [level for level, text in zip(levels, texts, strict=True) if not text]
    return values.mask(values.isin(blanks))


def _distinct(values: pd.Series) -> list[Any]:
    try:
        # pandas compares Python's strings only up to the first NUL.
        if values.dtype == object or getattr(values.dtype, "storage", "") == "python":
            levels: Any = np.fromiter(dict.fromkeys(values.tolist()), object)
        else:
            levels = values.unique()
    except (TypeError, NotImplementedError):
        raise DataError(f"{values.name} must hold one value in each row, not a list.") from None
    return levels[~pd.isna(levels)].tolist()
