"""A problem as one stack of rows: the loss's, then the penalty's, then the cones'.

    minimise   z'Pz / 2 + q'z + offset + Σ_j f_j(b_j - a_j'z),   with h - G z in the cones

    f(r) = max of d r - κ d² / 2 over lo <= d <= hi

Rows of the loss and of the penalty are *box rows*, since their dual d lies in the box [lo, hi].
"""

from typing import Any, NamedTuple

import numpy as np

from pqr_cvx.arrays import Array, Indicators, largest_by_column, ranges
from pqr_cvx.errors import DataError
from pqr_cvx.solvers.problem import Answer, Problem, Rows, Terms
from pqr_cvx.solvers.structured import matrix
from pqr_cvx.solvers.structured.matrix import Matrix

B, LO, HI, KAPPA = range(4)  # the first index of ``Stack.boxes``
MAX_ROWS = 150_000_000  # of the loss, each of which takes up to 120 bytes
MIN_KEPT_SHARE = 0.02  # a smaller share would ask for a duality gap that rounding does not allow
ORDINARY_ENTRY = 100.0  # in the design. Constraints are rescaled only on account of larger ones


class Pattern(NamedTuple):
    """The sparsity pattern of the rows after the loss's, in CSR format, and of P.

    Those rows are the penalty's, G's, and two *extra rows* for each cone: see ``cones``.
    """

    indptr: Array
    indices: Array
    cone_starts: Array  # by cone: its first row of G; then the end
    extra_entries: Array  # by entry of G: the entry in the same column of its cone's extra rows
    P_rows: Array
    P_columns: Array
    unknowns: int


class Optimum(NamedTuple):
    z: Array
    d: Array  # by row of the stack
    iterations: Any  # a number, or one for each problem of a batch


class Stack(NamedTuple):
    """The input of the interior-point method: the matrix A of all rows, and each row's data."""

    A: Matrix
    boxes: Array  # b, lo, hi and κ, by box row
    loss_rows: int
    augmented: Array  # by row after the loss's: its unknown in the augmented system, or -1
    h: Array
    cone_starts: Array  # these two are as in ``Pattern``
    extra_entries: Array
    P: tuple[Array, Array, Array]  # rows, columns and entries
    q: Array
    total_weight: float  # of the observations. It is about the objective, if there is no outlier
    observations: Array | None  # the indices of the observations included, or None for all
    penalty_rows: Array  # the numbers of the penalty's box rows in the problem
    penalty_scales: Array | None  # from ``_constraint_scales``
    offset: float = 0.0  # approximate, since it only sets the scale of the final gap
    kept_share: float = 1.0  # of the rows, after ``reduced``. The final gap shrinks in proportion

    @property
    def box_rows(self) -> int:
        return self.boxes.shape[1]

    @property
    def height(self) -> int:
        return self.loss_rows + len(self.augmented)

    def times(self, z: Array) -> Array:
        """A z."""
        out = np.empty(self.height)
        matrix.multiply(self.A, z, out)
        return out

    def reduced(self, kept: Array, duals: Array) -> "Stack":
        """The stack with these box rows. Each other row becomes the linear term d (b - a'z).

        ``duals`` has that d by row, and zero for the rows that are kept.
        """
        gradient = np.zeros(len(self.q))
        matrix.add_transposed(self.A, duals, gradient)
        loss_rows = int(kept.searchsorted(self.loss_rows))
        A, augmented = self.A.with_loss_rows(kept[:loss_rows]), self.augmented
        if len(kept) - loss_rows < self.box_rows - self.loss_rows:
            is_dropped = np.ones(self.box_rows - self.loss_rows, bool)
            is_dropped[kept[loss_rows:] - self.loss_rows] = False
            A, augmented = _without_penalty_rows(A, augmented, is_dropped)
        return self._replace(
            A=A,
            boxes=self.boxes.take(kept, axis=1),
            loss_rows=loss_rows,
            augmented=augmented,
            q=self.q - gradient,
            offset=float(duals[: self.box_rows] @ self.boxes[B]),
            kept_share=max(len(kept) / self.box_rows, MIN_KEPT_SHARE),
        )


