"""Dense products and Cholesky factors that are large enough for BLAS and LAPACK."""

from collections.abc import Callable

import numpy as np
from scipy.linalg import cho_solve, lapack, solve_triangular

from pqr_cvx.arrays import Array
from pqr_cvx.errors import SolverError
from pqr_cvx.solvers.structured import matrix
from pqr_cvx.solvers.structured.jit import compiled_as

DENSE_RATE = 3e10  # multiplications a second in BLAS. Such rough rates only steer choices of method
MAX_ENTRIES = 250_000_000  # numbers in one factor: 2 GB
BLAS_COLUMNS = 1000  # from which BLAS's product is about as quick as ``matrix.gram``
MAX_CALL = 2e10  # multiplications in one call, beyond which Ctrl-C would have to wait
BLOCK_COLUMNS, BLOCK_OBSERVATIONS = 384, 2048  # in one call, when work is split for that reason
RIDGES = 1e-15, 1e-13, 1e-11, 1e-8  # to try in turn. A larger one spoils more of the step


@compiled_as(lambda X, spans, W, out: matrix.gram(X, spans, W, out))
def gram(X: Array, spans: Array, W: Array, out: Array) -> None:
    """``matrix.gram``, or the same product by BLAS in blocks if it is very large."""
    if len(X) < BLAS_COLUMNS and len(X) ** 2 * len(W) / 2 < MAX_CALL:
        matrix.gram(X, spans, W, out)
        return
    out.fill(0.0)
    for total, (first, end, row) in zip(out, spans, strict=True):
        for lo in range(first, end, BLOCK_OBSERVATIONS):
            hi = min(lo + BLOCK_OBSERVATIONS, end)
            w = W[row + lo - first : row + hi - first]
            scaled = X[:, lo:hi] * np.sqrt(np.abs(w))
            total += scaled @ scaled.T
            if (w < 0).any():
                total -= 2 * scaled[:, w < 0] @ scaled[:, w < 0].T


def cholesky(build: Callable[[], Array], diagonal: Array) -> Array:
    """The factor of a semidefinite matrix, in the lower triangle of the array that build returns.

    ``diagonal`` is the matrix's before anything was eliminated. Rounding error is relative to it,
    and so is the ridge that keeps a singular matrix from stopping the factorisation.
    """
    for ridge in RIDGES:
        lower = build()
        lower[np.diag_indices(len(lower))] += ridge * diagonal
        if _factorise_in_place(lower):
            return lower
        del lower  # before the next is built
    raise lost_accuracy()


def lost_accuracy() -> SolverError:
    return SolverError('The structured solver lost its accuracy. Try solver="clarabel".')


def _factorise_in_place(lower: Array) -> bool:
    """False if the matrix is not definite. A large one goes by blocks, to let Ctrl-C through."""
    size = len(lower)
    if size**3 / 6 < MAX_CALL:
        return lapack.dpotrf(lower.T, lower=0, clean=0, overwrite_a=1)[1] == 0
    for at in range(0, size, BLOCK_COLUMNS):
        block, below = slice(at, at + BLOCK_COLUMNS), slice(at + BLOCK_COLUMNS, size)
        lower[at:, block] -= lower[at:, :at] @ lower[block, :at].T
        factor, failed = lapack.dpotrf(lower[block, block], lower=1)
        if failed:
            return False
        solved = solve_triangular(factor, lower[below, block].T, lower=True, check_finite=False)
        lower[block, block], lower[below, block] = factor, solved.T
    return True


def solve(lower: Array, g: Array) -> Array:
    """inv(L L') g, for the factor that ``cholesky`` returns."""
    return cho_solve((lower.T, False), g, check_finite=False)
