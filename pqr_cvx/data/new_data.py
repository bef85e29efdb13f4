"""Rows to predict, coded as the sample was."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from pqr_cvx import validation
from pqr_cvx.arrays import Array
from pqr_cvx.data.design import Encoder, group_means, hstack
from pqr_cvx.data.factors import Variables, complete, read_variables
from pqr_cvx.data.formula import Bar
from pqr_cvx.data.frame import Coded, Frame, cells, factorize
from pqr_cvx.data.lags import Lags
from pqr_cvx.data.panel import Source
from pqr_cvx.errors import DataError

AVERAGED_OVER = ("zero", "population")  # the choices of unseen= that need no level


class NewRows(NamedTuple):
    """The design and the levels of rows to predict."""

    index: pd.Index  # type: ignore[assignment]
    X: Any  # stored like the source's, with zeros in unusable rows
    usable: Array  # by row: whether it is complete, and can be coded
    entity: Array  # each row's individual, or -1
    factors: dict[str, tuple[Array, Array | None]]  # each row's level or -1, and its x in g[x]

    @property
    def levels(self) -> dict[str, tuple[Array, Array | None]]:
        """``factors``, with the individuals under the name of their block."""
        return {"effects": (self.entity, None)} | self.factors


@dataclass(frozen=True, eq=False)
class Coding:
    """How the sample was coded. Its design is [regressors, their individual means, endogenous]."""

    context: Mapping[str, Any]
    entity: Hashable | None
    lags: Lags | None
    regressors: Encoder
    averaged: list[int]  # the regressors whose individual means are in the design
    means: Any  # those means, by individual
    endogenous: Encoder | None
    instruments: Encoder | None
    slopes: dict[Bar, Encoder | None]  # for every term after the bar
    terms: tuple[str, ...]  # the names of the design's columns
    recombinations: tuple[Any, ...] = ()  # matrices that then dropped or combined those columns

    @property
    def encoders(self) -> list[Encoder]:
        """The encoders of the design's columns."""
        return [self.regressors, self.endogenous] if self.endogenous else [self.regressors]

    @property
    def predictors(self) -> list[Encoder]:
        """The encoders that a prediction needs: the design's, and any slopes' after the bar."""
        return [*self.encoders, *filter(None, self.slopes.values())]

    @property
    def columns(self) -> list[Hashable]:
        """The names that a prediction may read from new rows."""
        variables = [
            name for e in self.predictors for factor in e.side.factors for name in factor.names
        ]
        groups = [name for bar in self.slopes for name in bar.groups]
        time = [self.lags.timeline.time.labels.name] if self.lags else []
        return list(dict.fromkeys([self.entity, *time, *groups, *variables]))

    def new_rows(
        self,
        source: Source,
        data: Any,
        unseen: str,
        effects: bool,
        grid: bool = False,
        completed: Collection[str] = (),
    ) -> NewRows:
        """``effects`` says that the prediction needs each row's individual.

        A ``grid`` may lack the columns of individuals and levels, which then count as unseen.
        The ``completed`` blocks have a value in every cell, numbered as in ``all_cells``.
        """
        validation.choice("unseen", unseen, ["raise", *AVERAGED_OVER, "nan"])
        frame = Frame(data)
        size, variables = len(frame), self._variables(frame)
        usable = complete((v for each in variables.values() for v in each.columns.values()), size)

        entity = [self.entity] if effects or self.averaged else []
        names = dict.fromkeys([*entity, *(name for bar in self.slopes for name in bar.groups)])
        optional = grid or unseen in AVERAGED_OVER
        keys = {n: factorize(frame.column(n)) for n in names if n in frame.names or not optional}
        for key in keys.values():
            usable &= key.codes >= 0

        def locate(groups: Sequence[Hashable], known: pd.Index) -> Array:
            if not keys.keys() >= set(groups):
                return np.full(size, -1)
            return _locate([keys[name] for name in groups], usable, known, unseen)

        individuals = locate(entity, source.entity_labels)
        levels = {
            bar: locate(bar.groups, all_cells(f.labels) if f.name in completed else f.labels)
            for bar, f in zip(self.slopes, source.factors, strict=True)
        }
        if unseen == "nan":
            for codes in [*levels.values(), *([individuals] if entity else [])]:
                usable &= codes >= 0

        X, rows = {}, np.flatnonzero(usable)
        for encoder in variables:  # each may lose the rows that have a new category
            matrix, rows = encoder.apply(variables[encoder], rows, strict=unseen != "nan")
            X[encoder] = _scatter(matrix, rows, size)
        usable = np.bincount(rows, minlength=size) > 0

        blocks = [X[encoder] for encoder in self.encoders]
        if self.averaged:
            blocks.insert(1, self._means(blocks[0], usable, individuals, keys.get(self.entity)))
        design = hstack(blocks)
        if len(rows) < size:
            design = _scatter(design[rows], rows, size)
        for matrix in self.recombinations:
            design = design @ matrix
        factors = {
            bar.name: (levels[bar], X[slope][:, 0] if slope else None)
            for bar, slope in self.slopes.items()
        }
        return NewRows(frame.index, design, usable, individuals, factors)

    def _variables(self, frame: Frame) -> dict[Encoder, Variables]:
        """The variables of each side that a prediction uses.

        A grid has no history, so it may give the lags as columns, under names such as "lag(x)".
        """
        encoders = self.predictors
        outermost = {s.text for e in encoders for factor in e.side.factors for s in factor.shifts}
        lags = {}
        if self.lags and not outermost <= frame.names.keys():
            shifts = [shift for e in encoders for shift in e.side.shifts]
            for name in (name for e in encoders for name in e.side.differenced):
                if name in self.lags.frame.names:
                    frame.column(name)  # diff(x) needs x in the new rows themselves
            lags = self.lags.of_new_rows(shifts, frame, self.entity).columns
        return {
            e: read_variables(e.side.factors, frame, self.context, lags, e.dtypes) for e in encoders
        }

    def _means(self, X: Any, usable: Array, individuals: Array, ids: Coded | None) -> Any:
        """The sample's means for a known individual, and for a new one those of its new rows.

        Rows with no ids get the average individual's.
        """
        size = len(individuals)
        if ids is None:
            return np.tile(self.means.mean(axis=0), (size, 1))
        known, new = np.flatnonzero(individuals >= 0), np.flatnonzero(usable & (individuals < 0))
        means = _scatter(self.means[individuals[known]], known, size)
        if not len(new):
            return means
        groups = ids.at(new).codes
        new_means = group_means(X[new][:, self.averaged], groups, np.ones(len(new)))
        return means + _scatter(new_means[groups], new, size)


