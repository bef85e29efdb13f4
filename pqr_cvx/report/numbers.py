"""Numbers as a table prints them: rounded, starred, and over their standard errors."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pqr_cvx import validation

STAR_LEVELS = (0.1, 0.05, 0.01)
STAR_NOTE = "* p < 0.1, ** p < 0.05, *** p < 0.01."


class Entry(NamedTuple):
    """One coefficient. Without inference, the last two are NaN."""

    estimate: float
    std_error: float
    p_value: float


def number(value: float, digits: int = 4) -> str:
    """Fixed decimals, or scientific notation where those would hide the value."""
    if math.isnan(value):
        return "NaN"
    if value == 0 or 10.0**-digits <= abs(value) < 1e9:
        return f"{value + 0.0:.{digits}f}"
    return f"{value:.2e}"


def coefficient_rows(
    columns: Sequence[Mapping[str, Entry]], terms: Mapping[str, str], digits: int, stars: bool
) -> list[list[str]]:
    """Estimates over their standard errors. Each column holds its entries by term."""
    validation.count("digits", digits, 0)
    rows = []
    for term, label in terms.items():
        cells = (_printed(column.get(term), digits, stars) for column in columns)
        estimates, errors = zip(*cells, strict=True)
        rows.append([label, *estimates])
        if any(errors):
            rows.append(["", *errors])
    return rows


def _printed(entry: Entry | None, digits: int, stars: bool) -> tuple[str, str]:
    """An estimate with its stars, and its standard error."""
    if entry is None:
        return "", ""
    passed = [level for level in STAR_LEVELS if stars and entry.p_value < level]
    below = "" if math.isnan(entry.std_error) else f"({number(entry.std_error, digits)})"
    return number(entry.estimate, digits) + "*" * len(passed), below
