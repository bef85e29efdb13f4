"""The estimation sample: the rows that a model uses, in a canonical order, and their columns."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from pqr_cvx import validation
from pqr_cvx.arrays import Array, dense, lies_within, order_within
from pqr_cvx.data import rounding_error, scaling
from pqr_cvx.data.design import Encoder, group_means, hstack
from pqr_cvx.data.factors import complete, read_variables
from pqr_cvx.data.formula import INTERCEPT, Bar, Formula, Side, check_roles, parse, term_inputs
from pqr_cvx.data.frame import Coded, Frame, as_variable, cells, factorize
from pqr_cvx.data.lags import Lags, chronological
from pqr_cvx.data.new_data import Coding, NewRows
from pqr_cvx.data.panel import Factor, Panel, Source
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
    lagged_outcome: tuple[str, ...]  # the terms that are lagged dependent variables
    lagged_instruments: tuple[str, ...]  # the instruments that are lags of the outcome
    constant_terms: tuple[str, ...]  # categorical columns left with one level, and so no dummy
    # The numbers of rows and individuals that were dropped.
    missing_rows: int
    weightless_rows: int  # for a weight of zero
    lagless_rows: int  # for lacking only a lag or a lead
    dropped_entities: int
    dropped_terms: tuple[str, ...] = ()

    @property
    def regressors(self) -> Encoder:
        """How the exogenous regressors were coded."""
        return self.coding.regressors

    def to_rows(self, values: Array, labels: pd.Index) -> pd.DataFrame:
        """Values by panel row, indexed like the user's frame. Dropped rows hold NaN."""
        source = self.panel.source
        full = np.full((len(source.frame), values.shape[1]), np.nan)
        full[source.positions] = values
        return pd.DataFrame(full, source.frame.index, labels, copy=False)

    def new_rows(self, data: Any, unseen: str, effects: bool, **options: Any) -> NewRows:
        """New rows, coded as the sample was. See ``Coding.new_rows``."""
        return self.coding.new_rows(self.panel.source, data, unseen, effects, **options)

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
            terms=tuple(source.terms[j] for j in kept),
            intercept=source.intercept and 0 in new_position,
            endogenous=renumbered(source.endogenous),
            reference_columns=renumbered(source.reference_columns),
            rounding_error=None if source.rounding_error is None else source.rounding_error[kept],
        )
        selection = sparse.eye_array(len(source.terms), format="csr")[:, kept]
        return replace(
            self._recombined(selection, narrower),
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
        return self._recombined(recombination.tocsr(), source)

    def _recombined(self, matrix: sparse.csr_array, source: Source) -> "Sample":
        """The sample whose design is X times the matrix. ``source`` describes its columns."""
        X = source.X @ matrix
        design, basis = scaling.scaled(X, source.intercept)
        panel = replace(self.panel, source=replace(source, X=X, basis=basis), design=design)
        coding = replace(self.coding, recombinations=(*self.coding.recombinations, matrix))
        return replace(self, panel=panel, coding=coding)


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
    """Build the sample: drop incomplete rows, sort the rest, and encode and scale the design.

    ``effects`` says that the model has an effect for each individual. Whether the columns are
    identified is left for the fit to judge.
    """
    if not isinstance(formula, str):
        raise DataError('The formula comes first, as text: ("y ~ x", data, ...).')
    frame, context = Frame(data), dict(context or {})
    parsed, entity = _find_entity(parse(formula), frame, entity, time, effects)
    if entity is None and (effects or correlated):
        raise DataError("Name the column that identifies individuals with entity=.")
    check_roles(parsed, frame.names, effects)

    rows = Rows(parsed, frame, entity, time, weights, context)
    y, outcome = _numeric_column(parsed.outcome, rows, "The outcome")
    panel, coding = _panel(y, parsed, rows, entity, time, correlated)

    encoders = coding.encoders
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
        missing_rows=rows.missing,
        weightless_rows=rows.weightless,
        lagless_rows=rows.lagless,
        dropped_entities=rows.dropped_entities,
    )


def _find_entity(
    formula: Formula, frame: Frame, entity: Hashable | None, time: Hashable | None, effects: bool
) -> tuple[Formula, Hashable | None]:
    """The formula with any ``| entity`` term removed, and the name of the entity column."""
    for name in (entity, time):
        if not isinstance(name, str | None):
            frame.column(name)  # refuses a Series or a list in place of a name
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


# The rows


