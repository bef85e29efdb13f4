"""Reading ``outcome ~ regressors + [endogenous ~ instruments] | effects``.

Formulas run as Python, so they are trusted code.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any

import formulaic
from formulaic.errors import FormulaicError

from pqr_cvx.data import expressions, slips
from pqr_cvx.data.expressions import Expression, Shift, spelt
from pqr_cvx.errors import DataError

INTERCEPT = "Intercept"
NAME = r"[^\W\d][\w.]*"
BRACKETED = re.compile(r"[(\[{][^()\[\]{}]*[)\]}]")
RESERVED = ("params", "effects")  # the names of the blocks that need no bar

Interaction = tuple[Expression, ...]  # a product of factors; the intercept has none


@dataclass(frozen=True, eq=False)
class Side:
    """A sum of terms."""

    terms: tuple[Interaction, ...]

    @cached_property
    def factors(self) -> tuple[Expression, ...]:
        return tuple({factor.text: factor for term in self.terms for factor in term}.values())

    @cached_property
    def variables(self) -> tuple[str, ...] | None:
        """Its terms' names, if each is the intercept or just one variable."""
        if any(len(term) > 1 or (term and term[0].code) for term in self.terms):
            return None
        return tuple(term[0].text if term else INTERCEPT for term in self.terms)

    @cached_property
    def shifts(self) -> tuple[Shift, ...]:
        """Its lags, each after those that are nested in it."""
        return tuple(_nested(self.factors))


@dataclass(frozen=True, eq=False)
class Bar:
    """A term after the bar: ``g``, ``a:b`` or ``g[x]``."""

    name: str
    groups: tuple[str, ...]  # the columns whose cells are its levels
    slope: Side | None


@dataclass(frozen=True, eq=False)
class Formula:
    outcome: Side
    regressors: Side
    endogenous: Side | None
    instruments: Side | None
    bars: tuple[Bar, ...]

    @property
    def sides(self) -> list[Side]:
        main = [self.outcome, self.regressors, self.endogenous, self.instruments]
        return [side for side in (*main, *(bar.slope for bar in self.bars)) if side]


@lru_cache(maxsize=64)
def parse(formula: str) -> Formula:
    slips.check_text(formula)
    try:
        return _formula(expressions.aliased(formula))
    except (FormulaicError, SyntaxError) as error:
        reason = spelt(str(error).partition("\n")[0])
        shown = formula if len(formula) < 200 else f"{formula[:200]}..."
        raise DataError(
            f"Cannot read the formula {shown!r}: {reason} Arithmetic goes inside I(), and a name "
            "with spaces inside backticks."
        ) from None


def _formula(text: str) -> Formula:
    main, *after = _split(text, "|")
    if len(after) > 1:
        raise DataError(f'A formula has one bar, as in "y ~ x | firm + year". {slips.INSTRUMENTS}')
    left, *right = _split(main, "~")
    if len(right) > 1:
        raise DataError(f"A formula has one outcome. {slips.INSTRUMENTS}")
    outcome = _side(_signed(left)) if right else None
    if not outcome or not outcome.factors:
        raise DataError(f'The formula needs an outcome, as in "y ~ x", not {spelt(text)!r}.')
    pieces = list(_signed(right[0]))
    brackets = [piece for piece in pieces if piece[1].startswith("[")]
    regressors = _side([(True, "1"), *(piece for piece in pieces if piece not in brackets)])
    endogenous, instruments = _instrumented(brackets) if brackets else (None, None)
    return Formula(outcome, regressors, endogenous, instruments, _bars(after[0]) if after else ())


def _cuts(text: str, separators: str) -> list[int]:
    """Where the separators stand outside all quotes and brackets."""
    return [
        found.start() for found in re.finditer(f"[{separators}]", slips.masked(text, BRACKETED))
    ]


def _split(text: str, separators: str) -> list[str]:
    edges = [-1, *_cuts(text, separators), len(text)]
    return [text[start + 1 : end].strip() for start, end in pairwise(edges)]


