"""Epigraph presolve: eliminating the auxiliary variables of cvxpy's cone program.

cvxpy states each kink and each square through an auxiliary variable, as in |u| = min of t such that
-t ≤ u ≤ t (Grant and Boyd 2008, "Graph implementations for nonsmooth convex programs"). The solvers
take a kink or a square as a single row, so our rules here undo that. It leaves a much smaller
system, and avoids the cancellation of eliminating those variables numerically.

The rules look only at the matrices, so they serve any penalty. Below, x is an auxiliary variable.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy import sparse

from pqr_cvx.arrays import Array
from pqr_cvx.solvers.canonicalize import algebra
from pqr_cvx.solvers.problem import Rows, Terms

MAX_EDGES = 200_000  # a quadratic form with more pairs than this stays in P
DOMINANT = 1e-13  # the rounding error in a row sum of P, relative to its diagonal entry


def without_epigraphs(terms: Terms, n_original: int) -> Terms:
    """The same function of the first variables, from a cone program whose rows are constraints."""
    auxiliary = (np.arange(len(terms.q)) >= n_original) & (terms.G.count_nonzero(axis=0) == 0)
    terms = _eliminate_squares(terms, auxiliary)
    terms = _eliminate_kinks(terms, auxiliary)
    terms = _eliminate_huber(terms, auxiliary)
    terms = _costs_as_rows(terms)
    uses = sum(matrix.count_nonzero(axis=0) for matrix in (terms.A, terms.G, terms.P))
    remaining = np.flatnonzero(~auxiliary | (uses > 0))
    A, G, P = terms.A[:, remaining], terms.G[:, remaining], terms.P[remaining][:, remaining]
    return replace(terms, A=A, G=G, P=P, q=terms.q[remaining])


def _eliminate_squares(terms: Terms, auxiliary: Array) -> Terms:
    """x costs p x² / 2, and one equality sets a x = b - (the rest of the row).

    Without x, that row is a square with κ = a² / p.
    """
    curvature, (_, _, hi, kappa) = terms.P.diagonal(), terms.rows
    alone = auxiliary & (terms.q == 0) & (curvature > 0) & (np.diff(terms.P.indptr) == 1)
    squares, (row,), (a,) = _eliminable(terms, alone, 1, lambda rows, _: hi[rows] > 0)
    kappa = kappa.copy()
    kappa[row] = a * a / curvature[squares]
    A, P = _with_zero_columns(terms.A, squares), _with_zero_columns(terms.P, squares)
    return replace(terms, A=A, P=P, rows=terms.rows._replace(kappa=kappa))


def _eliminate_kinks(terms: Terms, auxiliary: Array) -> Terms:
    """x costs c x, and two inequalities bound it below by u and v, so that it is their maximum.

    That is v + pos(u - v) if v is constant, and otherwise (u + v) / 2 + |u - v| / 2.
    """
    b, _, hi, _ = terms.rows
    paired = auxiliary & (terms.q > 0) & (np.diff(terms.P.indptr) == 0)
    kinks, rows, entries = _eliminable(terms, paired, 2, lambda rows, a: (hi[rows] == 0) & (a < 0))
    terms = replace(terms, A=_with_zero_columns(terms.A, kinks))
    U, V = (sparse.diags_array(1 / a) @ terms.A[at] for at, a in zip(rows, entries, strict=True))
    (u, v), cost = b[rows] / entries, terms.q[kinks]  # x >= u - Uz and x >= v - Vz
    # max(u, v) = mix u + (1 - mix) v, which is linear, plus a kink in u - v.
    mix = np.select([np.diff(V.indptr) == 0, np.diff(U.indptr) == 0], [0.0, 1.0], 0.5)
    kink = Rows(u - v, -mix * cost, (1 - mix) * cost, np.zeros(len(cost)))
    line = sparse.diags_array(mix) @ U + sparse.diags_array(1 - mix) @ V
    line.eliminate_zeros()
    level, sloped = mix * u + (1 - mix) * v, np.diff(line.indptr) > 0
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


def _eliminate_huber(terms: Terms, auxiliary: Array) -> Terms:
    """x occurs only in one square and one kink, as in Huber's min over x of (u - x)² + 2M|x|.

    That infimal convolution is one row, with the square's κ and the kink's bounds.
    """
    b, lo, hi, kappa = (line.copy() for line in terms.rows)
    is_square = (kappa > 0) & (lo == -np.inf) & (hi == np.inf)
    is_kink = (kappa == 0) & np.isfinite(hi - lo) & (np.diff(terms.A.indptr) == 1)
    costless = auxiliary & (terms.q == 0) & (np.diff(terms.P.indptr) == 0)
    # The kinks were eliminated last, so each comes after its square.
    parts, (square, kink), (in_square, in_kink) = _eliminable(
        terms, costless, 2, lambda rows, _: np.array([is_square[rows[0]], is_kink[rows[1]]])
    )
    ratio = in_square / in_kink
    b[square] -= ratio * b[kink]
    lo[square], hi[square] = np.sort([-lo[kink] / ratio, -hi[kink] / ratio], axis=0)
    joined = replace(terms, A=_with_zero_columns(terms.A, parts), rows=Rows(b, lo, hi, kappa))
    return algebra.with_rows(joined, np.delete(np.arange(len(b)), kink))


def _costs_as_rows(terms: Terms) -> Terms:
    """q and P as rows, so that each summand can have its own weight in a bootstrap draw.

    Each entry of q becomes a linear row, with lo = hi. P becomes squares if it is diagonally
    dominant, as a graph's Laplacian is:

    z'Pz = Σ_{i<j} |P_ij| (z_i ± z_j)² + Σ_i (P_ii - Σ_{j≠i} |P_ij|) z_i²
    """
    n, P, has_cost = len(terms.q), terms.P, np.flatnonzero(terms.q)
    eye = sparse.eye_array(n, format="csr")
    matrices = [terms.A, -eye[has_cost]]
    rows = [terms.rows, _linear(np.zeros(len(has_cost)), terms.q[has_cost])]
    edges, diagonal = sparse.triu(P, 1, "coo"), P.diagonal()
    excess = 2 * diagonal - abs(P).sum(axis=1)
    if edges.nnz <= MAX_EDGES and (excess >= -DOMINANT * diagonal).all():
        alone = np.flatnonzero(excess > DOMINANT * diagonal)
        signs = sparse.diags_array(np.sign(edges.data))
        matrices += [eye[edges.row] + signs @ eye[edges.col], eye[alone]]
        kappa = 1 / np.r_[np.abs(edges.data), excess[alone]]
        rows.append(_squares(kappa))
        P = sparse.csr_array((n, n))
    A = sparse.vstack(matrices, "csr")
    return replace(terms, A=A, rows=algebra.joined(rows), P=P, q=np.zeros(n))


def _squares(kappa: Array) -> Rows:
    unbounded = np.full(len(kappa), np.inf)
    return Rows(np.zeros(len(kappa)), -unbounded, unbounded, kappa)


def _linear(b: Array, cost: Array) -> Rows:
    return Rows(b, cost, cost, np.zeros(len(b)))


def _eliminable(
    terms: Terms, candidate: Array, uses: int, suits: Callable[[Array, Array], Array]
) -> tuple[Array, Array, Array]:
    """The candidates that occur in exactly ``uses`` rows, which suit and have no other candidate.

    It returns their columns, and their rows and entries as arrays of ``uses`` by candidates.
    """
    A = terms.A.tocsc()
    columns = np.flatnonzero(candidate & (np.diff(A.indptr) == uses))
    at = A.indptr[columns] + np.arange(uses)[:, None]
    rows, entries = A.indices[at], A.data[at]
    shared = np.bincount(rows.ravel(), minlength=A.shape[0]) > 1
    good = (suits(rows, entries) & ~shared[rows]).all(axis=0)
    return columns[good], rows[:, good], entries[:, good]


def _with_zero_columns(matrix: sparse.csr_array, columns: Array) -> sparse.csr_array:
    matrix = matrix.copy()
    matrix.data[np.isin(matrix.indices, columns)] = 0
    matrix.eliminate_zeros()
    return matrix
