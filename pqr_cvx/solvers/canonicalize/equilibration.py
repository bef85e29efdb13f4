"""Scaling of a penalty and constraints, so that a solver sees numbers near one. Our own rules.

Dividing y by its scale is not enough. cvxpy gives each atom a variable in that atom's own units,
such as y to the 1.5, and a solver whose tolerances they swamp calls a wrong answer optimal. So an
expression is ``rescaled`` by dimensional analysis before cvxpy compiles it, and the compiled terms
are ``equilibrated`` afterwards.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import cvxpy as cp
import numpy as np
from scipy import sparse

from pqr_cvx.arrays import Array, typical_size
from pqr_cvx.model import cvxpy_internals as internals
from pqr_cvx.solvers import cones
from pqr_cvx.solvers.canonicalize import algebra
from pqr_cvx.solvers.problem import Rows, Terms

# Positively homogeneous atoms, f(cx) = c f(x): in their one argument, or in all of them together.
NORMS = (cp.abs, cp.norm1, cp.norm_inf, cp.Pnorm, cp.max, cp.min, cp.sum_largest, cp.normNuc)
JOINT = (
    internals.Addition,
    cp.maximum,
    cp.minimum,
    *internals.STACKS,
    internals.Equality,
    internals.Inequality,
)
MAX_DEPTH = 8  # of nested atoms, through which ``propagated_sizes`` follows a size


def rounded(size: float) -> float:
    """The nearest power of four: a unit that similar data share, and that divides exactly."""
    return 4.0 ** round(math.log(size, 4))


def rescaled(node: Any, units: Mapping[int, float]) -> tuple[Any, float]:
    """(e, f) such that node(u z) = f e(z), where each variable z has the unit u, by its id."""
    if isinstance(node, cp.Variable):
        return node, units[node.id]
    if not node.variables():
        return node, 1.0
    args, factors = map(list, zip(*(rescaled(arg, units) for arg in node.args), strict=True))
    pairs = list(zip(args, factors, strict=True))
    if isinstance(node, JOINT):
        common = max(factor for arg, factor in pairs if arg.variables())
        in_common_unit = internals.rebuilt(node, [_times(f / common, arg) for arg, f in pairs])
        return in_common_unit, 1.0 if isinstance(node, cp.Constraint) else common
    if isinstance(node, cp.multiply):  # the constant side has units too
        side = 1 if args[0].variables() else 0
        constant = args[side].value
        size = 1.0 if sparse.issparse(constant) else typical_size(np.ravel(constant))
        args[side] = _times(1 / size, args[side])
        return internals.rebuilt(node, args), factors[0] * factors[1] * size
    if isinstance(node, cp.MulExpression | internals.Quotient):  # one side is constant
        return internals.rebuilt(node, args), factors[0] * factors[1]
    if len(args) == 1 and isinstance(node, (internals.Affine, *NORMS)):
        return internals.rebuilt(node, args), factors[0]
    if isinstance(node, internals.Power):
        return internals.rebuilt(node, args), factors[0] ** internals.exponent(node)
    if isinstance(node, cp.quad_over_lin | internals.QuadForm):
        return internals.rebuilt(node, args), factors[0] ** 2 / factors[1]
    if isinstance(node, internals.Huber):
        return cp.huber(args[0], internals.huber_threshold(node) / factors[0]), factors[0] ** 2
    # Any other atom, such as exp, is not homogeneous, and so must see the user's units.
    return internals.rebuilt(node, [_times(factor, arg) for arg, factor in pairs]), 1.0


def _times(factor: float, node: Any) -> Any:
    if factor == 1:
        return node
    return factor * node if node.variables() else cp.Constant(factor * node.value)


def propagated_sizes(parts: Sequence[Terms], known: Array, defaults: Array) -> Array:
    """Every variable's typical size, from those that are ``known`` for the first variables.

    A variable is as large as the rows and cones that it is in. So a bound on one slope's absolute
    value is as small as that slope, whatever the other slopes' units. A variable that is in no
    such row has its entry of ``defaults``, which follow the known ones, or else a size of one.
    """
    sizes = np.zeros(len(parts[0].q))
    if len(sizes) == len(known):
        return known
    sizes[: len(known)] = known
    terms = algebra.added(parts)
    # A group is a row of A, or the rows of G that make one cone.
    n_rows = len(terms.rows.b)
    group_of_row = np.r_[np.arange(n_rows), n_rows + _run_numbers(cones.sizes(terms.cones))]
    constants = np.r_[np.zeros(n_rows), np.abs(terms.h)]
    entries = sparse.vstack([terms.A, terms.G], "csr")
    group, column = group_of_row[_run_numbers(np.diff(entries.indptr))], entries.indices
    magnitude = np.abs(entries.data)
    for _ in range(MAX_DEPTH):
        group_size = np.zeros(len(group_of_row))
        np.maximum.at(group_size, group_of_row, constants)
        np.maximum.at(group_size, group, magnitude * sizes[column])
        reached = (sizes[column] == 0) & (magnitude > 0) & (group_size[group] > 0)
        if not reached.any():
            break
        np.maximum.at(sizes, column[reached], group_size[group[reached]] / magnitude[reached])
    ones = np.ones(len(sizes) - len(known) - len(defaults))
    return np.where(sizes > 0, sizes, np.r_[known, defaults, ones])


def _run_numbers(lengths: Array) -> Array:
    """For consecutive runs of these lengths, the run that each entry is in."""
    return np.repeat(np.arange(len(lengths)), lengths)


def equilibrated(terms: Terms, sizes: Array) -> Terms:
    """The terms in the variables z / sizes, with a largest entry of one in each row and cone."""
    if algebra.is_zero(terms):
        return terms
    for matrix in (terms.A, terms.G, terms.P):
        matrix.sum_duplicates()  # or scipy might later sort, in place, a pattern that two share
    A, size = algebra.unit_rows(algebra.with_data(terms.A, terms.A.data * sizes[terms.A.indices]))
    b, lo, hi, kappa = terms.rows
    terms = replace(terms, A=A, rows=Rows(b / size, lo * size, hi * size, kappa / size**2))
    if len(terms.h):
        G, lengths = terms.G, cones.sizes(terms.cones)
        ends = G.indptr[np.r_[0, np.cumsum(lengths)]]
        size = np.repeat(algebra.largest_between(G.data * sizes[G.indices], ends), lengths)
        terms = replace(terms, G=algebra.divided(G, size, 1 / sizes), h=terms.h / size)
    if terms.P.nnz:
        terms = replace(terms, P=algebra.divided(terms.P, 1 / sizes, 1 / sizes), q=terms.q * sizes)
    return terms