def _signed(text: str) -> Iterator[tuple[bool, str]]:
    """The pieces of a sum, each with whether it is added or removed."""
    signs = ["+", *(text[at] for at in _cuts(text, "-+"))]
    pieces = _split(text, "-+")
    if len(pieces) > 1 and not pieces[-1]:
        raise SyntaxError(f"Nothing follows the last {signs[-1]}.")
    added = True
    for sign, piece in zip(signs, pieces, strict=True):
        if sign == "-":
            added = not added
        if piece:
            yield added, piece
            added = True


def _side(pieces: Iterable[tuple[bool, str]]) -> Side:
    """The sum's terms, main ones first. formulaic takes quadratic time to add them up itself."""
    terms: dict[frozenset[str], Interaction] = {}
    for added, piece in pieces:
        if piece == "0":
            added, piece = not added, "1"
        for term in _expanded(piece):
            key = frozenset(factor.text for factor in term)
            if added:
                terms.setdefault(key, term)
            else:
                terms.pop(key, None)
    return Side(tuple(sorted(terms.values(), key=len)))


def _expanded(piece: str) -> list[Interaction]:
    """The terms that one piece of a sum stands for, as ``a*b`` does for three."""
    if piece == "1":
        return [()]
    if re.fullmatch(NAME, piece):
        return [(expressions.variable(piece),)]
    terms = []
    for term in formulaic.Formula(f"0 + {piece}"):  # type: ignore[attr-defined]
        factors = []
        for factor in term.factors:
            if factor.eval_method.value == "lookup":
                factors.append(expressions.variable(factor.expr))
            elif factor.eval_method.value == "python":
                factors.append(expressions.python(factor.expr))
            elif factor.expr != "1":
                raise SyntaxError(f"{factor.expr} is not a variable.")
        terms.append(tuple(factors))
    return terms


def _instrumented(brackets: list[tuple[bool, str]]) -> tuple[Side, Side]:
    """The two sides of ``[d ~ z]``."""
    added, text = brackets[0]
    if len(brackets) > 1:
        raise DataError("Put all the instruments in one bracket, as in [d1 + d2 ~ z1 + z2].")
    sides = [_side(_signed(part)) for part in _split(text[1:-1], "~")] if text[-1] == "]" else []
    if not added or len(sides) != 2 or not all(side.factors for side in sides):
        raise DataError(f"Cannot read {spelt(text)}. {slips.INSTRUMENTS}")
    endogenous, instruments = (Side(tuple(filter(None, side.terms))) for side in sides)
    return endogenous, instruments


def _bars(text: str) -> tuple[Bar, ...]:
    bars: dict[Any, Bar] = {}
    for bar in map(_bar, _split(text, "+")):
        key = (frozenset(bar.groups), frozenset(bar.slope.factors if bar.slope else ()))
        if key in bars:
            raise DataError(f"After the bar, {bar.name} repeats {bars[key].name}. Remove one.")
        if bar.name in RESERVED:
            raise DataError(f"Every model has a block named {bar.name!r}. Rename the column.")
        bars[key] = bar
    return tuple(bars.values())


def _bar(text: str) -> Bar:
    name = spelt(text, quote="")
    found = re.fullmatch(rf"({NAME}(?:\s*[:^]\s*{NAME})*)\s*(?:\[(.+)\])?", text, re.DOTALL)
    if not found:
        raise DataError(
            f"Cannot read {name!r} after the bar. Write g for an effect of each level of the "
            "column g, a:b for each cell, or g[x] for a slope of x, and join them with +."
        )
    groups = tuple(spelt(group, quote="") for group in _split(found[1], ":^"))
    if len(set(groups)) < len(groups):
        raise DataError(f"After the bar, {name} names one column twice.")
    if not found[2]:
        return Bar(name, groups, None)
    several = len(_split(found[2], ",")) > 1 or found[2].strip().startswith("[")
    slope = Side(()) if several else _side(_signed(found[2]))
    if len(slope.terms) != 1 or not slope.factors:
        raise DataError(
            f"{name} must have one slope in its brackets. Write g[x] + g[z] for two, and "
            "g[I(x - z)] for arithmetic."
        )
    return Bar(name, groups, slope)


def _nested(factors: Iterable[Expression]) -> Iterator[Shift]:
    for factor in factors:
        for shift in factor.shifts:
            yield from _nested([shift.inner])
            yield shift
