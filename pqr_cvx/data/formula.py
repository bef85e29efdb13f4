"""Parsing ``outcome ~ regressors + [endogenous ~ instruments] | effects``.

A side of the formula is a sum of terms, a term is a product of factors, and a factor is a variable
or a piece of Python code. Formulas run as Python, so they are trusted code.

A formula that would not mean what it seems to, often through a habit from R, fixest or Stata, is
refused with the way to write it.
"""

import ast
import itertools
import re
from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any

import formulaic
from formulaic.errors import FormulaicError

from pqr_cvx.errors import DataError
from pqr_cvx.validation import LAG_RANGE

INTERCEPT = "Intercept"
SHIFTS = ("lag", "lead", "diff")
RESERVED_BLOCKS = ("params", "effects")
NAME = r"[^\W\d][\w.]*"
WORD = r"[\w.]+"
QUOTED = re.compile(r"`([^`]*)`|'[^']*'|\"[^\"]*\"")
PYTHON = re.compile(r"(?<=\w)\((?:[^()]|\([^()]*\))*\)|\{[^{}]*\}")  # a call's arguments, or {...}
BRACKETED = re.compile(r"[(\[{][^()\[\]{}]*[)\]}]")
CALENDAR_YEAR = re.compile(r"(?<![\d.])(1[5-9]|20)\d\d(?!\d)")
MOST_LAGS = 1000  # in one range
INSTRUMENTS = 'Instruments go in brackets, as in "y ~ x + [d ~ z] | firm".'

# Patterns to refuse outside Python code, with their messages.
MISREAD = {
    r"\([^()]*\|[^()]*\)": 'Effects follow one bar at the end, as in "y ~ x | id + id[x]".',
    r"\([^()]*~[^()]*\)|\|.*~": f'A formula reads "outcome ~ regressors | effects". {INSTRUMENTS}',
    r"(?<![\w.])\.(?![\w.])": 'List the regressors by name: "y ~ " + " + ".join(names).',
    r"\b(Entity|Time)Effects\b": 'Name individuals with entity=, and write "y ~ x | id + year".',
}
# Functions whose value in a row depends only on that row, and on a state that they remember.
ELEMENTWISE = {
    *("I", "C", "Treatment", "abs", "log", "exp", "np.abs", "np.log", "np.exp", "np.sqrt"),
    *("np.log1p", "np.maximum", "np.minimum", "np.where", "center", "scale", "poly", "bs"),
}


@dataclass(frozen=True)
class Shift:
    """``lag(inner, k)``, ``lead(inner, k)`` or ``diff(inner, k)``: a variable named by its text."""

    text: str
    inner: "Expression"
    back: int  # how many periods it looks back; negative for a lead
    difference: bool


@dataclass(frozen=True)
class Expression:
    """One factor of a term: a variable, or Python code."""

    text: str  # as the coefficients' names spell it
    code: str | None = None  # None if it is just the variable named ``text``
    shifts: tuple[Shift, ...] = ()  # its outermost lags, which the code reads as variables
    categorical: tuple[str, ...] = ()  # names that occur in the code as C(name)
    functions: tuple[str, ...] = ()  # names that the code calls
    operands: tuple[str, ...] = ()  # its other names: columns, or values from ``context=``
    used_as_years: tuple[str, ...] = ()  # those of them that are used as in I(name >= 1990)
    elementwise: bool = True  # whether the code plainly reads no row but its own

    @property
    def names(self) -> tuple[str, ...]:
        """The names that it reads, other than functions."""
        return (self.text,) if self.code is None else (*self.operands, *self.categorical)

    @property
    def subject(self) -> str:
        """Its name in messages and labels: x for ``C(x)``."""
        return self.categorical[0] if self.categorical and self.text.startswith("C(") else self.text

    @property
    def inputs(self) -> set[tuple[str, int]]:
        """Each name that it depends on, with its lag: (x, 0) and (x, 1) for ``diff(x)``."""
        inputs = {(name, 0) for name in self.names} - {(shift.text, 0) for shift in self.shifts}
        for shift in self.shifts:
            inputs |= {(name, back + shift.back) for name, back in shift.inner.inputs}
            if shift.difference:
                inputs |= shift.inner.inputs
        return inputs


Term = tuple[Expression, ...]  # a product of factors; the intercept has none


def term_name(term: Term) -> str:
    return ":".join(factor.text for factor in term)


def term_inputs(term: Term, columns: Collection[Hashable]) -> set[tuple[str, int]]:
    """Those of these columns that a term depends on, each with its lag."""
    return {(name, back) for factor in term for name, back in factor.inputs if name in columns}


