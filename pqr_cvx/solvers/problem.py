"""The one form in which every solver, and the certificate, sees a program:

    minimise    Σ_k Σ_j c_j Σ_m f_km( y_j - fit_jk(z) - knot_km )        the loss
              + Σ_i f_i( b_i - a_i'z ) + z'Pz / 2 + q'z + offset         the penalty and constraints
    such that   h - G z lies in the cones

    f(r) = max of d r - κ d² / 2 over lo <= d <= hi

z holds the blocks, in the order of the program's ``Layout``, then the penalty's own variables.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from scipy import sparse

from pqr_cvx.arrays import Array
from pqr_cvx.model.piecewise import Pieces


class Columns(NamedTuple):
    """One block. It adds ``matrix @ z[start + k * width :][:width]`` to quantile k's fit."""

    matrix: Any  # rows by width: Indicators, a column-major array, or CSR
    shared: bool  # whether every quantile uses k = 0
    start: int


class Rows(NamedTuple):
    """A kink has a finite box, an inequality lo = -∞ and hi = 0, an equality no box, a square κ."""

    b: Array
    lo: Array
    hi: Array
    kappa: Array


class Cones(NamedTuple):
    """The rows of G: second-order cones of these sizes, then any that only Clarabel takes."""

    second_order: Array
    other: tuple[Any, ...] = ()


@dataclass(frozen=True, eq=False)
class Terms:
    """The penalty and the constraints."""

    A: sparse.csr_array
    rows: Rows
    P: sparse.csr_array  # both triangles
    q: Array
    offset: float
    G: sparse.csr_array
    h: Array
    cones: Cones
    memo: dict[Any, Any] = field(default_factory=dict)  # shared by terms of one sparsity pattern


@dataclass(frozen=True, eq=False)
class Problem:
    """Scaled so that typical residuals, unknowns and weights are near one."""

    y: Array
    weights: Array  # c, which may be zero
    pieces: Pieces  # with the quantile weights in them
    columns: tuple[Columns, ...]
    terms: Terms
    memo: dict[Any, Any] = field(default_factory=dict)  # shared by problems with these columns


class Answer(NamedTuple):
    """A primal point, and the duals that would prove it optimal."""

    z: Array
    loss_dual: Array  # d by quantile, piece and row, between c lo and c hi
    row_dual: Array  # d by row of A
    cone_dual: Array  # by row of G, in the dual cones
    iterations: int = 0  # interior-point steps and simplex pivots, over every subproblem


class WarmStart(NamedTuple):
    """What a similar problem's optimum suggests. It may steer the work, and never the answer."""

    z: Array | None  # where the two problems have the same unknowns
    loss_dual: Array | None = None  # where they have the same rows and weights too
    residuals: Callable[[], Array] | None = None  # or else these, by quantile and row


Guess = WarmStart  # SHIM
