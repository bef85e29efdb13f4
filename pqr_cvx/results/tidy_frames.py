"""Tables and plots of frames like ``tidy()``'s: from ``statistics``, ``lincom`` or ``nlcom``."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any

import pandas as pd

from pqr_cvx import validation
from pqr_cvx.errors import DataError
from pqr_cvx.report import plots, tables
from pqr_cvx.report.cells import Row
from pqr_cvx.results import contrasts, labels, regression_table
from pqr_cvx.results.labels import Terms
from pqr_cvx.results.plot_data import Interval

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Frames = Mapping[str, pd.DataFrame]  # by the name to show
BAND = ["estimate", "conf_low", "conf_high"]
COLUMNS = ["term", "quantile", *BAND, "std_error", "p_value"]


def table(
    panels: Mapping[str, Frames], terms: Terms, quantiles: Any, digits: int, stars: bool
) -> tables.Table:
    """A row for each term, and a column for each frame and quantile."""
    validation.count("digits", digits, 0)
    stacked = {title: _stacked(frames) for title, frames in panels.items()}
    everything = _at_quantiles(pd.concat(stacked.values()), quantiles)
    pairs = everything[["name", "heading"]].drop_duplicates()
    columns = [(name, h) for name, own in pairs.groupby("name", sort=False) for h in own.heading]

    body: list[Row] = []
    for title, rows in stacked.items():
        if title:
            body.append([title, *[None] * len(columns)])
        cells: dict[Any, regression_table.Cells] = defaultdict(dict)
        for row in rows.to_dict("records"):
            numbers = row["estimate"], row["std_error"], row["p_value"]
            cell = regression_table.printed(*numbers, digits, stars)
            cells[row["name"], row["heading"]][row["term"]] = cell
        shown = _shown(everything, terms, _axis_labels(panels[title])[0])
        body += regression_table.coefficient_rows([cells[c] for c in columns], shown)

    header = [["", *line] for line in zip(*columns, strict=True) if any(line)] or [["", "Estimate"]]
    notes = ["Standard errors in parentheses.", *[tables.STAR_NOTE] * stars]
    return tables.Table(header, body, notes=notes if everything.std_error.notna().any() else [])


def plot(frames: Frames, terms: Terms, interval: Interval, ax: Any) -> Any:
    """Terms against τ or, if none is named and they are all numbers, curves over them."""
    _refuse_other(interval)
    rows = _stacked(frames)
    variable, estimand = _axis_labels(frames)
    numbers = pd.to_numeric(rows.term, errors="coerce")
    if terms is None and numbers.notna().all():
        return plots.curves(_series(rows.assign(position=numbers)), variable, estimand, ax)
    shown = _shown(rows, terms, variable)
    plots.require_grid_size(len(shown))
    rows = rows[rows.term.isin(shown)]
    panels = [(label, _processes(rows[rows.term == term])) for term, label in shown.items()]
    if isinstance(terms, str | Real) and len(panels) == 1:
        ((label, by_frame),) = panels
        return plots.quantile_process(by_frame, f"{estimand}: {label}", ax)
    return plots.process_grid(panels, rows["name"].unique().tolist(), estimand, ax)


def _processes(rows: pd.DataFrame) -> plots.Processes:
    """One term's rows, by frame. A row with no quantile is drawn as a mean is."""
    processes = {}
    for name, own in rows.groupby("name", sort=False):
        taus = pd.to_numeric(own["quantile"], errors="coerce").dropna().to_numpy()
        processes[str(name)] = plots.Process("quantile", taus if len(taus) else None, own[BAND])
    return processes


def coefficients(
    frames: Frames, terms: Terms, quantiles: Any, interval: Interval, ax: Axes | None
) -> Axes:
    """Points with their intervals: along the terms if those are numbers, or else one to a row."""
    _refuse_other(interval)
    rows = _at_quantiles(_stacked(frames), quantiles)
    shown = _shown(rows, terms)
    rows = rows[rows.term.isin(shown)]
    numbers = pd.to_numeric(rows.term, errors="coerce")
    if isinstance(terms, Mapping) or numbers.isna().any():
        return plots.intervals_by_term(_series(rows.assign(position=rows.term)), shown, ax)
    series, levels = _series(rows.assign(position=numbers)), sorted(set(numbers))
    return plots.intervals_by_level(series, levels, *_axis_labels(frames), ax)


def _stacked(frames: Frames) -> pd.DataFrame:
    """The frames as one, with each row's frame ``name`` and its quantile's ``heading``."""
    parts = []
    for name, frame in frames.items():
        if frame.empty or not {"term", "estimate"} <= set(frame.columns):
            raise DataError("A frame needs rows, and columns term and estimate as in fit.tidy().")
        part = frame.reindex(columns=COLUMNS).astype({"term": str})
        if part.duplicated(["term", "quantile"]).any():
            raise DataError("A frame needs one row for each term and quantile.")
        parts.append(part.assign(name=name, heading=[_heading(tau) for tau in part["quantile"]]))
    return pd.concat(parts, ignore_index=True)


def _at_quantiles(rows: pd.DataFrame, quantiles: Any) -> pd.DataFrame:
    """The rows at these quantiles, in their order, then those that belong to no one quantile."""
    if quantiles is None:
        return rows
    taus = rows["quantile"]
    wanted = labels.quantiles(quantiles, taus.dropna().tolist())
    parts = pd.concat([*(rows[taus == tau] for tau in wanted), rows[taus.isna()]])
    return pd.concat(parts[parts["name"] == name] for name in rows["name"].unique())


def _heading(tau: Any) -> str:
    if pd.isna(tau):
        return ""
    return f"τ = {tau:g}" if isinstance(tau, Real) else str(tau)


def _shown(rows: pd.DataFrame, terms: Any, variable: str = "") -> dict[str, str]:
    """The label of each term to show, in order. The terms may be values of a variable."""
    known = rows.term.unique().tolist()
    default = [f"{variable} = {term}" if variable else term for term in known]
    if terms is None:
        return dict(zip(known, default, strict=True))
    asked = [terms] if isinstance(terms, str) or not isinstance(terms, Iterable) else terms
    return {
        known[j]: str(terms[term]) if isinstance(terms, Mapping) else default[j]
        for term in asked
        for j in validation.positions(str(term), known)
    }


def _series(rows: pd.DataFrame) -> list[plots.Points]:
    groups = rows.groupby(["name", "heading"], sort=False)
    return [plots.Points(str(name), str(heading), own, []) for (name, heading), own in groups]


def _axis_labels(frames: Frames) -> tuple[str, str]:
    """What the terms are values of, and what is estimated, where the frames all say the same."""

    def common(key: str) -> str:
        values = {str(frame.attrs.get(key, "")) for frame in frames.values()}
        return values.pop() if len(values) == 1 else ""

    return common("variable"), common("estimand") or "Estimate"


def _refuse_other(interval: Interval) -> None:
    if interval != contrasts.DEFAULT_INTERVAL:
        raise DataError(
            "A frame brings its own intervals. Pass level= and method= where it is made, as in "
            "fit.tidy_statistics(level=0.9)."
        )
