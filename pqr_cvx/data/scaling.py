"""A design in the units that solvers need."""

from typing import Any

import numpy as np
from scipy import linalg, sparse

from pqr_cvx import arrays
from pqr_cvx.arrays import Array
from pqr_cvx.data.matrices import sums_of_squares

ILL = 1e-7  # the smallest eigenvalue of a correlation matrix that is safe to work with
SINGULAR = 1e-9  # what is left of a unit column after projection, below which it is dependent
SPARSE_BASIS = 1000  # columns beyond which T, being nearly diagonal, is held sparse


def scaled(X: Any, intercept: bool) -> tuple[Any, Any]:
    """Z = X T and T, with columns of unit size, made orthogonal if they are nearly collinear."""
    if sparse.issparse(X):
        return _scaled_sparse(X, intercept)
    Z, T = standardise(X, intercept)
    if Z.shape[1] > len(Z) or well_conditioned(Z):
        return Z, T
    Q, R = np.linalg.qr(Z)
    if np.abs(np.diag(R)).min() <= SINGULAR * np.sqrt(len(Z)):
        return Z, T
    size = np.sign(np.diag(R)) * np.sqrt(len(Z))  # the signs leave the first column as it is
    return np.asfortranarray(Q * size), T @ np.linalg.inv(R) * size


def standardise(X: Array, intercept: bool) -> tuple[Array, Any]:
    """Z = X T with columns of unit size, and T. Mostly-zero columns are not centred."""
    N, p = X.shape
    centre = np.zeros(p)
    if intercept:
        full = (X != 0).sum(axis=0, dtype=np.int32) > N / 2
        centre[1:] = (X.sum(axis=0) * full / N)[1:]
    Z = np.subtract(X, centre, order="F")
    size = np.sqrt(sums_of_squares(Z) / N)
    flat = size <= 1e-14 * np.abs(centre)  # a constant column leaves only rounding error
    if flat.any():
        Z[:, flat], size[flat] = 0.0, 1.0
    Z /= size
    if p > SPARSE_BASIS:
        first_row = sparse.csr_array((centre / size, (np.zeros(p, int), np.arange(p))), (p, p))
        return Z, _diagonal(1 / size) - first_row
    T = np.diag(1 / size)
    T[:1] -= centre / size
    return Z, T


def well_conditioned(Z: Array) -> bool:
    return eigenvalues_exceed(Z.T @ Z, ILL * len(Z))


def eigenvalues_exceed(symmetric: Array, least: float) -> bool:
    """Whether they all do, which is when the matrix less that much has a Cholesky factor."""
    shifted = symmetric.copy(order="F")
    shifted.flat[:: len(shifted) + 1] -= least
    _, failure = linalg.lapack.dpotrf(shifted, overwrite_a=True)
    return not failure


def _scaled_sparse(X: Any, intercept: bool) -> tuple[Any, Any]:
    """The few full columns are scaled as a dense design. The rest keep their zeros."""
    N, p = X.shape
    full = np.bincount(X.indices[X.data != 0], minlength=p) > N / 2
    size = np.sqrt(sums_of_squares(X) / N)
    rest = _diagonal(np.where(full, 0, 1 / np.where(size > 0, size, 1)))
    pick = _diagonal(np.ones(p))[full]
    Z_full, T_full = scaled(arrays.dense(X[:, full]), intercept)
    Z = X @ rest + sparse.csr_array(Z_full) @ pick
    T = rest + pick.T @ sparse.csr_array(T_full) @ pick
    Z.sort_indices()
    return Z, sparse.csr_array(T)


def _diagonal(values: Array) -> sparse.csr_array:
    return sparse.csr_array(sparse.diags(values))
