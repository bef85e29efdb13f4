"""One side of a formula becomes a matrix, and new rows are coded alike."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from pqr_cvx.arrays import Array
from pqr_cvx.data import matrices
from pqr_cvx.data.contrasts import Contrasts, Scope, contrasts, scopes
from pqr_cvx.data.evaluation import Categories, Numbers, Transform, Values, categories
from pqr_cvx.data.expressions import Expression
from pqr_cvx.data.formula import INTERCEPT, Interaction, Side
from pqr_cvx.data.matrices import FactorColumns, Product
from pqr_cvx.errors import DataError


class Encoder:
    """What one side learns from the sample: its columns, categories and transforms' states.

    A side that comes ``after`` another leaves out the base categories that the other spans.
    """

    def __init__(
        self, side: Side, context: Mapping[str, Any], after: "Encoder | None" = None
    ) -> None:
        self.side = side
        self.transforms = {f.text: Transform(f, context) for f in side.factors if f.code}
        self.spanned: set[frozenset[str]] = set(after.spanned) if after else set()
        self.dtypes: dict[str, pd.CategoricalDtype] = {}  # of the categorical variables
        self.levels: dict[str, pd.Index] = {}  # of the categorical factors
        self.contrasts: dict[tuple[str, bool], Contrasts] = {}
        self.scopes: list[tuple[Interaction, Scope]] = []
        self.sparse = False
        self.terms: tuple[str, ...] = ()  # the columns' names
        self.origins: list[Interaction] = []  # the term that each column comes from
        self.spare: list[int] = []  # the columns of a base category
        self.constant: list[str] = []  # the factors whose one category makes no column

    def learn(self, values: Values, rows: Array) -> Any:
        """The matrix on these complete rows, which are the sample."""
        for name, variable in values.items():
            if isinstance(variable, pd.Categorical):
                self.dtypes[name] = categories(variable[rows]).values.dtype
        if self.side.variables is not None and not self.dtypes:
            self.terms, self.origins = self.side.variables, list(self.side.terms)
            self.spanned.update(frozenset(f.text for f in term) for term in self.origins)
            return self._stacked(values, rows)
        values = self.recoded(values)
        results = {text: each.learn(values, rows) for text, each in self.transforms.items()}
        for factor in self.side.factors:
            if not factor.code and factor.text in self.dtypes:
                results[factor.text] = categories(values[factor.text][rows])
        codes = {}
        for text, result in results.items():
            if isinstance(result, Categories):
                self.levels[text], codes[text] = result.values.categories, _codes(text, result)
        for term in self.side.terms:
            self._add(term, results)
        products = self._products(values, rows, results, codes)
        written = [":".join(scope) for _, scope in self.scopes]
        self.sparse = matrices.is_sparse(products, len(rows), written)
        self._describe(products)
        return self._matrix(products, len(rows))

    def encode(self, values: Values, rows: Array, strict: bool) -> tuple[Any, Array]:
        """The matrix on those of these complete rows whose categories are known, and those rows.

        If ``strict``, a new category is an error.
        """
        for name, variable in values.items():
            if name in self.dtypes:
                rows = rows[
                    _located(name, variable[rows], self.dtypes[name].categories, strict) >= 0
                ]
            elif isinstance(variable, pd.Categorical):
                raise DataError(f"{name} held numbers in the fit, and holds categories here.")
        if not len(rows):
            return matrices.nothing(len(self.terms), self.sparse), rows
        if not self.scopes:
            return self._stacked(values, rows), rows
        values = self.recoded(values)
        results = {text: each.apply(values, rows) for text, each in self.transforms.items()}
        known, codes = np.ones(len(rows), bool), {}
        for factor in (factor for factor in self.side.factors if factor.text in self.levels):
            found = _labels(factor, values, rows, results)
            codes[factor.text] = _located(factor.subject, found, self.levels[factor.text], strict)
            known &= codes[factor.text] >= 0
        X = self._matrix(self._products(values, rows, results, codes), len(rows))
        return (X, rows) if known.all() else (X[known], rows[known])

    def recoded(self, values: Values) -> Values:
        """The variables, with the sample's categories and no others."""
        recoded = dict(values)
        for name, dtype in self.dtypes.items():
            moved = np.append(dtype.categories.get_indexer(values[name].categories), -1)
            recoded[name] = pd.Categorical.from_codes(moved[values[name].codes], dtype=dtype)
        return recoded

    def _add(self, term: Interaction, results: Mapping[str, Any]) -> None:
        for scope in scopes(term, self.levels, self.spanned):
            self.scopes.append((term, scope))
            for factor in term:
                if factor.text not in self.levels or factor.text not in scope:
                    continue
                key = (factor.text, scope[factor.text])
                if key not in self.contrasts:
                    self.contrasts[key] = contrasts(factor.text, results[factor.text], key[1])
                    if not self.contrasts[key].names:
                        self.constant.append(factor.subject)

    def _products(
        self, values: Values, rows: Array, results: Mapping[str, Any], codes: Mapping[str, Array]
    ) -> list[Product]:
        def part(text: str, reduced: bool) -> FactorColumns:
            if text in codes:
                coding = self.contrasts[text, reduced]
                return FactorColumns(coding.names, coding.table, codes[text])
            if text in results:
                return FactorColumns(list(results[text]), list(results[text].values()))
            return FactorColumns([text], [values[text]], rows)

        return [[part(*factor) for factor in scope.items()] for _, scope in self.scopes]

    def _describe(self, products: list[Product]) -> None:
        names: list[str] = []
        for (term, scope), product in zip(self.scopes, products, strict=True):
            codings = [self.contrasts.get(factor) for factor in scope.items()]
            bases = {c.names[c.base] for c in codings if c and c.base is not None}
            for chosen in matrices.combinations([part.names for part in product]):
                if not bases.isdisjoint(chosen):
                    self.spare.append(len(names))
                names.append(":".join(chosen) or INTERCEPT)
                self.origins.append(term)
        self.terms = tuple(names)

    def _matrix(self, products: list[Product], size: int) -> Any:
        with np.errstate(all="ignore"):
            X = matrices.csr(products, size) if self.sparse else matrices.dense(products, size)
        return self._finite(X)

    def _stacked(self, values: Values, rows: Array) -> Array:
        """A sum of numeric columns, for which the general way would take as long as a small fit."""
        return self._finite(matrices.stacked([values.get(term) for term in self.terms], rows))

    def _finite(self, X: Any) -> Any:
        if not np.isfinite(X.data if self.sparse else X).all():
            undefined = matrices.undefined(X)
            first = int(np.flatnonzero(undefined)[0])
            raise _undefined(self.terms[first], undefined[first])
        return X


