"""Whether a constant can move between a block and its anchor without the terms noticing."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import lsqr

from pqr_cvx.arrays import Array
from pqr_cvx.model.blocks import PARAMS, Block
from pqr_cvx.model.program import Program
from pqr_cvx.solvers.terms import Compiled


def free_shifts(program: Program, compiled: Compiled, block: Block, even: bool) -> Array | None:
    """How z moves as the block rises by one (a column for each of its own), if that costs nothing.

    ``even`` says that no term has shares, so that linear costs of opposite sign still cancel.
    """
    anchor = block.anchor
    if anchor is None:
        return None
    key = "shifts", block.name, anchor
    if key not in compiled.memo:
        compiled.memo[key] = _analysed(
            compiled, _shifts(program, block, anchor, len(compiled.sizes))
        )
    shifts, cancels = compiled.memo[key]
    return None if cancels and not even else shifts


def _shifts(program: Program, block: Block, anchor: int, width: int) -> Array:
    K, slices = len(program.loss.weights), program.layout.slices
    at, columns = slices[block.name], 1 if block.shared else K
    shifts = np.zeros((width, columns))
    shifts[np.arange(at.start, at.stop), np.arange(at.stop - at.start) // block.size] = 1
    anchors = slices[PARAMS].start + anchor + len(program.panel.terms) * np.arange(K)
    shifts[anchors, np.arange(K) % columns] = -1
    return shifts


def _analysed(compiled: Compiled, shifts: Array) -> tuple[Array | None, bool]:
    """The shifts with the other variables moving along, and whether linear costs had to cancel."""
    whole = compiled.whole
    is_linear = whole.rows.lo == whole.rows.hi
    matrices = [whole.A[~is_linear] if is_linear.any() else whole.A, whole.G, whole.P]
    matrices = [matrix for matrix in matrices if matrix.nnz]
    if len(shifts) > compiled.blocks and not all(_is_flat(M, shifts) for M in matrices):
        # A centre may move along, as may a variable of cvxpy's that many rows share.
        M = sparse.vstack(matrices, "csc")
        movable = (np.diff(M.indptr) > 3) | (np.arange(len(shifts)) < compiled.declared)
        movable[: compiled.blocks] = False
        if movable.any():
            for shift in shifts.T:
                found = lsqr(M[:, movable], -M @ shift, atol=0, btol=0, iter_lim=100)[0]
                shift[movable] = np.where(np.abs(found) > 1e-12 * np.abs(found).max(), found, 0)
    if not all(_is_flat(M, shifts) for M in matrices):
        return None, False
    if not is_linear.any() or _is_flat(whole.A, shifts):
        return shifts, False
    costs = np.where(is_linear, whole.rows.lo, 0.0)
    by_part = sparse.csr_array((costs, (compiled.owner, np.arange(len(costs)))))
    return shifts if _is_flat(by_part @ whole.A, shifts) else None, True


def _is_flat(M: sparse.csr_array, shifts: Array) -> bool:
    return bool((np.abs(M @ shifts) <= 1e-10 * (abs(M) @ np.abs(shifts))).all())