@dataclass(frozen=True, eq=False)
class Side:
    """A sum of terms."""

    terms: tuple[Term, ...]

    @cached_property
    def factors(self) -> tuple[Expression, ...]:
        return tuple({factor.text: factor for term in self.terms for factor in term}.values())

    @cached_property
    def shifts(self) -> tuple[Shift, ...]:
        """Its lags, each after those that are nested in it."""
        return tuple(_inner_shifts_first(self.factors))

    @cached_property
    def differenced(self) -> tuple[str, ...]:
        """The variables that its differences read in the current period: x for ``diff(x)``."""
        shifts = [shift for factor in self.factors for shift in factor.shifts if shift.difference]
        return tuple(name for s in shifts for name, back in sorted(s.inner.inputs) if back == 0)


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
    _check_text(formula)
    escaped = QUOTED.sub(lambda found: escape(found[1]) if found[1] else found[0], formula)
    # As a string, a range of lags is valid Python.
    escaped = LAG_RANGE.sub(r", '\1:\2')", escaped)
    try:
        return _formula(escaped)
    except (FormulaicError, SyntaxError) as error:
        reason = unescape(str(error).partition("\n")[0])
        shown = formula if len(formula) < 200 else f"{formula[:200]}..."
        raise DataError(
            f"Cannot read the formula {shown!r}: {reason} Arithmetic goes inside I(), and a name "
            "with spaces inside backticks."
        ) from None


def escape(name: str) -> str:
    """Any name as a Python identifier. Its bytes are written in hex, so no two names collide."""
    return f"_q{name.encode().hex()}_"


def unescape(code: str, quote: str = "`") -> str:
    """The code with its escaped names written as they were."""
    escaped = r"_q((?:[0-9a-f]{2})+)_"
    return re.sub(escaped, lambda found: quote + bytes.fromhex(found[1]).decode() + quote, code)


# From the formula to its terms


def _formula(text: str) -> Formula:
    main, *after_bar = _split(text, "|")
    if len(after_bar) > 1:
        raise DataError(f'A formula has one bar, as in "y ~ x | firm + year". {INSTRUMENTS}')
    left, *right = _split(main, "~")
    if len(right) > 1:
        raise DataError(f"A formula has one outcome. {INSTRUMENTS}")
    outcome = _side(_summands(left)) if right else None
    if not outcome or not outcome.factors:
        raise DataError(f'The formula needs an outcome, as in "y ~ x", not {unescape(text)!r}.')
    summands = _summands(f"1 + {right[0] or 1}")
    brackets = [(added, piece) for added, piece in summands if piece.startswith("[")]
    regressors = _side(summand for summand in summands if summand not in brackets)
    endogenous, instruments = _bracket(brackets) if brackets else (None, None)
    bars = _bars(after_bar[0]) if after_bar else ()
    return Formula(outcome, regressors, endogenous, instruments, bars)


def _masked(text: str, enclosed: re.Pattern[str]) -> str:
    """The text with quoted strings and matches of ``enclosed`` overwritten by underscores."""

    def blank(found: re.Match[str]) -> str:
        return "_" * len(found[0])

    text, count = QUOTED.sub(blank, text), 1
    while count:  # from the innermost brackets outwards
        text, count = enclosed.subn(blank, text)
    return text


def _split(text: str, separators: str) -> list[str]:
    """The pieces between the separators that stand outside all quotes and brackets."""
    cuts = [found.start() for found in re.finditer(f"[{separators}]", _masked(text, BRACKETED))]
    return [text[start + 1 : end].strip() for start, end in pairwise([-1, *cuts, len(text)])]


def _summands(text: str) -> list[tuple[bool, str]]:
    """The pieces of a sum, each with whether it is added or removed."""
    if text.endswith(("+", "-")):
        raise SyntaxError(f"Nothing follows the last {text[-1]}.")
    pieces = re.finditer(r"([-+\s]*)([^-+]+)", _masked(text, BRACKETED))
    return [(piece[1].count("-") % 2 == 0, text[slice(*piece.span(2))].strip()) for piece in pieces]


def _side(summands: Iterable[tuple[bool, str]]) -> Side:
    """The sum's terms, main effects first.

    formulaic parses one summand at a time, since a whole sum would take it quadratic time.
    """
    terms: dict[frozenset[str], Term] = {}
    for added, piece in summands:
        if piece == "0":
            added, piece = not added, "1"
        for term in _terms(piece):
            key = frozenset(factor.text for factor in term)
            if added:
                terms.setdefault(key, term)
            else:
                terms.pop(key, None)
    return Side(tuple(sorted(terms.values(), key=len)))


