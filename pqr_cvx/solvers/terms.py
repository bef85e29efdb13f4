"""The penalty and the constraints, compiled once for all the fits that differ only in weights.

A term's λ and its shares stay out of what is compiled, and multiply its rows afterwards.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
from scipy import sparse

from pqr_cvx.arrays import Array
from pqr_cvx.model.blocks import PARAMS
from pqr_cvx.model.program import Program, Variables
from pqr_cvx.solvers import affine, algebra, cones, conic, units
from pqr_cvx.solvers.keeping import LOCK, fingerprint, kept
from pqr_cvx.solvers.problem import Rows, Terms
from pqr_cvx.solvers.scaling import Scaled
from pqr_cvx.solvers.shares import Shares, Summands


class Statement(NamedTuple):
    """A program's cvxpy expressions, in the user's units."""

    costs: list[cp.Expression]  # the penalty's terms, then the loss if it has no pieces
    constraints: list[cp.Constraint]
    blocks: list[cp.Variable]
    own: list[cp.Variable]  # any other variables in them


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
    def _split(self) -> tuple[Terms, Array, Terms, Array]:
        """The rows that bend, and those that are linear, each with their positions."""
        whole = algebra.added(self.scaled)
        is_linear = whole.rows.lo == whole.rows.hi
        bent, linear = np.flatnonzero(~is_linear), np.flatnonzero(is_linear)
        lines = whole
        if len(linear):
            whole, lines = algebra.with_rows(whole, bent), algebra.with_rows(whole, linear)
            lines = replace(lines, A=lines.A.T)
        return replace(whole, memo={}), bent, lines, linear

    def weighted(
        self, lams: Sequence[float], shares: Sequence[Shares | None], scale: float
    ) -> Terms:
        """Σ λ_j P_j with these shares, in variables that are the stated ones over ``scale``."""
        terms, bent, lines, linear = self._split
        if algebra.is_nothing(terms) and not len(linear):
            return terms
        ratio, by_part = scale / self.unit, np.array([*lams, 1.0])
        by_row, G, h = by_part[self.owner], terms.G, terms.h / (scale / self.unit)
        if any(share is not None for share in shares):
            weights = self.summands.weights(shares)
            by_row = by_row * weights[self.summands.of_row]
            by_part = by_part * weights[self.summands.of_quadratic]
            if len(h):
                G, h = _without_cones(G, h, terms, weights[self.summands.of_cone] == 0)
        P, q, offset = None, np.zeros(len(terms.q)), 0.0
        for weight, part in zip(by_part.tolist(), self.scaled, strict=True):
            offset += weight * part.offset
            if part.P.nnz:
                own = algebra.with_data(part.P, part.P.data * (max(weight, 1e-100) * ratio**2))
                P, q = own if P is None else P + own, q + part.q * (weight * ratio)
        if len(linear):
            cost = lines.rows.lo * by_row[linear]
            q, offset, by_row = (
                q - lines.A @ cost * ratio,
                offset + cost @ lines.rows.b,
                by_row[bent],
            )
        rows = _weighted_rows(terms.rows, by_row, ratio)
        return Terms(
            terms.A, rows, terms.P if P is None else P, q, offset, G, h, terms.cones, terms.memo
        )


def _weighted_rows(rows: Rows, weights: Array, ratio: float) -> Rows:
    """weight × f(ratio × r), as a row in r. A row of weight zero has lo = hi = κ = 0."""
    b, lo, hi, kappa = rows
    slope = weights * ratio
    if not slope.all():
        lo, hi, kappa = (np.where(slope > 0, part, 0.0) for part in (lo, hi, kappa))
        slope[slope == 0] = 1
    return Rows(b / ratio, lo * slope, hi * slope, kappa / (slope * ratio))


def _without_cones(G: Any, h: Array, terms: Terms, unused: Array) -> tuple[Any, Array]:
    """G and h with these cones made vacuous, in the same pattern."""
    by_row = np.repeat(unused, cones.sizes(terms.cones))
    data = np.where(np.repeat(by_row, np.diff(G.indptr)), 0.0, G.data)
    return algebra.with_data(G, data), np.where(by_row, cones.centre(terms.cones), h)


def compiled(program: Program, scaled: Scaled) -> tuple[Compiled, list[str | None]]:
    """The program's compiled terms, and the name, if it was given one, of each own variable."""
    unit, shapes = units.rounded(scaled.scale), tuple(program.layout.shapes.items())
    with LOCK:
        variables = _variables(shapes)
        v = Variables(program, variables)
        costs = [term.expression for term in program.terms(v)]
        if program.loss.pieces is None:
            used = np.flatnonzero(program.panel.weights)
            costs.append(
                program.loss.total(program.residuals(v)[used], program.panel.weights[used])
            )
        constraints = program.restrict(v)
        seen = {variable.id: variable for variable in variables.values()}
        key = [shapes, unit, *scaled.slope_sizes.values(), fingerprint([costs, constraints], seen)]
        on_params = PARAMS in program.penalized or program.loss.pieces is None
        on_params |= any(x is variables[PARAMS] for node in constraints for x in node.variables())
        if on_params:
            key.append(fingerprint([scaled.basis, scaled.centre], seen))
        own = list(seen.values())[len(variables) :]
        statement = Statement(costs, constraints, list(variables.values()), own)
        found = kept(
            tuple(key),
            lambda: _compile(statement, program, scaled, on_params),
            lambda made: sum(part.A.nnz + part.G.nnz + len(part.q) for part in made.stated),
        )
    return found, [None if x.name() == f"var{x.id}" else x.name() for x in own]


