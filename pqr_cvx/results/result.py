"""A fit, and the inference that can be added to it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd

from pqr_cvx import arguments
from pqr_cvx.arrays import Array
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import InferenceError
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.inference import asymptotic, shared_effects
from pqr_cvx.inference.bootstrap import bootstrap, require_resamplable
from pqr_cvx.inference.hypotheses import TestResult, wald
from pqr_cvx.inference.jackknife import jackknife
from pqr_cvx.inference.uncertainty import Uncertainty
from pqr_cvx.report import plots, tables
from pqr_cvx.results import restrictions, summary
from pqr_cvx.results.column import Column, stacked
from pqr_cvx.results.point import PointEstimates

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Refit = Callable[[Panel], Estimate]


def _coefficients(refit: Refit, panel: Panel) -> Array:
    return refit(panel).reported


def _difference(one: Refit, other: Refit, panel: Panel) -> Array:
    return one(panel).reported - other(panel).reported


@dataclass(frozen=True, eq=False, repr=False)
class Result(PointEstimates):
    """A fitted model. It is frozen: ``bootstrap`` and ``asymptotic`` return new results.

    >>> fit = pq.PanelQR("lwage ~ union + exper", wages, entity="nr").fit(pq.L1(0.5))
    >>> fit.params.shape, fit.nobs
    ((3, 1), 4360)
    >>> fit.bootstrap(reps=20).tidy().columns.tolist()[:4]
    ['term', 'quantile', 'estimate', 'std_error']
    """

    uncertainty: Uncertainty | None = None

    def bootstrap(
        self,
        reps: int = 499,
        *,
        seed: int = 0,
        n_jobs: int | None = None,
        cluster: str | None = None,
        progress: bool = True,
    ) -> Self:
        """Add standard errors from resampling individuals, jointly across the quantiles.

        ``cluster`` names a column of coarser units to resample instead. One seed gives the same
        draws for any ``n_jobs``, joblib backend and row order.
        """
        require_resamplable(self._model)
        statistic, panel = partial(_coefficients, self.method.but(start=self.estimate)), self.sample.panel
        spread = bootstrap(statistic, panel, reps, seed, n_jobs, cluster, progress, self.method.workers)
        return replace(self, uncertainty=spread)

    def asymptotic(
        self, kind: str | None = None, *, cluster: str | None = None, independent: bool = False
    ) -> Self:
        """Add standard errors from a formula, where one is known to hold.

        Pooled fits take ``kind`` "nid", "iid", "kernel" or "cluster", and least squares "iid" or
        "cluster". The default is "cluster" when individuals have several rows, and otherwise the
        first of those. Fixed effects at one quantile need ``independent=True``: your statement
        that the errors are independent over time. Anything else needs ``bootstrap``.
        """
        if not self.method.one_step:
            raise InferenceError(f"No formula covers all of its steps. {asymptotic.USE_BOOTSTRAP}")
        spread = asymptotic.covariance(self._model, self.estimate, kind, cluster, independent)
        return replace(self, uncertainty=spread)

    def jackknife(self) -> "Result":
        """Correct the bias of order 1/T: 2b - (b₁ + b₂) / 2, from the two halves in time.

        Bootstrapping the corrected result repeats the correction. A term that one half cannot
        identify, such as a year dummy, is NaN.
        """
        panel = self.sample.panel
        if not self._model.free_effects or self._model.active or self._model.constraints:
            raise InferenceError("The jackknife corrects fits with unpenalized, free effects.")
        if not panel.source.timed or panel.sizes.max() < 4:
            raise InferenceError(
                "The jackknife needs four or more periods in a known order: give the model a time= "
                "of numbers, dates or an ordered Categorical."
            )
        refit, name = partial(jackknife, self.method), f"{self.method.name}, jackknifed"
        return Result(name, self.sample, self._model, refit(panel), refit, one_step=False)

    @property
    def _spread(self) -> Uncertainty:
        if self.uncertainty is None:
            raise InferenceError(
                "This result has no standard errors yet. Use fit = fit.bootstrap() or "
                "fit = fit.asymptotic()."
            )
        return self.uncertainty

    @property
    def _flat(self) -> Array:
        return self.estimate.reported.ravel()

    @property
    def _pairs(self) -> pd.MultiIndex:
        levels = [self.sample.panel.terms, self.loss.labels]
        return pd.MultiIndex.from_product(levels, names=["term", "quantile"])

    @property
    def std_errors(self) -> pd.DataFrame:
        """Standard errors, laid out like ``params``."""
        return self._by_term(self._spread.std_errors)

    @property
    def pvalues(self) -> pd.DataFrame:
        """Two-sided p-values against zero, laid out like ``params``."""
        return self._by_term(self._spread.pvalues(self._flat))

    @property
    def draws(self) -> pd.DataFrame:
        """The bootstrap's coefficients: one row per draw, and a column per term and quantile."""
        return pd.DataFrame(self._spread.require_draws(), columns=self._pairs, copy=True)

    @property
    def failed_draws(self) -> int:
        """How many bootstrap draws no solver could certify. They are left out, not redrawn."""
        return self._spread.failed

    def cov_params(self) -> pd.DataFrame:
        """The joint covariance over terms and quantiles."""
        return pd.DataFrame(self._spread.cov(), self._pairs, self._pairs, copy=True)

    def conf_int(self, level: float = 0.95, method: str = "normal") -> pd.DataFrame:
        """``lower`` and ``upper`` limits by term and quantile.

        ``method`` is "normal", "percentile", or "uniform" for a band that covers all of a term's
        quantiles at once.
        """
        low, high = self._spread.interval(self._flat, level, method, len(self.loss.weights))
        return pd.DataFrame({"lower": low, "upper": high}, self._pairs)

    def tidy(self, level: float = 0.95, method: str = "normal") -> pd.DataFrame:
        """One row per term and quantile, with its inference if the result carries any."""
        terms, labels, b = self.sample.panel.terms, self.loss.labels, self._flat
        columns = {"term": np.repeat(terms, len(labels)), "quantile": np.tile(labels, len(terms))}
        columns["estimate"] = b
        if self.uncertainty is not None or (level, method) != (0.95, "normal"):
            spread = self._spread
            columns |= {"std_error": spread.std_errors, "statistic": spread.ratios(b)}
            columns["p_value"] = spread.pvalues(b)
            columns["conf_low"], columns["conf_high"] = spread.interval(
                b, level, method, len(labels)
            )
        return pd.DataFrame(columns)

    def _slopes(self, terms: str | Sequence[str] | None) -> list[int]:
        panel = self.sample.panel
        if terms is None:
            return list(range(panel.source.intercept, len(panel.terms)))
        names = [terms] if isinstance(terms, str) else terms
        return [j for name in names for j in arguments.positions(name, panel.terms)]

    def wald_test(self, hypothesis: str) -> TestResult:
        """Test linear equations in the coefficients, separated by commas.

        ``"union = 0"`` is tested at all quantiles jointly, and ``"union[0.25] = union[0.75]"``
        names them. ``"C(year) = 0"`` is tested for all of that term's dummies jointly.
        """
        labels = self.loss.labels.tolist()
        R, r = restrictions.parse(hypothesis, self.sample.panel.terms, labels)
        return wald(hypothesis, self._flat, self._spread, R, r)

    def test_equal_slopes(self, terms: str | Sequence[str] | None = None) -> TestResult:
        """Test that these slopes (by default all) are the same at every quantile."""
        p, K = self.estimate.params.shape
        if K < 2:
            raise InferenceError("Comparing slopes across quantiles needs two or more quantiles.")
        R = np.kron(np.eye(p)[self._slopes(terms)], np.diff(np.eye(K), axis=0))
        return wald("Equal slopes across quantiles", self._flat, self._spread, R, 0.0)

    def test_shrinkage_bias(
        self,
        terms: str | Sequence[str] | None = None,
        *,
        reps: int = 499,
        seed: int = 0,
        n_jobs: int | None = None,
        cluster: str | None = None,
    ) -> TestResult:
        """A Hausman-type test that the penalty leaves the slopes where fixed effects put them.

        Both fits are repeated on the same bootstrap draws. By default it takes every slope that
        fixed effects identify. A small p-value says that the effects correlate with x.
        """
        if self._model.penalized <= {"params"}:
            raise InferenceError("This fit does not shrink effects, so it has no such bias.")
        require_resamplable(self._model)
        free = self.method.but(penalty=None, solver="auto")
        statistic, panel = partial(_difference, self.method, free), self.sample.panel
        difference, at = statistic(panel), self._slopes(terms)
        absorbed = [j for j in at if np.isnan(difference[j]).any()]
        if absorbed and terms is not None:
            names = arguments.listing(panel.terms[j] for j in absorbed)
            raise InferenceError(f"Fixed effects absorb {names}, so they give no benchmark.")
        at = [j for j in at if j not in absorbed]
        R = np.kron(np.eye(len(difference))[at], np.eye(difference.shape[1]))
        spread = bootstrap(statistic, panel, reps, seed, n_jobs, cluster)
        return wald("No shrinkage bias", difference.ravel(), spread, R, 0.0)

    def test_shared_effects(self, terms: str | Sequence[str] | None = None) -> TestResult:
        """Test that individuals differ in level only, as effects shared by the quantiles assume.

        It looks for a spread that follows an individual's mean of these terms (by default all)
        and, given ``time=``, for one that persists for any reason. It needs no bootstrap.
        """
        if not self.method.shares_effects:
            raise InferenceError("This fit does not share individual effects between quantiles.")
        others = np.delete(self.panel.terms, self._slopes(terms))
        skipped = {*others, *self.sample.lagged_outcome}
        return shared_effects.moments(self.panel, self.estimate, skipped).test()

    def summary(self, digits: int = 4) -> tables.Table:
        """The estimates and how they were made, as text or, in a notebook, as HTML."""
        on_errors = ["For standard errors, call .bootstrap() on this result."]
        if self.uncertainty:
            description = self.uncertainty.description
            on_errors = [f"Standard errors in parentheses: {description}.", tables.STAR_NOTE]
        return summary.table(self, self.to_list(), on_errors, digits)

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def _term_frame(self, term: str, level: float, method: str) -> pd.DataFrame:
        terms, tidy = self.sample.panel.terms, self.tidy(level, method)
        return tidy[tidy.term == terms[arguments.position(term, terms)]]

    def plot(
        self, term: str, *, level: float = 0.95, method: str = "normal", ax: "Axes | None" = None
    ) -> "Axes":
        """One coefficient across the quantiles, with its band. ``pq.plot`` overlays fits."""
        return plots.process({self.method.name: self._term_frame(term, level, method)}, term, ax)

    def to_list(self) -> list[Column]:
        """One object per quantile, each of which ``maketables.ETable`` accepts."""
        by_quantile = self.tidy().set_index("term").groupby("quantile", sort=False)
        return [Column(self, quantile, frame) for quantile, frame in by_quantile]

    @property
    def __maketables_coef_table__(self) -> pd.DataFrame:
        return stacked(self.to_list())
