"""Gram-Schmidt within each level, for blocks of slopes such as ``id + id[year] + id[I(year**2)]``.

Over a few calendar years, an individual's 1, year and year² are collinear to six digits, which
normal equations cannot resolve. Once orthogonalised they span the same fits, and are as well
conditioned as polynomials in centred years.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from pqr_cvx.arrays import Array, Indicators, lies_within
from pqr_cvx.model.blocks import Block, Layout
from pqr_cvx.model.program import Program
from pqr_cvx.tolerances import ROUNDING


class Step(NamedTuple):
    """Z_block became Z_block - Z_onto M, where each level of ``onto`` lies in one of ``block``."""

    block: str
    onto: str
    multiples: Indicators  # M: the levels of ``onto`` by those of ``block``

    def offset(self, values: Mapping[str, Array]) -> Array:
        """M θ_block: the part of the fit that the step moved to ``onto``, in the shape of that."""
        moved = self.multiples @ values[self.block].reshape(self.multiples.size, -1)
        return moved if values[self.onto].ndim > 1 else moved[:, 0]


class Orthogonalised(NamedTuple):
    """Each block's new design, and the steps that made them."""

    designs: Mapping[str, Indicators]
    steps: Sequence[Step]

    def apply(self, blocks: Sequence[Block]) -> list[Block]:
        """These blocks with their new designs."""
        return [
            replace(block, design=self.designs[block.name]) if block.name in self.designs else block
            for block in blocks
        ]

    def restore(self, values: Mapping[str, Array]) -> dict[str, Array]:
        """The values that give the same fit on the original designs, by back-substitution."""
        restored = dict(values)
        for step in reversed(self.steps):
            restored[step.onto] = restored[step.onto] - step.offset(restored)
        return restored

    def transform(self, values: Mapping[str, Array]) -> dict[str, Array]:
        """The inverse of ``restore``."""
        transformed = dict(values)
        for step in self.steps:
            transformed[step.onto] = transformed[step.onto] + step.offset(transformed)
        return transformed

    def matrix(self, layout: Layout) -> sparse.csr_array:
        """``restore`` as a matrix, which acts on the vector of all the unknowns."""
        entries = layout.unpack(np.arange(layout.size))
        T = sparse.eye_array(layout.size, format="csr")
        for block, onto, multiples in reversed(self.steps):
            rows = entries[onto].reshape(len(entries[onto]), -1)
            columns = entries[block][multiples.codes].reshape(len(rows), -1)
            by_quantile = np.broadcast_arrays(multiples.entries[:, None], rows, columns)
            data, i, j = map(np.ravel, by_quantile)
            T = T - sparse.csr_array((data, (i, j)), T.shape) @ T
        return T


def has_slopes(block: Block) -> bool:
    """Whether its levels multiply a regressor, as those of g[x] do."""
    return block.design.values is not None


def _finest_first(block: Block) -> tuple[int, bool]:
    """A sort key that puts each block after those nested in it, and g[x] after g."""
    return -block.size, has_slopes(block)


def orthogonalise(blocks: Sequence[Block]) -> Orthogonalised:
    """Make each block orthogonal to those nested in it, for a regression of one column."""
    if not any(map(has_slopes, blocks)):
        return Orthogonalised({}, [])
    ordered = sorted(blocks, key=_finest_first)
    key = ("orthogonalised", *(block.name for block in ordered))
    return blocks[0].panel.cached(key, lambda: _gram_schmidt(ordered, lambda block, onto: True))


def orthogonalise_for_solver(program: Program) -> Orthogonalised:
    """The same for a program's blocks. The values of the penalized ones keep their meaning."""
    if not any(map(has_slopes, program.effect_blocks)):
        return Orthogonalised({}, [])
    several = len(program.loss.weights) > 1

    def order(block: Block) -> tuple[int, ...]:
        return block.name in program.penalized, block.shared and several, *_finest_first(block)

    def can_offset(block: Block, onto: Block) -> bool:
        # A shared block cannot offset a change that differs by quantile.
        is_too_coarse = several and onto.shared and not block.shared
        return onto.name not in program.penalized and not is_too_coarse

    return _gram_schmidt(sorted(program.effect_blocks, key=order), can_offset)


def _gram_schmidt(
    blocks: Sequence[Block], can_offset: Callable[[Block, Block], bool]
) -> Orthogonalised:
    """Project out of each block the earlier ones that are nested in it, and that can offset it."""
    designs, steps = {}, []
    earlier: list[Block] = []
    for block in blocks:
        allowed = (onto for onto in earlier if can_offset(block, onto))
        nested = [onto for onto in allowed if lies_within(onto.design.codes, block.design.codes)]
        if nested and any(map(has_slopes, [block, *nested])):
            designs[block.name], taken = _project_out(block, nested)
            block = replace(block, design=designs[block.name])
            steps += taken
        earlier.append(block)
    return Orthogonalised(designs, steps)


def _project_out(block: Block, nested: Sequence[Block]) -> tuple[Indicators, list[Step]]:
    """The block's design less its weighted projection on each nested block."""
    weights, codes = block.panel.weights, block.design.codes
    entries, steps = block.design.entries, []
    for _ in range(2):  # a second pass restores the orthogonality that rounding lost
        for onto in nested:
            multiples = onto.sums(weights * entries) / np.where(
                onto.sums_of_squares > 0, onto.sums_of_squares, np.inf
            )
            entries = entries - onto.design @ multiples
            parents = np.zeros(onto.size, int)
            parents[onto.design.codes] = codes
            steps.append(Step(block.name, onto.name, Indicators(parents, block.size, multiples)))
    # Only rounding error is left of a collinear level, such as one whose x never varies.
    collinear = block.totals(weights * entries**2) <= ROUNDING**2 * block.sums_of_squares
    return Indicators(codes, block.size, np.where(collinear[codes], 0.0, entries)), steps
