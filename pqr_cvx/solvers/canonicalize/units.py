"""Dimensional analysis of a cvxpy expression, so that a general solver sees numbers near one.

Dividing y by its scale is not enough. cvxpy gives each atom a variable in that atom's own units,
such as y to the 1.5, and a solver whose tolerances they swamp calls a wrong answer optimal.
"""

import math
from collections.abc import Mapping
from typing import Any

import cvxpy as cp
import numpy as np
from scipy import sparse

from pqr_cvx.arrays import typical_size
from pqr_cvx.model import atoms

# f(cx) = c f(x), for one argument and for all arguments together.
NORMS = (cp.abs, cp.norm1, cp.norm_inf, cp.Pnorm, cp.max, cp.min, cp.sum_largest, cp.normNuc)
JOINT = (atoms.Addition, cp.maximum, cp.minimum, *atoms.STACKS, atoms.Equality, atoms.Inequality)


def rounded(size: float) -> float:
    """The nearest power of four: a unit that similar data share, and that divides exactly."""
    return 4.0 ** round(math.log(size, 4))


def factored(node: Any, units: Mapping[int, float]) -> tuple[Any, float]:
    """(e, f) such that node(u z) = f e(z), where each variable z has the unit u, by its id."""
    if isinstance(node, cp.Variable):
        return node, units[node.id]
    if not node.variables():
        return node, 1.0
    args, factors = map(list, zip(*(factored(arg, units) for arg in node.args), strict=True))
    first = factors[0]
    if isinstance(node, JOINT):
        common = max(f for arg, f in zip(args, factors, strict=True) if arg.variables())
        joined = atoms.rebuilt(
            node, [_times(f / common, a) for a, f in zip(args, factors, strict=True)]
        )
        return joined, 1.0 if isinstance(node, cp.Constraint) else common
    if isinstance(node, cp.multiply):  # weights carry units too
        k = int(bool(args[0].variables()))
        size = typical_size(np.ravel(args[k].value)) if not sparse.issparse(args[k].value) else 1.0
        args[k] = _times(1 / size, args[k])
        return atoms.rebuilt(node, args), first * factors[1] * size
    if isinstance(node, cp.MulExpression | atoms.Quotient):  # one side is constant
        return atoms.rebuilt(node, args), first * factors[1]
    if len(args) == 1 and isinstance(node, (atoms.Affine, *NORMS)):
        return atoms.rebuilt(node, args), first
    if isinstance(node, atoms.Power):
        return atoms.rebuilt(node, args), first ** float(node.p.value)
    if isinstance(node, cp.quad_over_lin | atoms.QuadForm):
        return atoms.rebuilt(node, args), first**2 / factors[1]
    if isinstance(node, atoms.Huber):
        return cp.huber(args[0], node.M.value / first), first**2
    # Any other atom, such as exp, depends on the units, and so must see the user's.
    return atoms.rebuilt(node, [_times(f, arg) for arg, f in zip(args, factors, strict=True)]), 1.0


def _times(factor: float, node: Any) -> Any:
    if factor == 1:
        return node
    return factor * node if node.variables() else cp.Constant(factor * node.value)
