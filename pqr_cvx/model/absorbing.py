"""Weighted least squares on blocks of effects, without ever forming their dummies."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from pqr_cvx.arrays import Array, Indicators, dense, times_rows
from pqr_cvx.data.panel import Panel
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
        weighted = times_rows(first.panel.weights, columns)
        means = first.sums(weighted) * self._inverse_mass[:, None]
        if not others:
            return {first.name: means}
        right = np.vstack([block.sums(weighted) for block in others]) - self._across.T @ means
        solved = self._conjugate_gradients(right, np.sqrt(np.einsum("ij,ij->j", weighted, columns)))
        values = {first.name: means - self._inverse_mass[:, None] * (self._across @ solved)}
        parts = np.split(solved, np.cumsum([block.size for block in others])[:-1])
        return values | {block.name: part for block, part in zip(others, parts, strict=True)}

    def fitted(self, values: Mapping[str, Array]) -> Any:
        return sum(block.design @ values[block.name] for block in self.blocks)

    def less(self, columns: Array, values: Mapping[str, Array]) -> Array:
        """A matrix less the blocks at these values. A column at a time stays in the cache."""
        left = np.array(columns, float, order="F")
        for j, column in enumerate(left.T):
            for block in self.blocks:
                column -= block.design @ values[block.name][:, j]
        return left

    def residuals(self, columns: Array) -> Array:
        """A vector or a matrix, less its fit on the blocks."""
        matrix = columns.reshape(len(columns), -1)
        return self.less(matrix, self.fit(matrix)).reshape(columns.shape)

    def gram(self, columns: Any, weights: Array) -> Array:
        """R'WR, for the residuals R of a dense or sparse matrix X.

        R is never formed, so the rounding error is relative to X'WX.
        """
        weighted = times_rows(weights, columns)
        gram = columns.T @ weighted
        if not self.blocks:
            return dense(gram)
        first, *others = (_sums(block, weighted) for block in self.blocks)
        means = first * self._inverse_mass[:, None]
        left = dense(gram - first.T @ means)
        if others:
            right = np.vstack([dense(sums) for sums in others]) - dense(self._across.T @ means)
            left -= right.T @ self._conjugate_gradients(right, np.sqrt(gram.diagonal()))
        return left

    @cached_property
    def _inverse_mass(self) -> Array:
        return _reciprocal(self.blocks[0].mass)

    @cached_property
    def _across(self) -> Any:
        """Z₁'WZ₂."""
        return _crossed(self.blocks[:1], self.blocks[1:])

    @cached_property
    def _among(self) -> Any:
        """Z₂'WZ₂."""
        return _crossed(self.blocks[1:], self.blocks[1:])

    def _conjugate_gradients(self, right: Array, sizes: Array) -> Array:
        """Solve S θ = right for every column at once, where S = Z₂'WZ₂ with Z₁ swept out."""
        among, back = self._among, self._across.T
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


def _sums(block: Block, columns: Any) -> Any:
    """Z'X for a dense or sparse X."""
    if isinstance(columns, np.ndarray):
        return block.sums(columns)
    return sparse.csr_array(block.design.tocsr().T @ columns)


def _crossed(rows: Sequence[Block], columns: Sequence[Block]) -> Any:
    """Z'WZ between two sets of blocks. It is dense if that takes little more room than the data."""
    weights = rows[0].panel.weights
    cells = sum(block.size for block in rows) * sum(block.size for block in columns)
    small = cells <= 4 * len(weights)

    def cross(one: Indicators, other: Indicators) -> Any:
        entries = weights
        for design in (one, other):
            entries = entries if design.values is None else entries * design.values
        shape = (one.size, other.size)
        if not small:
            return sparse.csr_array((entries, (one.codes, other.codes)), shape)
        cell = np.multiply(one.codes, other.size, dtype=np.int64) + other.codes
        return np.bincount(cell, entries, one.size * other.size).reshape(shape)

    parts = [[cross(one.design, other.design) for other in columns] for one in rows]
    if len(rows) == len(columns) == 1:
        return parts[0][0]
    return np.block(parts) if small else sparse.block_array(parts, format="csr")


class SweptDesign:
    """A panel's dense design with some blocks swept out. Each part is worked out at most once."""

    def __init__(self, panel: Panel, blocks: Sequence[Block]) -> None:
        self._absorber, self._design, self._weights = Absorber(blocks), panel.design, panel.weights
        self._known = panel.memo.setdefault("design", {}).setdefault(
            ("swept", *(block.name for block in blocks)), {}
        )

    def _kept(self, name: str, work: Callable[[], Any]) -> Any:
        if name not in self._known:
            self._known[name] = work()
        return self._known[name]

    @property
    def gram(self) -> Array:
        """X̃'WX̃."""
        return self._kept("gram", lambda: self._absorber.gram(self._design, self._weights))

    @property
    def levels(self) -> dict[str, Array]:
        """The blocks' values in each column's fit."""
        return self._kept("levels", lambda: self._absorber.fit(dense(self._design)))

    @property
    def columns(self) -> Array:
        """X̃."""
        return self._kept("columns", lambda: self._absorber.less(dense(self._design), self.levels))


def _reciprocal(values: Array) -> Array:
    """1 / values, and zero where they are not positive."""
    return np.divide(1, values, out=np.zeros(values.shape), where=values > 0)
