"""Reading a formula's variables from a frame, and evaluating its factors on them.

A factor's code may call formulaic's transforms. The stateful ones, such as ``scale(x)``, remember
the sample, so that new rows are coded alike.
"""

import inspect
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import formulaic
import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS

from pqr_cvx.arrays import Array
from pqr_cvx.data.formula import INTERCEPT, SHIFTS, Expression, escape, from_stata, unescape
from pqr_cvx.data.frame import DATES, Frame, as_categorical, as_variable, inferred_type
from pqr_cvx.errors import DataError
from pqr_cvx.tolerances import SINGULAR
from pqr_cvx.validation import nearest

BUILTINS = {"abs", "bool", "float", "int", "len", "list", "max", "min", "range", "round", "str"}
CHECKED_ROWS = 1000  # how many sample rows are recoded as new rows, to check a factor
# Other packages' functions, as they are written here.
TRANSLATIONS = {
    "factor": "C(x)",
    "i": "C(t) for i(t), C(t, Treatment(5)) for i(t, ref=5), or C(t):x for i(t, x)",
    "l": "lag(x) or lag(x, 2)",
    "f": "lead(x) or lead(x, 2)",
    "d": "diff(x)",
    "ln": "np.log(x)",
    "s": "bs(x, df=5) for a spline",
    "ns": "cr(x, df=5) for a natural spline",
    "relevel": "C(x, Treatment('base'))",
    "ifelse": "np.where(condition, a, b)",
}
BASIS, INTERCEPT_AND_BASIS = (
    formulaic.ModelSpec.from_spec(terms, na_action="ignore") for terms in ("0 + basis", "1 + basis")
)


@dataclass(frozen=True, eq=False)
class Variables:
    """Named columns of one length. Each is an array of floats, or a Categorical."""

    columns: dict[str, Any]
    size: int

    def at(self, rows: Array) -> "Variables":
        return Variables({name: v.take(rows) for name, v in self.columns.items()}, len(rows))

    def only(self, names: Collection[str]) -> "Variables":
        return Variables({n: self.columns[n] for n in names if n in self.columns}, self.size)


def complete(columns: Iterable[Any], size: int) -> Array:
    """Which rows have a value in every column."""
    missing = np.zeros(size, bool)
    for values in columns:
        missing |= np.isnan(values) if isinstance(values, np.ndarray) else np.asarray(values.isna())
    return ~missing


def read_variables(
    factors: Collection[Expression],
    frame: Frame,
    context: Mapping[str, Any],
    lags: Mapping[str, pd.Series],
    categorical: Collection[str] = (),
) -> Variables:
    """The variables that these factors use, on every row of the frame.

    One that occurs only inside ``C()``, or is listed in ``categorical``, is read as categories.
    """
    defined = {*context, *FUNCTIONS, *BUILTINS, *SHIFTS}
    alone = [factor.text for factor in factors if not factor.code]
    operands = [name for factor in factors for name in factor.operands]
    inside_C = [name for factor in factors for name in factor.categorical]
    in_code = [name for name in operands + inside_C if name in frame.names or name not in defined]
    names = dict.fromkeys(alone + in_code)
    if INTERCEPT in names and INTERCEPT in frame.names:
        raise DataError(f"The column {INTERCEPT!r} hides the formula's own. Rename it.")
    for factor in factors:
        if factor.code:
            _check_code(factor, frame, defined, names)

    categorical = set(inside_C).difference(alone, operands).union(categorical)
    used_as_years = {name for factor in factors for name in factor.used_as_years}
    columns = {}
    for name in names:
        if name not in lags and name not in frame.names:
            _check_absent_name(name, frame.names)
        series = lags[name] if name in lags else frame.column(name)
        if name in used_as_years and inferred_type(series) in DATES:
            raise DataError(
                f"{name} holds dates, which a formula reads as days since 1970 and not as calendar "
                f'years. Make the column in pandas, as in data["{name}"].dt.year, and use that.'
            )
        columns[name] = as_categorical(series) if name in categorical else as_variable(series)
    return Variables(columns, len(frame))


def _check_code(
    factor: Expression, frame: Frame, defined: Collection[str], variables: Collection[str]
) -> None:
    for function in factor.functions:
        _check_function(function, defined, variables)
    indexed = re.fullmatch(r"`?([^`(\[]+)`?\[+([^\[\]<>=:]*)\]+", factor.text)
    if indexed and indexed[1] in frame.names:
        group, slope = indexed.groups()
        raise DataError(
            f"Before the bar, {factor.text} would pick rows of {group}. For a slope in each "
            f'{group}, write "y ~ {slope} | {group} + {group}[{slope}]".'
        )


def _check_function(name: str, defined: Collection[str], columns: Collection[str]) -> None:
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


