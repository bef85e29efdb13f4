"""Reading a formula's variables from a frame, and evaluating its factors on them.

formulaic runs each factor's code, and keeps the state of transforms such as ``scale(x)``.
"""

import ast
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
from formulaic import ModelSpec
from formulaic.parser.types import Factor, Term
from formulaic.transforms import TRANSFORMS
from scipy import sparse

from pqr_cvx.arrays import Array
from pqr_cvx.data.formula import INTERCEPT, SHIFTS, Expression, escape, free_names, unescape
from pqr_cvx.data.formula_checks import check_absent_name, check_function
from pqr_cvx.data.frame import DATES, Frame, as_categorical, as_variable, inferred_type
from pqr_cvx.errors import DataError
from pqr_cvx.tolerances import SINGULAR

BUILTINS = {"abs", "bool", "float", "int", "len", "list", "max", "min", "range", "round", "str"}
CHECKED_ROWS = 1000  # of the sample, which are coded again as new rows: more would only cost time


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
            check_absent_name(name, frame.names)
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
        check_function(function, defined, variables)
    indexed = re.fullmatch(r"`?([^`(\[]+)`?\[+([^\[\]<>=:]*)\]+", factor.text)
    if indexed and indexed[1] in frame.names:
        group, slope = indexed.groups()
        raise DataError(
            f"Before the bar, {factor.text} would pick rows of {group}. For a slope in each "
            f'{group}, write "y ~ {slope} | {group} + {group}[{slope}]".'
        )


@dataclass(frozen=True, eq=False)
class Numbers:
    """A numeric factor's value: one column, or several for a basis such as ``poly(x, 2)``."""

    names: list[str]
    columns: list[Array]

    @property
    def nonzeros(self) -> int:
        """How many entries of a row can be nonzero."""
        return len(self.names)

    def column(self, j: int) -> Array:
        return self.columns[j]

    def tocsr(self) -> sparse.csr_array:
        return sparse.csr_array(np.column_stack(self.columns))


@dataclass(frozen=True, eq=False)
class Categories:
    """A categorical factor's value, with the other arguments of ``C()``."""

    values: pd.Categorical
    contrasts: Any = None
    levels: Any = None
    spans_intercept: bool = True


def C(
    data: Any, contrasts: Any = None, *, levels: Any = None, spans_intercept: bool = True
) -> Categories:
    """formulaic's ``C``, except that no dummy is made until the design's size is known."""
    return Categories(without_unused(pd.Categorical(data)), contrasts, levels, spans_intercept)


FUNCTIONS = TRANSFORMS | {"C": C, "exp10": lambda x: np.power(10.0, x)}  # formulaic's gives x**10


class Transform:
    """A factor's code, with what it learnt from the sample, such as the mean for ``scale(x)``."""

    def __init__(self, factor: Expression, context: Mapping[str, Any]) -> None:
        self.factor, self.context = factor, context
        self.state: dict[str, Any] = {}
        self.row_by_row = True  # whether a row's value is the same among any other rows
        self.spans_intercept = False  # whether a constant lies in the span of its columns

    def fit(self, sample: Variables) -> Numbers | Categories:
        """Its value on the sample."""
        sample = sample.only(self.factor.names)
        value = self.evaluate(sample)
        self._check_as_new_rows(value, sample)
        if isinstance(value, Categories):
            self.spans_intercept = value.spans_intercept
        elif len(value.names) > 1:
            # Beside an intercept, formulaic drops one column of a basis that spans it.
            some = sample.at(np.arange(1)) if self.row_by_row else sample
            _, matrix = self._run(some, intercept=True)
            self.spans_intercept = matrix.shape[1] == len(value.names)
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
        categories, matrix = self._run(variables)
        text = self.factor.text
        values = categories.values if categories else matrix
        if not values.size or len(values) != variables.size:
            raise DataError(
                f"{text} does not give one value for each row. Make it a column of the data."
            )
        if categories:
            return categories
        (term,) = matrix.model_spec.terms
        names = [name.replace(str(term), text) for name in matrix.model_spec.column_names]
        return Numbers(names, list(np.asarray(matrix, float).T))

    def _run(self, variables: Variables, intercept: bool = False) -> tuple[Categories | None, Any]:
        """Have formulaic run the code. The result is its categories, or else its model matrix."""
        categories = None

        def only_numbers(value: Any) -> Any:
            """Sets categories aside, so that formulaic makes no dummies of them."""
            nonlocal categories
            categories = _as_categories(value)
            return None if categories or np.isscalar(value) else value  # None makes no column

        namespace = {**FUNCTIONS, **self.context, "_only_numbers": only_numbers}
        for name, values in variables.only(self.factor.names).columns.items():
            namespace[name] = namespace[escape(name)] = pd.Series(values, name=name, copy=True)
        code = f"_only_numbers({_for_formulaic(self.factor.code)})"
        terms = [Term([Factor("1", eval_method="literal")])] if intercept else []
        terms.append(Term([Factor(code, eval_method="python")]))
        spec = ModelSpec(terms, na_action="ignore", output="numpy", transform_state=self.state)  # type: ignore[arg-type]
        try:
            with np.errstate(all="ignore"):
                matrix = spec.get_model_matrix(pd.DataFrame(index=range(variables.size)), namespace)
        except Exception as error:  # the code is the user's, and may raise anything
            raise _cannot_evaluate(self.factor, error.__cause__ or error) from error
        self.state = matrix.model_spec.transform_state  # type: ignore[union-attr]
        return categories, matrix

    def _check_as_new_rows(self, value: Numbers | Categories, sample: Variables) -> None:
        """Code some of the sample's rows as new rows, and see whether they keep their values.

        Code that looks across rows, as ``x - x.mean()`` does, cannot be used to predict. If it also
        needs their order, as ``x - x[0]`` does, it is refused, since the sample has been sorted.
        """
        values = value.values.codes if isinstance(value, Categories) else value.column(0)
        # A random half may share the sample's maximum, say, so two rows are also tried alone.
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
            return value.names == again.names and all(
                _close(old, rows, new)
                for old, new in zip(value.columns, again.columns, strict=True)
            )
        if isinstance(value, Categories) and isinstance(again, Categories):
            old, new = (pd.Series(v, dtype=object) for v in (value.values[rows], again.values))
            return old.equals(new)
        return False