def _codes(text: str, result: Categories) -> Array:
    codes = result.values.codes.astype(np.intp)
    if (codes < 0).any():
        raise _undefined(text, int((codes < 0).sum()))
    return codes


def _labels(
    factor: Expression, values: Values, rows: Array, results: Mapping[str, Numbers | Categories]
) -> pd.Categorical:
    """A categorical factor's values on new rows."""
    result = results[factor.text] if factor.code else categories(values[factor.text][rows])
    if not isinstance(result, Categories):
        raise DataError(f"{factor.text} gave categories in the fit, and gives numbers here.")
    _codes(factor.text, result)
    return result.values


def _located(name: str, found: pd.Categorical, levels: pd.Index, strict: bool) -> Array:
    """Each value's position among the sample's categories, or -1."""
    codes = levels.get_indexer(found.categories)[found.codes]
    if strict and (codes < 0).any():
        raise DataError(
            f"{name} has the value {found[codes < 0].tolist()[0]!r}, which was not in the fitted "
            'sample and has no coefficient. Remove those rows, or pass unseen="nan" to leave them '
            "unpredicted."
        )
    return codes


def _undefined(term: str, count: int) -> DataError:
    return DataError(
        f"{term} is infinite or undefined in {count:,} of the rows, as a logarithm of zero would "
        "be. Recode those values, or set them to NaN to drop the rows."
    )
