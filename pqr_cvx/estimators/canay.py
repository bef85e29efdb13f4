"""Canay's (2011) two-step estimator."""

from dataclasses import replace
from typing import Any

from pqr_cvx.data.panel import Panel
from pqr_cvx.estimators.base import Model
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.fitting.method import Specification
from pqr_cvx.fitting.within import within_regression
from pqr_cvx.identification import normalise
from pqr_cvx.model.blocks import EFFECTS, PARAMS


class Canay(Model):
    """Remove the within regression's effects, then fit pooled quantiles::

        α_i = mean over t of ( y_it - x_it'b_within ),  centred on zero
        minimise over β_k    Σ_it ρ_τk( y_it - α_i - x_it'β_k )

    Its bias is of order 1/T. The bootstrap repeats both steps. The arguments are as in ``PanelQR``.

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
        # An individual seen once would enter the second step with an error of exactly zero.
        repeated, once = panel, panel.starts[:-1][panel.sizes == 1]
        if len(once):
            repeated = replace(panel, weights=panel.weights * (panel.sizes > 1)[panel.entity])
        effects = within_regression(repeated).blocks[EFFECTS]
        purged = repeated.with_outcome(panel.y - effects[panel.entity])
        pooled = self.solve(purged, effects="none", start=self.spec.start)

        values = {PARAMS: pooled.params, EFFECTS: effects, **pooled.blocks}
        program = self.program(repeated)
        values = normalise.settled(program, values)
        if len(once):
            normalise.fit_rows(program, values, [(program.block(EFFECTS), once)])
        return replace(pooled, params=values.pop(PARAMS), blocks=values)
