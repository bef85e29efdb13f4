"""The standard conic form that general solvers take, for a problem or for its Lagrangian dual."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from pqr_cvx.arrays import Array
from pqr_cvx.solvers import cones
from pqr_cvx.solvers.problem import Terms


class Form(NamedTuple):
    """Minimise x'Px / 2 + c'x, subject to lower <= x <= upper and conditions on s = b - Ax.

    The first ``equations`` rows of s are zero, the last lie in the terms' cones, and those between
    are nonnegative. ``recover`` takes x and the rows' multipliers to the terms' z, d and y.
    """

    P: Any
    c: Array
    A: sparse.csr_array
    b: Array
    equations: int
    lower: Array
    upper: Array
    recover: Callable[[Array, Array], tuple[Array, Array, Array]]


def dual(terms: Terms) -> Form:
    """The dual, in x = (d, y, the entries of z that P involves). z is the equations' multiplier.

    minimise    -b'd + Σ κ d² / 2 + h'y + z'Pz / 2
    such that   A'd - G'y - Pz = q,   lo <= d <= hi,   and y lies in the dual cones
    """
    (b, lo, hi, kappa), n, m = terms.rows, len(terms.q), len(terms.h)
    quadratic = np.flatnonzero(np.diff(terms.P.indptr))
    A = sparse.vstack([terms.A, -terms.G, -terms.P[quadratic]], "csr").T.tocsr()
    if m:
        in_cones = cones.from_dual(terms.cones) @ sparse.eye_array(m, A.shape[1], k=len(b))
        A = sparse.vstack([A, -in_cones], "csr")
    P = sparse.diags_array(np.r_[kappa, np.zeros(m)], format="csr")
    if len(quadratic):
        P = sparse.block_diag([P, terms.P[quadratic][:, quadratic]], "csr")
    P.eliminate_zeros()
    free = np.full(m + len(quadratic), np.inf)
    return Form(
        P=P,
        c=np.concatenate([-b, terms.h, np.zeros(len(quadratic))]),
        A=A,
        b=np.r_[terms.q, np.zeros(m)],
        equations=n,
        lower=np.r_[lo, -free],
        upper=np.r_[hi, free],
        recover=lambda x, multipliers: (multipliers[:n], x[: len(b)], x[len(b) : len(b) + m]),
    )


def primal(terms: Terms) -> Form:
    """The epigraph form, in x = (z, w, t). Each row's f is a minimum over its own w and t:

        f(r) = min of w² / 2κ + hi e + (hi - lo) t,   where e = r - w,  t >= 0  and  e + t >= 0.

    A row has no w if κ = 0, and no t if lo or hi is infinite. If only hi is infinite, the cost is
    lo e with e <= 0. If both are, e = 0.
    """
    (b, lo, hi, kappa), n = terms.rows, len(terms.q)
    is_equation, is_boxed = np.isinf(lo) & np.isinf(hi), np.isfinite(hi - lo)
    sign = np.where(np.isinf(hi), -1.0, 1.0)
    slope = np.select([is_equation, np.isinf(hi)], [0.0, lo], hi)
    eye = sparse.eye_array(len(b), format="csr")
    A = sparse.hstack([terms.A, eye[:, kappa > 0], -eye[:, is_boxed]], "csr")
    width, squares = A.shape[1], 1 / kappa[kappa > 0]
    c = np.r_[terms.q - slope @ terms.A, -slope[kappa > 0], (hi - lo)[is_boxed]]
    own = sparse.diags_array(np.r_[squares, np.zeros(is_boxed.sum())])
    P = sparse.block_diag([terms.P, own], "csr") if width > n else terms.P
    P.eliminate_zeros()
    G = sparse.csr_array((terms.G.data, terms.G.indices, terms.G.indptr), (len(terms.h), width))
    order = np.argsort(~is_equation, kind="stable")  # the equations come first

    def recover(x: Array, multipliers: Array) -> tuple[Array, Array, Array]:
        d = slope.copy()
        d[order] -= sign[order] * multipliers[: len(b)]
        return x[:n], d, multipliers[len(b) :]

    return Form(
        P=P,
        c=c,
        A=sparse.vstack([(sparse.diags_array(sign) @ A)[order], G], "csr"),
        b=np.r_[(sign * b)[order], terms.h],
        equations=int(is_equation.sum()),
        lower=np.r_[np.full(n + len(squares), -np.inf), np.zeros(is_boxed.sum())],
        upper=np.full(width, np.inf),
        recover=recover,
    )
