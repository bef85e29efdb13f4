"""Adaptive and concave penalties, which depend on a pilot estimate.

A concave penalty is minimised by the local linear approximation (Zou and Li 2008): a sequence of
weighted lassos, each tangent to the penalty at the last estimate. ``fitting.reweighted`` runs it.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np

from pqr_cvx import validation
from pqr_cvx.arrays import Array
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import PenaltyError
from pqr_cvx.model.penalties.base import OnLevels, Penalty, level_positions
from pqr_cvx.model.penalties.norms import L1, Weighted
from pqr_cvx.model.penalty_targets import On


class Pilot(NamedTuple):
    """A pilot estimate of one block. Matrices are by level and quantile, or have one column."""

    levels: Panel  # the panel whose individuals are the block's levels
    values: Array
    quantile_weights: Array  # by column
    counts: Array  # how many times a bootstrap draw counts each level
    regressor_sd: Array  # of the regressor that each value multiplies: one for a plain effect
    curvature: Array  # the second derivative of the expected loss in each value
    error_sd: float


class Adaptive(OnLevels):
    """A penalty that is convex once a pilot estimate is given.

    No one expression states it. ``expression`` is only its first step: the lasso of the pilot fit.
    """

    steps = 1  # the most fits that follow the pilot

    @property
    def is_adaptive(self) -> bool:
        """Whether it needs a pilot estimate."""
        return True

    @property
    def is_elementwise(self) -> bool:
        """Whether each level's penalty depends on its own pilot value alone."""
        return False

    def prior_weights(self, panel: Panel) -> Array:
        """The weight of each level before any fit. Zero leaves a level unpenalized."""
        return np.ones(len(level_positions(self.on, panel)))

    def check_size(self, panel: Panel, columns: int) -> None:
        """Refuse a block that is too large, before any work."""

    @abstractmethod
    def given(self, pilot: Pilot) -> Penalty:
        """The convex penalty of the next step."""


