"""Sorting a stack's rows into those to solve for and those whose dual is known.

An effect is *settled* if at most one of its rows is in doubt. That *key* row's dual must balance
the others', and the effect must follow that row, so both leave the problem.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.solvers.structured import matrix, signs
from pqr_cvx.solvers.structured.margins import Margin
from pqr_cvx.solvers.structured.rows import B
from pqr_cvx.solvers.structured.signs import Members
from pqr_cvx.solvers.structured.stack import Stack

SLACK = 0.3  # how far a linking penalty's pull on an effect may change, in widths of a row's box


class Sorting(NamedTuple):
    z: Array  # where to start
    keep: Array  # by row before the cones'
    kept: Array  # those rows' numbers
    duals: Array  # by row, and zero where it is kept
    settled: Array  # those effects
    keys: Array  # and their key rows
    offsets: Array  # and those rows' residuals, in the effects' units
    forced: Array  # by effect: how far it was from its own optimum

    def with_duals(self, d: Array) -> Array:
        """All the duals, given those of the kept rows and then the cones'."""
        self.duals[self.kept], self.duals[len(self.keep) :] = np.split(d, [len(self.kept)])
        return self.duals


class Sorter:
    """For a stack whose groups share their observations. ``box`` is a typical row's width."""

    def __init__(self, stack: Stack, box: float) -> None:
        self.stack, self.box, A = stack, box, stack.A
        count = stack.rows.shape[1] - stack.losses
        (self.singles,) = (A.indptr[1 : count + 1] - A.indptr[:count] == 1).nonzero()
        first = A.indptr[self.singles]
        self.holds, self.entries = A.indices[first], A.data[first]  # by single row
        self._is_effect = np.zeros(len(stack.q), bool)
        self._is_effect[A.effects] = True

    @cached_property
    def is_linked(self) -> bool:
        """Whether anything but the loss, and rows of its own, pulls on an effect."""
        stack, is_effect = self.stack, self._is_effect
        if is_effect[stack.P[0]].any() or stack.q[is_effect].any():
            return True
        return bool(is_effect[stack.A.indices].sum() > is_effect[self.holds].sum())

    @cached_property
    def families(self) -> list[Members]:
        """One for each set of groups that share their effects."""
        stack, A = self.stack, self.stack.A
        together = int(np.count_nonzero(A.effects[:, 0] == A.effects[0, 0]))
        slack = SLACK * self.box if self.is_linked else 0.0
        (own,) = self._is_effect[self.holds].nonzero()
        own = own[self.holds[own].argsort(kind="stable")]
        held, singles = self.holds[own], (stack.losses + self.singles[own], self.entries[own])
        families = []
        for g in range(0, len(A.spans), together):
            shifts = A.spans[g : g + together, 2].copy()
            firsts = held.searchsorted(np.append(A.effects[g], A.effects[g, -1] + 1))
            families.append(Members(shifts, A.starts[g], firsts, *singles, slack))
        return families

    def sort(self, z: Array, fit: Array, margin: Margin, *, moving: bool) -> Sorting:
        """The sorting at z, where fit is A z. If ``moving``, effects start at their own optima."""
        stack, A, none = self.stack, self.stack.A, np.zeros(0, int)
        keep, duals = np.ones(stack.rows.shape[1], bool), np.zeros(stack.height)
        by_row = margin.by_row
        if not A.effects.size:
            signs.sort(stack.rows, fit, by_row, keep, duals)
            return Sorting(z, keep, keep.nonzero()[0], duals, none, none, np.zeros(0), np.zeros(0))
        effects, width = A.effects[:: len(self.families[0].shifts)], max(margin.typical / 3, 1e-10)
        keys, found = np.empty(effects.shape, int), np.empty((len(effects), 3, effects.shape[1]))
        for members, own_keys, own_found in zip(self.families, keys, found, strict=True):
            out = keep, duals, own_keys, own_found
            signs.sort_by_effect(members, stack.rows, fit, by_row, width, moving, self._work, out)
        duals[stack.losses + self.singles] /= self.entries
        if moving:
            z = z.copy()
            z[effects] += found[:, signs.MOVE]
        is_settled = keys >= 0
        settled = effects[is_settled], keys[is_settled], found[:, signs.OFFSET][is_settled]
        return Sorting(z, keep, keep.nonzero()[0], duals, *settled, found[:, signs.FORCED].ravel())

    @cached_property
    def _work(self) -> tuple[Array, Array]:
        """Space for the rows of any one effect."""
        shifts, starts = self.families[0].shifts, self.families[0].starts
        most = max(int(np.diff(members.firsts).max()) for members in self.families)
        longest = int(np.diff(starts).max()) * len(shifts) + most
        return np.empty((signs.LINES, longest)), np.empty(longest, int)

    def completed(self, sorting: Sorting, z: Array) -> tuple[Array, Array]:
        """z with each settled effect moved to its key row, and A times that."""
        stack, keys, fit = self.stack, sorting.keys, self.stack.times(z)
        if not len(keys):
            return z, fit
        residuals, is_single = stack.rows[B, keys] - fit[keys], keys >= stack.losses
        residuals[is_single] /= stack.A.data[stack.A.indptr[keys[is_single] - stack.losses]]
        z = z.copy()
        z[sorting.settled] += residuals - sorting.offsets
        matrix.multiply(stack.A, z, fit)
        return z, fit

    def contradictions(self, sorting: Sorting, fit: Array) -> int:
        """How many rows were given a dual that their residual does not bear out."""
        exempt = sorting.keep.copy()
        exempt[sorting.keys] = True
        return signs.contradictions(self.stack.rows, fit, sorting.duals, exempt)
