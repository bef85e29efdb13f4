"""A basis for the coefficients that outliers in the regressors cannot spoil.

Centred on its mean and divided by its spread, a column with one value of 1e9 is a constant and a
spike. What the other rows say is then in its ninth digit, where no solver and no check can see it.
"""

from typing import Any

import numpy as np
from scipy import sparse

from pqr_cvx.arrays import Array, largest_by_column, median, typical_size
from pqr_cvx.data import scaling
from pqr_cvx.data.panel import Panel

OUTLYING = 1e3  # typical deviations of a regressor, beyond which the basis is made anew
SAMPLE = 1000  # rows that are enough to tell a typical deviation


def robust_basis(panel: Panel) -> tuple[Any, Any]:
    """A design Z = X T and its T, in which the ordinary rows are of size one."""
    source = panel.source
    if "outlying" not in source.memo:
        source.memo["outlying"] = _outlying(source.X, source.intercept)
    if not source.memo["outlying"]:
        return panel.design, source.basis
    if "robust basis" not in source.memo:
        source.memo["robust basis"] = _rebased(source.X, source.intercept)
    Z, T = source.memo["robust basis"]
    return (np.asfortranarray(Z[panel.rows]) if isinstance(Z, np.ndarray) else Z[panel.rows]), T


def _outlying(X: Any, intercept: bool) -> bool:
    if sparse.issparse(X):
        return bool((largest_by_column(X) > OUTLYING * _sparse_sizes(X)).any())
    sample = np.sort(X[:: len(X) // SAMPLE + 1], axis=0)
    centre = sample[len(sample) // 2] if intercept else 0.0
    farthest = np.maximum(X.max(axis=0) - centre, centre - X.min(axis=0))
    deviations = np.abs(sample - centre)
    near = (deviations * OUTLYING < farthest).sum(axis=0)
    far = len(sample) - near
    return bool((near - (deviations == 0).sum(axis=0) > far).any())


def _rebased(X: Any, intercept: bool) -> tuple[Any, Any]:
    """Centre on medians and divide by typical deviations, then turn the axes to the outliers."""
    if sparse.issparse(X):
        T = sparse.diags_array(1 / _sparse_sizes(X), format="csr")
        return X @ T, T
    centre = np.zeros(X.shape[1])
    if intercept:
        centre[1:] = [median(column) for column in X.T[1:]]
    size = np.array([typical_size(column) for column in (X - centre).T])
    Z, T = (X - centre) / size, np.diag(1 / size)
    T[0] -= centre / size
    # In judging collinearity, an outlying row counts as an ordinary one that points the same way.
    ordinary = Z / np.maximum(np.abs(Z).max(axis=1, keepdims=True) / 10, 1)
    if len(Z) >= Z.shape[1] and not scaling.well_conditioned(ordinary):
        R = np.linalg.qr(ordinary, mode="r") / np.sqrt(len(Z))
        if np.abs(np.diag(R)).min() > scaling.SINGULAR:
            inverse = np.linalg.inv(R * np.sign(np.diag(R))[:, None])
            Z, T = Z @ inverse, T @ inverse
    # A row that is huge in two columns would hide their difference, which gets an axis of its own.
    is_huge = np.abs(Z) > OUTLYING
    rows = is_huge.sum(axis=1) > 1
    if rows.any():
        columns = is_huge[rows].any(axis=0)
        R = np.linalg.qr(Z[is_huge.any(axis=1)][:, columns], mode="r")
        axes = np.linalg.svd(R)[2].T
        Z[:, columns], T[:, columns] = Z[:, columns] @ axes, T[:, columns] @ axes
    return Z, T


def _sparse_sizes(X: Any) -> Array:
    by_column = X.tocsc()
    return np.array([typical_size(v) for v in np.split(by_column.data, by_column.indptr[1:-1])])
