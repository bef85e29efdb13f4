"""What a penalty's ``on=`` names: a block, the slopes, some terms, or a block as a matrix."""

from collections.abc import Sequence
from typing import NamedTuple

import cvxpy as cp
import numpy as np
import pandas as pd
from scipy import sparse

from pqr_cvx import validation
from pqr_cvx.arrays import Array, Indicators
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import DataError, PenaltyError
from pqr_cvx.model.blocks import EFFECTS, Block, named

SLOPES = "slopes"

On = str | tuple[str, ...]


class Target(NamedTuple):
    """The unknowns that one name stands for."""

    block: Block
    terms: list[int] | None = None  # the rows, if the block is the coefficients


def names(on: On) -> tuple[str, ...]:
    return (on,) if isinstance(on, str) else on


def resolve(name: str, blocks: Sequence[Block]) -> Target:
    """A name's target among a model's blocks, of which the coefficients are the first."""
    coefficients, *others = blocks
    panel, effects = coefficients.panel, {block.name: block for block in others}
    if found := named(name, list(effects), panel):
        return Target(effects[found])
    if terms := term_positions(name, panel):
        return Target(coefficients, terms)
    if name == SLOPES:
        raise PenaltyError("This model has no slopes to penalize.")
    missing = "no effects" if name == EFFECTS else f"no block {name!r}, and no such term"
    choices = " or ".join(f'on="{known}"' for known in (SLOPES, *effects))
    raise PenaltyError(
        f"This model has {missing}. Use {choices}.{validation.nearest(name, panel.terms)}"
    )


def term_positions(on: On, panel: Panel) -> list[int] | None:
    """The positions of the terms that ``on`` names, or None unless it names only terms."""
    blocks = [EFFECTS, *(factor.name for factor in panel.factors)]
    found: list[int] = []
    for name in names(on):
        if name == SLOPES:
            found += range(panel.source.intercept, len(panel.terms))
        elif named(name, blocks, panel):
            return None
        else:
            try:
                found += validation.positions(name, panel.terms)
            except DataError:
                return None
    if len(set(found)) < len(found):
        raise PenaltyError(f"on={list(names(on))} names some term twice.")
    return found


class Grid(NamedTuple):
    """The levels of a block a:b, as the cells of a matrix: a row for each a, a column for each b.

    An a or a b that a bootstrap draw holds twice has two rows or two columns.
    """

    index: pd.Index
    columns: pd.Index
    cells: Array  # each level's position in the matrix, row by row

    @classmethod
    def of(cls, block: Block) -> "Grid":
        labels, factor = block.labels, block.factor
        if factor is None or labels.nlevels != 2:
            raise PenaltyError(
                f"matrix=True takes a block of two columns, such as id:t, and not {block.title!r}."
            )
        copy = pd.Series(factor.origin).groupby(factor.origin).cumcount().to_numpy()
        a, b = (np.asarray(codes, int) for codes in labels.codes)
        # The copies belong to the axis along which whole lines are repeated.
        copies = np.bincount(factor.origin)[factor.origin]
        rows_are_copied = pd.Series(copies).groupby(a).nunique().max() == 1
        i, index = _axis(a, copy if rows_are_copied else 0, labels.levels[0], block)
        j, columns = _axis(b, 0 if rows_are_copied else copy, labels.levels[1], block)
        return cls(index, columns, i * len(columns) + j)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.index), len(self.columns)

    @property
    def missing(self) -> Array:
        """The cells that are not levels of the block."""
        return np.setdiff1d(np.arange(np.prod(self.shape)), self.cells)

    def matrix(self, levels: cp.Expression, missing: cp.Expression | None) -> cp.Expression:
        """The matrix with these values of the levels, and these in the missing cells."""
        entries = self._placing(self.cells) @ levels
        if missing is not None:
            entries += self._placing(self.missing) @ missing
        return cp.reshape(entries, self.shape, order="C")

    def frame(self, levels: Array, missing: Array | float) -> pd.DataFrame:
        """``matrix``, for numbers."""
        entries = np.empty(np.prod(self.shape))
        entries[self.cells], entries[self.missing] = levels, missing
        return pd.DataFrame(entries.reshape(self.shape), self.index, self.columns)

    def _placing(self, cells: Array) -> sparse.csr_array:
        return Indicators(cells, int(np.prod(self.shape))).tocsr().T


def missing_cells(block: str) -> str:
    """The name of the variable that holds a block's missing cells."""
    return f"{block}, missing cells"


def _axis(
    codes: Array, copy: Array | int, labels: pd.Index, block: Block
) -> tuple[Array, pd.Index]:
    """Each level's line, and the lines' labels. They are sorted, unless they are individuals."""
    are_individuals = labels.name == block.panel.source.entity_labels.name
    copies = int(np.max(copy)) + 1
    lines, keys = pd.factorize(codes * copies + copy, sort=not are_individuals)
    return lines, labels[keys // copies]
