"""Canay's (2011) two-step estimator."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from pqr_cvx.data.panel import Panel
from pqr_cvx.data.sample import build
from pqr_cvx.data.within import within_regression
from pqr_cvx.estimators.base import Model
from pqr_cvx.losses import CheckLoss, Loss
from pqr_cvx.program import Program
from pqr_cvx.results.result import Result
from pqr_cvx.solvers import Estimate, solve


def two_steps(loss: Loss, solver: str, panel: Panel) -> Estimate:
    effects, _ = within_regression(panel)
    purged = replace(panel, y=panel.y - effects[panel.entity])
    pooled = solve(Program(purged, loss, "none"), solver)
    return replace(pooled, effects=effects[:, None], unidentified=panel.involved(panel.absorbed[1]))


class Canay(Model):
    """Remove the within regression's effects, then fit pooled quantiles::

        α_i = mean over t of ( y_it - x_it'b_within ),  centred on zero
        minimise over β_k    Σ_it ρ_τk( y_it - α_i - x_it'β_k )

    Its bias is of order 1/T. The bootstrap repeats both steps. The arguments are as in ``PanelQR``.

    >>> pq.Canay("lwage ~ union + exper", wages, entity="nr", quantiles=[0.25, 0.75]).fit().nobs
    4360
    """

    name = "Canay's two-step quantile regression"

    def __init__(
        self,
        formula: str,
        data: Any,
        entity: Hashable,
        time: Hashable | None = None,
        *,
        quantiles: Any = 0.5,
        weights: Hashable | None = None,
        drop_absorbed: bool = False,
        context: Mapping[str, Any] | None = None,
    ) -> None:
        loss = CheckLoss.checked(quantiles)
        sample = build(formula, data, entity, time, weights, drop_absorbed, context, effects=True)
        super().__init__(sample, loss, "shared")
        self._refuse_absorbed(", or use PanelQR with a penalty, which can estimate it")

    def fit(self, *, solver: str = "auto") -> Result:
        """Run both steps."""
        refit = partial(two_steps, self._program.loss, solver)
        return Result(self.name, self._sample, self._program, refit(self.panel), refit, False)