def _check_absent_name(name: str, columns: Collection[Hashable]) -> None:
    """Explain an unknown name that starts a column's name, is a module, or is Stata's."""
    for longer in columns:
        if str(longer).startswith((f"{name}.", f"{name}-")):
            raise DataError(f"The data has no column {name!r}. Write `{longer}` in backticks.")
    if name in ("pd", "math", "scipy", "stats"):
        raise DataError(f'A formula does not see your imports. Pass context={{"{name}": {name}}}.')
    if (ours := from_stata(name)) != name:
        raise DataError(f"The data has no column {name!r}. Write {ours}.")


@dataclass(frozen=True, eq=False)
class Numbers:
    """A numeric factor's value: one column, or several for a basis such as ``poly(x, 2)``."""

    names: list[str]
    matrix: Array  # rows by columns
    spans_intercept: bool = False  # whether they sum to a constant, as a full B-spline basis does


@dataclass(frozen=True, eq=False)
class Categories:
    """A categorical factor's value, with the other arguments of ``C()``."""

    values: pd.Categorical
    contrasts: Any = None
    levels: Any = None
    spans_intercept: bool = True

    @cached_property
    def codes(self) -> Array:
        return self.values.codes.astype(np.intp)


def C(
    data: Any, contrasts: Any = None, *, levels: Any = None, spans_intercept: bool = True
) -> Categories:
    """formulaic's ``C``, except that no dummy is made until the design's size is known."""
    return Categories(without_unused(pd.Categorical(data)), contrasts, levels, spans_intercept)


def _spanning_intercept(spline: Callable[..., Any]) -> Callable[..., Any]:
    """A cubic regression spline whose basis sums to one, which formulaic does not declare."""

    def basis(*args: Any, _state: dict[str, Any], **keywords: Any) -> Any:
        columns = spline(*args, _state=_state, **keywords)
        return formulaic.FactorValues(columns, spans_intercept=True, drop_field=1)

    return basis


# formulaic 1.2's own exp10 computes x**10.
FUNCTIONS = TRANSFORMS | {"C": C, "exp10": lambda x: np.power(10.0, x)}
FUNCTIONS |= {name: _spanning_intercept(TRANSFORMS[name]) for name in ("cr", "cs", "cc")}


