"""Several fits side by side."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from pqr_cvx import arguments
from pqr_cvx.errors import DataError
from pqr_cvx.report import plots, tables
from pqr_cvx.results.result import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Fits = Result | Sequence[Result] | Mapping[str, Result]


def _named(fits: Fits) -> dict[str, Result]:
    if not isinstance(fits, Mapping):
        listed = fits if isinstance(fits, Iterable) else [fits]
        fits = {f"({k})": fit for k, fit in enumerate(listed, 1)}
    if not fits or not all(isinstance(fit, Result) for fit in fits.values()):
        raise DataError(
            "Pass fitted results, such as model.fit() or choice.fit: one, a list, or a dict keyed "
            "by the names to show."
        )
    return {str(name): fit for name, fit in fits.items()}


def _rows(asked: Sequence[str] | Mapping[str, str], known: list[str]) -> dict[str, str]:
    """Each coefficient to show, and its label. The dummies of a relabelled term add their level."""
    rows = {}
    for term in asked:
        found = [known[j] for j in arguments.positions(term, known)]
        for name in found:
            if not isinstance(asked, Mapping):
                rows[name] = name if len(found) > 1 else term
            elif len(found) > 1:
                rows[name] = f"{asked[term]}: {', '.join(arguments.LEVEL.findall(name))}"
            else:
                rows[name] = str(asked[term])
    return rows


def table(
    fits: Fits,
    terms: Sequence[str] | Mapping[str, str] | None = None,
    *,
    digits: int = 4,
    stars: bool = True,
) -> tables.Table:
    """A regression table with one column per fit and quantile.

    ``terms`` picks and orders the rows; as a dict it also relabels them. ``"C(year)"`` stands for
    all its dummies. The ``Table`` has ``to_text``, ``to_html``, ``to_markdown`` and ``to_latex``.

    >>> model = pq.PanelQR("lwage ~ union + exper", wages, entity="nr")
    >>> both = pq.table({"FE": model.fit(), "Lasso": model.fit(pq.L1(0.5))}, {"union": "Union"})
    >>> both.to_markdown().splitlines()[0]
    '|  | FE, τ = 0.5 | Lasso, τ = 0.5 |'
    """
    named = _named(fits)
    known = list(dict.fromkeys(term for fit in named.values() for term in fit.sample.panel.terms))
    rows = _rows(known if terms is None else [terms] if isinstance(terms, str) else terms, known)
    columns = [(name, column) for name, fit in named.items() for column in fit.to_list()]
    r2 = {name: fit.pseudo_r2 for name, fit in named.items()}
    footer = [
        ["Observations", *(f"{c.fit.nobs:,}" for _, c in columns)],
        ["Individuals", *(f"{c.fit.n_entities:,}" * bool(c.fit.sample.entity) for _, c in columns)],
        ["Penalty", *(repr(c.fit.penalty) if c.fit.penalty else "" for _, c in columns)],
        ["(Pseudo-)R²", *(f"{r2[name][c.quantile]:.3f}" for name, c in columns)],
    ]
    methods: dict[str, list[str]] = {}
    for name, fit in named.items():
        if fit.uncertainty:
            methods.setdefault(fit.uncertainty.description, []).append(name)
    notes = ["Standard errors in parentheses."] * bool(methods)
    notes += [f"{arguments.listing(names)}: {method}." for method, names in methods.items()]
    notes += [
        f"{name}: identified only by the penalty: {arguments.listing(resting)}."
        for name, fit in named.items()
        if (resting := [rows[term] for term in fit.rests_on_penalty if term in rows])
    ]
    return tables.Table(
        header=[
            ["", *(name for name, _ in columns)],
            ["", *(c.name for _, c in columns)],
        ],
        body=tables.coefficient_rows([c.frame for _, c in columns], rows, digits, stars),
        footer=[row for row in footer if any(row[1:])],
        notes=notes + [tables.STAR_NOTE] * (stars and bool(methods)),
    )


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
    named, frames = _named(fits), {}
    banded = any(fit.uncertainty for fit in named.values())
    for name, fit in named.items():
        # With no band at all to draw, the fit itself refuses a level or a method.
        band = (0.95, "normal") if banded and not fit.uncertainty else (level, method)
        frames[name] = fit._term_frame(term, *band)
    return plots.process(frames, term, ax)
