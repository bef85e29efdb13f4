"""The protocol by which the ``maketables`` package reads a fit. It needs no import of that."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pqr_cvx.model.losses import MEAN

if TYPE_CHECKING:
    from pqr_cvx.results.result import Result

NAMES = {"estimate": "b", "std_error": "se", "statistic": "t", "p_value": "p"}  # in maketables
NAMES |= {"conf_low": "ci95l", "conf_high": "ci95u"}


@dataclass(frozen=True, eq=False, repr=False)
class Column:
    """One quantile of a fit, as a column of a ``maketables.ETable``."""

    fit: Result
    position: int  # among the fit's quantiles

    @property
    def heading(self) -> str:
        return self.fit.loss.headings[self.position]

    @property
    def __maketables_coef_table__(self) -> pd.DataFrame:
        rows = slice(self.position, None, len(self.fit.loss.labels))
        table = self.fit.tidy()[rows].set_index("term").rename(columns=NAMES)
        if self.fit.uncertainty:
            table[["ci90l", "ci90u"]] = self.fit.conf_int(0.9)[rows].to_numpy()
        return table.reindex(columns=[*NAMES.values(), "ci90l", "ci90u"])

    @property
    def __maketables_fixef_string__(self) -> str | None:
        return "+".join(block.title for block in self.fit.program.effect_blocks) or None

    @property
    def __maketables_depvar__(self) -> str:
        return f"{self.fit.sample.outcome} ({self.heading})"

    @property
    def __maketables_default_stat_keys__(self) -> list[str]:
        return ["N", self._r2_key]

    def __maketables_stat__(self, key: str) -> Any:
        if key == self._r2_key:
            r2 = self.fit.pseudo_r2.iloc[self.position]
            return None if np.isnan(r2) else r2
        return {"N": self.fit.nobs, "n_entities": self.fit.n_entities}.get(key)

    @property
    def _r2_key(self) -> str:
        return "r2" if self.fit.loss.estimand == MEAN else "pseudo_r2"


def stacked(columns: list[Column]) -> pd.DataFrame:
    """Every quantile in one coefficient table, for a fit that is passed whole."""
    if len(columns) == 1:
        return columns[0].__maketables_coef_table__
    return pd.concat(c.__maketables_coef_table__.add_suffix(f" ({c.heading})", 0) for c in columns)
