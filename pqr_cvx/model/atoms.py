"""Every name of cvxpy's that is not public. Only this module imports from inside that package."""

import cvxpy as cp
from cvxpy.atoms.affine.add_expr import AddExpression as Addition
from cvxpy.atoms.affine.binary_operators import DivExpression as Quotient
from cvxpy.atoms.affine.promote import Promote
from cvxpy.atoms.affine.unary_operators import NegExpression as Negation
from cvxpy.atoms.elementwise.power import Power
from cvxpy.constraints import Equality, Inequality

Huber = type(cp.huber(0))
RESHAPES = (Promote, cp.broadcast_to, cp.reshape)

__all__ = [
    "RESHAPES",
    "Addition",
    "Equality",
    "Huber",
    "Inequality",
    "Negation",
    "Power",
    "Promote",
    "Quotient",
]
