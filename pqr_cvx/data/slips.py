"""Formulas that would not mean what they seem to are refused, with the way to write them."""

import re
from collections.abc import Collection, Hashable, Iterable

import pandas as pd

from pqr_cvx.data.expressions import QUOTED
from pqr_cvx.data.frame import DATES, contents
from pqr_cvx.errors import DataError
from pqr_cvx.validation import nearest

WORD = r"[\w.]+"
CALL = re.compile(r"(?<=\w)\((?:[^()]|\([^()]*\))*\)|\{[^{}]*\}")
LOGIC = r"xor|invert|bitwise|for [&|^]|'r?(and|or)_'"  # how Python fails on ^, ~, & and |
INSTRUMENTS = 'Instruments go in brackets, as in "y ~ x + [d ~ z] | firm".'


def masked(text: str, enclosed: re.Pattern[str]) -> str:
    """The text with quotes, and all that is ``enclosed``, turned into names of the same length."""

    def blank(found: re.Match[str]) -> str:
        return "_" * len(found[0])

    text, count = QUOTED.sub(blank, text), 1
    while count:
        text, count = enclosed.subn(blank, text)
    return text


def check_text(formula: str) -> None:
    """Refuse what the formula language would read otherwise than its writer does."""
    by_row = r"\.diff|\b(?:shift|cumsum|pct_change|rolling)"
    if found := re.search(rf"({by_row})\s*\(", QUOTED.sub("_", formula)):
        raise DataError(
            f"{found[1].strip('.')}() would cross from one individual to the next. Write lag(x), "
            "lead(x) or diff(x), and name the periods with time=."
        )
    bare = masked(formula, CALL)  # calls and braces are Python; the rest is the formula language
    if re.search(r"\([^()]*\|[^()]*\)", bare):
        raise DataError('Effects follow one bar at the end, as in "y ~ x | id + id[x]".')
    if re.search(r"\([^()]*~[^()]*\)|\|.*~", bare):
        raise DataError(f'A formula reads "outcome ~ regressors | effects". {INSTRUMENTS}')
    if re.search(r"(?<![\w.])\.(?![\w.])", bare):
        raise DataError('List the regressors by name, not as ".": "y ~ " + " + ".join(names).')
    if re.search(r"\b(Entity|Time)Effects\b", bare):
        raise DataError('entity= gives the individual effects, and "y ~ x | year" time effects.')
    _check_arithmetic(formula, bare)


def _check_arithmetic(formula: str, bare: str) -> None:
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


def check_functions(called: Iterable[str], defined: Collection[str], used: Collection[str]) -> None:
    """Refuse a call of something unknown, or of something that a column hides."""
    for name in called:
        if name in used:
            raise DataError(f"The column {name!r} hides the formula's own {name}. Rename it.")
        if name in defined:
            continue
        if name == "factor":
            raise DataError("Write C(x) for the dummies that R's factor(x) makes.")
        raise DataError(
            f"The formula calls {name}(), which is unknown.{nearest(name, defined)} "
            f'Pass your own functions as context={{"{name}": {name}}}.'
        )


def check_absent(name: str, known: Iterable[Hashable]) -> None:
    """Explain a name that is no column, if it is part of one, a module, or Stata's lag."""
    for longer in known:
        if str(longer).startswith((f"{name}.", f"{name}-")):
            raise DataError(f"The data has no column {name!r}. Write `{longer}` in backticks.")
    if name in ("pd", "math", "scipy", "stats"):
        raise DataError(f'A formula does not see your imports. Pass context={{"{name}": {name}}}.')
    if found := re.fullmatch(r"([LFD])(\d*)\.(.+)", name, re.IGNORECASE):
        function = {"L": "lag", "F": "lead", "D": "diff"}[found[1].upper()]
        if not found[2]:
            raise DataError(f"The data has no column {name!r}. Write {function}({found[3]}).")
        if function != "diff":
            call = f"{function}({found[3]}, {found[2]})"
            raise DataError(f"The data has no column {name!r}. Write {call}.")


def check_hidden(own: str, used: Collection[str], known: Collection[Hashable]) -> None:
    """Refuse a column that the formula uses under a name that is the formula's ``own``."""
    if own in used and own in known:
        raise DataError(f"The column {own!r} hides the formula's own. Rename it.")


def check_dated(name: str, values: pd.Series) -> None:
    """Refuse dates in a variable that the formula sets against a calendar year."""
    if contents(values) in DATES:
        raise DataError(
            f"{name} holds dates, which a formula reads as days since 1970 and not as calendar "
            f'years. Make the column in pandas, as in data["{name}"].dt.year, and use that.'
        )


def with_advice(failure: str) -> str:
    """The message of code that failed, with the way out if it took numbers for truth values."""
    if not re.search(LOGIC, failure):
        return failure
    return (
        f"{failure} Columns are numbers here: write x**2 for a power, and (x == 1) for a condition."
    )
