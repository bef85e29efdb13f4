"""Which of the frame's rows a model uses, and their one canonical order."""

from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pqr_cvx.arrays import Array, order_within
from pqr_cvx.data import rounding
from pqr_cvx.data.design import Encoder
from pqr_cvx.data.factors import Variables, complete, read_variables
from pqr_cvx.data.formula import Formula, Side
from pqr_cvx.data.frame import Coded, Frame, as_variable, factorize
from pqr_cvx.data.lags import Lags
from pqr_cvx.errors import DataError
from pqr_cvx.validation import listing


class Dropped(NamedTuple):
    """How many rows were dropped, each for the first of these causes that it met."""

    missing: int
    zero_weight: int
    no_lag: int


@dataclass(frozen=True, eq=False)
class Rows:
    """The rows that a model uses, in their canonical order, and the columns that it reads."""

    frame: Frame
    context: Mapping[str, Any]
    positions: Array  # each row's position in the frame
    variables: dict[Side, Variables]  # on every row of the frame
    keys: dict[Hashable, Coded]  # each row's individual, period and levels after the bar
    weights: Array
    lags: Lags | None
    dropped: Dropped
    dropped_entities: int

    def encode(self, side: Side, after: Encoder | None = None) -> tuple[Any, Encoder]:
        """One side of the formula as a matrix, and the encoder that made it."""
        encoder = Encoder(side, self.context)
        return encoder.fit(self.variables[side], self.positions, after), encoder

    def rounding_error(self, X: Any, encoder: Encoder) -> Array:
        """In each column of a matrix that ``encode`` made."""
        of_lags = self.lags.errors if self.lags else {}
        return rounding.of_design(X, encoder, self.variables[encoder.side], self.positions, of_lags)


def read_rows(
    formula: Formula,
    frame: Frame,
    entity: Hashable | None,
    time: Hashable | None,
    weights: Hashable | None,
    context: Mapping[str, Any],
) -> Rows:
    """Read the columns, take the lags, drop the incomplete rows and sort the rest."""
    names = dict.fromkeys([entity, time, *(name for bar in formula.bars for name in bar.groups)])
    keys = {n: factorize(frame.column(n), ordered=n != entity) for n in names if n is not None}
    shifts = [shift for side in formula.sides for shift in side.shifts]
    lags = Lags.of_sample(shifts, frame, keys.get(entity), keys.get(time), context)
    lagged = lags.columns if lags else {}
    variables = {s: read_variables(s.factors, frame, context, lagged) for s in formula.sides}
    w = np.ones(len(frame)) if weights is None else _weights(frame, weights)

    needed: dict[Any, Any] = {n: v for each in variables.values() for n, v in each.columns.items()}
    for name in (name for side in formula.sides for name in side.differenced):
        if name in frame.names:  # a row without its own x is incomplete, not just short of a lag
            needed.setdefault(name, frame.column(name))
    if weights is not None:
        needed[weights] = w
    rows, dropped = _usable(needed, [name for name in lagged if name in needed], keys, w)

    contents = [values for each in variables.values() for values in each.columns.values()]
    rows = _in_order(rows, keys.get(entity), keys.get(time), [*contents, w, *keys.values()])
    kept_keys = {name: key.at(rows) for name, key in keys.items()}
    lost = 0 if entity is None else len(keys[entity].labels) - len(kept_keys[entity].labels)
    return Rows(frame, context, rows, variables, kept_keys, w[rows], lags, dropped, lost)


def _weights(frame: Frame, name: Hashable) -> Array:
    w = as_variable(frame.column(name))
    if isinstance(w, pd.Categorical) or (w < 0).any() or np.isinf(w).any():
        raise DataError(f"The weights in {name} must be finite numbers, none of them negative.")
    return w


def _usable(
    columns: Mapping[Hashable, Any],
    lagged: Collection[str],
    keys: Mapping[Hashable, Coded],
    weights: Array,
) -> tuple[Array, Dropped]:
    """The rows that have every column and key, and a positive weight."""
    size = len(weights)
    unlagged = {name: values for name, values in columns.items() if name not in lagged}
    present = complete(unlagged.values(), size)
    for key in keys.values():
        present &= key.codes >= 0
    weighted = present & (weights > 0)
    usable = weighted & complete((columns[name] for name in lagged), size)
    if usable.any():
        counts = [size, *(int(np.count_nonzero(mask)) for mask in (present, weighted, usable))]
        return np.flatnonzero(usable), Dropped(*(a - b for a, b in pairwise(counts)))
    if weighted.any():
        raise DataError(f"No row has all the periods that {listing(lagged)} would need.")
    empty = [name for name, values in unlagged.items() if pd.isna(values).all()]
    empty += [name for name, key in keys.items() if not len(key.labels)]
    cause = f": {listing(empty)} is missing throughout" if empty and size else ""
    raise DataError(f"No row is complete and of positive weight{cause}.")


def _in_order(
    rows: Array, entity: Coded | None, time: Coded | None, contents: Iterable[Any]
) -> Array:
    """The rows sorted by individual, then by period, then by their contents.

    Every later step then sees the same arrays, whatever order the rows came in.
    """
    if not (entity and time):
        first = entity or time
        return _lexsort(rows, first.codes.take(rows) if first else None, contents)
    keys = (entity.codes * len(time.labels) + time.codes).take(rows)
    if (keys[1:] > keys[:-1]).all():
        return rows
    order = np.argsort(keys)
    if (repeats := np.diff(keys[order]) == 0).any():
        row = rows[order[repeats.argmax()]]
        raise DataError(
            f"{entity.describe(row)} has more than one row with {time.describe(row)}. Remove the "
            "repeats, or leave time= out."
        )
    return rows[order]


def _lexsort(rows: Array, groups: Array | None, columns: Iterable[Any]) -> Array:
    """The rows by group, and then by each column in turn.

    Unlike ``np.lexsort``, it reads a column only for the rows that are still tied, and a continuous
    outcome leaves none.
    """
    rows = rows.copy()
    tied: Any = slice(None)  # positions in ``rows``. ``groups`` numbers the ties among them
    for column in columns:
        values = getattr(column, "codes", column).take(rows[tied])
        order = values.argsort() if groups is None else order_within(groups, values)
        rows[tied], values = rows[tied].take(order), values.take(order)
        same = values[1:] == values[:-1]
        if groups is not None:
            groups = groups.take(order)
            same &= groups[1:] == groups[:-1]
        if not same.any():
            break
        ties_previous, ties_next = np.append(False, same), np.append(same, False)
        still_tied = np.flatnonzero(ties_previous | ties_next)
        tied = still_tied if isinstance(tied, slice) else tied[still_tied]
        groups = np.cumsum(~ties_previous[still_tied])
    return rows
