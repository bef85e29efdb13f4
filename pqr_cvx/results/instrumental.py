"""The result of an instrumented fit."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from pqr_cvx.inference.instruments import FirstStage
from pqr_cvx.model.blocks import EFFECTS
from pqr_cvx.results.result import Result


@dataclass(frozen=True, eq=False, repr=False)
class InstrumentalResult(Result):
    """A ``Result`` with a first stage.

    >>> formula = "lwage ~ exper + [union ~ lag(union)]"
    >>> fit = pq.InstrumentalQR(formula, wages, "nr", "year", effects="none").fit()
    >>> fit.first_stage.columns.tolist()
    ['F', 'partial_r2']
    """

    @property
    def first_stage(self) -> pd.DataFrame:
        """By endogenous term: the instruments' F, clustered by individual, and their partial R².

        With two such terms, each F is conditional on the other (Sanderson and Windmeijer 2016).
        """
        return FirstStage(self.panel, EFFECTS in self.method.sharing).strength()

    def robust_set(self, level: float = 0.95, *, cluster: str | None = None) -> pd.DataFrame:
        """The model's ``robust_set``: intervals that hold however weak the instruments are."""
        model: Any = self.method
        return model.robust_set(level, cluster=cluster)
