"""Least squares, as the same program with another loss."""

from collections.abc import Hashable, Mapping
from typing import Any

from pqr_cvx.estimators.penalized import PenalizedModel
from pqr_cvx.model.losses import Squared


class _LeastSquares(PenalizedModel):
    def __init__(
        self,
        formula: str,
        data: Any,
        entity: Hashable | None = None,
        time: Hashable | None = None,
        *,
        weights: Hashable | None = None,
        drop_absorbed: bool = False,
        context: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(
            formula,
            data,
            entity,
            time,
            loss=Squared(),
            weights=weights,
            drop_absorbed=drop_absorbed,
            context=context,
        )


class PanelLS(_LeastSquares):
    """Least squares with individual effects::

        minimise over α, β    Σ_it ( y_it - α_i - x_it'β )²  +  λ P(α)

    With no penalty it is the within estimator. With ``L2(σ²_u / σ²_α)`` it is random-effects GLS.
    Its one column of coefficients is labelled "mean". The arguments are as in ``PanelQR``.

    >>> within = pq.PanelLS("lwage ~ union + exper", wages, entity="nr").fit()
    >>> round(float(within.params.loc["union", "mean"]), 4)
    0.0856
    """

    name = "Panel least squares"


class PooledLS(_LeastSquares):
    """Ordinary least squares, ``minimise Σ_j (y_j - x_j'β)²``, with the arguments of ``PanelQR``.

    >>> pq.PooledLS("foodexp ~ income", engel).fit().params.round(4)["mean"].tolist()
    [147.4754, 0.4852]
    """

    name = "Pooled least squares"
    effects = "none"
