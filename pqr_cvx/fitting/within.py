"""Least squares with free effects in closed form, where an estimator needs it as a step."""

import numpy as np

from pqr_cvx.arrays import Array, times_rows
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import DataError
from pqr_cvx.fitting.convex import minimise
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.identification import normalise
from pqr_cvx.least_squares.regression import SweptRegression
from pqr_cvx.model import blocks
from pqr_cvx.model.blocks import EFFECTS, PARAMS
from pqr_cvx.model.losses import Squared
from pqr_cvx.model.program import Program

MOST_CELLS = 100_000_000  # of a sparse design that is made dense


def _program(panel: Panel, effects: bool) -> Program:
    names = [EFFECTS] if effects else []
    sharing = dict.fromkeys([*names, *(factor.name for factor in panel.factors)], True)
    return Program(Squared(), blocks.declared(panel, sharing))


class Within:
    """Weighted regressions of any outcomes on a panel's terms and effects, which are swept once.

    The effects are the blocks after the bar and, unless told not to, the individuals'. Each has a
    mean of zero, and a term that they absorb has a coefficient of zero. Outcomes are a matrix with
    a row for each of the panel's.
    """

    def __init__(self, panel: Panel, effects: bool = True) -> None:
        rows, columns = panel.design.shape
        if not isinstance(panel.design, np.ndarray) and rows * columns > MOST_CELLS:
            raise DataError(
                f"{columns:,} columns on {rows:,} rows are too many for this estimator. "
                'Move the categories after the bar, as in "y ~ x | firm".'
            )
        self.panel, self.program = panel, _program(panel, effects)
        self._regression = SweptRegression(self.program)

    def fit(self, outcomes: Array) -> Estimate:
        """The coefficients and the effects by outcome, with the residuals as its ``details``."""
        coefficients, levels, residuals = self._regression.fit(outcomes)
        values = {PARAMS: self.panel.source.basis @ coefficients, **levels}
        values = normalise.settled(self.program, values, swept=True)
        values = normalise.with_centred_blocks(self.program, values, open_levels=levels)
        return Estimate(values.pop(PARAMS), values, details=residuals)

    def residuals(self, outcomes: Array) -> Array:
        """The outcomes, less their fit."""
        return self._regression.fit(outcomes).residuals

    def influence(self, residuals: Array, fit: Estimate) -> Array:
        """(X~'WX~)⁻¹ x~ w r: each row's part in a fit's error, by row, term and outcome.

        An intercept that holds the effects' mean is that of the population of individuals.
        """
        panel, weighted = self.panel, times_rows(self.panel.weights, residuals)
        regression = self._regression
        to_terms = panel.source.basis @ regression.basis @ regression.inverse
        anchors = [block.anchor for block in self.program.free if block.anchor is not None]
        mean_effect = panel.source.intercept and set(anchors) == {0}
        if mean_effect:  # it is ȳ - x̄'b
            means = sum(
                normalise.centre(self.program, block, regression.levels[block.name])
                for block in self.program.free
            )
            to_terms[0] -= means @ regression.inverse
        else:
            to_terms[anchors] = np.nan
        # Column-major, since sums by cluster read one term and outcome at a time.
        influence = np.empty((len(weighted), len(to_terms), weighted.shape[1]), order="F")
        rows = np.matmul(to_terms, regression.swept.T, out=influence[:, :, 0].T).T
        for k in reversed(range(weighted.shape[1])):  # the first outcome's overwrites ``rows``
            np.multiply(rows, weighted[:, k, None], out=influence[:, :, k])
        if mean_effect:
            unexplained = residuals + regression.absorber.fitted(fit.blocks)
            influence[:, 0] += times_rows(panel.weights, unexplained) / panel.weights.sum()
        return influence


def within_regression(panel: Panel, effects: bool = True) -> Estimate:
    """``Within``'s fit of the panel's own outcome, in which every block is a vector."""
    if not isinstance(panel.design, np.ndarray):
        return minimise(_program(panel, effects))
    within = Within(panel, effects)
    fit = within.fit(panel.y[:, None])
    levels = {name: values[:, 0] for name, values in fit.blocks.items()}
    return Estimate(fit.params, levels, unidentified=normalise.unidentified(within.program))
