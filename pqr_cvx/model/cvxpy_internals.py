"""The parts of cvxpy that are not public: its atoms' classes and settings, and its compiled form.

No other module reads them, and pyproject.toml bounds cvxpy's version from above for their sake.
"""

import operator
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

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
from scipy import sparse

from pqr_cvx.arrays import Array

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

Huber = type(cp.huber(0))
Transpose = type(cp.Variable((2, 2)).T)
BROADCASTS = (Promote, cp.broadcast_to)
RESHAPES = (*BROADCASTS, cp.reshape)
STACKS = (Hstack, Vstack, Concatenate)
REARRANGEMENTS = (*RESHAPES, *STACKS, Transpose, index, special_index)  # they only move entries
# By module: atoms that contain an inner problem, which a walk over their arguments cannot see.
NESTED = {
    "cvxpy.transforms.indicator": "cp.transforms.indicator",
    "cvxpy.atoms.suppfunc": "cp.suppfunc",
    "cvxpy.atoms.perspective": "cp.perspective",
    "cvxpy.transforms.partial_optimize": "partial_optimize",
}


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


def axis(node: Sum) -> Any:
    return node.axis


def exponent(node: Power) -> float:
    return float(node.p.value)


def huber_threshold(node: Any) -> float:
    return float(node.M.value)


def attributes(variable: cp.Variable) -> dict[str, Any]:
    """The attributes that a variable was given, such as nonneg=True or bounds."""
    given = variable.attributes.items()
    return {name: value for name, value in given if value is not None and value is not False}


def given_name(leaf: cp.Variable | cp.Constant) -> str | None:
    """The name that a variable or a constant was given, if any."""
    return None if leaf._name == f"var{getattr(leaf, 'id', '')}" else leaf._name


class ConeProgram(NamedTuple):
    """Minimise x'Px / 2 + q'x + offset, with b - Ax in the cones, whose rows come in this order."""

    P: sparse.csr_array
    q: Array
    offset: float
    A: sparse.csr_array
    b: Array
    first_column: dict[int, int]  # of each variable, by its id
    zero: int  # rows
    nonnegative: int  # rows
    second_order: list[int]  # each cone's rows
    semidefinite: list[int]  # the order of each cone's matrix
    exponential: int  # cones
    power: list[tuple[float, ...]]  # each cone's exponents


def cone_program(problem: cp.Problem) -> ConeProgram:
    """A problem as cvxpy compiles it for Clarabel.

    That interface takes no bounds on variables, so the wrong ones that cvxpy infers for a dense
    product stay out.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(backend|encountered in)")
        data, _, inverse = problem.get_problem_data(cp.CLARABEL, ignore_dpp=True)
    dims, size = data["dims"], len(data["c"])
    return ConeProgram(
        P=sparse.csr_array(data.get("P", (size, size)), dtype=float),
        q=data["c"],
        offset=float(inverse[-1]["offset"]),
        A=sparse.csr_array(data["A"]),
        b=data["b"],
        first_column=data["param_prob"].var_id_to_col,
        zero=dims.zero,
        nonnegative=dims.nonneg,
        second_order=dims.soc,
        semidefinite=dims.psd,
        exponential=dims.exp,
        power=[(a, 1 - a) for a in dims.p3d] + [tuple(exponents) for exponents in dims.pnd],
    )
