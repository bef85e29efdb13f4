"""Normalisation: our rules for choosing among parameter values with the same fit and objective.

1. A term that the other terms and the free effects explain has a coefficient of zero. Where shared
   effects explain it, it has a weighted mean of zero over the quantiles.
2. If several blocks are free, those after the first have a mean of zero and the least norm.
3. A block whose location is not identified is centred on zero, and the shift is added to its alias.
   The alias is the intercept, or for a block g[x] the coefficient of x.

A term that rule 1 affects is reported as NaN, unless the user asked for it to be ``centred``.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import cvxpy as cp
import numpy as np
from scipy import linalg

from pqr_cvx.arrays import Array, dense, largest_by_column, rows_of, weighted_median
from pqr_cvx.data.panel import Panel
from pqr_cvx.identification.null_space import NullSpace, free_by_quantile
from pqr_cvx.identification.singletons import Singletons
from pqr_cvx.least_squares.absorb import Absorber, BlockValues
from pqr_cvx.least_squares.orthogonalise import has_slopes
from pqr_cvx.model.blocks import EFFECTS, PARAMS, Block
from pqr_cvx.model.program import Constraints, Program, Variables
from pqr_cvx.solvers import Solution
from pqr_cvx.solvers.canonicalize.penalty_structure import Structure
from pqr_cvx.tolerances import SINGULAR, TINY

# Rounding coefficients to zero may raise the loss by this multiple of the solve's tolerance.
LOSS_MARGIN = 5


class Normalised(NamedTuple):
    """The values that are reported, in the user's units."""

    values: BlockValues
    variables: dict[str, Array]  # the named variables of the penalty and the constraints
    unidentified: Array  # by term: whether its coefficients are arbitrary


def with_restrictions(program: Program, centred: Collection[int] = ()) -> Program:
    """The program to solve: without its singletons, and with the ``centred`` terms centred.

    A centred term has Σ_k w_k β_k = 0. If shared effects absorb it exactly and there are no
    constraints, rule 1 imposes that after the solve. Otherwise it becomes a constraint.
    """
    program = Singletons.of(program).informative
    if not centred:
        return program
    joint = NullSpace(program).joint
    if not program.constraints and set(centred) <= set(joint.dependent[joint.exact]):
        return program
    return replace(program, constraints=_Centring(program.constraints, tuple(centred)))


def normalise(program: Program, solution: Solution, centred: Collection[int] = ()) -> Normalised:
    """Apply the three rules to a solution of ``with_restrictions(program, centred)``."""
    solved = solution.program
    structure = Structure(solved, solution.prepared)
    null_space = NullSpace(solved, structure)

    values = dict(solution.values)
    # Closed-form least squares already follows rules 1 and 2, absent collinearity and blocks g[x].
    if solution.solver != "sweeping" or null_space.nullity or any(map(has_slopes, solved.free)):
        values = minimum_norm(solved, values, null_space)
    variables = dict(solution.variables)
    for block in solved.effect_blocks:
        if block.alias is None:
            continue
        shifts = structure.level_shifts(block)
        if shifts.basis.size:
            level = _projected(centre(solved, block, values[block.name]), shifts.basis, solved)
            _move_to_alias(values, block, level)
            # A penalty's own variables, such as m in ‖α - m‖₁, shift along with the effects.
            change = np.atleast_1d(values[block.name][0] - solution.values[block.name][0])
            for name, move in shifts.variables.items():
                variables[name] = variables[name] + move @ change

    values[PARAMS] = _with_exact_zeros(solution, values)
    if solved.panel is not program.panel:
        values = Singletons.of(program).with_their_effects(values)
    return Normalised(values, variables, null_space.unidentified(centred))


def minimum_norm(
    program: Program, values: Mapping[str, Array], null_space: NullSpace | None = None
) -> BlockValues:
    """Values with the same fit that follow rules 1 and 2. Under constraints, the same values."""
    values = dict(values)
    if not program.constraints:
        zero_dependent_terms(null_space or NullSpace(program), values)
        _redistribute_among_blocks(program, values)
    return values


