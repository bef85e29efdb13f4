"""A compiled declaration, and the weights that make it one fit's: each λ, and each level's weight.

Multiplying a row's cost by a weight only rescales its lo, hi and κ. So every λ of a path and every
draw of a bootstrap has the same matrices, and the solvers can reuse their symbolic analysis.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.solvers import cones
from pqr_cvx.solvers.canonicalize import algebra
from pqr_cvx.solvers.canonicalize.separability import Summands, TermWeights
from pqr_cvx.solvers.problem import Rows, Terms

LEAST_CURVATURE = 1e-100  # in place of a weight of zero on P, which would change its pattern


class _LinearRows(NamedTuple):
    """The rows whose cost is linear, with lo = hi. A solver gets them in q and the offset."""

    mask: Array  # among all the rows
    A_transposed: Any
    rows: Rows


@dataclass(frozen=True, eq=False)
class Compiled:
    """One part for each cost, at λ = 1, then one for the constraints. All are functions of one z.

    z has the blocks' entries, then the other declared variables, then cvxpy's auxiliary ones.
    """

    user_units: list[Terms]
    scaled: list[Terms]  # the same rows, in variables that are near one if y's scale is ``unit``
    unit: float
    sizes: Array  # beyond the blocks, a variable in the user's units is this times the scaled one
    own: list[tuple[slice, tuple[int, ...]]]  # the entries and the shape of each own variable
    n_block_entries: int
    n_declared: int  # the entries before the auxiliary variables
    cache: dict[Any, Any] = field(default_factory=dict)

    @cached_property
    def summands(self) -> Summands:
        return Summands.of(self.user_units, self.n_block_entries, self.n_declared)

    def own_values(self, z: Array, scale: float) -> list[Array]:
        """Each own variable in the user's units, from a solver's z for y / ``scale``."""
        return [
            (z[at] * self.sizes[at] * (scale / self.unit)).reshape(shape, order="F")
            for at, shape in self.own
        ]

    def weighted(
        self, lams: Sequence[float], level_weights: Sequence[TermWeights | None], scale: float
    ) -> Terms:
        """Σ λ_m P_m with these weights by level, and the constraints, for y / scale."""
        terms, linear = self._sum
        if linear is None and algebra.is_zero(terms):
            return terms
        ratio = scale / self.unit  # ``scaled`` has this times the solver's z for its variables
        by_part = np.array([*lams, 1.0])
        by_row, G, h = by_part[self._part_of_row], terms.G, terms.h / ratio
        if any(level_weights):
            by_summand = self.summands.weights(level_weights)
            by_row *= by_summand[self.summands.of_row]
            by_part *= by_summand[self.summands.of_quadratic]
            if len(h):
                G, h = _relaxed_cones(G, h, terms, by_summand[self.summands.of_cone] == 0)
        P, q, offset = self._quadratic(by_part.tolist(), ratio)
        if linear:
            cost, by_row = linear.rows.lo * by_row[linear.mask], by_row[~linear.mask]
            q -= linear.A_transposed @ cost * ratio
            offset += cost @ linear.rows.b
        rows = _weighted_rows(terms.rows, by_row, ratio)
        return Terms(terms.A, rows, P, q, offset, G, h, terms.cones, terms.memo)

    @cached_property
    def _part_of_row(self) -> Array:
        return np.repeat(np.arange(len(self.scaled)), [len(part.rows.b) for part in self.scaled])

    @cached_property
    def _sum(self) -> tuple[Terms, _LinearRows | None]:
        """The sum of the scaled parts, with its linear rows apart."""
        whole = algebra.added(self.scaled)
        is_linear = whole.rows.lo == whole.rows.hi
        if not is_linear.any():
            return replace(whole, memo={}), None
        linear, rest = algebra.with_rows(whole, is_linear), algebra.with_rows(whole, ~is_linear)
        return replace(rest, memo={}), _LinearRows(is_linear, linear.A.T, linear.rows)

    def _quadratic(self, weights: list[float], ratio: float) -> tuple[Any, Array, float]:
        """The weighted sums of the parts' P, q and offset."""
        forms, q, offset = [], np.zeros(len(self.sizes)), 0.0
        for weight, part in zip(weights, self.scaled, strict=True):
            offset += weight * part.offset
            if len(part.P.data):
                curvature = max(weight, LEAST_CURVATURE) * ratio**2
                forms.append(algebra.with_data(part.P, part.P.data * curvature))
                q += part.q * (weight * ratio)
        return sum(forms[1:], start=forms[0]) if forms else self.scaled[0].P, q, offset


def _weighted_rows(rows: Rows, weights: Array, ratio: float) -> Rows:
    """weight × f(ratio × r), as a row in r. A row of weight zero has lo = hi = κ = 0."""
    b, lo, hi, kappa = rows
    slope = weights * ratio
    has_weight, weighted = slope > 0, np.zeros((3, len(b)))
    np.multiply(lo, slope, out=weighted[0], where=has_weight)
    np.multiply(hi, slope, out=weighted[1], where=has_weight)
    np.divide(kappa, slope * ratio, out=weighted[2], where=has_weight)
    return Rows(b / ratio, weighted[0], weighted[1], weighted[2])


def _relaxed_cones(G: Any, h: Array, terms: Terms, relaxed: Array) -> tuple[Any, Array]:
    """G and h in the same sparsity pattern, but with these cones satisfied by every z."""
    by_row = np.repeat(relaxed, cones.sizes(terms.cones))
    data = np.where(np.repeat(by_row, np.diff(G.indptr)), 0.0, G.data)
    return algebra.with_data(G, data), np.where(by_row, cones.centre(terms.cones), h)
