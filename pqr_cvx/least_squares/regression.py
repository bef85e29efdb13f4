"""Least squares on a panel's terms and free effects, in closed form."""

from typing import NamedTuple

import numpy as np

from pqr_cvx.arrays import Array, columns_of, times_rows, triangular_factor
from pqr_cvx.data import scaling
from pqr_cvx.least_squares import collinearity
from pqr_cvx.least_squares.absorb import Absorber, SweptDesign
from pqr_cvx.model.program import Program


class Regressed(NamedTuple):
    """Each has a column for each outcome."""

    coefficients: Array  # of the scaled design
    levels: dict[str, Array]  # by block
    residuals: Array


class SweptRegression:
    """Frisch, Waugh and Lovell: sweep the free effects out, and regress on what is left.

    A block's anchor, and a term that the others and the effects explain, get a coefficient of zero.
    ``swept`` spans the rest, X̃, with the blocks' ``levels`` in each of its columns' fits.
    ``inverse`` is (X̃'WX̃)⁻¹, and ``basis`` turns coefficients of X̃ into the scaled design's.
    """

    def __init__(self, program: Program) -> None:
        panel, free = program.panel, program.free
        self.weights, self.absorber = panel.weights, Absorber(free)
        left_out = {block.anchor for block in free} | {
            *collinearity.relations(panel, free).dependent
        }
        kept = [j for j in range(len(panel.terms)) if j not in left_out]
        design, basis = SweptDesign(panel, free), columns_of(np.eye(len(panel.terms)), kept)
        levels = {name: columns_of(values, kept) for name, values in design.levels.items()}
        swept, gram = columns_of(design.columns, kept), design.gram.take(kept, 0).take(kept, 1)
        if kept and not scaling.eigenvalues_exceed(gram, scaling.ILL * panel.weights.sum()):
            # Nearly collinear columns give way to orthogonal ones with the same span.
            turn = np.linalg.inv(triangular_factor(swept, panel.weights))
            swept, basis = swept @ turn, basis @ turn
            levels = {name: values @ turn for name, values in levels.items()}
            gram = swept.T @ times_rows(panel.weights, swept)
        self.swept, self.levels, self.basis = swept, levels, basis
        self.inverse = np.linalg.inv(gram)

    def fit(self, outcomes: Array) -> Regressed:
        """The regression of each column of a matrix that has a row for each of the panel's."""
        own = self.absorber.fit(outcomes)
        left = self.absorber.less(outcomes, own)
        slopes = self.inverse @ (self.swept.T @ times_rows(self.weights, left))
        levels = {name: own[name] - self.levels[name] @ slopes for name in own}
        return Regressed(self.basis @ slopes, levels, left - self.swept @ slopes)
