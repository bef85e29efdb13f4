"""One cvxpy expression and its constraints as ``Terms``. The only caller of cvxpy's compiler.

Each affine part gives way to a placeholder variable, in a unit of its own. cvxpy compiles the
skeleton that is left, and the affine parts are put back as matrices.
"""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import cvxpy as cp
import numpy as np
from scipy import sparse

from pqr_cvx.arrays import Array, typical_size
from pqr_cvx.errors import PenaltyError
from pqr_cvx.model import atoms
from pqr_cvx.solvers.canonicalize import affine, algebra, units
from pqr_cvx.solvers.canonicalize.affine import Map
from pqr_cvx.solvers.canonicalize.cache import fingerprint, kept
from pqr_cvx.solvers.canonicalize.presolve import folded
from pqr_cvx.solvers.cones import Family
from pqr_cvx.solvers.problem import Cones, Rows, Terms


def with_names(node: Any, links: list[cp.Constraint]) -> Any:
    """The same expression, with a variable for each sum that is broadcast.

    The mean in ``a - cp.mean(a)`` would be written out in every row: n² entries in place of 3n.
    """
    args = [with_names(arg, links) for arg in node.args]
    if isinstance(node, atoms.BROADCASTS) and node.is_affine() and _has_sum(args[0]):
        name = cp.Variable(args[0].shape)
        links.append(name == args[0])
        args = [name]
    return atoms.rebuilt(node, args)


def _has_sum(node: Any) -> bool:
    is_sum = type(node) in (atoms.Sum, cp.MulExpression) and bool(node.variables())
    return is_sum or any(map(_has_sum, node.args))


def compile_term(
    cost: cp.Expression | None,
    constraints: Sequence[cp.Constraint],
    starts: Mapping[int, int],
    sizes: Array,
) -> Terms:
    """Terms in z, then in any variables that cvxpy adds.

    Each of the expressions' variables has its start in z, by id. ``sizes`` are z's likely sizes.
    """
    parts = []
    rest = [constraint for constraint in constraints if not _is_linear(constraint)]
    if cost is not None and not rest and (rows := _plain_sum(cost, starts, len(sizes))):
        parts.append(rows)
    elif cost is not None or rest:
        skeleton = _Skeleton(starts, sizes)
        bare = skeleton.of_cost(cp.Constant(0) if cost is None else cost)
        parts.append(skeleton.compiled(bare, [skeleton.of(constraint) for constraint in rest]))
    width = len(parts[0].q) if parts else len(sizes)
    for constraint in filter(_is_linear, constraints):  # M z + c is at most zero, or is zero
        M, c, _ = affine.read(constraint.expr, starts, width)
        bounds = algebra.restrictions(-c, equal=isinstance(constraint, atoms.Equality))
        parts.append(algebra.from_rows(M, bounds))
    return algebra.without_vacuous(algebra.added(parts)) if parts else algebra.nothing(width)


def _plain_sum(cost: Any, starts: Mapping[int, int], width: int) -> Terms | None:
    """The rows of a sum of absolute values or of squares, which is too simple to need compiling."""
    weight = 1.0
    if isinstance(cost, atoms.Quotient):
        cost, weight = cost.args[0], 1 / float(np.sum(cost.args[1].value))
    if not (isinstance(cost, cp.norm1 | cp.quad_over_lin) and 0 < weight < np.inf):
        return None
    inner, *divisors = cost.args
    if not affine.is_readable(inner) or any(x.variables() or x.value != 1 for x in divisors):
        return None
    M, c, _ = affine.read(inner, starts, width)
    if isinstance(cost, cp.norm1):
        lo, hi, kappa = -weight, weight, 0.0
    else:
        lo, hi, kappa = -np.inf, np.inf, 1 / (2 * weight)
    return algebra.from_rows(M, Rows(-c, *(np.full(len(c), side) for side in (lo, hi, kappa))))


def _is_linear(constraint: cp.Constraint) -> bool:
    plain = isinstance(constraint, atoms.Equality | atoms.Inequality)
    return plain and affine.is_readable(constraint.expr)


