"""One side of a formula and a frame become a matrix, and new rows are coded alike."""

import re
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from formulaic.errors import DataMismatchWarning, FormulaicError
from formulaic.transforms import TRANSFORMS

from pqr_cvx.arguments import nearest
from pqr_cvx.arrays import Array
from pqr_cvx.data import frame as columns
from pqr_cvx.data.formula import INTERCEPT, Side
from pqr_cvx.errors import DataError

MAX_COLUMNS = 1000
BUILTINS = {"abs", "bool", "float", "int", "len", "list", "max", "min", "range", "round", "str"}
LOGIC = r"xor|invert|bitwise|for [&|^]|'r?(and|or)_'"

Values = dict[str, Any]  # by column name: floats, or a Categorical


def gather(
    side: Side, frame: pd.DataFrame, context: Mapping[str, Any], categorical: Collection[str] = ()
) -> Values:
    """The columns that one side uses, as plain arrays."""

    def defined(name: str) -> bool:
        return name in context or name in TRANSFORMS or name in BUILTINS

    known = columns.names(frame)
    used = [*side.lookups, *(n for n in side.mentioned if n in known or not defined(n))]
    for name in {*used} & {*side.called, INTERCEPT}:
        raise DataError(f"The column {name!r} hides the formula's own {name}. Rename the column.")
    for name in side.called:
        if name == "factor" and not defined(name):
            raise DataError("Write C(x) for the dummies that R's factor(x) makes.")
        if not defined(name):
            raise DataError(
                f"The formula calls {name}(), which is unknown.{nearest(name, TRANSFORMS)} "
                f'Pass your own functions as context={{"{name}": {name}}}.'
            )
    for name in (name for name in used if name not in known):
        for longer in (k for k in known if str(k).startswith((f"{name}.", f"{name}-"))):
            raise DataError(f"The data has no column {name!r}. Write `{longer}` in backticks.")
    for name in side.dated.intersection(used):
        if columns.contents(columns.column(frame, name)) in columns.DATES:
            raise DataError(
                f"{name} holds dates, which a formula reads as days since 1970 and not as calendar "
                f'years. Make the column in pandas, as in data["{name}"].dt.year, and use that.'
            )
    return {
        n: columns.plain(columns.column(frame, n), n in side.categorical or n in categorical)
        for n in used
    }


@dataclass(frozen=True)
class Encoder:
    """What was learnt from the sample about one side."""

    side: Side
    context: Mapping[str, Any]
    terms: tuple[str, ...]
    levels: dict[str, pd.Index]  # the values seen in each column that makes dummies
    categorical: frozenset[str]  # those of them that are not also used as numbers
    spec: Any = None  # formulaic's ModelSpec, where the side needed it
    pooling: str = ""  # a term whose value in one row depends on the other rows

    def encode(self, values: Values, size: int) -> Array:
        """The matrix for complete rows of ``values``."""
        if self.pooling:
            raise DataError(
                f"{self.pooling} depends on the other rows, so new rows would be coded differently."
                " Use center() or scale(), which remember the sample, or make the column in pandas."
            )
        for name, v in values.items():
            if isinstance(v, pd.Categorical) and name not in self.categorical:
                raise DataError(f"{name} held numbers in the fit, and holds categories here.")
        for name, levels in self.levels.items():
            if unseen := [v for v in pd.unique(values[name]).tolist() if v not in levels]:
                raise DataError(
                    f"{name} has the value {unseen[0]!r}, which was not in the fitted sample and "
                    'has no coefficient. Remove those rows, or pass unseen="nan" to leave them '
                    "unpredicted."
                )
            if name in self.categorical:
                seen = levels.get_indexer(pd.Index(np.asarray(values[name])))
                values[name] = pd.Categorical.from_codes(seen, levels, values[name].ordered)
        if self.spec is None:
            return _stack(self.terms, values, size)
        return _evaluate(self.spec, values, size, self.context)[0]


def learn(
    side: Side, values: Values, size: int, context: Mapping[str, Any]
) -> tuple[Array, Encoder]:
    """The matrix for complete rows of ``values``, and its encoder."""
    categorical = frozenset(n for n, v in values.items() if isinstance(v, pd.Categorical))
    if side.simple is not None and not categorical:
        encoder = Encoder(side, context, side.simple, {}, categorical)
        return _stack(side.simple, values, size), encoder
    levels = {}
    for name, v in values.items():
        if name in categorical:
            values[name] = v.remove_unused_categories()
            levels[name] = values[name].categories
        elif name in side.wrapped:
            levels[name] = pd.Index(pd.unique(v))
    _refuse_wide(side, values)
    matrix, spec = _evaluate(side.terms, values, size, context)
    encoder = Encoder(side, context, tuple(spec.column_names), levels, categorical, spec)
    if side.opaque or not context.keys().isdisjoint(side.mentioned):
        encoder = replace(encoder, pooling=_pooling_term(encoder, values, matrix))
    return matrix, encoder


