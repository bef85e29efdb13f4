"""New rows, coded as the sample was."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pqr_cvx import validation
from pqr_cvx.arrays import Array, columns_of
from pqr_cvx.data import matrices
from pqr_cvx.data.encoding import Encoder
from pqr_cvx.data.evaluation import complete, gather
from pqr_cvx.data.formula import Bar
from pqr_cvx.data.frame import Frame, column
from pqr_cvx.data.labels import Coded, cells, coded
from pqr_cvx.data.lags import Lags
from pqr_cvx.data.source import Source
from pqr_cvx.errors import DataError


class NewRows(NamedTuple):
    """Rows to predict."""

    index: pd.Index  # type: ignore[assignment]
    X: Any  # stored like the source's, with zeros in unusable rows
    usable: Array
    who: Array  # each row's individual, or -1
    factors: dict[str, tuple[Array, Array | None]]  # each row's level or -1, and its x in g[x]


@dataclass(frozen=True, eq=False)
class Recipe:
    """How the design was made: the regressors, their individual means, then the endogenous ones."""

    context: Mapping[str, Any]
    entity: Hashable | None
    lags: Lags | None
    regressors: Encoder
    averaged: list[int]  # the regressors whose means follow them
    means: Any  # those means, by individual
    endogenous: Encoder | None
    slopes: dict[Bar, Encoder | None]  # for every term after the bar
    kept: Array  # the design's columns that have not been dropped
    mixing: Any = None  # what they are then multiplied by, if dummies are measured from a base

    def new_rows(self, source: Source, data: Any, unseen: str, effects: bool) -> NewRows:
        validation.choice("unseen", unseen, ["raise", "zero", "nan"])
        frame = Frame(data)
        encoders = list(filter(None, [self.regressors, self.endogenous, *self.slopes.values()]))
        values = self._variables(frame, encoders)
        usable = complete((v for each in values for v in each.values()), len(frame))

        individuals = [self.entity] if effects or self.averaged else []
        names = dict.fromkeys([*individuals, *(g for bar in self.slopes for g in bar.groups)])
        keys = {name: coded(column(frame, name)) for name in names}
        for key in keys.values():
            usable &= key.codes >= 0
        rows = np.flatnonzero(usable)

        def located(groups: Sequence[Hashable], known: pd.Index) -> Array:
            codes = np.full(len(frame), -1)
            if groups and len(rows):
                codes[rows] = _among([keys[name].at(rows) for name in groups], known, unseen)
                if unseen == "nan":
                    usable[codes < 0] = False
            return codes

        who = located(individuals, source.entity_labels)
        pairs = zip(self.slopes, source.factors, strict=True)
        levels = {bar: located(bar.groups, factor.labels) for bar, factor in pairs}

        X = {}
        for encoder, variables in zip(encoders, values, strict=True):
            matrix, known = encoder.encode(variables, np.flatnonzero(usable), unseen != "nan")
            X[encoder] = matrices.spread(matrix, known, len(frame))
            usable[:] = False
            usable[known] = True
        blocks = [X[self.regressors]]
        if self.averaged:
            blocks.append(self._means(blocks[0], usable, who, keys[self.entity]))
        if self.endogenous:
            blocks.append(X[self.endogenous])
        rows = np.flatnonzero(usable)
        design = columns_of(matrices.beside(blocks), self.kept.tolist())
        if len(rows) < len(frame):
            design = matrices.spread(design[rows], rows, len(frame))
        if self.mixing is not None:
            design = design @ self.mixing
        factors = {
            bar.name: (levels[bar], X[slope][:, 0] if slope else None)
            for bar, slope in self.slopes.items()
        }
        return NewRows(frame.index, design, usable, who, factors)

    def _variables(self, frame: Frame, encoders: list[Encoder]) -> list[dict[str, Any]]:
        shifts = [shift for encoder in encoders for shift in encoder.side.shifts]
        lags = self.lags.on(shifts, frame, self.entity).columns if self.lags and shifts else {}
        return [gather(e.side.factors, frame, self.context, lags, e.dtypes) for e in encoders]

    def _means(self, X: Any, usable: Array, who: Array, ids: Coded) -> Any:
        """The sample's means for a known individual, and for a new one those of its new rows."""
        known, new = np.flatnonzero(who >= 0), np.flatnonzero(usable & (who < 0))
        means = matrices.spread(self.means[who[known]], known, len(who))
        if not len(new):
            return means
        groups = ids.at(new).codes
        own = matrices.means(X[new][:, self.averaged], groups, np.ones(len(new)))
        return means + matrices.spread(own[groups], new, len(who))


def _among(parts: list[Coded], known: pd.Index, unseen: str) -> Array:
    """Each row's position among the sample's individuals or levels, or -1."""
    codes, labels = cells(parts)
    found = known.get_indexer(labels)
    if found.min() >= 0:
        return found[codes]
    for part, seen in zip(parts, known.levels if len(parts) > 1 else [known], strict=True):  # type: ignore[attr-defined]
        _refuse_respelt(part.labels, seen)
    if unseen == "raise":
        name = ":".join(str(part.labels.name) for part in parts)
        raise DataError(
            f"{name} = {labels[found < 0].tolist()[0]!r} was not in the fitted sample, so its "
            'effect is unknown. Pass unseen="zero" to use an effect of zero, or "nan".'
        )
    return found[codes]


def _refuse_respelt(labels: pd.Index, known: pd.Index) -> None:
    new = labels[known.get_indexer(labels) < 0]
    respelt = new[new.map(str).str.strip().isin(known.map(str).str.strip())]
    if len(respelt):
        raise DataError(
            f"{labels.name} = {respelt.tolist()[0]!r} is in the fitted sample with another type or "
            "spacing. Hold the ids as they were held there."
        )
