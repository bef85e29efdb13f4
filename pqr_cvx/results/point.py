"""A fit's point estimates, labelled in the user's terms."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pqr_cvx.data.sample import Sample
from pqr_cvx.errors import DataError
from pqr_cvx.losses import CheckLoss
from pqr_cvx.model.penalties import Penalty
from pqr_cvx.program import Program
from pqr_cvx.report import plots
from pqr_cvx.solvers import Estimate

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False, repr=False)
class PointEstimates:
    """The part of a ``Result`` that needs no standard errors."""

    estimator: str
    sample: Sample
    program: Program
    estimate: Estimate

    def _by_term(self, values: Any) -> pd.DataFrame:
        terms = pd.Index(self.sample.panel.terms, name="term")
        values = np.reshape(values, (len(terms), -1))
        return pd.DataFrame(values, terms, self.program.loss.labels, copy=True)

    @property
    def params(self) -> pd.DataFrame:
        """The coefficients, terms by quantiles. One that the data cannot identify is NaN."""
        return self._by_term(self.estimate.reported)

    @property
    def effects(self) -> Any:
        """The effects by entity label: a Series, or a frame if they vary by quantile."""
        effects, index = self.estimate.effects.copy(), self.sample.panel.entities
        if not len(effects):
            raise DataError("A pooled fit has no individual effects.")
        if self.program.effects == "by_quantile":
            return pd.DataFrame(effects, index, self.program.loss.labels)
        return pd.Series(effects[:, 0], index, name="effect")

    @property
    def zero_effects(self) -> int:
        """How many individuals' effects are zero, to a millionth of y's typical deviation."""
        return int((np.abs(self.estimate.effects) <= self.estimate.tolerance).all(axis=1).sum())

    @property
    def objective(self) -> float:
        """The minimised loss plus penalty."""
        return float(self.estimate.objective)

    @property
    def solver(self) -> str:
        """The solver that certified the answer."""
        return self.estimate.solver

    @property
    def penalty(self) -> Penalty | None:
        """The penalty, at the λ of this fit."""
        return self.program.penalty

    @property
    def nobs(self) -> int:
        """The number of rows used."""
        return len(self.sample.panel.y)

    @property
    def n_entities(self) -> int:
        """The number of individuals used. Without ``entity``, each row is one."""
        return self.sample.panel.n_entities

    @property
    def dropped_rows(self) -> int:
        """The rows left out for a missing value or a zero weight."""
        return self.sample.missing_rows + self.sample.weightless_rows

    @property
    def fitted_values(self) -> pd.DataFrame:
        """α_i + x'β on the user's rows, by quantile. Dropped rows hold NaN."""
        fitted = self.estimate.fitted(self.sample.panel)
        return self.sample.to_rows(fitted, self.program.loss.labels)

    @property
    def resids(self) -> pd.DataFrame:
        """y less the fitted values, on the user's rows."""
        residuals = self.estimate.residuals(self.sample.panel)
        return self.sample.to_rows(residuals, self.program.loss.labels)

    def predict(self, data: Any, unseen: str = "raise") -> pd.DataFrame:
        """The fitted quantiles for new rows. A row with a missing value gets NaN.

        An individual or category that the fit never saw is an error. ``unseen="zero"`` gives a new
        individual an effect of zero, and ``unseen="nan"`` leaves rows of either kind unpredicted.
        A row whose prediction would need an unidentified coefficient gets NaN too.
        """
        effects = self.estimate.effects
        index, X, who = self.sample.new_rows(data, unseen, len(effects) > 0)
        predicted = X @ self.estimate.params
        if len(effects):
            predicted += effects[who] * (who >= 0)[:, None]
        if self.program.free_effects and self.estimate.unidentified.any():
            # Along an absorbed direction, the fit holds only at the individual's own value.
            panel, null = self.sample.panel, self.sample.panel.absorbed[1]
            moved = X @ panel.source.basis @ null - panel.means(panel.design @ null)[who]
            predicted[(np.abs(moved) > 1e-6).any(axis=1) | (who < 0)] = np.nan
        return pd.DataFrame(predicted, index, self.program.loss.labels)

    @property
    def pseudo_r2(self) -> pd.Series:
        """Koenker and Machado's (1999) 1 - loss / loss of a constant. For least squares, R²."""
        panel, loss = self.sample.panel, self.program.loss
        if isinstance(loss, CheckLoss):
            null = np.quantile(
                panel.y, loss.quantiles, method="inverted_cdf", weights=panel.weights
            )
        else:
            null = np.array([np.average(panel.y, weights=panel.weights)])
        left = panel.weights @ loss.pointwise(self.estimate.residuals(panel))
        total = panel.weights @ loss.pointwise(panel.y[:, None] - null)
        return pd.Series(1 - left / np.where(total > 0, total, np.nan), loss.labels)

    @property
    def crossing_share(self) -> float:
        """The share of rows in which a higher quantile's fit lies below a lower one's."""
        fitted = self.estimate.fitted(self.sample.panel)[:, self.program.loss.labels.argsort()]
        return float((np.diff(fitted) < -self.estimate.tolerance).any(axis=1).mean())

    @property
    def rests_on_penalty(self) -> list[str]:
        """The terms that free effects would absorb, so that only the penalty identifies them."""
        if self.program.effects == "none" or self.program.free_effects:
            return []
        panel = self.sample.panel
        involved = panel.involved(panel.absorbed[1])
        return [term for j, term in enumerate(panel.terms) if j and involved[j]]

    def plot_effects(self, bins: Any = 40, ax: "Axes | None" = None) -> "Axes":
        """A histogram of the effects."""
        return plots.histogram(pd.DataFrame(self.effects), bins, ax)
