"""Koenker and Bassett's (1978) regression quantiles."""

from collections.abc import Sequence
from typing import Any

from pqr_cvx.estimators.koenker import PenalizedModel
from pqr_cvx.model.losses import Loss
from pqr_cvx.model.program import Constraints


class QuantReg(PenalizedModel):
    r"""Pooled quantile regression, with no individual effects.

    .. math::

        \min_{\beta} \; \sum_k w_k \sum_j \rho_{\tau_k}(y_j - x_j'\beta_k),
        \qquad \rho_\tau(r) = r \, (\tau - 1\{r < 0\})

    Parameters
    ----------
    formula : str
        The outcome and the regressors, such as ``"y ~ x + C(year)"``. Blocks of effects may follow
        a bar. It runs as Python, so it must be trusted.
    data : DataFrame
        A pandas or polars frame.
    entity, time : str, optional
        The columns that identify each row. With ``entity``, errors are clustered by individual.
    quantiles : float or sequence of float, default 0.5
        The levels τ.
    quantile_weights : sequence of float, optional
        The weights w. They are equal by default, and are rescaled to sum to one.
    loss : Loss, optional
        Another loss in place of ρ, such as ``Expectile()`` or ``Smoothed()``.
    weights : str, optional
        A column that multiplies each row's loss.
    correlated : bool or sequence of str, default False
        Add the individual means of all the terms, or of those listed, as regressors.
    constraints : callable, optional
        A function from ``Variables`` to a list of cvxpy constraints.
    drop_absorbed : bool, default False
        Drop each collinear column, instead of refusing the model.
    context : mapping, optional
        Your own functions and constants, for the formula.

    Notes
    -----
    Unless a penalty, a constraint or a shared block links the quantiles, each is a separate
    problem, and w affects only the reported objective.

    References
    ----------
    Koenker, R. and Bassett, G. (1978). Regression quantiles. *Econometrica* 46, 33-50.

    Examples
    --------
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
