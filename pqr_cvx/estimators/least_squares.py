"""Least squares, as the same program with another loss."""

from pqr_cvx.estimators.koenker import PenalizedModel
from pqr_cvx.model.losses import Squared


class PanelLS(PenalizedModel):
    r"""Least squares with individual effects. The arguments are as in ``PanelQR``.

    .. math:: \min_{α, β} \sum_{it} (y_{it} - α_i - x_{it}'β)^2 + λ P(α)

    With no penalty it is the within estimator. With ``L2(σ²_u / σ²_α)`` it is random-effects GLS,
    for a ratio that you supply. Its one column of coefficients is labelled "mean".

    Examples
    --------
    >>> within = pq.PanelLS("lwage ~ union + exper", wages, entity="nr").fit()
    >>> round(float(within.params.loc["union", "mean"]), 4)
    0.0856
    """

    name = "Panel least squares"
    loss = Squared()


class PooledLS(PenalizedModel):
    r"""Ordinary least squares, with no individual effects. The arguments are as in ``PanelQR``.

    .. math:: \min_β \sum_j (y_j - x_j'β)^2

    Examples
    --------
    >>> pq.PooledLS("foodexp ~ income", engel).fit().params.round(4)["mean"].tolist()
    [147.4754, 0.4852]
    """

    name = "Pooled least squares"
    loss = Squared()
    effects = "none"
