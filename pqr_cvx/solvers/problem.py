"""The canonical form, in which every solver and the certificate see a program:

    minimise    Σ_k Σ_j c_j Σ_m f_km( y_j - fit_jk(z) - knot_km )        the loss
              + Σ_i f_i( b_i - a_i'z ) + z'Pz / 2 + q'z + offset         the penalty and constraints
    such that   h - G z lies in the cones

The loss sums over quantiles k, observations j with weights c_j, and pieces m. z holds the blocks,
in the order of the program's ``Layout``, and then any other unknowns. Every f has the form

    f(r) = max of d r - κ d² / 2 over lo <= d <= hi,

which is a scalar piecewise linear-quadratic function (Rockafellar and Wets 1998):

    f(r)              lo       hi      κ
    the check loss    τ - 1    τ       0
    λ |r|             -λ       λ       0
    r² / 2            -∞       ∞       1
    Huber's loss      -M       M       1
    r >= 0            -∞       0       0
    r = 0             -∞       ∞       0

Each summand f is a *row*, and the d that attains its maximum is the row's dual variable, or
Lagrange multiplier. A loss is a sum of *pieces* of this form, and the check loss has just one.

In a *batch* of problems, c, the rows' lo, hi and κ, and the answers have a leading axis that
indexes the problems.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from pqr_cvx.arrays import Array, Indicators
from pqr_cvx.model.piecewise import Pieces


class Columns(NamedTuple):
    """One block. It adds ``matrix @ z[start + k * width :][:width]`` to quantile k's fit."""

    matrix: Any  # rows by width: Indicators, a column-major array, or CSR
    shared: bool  # whether every quantile uses k = 0
    start: int

    def absolute(self, rows: slice) -> "Columns":
        """The absolute values of these rows."""
        matrix = self.matrix
        if not isinstance(matrix, Indicators):
            return self._replace(matrix=abs(matrix[rows]))
        values = None if matrix.values is None else np.abs(matrix.values[rows])
        return self._replace(matrix=Indicators(matrix.codes[rows], matrix.size, values))


class Rows(NamedTuple):
    """For each row of A, its constant b and the parameters of its f."""

    b: Array
    lo: Array
    hi: Array
    kappa: Array


class Cones(NamedTuple):
    """The rows of G: second-order cones of these sizes, then each other ``cones.Family``."""

    second_order: Array
    other: tuple[Any, ...] = ()


@dataclass(frozen=True, eq=False)
class Terms:
    """The penalty and the constraints in canonical form: all of the problem except the loss."""

    A: sparse.csr_array
    rows: Rows
    P: sparse.csr_array  # both triangles
    q: Array
    offset: float
    G: sparse.csr_array
    h: Array
    cones: Cones
    cache: dict[Any, Any] = field(default_factory=dict)  # shared by terms of one sparsity pattern

    @property
    def is_quadratic(self) -> bool:
        return bool(self.P.data.any() or self.rows.kappa.any())


@dataclass(frozen=True, eq=False)
class Problem:
    """A program in canonical form, with typical residuals, unknowns and weights near one."""

    y: Array
    weights: Array  # c, which may be zero
    pieces: Pieces  # multiplied by the quantile weights
    columns: tuple[Columns, ...]
    terms: Terms
    cache: dict[Any, Any] = field(default_factory=dict)  # shared by problems with these columns

    @property
    def is_quadratic(self) -> bool:
        return self.terms.is_quadratic or bool(self.pieces.kappa.any())

    @property
    def height(self) -> int:
        """The number of rows, in the loss and in A."""
        return self.pieces.lo.size * len(self.y) + len(self.terms.rows.b)

    # Products with the loss's design matrix, which is stored block by block and never formed

    def fitted(self, z: Array) -> Array:
        """The fit, by quantile and row."""
        K, batch = len(self.pieces.constant), z.shape[:-1]
        (design, _, start), *others = self.columns
        coefficients = z[..., start : start + K * design.shape[1]].reshape(-1, design.shape[1])
        fit = (coefficients @ design.T).reshape(*batch, K, -1)
        for matrix, shared, start in others:
            values = z[..., start : start + matrix.size * (1 if shared else K)]
            picked = values.reshape(*batch, -1, matrix.size).take(matrix.codes, axis=-1)
            fit += picked if matrix.values is None else picked * matrix.values
        return fit

    def residuals(self, z: Array) -> Array:
        """y less the fit, by quantile and row."""
        fit = self.fitted(z)
        return np.subtract(self.y, fit, out=fit)

    def column_sums(self, d: Array) -> Array:
        """The design's transpose times d, which is by quantile and row."""
        batch, N = d.shape[:-2], len(self.y)
        sums = np.zeros((*batch, len(self.terms.q)))
        for matrix, shared, start in self.columns:
            rows = (d.sum(axis=-2) if shared else d).reshape(-1, N)
            if isinstance(matrix, Indicators):
                found = matrix.sums(rows.T).T
            elif isinstance(matrix, np.ndarray):  # one vector at a time, so that BLAS makes no copy
                found = rows[:, None] @ matrix
            else:
                found = rows @ matrix
            found = found.reshape(*batch, -1)
            sums[..., start : start + found.shape[-1]] = found
        return sums

    def absolute(self, rows: slice = slice(None)) -> "Problem":
        """The problem on these rows, with the absolute values of its design."""
        columns = tuple(block.absolute(rows) for block in self.columns)
        return Problem(self.y[rows], self.weights[rows], self.pieces, columns, self.terms)

    def design_rows(self, chosen: Array) -> sparse.csr_array:
        """The chosen rows of the design, as a sparse matrix. ``chosen`` is by quantile and row."""
        quantile, at = np.nonzero(chosen)
        triplets = []
        for matrix, shared, start in self.columns:
            if isinstance(matrix, Indicators):
                i, j = np.arange(len(at)), matrix.codes[at]
                values = np.ones(len(at)) if matrix.values is None else matrix.values[at]
            elif isinstance(matrix, np.ndarray):
                i, j = np.nonzero(matrix[at])
                values = matrix[at[i], j]
            else:
                i, j, values = sparse.find(matrix[at])
            first = start if shared else start + quantile[i] * matrix.shape[1]
            triplets.append((i, first + j, values))
        i, j, values = map(np.concatenate, zip(*triplets, strict=True))
        return sparse.csr_array((values, (i, j)), (len(at), len(self.terms.q)))


class Answer(NamedTuple):
    """A primal point and its multipliers, as a solver returns them."""

    z: Array
    loss_dual: Array  # d by quantile, piece and row, between c lo and c hi
    row_dual: Array  # d by row of A
    cone_dual: Array  # by row of G, in the dual cones
    iterations: Any = 0  # interior-point steps and simplex pivots, over every subproblem


class WarmStart(NamedTuple):
    """A similar problem's optimum. It may save work, and never changes what is certified."""

    z: Array | None  # if the two problems have the same unknowns
    loss_dual: Array | None = None  # if they have the same rows and weights too
    residuals: Callable[[], Array] | None = None  # by quantile and row, if there is no z
