"""Operations on ``Terms`` and their sparse matrices: building, adding, and changing variables."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from pqr_cvx.arrays import Array
from pqr_cvx.solvers import cones
from pqr_cvx.solvers.canonicalize.affine import AffineMap
from pqr_cvx.solvers.problem import Cones, Rows, Terms


def constraint_rows(b: Array, equal: Any) -> Rows:
    """Rows that require b - Az = 0 where ``equal``, and b - Az ≥ 0 elsewhere."""
    hi = np.where(np.broadcast_to(equal, b.shape), np.inf, 0.0)
    return Rows(b, np.full(len(b), -np.inf), hi, np.zeros(len(b)))


def joined(parts: Sequence[Rows]) -> Rows:
    return Rows(*map(np.concatenate, zip(*parts, strict=True)))


def from_rows(A: sparse.csr_array, rows: Rows) -> Terms:
    """Terms that are rows alone."""
    n = A.shape[1]
    return Terms(
        A=A,
        rows=rows,
        P=sparse.csr_array((n, n)),
        q=np.zeros(n),
        offset=0.0,
        G=sparse.csr_array((0, n)),
        h=np.zeros(0),
        cones=cones.NONE,
    )


def zero(width: int) -> Terms:
    """No cost and no constraint, on a z of this width."""
    return from_rows(sparse.csr_array((0, width)), constraint_rows(np.zeros(0), equal=False))


def is_zero(terms: Terms) -> bool:
    """Whether the terms are ``zero``."""
    has_rows = len(terms.rows.b) or len(terms.h)
    return not (has_rows or len(terms.P.data) or terms.offset or np.count_nonzero(terms.q))


def with_rows(terms: Terms, at: Array) -> Terms:
    """The terms with only these rows of A."""
    return replace(terms, A=terms.A[at], rows=Rows(*(part[at] for part in terms.rows)))


def with_equations(terms: Terms, M: sparse.csr_array) -> Terms:
    """The terms with the constraints M z = 0."""
    rows = joined([terms.rows, constraint_rows(np.zeros(M.shape[0]), equal=True)])
    return replace(terms, A=sparse.vstack([terms.A, M], "csr"), rows=rows, cache={})


def substituted(terms: Terms, x: AffineMap) -> Terms:
    """Terms in x, restated in z, where x = M z + c."""
    M, c = x
    if is_zero(terms):
        return zero(M.shape[1])
    new = from_rows(terms.A @ M, terms.rows._replace(b=terms.rows.b - terms.A @ c))
    new = replace(new, offset=terms.offset)
    if len(terms.h):
        new = replace(new, G=terms.G @ M, h=terms.h - terms.G @ c, cones=terms.cones)
    if terms.P.nnz or terms.q.any():
        Pc = terms.P @ c
        P, q = sparse.csr_array(M.T @ terms.P @ M), M.T @ (terms.q + Pc)
        new = replace(new, P=P, q=q, offset=terms.offset + c @ (terms.q + Pc / 2))
    return new


def added(parts: Sequence[Terms]) -> Terms:
    """The sum of terms in the same variables. Their rows of A keep their order."""
    parts = [part for part in parts if not is_zero(part)] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    # All the second-order cones must come before any other.
    is_other = [np.arange(len(part.h)) >= part.cones.second_order.sum() for part in parts]
    order = np.argsort(np.concatenate(is_other), kind="stable")
    return Terms(
        A=sparse.vstack([part.A for part in parts], "csr"),
        rows=joined([part.rows for part in parts]),
        P=sum((part.P for part in parts[1:]), start=parts[0].P),
        q=np.sum([part.q for part in parts], axis=0),
        offset=sum(part.offset for part in parts),
        G=sparse.vstack([part.G for part in parts], "csr")[order],
        h=np.concatenate([part.h for part in parts])[order],
        cones=Cones(
            np.concatenate([part.cones.second_order for part in parts]),
            tuple(family for part in parts for family in part.cones.other),
        ),
    )


def with_data(matrix: sparse.csr_array, data: Array) -> sparse.csr_array:
    """Other entries in the same sparsity pattern, which the two matrices then share."""
    return sparse.csr_array((data, matrix.indices, matrix.indptr), matrix.shape)


def divided(matrix: sparse.csr_array, rows: Array, columns: Array) -> sparse.csr_array:
    """The matrix with each row and each column divided by its own number."""
    both = np.repeat(rows, np.diff(matrix.indptr)) * columns[matrix.indices]
    return with_data(matrix, matrix.data / both)


def unit_rows(A: sparse.csr_array) -> tuple[sparse.csr_array, Array]:
    """The matrix with each row divided by its largest entry, and those entries."""
    size = largest_between(A.data, A.indptr)
    return with_data(A, A.data / np.repeat(size, np.diff(A.indptr))), size


def largest_between(data: Array, ends: Array) -> Array:
    """The largest absolute value between each end and the next, or one if there is none."""
    size, filled = np.zeros(len(ends) - 1), np.diff(ends) > 0
    size[filled] = np.maximum.reduceat(np.abs(data), ends[:-1][filled])
    return np.where(size > 0, size, 1.0)