@dataclass(frozen=True, eq=False, repr=False)
class WeightedLasso(OnLevels):
    """``lam * Σ v |θ|``, with v by level and column, in the order of one particular panel."""

    v: Array = field(kw_only=True)

    def expression(self, effects: cp.Expression, panel: Panel) -> cp.Expression:
        effects = self.joined(effects, panel)
        v = np.broadcast_to(self.v, (len(self.v), effects.size // len(self.v)))
        return cp.norm1(cp.multiply(v.reshape(effects.shape), effects))

    def factored(self, panel: Panel) -> tuple[Penalty, Array]:
        return L1(self.lam, on=self.on), self.v[:, 0] if self.v.shape[1] == 1 else self.v


@dataclass(frozen=True, eq=False, repr=False)
class Concave(Weighted, Adaptive):
    """A concave penalty p, minimised in steps of ``lam * Σ_j v_j p'(size_j) s_j |θ_j|``.

    s_j is the standard deviation of the regressor that θ_j multiplies. size_j is s_j |θ_j| at the
    last estimate, in multiples of ``unit``.
    """

    steps: int = field(default=5, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        validation.count("steps", self.steps)

    @abstractmethod
    def derivative(self, size: Array) -> Array:
        """p'(size)."""

    @property
    def is_elementwise(self) -> bool:
        """Whether the derivative is the same at several sizes at once as at each alone."""
        sizes = np.linspace(0.1, 5, 8)[:, None]
        one_by_one = np.vstack([self.derivative(size[None]) for size in sizes])
        return np.allclose(self.derivative(sizes), one_by_one)

    def unit(self, pilot: Pilot) -> Any:
        """The unit of a size: the standard deviation of the errors."""
        return pilot.error_sd

    def given(self, pilot: Pilot) -> Penalty:
        """The weighted lasso that is tangent to this penalty at the pilot estimate."""
        size = pilot.regressor_sd * np.abs(pilot.values) / self.unit(pilot)
        v = self.prior_weights(pilot.levels)[:, None] * self.derivative(size) * pilot.regressor_sd
        return WeightedLasso(self.lam if v.any() else 0.0, on=self.on, v=v)

    def prior_weights(self, panel: Panel) -> Array:
        """The user's weights v."""
        return super().prior_weights(panel) if self.weights is None else self.v(panel)

    def expression(self, effects: cp.Expression, panel: Panel) -> cp.Expression:
        """The first step only: the pilot fit's lasso. ``model.problem`` shows the last step."""
        return cp.norm1(self.weigh(effects, panel))

    def factored(self, panel: Panel) -> tuple[Penalty, Array | None]:
        return L1(self.lam, on=self.on, weights=self.weights).factored(panel)


class Reweighted(Concave):
    r"""Any concave penalty, given by its derivative w, and fitted by local linear approximation.

    An almost unpenalized pilot fit is followed by lassos, each weighted by the estimate a before
    it. With σ a robust standard deviation of the pilot fit's residuals, each step's penalty is

    .. math:: λ \sum_i v_i \, w(|a_i| / σ) \, |α_i|

    Parameters
    ----------
    function : callable
        w, from a NumPy array of sizes to weights that are finite and zero or more.
    lam, on, weights
        As in ``L1``. A weight of zero leaves a value free.
    steps : int
        The most lassos after the pilot fit. They end early once the weights converge.
    name : str, optional
        What summaries and tables call it.

    Notes
    -----
    Every draw, fold and replication repeats all the steps. They lead to a local optimum, which can
    depend on the solver if a step has several optima. ``fit.objective`` and ``model.problem`` are
    the last step's. A slope is first multiplied by its regressor's standard deviation.

    In place of this term, the pilot fit has a lasso whose λ is a hundredth of one row's
    subgradient, which fixes only what the data do not identify. An effect that is an interval is
    taken at its middle. With under five rows for each slope, slopes start from the full lasso.

    References
    ----------
    Zou and Li (2008), One-step sparse estimates in nonconcave penalized likelihood models, *Annals
    of Statistics* 36.

    Examples
    --------
    >>> pq.Reweighted(lambda size: 1 / (1 + size), 0.5, name="Log")
    Log(0.5)
    """

    function: Callable[[Array], Any]
    name: str

    def __init__(
        self,
        function: Callable[[Array], Any],
        lam: float = 1.0,
        *,
        on: On = "effects",
        weights: Any = None,
        steps: int = 5,
        name: str | None = None,
    ) -> None:
        if not callable(function):
            raise PenaltyError(
                "Reweighted takes a function first: Reweighted(lambda size: 1 / (1 + size), 0.5)."
            )
        super().__init__(lam, on=on, weights=weights, steps=steps)
        vars(self).update(
            function=function, name=name or validation.name_of(function, "Reweighted")
        )

    def derivative(self, size: Array) -> Array:
        """The function's weights, checked."""
        try:
            with np.errstate(all="ignore"):
                v = np.broadcast_to(np.asarray(self.function(size), float), size.shape)
        except (TypeError, ValueError) as error:
            raise PenaltyError(
                f"{self!r} must map a NumPy array of sizes to a weight for each. Write it with "
                f"NumPy's functions, such as np.where. ({error})"
            ) from error
        if (wrong := ~(np.isfinite(v) & (v >= 0))).any():
            raise PenaltyError(
                f"{self!r} gave a weight of {v[wrong][0]:g} at a size of {size[wrong][0]:.3g}. "
                "Weights must be finite and zero or more, as those of 1 / (size + 0.01) are."
            )
        return v

    def __repr__(self) -> str:
        return self.name + super().__repr__().removeprefix("Reweighted")


@dataclass(frozen=True, eq=False, repr=False)
class AdaptiveL1(Concave):
    r"""The adaptive lasso. The pilot estimate a and the scale σ are those of ``Reweighted``.

    .. math:: λ \sum_i \frac{v_i |α_i|}{(|a_i| / σ + 0.01)^γ}

    Parameters
    ----------
    gamma : float
        γ, above zero.
    lam, on, weights, steps
        As in ``Reweighted``.

    References
    ----------
    Zou (2006), The adaptive lasso and its oracle properties, *JASA* 101.

    Examples
    --------
    >>> pq.AdaptiveL1(0.1, gamma=2)
    AdaptiveL1(0.1, gamma=2)
    """

    steps: int = field(default=1, kw_only=True)
    gamma: float = field(default=1, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_above("gamma", self.gamma, 0)

    def derivative(self, size: Array) -> Array:
        """The weight at each size."""
        return (size + 0.01) ** -self.gamma


class FoldedConcave(Concave):
    """A folded concave penalty: the lasso near zero, and flat a few thresholds away from it."""

    def unit(self, pilot: Pilot) -> Array:
        """The soft threshold of the lasso at this λ: its slope over the loss's curvature."""
        slope = self.lam * self.prior_weights(pilot.levels)[:, None] * pilot.regressor_sd**2
        finite = (slope > 0) & (pilot.curvature > 0)
        return np.where(finite, slope / np.where(finite, pilot.curvature, 1), np.inf)


@dataclass(frozen=True, eq=False, repr=False)
class SCAD(FoldedConcave):
    r"""The smoothly clipped absolute deviation: a lasso that leaves large values unshrunk.

    .. math:: p'(|α_i|) = λ \min\left(1, \frac{(a - |α_i| / c_i)_+}{a - 1}\right)

    By our own rule, the threshold :math:`c_i` is how far ``L1(lam)`` would shrink the effect under
    normal errors: :math:`λσ\sqrt{2π} / T_i` at the median, and :math:`λ / 2T_i` for least squares.

    Parameters
    ----------
    a : float
        The size, in thresholds, past which the penalty is flat. It must exceed 2.
    lam, on, weights, steps
        As in ``Reweighted``.

    References
    ----------
    Fan and Li (2001), Variable selection via nonconcave penalized likelihood and its oracle
    properties, *JASA* 96.

    Examples
    --------
    >>> pq.SCAD(2.0) + pq.L2(0.1)
    SCAD(2) + L2(0.1)
    """

    a: float = field(default=3.7, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_above("a", self.a, 2)

    def derivative(self, size: Array) -> Array:
        """p'(size), for a size in thresholds."""
        return np.clip((self.a - size) / (self.a - 1), 0, 1)


@dataclass(frozen=True, eq=False, repr=False)
class MCP(FoldedConcave):
    r"""The minimax concave penalty. The threshold :math:`c_i` is that of ``SCAD``.

    .. math:: p'(|α_i|) = λ \left(1 - \frac{|α_i|}{γ c_i}\right)_+

    Parameters
    ----------
    gamma : float
        γ, the size in thresholds past which the penalty is flat. It must exceed 1.
    lam, on, weights, steps
        As in ``Reweighted``.

    References
    ----------
    Zhang (2010), Nearly unbiased variable selection under minimax concave penalty, *Annals of
    Statistics* 38.

    Examples
    --------
    >>> pq.MCP(2.0, on="slopes")
    MCP(2, on='slopes')
    """

    gamma: float = field(default=3, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_above("gamma", self.gamma, 1)

    def derivative(self, size: Array) -> Array:
        """p'(size), for a size in thresholds."""
        return np.maximum(1 - size / self.gamma, 0)


def _require_above(name: str, value: Any, least: float) -> None:
    if not isinstance(value, Real) or not least < float(value) < np.inf:
        raise PenaltyError(f"{name} must be a number above {least}, not {value!r}.")
