"""From the user's frame to a panel, and back to the user's rows."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pqr_cvx import arguments
from pqr_cvx.arguments import listing
from pqr_cvx.arrays import Array
from pqr_cvx.data import factors, scaling
from pqr_cvx.data import frame as columns
from pqr_cvx.data.encoding import Encoder, gather, learn
from pqr_cvx.data.formula import INTERCEPT, Bar, parse
from pqr_cvx.data.panel import Panel
from pqr_cvx.data.source import Factor, Source
from pqr_cvx.errors import DataError


class NewRows(NamedTuple):
    """Rows to predict, coded as the sample was."""

    index: pd.Index  # type: ignore[assignment]
    X: Any  # stored like the source's, with zeros in unusable rows
    usable: Array
    who: Array  # each row's individual, or -1
    factors: dict[str, tuple[Array, Array | None]]  # each row's level or -1, and its x in g[x]


@dataclass(frozen=True, eq=False)
class Sample:
    """A panel, with the record of how it was made from the user's frame."""

    panel: Panel
    formula: str
    outcome: str
    entity: Hashable | None
    time: Hashable | None
    weights: Hashable | None
    encoder: Encoder
    bars: list[tuple[Bar, Encoder | None]]
    meant: list[int]
    means: Array
    kept: Array
    averaged: tuple[int, ...]
    constant_terms: tuple[str, ...]
    missing_rows: int
    weightless_rows: int
    dropped_entities: int
    dropped_terms: tuple[str, ...] = ()
    lagless_rows: int = 0
    lagged_outcome: tuple[str, ...] = ()
    instrument_terms: tuple[str, ...] = ()

    def to_rows(self, values: Array, labels: pd.Index) -> pd.DataFrame:
        """Values by panel row, laid on the user's rows. Dropped rows hold NaN."""
        source = self.panel.source
        full = np.full((len(source.frame), values.shape[1]), np.nan)
        full[source.positions] = values
        return pd.DataFrame(full, source.frame.index, labels, copy=False)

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
        design, basis = scaling.scaled(X, intercept)
        narrower = replace(
            source,
            X=X,
            basis=basis,
            terms=tuple(source.terms[j] for j in kept),
            intercept=intercept,
            endogenous=in_step(source.endogenous),
            spare=in_step(source.spare),
            noise=None if source.noise is None else source.noise[kept],
        )
        return replace(
            self,
            panel=replace(self.panel, source=narrower, design=design),
            kept=self.kept[kept],
            averaged=in_step(self.averaged),
            dropped_terms=(*self.dropped_terms, *(source.terms[j] for j in gone)),
        )

    def new_rows(self, data: Any, unseen: str, effects: bool) -> NewRows:
        """New rows, coded as the sample was."""
        arguments.choice("unseen", unseen, ["raise", "zero", "nan"])
        frame, encoder = columns.as_frame(data), self.encoder
        values = gather(encoder.side, frame, encoder.context, encoder.categorical)
        usable, who = _complete(values.values(), len(frame)), np.full(len(frame), -1)

        def located(names: Sequence[Any], known: pd.Index) -> Array:
            parts = [columns.labels(columns.column(frame, name)) for name in names]
            usable[:] &= _complete(parts, len(frame))
            ids = pd.MultiIndex.from_arrays(parts) if len(parts) > 1 else pd.Index(parts[0])
            codes = known.get_indexer(ids)
            if (new := usable & (codes < 0)).any() and unseen == "raise":
                raise DataError(
                    f"{':'.join(names)} = {ids[new].tolist()[0]!r} was not in the fitted sample, "
                    'so its effect is unknown. Pass unseen="zero" to use an effect of zero, or '
                    '"nan".'
                )
            usable[:] &= (codes >= 0) | (unseen == "zero")
            return codes

        def encoded(encoder: Encoder, values: Any) -> Array:
            X = np.zeros((len(frame), len(encoder.terms)))
            if usable.any():
                X[usable] = encoder.encode({k: v[usable] for k, v in values.items()}, usable.sum())
            return X

        if effects or self.averaged:
            who = located([self.entity], self.panel.entities)
        levels: dict[str, tuple[Array, Array | None]] = {}
        for (bar, slope), factor in zip(self.bars, self.panel.factors, strict=True):
            codes, x = located(bar.groups, factor.labels), None
            if slope:
                own = gather(slope.side, frame, slope.context)
                usable &= _complete(own.values(), len(frame))
                x = encoded(slope, own)[:, 0]
            levels[bar.name] = (codes, x)
        if unseen == "nan":
            for name, seen in encoder.levels.items():
                usable &= pd.Series(values[name]).isin(seen).to_numpy()
        X = encoded(encoder, values)
        if self.averaged:
            ids = columns.column(frame, self.entity).to_numpy()
            new = pd.DataFrame(X[:, self.meant]).where(np.c_[usable].repeat(len(self.meant), 1))
            X = np.hstack(
                [
                    X,
                    np.where(
                        who[:, None] >= 0, self.means[who], new.groupby(ids).transform("mean")
                    ),
                ]
            )
            X[~usable] = 0
        return NewRows(frame.index, X[:, self.kept], usable, who, levels)


