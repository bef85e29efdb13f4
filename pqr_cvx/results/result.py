"""A fit, with its inference and the ways to show it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pqr_cvx import validation
from pqr_cvx.model.losses import MEAN
from pqr_cvx.report import numbers, plots, tables
from pqr_cvx.results import caveats, combinations, restrictions, side_by_side, summary
from pqr_cvx.results.column import Column, stacked
from pqr_cvx.results.labels import TermsShown
from pqr_cvx.results.tested import TestedEstimates

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False, repr=False)
class Result(TestedEstimates):
    """A fitted model. It is frozen: ``bootstrap`` and ``asymptotic`` return new results.

    >>> fit = pq.PanelQR("lwage ~ union + exper", wages, entity="nr").fit(pq.L1(0.5))
    >>> fit.params.shape, fit.nobs
    ((3, 1), 4360)
    >>> fit.bootstrap(reps=20).tidy().columns.tolist()[:4]
    ['term', 'quantile', 'estimate', 'std_error']
    """

    def lincom(
        self, expressions: combinations.Expressions, level: float = 0.95, method: str = "normal"
    ) -> pd.DataFrame:
        """Linear combinations of the coefficients, as a frame like ``tidy()``'s.

        Names are as in ``wald_test``: a bare one gives a row for each quantile, and ``x[0.25]``
        fixes it. A list gives several combinations, and a dict names them.

        >>> fit = pq.QuantReg("foodexp ~ income", engel, quantiles=[0.25, 0.5]).fit().asymptotic()
        >>> fit.lincom("Intercept + 1000*income").estimate.round(1).tolist()
        [569.6, 641.7]
        """
        return combinations.linear(self, expressions, level, method)

    def nlcom(
        self,
        function: Callable[[Any], Any],
        level: float = 0.95,
        method: str = "normal",
        *,
        across_quantiles: bool = False,
    ) -> pd.DataFrame:
        """A smooth function of the coefficients, as a frame like ``tidy()``'s.

        It receives each quantile's coefficients as a Series or, ``across_quantiles``, all of
        ``params`` at once. It returns a number, or a dict of them. Errors come from applying it to
        every bootstrap draw or, after ``asymptotic``, from the delta method.

        >>> fit = pq.QuantReg("foodexp ~ income", engel, quantiles=[0.25, 0.5]).fit().asymptotic()
        >>> fit.nlcom(lambda b: b["Intercept"] / b["income"]).estimate.round(1).tolist()
        [201.4, 145.5]
        """
        return combinations.nonlinear(self, function, across_quantiles, level, method)

    def summary(self, digits: int = 4) -> tables.Table:
        """The estimates and how they were made, as text or, in a notebook, as HTML."""
        on_errors = ["For standard errors, call .bootstrap() on this result."]
        if self.uncertainty:
            stated = f"Standard errors in parentheses: {self.uncertainty.description}."
            on_errors = [
                stated,
                *caveats.on_terms(self),
                *caveats.on_model(self),
                numbers.STAR_NOTE,
            ]
        return summary.table(self, self.to_list(), on_errors, digits)

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def _process(self, term: str, level: float, method: str) -> plots.Process:
        """One term's estimates across the quantiles, with their band if there is one."""
        j, estimates = validation.position(term, self.panel.terms), self.estimate.reported
        K = len(self.loss.labels)
        low = high = np.full(K, np.nan)
        if self._wants_errors(level, method):
            R = restrictions.matrix(({j * K + k: 1.0} for k in range(K)), estimates.size)
            low, high = self._inference.contrasts(R).interval(level, method, band=K)
        taus = None if self.loss.estimand == MEAN else self.loss.quantiles
        return plots.Process(self.loss.estimand, taus, estimates[j], low, high)

    def plot(
        self, term: str, *, level: float = 0.95, method: str = "normal", ax: "Axes | None" = None
    ) -> "Axes":
        """One coefficient across the quantiles, with its band. ``pq.plot`` overlays fits."""
        return plots.process({self.method.name: self._process(term, level, method)}, term, ax)

    def plot_coefficients(
        self,
        terms: TermsShown = None,
        *,
        quantiles: Any = None,
        level: float = 0.95,
        method: str = "normal",
        ax: "Axes | None" = None,
    ) -> "Axes":
        """Many coefficients side by side, or an event study: see ``pq.plot_coefficients``."""
        return side_by_side.plot({"This fit": self}, terms, quantiles, (level, method), ax)

    def to_list(self) -> list[Column]:
        """One object per quantile, each of which ``maketables.ETable`` accepts."""
        return [Column(self, k) for k in range(len(self.loss.labels))]

    @property
    def __maketables_coef_table__(self) -> pd.DataFrame:
        return stacked(self.to_list())
