"""Products of coded factors become a design: dense, or sparse if it is wide and mostly dummies."""

import itertools
import math
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from pqr_cvx.arrays import Array, Indicators
from pqr_cvx.data.scaling import sums_of_squares  # noqa: F401  # SHIM
from pqr_cvx.errors import DataError

DENSE_COLUMNS = 100  # columns up to which a design is dense,
DENSE_ENTRIES = 100_000_000  # unless it has more entries than this
SPARSE_SHARE = 0.2  # the share of nonzero entries under which a wider one is sparse
MAX_DUMMIES = 10_000
COPIES = 3  # of the design in a fit: in the user's units, scaled, and the solver's own


@dataclass(frozen=True, eq=False)
class FactorColumns:
    """One factor's columns, not yet laid out by row: row i holds row ``at[i]`` of the table.

    For numbers the table is a list of columns. For categories it is their sparse contrasts.
    """

    names: Sequence[str]
    table: Any
    at: Array | None = None  # None if the table's rows are the design's

    @property
    def dummies(self) -> bool:
        return not isinstance(self.table, list)

    @property
    def entries(self) -> float:
        """About how many of a row's values can be nonzero."""
        return self.table.nnz / self.table.shape[0] if self.dummies else len(self.names)

    def columns(self) -> Sequence[Array]:
        return self.table.T.toarray() if self.dummies else self.table

    def rows(self, values: Array, out: Array | None = None) -> Array:
        """One of its columns, by row."""
        if self.at is not None:
            return values.take(self.at, out=out, mode="clip")
        if out is not None:
            out[:] = values
        return values

    def tocsr(self) -> sparse.csr_array:
        if self.dummies:
            return self.table[self.at]
        return sparse.csr_array(np.column_stack([self.rows(values) for values in self.table]))


Product = Sequence[FactorColumns]  # its columns are all products of theirs, the first fastest


def combinations(choices: Sequence[Sequence[Any]]) -> list[tuple[Any, ...]]:
    """One item from each factor, in the order of a product's columns."""
    return [chosen[::-1] for chosen in itertools.product(*choices[::-1])]


def width(product: Product) -> int:
    return math.prod(len(part.names) for part in product)


def is_sparse(products: Sequence[Product], size: int, terms: Sequence[str]) -> bool:
    """Whether to hold the design as a sparse matrix. One too large for either form is refused."""
    widths = [width(product) for product in products]
    dummies = {j: widths[j] for j, parts in enumerate(products) if any(p.dummies for p in parts)}
    if sum(dummies.values()) > MAX_DUMMIES:
        widest = max(dummies, key=dummies.__getitem__)
        raise DataError(
            f"{terms[widest]} makes {widths[widest]:,} columns, and a design may have "
            f"{MAX_DUMMIES:,} dummies in all. Pass individuals as entity=, and put other effects "
            'after a bar, as in "y ~ x | firm + state:year".'
        )
    p = sum(widths)
    entries = sum(math.prod(part.entries for part in product) for product in products)
    chosen = (p > DENSE_COLUMNS or size * p > DENSE_ENTRIES) and entries < SPARSE_SHARE * p
    _refuse_huge(size, p, row_bytes=12 * entries if chosen else 8 * p)
    return chosen


def _refuse_huge(size: int, p: int, row_bytes: float) -> None:
    needed = COPIES * size * row_bytes
    if needed > 1e8 and needed > _memory():
        raise DataError(
            f"A design of {size:,} rows and {p:,} columns needs about {needed / 1e9:,.1f} GB to "
            f"fit, and there are {_memory() / 1e9:,.1f}. Use fewer rows or columns, or put effects "
            'after a bar, as in "y ~ x | firm".'
        )


def _memory() -> float:
    """The bytes that this process can have. Windows does not say, but fails cleanly."""
    if sys.platform == "win32":
        return math.inf
    import resource

    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    cap = resource.getrlimit(resource.RLIMIT_AS)[0]
    return min(physical, cap) if cap > 0 else physical


def stacked(columns: Sequence[Array | None], rows: Array) -> Array:
    """These rows of these columns, with ones in place of None."""
    _refuse_huge(len(rows), len(columns), row_bytes=8 * len(columns))
    X = np.empty((len(rows), len(columns)), order="F")
    for values, out in zip(columns, X.T, strict=True):
        if values is None:
            out.fill(1.0)
        else:
            values.take(rows, out=out, mode="clip")  # "raise" would buffer the output
    return X


def dense(products: Sequence[Product], size: int) -> Array:
    X = np.empty((size, sum(map(width, products))), order="F")
    targets = iter(X.T)
    for product in products:
        for columns in combinations([part.columns() for part in product]):
            out = next(targets)
            if not product:
                out[:] = 1.0
                continue
            product[0].rows(columns[0], out)
            for part, values in zip(product[1:], columns[1:], strict=True):
                out *= part.rows(values)
    return X


def csr(products: Sequence[Product], size: int) -> sparse.csr_array:
    blocks = []
    for product in filter(width, [list(parts) for parts in products]):
        block = product[0].tocsr() if product else sparse.csr_array(np.ones((size, 1)))
        for part in product[1:]:
            block = _row_products(block, part.tocsr())
        blocks.append(block)
    return beside(blocks)


def _row_products(A: sparse.csr_array, B: sparse.csr_array) -> sparse.csr_array:
    """Row by row, every entry of A times every entry of B. A's columns vary fastest."""
    copies = A[np.repeat(np.arange(B.shape[0]), np.diff(B.indptr))]  # a row for each entry of B
    counts = np.diff(copies.indptr)
    data = copies.data * np.repeat(B.data, counts)
    indices = copies.indices + np.repeat(B.indices, counts) * A.shape[1]
    shape = (A.shape[0], A.shape[1] * B.shape[1])
    return sparse.csr_array((data, indices, copies.indptr[B.indptr]), shape)


def beside(blocks: Sequence[Any]) -> Any:
    """Matrices side by side, stored like the first."""
    if len(blocks) == 1:
        return blocks[0]
    if sparse.issparse(blocks[0]):
        return sparse.csr_array(sparse.hstack([sparse.csr_array(b) for b in blocks], format="csr"))
    return np.vstack([b.T.toarray() if sparse.issparse(b) else b.T for b in blocks]).T


def spread(X: Any, rows: Array, size: int) -> Any:
    """The rows of X at these increasing positions among ``size`` rows of zeros."""
    count = len(rows)
    if count == size:
        return X
    if isinstance(X, np.ndarray):
        whole = np.zeros((size, X.shape[1]), order="F")
        whole[rows] = X
        return whole
    placed = sparse.csr_array((np.ones(count), (rows, np.arange(count))), (size, count))
    return placed @ X


def means(X: Any, groups: Array, weights: Array) -> Any:
    """Each group's weighted mean of the rows of X, stored like X."""
    totals = np.bincount(groups, weights)
    shares = Indicators(groups, len(totals), weights / totals[groups])
    return shares.sums(X) if isinstance(X, np.ndarray) else shares.tocsr().T.tocsr() @ X


def undefined(X: Any) -> Array:
    """How many rows of each column are infinite or NaN."""
    if sparse.issparse(X):
        return np.bincount(X.indices[~np.isfinite(X.data)], minlength=X.shape[1])
    return (~np.isfinite(X)).sum(axis=0)


def nothing(columns: int, as_sparse: bool) -> Any:
    """A design with no rows."""
    return sparse.csr_array((0, columns)) if as_sparse else np.zeros((0, columns))