class Rows:
    """Reads the model's columns, takes the lags, drops the incomplete rows and sorts the rest."""

    def __init__(
        self,
        formula: Formula,
        frame: Frame,
        entity: Hashable | None,
        time: Hashable | None,
        weights: Hashable | None,
        context: Mapping[str, Any],
    ) -> None:
        self.frame, self.context = frame, context
        names = dict.fromkeys([entity, time, *(n for bar in formula.bars for n in bar.groups)])
        keys = {n: factorize(frame.column(n), ordered=n != entity) for n in names if n is not None}
        shifts = [shift for side in formula.sides for shift in side.shifts]
        self.lags = Lags.of_sample(shifts, frame, keys.get(entity), keys.get(time), context)
        lagged = self.lags.columns if self.lags else {}
        self.variables = {
            side: read_variables(side.factors, frame, context, lagged) for side in formula.sides
        }
        columns = [item for each in self.variables.values() for item in each.columns.items()]
        w = np.ones(len(frame)) if weights is None else _weights(frame, weights)

        needed: dict[Any, Any] = dict(columns)
        for name in (name for side in formula.sides for name in side.differenced):
            if name in frame.names:  # so that a row without x counts as missing under diff(x)
                needed.setdefault(name, frame.column(name))
        if weights is not None:
            needed[weights] = w
        usable = self._drop(needed, [name for name in lagged if name in needed], keys, w)

        tie_breakers = [*(values for _, values in columns), w, *keys.values()]
        self.positions = _in_order(usable, keys.get(entity), keys.get(time), tie_breakers)
        self.weights = w[self.positions]
        # Each row's individual, period and levels after the bar, by column name.
        self.keys = {name: key.at(self.positions) for name, key in keys.items()}
        self.dropped_entities = 0
        if entity is not None:
            self.dropped_entities = len(keys[entity].labels) - len(self.keys[entity].labels)

    def encode(self, side: Side, after: Encoder | None = None) -> tuple[Any, Encoder]:
        """One side of the formula as a matrix, and the encoder that made it."""
        encoder = Encoder(side, self.context)
        return encoder.fit(self.variables[side], self.positions, after), encoder

    def rounding_error(self, X: Any, encoder: Encoder) -> Array:
        """The rounding error in each column of a matrix that ``encode`` made."""
        variables, of_lags = self.variables[encoder.side], self.lags.errors if self.lags else {}
        return rounding_error.of_design(X, encoder, variables, self.positions, of_lags)

    def _drop(
        self,
        columns: Mapping[Hashable, Any],
        lagged: Collection[str],
        keys: Mapping[Hashable, Coded],
        weights: Array,
    ) -> Array:
        """The complete rows of positive weight. The others are counted, each by its first cause."""
        size = len(weights)
        unlagged = {name: values for name, values in columns.items() if name not in lagged}
        present = complete(unlagged.values(), size)
        for key in keys.values():
            present &= key.codes >= 0
        weighted = present & (weights > 0)
        usable = weighted & complete((columns[name] for name in lagged), size)
        if usable.any():
            self.missing = size - int(present.sum())
            self.weightless = int(present.sum() - weighted.sum())
            self.lagless = int(weighted.sum() - usable.sum())
            return np.flatnonzero(usable)
        if weighted.any():
            raise DataError(f"No row has all the periods that {listing(lagged)} would need.")
        empty = [name for name, values in unlagged.items() if pd.isna(values).all()]
        empty += [name for name, key in keys.items() if not len(key.labels)]
        cause = f": {listing(empty)} is missing throughout" if empty and size else ""
        raise DataError(f"No row is complete and of positive weight{cause}.")


def _weights(frame: Frame, name: Hashable) -> Array:
    w = as_variable(frame.column(name))
    if isinstance(w, pd.Categorical) or (w < 0).any() or np.isinf(w).any():
        raise DataError(f"The weights in {name} must be finite numbers, none of them negative.")
    return w


def _in_order(
    rows: Array, entity: Coded | None, time: Coded | None, columns: Iterable[Any]
) -> Array:
    """The rows sorted by individual, then by period, then by these columns.

    Every later step then sees the same arrays, whatever order the rows came in.
    """
    if not (entity and time):
        first = entity or time
        return _lexsort(rows, first.codes.take(rows) if first else None, columns)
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
        rounding_error=error if error.any() else None,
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
        terms=terms,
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
    """The columns that are lagged dependent variables: y is one if the outcome is ``lead(y)``."""
    own = term_inputs(outcome.factors, frame.names)
    return tuple(
        name
        for encoder in encoders
        for name, term in zip(encoder.terms, encoder.origins, strict=True)
        if any(
            variable == own_variable and back > own_back
            for variable, back in term_inputs(term, frame.names)
            for own_variable, own_back in own
        )
    )
