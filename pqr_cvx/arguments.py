"""Checks on the plain arguments of public calls."""

import difflib
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.errors import DataError


def numbers(name: str, values: Any) -> Array:
    """A number, or a sequence of them, as a vector of finite floats."""
    vector = np.atleast_1d(np.asarray(values))
    if vector.dtype.kind not in "iuf" or vector.ndim != 1 or not len(vector):
        raise DataError(f"{name} must be a number or a list of numbers, not {values!r}.")
    if not np.isfinite(vector).all():
        raise DataError(f"{name} must be finite, not {values!r}.")
    return vector.astype(float)


def count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
        raise DataError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def share(name: str, value: float) -> float:
    if not 0 < value < 1:
        raise DataError(f"{name} must lie strictly between 0 and 1, such as 0.95, not {value!r}.")
    return value


def choice(name: str, value: Any, options: Sequence[Any]) -> None:
    if value not in options:
        raise DataError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}.")


def nearest(name: object, known: Iterable[object]) -> str:
    """A sentence that offers the closest known name, or nothing."""
    names = {str(k).lower(): k for k in known}
    close = difflib.get_close_matches(str(name).lower(), names, n=1)
    return f" Did you mean {names[close[0]]!r}?" if close else ""


def position(term: str, terms: Sequence[str]) -> int:
    """Where a coefficient stands among the terms. Spaces and backticks in its name are ignored."""
    if term in terms:
        return terms.index(term)
    bare = [name.replace(" ", "").replace("`", "") for name in (*terms, str(term))]
    if bare[-1] in bare[:-1]:
        return bare.index(bare[-1])
    raise DataError(f"The model has no coefficient {term!r}.{nearest(term, terms)}")


def listing(names: Iterable[object], most: int = 8) -> str:
    """Names as prose: ``a, b and c``."""
    words = [str(name) for name in names]
    if len(words) > most:
        words = [*words[:most], f"{len(words) - most} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
