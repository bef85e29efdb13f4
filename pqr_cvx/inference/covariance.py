"""The forms in which a covariance matrix is held.

With thousands of coefficients the whole matrix is large and seldom wanted, so each form computes
only the entries that are asked for.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from pqr_cvx.arrays import Array
from pqr_cvx.data.scaling import sums_of_squares
from pqr_cvx.errors import InferenceError
from pqr_cvx.tolerances import TINY

MAX_ENTRIES = 4_000_000  # of a rows-by-terms matrix that is held in memory at one time

Function = Callable[[Array], Array]


class Covariance(ABC):
    """The sampling covariance of a vector of estimates b."""

    @property
    @abstractmethod
    def variances(self) -> Array:
        """Its diagonal."""

    @abstractmethod
    def submatrix(self, positions: Array) -> Array:
        """Its rows and columns at these positions."""

    def linear(self, R: sparse.csr_array) -> "Covariance":
        """The covariance of R b, which is R V R'."""
        used = np.unique(R.indices)
        if not len(used):
            return Explicit(np.zeros((R.shape[0], R.shape[0])))
        R = R[:, used]
        return Explicit(R @ (R @ self.submatrix(used)).T)

    def nonlinear(self, function: Function, jacobian: sparse.csr_array) -> "Covariance":
        """The covariance of a function of b, by the delta method."""
        return self.linear(jacobian)

    @property
    def draws(self) -> Array:
        """The bootstrap draws behind it, one to a row."""
        raise InferenceError(
            "This needs bootstrap draws, and one set of them: call fit.bootstrap() first, with "
            "at most one column in cluster=."
        )

    @property
    def counts(self) -> Array:
        """The number of draws behind each variance. An asymptotic one has infinitely many."""
        return np.full(len(self.variances), np.inf)

    def degenerate(self, rounding: Array) -> Array:
        """Whether each estimate varies by no more than its rounding error."""
        return self.variances <= rounding**2


@dataclass(frozen=True, eq=False)
class Explicit(Covariance):
    """The matrix itself."""

    matrix: Array

    @property
    def variances(self) -> Array:
        return self.matrix.diagonal().clip(0)

    def submatrix(self, positions: Array) -> Array:
        return self.matrix[np.ix_(positions, positions)]


@dataclass(frozen=True, eq=False)
class Inflated(Covariance):
    """Another covariance, with each variance multiplied by a factor and the same correlations."""

    base: Covariance
    factors: Array

    @property
    def variances(self) -> Array:
        return self.base.variances * self.factors

    def submatrix(self, positions: Array) -> Array:
        roots = np.sqrt(self.factors[positions])
        return self.base.submatrix(positions) * np.outer(roots, roots)

    def linear(self, R: sparse.csr_array) -> "Inflated":
        """A contrast takes its terms' largest factor, so that errors which cancel still do."""
        factors = ((R != 0) @ sparse.diags_array(self.factors)).max(axis=1).toarray().ravel()
        return Inflated(self.base.linear(R), factors)


@dataclass(frozen=True, eq=False)
class Factored(Covariance):
    """Cov(b_k, b_l) = s_kl A_k'A_l between quantiles k and l, where A_k has a column per term."""

    factor: Callable[[int, Array], Array]  # factor(k, terms) gives those columns of A_k
    across: Array  # s, quantiles by quantiles
    terms: int
    rows: int  # the length of the longest array that one column needs

    @cached_property
    def variances(self) -> Array:
        squares = np.empty((self.terms, len(self.across)))
        for k in range(len(self.across)):
            for terms in term_batches(self.terms, self.rows):
                squares[terms, k] = sums_of_squares(self.factor(k, terms))
        return (squares * self.across.diagonal()).ravel()

    def submatrix(self, positions: Array) -> Array:
        term, quantile = np.divmod(positions, len(self.across))
        A = np.hstack([self.factor(k, term[quantile == k]) for k in np.unique(quantile)])
        column = np.argsort(np.argsort(quantile, kind="stable"))  # of each position, in A
        return (A.T @ A)[np.ix_(column, column)] * self.across[np.ix_(quantile, quantile)]


