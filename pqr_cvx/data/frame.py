"""Columns as users hold them become plain NumPy-backed ones."""

from collections.abc import Hashable
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from pqr_cvx.arguments import nearest
from pqr_cvx.arrays import Array
from pqr_cvx.errors import DataError


def as_frame(data: Any) -> pd.DataFrame:
    """A pandas frame that later edits to the user's own do not reach."""
    if isinstance(data, pd.DataFrame):
        copy_on_write = int(pd.__version__.partition(".")[0]) >= 3
        return data.copy(deep=not copy_on_write)
    other = nw.from_native(data, eager_only=True, pass_through=True)
    if not isinstance(other, nw.DataFrame):
        raise DataError(f"data must be a pandas or polars DataFrame, not {type(data).__name__}.")
    return pd.DataFrame({name: other[name].to_numpy() for name in other.columns})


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
        return values
    if name is not None and name in frame.index.names:
        return pd.Series(frame.index.get_level_values(name), name=name)  # type: ignore[arg-type]
    raise DataError(f"The data has no column {name!r}.{nearest(name, names(frame))}")


def plain(values: pd.Series, categorical: bool = False) -> Any:
    """Floats for numbers of any dtype, days since 1970 for dates, or else a Categorical.

    Text that is mostly numbers is refused unless the formula asked for categories.
    """
    dtype = values.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return values.array
    if categorical:
        whole = dtype.kind in "fO" and _is_whole(values)
        return pd.Categorical(values.astype("Int64" if whole else dtype).astype(object))
    if dtype.kind in "iufb":
        return values.to_numpy(float) if isinstance(dtype, np.dtype) else _floats(values)
    kind = pd.api.types.infer_dtype(values.dropna().astype(object).iloc[:1000])
    if kind in ("datetime", "datetime64", "date", "period"):
        dates = values.dt.to_timestamp() if kind == "period" else values
        since = pd.to_datetime(dates.astype(object), utc=True) - pd.Timestamp(0, tz="UTC")
        return _floats(since / pd.Timedelta(days=1))
    if kind in ("timedelta", "timedelta64"):
        return _floats(pd.to_timedelta(values.astype(object)) / pd.Timedelta(days=1))
    codes, levels = pd.factorize(values.astype(object))
    is_text = np.array([isinstance(level, str) for level in levels], bool)
    if not is_text.any():
        return _floats(values)
    bare = pd.Series(levels.astype(str)).str.replace(r"[\s,%$€£']", "", regex=True)
    numeric = pd.to_numeric(bare, errors="coerce").notna().to_numpy()
    blank = bare.str.lower().isin(["", ".", "-", "na", "n/a", "nan", "null"]).to_numpy()
    rows = np.bincount(codes[codes >= 0], minlength=len(levels))
    if rows[numeric].sum() > rows[~numeric & ~blank].sum():
        odd = is_text & pd.to_numeric(pd.Series(levels), errors="coerce").isna().to_numpy()
        raise DataError(
            f"{values.name} holds numbers as text, such as "
            f"{levels[odd if odd.any() else is_text][0]!r}. Convert it with pandas.to_numeric, "
            f"or write C({values.name}) if its values are categories."
        )
    return pd.Categorical(values.astype(object))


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
    found, labels = pd.factorize(raw[keep], sort=True)
    index = pd.Index(labels, name=values.name)
    if ordered and index.inferred_type == "string":
        numbers = pd.to_numeric(index, errors="coerce")
        if not numbers.hasnans:
            order = np.argsort(numbers)
            return np.argsort(order)[found], index[order]
    return found, index
