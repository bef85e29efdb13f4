"""Least squares with free effects in closed form, where an estimator needs it as a step."""

import numpy as np

from pqr_cvx.data.panel import Panel
from pqr_cvx.fitting.convex import minimise
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.model import blocks, identification, rank
from pqr_cvx.model.absorbing import Absorber
from pqr_cvx.model.blocks import EFFECTS, PARAMS
from pqr_cvx.model.losses import Squared
from pqr_cvx.model.program import Program


def within_regression(panel: Panel, effects: bool = True) -> Estimate:
    """y on the terms, the blocks after the bar and, unless told not to, the individuals' effects.

    Every block is a vector with a mean of zero. A term that they absorb has a coefficient of zero.
    """
    names = [EFFECTS] if effects else []
    sharing = dict.fromkeys([*names, *(factor.name for factor in panel.factors)], True)
    program = Program(Squared(), blocks.declared(panel, sharing))
    if not isinstance(panel.design, np.ndarray):
        return minimise(program)
    absorber, root = Absorber(program.free), np.sqrt(panel.weights)
    anchors = [block.anchor for block in program.free if block.anchor is not None]
    left_out = [*anchors, *rank.relations(panel, program.free).dependent]
    kept = np.setdiff1d(np.arange(len(panel.terms)), left_out)

    swept = absorber.residuals(np.column_stack([panel.y, panel.design[:, kept]])) * root[:, None]
    params = panel.source.basis[:, kept] @ np.linalg.lstsq(swept[:, 1:], swept[:, :1])[0]
    levels = absorber.fit(panel.y[:, None] - program.blocks[0].fitted(params))
    values = {PARAMS: params} | {name: level[:, 0] for name, level in levels.items()}
    values = identification.normalised(program, values, open_levels=sharing)
    return Estimate(values.pop(PARAMS), values, unidentified=identification.unidentified(program))