def too_large(need: str) -> DataError:
    """Not a ``SolverError``, since the other solvers would need more still."""
    return DataError(
        f"The model is too large: solving it would take {need}. Use fewer quantiles, columns or "
        "linked effects, or let the quantiles share large blocks of effects."
    )


def build(problem: Problem, observations: Array | None, augmented: Array) -> Stack:
    """The stack on these observations, or on all. Their weights must be positive."""
    terms, pieces, sparsity = problem.terms, problem.pieces, pattern(problem.terms)
    A, y, weights = matrix.loss_matrix(problem), problem.y, problem.weights
    if observations is not None:
        A, y, weights = A.with_observations(observations), y[observations], weights[observations]
    loss_rows = pieces.lo.size * len(y)
    if loss_rows > MAX_ROWS:
        raise too_large(f"{loss_rows:,} rows times quantiles, and the limit is {MAX_ROWS:,}")

    penalty, q, scales = np.array(terms.rows), np.array(terms.q), _constraint_scales(problem)
    extra_rows = np.zeros(len(sparsity.indices) - len(terms.A.data) - len(terms.G.data))
    data = np.concatenate([terms.A.data, terms.G.data, extra_rows])  # ``cones`` fills those in
    if scales is not None:
        data[: len(terms.A.data)] *= scales.repeat(np.diff(terms.A.indptr))
        penalty[B] *= scales
    A = A._replace(indptr=sparsity.indptr, indices=sparsity.indices, data=data)

    # A row whose dual cannot vary, as under a penalty weight of zero, is a linear term.
    is_linear = (terms.rows.lo >= terms.rows.hi) | (terms.rows.kappa == np.inf)
    (penalty_rows,) = (~is_linear).nonzero()
    if len(penalty_rows) < len(is_linear):
        if np.count_nonzero(terms.rows.lo[is_linear]):
            q -= np.where(is_linear, _linear_duals(terms.rows), 0.0) @ terms.A
        A, augmented = _without_penalty_rows(A, augmented, is_linear)
        penalty = penalty.take(penalty_rows, axis=1)

    boxes = np.empty((4, loss_rows + penalty.shape[1]))
    boxes[:, loss_rows:] = penalty
    loss = boxes[:, :loss_rows].reshape(4, *pieces.lo.shape, len(y))
    np.subtract(y, pieces.knot[..., None], out=loss[B])
    np.multiply(weights, pieces.lo[..., None], out=loss[LO])
    np.multiply(weights, pieces.hi[..., None], out=loss[HI])
    np.divide(pieces.kappa[..., None], weights, out=loss[KAPPA])
    return Stack(
        A=A,
        boxes=boxes,
        loss_rows=loss_rows,
        augmented=augmented,
        h=np.array(terms.h, float),
        cone_starts=sparsity.cone_starts,
        extra_entries=sparsity.extra_entries,
        P=(sparsity.P_rows, sparsity.P_columns, np.array(terms.P.data, float)),
        q=q,
        total_weight=float(weights.sum()),
        observations=observations,
        penalty_rows=penalty_rows,
        penalty_scales=scales,
    )


def answer(problem: Problem, stack: Stack, optimum: Optimum) -> Answer:
    """The inverse of ``build``: a stack's optimum, with a dual for every row of the problem.

    A batch of optima lies along a first axis.
    """
    rows, d, batch = problem.terms.rows, optimum.d, optimum.z.shape[:-1]
    loss_dual = d[..., : stack.loss_rows].reshape(*batch, *problem.pieces.lo.shape, -1)
    if stack.observations is not None:
        stacked, loss_dual = loss_dual, np.zeros((*loss_dual.shape[:-1], len(problem.y)))
        for group in np.ndindex(stacked.shape[:-1]):
            loss_dual[group][stack.observations] = stacked[group]
    row_dual = _linear_duals(rows) + np.zeros((*batch, 1))
    row_dual[..., stack.penalty_rows] = d[..., stack.loss_rows : stack.box_rows]
    if stack.penalty_scales is not None:
        row_dual *= stack.penalty_scales
    cone_dual = -d[..., stack.box_rows : stack.box_rows + len(stack.h)]
    return Answer(optimum.z, loss_dual, row_dual, cone_dual, optimum.iterations)


