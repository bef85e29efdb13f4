"""Compiling a program's declaration, once for all the fits that differ only in weights and λs.

The result is a function of one vector z, whose entries are, in order: the blocks, the penalty's own
variables, a variable for each sum that is broadcast, and the auxiliary variables that cvxpy adds.

Multiplying a row's cost by a weight only rescales its lo, hi and κ. So every λ of a path and every
draw of a bootstrap has the same matrices, and the solvers can reuse their symbolic analysis.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
from scipy import sparse

from pqr_cvx.arrays import Array
from pqr_cvx.model import cvxpy_internals as internals
from pqr_cvx.model.blocks import PARAMS
from pqr_cvx.model.program import Declaration, Program
from pqr_cvx.solvers import cones
from pqr_cvx.solvers.canonicalize import affine, algebra, cache, conic, equilibration
from pqr_cvx.solvers.canonicalize.affine import AffineMap
from pqr_cvx.solvers.canonicalize.separability import Summands, TermWeights, draw_weights
from pqr_cvx.solvers.problem import Rows, Terms
from pqr_cvx.solvers.scaling import Scaled

LEAST_CURVATURE = 1e-100  # in place of a weight of zero on P, which would change its pattern


class _LinearRows(NamedTuple):
    """The rows whose cost is linear, with lo = hi. A solver gets them in q and the offset."""

    mask: Array  # among all the rows
    A_transposed: Any
    rows: Rows


@dataclass(frozen=True, eq=False)
class Compiled:
    """A compiled declaration: one part for each cost, at λ = 1, then one for the constraints.

    A *cost* is a term of the penalty, or a loss that is not piecewise linear-quadratic.
    """

    user_units: list[Terms]
    scaled: list[Terms]  # the same rows, in variables that are near one if y's scale is ``unit``
    unit: float
    sizes: Array  # beyond the blocks, a variable in the user's units is this times the scaled one
    own: list[tuple[slice, tuple[int, ...]]]  # the entries and the shape of each own variable
    n_block_entries: int
    n_declared: int  # the entries before the auxiliary variables
    analyses: dict[Any, Any] = field(default_factory=dict)  # the cache of ``penalty_structure``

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
        self, lams: Sequence[float], level_weights: Sequence[Sequence[TermWeights]], scale: float
    ) -> Terms:
        """Σ λ_m P_m with these weights by level, and the constraints, for y / scale."""
        terms, linear = self._sum
        if linear is None and algebra.is_zero(terms):
            return terms
        ratio = scale / self.unit  # the variables of ``self.scaled`` are ratio × the solver's z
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
        rows = weighted_rows(terms.rows, by_row, ratio)
        return Terms(terms.A, rows, P, q, offset, G, h, terms.cones, terms.cache)

    def row_factors(self, program: Program, lams: Array, multipliers: dict[str, Array]) -> Array:
        """By row and problem of a batch: the product of its λ and its levels' multipliers."""
        by_row = np.vstack([lams, np.ones(lams.shape[1])])[self._part_of_row]
        if multipliers:
            by_row *= self.summands.weights(draw_weights(program, multipliers))[
                self.summands.of_row
            ]
        return by_row

    @cached_property
    def _part_of_row(self) -> Array:
        return np.repeat(np.arange(len(self.scaled)), [len(part.rows.b) for part in self.scaled])

    @cached_property
    def _sum(self) -> tuple[Terms, _LinearRows | None]:
        """The sum of the scaled parts, split into its nonlinear and its linear rows."""
        whole = algebra.added(self.scaled)
        is_linear = whole.rows.lo == whole.rows.hi
        if not is_linear.any():
            return replace(whole, cache={}), None
        linear, rest = algebra.with_rows(whole, is_linear), algebra.with_rows(whole, ~is_linear)
        return replace(rest, cache={}), _LinearRows(is_linear, linear.A.T, linear.rows)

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


