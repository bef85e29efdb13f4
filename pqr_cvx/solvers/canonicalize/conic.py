"""One cost and its constraints as ``Terms``, by way of cvxpy's compiler.

A call to that compiler takes longer than a small fit. So each affine part is first replaced by a
placeholder variable, which leaves a template with no data in it. cvxpy compiles the template once,
and the affine parts are substituted back as matrices. A plain lasso or ridge skips the compiler:
``_norm_rows`` writes its rows directly.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import cvxpy as cp
import numpy as np
from scipy import sparse

from pqr_cvx.arrays import Array, typical_size
from pqr_cvx.errors import PenaltyError, SolverError
from pqr_cvx.model import cvxpy_internals as internals
from pqr_cvx.model import expressions
from pqr_cvx.solvers import cones
from pqr_cvx.solvers.canonicalize import affine, algebra, cache, chordal, equilibration, presolve
from pqr_cvx.solvers.canonicalize.affine import AffineMap
from pqr_cvx.solvers.cones import Family
from pqr_cvx.solvers.problem import Cones, Rows, Terms


def compile_part(
    cost: cp.Expression | None,
    constraints: Sequence[cp.Constraint],
    starts: Mapping[int, int],
    sizes: Array,
) -> Terms:
    """Terms in z, followed by any auxiliary variables that cvxpy adds.

    Each of the expressions' variables has its start in z, by id. ``sizes`` are z's typical sizes.
    """
    parts = []
    nonlinear = [constraint for constraint in constraints if not _is_linear(constraint)]
    if cost is not None and not nonlinear and (rows := _norm_rows(cost, starts, len(sizes))):
        parts.append(rows)
    elif cost is not None or nonlinear:
        template = _Template(starts, sizes)
        parts.append(template.compile(cp.Constant(0) if cost is None else cost, nonlinear))
    width = len(parts[0].q) if parts else len(sizes)
    for constraint in filter(_is_linear, constraints):  # M z + c is at most zero, or is zero
        M, c = affine.read(constraint.expr, starts, width)
        bounds = algebra.constraint_rows(-c, equal=isinstance(constraint, internals.Equality))
        parts.append(algebra.from_rows(M, bounds))
    return _finite(algebra.added(parts)) if parts else algebra.zero(width)


def _is_linear(constraint: cp.Constraint) -> bool:
    is_comparison = isinstance(constraint, internals.Equality | internals.Inequality)
    return is_comparison and affine.is_readable(constraint.expr)


def _norm_rows(cost: Any, starts: Mapping[int, int], width: int) -> Terms | None:
    """The rows of ‖Mz + c‖₁ or ‖Mz + c‖², if the cost is one of those.

    They need no template, which would be compiled again for each draw whose graph has another size.
    """
    if isinstance(cost, cp.norm1):
        lo, hi, kappa = -1.0, 1.0, 0.0
    elif expressions.is_sum_of_squares(cost):
        lo, hi, kappa = -np.inf, np.inf, 0.5
    else:
        return None
    if not affine.is_readable(cost.args[0]):
        return None
    M, c = affine.read(cost.args[0], starts, width)
    return algebra.from_rows(M, Rows(-c, *(np.full(len(c), side) for side in (lo, hi, kappa))))


def _finite(terms: Terms) -> Terms:
    """The terms without inequalities whose bound is infinite. Any other number must be finite."""
    b, lo, hi, _ = terms.rows
    if np.isinf(b).any():
        if (np.isinf(b) & np.isinf(np.where(b > 0, hi, lo))).any():
            raise SolverError("A constraint has an infinite bound that nothing can meet.")
        terms = algebra.with_rows(terms, np.flatnonzero((b != np.inf) | (hi != 0)))
    numbers = (terms.A.data, terms.rows.b, terms.P.data, terms.q, terms.G.data, terms.h)
    if not all(np.isfinite(part).all() for part in numbers):
        raise PenaltyError("The penalty or a constraint holds a NaN or an infinite number.")
    return terms


@dataclass
class _Template:
    """Expressions with placeholders for their affine parts, and what each one stands for."""

    starts: Mapping[int, int]
    sizes: Array
    placeholders: list[cp.Variable] = field(default_factory=list)
    maps: list[AffineMap] = field(default_factory=list)  # each placeholder's value, in its unit
    units: dict[int, float] = field(default_factory=dict)  # of each variable, by id
    definitions: list[cp.Constraint] = field(default_factory=list)

    def compile(self, cost: cp.Expression, constraints: list[cp.Constraint]) -> Terms:
        """Replace the affine parts, compile what is left or find it cached, and put them back."""
        nodes = [self._of_cost(cost), *map(self._of, constraints), *self.definitions]
        key = cache.fingerprint([self.placeholders, nodes, list(self.units.values())])
        terms = cache.cached(key, lambda: self._compiled(nodes), lambda t: t.A.nnz + t.G.nnz)
        n_auxiliary = len(terms.q) - self._placeholder_entries
        width = len(self.sizes) + n_auxiliary
        maps = [AffineMap(_with_width(M, width), c) for M, c in self.maps]
        maps.append(affine.selection(np.arange(len(self.sizes), width), width))
        return algebra.substituted(terms, affine.stacked(maps))

    def _of(self, node: Any) -> Any:
        """An expression or a constraint, with a placeholder for each largest affine part."""
        if not node.variables():
            return node
        if isinstance(node, cp.Expression) and affine.is_readable(node):
            return self._placeholder(node)
        if isinstance(node, cp.Variable) and node.id not in self.units:
            # It has attributes. It stays for cvxpy to honour them, and equals its entries of z.
            placeholder = self._placeholder(node)
            has_bounds = "bounds" in internals.attributes(node)  # which are in the user's units
            self.units[node.id] = 1.0 if has_bounds else self.units[placeholder.id]
            self.definitions.append(placeholder == node)
        return internals.rebuilt(node, [self._of(arg) for arg in node.args])

    def _of_cost(self, node: Any) -> Any:
        """As ``_of``, but an outer sum stays, so that each summand can have its own weight."""
        if isinstance(node, internals.Affine) and node.size == 1:
            return internals.rebuilt(node, [self._of_cost(arg) for arg in node.args])
        return self._of(node)

    def _placeholder(self, node: cp.Expression) -> cp.Variable:
        M, c = affine.read(node, self.starts, len(self.sizes))
        unit = equilibration.rounded(
            typical_size(algebra.with_data(M, np.abs(M.data)) @ self.sizes)
        )
        placeholder = cp.Variable(node.shape)
        self.placeholders.append(placeholder)
        self.maps.append(AffineMap(algebra.with_data(M, M.data / unit), c / unit))
        self.units[placeholder.id] = unit
        return placeholder

    @property
    def _placeholder_entries(self) -> int:
        return sum(placeholder.size for placeholder in self.placeholders)

    def _compiled(self, nodes: list[Any]) -> Terms:
        """The cost and the constraints, as terms in the placeholders and auxiliary variables."""
        (cost, factor), *constraints = (equilibration.rescaled(node, self.units) for node in nodes)
        terms = _by_cvxpy(cost, [constraint for constraint, _ in constraints], self.placeholders)
        terms = replace(terms, P=factor * terms.P, q=factor * terms.q, offset=factor * terms.offset)
        return presolve.without_epigraphs(_finite(terms), self._placeholder_entries)


def _with_width(M: sparse.csr_array, width: int) -> sparse.csr_array:
    return sparse.csr_array((M.data, M.indices, M.indptr), (M.shape[0], width))


def _by_cvxpy(
    cost: cp.Expression, constraints: list[cp.Constraint], leading: list[cp.Variable]
) -> Terms:
    """cvxpy's own compilation, with the columns of the leading variables first and in order."""
    # A term of zero gives every leading variable its columns, and the problem at least one.
    zero = sum(0 * cp.sum(variable) for variable in leading or [cp.Variable()])
    added: list[cp.Constraint] = []
    cost, *constraints = (chordal.decomposed(node, added) for node in (cost, *constraints))
    problem = cp.Problem(cp.Minimize(cp.sum(cost + zero)), constraints + added)
    if problem.is_mixed_integer():
        raise PenaltyError("Penalties and constraints cannot use integer or boolean variables.")
    form = internals.cone_program(problem)
    columns = [form.first_column[x.id] + np.arange(x.size) for x in leading]
    first = np.concatenate([np.arange(0), *columns])
    order = np.concatenate([first, np.delete(np.arange(len(form.q)), first)])
    P, A = form.P[order][:, order], form.A[:, order]
    A.eliminate_zeros()
    P.eliminate_zeros()
    linear = form.zero + form.nonnegative
    return Terms(
        A=A[:linear],
        rows=algebra.constraint_rows(form.b[:linear], equal=np.arange(linear) < form.zero),
        P=P,
        q=form.q[order],
        offset=form.offset,
        G=A[linear:],
        h=form.b[linear:],
        cones=_cones(form),
    )


def _cones(form: internals.ConeProgram) -> Cones:
    """The cones of the rows that are not linear. They must account for every such row."""
    other = [Family("semidefinite", side * (side + 1) // 2, 1) for side in form.semidefinite]
    if form.exponential:
        other.append(Family("exponential", 3, form.exponential))
    for exponents, run in groupby(form.power):
        other.append(Family("power", len(exponents) + 1, len(list(run)), exponents))
    found = Cones(np.array(form.second_order, np.int64), tuple(other))
    if form.zero + form.nonnegative + cones.sizes(found).sum() != len(form.b):
        raise SolverError(
            f"cvxpy {cp.__version__} compiled this problem to a cone that pqr_cvx does not know. "
            "Solve model.problem(penalty) with cvxpy itself."
        )
    return found
