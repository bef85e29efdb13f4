"""The within regression: weighted least squares on a panel's terms and its free effects.

By the Frisch-Waugh-Lovell theorem, the coefficients are those of the regression of ỹ on X̃, where a
tilde marks a residual from the regression on the effects:

    b = (X̃'WX̃)⁻¹ X̃'W ỹ

Sandwich covariances need the same algebra, with densities for the weights W.
"""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import linalg

from pqr_cvx.arrays import Array, columns_of, times_rows, triangular_factor
from pqr_cvx.data.scaling import eigenvalues_exceed
from pqr_cvx.least_squares.absorb import Absorber, BlockValues, PartialledDesign
from pqr_cvx.least_squares.collinearity import dependencies
from pqr_cvx.model.program import Program
from pqr_cvx.tolerances import ILL_CONDITIONED, ROUNDING


class Regressed(NamedTuple):
    """Each has a column for each outcome."""

    coefficients: Array  # of the scaled design
    levels: BlockValues
    residuals: Array


class _Factor(NamedTuple):
    """R'R = X̃'WX̃, on a largest set of independent columns."""

    R: Array
    columns: Array
    well_conditioned: bool = False  # whether it is known to be


class WithinRegression:
    """Regressions on a program's terms and free blocks, under its own row weights or any others.

    An alias, and a term that the other terms and the effects explain, get a coefficient of zero.
    """

    def __init__(self, program: Program, weights: Array | None = None) -> None:
        panel, blocks = program.panel, program.free
        self.aliases = sorted({block.alias for block in blocks if block.alias is not None})
        omitted = {*self.aliases, *dependencies(panel, blocks).dependent}
        self._candidates = [j for j in range(len(panel.terms)) if j not in omitted]

        is_own = weights is None or np.array_equal(weights, panel.weights)
        if weights is not None and not is_own:
            panel = panel.with_weights(weights)
            blocks = [replace(block, panel=panel) for block in blocks]
        self.panel, self.weights, self.absorber = panel, panel.weights, Absorber(blocks)
        # X̃ is as large as a dense design, so it is not stored for each quantile's densities.
        self._stores_design = is_own and isinstance(panel.design, np.ndarray)

    def fit(self, outcomes: Array) -> Regressed:
        """The regression of each column of a matrix that has a row for each of the panel's."""
        design = self._design
        levels, residuals = self.absorber.partial_out(outcomes)
        b = np.zeros((len(self.panel.terms), outcomes.shape[1]))
        # A second step, of iterative refinement, recovers the digits that normal equations lose on
        # nearly collinear columns (Björck's (1987) corrected semi-normal equations).
        for _ in range(1 if self._factor.well_conditioned else 2):
            step = self._solve(design.columns.T @ times_rows(self.weights, residuals))
            b, residuals = b + step, residuals - design.columns @ step
        levels = {name: levels[name] - values @ b for name, values in design.levels.items()}
        return Regressed(b, levels, residuals)

    @property
    def rank(self) -> int:
        """The rank of X̃'WX̃."""
        return len(self._factor.columns)

    def solve(self, contrasts: Array) -> Array:
        """(X̃'WX̃)⁻¹ c in the scaled design's coordinates, for each column c of weights on terms."""
        return self._solve(self.panel.source.basis.T @ contrasts)

    def row_weights(self, contrasts: Array) -> Array:
        """h = X̃ (X̃'WX̃)⁻¹ c for each column c of weights on terms, so that c'b = h'Wy.

        Beside effects with a mean of zero, the intercept is ȳ - x̄'b.
        """
        on_slopes, on_mean = self._split_intercept(contrasts)
        solved = self.solve(on_slopes)
        # Transposed products come out column-major, which later sums by cluster read fastest.
        if self._stores_design:
            h = (solved.T @ self._design.columns.T).T
        else:
            h = (solved.T @ self.panel.design.T).T
            if self.absorber.blocks:
                h = self.absorber.residuals(h)
        for k in np.flatnonzero(on_mean):
            h[:, k] += on_mean[k] / self.weights.sum()
        return h

    def inverse_gram(self) -> Array:
        """(X̃'WX̃)⁻¹ by term, with the intercept as in ``row_weights``."""
        on_slopes, on_mean = self._split_intercept(np.eye(len(self.panel.terms)))
        inverse = (self.panel.source.basis.T @ on_slopes).T @ self.solve(on_slopes)
        return inverse + np.outer(on_mean, on_mean) / self.weights.sum()

    def _split_intercept(self, contrasts: Array) -> tuple[Array, Array]:
        """Write c'b as a contrast of the slopes plus a multiple of ȳ."""
        source = self.panel.source
        if not (source.intercept and 0 in self.aliases and contrasts[0].any()):
            return contrasts, np.zeros(contrasts.shape[1])
        by_source_row = np.bincount(self.panel.rows, self.weights, len(source.positions))
        means = by_source_row @ source.X / self.weights.sum()
        return contrasts - np.outer(means, contrasts[0]), contrasts[0]

    def _solve(self, right: Array) -> Array:
        """(X̃'WX̃)⁻¹ right on the independent columns, and zero on the others."""
        R, columns, _ = self._factor
        solved = np.zeros(right.shape)
        if len(columns):
            solved[columns] = linalg.cho_solve((R, False), right[columns], check_finite=False)
        return solved

    @cached_property
    def _design(self) -> PartialledDesign:
        return PartialledDesign(self.panel, self.absorber.blocks)

    @cached_property
    def _factor(self) -> _Factor:
        """The scaled design has columns of unit size, so tolerances are relative to Σ w."""
        columns, total = np.array(self._candidates, int), self.weights.sum()
        if not len(columns):
            return _Factor(np.zeros((0, 0)), columns)

        if not isinstance(self.panel.design, np.ndarray):
            gram = self.absorber.gram(self.panel.design[:, columns], self.weights)
            R, pivots, rank, _ = linalg.lapack.dpstrf(gram, tol=ROUNDING * total)
            return _Factor(np.asfortranarray(R[:rank, :rank]), columns[pivots[:rank] - 1])

        gram = self._design.gram[np.ix_(columns, columns)]
        if eigenvalues_exceed(gram, ILL_CONDITIONED * total):
            return _Factor(
                linalg.cholesky(gram, check_finite=False), columns, well_conditioned=True
            )

        # The Gram matrix has lost half the digits, so factor X̃ itself.
        partialled = columns_of(self._design.columns, self._candidates)
        R, pivots = linalg.qr(triangular_factor(partialled, self.weights), mode="r", pivoting=True)
        rank = np.count_nonzero(np.abs(R.diagonal()) > ROUNDING * np.sqrt(total))
        return _Factor(R[:rank, :rank], columns[pivots[:rank]])
