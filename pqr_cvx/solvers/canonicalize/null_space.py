"""What can move between the blocks and the coefficients without the penalty noticing."""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import lsqr

from pqr_cvx.arrays import Array
from pqr_cvx.model.blocks import PARAMS, Block
from pqr_cvx.model.program import Program
from pqr_cvx.solvers.canonicalize import algebra
from pqr_cvx.solvers.canonicalize.weighting import Compiled
from pqr_cvx.solvers.problem import Terms


def free_shifts(program: Program, compiled: Compiled, block: Block, even: bool) -> Array | None:
    """How z moves as the block rises by one (a column for each of its own), if that costs nothing.

    If its columns can only rise together, there is one column for that.
    ``even`` says that no term has shares, so that linear costs of opposite sign still cancel.
    """
    anchor = block.anchor
    if anchor is None:
        return None
    key = "shifts", block.name, anchor
    if key not in compiled.memo:
        each = _shifts(program, block, anchor, len(compiled.sizes))
        together = each.sum(axis=1, keepdims=True)
        compiled.memo[key] = _analysed(compiled, each)
        if compiled.memo[key][0] is None and each.shape[1] > 1:
            compiled.memo[key] = _analysed(compiled, together)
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
    parts = compiled.stated
    has_lines = any((part.rows.lo == part.rows.hi).any() for part in parts)
    matrices = _curved(compiled)
    if len(shifts) > compiled.blocks and not all(_is_flat(M, shifts) for M in matrices):
        _move_along(sparse.vstack(matrices, "csc"), shifts, compiled)
    if not all(_is_flat(M, shifts) for M in matrices):
        return None, False
    if not has_lines or all(_is_flat(part.A, shifts) for part in parts):
        return shifts, False
    for part in parts:
        if not _is_flat(_linear_costs(part), shifts):
            return None, True
    return shifts, True


def unnoticed(compiled: Compiled, moves: Array) -> Array:
    """A basis for the combinations of these orthonormal moves of the blocks that cost nothing."""
    shifts = np.zeros((len(compiled.sizes), moves.shape[1]))
    shifts[: len(moves)] = moves
    matrices = _curved(compiled)
    if matrices and len(shifts) > compiled.blocks:
        _move_along(sparse.vstack(matrices, "csc"), shifts, compiled)
    matrices += [sparse.csr_array(_linear_costs(part)) for part in compiled.stated]
    rows = sparse.vstack(matrices, "csr")
    rows.eliminate_zeros()
    felt = np.linalg.qr(algebra.unit_rows(rows)[0] @ shifts, mode="r")
    _, sizes, axes = np.linalg.svd(felt)
    return axes[np.count_nonzero(sizes > 1e-9) :].T


def _curved(compiled: Compiled) -> list[Any]:
    """The rows of every term whose cost is not linear."""
    return [M for part in compiled.stated for M in (_bending(part), part.G, part.P) if M.nnz]


def _linear_costs(terms: Terms) -> Array:
    return (np.where(terms.rows.lo == terms.rows.hi, terms.rows.lo, 0.0) @ terms.A)[None]


def _bending(terms: Terms) -> sparse.csr_array:
    bends = terms.rows.lo < terms.rows.hi
    return terms.A if bends.all() else terms.A[bends]


def _move_along(M: sparse.csc_array, shifts: Array, compiled: Compiled) -> None:
    """Let a centre follow each shift, and any variable of cvxpy's that many rows share."""
    movable = (np.diff(M.indptr) > 3) | (np.arange(len(shifts)) < compiled.declared)
    movable[: compiled.blocks] = False
    if movable.any():
        for shift in shifts.T:
            found = lsqr(M[:, movable], -M @ shift, atol=0, btol=0, iter_lim=100)[0]
            shift[movable] = np.where(np.abs(found) > 1e-12 * np.abs(found).max(), found, 0)


def _is_flat(M: Any, shifts: Array) -> bool:
    moves = M @ shifts
    return not moves.any() or bool((np.abs(moves) <= 1e-10 * (abs(M) @ np.abs(shifts))).all())
