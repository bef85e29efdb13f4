"""Every name of cvxpy's that is not public. Only this module imports from inside that package."""

import operator
from collections.abc import Sequence
from typing import Any

import cvxpy as cp
from cvxpy.atoms.affine.add_expr import AddExpression as Addition
from cvxpy.atoms.affine.affine_atom import AffAtom as Affine
from cvxpy.atoms.affine.binary_operators import DivExpression as Quotient
from cvxpy.atoms.affine.concatenate import Concatenate
from cvxpy.atoms.affine.hstack import Hstack
from cvxpy.atoms.affine.index import index, special_index
from cvxpy.atoms.affine.promote import Promote
from cvxpy.atoms.affine.sum import Sum
from cvxpy.atoms.affine.unary_operators import NegExpression as Negation
from cvxpy.atoms.affine.vstack import Vstack
from cvxpy.atoms.elementwise.power import Power
from cvxpy.atoms.quad_form import QuadForm
from cvxpy.constraints import Equality, Inequality

Huber = type(cp.huber(0))
Transpose = type(cp.Variable((2, 2)).T)
BROADCASTS = (Promote, cp.broadcast_to)
RESHAPES = (*BROADCASTS, cp.reshape)
STACKS = (Hstack, Vstack, Concatenate)
REARRANGEMENTS = (*RESHAPES, *STACKS, Transpose, index, special_index)  # they only move entries
# By module: atoms that hold a problem of their own, which a walk over their arguments cannot see.
NESTED = {
    "cvxpy.transforms.indicator": "cp.transforms.indicator",
    "cvxpy.atoms.suppfunc": "cp.suppfunc",
    "cvxpy.atoms.perspective": "cp.perspective",
    "cvxpy.transforms.partial_optimize": "partial_optimize",
}

__all__ = [
    "Addition",
    "Affine",
    "Equality",
    "Inequality",
    "Negation",
    "Power",
    "QuadForm",
    "Quotient",
    "Sum",
]


def rebuilt(node: Any, args: Sequence[Any]) -> Any:
    """The same atom or constraint on these arguments: the node itself, if they are its own."""
    return node if all(map(operator.is_, args, node.args)) else node.copy(args)


def applied(node: Any, values: Sequence[Any]) -> Any:
    """An atom's value, with these numbers in place of its arguments."""
    return node.numeric(values)


def settings(node: Any) -> Any:
    """What tells two atoms of one type and on the same arguments apart, such as an axis."""
    data = () if isinstance(node, cp.Constraint) else node.get_data()
    return data, getattr(node, "axis", None), getattr(node, "alpha", None)


def placement(data: dict[str, Any], inverse: Any) -> tuple[dict[int, int], float]:
    """From ``Problem.get_problem_data``: each variable's first column, and the constant cost."""
    return data["param_prob"].var_id_to_col, float(inverse[-1]["offset"])
