"""Koenker and Bassett's (1978) regression quantiles."""

from collections.abc import Sequence
from typing import Any

from pqr_cvx.estimators.koenker import PenalizedModel
from pqr_cvx.model.losses import Loss
from pqr_cvx.model.program import Constraints


class QuantReg(PenalizedModel):
    """Pooled quantile regression (Koenker and Bassett 1978)::

        minimise over β_k    Σ_j ρ_τk( y_j - x_j'β_k )

    The objective reported is the weighted mean over the quantiles, plus any penalty.
    With ``entity``, errors are clustered by individual. ``PanelQR`` has the arguments.

    >>> pq.QuantReg("foodexp ~ income", engel).fit().params.round(4)[0.5].tolist()
    [81.4822, 0.5602]
    """

    name = "Pooled quantile regression"
    effects = "none"
    absorbed_remedy = ", or penalize that block with on="

    quantiles: Any = 0.5
    quantile_weights: Any = None
    loss: Loss | None = None
    correlated: bool | Sequence[str] = False
    constraints: Constraints | None = None
