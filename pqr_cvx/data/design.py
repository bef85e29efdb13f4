"""One side of a formula becomes a design matrix, and new rows are coded alike.

formulaic chooses the contrasts, the reference levels and the columns' names. The factors are
multiplied here, because formulaic builds a design one column at a time: that is 20 times slower for
thousands of dummies, and its fixed cost would dominate a Monte Carlo study of small panels.
"""

import itertools
import math
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from typing import Any

import formulaic
import numpy as np
import pandas as pd
from formulaic.transforms import contrasts as codings
from scipy import sparse

from pqr_cvx.arrays import Array, Indicators, dense
from pqr_cvx.data.factors import Categories, Numbers, Transform, Variables, complete, without_unused
from pqr_cvx.data.formula import INTERCEPT, Side, Term, term_name
from pqr_cvx.errors import DataError

DENSE_COLUMNS = 100  # a design is dense up to this many columns,
DENSE_ENTRIES = 100_000_000  # unless it has more entries than this
SPARSE_SHARE = 0.2  # a larger one is sparse if under this share of its entries is nonzero
MAX_DUMMIES = 10_000
COPIES = 3  # of the design in a fit: in the user's units, scaled, and the solver's own

# Factors to multiply, each with whether it has reduced rank, that is, omits its reference level.
Product = dict[str, bool]


@dataclass(frozen=True, eq=False)
class Contrasts:
    """The columns that a categorical factor makes."""

    names: list[str]
    table: sparse.csr_array  # levels by columns
    reference: int | None  # the reference level's column, if it has one


@dataclass(frozen=True, eq=False)
class Dummies:
    """A categorical factor's columns, held implicitly: row i is row ``codes[i]`` of the table."""

    names: list[str]
    table: sparse.csr_array
    codes: Array

    @cached_property
    def by_level(self) -> Array:
        return self.table.T.toarray()

    @property
    def nonzeros(self) -> float:
        """How many entries of a row are nonzero, on average over the levels."""
        return self.table.nnz / self.table.shape[0]

    def column(self, j: int) -> Array:
        return self.by_level[j].take(self.codes, mode="clip")  # skips the bounds check

    def tocsr(self) -> sparse.csr_array:
        return self.table[self.codes]


Columns = Sequence[Numbers | Dummies]  # the factors of one product, on some rows


