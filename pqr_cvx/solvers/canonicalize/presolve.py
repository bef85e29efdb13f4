"""From cvxpy's compiled form to rows that carry the cost. No penalty is named here.

cvxpy writes each kink and each square with a variable of its own. Folding those back into single
rows leaves a much smaller system, and avoids the cancellation of eliminating them numerically.
Afterwards a linear cost is a row too, with lo = hi, so that each summand can have its own weight.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy import sparse

from pqr_cvx.arrays import Array
from pqr_cvx.solvers.canonicalize import algebra
from pqr_cvx.solvers.problem import Rows, Terms

MAX_EDGES = 200_000  # a quadratic form with more pairs than this stays in P


def folded(terms: Terms, kept: int) -> Terms:
    """The same function of the first ``kept`` variables. The rows come as constraints."""
    spare = (np.arange(len(terms.q)) >= kept) & (terms.G.count_nonzero(axis=0) == 0)
    terms = _fold_kinks(_fold_squares(terms, spare), spare)
    terms = _costs_as_rows(_fold_rounded(terms, spare))
    uses = sum(matrix.count_nonzero(axis=0) for matrix in (terms.A, terms.G, terms.P))
    left = np.flatnonzero(~spare | (uses > 0))
    A, G, P = terms.A[:, left], terms.G[:, left], terms.P[left][:, left]
    return replace(terms, A=A, G=G, P=P, q=terms.q[left])


def _fold_squares(terms: Terms, spare: Array) -> Terms:
    """x costs p x² / 2, and one equality sets a x = b - (the rest of the row)."""
    curvature, (_, _, hi, kappa) = terms.P.diagonal(), terms.rows
    alone = spare & (terms.q == 0) & (curvature > 0) & (np.diff(terms.P.indptr) == 1)
    squares, (row,), (a,) = _foldable(terms, alone, 1, lambda rows, _: hi[rows] > 0)
    kappa = kappa.copy()
    kappa[row] = a * a / curvature[squares]
    A, P = _cleared(terms.A, squares), _cleared(terms.P, squares)
    return replace(terms, A=A, P=P, rows=terms.rows._replace(kappa=kappa))


def _fold_kinks(terms: Terms, spare: Array) -> Terms:
    """x costs c x, and two inequalities hold it above u and v, so that it is their maximum.

    That is v + pos(u - v) if v is constant, and otherwise (u + v) / 2 + |u - v| / 2.
    """
    b, _, hi, _ = terms.rows
    paired = spare & (terms.q > 0) & (np.diff(terms.P.indptr) == 0)
    kinks, rows, entries = _foldable(terms, paired, 2, lambda rows, a: (hi[rows] == 0) & (a < 0))
    terms = replace(terms, A=_cleared(terms.A, kinks))
    U, V = (sparse.diags_array(1 / a) @ terms.A[at] for at, a in zip(rows, entries, strict=True))
    (u, v), cost = b[rows] / entries, terms.q[kinks]  # x >= u - Uz and x >= v - Vz
    share = np.select([np.diff(V.indptr) == 0, np.diff(U.indptr) == 0], [0.0, 1.0], 0.5)
    kink = Rows(u - v, -share * cost, (1 - share) * cost, np.zeros(len(cost)))
    line = sparse.diags_array(share) @ U + sparse.diags_array(1 - share) @ V
    line.eliminate_zeros()
    level, sloped = share * u + (1 - share) * v, np.diff(line.indptr) > 0
    rest = algebra.with_rows(terms, np.delete(np.arange(len(b)), rows.ravel()))
    q = terms.q.copy()
    q[kinks] = 0
    return replace(
        terms,
        A=sparse.vstack([rest.A, U - V, line[sloped]], "csr"),
        rows=algebra.joined([rest.rows, kink, _linear(level[sloped], cost[sloped])]),
        q=q,
        offset=terms.offset + cost[~sloped] @ level[~sloped],
    )


def _fold_rounded(terms: Terms, spare: Array) -> Terms:
    """x takes over part of a square's residual, and pays for it in a kink of its own.

    Together they are one row, with the square's κ and the kink's box, as in Huber's function.
    """
    b, lo, hi, kappa = (line.copy() for line in terms.rows)
    is_square = (kappa > 0) & (lo == -np.inf) & (hi == np.inf)
    is_kink = (kappa == 0) & np.isfinite(hi - lo) & (np.diff(terms.A.indptr) == 1)
    unpriced = spare & (terms.q == 0) & (np.diff(terms.P.indptr) == 0)
    # The kinks were folded last, so each comes after its square.
    parts, (square, kink), (in_square, in_kink) = _foldable(
        terms, unpriced, 2, lambda rows, _: np.array([is_square[rows[0]], is_kink[rows[1]]])
    )
    ratio = in_square / in_kink
    b[square] -= ratio * b[kink]
    lo[square], hi[square] = np.sort([-lo[kink] / ratio, -hi[kink] / ratio], axis=0)
    joined = replace(terms, A=_cleared(terms.A, parts), rows=Rows(b, lo, hi, kappa))
    return algebra.with_rows(joined, np.delete(np.arange(len(b)), kink))


def _costs_as_rows(terms: Terms) -> Terms:
    """q entry by entry, and P as squares if it is diagonally dominant, as a Laplacian is:

    z'Pz = Σ_{i<j} |P_ij| (z_i ± z_j)² + Σ_i (P_ii - Σ_{j≠i} |P_ij|) z_i²
    """
    n, P, priced = len(terms.q), terms.P, np.flatnonzero(terms.q)
    eye = sparse.eye_array(n, format="csr")
    matrices = [terms.A, -eye[priced]]
    rows = [terms.rows, _linear(np.zeros(len(priced)), terms.q[priced])]
    edges, diagonal = sparse.triu(P, 1, "coo"), P.diagonal()
    excess = 2 * diagonal - abs(P).sum(axis=1)
    if edges.nnz <= MAX_EDGES and (excess >= -1e-13 * diagonal).all():
        alone = np.flatnonzero(excess > 1e-13 * diagonal)
        signs = sparse.diags_array(np.sign(edges.data))
        matrices += [eye[edges.row] + signs @ eye[edges.col], eye[alone]]
        kappa = 1 / np.r_[np.abs(edges.data), excess[alone]]
        rows.append(algebra.restrictions(np.zeros(len(kappa)), equal=True)._replace(kappa=kappa))
        P = sparse.csr_array((n, n))
    A = sparse.vstack(matrices, "csr")
    return replace(terms, A=A, rows=algebra.joined(rows), P=P, q=np.zeros(n))


def _linear(b: Array, cost: Array) -> Rows:
    return Rows(b, cost, cost, np.zeros(len(b)))


def _foldable(
    terms: Terms, candidate: Array, uses: int, suits: Callable[[Array, Array], Array]
) -> tuple[Array, Array, Array]:
    """The candidates whose rows suit and hold no other candidate, with those rows and entries."""
    A = terms.A.tocsc()
    columns = np.flatnonzero(candidate & (np.diff(A.indptr) == uses))
    at = A.indptr[columns] + np.arange(uses)[:, None]
    rows, entries = A.indices[at], A.data[at]
    shared = np.bincount(rows.ravel(), minlength=A.shape[0]) > 1
    good = (suits(rows, entries) & ~shared[rows]).all(axis=0)
    return columns[good], rows[:, good], entries[:, good]


def _cleared(matrix: sparse.csr_array, columns: Array) -> sparse.csr_array:
    matrix = matrix.copy()
    matrix.data[np.isin(matrix.indices, columns)] = 0
    matrix.eliminate_zeros()
    return matrix
