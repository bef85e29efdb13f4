"""The default grid of multiples of a penalty."""

from dataclasses import replace
from functools import cache

import numpy as np

from pqr_cvx import arguments
from pqr_cvx.arrays import Array
from pqr_cvx.errors import PenaltyError
from pqr_cvx.fitting.convex import minimise as solve
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.model.losses import Check as CheckLoss
from pqr_cvx.model.program import Program

POINTS = 25


def checked_lams(lams: object) -> Array:
    values = arguments.numbers("lams", lams)
    if values.min() < 0:
        raise PenaltyError(f"λ cannot be negative, and lams holds {values.min():g}.")
    return values


def multiplied(program: Program, lam: float) -> Program:
    return replace(program, penalty=program.penalty and program.penalty * lam)


def solve_at(program: Program, solver: str, lam: float) -> Estimate:
    return solve(multiplied(program, lam), solver)


def steepest_pull(program: Program, loss: CheckLoss) -> Array:
    """The steepest slope that the loss can have in each individual's effect."""
    mean = loss.weights @ loss.quantiles
    return program.panel.sums(program.panel.weights) * max(mean, 1 - mean)


def default_grid(program: Program, solver: str) -> Array:
    """Zero, then a geometric grid that ends where the fit stops changing."""
    top, span = None, 200
    if isinstance(program.loss, CheckLoss) and len(program.active) == 1:
        top = program.active[0].bound(steepest_pull(program, program.loss), program.panel)
    if top is None:
        top, span = _plateau(program, solver), 5000
    return np.r_[0, np.geomspace(top / span, top * 1.01, POINTS - 1)]


def _plateau(program: Program, solver: str) -> float:
    """The multiple past which the fitted values make the last 1% of their journey."""
    panel, free = program.panel, solve_at(program, solver, 0)

    @cache
    def fitted(lam: float) -> Array:
        return solve_at(program, solver, lam).fitted(panel)

    def settled(lam: float) -> bool:
        journey = np.abs(fitted(16 * lam) - free.fitted(panel)).mean()
        return bool(np.abs(fitted(16 * lam) - fitted(lam)).mean() <= journey / 100 + free.tolerance)

    # Start where the penalty on the free fit is as large as the loss, which follows the units of y.
    cost: float = abs(
        sum(map(np.sum, program.evaluate(free.effects, free.params)[: len(program.active)]))
    )
    size = program.loss.value(np.full((len(panel.y), 1), free.scale), panel.weights)
    lam = float(size / cost) if 0 < cost < np.inf else 1.0
    if settled(lam):
        for _ in range(12):
            if not settled(lam / 2):
                break
            lam /= 2
        return lam
    for _ in range(20):
        lam *= 2
        if settled(lam):
            break
    return lam