class Encoder:
    """What one side of a formula learns from the sample: its columns, levels and transforms."""

    def __init__(self, side: Side, context: Mapping[str, Any]) -> None:
        self.side = side
        self.transforms = {f.text: Transform(f, context) for f in side.factors}
        self.dtypes: dict[str, pd.CategoricalDtype] = {}  # of the categorical variables
        self.levels: dict[str, pd.Index] = {}  # of the categorical factors
        self.contrasts: dict[tuple[str, bool], Contrasts] = {}  # by factor, and whether reduced
        self.spanning: frozenset[str] = frozenset()  # the factors that span the intercept
        self.products: list[tuple[Term, Product]] = []
        self.sparse = False
        self.terms: tuple[str, ...] = ()  # the columns' names
        self.origins: list[Term] = []  # the term that each column comes from
        self.reference_columns: list[int] = []  # those that hold a reference level
        self.constant: list[str] = []  # the factors whose one level makes no column

    def fit(self, variables: Variables, rows: Array, after: "Encoder | None" = None) -> Any:
        """The design on these rows, which are the sample.

        Rank reduction counts the terms of the side ``after`` too, as if they were written first.
        """
        sample = variables.at(rows)
        for name, variable in sample.columns.items():
            if isinstance(variable, pd.Categorical):
                sample.columns[name] = without_unused(variable)
                self.dtypes[name] = sample.columns[name].dtype
        values = {text: transform.fit(sample) for text, transform in self.transforms.items()}
        for text, value in values.items():
            if isinstance(value, Categories):
                self.levels[text] = _levels(text, value.values)
        self._choose_products(values, after)
        self._choose_contrasts(values)
        columns = self._columns(values)
        self.sparse = _is_sparse(columns, sample.size, [term for term, _ in self.products])
        self._name_columns(columns)
        return self._matrix(columns, sample.size)

    def apply(self, new: Variables, rows: Array, strict: bool) -> tuple[Any, Array]:
        """The design on those of these complete rows whose levels are known, and those rows.

        If ``strict``, a level that the sample lacks is an error.
        """
        new = new.at(rows)
        for name, variable in new.columns.items():
            if name in self.dtypes:
                new.columns[name] = _recoded(name, variable, self.dtypes[name], strict)
            elif isinstance(variable, pd.Categorical):
                raise DataError(f"{name} held numbers in the fit, and holds categories here.")
        known = np.flatnonzero(complete(new.columns.values(), new.size))
        new, rows = new.at(known), rows[known]
        if not len(rows):
            empty = np.zeros((0, len(self.terms)))
            return (sparse.csr_array(empty) if self.sparse else empty), rows

        values = {text: transform.apply(new) for text, transform in self.transforms.items()}
        categories = []
        for text, levels in self.levels.items():
            value, subject = values[text], self.transforms[text].factor.subject
            if not isinstance(value, Categories):
                raise DataError(f"{text} gave categories in the fit, and gives numbers here.")
            _levels(text, value.values)  # refuses undefined values
            categories.append(_recoded(subject, value.values, pd.CategoricalDtype(levels), strict))
            values[text] = Categories(categories[-1])
        X, known = self._matrix(self._columns(values), len(rows)), complete(categories, len(rows))
        return (X, rows) if known.all() else (X[known], rows[known])

    def _choose_products(
        self, values: Mapping[str, Numbers | Categories], after: "Encoder | None"
    ) -> None:
        spanning = [text for text, value in values.items() if value.spans_intercept]
        self.spanning = frozenset(spanning).union(after.spanning if after else ())
        earlier = after.side.terms if after else ()
        by_term = _full_rank_products(earlier + self.side.terms, self.spanning)
        for term, products in zip(self.side.terms, by_term[len(earlier) :], strict=True):
            self.products += [(term, product) for product in products]

    def _choose_contrasts(self, values: Mapping[str, Numbers | Categories]) -> None:
        needed = dict.fromkeys(item for _, product in self.products for item in product.items())
        for text, reduced in needed:
            if isinstance(value := values[text], Categories):
                self.contrasts[text, reduced] = _contrasts(text, value, reduced)
                if not self.contrasts[text, reduced].names:
                    self.constant.append(self.transforms[text].factor.subject)

    def _columns(self, values: Mapping[str, Numbers | Categories]) -> list[Columns]:
        """The factors of each product."""

        def coded(text: str, reduced: bool) -> Numbers | Dummies:
            if isinstance(value := values[text], Categories):
                contrasts = self.contrasts[text, reduced]
                return Dummies(contrasts.names, contrasts.table, value.values.codes.astype(np.intp))
            return Numbers(value.names[1:], value.columns[1:]) if reduced else value

        return [[coded(*item) for item in product.items()] for _, product in self.products]

    def _name_columns(self, columns: list[Columns]) -> None:
        full = [each for each in self.contrasts.values() if each.reference is not None]
        references = {each.names[each.reference] for each in full}  # type: ignore[index]
        names: list[str] = []
        for (term, _), factors in zip(self.products, columns, strict=True):
            for chosen in _combinations([factor.names for factor in factors]):
                if not references.isdisjoint(chosen):
                    self.reference_columns.append(len(names))
                names.append(":".join(chosen) or INTERCEPT)
                self.origins.append(term)
        self.terms = tuple(names)

    def _matrix(self, columns: list[Columns], size: int) -> Any:
        with np.errstate(all="ignore"):
            X: Any = _sparse_matrix(columns, size) if self.sparse else _dense_matrix(columns, size)
        finite = np.isfinite(X.data if self.sparse else X)
        if not finite.all():
            culprits = X.indices[~finite] if self.sparse else np.nonzero(~finite)[1]
            raise _undefined(self.terms[culprits.min()], (culprits == culprits.min()).sum())
        return X


# Levels and contrasts


