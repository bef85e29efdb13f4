"""From the user's formula and frame to a panel, and back to the user's rows."""

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from pqr_cvx import validation
from pqr_cvx.arrays import Array, dense, lies_within
from pqr_cvx.data import scaling
from pqr_cvx.data.design import Encoder, group_means, hstack
from pqr_cvx.data.formula import INTERCEPT, Bar, Formula, Side, Term, parse, term_name
from pqr_cvx.data.frame import Coded, Frame, cells
from pqr_cvx.data.new_data import Coding, NewRows
from pqr_cvx.data.panel import Factor, Panel, Source
from pqr_cvx.data.periods import chronological
from pqr_cvx.data.rows import Rows, read_rows
from pqr_cvx.errors import DataError
from pqr_cvx.tolerances import SINGULAR
from pqr_cvx.validation import listing


@dataclass(frozen=True, eq=False)
class Sample:
    """A panel, with the record of how it was made from the user's frame."""

    panel: Panel
    coding: Coding
    formula: str
    outcome: str
    entity: Hashable | None
    time: Hashable | None
    weights: Hashable | None
    averaged: tuple[int, ...]  # the positions of the mean(x) columns among the panel's terms
    instrument_terms: tuple[str, ...]
    lagged_outcome: tuple[str, ...]  # the terms that hold an earlier value of the outcome
    lagged_instruments: tuple[str, ...]  # the instruments that do
    constant_terms: tuple[str, ...]  # categorical columns left with one level, and so no dummy
    missing_rows: int
    weightless_rows: int
    lagless_rows: int  # lost only for want of a lag or lead
    dropped_entities: int
    dropped_terms: tuple[str, ...] = ()

    @property
    def regressors(self) -> Encoder:
        """How the exogenous regressors were coded."""
        return self.coding.regressors

    def to_rows(self, values: Array, labels: pd.Index) -> pd.DataFrame:
        """Values by panel row, laid on the user's rows. Dropped rows hold NaN."""
        source = self.panel.source
        full = np.full((len(source.frame), values.shape[1]), np.nan)
        full[source.positions] = values
        return pd.DataFrame(full, source.frame.index, labels, copy=False)

    def new_rows(self, data: Any, unseen: str, effects: bool) -> NewRows:
        """New rows, coded as the sample was. ``effects`` says that their individuals matter."""
        return self.coding.new_rows(self.panel.source, data, unseen, effects)

    def without(self, columns: Iterable[int]) -> "Sample":
        """The sample without the terms at these positions."""
        source, dropped = self.panel.source, sorted({int(j) for j in columns})
        if not dropped:
            return self
        kept = np.delete(np.arange(len(source.terms)), dropped)
        new_position = {int(old): new for new, old in enumerate(kept)}

        def renumbered(positions: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(new_position[j] for j in positions if j in new_position)

        narrower = replace(
            source,
            X=source.X[:, kept],
            terms=tuple(source.terms[j] for j in kept),
            intercept=source.intercept and 0 in new_position,
            endogenous=renumbered(source.endogenous),
            reference_columns=renumbered(source.reference_columns),
            rounding_error=None if source.rounding_error is None else source.rounding_error[kept],
        )
        return replace(
            self,
            panel=self._rescaled(narrower),
            coding=replace(self.coding, kept=self.coding.kept[kept]),
            averaged=renumbered(self.averaged),
            lagged_outcome=tuple(term for term in self.lagged_outcome if term in narrower.terms),
            dropped_terms=(*self.dropped_terms, *(source.terms[j] for j in dropped)),
        )

    def measured_from(self, references: Mapping[str, Sequence[str]]) -> "Sample":
        """The sample with these dummies added to the column of their reference level.

        That column's coefficient is then the whole term's, and theirs are differences from it.
        """
        source = self.panel.source
        position = {term: j for j, term in enumerate(source.terms)}
        recombination = sparse.eye_array(len(position), format="lil")
        for reference, dummies in references.items():
            recombination[[position[dummy] for dummy in dummies], position[reference]] = 1
        recombination = recombination.tocsr()
        return replace(
            self,
            panel=self._rescaled(replace(source, X=source.X @ recombination)),
            coding=replace(self.coding, recombination=recombination),
        )

    def _rescaled(self, source: Source) -> Panel:
        """The panel of a source whose X has changed."""
        design, basis = scaling.scaled(source.X, source.intercept)
        return replace(self.panel, source=replace(source, basis=basis), design=design)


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
    parsed, entity = _find_entity(parse(formula), frame, entity, time, effects)
    if entity is None and (effects or correlated):
        raise DataError("Name the column that identifies individuals with entity=.")
    _check_roles(parsed, effects)
    _check_exogenous(parsed, frame)

    rows = read_rows(parsed, frame, entity, time, weights, context)
    y, outcome = _numeric_column(parsed.outcome, rows, "The outcome")
    panel, coding = _panel(y, parsed, rows, entity, time, correlated)

    encoders = [encoder for encoder in (coding.regressors, coding.endogenous) if encoder]
    instruments = [coding.instruments] if coding.instruments else []
    first_mean = len(coding.regressors.terms)
    return Sample(
        panel,
        coding,
        formula=formula,
        outcome=outcome.terms[0],
        entity=entity,
        time=time,
        weights=weights,
        averaged=tuple(range(first_mean, first_mean + len(coding.averaged))),
        instrument_terms=coding.instruments.terms if coding.instruments else (),
        lagged_outcome=_lagged_outcomes(parsed.outcome, encoders, frame) if rows.lags else (),
        lagged_instruments=_lagged_outcomes(parsed.outcome, instruments, frame),
        constant_terms=tuple(name for encoder in encoders for name in encoder.constant),
        missing_rows=rows.dropped.missing,
        weightless_rows=rows.dropped.zero_weight,
        lagless_rows=rows.dropped.no_lag,
        dropped_entities=rows.dropped_entities,
    )


def _find_entity(
    formula: Formula, frame: Frame, entity: Hashable | None, time: Hashable | None, effects: bool
) -> tuple[Formula, Hashable | None]:
    """The formula without the individuals' own term after the bar, and their column's name."""
    for name in (entity, time):
        if not isinstance(name, str | None):
            frame.column(name)  # refuses what is no name at all, such as a Series
    if entity is None and effects:
        entity = next((name for bar in formula.bars for name in bar.groups if name != time), None)
    if entity is not None and entity == time:
        raise DataError(f"entity= and time= both name {time}. The first names the individuals.")
    bars = tuple(bar for bar in formula.bars if bar.groups != (entity,) or bar.slope)
    if len(bars) < len(formula.bars) and not effects:
        raise DataError(
            f'This model has no individual effects, so it cannot take "| {entity}". Use PanelQR, '
            "or PanelLS for least squares."
        )
    return replace(formula, bars=bars), entity


# The columns


def _panel(
    y: Array,
    formula: Formula,
    rows: Rows,
    entity: Hashable | None,
    time: Hashable | None,
    correlated: bool | Sequence[str],
) -> tuple[Panel, Coding]:
    """The panel whose design is [regressors, their individual means, endogenous regressors]."""
    individuals = rows.keys.get(entity) or Coded(np.arange(len(y)), pd.RangeIndex(len(y)))
    periods = rows.keys.get(time)

    X, regressors = rows.encode(formula.regressors)
    blocks, terms, references = [X], regressors.terms, list(regressors.reference_columns)
    error = rows.rounding_error(X, regressors)

    averaged, means = _averaged_columns(X, terms, individuals.codes, correlated), None
    if averaged:
        means = group_means(X[:, averaged], individuals.codes, rows.weights)
        blocks.append(means[individuals.codes])
        terms += tuple(f"mean({terms[j]})" for j in averaged)
        error = np.append(error, error[averaged])

    endogenous = instruments = Z = None
    first_endogenous = len(terms)
    if formula.endogenous and formula.instruments:
        D, endogenous = rows.encode(formula.endogenous, after=regressors)
        Z, instruments = rows.encode(formula.instruments, after=regressors)
        _check_order_condition(endogenous, instruments)
        blocks.append(D)
        terms += endogenous.terms
        references += [first_endogenous + j for j in endogenous.reference_columns]
        error = np.append(error, rows.rounding_error(D, endogenous))

    X, intercept = hstack(blocks), terms[0] == INTERCEPT
    design, basis = scaling.scaled(X, intercept)
    bars = {bar: _factor(bar, rows, individuals.codes) for bar in formula.bars}
    source = Source(
        frame=rows.frame,
        positions=rows.positions,
        X=X,
        basis=basis,
        terms=terms,
        intercept=intercept,
        entity=individuals.codes,
        entity_labels=individuals.labels,
        chronological=periods is not None and chronological(periods.labels),
        period=periods.codes if periods else None,
        period_labels=periods.labels if periods else None,
        factors=tuple(factor for factor, _ in bars.values()),
        endogenous=tuple(range(first_endogenous, len(terms))),
        instruments=None if Z is None else dense(Z),
        reference_columns=tuple(references),
        rounding_error=error,
    )
    coding = Coding(
        rows.context,
        entity,
        rows.lags,
        regressors,
        averaged,
        means,
        endogenous,
        instruments,
        slopes={bar: slope for bar, (_, slope) in bars.items()},
        kept=np.arange(len(terms)),
    )
    return Panel.of(source, y, design, rows.weights), coding


def _averaged_columns(
    X: Any, terms: Sequence[str], entity: Array, correlated: bool | Sequence[str]
) -> list[int]:
    """The columns whose individual means join the design, as in Mundlak (1978)."""
    if correlated is False or correlated is np.False_:
        return []
    changes = X[1:] - X[:-1]
    within = changes[np.flatnonzero(np.diff(entity) == 0)]
    varies = scaling.sums_of_squares(within) > SINGULAR**2 * scaling.sums_of_squares(changes)
    if correlated is True or correlated is np.True_:
        return np.flatnonzero(varies).tolist()
    if not isinstance(correlated, Iterable):
        raise DataError(f"correlated must be True, False or a list of terms, not {correlated!r}.")
    names = [correlated] if isinstance(correlated, str) else correlated
    positions = {name: validation.positions(name, terms) for name in names}
    if invariant := [name for name, at in positions.items() if not varies[at].any()]:
        raise DataError(
            f"correlated= takes regressors that vary over time, unlike {listing(invariant)}."
        )
    return sorted({j for at in positions.values() for j in at if varies[j]})


def _numeric_column(side: Side, rows: Rows, role: str) -> tuple[Array, Encoder]:
    """A side that must be one column of numbers."""
    X, encoder = rows.encode(side)
    if X.shape[1] != 1 or encoder.levels:
        found = listing(encoder.terms or encoder.levels)
        raise DataError(f"{role} must be one numeric column, not {found}.")
    return X[:, 0], encoder


def _factor(bar: Bar, rows: Rows, entity: Array) -> tuple[Factor, Encoder | None]:
    """A term after the bar, and the encoder of its slope."""
    codes, labels = cells([rows.keys[name] for name in bar.groups])
    factor = Factor(bar.name, labels, codes, np.arange(len(labels)), lies_within(codes, entity))
    if not bar.slope:
        return factor, None
    x, encoder = _numeric_column(bar.slope, rows, f"The slope in {bar.name}")
    return replace(factor, slope=encoder.terms[0], values=x), encoder


# The roles of the terms


def _inputs(term: Term, frame: Frame) -> set[tuple[str, int]]:
    """The columns that a term depends on, each with how many periods back."""
    return {(name, back) for factor in term for name, back in factor.inputs if name in frame.names}


def _check_roles(formula: Formula, effects: bool) -> None:
    """Refuse a missing intercept, and a term that has two roles."""
    terms = formula.regressors.terms
    if not (terms or formula.endogenous) or (effects and () not in terms):
        raise DataError('Each quantile needs its own intercept: remove "0 +" or "- 1".')
    outcome = formula.outcome.terms[-1]
    if outcome in terms or any(bar.name == term_name(outcome) for bar in formula.bars):
        name = term_name(outcome)
        raise DataError(f"{name} is the outcome. Remove it from the right of the formula.")
    if not formula.endogenous or not formula.instruments:
        return
    roles: dict[frozenset[Any], str] = {}
    for role, side in (
        ("the outcome", formula.outcome),
        ("an exogenous regressor", formula.regressors),
        ("an endogenous regressor", formula.endogenous),
        ("an excluded instrument", formula.instruments),
    ):
        for term in side.terms:
            if (other := roles.setdefault(frozenset(term), role)) != role:
                raise DataError(
                    f"{term_name(term)} is both {other} and {role}. In y ~ x + [d ~ z] each term "
                    "stands once, and x is its own instrument."
                )


def _check_exogenous(formula: Formula, frame: Frame) -> None:
    """Refuse an exogenous term that reads every variable of an endogenous one."""
    if not formula.endogenous or not formula.instruments:
        return
    for endogenous in formula.endogenous.terms:
        name, inputs = term_name(endogenous), _inputs(endogenous, frame)
        for term in formula.regressors.terms:
            if inputs and inputs <= _inputs(term, frame):
                bracket = _wider_bracket(formula.endogenous, formula.instruments, endogenous, term)
                raise DataError(
                    f"{name} is endogenous, so {term_name(term)} cannot be exogenous. Move it into "
                    f"the bracket, with an instrument of its own: {bracket}."
                )
        for bar in formula.bars:
            if inputs and bar.slope and inputs <= _inputs(bar.slope.terms[0], frame):
                raise DataError(
                    f"{name} is endogenous, and the slopes in {bar.name} cannot be instrumented. "
                    "Remove them, or interact it inside the bracket, as in [d:C(g) ~ z:C(g)]."
                )


def _wider_bracket(endogenous: Side, instruments: Side, inner: Term, outer: Term) -> str:
    """``[d + d:m ~ z + z:m]``, where the term d:m is ``outer`` and d is ``inner``."""
    left, right = ([term_name(term) for term in side.terms] for side in (endogenous, instruments))
    whole_word = rf"(?<!\w){re.escape(term_name(inner))}(?!\w)"
    instrument, count = re.subn(whole_word, lambda _: right[0], term_name(outer))
    left.append(term_name(outer))
    if instrument not in right:
        right.append(instrument if count else "...")
    return f"[{' + '.join(left)} ~ {' + '.join(right)}]"


def _check_order_condition(endogenous: Encoder, instruments: Encoder) -> None:
    if not endogenous.terms:
        raise DataError(
            f"{listing(endogenous.levels)}: one category is left, so none to instrument."
        )
    if len(instruments.terms) < len(endogenous.terms):
        raise DataError(
            f"Each endogenous column needs an instrument: {len(instruments.terms)} cannot identify "
            f"{listing(endogenous.terms)}."
        )


def _lagged_outcomes(outcome: Side, encoders: list[Encoder], frame: Frame) -> tuple[str, ...]:
    """The columns that depend on a variable of the outcome at an earlier period than it does."""
    own = _inputs(outcome.factors, frame)
    return tuple(
        name
        for encoder in encoders
        for name, term in zip(encoder.terms, encoder.origins, strict=True)
        if any(
            variable == own_variable and back > own_back
            for variable, back in _inputs(term, frame)
            for own_variable, own_back in own
        )
    )
