"""From the user's frame to a panel, and back to the user's rows."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from pqr_cvx import arguments
from pqr_cvx.arguments import listing
from pqr_cvx.arrays import Array
from pqr_cvx.data import frame as columns
from pqr_cvx.data import rank
from pqr_cvx.data.encoding import Encoder, gather, learn
from pqr_cvx.data.formula import INTERCEPT, parse
from pqr_cvx.data.panel import Panel, Source
from pqr_cvx.errors import DataError


@dataclass(frozen=True, eq=False)
class Sample:
    """A panel, with the record of how it was made from the user's frame."""

    panel: Panel
    outcome: str
    entity: Hashable | None
    encoder: Encoder
    averaged: list[int]  # the formula's columns whose individual means joined the design
    means: Array  # those means, by individual
    kept: Array  # the design's columns that were not dropped
    dropped_terms: tuple[str, ...]
    missing_rows: int
    weightless_rows: int
    dropped_entities: int

    def to_rows(self, values: Array, labels: pd.Index) -> pd.DataFrame:
        """Values by panel row, laid on the user's rows. Dropped rows hold NaN."""
        source = self.panel.source
        full = np.full((len(source.frame), values.shape[1]), np.nan)
        full[source.positions] = values
        return pd.DataFrame(full, source.frame.index, labels, copy=False)

    def new_rows(self, data: Any, unseen: str, effects: bool) -> tuple[pd.Index, Array, Array]:
        """New rows' index, design (NaN where incomplete) and individuals (-1 where unknown)."""
        arguments.choice("unseen", unseen, ["raise", "zero", "nan"])
        frame, encoder = columns.as_frame(data), self.encoder
        values = gather(encoder.side, frame, encoder.context, encoder.categorical)
        usable, who = _complete(values.values(), len(frame)), np.full(len(frame), -1)
        if effects or self.averaged:
            ids = columns.labels(columns.column(frame, self.entity))
            usable &= ids.notna().to_numpy()
            who = self.panel.entities.get_indexer(pd.Index(ids))
            if (new := usable & (who < 0)).any():
                self._check_new(ids[new], unseen)
            usable &= (who >= 0) | (unseen == "zero")
        if unseen == "nan":
            for name, levels in encoder.levels.items():
                usable &= pd.Series(values[name]).isin(levels).to_numpy()
        X = np.full((len(frame), len(encoder.terms)), np.nan)
        if usable.any():
            X[usable] = encoder.encode({k: v[usable] for k, v in values.items()}, int(usable.sum()))
        if self.averaged:
            own = pd.DataFrame(X[:, self.averaged]).groupby(ids.to_numpy()).transform("mean")
            X = np.hstack([X, np.where(who[:, None] >= 0, self.means[who], own)])
        return frame.index, X[:, self.kept], who

    def _check_new(self, ids: pd.Series, unseen: str) -> None:
        known = self.panel.entities.astype(str).str.strip()
        if len(respelt := ids[ids.astype(str).str.strip().isin(known)]):
            raise DataError(
                f"{self.entity} = {respelt.tolist()[0]!r} is in the fitted sample with another "
                "type or spacing. Hold the ids as they were held there."
            )
        if unseen == "raise":
            raise DataError(
                f"{self.entity} = {ids.tolist()[0]!r} was not in the fitted sample, so its effect "
                'is unknown. Pass unseen="zero" to use an effect of zero, or "nan".'
            )


def _complete(arrays: Any, size: int) -> Array:
    complete = np.ones(size, bool)
    for values in arrays:
        complete &= ~np.asarray(pd.isna(values))
    return complete


