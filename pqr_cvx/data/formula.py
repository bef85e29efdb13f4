"""A formula and a frame become a design matrix. The only module that calls formulaic.

Formulas run as Python, so they are trusted code.
"""

import ast
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import formulaic
import numpy as np
import pandas as pd
from formulaic.errors import FormulaicError
from formulaic.transforms import TRANSFORMS

from pqr_cvx.arguments import nearest
from pqr_cvx.arrays import Array
from pqr_cvx.data import frame as columns
from pqr_cvx.errors import DataError

INTERCEPT = "Intercept"
MAX_COLUMNS = 1000
QUOTED = re.compile(r"`([^`]*)`")


@dataclass(frozen=True)
class Side:
    """One side of a formula."""

    terms: Any  # formulaic's parse
    lookups: tuple[str, ...]  # names that stand alone, and must be columns
    mentioned: tuple[str, ...]  # names inside Python code, which may be columns
    called: tuple[str, ...]  # names called as functions
    categorical: frozenset[str]  # names that occur only as C(name)
    simple: tuple[str, ...] | None  # the columns, if the side is nothing but a sum of names


@lru_cache(maxsize=256)
def parse(formula: str) -> tuple[Side, Side]:
    """The outcome's side and the regressors', after refusing what would be misread."""
    bare = QUOTED.sub("name", formula)
    if re.search(r"\b(lag|diff|shift|cumsum|pct_change|rolling)\s*\(", bare):
        raise DataError(
            "A lag or difference in a formula would cross from one individual to the next. Make "
            'it in pandas: data["y_lag"] = data.sort_values("year").groupby("id")["y"].shift().'
        )
    outside, found = bare, 1
    while found:  # blank out calls and braces, which are Python
        outside, found = re.subn(r"(?<=\w)\((?:[^()]|\([^()]*\))*\)|\{[^{}]*\}", "", outside)
    if "|" in outside:
        name = formula.rpartition("|")[2].split("+")[0].strip()
        raise DataError(
            f'Name the individuals with entity="{name}", not with "|" in the formula. Time '
            "effects go in the formula, as C(year)."
        )
    if power := re.search(r"([\w.]+|\(\s*[\w.]+\s*\))\s*(?:\*\*|\^)\s*([\d.]+)", outside):
        raise DataError(
            f"In a formula, {power[0]} means {power[1]} alone. "
            f"Write I({power[1]}**{power[2]}) for the power."
        )
    if re.search(r"\b(Entity|Time)Effects\b", outside):
        raise DataError("entity= gives the individual effects, and C(year) the time effects.")
    try:
        parsed: Any = formulaic.Formula(formula)
    except (FormulaicError, SyntaxError) as error:
        raise DataError(f"Cannot read the formula {formula!r}: {error}") from None
    if not hasattr(parsed, "lhs"):
        raise DataError(f'The formula needs an outcome, as in "y ~ x", not {formula!r}.')
    return _side(parsed.lhs), _side(parsed.rhs)


def _side(terms: Any) -> Side:
    lookups, mentioned, called, wrapped = [], [], [], []
    for factor in (factor for term in terms for factor in term.factors):
        if factor.eval_method.value == "lookup":
            lookups.append(factor.expr)
        elif factor.eval_method.value == "python":
            nodes = list(ast.walk(ast.parse(QUOTED.sub(lambda m: f"Q({m[1]!r})", factor.expr))))
            calls = [n for n in nodes if isinstance(n, ast.Call) and isinstance(n.func, ast.Name)]
            functions = [call.func for call in calls]
            in_c = [c.args[0] for c in calls if _name(c.func) == "C" and c.args]
            called += [_name(function) for function in functions]
            for node in nodes:
                if _name(node) and node not in functions:
                    (wrapped if node in in_c else mentioned).append(_name(node))
    simple = all(
        str(term) == "1" or [f.expr for f in term.factors] == [str(term)] for term in terms
    )
    simple &= all(
        f.eval_method.value == "lookup" or f.expr == "1" for t in terms for f in t.factors
    )
    return Side(
        terms,
        tuple(lookups),
        tuple(mentioned + wrapped),
        tuple(called),
        frozenset(wrapped) - {*lookups, *mentioned},
        tuple(INTERCEPT if str(term) == "1" else str(term) for term in terms) if simple else None,
    )


def _name(node: ast.AST) -> str:
    if isinstance(node, ast.Call) and _name(node.func) == "Q":
        return str(getattr(node.args[0], "value", ""))
    return node.id if isinstance(node, ast.Name) else ""