def _pooling_term(encoder: Encoder, values: Values, matrix: Array) -> str:
    """A term that depends on the other rows, if any does. One that needs their order is refused.

    The rows have been sorted and thinned by now, so an array from outside the frame, or a shift
    along it, would meet the wrong ones.
    """

    def changed(rows: Array) -> str:
        part = {name: v[rows] for name, v in values.items()}
        try:
            again = _evaluate(encoder.spec, part, len(rows), encoder.context)[0]
        except DataError:
            return "A term"
        same = np.abs(again - matrix[rows]) <= 1e-9 * np.abs(matrix).max(axis=0)
        return "" if same.all() else encoder.terms[same.all(axis=0).argmin()]

    shuffled = np.random.default_rng(0).permutation(len(matrix))
    # Rows are sorted by individual, so the first few seldom share the whole sample's statistics.
    pooling = changed(shuffled[: min(len(matrix) // 2 + 1, 1000)]) or changed(np.arange(1))
    if pooling and (term := changed(shuffled)):
        raise DataError(
            f"{term} depends on the order of the rows, or on values from outside the data, so it "
            "cannot follow its rows. Make it a column of the data."
        )
    return pooling


def _refuse_wide(side: Side, values: Values) -> None:
    def width(factor: Any) -> int:
        names = [n for n in values if re.fullmatch(rf"(C\(`?)?{re.escape(n)}(\W.*)?", factor.expr)]
        if names and (factor.expr[:2] == "C(" or isinstance(values[names[0]], pd.Categorical)):
            return max(len(pd.unique(values[names[0]])) - 1, 1)
        return 1

    widths = {str(term): int(np.prod([width(f) for f in term.factors])) for term in side.terms}
    if sum(widths.values()) > MAX_COLUMNS:
        term = max(widths, key=widths.__getitem__)
        raise DataError(
            f"{term} makes {widths[term]:,} columns, and a design may have {MAX_COLUMNS:,} in all. "
            "If it identifies individuals, remove it from the formula and pass it as entity=."
        )


def _stack(terms: tuple[str, ...], values: Values, size: int) -> Array:
    """A sum of numeric columns needs no formula engine, which costs more than a small fit."""
    matrix = np.empty((size, len(terms)), order="F")
    for j, term in enumerate(terms):
        matrix[:, j] = 1.0 if term == INTERCEPT else values[term]
    return _finite(matrix, terms)


def _evaluate(
    spec: Any, values: Values, size: int, context: Mapping[str, Any]
) -> tuple[Array, Any]:
    frame = pd.DataFrame(values, index=range(size), copy=False)
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("error", DataMismatchWarning)
            # Ignoring missing values would code a missing category as the base.
            matrix = spec.get_model_matrix(
                frame, context=dict(context), na_action="raise", output="numpy"
            )
    except DataMismatchWarning as warning:
        found = re.search(r"\{.*\}", str(warning))
        raise DataError(
            f"The categories {found[0] if found else ''} are not among a term's levels, and have "
            "no coefficient. Remove those rows."
        ) from None
    except (FormulaicError, TypeError, ValueError) as error:
        if null := re.search(r"nulls in `(.*)`: `\1` contains null", str(error)):
            raise _undefined(null[1], "some") from None
        hint = " Columns are numbers here: write x**2 for a power, and (x == 1) for a condition."
        hint *= bool(re.search(LOGIC, str(error)))
        raise DataError(f"Cannot evaluate the formula: {error}{hint}") from error
    array = np.asfortranarray(matrix.__wrapped__, dtype=float)
    return _finite(array, matrix.model_spec.column_names), matrix.model_spec


def _finite(matrix: Array, terms: tuple[str, ...]) -> Array:
    if not np.isfinite(matrix).all():
        bad = (~np.isfinite(matrix)).sum(axis=0)
        j = int(np.flatnonzero(bad)[0])
        raise _undefined(terms[j], f"{bad[j]:,}")
    return matrix


def _undefined(term: str, count: str) -> DataError:
    return DataError(
        f"{term} is infinite or undefined in {count} of the rows, as a logarithm of zero would be. "
        "Recode those values, or set them to NaN to drop the rows."
    )
