"""How much rounding error the data carry, so that collinearity is judged at their own precision.

Single-precision values often arrive as doubles, or as the digits that were printed from them.
Errors here are relative, as a ratio of root mean squares, until the last step.
"""

import itertools
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.data import matrices
from pqr_cvx.data.encoding import Encoder
from pqr_cvx.data.evaluation import Transform, Values
from pqr_cvx.errors import DataError

LOOKED_AT = 500  # rows of each variable, or fewer if there are thousands of variables
EXACT_DIGITS = 6  # a number with no more digits is taken as exact,
MOST_DIGITS = 10  # and one with more than these as unrounded
PARSED = 1e-12  # the relative error that reading a number from text may add


def of_design(
    X: Any, encoder: Encoder, values: Values, rows: Array, known: Mapping[str, float]
) -> Array:
    """The rounding error in each column of X, as a root mean square in the user's units."""
    errors = of_variables(values, rows) | {name: known[name] for name in values if name in known}
    if not any(errors.values()):
        return np.zeros(X.shape[1])
    errors |= dict.fromkeys(_in_polynomials(encoder, values, rows, errors), 0.0)
    for text, transform in encoder.transforms.items():
        errors[text] = carried(transform, encoder.recoded(values), rows, errors)
    squares = [sum(errors.get(f.text, 0.0) ** 2 for f in term) for term in encoder.origins]
    return np.sqrt(np.array(squares) * matrices.sums_of_squares(X) / len(rows))


def _in_polynomials(
    encoder: Encoder, values: Values, rows: Array, errors: Mapping[str, float]
) -> list[str]:
    """The rounded variables that lie far from zero and are in several factors, as t and I(t**2).

    Their columns are nearly collinear, but share one error, which cancels and so hides nothing.
    """
    uses = Counter(name for factor in encoder.side.factors for name in set(factor.names))
    some = _spaced(rows, LOOKED_AT)
    shared = [name for name in errors if uses[name] > 1 and isinstance(values[name], np.ndarray)]
    return [name for name in shared if values[name][some].std() < 0.1 * _size(values[name][some])]


def of_variables(values: Values, rows: Array) -> dict[str, float]:
    """The relative error of each variable that went through single precision."""
    numeric = {name: v for name, v in values.items() if isinstance(v, np.ndarray)}
    if not len(rows):
        return {}
    names = [name for name, v in numeric.items() if not _needs_double(float(v[rows[0]]))]
    if not names:
        return {}
    some = _spaced(rows, max(30, min(LOOKED_AT, 500_000 // len(names))))
    sizes = np.abs([values[name][some] for name in names])
    if _whole(sizes).all():
        return {}
    sizes[~((sizes > 1e-37) & (sizes < 1e38))] = 0  # beyond single precision's range, or missing
    leading = 10 ** np.floor(np.log10(np.where(sizes > 0, sizes, 1)))  # the first digit's unit
    long = ~(_whole(sizes) | _has_digits(sizes / leading, EXACT_DIGITS).all(axis=1))
    if not long.any():
        return {}
    with np.errstate(all="ignore"):
        errors = _relative(sizes[long], leading[long])
    pairs = zip(itertools.compress(names, long), errors, strict=True)
    return {name: float(error) for name, error in pairs if error > 0}


def _whole(sizes: Array) -> Array:
    """By row: whether these are integers that single precision holds exactly."""
    return ((sizes == np.floor(sizes)) & (sizes < 2**24)).all(axis=1)


def _needs_double(value: float) -> bool:
    """Whether one value shows that its variable is not single, which saves looking at more."""
    bits = math.frexp(value)[0] * 2**24
    if not math.isfinite(bits) or abs(bits - round(bits)) <= PARSED * 2**24:
        return False
    return abs(float(f"{value:.{MOST_DIGITS}g}") - value) > PARSED * abs(value)


def _relative(sizes: Array, leading: Array) -> Array:
    """The relative error of each row of absolute values, or zero if they are not single."""
    single = sizes.astype(np.float32)
    distance = np.abs(sizes - single) - PARSED * sizes
    counts = np.arange(EXACT_DIGITS, MOST_DIGITS + 1)[:, None, None]
    digits = EXACT_DIGITS + (~_has_digits(sizes / leading, counts)).sum(axis=0)
    most = digits.max(axis=1, keepdims=True)

    held = (distance <= 0).all(axis=1, keepdims=True)
    printed = (distance <= (digits <= MOST_DIGITS) * leading * 10.0 ** (1 - digits) / 2).all(axis=1)
    few_bits = (np.frexp(sizes)[0] * 2**18 % 1 == 0).all(axis=1)  # as 1980.125 has
    rounded = printed & ~few_bits

    last_digit = np.where(held, 0, leading * 10.0 ** (1 - most))
    variance = (np.spacing(single).astype(float) ** 2 + last_digit**2) * (sizes > 0) / 12
    return rounded * np.sqrt(variance.sum(axis=1) / (sizes**2).sum(axis=1))


def _has_digits(mantissas: Array, count: Array | int) -> Array:
    """Whether numbers from 1 to 10 end within ``count`` digits."""
    shifted = mantissas * 10.0 ** (count - 1)
    return np.abs(shifted - np.round(shifted)) <= np.minimum(PARSED * shifted, 0.1)


def carried(
    transform: Transform, values: Values, rows: Array, errors: Mapping[str, float]
) -> float:
    """An expression's relative error, found by moving its variables by theirs."""
    names = [name for name in values if name in transform.expression.names]
    if not any(errors.get(name) for name in names):
        return 0.0
    some, rng = _spaced(rows, LOOKED_AT), np.random.default_rng(0)
    still = {name: values[name][some] for name in names}
    moved = still | {
        name: still[name] * (1 + errors[name] * rng.choice([-1, 1], len(some)))
        for name in names
        if errors.get(name) and isinstance(still[name], np.ndarray)
    }
    try:
        results = [transform.run(each, np.arange(len(some))) for each in (still, moved)]
    except DataError:  # moved out of its domain, as past a spline's last knot
        return max(errors.get(name, 0.0) for name in names)
    numbers = [result for result in results if isinstance(result, dict) and len(result) == 1]
    if len(numbers) < 2:  # dummies have no error, and a basis such as poly(x, 2) shares one
        return 0.0
    (before,), (after,) = (result.values() for result in numbers)
    with np.errstate(all="ignore"):
        size, change = _size(before), np.abs(after - before)
        # A row that jumps has crossed a threshold, as in x > 0.5, which says nothing of the rest.
        return _size(np.where(change < 0.01 * size, change, 0)) / size if size else 0.0


def magnified(levels: Array, differences: Array) -> float:
    """What taking differences multiplies a relative error by."""
    size = _size(differences)
    return np.sqrt(2) * _size(levels) / size if size else 0.0


def _size(values: Array) -> float:
    finite = values[np.isfinite(values)]
    return float(np.sqrt(np.mean(finite**2))) if len(finite) else 0.0


def _spaced(rows: Array, count: int) -> Array:
    """Rows spread over the sample, at steps that do not keep time with a panel's periods."""
    if len(rows) <= count:
        return rows
    return rows[(np.arange(count) * (np.sqrt(5) - 1) / 2 % 1 * len(rows)).astype(int)]
