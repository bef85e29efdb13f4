"""The two losses, each as a cvxpy expression, as a NumPy value and as the bounds on its dual."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import cvxpy as cp
import numpy as np
import pandas as pd

from pqr_cvx import arguments
from pqr_cvx.arrays import Array
from pqr_cvx.errors import DataError


def _rounded(tau: float) -> float:
    return float(f"{tau:.13g}")


def _by_quantile(weights: Any, taus: Array) -> list[Any]:
    """Weights keyed by quantile, in the quantiles' order. An unlabelled Series keeps its own."""
    keys = pd.Index(list(weights.keys()))
    if isinstance(weights, pd.Series) and keys.dtype.kind != "f":
        return weights.tolist()
    keyed = {_rounded(k): w for k, w in weights.items()} if keys.dtype.kind == "f" else {}
    if len(keys) != len(taus) or keyed.keys() != set(taus):
        raise DataError(
            f"quantile_weights is keyed by {keys.tolist()}, but the quantiles are {taus.tolist()}."
        )
    return [keyed[tau] for tau in taus]


@dataclass(frozen=True, eq=False)
class CheckLoss:
    """Σ_k w_k Σ_j c_j ρ_τk(r_jk), where ρ_τ(u) = u (τ - 1{u < 0}) and c weighs the rows."""

    quantiles: Array
    weights: Array
    degree = 1  # the loss has the units of y to this power

    @classmethod
    def checked(cls, quantiles: Any, weights: Any = None) -> "CheckLoss":
        taus = arguments.numbers("quantiles", quantiles)
        if taus.min() <= 0 or taus.max() >= 1:
            raise DataError(
                f"quantiles must lie strictly between 0 and 1, such as 0.25, not {quantiles!r}."
            )
        if len(set(taus)) < len(taus):
            raise DataError(f"quantiles repeats a value: {quantiles!r}.")
        # Rounding makes np.arange(0.1, 1, 0.1)[2] the column 0.3.
        taus = np.array([_rounded(tau) for tau in taus])
        if isinstance(weights, Mapping | pd.Series):
            weights = _by_quantile(weights, taus)
        w = arguments.numbers(
            "quantile_weights", np.ones(len(taus)) if weights is None else weights
        )
        if len(w) != len(taus) or w.min() <= 0:
            raise DataError(f"quantile_weights must be {len(taus)} positive numbers: {weights!r}.")
        return cls(taus, w / w.sum())

    @property
    def labels(self) -> pd.Index:
        return pd.Index(self.quantiles, name="quantile")

    def expression(self, residuals: cp.Expression, row_weights: Array) -> cp.Expression:
        tau = np.broadcast_to(self.quantiles, residuals.shape)
        check = cp.pos(residuals) + cp.multiply(tau - 1, residuals)
        return cp.sum(cp.multiply(np.outer(row_weights, self.weights), check))

    def pointwise(self, residuals: Array) -> Array:
        return residuals * (self.quantiles - (residuals < 0))

    def value(self, residuals: Array, row_weights: Array) -> float:
        return float(row_weights @ self.pointwise(residuals) @ self.weights)

    def conjugate(self, row_weights: Array) -> tuple[Array, Array, Array]:
        """(lo, hi, κ) by quantile and row: the loss is max d r - κ d² / 2 on lo <= d <= hi."""
        c = self.weights[:, None] * row_weights
        hi = c * self.quantiles[:, None]
        return hi - c, hi, np.zeros(c.shape)


class SquaredLoss:
    """Σ_j c_j r_j², with the same methods as ``CheckLoss``."""

    weights, degree = np.ones(1), 2
    labels = pd.Index(["mean"], name="quantile")

    def expression(self, residuals: cp.Expression, row_weights: Array) -> cp.Expression:
        return cp.sum_squares(cp.multiply(np.sqrt(row_weights)[:, None], residuals))

    def pointwise(self, residuals: Array) -> Array:
        return residuals**2

    def value(self, residuals: Array, row_weights: Array) -> float:
        return float(row_weights @ self.pointwise(residuals)[:, 0])

    def conjugate(self, row_weights: Array) -> tuple[Array, Array, Array]:
        side = np.full((1, len(row_weights)), np.inf)
        return -side, side, 0.5 / row_weights[None]


Loss = CheckLoss | SquaredLoss
