"""From cvxpy's compiled penalty to the interior-point method's rows. No penalty is named here.

cvxpy writes each kink and each square with a variable of its own. Folding those back into single
rows leaves a much smaller system, and avoids the cancellation of eliminating them numerically.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee

from pqr_cvx.arrays import Array
from pqr_cvx.solvers.conic import Conic

LONG = 32  # a row or column with this many more entries than is usual would fill the skyline


@dataclass(frozen=True, eq=False)
class Presolved:
    """z'Pz / 2 + q'z + offset + Σ f(b - Az), with z in the order of the Newton system."""

    A: tuple[Array, Array, Array]  # CSR, each row scaled to a largest entry of one
    b: Array
    lo: Array
    hi: Array
    kappa: Array
    P: tuple[Array, Array, Array]  # the lower triangle, by coordinates
    q: Array
    offset: float
    place: Array  # where each effect, then each coefficient, sits in z
    lifted: Array
    first: Array
    base: Array


def presolve(c: Conic, effects: int, coefficients: int) -> Presolved:
    A, b, P, q, offset = c.A.tocsr(), c.b, c.P, c.q.copy(), c.offset
    own = np.arange(len(q)) >= effects + coefficients
    uses, curvature = np.diff(c.A.indptr), P.diagonal()
    lo = np.full(len(b), -np.inf)
    hi = np.where(np.arange(len(b)) < c.dims.zero, np.inf, 0.0)
    kappa = np.zeros(len(b))

    # A square: x costs p x² / 2, and one equality sets a x = b - (the rest of the row).
    alone = own & (uses == 1) & (q == 0) & (curvature > 0) & (np.diff(P.indptr) == 1)
    squares, (row,), (a,) = _foldable(c, alone, 1, lambda rows, _: rows < c.dims.zero)
    kappa[row] = a * a / curvature[squares]

    # A kink: x costs q x, and two inequalities hold it above two affine functions, so that it
    # equals their maximum: their mean plus half their absolute difference.
    paired = own & (uses == 2) & (q > 0) & (np.diff(P.indptr) == 0)
    kinks, (one, two), (a1, a2) = _foldable(c, paired, 2, lambda r, a: (r >= c.dims.zero) & (a < 0))
    A1, A2 = sparse.diags_array(-1 / a1) @ A[one], sparse.diags_array(-1 / a2) @ A[two]
    b1, b2, half = -b[one] / a1, -b[two] / a2, q[kinks] / 2
    q += (A1 + A2).T @ half
    offset -= half @ (b1 + b2)

    rest = np.delete(np.arange(len(b)), np.r_[one, two])
    left = np.delete(np.arange(len(q)), np.r_[squares, kinks])
    A = sparse.vstack([A[rest], A1 - A2], format="csr")[:, left]
    A.eliminate_zeros()
    b, kappa = np.r_[b[rest], b1 - b2], np.r_[kappa[rest], np.zeros(len(half))]
    lo, hi = np.r_[lo[rest], -half], np.r_[hi[rest], half]

    size = np.zeros(len(b))
    np.maximum.at(size, np.repeat(np.arange(len(b)), np.diff(A.indptr)), np.abs(A.data))
    size[size == 0] = 1
    A, P = sparse.diags_array(1 / size) @ A, P[left][:, left]
    place, lifted, first = _order(A, P, effects, coefficients)
    placed_q = np.zeros(len(first) + coefficients)
    placed_q[place] = q[left]
    A = sparse.csr_array((A.data, place[A.indices], A.indptr), (len(b), len(placed_q)))
    A.sort_indices()
    P = P.tocoo()
    lower = place[P.row] >= place[P.col]
    return Presolved(
        (A.indptr.astype(np.int64), A.indices.astype(np.int64), A.data),
        b / size,
        lo * size,
        hi * size,
        kappa / size**2,
        (place[P.row[lower]], place[P.col[lower]], P.data[lower].astype(float)),
        placed_q,
        offset,
        place[: effects + coefficients],
        lifted,
        first,
        base=np.cumsum(np.arange(len(first)) - first + 1) - np.arange(len(first)) - 1,
    )


def _foldable(
    c: Conic, candidate: Array, uses: int, suits: Callable[[Array, Array], Array]
) -> tuple[Array, Array, Array]:
    """The candidates whose rows suit and hold no other candidate, with those rows and entries."""
    columns = np.flatnonzero(candidate)
    at = c.A.indptr[columns] + np.arange(uses)[:, None]
    rows, entries = c.A.indices[at], c.A.data[at]
    shared = np.bincount(rows.ravel(), minlength=len(c.b)) > 1
    good = (suits(rows, entries) & ~shared[rows]).all(axis=0)
    return columns[good], rows[:, good], entries[:, good]


def _order(
    A: sparse.csr_array, P: sparse.csc_array, effects: int, coefficients: int
) -> tuple[Array, Array, Array]:
    """Order the head for a low skyline: each variable's place, the lifted rows, and the skyline.

    A few long rows, such as a sum over all effects, would make the head dense. Each is lifted to
    an unknown of its own instead. Those, and variables linked to many others, come last.
    """
    tail = effects + np.arange(coefficients)
    head = np.delete(np.arange(A.shape[1]), tail)
    pattern = (A[:, head] != 0).astype(float)
    long = np.diff(pattern.indptr) > LONG
    long &= 4 * long.sum() < len(head)
    short = pattern[~long]
    graph = (short.T @ short + abs(P[head][:, head]) + sparse.eye_array(len(head))).tocsr()
    degree = np.diff(graph.indptr)
    hub = degree > LONG + 10 * np.median(degree) if len(head) else np.zeros(0, bool)
    order = np.flatnonzero(~hub)
    if graph.nnz > len(head):
        order = order[reverse_cuthill_mckee(graph[order][:, order], symmetric_mode=True)]
    place = np.empty(A.shape[1], np.int64)
    place[head[np.r_[order, np.flatnonzero(hub)]]] = np.arange(len(head))
    place[tail] = len(head) + long.sum() + np.arange(coefficients)
    first = np.zeros(len(head) + long.sum(), np.int64)
    first[place[head]] = np.minimum.reduceat(place[head][graph.indices], graph.indptr[:-1])
    return place, np.where(long, len(head) + np.cumsum(long) - 1, -1), first


def without_penalty(coefficients: int) -> Presolved:
    """The terms of a pooled fit with no penalty: none."""
    f, i = np.zeros(0), np.zeros(0, np.int64)
    A, q, place = (np.zeros(1, np.int64), i, f), np.zeros(coefficients), np.arange(coefficients)
    return Presolved(A, f, f, f, f, (i, i, f), q, 0.0, place, i, i, i)
