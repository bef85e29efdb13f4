"""Least squares, as the same program with another loss."""

from pqr_cvx.estimators.koenker import PenalizedModel
from pqr_cvx.model.losses import Squared


class PanelLS(PenalizedModel):
    """Least squares with individual effects::

        minimise over α, β    Σ_it ( y_it - α_i - x_it'β )²  +  λ P(α)

    With no penalty it is the within estimator. With ``L2(σ²_u / σ²_α)`` it is random-effects GLS.
    Its one column of coefficients is labelled "mean". The arguments are as in ``PanelQR``.

    >>> within = pq.PanelLS("lwage ~ union + exper", wages, entity="nr").fit()
    >>> round(float(within.params.loc["union", "mean"]), 4)
    0.0856
    """

    name = "Panel least squares"
    loss = Squared()


class PooledLS(PenalizedModel):
    """Ordinary least squares, ``minimise Σ_j (y_j - x_j'β)²``, with the arguments of ``PanelQR``.

    >>> pq.PooledLS("foodexp ~ income", engel).fit().params.round(4)["mean"].tolist()
    [147.4754, 0.4852]
    """

    name = "Pooled least squares"
    loss = Squared()
    effects = "none"
