"""Pulling in wild outcomes and far bounds, which would swamp a solver's duality gap.

Where a row is linear, its residual's size does not move the optimum. So an outcome can move in for
as long as its residuals stay on the loss's linear tail, and a bound for as long as it stays slack.
"""

from dataclasses import replace

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.solvers import design
from pqr_cvx.solvers.problem import Problem
from pqr_cvx.solvers.scaling import Scaled

WILD = 100.0  # typical deviations of y, beyond which an outcome is pulled in


def pulled_in(problem: Problem, scaled: Scaled, limit: float) -> Problem:
    """The problem with nothing beyond the limit. It is the same object if nothing was."""
    if scaled.degree == 1 and scaled.widest > limit:
        reach = limit + _bend(problem)
        if scaled.widest > reach:
            problem = replace(problem, y=np.clip(problem.y, -reach, reach))
    b, _, hi, kappa = problem.terms.rows
    if len(b) and b.max() > limit:
        far = (b > limit) & (hi == 0) & (kappa == 0)
        if far.any():
            rows = problem.terms.rows._replace(b=np.where(far, limit, b))
            problem = replace(problem, terms=replace(problem.terms, rows=rows))
    return problem


def is_harmless(problem: Problem, pulled: Problem, z: Array, limit: float) -> bool:
    """Whether every row that was pulled in is, at z, still well on its linear side."""
    margin, moved = 1e-3 * limit, np.sign(problem.y - pulled.y) * (problem.weights > 0)
    if moved.any():
        at = np.flatnonzero(moved)
        if (design.residuals(pulled, z)[:, at] * moved[at] <= margin + _bend(problem)).any():
            return False
    terms = pulled.terms
    return bool(((terms.rows.b - terms.A @ z)[problem.terms.rows.b > terms.rows.b] > margin).all())


def _bend(problem: Problem) -> float:
    """The size of residual past which the loss is linear."""
    knot, lo, hi, kappa, _ = problem.pieces
    return float((np.abs(knot) + kappa * np.maximum(-lo, hi)).max())