def compile_program(program: Program, scaled: Scaled) -> tuple[Compiled, Declaration]:
    """Declare a program, and compile that declaration or find it in the cache."""
    with cache.LOCK:
        declaration = program.declare()
        # The cache's key covers everything that the compiled form depends on.
        expressions = [_variables(declaration), _costs(declaration), declaration.constraints]
        scales = [equilibration.rounded(scaled.scale), list(scaled.slope_sizes.items())]
        basis = []
        if _depends_on_basis(declaration, scaled):
            basis = [scaled.basis, scaled.centre, scaled.orthogonalised.matrix(program.layout)]
        key = cache.fingerprint([list(program.layout.shapes), expressions, scales, basis])
        compiled = cache.cached(key, lambda: _compile(declaration, scaled), _entries)
    return compiled, declaration


def _compile(declaration: Declaration, scaled: Scaled) -> Compiled:
    program = declaration.program
    parts = [_with_shared_sums(cost, []) for cost in _costs(declaration)]
    parts.append(_with_shared_sums(None, declaration.constraints))

    # Lay the variables out in z.
    starts, n_declared = {}, 0
    for variable in _variables(declaration) + [x for part in parts for x in part.sums]:
        starts[variable.id] = n_declared
        n_declared += variable.size

    # Compile each part in the user's units.
    sizes = _typical_sizes(program, scaled, n_declared)
    in_user_units = _in_one_vector(
        [
            conic.compile_part(part.cost, part.constraints, starts, part_sizes)
            for part, part_sizes in zip(parts, _user_sizes(declaration, scaled, sizes), strict=True)
        ],
        n_declared,
    )

    # Restate the parts in the variables that the solvers see.
    rebased, n_block_entries = in_user_units, program.layout.size
    if _depends_on_basis(declaration, scaled):
        change = _change_of_basis(program, scaled, width=len(in_user_units[0].q))
        rebased = [algebra.substituted(part, change) for part in in_user_units]
    sizes = equilibration.propagated_sizes(
        rebased, sizes[:n_block_entries], sizes[n_block_entries:]
    )
    own = declaration.own_variables
    return Compiled(
        user_units=in_user_units,
        scaled=[equilibration.equilibrated(part, sizes) for part in rebased],
        unit=equilibration.rounded(scaled.scale),
        sizes=sizes,
        own=[(slice(starts[x.id], starts[x.id] + x.size), x.shape) for x in own],
        n_block_entries=n_block_entries,
        n_declared=n_declared,
    )


def _variables(declaration: Declaration) -> list[cp.Variable]:
    return [*declaration.variables.blocks.values(), *declaration.own_variables]


def _costs(declaration: Declaration) -> list[cp.Expression]:
    """The penalty's terms, then the loss if the solvers cannot take it as pieces."""
    costs = [term.expression for term in declaration.penalties]
    return [*costs, declaration.loss] if declaration.program.loss.pieces is None else costs


def _depends_on_basis(declaration: Declaration, scaled: Scaled) -> bool:
    """Whether a cost or a constraint involves a block whose basis the scaling changed.

    If none does, the compiled form is independent of the design matrix.
    """
    names = [PARAMS, *(step.onto for step in scaled.orthogonalised.steps)]
    rebased = {declaration.variables.blocks[name].id for name in names}
    nodes = [*_costs(declaration), *declaration.constraints]
    return any(x.id in rebased for node in nodes for x in node.variables())


def _entries(compiled: Compiled) -> int:
    return sum(part.A.nnz + part.G.nnz + len(part.q) for part in compiled.user_units)


class _Part(NamedTuple):
    """One cost, or else the user's constraints."""

    cost: cp.Expression | None
    constraints: list[cp.Constraint]
    sums: list[cp.Variable]  # the variables that ``_with_shared_sums`` introduced


def _with_shared_sums(cost: cp.Expression | None, constraints: list[cp.Constraint]) -> _Part:
    """The same part, with a new variable equal to each sum that is broadcast.

    Otherwise the mean in ``a - cp.mean(a)`` would be written out in every row: n² entries, not 3n.
    """
    sums, definitions = [], []

    def rewritten(node: Any) -> Any:
        args = [rewritten(arg) for arg in node.args]
        if isinstance(node, internals.BROADCASTS) and node.is_affine() and _has_sum(args[0]):
            sums.append(cp.Variable(args[0].shape))
            definitions.append(sums[-1] == args[0])
            args = [sums[-1]]
        return internals.rebuilt(node, args)

    cost = None if cost is None else rewritten(cost)
    constraints = [rewritten(constraint) for constraint in constraints]
    return _Part(cost, constraints + definitions, sums)


