"""Losses: one small class each, with one method that returns a cvxpy expression."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Self

import cvxpy as cp
import numpy as np
import scipy  # which loads optimize on first use

from pqr_cvx import arrays, validation
from pqr_cvx.arrays import Array, median, typical_size
from pqr_cvx.errors import DataError, PenaltyError, PqrError
from pqr_cvx.model import piecewise
from pqr_cvx.model.piecewise import Pieces

MEAN = "mean"  # the one estimand that has no τ
# What a built-in loss states directly, and any other works out from its expression.
SHORTCUTS = {
    "pieces",
    "pointwise",
    "best_constant",
    "best_shifts",
    "estimates_quantiles",
    "estimand",
    "description",
    "fit_name",
}


class Loss(ABC):
    """The cost ℓ_τ(r) of a residual, convex in r. Subclass it and write ``expression``.

    A model binds it to quantiles τ_k with weights w_k, and minimises Σ_k w_k Σ_j c_j ℓ_τk(r_jk)
    over rows j with weights c_j. Everything else here is worked out from the expression.

    >>> class Tube(pq.Loss):
    ...     def expression(self, r, tau):
    ...         return tau * cp.pos(r - 0.1) + (1 - tau) * cp.neg(r + 0.1)
    >>> pq.QuantReg("lwage ~ union", wages, loss=Tube()).fit().solver
    'structured'
    """

    quantiles: Array = np.array([0.5])
    weights: Array = np.ones(1)
    has_quantiles = False  # whether ``at`` has given it its own
    estimand = "M-quantile"  # what titles, tables and plots call its minimiser at a τ
    fit_name = "Pseudo-R²"  # of 1 - loss / the loss of a constant
    estimates_quantiles = False  # whether the theory of regression quantiles describes it

    @abstractmethod
    def expression(self, r: cp.Expression, tau: float) -> cp.Expression:
        """The loss of each of a vector of residuals, which are in the units of y."""

    def at(self, quantiles: Any, weights: Any = None) -> Self:
        """This loss at these quantiles. Their weights default to equal, and sum to one."""
        bound = copy.copy(self)
        taus = validation.quantiles(quantiles)
        vars(bound).pop("pieces", None)
        shares = validation.quantile_weights(weights, taus)
        vars(bound).update(quantiles=taus, weights=shares, has_quantiles=True)
        return bound

    def like(self, other: "Loss") -> Self:
        """This loss at another's quantiles."""
        return self.at(other.quantiles, other.weights)

    @property
    def labels(self) -> tuple[Any, ...]:
        """The keys of a fit's columns."""
        return (MEAN,) if self.estimand == MEAN else tuple(self.quantiles.tolist())

    @property
    def headings(self) -> list[str]:
        """What tables and legends call those columns."""
        return [MEAN] if self.estimand == MEAN else [f"τ = {tau:g}" for tau in self.labels]

    def worded(self, phrase: str) -> str:
        """One of the library's phrases about quantiles, in terms of this loss's estimand."""
        capitalised = self.estimand[0].upper() + self.estimand[1:]
        return phrase.replace("quantile", self.estimand).replace("Quantile", capitalised)

    def checked(self, r: cp.Expression, tau: float) -> cp.Expression:
        """``expression``, or an error that names this loss."""
        try:
            cost = self.expression(r, float(tau))
        except PqrError:
            raise
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:
            reason = " ".join(str(error).split()).rstrip(".")
            raise PenaltyError(
                f"The loss {self!r} failed on a cvxpy vector of residuals: {reason}. Write a "
                "function of (r, tau) from cvxpy's own, such as cp.abs and cp.pos."
            ) from error
        if not isinstance(cost, cp.Expression) or cost.shape != r.shape:
            raise PenaltyError(
                f"The loss {self!r} must return one cvxpy value for each residual, not their sum."
            )
        if not cost.is_convex():
            raise PenaltyError(f"The loss {self!r} is not convex by cvxpy's rules, at τ = {tau:g}.")
        return cost

    def total(self, residuals: cp.Expression, row_weights: Array) -> cp.Expression:
        """Σ_k w_k Σ_j c_j ℓ_τk(r_jk), for residuals by row and quantile."""
        return sum(
            (w * row_weights) @ self.checked(residuals[:, k], tau)
            for k, (tau, w) in enumerate(zip(self.quantiles, self.weights, strict=True))
        )

    @cached_property
    def pieces(self) -> Pieces | None:
        """The loss as rows for the structured solver, if it is piecewise linear or quadratic."""
        return piecewise.read(self.checked, self.quantiles.tolist())

    def pointwise(self, residuals: Array) -> Array:
        """The loss of each residual, by row and quantile."""
        if self.pieces is not None:
            return self.pieces.value(residuals)
        columns = np.broadcast_to(residuals, (len(residuals), len(self.quantiles))).T
        costs = map(self.expression, map(cp.Constant, columns), self.quantiles.tolist())
        return np.column_stack([cost.value for cost in costs])

    def value(self, residuals: Array, row_weights: Array) -> float:
        """``total``, for numbers."""
        return float(row_weights @ self.pointwise(residuals) @ self.weights)

    def best_constant(self, y: Array, row_weights: Array) -> Array:
        """The constant of least loss, by quantile."""
        centre = median(y)
        unit = typical_size(y - centre)

        def cost(shift: float, k: int) -> float:
            return float(row_weights @ self.pointwise((y - centre - unit * shift)[:, None])[:, k])

        search = scipy.optimize.minimize_scalar
        shifts = [search(cost, args=(k,)).x for k in range(len(self.quantiles))]
        return centre + unit * np.array(shifts)

    def best_shifts(self, residuals: Array) -> Array:
        """By row, the one number to take from all its quantiles' residuals for the least loss."""
        each = residuals + self.best_constant(np.zeros(1), np.ones(1))  # each quantile's own best
        low, high = each.min(axis=1), each.max(axis=1)
        for _ in range(40):  # the cost is convex, so its slope says which half to keep
            middle, step = (low + high) / 2, (high - low) / 100
            left, right = (
                self.pointwise(residuals - shift[:, None]) @ self.weights
                for shift in (middle - step, middle + step)
            )
            low = np.where(left < right, low, middle - step)
            high = np.where(left > right, high, middle + step)
        return (low + high) / 2

    def least(self) -> Array:
        """The loss of a perfect fit, by quantile."""
        return self.pointwise(-self.best_constant(np.zeros(1), np.ones(1))[None])[0]

    @property
    def description(self) -> str:
        """What a summary says of it. Nothing for a model's own loss."""
        return repr(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


@lru_cache(maxsize=256)
def _pieces(kind: type[Loss], taus: tuple[float, ...]) -> Pieces | None:
    return piecewise.read(kind().checked, taus)


class _Plain(Loss):
    """A loss with no settings, whose pieces are read once for all the models that share them."""

    def __init_subclass__(cls) -> None:
        """A user's subclass with a new expression loses the shortcuts that suited the old one."""
        if _Plain not in cls.__bases__ and "expression" in vars(cls):
            for name in SHORTCUTS - vars(cls).keys():
                setattr(cls, name, vars(Loss)[name])

    @cached_property
    def pieces(self) -> Pieces | None:
        """The loss as rows for the structured solver."""
        return _pieces(type(self), tuple(self.quantiles.tolist()))


class Check(_Plain):
    """Koenker and Bassett's ρ_τ(r) = r (τ - 1{r < 0}), whose minimiser is the τ-quantile.

    >>> pq.QuantReg("foodexp ~ income", engel).loss
    Check()
    """

    estimand = "quantile"
    estimates_quantiles = True
    description = ""

    def expression(self, r: cp.Expression, tau: float) -> cp.Expression:
        return cp.pos(r) + (tau - 1) * r

    def pointwise(self, residuals: Array) -> Array:
        return residuals * (self.quantiles - (residuals < 0))

    def best_constant(self, y: Array, row_weights: Array) -> Array:
        return arrays.quantiles(y, row_weights, self.quantiles)

    def best_shifts(self, residuals: Array) -> Array:
        """A weighted quantile of each row's residuals. Where several would do, their midpoint."""
        reached = np.cumsum(self.weights[np.argsort(residuals, axis=1)], axis=1)
        target = self.weights @ self.quantiles
        ends = [(reached < target + slack).sum(axis=1) for slack in (-1e-9, 1e-9)]
        return np.take_along_axis(np.sort(residuals), np.transpose(ends), axis=1).mean(axis=1)


class Squared(_Plain):
    """r², whose minimiser is the mean. Its one column is labelled "mean".

    >>> pq.PooledLS("foodexp ~ income", engel).loss
    Squared()
    """

    estimand = MEAN
    fit_name = "R²"
    description = ""

    def expression(self, r: cp.Expression, tau: float) -> cp.Expression:
        return cp.square(r)

    def at(self, quantiles: Any, weights: Any = None) -> Self:
        bound = super().at(quantiles, weights)
        if bound.quantiles.tolist() != [0.5]:
            raise DataError("Least squares has no quantiles. For expectiles, use Expectile().")
        return bound

    def like(self, other: Loss) -> Self:
        return self

    def pointwise(self, residuals: Array) -> Array:
        return residuals**2

    def best_constant(self, y: Array, row_weights: Array) -> Array:
        return np.array([np.average(y, weights=row_weights)])


class Expectile(_Plain):
    """Newey and Powell's (1987) |τ - 1{r < 0}| r², whose minimiser is the τ-expectile.

    >>> model = pq.QuantReg("foodexp ~ income", engel, quantiles=0.5, loss=pq.Expectile())
    >>> model.fit().params.round(4)[0.5].tolist()  # least squares
    [147.4754, 0.4852]
    """

    estimand = "expectile"

    def expression(self, r: cp.Expression, tau: float) -> cp.Expression:
        return tau * cp.square(cp.pos(r)) + (1 - tau) * cp.square(cp.neg(r))


@dataclass(frozen=True, eq=False, repr=False)
class Smoothed(Loss):
    """The check loss with its kink rounded over ±h: (τ - 1/2) r + huber(r, h) / 4h.

    That is ρ_τ averaged over a uniform kernel, less a constant. ``bandwidth`` is h in the units of
    y. It defaults to σ ((p + log N) / N)^(2/5), the rate of He, Pan, Tan and Zhou (2023), with σ a
    robust scale of least-squares residuals, p terms and N rows.

    >>> pq.QuantReg("foodexp ~ income", engel, loss=pq.Smoothed(20)).loss
    Smoothed(20)
    """

    bandwidth: float | None = None
    estimand = "quantile"

    def __post_init__(self) -> None:
        validation.bandwidth(self.bandwidth)

    def expression(self, r: cp.Expression, tau: float) -> cp.Expression:
        h = self.bandwidth or 1.0
        return (tau - 0.5) * r + cp.huber(r, h) / (4 * h)

    def __repr__(self) -> str:
        return f"Smoothed({self.bandwidth:.6g})" if self.bandwidth else "Smoothed()"


class CustomLoss(Loss):
    """``function(r, tau)``: any convex cvxpy function of the residuals, element by element.

    >>> tube = pq.CustomLoss(lambda r, tau: tau * cp.pos(r - 1) + (1 - tau) * cp.neg(r + 1))
    >>> pq.QuantReg("foodexp ~ income", engel, loss=tube).fit().solver
    'structured'
    """

    def __init__(self, function: Callable[[Any, float], Any], *, name: str | None = None) -> None:
        if not callable(function):
            raise PenaltyError("CustomLoss takes a function: CustomLoss(lambda r, tau: cp.abs(r)).")
        self.function, self.name = function, name or validation.name_of(function, "CustomLoss")

    def expression(self, r: cp.Expression, tau: float) -> cp.Expression:
        return self.function(r, tau)

    def __repr__(self) -> str:
        return self.name
