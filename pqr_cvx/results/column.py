"""One quantile of a result, as a column of a table: ours, or one made by maketables."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pqr_cvx.arrays import Array
from pqr_cvx.model.losses import MEAN
from pqr_cvx.report.numbers import Entry
from pqr_cvx.results.indexes import index
from pqr_cvx.results.uncertain import UncertainEstimates

MAKETABLES_COLUMNS = ("b", "se", "t", "p", "ci95l", "ci95u", "ci90l", "ci90u")


@dataclass(frozen=True, eq=False, repr=False)
class Column:
    """One quantile of a result, in the maketables protocol."""

    fit: UncertainEstimates
    position: int  # among the fit's quantiles

    @property
    def quantile(self) -> Any:
        return self.fit.loss.labels[self.position]

    @property
    def name(self) -> str:
        return self.fit.loss.headings[self.position]

    @property
    def entries(self) -> dict[str, Entry]:
        """What our own tables print, by term."""
        fit, errors = self.fit, np.full((2, self.fit.estimate.params.size), np.nan)
        if fit.uncertainty:
            errors[:] = fit._margins.std_errors, fit._margins.pvalues
        rows = self._own(fit.estimate.reported.ravel(), *errors).tolist()
        return dict(zip(fit.panel.terms, map(Entry._make, rows), strict=True))

    def _own(self, *flattened: Array) -> Array:
        """This quantile's part of some values by term and quantile, as terms by those values."""
        return np.array(flattened).T[self.position :: len(self.fit.loss.labels)]

    @property
    def __maketables_coef_table__(self) -> pd.DataFrame:
        fit, inference = self.fit, np.full((7, self.fit.estimate.params.size), np.nan)
        if fit.uncertainty:
            margins = fit._margins
            inference[:3] = margins.std_errors, margins.ratios, margins.pvalues
            inference[3:] = *margins.interval(0.95), *margins.interval(0.9)
        values = self._own(fit.estimate.reported.ravel(), *inference)
        return pd.DataFrame(values, fit._terms, index(MAKETABLES_COLUMNS))

    @property
    def __maketables_fixef_string__(self) -> str | None:
        return "+".join(block.title for block in self.fit._model.effect_blocks) or None

    @property
    def __maketables_depvar__(self) -> str:
        return f"{self.fit.sample.outcome} ({self.name})"

    @property
    def __maketables_default_stat_keys__(self) -> list[str]:
        return ["N", "r2" if self.fit.loss.estimand == MEAN else "pseudo_r2"]

    def __maketables_stat__(self, key: str) -> Any:
        if key == self.__maketables_default_stat_keys__[1]:
            r2 = self.fit._pseudo_r2[self.position]
            return None if np.isnan(r2) else r2
        return {"N": self.fit.nobs, "n_entities": self.fit.n_entities}.get(key)


def stacked(columns: list[Column]) -> pd.DataFrame:
    """Every quantile in one coefficient table, for a reader that takes only one."""
    if len(columns) == 1:
        return columns[0].__maketables_coef_table__
    return pd.concat(c.__maketables_coef_table__.add_suffix(f" ({c.name})", 0) for c in columns)