def _terms(summand: str) -> list[Term]:
    """The terms that one summand stands for, as ``a*b`` does for three."""
    if summand == "1":
        return [()]
    if re.fullmatch(NAME, summand):
        return [(_variable(summand),)]
    terms = []
    for term in formulaic.Formula(f"0 + {summand}"):  # type: ignore[attr-defined]
        factors = []  # each as a list, since a range of lags stands for several
        for factor in term.factors:
            if factor.eval_method.value == "lookup":
                factors.append([_variable(factor.expr)])
            elif factor.eval_method.value == "python":
                factors.append([_code(code) for code in _each_lag(factor.expr)])
            elif factor.expr != "1":
                raise SyntaxError(f"{factor.expr} is not a variable.")
        terms += [tuple(dict.fromkeys(chosen)) for chosen in itertools.product(*factors)]
    return terms


def _each_lag(code: str) -> list[str]:
    """``lag(x, 1)`` to ``lag(x, 4)`` for ``lag(x, '1:4')``. Any other code stands for itself."""
    found = re.fullmatch(rf"((?:{'|'.join(SHIFTS)})\(.*), '(\d+):(\d+)'\)", code)
    if not found:
        return [code]
    call, first, last = found[1], int(found[2]), int(found[3])
    if not 0 <= last - first < MOST_LAGS:
        raise DataError(
            f"In {unescape(call)}, {first}:{last}), the range must run upwards, over at most "
            f"{MOST_LAGS:,} periods."
        )
    return [f"{call}, {k})" for k in range(first, last + 1)]


def _bracket(brackets: list[tuple[bool, str]]) -> tuple[Side, Side]:
    """The two sides of ``[d ~ z]``, which have no intercept."""
    if len(brackets) > 1:
        raise DataError("Put all the instruments in one bracket, as in [d1 + d2 ~ z1 + z2].")
    added, text = brackets[0]
    sides = [_side(_summands(part)) for part in _split(text[1:-1], "~")] if text[-1] == "]" else []
    if not added or len(sides) != 2 or not all(side.factors for side in sides):
        raise DataError(f"Cannot read {unescape(text)}. {INSTRUMENTS}")
    endogenous, instruments = (Side(tuple(term for term in side.terms if term)) for side in sides)
    return endogenous, instruments


def _bars(text: str) -> tuple[Bar, ...]:
    bars: dict[Any, Bar] = {}
    for bar in map(_bar, _split(text, "+")):
        key = (frozenset(bar.groups), frozenset(bar.slope.factors if bar.slope else ()))
        if key in bars:
            raise DataError(f"After the bar, {bar.name} repeats {bars[key].name}. Remove one.")
        if bar.name in RESERVED_BLOCKS:
            raise DataError(f"Every model has a block named {bar.name!r}. Rename the column.")
        bars[key] = bar
    return tuple(bars.values())


def _bar(text: str) -> Bar:
    name = unescape(text, quote="")
    found = re.fullmatch(rf"({NAME}(?:\s*[:^]\s*{NAME})*)\s*(?:\[(.+)\])?", text, re.DOTALL)
    if not found:
        raise DataError(
            f"Cannot read {name!r} after the bar. Write g for an effect of each level of the "
            "column g, a:b for each cell, or g[x] for a slope of x, and join them with +."
        )
    groups = tuple(unescape(group, quote="") for group in _split(found[1], ":^"))
    if len(set(groups)) < len(groups):
        raise DataError(f"After the bar, {name} names one column twice.")
    if not found[2]:
        return Bar(name, groups, None)
    inside = found[2].strip()
    if inside.startswith("["):
        single = unescape(found[1] + inside)
        raise DataError(f"{name} is fixest's notation. Write {single}, which adds only slopes.")
    slope = _side(_summands(inside)) if len(_split(inside, ",")) == 1 else None
    if not slope or len(slope.terms) != 1 or not slope.factors:
        raise DataError(
            f"{name} must have one slope in its brackets. Write g[x] + g[z] for two, and "
            "g[I(x - z)] for arithmetic."
        )
    return Bar(name, groups, slope)


# What a factor's code reads and calls, found without running it


def _variable(identifier: str) -> Expression:
    return Expression(unescape(identifier, quote=""))


