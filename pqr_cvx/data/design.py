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
from collections import Counter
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
Values = Mapping[str, Numbers | Categories]  # of each factor, on some rows


@dataclass(frozen=True, eq=False)
class Contrasts:
    """The columns that a categorical factor makes."""

    names: list[str]
    table: sparse.csr_array  # levels by columns
    reference: int | None  # the reference level's column, if it has one

    @cached_property
    def by_column(self) -> Array:
        return self.table.T.toarray()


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
        self._choose_storage(values, sample.size)
        self._name_columns(values)
        return self._matrix(values, sample.size)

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
        X, known = self._matrix(values, len(rows)), complete(categories, len(rows))
        return (X, rows) if known.all() else (X[known], rows[known])

    def _choose_products(self, values: Values, after: "Encoder | None") -> None:
        spanning = [text for text, value in values.items() if value.spans_intercept]
        self.spanning = frozenset(spanning).union(after.spanning if after else ())
        earlier = after.side.terms if after else ()
        by_term = _full_rank_products(earlier + self.side.terms, self.spanning)
        for term, products in zip(self.side.terms, by_term[len(earlier) :], strict=True):
            self.products += [(term, product) for product in products]

    def _choose_contrasts(self, values: Values) -> None:
        needed = dict.fromkeys(item for _, product in self.products for item in product.items())
        for text, reduced in needed:
            if isinstance(value := values[text], Categories):
                self.contrasts[text, reduced] = _contrasts(text, value, reduced)
                if not self.contrasts[text, reduced].names:
                    self.constant.append(self.transforms[text].factor.subject)

    def _names(self, values: Values, text: str, reduced: bool) -> list[str]:
        """The names of one factor's columns. A basis of reduced rank omits its first."""
        if isinstance(value := values[text], Categories):
            return self.contrasts[text, reduced].names
        return value.names[reduced:]

    def _choose_storage(self, values: Values, size: int) -> None:
        """Choose a dense or a sparse matrix, and refuse a design that is too large for either."""
        p, nonzeros = 0, 0.0  # in a row
        dummies: Counter[Term] = Counter()
        for term, product in self.products:
            width = math.prod(len(self._names(values, *factor)) for factor in product.items())
            tables = [self.contrasts[f].table for f in product.items() if f in self.contrasts]
            p += width
            if width:
                nonzeros += width * math.prod(t.nnz / math.prod(t.shape) for t in tables)
            if tables:
                dummies[term] += width
        if dummies.total() > MAX_DUMMIES:
            term, count = dummies.most_common(1)[0]
            raise DataError(
                f"{term_name(term)} makes {count:,} columns, and a design may have "
                f"{MAX_DUMMIES:,} dummies in all. Pass individuals as entity=, and put other "
                'effects after a bar, as in "y ~ x | firm + state:year".'
            )
        is_large = p > DENSE_COLUMNS or size * p > DENSE_ENTRIES
        self.sparse = is_large and nonzeros < SPARSE_SHARE * p
        needed = COPIES * size * (12 * nonzeros if self.sparse else 8 * p)  # bytes
        if needed > _memory():
            raise DataError(
                f"A design of {size:,} rows and {p:,} columns needs about {needed / 1e9:,.1f} GB "
                f"to fit, and there are {_memory() / 1e9:,.1f}. Use fewer rows or columns, or put "
                'effects after a bar, as in "y ~ x | firm".'
            )

    def _name_columns(self, values: Values) -> None:
        coded = self.contrasts.values()
        references = {each.names[each.reference] for each in coded if each.reference is not None}
        names: list[str] = []
        for term, product in self.products:
            for chosen in _combinations([self._names(values, *f) for f in product.items()]):
                if not references.isdisjoint(chosen):
                    self.reference_columns.append(len(names))
                names.append(":".join(chosen) or INTERCEPT)
                self.origins.append(term)
        self.terms = tuple(names)

    def _matrix(self, values: Values, size: int) -> Any:
        """The design on the rows that gave these values."""
        with np.errstate(all="ignore"):
            X = (self._sparse_matrix if self.sparse else self._dense_matrix)(values, size)
        finite = np.isfinite(X.data if self.sparse else X)
        if not finite.all():
            culprits = X.indices[~finite] if self.sparse else np.nonzero(~finite)[1]
            raise _undefined(self.terms[culprits.min()], (culprits == culprits.min()).sum())
        return X

    def _dense_matrix(self, values: Values, size: int) -> Any:
        """A column at a time, which keeps the intermediate products in the processor's cache."""

        def column(text: str, reduced: bool, j: int) -> Array:
            if isinstance(value := values[text], Categories):
                return self.contrasts[text, reduced].by_column[j].take(value.codes, mode="clip")
            return value.matrix[:, reduced + j]

        X = np.empty((size, len(self.terms)), order="F")
        targets = iter(X.T)
        for _, product in self.products:
            choices = [
                [(*f, j) for j in range(len(self._names(values, *f)))] for f in product.items()
            ]
            for chosen in _combinations(choices):
                factors = [column(*each) for each in chosen]
                next(targets)[:] = reduce(np.multiply, factors) if factors else 1.0
        return X

    def _sparse_matrix(self, values: Values, size: int) -> Any:
        def columns(text: str, reduced: bool) -> sparse.csr_array:
            if isinstance(value := values[text], Categories):
                return self.contrasts[text, reduced].table[value.codes]
            return sparse.csr_array(value.matrix[:, reduced:])

        ones = sparse.csr_array(np.ones((size, 1)))
        products = ([columns(*f) for f in product.items()] for _, product in self.products)
        return hstack([reduce(_row_wise_kronecker, factors or [ones]) for factors in products])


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


# Memory, and matrices that may be dense or sparse


def _memory() -> float:
    """The bytes available to this process. Unknown on Windows, which raises MemoryError instead."""
    if sys.platform == "win32":
        return math.inf
    import resource

    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return min(physical, limit) if limit > 0 else physical


def _combinations(choices: Sequence[Sequence[Any]]) -> list[tuple[Any, ...]]:
    """One item from each factor, in the order of a product's columns: the first varies fastest."""
    return [chosen[::-1] for chosen in itertools.product(*choices[::-1])]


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
