"""Least squares with free effects in closed form, where an estimator needs it as a step."""

from functools import cached_property

import numpy as np

from pqr_cvx.arrays import Array, dense
from pqr_cvx.data import scaling
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import DataError
from pqr_cvx.fitting.convex import minimise
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.model import blocks, identification, rank
from pqr_cvx.model.absorbing import Absorber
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
        swept = self._absorber.residuals(dense(panel.design[:, kept]))
        to_orthonormal = np.linalg.inv(_triangular(swept, panel.weights))
        self._orthonormal = swept @ to_orthonormal  # Q, with Q'WQ = I
        self._to_terms = panel.source.basis[:, kept] @ to_orthonormal

    def _along(self, outcomes: Array) -> Array:
        return self._orthonormal.T @ (outcomes * self.panel.weights[:, None])

    def residuals(self, outcomes: Array) -> Array:
        """The outcomes, less their fit."""
        swept = self._absorber.residuals(outcomes)
        return swept - self._orthonormal @ self._along(swept)

    def fit(self, outcomes: Array) -> Estimate:
        """The coefficients and the effects, with a column for each outcome."""
        params = self._to_terms @ self._along(self._absorber.residuals(outcomes))
        levels = self._absorber.fit(outcomes - self.program.blocks[0].fitted(params))
        for block in self.program.free:
            if block.anchor is not None:
                mean = identification.centre(self.program, block, levels[block.name])
                levels[block.name] -= mean
                params[block.anchor] += mean
        return Estimate(params, levels)

    @cached_property
    def rows(self) -> Array:
        """W X~ (X~'W X~)⁻¹, by row and term: how far each row's outcome moves each coefficient."""
        return (self._orthonormal @ self._to_terms.T) * self.panel.weights[:, None]

    def influence(self, residuals: Array, fit: Estimate) -> Array:
        """Each row's part in a fit's sampling error, by row, term and outcome.

        An intercept that holds the effects' mean is that of the population of individuals.
        """
        influence = self.rows[:, :, None] * residuals[:, None, :]
        shares = self.panel.weights / self.panel.weights.sum()
        anchors = {block.anchor for block in self.program.free if block.anchor is not None}
        if anchors == {0} and self.panel.source.intercept:
            unexplained = residuals + self._absorber.fitted(dict(fit.blocks))
            means = shares @ self.panel.source.X[self.panel.rows]
            through_slopes = self.rows[:, 1:] @ means[1:]
            influence[:, 0] = shares[:, None] * unexplained - through_slopes[:, None] * residuals
        else:
            influence[:, list(anchors)] = np.nan
        return influence


def _triangular(columns: Array, weights: Array) -> Array:
    """R, with R'R = X'WX."""
    rooted = columns * np.sqrt(weights)[:, None]
    gram = rooted.T @ rooted
    if len(gram) and np.linalg.eigvalsh(gram)[0] <= scaling.ILL * weights.sum():
        return np.asarray(np.linalg.qr(rooted, mode="r"))
    return np.linalg.cholesky(gram).T


def within_regression(panel: Panel, effects: bool = True) -> Estimate:
    """``Within``'s fit of the panel's own outcome, in which every block is a vector."""
    if not isinstance(panel.design, np.ndarray):
        return minimise(_program(panel, effects))
    within = Within(panel, effects)
    fit = within.fit(panel.y[:, None])
    levels = {name: values[:, 0] for name, values in fit.blocks.items()}
    return Estimate(fit.params, levels, unidentified=identification.unidentified(within.program))
