"""Fits under adaptive and concave penalties: a pilot fit, then reweighted convex fits.

This is the local linear approximation of Zou and Li (2008). It reads only the program that it is
given, so that a bootstrap draw or a fold repeats every step.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pqr_cvx.arrays import Array, weighted_median
from pqr_cvx.fitting import robust_scale
from pqr_cvx.fitting.convex import minimise
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.fitting.tie_breaking import midpoints
from pqr_cvx.model.blocks import PARAMS, Block
from pqr_cvx.model.penalties import Penalty, Sum
from pqr_cvx.model.penalties.adaptive import Adaptive, Pilot, WeightedLasso
from pqr_cvx.model.penalties.base import equal_up_to_lam
from pqr_cvx.model.penalty_targets import term_positions
from pqr_cvx.model.program import Program

# The pilot's λ, as a fraction of one typical row's subgradient. It is small enough to leave what
# the data identify in place, and large enough for the solver to settle the rest.
PILOT_LAM = 0.01
ROWS_PER_SLOPE = 5  # with fewer, the design is high-dimensional, and the pilot takes the full λ
CONVERGED = 1e-3  # the change in the weights, relative to the largest, at which the steps end

Solve = Callable[[Penalty, Estimate | None], Estimate]  # from a penalty and a warm start


class PilotFit(NamedTuple):
    program: Program
    estimate: Estimate
    pilots: list[Pilot]  # one for each adaptive term


class Steps(NamedTuple):
    """An estimate's ``details``: how it was reached."""

    pilot: PilotFit
    taken: int  # how many fits came after the pilot
    last: Penalty  # the convex penalty whose optimum the estimate is


def minimise_in_steps(
    program: Program,
    solver: str = "auto",
    start: Estimate | None = None,
    centred: Collection[int] = (),
) -> Estimate:
    """``minimise``, for any penalty. Under an adaptive one, it gives the last step's optimum."""
    convex, adaptive = _convex_and_adaptive(program)
    if not adaptive:
        return minimise(program, solver, start, centred)

    def solve(penalty: Penalty, warm_start: Estimate | None) -> Estimate:
        return minimise(replace(program, penalty=penalty), solver, warm_start, centred)

    fit = start.details.pilot if start and isinstance(start.details, Steps) else None
    if fit is None or not _same_pilot(program, fit.program):
        fit = _pilot_fit(program, solve, fit.estimate if fit else start)

    estimate, taken = start or fit.estimate, 0
    terms = [part.given(pilot) for part, pilot in zip(adaptive, fit.pilots, strict=True)]
    while True:
        penalty = Sum(terms=(*convex, *terms))
        estimate = solve(penalty, estimate)
        taken += 1
        previous = list(terms)
        for k, (part, pilot) in enumerate(zip(adaptive, fit.pilots, strict=True)):
            if taken < part.steps:
                values = _values(program, part, estimate)
                terms[k] = part.given(pilot._replace(values=values))
        if all(map(_has_converged, previous, terms)):
            return replace(estimate, details=Steps(fit, taken, penalty))


def _convex_and_adaptive(program: Program) -> tuple[list[Penalty], list[Adaptive]]:
    """The penalty's terms that need no pilot estimate, and those that do."""
    adaptive = [part for part in program.active if isinstance(part, Adaptive) and part.is_adaptive]
    return [part for part in program.active if not part.is_adaptive], adaptive


def _has_converged(previous: Penalty, term: Penalty) -> bool:
    if isinstance(previous, WeightedLasso) and isinstance(term, WeightedLasso):
        return bool(np.abs(term.v - previous.v).max() <= CONVERGED * previous.v.max())
    return previous is term


def _same_pilot(one: Program, other: Program) -> bool:
    """Whether two programs differ only in λs that the pilot fit ignores, as along a path."""
    same = one.panel is other.panel and one.loss is other.loss
    if not same or one.constraints is not other.constraints:
        return False
    if one.layout.shapes != other.layout.shapes or len(one.active) != len(other.active):
        return False
    return all(
        part.is_adaptive
        and equal_up_to_lam(part, twin)
        and not _is_high_dimensional(one.block(part.on))
        for part, twin in zip(one.active, other.active, strict=True)
    )


def _is_high_dimensional(block: Block) -> bool:
    rows = len(block.panel.source.positions)  # the whole sample's, so that every fold agrees
    return block.name == PARAMS and block.size * ROWS_PER_SLOPE > rows