@lru_cache(maxsize=64)
def _full_rank_products(terms: tuple[Term, ...], spanning: frozenset[str]) -> list[list[Product]]:
    """The products that each term adds to the span of the terms before it.

    This is formulaic's rank reduction. It depends only on which factors span the intercept, so it
    is run on a two-row frame in which each of those has two levels, 0 and 1.
    """
    names = [[factor.text for factor in term] for term in terms]
    products = [[dict.fromkeys(term, False)] for term in names]
    involved = sorted({name for term in names if spanning.intersection(term) for name in term})
    if not involved:
        return products
    alias = {name: f"f{k}" for k, name in enumerate(involved)}
    two_rows = {alias[n]: pd.Categorical([0, 1]) if n in spanning else [0, 1] for n in involved}
    affected = [j for j, term in enumerate(names) if alias.keys() >= set(term)]
    written = [":".join(alias[name] for name in names[j]) or "1" for j in affected]
    formula: Any = formulaic.Formula(written, _ordering="none")  # type: ignore[abstract]
    spec = formula.get_model_matrix(pd.DataFrame(two_rows), output="numpy").model_spec
    for j, indices in zip(affected, spec.term_indices.values(), strict=True):
        # Keep one column of each product, such as f0[T.1]:f3[1]. A T marks reduced rank.
        columns = [spec.column_names[i] for i in indices if "[0]" not in spec.column_names[i]]
        products[j] = [
            {involved[int(k)]: bool(reduced) for k, reduced in re.findall(r"f(\d+)(\[T)?", column)}
            for column in columns
        ]
    return products


def _contrasts(text: str, factor: Categories, reduced: bool) -> Contrasts:
    """formulaic's coding of a categorical factor, with a row for each level that occurs."""
    occurring = factor.values.categories
    try:
        levels = list(occurring if factor.levels is None else factor.levels)
        rows = pd.Index(levels).get_indexer(occurring)
        if reduced and len(levels) == 1 and rows.min() >= 0:
            return Contrasts([], sparse.csr_array((1, 0)), None)
        coding = _coding(factor.contrasts)
        table = sparse.csr_array(
            coding.get_coding_matrix(levels, reduced, sparse=True), dtype=float
        )
        fields = list(coding.get_coding_column_names(levels, reduced))
        if table.shape[0] != len(levels):
            raise ValueError(f"its contrasts need a row for each of the {len(levels)} levels.")
    except (TypeError, ValueError) as error:
        raise DataError(f"Cannot evaluate {text}: {error}") from error
    if rows.min() < 0:
        raise DataError(
            f"{text} leaves out some of the categories that occur. List them all, or remove "
            "their rows."
        )
    pattern = coding.get_factor_format(levels, reduced)
    reference = coding.get_drop_field(levels, reduced)
    return Contrasts(
        names=[pattern.format(name=text, field=field) for field in fields],
        table=table[rows],
        reference=fields.index(reference) if reference in fields else None,
    )


def _coding(contrasts: Any) -> codings.Contrasts:
    """The second argument of ``C()``: nothing, one of formulaic's codings, or a matrix."""
    if contrasts is None:
        return codings.TreatmentContrasts()
    if isinstance(contrasts, type):
        contrasts = contrasts()
    if isinstance(contrasts, codings.Contrasts):
        return contrasts
    return codings.CustomContrasts(contrasts)


def _recoded(name: str, values: Any, dtype: pd.CategoricalDtype, strict: bool) -> pd.Categorical:
    """New values with the sample's levels. Any other level is missing, or if strict an error."""
    recoded = values.set_categories(dtype.categories, dtype.ordered)
    if strict and (unseen := recoded.isna()).any():
        raise DataError(
            f"{name} has the value {values[unseen].tolist()[0]!r}, which was not in the fitted "
            'sample and has no coefficient. Remove those rows, or pass unseen="nan" to leave them '
            "unpredicted."
        )
    return recoded


def _levels(text: str, values: pd.Categorical) -> pd.Index:
    """A categorical factor's levels. Its code must have given one to every row."""
    if (missing := values.isna()).any():
        raise _undefined(text, int(missing.sum()))
    return values.categories


def _undefined(term: str, count: int) -> DataError:
    return DataError(
        f"{term} is infinite or undefined in {count:,} of the rows, as a logarithm of zero would "
        "be. Recode those values, or set them to NaN to drop the rows."
    )


# The design's size and storage


