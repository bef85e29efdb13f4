"""Several fits side by side."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pqr_cvx import validation
from pqr_cvx.errors import DataError
from pqr_cvx.report import plots, tables
from pqr_cvx.results import regression_table, side_by_side
from pqr_cvx.results.labels import TermsShown
from pqr_cvx.results.result import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Fits = Result | Sequence[Result] | Mapping[Any, Result]


def _keyed(fits: Any) -> dict[str, Any]:
    if isinstance(fits, Mapping):
        return validation.by_name(fits)
    listed = fits if isinstance(fits, Iterable) and not isinstance(fits, str) else [fits]
    return {f"({k})": fit for k, fit in enumerate(listed, 1)}


def _named(fits: Any) -> dict[str, Result]:
    named = _keyed(fits)
    if not named or not all(isinstance(fit, Result) for fit in named.values()):
        raise DataError(
            "Pass fitted results, such as model.fit() or choice.fit: one, a list, or a dict keyed "
            "by the names to show. A dict of dicts is a table with panels=True."
        )
    return named


def table(
    fits: Fits | Mapping[Any, Fits],
    terms: TermsShown = None,
    *,
    digits: int = 4,
    stars: bool = True,
    panels: bool = False,
) -> tables.Table:
    """A regression table with one column per fit and quantile.

    ``terms`` picks and orders the rows; as a dict it also relabels them. ``"C(year)"`` stands for
    all its dummies. ``panels=True`` stacks the fits one above another under their names, and each
    may then be a dict of fits. The ``Table`` converts to text, HTML, Markdown, LaTeX and CSV.

    >>> model = pq.PanelQR("lwage ~ union + exper", wages, entity="nr")
    >>> both = pq.table({"FE": model.fit(), "Lasso": model.fit(pq.L1(0.5))}, {"union": "Union"})
    >>> both.to_markdown().splitlines()[0]
    '|  | FE, τ = 0.5 | Lasso, τ = 0.5 |'
    """
    if not panels:
        return regression_table.build({"": _named(fits)}, terms, digits, stars)
    stacked = {
        title: {"": panel} if isinstance(panel, Result) else _named(panel)
        for title, panel in _keyed(fits).items()
    }
    return regression_table.build(stacked or {"": _named(fits)}, terms, digits, stars)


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
    named = _named(fits)
    bands = side_by_side.intervals_for(named, (level, method))
    processes = {name: fit._process(term, *bands[name]) for name, fit in named.items()}
    return plots.process(processes, term, ax)


def plot_coefficients(
    fits: Fits,
    terms: TermsShown = None,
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
    return side_by_side.plot(_named(fits), terms, quantiles, (level, method), ax)
