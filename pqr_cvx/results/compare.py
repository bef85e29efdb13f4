"""``pq.table``, ``pq.plot`` and ``pq.plot_coefficients``: several fits side by side."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pqr_cvx import validation
from pqr_cvx.errors import DataError
from pqr_cvx.report import tables
from pqr_cvx.results import figures, regression_table
from pqr_cvx.results.labels import Terms
from pqr_cvx.results.result import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Fits = Result | Sequence[Result] | Mapping[Any, Result]


def _by_name(fits: Any) -> dict[str, Any]:
    """A dict by its keys as text, or one item or a list under the names (1), (2) and so on."""
    if isinstance(fits, Mapping):
        return validation.by_name(fits)
    listed = fits if isinstance(fits, Iterable) and not isinstance(fits, str) else [fits]
    return {f"({k})": fit for k, fit in enumerate(listed, 1)}


def _results(fits: Any) -> dict[str, Result]:
    """The fits by name, or an error if anything else is among them."""
    named = _by_name(fits)
    if not named or not all(isinstance(fit, Result) for fit in named.values()):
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
    fits : Result, list or dict
        The fits. A dict's keys are the names to show.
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
    if not validation.switch("panels", panels):
        return regression_table.build({"": _results(fits)}, terms, digits, stars)
    stacked = {
        title: {"": panel} if isinstance(panel, Result) else _results(panel)
        for title, panel in _by_name(fits).items()
    }
    return regression_table.build(stacked or {"": _results(fits)}, terms, digits, stars)


def plot(
    fits: Fits, term: str, *, level: float = 0.95, method: str = "normal", ax: "Axes | None" = None
) -> "Axes":
    """One coefficient across the quantiles, for several fits.

    A fit that carries inference gets a band, and a least-squares fit is a horizontal line.

    >>> process = pq.QuantReg("foodexp ~ income", engel, quantiles=[0.25, 0.5, 0.75]).fit()
    >>> mean = pq.PooledLS("foodexp ~ income", engel).fit()
    >>> pq.plot({"Quantiles": process.asymptotic(), "Least squares": mean}, "income").get_ylabel()
    'Coefficient on income'
    """
    return figures.quantile_process(_results(fits), term, level, method, ax)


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
    ``method="uniform"`` covers all the coefficients of one fit and quantile at once.

    >>> formula = "lwage ~ C(year, Treatment(1983)):black | year"
    >>> fit = pq.PanelQR(formula, wages, "nr", quantiles=[0.25, 0.75], drop_absorbed=True).fit()
    >>> pq.plot_coefficients(fit, "year:black").get_ylabel()
    'Coefficient on black\\nrelative to 1983'
    """
    return figures.coefficients(_results(fits), terms, quantiles, level, method, ax)
