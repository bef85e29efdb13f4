"""The numbers behind each plot of a fit. ``report.plots`` draws them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import pandas as pd

from pqr_cvx import validation
from pqr_cvx.data.formula import INTERCEPT
from pqr_cvx.errors import DataError
from pqr_cvx.model.losses import MEAN
from pqr_cvx.report import plots
from pqr_cvx.report.plots import Points
from pqr_cvx.results import contrasts, labels

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from pqr_cvx.results.result import Result

Interval = tuple[float, str]  # its level and method
DEFAULT_BINS = 40


def effects(fit: Result, on: str, bins: Any, ax: Axes | None) -> Axes:
    """A block of effects: level by level if they are periods or few, and else as a histogram."""
    if isinstance(bins, str) and bins in fit.blocks:
        raise DataError(f"Name the block with on=, as in plot_effects(on={bins!r}).")
    block, values = fit.block(on)
    frame = pd.DataFrame(values, block.labels, ["shared"] if block.shared else fit.loss.headings)
    periods = fit.panel.source.period_labels
    are_periods = periods is not None and block.name == periods.name
    are_few = block.factor and not block.factor.nested and block.size <= plots.MAX_LEVELS
    if bins is None and (are_periods or are_few):
        return plots.effects_by_level(frame, block.name, ax)
    counted = "Levels" if block.factor else "Individuals"
    return plots.histogram(
        frame, DEFAULT_BINS if bins is None else bins, block.caption, counted, ax
    )


def quantile_process(
    fits: Mapping[str, Result], terms: labels.Terms, level: float, method: str, ax: Any
) -> Any:
    """Coefficients against τ, for each fit: one on its axes, or several in a grid."""
    shown = labels.select(terms, list(fits.values()))
    plots.require_grid_size(len(shown))
    drawn, intervals = _drawn(fits, shown), _intervals(fits, level, method)

    def processes(term: str) -> plots.Processes:
        having = (name for name in fits if term in drawn[name])
        return {name: _process(fits[name], term, intervals[name]) for name in having}

    panels = [(label, processes(term)) for term, label in shown.items()]
    if isinstance(terms, str) and len(panels) == 1:
        ((label, by_fit),) = panels
        return plots.quantile_process(by_fit, f"Coefficient on {label}", ax)
    return plots.process_grid(panels, list(fits), "Coefficient", ax)


def _process(fit: Result, term: str, interval: Interval) -> plots.Process:
    loss, j = fit.loss, fit.panel.terms.index(term)
    frame = contrasts.band(fit, [{(j, k): 1.0} for k in range(len(loss.labels))], *interval)
    return plots.Process(loss.estimand, None if loss.estimand == MEAN else loss.quantiles, frame)


def coefficients(
    fits: Mapping[str, Result],
    terms: labels.Terms,
    quantiles: Any,
    level: float,
    method: str,
    ax: Axes | None,
) -> Axes:
    """Many coefficients with their intervals: by horizon, as an event study, or a row for each."""
    shown = labels.select(terms, list(fits.values()))
    if terms is None and len(shown) > 1:
        shown.pop(INTERCEPT, None)
    drawn = _drawn(fits, shown)
    # Coefficients that the user has labelled one by one are not drawn as an event study.
    levels = {} if isinstance(terms, Mapping) and len(terms) > 1 else _levels(fits, drawn)

    intervals = _intervals(fits, level, method)
    wanted = labels.quantiles(quantiles, (tau for fit in fits.values() for tau in fit.loss.labels))
    series = [
        _points(name, fit, k, drawn[name], levels.get(name), intervals[name])
        for name, fit in fits.items()
        for k in fit.loss.quantiles.argsort()
        if fit.loss.labels[k] in wanted
    ]
    if len(shown) == 1 < len(fits) and all(name.removeprefix("-").isdecimal() for name in fits):
        return _by_horizon(series, next(iter(shown.values())), ax)
    if levels:
        return _event_study(series, list(levels.values()), terms, ax)
    return plots.intervals_by_term(series, shown, ax)


def _drawn(fits: Mapping[str, Result], shown: Mapping[str, str]) -> dict[str, list[str]]:
    """Those of the shown coefficients that each fit has. It must have at least one."""
    drawn = {
        name: [term for term in fit.panel.terms if term in shown] for name, fit in fits.items()
    }
    if empty := [name for name in fits if not drawn[name]]:
        raise DataError(f"{validation.listing(empty)} has none of these coefficients.")
    return drawn


def _intervals(fits: Mapping[str, Result], level: float, method: str) -> dict[str, Interval]:
    """The interval to ask of each fit. One with no standard errors is drawn without a band.

    If no fit has any, they are all asked, so that a ``level`` or ``method`` is refused.
    """
    any_errors = any(fit.uncertainty for fit in fits.values())
    return {
        name: contrasts.DEFAULT_INTERVAL if any_errors and not fit.uncertainty else (level, method)
        for name, fit in fits.items()
    }


def _levels(fits: Mapping[str, Result], drawn: Mapping[str, list[str]]) -> dict[str, labels.Levels]:
    """Each fit's levels if, in every fit, the coefficients drawn are the dummies of one term."""
    found = {name: labels.levels(fit, drawn[name]) for name, fit in fits.items()}
    levels = {name: own for name, own in found.items() if own}
    return levels if len(levels) == len(fits) else {}


def _points(
    name: str,
    fit: Result,
    k: int,
    terms: list[str],
    levels: labels.Levels | None,
    interval: Interval,
) -> Points:
    """A fit's coefficients at its k-th quantile. Those of levels are measured from their base."""
    index = {term: j for j, term in enumerate(fit.panel.terms)}
    level_of = dict(zip(levels.names, levels.levels, strict=True)) if levels else {}
    base = None if levels is None or levels.base is None else levels.names[levels.base]
    terms = [term for term in terms if term != base]
    # The others are differences from the base already if it has no coefficient, or a centred one.
    subtract_base = base in index and index[base] not in fit.method.spec.centred
    less_base = {(index[str(base)], k): -1.0} if subtract_base else {}
    rows = [{(index[term], k): 1.0} | less_base for term in terms]
    frame = contrasts.band(fit, rows, *interval)
    frame["position"] = [level_of.get(term, term) for term in terms]
    return Points(name, fit.loss.headings[k], frame, [] if base is None else [level_of[base]])


def _event_study(
    series: list[Points], levels: list[labels.Levels], terms: labels.Terms, ax: Axes | None
) -> Axes:
    first = levels[0]
    order = list(dict.fromkeys(level for own in levels for level in own.levels))
    xlabel = str(next(iter(terms.values()))) if isinstance(terms, Mapping) else first.variable
    ylabel = f"Coefficient on {first.multiplier}" if first.multiplier else "Coefficient"
    return plots.intervals_by_level(series, order, xlabel, ylabel, ax)


def _by_horizon(series: list[Points], label: str, ax: Axes | None) -> Axes:
    """One coefficient of fits whose names are whole numbers, drawn along those numbers."""
    by_quantile: dict[str, list[pd.DataFrame]] = {}
    for points in series:
        frame = points.frame.assign(position=int(points.fit))
        by_quantile.setdefault(points.quantile, []).append(frame)
    joined = [Points("", tau, pd.concat(frames), []) for tau, frames in by_quantile.items()]
    horizons = sorted({int(points.fit) for points in series})
    return plots.intervals_by_level(joined, horizons, "", f"Coefficient on {label}", ax)