def centre_blocks(
    program: Program, values: Mapping[str, Array], names: Collection[str]
) -> BlockValues:
    """Values with the same fit in which the named blocks follow rule 3."""
    values = dict(values)
    for block in program.effect_blocks:
        if block.name in names and block.alias is not None:
            _move_to_alias(values, block, centre(program, block, values[block.name]))
    return values


def centre(program: Program, block: Block, values: Array) -> Array:
    """The median for the individuals' effects under a check loss, and otherwise the mean."""
    if block.name == EFFECTS and program.loss.estimates_quantiles:
        return _median(block, values)
    return _mean(block, values)


def exact_zeros(panel: Panel, params: Array, tolerance: float | Array) -> Array:
    """The coefficients, with zero for each that moves no fitted value beyond the tolerance."""
    source = panel.source
    if "largest" not in source.cache:
        source.cache["largest"] = largest_by_column(source.X)
    return np.where(tolerance >= (np.abs(params).T * source.cache["largest"]).T, 0.0, params)


def _with_exact_zeros(solution: Solution, values: BlockValues) -> Array:
    """Round negligible coefficients to zero, at a finer tolerance if that would raise the loss.

    The loss can rise if the effects offset a coefficient's error, and a few rows carry most weight.
    """
    program, panel, params = solution.program, solution.program.panel, values[PARAMS]
    rounded = exact_zeros(panel, params, solution.tolerance)
    is_exact_fit = abs(solution.objective) <= solution.tolerance * panel.weights.sum()
    if is_exact_fit or not np.count_nonzero(rounded - params):
        return rounded
    before, after = (
        program.loss.value(program.residuals_at(values | {PARAMS: b}), panel.weights)
        for b in (params, rounded)
    )
    if after - before <= LOSS_MARGIN * solution.stats.accuracy * solution.size:
        return rounded
    return exact_zeros(panel, params, solution.tolerance / 1000)


# Rule 1: collinear terms


@dataclass(frozen=True)
class _Centring:
    """The user's constraints, and Σ_k w_k β_k = 0 for some terms."""

    stated: Constraints | None
    terms: tuple[int, ...]

    def __call__(self, v: Variables) -> list[cp.Constraint]:
        stated = replace(v.program, constraints=self.stated).constraints_on(v)
        return [*stated, v.params[list(self.terms)] @ v.program.loss.weights == 0]


def zero_dependent_terms(null_space: NullSpace, values: BlockValues) -> None:
    """Apply rule 1 in place, to one fit or to a batch."""
    if not null_space.nullity:
        return
    program, single, joint = null_space.program, null_space.per_quantile, null_space.joint

    def move_to_blocks(vectors: Array, amounts: Array, blocks: Sequence[Block]) -> None:
        columns = vectors @ amounts.reshape(len(amounts), -1)
        moves = {PARAMS: -columns} | Absorber(blocks).fit(program.blocks[0].fitted(columns))
        _add(values, {name: move.reshape(-1, *amounts.shape[1:]) for name, move in moves.items()})

    if single.nullity:
        move_to_blocks(single.vectors, values[PARAMS][single.dependent], free_by_quantile(program))
    if joint.nullity:
        means = np.average(values[PARAMS][joint.dependent], 1, program.loss.weights, keepdims=True)
        move_to_blocks(joint.vectors, means, program.free)


# Rule 2: several free blocks


def _redistribute_among_blocks(program: Program, values: BlockValues) -> None:
    """Apply rule 2 in place: at each quantile, and then to the means over the quantiles."""
    if len(program.free) < 2:
        return
    varying = free_by_quantile(program)
    if len(varying) > 1:
        columns = {block.name: values[block.name].reshape(block.size, -1) for block in varying}
        _add(values, _redistribution(program, varying, columns))
    if len(program.free) > max(len(varying), 1):
        means = {}
        for block in program.free:
            mean = values[block.name] if block.shared else values[block.name] @ program.loss.weights
            means[block.name] = mean[:, None]
        _add(values, _redistribution(program, program.free, means))


