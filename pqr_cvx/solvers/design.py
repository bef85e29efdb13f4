"""Products with the loss's design matrix, which is stored block by block and never formed."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from pqr_cvx.arrays import Array, Indicators
from pqr_cvx.solvers.problem import Problem


def fitted(problem: Problem, z: Array) -> Array:
    """The fit, by quantile and row."""
    K = len(problem.pieces.constant)
    (design, _, start), *others = problem.columns
    fit = z[start : start + K * design.shape[1]].reshape(K, -1) @ design.T
    for matrix, shared, start in others:
        values = z[start : start + matrix.size * (1 if shared else K)].reshape(-1, matrix.size)
        picked = values.take(matrix.codes, axis=1)
        fit += picked if matrix.values is None else picked * matrix.values
    return fit


def residuals(problem: Problem, z: Array) -> Array:
    """y less the fit, by quantile and row."""
    fit = fitted(problem, z)
    return np.subtract(problem.y, fit, out=fit)


def column_sums(problem: Problem, d: Array) -> Array:
    """The design's transpose times d, which is by quantile and row."""
    sums = np.zeros(len(problem.terms.q))
    for matrix, shared, start in problem.columns:
        if not isinstance(matrix, Indicators):
            # Products with one vector at a time spare BLAS from copying a dense design.
            found = (d[:, None] @ matrix if isinstance(matrix, np.ndarray) else d @ matrix).ravel()
        elif shared:
            found = matrix.sums(d.sum(axis=0))
        else:
            found = np.concatenate([matrix.sums(row) for row in d])
        sums[start : start + len(found)] = found
    return sums


def absolute(problem: Problem) -> Problem:
    """The problem with the absolute values of its design."""
    columns = [block._replace(matrix=_absolute(block.matrix)) for block in problem.columns]
    return replace(problem, columns=tuple(columns), memo={})


def _absolute(matrix: Any) -> Any:
    if not isinstance(matrix, Indicators):
        return abs(matrix)
    values = None if matrix.values is None else np.abs(matrix.values)
    return Indicators(matrix.codes, matrix.size, values)


def rows(problem: Problem, chosen: Array) -> sparse.csr_array:
    """The chosen rows of the design, as a sparse matrix. ``chosen`` is by quantile and row."""
    quantile, at = np.nonzero(chosen)
    triplets = []
    for matrix, shared, start in problem.columns:
        if isinstance(matrix, Indicators):
            i, j = np.arange(len(at)), matrix.codes[at]
            values = np.ones(len(at)) if matrix.values is None else matrix.values[at]
        elif isinstance(matrix, np.ndarray):
            i, j = np.nonzero(matrix[at])
            values = matrix[at[i], j]
        else:
            i, j, values = sparse.find(matrix[at])
        triplets.append((i, start + j + (0 if shared else quantile[i] * matrix.shape[1]), values))
    i, j, values = map(np.concatenate, zip(*triplets, strict=True))
    return sparse.csr_array((values, (i, j)), (len(at), len(problem.terms.q)))
