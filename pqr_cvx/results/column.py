"""One quantile of a result, as a column of a table: ours, or one made by maketables."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from pqr_cvx.report import plots
from pqr_cvx.results.point import PointEstimates


@dataclass(frozen=True, eq=False, repr=False)
class Column:
    """One quantile of a result, in the maketables protocol."""

    fit: PointEstimates
    quantile: Any
    frame: pd.DataFrame  # tidy, and indexed by term

    @property
    def name(self) -> str:
        return plots.column_name(self.quantile)

    @property
    def __maketables_coef_table__(self) -> pd.DataFrame:
        names = {"estimate": "b", "std_error": "se", "statistic": "t", "p_value": "p"}
        return self.frame.reindex(columns=list(names)).rename(columns=names)

    @property
    def __maketables_depvar__(self) -> str:
        return f"{self.fit.sample.outcome} ({self.name})"

    @property
    def __maketables_default_stat_keys__(self) -> list[str]:
        return ["N", "r2" if self.quantile == "mean" else "pseudo_r2"]

    def __maketables_stat__(self, key: str) -> Any:
        fit, r2 = self.fit, self.__maketables_default_stat_keys__[1]
        known = {"N": fit.nobs, "n_entities": fit.n_entities, r2: fit.pseudo_r2[self.quantile]}
        return known.get(key)


def stacked(columns: list[Column]) -> pd.DataFrame:
    """Every quantile in one coefficient table, for a reader that takes only one."""
    if len(columns) == 1:
        return columns[0].__maketables_coef_table__
    return pd.concat(c.__maketables_coef_table__.add_suffix(f" ({c.name})", 0) for c in columns)