def gather(side: Side, frame: pd.DataFrame, context: Mapping[str, Any]) -> dict[str, Any]:
    """The columns that one side uses, as plain arrays."""
    known = columns.names(frame)
    used = [*side.lookups]
    for name in side.mentioned:
        if name in known or not (name in context or name in TRANSFORMS or name in _BUILTINS):
            used.append(name)
    for name in {*used} & {*side.called, INTERCEPT}:
        raise DataError(f"The column {name!r} hides the formula's own {name}. Rename the column.")
    for name in side.called:
        if not (name in context or name in TRANSFORMS or name in _BUILTINS):
            raise DataError(
                f"The formula calls {name}(), which is unknown.{nearest(name, TRANSFORMS)} "
                f'Pass your own functions as context={{"{name}": {name}}}.'
            )
    return {n: columns.plain(columns.column(frame, n), n in side.categorical) for n in used}


_BUILTINS = {"abs", "bool", "float", "int", "len", "list", "max", "min", "range", "round", "str"}


@dataclass(frozen=True)
class Encoder:
    """What was learnt from the sample about one side, so that new rows are coded alike."""

    side: Side
    context: Mapping[str, Any]
    terms: tuple[str, ...]
    levels: dict[str, pd.Index]  # the categories seen in each categorical column
    spec: Any = None  # formulaic's ModelSpec, where the side needed it

    def encode(self, values: dict[str, Any], size: int) -> Array:
        """The matrix for complete rows of ``values``."""
        for name, v in values.items():
            if isinstance(v, pd.Categorical) != (name in self.levels):
                raise DataError(f"{name} must be of the same kind, numbers or text, as in the fit.")
        if self.spec is None:
            return _stack(self.terms, values, size)
        for name, levels in self.levels.items():
            unseen = values[name][~values[name].isin(levels)]
            if len(unseen):
                raise _new_category(f"{name} has the value {unseen[0]!r}, which")
            values[name] = values[name].set_categories(levels)
        return _evaluate(self.spec, values, size, self.context)[0]


def _new_category(what: str) -> DataError:
    return DataError(
        f"{what} was not in the fitted sample and has no coefficient. Remove those rows, or pass "
        'unseen="nan" to leave them unpredicted.'
    )


def learn(
    side: Side, values: dict[str, Any], size: int, context: Mapping[str, Any]
) -> tuple[Array, Encoder]:
    """The matrix for complete rows of ``values``, and its encoder."""
    levels = {}
    for name, v in values.items():
        if isinstance(v, pd.Categorical):
            values[name] = v.remove_unused_categories()
            levels[name] = values[name].categories
    if side.simple is not None and not levels:
        return _stack(side.simple, values, size), Encoder(side, context, side.simple, levels)
    _refuse_wide(side, values)
    matrix, spec = _evaluate(side.terms, values, size, context)
    return matrix, Encoder(side, context, tuple(spec.column_names), levels, spec)


def _refuse_wide(side: Side, values: dict[str, Any]) -> None:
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


def _stack(terms: tuple[str, ...], values: dict[str, Any], size: int) -> Array:
    """A sum of numeric columns needs no formula engine, which costs more than a small fit."""
    matrix = np.empty((size, len(terms)), order="F")
    for j, term in enumerate(terms):
        matrix[:, j] = 1.0 if term == INTERCEPT else values[term]
    return _finite(matrix, terms)


def _evaluate(
    spec: Any, values: dict[str, Any], size: int, context: Mapping[str, Any]
) -> tuple[Array, Any]:
    frame = pd.DataFrame(values, index=range(size), copy=False)
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("error", formulaic.errors.DataMismatchWarning)
            matrix = spec.get_model_matrix(
                frame, context=dict(context), na_action="ignore", output="numpy"
            )
    except formulaic.errors.DataMismatchWarning as warning:
        raise _new_category(f"A category ({warning})") from None
    except (FormulaicError, TypeError, ValueError) as error:
        raise DataError(f"Cannot evaluate the formula: {error}") from error
    array = np.asfortranarray(matrix.__wrapped__, dtype=float)
    return _finite(array, matrix.model_spec.column_names), matrix.model_spec


def _finite(matrix: Array, terms: tuple[str, ...]) -> Array:
    if not np.isfinite(matrix).all():
        bad = (~np.isfinite(matrix)).sum(axis=0)
        j = int(np.flatnonzero(bad)[0])
        raise DataError(
            f"{terms[j]} is infinite or undefined in {bad[j]:,} of the rows, as a logarithm of "
            "zero would be. Recode those values, or set them to NaN to drop the rows."
        )
    return matrix
