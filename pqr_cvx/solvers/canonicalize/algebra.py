"""Operations on ``Terms``: changing their variables, adding them up, and sizing them near one."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
from scipy import sparse

from pqr_cvx.arrays import Array
from pqr_cvx.errors import PenaltyError, SolverError
from pqr_cvx.solvers import cones
from pqr_cvx.solvers.canonicalize.affine import Map
from pqr_cvx.solvers.problem import Cones, Rows, Terms

ROUNDS = 8  # the depth of nested atoms to which ``natural_sizes`` follows a size


def from_rows(A: sparse.csr_array, rows: Rows) -> Terms:
    """Terms that are rows alone."""
    n = A.shape[1]
    return Terms(
        A=A,
        rows=rows,
        P=_empty(n, n),
        q=np.zeros(n),
        offset=0.0,
        G=_empty(0, n),
        h=np.zeros(0),
        cones=cones.NONE,
    )


def nothing(width: int) -> Terms:
    return from_rows(_empty(0, width), restrictions(np.zeros(0), equal=False))


def is_nothing(terms: Terms) -> bool:
    return not (len(terms.rows.b) or len(terms.h) or terms.P.nnz or terms.offset)


@lru_cache(maxsize=8)
def _empty(height: int, width: int) -> sparse.csr_array:
    return sparse.csr_array((height, width))


def restrictions(b: Array, equal: Any) -> Rows:
    """Rows that hold b - Az at zero where ``equal``, and at zero or more elsewhere."""
    hi = np.where(np.broadcast_to(equal, b.shape), np.inf, 0.0)
    return Rows(b, np.full(len(b), -np.inf), hi, np.zeros(len(b)))


def joined(parts: Sequence[Rows]) -> Rows:
    return Rows(*map(np.concatenate, zip(*parts, strict=True)))


def with_rows(terms: Terms, at: Array) -> Terms:
    """The terms with only these rows of A."""
    return replace(terms, A=terms.A[at], rows=Rows(*(part[at] for part in terms.rows)))


def without_vacuous(terms: Terms) -> Terms:
    """The terms without the bounds that are infinite. Any other number must be finite."""
    b, lo, hi, _ = terms.rows
    if np.isinf(b).any():
        if (np.isinf(b) & np.isinf(np.where(b > 0, hi, lo))).any():
            raise SolverError("A constraint has an infinite bound that nothing can meet.")
        terms = with_rows(terms, np.flatnonzero((b != np.inf) | (hi != 0)))
    numbers = (terms.A.data, terms.rows.b, terms.P.data, terms.q, terms.G.data, terms.h)
    if not all(np.isfinite(part).all() for part in numbers):
        raise PenaltyError("The penalty or a constraint holds a NaN or an infinite number.")
    return terms


def substituted(terms: Terms, x: Map) -> Terms:
    """The same terms in z, where their old variables are x = M z + c."""
    M, c, n = x.M, x.c, x.M.shape[1]
    if is_nothing(terms):
        return nothing(n)
    A, shift, _ = x.times(terms.A)
    new = from_rows(A, terms.rows._replace(b=terms.rows.b - shift))
    new = replace(new, offset=terms.offset)
    if len(terms.h):
        new = replace(new, G=terms.G @ M, h=terms.h - terms.G @ c, cones=terms.cones)
    if terms.P.nnz:
        P, pull = sparse.csr_array(M.T @ terms.P @ M, (n, n)), terms.P @ c
        offset = terms.offset + c @ (terms.q + pull / 2)
        new = replace(new, P=P, q=M.T @ (terms.q + pull), offset=offset)
    return new


def widened(terms: Terms, shared: int, gap: int, width: int) -> Terms:
    """The terms in a longer z, in which all but their first ``shared`` variables move up by gap."""
    if len(terms.q) == width:
        return terms
    place = np.arange(len(terms.q))
    place[shared:] += gap
    M = sparse.csr_array(
        (np.ones(len(place)), place, np.arange(len(place) + 1)), (len(place), width)
    )
    return substituted(terms, Map(M, np.zeros(len(place))))


def added(parts: Sequence[Terms]) -> Terms:
    """The sum of terms in the same variables. Their rows of A keep their order."""
    parts = [part for part in parts if not is_nothing(part)] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    G = sparse.vstack([part.G for part in parts], "csr")
    is_other = [np.arange(len(part.h)) >= part.cones.second_order.sum() for part in parts]
    order = np.argsort(np.concatenate(is_other), kind="stable")
    return Terms(
        A=sparse.vstack([part.A for part in parts], "csr"),
        rows=joined([part.rows for part in parts]),
        P=sum((part.P for part in parts[1:]), start=parts[0].P),
        q=np.sum([part.q for part in parts], axis=0),
        offset=sum(part.offset for part in parts),
        G=G[order],
        h=np.concatenate([part.h for part in parts])[order],
        cones=Cones(
            np.concatenate([part.cones.second_order for part in parts]),
            tuple(family for part in parts for family in part.cones.other),
        ),
    )


def natural_sizes(terms: Terms, known: Array, fallback: Array) -> Array:
    """Every variable's size, given those of the first: each is as large as the rows that it is in.

    A bound on the size of one slope is as small as that slope, whatever the other slopes' units.
    """
    sizes = np.concatenate([known, np.zeros(len(fallback))])
    if not len(fallback):
        return sizes
    lengths = cones.sizes(terms.cones)
    groups = np.r_[np.arange(len(terms.rows.b)), len(terms.rows.b) + _owners(lengths)]
    constants = np.r_[np.zeros(len(terms.rows.b)), np.abs(terms.h)]
    entries = sparse.vstack([terms.A, terms.G], "csr")
    group, column = groups[_owners(np.diff(entries.indptr))], entries.indices
    magnitude = np.abs(entries.data)
    for _ in range(ROUNDS):
        of_group = np.zeros(len(groups))
        np.maximum.at(of_group, groups, constants)
        np.maximum.at(of_group, group, magnitude * sizes[column])
        unknown = (sizes[column] == 0) & (magnitude > 0) & (of_group[group] > 0)
        if not unknown.any():
            break
        np.maximum.at(sizes, column[unknown], of_group[group[unknown]] / magnitude[unknown])
    return np.where(sizes > 0, sizes, np.concatenate([known, fallback]))


def normalised(terms: Terms, sizes: Array) -> Terms:
    """The terms in the variables x / sizes, with a largest entry of one in each row and cone."""
    if is_nothing(terms):
        return terms
    for matrix in (terms.A, terms.G, terms.P):
        matrix.sum_duplicates()  # or scipy might later sort, in place, a pattern that two share
    A, size = unit_rows(with_data(terms.A, terms.A.data * sizes[terms.A.indices]))
    b, lo, hi, kappa = terms.rows
    terms = replace(terms, A=A, rows=Rows(b / size, lo * size, hi * size, kappa / size**2))
    if len(terms.h):
        G, lengths = terms.G, cones.sizes(terms.cones)
        ends = G.indptr[np.r_[0, np.cumsum(lengths)]]
        size = np.repeat(_largest(G.data * sizes[G.indices], ends), lengths)
        terms = replace(terms, G=divided(G, size, 1 / sizes), h=terms.h / size)
    if terms.P.nnz:
        terms = replace(terms, P=divided(terms.P, 1 / sizes, 1 / sizes), q=terms.q * sizes)
    return terms


def divided(matrix: sparse.csr_array, rows: Array, columns: Array) -> sparse.csr_array:
    """The matrix with each row and each column divided by its own number."""
    both = np.repeat(rows, np.diff(matrix.indptr)) * columns[matrix.indices]
    return with_data(matrix, matrix.data / both)


def unit_rows(A: sparse.csr_array) -> tuple[sparse.csr_array, Array]:
    """The matrix with each row divided by its largest entry, and those entries."""
    size = _largest(A.data, A.indptr)
    return with_data(A, A.data / np.repeat(size, np.diff(A.indptr))), size


def with_data(matrix: sparse.csr_array, data: Array) -> sparse.csr_array:
    """Other entries in the same pattern, without the cost of scipy's checks."""
    other = object.__new__(type(matrix))
    vars(other).update(vars(matrix), data=data)
    return other


def _largest(data: Array, ends: Array) -> Array:
    """The largest absolute value between each end and the next, or one if there is none."""
    size, filled = np.zeros(len(ends) - 1), np.diff(ends) > 0
    size[filled] = np.maximum.reduceat(np.abs(data), ends[:-1][filled])
    return np.where(size > 0, size, 1.0)


def _owners(lengths: Array) -> Array:
    return np.repeat(np.arange(len(lengths)), lengths)
