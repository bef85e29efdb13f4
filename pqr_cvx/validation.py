"""Checks on the plain arguments of public calls."""

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from pqr_cvx.arrays import Array
from pqr_cvx.errors import DataError

LEVEL = re.compile(r"\[(?:T\.)?(.*?)\](?=:|\)?$)")  # the category in a name such as kind[T.b]:x
LAG_RANGE = re.compile(r",\s*(?:k\s*=\s*)?(\d+)\s*:\s*(\d+)\s*\)")  # the end of lag(x, 1:4)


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


def level(value: float) -> float:
    """A confidence level. A small one is refused: it is surely meant as a significance level."""
    if not isinstance(value, Real) or not 0 < value < 1:
        raise DataError(f"level must lie strictly between 0 and 1, such as 0.95, not {value!r}.")
    if value <= 0.1:
        raise DataError(f"level is the coverage, so write {1 - value:g} and not {value:g}.")
    return value


def switch(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise DataError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def bandwidth(value: float | None) -> float | None:
    if value is None or (isinstance(value, Real) and value is not True and 0 < value < np.inf):
        return value
    raise DataError(f"bandwidth must be a positive number in the units of y, not {value!r}.")


def choice(name: str, value: Any, options: Sequence[Any]) -> None:
    if value not in options:
        raise DataError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}.")


def by_name(values: Mapping[Any, Any]) -> dict[str, Any]:
    """A dict with its keys as text, which must stay distinct."""
    keys: dict[str, Any] = {}
    for key in values:
        if str(key) in keys:
            raise DataError(f"The names {keys[str(key)]!r} and {key!r} read the same. Change one.")
        keys[str(key)] = key
    return {name: values[key] for name, key in keys.items()}


def name_of(function: object, default: str) -> str:
    """What to call a user's function. A lambda has no name of its own."""
    return getattr(function, "__name__", default).replace("<lambda>", default)


def _rounded(tau: float) -> float:
    """Rounding makes ``np.arange(0.1, 1, 0.1)[2]`` the column 0.3."""
    return float(f"{tau:.13g}")


def quantiles(values: Any) -> Array:
    taus = np.array([_rounded(tau) for tau in numbers("quantiles", values)])
    if taus.min() <= 0 or taus.max() >= 1:
        raise DataError(
            f"quantiles must lie strictly between 0 and 1, such as 0.25, not {values!r}."
        )
    if len(set(taus)) < len(taus):
        raise DataError(f"quantiles repeats a value: {values!r}.")
    return taus


def quantile_weights(weights: Any, taus: Array) -> Array:
    """Positive weights that sum to one, in the quantiles' order. They default to equal."""
    if weights is None:
        return np.full(len(taus), 1 / len(taus))
    if isinstance(weights, Mapping | pd.Series):
        weights = _by_quantile(weights, taus)
    w = numbers("quantile_weights", weights)
    if len(w) != len(taus) or w.min() <= 0:
        raise DataError(f"quantile_weights must be {len(taus)} positive numbers: {weights!r}.")
    return w / w.sum()


def _by_quantile(weights: Any, taus: Array) -> list[Any]:
    """Weights keyed by quantile, in the quantiles' order. An unlabelled Series keeps its own."""
    keys = pd.Index(list(weights.keys()))
    if isinstance(weights, pd.Series) and keys.dtype.kind != "f":
        return weights.tolist()
    keyed = {_rounded(k): w for k, w in weights.items()} if keys.dtype.kind == "f" else {}
    if len(keys) != len(taus) or keyed.keys() != set(taus):
        raise DataError(
            f"quantile_weights is keyed by {keys.tolist()}, but the quantiles are {taus.tolist()}."
        )
    return [keyed[tau] for tau in taus]


def nearest(name: object, known: Iterable[object]) -> str:
    """A sentence that offers the closest known name, or nothing."""
    names = {str(k).lower(): k for k in known}
    close = difflib.get_close_matches(str(name).lower(), names, n=1)
    return f" Did you mean {names[close[0]]!r}?" if close else ""


def positions(term: str, terms: Sequence[str]) -> list[int]:
    """The position of a coefficient, or those of all the columns of a term such as ``C(year)``.

    A range such as ``lag(x, 1:4)`` names each of its lags. Spaces and backticks are ignored.
    """
    if term in terms:
        return [terms.index(term)]
    if (span := LAG_RANGE.search(str(term))) and (lags := range(int(span[1]), int(span[2]) + 1)):
        return [j for k in lags for j in positions(term.replace(span[0], f", {k})", 1), terms)]
    wanted, *bare = (name.replace(" ", "").replace("`", "") for name in (str(term), *terms))
    if wanted in bare:
        return [bare.index(wanted)]
    if found := [j for j, name in enumerate(bare) if LEVEL.sub("", name) == wanted]:
        return found
    raise DataError(f"The model has no coefficient {term!r}.{nearest(term, terms)}")


def position(term: str, terms: Sequence[str]) -> int:
    """The position of one coefficient."""
    found = positions(term, terms)
    if len(found) > 1:
        several = listing(repr(terms[j]) for j in found)
        raise DataError(f"{term} has several coefficients. Name one of {several}.")
    return found[0]


def listing(names: Iterable[object], most: int = 8) -> str:
    """Names as prose: ``a, b and c``."""
    words = [str(name) for name in names]
    if len(words) > most:
        words = [*words[:most], f"{len(words) - most} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
