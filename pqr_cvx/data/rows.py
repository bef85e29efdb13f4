"""Which rows a model uses, and their one canonical order."""

from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pqr_cvx.arrays import Array, order_within
from pqr_cvx.data.evaluation import complete
from pqr_cvx.data.labels import Coded
from pqr_cvx.errors import DataError
from pqr_cvx.validation import listing


class Kept(NamedTuple):
    """The rows that are used, and how many others were lost, each for the first cause it met."""

    rows: Array
    missing: int
    weightless: int
    lagless: int


def kept(
    variables: Mapping[Hashable, Any],
    lagged: Collection[str],
    keys: Mapping[Hashable, Coded],
    weights: Array,
) -> Kept:
    """The rows that have every variable and key, and a positive weight."""
    size = len(weights)
    present = complete((v for name, v in variables.items() if name not in lagged), size)
    for key in keys.values():
        present &= key.codes >= 0
    weighted = present & (weights > 0)
    rows = np.flatnonzero(weighted)
    if lagged:
        rows = rows[complete((variables[name] for name in lagged), size)[rows]]
    whole, positive = int(np.count_nonzero(present)), int(np.count_nonzero(weighted))
    if len(rows):
        return Kept(rows, size - whole, weightless=whole - positive, lagless=positive - len(rows))
    if weighted.any():
        raise DataError(f"No row has all the periods that {listing(lagged)} would need.")
    empty = [name for name, v in variables.items() if name not in lagged and pd.isna(v).all()]
    empty += [name for name, key in keys.items() if not len(key.labels)]
    cause = f": {listing(empty)} is missing throughout" if empty and size else ""
    raise DataError(f"No row is complete and of positive weight{cause}.")


def arranged(rows: Array, who: Coded | None, when: Coded | None, contents: Iterable[Any]) -> Array:
    """The rows sorted by individual, then by period, then by their contents.

    Every later step then sees the same arrays, whatever order the rows came in.
    """
    if who and when:
        keys = who.codes[rows] * len(when.labels) + when.codes[rows]
        if (keys[1:] > keys[:-1]).all():
            return rows
        order = np.argsort(keys)
        if (same := np.diff(keys[order]) == 0).any():
            way_out = "Remove the repeats, or leave time= out."
            raise repeated(who, when, rows[order[same.argmax()]], way_out)
        return rows[order]
    first = who or when
    return _sorted(rows, first.codes.take(rows) if first else None, contents)


def _sorted(rows: Array, runs: Array | None, columns: Iterable[Any]) -> Array:
    """The rows by their runs, and then in lexical order. A column is read only where rows tie."""
    rows = rows.copy()
    tied: Any = slice(None)  # the places that are still in doubt. ``runs`` is by such place
    for column in columns:
        among = rows[tied]
        values = getattr(column, "codes", column).take(among)
        order = values.argsort() if runs is None else order_within(runs, values)
        rows[tied] = among.take(order)
        values = values.take(order)
        same = values[1:] == values[:-1]
        if runs is not None:
            runs = runs.take(order)
            same &= runs[1:] == runs[:-1]
        if not same.any():
            break
        as_before = np.append(False, same)
        in_doubt = np.flatnonzero(as_before | np.append(same, False))
        tied = in_doubt if isinstance(tied, slice) else tied[in_doubt]
        runs = np.cumsum(~as_before[in_doubt])
    return rows


def repeated(who: Coded | None, when: Coded, row: int, way_out: str) -> DataError:
    period = f"{when.labels.name} = {when.labels[when.codes[row]]}"
    if who is None:
        return DataError(
            f"More than one row has {period}, so its lag is not defined. Name the column that "
            "identifies individuals with entity=."
        )
    individual = f"{who.labels.name} = {who.labels[who.codes[row]]}"
    return DataError(f"{individual} has more than one row with {period}. {way_out}")
