"""Weighted least squares on blocks of effects, without ever forming their dummies."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
from scipy import sparse

from pqr_cvx.arrays import Array, dense, lies_within, times_rows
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
        weighted = times_rows(self.blocks[0].panel.weights, columns)
        sums = [block.sums(weighted) for block in self.blocks]
        return self.solve(sums, np.vecdot(weighted.T, columns.T))

    def solve(self, sums: Sequence[Array], squares: Array) -> dict[str, Array]:
        """``fit`` for a matrix X, from each block's Z'WX and the diagonal of X'WX."""
        first, *others = self.blocks
        means = sums[0] * self._inverse_mass[:, None]
        if not others:
            return {first.name: means}
        system = self._system
        parts = system.split(system.solve(np.vstack(sums[1:]) - system.passed_on(means), squares))
        values = {block.name: part for block, part in zip(others, parts, strict=True)}
        return {first.name: means - system.taken_up(parts)} | values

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
            right = np.vstack([dense(sums) for sums in others]) - self._system.passed_on(means)
            left -= right.T @ self._system.solve(right, gram.diagonal())
        return left

    @cached_property
    def _inverse_mass(self) -> Array:
        return _reciprocal(self.blocks[0].mass)

    @property
    def _system(self) -> "_System":
        key = ("system", *(block.name for block in self.blocks))
        return self.blocks[0].panel.remembered(key, lambda: _System(self.blocks))


class _System:
    """S = Z₂'WZ₂ - Z₂'WZ₁ (Z₁'WZ₁)⁻¹ Z₁'WZ₂: the normal equations, with the first block swept out.

    Each pair of blocks has a table of its own, since some are nearly full and others nearly empty.
    """

    def __init__(self, blocks: Sequence[Block]) -> None:
        first, *others = blocks
        ends = np.cumsum([block.size for block in others]).tolist()
        self._slices = [slice(end - b.size, end) for b, end in zip(others, ends, strict=True)]
        self._mass = np.concatenate([block.mass for block in others])[:, None]
        self._inverse_mass = _reciprocal(first.mass)[:, None]
        self._across = [_crossed(first, block) for block in others]
        self._back = [table.T for table in self._across]
        self._among = []  # each table between two of the others, with its rows' and columns' places
        for (one, rows), (other, columns) in combinations(
            zip(others, self._slices, strict=True), 2
        ):
            table = _crossed(one, other)
            self._among += [(rows, table, columns), (columns, table.T, rows)]
        # The preconditioner decides which of equal fits is found, unless S is itself diagonal.
        self._diagonal = self._mass
        if len(others) == 1 and lies_within(first.design.codes, others[0].design.codes):
            exact = self.times(np.ones(self._mass.shape))
            self._diagonal = np.where(exact > 1e-9 * self._mass, exact, self._mass)

    def split(self, values: Array) -> list[Array]:
        """The other blocks' values, block by block."""
        return [values[at] for at in self._slices]

    def taken_up(self, parts: Sequence[Array]) -> Array:
        """(Z₁'WZ₁)⁻¹ Z₁'WZ₂ θ: the first block's fit to the others at these values."""
        first, *others = (table @ part for table, part in zip(self._across, parts, strict=True))
        return self._inverse_mass * sum(others, start=first)

    def passed_on(self, values: Any) -> Array:
        """Z₂'WZ₁ α, for values α of the first block."""
        return np.concatenate([dense(table @ values) for table in self._back])

    def times(self, values: Array) -> Array:
        """S θ."""
        image = self._mass * values - self.passed_on(self.taken_up(self.split(values)))
        for rows, table, columns in self._among:
            image[rows] += table @ values[columns]
        return image

    def solve(self, right: Array, squares: Array) -> Array:
        """Conjugate gradients on S θ = right, for columns with these sums of squares."""
        scale, enough = _reciprocal(self._diagonal), PRECISION**2 * squares
        solution, residual = np.zeros(right.shape), right.copy()
        direction = scale * residual
        error = np.vecdot(residual.T, direction.T)
        for _ in range(20 * len(right) + 100):
            going = error > enough
            if not going.any():
                return solution
            image = self.times(direction)
            curvature = np.vecdot(direction.T, image.T)
            # A direction that only rounding error tells from a flat one ends its column's search.
            going &= curvature > 1e-14 * (self._mass[:, 0] @ direction**2)
            step = going * error * _reciprocal(curvature)
            solution += step * direction
            residual -= step * image
            scaled = scale * residual
            before, error = error, going * np.vecdot(residual.T, scaled.T)
            direction = scaled + error * _reciprocal(before) * direction
        raise SolverError("The blocks of effects are too weakly connected to be told apart.")


def _sums(block: Block, columns: Any) -> Any:
    """Z'X for a dense or sparse X."""
    if isinstance(columns, np.ndarray):
        return block.sums(columns)
    return sparse.csr_array(block.design.tocsr().T @ columns)


def _crossed(one: Block, other: Block) -> Any:
    """Z'WZ between two blocks. It is dense if that takes little more room than the data."""
    entries, shape = one.panel.weights, (one.size, other.size)
    for design in (one.design, other.design):
        entries = entries if design.values is None else entries * design.values
    rows, columns = one.design.codes, other.design.codes
    if one.size * other.size > max(4 * len(entries), 10_000):
        return sparse.csr_array((entries, (rows, columns)), shape)
    cell = np.multiply(rows, other.size, dtype=np.int64) + columns
    return np.bincount(cell, entries, one.size * other.size).reshape(shape)


class SweptDesign:
    """A panel's dense design with some blocks swept out. Each part is worked out at most once.

    ``levels`` has the blocks' values in each column's fit, and ``gram`` is X̃'WX̃.
    """

    def __init__(self, panel: Panel, blocks: Sequence[Block]) -> None:
        self._panel, self._absorber = panel, Absorber(blocks)
        self._names = tuple(block.name for block in blocks)
        self.levels, self.gram = panel.remembered(("levels", self._names), self._fit)

    def _fit(self) -> tuple[dict[str, Array], Array]:
        X, blocks = dense(self._panel.design), self._absorber.blocks
        weighted = times_rows(self._panel.weights, X)
        gram, sums = X.T @ weighted, [block.sums(weighted) for block in blocks]
        levels = self._absorber.solve(sums, gram.diagonal()) if blocks else {}
        for block_sums, values in zip(sums, levels.values(), strict=True):
            gram -= block_sums.T @ values
        return levels, gram

    @property
    def columns(self) -> Array:
        """X̃."""
        return self._panel.remembered(
            ("swept", self._names),
            lambda: self._absorber.less(dense(self._panel.design), self.levels),
        )


def _reciprocal(values: Array) -> Array:
    """1 / values, and zero where they are not positive."""
    return np.divide(1, values, out=np.zeros(values.shape), where=values > 0)
