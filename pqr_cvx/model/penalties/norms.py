"""Norms, which shrink towards zero: the lasso, ridge, the group lasso and the nuclear norm."""

from dataclasses import dataclass, field, replace
from typing import Any

import cvxpy as cp
import numpy as np
import pandas as pd

from pqr_cvx.arrays import Array
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import PenaltyError
from pqr_cvx.model.penalties.base import OnLevels, Penalty, aligned


@dataclass(frozen=True, eq=False, repr=False)
class Weighted(OnLevels):
    """A penalty with an optional weight v_i for each individual."""

    weights: Any = field(default=None, kw_only=True)

    def v(self, panel: Panel) -> Array:
        """The weights, in the order of the panel's individuals or of the slopes."""
        v = pd.to_numeric(aligned(self.weights, self.on, panel), errors="coerce").astype(float)
        if not (np.isfinite(v) & (v >= 0)).all():
            raise PenaltyError(f"The weights of {self!r} must be finite numbers, zero or more.")
        return v

    def factored(self, panel: Panel) -> tuple[Penalty, Array | None]:
        if self.weights is None or type(self) not in (L1, L2):  # a subclass may use v otherwise
            return self, None
        return replace(self, weights=None), self.v(panel)

    def weigh(self, effects: cp.Expression, panel: Panel, power: float = 1) -> cp.Expression:
        """Each effect times its weight to this power."""
        effects = self.joined(effects, panel)
        if self.weights is None:
            return effects
        return cp.multiply(np.broadcast_to(self.v(panel) ** power, effects.shape[::-1]).T, effects)


class L1(Weighted):
    """The lasso, ``lam * Σ v_i |α_i|``: Koenker's (2004) penalty. R's rqpd uses twice this λ.

    ``weights`` gives v as a column's name, or as a Series or dict keyed by entity.
    Weights that come from a fit belong in ``Reweighted``, which repeats that fit in each resample.

    >>> pq.L1(0.1, weights="educ")
    L1(0.1, weights='educ')
    """

    def expression(self, effects: cp.Expression, panel: Panel) -> cp.Expression:
        return cp.norm1(self.weigh(effects, panel))

    def bound(self, pull: Array, panel: Panel) -> float | None:
        if type(self) is not L1:  # a subclass may have another expression
            return None
        v = np.ones(len(pull)) if self.weights is None else self.v(panel)
        return float((pull[v > 0] / v[v > 0]).max()) / self.lam if v.any() else None


class L2(Weighted):
    """Ridge, ``lam * Σ v_i α_i²``: a Gaussian prior on the effects. ``weights`` is as in ``L1``.

    >>> pq.L2(2.0)
    L2(2)
    """

    def expression(self, effects: cp.Expression, panel: Panel) -> cp.Expression:
        return cp.sum_squares(self.weigh(effects, panel, power=0.5))


@dataclass(frozen=True, eq=False, repr=False)
class GroupLasso(OnLevels):
    """Yuan and Lin's (2006) ``lam * Σ_g √(size of g) ‖α_g‖₂``, which zeroes whole groups.

    ``groups`` is a column's name, or a Series or dict keyed by entity. Without it, each row of a
    matrix is a group: an individual's effects by quantile, or one slope across the quantiles.

    >>> pq.GroupLasso(0.5, groups="educ")
    GroupLasso(0.5, groups='educ')
    """

    groups: Any = field(default=None, kw_only=True)

    def expression(self, effects: cp.Expression, panel: Panel) -> cp.Expression:
        effects = self.joined(effects, panel)
        if self.groups is not None:
            group = pd.factorize(aligned(self.groups, self.on, panel))[0]
        elif effects.ndim == 2:
            group = np.arange(effects.shape[0])
        else:
            raise PenaltyError('GroupLasso needs groups=, or a model with effects="by_quantile".')
        group = np.repeat(group, effects.size // len(group))
        members, sizes = np.argsort(group, kind="stable"), np.bincount(group)
        flat, total = cp.vec(effects, order="C"), 0
        for size in np.unique(sizes):  # the groups of one size are the rows of one matrix
            block = flat[members[sizes[group[members]] == size]]
            norms = cp.norm(cp.reshape(block, (block.size // size, size), order="C"), 2, axis=1)
            total += np.sqrt(size) * cp.sum(norms)
        return total


@dataclass(frozen=True, eq=False, repr=False)
class Nuclear(Penalty):
    """``lam * ‖L‖_*``, the sum of a matrix's singular values: the convex relaxation of its rank.

    ``on=`` names a block of two columns, such as ``id:t``. See ``InteractiveQR``.

    >>> pq.Nuclear(5.0, on="id:t")
    Nuclear(5, on='id:t')
    """

    matrix: bool = field(default=True, kw_only=True)

    def expression(self, effects: cp.Expression, panel: Panel) -> cp.Expression:
        return cp.normNuc(effects)
