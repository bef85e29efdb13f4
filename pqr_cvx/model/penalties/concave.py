"""Concave penalties, each minimised as a sequence of weighted lassos (Zou and Li 2008)."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import cvxpy as cp
import numpy as np

from pqr_cvx import validation
from pqr_cvx.arrays import Array
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import PenaltyError
from pqr_cvx.model.penalties.base import Penalty
from pqr_cvx.model.penalties.norms import L1, Weighted
from pqr_cvx.model.penalties.stepped import Earlier, Entrywise, Stepped


@dataclass(frozen=True, eq=False, repr=False)
class Concave(Weighted, Stepped):
    """Steps of ``lam * Σ v_j slope(size_j) s_j |θ_j|``, with the sizes from the fit before.

    s_j is the spread of the regressor that θ_j multiplies, and size_j is s_j |θ_j| in some unit.
    """

    steps: int = field(default=5, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        validation.count("steps", self.steps)

    @abstractmethod
    def slope(self, size: Array) -> Array:
        """The penalty's derivative at each size."""

    def unit(self, fit: Earlier) -> Any:
        """What sizes are measured in: the standard deviation of the errors."""
        return fit.scale

    def after(self, fit: Earlier) -> Penalty:
        """The weighted lasso that touches this penalty at the earlier fit."""
        size = fit.spread * np.abs(fit.values) / self.unit(fit)
        v = self.prior(fit.levels)[:, None] * self.slope(size) * fit.spread
        return Entrywise(self.lam if v.any() else 0.0, on=self.on, v=v)

    def prior(self, panel: Panel) -> Array:
        """The user's weights v."""
        return super().prior(panel) if self.weights is None else self.v(panel)

    def expression(self, effects: cp.Expression, panel: Panel) -> cp.Expression:
        """The lasso, as a stand-in: no one convex expression states this penalty."""
        return cp.norm1(self.weigh(effects, panel))

    def factored(self, panel: Panel) -> tuple[Penalty, Array | None]:
        return L1(self.lam, on=self.on, weights=self.weights).factored(panel)


class Reweighted(Concave):
    """Any concave penalty, given by its derivative: ``function(size)`` weighs each |α_i|.

    ``size`` is a NumPy array of the earlier fit's |α_i|, in standard deviations of the errors. The
    first fit has next to no penalty, and up to ``steps`` weighted lassos follow it. Every draw,
    fold and replication repeats them all. ``weights`` is as in ``L1``.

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
        on: str = "effects",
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

    def slope(self, size: Array) -> Array:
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
    """Zou's (2006) adaptive lasso, ``lam * Σ |α_i| / (size_i + 0.01)**gamma``.

    size_i is a first fit's |α_i|, in standard deviations of the errors. See ``Reweighted``.

    >>> pq.AdaptiveL1(0.1, gamma=2)
    AdaptiveL1(0.1, gamma=2)
    """

    steps: int = field(default=1, kw_only=True)
    gamma: float = field(default=1, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_above("gamma", self.gamma, 0)

    def slope(self, size: Array) -> Array:
        """The weight at each size."""
        return (size + 0.01) ** -self.gamma


class Thresholded(Concave):
    """A penalty that starts as the lasso, and lets go of values a few thresholds from zero."""

    def unit(self, fit: Earlier) -> Array:
        """The threshold: how far the lasso at this λ would shrink each value."""
        pull = self.lam * self.prior(fit.levels)[:, None] * fit.spread**2
        known = (pull > 0) & (fit.curvature > 0)
        return np.where(known, pull / np.where(known, fit.curvature, 1), np.inf)


@dataclass(frozen=True, eq=False, repr=False)
class SCAD(Thresholded):
    """Fan and Li's (2001) penalty: its slope is ``lam`` up to a threshold c, and zero past ``a`` c.

    c is how far ``L1(lam)`` would shrink that effect, so it follows the units of y. See
    ``Reweighted`` for the steps.

    >>> pq.SCAD(2.0) + pq.L2(0.1)
    SCAD(2) + L2(0.1)
    """

    a: float = field(default=3.7, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_above("a", self.a, 2)

    def slope(self, size: Array) -> Array:
        """The derivative over λ, at each size in thresholds."""
        return np.clip((self.a - size) / (self.a - 1), 0, 1)


@dataclass(frozen=True, eq=False, repr=False)
class MCP(Thresholded):
    """Zhang's (2010) penalty, whose slope falls from ``lam`` at zero to nothing at ``gamma`` c.

    The threshold c is as in ``SCAD``.

    >>> pq.MCP(2.0, on="slopes")
    MCP(2, on='slopes')
    """

    gamma: float = field(default=3, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_above("gamma", self.gamma, 1)

    def slope(self, size: Array) -> Array:
        """The derivative over λ, at each size in thresholds."""
        return np.maximum(1 - size / self.gamma, 0)


def _require_above(name: str, value: Any, least: float) -> None:
    if not isinstance(value, Real) or not least < float(value) < np.inf:
        raise PenaltyError(f"{name} must be a number above {least}, not {value!r}.")
