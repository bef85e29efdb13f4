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
        """Each effect times its weight, where the weight is raised to ``power``."""
        effects = self.joined(effects, panel)
        if self.weights is None:
            return effects
        return cp.multiply(np.broadcast_to(self.v(panel) ** power, effects.shape[::-1]).T, effects)


class L1(Weighted):
    r"""The lasso, which is Koenker's penalty. R's rqpd uses twice this λ.

    .. math:: λ \sum_i v_i |α_i|

    Parameters
    ----------
    lam, on
        As in ``Penalty``.
    weights : str, Series or dict, optional
        v, as a column's name or keyed by entity (by level or by term, with ``on``). Weights that
        come from a fit belong in ``Reweighted``, which repeats that fit in each draw and fold.

    References
    ----------
    Koenker (2004), Quantile regression for longitudinal data, *J. Multivariate Analysis* 91.

    Examples
    --------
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
    r"""Ridge, which is a Gaussian prior on the effects. The arguments are as in ``L1``.

    .. math:: λ \sum_i v_i α_i^2

    Examples
    --------
    >>> pq.L2(2.0)
    L2(2)
    """

    def expression(self, effects: cp.Expression, panel: Panel) -> cp.Expression:
        return cp.sum_squares(self.weigh(effects, panel, power=0.5))


@dataclass(frozen=True, eq=False, repr=False)
class GroupLasso(OnLevels):
    r"""The group lasso, which sets whole groups to zero. Group g has :math:`m_g` members.

    .. math:: λ \sum_g \sqrt{m_g} \, \|α_g\|_2

    Parameters
    ----------
    lam, on
        As in ``Penalty``.
    groups : str, Series or dict, optional
        A column's name, or labels keyed by entity. By default each row of a matrix is a group: an
        individual's effects by quantile, or one slope across the quantiles.

    References
    ----------
    Yuan and Lin (2006), Model selection and estimation in regression with grouped variables, *J.
    Royal Statistical Society B* 68.

    Examples
    --------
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
    r"""The nuclear norm of a matrix L, which is the convex relaxation of its rank.

    .. math:: λ \|L\|_* = λ \sum_r σ_r(L)

    Parameters
    ----------
    lam : float
        λ. It shrinks every singular value, and ``InteractiveQR`` corrects the bias that follows.
    on : str
        A block of two columns, such as ``id:t``. ``fit.matrix`` gives the completed matrix.

    References
    ----------
    Belloni, Chen, Madrid Padilla and Wang (2023), High-dimensional latent panel quantile regression
    with an application to asset pricing, *Annals of Statistics* 51.

    Examples
    --------
    >>> pq.Nuclear(5.0, on="id:t")
    Nuclear(5, on='id:t')
    """

    matrix: bool = field(default=True, kw_only=True)

    def expression(self, effects: cp.Expression, panel: Panel) -> cp.Expression:
        return cp.normNuc(effects)
