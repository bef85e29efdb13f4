"""Reading a formula, and refusing one that would not mean what it seems to.

Formulas run as Python, so they are trusted code.
"""

import ast
import re
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any

import formulaic
import numpy as np
from formulaic.errors import FormulaicError
from formulaic.transforms import TRANSFORMS

from pqr_cvx.errors import DataError

INTERCEPT = "Intercept"
QUOTED = re.compile(r"`([^`]*)`")
NAME = r"[\w.]+"
CALENDAR = re.compile(r"(?<![\d.])(1[5-9]|20)\d\d(?!\d)")


@dataclass(frozen=True)
class Side:
    """One side of a formula."""

    terms: Any  # formulaic's parse
    lookups: tuple[str, ...]  # names that stand alone, and must be columns
    mentioned: tuple[str, ...]  # names inside Python code, which may be columns
    called: tuple[str, ...]  # names called as functions
    wrapped: frozenset[str]  # names that occur as C(name)
    categorical: frozenset[str]  # names that occur only so
    dated: frozenset[str]  # names that meet a calendar year or date, as in I(name >= 1990)
    simple: tuple[str, ...] | None  # the columns, if the side is nothing but a sum of names
    opaque: bool  # whether it runs code that is not known to work row by row


@dataclass(frozen=True)
class Bar:
    """A term after the bar: ``g``, ``a:b`` or ``g[x]``."""

    name: str
    groups: tuple[str, ...]  # the columns whose cells are its levels
    slope: Side | None


@dataclass(frozen=True)
class Formula:
    outcome: Side
    regressors: Side
    bars: tuple[Bar, ...]


@lru_cache(maxsize=256)
def parse(formula: str) -> Formula:
    """The parts of ``outcome ~ regressors | bars``."""
    main, *after = _split(formula, "|")
    _refuse_misreadings(main)
    try:
        parsed: Any = formulaic.Formula(main)
    except (FormulaicError, SyntaxError) as error:
        reason = str(error).partition("\n")[0]
        raise DataError(
            f"Cannot read the formula {formula!r}: {reason} Arithmetic goes inside I(), and a name "
            "with spaces inside backticks."
        ) from None
    if not hasattr(parsed, "lhs") or not len(parsed.lhs):
        raise DataError(f'The formula needs an outcome, as in "y ~ x", not {formula!r}.')
    if len(after) > 1:
        raise DataError('A formula has one bar, as in "y ~ x | firm + year".')
    bars = tuple(_bar(term) for text in after for term in _split(text, "+"))
    return Formula(_side(parsed.lhs), _side(parsed.rhs), bars)


def _split(text: str, separator: str) -> list[str]:
    """The pieces between the separators that stand outside all quotes and brackets."""
    bare, before = _masked(r"`[^`]*`|'[^']*'|\"[^\"]*\"", text), None
    while bare != before:
        bare, before = _masked(r"[(\[{][^()\[\]{}]*[)\]}]", bare), bare
    cuts = [-1, *(found.start() for found in re.finditer(f"[{separator}]", bare)), len(text)]
    return [text[start + 1 : end].strip() for start, end in pairwise(cuts)]


def _bar(text: str) -> Bar:
    name = r"(?:`[^`]+`|[^\W\d][\w.]*)"
    found = re.fullmatch(rf"({name}(?:\s*[:^]\s*{name})*)\s*(?:\[(.+)\])?", text)
    if not found:
        raise DataError(f"Cannot read {text!r} after the bar. Write g, a:b or g[x].")
    groups = tuple(group.strip("`") for group in re.findall(name, found[1]))
    slope = _side(formulaic.Formula(f"0 + {found[2]}")) if found[2] else None
    return Bar(text.replace("`", ""), groups, slope)


def _masked(pattern: str, text: str) -> str:
    """The text with each match turned into a name of the same length."""
    return re.sub(pattern, lambda found: "_" * len(found[0]), text)