def _complete(arrays: Any, size: int) -> Array:
    complete = np.ones(size, bool)
    for values in arrays:
        complete &= ~np.asarray(pd.isna(values))
    return complete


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
    """Validate, drop incomplete rows, sort, code and scale."""
    if not isinstance(formula, str):
        raise DataError('The formula comes first, as text: ("y ~ x", data, ...).')
    parsed = parse(formula)
    if entity is None and effects and parsed.bars:
        entity = parsed.bars[0].groups[0]
    if entity is None and (effects or correlated or time is not None):
        raise DataError("Name the column that identifies individuals with entity=.")
    bars = [bar for bar in parsed.bars if bar.groups != (entity,) or bar.slope]
    if len(bars) < len(parsed.bars) and not effects:
        raise DataError(f"This model has no effect for each {entity}. Use PanelQR or PanelLS.")
    frame, context = columns.as_frame(data), dict(context or {})
    left, right = (gather(side, frame, context) for side in (parsed.outcome, parsed.regressors))
    slopes = {bar.name: gather(bar.slope, frame, context) for bar in bars if bar.slope}
    groups = {g: columns.labels(columns.column(frame, g)) for bar in bars for g in bar.groups}
    keys = [None if k is None else columns.labels(columns.column(frame, k)) for k in (entity, time)]
    w = np.ones(len(frame)) if weights is None else _weights(frame, weights)

    by_slope = {name: v for values in slopes.values() for name, v in values.items()}
    used: dict[Any, Any] = left | right | by_slope | groups
    used |= {key.name: key.array for key in keys if key is not None} | {weights: w}
    complete = _complete(used.values(), len(frame))
    keep = complete & (w > 0)
    if not keep.any():
        empty = [name for name, v in used.items() if len(v) and pd.isna(v).all()]
        cause = f": {listing(empty)} is missing throughout" if empty else ""
        raise DataError(f"No row is complete and of positive weight{cause}.")
    coded = {}
    for name, column in groups.items():
        codes = np.full(len(frame), -1)
        codes[keep], seen = columns.codes(column, keep, ordered=name == time)
        coded[name] = (codes, seen)
    contents = [*left.values(), *right.values(), w, *by_slope.values()]
    contents += [codes for codes, _ in coded.values()]
    positions, sizes, labels, timed = _arrange(keep, keys, contents)
    N, who = len(positions), np.repeat(np.arange(len(sizes)), sizes)

    def learnt(side: Any, values: Any) -> tuple[Array, Encoder]:
        return learn(side, {k: v[positions] for k, v in values.items()}, N, context)

    Y, outcome = learnt(parsed.outcome, left)
    if Y.shape[1] != 1 or (outcome.levels and "[" in outcome.terms[0]):
        raise DataError(f"The outcome must be one numeric column, not {listing(outcome.terms)}.")
    X, encoder = learnt(parsed.regressors, right)
    terms, intercept = encoder.terms, encoder.terms[:1] == (INTERCEPT,)
    if not terms or (effects and not intercept):
        raise DataError('Each quantile needs its own intercept: remove "0 +" or "- 1".')
    if outcome.terms[0] in terms:
        raise DataError(f"{outcome.terms[0]} is the outcome. Remove it from the regressors.")
    constant = [name for name, seen in encoder.levels.items() if len(seen) == 1 and intercept]

    made: list[Factor] = []
    coders: list[tuple[Bar, Encoder | None]] = []
    for bar in bars:
        codes, seen = factors.cells([(coded[g][0][positions], coded[g][1]) for g in bar.groups])
        factor = Factor(bar.name, seen, codes, np.arange(len(seen)), factors.nested(codes, who))
        slope = None
        if bar.slope:
            x, slope = learnt(bar.slope, slopes[bar.name])
            factor = replace(factor, slope=slope.terms[0], values=x[:, 0])
        made.append(factor)
        coders.append((bar, slope))
    period = period_labels = None
    if keys[1] is not None:
        period = np.full(len(frame), -1)
        period[keep], period_labels = columns.codes(keys[1], keep, ordered=True)
        period = period[positions]

    def assemble(X: Array, terms: tuple[str, ...]) -> Panel:
        Z, T = scaling.scaled(X, intercept)
        source = Source(
            frame, positions, X, T, terms, intercept, who, labels, timed, period, period_labels,
            factors=tuple(made), noise=np.zeros(len(terms)),
        )  # fmt: skip
        rows, origin = np.arange(N), np.arange(len(sizes))
        return Panel(source, Y[:, 0], Z, w[positions], sizes, rows, origin, tuple(made))

    panel = assemble(X, terms)
    meant = _averaged(panel, correlated)
    means = panel.means(X[:, meant]) if meant else np.zeros((0, 0))
    if meant:
        X = np.asfortranarray(np.hstack([X, means[panel.entity]]))
        terms += tuple(f"mean({terms[j]})" for j in meant)
        panel = assemble(X, terms)
    return Sample(
        panel,
        formula,
        outcome.terms[0],
        entity,
        time,
        weights,
        encoder,
        coders,
        meant,
        means,
        kept=np.arange(len(terms)),
        averaged=tuple(range(len(encoder.terms), len(terms))),
        constant_terms=tuple(constant),
        missing_rows=int((~complete).sum()),
        weightless_rows=int((complete & ~keep).sum()),
        dropped_entities=0 if keys[0] is None or keep.all() else keys[0].nunique() - len(sizes),
    )


