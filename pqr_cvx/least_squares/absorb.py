"""Partialling out blocks of effects by weighted least squares, without forming their dummies.

With Z₁ the design of the first block and Z₂ that of all the others, Z₁'WZ₁ is diagonal. So the
first block is eliminated exactly, and preconditioned conjugate gradients solve the Schur complement
for the others, as Abowd, Creecy and Kramarz (2002) solve the normal equations of worker and firm
effects. Gaure (2013) and Correia (2017) reach the same residuals by alternating projections.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
from scipy import sparse

from pqr_cvx.arrays import Array, dense, times_rows
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import SolverError
from pqr_cvx.least_squares.orthogonalise import orthogonalise
from pqr_cvx.model.blocks import Block
from pqr_cvx.tolerances import MACHINE

# Conjugate gradients stop at this residual, relative to the column's norm. It is far below
# ``tolerances.SINGULAR``, so that an absorbed column is not mistaken for an independent one.
CG_TOLERANCE = 1e-13

BlockValues = dict[str, Array]  # by the block's name


class Absorber:
    """Weighted regression on blocks of effects.

    It works on the orthogonalised blocks. Where many values give one fit, it returns those in which
    the blocks after the first have the least weighted sum of squares over the rows.
    """

    def __init__(self, blocks: Sequence[Block]) -> None:
        self.blocks = blocks
        self._basis = orthogonalise(blocks)
        self._orthogonal = self._basis.apply(blocks)

    def fit(self, columns: Array) -> BlockValues:
        """Each block's values in the regression of each column: levels by columns."""
        return self._basis.restore(self._regress(columns))

    def fitted(self, values: Mapping[str, Array]) -> Any:
        """Σ_b Z_b θ_b, by row."""
        return sum(block.design @ values[block.name] for block in self.blocks)

    def residuals(self, columns: Array) -> Array:
        """A vector or a matrix, less its fit on the blocks."""
        matrix = columns.reshape(len(columns), -1)
        return self._subtract(matrix, self._regress(matrix)).reshape(columns.shape)

    def partial_out(self, columns: Array) -> tuple[BlockValues, Array]:
        """``fit`` and ``residuals`` from one regression."""
        values = self._regress(columns)
        return self._basis.restore(values), self._subtract(columns, values)

    def gram(self, columns: Any, weights: Array) -> Array:
        """X̃'WX̃, for the residuals X̃ of a dense or sparse matrix X.

        X̃ is never formed, so the rounding error is relative to X'WX.
        """
        weighted = times_rows(weights, columns)
        gram = columns.T @ weighted
        if not self.blocks:
            return dense(gram)
        first, *others = (_sums(block, weighted) for block in self._orthogonal)
        means = first * self._inverse_diagonal
        partialled = dense(gram - first.T @ means)
        if others:
            right = np.vstack([dense(sums) for sums in others]) - self._schur.cross(means)
            partialled -= right.T @ self._schur.solve(right, gram.diagonal())
        return partialled

    def null_vector(self, rng: np.random.Generator) -> BlockValues:
        """Random values that fit zero in every row. Those that are not zero have a fit near one."""
        values, fit = {}, 0
        for block, original in zip(self._orthogonal, self.blocks, strict=True):
            mean_square = (
                block.sums_of_squares.sum() or original.sums_of_squares.sum()
            ) / block.panel.weights.sum()
            values[block.name] = rng.uniform(1, 2, (block.size, 1)) / np.sqrt(mean_square or 1)
            fit += block.design @ values[block.name]
        explained = self._regress(np.asarray(fit))
        return self._basis.restore({name: values[name] - explained[name] for name in values})

    def _regress(self, columns: Array) -> BlockValues:
        """The values of the orthogonalised blocks in the regression of each column."""
        if not self.blocks:
            return {}
        weighted = times_rows(self.blocks[0].panel.weights, columns)
        sums = [block.sums(weighted) for block in self._orthogonal]
        return self._solve(sums, np.vecdot(weighted.T, columns.T))

    def _solve(self, sums: Sequence[Array], squares: Array) -> BlockValues:
        """The normal equations, given each block's Z'WX and the diagonal of X'WX."""
        first, *others = self.blocks
        means = sums[0] * self._inverse_diagonal
        if not others:
            return {first.name: means}
        schur = self._schur
        parts = schur.split(schur.solve(np.vstack(sums[1:]) - schur.cross(means), squares))
        values = {block.name: part for block, part in zip(others, parts, strict=True)}
        return {first.name: means - schur.first_block_fit(parts)} | values

    def _subtract(self, columns: Array, values: Mapping[str, Array]) -> Array:
        """A matrix less the fit of the orthogonalised blocks."""
        residuals = np.array(columns, float, order="F")
        for j, column in enumerate(residuals.T):  # one column at a time stays in the CPU's cache
            for block in self._orthogonal:
                column -= block.design @ values[block.name][:, j]
        return residuals

    @cached_property
    def _inverse_diagonal(self) -> Array:
        """The diagonal of (Z₁'WZ₁)⁻¹, as a column."""
        return _reciprocal(self._orthogonal[0].sums_of_squares)[:, None]

    @property
    def _schur(self) -> "_SchurComplement":
        key = ("schur complement", *(block.name for block in self.blocks))
        return self.blocks[0].panel.cached(key, lambda: _SchurComplement(self._orthogonal))


