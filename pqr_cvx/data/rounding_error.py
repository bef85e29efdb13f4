"""The rounding error in each column, so that collinearity is judged at the data's own precision.

Single-precision values, such as Stata's floats, often arrive as doubles or as printed digits. Our
rule: a variable is single precision if a round trip through float32 gives it back, to the digits
that it has. Doubles that a file cut to 7 to 10 digits have the error of that printing.

A relative error here is a ratio of root mean squares.
"""

import math
from collections import Counter
from collections.abc import Mapping

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.data.design import Encoder
from pqr_cvx.data.factors import Numbers, Transform, Variables
from pqr_cvx.data.scaling import sums_of_squares
from pqr_cvx.errors import DataError
from pqr_cvx.tolerances import ROUNDING

SAMPLED_ROWS = 200  # enough to tell an error's size to about a tenth
EXACT_DIGITS = 6  # numbers with no more significant digits are taken as exact
PRINTED_DIGITS = 10  # the most that a float32 is printed with, short of showing it in full
EXACT_BITS = 18  # numbers with no more significant bits, such as 1980.125, are taken as exact
FINE = 1e-6  # of a standard deviation: a coarser last digit may be exact, as in a timestamp
FAR_FROM_ZERO = 10  # a variable's size over its standard deviation, as for a calendar year
JUMP = 0.01  # of a column's size: a change beyond this is a threshold crossed, as in x > 0.5


def of_design(
    X: Array, encoder: Encoder, variables: Variables, rows: Array, lags: Mapping[str, float]
) -> Array:
    """The error in each column of X, the design on these rows, as a root mean square.

    ``lags`` holds the relative errors of lags and differences, which their digits do not show.
    """
    errors = of_variables(variables, rows)
    errors |= {name: error for name, error in lags.items() if name in variables.columns}
    if not any(errors.values()):
        return np.zeros(X.shape[1])
    some = variables.at(_subsample(rows))
    uses = Counter(name for factor in encoder.side.factors for name in set(factor.names))
    for name in [name for name, error in errors.items() if error and uses[name] > 1]:
        # A year t and I(t**2) are nearly collinear, but share one error, which cancels.
        if _rms(some.columns[name]) > FAR_FROM_ZERO * some.columns[name].std():
            errors[name] = 0.0
    for text, transform in encoder.transforms.items():
        if transform.factor.code:
            errors[text] = of_transform(transform, some, errors)
    squares = [sum(errors.get(f.text, 0.0) ** 2 for f in term) for term in encoder.origins]
    return np.sqrt(np.array(squares) * sums_of_squares(X) / len(rows))


def of_variables(variables: Variables, rows: Array) -> dict[str, float]:
    """The relative error of each numeric variable that may have been rounded."""
    numeric = {name: v for name, v in variables.columns.items() if isinstance(v, np.ndarray)}
    names = [name for name, v in numeric.items() if not _is_full_double(float(v[rows[0]]))]
    if not names:
        return {}
    some = _subsample(rows)
    sizes = np.abs([numeric[name][some] for name in names])
    sizes[~((sizes > 1e-37) & (sizes < 1e38))] = 0  # missing, or beyond the range of float32
    whole = ((sizes == np.floor(sizes)) & (sizes < 2**24)).all(axis=1)
    errors = np.zeros(len(names))
    if not whole.all():
        errors[~whole] = _relative_errors(sizes[~whole])
    return dict(zip(names, errors.tolist(), strict=True))


def of_transform(transform: Transform, variables: Variables, errors: Mapping[str, float]) -> float:
    """The relative error of a factor's code, found by perturbing its variables by their errors."""
    inexact = [name for name in transform.factor.names if errors.get(name)]
    if not inexact:
        return 0.0
    some = variables.only(transform.factor.names).at(_subsample(np.arange(variables.size)))
    perturbed, rng = dict(some.columns), np.random.default_rng(0)
    for name in inexact:
        if isinstance(perturbed[name], np.ndarray):
            perturbed[name] = perturbed[name] * (1 + errors[name] * rng.choice([-1, 1], some.size))
    try:
        before, after = map(transform.evaluate, (some, Variables(perturbed, some.size)))
    except DataError:  # perturbed out of its domain, as past a spline's last knot
        return max(errors[name] for name in inexact)
    if not isinstance(before, Numbers) or not isinstance(after, Numbers) or len(before.names) > 1:
        return 0.0  # dummies have no error, and the columns of a basis share one
    with np.errstate(all="ignore"):
        size, change = _rms(before.matrix), np.abs(after.matrix - before.matrix)
    return _rms(np.where(change < JUMP * size, change, 0)) / size if size else 0.0


def of_difference(error: float, levels: Array, differences: Array) -> float:
    """The relative error of differences between levels that have this relative error."""
    size = _rms(differences)
    return error * math.sqrt(2) * _rms(levels) / size if size else 0.0


def _is_full_double(value: float) -> bool:
    """Whether a value is neither a float32 nor printed short, so that its column is exact."""
    bits = math.frexp(value)[0] * 2**24  # a whole number for a float32
    if not math.isfinite(bits) or math.isclose(bits, round(bits), rel_tol=ROUNDING):
        return False
    return not math.isclose(float(f"{value:.{PRINTED_DIGITS}g}"), value, rel_tol=ROUNDING)


def _relative_errors(sizes: Array) -> Array:
    """The relative error of each variable. A row of ``sizes`` holds its absolute values."""
    first_digit = 10 ** np.floor(np.log10(np.where(sizes > 0, sizes, 1)))
    digits = np.full(sizes.shape, np.inf)  # how many significant digits each value has
    for count in range(PRINTED_DIGITS, EXACT_DIGITS - 1, -1):
        shifted = sizes / first_digit * 10.0 ** (count - 1)
        digits[np.abs(shifted - np.round(shifted)) <= ROUNDING * shifted] = count
    most_digits = digits.max(axis=1, keepdims=True)

    single = sizes.astype(np.float32)
    allowed = first_digit * 10 ** (1 - digits) / 2 + ROUNDING * sizes
    round_trips = (np.abs(sizes - single) <= allowed).all(axis=1)
    few_bits = (np.frexp(sizes)[0] * 2**EXACT_BITS % 1 == 0).all(axis=1)
    exact = few_bits | (most_digits[:, 0] <= EXACT_DIGITS)
    last_digit = first_digit * 10 ** (1 - most_digits) * (sizes > 0)
    printed = last_digit.max(axis=1) < FINE * sizes.std(axis=1)

    # Rounding to a multiple of h adds a variance of h² / 12: once for float32, once for printing.
    last_bit = np.spacing(single).astype(float) * round_trips[:, None]
    variance = (last_bit**2 + last_digit**2).sum(axis=1) / 12
    return (~exact & (round_trips | printed)) * np.sqrt(variance / (sizes**2).sum(axis=1))


def _subsample(rows: Array) -> Array:
    if len(rows) <= SAMPLED_ROWS:
        return rows
    # A golden-ratio sequence covers the sample evenly, without aliasing with the panel's periods.
    fractions = np.arange(SAMPLED_ROWS) * (math.sqrt(5) - 1) / 2 % 1
    return rows[(fractions * len(rows)).astype(int)]


def _rms(values: Array) -> float:
    finite = values[np.isfinite(values)]
    return float(np.sqrt(np.mean(finite**2))) if len(finite) else 0.0