@dataclass(frozen=True, eq=False)
class Draws(Covariance):
    """The sample covariance of bootstrap draws, from the pairs of values that are not NaN."""

    values: Array  # draws by estimates, with NaN where a draw does not identify one

    @property
    def draws(self) -> Array:
        return self.values

    @cached_property
    def counts(self) -> Array:
        return np.isfinite(self.values).sum(axis=0)

    @cached_property
    def _deviations(self) -> Array:
        known = np.isfinite(self.values)
        means = np.where(known, self.values, 0).sum(axis=0) / np.maximum(self.counts, 1)
        return np.where(known, self.values - means, 0)

    @cached_property
    def variances(self) -> Array:
        squares = (self._deviations**2).sum(axis=0)
        return squares / np.where(self.counts > 1, self.counts - 1, np.nan)

    def submatrix(self, positions: Array) -> Array:
        deviations = self._deviations[:, positions]
        known = np.isfinite(self.values[:, positions]).astype(float)
        pairs = known.T @ known
        return deviations.T @ deviations / np.where(pairs > 1, pairs - 1, np.nan)

    def linear(self, R: sparse.csr_array) -> "Draws":
        return Draws((R @ self.values.T).T)

    def nonlinear(self, function: Function, jacobian: sparse.csr_array) -> "Draws":
        """The function of each draw, which needs no linear approximation."""
        return Draws(np.array([function(draw) for draw in self.values]))

    def degenerate(self, rounding: Array) -> Array:
        """Whether over half of the draws are one value, which no normal law describes."""
        ordered = np.sort(self.values, axis=0)
        medians = ordered[self.counts // 2, np.arange(ordered.shape[1])]
        return 2 * (np.abs(self.values - medians) <= rounding).sum(axis=0) > self.counts


@dataclass(frozen=True, eq=False)
class TwoWay(Covariance):
    """Two-way clustering, V₁ + V₂ - V₁₂ (Cameron, Gelbach and Miller 2011).

    That difference can be negative. Our rule is that no variance falls below its V₁ or its V₂.
    """

    first: Covariance
    second: Covariance
    intersection: Covariance

    @property
    def parts(self) -> tuple[Covariance, Covariance, Covariance]:
        return self.first, self.second, self.intersection

    @cached_property
    def variances(self) -> Array:
        v1, v2, v12 = (part.variances for part in self.parts)
        return np.maximum(v1 + v2 - v12, np.maximum(v1, v2))

    def submatrix(self, positions: Array) -> Array:
        """V₁ plus the positive semidefinite part of V₂ - V₁₂, rescaled to those variances."""
        sd = np.sqrt(self.variances[positions])
        unit = np.where(sd > 0, sd, 1)  # so that the eigenvalues do not depend on the terms' units
        V1, V2, V12 = (
            np.nan_to_num(part.submatrix(positions) / np.outer(unit, unit)) for part in self.parts
        )
        root = psd_root(V2 - V12)
        V = V1 + root @ root.T
        scale = sd / np.sqrt(V.diagonal().clip(TINY))
        return V * np.outer(scale, scale)

    def linear(self, R: sparse.csr_array) -> "TwoWay":
        return TwoWay(*(part.linear(R) for part in self.parts))

    def nonlinear(self, function: Function, jacobian: sparse.csr_array) -> "TwoWay":
        return TwoWay(*(part.nonlinear(function, jacobian) for part in self.parts))

    @property
    def counts(self) -> Array:
        return np.min([part.counts for part in self.parts], axis=0)

    def degenerate(self, rounding: Array) -> Array:
        return self.first.degenerate(rounding) & self.second.degenerate(rounding)


def term_batches(terms: int, rows: int) -> list[Array]:
    """The terms' positions, in batches that are small enough to hold a column of rows for each."""
    size = max(MAX_ENTRIES // rows, 1)
    return [np.arange(start, min(start + size, terms)) for start in range(0, terms, size)]


def unit_vectors(positions: Array, length: int) -> Array:
    """These columns of the identity matrix."""
    return (np.arange(length)[:, None] == positions).astype(float)


def psd_root(matrix: Array) -> Array:
    """L, where L L' is this symmetric matrix with any negative eigenvalues set to zero."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    return eigenvectors * np.sqrt(eigenvalues.clip(0))
