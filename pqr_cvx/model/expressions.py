"""Walks over cvxpy's expression trees: to evaluate, check, and print what a user has declared."""

import copy
from collections.abc import Mapping
from typing import Any

import cvxpy as cp
import numpy as np
from scipy import sparse

from pqr_cvx.arrays import Array
from pqr_cvx.errors import PenaltyError
from pqr_cvx.model import cvxpy_internals as internals

Point = Mapping[int, Array]  # a value for each variable, by its id
MAX_PRINTED = 4  # the most entries in a constant that is printed in full


def value_at(node: Any, point: Point) -> Any:
    """An expression's value. No variable is assigned to, so threads can share the expression."""
    with np.errstate(all="ignore"):
        return _value(node, point)


def _value(node: Any, point: Point) -> Any:
    if node.args:
        return internals.applied(node, [_value(arg, point) for arg in node.args])
    return point[node.id] if isinstance(node, cp.Variable) else node.value


def violation(constraint: cp.Constraint, point: Point) -> float:
    """By how much a constraint fails at a point, in its own units. Zero if it holds."""
    if isinstance(constraint, internals.Inequality):
        return float(np.max(value_at(constraint.expr, point), initial=0.0))
    if isinstance(constraint, internals.Equality):
        return float(np.max(np.abs(value_at(constraint.expr, point)), initial=0.0))
    sides = [cp.Constant(value_at(side, point)) for side in constraint.args]
    with np.errstate(all="ignore"):  # cvxpy divides by a norm, which may be zero
        return float(np.max(internals.rebuilt(constraint, sides).violation()))


def largest_change(constraint: cp.Constraint, point: Point, other: Point) -> float:
    """The most that an entry of a constraint's sides differs between two points, or else one."""
    sides = [side for side in constraint.args if side.variables()]
    changes = [np.abs(value_at(side, other) - value_at(side, point)) for side in sides]
    return max((np.nanmax(change, initial=0.0) for change in changes), default=0.0) or 1.0


class ParameterValues:
    """The value that each ``cp.Parameter`` had when a fit first met it.

    The fit's draws, folds and statistics keep those values, whatever the user assigns later.
    """

    def __init__(self) -> None:
        self._recorded: dict[int, tuple[cp.Parameter, Array]] = {}  # by id

    def fixed_in(self, node: Any) -> Any:
        """An expression or a constraint, on private copies of its parameters with these values."""
        if not node.parameters():
            return node
        copies = {id(leaf): leaf for leaf in node.variables() + node.constants()}  # these stay
        for parameter in node.parameters():
            private = copy.deepcopy(parameter, copies)
            private.value = self._value(parameter)
        return copy.deepcopy(node, copies)

    def agree_with(self, other: "ParameterValues") -> bool:
        """Whether every parameter that the other has recorded has the same value here."""
        recorded = list(other._recorded.values())
        return all(np.array_equal(self._value(parameter), value) for parameter, value in recorded)

    def _value(self, parameter: cp.Parameter) -> Array:
        if parameter.id not in self._recorded:
            if parameter.value is None:
                raise PenaltyError(f"The cp.Parameter {parameter} has no value. Set its .value.")
            self._recorded[parameter.id] = parameter, copy.copy(parameter.value)
        return self._recorded[parameter.id][1]


def refuse_nested(node: Any, owner: object) -> None:
    """Refuse the atoms that contain an inner problem, whose variables no solver here can see."""
    if name := internals.NESTED.get(type(node).__module__):
        raise PenaltyError(
            f"{owner} uses {name}, which is not supported. Write the inner problem out: a penalty "
            "may have its own cp.Variable, and restrictions go in constraints=."
        )
    for arg in node.args:
        refuse_nested(arg, owner)


def is_sum_of_squares(node: Any) -> bool:
    """Whether it is ``cp.sum_squares(x)``, which cvxpy stores as ``quad_over_lin(x, 1)``."""
    if not isinstance(node, cp.quad_over_lin) or node.size != 1:
        return False
    divisor = node.args[1]
    return isinstance(divisor, cp.Constant) and bool(divisor.value == 1)


def with_sparse_products(node: Any) -> Any:
    """The same expression or constraint, with its dense matrix products made sparse.

    cvxpy 1.9 and 1.10 infer NaN bounds for a dense matrix times a free variable. A solver that
    takes bounds, such as HiGHS, then solves a different problem and calls it optimal.
    """
    if not node.args:
        return node
    args = [with_sparse_products(arg) for arg in node.args]
    if type(node) is not cp.MulExpression:
        return internals.rebuilt(node, args)
    side = 0 if args[0].is_constant() else 1
    factor = args[side]
    is_numbers = factor.is_constant() and not factor.parameters()
    if not is_numbers or factor.ndim not in (1, 2) or sparse.issparse(factor.value):
        return internals.rebuilt(node, args)
    matrix = factor.value if factor.ndim == 2 else np.expand_dims(factor.value, side)
    name = internals.given_name(factor) if isinstance(factor, cp.Constant) else None
    args[side] = cp.Constant(sparse.csr_array(matrix), name=name)
    return cp.reshape(args[0] @ args[1], node.shape, order="F")


def with_short_labels(node: Any) -> Any:
    """The same expression or constraint, labelled to print as it was written, without its data."""
    if isinstance(node, cp.Constant) and node.size > MAX_PRINTED and not internals.given_name(node):
        return cp.Constant(node.value, name=f"array{list(node.shape)}")
    if not node.args:
        return node
    node = internals.rebuilt(node, [with_short_labels(arg) for arg in node.args])
    inner = node.args[0].format_labeled()
    if isinstance(node, internals.RESHAPES):
        return node.set_label(
            f"({inner})" if isinstance(node.args[0], internals.Addition) else inner
        )
    if isinstance(node, internals.Sum) and internals.axis(node) is None:
        return node.set_label(f"sum({inner})")
    if is_sum_of_squares(node):
        return node.set_label(f"sum_squares({inner})")
    return node


class LabelledProblem(cp.Problem):
    """A ``cvxpy.Problem`` that prints its expressions by their labels."""

    def __str__(self) -> str:
        return str(self.format_labeled())
