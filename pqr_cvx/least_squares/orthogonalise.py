"""Gram-Schmidt within each level, for blocks of slopes such as ``id + id[year] + id[I(year**2)]``.

Over a few calendar years, an individual's 1, year and year² are collinear to six digits, which
normal equations cannot resolve. Once orthogonalised they span the same fits, and are as well
conditioned as polynomials in centred years.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pqr_cvx.arrays import Array, Indicators, lies_within
from pqr_cvx.model.blocks import Block
from pqr_cvx.tolerances import ROUNDING


class Step(NamedTuple):
    """The design of ``block`` lost a multiple of the design of ``onto``, which is nested in it."""

    block: str
    onto: str
    multiples: Array  # by level of ``onto``
    parents: Array  # by level of ``onto``: the level of ``block`` that contains it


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
        for block, onto, multiples, parents in reversed(self.steps):
            change = multiples[:, None] * restored[block][parents].reshape(len(parents), -1)
            restored[onto] = restored[onto] - (change if restored[onto].ndim > 1 else change[:, 0])
        return restored


def has_slopes(block: Block) -> bool:
    """Whether its levels multiply a regressor, as those of g[x] do."""
    return block.design.values is not None


def finest_first(block: Block) -> tuple[int, bool]:
    """A sort key that puts each block after those nested in it, and g[x] after g."""
    return -block.size, has_slopes(block)


def orthogonalise(blocks: Sequence[Block], free: Collection[str]) -> Orthogonalised:
    """Make each block orthogonal to the earlier ones that are ``free`` and nested in it.

    Only the values of the free blocks change their meaning.
    """
    designs, steps = {}, []
    if any(has_slopes(block) for block in blocks):
        earlier: list[Block] = []
        for block in blocks:
            nested = [e for e in earlier if lies_within(e.design.codes, block.design.codes)]
            if nested and any(has_slopes(member) for member in [block, *nested]):
                designs[block.name], taken = _project_out(block, nested)
                block = replace(block, design=designs[block.name])
                steps += taken
            if block.name in free:
                earlier.append(block)
    return Orthogonalised(designs, steps)


def _project_out(block: Block, nested: Sequence[Block]) -> tuple[Indicators, list[Step]]:
    """The block's design less its weighted projection on each nested block."""
    weights, codes = block.panel.weights, block.design.codes
    entries, steps = block.design.entries, []
    for _ in range(2):  # a second pass restores the orthogonality that rounding lost
        for onto in nested:
            multiples = onto.sums(weights * entries) / np.where(onto.mass > 0, onto.mass, np.inf)
            entries = entries - onto.design @ multiples
            parents = np.zeros(onto.size, int)
            parents[onto.design.codes] = codes
            steps.append(Step(block.name, onto.name, multiples, parents))
    # Only rounding error is left of a collinear level, such as one whose x never varies.
    collinear = block.totals(weights * entries**2) <= ROUNDING**2 * block.mass
    return Indicators(codes, block.size, np.where(collinear[codes], 0.0, entries)), steps
