"""``pq.table``, ``pq.plot`` and ``pq.plot_coefficients``: several fits side by side."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import pandas as pd

from pqr_cvx import validation
from pqr_cvx.errors import DataError
from pqr_cvx.report import tables
from pqr_cvx.results import plot_data, regression_table, tidy_frames
from pqr_cvx.results.labels import Terms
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


def _are_frames(fits: Iterable[Any]) -> bool:
    """Whether they are tidy frames rather than results. A mixture is refused."""
    kinds = {isinstance(fit, pd.DataFrame) for fit in fits}
    if len(kinds) > 1:
        raise DataError("Pass results or frames, not both. fit.tidy() is a result's frame.")
    return kinds == {True}


def _results(fits: Any) -> dict[str, Any]:
    """The fits or frames by name, or an error if anything else is among them."""
    named = _by_name(fits)
    if not named or not all(isinstance(fit, Fit) for fit in named.values()):
        raise DataError(
            "Pass fitted results, such as model.fit() or choice.fit: one, a list, or a dict keyed "
            "by the names to show. A dict of dicts is a table with panels=True."
        )
    return named


def table(
    fits: Fits | Mapping[Any, Fits],
    terms: Terms = None,
    *,
    digits: int = 4,
    stars: bool = True,
    panels: bool = False,
) -> tables.Table:
    """A regression table with one column per fit and quantile.

    Parameters
    ----------
    fits : Result, DataFrame, list or dict
        The fits, or frames such as ``fit.statistics``. A dict's keys are the names to show.
    terms : str, list or dict, optional
        The rows, in order. A dict relabels them. ``"C(year)"`` stands for all of its dummies.
    digits : int
        The number of decimals.
    stars : bool
        Whether to mark p-values under 0.1, 0.05 and 0.01.
    panels : bool
        Whether to stack the fits under their names. Each may then be a dict of fits.

    Examples
    --------
    >>> model = pq.PanelQR("lwage ~ union + exper", wages, entity="nr")
    >>> both = pq.table({"FE": model.fit(), "Lasso": model.fit(pq.L1(0.5))}, {"union": "Union"})
    >>> both.to_markdown().splitlines()[0]
    '|  | FE, τ = 0.5 | Lasso, τ = 0.5 |'
    """
    validation.switch("stars", stars)
    titled = _by_name(fits) if validation.switch("panels", panels) else {}
    stacked = {
        title: {"": panel} if isinstance(panel, Fit) else _results(panel)
        for title, panel in titled.items()
    } or {"": _results(fits)}
    if _are_frames(fit for panel in stacked.values() for fit in panel.values()):
        return tidy_frames.table(stacked, terms, digits, stars)
    return regression_table.build(stacked, terms, digits, stars)


def plot(
    fits: Fits,
    term: str | None = None,
    *,
    level: float = 0.95,
    method: str = "normal",
    ax: "Axes | None" = None,
) -> "Axes":
    """One coefficient across the quantiles, for several fits.

    A fit that carries inference gets a band, and a least-squares fit is a horizontal line. Frames
    such as ``fit.statistics`` need no ``term`` if their terms are numbers: they make curves.

    >>> process = pq.QuantReg("foodexp ~ income", engel, quantiles=[0.25, 0.5, 0.75]).fit()
    >>> mean = pq.PooledLS("foodexp ~ income", engel).fit()
    >>> pq.plot({"Quantiles": process.asymptotic(), "Least squares": mean}, "income").get_ylabel()
    'Coefficient on income'
    """
    named = _results(fits)
    if _are_frames(named.values()):
        return tidy_frames.plot(named, term, (level, method), ax)
    if term is None:
        raise DataError('Name the coefficient, as in pq.plot(fits, "x").')
    return plot_data.quantile_process(named, term, level, method, ax)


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

    ``terms`` is as in ``table``, and by default is every slope. The dummies of a single term are
    drawn as an event study: along their levels, and measured from the base level, which is marked.
    One coefficient of fits named by whole numbers, such as horizons, is drawn along those.
    ``method="uniform"`` covers all the coefficients of one fit and quantile at once. Frames such as
    ``fit.statistics`` may take the place of fits, and bring their own intervals.

    >>> formula = "lwage ~ C(year, Treatment(1983)):black | year"
    >>> fit = pq.PanelQR(formula, wages, "nr", quantiles=[0.25, 0.75], drop_absorbed=True).fit()
    >>> pq.plot_coefficients(fit, "year:black").get_ylabel()
    'Coefficient on black\\nrelative to 1983'
    """
    named = _results(fits)
    if _are_frames(named.values()):
        return tidy_frames.coefficients(named, terms, quantiles, (level, method), ax)
    return plot_data.coefficients(named, terms, quantiles, level, method, ax)