def _code(code: str) -> Expression:
    tree = ast.parse(code, mode="eval").body
    text, extractor = unescape(ast.unparse(tree)), _ShiftExtractor()
    tree = extractor.visit(tree)
    shifts = tuple(extractor.shifts)
    if shifts and isinstance(tree, ast.Name):
        return Expression(text, shifts=shifts)
    nodes = list(ast.walk(tree))
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    functions = [call.func for call in calls]
    categorical = [call.args[0] for call in calls if _name(call.func) == "C" and call.args]
    operands = [node for node in _free_names(tree) if node not in functions + categorical]
    return Expression(
        text,
        code=ast.unparse(tree),
        shifts=shifts,
        categorical=_names(categorical),
        functions=_names(functions),
        operands=_names(operands),
        used_as_years=_names(operand for node in nodes for operand in _used_as_years(node)),
        elementwise=_is_elementwise(tree),
    )


def _free_names(tree: ast.AST) -> list[ast.Name]:
    """The names in some code, other than those that its lambdas and comprehensions bind."""
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    bound = {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
    bound |= {name.id for name in names if isinstance(name.ctx, ast.Store)}
    return [name for name in names if name.id not in bound]


def _is_elementwise(node: ast.AST) -> bool:
    """Whether some code holds only arithmetic, comparisons and calls of ``ELEMENTWISE``."""
    if isinstance(node, ast.Call):
        arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
        return ast.unparse(node.func) in ELEMENTWISE and all(map(_is_elementwise, arguments))
    if isinstance(node, ast.BinOp | ast.UnaryOp | ast.Compare):
        return all(map(_is_elementwise, ast.iter_child_nodes(node)))
    leaves = ast.Name | ast.Constant | ast.operator | ast.unaryop | ast.cmpop
    return isinstance(node, leaves) and not isinstance(node, ast.MatMult)


class _ShiftExtractor(ast.NodeTransformer):
    """Replaces each outermost lag, and each ``Q("name")``, by a variable."""

    def __init__(self) -> None:
        self.shifts: list[Shift] = []

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if _name(node.func) in SHIFTS:
            self.shifts.append(_shift(node))
            return ast.Name(escape(self.shifts[-1].text), ast.Load())
        if _name(node.func) == "Q" and node.args and isinstance(node.args[0], ast.Constant):
            return ast.Name(escape(str(node.args[0].value)), ast.Load())
        return self.generic_visit(node)


def _shift(call: ast.Call) -> Shift:
    text, kind = unescape(ast.unparse(call)), _name(call.func)
    options = [*call.args[1:], *(keyword.value for keyword in call.keywords)]
    k = ast.unparse(options[0]) if options else "1"
    misnamed = any(keyword.arg != "k" for keyword in call.keywords)
    if not call.args or len(options) > 1 or misnamed or not re.fullmatch(r"\d{1,9}", k):
        raise DataError(
            f"Cannot read {text}. Write {kind}(x), or {kind}(x, k) with k a whole number of "
            "periods such as 2. lag() looks back, and lead() ahead. A range, as in "
            f"{kind}(x, 1:4), makes several terms, so it cannot stand inside a function."
        )
    first = call.args[0]
    inner = _variable(first.id) if isinstance(first, ast.Name) else _code(ast.unparse(first))
    return Shift(text, inner, -int(k) if kind == "lead" else int(k), difference=kind == "diff")


def _inner_shifts_first(factors: Iterable[Expression]) -> Iterator[Shift]:
    for factor in factors:
        for shift in factor.shifts:
            yield from _inner_shifts_first([shift.inner])
            yield shift


def _used_as_years(operation: ast.AST) -> list[ast.AST]:
    """The operands of ``.dt``, or of an operation with a constant that looks like a year."""
    operands = list(ast.iter_child_nodes(operation))
    constants = [str(operand.value) for operand in operands if isinstance(operand, ast.Constant)]
    if getattr(operation, "attr", "") == "dt" or any(map(CALENDAR_YEAR.search, constants)):
        return [each.value if isinstance(each, ast.Attribute) else each for each in operands]
    return []


def _name(node: ast.AST) -> str:
    return unescape(node.id, quote="") if isinstance(node, ast.Name) else ""


def _names(nodes: Iterable[ast.AST]) -> tuple[str, ...]:
    return tuple(name for name in map(_name, nodes) if name)


# Text that would be misread


def _check_text(formula: str) -> None:
    """Refuse other packages' notation, and code that would run across individuals."""
    unquoted, bare = QUOTED.sub("_", formula), _masked(formula, PYTHON)
    if found := re.search(r"(\.diff|\b(?:shift|cumsum|pct_change|rolling))\s*\(", unquoted):
        raise DataError(
            f"{found[1].strip('.')}() would cross from one individual to the next. Write lag(x), "
            "lead(x) or diff(x), and name the periods with time=."
        )
    if found := re.search(r"\bas\.factor\(([^()]*)\)", unquoted):
        raise DataError(f"{found[0]} is R's notation. Write C({found[1]}).")
    if "#" in bare and (found := re.search(rf"{WORD}(\s*#+\s*{WORD})+", formula)):
        raise DataError(f"{found[0]} is Stata's notation. Write {from_stata(found[0])}.")
    for pattern, message in MISREAD.items():
        if re.search(pattern, bare):
            raise DataError(message)
    _check_arithmetic(formula, bare)


def _check_arithmetic(formula: str, bare: str) -> None:
    """Refuse arithmetic outside I(). ``bare`` is the formula with its Python code masked."""

    def original(found: re.Match[str], group: int = 0) -> str:
        return formula[slice(*found.span(group))].strip()

    for power in re.finditer(rf"((?<![\w.]){WORD}|\([^()]*\))\s*(?:\*\*|\^)\s*([\d.]+)", bare):
        # A power of a sum of names, (a + b)**2, is the usual way to ask for their interactions.
        if not re.fullmatch(r"\(\s*[^\W\d][\w.]*(\s*[+*:]\s*[^\W\d][\w.]*)+\s*\)", power[1]):
            raise DataError(
                f"In a formula, {original(power)} is not a power. "
                f"Write I({original(power, 1)}**{power[2]})."
            )
    for product in re.finditer(rf"(?<![\w.])(?=({WORD})\s*[*:]\s*({WORD}))", bare.split("|")[0]):
        if (name := original(product, 1)) == original(product, 2):
            raise DataError(f"In a formula, {name} times itself is {name}. Write I({name}**2).")
    outcome, tilde, _ = bare.partition("~")
    if tilde and "[" not in outcome and re.search(r"[-+*/]", outcome):
        written = formula[: len(outcome)].strip()
        raise DataError(f"The outcome must be one column. For arithmetic, write I({written}).")


def from_stata(term: str) -> str:
    """Stata's factor-variable and time-series notation, as it is written here."""
    for stata, ours in (
        (r"\bc\.", ""),
        (r"\bi\.(\w+)", r"C(\1)"),
        (r"\bib(\d+)\.(\w+)", r"C(\2, Treatment(\1))"),
        (r"\bL\.(\w+)", r"lag(\1)"),
        (r"\bL(\d+)\.(\w+)", r"lag(\2, \1)"),
        (r"\bF\.(\w+)", r"lead(\1)"),
        (r"\bF(\d+)\.(\w+)", r"lead(\2, \1)"),
        (r"\bD\.(\w+)", r"diff(\1)"),
        ("##", "*"),
        ("#", ":"),
    ):
        term = re.sub(stata, ours, term, flags=re.IGNORECASE)
    return term


# The roles of the terms


def check_roles(formula: Formula, columns: Collection[Hashable], effects: bool) -> None:
    """Refuse a missing intercept, and a term that has two roles."""
    terms = formula.regressors.terms
    if not (terms or formula.endogenous) or (effects and () not in terms):
        raise DataError('Each quantile needs its own intercept: remove "0 +" or "- 1".')
    name = term_name(formula.outcome.terms[-1])
    on_right = {*map(term_name, terms), *(bar.name for bar in formula.bars)}
    if on_right & {name, f"lag({name}, 0)", f"lead({name}, 0)"}:  # as in lag(y, 0:2)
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
    _check_exogenous(formula, formula.endogenous, formula.instruments, columns)


def _check_exogenous(
    formula: Formula, instrumented: Side, instruments: Side, columns: Collection[Hashable]
) -> None:
    """Refuse an exogenous term that reads every variable of an endogenous one."""
    for endogenous in instrumented.terms:
        name, inputs = term_name(endogenous), term_inputs(endogenous, columns)
        for term in formula.regressors.terms:
            if inputs and inputs <= term_inputs(term, columns):
                bracket = _wider_bracket(instrumented, instruments, endogenous, term)
                raise DataError(
                    f"{name} is endogenous, so {term_name(term)} cannot be exogenous. Move it into "
                    f"the bracket, with an instrument of its own: {bracket}."
                )
        for bar in formula.bars:
            if inputs and bar.slope and inputs <= term_inputs(bar.slope.terms[0], columns):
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
