"""A fit's standard errors: how they are added, and what follows from them."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from pqr_cvx.errors import InferenceError
from pqr_cvx.inference import asymptotic, jackknife
from pqr_cvx.inference.bootstrap import Plan, bootstrap
from pqr_cvx.inference.clusters import Cluster
from pqr_cvx.inference.margins import Margins
from pqr_cvx.inference.uncertainty import Uncertainty
from pqr_cvx.results.indexes import index, pairs
from pqr_cvx.results.point import PointEstimates

DEFAULT_INTERVAL = (0.95, "normal")


@dataclass(frozen=True, eq=False, repr=False)
class UncertainEstimates(PointEstimates):
    """The part of a ``Result`` that makes and reads standard errors."""

    uncertainty: Uncertainty | None = None

    def bootstrap(
        self,
        reps: int = 499,
        *,
        seed: int = 0,
        n_jobs: int | None = None,
        cluster: Cluster = None,
        block: int | None = None,
        scheme: str = "auto",
        progress: bool = True,
    ) -> Self:
        """Add standard errors from resampling individuals, jointly across the quantiles.

        ``cluster`` names a column of other units to resample, or two columns for two-way errors.
        ``block`` keeps that many consecutive periods together. ``scheme`` is "pairs", which draws
        the units with replacement, or "weights", which gives each an Exp(1) weight. "auto" draws
        pairs unless the units cut across individuals or the penalty is on a fixed graph.

        One seed gives the same draws for any ``n_jobs``, joblib backend and row order.
        """
        plan = Plan(
            reps, seed, n_jobs, cluster=cluster, block=block, scheme=scheme, progress=progress
        )
        return replace(self, uncertainty=bootstrap(self.method, self.panel, self.estimate, plan))

    def asymptotic(
        self, kind: str | None = None, *, cluster: Cluster = None, independent: bool = False
    ) -> Self:
        """Add standard errors from a formula, where one is known to hold.

        Pooled quantiles take ``kind`` "nid", "iid", "kernel" or "cluster"; least squares "iid",
        "robust" or "cluster"; other smooth losses and estimators "robust" or "cluster". The default
        is "cluster" when individuals have several rows, and otherwise the first of those ("robust"
        for weighted least squares). ``cluster`` names one column or two.

        Fixed effects at one quantile need ``independent=True``: your statement that the errors are
        independent over time. Anything else needs ``bootstrap``.
        """
        request = asymptotic.Request(kind, cluster, independent)
        found = asymptotic.asymptotic(self.method, self.panel, self.estimate, request)
        return replace(self, uncertainty=found)

    def jackknife(self) -> Self:
        """Correct the bias of order 1/T: 2b - (b₁ + b₂) / 2, from the two halves in time.

        Bootstrapping the corrected result repeats the correction. A term that one half cannot
        identify, such as a year dummy, is NaN. Individuals with under four rows are left out.
        """
        method = jackknife.checked(self.method, self.panel)
        return replace(self, method=method, estimate=method(self.panel), uncertainty=None)

    @property
    def _inference(self) -> Uncertainty:
        if self.uncertainty is None:
            raise InferenceError(
                "This result has no standard errors yet. Use fit = fit.bootstrap() or "
                "fit = fit.asymptotic()."
            )
        return self.uncertainty

    def _wants_errors(self, level: float, method: str) -> bool:
        """Asking for a particular interval, of a fit that has none, leads to the usual error."""
        return self.uncertainty is not None or (level, method) != DEFAULT_INTERVAL

    @property
    def _margins(self) -> Margins:
        return self._inference.coefficients

    @property
    def _pairs(self) -> pd.MultiIndex:
        return pairs(self._terms, self._quantiles)

    @property
    def std_errors(self) -> pd.DataFrame:
        """Standard errors, laid out like ``params``. ``withheld`` explains any that is NaN."""
        return self._by_term(self._margins.std_errors)

    @property
    def pvalues(self) -> pd.DataFrame:
        """Two-sided p-values against zero, laid out like ``params``."""
        return self._by_term(self._margins.pvalues)

    @property
    def degrees_of_freedom(self) -> pd.DataFrame:
        """Those of the t law behind each p-value and interval, laid out like ``params``."""
        return self._by_term(self._margins.df)

    @property
    def withheld(self) -> pd.Series:
        """The reason, by term and quantile, for each standard error that is not given."""
        reasons = self._margins.reasons
        return pd.Series(reasons, self._pairs, name="reason")[reasons != ""]

    @property
    def draws(self) -> pd.DataFrame:
        """The bootstrap's coefficients: one row per draw, and a column per term and quantile."""
        return pd.DataFrame(self._inference.covariance.draws, columns=self._pairs, copy=True)

    @property
    def failed_draws(self) -> int:
        """How many bootstrap draws no solver could certify. They are left out, not redrawn."""
        return self._inference.failed

    def cov_params(self) -> pd.DataFrame:
        """The joint covariance over terms and quantiles."""
        return pd.DataFrame(self._margins.cov(), self._pairs, self._pairs)

    def conf_int(self, level: float = 0.95, method: str = "normal") -> pd.DataFrame:
        """``lower`` and ``upper`` limits by term and quantile.

        ``method`` is "normal", "percentile", or "uniform" for a band that covers all of a term's
        quantiles at once.
        """
        low, high = self._margins.interval(level, method, len(self.loss.weights))
        return pd.DataFrame(np.array([low, high]).T, self._pairs, index(("lower", "upper")))

    def tidy(self, level: float = 0.95, method: str = "normal") -> pd.DataFrame:
        """One row per term and quantile, with its inference if the result carries any."""
        return pd.DataFrame(self._tidy_columns(level, method))

    def _tidy_columns(self, level: float = 0.95, method: str = "normal") -> dict[str, Any]:
        terms, labels = self._terms, self.loss.labels
        columns: dict[str, Any] = {
            "term": terms.array.take(np.arange(len(terms)).repeat(len(labels))),
            "quantile": np.array(labels * len(terms)),
            "estimate": self.estimate.reported.ravel(),
        }
        if self._wants_errors(level, method):
            columns |= self._margins.columns(level, method, len(labels))
        return columns