def build(
    formula: str,
    data: Any,
    entity: Hashable | None = None,
    time: Hashable | None = None,
    weights: Hashable | None = None,
    drop_absorbed: bool = False,
    context: Mapping[str, Any] | None = None,
    effects: bool = False,
    correlated: bool | Sequence[str] = False,
) -> Sample:
    """Validate, drop incomplete rows, sort, code and scale."""
    if not isinstance(formula, str):
        raise DataError('The formula comes first, as text: ("y ~ x", data, ...).')
    if entity is None and (effects or correlated or time is not None):
        raise DataError("Name the column that identifies individuals with entity=.")
    frame, context = columns.as_frame(data), dict(context or {})
    sides = parse(formula)
    left, right = (gather(side, frame, context) for side in sides)
    keys = [None if k is None else columns.labels(columns.column(frame, k)) for k in (entity, time)]
    w = np.ones(len(frame)) if weights is None else _weights(frame, weights)

    used: dict[Any, Any] = left | right
    used |= {key.name: key.array for key in keys if key is not None} | {weights: w}
    complete = _complete(used.values(), len(frame))
    keep = complete & (w > 0)
    if not keep.any():
        empty = [name for name, v in used.items() if len(v) and pd.isna(v).all()]
        cause = f": {listing(empty)} is missing throughout" if empty else ""
        raise DataError(f"No row is complete and of positive weight{cause}.")
    positions, sizes, labels, timed = _arrange(keep, keys, [*left.values(), *right.values(), w])
    N = len(positions)

    Y, outcome = learn(sides[0], {k: v[positions] for k, v in left.items()}, N, context)
    if Y.shape[1] != 1 or (outcome.levels and "[" in outcome.terms[0]):
        raise DataError(f"The outcome must be one numeric column, not {listing(outcome.terms)}.")
    X, encoder = learn(sides[1], {k: v[positions] for k, v in right.items()}, N, context)
    terms, intercept = encoder.terms, encoder.terms[:1] == (INTERCEPT,)
    if not terms or (effects and not intercept):
        raise DataError('Each quantile needs its own intercept: remove "0 +" or "- 1".')
    if outcome.terms[0] in terms:
        raise DataError(f"{outcome.terms[0]} is the outcome. Remove it from the regressors.")

    constant = [name for name, seen in encoder.levels.items() if len(seen) == 1 and intercept]
    if constant and not drop_absorbed:  # it makes no dummy, and would vanish unremarked
        raise DataError(
            f"{listing(constant)}: only one category is left in the complete rows. Remove it, or "
            "pass drop_absorbed=True."
        )

    def assemble(X: Array, terms: tuple[str, ...]) -> Panel:
        Z, T = rank.standardise(X, intercept)
        source = Source(frame, positions, X, T, terms, intercept, labels, timed)
        return Panel(source, Y[:, 0], Z, w[positions], sizes, np.arange(N), np.arange(len(sizes)))

    panel = assemble(X, terms)
    averaged = _averaged(panel, correlated)
    means = panel.means(X[:, averaged]) if averaged else np.zeros((0, 0))
    if averaged:
        X = np.asfortranarray(np.hstack([X, means[panel.entity]]))
        terms += tuple(f"mean({terms[j]})" for j in averaged)
        panel = assemble(X, terms)

    kept = np.arange(len(terms))
    conditioned = rank.well_conditioned(panel.design)
    if not conditioned or (drop_absorbed and effects):
        kept = np.delete(kept, _redundant(panel, drop_absorbed, effects, len(encoder.terms)))
        panel = assemble(X[:, kept], tuple(terms[j] for j in kept))
        if not rank.well_conditioned(panel.design):
            panel = _orthogonal(panel)
    return Sample(
        panel,
        outcome.terms[0],
        entity,
        encoder,
        averaged,
        means,
        kept,
        dropped_terms=(*constant, *(term for term in encoder.terms if term not in panel.terms)),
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
    varies = np.abs(panel.within(panel.design)).max(axis=0) > rank.DEPENDENT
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


def _redundant(panel: Panel, drop: bool, effects: bool, stated: int) -> Array:
    """The columns to drop. Means that add nothing always go; stated columns only on request."""
    dependent, null = panel.absorbed if drop and effects else rank.null_space(panel.design)
    if drop and effects and stated < len(panel.terms):
        raise DataError("drop_absorbed=True would drop the means that correlated= adds.")
    if not drop and (dependent < stated).any():
        (N, p), terms = panel.design.shape, np.array(panel.terms)
        if p > N:
            raise DataError(f"The design has {p} columns and only {N} complete rows.")
        group = panel.involved(null[:, dependent < stated])
        raise DataError(
            f"{listing(terms[dependent[dependent < stated]])}: constant, or collinear with other "
            f"columns (the relation involves {listing(terms[group])}). Remove the surplus, or "
            "pass drop_absorbed=True to keep columns from left to right."
        )
    return dependent


def _orthogonal(panel: Panel) -> Panel:
    design, basis = rank.orthogonalise(panel.design, panel.source.basis)
    return replace(panel, design=design, source=replace(panel.source, basis=basis))
