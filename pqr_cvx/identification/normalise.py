"""What a program's data and penalty leave open, and the one rule that settles it.

Of all the values that give one fit at one cost, the reported ones are those in which:

1. a term that the others and the free effects explain has a coefficient of zero (where shared
   effects explain it, a weighted mean of zero over the quantiles);
2. the free blocks after the first have a mean of zero, and the least sum of squares;
3. a block whose level is open is centred on zero, and its anchor's coefficient takes the rest.

A term that rule 1 bears on is NaN, unless the user asked for that rule.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import linalg

from pqr_cvx.arrays import Array, dense, median, rows_of, weighted_median
from pqr_cvx.least_squares import collinearity
from pqr_cvx.least_squares.absorb import Absorber
from pqr_cvx.least_squares.collinearity import Relations
from pqr_cvx.model.blocks import EFFECTS, PARAMS, Block
from pqr_cvx.model.program import Program

BlockValues = dict[str, Array]  # by block, in the user's units
MANY_TERMS = 200  # past which a penalty on the slopes is trusted to hold each that it weighs


class Flat(NamedTuple):
    """Directions in which the coefficients can move without changing the objective."""

    each: Relations  # at each quantile by itself
    common: Relations  # only at all the quantiles together, since shared effects take up the move


def by_quantile(program: Program) -> list[Block]:
    """The free blocks that can follow one quantile alone."""
    several = len(program.loss.weights) > 1
    return [block for block in program.free if not (block.shared and several)]


def flat(program: Program) -> Flat:
    panel, among = program.panel, None
    if PARAMS in program.penalized and len(panel.terms) > MANY_TERMS:
        among = _unweighted(program)
    whole = _unopposed(program, collinearity.relations(panel, program.free, among))
    if not len(whole.dependent):
        return Flat(whole, whole)
    own = by_quantile(program)
    if len(own) == len(program.free):
        return Flat(whole, whole.of([]))
    each = _unopposed(program, collinearity.relations(panel, own, among))
    return Flat(each, whole.besides(each.dependent))


def _unweighted(program: Program) -> Array:
    """The intercept, and the slopes to which every penalty gives a weight of zero."""
    held = np.zeros(len(program.panel.terms), bool)
    for part, (_, shares) in zip(program.active, program.factored, strict=True):
        if program.block(part.on).name == PARAMS:
            held |= True if shares is None else shares.reshape(len(held), -1).any(axis=1)
    held[0] &= not program.panel.source.intercept
    return np.flatnonzero(~held)


def _unopposed(program: Program, found: Relations) -> Relations:
    """The relations along which the penalty on the slopes, if there is one, does not change."""
    if PARAMS not in program.penalized or not len(found.dependent):
        return found
    if all(plain.is_plain_norm for plain, _ in program.factored):  # each holds what it weighs
        weighed = np.delete(found.null, _unweighted(program), axis=0)
        return found.where(np.count_nonzero(weighed, axis=0) == 0)
    values = {name: np.zeros(shape) for name, shape in program.layout.shapes.items()}

    def cost(direction: Array) -> float:
        far = values | {PARAMS: values[PARAMS] + 1e6 * direction[:, None]}
        return sum(program.evaluate(part, far) for part in program.on_slopes)

    at_rest = cost(np.zeros(len(found.null)))
    level = [np.allclose([cost(v), cost(-v)], at_rest, atol=1e-6) for v in found.null.T]
    return found.where(np.array(level))


def _arbitrary(program: Program, accepted: Collection[int]) -> Array:
    """The flat directions, without those that the user has asked to settle by rule 1."""
    each, common = flat(program)
    if not len(common.dependent):
        return each.null
    return np.hstack([each.null, common.besides(accepted).null])


def unidentified(program: Program, accepted: Collection[int] = ()) -> Array:
    """By term: whether its value is arbitrary. Rule 1 is ``accepted`` for some dependent terms."""
    null = _arbitrary(program, accepted)
    arbitrary = (null != 0).sum(axis=1) > 0
    if program.free and null.size:
        # What the effects take up shifts their anchors too. A dummy with no rows shifts nothing.
        direction = null @ np.random.default_rng(0).uniform(1, 2, (null.shape[1], 1))
        coefficients, used = program.blocks[0], program.panel.weights > 0
        moved, size = coefficients.fitted(direction), np.abs(coefficients.fitted(np.abs(direction)))
        if np.abs(moved[used]).max() > 1e-6 * size[used].max():
            arbitrary[[b.anchor for b in program.free if b.anchor is not None]] = True
    return arbitrary


def settled(program: Program, values: BlockValues, swept: bool = False) -> BlockValues:
    """Values with the same fit that follow the first two rules, which constraints suspend.

    Values that were ``swept`` by an ``Absorber`` follow them already, unless a block holds slopes.
    """
    if program.constraints or (swept and not _has_slopes(program.free)):
        return values
    values = {name: block.copy() for name, block in values.items()}
    _zero_dependent_terms(program, values)
    _least_squares_blocks(program, values)
    return values


def _has_slopes(blocks: Sequence[Block]) -> bool:
    return any(block.design.values is not None for block in blocks)


def with_centred_blocks(
    program: Program,
    values: BlockValues,
    open_levels: Collection[str],
    one_level: Collection[str] = (),
) -> BlockValues:
    """Values with the same fit that follow the third rule.

    The blocks in ``one_level`` vary by quantile, but have one open level for all the quantiles.
    """
    values = values | {PARAMS: values[PARAMS].copy()}
    for block in program.effect_blocks:
        if block.name in open_levels and block.anchor is not None:
            level = centre(program, block, values[block.name])
            if block.name in one_level:
                level = level @ program.loss.weights
            values[block.name] = values[block.name] - level
            values[PARAMS][block.anchor] += level
    return values


def _add(values: BlockValues, changes: Mapping[str, Array]) -> None:
    for name, change in changes.items():
        values[name] += change[:, 0] if values[name].ndim == 1 else change


def _zero_dependent_terms(program: Program, values: BlockValues) -> None:
    each, common = flat(program)
    for found in (each, common):
        if not len(found.dependent):
            continue
        blocks = by_quantile(program) if found is each else program.free
        amounts = values[PARAMS][found.dependent]
        move = found.null @ (amounts if found is each else amounts @ program.loss.weights[:, None])
        values[PARAMS] -= move
        _add(values, Absorber(blocks).fit(program.blocks[0].fitted(move)))


def _least_squares_blocks(program: Program, values: BlockValues) -> None:
    own = by_quantile(program)
    if len(own) > 1:
        each = {block.name: values[block.name].reshape(block.size, -1) for block in own}
        _add(values, _redistribution(program, own, each))
    if len(program.free) > max(len(own), 1):
        means = {}
        for block in program.free:
            mean = values[block.name] if block.shared else values[block.name] @ program.loss.weights
            means[block.name] = mean[:, None]
        _add(values, _redistribution(program, program.free, means))


def _redistribution(program: Program, blocks: Sequence[Block], values: BlockValues) -> BlockValues:
    """What to add to these blocks' values to reach rule 2's for the same fit."""
    absorber = Absorber(blocks)
    least = absorber.fit(absorber.fitted(values))
    if _has_slopes(blocks) and PARAMS not in program.penalized:
        least = _without_means(program, absorber, least)
    return {name: least[name] - values.get(name, 0.0) for name in least}


def _without_means(program: Program, absorber: Absorber, values: BlockValues) -> BlockValues:
    """The absorber's values for the same fit, once the anchors have taken the later blocks' means.

    ``PARAMS`` has what they took. Without this step, a level of g[x] whose x never varies would get
    whichever slope the solver happened to leave in x's coefficient.
    """
    panel, anchored = program.panel, [b for b in absorber.blocks[1:] if b.anchor is not None]
    if not anchored:
        return values
    anchors = np.array([block.anchor for block in anchored])
    columns = dense(rows_of(panel.source.X[:, anchors], panel.rows))
    sizes = np.sqrt(np.average(columns**2, axis=0, weights=panel.weights)).clip(1e-300)[:, None]
    moves = absorber.fit(columns / sizes.T)

    def means(of: BlockValues) -> Array:
        return sizes * np.array([_mean(of[block.name], block) for block in anchored])

    amounts = linalg.pinv(means(moves), atol=1e-9) @ means(values)
    taken = np.zeros((len(panel.terms), amounts.shape[1]))
    np.add.at(taken, anchors, amounts / sizes)
    return {name: values[name] - moves[name] @ amounts for name in values} | {PARAMS: taken}


def centre(program: Program, block: Block, values: Array) -> Array:
    """The median level for the individuals' effects under a check loss, and otherwise the mean."""
    if block.name == EFFECTS and program.loss.estimates_quantiles:
        return _median(values, block)
    return _mean(values, block)