def all_cells(labels: Any) -> pd.Index:
    """The levels of a block a:b, followed by its missing cells."""
    every = pd.MultiIndex.from_product(labels.levels, names=labels.names)
    return labels.append(every[~every.isin(labels)])


def _locate(columns: list[Coded], usable: Array, known: pd.Index, unseen: str) -> Array:
    """Each usable row's position among the sample's individuals or levels, and otherwise -1."""
    positions, rows = np.full(len(usable), -1), np.flatnonzero(usable)
    if not columns or not len(rows):
        return positions
    columns = [column.at(rows) for column in columns]
    codes, labels = cells(columns)
    found = known.get_indexer(labels)
    if found.min() < 0:
        known_by_column = known.levels if len(columns) > 1 else [known]  # type: ignore[attr-defined]
        for column, known_labels in zip(columns, known_by_column, strict=True):
            _refuse_respelt(column.labels, known_labels)
        if unseen == "raise":
            name = ":".join(str(column.labels.name) for column in columns)
            raise DataError(
                f"{name} = {labels[found < 0].tolist()[0]!r} was not in the fitted sample, so its "
                'effect is unknown. Pass unseen="zero" to use an effect of zero, "population" to '
                'mix over the effects, or "nan".'
            )
    positions[rows] = found[codes]
    return positions


def _refuse_respelt(labels: pd.Index, known: pd.Index) -> None:
    """Refuse a label that is new only in its type or spacing, as "100" is beside 100."""
    new = labels[known.get_indexer(labels) < 0]
    spellings = {str(label).strip() for label in known}
    if respelt := [label for label in new.tolist() if str(label).strip() in spellings]:
        raise DataError(
            f"{labels.name} = {respelt[0]!r} is in the fitted sample with another type or "
            "spacing. Hold the ids as they were held there."
        )


def _scatter(X: Any, rows: Array, size: int) -> Any:
    """The rows of X at these increasing positions among ``size`` rows of zeros."""
    count = len(rows)
    if count == size:
        return X
    if isinstance(X, np.ndarray):
        whole = np.zeros((size, X.shape[1]), order="F")
        whole[rows] = X
        return whole
    return sparse.csr_array((np.ones(count), (rows, np.arange(count))), (size, count)) @ X
