"""Losses. Each is one cvxpy expression, from which ``Loss`` derives all else that a fit needs."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Self

import cvxpy as cp
import numpy as np
import scipy  # which loads optimize on first use

from pqr_cvx import arrays, validation
from pqr_cvx.arrays import Array, median, typical_size
from pqr_cvx.errors import DataError, PenaltyError, PqrError
from pqr_cvx.model import expressions, piecewise
from pqr_cvx.model.expressions import ParameterValues
from pqr_cvx.model.piecewise import Pieces
from pqr_cvx.tolerances import ROUNDING

MEAN = "mean"  # the one estimand that has no τ
# Residuals of either sign and of many sizes, on which to test how a loss treats the rows.
PROBES = np.array([-3e4, 70.0, -1.3, 0.02, -5e-5, 0.4, -9.0, 2e3])
BISECTIONS = 40  # each halves the interval in which a singleton's effect lies


class Loss(ABC):
    r"""The base of every loss ℓ, convex in the residual. Subclass it and write ``expression``.

    A model binds it to quantiles τ with weights w, and to rows with weights c, and minimises

    .. math:: \sum_k w_k \sum_j c_j \, ℓ_{τ_k}(r_{jk})

    Notes
    -----
    It receives one quantile's residuals, sorted by individual and period. It may read ``r.size``,
    which is that of each fit, draw or training fold, and the whole sample's for held-out rows. If
    it couples the rows, as ``cp.sum_largest`` does, singletons stay in the fit, draws copy
    individuals, and held-out rows are scored as a sample of their own.

    A constant for each row cannot follow its row into a draw, so use the model's ``weights``. A
    ``cp.Parameter`` is read at each fit, whose draws keep that value. A ``cp.Variable`` is refused.

    Examples
    --------
    >>> class Tube(pq.Loss):
    ...     def expression(self, r, tau):
    ...         return tau * cp.pos(r - 0.1) + (1 - tau) * cp.neg(r + 0.1)
    >>> pq.QuantReg("lwage ~ union", wages, loss=Tube()).fit().solver
    'structured'
    """

    quantiles: Array = np.array([0.5])
    weights: Array = np.ones(1)
    has_quantiles = False  # whether ``at`` has given it its own
    _sized: "_SizedLoss | None" = None  # set by ``for_rows``

    @abstractmethod
    def expression(self, r: cp.Expression, tau: float) -> cp.Expression:
        """The loss of each of a vector of residuals, which are in the units of y."""

    # Binding it to a model's quantiles and to a panel's rows

    def at(self, quantiles: Any, weights: Any = None) -> Self:
        """This loss at these quantiles. Their weights default to equal, and sum to one."""
        taus = validation.quantiles(quantiles)
        weights = validation.quantile_weights(weights, taus)
        bound = self._copy(quantiles=taus, weights=weights, has_quantiles=True, _sized=None)
        return bound.for_rows(self._rows, self._sized.parameters) if self._sized else bound

    def like(self, other: "Loss") -> Self:
        """This loss at another's quantiles."""
        return self.at(other.quantiles, other.weights)

    def for_rows(self, n: int, parameters: ParameterValues | None = None) -> Self:
        """This loss, declared on a vector of n residuals.

        A fit does this once. Its draws and folds then share one declaration for each n.
        """
        if self._built_in:
            return self
        by_size: dict[int, Any] = {}
        if self._sized and (parameters is None or parameters.agree_with(self._sized.parameters)):
            by_size, parameters = self._sized.by_size, self._sized.parameters
        if n not in by_size:
            sized = _SizedLoss.of(self, n, parameters or ParameterValues(), by_size)
            by_size.setdefault(n, self._copy(_sized=sized))
        return by_size[n]

    def _copy(self, **changes: Any) -> Self:
        other = copy.copy(self)
        vars(other).update(changes)
        for cached in ("pieces", "is_elementwise"):
            vars(other).pop(cached, None)
        return other

    # The loss as a cvxpy expression

    def total(self, residuals: cp.Expression, row_weights: Array) -> cp.Expression:
        """Σ_k w_k Σ_j c_j ℓ_τk(r_jk), for residuals by row and quantile."""
        if not row_weights.all() and self.ignores_size:  # rows of no weight only burden a solver
            used = np.flatnonzero(row_weights)
            residuals, row_weights = residuals[used], row_weights[used]
        c = cp.Constant(row_weights, name="weights")
        return sum(
            w * (c @ _checked(self, residuals[:, k], tau))
            for k, (tau, w) in enumerate(zip(self.quantiles, self.weights, strict=True))
        )

    @cached_property
    def pieces(self) -> Pieces | None:
        """The loss in the solvers' canonical form, if it is piecewise linear or quadratic.

        Until ``for_rows`` has given it a number of rows, it is read as the loss of a single row.
        """
        if self._built_in:
            return _built_in_pieces(self._built_in, tuple(self.quantiles.tolist()))
        sized = self._sized or _SizedLoss.of(self, 1, ParameterValues(), {})
        return piecewise.read(sized.costs, sized.r)

    # How it treats the rows

    @cached_property
    def is_elementwise(self) -> bool:
        """Whether each row's loss is one and the same function of that row's residual alone.

        A mean is elementwise. A loss that couples the rows, or has a constant for each, is not.
        """
        if self.pieces is not None:
            return True
        r = np.resize(PROBES, self._rows)
        mixed = self._declared_costs(r[:, None])
        return all(
            _close(self._declared_costs(np.full((len(r), 1), probe)), costs)
            for probe, costs in zip(PROBES, mixed, strict=False)
        )

    @property
    def ignores_size(self) -> bool:
        """Whether it is elementwise, and the same function whatever the number of rows.

        Only then is a row of weight 2 the same as two copies of that row.
        """
        if self._built_in or not self.is_elementwise:
            return self.is_elementwise
        try:
            others = [self.for_rows(n) for n in (self._rows // 2 + 1, 2 * self._rows + 1)]
        except PenaltyError:  # it holds an array that fits one number of rows
            return False
        costs = self.pointwise(PROBES[:, None])
        return all(_close(other.pointwise(PROBES[:, None]), costs) for other in others)

    @property
    def is_exchangeable(self) -> bool:
        """Whether reordering the rows only reorders their losses: no constant belongs to a row."""
        if self.is_elementwise:
            return True
        r = np.resize(PROBES, self._rows)[:, None]
        order = np.random.default_rng(0).permutation(len(r))
        return _close(self._declared_costs(r[order]), self._declared_costs(r)[order])

    @property
    def _rows(self) -> int:
        return self._sized.r.size if self._sized else len(PROBES)

    # Its values

    def value(self, residuals: Array, row_weights: Array) -> float:
        """The value of ``total`` at an array of residuals.

        On held-out rows an elementwise loss stays the function that it is on the sample, so that
        every fold is scored alike.
        """
        is_held_out = self._sized is not None and len(residuals) != self._rows
        if self._built_in or (is_held_out and self.is_elementwise):
            costs = self.pointwise(residuals)
        else:
            costs = self._declared_costs(residuals)
        return float(row_weights @ costs @ self.weights)

    def values(self, residuals: Array, row_weights: Array) -> Array:
        """``value`` for each fit of a batch, which lies along a further first axis."""
        if not self._built_in:
            return np.array(list(map(self.value, residuals, row_weights)))
        costs = self.pointwise(residuals.reshape(-1, len(self.weights))) @ self.weights
        return np.vecdot(costs.reshape(row_weights.shape), row_weights)

    def pointwise(self, residuals: Array) -> Array:
        """The loss of each residual, by row and quantile, for any number of rows."""
        if not self._built_in and self._sized is None:
            return self.for_rows(len(residuals)).pointwise(residuals)
        if self.pieces is not None:
            return self.pieces.value(residuals)
        # The declaration takes n rows at a time, so the last batch is filled up with repeats.
        n = self._rows
        batches = [residuals[start : start + n] for start in range(0, len(residuals), n)]
        costs = [self._declared_costs(rows[np.arange(n) % len(rows)]) for rows in batches]
        return np.concatenate(costs)[: len(residuals)]

    def _declared_costs(self, residuals: Array) -> Array:
        """The user's expression on exactly these rows, by row and quantile."""
        is_own_size = self._sized is not None and len(residuals) == self._rows
        sized = (self if is_own_size else self.for_rows(len(residuals)))._sized
        assert sized is not None
        return sized.value_at(residuals)

    # Its minimisers

    def best_constant(self, y: Array, row_weights: Array) -> Array:
        """The constant fit that minimises the loss, by quantile."""
        pieces = self.pieces
        if pieces is not None and pieces.is_one_kink:
            taus = (pieces.hi / (pieces.hi - pieces.lo))[:, 0]
            return arrays.quantiles(y, row_weights, taus) - pieces.knot[:, 0]
        if pieces is not None and pieces.is_one_square:
            return np.average(y, weights=row_weights) - pieces.knot[:, 0]
        centre = median(y)
        unit = typical_size(y - centre)

        def cost(shift: float, k: int) -> float:
            return float(row_weights @ self.pointwise((y - centre - unit * shift)[:, None])[:, k])

        search = scipy.optimize.minimize_scalar
        shifts = [search(cost, args=(k,)).x for k in range(len(self.quantiles))]
        return centre + unit * np.array(shifts)

    def least(self) -> Array:
        """The mean loss of a perfect fit, by quantile."""
        n = 1 if self.is_elementwise else self._rows
        best = self.best_constant(np.zeros(n), np.ones(n))
        return self.pointwise(np.tile(-best, (n, 1))).mean(axis=0)

    def best_shifts(self, residuals: Array) -> Array:
        """By row, the shift of least loss that its quantiles share: the effect of a singleton."""
        if self.pieces is not None and self.pieces.is_one_kink:
            return self.pieces.best_shifts(residuals, self.weights)
        each_best = residuals + self.best_constant(np.zeros(1), np.ones(1))
        low, high = each_best.min(axis=1), each_best.max(axis=1)
        for _ in range(BISECTIONS):  # the cost is convex, so its slope says which half to keep
            middle, step = (low + high) / 2, (high - low) / 100
            left, right = (
                self.pointwise(residuals - shift[:, None]) @ self.weights
                for shift in (middle - step, middle + step)
            )
            low = np.where(left < right, low, middle - step)
            high = np.where(left > right, high, middle + step)
        return (low + high) / 2

    # What it estimates, and what results call it

    @property
    def _built_in(self) -> "type[Loss] | None":
        """The built-in loss whose expression it has. A subclass with another one is a new loss."""
        return BUILT_IN.get(type(self).expression)

    @property
    def estimates_quantiles(self) -> bool:
        """Whether the theory of regression quantiles describes it."""
        return self._built_in is Check

    @cached_property
    def estimand(self) -> str:
        """What titles, tables and plots call its minimiser at a τ. A subclass may set it."""
        return ESTIMANDS.get(self._built_in, "M-quantile")

    @property
    def fit_name(self) -> str:
        """The name of 1 - loss / the loss of a constant."""
        return "R²" if self._built_in is Squared else "Pseudo-R²"

    @property
    def description(self) -> str:
        """What a summary says of it. Nothing for a model's default loss."""
        return "" if self._built_in in (Check, Squared) else repr(self)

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

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class Check(Loss):
    r"""The check loss, whose minimiser is the τ-quantile. It is the default loss.

    .. math:: ρ_τ(r) = r \, (τ - 1\{r < 0\})

    References
    ----------
    Koenker and Bassett (1978), Regression quantiles, *Econometrica* 46.

    Examples
    --------
    >>> pq.QuantReg("foodexp ~ income", engel).loss
    Check()
    """

    def expression(self, r: cp.Expression, tau: float) -> cp.Expression:
        return cp.pos(r) + (tau - 1) * r


class Squared(Loss):
    """The squared loss r², whose minimiser is the mean. Its one column is labelled "mean".

    Examples
    --------
    >>> pq.PooledLS("foodexp ~ income", engel).loss
    Squared()
    """

    def expression(self, r: cp.Expression, tau: float) -> cp.Expression:
        return cp.square(r)

    def at(self, quantiles: Any, weights: Any = None) -> Self:
        bound = super().at(quantiles, weights)
        if bound.quantiles.tolist() != [0.5]:
            raise DataError("Least squares has no quantiles. For expectiles, use Expectile().")
        return bound

    def like(self, other: Loss) -> Self:
        return self


class Expectile(Loss):
    r"""The asymmetric squared loss, whose minimiser is the τ-expectile.

    .. math:: |τ - 1\{r < 0\}| \, r^2

    References
    ----------
    Newey and Powell (1987), Asymmetric least squares estimation and testing, *Econometrica* 55.

    Examples
    --------
    >>> model = pq.QuantReg("foodexp ~ income", engel, quantiles=0.5, loss=pq.Expectile())
    >>> model.fit().params.round(4)[0.5].tolist()  # least squares
    [147.4754, 0.4852]
    """

    def expression(self, r: cp.Expression, tau: float) -> cp.Expression:
        return tau * cp.square(cp.pos(r)) + (1 - tau) * cp.square(cp.neg(r))


@dataclass(frozen=True, eq=False, repr=False)
class Smoothed(Loss):
    r"""The check loss averaged over a uniform kernel on ±h, which adds a bias of order h².

    .. math:: (τ - 1/2) \, r + \operatorname{huber}(r, h) / 4h

    Parameters
    ----------
    bandwidth : float, optional
        h, in the units of y. The default is :math:`σ ((p + \log N) / N)^{2/5}`, for p terms, N rows
        and a robust scale σ of the least-squares residuals. Draws and folds keep that value.

    References
    ----------
    He, Pan, Tan and Zhou (2023), Smoothed quantile regression with large-scale inference, *J.
    Econometrics* 232.

    Examples
    --------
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
    """Your own loss, ``function(r, tau)``. The notes on ``Loss`` say what it may do.

    Parameters
    ----------
    function : callable
        From a cvxpy vector of residuals and τ to a convex expression, with a value for each.
    name : str, optional
        What summaries and tables call it.

    Examples
    --------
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


# The built-in losses that have no settings, and so are the same function in every model.
ESTIMANDS: dict[Any, str] = {Check: "quantile", Squared: MEAN, Expectile: "expectile"}
BUILT_IN: dict[Any, type[Loss]] = {kind.expression: kind for kind in ESTIMANDS}


@lru_cache(maxsize=256)
def _built_in_pieces(kind: type[Loss], taus: tuple[float, ...]) -> Pieces | None:
    r = cp.Variable(1)
    return piecewise.read([kind().expression(r, tau) for tau in taus], r)


class _SizedLoss(NamedTuple):
    """A loss's expression on a vector of residuals of one length."""

    r: cp.Variable
    costs: list[cp.Expression]  # by quantile
    parameters: ParameterValues
    by_size: dict[int, Any]  # the same loss for each length that has been asked for

    @classmethod
    def of(
        cls, loss: Loss, n: int, parameters: ParameterValues, by_size: dict[int, Any]
    ) -> "_SizedLoss":
        r = cp.Variable(n)
        costs = [_checked(loss, r, tau) for tau in loss.quantiles]
        if any(x is not r for cost in costs for x in cost.variables()):
            raise PenaltyError(
                f"The loss {loss!r} has a cp.Variable of its own, so it is not a function of the "
                "residuals alone. Use an atom that minimises over it, such as cp.huber, or "
                "cp.sum_largest for a conditional value at risk."
            )
        return cls(r, [parameters.fixed_in(cost) for cost in costs], parameters, by_size)

    def value_at(self, residuals: Array) -> Array:
        columns = np.broadcast_to(residuals, (self.r.size, len(self.costs))).T
        pairs = zip(self.costs, columns, strict=True)
        return np.array([expressions.value_at(cost, {self.r.id: r}) for cost, r in pairs]).T


def _checked(loss: Loss, r: cp.Expression, tau: float) -> cp.Expression:
    """A loss's expression, or an error that names the loss."""
    try:
        cost = loss.expression(r, float(tau))
    except PqrError:
        raise
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        reason = " ".join(str(error).split()).rstrip(".")
        raise PenaltyError(
            f"The loss {loss!r} failed on a cvxpy vector of {r.size:,} residuals: {reason}. Write "
            "a function of (r, tau) from cvxpy's own, such as cp.abs and cp.pos. Folds and draws "
            "change the number of rows, so give any data by row as the model's weights=."
        ) from error
    if not isinstance(cost, cp.Expression) or cost.shape != r.shape:
        raise PenaltyError(
            f"The loss {loss!r} must return one cvxpy value for each residual, not their sum."
        )
    expressions.refuse_nested(cost, f"The loss {loss!r}")
    if not cost.is_convex():
        raise PenaltyError(f"The loss {loss!r} is not convex by cvxpy's rules, at τ = {tau:g}.")
    return cost


def _close(costs: Array, others: Array) -> bool:
    return np.allclose(costs, others, rtol=ROUNDING, atol=0, equal_nan=True)