def _mean(values: Array, block: Block) -> Array:
    """The mean over the rows, without the levels that have no part in the fit."""
    rows = block.mass
    if block.design.values is not None:
        rows = block.totals(block.panel.weights) * (rows > 0)
    return rows @ values / rows.sum() if rows.any() else np.zeros(values.shape[1:])


def _median(values: Array, block: Block) -> Array:
    """The median over individuals, each counted as often as a resample holds it."""
    columns, shares = values.reshape(block.size, -1).T, block.shares
    if shares is None and block.panel.base is None:
        return np.array([median(column) for column in columns]).reshape(values.shape[1:])
    counts = (block.mass > 0) * (1.0 if shares is None else shares)
    medians = [weighted_median(column, counts) for column in columns]
    return np.array(medians).reshape(values.shape[1:])


def flat_move(program: Program, accepted: Collection[int]) -> BlockValues:
    """A random change in every unknown that leaves the sample's fit and the penalty as they are.

    A new row can be predicted only if this leaves its fit alone too.
    """
    rng = np.random.default_rng(0)
    null = _arbitrary(program, accepted)
    sizes = np.abs(program.blocks[0].fitted(np.abs(null))).max(axis=0, initial=0)
    move = {PARAMS: null @ (rng.uniform(1, 2, len(sizes)) / np.where(sizes > 0, sizes, 1))[:, None]}
    absorber = Absorber(program.free)
    noise = {block.name: rng.uniform(1, 2, (block.size, 1)) for block in program.free}
    taken_up = absorber.fit(program.blocks[0].fitted(move[PARAMS]) + absorber.fitted(noise))
    return move | {name: noise[name] - taken_up[name] for name in noise}


