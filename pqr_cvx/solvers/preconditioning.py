"""A change of variables for regressors that the effects nearly absorb.

Let x be 1e7 times an individual's level, plus a variation of size one that matters. Its column is
well scaled. Yet raising its slope, while the effects take up the level, moves the fit by only 1e-7
of that column's size. We call such a move a weak direction. The gradient along it is below every
tolerance, so a solver stops short, and the certificate would not notice.

So each weak direction u gets an unknown t of its own: z = z' + U t. The column of t is x with the
effects partialled out, as in the Frisch-Waugh-Lovell theorem, and scaled to size one. The solvers
and the certificate then treat it like any other column.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from pqr_cvx import tolerances
from pqr_cvx.arrays import Array, Indicators
from pqr_cvx.data.scaling import eigenvalues_exceed
from pqr_cvx.least_squares.absorb import Absorber, PartialledDesign
from pqr_cvx.least_squares.orthogonalise import has_slopes
from pqr_cvx.model.blocks import PARAMS, Block
from pqr_cvx.model.program import Program
from pqr_cvx.solvers.canonicalize import algebra
from pqr_cvx.solvers.canonicalize.affine import AffineMap
from pqr_cvx.solvers.problem import Columns, Problem

WEAK = 1e-3  # a partialled column is weak below this size, relative to an ordinary one


class WeakDirection(NamedTuple):
    """A large move of the blocks that changes the fit by a vector of size one."""

    U: sparse.csr_array  # the move: one column if it is shared, and otherwise one for each quantile
    fit: Array  # the change in the fit, by row
    shared: bool  # whether it moves a shared block, so that all the quantiles must move together


def weak_directions(program: Program, columns: Sequence[Columns]) -> list[WeakDirection]:
    """The weak directions of a dense design. Identification refuses a sparse one that has any."""
    panel, blocks, design = program.panel, program.effect_blocks, columns[0].matrix
    if not blocks or not isinstance(design, np.ndarray) or design.shape[1] >= len(design):
        return []
    if design is not panel.design or any(map(has_slopes, blocks)):
        panel = replace(panel, design=design)  # with a cache of its own, for the solver's columns
        pairs = zip(blocks, columns[1:], strict=True)
        blocks = [replace(block, panel=panel, design=scaled.matrix) for block, scaled in pairs]

    # Slopes by quantile can nearly absorb an intercept that shared effects absorb exactly.
    varying = [block for block in blocks if not block.shared]
    suspects = [blocks, varying] if any(map(has_slopes, varying)) else [blocks]
    if not any(_nearly_absorbed(subset).size for subset in suspects):
        return []
    # A move of all the blocks may needlessly include one that is penalized or shared.
    subsets = [blocks, varying, *([block] for block in blocks)]
    distinct = dict.fromkeys(tuple(subset) for subset in subsets if subset)
    return [u for subset in distinct for u in _directions(program, subset)]


def _nearly_absorbed(blocks: Sequence[Block]) -> Array:
    """Combinations of the design's columns that these blocks absorb, or nearly: one per column."""
    panel = blocks[0].panel
    p = len(panel.terms)
    kept = sorted(set(range(p)) - {block.alias for block in blocks})  # those are absorbed exactly
    gram = PartialledDesign(panel, blocks).gram.take(kept, 0).take(kept, 1) / panel.weights.sum()
    size = np.sqrt(np.maximum(gram.diagonal(), 1))  # above one only for a column with outliers
    gram /= size * size[:, None]
    if not kept or eigenvalues_exceed(gram, tolerances.ILL_CONDITIONED):  # the usual case
        return np.zeros((p, 0))
    _, vectors = linalg.eigh(gram, subset_by_value=(-np.inf, tolerances.ILL_CONDITIONED))
    combinations = np.zeros((p, vectors.shape[1]))
    combinations[kept] = vectors / size[:, None]
    return combinations


def _directions(program: Program, blocks: Sequence[Block]) -> list[WeakDirection]:
    """The weak directions that move the coefficients and these blocks."""
    combinations = _nearly_absorbed(blocks)
    if not combinations.size:
        return []
    # A Gram matrix has lost half the digits, so the sizes come from the residuals themselves.
    levels, residuals = Absorber(blocks).partial_out(blocks[0].panel.design @ combinations)
    _, sizes, axes = np.linalg.svd(residuals / np.sqrt(len(residuals)), full_matrices=False)
    is_weak = (sizes > tolerances.SINGULAR) & (sizes < WEAK)  # any smaller is absorbed exactly

    directions, shared = [], any(block.shared for block in blocks)
    for axis in axes[is_weak] / sizes[is_weak, None]:
        move = {name: -levels[name] @ axis for name in levels} | {PARAMS: combinations @ axis}
        directions.append(
            WeakDirection(_in_layout(program, move, shared), residuals @ axis, shared)
        )
    return directions


def _in_layout(program: Program, move: Mapping[str, Array], shared: bool) -> sparse.csr_array:
    """One quantile's move of some blocks, repeated for the quantiles together or for each alone."""
    K = len(program.loss.weights)
    quantiles = np.ones((K, 1)) if shared else np.eye(K)
    parts = []
    for block in program.blocks:
        values = move.get(block.name, np.zeros(block.size))[:, None]
        parts.append(sparse.kron(quantiles[:1] if block.shared else quantiles, values))
    return sparse.vstack(parts, "csr")


def precondition(problem: Problem, directions: Sequence[WeakDirection]) -> Problem:
    """The same problem in the unknowns (z', t)."""
    if not directions:
        return problem
    terms, columns, n = problem.terms, list(problem.columns), len(problem.terms.q)
    start = n
    for U, fit, shared in directions:
        columns.append(Columns(Indicators(np.zeros(len(fit), int), 1, fit), shared, start))
        start += U.shape[1]
    T = change_of_variables(directions, n)

    # Now z' and t could trade places. Equations keep the coefficients in z' orthogonal to U.
    coefficients = len(problem.pieces.lo) * problem.columns[0].matrix.shape[1]
    equations, _ = algebra.unit_rows(T[:coefficients, n:].T.tocsr())
    equations.resize(start - n, start)
    terms = algebra.substituted(terms, AffineMap(T, np.zeros(n)))
    terms = algebra.with_equations(terms, equations)
    return Problem(problem.y, problem.weights, problem.pieces, tuple(columns), terms)


def change_of_variables(directions: Sequence[WeakDirection], n: int) -> sparse.csr_array:
    """[I U], which takes (z', t) to a z with n entries."""
    U = sparse.hstack([direction.U for direction in directions], "csr")
    U.resize(n, U.shape[1])
    return sparse.hstack([sparse.eye_array(n), U], "csr")
