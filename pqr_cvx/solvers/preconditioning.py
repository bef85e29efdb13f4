"""A change of variables for regressors that the effects nearly absorb.

Let x be 1e7 times an individual's level, plus a variation of size one that matters. Its column is
well scaled. Yet raising its slope, while the effects take up the level, moves the fit by only 1e-7
of that column's size. We call such a move a weak direction. The gradient along it is below every
tolerance, so a solver stops short, and the certificate would not notice.

So each weak direction u gets an unknown t of its own: z = z' + U t. The column of t is x with the
effects swept out, as in the Frisch-Waugh-Lovell theorem, and scaled to size one. The solvers and
the certificate then treat it like any other column.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse

from pqr_cvx import tolerances
from pqr_cvx.arrays import Array, Indicators
from pqr_cvx.data.scaling import eigenvalues_exceed
from pqr_cvx.least_squares.absorb import Absorber, PartialledDesign
from pqr_cvx.least_squares.orthogonalise import Orthogonalised, has_slopes
from pqr_cvx.model.blocks import PARAMS, Block
from pqr_cvx.model.program import Program
from pqr_cvx.solvers.canonicalize import algebra
from pqr_cvx.solvers.canonicalize.affine import AffineMap
from pqr_cvx.solvers.problem import Columns, Problem

WEAK = 1e-3  # the size of a swept column, relative to an ordinary one, below which it is weak


class WeakDirection(NamedTuple):
    """A large move of the blocks that changes the fit by a vector of size one."""

    U: sparse.csr_array  # the move: one column if it is shared, and otherwise one for each quantile
    fit: Array  # the change in the fit, by row
    shared: bool  # whether it moves a shared block, so that all the quantiles must move together


def weak_directions(
    program: Program, design: Any, basis: Orthogonalised, slope_sizes: Mapping[str, float]
) -> list[WeakDirection]:
    """The weak directions of a dense design. Identification refuses a sparse one that has any."""
    blocks = program.effect_blocks
    if not blocks or not isinstance(design, np.ndarray) or design.shape[1] >= len(design):
        return []
    # Slopes by quantile can nearly absorb an intercept that shared effects absorb exactly.
    varying = [block for block in blocks if not block.shared]
    suspects = [blocks, varying] if any(map(has_slopes, varying)) else [blocks]
    if not any(_nearly_absorbed(design, subset).size for subset in suspects):
        return []
    # Sweeping out all the blocks may move one that is penalized, or shared, when there is no need.
    subsets = [blocks, varying, *([b] for b in blocks)]
    distinct = dict.fromkeys(tuple(subset) for subset in subsets if subset)
    return [
        u for subset in distinct for u in _directions(program, design, subset, basis, slope_sizes)
    ]


def _nearly_absorbed(design: Array, blocks: Sequence[Block]) -> Array:
    """Combinations of the design's columns that these blocks absorb, or nearly: one per column."""
    panel = blocks[0].panel
    swept = PartialledDesign(
        panel if design is panel.design else replace(panel, design=design), blocks
    )
    # A block absorbs its anchor exactly, as the effects do the intercept.
    kept = sorted(set(range(design.shape[1])) - {block.anchor for block in blocks})
    gram = swept.gram.take(kept, 0).take(kept, 1) / panel.weights.sum()
    size = np.sqrt(np.maximum(gram.diagonal(), 1))  # above one only for a column with outliers
    gram /= size * size[:, None]
    if not kept or eigenvalues_exceed(gram, tolerances.ILL_CONDITIONED):  # the usual case
        return np.zeros((design.shape[1], 0))
    _, vectors = linalg.eigh(gram, subset_by_value=(-np.inf, tolerances.ILL_CONDITIONED))
    combinations = np.zeros((design.shape[1], vectors.shape[1]))
    combinations[kept] = vectors / size[:, None]
    return combinations


def _directions(
    program: Program,
    design: Array,
    blocks: Sequence[Block],
    basis: Orthogonalised,
    slope_sizes: Mapping[str, float],
) -> list[WeakDirection]:
    """The weak directions that move the coefficients and these blocks."""
    combinations, absorber = _nearly_absorbed(design, blocks), Absorber(blocks)
    if not combinations.size:
        return []
    # A Gram matrix has lost half the digits, so the sizes come from the swept columns themselves.
    columns = design @ combinations
    levels, swept = absorber.partial_out(columns)
    _, sizes, axes = np.linalg.svd(swept / np.sqrt(len(swept)), full_matrices=False)
    is_weak = (sizes > tolerances.SINGULAR) & (sizes < WEAK)  # any smaller is absorbed exactly

    directions, shared = [], any(block.shared for block in blocks)
    for axis in axes[is_weak] / sizes[is_weak, None]:
        move = {block.name: np.zeros(block.size) for block in program.effect_blocks}
        move = basis.transform(move | {name: -levels[name] @ axis for name in levels})
        move = {name: slope_sizes.get(name, 1) * values for name, values in move.items()}
        move[PARAMS] = combinations @ axis
        fit = _without_rounding_error(swept @ axis, design, program, basis)
        directions.append(WeakDirection(_in_layout(program, move, shared), fit, shared))
    return directions


def _without_rounding_error(
    fit: Array, design: Array, program: Program, basis: Orthogonalised
) -> Array:
    """A weak direction's fit, made to lie exactly in the other columns' span if it nearly does.

    Scaling it up has magnified its rounding error. Solvers would take that error for a direction
    of descent, and follow it to values so large that the fit loses its digits.
    """
    panel = replace(program.panel)  # with a cache of its own, since the blocks' designs differ
    blocks = [replace(block, panel=panel) for block in basis.apply(program.effect_blocks)]
    swept = Absorber(blocks).residuals(np.column_stack([fit, design]))
    target, others = swept[:, 0], swept[:, 1:]
    cutoff = np.sqrt(tolerances.ILL_CONDITIONED)  # leaves the weak directions themselves out
    residuals = target - others @ np.linalg.lstsq(others, target, rcond=cutoff)[0]
    return fit - residuals if np.abs(residuals).max() < tolerances.SOLVER else fit


def _in_layout(program: Program, move: Mapping[str, Array], shared: bool) -> sparse.csr_array:
    """One quantile's move of some blocks, repeated for the quantiles together or for each alone."""
    K = len(program.loss.weights)
    quantiles = np.ones((K, 1)) if shared else np.eye(K)
    parts = []
    for block in program.blocks:
        values = move[block.name][:, None]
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
