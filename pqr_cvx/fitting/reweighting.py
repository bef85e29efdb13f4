"""The driver for penalties with steps: a first fit, then convex fits that learn from the last.

It reads nothing but the program that it is given, so a draw or a fold repeats every step.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pqr_cvx.arrays import Array, weighted_median
from pqr_cvx.fitting import scales
from pqr_cvx.fitting.convex import minimise
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.fitting.midpoints import midpoints
from pqr_cvx.model.blocks import PARAMS, Block
from pqr_cvx.model.penalties import Penalty, Sum
from pqr_cvx.model.penalties.base import alike
from pqr_cvx.model.penalties.stepped import Earlier, Entrywise, Stepped
from pqr_cvx.model.program import Program

LIGHT = 0.01  # the first fit's lasso, as a share of the pull of one typical row
ROWS_PER_SLOPE = 5  # with fewer, nearly free slopes are mostly noise, so the lasso has its full λ
SETTLED = 1e-3  # the change in the weights, relative to the largest, at which the steps end

Solve = Callable[[Penalty, Estimate | None], Estimate]


@dataclass(frozen=True, eq=False)
class FirstFit:
    """The first fit, and what each term with steps reads from it."""

    program: Program
    estimate: Estimate
    seen: list[Earlier]


class Steps(NamedTuple):
    """An estimate's ``details``: how it was reached."""

    first: FirstFit
    taken: int  # how many fits came after the first
    last: Penalty  # the convex penalty whose optimum the estimate is


def minimise_in_steps(
    program: Program,
    solver: str = "auto",
    start: Estimate | None = None,
    centred: Collection[int] = (),
) -> Estimate:
    """``minimise``, for any penalty. With steps, the estimate is the last one's optimum."""
    convex, stepped = _split(program)
    if not stepped:
        return minimise(program, solver, start, centred)

    def solve(penalty: Penalty, guess: Estimate | None) -> Estimate:
        return minimise(replace(program, penalty=penalty), solver, guess, centred)

    earlier = start.details.first if start and isinstance(start.details, Steps) else None
    if earlier and _same_first_fit(program, earlier.program):
        first = earlier
    else:
        first = _first_fit(program, solve, earlier.estimate if earlier else start)

    estimate, count = start or first.estimate, 0
    terms = [part.after(fit) for part, fit in zip(stepped, first.seen, strict=True)]
    while True:
        penalty = Sum(terms=(*convex, *terms))
        estimate = solve(penalty, estimate)
        count += 1
        before = list(terms)
        for k, (part, fit) in enumerate(zip(stepped, first.seen, strict=True)):
            if count < part.steps:
                values = _values(program.block(part.on), estimate)
                terms[k] = part.after(fit._replace(values=values))
        if all(map(_settled, before, terms)):
            return replace(estimate, details=Steps(first, count, penalty))


def _split(program: Program) -> tuple[list[Penalty], list[Stepped]]:
    """The convex terms, and those with steps."""
    stepped = [part for part in program.active if isinstance(part, Stepped) and part.has_steps]
    return [part for part in program.active if not part.has_steps], stepped


def _settled(before: Penalty, after: Penalty) -> bool:
    if isinstance(before, Entrywise) and isinstance(after, Entrywise):
        return bool(np.abs(after.v - before.v).max() <= SETTLED * before.v.max())
    return before is after


def _same_first_fit(one: Program, other: Program) -> bool:
    """Whether two programs differ only in λs that the first fit ignores, as along a path."""
    same = one.panel is other.panel and one.loss is other.loss
    if not same or one.constraints is not other.constraints:
        return False
    if one.layout.shapes != other.layout.shapes or len(one.active) != len(other.active):
        return False
    return all(
        part.has_steps and alike(part, twin) and not _crowded(one.block(part.on))
        for part, twin in zip(one.active, other.active, strict=True)
    )


def _crowded(block: Block) -> bool:
    rows = len(block.panel.source.positions)  # the whole sample's, so that every fold agrees
    return block.name == PARAMS and block.size * ROWS_PER_SLOPE > rows


def _first_fit(program: Program, solve: Solve, start: Estimate | None) -> FirstFit:
    """The fit with a light lasso in place of each term with steps.

    That leaves alone what the data identify, and settles the rest as a sparse penalty would.
    """
    panel, loss = program.panel, program.loss
    convex, stepped = _split(program)
    for part in stepped:
        block = program.block(part.on)
        part.require_room(block.levels, 1 if block.shared else len(loss.weights))
    weight = weighted_median((panel.base or panel).weights, panel.copies)
    scale = scales.deviation(panel.y, panel.weights)
    curvature, light = scales.curvature(loss, scale), np.inf
    # Under least squares a row's pull follows the errors' scale, at which y's is only a guess.
    while (lighter := LIGHT * weight * scale * (loss.weights @ curvature)) < light / 4:
        light = lighter
        lassos = [_lasso(program, part, light) for part in stepped]
        estimate = start = solve(Sum(terms=(*convex, *lassos)), start)
        middle = _at_midpoints(program, estimate)
        scale = scales.error_scale(panel, middle, loss)
        curvature = scales.curvature(loss, scale)
    seen = [_earlier(program, part, middle, scale, curvature) for part in stepped]
    return FirstFit(program, estimate, seen)


def _lasso(program: Program, part: Stepped, light: float) -> Penalty:
    block = program.block(part.on)
    v = part.prior(block.levels) * scales.spreads(block)
    return Entrywise(part.lam if _crowded(block) else light, on=part.on, v=v[:, None])


def _nearly_free(program: Program, block: Block) -> bool:
    """Whether nothing but the light lasso held this block of effects in the first fit."""
    parts = [part for part in program.active if program.block(part.on) is block]
    return bool(parts) and all(part.has_steps for part in parts) and not program.constraints


def _at_midpoints(program: Program, estimate: Estimate) -> Estimate:
    """The light lasso picks the end of an interval that is nearest zero. Take its middle."""
    for block in program.effect_blocks:
        if _nearly_free(program, block):
            residuals = estimate.residuals(program.panel)
            middle = midpoints(block, program.loss, estimate.blocks[block.name], residuals)
            estimate = replace(estimate, blocks={**estimate.blocks, block.name: middle})
    return estimate


def _earlier(
    program: Program, part: Stepped, estimate: Estimate, scale: float, curvature: Array
) -> Earlier:
    """What a term reads from the first fit. ``curvature`` is that of one row, by quantile."""
    block, loss = program.block(part.on), program.loss
    values, spread = _values(block, estimate), scales.spreads(block)
    copies = np.ones(len(values)) if block.shares is None else block.shares
    if block.name == PARAMS:
        mass = program.panel.weights.sum() * spread**2
    else:
        mass = block.mass / np.where(copies > 0, copies, 1)
    counted = copies * part.prior(block.levels) * (mass > 0)
    if block.anchor is not None and _nearly_free(program, block) and counted.any():
        values = values - [weighted_median(column, counted) for column in values.T]
    by_column = loss.weights @ curvature if block.shared else loss.weights * curvature
    return Earlier(
        levels=block.levels,
        values=values,
        weights=np.ones(1) if block.shared else loss.weights,
        copies=copies,
        spread=spread[:, None],
        curvature=np.outer(mass, by_column),
        scale=scale,
    )


def _values(block: Block, estimate: Estimate) -> Array:
    """What a penalty on this block acts on, as a matrix."""
    if block.name == PARAMS:
        return estimate.params[int(block.panel.source.intercept) :]
    return estimate.blocks[block.name].reshape(block.size, -1)
