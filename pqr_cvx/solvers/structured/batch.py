"""The interior-point method on many small problems that differ only in their rows' weights.

One compiled call solves them in turn, each from a cold start. A problem's rows of weight zero are
dropped, as they are when it is solved on its own, so it takes the same steps to the same optimum.
"""

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.solvers.problem import Answer, Problem
from pqr_cvx.solvers.structured import jit, simplex, stack
from pqr_cvx.solvers.structured.interior_point import mehrotra
from pqr_cvx.solvers.structured.interior_point.boxes import LINES, D
from pqr_cvx.solvers.structured.interior_point.mehrotra import CentralPath, State
from pqr_cvx.solvers.structured.jit import helper, kernel
from pqr_cvx.solvers.structured.linear_systems.envelope_ldl import EnvelopeSystem
from pqr_cvx.solvers.structured.linear_systems.ordering import stack_and_order
from pqr_cvx.solvers.structured.matrix import Matrix
from pqr_cvx.solvers.structured.stack import HI, KAPPA, LO, B, Optimum


def suits(problem: Problem) -> bool:
    """Whether the problem has no P, q or cones, and is small enough for the compiled method."""
    terms, regressors = problem.terms, problem.columns[0].matrix.shape[1]
    if jit.IS_DISABLED or terms.P.nnz or terms.q.any() or len(terms.h):
        return False
    if regressors >= simplex.MIN_COLUMNS:
        return False
    return CentralPath(*stack_and_order(problem, None)).is_compiled


def solve(problem: Problem, weights: Array, factors: Array) -> Answer:
    """Solve each reweighting of the problem. The first axis of the answer indexes them.

    ``weights`` multiply the loss, by problem and observation. ``factors`` multiply the penalty, by
    problem and row, and combine the λs with the bootstrap weights.
    """
    whole, ordering = stack_and_order(problem, None)
    by_row = np.hstack([*[weights] * len(whole.A.spans), factors[:, whole.penalty_rows]])
    work_space = whole._replace(A=Matrix(*map(np.copy, whole.A)), boxes=whole.boxes.copy())
    path, kept = CentralPath(work_space, ordering), np.empty(whole.height, np.int64)
    z, iterations = np.zeros((len(weights), len(whole.q))), np.zeros(len(weights), np.int64)
    optima = Optimum(z, np.zeros(by_row.shape), iterations)
    totals = weights.sum(axis=1)
    _solve_each(whole.A, whole.boxes, by_row, totals, path.system, path.state, kept, optima)
    return stack.answer(problem, whole, optima)


@kernel
def _solve_each(
    A: Matrix,
    boxes: Array,
    weights: Array,
    totals: Array,
    system: EnvelopeSystem,
    state: State,
    kept: Array,
    optima: Optimum,
) -> None:
    """Fill in the optima. The arrays of ``system``, ``state`` and ``kept`` are work space."""
    for k in range(len(weights)):
        count = 0  # kept[:count] will list the rows that have a positive weight in problem k
        for row in range(len(kept)):
            kept[count] = row
            count += weights[k, row] > 0
        A_k = _kept_rows(A, kept[:count], system.A)
        system_k = EnvelopeSystem(A_k, system.augmented[: len(A_k.indptr) - 1], *system[2:])
        state_k = _weighted_state(boxes, weights[k], kept[:count], state, optima.z[k])
        optima.iterations[k] = mehrotra.solve_from_cold(system_k, state_k, totals[k])
        for j in range(count):
            optima.d[k, kept[j]] = state_k.x[D, j]


@helper
def _kept_rows(A: Matrix, kept: Array, out: Matrix) -> Matrix:
    """The submatrix of the ``kept`` rows of A, written into the arrays of ``out``.

    As in ``matrix``, a group is the rows of one quantile and one piece of the loss, and a run is
    one individual's observations. Every group keeps the same observations.
    """
    N, groups = 0, len(A.spans)  # N counts the observations that are kept
    for run in range(len(A.starts)):
        while len(kept) > N and kept[N] < A.starts[run]:
            N += 1
        out.starts[run] = N
    for g in range(groups):
        out.spans[g, 1], out.spans[g, 2] = N, g * N
    for j in range(N):
        for a in range(len(A.X)):
            out.X[a, j] = A.X[a, kept[j]]
        for a in range(len(A.codes)):
            out.codes[a, j], out.values[a, j] = A.codes[a, kept[j]], A.values[a, kept[j]]

    penalty_rows, end = len(kept) - groups * N, 0
    for i in range(penalty_rows):
        row = kept[groups * N + i] - groups * A.starts[-1]
        for at in range(A.indptr[row], A.indptr[row + 1]):
            out.indices[end], out.data[end] = A.indices[at], A.data[at]
            end += 1
        out.indptr[i + 1] = end
    return Matrix(*out[:8], out.indptr[: penalty_rows + 1], out.indices, out.data)  # type: ignore[call-arg]


@helper
def _weighted_state(boxes: Array, weights: Array, kept: Array, out: State, z: Array) -> State:
    """A ``State`` for the kept rows, with their boxes weighted. It reuses the arrays of ``out``."""
    count = len(kept)
    x = out.x.ravel()[: LINES * count].reshape((LINES, count))
    scaled = out.boxes.ravel()[: 4 * count].reshape((4, count))
    for j in range(count):
        row, weight = kept[j], weights[kept[j]]
        scaled[LO, j], scaled[HI, j] = boxes[LO, row] * weight, boxes[HI, row] * weight
        scaled[B, j], scaled[KAPPA, j] = boxes[B, row], boxes[KAPPA, row] / weight
    return State(z, x, out.dz, scaled, out.q, count, 2 * count, out.is_quadratic)
