"""Formulas that would not mean what they seem to are refused, with the way to write them.

Most are habits from R, fixest or Stata. These checks need only the formula's text and names.
"""

import re
from collections.abc import Collection, Hashable

import numpy as np

from pqr_cvx.errors import DataError
from pqr_cvx.validation import nearest

WORD = r"[\w.]+"
QUOTED = re.compile(r"`([^`]*)`|'[^']*'|\"[^\"]*\"")
PYTHON = re.compile(r"(?<=\w)\((?:[^()]|\([^()]*\))*\)|\{[^{}]*\}")  # a call's arguments, or {...}
INSTRUMENTS = 'Instruments go in brackets, as in "y ~ x + [d ~ z] | firm".'

# Patterns to refuse outside Python code, with their messages.
MISREAD = {
    r"\([^()]*\|[^()]*\)": 'Effects follow one bar at the end, as in "y ~ x | id + id[x]".',
    r"\([^()]*~[^()]*\)|\|.*~": f'A formula reads "outcome ~ regressors | effects". {INSTRUMENTS}',
    r"(?<![\w.])\.(?![\w.])": 'List the regressors by name: "y ~ " + " + ".join(names).',
    r"\b(Entity|Time)Effects\b": 'Name individuals with entity=, and write "y ~ x | id + year".',
}
# Other packages' functions, as they are written here.
TRANSLATIONS = {
    "factor": "C(x)",
    "i": "C(t) for i(t), C(t, Treatment(5)) for i(t, ref=5), or C(t):x for i(t, x)",
    "l": "lag(x) or lag(x, 2)",
    "f": "lead(x) or lead(x, 2)",
    "d": "diff(x)",
    "ln": "np.log(x)",
    "ifelse": "np.where(condition, a, b)",
}


def masked(text: str, enclosed: re.Pattern[str]) -> str:
    """The text with underscores in place of quotes and of all that is ``enclosed``."""

    def blank(found: re.Match[str]) -> str:
        return "_" * len(found[0])

    text, count = QUOTED.sub(blank, text), 1
    while count:  # from the innermost brackets outwards
        text, count = enclosed.subn(blank, text)
    return text


def check_text(formula: str) -> None:
    """Refuse what the formula language would read otherwise than its writer does."""
    unquoted, bare = QUOTED.sub("_", formula), masked(formula, PYTHON)
    if found := re.search(r"(\.diff|\b(?:shift|cumsum|pct_change|rolling))\s*\(", unquoted):
        raise DataError(
            f"{found[1].strip('.')}() would cross from one individual to the next. Write lag(x), "
            "lead(x) or diff(x), and name the periods with time=."
        )
    if found := re.search(r"\bas\.factor\(([^()]*)\)", unquoted):
        raise DataError(f"{found[0]} is R's notation. Write C({found[1]}).")
    if "#" in bare and (found := re.search(rf"{WORD}(\s*#+\s*{WORD})+", formula)):
        raise DataError(f"{found[0]} is Stata's notation. Write {_from_stata(found[0])}.")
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


def check_function(name: str, defined: Collection[str], columns: Collection[str]) -> None:
    """Refuse a call of an unknown function, or of one that a column in use hides."""
    if name in defined:
        if name in columns:
            raise DataError(f"The column {name!r} hides the formula's own {name}. Rename it.")
        return
    if name.lower() in TRANSLATIONS:
        hint = f" Write {TRANSLATIONS[name.lower()]}."
    elif isinstance(getattr(np, name, None), np.ufunc):
        hint = f" Write np.{name}() for NumPy's."
    else:
        hint = nearest(name, defined)
    raise DataError(
        f"The formula calls {name}(), which is unknown.{hint} "
        f'Pass your own functions as context={{"{name}": {name}}}.'
    )


def check_absent_name(name: str, columns: Collection[Hashable]) -> None:
    """Explain a name that is no column, if it is part of one, a module, or Stata's notation."""
    for longer in columns:
        if str(longer).startswith((f"{name}.", f"{name}-")):
            raise DataError(f"The data has no column {name!r}. Write `{longer}` in backticks.")
    if name in ("pd", "math", "scipy", "stats"):
        raise DataError(f'A formula does not see your imports. Pass context={{"{name}": {name}}}.')
    if (ours := _from_stata(name)) != name:
        raise DataError(f"The data has no column {name!r}. Write {ours}.")


def _from_stata(term: str) -> str:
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
