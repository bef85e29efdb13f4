"""A compiled penalty as a sum of pieces, so that each can follow the weight of its levels.

Rows, cones and a quadratic form are one piece if they share a variable that cvxpy added. A variable
that the penalty declared joins nothing: if it serves one level it stands for that level, and if it
serves many, as a free centre does, it stands for none.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from pqr_cvx.arrays import Array, Indicators
from pqr_cvx.solvers import cones
from pqr_cvx.solvers.canonicalize import algebra
from pqr_cvx.solvers.problem import Terms

NARROW = 8  # the most levels in one piece for which the links are listed


class Reach(NamedTuple):
    """How a program's penalty and constraints tie one block's levels together."""

    widest: int  # the most levels in one piece: 0 if none touches the block, 1 if it is separable
    links: sparse.csr_array | None  # the pairs of distinct levels that share a piece, if narrow


class Shares(NamedTuple):
    """Where a term's block lies in z, its entries' shares, and a resample's factor in those."""

    at: slice
    values: Array
    drawn: Array | None  # by level


@dataclass(frozen=True, eq=False)
class Summands:
    """The piece that each row, cone and quadratic form belongs to, and what each piece touches."""

    of_row: Array
    of_cone: Array
    of_quadratic: Array  # by part
    part: Array  # by piece
    entries: sparse.csr_array  # pieces by the blocks' entries
    own: sparse.csr_array  # pieces by the entries of the penalty's own variables
    memo: dict[Any, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, parts: Sequence[Terms], blocks: int, declared: int) -> "Summands":
        """``blocks`` and ``declared`` count the blocks' entries, without and with the own ones."""
        whole = algebra.added(parts)
        lengths = cones.sizes(whole.cones)
        by_cone = Indicators(np.repeat(np.arange(len(lengths)), lengths), len(lengths)).tocsr().T
        forms = sparse.csr_array([np.diff(part.P.indptr) for part in parts])
        nodes = _pattern(sparse.vstack([whole.A, by_cone @ abs(whole.G), forms], "csr"))
        added = nodes[:, declared:]
        graph = sparse.block_array([[None, added], [added.T, None]])
        count, labels = connected_components(graph, directed=False)
        piece = labels[: nodes.shape[0]]
        touched = _pattern(Indicators(piece, count).tocsr().T @ nodes[:, :declared])
        of_row, of_cone, of_form = np.split(piece, np.cumsum([len(whole.rows.b), len(lengths)]))
        part = np.full(count, len(parts) - 1)
        part[of_row] = np.repeat(np.arange(len(parts)), [len(p.rows.b) for p in parts])
        part[of_form] = np.arange(len(parts))
        return cls(of_row, of_cone, of_form, part, touched[:, :blocks], touched[:, blocks:])

    def touched(self, at: slice, levels: int) -> sparse.csr_array:
        """Pieces by the entries of one block, counting those for which an own variable stands."""
        touched, by_level = self.entries[:, at], _by_level(at, levels)
        undecided = np.ones(self.own.shape[1], bool)
        while undecided.any():
            served = sparse.csr_array(self.own.T @ touched)
            count = np.diff(_pattern(served @ by_level).indptr)
            single = np.flatnonzero(undecided & (count == 1))
            if not len(single):
                break
            undecided &= count == 0
            touched = _pattern(touched + self.own[:, single] @ served[single])
        return touched

    def weights(self, shares: Sequence[Shares | None]) -> Array:
        """Each piece's mean share, from the shares of each term."""
        weights = np.ones(len(self.part))
        for part, share in enumerate(shares):
            if share is not None:
                if part not in self.memo:
                    touched = self.touched(share.at, len(share.values))
                    pieces = np.flatnonzero((self.part == part) & (np.diff(touched.indptr) > 0))
                    self.memo[part] = pieces, touched[pieces], np.diff(touched.indptr)[pieces]
                pieces, touched, counts = self.memo[part]
                weights[pieces] = _sums(touched, share) / counts
        return weights

    def reach(self, at: slice, levels: int) -> Reach:
        key = "reach", at.start, at.stop, levels
        if key not in self.memo:
            self.memo[key] = self._reach(at, levels)
        return self.memo[key]

    def _reach(self, at: slice, levels: int) -> Reach:
        touched = _pattern(self.touched(at, levels) @ _by_level(at, levels))
        widest = int(np.diff(touched.indptr).max())
        if widest > NARROW:
            return Reach(widest, None)
        upper = sparse.triu(touched.T @ touched, 1)
        return Reach(widest, _pattern(upper + upper.T))


def _sums(touched: sparse.csr_array, share: Shares) -> Array:
    """Each piece's sum of its entries' shares.

    A link between two levels moves with the data of both, yet the mean of their two Exp(1) weights
    passes on only half of each. With d links to a level, the bootstrap gets a sum over links right
    if each end's weight has a variance of 4 (d + 1) / (d + 3). That is close to the variance of
    w^p / E w^p at p = 1.85 - 1.75 / (d + 3), which a link therefore takes in place of w.
    """
    values, first = share.values.ravel("F"), touched.indptr[:-1]
    plain = np.add.reduceat(values.take(touched.indices), first)
    if share.drawn is None or len(touched.indices) == len(first):
        return plain
    drawn = np.resize(share.drawn, len(values))
    ends = drawn[touched.indices]
    links = np.minimum.reduceat(ends, first) < np.maximum.reduceat(ends, first)
    linked = touched.indices[links.repeat(np.diff(touched.indptr))]
    d = len(linked) / max(int(np.count_nonzero(np.bincount(linked))), 1)
    p = 1.85 - 1.75 / (d + 3)
    spread = drawn ** (p - 1) / math.gamma(p + 1)
    return np.where(links, touched @ (values * spread), plain)


def _by_level(at: slice, levels: int) -> sparse.csr_array:
    return Indicators(np.arange(at.stop - at.start) % levels, levels).tocsr()


def _pattern(matrix: Any) -> sparse.csr_array:
    return sparse.csr_array(matrix != 0, dtype=float)
