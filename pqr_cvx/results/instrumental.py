"""The result of an instrumented fit."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from pqr_cvx.inference.jackknife import Jackknife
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
    def _instrumented(self) -> Any:
        return self.method.inner if isinstance(self.method, Jackknife) else self.method

    @property
    def first_stage(self) -> pd.DataFrame:
        """The model's ``first_stage``: the instruments' F and partial R², by endogenous term."""
        return self._instrumented.first_stage

    def robust_set(self, level: float = 0.95, *, cluster: str | None = None) -> pd.DataFrame:
        """The model's ``robust_set``: intervals that hold however weak the instruments are."""
        return self._instrumented.robust_set(level, cluster=cluster)