def _has_sum(node: Any) -> bool:
    is_sum = type(node) in (internals.Sum, cp.MulExpression) and bool(node.variables())
    return is_sum or any(map(_has_sum, node.args))


def _typical_sizes(program: Program, scaled: Scaled, n_declared: int) -> Array:
    """Each entry's typical size, with the coefficients in the basis of the scaled design."""
    sizes = np.full(n_declared, equilibration.rounded(scaled.scale))
    for name, size in scaled.slope_sizes.items():
        sizes[program.layout.slices[name]] /= size
    return sizes


def _user_sizes(declaration: Declaration, scaled: Scaled, sizes: Array) -> list[Array]:
    """For each part, the same sizes with the coefficients in the user's basis."""
    program, sizes = declaration.program, sizes.copy()
    coefficients = program.layout.slices[PARAMS]
    if _depends_on_basis(declaration, scaled):
        _, largest = algebra.unit_rows(sparse.csr_array(scaled.basis))
        sizes[coefficients] *= np.tile(largest, len(program.loss.weights))
    by_part = [sizes] * (len(_costs(declaration)) + 1)
    if program.loss.pieces is None and program.panel.source.intercept:
        # A residual has the size of y, however large the terms are that cancel in it. Count it
        # once, through the intercept.
        by_part[-2] = np.zeros(len(sizes))
        by_part[-2][coefficients][:: len(program.panel.terms)] = equilibration.rounded(scaled.scale)
    return by_part


def _in_one_vector(parts: list[Terms], n_declared: int) -> list[Terms]:
    """The parts as functions of one z, in which each has its own range of auxiliary variables."""
    counts = [len(part.q) - n_declared for part in parts]
    width, start, placed = n_declared + sum(counts), n_declared, []
    for part, count in zip(parts, counts, strict=True):
        if len(part.q) < width:
            entries = np.r_[:n_declared, start : start + count]
            part = algebra.substituted(part, affine.selection(entries, width))
        placed.append(part)
        start += count
    return placed


def _change_of_basis(program: Program, scaled: Scaled, width: int) -> AffineMap:
    """The user's z, from z in the scaled design's basis and with the blocks orthogonalised."""
    bases = [sparse.csr_array(scaled.basis)] * len(program.loss.weights)
    count = program.layout.slices[PARAMS].stop  # the coefficients come first
    blocks = scaled.orthogonalised.matrix(program.layout)[count:, count:]
    M = sparse.block_diag([*bases, blocks, sparse.eye_array(width - program.layout.size)], "csr")
    shift = np.zeros(width)
    shift[: count : len(program.panel.terms)] = scaled.centre  # in each intercept
    return AffineMap(M, shift)


def weighted_rows(rows: Rows, weights: Array, ratio: float) -> Rows:
    """weight × f(ratio × r), as a row in r. A row of weight zero has lo = hi = κ = 0."""
    b, lo, hi, kappa = rows
    slope = weights * ratio
    has_weight, weighted = slope > 0, np.zeros((3, *weights.shape))
    np.multiply(lo, slope, out=weighted[0], where=has_weight)
    np.multiply(hi, slope, out=weighted[1], where=has_weight)
    np.divide(kappa, slope * ratio, out=weighted[2], where=has_weight)
    return Rows(b / ratio, weighted[0], weighted[1], weighted[2])


def _relaxed_cones(G: Any, h: Array, terms: Terms, relaxed: Array) -> tuple[Any, Array]:
    """G and h in the same sparsity pattern, but with these cones satisfied by every z."""
    by_row = np.repeat(relaxed, cones.sizes(terms.cones))
    data = np.where(np.repeat(by_row, np.diff(G.indptr)), 0.0, G.data)
    return algebra.with_data(G, data), np.where(by_row, cones.centre(terms.cones), h)
