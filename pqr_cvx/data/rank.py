"""Scaling a design, and finding the columns that the data cannot tell apart."""

import numpy as np

from pqr_cvx.arrays import Array

DEPENDENT = 1e-9  # what is left of a unit column after projection, below which it is dependent
ILL = 1e-7  # the smallest eigenvalue of a correlation matrix that is safe to work with


def standardise(X: Array, intercept: bool) -> tuple[Array, Array]:
    """Z = X T with columns of unit size, and T. Mostly-zero columns are not centred."""
    N = len(X)
    centre = np.zeros(X.shape[1])
    if intercept:
        dense = np.count_nonzero(X, axis=0) > N / 2
        centre[1:] = (X.sum(axis=0) * dense / N)[1:]
    Z = X - centre
    size = np.sqrt(np.einsum("ij,ij->j", Z, Z) / N)
    flat = size <= 1e-14 * np.abs(centre)  # a constant column leaves only rounding error
    Z[:, flat], size[flat] = 0.0, 1.0
    Z /= size
    T = np.diag(1 / size)
    T[0] -= centre / size
    return Z, T


def well_conditioned(Z: Array) -> bool:
    return Z.shape[1] == 0 or bool(np.linalg.eigvalsh(Z.T @ Z)[0] > ILL * len(Z))


def orthogonalise(Z: Array, T: Array) -> tuple[Array, Array]:
    """The same column space in an orthogonal basis, with the first column left as it is."""
    Q, R = np.linalg.qr(Z)
    size = np.sign(np.diag(R)) * np.sqrt(len(Z))
    return np.asfortranarray(Q * size), T @ np.linalg.inv(R) * size


def null_space(Z: Array) -> tuple[Array, Array]:
    """The columns that depend on those to their left, and a null vector (a column) for each."""
    p = Z.shape[1]
    if well_conditioned(Z):
        return np.zeros(0, int), np.zeros((p, 0))
    R = np.linalg.qr(Z, mode="r") / np.sqrt(len(Z))
    Q = np.zeros((len(R), 0))
    kept: list[int] = []
    for j in range(p):
        rest = R[:, j] - Q @ (Q.T @ R[:, j])
        rest -= Q @ (Q.T @ rest)  # a second pass restores the orthogonality that rounding lost
        if np.linalg.norm(rest) > DEPENDENT:
            Q = np.column_stack([Q, rest / np.linalg.norm(rest)])
            kept.append(j)
    dependent = np.setdiff1d(np.arange(p), kept)
    null = np.eye(p)[:, dependent]
    null[kept] = -np.linalg.solve(Q.T @ R[:, kept], Q.T @ R[:, dependent])
    return dependent, null


def involved(null: Array, T: Array, sizes: Array) -> Array:
    """Which of the user's coefficients move along some null vector of Z = X T."""
    moves = np.abs(T @ null) * sizes[:, None]
    return (moves > 1e-7 * moves[1:].max(axis=0, initial=1e-300)).any(axis=1)
