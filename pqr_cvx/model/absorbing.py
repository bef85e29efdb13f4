"""Weighted least squares on blocks of effects, without ever forming their dummies."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from pqr_cvx.arrays import Array, dense
from pqr_cvx.errors import SolverError
from pqr_cvx.model.blocks import Block

PRECISION = 1e-13  # of the normal equations, relative to each column's size


class Absorber:
    """Regression on the blocks' designs: Z₁ of the first block, and Z₂ of all the others.

    Z₁'WZ₁ is diagonal, so the first block is eliminated exactly, and conjugate gradients find the
    others. Of equal fits, it gives the one in which those others have the least sum of squares.
    """

    def __init__(self, blocks: Sequence[Block]) -> None:
        self.blocks = blocks

    def fit(self, columns: Array) -> dict[str, Array]:
        """Each block's values, by level and column of a matrix."""
        if not self.blocks:
            return {}
        first, *others = self.blocks
        values = {first.name: self._means(columns)}
        if not others:
            return values
        weights = first.panel.weights[:, None]
        left = columns - first.design @ values[first.name]
        sizes = np.sqrt((weights * columns**2).sum(axis=0))
        solved = self._conjugate_gradients(self._others.T @ (weights * left), sizes)
        values[first.name] -= self._inverse_mass[:, None] * (self._across @ solved)
        parts = np.split(solved, np.cumsum([block.size for block in others])[:-1])
        return values | {block.name: part for block, part in zip(others, parts, strict=True)}

    def fitted(self, values: dict[str, Array]) -> Any:
        return sum(block.design @ values[block.name] for block in self.blocks)

    def residuals(self, columns: Array) -> Array:
        """A vector or a matrix, less its fit on the blocks."""
        matrix = columns.reshape(len(columns), -1)
        return (matrix - self.fitted(self.fit(matrix))).reshape(columns.shape)

    def gram(self, columns: Any, weights: Array) -> Array:
        """R'WR, for the residuals R of a dense or sparse matrix. A sparse one stays sparse."""
        if isinstance(columns, np.ndarray):
            rooted = self.residuals(columns) * np.sqrt(weights)[:, None]
            return rooted.T @ rooted
        weighted = sparse.diags_array(weights) @ columns
        gram = columns.T @ weighted
        if not self.blocks:
            return dense(gram)
        sums = self.blocks[0].design.tocsr().T @ weighted
        means = sparse.diags_array(self._inverse_mass) @ sums
        left = dense(gram - sums.T @ means)
        if len(self.blocks) > 1:
            right = dense(self._others.T @ weighted - self._across.T @ means)
            left -= right.T @ self._conjugate_gradients(right, np.sqrt(gram.diagonal()))
        return left

    def _means(self, columns: Array) -> Array:
        first = self.blocks[0]
        return first.sums(columns * first.panel.weights[:, None]) * self._inverse_mass[:, None]

    @cached_property
    def _inverse_mass(self) -> Array:
        return _reciprocal(self.blocks[0].mass)

    @cached_property
    def _others(self) -> sparse.csr_array:
        """Z₂."""
        return sparse.hstack([block.design.tocsr() for block in self.blocks[1:]], format="csr")

    @cached_property
    def _weighted(self) -> sparse.csr_array:
        """WZ₂."""
        return sparse.diags_array(self.blocks[0].panel.weights) @ self._others

    @cached_property
    def _across(self) -> sparse.csr_array:
        """Z₁'WZ₂."""
        return sparse.csr_array(self.blocks[0].design.tocsr().T @ self._weighted)

    def _conjugate_gradients(self, right: Array, sizes: Array) -> Array:
        """Solve S θ = right for every column at once, where S = Z₂'WZ₂ with Z₁ swept out."""
        among, back = self._others.T @ self._weighted, self._across.T
        scale = _reciprocal(among.diagonal())[:, None]
        solution, residual = np.zeros(right.shape), right.copy()
        direction = scale * residual
        error = (residual * direction).sum(axis=0)
        for _ in range(20 * len(right) + 100):
            going = error > (PRECISION * sizes) ** 2
            if not going.any():
                return solution
            swept = self._inverse_mass[:, None] * (self._across @ direction)
            image = among @ direction - back @ swept
            curvature = (direction * image).sum(axis=0)
            # A direction that only rounding error tells from a flat one ends its column's search.
            going &= curvature > 1e-14 * (direction**2 * among.diagonal()[:, None]).sum(axis=0)
            step = going * error * _reciprocal(curvature)
            solution += step * direction
            residual -= step * image
            before, error = error, going * (scale * residual**2).sum(axis=0)
            direction = scale * residual + error * _reciprocal(before) * direction
        raise SolverError("The blocks of effects are too weakly connected to be told apart.")


def _reciprocal(values: Array) -> Array:
    """1 / values, and zero where they are not positive."""
    return np.divide(1, values, out=np.zeros(values.shape), where=values > 0)
