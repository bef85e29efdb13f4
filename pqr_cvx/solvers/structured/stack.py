"""A problem as one stack of rows: the loss's, the penalty's, and the cones'.

minimise  z'Pz / 2 + q'z + offset + Σ_j f_j(b_j - a_j'z),   with h - G z in the cones
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from pqr_cvx.arrays import Array, ranges
from pqr_cvx.solvers.problem import Problem, Rows, Terms
from pqr_cvx.solvers.structured import limits, matrix
from pqr_cvx.solvers.structured.design import SplitDesign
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
    losses: int  # how many of them are the loss's
    lifts: Array  # by row after the loss's: the unknown that stands for it if it is long, or -1
    cones: tuple[Array, Array, Array]  # h, and the pattern's bounds and cells
    P: tuple[Array, Array, Array]  # by coordinates
    q: Array
    offset: float  # roughly: it only sets the scale of the gap to stop at
    mass: float  # the loss's total weight, and so the size of an objective without outliers
    share: float = 1.0  # of the problem's rows that it keeps, and so of the gap at any μ

    @property
    def height(self) -> int:
        return self.losses + len(self.lifts)

    def times(self, z: Array) -> Array:
        """A z."""
        out = np.empty(self.height)
        matrix.multiply(self.A, z, out)
        return out

    def keeping(self, keep: Array, kept: Array, duals: Array) -> "Stack":
        """Some rows, by mask and by number. The others have these duals, and become linear."""
        pull = np.zeros(len(self.q))
        matrix.add_transposed(self.A, duals, pull)
        losses = int(kept.searchsorted(self.losses))
        A, lifts = _keeping_losses(self.A, kept[:losses]), self.lifts
        if len(kept) - losses < len(keep) - self.losses:
            A, lifts = _keeping_penalty(A, lifts, keep[self.losses :])
        return self._replace(
            A=A,
            losses=losses,
            share=max(len(kept) / len(keep), 0.02),
            lifts=lifts,
            rows=self.rows.take(kept, axis=1),
            q=self.q - pull,
            offset=float(duals[: len(keep)] @ self.rows[B]),
        )


def _keeping_losses(A: Matrix, kept: Array) -> Matrix:
    """The matrix with some of the loss's rows, each group on observations of its own.

    A's groups share their observations. Loops over a row or two are slow, so any effects become a
    layer.
    """
    shifts = A.spans[:, 2] - A.spans[:, 0]
    spans = kept.searchsorted(A.spans.take([0, 1, 0], axis=1) + shifts[:, None])
    observations = kept - shifts.repeat(spans[:, 1] - spans[:, 0])
    X, codes, values = (part.take(observations, axis=1) for part in (A.X, A.codes, A.values))
    A = A._replace(spans=spans, X=X, codes=codes, values=values)
    if not A.effects.size:
        return A
    own = (A.effects[0] - A.effects[0, 0]).repeat(A.starts[0, 1:] - A.starts[0, :-1])
    return A._replace(
        starts=A.starts[:, :1].copy(),
        effects=np.empty((len(spans), 0), np.int64),
        codes=np.concatenate([own[None, observations], codes]),
        values=np.concatenate([np.ones((1, len(kept))), values]),
        offsets=np.concatenate([A.effects[:, :1], A.offsets], axis=1),
    )


def _keeping_penalty(A: Matrix, lifts: Array, keep: Array) -> tuple[Matrix, Array]:
    """The matrix and the lifts with some of the penalty's rows, and all of the cones'."""
    kept, lengths = np.ones(len(lifts), bool), A.indptr[1:] - A.indptr[:-1]
    kept[: len(keep)] = keep
    (entries,) = kept.repeat(lengths).nonzero()
    indptr = np.concatenate([A.indptr[:1], lengths[kept].cumsum()])
    return A._replace(indptr=indptr, indices=A.indices[entries], data=A.data[entries]), lifts[kept]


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


def live(rows: Rows) -> Array:
    """Which rows have a dual that can vary. The others are constant or linear."""
    return (rows.lo < rows.hi) & (rows.kappa < np.inf)


def build(problem: Problem, design: SplitDesign, y: Array, weights: Array, lifts: Array) -> Stack:
    """The stack for these observations, whose weights are positive."""
    terms, pieces, N = problem.terms, problem.pieces, len(y)
    where, groups = pattern(terms), pieces.lo.size
    limits.refuse_rows(groups * N)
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
    penalty, q = np.array(terms.rows), terms.q
    if not (used := live(terms.rows)).all():
        if terms.rows.lo[~used].any():
            q = q - np.where(used, 0.0, np.clip(0.0, penalty[LO], penalty[HI])) @ terms.A
        A, lifts = _keeping_penalty(A, lifts, used)
        penalty = penalty.compress(used, axis=1)
    rows = np.empty((4, groups * N + penalty.shape[1]))
    rows[:, groups * N :] = penalty
    loss = rows[:, : groups * N].reshape(4, -1, pieces.lo.shape[1], N)
    np.subtract(y, pieces.knot[..., None], out=loss[B])
    np.multiply(weights, pieces.lo[..., None], out=loss[LO])
    np.multiply(weights, pieces.hi[..., None], out=loss[HI])
    np.divide(pieces.kappa[..., None], weights, out=loss[KAPPA])
    cones, P = (terms.h, where.bounds, where.cells), (where.P_row, where.P_column, terms.P.data)
    return Stack(A, rows, groups * N, lifts, cones, P, q, offset=0.0, mass=float(weights.sum()))


def penalty_rows(indptr: Array, indices: Array, data: Array, width: int) -> sparse.csr_array:
    return sparse.csr_array((data, indices, indptr), (len(indptr) - 1, width))
