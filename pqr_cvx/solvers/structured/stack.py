"""A problem as one stack of rows: the loss's, the penalty's, and the cones'.

minimise  z'Pz / 2 + q'z + offset + Σ_j f_j(b_j - a_j'z),   with h - G z in the cones
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from pqr_cvx.arrays import Array, ranges
from pqr_cvx.solvers.problem import Problem, Terms
from pqr_cvx.solvers.structured import matrix
from pqr_cvx.solvers.structured.design import Design
from pqr_cvx.solvers.structured.matrix import Matrix
from pqr_cvx.solvers.structured.rows import HI, KAPPA, LO, B


class Pattern(NamedTuple):
    """Where the penalty's entries are. Its rows are A's, G's, and two more for each cone."""

    indptr: Array
    indices: Array
    bounds: Array  # each cone's first row of G, and then the end
    cells: Array  # where each of G's entries adds to the extra rows, counted from their first
    P_row: Array
    P_column: Array
    width: int  # the number of unknowns


class Stack(NamedTuple):
    A: Matrix
    rows: Array  # b, lo, hi and κ, for the rows before the cones'
    lifts: Array  # by row after the loss's: the unknown that stands for it if it is long, or -1
    cones: tuple[Array, Array, Array]  # h, and the pattern's bounds and cells
    P: tuple[Array, Array, Array]  # by coordinates
    q: Array
    offset: float
    mass: float  # the loss's total weight, and so the size of an objective without outliers

    @property
    def height(self) -> int:
        return self.losses + len(self.lifts)

    @property
    def losses(self) -> int:
        """The number of the loss's rows."""
        lo, hi, row = self.A.spans[-1].tolist()
        return row + hi - lo

    def residuals(self, z: Array) -> Array:
        out = np.empty(self.height)
        matrix.multiply(self.A, z, out)
        out = out[: self.rows.shape[1]]
        return np.subtract(self.rows[B], out, out=out)

    def keeping(self, keep: Array, duals: Array | None = None) -> "Stack":
        """Some of the rows. The others become linear terms, with these duals or else none.

        The duals are zero on the kept rows.
        """
        A, kept, losses = self.A, np.flatnonzero(keep), self.losses
        q, offset = self.q, self.offset
        if duals is not None:
            pull = np.zeros(len(q))
            matrix.add_transposed(A, np.append(duals, np.zeros(self.height - len(keep))), pull)
            q = q - pull
            offset += duals @ (self.rows[B] - self.rows[KAPPA] * duals / 2)
        split = kept.searchsorted(losses)
        if split < losses:
            A = _keeping_losses(A, kept[:split])
        others = np.append(kept[split:], np.arange(len(keep), self.height)) - losses
        if len(others) < len(self.lifts):
            lengths = np.diff(A.indptr)[others]
            entries = ranges(A.indptr[others], lengths)
            indptr = np.append(0, np.cumsum(lengths))
            A = A._replace(indptr=indptr, indices=A.indices[entries], data=A.data[entries])
        rows = self.rows.take(kept, axis=1)
        return self._replace(A=A, rows=rows, lifts=self.lifts[others], q=q, offset=offset)


def _keeping_losses(A: Matrix, kept: Array) -> Matrix:
    """The matrix with some of the loss's rows, each group on observations of its own."""
    shifts = A.spans[:, 2] - A.spans[:, 0]
    edges = kept.searchsorted(A.spans[:, [0, 1, 0]] + shifts[:, None])
    observations = kept - np.repeat(shifts, edges[:, 1] - edges[:, 0])
    return A._replace(
        spans=np.ascontiguousarray(edges),
        X=A.X.take(observations, axis=1),
        starts=kept.searchsorted(A.starts + shifts[:, None]),
        codes=A.codes.take(observations, axis=1),
        values=A.values.take(observations, axis=1),
    )


def pattern(terms: Terms) -> Pattern:
    if "pattern" not in terms.memo:
        bounds = np.append(0, np.cumsum(terms.cones.second_order)).astype(np.int64)
        count, G, width = len(bounds) - 1, terms.G, len(terms.q)
        cone = np.repeat(np.arange(count), np.diff(G.indptr[bounds]))
        union, cells = np.unique(cone * width + G.indices, return_inverse=True)
        sizes = np.bincount(union // width, minlength=count)
        firsts, doubled = np.cumsum(sizes) - sizes, np.repeat(sizes, 2)
        extra = (union % width)[ranges(np.repeat(firsts, 2), doubled)]
        lengths = np.concatenate([[0], np.diff(terms.A.indptr), np.diff(G.indptr), doubled])
        terms.memo["pattern"] = Pattern(
            indptr=np.cumsum(lengths, dtype=np.int64),
            indices=np.concatenate([terms.A.indices, G.indices, extra], dtype=np.int64),
            bounds=bounds,
            cells=cells + firsts[cone],
            P_row=np.repeat(np.arange(width), np.diff(terms.P.indptr)),
            P_column=terms.P.indices.astype(np.int64),
            width=width,
        )
    return terms.memo["pattern"]


def build(problem: Problem, design: Design, y: Array, weights: Array, lifts: Array) -> Stack:
    """The stack for these observations, whose weights are positive."""
    terms, pieces, N = problem.terms, problem.pieces, len(y)
    where, groups = pattern(terms), pieces.lo.size
    rows = np.empty((4, groups * N + len(terms.rows.b)))
    rows[:, groups * N :] = terms.rows
    loss = rows[:, : groups * N].reshape(4, -1, pieces.lo.shape[1], N)
    np.subtract(y, pieces.knot[..., None], out=loss[B])
    np.multiply(weights, pieces.lo[..., None], out=loss[LO])
    np.multiply(weights, pieces.hi[..., None], out=loss[HI])
    np.divide(pieces.kappa[..., None], weights, out=loss[KAPPA])
    data = np.zeros(len(where.indices))
    own, conic = len(terms.A.data), len(terms.G.data)
    data[:own], data[own : own + conic] = terms.A.data, terms.G.data
    A = Matrix(
        spans=np.array([(0, N, group * N) for group in range(groups)]),
        X=design.X,
        dense=design.dense,
        starts=design.starts[None].repeat(groups, axis=0),
        effects=design.effects,
        codes=design.codes,
        values=design.values,
        offsets=design.offsets,
        indptr=where.indptr,
        indices=where.indices,
        data=data,
    )
    cones, P = (terms.h, where.bounds, where.cells), (where.P_row, where.P_column, terms.P.data)
    return Stack(A, rows, lifts, cones, P, terms.q, offset=0.0, mass=float(weights.sum()))


def penalty_rows(indptr: Array, indices: Array, data: Array, width: int) -> sparse.csr_array:
    return sparse.csr_array((data, indices, indptr), (len(indptr) - 1, width))