def _as_categories(value: Any) -> Categories | None:
    """What some code returned, if it is categorical: the result of ``C()``, or text."""
    if isinstance(value, Categories):
        return value
    if np.ndim(value) != 1 or getattr(value, "dtype", np.dtype(object)).kind in "biuf":
        return None
    is_text = pd.Series(value).infer_objects().dtype.kind in "OU"
    return C(value) if is_text else None


def without_unused(values: pd.Categorical) -> pd.Categorical:
    """``remove_unused_categories``, which sorts every row, only if it is needed."""
    counts = np.bincount(values.codes + np.intp(1), minlength=len(values.categories) + 1)
    return values if counts[1:].all() else values.remove_unused_categories()


def _close(old: Array, rows: Array, new: Array) -> bool:
    """Whether ``old[rows]`` equals ``new``, up to the rounding error of a column of that size."""
    sizes = np.abs(old[:CHECKED_ROWS])
    tolerance = SINGULAR * sizes.max(initial=0, where=np.isfinite(sizes))
    return np.allclose(old[rows], new, rtol=SINGULAR, atol=tolerance, equal_nan=True)


def _cannot_evaluate(factor: Expression, error: BaseException) -> DataError:
    message = f"Cannot evaluate {factor.text}: {type(error).__name__}: {unescape(str(error))}"
    if re.search(r"xor|invert|bitwise|for [&|^]|'r?(and|or)_'", message):  # ^, ~, & or | on floats
        message += (
            " Columns are numbers here: write x**2 for a power, and (x == 1) for a condition."
        )
    return DataError(message)


@lru_cache(maxsize=1024)
def _for_formulaic(code: str) -> str:
    return ast.unparse(_Rewriter().visit(ast.parse(code, mode="eval")))


class _Rewriter(ast.NodeTransformer):
    """Rewrites code, without changing its meaning, around two limits of formulaic 1.2."""

    def __init__(self) -> None:
        self.calls: list[str] = []

    def visit_Call(self, node: ast.Call) -> ast.AST:
        """formulaic keeps a state for only one of two equal calls, so a repeat gets a number."""
        self.generic_visit(node)
        self.calls.append(ast.unparse(node))
        if (count := self.calls.count(self.calls[-1])) > 1:
            node.func = ast.parse(f"({ast.unparse(node.func)}, {count})[0]", mode="eval").body
        return node

    def visit_Lambda(self, node: ast.AST) -> ast.AST:
        """A lambda or comprehension cannot see the formula's names, so they are passed in."""
        names = ", ".join(sorted({name.id for name in free_names(node)}))
        return ast.parse(f"(lambda {names}: {ast.unparse(node)})({names})", mode="eval").body

    visit_ListComp = visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_Lambda