def _is_sparse(columns: list[Columns], size: int, terms: list[Term]) -> bool:
    """Whether to hold the design as a sparse matrix. One too large for either form is refused."""
    widths = [_width(factors) for factors in columns]
    dummies = [
        width if any(isinstance(factor, Dummies) for factor in factors) else 0
        for width, factors in zip(widths, columns, strict=True)
    ]
    if sum(dummies) > MAX_DUMMIES:
        raise DataError(
            f"{term_name(terms[np.argmax(dummies)])} makes {max(dummies):,} columns, and a design "
            f"may have {MAX_DUMMIES:,} dummies in all. Pass individuals as entity=, and put other "
            'effects after a bar, as in "y ~ x | firm + state:year".'
        )
    p = sum(widths)
    nonzeros = sum(math.prod(factor.nonzeros for factor in factors) for factors in columns)
    is_sparse = (p > DENSE_COLUMNS or size * p > DENSE_ENTRIES) and nonzeros < SPARSE_SHARE * p
    needed = COPIES * size * (12 * nonzeros if is_sparse else 8 * p)  # bytes
    if needed > _memory():
        raise DataError(
            f"A design of {size:,} rows and {p:,} columns needs about {needed / 1e9:,.1f} GB to "
            f"fit, and there are {_memory() / 1e9:,.1f}. Use fewer rows or columns, or put effects "
            'after a bar, as in "y ~ x | firm".'
        )
    return is_sparse


def _memory() -> float:
    """The bytes available to this process. Unknown on Windows, which raises MemoryError instead."""
    if sys.platform == "win32":
        return math.inf
    import resource

    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return min(physical, limit) if limit > 0 else physical


def _width(factors: Columns) -> int:
    return math.prod(len(factor.names) for factor in factors)


def _combinations(choices: Sequence[Sequence[Any]]) -> list[tuple[Any, ...]]:
    """One item from each factor, in the order of a product's columns: the first varies fastest."""
    return [chosen[::-1] for chosen in itertools.product(*choices[::-1])]


def _dense_matrix(columns: list[Columns], size: int) -> Array:
    X = np.empty((size, sum(map(_width, columns))), order="F")
    targets = iter(X.T)
    for factors in columns:
        for chosen in _combinations([range(len(factor.names)) for factor in factors]):
            values = [factor.column(j) for factor, j in zip(factors, chosen, strict=True)]
            next(targets)[:] = reduce(np.multiply, values) if values else 1.0
    return X


def _sparse_matrix(columns: list[Columns], size: int) -> sparse.csr_array:
    blocks = []
    for factors in columns:
        if not factors:
            blocks.append(sparse.csr_array(np.ones((size, 1))))
        elif _width(factors):
            blocks.append(reduce(_row_wise_kronecker, [factor.tocsr() for factor in factors]))
    return hstack(blocks)


def _row_wise_kronecker(A: sparse.csr_array, B: sparse.csr_array) -> sparse.csr_array:
    """Row by row, every entry of A times every entry of B. A's columns vary fastest."""
    repeated = A[np.repeat(np.arange(B.shape[0]), np.diff(B.indptr))]  # a row for each entry of B
    counts = np.diff(repeated.indptr)
    data = repeated.data * np.repeat(B.data, counts)
    indices = repeated.indices + np.repeat(B.indices, counts) * A.shape[1]
    shape = (A.shape[0], A.shape[1] * B.shape[1])
    return sparse.csr_array((data, indices, repeated.indptr[B.indptr]), shape)


def hstack(blocks: Sequence[Any]) -> Any:
    """Matrices side by side: CSR if the first is sparse, and else column-major."""
    if len(blocks) == 1:
        return blocks[0]
    if sparse.issparse(blocks[0]):
        return sparse.csr_array(sparse.hstack([sparse.csr_array(b) for b in blocks], format="csr"))
    return np.vstack([dense(block).T for block in blocks]).T


def group_means(X: Any, groups: Array, weights: Array) -> Any:
    """Each group's weighted mean of the rows of X. It is sparse if X is."""
    totals = np.bincount(groups, weights)
    return Indicators(groups, len(totals), weights / totals[groups]).tocsr().T.tocsr() @ X
