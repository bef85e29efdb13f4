"""How much each row counts towards a coefficient in weighted least squares with free effects."""

from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy.linalg import lapack

from pqr_cvx.arrays import Array, dense, times_rows
from pqr_cvx.data.matrices import sums_of_squares
from pqr_cvx.least_squares.absorb import Absorber, SweptDesign
from pqr_cvx.model.program import Program

AT_ONCE = 4_000_000  # the most entries of a rows-by-terms matrix that are held at a time


def chunks(terms: int, rows: int) -> list[Array]:
    """The terms, in groups small enough to hold a column of rows for each."""
    size = max(AT_ONCE // rows, 1)
    return [np.arange(start, min(start + size, terms)) for start in range(0, terms, size)]


def picking(terms: Array, count: int) -> Array:
    """The columns of the identity matrix that pick out these terms."""
    return (np.arange(count)[:, None] == terms).astype(float)


class Projection:
    """X̃ (X̃'DX̃)⁻¹, where X̃ is the design less its fit on the free effects under row weights D."""

    def __init__(self, program: Program, weights: Array | None = None) -> None:
        if weights is not None and np.array_equal(weights, program.panel.weights):
            weights = None  # the design that the fit swept will serve
        if weights is not None and program.free:
            program = program.on(replace(program.panel, weights=weights))
        self.panel, self.absorber = program.panel, Absorber(program.free)
        self.weights = self.panel.weights if weights is None else weights
        self.anchors = sorted({b.anchor for b in program.free if b.anchor is not None})
        shared = weights is None and program.free and isinstance(self.panel.design, np.ndarray)
        self._swept = SweptDesign(self.panel, program.free) if shared else None

    @cached_property
    def _factor(self) -> tuple[Array, Array, Array]:
        """The Cholesky factor of X̃'DX̃ on a largest independent set of columns, and their scale."""
        Z, swept = self.panel.design, self._swept
        size = np.sqrt(sums_of_squares(times_rows(np.sqrt(self.weights), Z)))
        size[size == 0] = 1
        gram = swept.gram if swept else self.absorber.gram(Z, self.weights)
        gram = gram / np.outer(size, size)
        U, pivots, rank, _ = lapack.dpstrf(gram, tol=1e-12)
        kept = pivots[: rank if gram.diagonal().max() > 1e-12 else 0] - 1
        return np.asfortranarray(U[: len(kept), : len(kept)]), kept, size[kept, None]

    @property
    def rank(self) -> int:
        return len(self._factor[1])

    def solve(self, contrasts: Array) -> Array:
        """(X̃'DX̃)⁻¹ c in the scaled design's coordinates, for each column c of weights on terms."""
        U, kept, size = self._factor
        right = self.panel.source.basis.T @ contrasts
        solved = np.zeros(right.shape)
        if len(kept):
            solved[kept] = lapack.dpotrs(U, right[kept] / size)[0] / size
        return solved

    def rows(self, contrasts: Array) -> Array:
        """X̃ (X̃'DX̃)⁻¹ c. Beside effects with a mean of zero, the intercept is ȳ - x̄'β."""
        contrasts, level = self._split(contrasts)
        solved = self.solve(contrasts).T
        if self._swept:
            swept = (solved @ self._swept.columns.T).T
        else:
            swept = (solved @ self.panel.design.T).T
            if self.absorber.blocks:
                swept -= self.absorber.fitted(self.absorber.fit(swept))
        for k in level.nonzero()[0]:
            swept[:, k] += level[k] / self.weights.sum()
        return swept

    def inverse(self) -> Array:
        """(X̃'DX̃)⁻¹ by term: the D-weighted cross-products of ``rows``, without the rows."""
        contrasts, level = self._split(np.eye(len(self.panel.terms)))
        swept = (self.panel.source.basis.T @ contrasts).T @ self.solve(contrasts)
        return swept + np.outer(level, level) / self.weights.sum()

    def _split(self, contrasts: Array) -> tuple[Array, Array]:
        """Weights on the terms, as weights on the swept terms and on ȳ."""
        if self.panel.source.intercept and 0 in self.anchors and contrasts[0].any():
            return contrasts - np.outer(self._means, contrasts[0]), contrasts[0]
        return contrasts, np.zeros(contrasts.shape[1])

    def alone(self, terms: Array) -> Array:
        """The same for each term in a regression of its own, beside the effects if it can be."""
        X = dense(self.panel.source.X[:, terms][self.panel.rows])
        centred = X - self.weights @ X / self.weights.sum()
        for narrower in (centred, self.absorber.residuals(centred)):
            X = np.where(self.weights @ narrower**2 > 1e-18 * (self.weights @ X**2), narrower, X)
        return X / np.maximum(self.weights @ X**2, 1e-300)

    @cached_property
    def _means(self) -> Array:
        source = self.panel.source
        by_row = np.bincount(self.panel.rows, self.weights, len(source.positions))
        return by_row @ source.X / self.weights.sum()
