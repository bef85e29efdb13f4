"""cvxpy expressions as matrices. The only module that calls cvxpy's compiler."""

import hashlib
import operator
import threading
import warnings
from dataclasses import dataclass
from numbers import Number
from typing import Any

import cvxpy as cp
import numpy as np
from cvxpy.atoms.affine.promote import Promote
from cvxpy.reductions.solvers.conic_solvers.clarabel_conif import dims_to_solver_cones
from scipy import sparse

from pqr_cvx.arrays import Array
from pqr_cvx.errors import PenaltyError

# cvxpy numbers its objects from one global counter and keeps global state while it compiles.
LOCK = threading.RLock()


@dataclass(frozen=True, eq=False)
class Conic:
    """minimise z'Pz / 2 + q'z + offset, with b - Az in a cone: first zeros, then nonnegatives.

    z holds the effects, then the coefficients (both column by column), then cvxpy's own variables.
    """

    P: sparse.csc_array
    q: Array
    offset: float
    A: sparse.csc_array
    b: Array
    dims: Any

    @property
    def polyhedral(self) -> bool:
        return bool(self.dims.zero + self.dims.nonneg == len(self.b))

    @property
    def cones(self) -> list[Any]:
        return dims_to_solver_cones(self.dims)


def compile_problem(
    objective: cp.Expression, constraints: list[cp.Constraint], leading: list[cp.Variable]
) -> Conic:
    """cvxpy's own compilation, with the columns of the leading variables first and in order."""
    # The zero term gives every leading variable its columns, used or not.
    anchor = sum(0 * cp.sum(variable) for variable in leading)
    links: list[cp.Constraint] = []
    goal, *rest = (
        _name_repeats(node, links) for node in (cp.sum(objective + anchor), *constraints)
    )
    problem = cp.Problem(cp.Minimize(goal), rest + links)
    if problem.is_mixed_integer():
        raise PenaltyError("Penalties and constraints cannot use integer or boolean variables.")
    with LOCK, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(backend|encountered in)")
        # Clarabel's interface takes no variable bounds, so cvxpy's faulty inferred ones stay out.
        data, _, inverse = problem.get_problem_data(cp.CLARABEL, ignore_dpp=True)
    size, start = len(data["c"]), data["param_prob"].var_id_to_col
    first = np.concatenate([start[v.id] + np.arange(v.size) for v in leading])
    order = np.concatenate([first, np.delete(np.arange(size), first)])
    P = sparse.csc_array(data["P"])[order][:, order] if "P" in data else None
    A = sparse.csc_array(data["A"])[:, order]
    A.eliminate_zeros()
    P = sparse.csc_array((size, size)) if P is None else P
    return Conic(P, data["c"][order], float(inverse[-1]["offset"]), A, data["b"], data["dims"])


def _name_repeats(node: Any, links: list[cp.Constraint]) -> Any:
    """The same expression, with a variable for each affine value that is broadcast.

    cvxpy would write the mean in ``a - cp.mean(a)`` out in every row: n² entries in place of 3n.
    """
    args = [_name_repeats(arg, links) for arg in node.args]
    broadcast = isinstance(node, Promote | cp.broadcast_to) and args[0].args
    if broadcast and node.is_affine() and node.variables():
        name = cp.Variable(args[0].shape)
        links.append(name == args[0])
        args = [name]
    return node if all(map(operator.is_, args, node.args)) else node.copy(args)


def fingerprint(node: Any, seen: dict[int, int]) -> Any:
    """A key that two expressions share only if they compile to the same matrices.

    ``seen`` numbers the variables in their order of appearance.
    """
    if isinstance(node, cp.Variable):
        if node.id in seen:
            return seen[node.id]
        seen[node.id] = len(seen)
        return node.shape, fingerprint(list(node.attributes.items()), seen)
    if isinstance(node, cp.Constant | cp.Parameter):
        return fingerprint(node.value, seen)
    if isinstance(node, cp.Expression | cp.Constraint):
        data = () if isinstance(node, cp.Constraint) else node.get_data()
        extra = getattr(node, "axis", None), getattr(node, "alpha", None)
        return type(node), node.shape, fingerprint([node.args, data, extra], seen)
    if isinstance(node, list | tuple):
        return tuple(fingerprint(item, seen) for item in node)
    if sparse.issparse(node):
        csr = node.tocsr()
        return "sparse", csr.shape, fingerprint([csr.data, csr.indices, csr.indptr], seen)
    if isinstance(node, np.ndarray):
        return node.shape, node.dtype.str, hashlib.sha1(node.tobytes()).digest()
    if node is None or isinstance(node, Number | str | slice | np.generic):
        return repr(node)
    return object()  # an unknown kind of data equals nothing, so it is compiled afresh