def pattern(terms: Terms) -> Pattern:
    if "pattern" not in terms.cache:
        terms.cache["pattern"] = _pattern(terms)
    return terms.cache["pattern"]


def _pattern(terms: Terms) -> Pattern:
    G, unknowns, cones = terms.G, len(terms.q), len(terms.cones.second_order)
    cone_starts = np.append(0, np.cumsum(terms.cones.second_order)).astype(np.int64)
    # Both of a cone's extra rows have an entry in every column that its rows of G have.
    cone = np.repeat(np.arange(cones), np.diff(G.indptr[cone_starts]))  # by entry of G
    pairs, pair_of_entry = np.unique(cone * unknowns + G.indices, return_inverse=True)
    lengths = np.bincount(pairs // unknowns, minlength=cones)
    firsts, extra_lengths = np.cumsum(lengths) - lengths, np.repeat(lengths, 2)
    extra_indices = (pairs % unknowns)[ranges(np.repeat(firsts, 2), extra_lengths)]
    all_lengths = np.concatenate([[0], np.diff(terms.A.indptr), np.diff(G.indptr), extra_lengths])
    return Pattern(
        indptr=np.cumsum(all_lengths, dtype=np.int64),
        indices=np.concatenate([terms.A.indices, G.indices, extra_indices], dtype=np.int64),
        cone_starts=cone_starts,
        extra_entries=pair_of_entry + firsts[cone],
        P_rows=np.repeat(np.arange(unknowns), np.diff(terms.P.indptr)),
        P_columns=terms.P.indices.astype(np.int64),
        unknowns=unknowns,
    )


def _linear_duals(rows: Rows) -> Array:
    """The dual of each row if it is a linear term: the point of its box that is nearest to zero."""
    return np.minimum(np.maximum(rows.lo, 0.0), rows.hi)


def _without_penalty_rows(A: Matrix, augmented: Array, is_dropped: Array) -> tuple[Matrix, Array]:
    """A and ``augmented`` without these of the penalty's box rows. The cones' rows all stay."""
    is_kept = np.ones(len(augmented), bool)
    is_kept[: len(is_dropped)] = ~is_dropped
    return A.with_penalty_rows(is_kept), augmented[is_kept]


def _constraint_scales(problem: Problem) -> Array | None:
    """A factor for each of the penalty's rows, or None if the design has no extreme entry.

    A constraint that binds at an observation of high leverage must balance that observation's row,
    whose entries may be 1e8. With entries near one, its dual would have to grow to 1e8, and the
    cap on the Newton weights lets it grow only slowly. So we scale each constraint up until one of
    its entries is, relatively, as large as the design's largest in the same column.
    """
    A, (_, lo, hi, kappa) = problem.terms.A, problem.terms.rows
    is_constraint = (hi - lo == np.inf) & (kappa == 0)
    if not np.count_nonzero(is_constraint) or (sizes := _extreme_sizes(problem)).max() == 1:
        return None
    (rows,) = np.diff(A.indptr).nonzero()
    relative = np.abs(A.data) / sizes[A.indices]
    largest, largest_relative = (
        np.maximum.reduceat(entries, A.indptr[rows]) for entries in (np.abs(A.data), relative)
    )
    scales = np.ones(len(lo))
    scales[rows] = np.divide(largest, largest_relative, out=np.ones(len(rows)), where=largest > 0)
    return np.where(is_constraint, scales, 1.0)


def _extreme_sizes(problem: Problem) -> Array:
    """By unknown, its column's largest entry over an ordinary one, and at least one."""
    if "largest entries" not in problem.cache:
        problem.cache["largest entries"] = [
            largest_by_column(columns.tocsr() if isinstance(columns, Indicators) else columns)
            for columns, _, _ in problem.columns
        ]
    K, largest = len(problem.pieces.lo), np.zeros(len(problem.terms.q))
    for block, by_column in zip(problem.columns, problem.cache["largest entries"], strict=True):
        by_unknown = np.tile(by_column, 1 if block.shared else K)
        largest[block.start : block.start + len(by_unknown)] = by_unknown
    return np.maximum(largest / ORDINARY_ENTRY, 1.0)