def _weights(frame: pd.DataFrame, name: Hashable) -> Array:
    w = columns.plain(columns.column(frame, name))
    if isinstance(w, pd.Categorical) or (w < 0).any() or np.isinf(w).any():
        raise DataError(f"The weights in {name} must be finite numbers, none of them negative.")
    return w


def _arrange(
    keep: Array, keys: list[pd.Series | None], contents: list[Any]
) -> tuple[Array, Array, pd.Index, bool]:
    """Sort the kept rows by individual, then by period or else by content.

    Every later step then sees the same arrays, whatever order the rows came in. Returns the rows'
    positions, each individual's size and label, and whether the order is that of time.
    """
    (entity, time), positions = keys, np.flatnonzero(keep)
    who, labels = np.zeros(len(positions), int), pd.Index([])
    if entity is not None:
        who, labels = columns.codes(entity, keep)
    if time is not None:
        periods, period_labels = columns.codes(time, keep, ordered=True)
        key = who * len(period_labels) + periods
        order = np.argsort(key, kind="stable")
        if len(repeats := order[1:][np.diff(key[order]) == 0]):
            row = repeats[0]
            raise DataError(
                f"{labels.name} = {labels[who[row]]} has more than one row with {time.name} = "
                f"{period_labels[periods[row]]}. Remove the repeats, or leave time= out."
            )
        return positions[order], np.bincount(who), labels, columns.chronological(period_labels)
    by = [getattr(values, "codes", values)[keep] for values in contents]
    order = np.argsort(by[0])
    order = order[np.argsort(who[order], kind="stable")]
    same = (np.diff(by[0][order]) == 0) & (np.diff(who[order]) == 0)
    if same.any():  # only tied outcomes need the slower sort on every column
        tied = np.r_[same, False] | np.r_[False, same]
        order[tied] = order[tied][np.lexsort([v[order[tied]] for v in (*by[::-1], who)])]
    if entity is None:
        return positions[order], np.ones(len(order), int), pd.RangeIndex(len(order)), False
    return positions[order], np.bincount(who), labels, False


def _averaged(panel: Panel, correlated: bool | Sequence[str]) -> list[int]:
    """The columns whose individual means join the design."""
    if correlated is False or correlated is np.False_:
        return []
    varies = np.abs(panel.within(scaling.standardise(panel.X, True)[0])).max(axis=0) > 1e-9
    if correlated is True or correlated is np.True_:
        return np.flatnonzero(varies).tolist()
    if not isinstance(correlated, Iterable):
        raise DataError(f"correlated must be True, False or a list of terms, not {correlated!r}.")
    names = [correlated] if isinstance(correlated, str) else correlated
    found = {name: arguments.positions(name, panel.terms) for name in names}
    if fixed := [name for name, at in found.items() if not varies[at].any()]:
        raise DataError(
            f"correlated= takes regressors that vary over time, unlike {listing(fixed)}."
        )
    return sorted({j for at in found.values() for j in at if varies[j]})
