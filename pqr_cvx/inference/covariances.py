"""Covariances, held in forms that take memory only for the part that is asked for."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from pqr_cvx.arrays import Array
from pqr_cvx.data.matrices import sums_of_squares
from pqr_cvx.errors import InferenceError
from pqr_cvx.inference.projection import chunks

Function = Callable[[Array], Array]


class Covariance(ABC):
    """The sampling covariance of a vector of estimates."""

    @property
    @abstractmethod
    def variances(self) -> Array:
        """Its diagonal."""

    @abstractmethod
    def among(self, at: Array) -> Array:
        """Its rows and columns at these positions."""

    def linear(self, R: sparse.csr_array) -> "Covariance":
        """The covariance of R b."""
        at, columns = np.unique(R.indices, return_inverse=True)
        used = sparse.csr_array((R.data, columns, R.indptr), (R.shape[0], len(at)))
        return Explicit(used @ (used @ self.among(at)).T)

    def through(self, function: Function, jacobian: sparse.csr_array) -> "Covariance":
        """The covariance of a function of b: for a formula, by the delta method."""
        return self.linear(jacobian)

    @property
    def draws(self) -> Array:
        """Draws by estimates, if that is how it is held."""
        raise InferenceError(
            "This needs bootstrap draws, and one set of them: call fit.bootstrap() first, with "
            "at most one column in cluster=."
        )

    @property
    def counts(self) -> Array:
        """How many draws each variance rests on."""
        return np.full(len(self.variances), np.inf)

    def stuck(self, noise: Array) -> Array:
        """Whether each estimate varies by no more than this rounding error."""
        return self.variances <= noise**2


@dataclass(frozen=True, eq=False)
class Explicit(Covariance):
    cov: Array

    @property
    def variances(self) -> Array:
        return self.cov.diagonal().clip(0)

    def among(self, at: Array) -> Array:
        return self.cov[at[:, None], at]


@dataclass(frozen=True, eq=False)
class Sandwich(Covariance):
    """Cov(b_jk, b_il) = s_kl A_k[:, j]' A_l[:, i], for terms i and j at quantiles k and l."""

    columns: Callable[[int, Array], Array]  # from k and some terms, to those columns of A_k
    across: Array  # s
    terms: int
    rows: int  # the most that it takes to make one column

    @cached_property
    def variances(self) -> Array:
        squares = np.empty((self.terms, len(self.across)))
        for k in range(len(self.across)):
            for at in chunks(self.terms, self.rows):
                squares[at, k] = sums_of_squares(self.columns(k, at))
        return (squares * self.across.diagonal()).ravel()

    def among(self, at: Array) -> Array:
        term, quantile = np.divmod(at, len(self.across))
        A = np.hstack([self.columns(k, term[quantile == k]) for k in np.unique(quantile)])
        back = np.argsort(np.argsort(quantile, kind="stable"))
        return (A.T @ A)[np.ix_(back, back)] * self.across[np.ix_(quantile, quantile)]


@dataclass(frozen=True, eq=False)
class Draws(Covariance):
    values: Array  # draws by estimates, with NaN where a draw cannot identify one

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

    def among(self, at: Array) -> Array:
        deviations, known = self._deviations[:, at], np.isfinite(self.values[:, at]).astype(float)
        pairs = known.T @ known
        return deviations.T @ deviations / np.where(pairs > 1, pairs - 1, np.nan)

    def linear(self, R: sparse.csr_array) -> "Draws":
        return Draws((R @ self.values.T).T)

    def through(self, function: Function, jacobian: sparse.csr_array) -> "Draws":
        return Draws(np.array([function(draw) for draw in self.values]))

    def stuck(self, noise: Array) -> Array:
        """Whether over half of the draws are one value, which no normal law describes."""
        ordered = np.sort(self.values, axis=0)
        middle = ordered[self.counts // 2, np.arange(ordered.shape[1])]
        return 2 * (np.abs(self.values - middle) <= noise).sum(axis=0) > self.counts


@dataclass(frozen=True, eq=False)
class TwoWay(Covariance):
    """V₁ + V₂ - V₁₂ (Cameron, Gelbach and Miller 2011), held above each of V₁ and V₂."""

    first: Covariance
    second: Covariance
    cells: Covariance

    @property
    def parts(self) -> tuple[Covariance, Covariance, Covariance]:
        return self.first, self.second, self.cells

    @cached_property
    def variances(self) -> Array:
        first, second, cells = (part.variances for part in self.parts)
        return first + second - np.minimum(cells, np.minimum(first, second))

    def among(self, at: Array) -> Array:
        """Those variances, with the correlations of V₁ plus the positive part of V₂ - V₁₂."""
        sd = np.sqrt(self.variances[at])
        divisor = np.where(sd > 0, sd, 1)
        unit = np.outer(divisor, divisor)
        first, second, cells = (np.nan_to_num(part.among(at) / unit) for part in self.parts)
        sizes, axes = np.linalg.eigh(second - cells)
        cov = first + (axes * sizes.clip(0)) @ axes.T
        scale = sd / np.sqrt(cov.diagonal().clip(1e-300))
        return cov * np.outer(scale, scale)

    def linear(self, R: sparse.csr_array) -> "TwoWay":
        return TwoWay(*(part.linear(R) for part in self.parts))

    def through(self, function: Function, jacobian: sparse.csr_array) -> "TwoWay":
        return TwoWay(*(part.through(function, jacobian) for part in self.parts))

    @property
    def counts(self) -> Array:
        return np.min([part.counts for part in self.parts], axis=0)

    def stuck(self, noise: Array) -> Array:
        return self.first.stuck(noise) & self.second.stuck(noise)
