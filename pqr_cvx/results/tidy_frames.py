"""Tables and plots of frames like ``tidy()``'s: from ``statistics``, ``lincom`` or ``nlcom``."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any

import pandas as pd

from pqr_cvx import validation
from pqr_cvx.errors import DataError
from pqr_cvx.report import plots, tables
from pqr_cvx.results import contrasts, regression_table
from pqr_cvx.results.labels import Terms
from pqr_cvx.results.plot_data import Interval

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Frames = Mapping[str, pd.DataFrame]  # by the name to show
BAND = ["estimate", "conf_low", "conf_high"]
COLUMNS = ["term", "quantile", *BAND, "std_error", "p_value"]


def table(panels: Mapping[str, Frames], terms: Terms, digits: int, stars: bool) -> tables.Table:
    """A row for each term, and a column for each frame and quantile."""
    validation.count("digits", digits, 0)
    stacked = {title: _stacked(frames) for title, frames in panels.items()}
    everything = pd.concat(stacked.values())
    shown = _shown(everything, terms)
    pairs = everything[["name", "heading"]].drop_duplicates()
    columns = [(name, h) for name, own in pairs.groupby("name", sort=False) for h in own.heading]

    body: list[tables.Row] = []
    for title, rows in stacked.items():
        if title:
            body.append([title, *[None] * len(columns)])
        cells: dict[Any, regression_table.Cells] = {column: {} for column in columns}
        for row in rows.to_dict("records"):
            numbers = row["estimate"], row["std_error"], row["p_value"]
            cell = regression_table.printed(*numbers, digits, stars)
            cells[row["name"], row["heading"]][row["term"]] = cell
        body += regression_table.coefficient_rows(list(cells.values()), shown)

    header = [["", *line] for line in zip(*columns, strict=True) if any(line)] or [["", "Estimate"]]
    notes = ["Standard errors in parentheses.", *[tables.STAR_NOTE] * stars]
    return tables.Table(header, body, notes=notes if everything.std_error.notna().any() else [])


def plot(frames: Frames, term: str | None, interval: Interval, ax: Axes | None) -> Axes:
    """One term against τ or, if none is named, curves over the terms, which must be numbers."""
    _refuse_other(interval)
    rows = _stacked(frames)
    if term is None:
        rows["position"] = pd.to_numeric(rows.term, errors="coerce")
        if rows.position.isna().any():
            raise DataError(
                "These terms are not all numbers, so they make no curve. Name one to draw against "
                "τ, or use pq.plot_coefficients."
            )
        return plots.curves(_series(rows), _variable(frames), ax)
    rows, processes = rows[rows.term.isin(_shown(rows, term))], {}
    for name, own in rows.groupby("name", sort=False):
        taus = pd.to_numeric(own["quantile"], errors="coerce").dropna().to_numpy()
        processes[str(name)] = plots.Process("quantile", taus if len(taus) else None, own[BAND])
    return plots.quantile_process(processes, str(term), ax)


def coefficients(
    frames: Frames, terms: Terms, quantiles: Any, interval: Interval, ax: Axes | None
) -> Axes:
    """Points with their intervals: along the terms if those are numbers, or else one to a row."""
    _refuse_other(interval)
    rows = _stacked(frames)
    if quantiles is not None:
        wanted = validation.quantiles(quantiles).tolist()
        for tau in wanted:
            validation.choice("quantiles", tau, rows["quantile"].dropna().unique().tolist())
        rows = rows[rows["quantile"].isin(wanted)]
    shown = _shown(rows, terms)
    rows = rows[rows.term.isin(shown)]
    numbers = pd.to_numeric(rows.term, errors="coerce")
    if isinstance(terms, Mapping) or numbers.isna().any():
        return plots.intervals_by_term(_series(rows.assign(position=rows.term)), shown, ax)
    series, levels = _series(rows.assign(position=numbers)), sorted(set(numbers))
    return plots.intervals_by_level(series, levels, _variable(frames), "Estimate", ax)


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


def _heading(tau: Any) -> str:
    if pd.isna(tau):
        return ""
    return f"τ = {tau:g}" if isinstance(tau, Real) else str(tau)


def _shown(rows: pd.DataFrame, terms: Any) -> dict[str, str]:
    """The label of each term to show, in order."""
    known = rows.term.unique().tolist()
    if terms is None:
        return {term: term for term in known}
    asked = [terms] if isinstance(terms, str) or not isinstance(terms, Iterable) else terms
    return {
        known[j]: str(terms[term]) if isinstance(terms, Mapping) else known[j]
        for term in asked
        for j in validation.positions(str(term), known)
    }


def _series(rows: pd.DataFrame) -> list[plots.Points]:
    groups = rows.groupby(["name", "heading"], sort=False)
    return [plots.Points(str(name), str(heading), own, []) for (name, heading), own in groups]


def _variable(frames: Frames) -> str:
    return str(next(iter(frames.values())).attrs.get("variable", ""))


def _refuse_other(interval: Interval) -> None:
    if interval != contrasts.DEFAULT_INTERVAL:
        raise DataError(
            "A frame brings its own intervals. Pass level= and method= where it is made, as in "
            "fit.tidy_statistics(level=0.9)."
        )
