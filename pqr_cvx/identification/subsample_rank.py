"""A test of whether subsamples, such as bootstrap draws, have the same rank as the whole panel.

Let Q be an orthonormal basis for the column space of the terms and free effects. A subsample
has the panel's null space if and only if Q's rows in it have full rank. The test is conservative: a
subsample that is nearly rank-deficient fails it, and should be examined by ``NullSpace``.
"""

from functools import cached_property
from typing import Any

import numpy as np

from pqr_cvx.arrays import Array, dense
from pqr_cvx.least_squares.absorb import Absorber
from pqr_cvx.model.blocks import EFFECTS
from pqr_cvx.model.program import Program
from pqr_cvx.tolerances import SINGULAR

LEAST_EIGENVALUE = 1e-4  # of Q'Q on a subsample's rows. On all the rows, Q'Q is the identity


class SubsampleRank:
    """The test for a program. ``design`` is its regressors, in a well-scaled basis.

    Free individual effects are partialled out, which is valid for subsamples of whole individuals.
    """

    def __init__(self, program: Program, design: Any) -> None:
        self.program, self.design, self.used = program, design, program.panel.weights > 0
        self.partialled = [block for block in program.free if block.name == EFFECTS]
        self.others = [block for block in program.free if block.name != EFFECTS]

    @property
    def nullity(self) -> int:
        """The number of dependencies among the terms and the free levels that have rows."""
        levels = sum(np.count_nonzero(block.sums_of_squares) for block in self.others)
        return self.design.shape[1] + levels - self._basis.shape[1]

    def keeps_rank(self, kept: Array) -> Array:
        """By subsample: whether it has the panel's null space, and no singletons of its own.

        ``kept`` is a mask by row and subsample.
        """
        if kept.all():
            return np.ones(kept.shape[1], bool)
        panel, Q = self.program.panel, self._basis
        passes = kept[self.used].any(axis=0)
        if self.partialled:
            passes &= (kept == kept[panel.starts[panel.entity]]).all(axis=0)
        rows = (kept & self.used[:, None]).astype(float)
        for block in self.others:
            passes &= (block.sums(rows) != 1).all(axis=0)
        grams = (Q.T * rows.T[:, None]) @ Q
        return np.asarray(passes & (np.linalg.eigvalsh(grams) > LEAST_EIGENVALUE).all(axis=1))

    @cached_property
    def _basis(self) -> Array:
        columns = np.hstack(
            [dense(self.design), *(b.design.tocsr().toarray() for b in self.others)]
        )
        within = Absorber(self.partialled).residuals(columns) * self.used[:, None]
        U, sizes, _ = np.linalg.svd(within, full_matrices=False)
        return np.asfortranarray(U[:, sizes > SINGULAR * np.sqrt(len(U))])