class Transform:
    """Evaluates one factor, and keeps what it learnt from the sample, such as a mean."""

    def __init__(self, factor: Expression, context: Mapping[str, Any]) -> None:
        self.factor, self.context = factor, context
        self.states: dict[int, dict[str, Any]] = defaultdict(dict)  # one for each stateful call
        self.row_by_row = True  # whether a row's value is independent of the other rows

    def fit(self, sample: Variables) -> Numbers | Categories:
        """Its value on the sample."""
        factor, value = self.factor, self.evaluate(sample)
        uses_context = any(name in self.context for name in factor.names + factor.functions)
        if uses_context or not factor.elementwise:  # otherwise the check cannot fail
            self._check_as_new_rows(value, sample.only(factor.names))
        return value

    def apply(self, new: Variables) -> Numbers | Categories:
        """Its value on new rows."""
        if not self.row_by_row:
            raise DataError(
                f"{self.factor.text} depends on the other rows, so new rows would be coded "
                "differently. Use center() or scale(), which remember the sample, or make the "
                "column in pandas."
            )
        return self.evaluate(new)

    def evaluate(self, variables: Variables) -> Numbers | Categories:
        """Its value on any rows. The first call sets the state."""
        text = self.factor.text
        if self.factor.code is None:
            values = variables.columns[text]
            is_numeric = isinstance(values, np.ndarray)
            return Numbers([text], values[:, None]) if is_numeric else Categories(values)
        try:
            with np.errstate(all="ignore"):
                result = eval(self.factor.code, self._namespace(variables))
                value = _as_factor(text, result, variables.size)
        except Exception as error:  # the code is the user's, and may raise anything
            raise _cannot_evaluate(text, error) from error
        if value is None:
            raise DataError(
                f"{text} does not give one value for each row. Make it a column of the data."
            )
        return value

    def _namespace(self, variables: Variables) -> dict[str, Any]:
        """What the code sees. Its k-th call of a stateful transform always gets the k-th state."""
        namespace = {**FUNCTIONS, **self.context}
        states = (self.states[k] for k in itertools.count())
        for name in namespace.keys() & self.factor.functions:
            namespace[name] = _with_state(namespace[name], states)
        for name, values in variables.only(self.factor.names).columns.items():
            namespace[name] = namespace[escape(name)] = pd.Series(values, name=name, copy=True)
        return namespace

    def _check_as_new_rows(self, value: Numbers | Categories, sample: Variables) -> None:
        """Code some of the sample's rows as new rows, and see whether they keep their values.

        Code that looks across rows, as ``x - x.mean()`` does, cannot be used to predict. If it also
        needs their order, as ``x - x[0]`` does, it is refused, since the sample has been sorted.
        """
        values = value.codes if isinstance(value, Categories) else value.matrix[:, 0]
        # A random half may include the sample's maximum, so the extreme rows are also tried alone.
        extremes = [np.array([values.argmin()]), np.array([values.argmax()])]
        rng = np.random.default_rng(0)
        some = rng.choice(sample.size, min(sample.size // 2 + 1, CHECKED_ROWS), replace=False)
        self.row_by_row = all(self._reproduces(value, sample, rows) for rows in (some, *extremes))
        if self.row_by_row:
            return
        for first in extremes:
            rest = rng.permutation(np.delete(np.arange(sample.size), first))
            if not self._reproduces(value, sample, np.append(first, rest)):
                raise DataError(
                    f"{self.factor.text} depends on the order of the rows, or on values from "
                    "outside the data, so it cannot follow its rows. Make it a column of the data."
                )

    def _reproduces(self, value: Numbers | Categories, sample: Variables, rows: Array) -> bool:
        """Whether these rows of the sample, evaluated alone, get the values that they had in it."""
        try:
            again = self.evaluate(sample.at(rows))
        except DataError:
            return False
        if isinstance(value, Numbers) and isinstance(again, Numbers):
            return value.names == again.names and _close(value.matrix, rows, again.matrix)
        if isinstance(value, Categories) and isinstance(again, Categories):
            old, new = (pd.Series(v, dtype=object) for v in (value.values[rows], again.values))
            return old.equals(new)
        return False


def _with_state(function: Callable[..., Any], states: Iterator[Any]) -> Callable[..., Any]:
    """The function, supplied with a state if it is a formulaic ``stateful_transform``."""
    if inspect.isfunction(function) and "_state" in inspect.signature(function).parameters:
        return lambda *args, **keywords: function(*args, _state=next(states), **keywords)
    return function


def _as_factor(text: str, result: Any, size: int) -> Numbers | Categories | None:
    """What a factor's code returned, or None unless that has one value for each row."""
    if isinstance(result, Categories):
        return result if len(result.values) == size else None
    if isinstance(result, formulaic.FactorValues | dict) or np.ndim(result) == 2:
        return _basis(text, result, size)
    if np.shape(result) != (size,):
        return None
    if getattr(result, "dtype", np.dtype(object)).kind not in "biuf":
        result = pd.Series(result).infer_objects()
    if result.dtype.kind in "OU":
        return C(result)
    return Numbers([text], np.asarray(result, float)[:, None])


def _basis(text: str, basis: Any, size: int) -> Numbers | None:
    """The columns of a basis such as ``poly(x, 2)``, as formulaic names them."""
    rows, context = pd.DataFrame(index=range(size)), {"basis": basis}
    matrix = BASIS.get_model_matrix(rows, context)
    if matrix.shape[0] != size or not matrix.shape[1]:
        return None
    names = [name.replace("basis", text, 1) for name in matrix.columns]
    columns = matrix.to_numpy(float)
    # A basis spans the intercept if it sums to one, and formulaic drops a column in 1 + basis.
    spans_intercept = (
        abs(columns[0].sum() - 1) < SINGULAR
        and INTERCEPT_AND_BASIS.get_model_matrix(rows, context).shape == matrix.shape
    )
    return Numbers(names, columns, spans_intercept)


def without_unused(values: pd.Categorical) -> pd.Categorical:
    """``remove_unused_categories``, skipped if there are none, since it sorts every row."""
    counts = np.bincount(values.codes + np.intp(1), minlength=len(values.categories) + 1)
    return values if counts[1:].all() else values.remove_unused_categories()


def _close(old: Array, rows: Array, new: Array) -> bool:
    """Whether ``old[rows]`` equals ``new``, up to the rounding error of each column."""
    sizes = np.abs(old[:CHECKED_ROWS])
    tolerance = SINGULAR * sizes.max(axis=0, initial=0, where=np.isfinite(sizes))
    return np.allclose(old[rows], new, rtol=SINGULAR, atol=tolerance, equal_nan=True)


def _cannot_evaluate(text: str, error: Exception) -> DataError:
    message = f"Cannot evaluate {text}: {type(error).__name__}: {unescape(str(error))}"
    if re.search(r"xor|invert|bitwise|for [&|^]|'r?(and|or)_'", message):  # ^, ~, & or | on floats
        message += (
            " Columns are numbers here: write x**2 for a power, and (x == 1) for a condition."
        )
    return DataError(message)