def _pilot_fit(program: Program, solve: Solve, start: Estimate | None) -> PilotFit:
    """The fit with a small lasso in place of each adaptive term. This choice of pilot is ours."""
    panel, loss = program.panel, program.loss
    convex, adaptive = _convex_and_adaptive(program)
    for part in adaptive:
        block = program.block(part.on)
        part.check_size(block.levels, 1 if block.shared else len(loss.weights))
    row_weight = weighted_median(panel.original.weights, panel.counts)

    def small_lam(error_sd: float) -> float:
        subgradient = (
            row_weight * error_sd * (loss.weights @ robust_scale.curvature(loss, error_sd))
        )
        return PILOT_LAM * subgradient

    # Under least squares the subgradient grows with the errors' scale. That of y is an upper
    # bound, so the fit is repeated for as long as its residuals call for a much smaller λ.
    lam, error_sd = np.inf, robust_scale.robust_sd(panel.y, panel.weights)
    while (smaller := small_lam(error_sd)) < lam / 4:
        lam = smaller
        lassos = [_pilot_lasso(program, part, lam) for part in adaptive]
        start = estimate = solve(Sum(terms=(*convex, *lassos)), start)
        central = _with_ties_broken(program, estimate)
        error_sd = robust_scale.residual_sd(panel, central, loss)
    pilots = [_pilot(program, part, central, error_sd) for part in adaptive]
    return PilotFit(program, estimate, pilots)


def _pilot_lasso(program: Program, part: Adaptive, small_lam: float) -> Penalty:
    block = program.block(part.on)
    v = part.prior_weights(block.levels) * _regressor_sd(program, part)
    lam = part.lam if _is_high_dimensional(block) else small_lam
    return WeightedLasso(lam, on=part.on, v=v[:, None])


def _is_almost_free(program: Program, block: Block) -> bool:
    """Whether the pilot's small lasso is all that penalizes or constrains this block."""
    parts = [part for part in program.active if program.block(part.on) is block]
    return bool(parts) and all(part.is_adaptive for part in parts) and not program.constraints


def _with_ties_broken(program: Program, estimate: Estimate) -> Estimate:
    """Each effect at the midpoint of its optimal interval, where the lasso chose an end."""
    for block in program.effect_blocks:
        if _is_almost_free(program, block):
            residuals = estimate.residuals(program.panel)
            central = midpoints(block, program.loss, estimate.blocks[block.name], residuals)
            estimate = replace(estimate, blocks={**estimate.blocks, block.name: central})
    return estimate


def _pilot(program: Program, part: Adaptive, estimate: Estimate, error_sd: float) -> Pilot:
    """What one term needs from the pilot fit. Effects are measured from their median."""
    block, loss = program.block(part.on), program.loss
    values, regressor_sd = _values(program, part, estimate), _regressor_sd(program, part)
    counts = np.ones(len(values)) if block.multipliers is None else block.multipliers
    if block.name == PARAMS:
        sum_of_squares = program.panel.weights.sum() * regressor_sd**2
    else:  # of one copy of each level
        sum_of_squares = block.sums_of_squares / np.where(counts > 0, counts, 1)
    penalized = counts * part.prior_weights(block.levels) * (sum_of_squares > 0)
    if block.alias is not None and _is_almost_free(program, block) and penalized.any():
        values = values - [weighted_median(column, penalized) for column in values.T]
    curvature = loss.weights * robust_scale.curvature(loss, error_sd)
    return Pilot(
        levels=block.levels,
        values=values,
        quantile_weights=np.ones(1) if block.shared else loss.weights,
        counts=counts,
        regressor_sd=regressor_sd[:, None],
        curvature=np.outer(sum_of_squares, curvature.sum() if block.shared else curvature),
        error_sd=error_sd,
    )


def _values(program: Program, part: Penalty, estimate: Estimate) -> Array:
    """What a term of the penalty acts on, as a matrix."""
    block = program.block(part.on)
    if block.name == PARAMS:
        return estimate.params[term_positions(part.on, program.panel)]
    return estimate.blocks[block.name].reshape(block.size, -1)


def _regressor_sd(program: Program, part: Penalty) -> Array:
    block = program.block(part.on)
    if block.name == PARAMS:
        return robust_scale.regressor_sd(block)[term_positions(part.on, program.panel)]
    return robust_scale.regressor_sd(block)
