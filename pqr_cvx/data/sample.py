"""From the user's frame to a panel, and back to the user's rows."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from pqr_cvx.arrays import Array, dense
from pqr_cvx.data import scaling
from pqr_cvx.data.encoding import Encoder
from pqr_cvx.data.formula import Formula, Side, parse
from pqr_cvx.data.frame import Frame, column
from pqr_cvx.data.labels import Coded
from pqr_cvx.data.panel import Panel
from pqr_cvx.data.periods import chronological
from pqr_cvx.data.prediction import NewRows, Recipe
from pqr_cvx.data.reading import Reading, read
from pqr_cvx.data.right_side import RightSide, right_side
from pqr_cvx.data.source import Factor, Source
from pqr_cvx.errors import DataError


@dataclass(frozen=True, eq=False)
class Sample:
    """A panel, with the record of how it was made from the user's frame."""

    panel: Panel
    recipe: Recipe
    formula: str
    outcome: str
    entity: Hashable | None
    time: Hashable | None
    weights: Hashable | None
    averaged: tuple[int, ...]  # the positions of the mean(x) columns among the panel's terms
    instrument_terms: tuple[str, ...]
    lagged_outcome: tuple[str, ...]  # the terms that hold an earlier value of the outcome
    lagged_instruments: tuple[str, ...]  # the instruments that do
    constant_terms: tuple[str, ...]  # categorical columns left with one category, and so no dummy
    missing_rows: int
    weightless_rows: int
    lagless_rows: int  # lost only for want of a lag or lead
    dropped_entities: int
    dropped_terms: tuple[str, ...] = ()

    @property
    def regressors(self) -> Encoder:
        return self.recipe.regressors

    def to_rows(self, values: Array, labels: pd.Index) -> pd.DataFrame:
        """Values by panel row, laid on the user's rows. Dropped rows hold NaN."""
        source = self.panel.source
        full = np.full((len(source.frame), values.shape[1]), np.nan)
        full[source.positions] = values
        return pd.DataFrame(full, source.frame.index, labels, copy=False)

    def new_rows(self, data: Any, unseen: str, effects: bool) -> NewRows:
        """New rows, coded as the sample was. ``effects`` says that their individuals matter."""
        return self.recipe.new_rows(self.panel.source, data, unseen, effects)

    def without(self, columns: Iterable[int]) -> "Sample":
        """The sample without the terms at these positions."""
        source, gone = self.panel.source, sorted({int(j) for j in columns})
        if not gone:
            return self
        kept = np.delete(np.arange(len(source.terms)), gone)
        moved = {int(old): new for new, old in enumerate(kept)}

        def in_step(positions: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(moved[j] for j in positions if j in moved)

        X, intercept = source.X[:, kept], source.intercept and 0 in moved
        scaled, basis = scaling.scaled(X, intercept)
        narrower = replace(
            source,
            X=X,
            basis=basis,
            terms=tuple(source.terms[j] for j in kept),
            intercept=intercept,
            endogenous=in_step(source.endogenous),
            reference_columns=in_step(source.reference_columns),
            rounding_error=None if source.noise is None else source.noise[kept],
        )
        return replace(
            self,
            panel=replace(self.panel, source=narrower, design=scaled),
            recipe=replace(self.recipe, kept=self.recipe.kept[kept]),
            averaged=in_step(self.averaged),
            lagged_outcome=tuple(term for term in self.lagged_outcome if term in narrower.terms),
            dropped_terms=(*self.dropped_terms, *(source.terms[j] for j in gone)),
        )

    def measured_from(self, bases: Mapping[str, Sequence[str]]) -> "Sample":
        """The sample with these dummies added to their base category's column.

        Their coefficients become differences from the base's, which is then the whole term's.
        """
        source = self.panel.source
        position = {term: j for j, term in enumerate(source.terms)}
        mixing = sparse.eye_array(len(position), format="lil")
        for base, dummies in bases.items():
            mixing[[position[dummy] for dummy in dummies], position[base]] = 1
        X = source.X @ mixing.tocsr()
        scaled, basis = scaling.scaled(X, source.intercept)
        return replace(
            self,
            panel=replace(self.panel, source=replace(source, X=X, basis=basis), design=scaled),
            recipe=replace(self.recipe, mixing=mixing.tocsr()),
        )


def build(
    formula: str,
    data: Any,
    *,
    entity: Hashable | None = None,
    time: Hashable | None = None,
    weights: Hashable | None = None,
    context: Mapping[str, Any] | None = None,
    effects: bool,
    correlated: bool | Sequence[str] = False,
) -> Sample:
    """Validate, drop incomplete rows, sort, code and scale.

    ``effects`` says that the model has an effect for each individual. Whether the columns are
    identified is left for the fit to judge.
    """
    if not isinstance(formula, str):
        raise DataError('The formula comes first, as text: ("y ~ x", data, ...).')
    frame, context = Frame(data), dict(context or {})
    parsed, entity = _individuals(parse(formula), frame, entity, time, effects)
    if entity is None and (effects or correlated):
        raise DataError("Name the column that identifies individuals with entity=.")
    reading = read(parsed, frame, entity=entity, time=time, weights=weights, context=context)
    size = len(reading.kept.rows)
    who = Coded(np.arange(size), pd.RangeIndex(size)) if entity is None else reading.key(entity)

    everyone = who if entity is None else reading.keys[entity]  # before any row was dropped
    y, left = reading.number(parsed.outcome, "The outcome")
    right = right_side(parsed, reading, who.codes, correlated)
    (outcome,) = left.terms
    if not right.terms or (effects and not right.intercept):
        raise DataError('Each quantile needs its own intercept: remove "0 +" or "- 1".')
    if outcome in right.terms or any(bar.name == outcome for bar in parsed.bars):
        raise DataError(f"{outcome} is the outcome. Remove it from the right of the formula.")
    further = {bar: reading.factor(bar, who.codes) for bar in parsed.bars}
    when = None if time is None else reading.key(time)
    factors = tuple(factor for factor, _ in further.values())

    encoders = list(filter(None, [right.regressors, right.endogenous]))
    instruments = [right.instruments.encoder] if right.instruments else []
    stated = len(right.regressors.terms)
    recipe = Recipe(
        context,
        entity,
        lags=reading.lags,
        regressors=right.regressors,
        averaged=right.averaged,
        means=right.means,
        endogenous=right.endogenous,
        slopes={bar: slope for bar, (_, slope) in further.items()},
        kept=np.arange(len(right.terms)),
    )
    return Sample(
        _panel(reading, y[:, 0], right, who=who, when=when, factors=factors),
        recipe,
        formula=formula,
        outcome=outcome,
        entity=entity,
        time=time,
        weights=weights,
        averaged=tuple(range(stated, stated + len(right.averaged))),
        instrument_terms=right.instruments.encoder.terms if right.instruments else (),
        lagged_outcome=_earlier(parsed.outcome, encoders, frame.names) if reading.lags else (),
        lagged_instruments=_earlier(parsed.outcome, instruments, frame.names),
        constant_terms=tuple(name for encoder in encoders for name in encoder.constant),
        missing_rows=reading.kept.missing,
        weightless_rows=reading.kept.weightless,
        lagless_rows=reading.kept.lagless,
        dropped_entities=len(everyone.labels) - len(who.labels),
    )


def _individuals(
    formula: Formula, frame: Frame, entity: Hashable | None, time: Hashable | None, effects: bool
) -> tuple[Formula, Hashable | None]:
    """The formula without the individuals' own term after the bar, and their column."""
    for name in (entity, time):
        if not isinstance(name, str | None):
            column(frame, name)  # refuses what is no name at all
    if entity is None and effects:
        entity = next((g for bar in formula.bars for g in bar.groups if g != time), None)
    if entity is not None and entity == time:
        raise DataError(f"entity= and time= both name {time}. The first names the individuals.")
    bars = tuple(bar for bar in formula.bars if bar.groups != (entity,) or bar.slope)
    if len(bars) < len(formula.bars) and not effects:
        raise DataError(
            f'This model has no individual effects, so it cannot take "| {entity}". Use PanelQR, '
            "or PanelLS for least squares."
        )
    return replace(formula, bars=bars), entity


def _panel(
    reading: Reading,
    y: Array,
    right: RightSide,
    *,
    who: Coded,
    when: Coded | None,
    factors: tuple[Factor, ...],
) -> Panel:
    scaled, basis = scaling.scaled(right.X, right.intercept)
    p, instrumented = len(right.terms), len(right.endogenous.terms) if right.endogenous else 0
    source = Source(
        frame=reading.frame,
        positions=reading.kept.rows,
        X=right.X,
        basis=basis,
        terms=right.terms,
        intercept=right.intercept,
        entity=who.codes,
        entity_labels=who.labels,
        chronological=when is not None and chronological(when.labels),
        period=when.codes if when else None,
        period_labels=when.labels if when else None,
        factors=factors,
        endogenous=tuple(range(p - instrumented, p)),
        instruments=dense(right.instruments.X) if right.instruments else None,
        reference_columns=right.spare,
        rounding_error=right.noise,
    )
    return Panel(
        source,
        y=y,
        design=scaled,
        weights=reading.weights,
        sizes=np.bincount(who.codes),
        rows=np.arange(len(y)),
        origin=np.arange(len(who.labels)),
        factors=factors,
    )


def _earlier(
    outcome: Side, encoders: list[Encoder], columns: Collection[Hashable]
) -> tuple[str, ...]:
    """The terms that read one of the outcome's columns at an earlier period than it does."""
    read = {(n, back) for factor in outcome.factors for n, back in factor.reach if n in columns}
    return tuple(
        name
        for encoder in encoders
        for name, term in zip(encoder.terms, encoder.origins, strict=True)
        if any(
            variable == own and back > own_back
            for factor in term
            for variable, back in factor.reach
            for own, own_back in read
        )
    )