def _redistribution(program: Program, blocks: Sequence[Block], values: BlockValues) -> BlockValues:
    """What to add to these blocks' values to reach the least sum of squares for the same fit."""
    absorber = Absorber(blocks)
    least = absorber.fit(absorber.fitted(values))
    if any(map(has_slopes, blocks)) and PARAMS not in program.penalized:
        least = _means_to_aliases(program.panel, absorber, least)
    return {name: least[name] - values.get(name, 0.0) for name in least}


def _means_to_aliases(panel: Panel, absorber: Absorber, values: BlockValues) -> BlockValues:
    """Centre each block after the first, if it has an alias, without changing the fit.

    A block's mean moves to its alias, which for g[x] is the coefficient of x. The result holds the
    blocks' new values, and under ``PARAMS`` the amounts to add to the coefficients.

    This matters if x is constant within a level of g[x]. That level's slope is then unidentified
    and is set to zero. After centring, zero means the average slope, whatever the solver returned.
    """
    aliased = [block for block in absorber.blocks[1:] if block.alias is not None]
    if not aliased:
        return values
    aliases = np.array([block.alias for block in aliased])
    columns = dense(rows_of(panel.source.X[:, aliases], panel.rows))
    sizes = np.sqrt(np.average(columns**2, axis=0, weights=panel.weights)).clip(TINY)[:, None]
    offsets = absorber.fit(columns / sizes.T)  # how the blocks absorb each alias's column

    def means(of: BlockValues) -> Array:
        return sizes * np.array([_mean(block, of[block.name]) for block in aliased])

    # Subtracting one alias's offsets can move several blocks' means, so solve for them jointly.
    amounts = linalg.pinv(means(offsets), atol=SINGULAR) @ means(values)
    params = np.zeros((len(panel.terms), amounts.shape[1]))
    np.add.at(params, aliases, amounts / sizes)
    return {name: values[name] - offsets[name] @ amounts for name in values} | {PARAMS: params}


def _add(values: BlockValues, changes: Mapping[str, Array]) -> None:
    """Add changes that have a column for each quantile, or one column for them all."""
    for name, change in changes.items():
        values[name] = values[name] + (change[:, 0] if values[name].ndim < change.ndim else change)


# Rule 3: the location of a block


def _move_to_alias(values: BlockValues, block: Block, level: Array) -> None:
    values[block.name] = values[block.name] - level
    values[PARAMS] = values[PARAMS].copy()
    values[PARAMS][block.alias] += level


def _projected(level: Array, basis: Array, program: Program) -> Array:
    """Project a block's location at each quantile on the shifts that leave the penalty unchanged.

    If the quantiles can only shift together, the result is the location's weighted mean over them.
    """
    if basis.shape[0] == basis.shape[1]:
        return level
    root = np.sqrt(program.loss.weights)
    return basis @ np.linalg.lstsq(root[:, None] * basis, root * level)[0]


def _mean(block: Block, values: Array) -> Array:
    """The weighted mean over the rows, without the levels that have no part in the fit."""
    weights = block.sums_of_squares
    if has_slopes(block):
        weights = block.totals(block.panel.weights) * (block.sums_of_squares > 0)
    weights = weights if weights.ndim == values.ndim else weights[:, None]
    return (weights * values).sum(axis=0) / np.maximum(weights.sum(axis=0), TINY)


def _median(block: Block, values: Array) -> Array:
    """The median over the individuals, weighted by their bootstrap weights if there are any."""
    counts = (block.sums_of_squares > 0) * (1.0 if block.multipliers is None else block.multipliers)
    counts = np.broadcast_to(
        counts if counts.ndim == values.ndim else counts[:, None], values.shape
    )
    columns = (array.reshape(block.size, -1).T for array in (values, counts))
    return np.array(list(map(weighted_median, *columns))).reshape(values.shape[1:])
