"""A formula's variables on the rows that a model uses."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pqr_cvx.arrays import Array, lies_within
from pqr_cvx.data import noise, rows
from pqr_cvx.data.encoding import Encoder
from pqr_cvx.data.evaluation import Values, gather
from pqr_cvx.data.formula import Bar, Formula, Side
from pqr_cvx.data.frame import Frame, column, plain
from pqr_cvx.data.labels import Coded, cells, coded
from pqr_cvx.data.lags import Lags
from pqr_cvx.data.source import Factor
from pqr_cvx.errors import DataError
from pqr_cvx.validation import listing


class Encoded(NamedTuple):
    """One side of the formula, on the sample."""

    X: Any
    encoder: Encoder


@dataclass(frozen=True, eq=False)
class Reading:
    frame: Frame
    context: Mapping[str, Any]
    values: dict[Side, Values]
    keys: dict[Hashable, Coded]  # the columns of individuals, periods and levels
    weights: Array
    lags: Lags | None
    kept: rows.Kept  # with its rows in their canonical order

    def key(self, name: Hashable) -> Coded:
        return self.keys[name].at(self.kept.rows)

    def columns(self, side: Side, after: Encoder | None = None) -> Encoded:
        encoder = Encoder(side, self.context, after)
        return Encoded(encoder.learn(self.values[side], self.kept.rows), encoder)

    def number(self, side: Side, role: str) -> Encoded:
        """A side that must be one column of numbers."""
        X, encoder = self.columns(side)
        if X.shape[1] != 1 or encoder.levels:
            found = listing(encoder.terms or encoder.levels)
            raise DataError(f"{role} must be one numeric column, not {found}.")
        return Encoded(X, encoder)

    def noise(self, columns: Encoded) -> Array:
        X, encoder = columns
        known = self.lags.errors if self.lags else {}
        return noise.of_design(X, encoder, self.values[encoder.side], self.kept.rows, known)

    def factor(self, bar: Bar, who: Array) -> tuple[Factor, Encoder | None]:
        """A term after the bar, and the encoder of its slope."""
        codes, labels = cells([self.key(name) for name in bar.groups])
        nested = lies_within(codes, who)
        factor = Factor(bar.name, labels, codes, origin=np.arange(len(labels)), nested=nested)
        if not bar.slope:
            return factor, None
        x, encoder = self.number(bar.slope, f"The slope in {bar.name}")
        return replace(factor, slope=encoder.terms[0], values=x[:, 0]), encoder


def read(
    formula: Formula,
    frame: Frame,
    *,
    entity: Hashable | None,
    time: Hashable | None,
    weights: Hashable | None,
    context: Mapping[str, Any],
) -> Reading:
    """Read the columns, take the lags, drop the incomplete rows and sort the rest."""
    keys = {}
    for name in (entity, time, *(group for bar in formula.bars for group in bar.groups)):
        if name is not None:
            series = column(frame, name)
            if name not in keys:
                keys[name] = coded(series, ordered=name != entity)
    who, when = keys.get(entity), keys.get(time)
    shifts = [shift for side in formula.sides for shift in side.shifts]
    lags = Lags.taken(shifts, frame, who, when, context)
    lagged = lags.columns if lags else {}
    values = {side: gather(side.factors, frame, context, lagged) for side in formula.sides}
    w = np.ones(len(frame)) if weights is None else _weights(frame, weights)

    used: dict[Any, Any] = {name: v for each in values.values() for name, v in each.items()}
    for shift in (shift for shift in shifts if shift.difference):
        # A row with no x of its own is incomplete, and does not merely lack diff(x).
        own = (name for name, back in shift.inner.reach if back == 0 and name in frame.names)
        if shift.text in used:
            used |= {name: column(frame, name) for name in own if name not in used}
    if weights is not None:
        used[weights] = w
    kept = rows.kept(used, [name for name in lagged if name in used], keys, w)
    contents = [v for each in values.values() for v in each.values()]
    order = rows.arranged(kept.rows, who, when, [*contents, w, *keys.values()])
    return Reading(frame, context, values, keys, w[order], lags, kept._replace(rows=order))


def _weights(frame: Frame, name: Hashable) -> Array:
    w = plain(column(frame, name))
    if isinstance(w, pd.Categorical) or (w < 0).any() or np.isinf(w).any():
        raise DataError(f"The weights in {name} must be finite numbers, none of them negative.")
    return w
