"""Many fits of one model: a path in λ, a sweep of quantile weights, and a choice of penalty."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pqr_cvx import validation
from pqr_cvx.arrays import Array
from pqr_cvx.errors import DataError, InferenceError
from pqr_cvx.inference.bootstrap import Plan
from pqr_cvx.model import penalty_targets
from pqr_cvx.model.blocks import EFFECTS
from pqr_cvx.report import plots
from pqr_cvx.results.result import Result
from pqr_cvx.tuning.select import Selection

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False, repr=False)
class _Fits:
    """A sequence of fits with the same terms and quantiles."""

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
        j = validation.position(term, self[0].panel.terms)
        values = [fit.estimate.reported[j] for fit in self]
        return pd.DataFrame(values, self._index, self[0].params.columns)

    def tidy(self) -> pd.DataFrame:
        """One row per fit, term and quantile."""
        frame = pd.concat([fit.tidy() for fit in self], ignore_index=True)
        frame.insert(0, self._index.name, self._index.repeat(self[0].params.size))
        return frame

    def _lines(self, term: str) -> pd.DataFrame:
        """``coef``, with columns named for a legend."""
        return self.coef(term).set_axis(self[0].loss.headings, axis=1)


@dataclass(frozen=True, eq=False, repr=False)
class Path(_Fits):
    """Fits along a grid of λ, from ``model.path``. ``path[k]`` is the fit at ``path.lams[k]``.

    Attributes
    ----------
    fits : tuple of Result
        The fits, in the order of ``lams``.
    lams : ndarray
        The multiples of the penalty.

    Notes
    -----
    ``plot_effects`` thins more than 1,000 paths to evenly spaced ranks.

    Examples
    --------
    >>> path = pq.PanelQR("lwage ~ union", wages, entity="nr").path(pq.L1(), lams=[0, 5])
    >>> path[1].zero_effects, path.coef("union").shape
    (545, (2, 1))
    """

    lams: Array

    @property
    def _index(self) -> pd.Index:
        return pd.Index(self.lams, name="lam")

    def plot(self, term: str, ax: "Axes | None" = None) -> "Axes":
        """One coefficient against λ, with a line for each quantile.

        Parameters
        ----------
        term : str
            The coefficient.
        ax : Axes, optional
            Where to draw. The default is a new figure.
        """
        ax = plots.lines_by_quantile(self._lines(term), self.lams, "λ", term, ax)
        plots.lambda_axis(ax, self.lams)
        return ax

    def plot_effects(self, ax: "Axes | None" = None, *, on: Any = None) -> "Axes":
        """The effects or slopes against λ, with a line for each.

        Parameters
        ----------
        ax : Axes, optional
            Where to draw. The default is a new figure.
        on : str or list of str, optional
            As in a penalty: a block, a term or "slopes". The default is what the penalty's first
            term is on.
        """
        first = self[0]
        if on is None:
            on = first.penalty.parts[0].on if first.penalty else EFFECTS
        on = tuple(on) if isinstance(on, list) else on
        if terms := penalty_targets.term_positions(on, first.panel):
            label, values = "Slope", [fit.estimate.params[terms] for fit in self]
            if len(terms) <= len(plots.COLOURS):  # few enough for a legend
                names = [first.panel.terms[j] for j in terms]
                return plots.slope_paths(self.lams, np.array(values), names, ax)
        elif on == penalty_targets.SLOPES:
            raise DataError("This model has no slopes to plot.")
        else:
            names = list(penalty_targets.names(on))
            label = first.block(on)[0].caption if isinstance(on, str) else ", ".join(names)
            values = [np.concatenate([_values(fit, name) for name in names], None) for fit in self]
        paths = np.column_stack([v.ravel() for v in values])
        return plots.effect_paths(self.lams, paths, label, ax)


def _values(fit: Result, name: str) -> Array:
    """The values of a block, or of a term's coefficients."""
    terms = penalty_targets.term_positions(name, fit.panel)
    return fit.estimate.params[terms] if terms else fit.block(name)[1]


