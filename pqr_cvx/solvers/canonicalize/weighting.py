"""Compiled terms, and the weights that turn them into one fit's: each λ, and each level's share."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.solvers import cones
from pqr_cvx.solvers.canonicalize import algebra
from pqr_cvx.solvers.canonicalize.separability import Shares, Summands
from pqr_cvx.solvers.problem import Rows, Terms


class Lines(NamedTuple):
    """The rows whose cost is linear, with lo = hi. A solver gets them in q and the offset."""

    is_line: Array  # by row
    transposed: Any  # their part of A
    rows: Rows


@dataclass(frozen=True, eq=False)
class Compiled:
    """One part for each cost, at λ = 1, then one for the constraints.

    Their variables are the blocks, then the ``own`` ones up to ``declared``, then cvxpy's.
    """

    stated: list[Terms]  # in the user's units
    scaled: list[Terms]  # with the same rows, in variables near one if y's scale is ``unit``
    unit: float
    sizes: Array  # a stated variable beyond the blocks is this times the scaled one
    own: list[tuple[slice, tuple[int, ...]]]  # each own variable's entries and shape
    blocks: int  # the number of entries in the blocks
    declared: int
    memo: dict[Any, Any] = field(default_factory=dict)

    @cached_property
    def owner(self) -> Array:
        """The part that each row of A comes from."""
        return np.repeat(np.arange(len(self.stated)), [len(part.rows.b) for part in self.stated])

    @cached_property
    def summands(self) -> Summands:
        return Summands.of(self.stated, self.blocks, self.declared)

    @cached_property
    def _split(self) -> tuple[Terms, Lines | None]:
        """The sum of the scaled parts, with its linear rows apart."""
        whole = algebra.added(self.scaled)
        is_line = whole.rows.lo == whole.rows.hi
        if not is_line.any():
            return replace(whole, memo={}), None
        lines, rest = algebra.with_rows(whole, is_line), algebra.with_rows(whole, ~is_line)
        return replace(rest, memo={}), Lines(is_line, lines.A.T, lines.rows)

    def without_weightless(self, shares: Sequence[Shares | None]) -> "Compiled":
        """The same, less the rows to which these shares give a weight of zero."""
        if not any(shares):
            return self
        is_live = self.summands.weights(shares)[self.summands.of_row] > 0
        stated, scaled = (
            [algebra.with_rows(part, is_live[self.owner == k]) for k, part in enumerate(parts)]
            for parts in (self.stated, self.scaled)
        )
        return replace(self, stated=stated, scaled=scaled, memo={})

    def weighted(
        self, lams: Sequence[float], shares: Sequence[Shares | None], scale: float
    ) -> Terms:
        """Σ λ_j P_j with these shares, for an outcome that is divided by ``scale``."""
        terms, lines = self._split
        if lines is None and algebra.is_nothing(terms):
            return terms
        ratio, by_part = scale / self.unit, np.array([*lams, 1.0])
        by_row, G, h = by_part[self.owner], terms.G, terms.h / ratio
        if any(shares):
            weights = self.summands.weights(shares)
            by_row *= weights[self.summands.of_row]
            by_part *= weights[self.summands.of_quadratic]
            if len(h):
                G, h = _without_cones(G, h, terms, weights[self.summands.of_cone] == 0)
        P, q, offset = self._quadratic(by_part.tolist(), ratio)
        if lines:
            cost, by_row = lines.rows.lo * by_row[lines.is_line], by_row[~lines.is_line]
            q -= lines.transposed @ cost * ratio
            offset += cost @ lines.rows.b
        rows = _weighted_rows(terms.rows, by_row, ratio)
        return Terms(
            A=terms.A,
            rows=rows,
            P=P,
            q=q,
            offset=offset,
            G=G,
            h=h,
            cones=terms.cones,
            memo=terms.memo,
        )

    def _quadratic(self, weights: list[float], ratio: float) -> tuple[Any, Array, float]:
        """The weighted sums of the parts' P, q and offset."""
        forms, q, offset = [], np.zeros(len(self.sizes)), 0.0
        for weight, part in zip(weights, self.scaled, strict=True):
            offset += weight * part.offset
            if len(part.P.data):
                curvature = max(weight, 1e-100) * ratio**2  # a zero would change the sum's pattern
                forms.append(algebra.with_data(part.P, part.P.data * curvature))
                q += part.q * (weight * ratio)
        return sum(forms[1:], start=forms[0]) if forms else self.scaled[0].P, q, offset


def _weighted_rows(rows: Rows, weights: Array, ratio: float) -> Rows:
    """weight × f(ratio × r), as a row in r. A row of weight zero has lo = hi = κ = 0."""
    b, lo, hi, kappa = rows
    slope = weights * ratio
    if not (live := slope > 0).all():
        lo, hi, kappa = np.where(live, (lo, hi, kappa), 0.0)
        slope = np.where(live, slope, 1.0)
    return Rows(b / ratio, lo * slope, hi * slope, kappa / (slope * ratio))


def _without_cones(G: Any, h: Array, terms: Terms, unused: Array) -> tuple[Any, Array]:
    """G and h with these cones made vacuous, in the same pattern."""
    by_row = np.repeat(unused, cones.sizes(terms.cones))
    data = np.where(np.repeat(by_row, np.diff(G.indptr)), 0.0, G.data)
    return algebra.with_data(G, data), np.where(by_row, cones.centre(terms.cones), h)
