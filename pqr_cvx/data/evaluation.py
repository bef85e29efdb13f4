"""Reading a formula's variables from a frame, and running its code on them."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS, C
from formulaic.utils.cast import as_columns
from formulaic.utils.stateful_transforms import stateful_eval

from pqr_cvx.arrays import Array
from pqr_cvx.data import slips
from pqr_cvx.data.expressions import SHIFTS, Expression, alias, spelt
from pqr_cvx.data.formula import INTERCEPT
from pqr_cvx.data.frame import Frame, column, plain
from pqr_cvx.errors import DataError

BUILTINS = {"abs", "bool", "float", "int", "len", "list", "max", "min", "range", "round", "str"}
FUNCTIONS = TRANSFORMS | {"exp10": lambda x: np.power(10.0, x)}  # formulaic's gives x**10

Values = dict[str, Any]  # by variable, on every row of the frame: floats, or a Categorical
Numbers = dict[str, Array]  # an expression's columns, by name


@dataclass(frozen=True, eq=False)
class Categories:
    """An expression's value where it makes dummies."""

    values: pd.Categorical
    encoder: Any  # formulaic's function from categories to their contrasts


def gather(
    factors: Collection[Expression],
    frame: Frame,
    context: Mapping[str, Any],
    lags: Mapping[str, pd.Series],
    categorical: Collection[str] = (),
) -> Values:
    """The variables that these expressions use, as plain arrays."""
    defined = {*context, *FUNCTIONS, *BUILTINS, *SHIFTS}
    code = [factor for factor in factors if factor.code]
    alone = [factor.text for factor in factors if not factor.code]
    mentioned = [name for factor in code for name in factor.mentioned]
    wrapped = [name for factor in code for name in factor.wrapped]
    inside = [name for name in mentioned + wrapped if name in frame.names or name not in defined]
    used = dict.fromkeys(alone + inside)
    slips.check_hidden(INTERCEPT, used, frame.names)
    slips.check_functions((name for factor in code for name in factor.called), defined, used)
    dated = {name for factor in code for name in factor.dated}
    as_labels = set(wrapped).difference(alone, mentioned).union(categorical)

    values = {}
    for name in used:
        if name not in lags and name not in frame.names:
            slips.check_absent(name, frame.names)
        series = lags[name] if name in lags else column(frame, name)
        if name in dated:
            slips.check_dated(name, series)
        values[name] = plain(series, categorical=name in as_labels)
    return values


def complete(arrays: Iterable[Any], size: int) -> Array:
    """Which rows have a value in every array."""
    missing = np.zeros(size, bool)
    for values in arrays:
        floats = isinstance(values, np.ndarray) and values.dtype.kind == "f"
        missing |= np.isnan(values) if floats else np.asarray(pd.isna(values))
    return ~missing


@dataclass(eq=False)
class Transform:
    """An expression's code, with what it learnt from the sample, such as the mean for scale(x)."""

    expression: Expression
    context: Mapping[str, Any]
    state: dict[str, Any] = field(default_factory=dict)
    pooling: bool = False  # whether its value in one row depends on the other rows

    def learn(self, values: Values, rows: Array) -> Numbers | Categories:
        """Its value on the sample's rows."""
        result = self.run(values, rows)
        if self.expression.opaque or not self.context.keys().isdisjoint(self.expression.mentioned):
            self.pooling = self._pools(result, values, rows)
        return result

    def apply(self, values: Values, rows: Array) -> Numbers | Categories:
        """Its value on new rows."""
        if self.pooling:
            raise DataError(
                f"{self.expression.text} depends on the other rows, so new rows would be coded "
                "differently. Use center() or scale(), which remember the sample, or make the "
                "column in pandas."
            )
        return self.run(values, rows)

    def run(self, values: Values, rows: Array) -> Numbers | Categories:
        text, code = self.expression.text, self.expression.code
        names = {**FUNCTIONS, **self.context}
        for name in values.keys() & set(self.expression.names):
            names[name] = names[alias(name)] = pd.Series(values[name][rows], name=name, copy=False)
        try:
            with np.errstate(all="ignore"):
                result = _sorted_out(text, stateful_eval(str(code), names, {}, self.state, None))
        except Exception as error:  # the code is the user's, and may raise anything
            message = f"Cannot evaluate {text}: {type(error).__name__}: {spelt(str(error))}"
            raise DataError(slips.with_advice(message)) from error
        if any(np.shape(each) != rows.shape for each in _arrays(result)):
            raise DataError(
                f"{text} does not give one value for each row. Make it a column of the data."
            )
        return result

    def _pools(self, result: Numbers | Categories, values: Values, rows: Array) -> bool:
        """Whether it depends on the other rows. If it needs their order too, it is refused.

        The rows have been sorted and thinned by now, so an array from outside the frame, or a shift
        along it, would meet the wrong ones.
        """

        def changes(part: Array) -> bool:
            try:
                before, after = _arrays(result), _arrays(self.run(values, rows[part]))
            except DataError:
                return True
            pairs = zip(before, after, strict=False)
            return len(before) != len(after) or not all(_same(a, part, b) for a, b in pairs)

        rng = np.random.default_rng(0)
        # Rows are sorted by individual, so the first few seldom share the sample's statistics.
        few = rng.choice(len(rows), min(len(rows) // 2 + 1, 1000), replace=False)
        pooling = changes(few) or changes(np.arange(1))
        if pooling and changes(rng.permutation(len(rows))):
            raise DataError(
                f"{self.expression.text} depends on the order of the rows, or on values from "
                "outside the data, so it cannot follow its rows. Make it a column of the data."
            )
        return pooling


def categories(values: Any, encoder: Any = None) -> Categories:
    """Values that make dummies, by default against the first category that occurs."""
    values = pd.Categorical(values)
    used = np.bincount(values.codes + np.intp(1), minlength=len(values.categories) + 1)[1:] > 0
    if not used.all():
        values = values.remove_unused_categories()
    return Categories(values, encoder or C(values).__formulaic_metadata__.encoder)


def _sorted_out(text: str, result: Any) -> Numbers | Categories:
    """What the code returned, as categories or as named columns of floats."""
    metadata = getattr(result, "__formulaic_metadata__", None)
    bare = getattr(result, "__wrapped__", result)
    if metadata and metadata.kind.value == "categorical":
        return categories(bare, metadata.encoder)
    if np.ndim(bare) == 1 and pd.Series(bare).infer_objects().dtype.kind in "OU":
        return categories(bare)
    columns = as_columns(result)
    if not isinstance(columns, dict):
        return {text: np.asarray(bare, float)}
    pattern = metadata.format if metadata else "{name}[{field}]"
    return {
        pattern.format(name=text, field=key): np.asarray(each, float)
        for key, each in columns.items()
        if not str(key).startswith("__")
    }


def _arrays(result: Numbers | Categories) -> list[Any]:
    return [result.values] if isinstance(result, Categories) else list(result.values())


def _same(whole: Any, part: Array, again: Any) -> bool:
    if isinstance(whole, pd.Categorical) or isinstance(again, pd.Categorical):
        return pd.Series(whole[part], dtype=object).equals(pd.Series(again, dtype=object))
    size = np.abs(whole[np.isfinite(whole)]).max(initial=0)
    return np.allclose(whole[part], again, rtol=0, atol=1e-9 * size, equal_nan=True)
