"""Unpenalized least squares in closed form, by sweeping out the effects (Frisch-Waugh-Lovell)."""

import numpy as np

from pqr_cvx.least_squares.within import WithinRegression
from pqr_cvx.model.blocks import PARAMS
from pqr_cvx.model.losses import Squared
from pqr_cvx.model.program import Program
from pqr_cvx.solvers.problem import Answer, Problem
from pqr_cvx.solvers.scaling import Scaled


def suits(program: Program, scaled: Scaled) -> bool:
    """Whether this is plain least squares, on the panel's own dense design."""
    if type(program.loss) is not Squared or program.active or program.constraints:
        return False
    panel = program.panel
    is_own_design = scaled.basis is panel.source.basis and not scaled.weak_directions
    return is_own_design and isinstance(panel.design, np.ndarray)


def solve(program: Program, problem: Problem, scaled: Scaled) -> Answer:
    """The optimum, with the loss's derivative at each residual as its multiplier."""
    coefficients, levels, residuals = WithinRegression(program).fit(problem.y[:, None])
    values = scaled.orthogonalised.transform(levels) | {PARAMS: coefficients}
    z = [values[b.name][:, 0] * scaled.slope_sizes.get(b.name, 1) for b in program.blocks]
    loss_dual = residuals[:, 0] * problem.weights / problem.pieces.kappa.item()
    return Answer(np.concatenate(z), loss_dual[None, None], np.zeros(0), np.zeros(0))
