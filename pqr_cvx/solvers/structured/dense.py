"""Dense products and factors that are large enough for BLAS and LAPACK."""

from collections.abc import Callable

import numpy as np
from scipy.linalg import cho_solve, lapack, solve_triangular

from pqr_cvx.arrays import Array
from pqr_cvx.errors import SolverError
from pqr_cvx.solvers.structured import matrix

WIDE = 1000  # columns from which BLAS's products are about as quick as the compiled loop's
LARGE = 128  # and from which LAPACK's factor is the quicker
UNBROKEN = 2e10  # multiplications in one call, past which Ctrl-C would wait
STEP = 384  # columns of a large factor that are found at once
PANEL = 2048  # observations per call to BLAS


def gram(X: Array, spans: Array, W: Array, out: Array) -> None:
    """What ``matrix.gram`` does, by whichever way is quicker."""
    if len(X) < WIDE and len(X) ** 2 * len(W) < 2 * UNBROKEN:
        matrix.gram(X, spans, W, out)
        return
    out.fill(0.0)
    for total, (first, end, row) in zip(out, spans, strict=True):
        for lo in range(first, end, PANEL):
            hi = min(lo + PANEL, end)
            w = W[row + lo - first : row + hi - first]
            scaled = X[:, lo:hi] * np.sqrt(np.abs(w))
            total += scaled @ scaled.T
            if (w < 0).any():
                total -= 2 * scaled[:, w < 0] @ scaled[:, w < 0].T


def cholesky(build: Callable[[], Array], sizes: Array) -> Array:
    """The factor of a semidefinite matrix, in the lower triangle of the array that build returns.

    sizes are its diagonal before anything was eliminated. Rounding is relative to them, and so is
    the ridge that keeps flat directions from stopping the factorisation.
    """
    for ridge in 1e-15, 1e-13, 1e-11, 1e-8:
        lower = build()
        lower[np.diag_indices(len(lower))] += ridge * sizes
        if _factorise(lower):
            return lower
        del lower
    raise SolverError('The structured solver lost its accuracy. Try solver="clarabel".')


def _factorise(lower: Array) -> bool:
    """Factorise in place, and a large matrix in steps, between which Ctrl-C is heard."""
    size = len(lower)
    if size**3 / 6 < UNBROKEN:
        return lapack.dpotrf(lower.T, lower=0, clean=0, overwrite_a=1)[1] == 0
    for at in range(0, size, STEP):
        own, below = slice(at, at + STEP), slice(at + STEP, size)
        lower[at:, own] -= lower[at:, :at] @ lower[own, :at].T
        lower[own, own], failed = lapack.dpotrf(lower[own, own], lower=1)
        if failed:
            return False
        panel = lower[below, own].T
        lower[below, own] = solve_triangular(
            lower[own, own], panel, lower=True, check_finite=False
        ).T
    return True


def solve(lower: Array, g: Array) -> Array:
    """inv(L L') g, for the factor that ``cholesky`` returns."""
    return cho_solve((lower.T, False), g, check_finite=False)