@dataclass
class _Skeleton:
    """Expressions without their affine parts, and what each placeholder stands for."""

    starts: Mapping[int, int]
    sizes: Array
    placeholders: list[cp.Variable] = field(default_factory=list)
    maps: list[Map] = field(default_factory=list)  # each placeholder's value, in its unit
    units: dict[int, float] = field(default_factory=dict)  # by id
    links: list[cp.Constraint] = field(default_factory=list)

    def of_cost(self, node: Any) -> Any:
        """As ``of``, but an outer sum stays, so that its summands can be told apart."""
        if isinstance(node, atoms.Affine) and node.size == 1:
            return atoms.rebuilt(node, [self.of_cost(arg) for arg in node.args])
        return self.of(node)

    def of(self, node: Any) -> Any:
        if not node.variables():
            return node
        if isinstance(node, cp.Expression) and affine.is_readable(node):
            return self._placeholder(node)
        if isinstance(node, cp.Variable) and node.id not in self.units:
            # It stays, for cvxpy to honour its attributes, and is tied to its entries of z.
            placeholder = self._placeholder(node)
            is_bounded = node.attributes["bounds"] is not None
            self.units[node.id] = 1.0 if is_bounded else self.units[placeholder.id]
            self.links.append(placeholder == node)
        return atoms.rebuilt(node, [self.of(arg) for arg in node.args])

    def _placeholder(self, node: cp.Expression) -> cp.Variable:
        M, c, _ = affine.read(node, self.starts, len(self.sizes))
        unit = units.rounded(typical_size(algebra.with_data(M, np.abs(M.data)) @ self.sizes))
        placeholder = cp.Variable(node.shape)
        self.placeholders.append(placeholder)
        self.maps.append(Map(algebra.with_data(M, M.data / unit), c / unit))
        self.units[placeholder.id] = unit
        return placeholder

    def compiled(self, cost: cp.Expression, constraints: list[cp.Constraint]) -> Terms:
        """The skeleton as cvxpy compiles it, with the affine parts put back."""
        stated = [cost, *constraints, *self.links]
        key = fingerprint([self.placeholders, stated, list(self.units.values())], {})
        terms = kept(key, lambda: self._in_units(stated), lambda terms: terms.A.nnz + terms.G.nnz)
        extra = len(terms.q) - sum(placeholder.size for placeholder in self.placeholders)
        width = len(self.sizes) + extra
        maps = [Map(_with_width(M, width), c) for M, c, _ in self.maps]
        if extra or not maps:
            maps.append(affine.selection(len(self.sizes), extra, width))
        return algebra.substituted(terms, affine.joined(maps))

    def _in_units(self, stated: list[Any]) -> Terms:
        (cost, factor), *rest = (units.factored(node, self.units) for node in stated)
        terms = _by_cvxpy(cost, [constraint for constraint, _ in rest], self.placeholders)
        terms = replace(terms, P=factor * terms.P, q=factor * terms.q, offset=factor * terms.offset)
        leading = sum(placeholder.size for placeholder in self.placeholders)
        return folded(algebra.without_vacuous(terms), leading)


def _with_width(M: sparse.csr_array, width: int) -> sparse.csr_array:
    if M.shape[1] == width:
        return M
    return sparse.csr_array((M.data, M.indices, M.indptr), (M.shape[0], width))


def _by_cvxpy(
    cost: cp.Expression, constraints: list[cp.Constraint], leading: list[cp.Variable]
) -> Terms:
    """cvxpy's own compilation, with the columns of the leading variables first and in order."""
    # The zero term gives every leading variable its columns, and the problem at least one.
    anchor = sum(0 * cp.sum(variable) for variable in leading or [cp.Variable()])
    problem = cp.Problem(cp.Minimize(cp.sum(cost + anchor)), constraints)
    if problem.is_mixed_integer():
        raise PenaltyError("Penalties and constraints cannot use integer or boolean variables.")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(backend|encountered in)")
        # Clarabel's interface takes no variable bounds, so cvxpy's faulty inferred ones stay out.
        data, _, inverse = problem.get_problem_data(cp.CLARABEL, ignore_dpp=True)
    size, dims, (start, offset) = len(data["c"]), data["dims"], atoms.placement(data, inverse)
    first = np.concatenate([np.arange(0), *(start[v.id] + np.arange(v.size) for v in leading)])
    order = np.concatenate([first, np.delete(np.arange(size), first)])
    P = sparse.csr_array(data.get("P", (size, size)), dtype=float)[order][:, order]
    A = sparse.csr_array(data["A"])[:, order]
    A.eliminate_zeros()
    P.eliminate_zeros()
    b, linear = data["b"], dims.zero + dims.nonneg
    return Terms(
        A=A[:linear],
        rows=algebra.restrictions(b[:linear], equal=np.arange(linear) < dims.zero),
        P=P,
        q=data["c"][order],
        offset=offset,
        G=A[linear:],
        h=b[linear:],
        cones=_cones(dims),
    )


def _cones(dims: Any) -> Cones:
    other = [Family("semidefinite", side * (side + 1) // 2, 1) for side in dims.psd]
    if dims.exp:
        other.append(Family("exponential", 3, dims.exp))
    powers = [(a, 1 - a) for a in dims.p3d] + [tuple(exponents) for exponents in dims.pnd]
    for exponents, alike in groupby(powers):
        other.append(Family("power", len(exponents) + 1, len(list(alike)), exponents))
    return Cones(np.array(dims.soc, np.int64), tuple(other))