@lru_cache(maxsize=64)
def _variables(shapes: tuple[tuple[str, tuple[int, ...]], ...]) -> dict[str, cp.Variable]:
    # Sharing them between fits is safe: they are only compiled, and never given values.
    return {name: cp.Variable(shape) for name, shape in shapes}


def _compile(statement: Statement, program: Program, scaled: Scaled, on_params: bool) -> Compiled:
    layout, unit = program.layout, units.rounded(scaled.scale)
    parts: list[tuple[Any, list[cp.Constraint]]] = []
    means: list[cp.Variable] = []
    for cost in [*statement.costs, None]:
        links: list[cp.Constraint] = []
        if cost is None:
            parts.append(
                (None, [conic.with_names(c, links) for c in statement.constraints] + links)
            )
        else:
            parts.append((conic.with_names(cost, links), links))
        means += [link.args[0] for link in links]
    starts, declared = {}, 0
    for variable in statement.blocks + statement.own + means:
        starts[variable.id], declared = declared, declared + variable.size

    known = np.full(layout.size, unit)
    for name, size in scaled.slope_sizes.items():
        known[layout.slices[name]] /= size
    likely = np.r_[known, np.full(declared - layout.size, unit)]
    if on_params:
        basis = affine.repeated(sparse.csr_array(scaled.basis), len(program.loss.weights))
        likely[layout.slices[PARAMS]] *= algebra.unit_rows(basis)[1]
    stated = _side_by_side([conic.compile_term(*part, starts, likely) for part in parts], declared)

    width, rebased = len(stated[0].q), stated
    if on_params:
        shift = np.zeros(width)
        shift[layout.slices[PARAMS]][:: len(program.panel.terms)] = scaled.centre
        rest = affine.selection(basis.shape[0], width - basis.shape[0], width).M
        basis.resize(basis.shape[0], width)
        change = affine.Map(sparse.vstack([basis, rest], "csr"), shift)
        rebased = [algebra.substituted(part, change) for part in stated]
    sizes = known
    if width > layout.size:
        fallback = np.r_[likely[layout.size :], np.ones(width - declared)]
        sizes = algebra.natural_sizes(algebra.added(rebased), known, fallback)
    return Compiled(
        stated=stated,
        scaled=[algebra.normalised(part, sizes) for part in rebased],
        unit=unit,
        sizes=sizes,
        own=[(slice(starts[x.id], starts[x.id] + x.size), x.shape) for x in statement.own],
        blocks=layout.size,
        declared=declared,
    )


def _side_by_side(parts: list[Terms], declared: int) -> list[Terms]:
    """The parts in one z, where each has its own stretch for the variables that cvxpy added."""
    gaps = np.cumsum([0, *(len(part.q) - declared for part in parts)]).tolist()
    width = declared + gaps.pop()
    return [algebra.widened(p, declared, gap, width) for p, gap in zip(parts, gaps, strict=True)]
