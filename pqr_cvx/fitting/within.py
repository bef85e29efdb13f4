"""Least squares with free effects in closed form, where an estimator needs it as a step."""

from collections.abc import Mapping

import numpy as np

from pqr_cvx.arrays import Array, columns_of, dense, times_rows, triangular_factor
from pqr_cvx.data import scaling
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import DataError
from pqr_cvx.fitting.convex import minimise
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.model import blocks, identification, rank
from pqr_cvx.model.absorbing import Absorber, SweptDesign
from pqr_cvx.model.blocks import EFFECTS, Block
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
        self.panel, self.program = panel, _program(panel, effects)
        self._absorber = Absorber(self.program.free)
        anchors = {block.anchor for block in self.program.free}
        left_out = anchors | set(rank.relations(panel, self.program.free).dependent.tolist())
        kept = [j for j in range(len(panel.terms)) if j not in left_out]
        if not isinstance(panel.design, np.ndarray) and len(panel.y) * len(kept) > MOST_CELLS:
            raise DataError(
                f"{len(kept):,} columns on {len(panel.y):,} rows are too many for this estimator. "
                'Move the categories after the bar, as in "y ~ x | firm".'
            )
        design, basis = SweptDesign(panel, self.program.free), dense(panel.source.basis[:, kept])
        levels = {name: values[:, kept] for name, values in design.levels.items()}
        swept, gram = columns_of(design.columns, kept), design.gram[kept][:, kept]
        if kept and np.linalg.eigvalsh(gram)[0] <= scaling.ILL * panel.weights.sum():
            # Nearly collinear columns give way to orthogonal ones with the same span.
            turn = np.linalg.inv(triangular_factor(swept, panel.weights))
            swept, basis = swept @ turn, basis @ turn
            levels = {name: values @ turn for name, values in levels.items()}
            gram = swept.T @ times_rows(panel.weights, swept)
        self._swept, self._levels, self._basis = swept, levels, basis
        self._inverse = np.linalg.inv(gram)

    def fit(self, outcomes: Array) -> Estimate:
        """The coefficients and the effects by outcome, with the residuals as its ``details``."""
        own = self._absorber.fit(outcomes)
        swept = self._absorber.less(outcomes, own)
        slopes = self._inverse @ (self._swept.T @ times_rows(self.panel.weights, swept))
        params = self._basis @ slopes
        levels = {name: own[name] - self._levels[name] @ slopes for name in own}
        for block in self.program.free:
            if block.anchor is not None:
                mean = self._mean(block, levels)
                levels[block.name] -= mean
                params[block.anchor] += mean
        return Estimate(params, levels, details=swept - self._swept @ slopes)

    def _mean(self, block: Block, levels: Mapping[str, Array]) -> Array:
        return identification.centre(self.program, block, levels[block.name])

    def residuals(self, outcomes: Array) -> Array:
        """The outcomes, less their fit."""
        return self.fit(outcomes).details

    def influence(self, residuals: Array, fit: Estimate) -> Array:
        """(X~'WX~)⁻¹ x~ w r: each row's part in a fit's error, by row, term and outcome.

        An intercept that holds the effects' mean is that of the population of individuals.
        """
        panel, weighted = self.panel, times_rows(self.panel.weights, residuals)
        to_terms = self._basis @ self._inverse
        anchors = [block.anchor for block in self.program.free if block.anchor is not None]
        mean_effect = panel.source.intercept and set(anchors) == {0}
        if mean_effect:  # it is ȳ - x̄'b
            means = sum(self._mean(block, self._levels) for block in self.program.free)
            to_terms[0] -= means @ self._inverse
        else:
            to_terms[anchors] = np.nan
        # Column-major, since sums by cluster read one term and outcome at a time.
        rows = (to_terms @ self._swept.T).T
        influence = np.multiply(rows[:, :, None], np.asfortranarray(weighted)[:, None], order="F")
        if mean_effect:
            unexplained = residuals + self._absorber.fitted(fit.blocks)
            influence[:, 0] += times_rows(panel.weights, unexplained) / panel.weights.sum()
        return influence


def within_regression(panel: Panel, effects: bool = True) -> Estimate:
    """``Within``'s fit of the panel's own outcome, in which every block is a vector."""
    if not isinstance(panel.design, np.ndarray):
        return minimise(_program(panel, effects))
    within = Within(panel, effects)
    fit = within.fit(panel.y[:, None])
    levels = {name: values[:, 0] for name, values in fit.blocks.items()}
    return Estimate(fit.params, levels, unidentified=identification.unidentified(within.program))
