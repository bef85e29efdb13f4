"""Koenker's (2004) panel estimator, and pooled quantile regression."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from pqr_cvx import validation
from pqr_cvx.errors import DataError
from pqr_cvx.estimators.base import Effects
from pqr_cvx.estimators.penalized import PenalizedModel
from pqr_cvx.model.losses import Loss
from pqr_cvx.model.penalties import Penalty
from pqr_cvx.model.program import Constraints
from pqr_cvx.results.sequences import Sweep


class PanelQR(PenalizedModel):
    """Quantile regression with one effect per individual, shared by the quantiles::

        minimise over α, β    Σ_k w_k Σ_it ρ_τk( y_it - α_i - x_it'β_k )  +  λ P(α)

    formula
        A formulaic formula, such as ``"y ~ lag(x) + I(x**2) | firm + state:year + id[x]"``, with
        further blocks of effects after the bar. It runs as Python, so it must be trusted.
        ``context`` supplies any functions or constants of your own.
    data, entity, time
        A pandas or polars frame, and the columns or index levels that identify its rows.
    quantiles, quantile_weights
        τ and w. The weights default to equal, and are rescaled to sum to one.
    loss
        Another loss in place of ρ, such as ``Expectile()`` or ``Smoothed()``.
    weights
        A column that multiplies each row's loss, but not the penalty.
    effects
        "shared", or "by_quantile" for an effect α_ik at each quantile. A dict, such as
        ``{"firm": "shared"}``, sets it by block. Blocks after the bar vary by quantile by default.
    correlated
        ``True``, or a list of terms, adds individual means as regressors named ``mean(x)``.
    constraints
        A function from ``Variables`` to a list of cvxpy constraints.
    drop_absorbed
        Drop each column that the effects and the columns to its left explain. Where shared
        effects explain it, only its mean over the quantiles is dropped.

    >>> model = pq.PanelQR("lwage ~ union + educ", wages, entity="nr", quantiles=[0.25, 0.75])
    >>> model.fit(pq.L1(0.5)).rests_on_penalty
    ['educ']
    """

    name = "Panel quantile regression"

    def __init__(
        self,
        formula: str,
        data: Any,
        entity: Hashable | None = None,
        time: Hashable | None = None,
        *,
        quantiles: Any = 0.5,
        quantile_weights: Any = None,
        loss: Loss | None = None,
        weights: Hashable | None = None,
        effects: Effects = "shared",
        correlated: bool | Sequence[str] = False,
        constraints: Constraints | None = None,
        drop_absorbed: bool = False,
        context: Mapping[str, Any] | None = None,
    ) -> None:
        if isinstance(effects, str):
            validation.choice("effects", effects, ["shared", "by_quantile"])
        super().__init__(
            formula,
            data,
            entity,
            time,
            quantiles=quantiles,
            quantile_weights=quantile_weights,
            loss=loss,
            weights=weights,
            effects=effects,
            correlated=correlated,
            drop_absorbed=drop_absorbed,
            context=context,
        )
        self._constrain(constraints)

    def sweep_weights(
        self,
        penalty: Penalty | None = None,
        weights: Any = None,
        *,
        solver: str = "auto",
        n_jobs: int | None = None,
    ) -> Sweep:
        """Refit under each row of quantile ``weights``, to see how much they matter.

        By default the weight of the quantile nearest the median runs from 0.1 to 0.9, and the
        others share the rest equally.
        """
        ready, taus = self._ready(penalty, solver), self.loss.quantiles
        if len(taus) < 2:
            raise DataError("Quantile weights matter only with two or more quantiles.")
        if weights is None:
            own = np.linspace(0.1, 0.9, 17)[:, None]
            middle = np.arange(len(taus)) == np.abs(taus - 0.5).argmin()
            weights = np.where(middle, own, (1 - own) / (len(taus) - 1))
        if isinstance(weights, pd.DataFrame):
            weights = [row for _, row in weights.iterrows()]
        elif isinstance(weights, Iterator):
            weights = list(weights)
        single = not np.iterable(weights) or not any(map(np.iterable, weights))
        losses = [self.loss.at(taus, row) for row in ([weights] if single else weights)]
        return Sweep(self._fit_all([ready.replace(loss=loss) for loss in losses], n_jobs))


class QuantReg(PenalizedModel):
    """Pooled quantile regression (Koenker and Bassett 1978)::

        minimise over β_k    Σ_j ρ_τk( y_j - x_j'β_k )

    The objective reported is the mean over the quantiles, plus any penalty ``on="slopes"``. With
    ``entity``, standard errors are clustered by individual. The arguments are as in ``PanelQR``.

    >>> pq.QuantReg("foodexp ~ income", engel).fit().params.round(4)[0.5].tolist()
    [81.4822, 0.5602]
    """

    name = "Pooled quantile regression"
    effects = "none"
    _remedy = ", or penalize that block with on="

    def __init__(
        self,
        formula: str,
        data: Any,
        entity: Hashable | None = None,
        time: Hashable | None = None,
        *,
        quantiles: Any = 0.5,
        loss: Loss | None = None,
        weights: Hashable | None = None,
        correlated: bool | Sequence[str] = False,
        constraints: Constraints | None = None,
        drop_absorbed: bool = False,
        context: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(
            formula,
            data,
            entity,
            time,
            quantiles=quantiles,
            loss=loss,
            weights=weights,
            correlated=correlated,
            drop_absorbed=drop_absorbed,
            context=context,
        )
        self._constrain(constraints)