class PartialledDesign:
    """X̃: a panel's scaled design with some blocks partialled out, as a dense matrix.

    The collinearity check, the fit and its standard errors all need it, so the panel caches it.
    """

    def __init__(self, panel: Panel, blocks: Sequence[Block]) -> None:
        self._panel, self.absorber = panel, Absorber(blocks)
        self._names = tuple(block.name for block in blocks)
        self._values, self.gram = panel.cached(("regressed", self._names), self._regress)

    @property
    def levels(self) -> BlockValues:
        """Each block's values in the regression of each column."""
        return self.absorber._basis.restore(self._values)

    @property
    def columns(self) -> Array:
        """X̃ itself."""
        return self._panel.cached(
            ("partialled", self._names),
            lambda: self.absorber._subtract(dense(self._panel.design), self._values),
        )

    def _regress(self) -> tuple[BlockValues, Array]:
        """The blocks' values θ, and X̃'WX̃ = X'WX - X'WZθ."""
        X = dense(self._panel.design)
        weighted = times_rows(self._panel.weights, X)
        gram, sums = X.T @ weighted, [block.sums(weighted) for block in self.absorber._orthogonal]
        values = self.absorber._solve(sums, gram.diagonal()) if sums else {}
        for block_sums, block_values in zip(sums, values.values(), strict=True):
            gram -= block_sums.T @ block_values
        return values, gram


class _SchurComplement:
    """S = Z₂'WZ₂ - Z₂'WZ₁ (Z₁'WZ₁)⁻¹ Z₁'WZ₂: the normal equations without the first block.

    Each pair of blocks has a cross-tabulation of its own, since some are dense and others sparse.
    """

    def __init__(self, blocks: Sequence[Block]) -> None:
        first, *others = blocks
        ends = np.cumsum([block.size for block in others]).tolist()
        self._slices = [slice(end - b.size, end) for b, end in zip(others, ends, strict=True)]
        self._diagonal = np.concatenate([block.sums_of_squares for block in others])[:, None]
        self._inverse_diagonal = _reciprocal(first.sums_of_squares)[:, None]
        self._first_by_other = [_cross_tabulation(first, block) for block in others]
        self._other_by_first = [table.T for table in self._first_by_other]
        self._off_diagonal = []  # the rest of Z₂'WZ₂, as (rows, table, columns)
        placed = zip(others, self._slices, strict=True)
        for (one, rows), (other, columns) in combinations(placed, 2):
            table = _cross_tabulation(one, other)
            self._off_diagonal += [(rows, table, columns), (columns, table.T, rows)]

    def split(self, values: Array) -> list[Array]:
        """The other blocks' values, block by block."""
        return [values[at] for at in self._slices]

    def first_block_fit(self, parts: Sequence[Array]) -> Array:
        """(Z₁'WZ₁)⁻¹ Z₁'WZ₂ θ, for the other blocks' values θ."""
        pairs = zip(self._first_by_other, parts, strict=True)
        return self._inverse_diagonal * sum(table @ part for table, part in pairs)

    def cross(self, values: Any) -> Array:
        """Z₂'WZ₁ α, for the first block's values α."""
        return np.concatenate([dense(table @ values) for table in self._other_by_first])

    def times(self, values: Array) -> Array:
        """S θ."""
        product = self._diagonal * values - self.cross(self.first_block_fit(self.split(values)))
        for rows, table, columns in self._off_diagonal:
            product[rows] += table @ values[columns]
        return product

    def solve(self, right: Array, squares: Array) -> Array:
        """Solve S θ = right by conjugate gradients, for data with these sums of squares by column.

        The preconditioner is D = diag(Z₂'WZ₂). From a start at zero, the iteration then converges
        to the solution with the least θ'Dθ, even if S is singular.
        """
        preconditioner = _reciprocal(self._diagonal)
        solution, residual = np.zeros(right.shape), right.copy()
        direction = preconditioner * residual
        error = np.vecdot(residual.T, direction.T)
        for _ in range(20 * len(right) + 100):
            active = error > CG_TOLERANCE**2 * squares
            if not active.any():
                return solution
            product = self.times(direction)
            curvature = np.vecdot(direction.T, product.T)
            # A direction in the null space of S means that only rounding error is left.
            active &= curvature > MACHINE * (self._diagonal[:, 0] @ direction**2)
            step = active * error * _reciprocal(curvature)
            solution += step * direction
            residual -= step * product
            scaled = preconditioner * residual
            previous, error = error, active * np.vecdot(residual.T, scaled.T)
            direction = scaled + error * _reciprocal(previous) * direction
        raise SolverError("The blocks of effects are too weakly connected to be told apart.")


def _sums(block: Block, columns: Any) -> Any:
    """Z'X for a dense or sparse X."""
    if isinstance(columns, np.ndarray):
        return block.sums(columns)
    return sparse.csr_array(block.design.tocsr().T @ columns)


def _cross_tabulation(one: Block, other: Block) -> Any:
    """Z'WZ between two blocks. It is dense if that takes little more memory than the data."""
    entries = one.panel.weights * one.design.entries * other.design.entries
    rows, columns, shape = one.design.codes, other.design.codes, (one.size, other.size)
    if one.size * other.size > max(4 * len(entries), 10_000):
        return sparse.csr_array((entries, (rows, columns)), shape)
    cell = np.multiply(rows, other.size, dtype=np.int64) + columns
    return np.bincount(cell, entries, one.size * other.size).reshape(shape)


def _reciprocal(values: Array) -> Array:
    """1 / values, and zero where they are not positive."""
    return np.divide(1, values, out=np.zeros(values.shape), where=values > 0)