def seen_once(program: Program) -> list[tuple[Block, Array]]:
    """Rows that a free, shared effect has to itself, and that effect's block, in the order found.

    Such a row says nothing about the slopes. Left in, it would pull the quantiles together, since
    one effect cannot fit it at them all.
    """
    shared = [block for block in program.free if block.shared]
    if len(program.loss.weights) == 1 or not shared:
        return []
    found: list[tuple[Block, Array]] = []
    left, before = program.panel.weights > 0, -1
    while len(found) > before:
        before = len(found)
        for block in shared:
            codes, slope = block.design.codes, block.design.values
            counted = left if slope is None else left & (slope != 0)
            alone = block.totals(counted.astype(float)) == 1
            if alone.any():
                found.append((block, np.flatnonzero(counted & alone[codes])))
                left[found[-1][1]] = False
    if found and program.constraints:  # an effect that a constraint holds is not free
        v = program.variables()
        held = {id(x) for constraint in program.restrict(v) for x in constraint.variables()}
        found = [(block, rows) for block, rows in found if id(v.blocks[block.name]) not in held]
    return found if left.any() else []


def without_rows(program: Program, left_out: list[tuple[Block, Array]]) -> Program:
    """The program with a weight of zero on the rows that ``seen_once`` found."""
    if not left_out:
        return program
    panel, rows = program.panel, np.concatenate([rows for _, rows in left_out])
    key = ("without", rows.tobytes())
    if key not in panel.memo:
        weights = panel.weights.copy()
        weights[rows] = 0
        panel.memo[key] = replace(panel, weights=weights, base=panel.base or panel)
    return program.on(panel.memo[key])


def fit_rows(program: Program, values: BlockValues, left_out: list[tuple[Block, Array]]) -> None:
    """Give each row that was left out the effect that minimises its loss."""
    for block, rows in reversed(left_out):
        fitted = sum(b.fitted(values[b.name])[rows] for b in program.blocks)
        best = program.loss.best_shifts(program.panel.y[rows, None] - fitted)
        slope = block.design.entries[rows]
        values[block.name][block.design.codes[rows]] += best / slope
