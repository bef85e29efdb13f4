"""One quantile of a result, as a column of a table: ours, or one made by maketables."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pqr_cvx.report import plots
from pqr_cvx.results.uncertain import UncertainEstimates


@dataclass(frozen=True, eq=False, repr=False)
class Column:
    """One quantile of a result, in the maketables protocol."""

    fit: UncertainEstimates
    quantile: Any
    frame: pd.DataFrame  # tidy, and indexed by term

    @property
    def name(self) -> str:
        return plots.column_name(self.quantile)

    @property
    def __maketables_coef_table__(self) -> pd.DataFrame:
        names = {"estimate": "b", "std_error": "se", "statistic": "t", "p_value": "p"}
        names |= {"conf_low": "ci95l", "conf_high": "ci95u"}
        table = self.frame.reindex(columns=list(names)).rename(columns=names)
        low = high = np.full(self.fit.estimate.params.size, np.nan)
        if self.fit.uncertainty:
            low, high = self.fit.uncertainty.coefficients.interval(0.9)
        own = np.tile(self.fit.loss.labels == self.quantile, len(table))
        return table.assign(ci90l=low[own], ci90u=high[own])

    @property
    def __maketables_fixef_string__(self) -> str | None:
        return "+".join(block.title for block in self.fit._model.effect_blocks) or None

    @property
    def __maketables_depvar__(self) -> str:
        return f"{self.fit.sample.outcome} ({self.name})"

    @property
    def __maketables_default_stat_keys__(self) -> list[str]:
        return ["N", "r2" if self.quantile == "mean" else "pseudo_r2"]

    def __maketables_stat__(self, key: str) -> Any:
        if key == self.__maketables_default_stat_keys__[1]:
            r2 = self.fit.pseudo_r2[self.quantile]
            return None if np.isnan(r2) else r2
        return {"N": self.fit.nobs, "n_entities": self.fit.n_entities}.get(key)


def stacked(columns: list[Column]) -> pd.DataFrame:
    """Every quantile in one coefficient table, for a reader that takes only one."""
    if len(columns) == 1:
        return columns[0].__maketables_coef_table__
    return pd.concat(c.__maketables_coef_table__.add_suffix(f" ({c.name})", 0) for c in columns)
