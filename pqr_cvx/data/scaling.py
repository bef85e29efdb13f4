"""A design in the units that solvers need: Z = X T, with well-conditioned columns of unit size."""

from typing import Any

import numpy as np
from scipy import linalg, sparse

from pqr_cvx.arrays import Array, dense
from pqr_cvx.tolerances import ILL_CONDITIONED, MACHINE, SINGULAR

SPARSE_BASIS = 1000  # columns beyond which T, being nearly diagonal, is held sparse


def scaled(X: Any, intercept: bool) -> tuple[Any, Any]:
    """Z and T. The columns are standardised, and orthogonalised if they are nearly collinear."""
    if sparse.issparse(X):
        return _scaled_sparse(X, intercept)
    Z, T = standardise(X, intercept)
    if Z.shape[1] > len(Z) or well_conditioned(Z):
        return Z, T
    Q, R = np.linalg.qr(Z)
    if np.abs(np.diag(R)).min() <= SINGULAR * np.sqrt(len(Z)):
        return Z, T  # exactly collinear, which the fit will report
    size = np.sign(np.diag(R)) * np.sqrt(len(Z))  # the signs leave the first column as it is
    return np.asfortranarray(Q * size), T @ np.linalg.inv(R) * size


def standardise(X: Array, intercept: bool) -> tuple[Array, Any]:
    """Z and T, for columns of unit mean square. Those that are mostly zero are not centred."""
    N, p = X.shape
    centre = np.zeros(p)
    if intercept:
        mostly_nonzero = (X != 0).sum(axis=0, dtype=np.int32) > N / 2
        centre[1:] = (X.sum(axis=0) * mostly_nonzero / N)[1:]
    Z = np.subtract(X, centre, order="F")
    size = np.sqrt(sums_of_squares(Z) / N)
    constant = size <= MACHINE * np.abs(centre)  # centring has left only rounding error
    if constant.any():
        Z[:, constant], size[constant] = 0.0, 1.0
    Z /= size
    if p > SPARSE_BASIS:
        first_row = sparse.csr_array((centre / size, (np.zeros(p, int), np.arange(p))), (p, p))
        return Z, _diagonal(1 / size) - first_row
    T = np.diag(1 / size)
    T[:1] -= centre / size
    return Z, T


def sums_of_squares(X: Any) -> Array:
    """By column of a dense or CSR matrix."""
    if sparse.issparse(X):
        return np.bincount(X.indices, X.data**2, X.shape[1])
    return np.vecdot(X.T, X.T)


def well_conditioned(Z: Array) -> bool:
    return eigenvalues_exceed(Z.T @ Z, ILL_CONDITIONED * len(Z))


def eigenvalues_exceed(symmetric: Array, least: float) -> bool:
    """Whether every eigenvalue exceeds ``least``: that is, A − least·I has a Cholesky factor."""
    shifted = symmetric.copy(order="F")
    shifted.flat[:: len(shifted) + 1] -= least
    _, failure = linalg.lapack.dpotrf(shifted, overwrite_a=True)
    return not failure


def _scaled_sparse(X: Any, intercept: bool) -> tuple[Any, Any]:
    """The few full columns are scaled as a dense design. The rest keep their zeros."""
    N, p = X.shape
    full = np.bincount(X.indices[X.data != 0], minlength=p) > N / 2
    size = np.sqrt(sums_of_squares(X) / N)
    T_rest = _diagonal(np.where(full, 0, 1 / np.where(size > 0, size, 1)))
    Z_full, T_full = scaled(dense(X[:, full]), intercept)
    selection = _diagonal(np.ones(p))[full]
    Z = X @ T_rest + sparse.csr_array(Z_full) @ selection
    T = T_rest + selection.T @ sparse.csr_array(T_full) @ selection
    Z.sort_indices()
    return Z, sparse.csr_array(T)


def _diagonal(values: Array) -> sparse.csr_array:
    return sparse.diags_array(values, format="csr")
