"""The within regression as a step of another estimator, with normalised effects."""

import numpy as np

from pqr_cvx.arrays import Array, times_rows
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import DataError
from pqr_cvx.fitting.convex import minimise
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.identification.normalise import centre_blocks, minimum_norm
from pqr_cvx.identification.null_space import NullSpace
from pqr_cvx.least_squares.orthogonalise import has_slopes
from pqr_cvx.least_squares.within import WithinRegression
from pqr_cvx.model import blocks
from pqr_cvx.model.blocks import EFFECTS, PARAMS
from pqr_cvx.model.losses import Squared
from pqr_cvx.model.program import Program

MAX_CELLS = 100_000_000  # of a sparse design that is made dense: 800 MB


class Within:
    """Weighted regressions of any outcomes on a panel's terms and effects.

    The effects are the blocks after the bar and, unless ``effects`` is False, the individuals'.
    Each block has a mean of zero, and a term that they absorb has a coefficient of zero. Outcomes
    are a matrix with a row for each of the panel's.
    """

    def __init__(self, panel: Panel, effects: bool = True) -> None:
        rows, columns = panel.design.shape
        if not isinstance(panel.design, np.ndarray) and rows * columns > MAX_CELLS:
            raise DataError(
                f"{columns:,} columns on {rows:,} rows are too many for this estimator. "
                'Move the categories after the bar, as in "y ~ x | firm".'
            )
        self.panel, self.program = panel, _least_squares(panel, effects)
        self._regression = WithinRegression(self.program)
        self._has_slopes = any(map(has_slopes, self.program.free))

    def fit(self, outcomes: Array) -> Estimate:
        """The coefficients and the effects by outcome, with the residuals as its ``details``."""
        coefficients, levels, residuals = self._regression.fit(outcomes)
        values = {PARAMS: self.panel.source.basis @ coefficients, **levels}
        if self._has_slopes:  # otherwise the regression's values have the minimum norm already
            values = minimum_norm(self.program, values)
        values = centre_blocks(self.program, values, levels)
        return Estimate(values.pop(PARAMS), values, details=residuals)

    def residuals(self, outcomes: Array) -> Array:
        """The outcomes, less their fit."""
        return self._regression.fit(outcomes).residuals

    def influence(self, residuals: Array, fit: Estimate) -> Array:
        """(X̃'WX̃)⁻¹ x̃ w r: each row's part in a fit's error, by row, term and outcome.

        The intercept estimates the mean effect in the population, so the effects are part of its
        error. Beside a block of slopes it is no such mean, and all the aliases get NaN.
        """
        panel, regression = self.panel, self._regression
        h = regression.row_weights(np.eye(len(panel.terms)))
        weighted = times_rows(panel.weights, residuals)
        # Column-major, since sums by cluster read one term and outcome at a time.
        influence = np.multiply(h[:, :, None], weighted[:, None, :], order="F")
        if self._has_slopes:
            influence[:, regression.aliases] = np.nan
        elif regression.aliases:
            effects = regression.absorber.fitted(fit.blocks)
            influence[:, 0] += times_rows(panel.weights, effects) / panel.weights.sum()
        return influence


def within_regression(panel: Panel, effects: bool = True) -> Estimate:
    """``Within``'s fit of the panel's own outcome, in which every block is a vector."""
    if not isinstance(panel.design, np.ndarray):  # the solver keeps it sparse
        return minimise(_least_squares(panel, effects))
    within = Within(panel, effects)
    fit = within.fit(panel.y[:, None])
    levels = {name: values[:, 0] for name, values in fit.blocks.items()}
    return Estimate(fit.params, levels, unidentified=NullSpace(within.program).unidentified())


def _least_squares(panel: Panel, effects: bool) -> Program:
    names = [EFFECTS] if effects else []
    sharing = dict.fromkeys([*names, *(factor.name for factor in panel.factors)], True)
    return Program(Squared(), blocks.make_blocks(panel, sharing))
