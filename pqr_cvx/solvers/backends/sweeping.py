"""Least squares with no penalty, by sweeping the effects out. It is certified like any answer."""

import numpy as np

from pqr_cvx.least_squares.regression import SweptRegression
from pqr_cvx.model.blocks import PARAMS
from pqr_cvx.model.losses import Squared
from pqr_cvx.model.program import Program
from pqr_cvx.solvers.problem import Answer, Problem
from pqr_cvx.solvers.scaling import Scaled


def suits(program: Program, scaled: Scaled) -> bool:
    """Whether this is plain least squares, on the dense design that identification has swept."""
    if type(program.loss) is not Squared or program.active or program.constraints:
        return False
    panel = program.panel
    return isinstance(panel.design, np.ndarray) and scaled.basis is panel.source.basis


def solve(program: Program, problem: Problem, scaled: Scaled) -> Answer:
    coefficients, levels, residuals = SweptRegression(program).fit(problem.y[:, None])
    values = levels | {PARAMS: coefficients}
    z = [values[b.name][:, 0] * scaled.slope_sizes.get(b.name, 1) for b in program.blocks]
    slopes = residuals[:, 0] * problem.weights / problem.pieces.kappa.item()
    return Answer(np.concatenate(z), slopes[None, None], np.zeros(0), np.zeros(0))