@dataclass(frozen=True, eq=False, repr=False)
class Sweep(_Fits):
    """Fits under different quantile weights, from ``model.sweep_weights``.

    Attributes
    ----------
    fits : tuple of Result
        The fits. ``sweep[k]`` used row k of ``sweep.weights``.

    Examples
    --------
    >>> model = pq.PanelQR("lwage ~ union", wages, entity="nr", quantiles=[0.25, 0.75])
    >>> model.sweep_weights(pq.L1(0.5), [[1, 1], [1, 3]]).weights.iloc[1].tolist()
    [0.25, 0.75]
    """

    @property
    def weights(self) -> pd.DataFrame:
        """The quantile weights of each fit, rescaled to sum to one."""
        weights = [fit.loss.weights for fit in self]
        return pd.DataFrame(weights, self._index, self[0].params.columns)

    def plot(self, term: str, against: Any = "own", ax: "Axes | None" = None) -> "Axes":
        """One coefficient against the quantile weights, with a line for each quantile.

        Parameters
        ----------
        term : str
            The coefficient.
        against : "own" or float
            Whether each line runs along its own quantile's weight, or along this quantile's.
        ax : Axes, optional
            Where to draw. The default is a new figure.
        """
        weights = self.weights
        validation.choice("against", against, ["own", *weights.columns.tolist()])
        x = weights.to_numpy() if against == "own" else weights[against].to_numpy()
        label = "Own weight" if against == "own" else f"Weight on τ = {against:g}"
        return plots.lines_by_quantile(self._lines(term), x, label, term, ax)


@dataclass(frozen=True, eq=False, repr=False)
class Choice:
    """The best of several penalties or models, from ``model.select`` or ``pq.select``.

    Attributes
    ----------
    by : str
        The name of the criterion.
    fit : Result
        The fit of the ``best`` candidate, on the whole sample.
    curve : DataFrame
        A row for each candidate, with its ``criterion``. The least is the best.

    Examples
    --------
    >>> choice = pq.PanelQR("lwage ~ union", wages, entity="nr").select(pq.L1(), by="lamarche")
    >>> choice.lam == choice.curve.criterion.idxmin()
    np.True_
    """

    by: str
    selection: Selection
    position: int  # of the best candidate
    fit: Result
    curve: pd.DataFrame

    @property
    def best(self) -> Any:
        """The chosen multiple of a penalty, key of a dict, or position in a list."""
        return self.selection.candidates.keys[self.position]

    @property
    def lam(self) -> float:
        """The chosen multiple of the penalty. Among candidates, their one number, or else NaN."""
        numbers = self.selection.candidates.places[self.position].numbers
        return numbers[0] if len(numbers) == 1 else np.nan

    @property
    def at_edge(self) -> bool:
        """Whether the best lies at an end of the values tried, so that a better may lie beyond."""
        return self.selection.candidates.edge(self.position) is not None

    def bootstrap(self, reps: int = Plan.reps, **options: Any) -> Result:
        """``fit``, with standard errors from draws that each repeat the choice.

        The candidates stay as they are, and the reference fit keeps the chosen penalty.

        Parameters
        ----------
        reps : int
            The number of draws.
        **options
            The other arguments of ``Result.bootstrap``.
        """
        rule = self.selection.rule
        if not rule.repeatable:
            raise InferenceError(
                f'Repeating {rule} would put a bootstrap inside every draw. Choose with by="cv", '
                "or hold λ fixed with choice.fit.bootstrap()."
            )
        return self.fit.resampled(self.selection, Plan(reps, **options))

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """The criterion: a curve in λ, a map over two λs, or families side by side."""
        candidates, label = self.selection.candidates, self.selection.rule.label
        if candidates.multiples:
            return plots.criterion(self.curve.criterion, self.lam, label, ax)
        return plots.criterion_by_candidate(candidates.places, self.curve, self.position, label, ax)

    def __repr__(self) -> str:
        candidates = self.selection.candidates
        best = f"λ = {self.lam:.4g}" if candidates.multiples else repr(self.best)
        edge = ", at the edge of the grid" if self.at_edge else ""
        penalty = "" if self.fit.penalty is None else f", giving {self.fit.penalty!r}"
        return f"<Choice by {self.selection.rule}: {best}{edge}{penalty}>"
