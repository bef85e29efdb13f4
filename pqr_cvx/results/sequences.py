"""Many fits of one model: along λ, along the quantile weights, and the choice among them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pqr_cvx import arguments
from pqr_cvx.arrays import Array
from pqr_cvx.errors import DataError
from pqr_cvx.report import plots
from pqr_cvx.results.result import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False, repr=False)
class _Fits:
    fits: tuple[Result, ...]

    def __getitem__(self, position: int) -> Result:
        if not isinstance(position, int | np.integer | slice):
            raise DataError(f"Fits are indexed by position, such as [0], not by {position!r}.")
        return self.fits[position]

    def __len__(self) -> int:
        return len(self.fits)

    def __iter__(self) -> Iterator[Result]:
        return iter(self.fits)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self)} fits>"

    @property
    def _index(self) -> pd.Index:
        return pd.RangeIndex(len(self), name="fit")

    def coef(self, term: str) -> pd.DataFrame:
        """One term's coefficients: a row for each fit, and a column for each quantile."""
        j = arguments.position(term, self[0].sample.panel.terms)
        values = [fit.estimate.reported[j] for fit in self]
        return pd.DataFrame(values, self._index, self[0].loss.labels)

    def tidy(self) -> pd.DataFrame:
        """One row per fit, term and quantile."""
        frames = pd.concat([fit.tidy() for fit in self], keys=self._index)
        return frames.reset_index(level=0).reset_index(drop=True)


@dataclass(frozen=True, eq=False, repr=False)
class Path(_Fits):
    """Fits along ``lams``. ``path[k]`` is the ``Result`` at ``path.lams[k]``.

    >>> path = pq.PanelQR("lwage ~ union", wages, entity="nr").path(pq.L1(), lams=[0, 5])
    >>> path[1].zero_effects, path.coef("union").shape
    (545, (2, 1))
    """

    lams: Array

    @property
    def _index(self) -> pd.Index:
        return pd.Index(self.lams, name="lam")

    def plot(self, term: str, ax: "Axes | None" = None) -> "Axes":
        """One coefficient against λ, with a line for each quantile."""
        ax = plots.by_quantile(self.coef(term), self.lams, "λ", term, ax)
        plots.lambda_axis(ax, self.lams)
        return ax

    def plot_effects(self, ax: "Axes | None" = None) -> "Axes":
        """Each individual's effect against λ."""
        effects = np.column_stack([fit.effects.to_numpy().ravel() for fit in self])
        return plots.effect_paths(self.lams, effects, ax)


@dataclass(frozen=True, eq=False, repr=False)
class Sweep(_Fits):
    """Fits under different quantile weights. ``sweep[k]`` used row k of ``sweep.weights``.

    >>> model = pq.PanelQR("lwage ~ union", wages, entity="nr", quantiles=[0.25, 0.75])
    >>> model.sweep_weights(pq.L1(0.5), [[1, 1], [1, 3]]).weights.iloc[1].tolist()
    [0.25, 0.75]
    """

    @property
    def weights(self) -> pd.DataFrame:
        """The quantile weights of each fit, rescaled to sum to one."""
        weights = [fit.loss.weights for fit in self]
        return pd.DataFrame(weights, self._index, self[0].loss.labels)

    def plot(self, term: str, against: Any = "own", ax: "Axes | None" = None) -> "Axes":
        """Each quantile's coefficient against its own weight, or against one quantile's."""
        weights = self.weights
        arguments.choice("against", against, ["own", *weights.columns.tolist()])
        x = weights.to_numpy() if against == "own" else weights[against].to_numpy()
        label = "Own weight" if against == "own" else f"Weight on {plots.column_name(against)}"
        return plots.by_quantile(self.coef(term), x, label, term, ax)


CRITERIA = {"bic": "BIC", "cv": "Held-out loss", "lamarche": "Relative variance of the slopes"}


@dataclass(frozen=True, eq=False, repr=False)
class Choice:
    """The chosen multiple ``lam`` of the penalty, its ``fit``, and the criterion's ``curve``.

    >>> choice = pq.PanelQR("lwage ~ union", wages, entity="nr").select(pq.L1(), by="lamarche")
    >>> choice.lam == choice.curve.criterion.idxmin()
    np.True_
    """

    by: str
    lam: float
    fit: Result
    curve: pd.DataFrame

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """The criterion against λ."""
        return plots.criterion(self.curve.criterion, self.lam, CRITERIA[self.by], ax)

    def __repr__(self) -> str:
        return f"<Choice by {self.by}: λ = {self.lam:.4g}, giving {self.fit.penalty!r}>"