def _refuse_misreadings(formula: str) -> None:
    def original(found: re.Match[str], group: int = 0) -> str:
        return formula[slice(*found.span(group))].strip()

    bare, before = _masked(r"`[^`]*`|'[^']*'|\"[^\"]*\"", formula), None
    if re.search(r"\b(lag|diff|shift|cumsum|pct_change|rolling)\s*\(", bare):
        raise DataError(
            "A lag or difference in a formula would cross from one individual to the next. Make "
            'it in pandas: data["y_lag"] = data.sort_values("year").groupby("id")["y"].shift().'
        )
    while bare != before:  # calls and braces are Python, and the rest is the formula language
        bare, before = _masked(r"(?<=\w)\((?:[^()]|\([^()]*\))*\)|\{[^{}]*\}", bare), bare
    for power in re.finditer(rf"({NAME}|\([^()]*\))\s*(?:\*\*|\^)\s*([\d.]+)", bare):
        # A power of a sum of names, (a + b)**2, is the usual way to ask for their interactions.
        if not re.fullmatch(r"\(\s*[^\W\d][\w.]*(\s*[+*:]\s*[^\W\d][\w.]*)+\s*\)", power[1]):
            raise DataError(
                f"In a formula, {original(power)} is not a power. "
                f"Write I({original(power, 1)}**{power[2]})."
            )
    for product in re.finditer(rf"(?<![\w.])(?=({NAME})\s*[*:]\s*({NAME}))", bare):
        if (name := original(product, 1)) == original(product, 2):
            raise DataError(f"In a formula, {name} times itself is {name}. Write I({name}**2).")
    if arithmetic := re.match(r"([^~]*[-+*/][^~]*)~", bare):
        raise DataError(
            f"The outcome must be one column. For arithmetic, write I({original(arithmetic, 1)})."
        )
    if re.search(r"(?<![\w.])\.(?![\w.])", bare):
        raise DataError('List the regressors by name, not as ".": "y ~ " + " + ".join(names).')
    if re.search(r"\b(Entity|Time)Effects\b", bare):
        raise DataError("entity= gives the individual effects, and C(year) the time effects.")


def _side(terms: Any) -> Side:
    lookups: list[str] = []
    mentioned: list[str] = []
    wrapped: list[str] = []
    dated: list[str] = []
    functions: list[ast.expr] = []
    for factor in (factor for term in terms for factor in term.factors):
        if factor.eval_method.value == "lookup":
            lookups.append(factor.expr)
        elif factor.eval_method.value == "python":
            nodes = list(ast.walk(ast.parse(QUOTED.sub(lambda m: f"Q({m[1]!r})", factor.expr))))
            calls = [node for node in nodes if isinstance(node, ast.Call)]
            functions += [call.func for call in calls]
            in_c = [c.args[0] for c in calls if _name(c.func) == "C" and c.args]
            for node in nodes:
                dated += _dated(node)
                if _name(node) and node not in functions:
                    (wrapped if node in in_c else mentioned).append(_name(node))
    names = tuple(INTERCEPT if str(term) == "1" else term.factors[0].expr for term in terms)
    simple = all(len(term.factors) == 1 for term in terms) and {*names} <= {*lookups, INTERCEPT}
    return Side(
        terms,
        tuple(lookups),
        tuple(mentioned + wrapped),
        tuple(filter(None, map(_name, functions))),
        frozenset(wrapped),
        frozenset(wrapped) - {*lookups, *mentioned},
        frozenset(filter(None, dated)),
        names if simple else None,
        opaque=not all(map(_row_by_row, functions)),
    )


def _name(node: ast.AST) -> str:
    if isinstance(node, ast.Call) and _name(node.func) == "Q":
        return str(getattr(node.args[0], "value", ""))
    return node.id if isinstance(node, ast.Name) else ""


def _dated(node: ast.AST) -> list[str]:
    """The names that this operation takes with ``.dt``, or with what looks like a year or date."""
    parts = list(ast.iter_child_nodes(node))
    constants = [str(part.value) for part in parts if isinstance(part, ast.Constant)]
    if getattr(node, "attr", "") == "dt" or any(map(CALENDAR.search, constants)):
        return [_name(part.value if isinstance(part, ast.Attribute) else part) for part in parts]
    return []


def _row_by_row(function: ast.expr) -> bool:
    if isinstance(function, ast.Attribute):
        owner = _name(function.value)
        return isinstance(getattr(np, function.attr, 0), np.ufunc) if owner == "np" else False
    return _name(function) in TRANSFORMS
