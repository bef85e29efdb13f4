"""Canay's (2011) two-step estimator."""

from dataclasses import replace
from typing import Any

from pqr_cvx.data.panel import Panel
from pqr_cvx.estimators.base import Model
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.fitting.method import Specification
from pqr_cvx.fitting.within import within_regression
from pqr_cvx.identification.normalise import minimum_norm
from pqr_cvx.identification.singletons import Singletons
from pqr_cvx.model.blocks import EFFECTS, PARAMS


class Canay(Model):
    r"""Canay's two steps: remove the within regression's effects, then fit pooled quantiles.

    .. math::

        α_i &= \bar y_i - \bar x_i' b_{\text{within}}, \quad \text{centred on zero} \\
        β_k &= \arg\min_β \sum_{it} ρ_{τ_k}(y_{it} - α_i - x_{it}'β)

    The arguments are as in ``PanelQR``. The bias is of order 1/T, and the first step is as
    sensitive to outliers as any mean. Time-invariant regressors are refused. The bootstrap repeats
    both steps.

    References
    ----------
    Canay (2011), A simple approach to quantile regression for panel data, *Econometrics J.* 14.

    Examples
    --------
    >>> pq.Canay("lwage ~ union + exper", wages, entity="nr", quantiles=[0.25, 0.75]).fit().nobs
    4360
    """

    name = "Canay's two-step quantile regression"
    absorbed_remedy = ", or use PanelQR with a penalty, which can estimate it"

    quantiles: Any = 0.5

    def _specification(self, panel: Panel) -> Specification:
        # Even a single quantile is given the effects of the mean.
        return replace(super()._specification(panel), location_shift=True)

    def estimate(self, panel: Panel) -> Estimate:
        """Both steps."""
        # A singleton would enter the second step with an error of exactly zero.
        singletons = Singletons.of_individuals(self.program(panel))
        informative = singletons.informative.panel

        effects = within_regression(informative).effects
        purged = informative.with_outcome(panel.y - effects[panel.entity])
        pooled = self.solve(purged, effects="none", start=self.spec.start)

        values = {PARAMS: pooled.params, EFFECTS: effects, **pooled.blocks}
        values = singletons.with_their_effects(minimum_norm(singletons.informative, values))
        return replace(pooled, params=values.pop(PARAMS), blocks=values)
