"""A design in the units that solvers need."""

from typing import Any

import numpy as np

from pqr_cvx.arrays import Array

ILL = 1e-7  # the smallest eigenvalue of a correlation matrix that is safe to work with
SINGULAR = 1e-9  # what is left of a unit column after projection, below which it is dependent


def scaled(X: Any, intercept: bool) -> tuple[Any, Any]:
    """Z = X T and T, with columns of unit size, made orthogonal if they are nearly collinear."""
    Z, T = standardise(X, intercept)
    if Z.shape[1] > len(Z) or well_conditioned(Z):
        return Z, T
    Q, R = np.linalg.qr(Z)
    if np.abs(np.diag(R)).min() <= SINGULAR * np.sqrt(len(Z)):
        return Z, T
    size = np.sign(np.diag(R)) * np.sqrt(len(Z))  # the signs leave the first column as it is
    return np.asfortranarray(Q * size), T @ np.linalg.inv(R) * size


def standardise(X: Array, intercept: bool) -> tuple[Array, Array]:
    """Z = X T with columns of unit size, and T. Mostly-zero columns are not centred."""
    N = len(X)
    centre = np.zeros(X.shape[1])
    if intercept:
        dense = np.count_nonzero(X, axis=0) > N / 2
        centre[1:] = (X.sum(axis=0) * dense / N)[1:]
    Z = np.subtract(X, centre, order="F")
    size = np.sqrt(np.einsum("ij,ij->j", Z, Z) / N)
    flat = size <= 1e-14 * np.abs(centre)  # a constant column leaves only rounding error
    Z[:, flat], size[flat] = 0.0, 1.0
    Z /= size
    T = np.diag(1 / size)
    T[0] -= centre / size
    return Z, T


def well_conditioned(Z: Array) -> bool:
    return Z.shape[1] == 0 or bool(np.linalg.eigvalsh(Z.T @ Z)[0] > ILL * len(Z))
