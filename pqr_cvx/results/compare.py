"""``pq.table``, ``pq.plot`` and ``pq.plot_coefficients``: several fits side by side."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias

import pandas as pd

from pqr_cvx import validation
from pqr_cvx.errors import DataError
from pqr_cvx.report import tables
from pqr_cvx.results import plot_data, regression_table, tidy_frames
from pqr_cvx.results.contrasts import DEFAULT_INTERVAL
from pqr_cvx.results.labels import Terms
from pqr_cvx.results.plot_data import Interval
from pqr_cvx.results.result import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Fit: TypeAlias = Result | pd.DataFrame  # a frame like tidy()'s, such as ``statistics``
Fits: TypeAlias = Fit | Sequence[Fit] | Mapping[Any, Fit]


def _by_name(fits: Any) -> dict[str, Any]:
    """A dict by its keys as text, or one item or a list under the names (1), (2) and so on."""
    if isinstance(fits, Mapping):
        return validation.by_name(fits)
    listed = (
        fits if isinstance(fits, Iterable) and not isinstance(fits, str | pd.DataFrame) else [fits]
    )
    return {f"({k})": fit for k, fit in enumerate(listed, 1)}


def _fits(fits: Any) -> dict[str, Any]:
    """The fits by name, or the checked frames. Anything else is refused."""
    named = _by_name(fits)
    if not named or not all(isinstance(fit, Fit) for fit in named.values()):
        raise DataError(
            "Pass fitted results, such as model.fit() or choice.fit: one, a list, or a dict keyed "
            "by the names to show. A dict of dicts is a table with panels=True."
        )
    return tidy_frames.checked(named) if _are_frames(named.values()) else named


def _are_frames(fits: Iterable[Any], interval: Interval = DEFAULT_INTERVAL) -> bool:
    """Whether they are frames rather than results. A mixture, or new intervals, are refused."""
    kinds = {isinstance(fit, pd.DataFrame) for fit in fits}
    if len(kinds) > 1:
        raise DataError("Pass results or frames, not both. fit.tidy() is a result's frame.")
    if kinds == {True} and interval != DEFAULT_INTERVAL:
        raise DataError(
            "A frame brings its own intervals. Pass level= and method= where it is made, as in "
            "fit.tidy_statistics(level=0.9)."
        )
    return kinds == {True}


def table(
    fits: Fits | Mapping[Any, Fits],
    terms: Terms = None,
    *,
    quantiles: Any = None,
    digits: int = 4,
    stars: bool = True,
    panels: bool = False,
    title: str = "",
    notes: str | Sequence[str] = (),
    replace_notes: bool = False,
) -> tables.Table:
    """A regression table with one column per fit and quantile.

    Parameters
    ----------
    fits : Result, DataFrame, list or dict
        The fits, or frames such as ``fit.statistics``. A dict's keys are the names to show.
    terms : str, list or dict, optional
        The rows, in order. A dict relabels them. ``"C(year)"`` stands for all of its dummies.
        The dict may also relabel the rows below the coefficients, such as ``"nr effects"``.
    quantiles : float or list of float, optional
        Which of the fitted quantiles to show, in order. A least-squares fit keeps its column.
    digits : int
        The number of decimals.
    stars : bool
        Whether to mark p-values under 0.1, 0.05 and 0.01.
    panels : bool
        Whether to stack the fits under their names. Each may then be a dict of fits.
    title : str
        A line above the table.
    notes : str or list of str
        Your own notes. They go before those on the method.
    replace_notes : bool
        Whether ``notes`` are the only notes.

    Returns
    -------
    Table
        It prints, and ``save`` writes it to a file.

    Notes
    -----
    Rows below the coefficients describe the fits, where any has them: the outcome if it differs,
    the effects, instruments, weights, clusters, loss, penalty, constraints and jackknife, and the
    sample's size and fit. Effects are "Yes", "No", "Shared" by the quantiles, "Penalized" or
    "Grouped", and a set of dummies that ``terms`` leaves out is listed among them. With ``panels``,
    a row that is the same in every panel stands once, at the foot.

    The notes say how the standard errors were made, and why a term that is shown has none, is
    missing, rests on the penalty, or is far from its reference fit. They repeat an estimator's own
    warnings, such as that of weak instruments.

    Examples
    --------
    >>> model = pq.PanelQR("lwage ~ union + exper", wages, entity="nr")
    >>> both = pq.table({"FE": model.fit(), "Lasso": model.fit(pq.L1(0.5))}, {"union": "Union"})
    >>> both.to_markdown().splitlines()[0]
    '|  | FE, τ = 0.5 | Lasso, τ = 0.5 |'
    """
    validation.switch("stars", stars)
    own_notes: list[Any] = list(notes) if isinstance(notes, list | tuple) else [notes]
    if not all(isinstance(text, str) for text in (title, *own_notes)):
        raise DataError("title is text, and notes is text or a list of texts.")
    titled = _by_name(fits) if validation.switch("panels", panels) else {}
    stacked = {
        name: _fits({"": panel} if isinstance(panel, Fit) else panel)
        for name, panel in titled.items()
    } or {"": _fits(fits)}
    if _are_frames(fit for panel in stacked.values() for fit in panel.values()):
        built = regression_table.of_frames(stacked, terms, quantiles, digits, stars)
    else:
        built = regression_table.of_fits(stacked, terms, quantiles, digits, stars)
    kept = [] if validation.switch("replace_notes", replace_notes) else built.notes
    return replace(built, title=title, notes=[*own_notes, *kept])


def plot(
    fits: Fits,
    term: Terms = None,
    *,
    level: float = 0.95,
    method: str = "normal",
    ax: Any = None,
) -> Any:
    """Coefficients against τ, with a line and a confidence band for each fit.

    Parameters
    ----------
    fits : Result, DataFrame, list or dict
        The fits, or frames such as ``fit.statistics``. A dict's keys are the names in the legend.
    term : str, list or dict, optional
        One coefficient, or several for a grid, named as in ``table``. The default is all of them.
    level : float
        The coverage of the bands.
    method : {"normal", "percentile", "uniform"}
        The kind of band. "uniform" covers all the quantiles of one coefficient at once.
    ax : Axes or array of Axes, optional
        Where to draw, with one for each coefficient. The default is a new figure.

    Returns
    -------
    Figure or Axes
        The figure of a grid, or the axes if ``term`` is the name of one coefficient.

    Notes
    -----
    A fit without standard errors has no band, and a least-squares fit is a horizontal line. A fit
    is left out of the panel of a coefficient that it lacks. A grid holds up to 60 coefficients.

    Frames bring their own intervals. If their terms are all numbers and none is named, they are
    drawn on one axes, as a curve over those numbers for each quantile.

    Examples
    --------
    >>> process = pq.QuantReg("foodexp ~ income", engel, quantiles=[0.25, 0.5, 0.75]).fit()
    >>> mean = pq.PooledLS("foodexp ~ income", engel).fit()
    >>> figure = pq.plot({"Quantiles": process.asymptotic(), "Least squares": mean})
    >>> [ax.get_title() for ax in figure.axes]
    ['Intercept', 'income']
    """
    named, interval = _fits(fits), (level, method)
    if _are_frames(named.values(), interval):
        return plot_data.frames_process(named, term, ax)
    return plot_data.quantile_process(named, term, interval, ax)


def plot_coefficients(
    fits: Fits,
    terms: Terms = None,
    *,
    quantiles: Any = None,
    level: float = 0.95,
    method: str = "normal",
    ax: "Axes | None" = None,
) -> "Axes":
    """Many coefficients side by side with their intervals, for each fit and quantile.

    Parameters
    ----------
    fits : Result, DataFrame, list or dict
        The fits, or frames such as ``fit.statistics``, which bring their own intervals.
    terms : str, list or dict, optional
        The coefficients, named as in ``table``. The default is every slope.
    quantiles : float or list of float, optional
        Which of the fitted quantiles to draw. The default is all of them.
    level : float
        The coverage of the intervals.
    method : {"normal", "percentile", "uniform"}
        The kind of interval. "uniform" covers all the coefficients of one fit and quantile at once.
    ax : Axes, optional
        Where to draw. The default is a new figure.

    Returns
    -------
    Axes

    Notes
    -----
    The dummies of a single term are drawn as an event study: along their levels, and measured from
    the base level, which is marked. ``"rel"`` will do for ``C(rel, Treatment(-1))``. Under shared
    effects, a table also has a row for the base level, which says how the gap in that period
    differs across quantiles. The other rows are changes from it, as in the plot.

    One coefficient of fits that are named by whole numbers, such as horizons, is drawn along those.

    Examples
    --------
    >>> formula = "lwage ~ C(year, Treatment(1983)):black | year"
    >>> fit = pq.PanelQR(formula, wages, "nr", quantiles=[0.25, 0.75], drop_absorbed=True).fit()
    >>> pq.plot_coefficients(fit, "year:black").get_ylabel()
    'Coefficient on black\\nrelative to 1983'
    """
    named, interval = _fits(fits), (level, method)
    if _are_frames(named.values(), interval):
        return plot_data.frames_coefficients(named, terms, quantiles, ax)
    return plot_data.coefficients(named, terms, quantiles, interval, ax)
