"""The nuclear norm of a tall matrix, by chordal decomposition (Vandenberghe and Andersen 2015).

cvxpy writes the nuclear norm of an n × T matrix L with one semidefinite cone of order n + T:

    ‖L‖* = min (tr W + tr V) / 2   subject to   [W L; L' V] ⪰ 0

W's off-diagonal blocks are free, so by positive semidefinite completion it is enough that
[W_b L_b; L_b' V] ⪰ 0 for each block L_b of L's rows. An iteration then costs O(n), not O(n³).
"""

from typing import Any

import cvxpy as cp
import numpy as np

from pqr_cvx.model import cvxpy_internals as internals

MIN_BLOCK_ROWS = 64  # with smaller blocks, SCS needs more iterations to agree on V


def decomposed(node: Any, constraints: list[cp.Constraint]) -> Any:
    """The expression or constraint with its tall nuclear norms split. Adds to ``constraints``."""
    if isinstance(node, cp.normNuc) and node.variables() and node.args[0].ndim == 2:
        (L,) = node.args
        L = L if L.shape[0] > L.shape[1] else L.T
        n_blocks = L.shape[0] // max(2 * L.shape[1], MIN_BLOCK_ROWS)
        if n_blocks > 1:
            return _by_blocks_of_rows(L, n_blocks, constraints)
    if not isinstance(node, internals.Affine | cp.Constraint):
        return node  # a nonlinear atom may be convex only because cvxpy knows the norm's sign
    return internals.rebuilt(node, [decomposed(arg, constraints) for arg in node.args])


def _by_blocks_of_rows(
    L: cp.Expression, n_blocks: int, constraints: list[cp.Constraint]
) -> cp.Expression:
    n, T = L.shape
    V = cp.Variable((T, T), symmetric=True)
    traces = [cp.trace(V)]
    for rows in np.array_split(np.arange(n), n_blocks):
        W, block = cp.Variable((len(rows), len(rows)), symmetric=True), L[rows[0] : rows[-1] + 1]
        constraints.append(cp.bmat([[W, block], [block.T, V]]) >> 0)
        traces.append(cp.trace(W))
    return cp.sum(cp.hstack(traces)) / 2
