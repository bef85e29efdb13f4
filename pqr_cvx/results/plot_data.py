"""The numbers behind each plot of fits or of tidy frames. ``report.plots`` draws them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pqr_cvx import validation
from pqr_cvx.data.formula import INTERCEPT
from pqr_cvx.errors import DataError
from pqr_cvx.model.losses import MEAN
from pqr_cvx.report import plots
from pqr_cvx.results import contrasts, labels, restrictions, tidy_frames
from pqr_cvx.results.labels import Levels, Terms
from pqr_cvx.results.tidy_frames import Frames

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


# Against τ


def quantile_process(fits: Mapping[str, Result], terms: Terms, interval: Interval, ax: Any) -> Any:
    """Coefficients against τ, for each fit: one on its axes, or several in a grid."""
    shown = labels.select(terms, list(fits.values()))
    plots.require_grid_size(len(shown))
    drawn, intervals = _drawn(fits, shown), _intervals(fits, interval)
    rows = pd.concat(
        _band(name, fit, [term], fit.loss.labels, intervals[name])
        for name, fit in fits.items()
        for term in drawn[name]
    )
    estimands = dict.fromkeys(f.loss.estimand for f in fits.values() if f.loss.estimand != MEAN)
    words = " or ".join(estimands) or "quantile"
    xlabel = f"{words[0].upper()}{words[1:]} τ"
    if isinstance(terms, str) and len(shown) == 1:
        return plots.quantile_process(rows, xlabel, f"Coefficient on {_first(shown)}", ax)
    return plots.process_grid(rows, shown, xlabel, "Coefficient", ax)


def frames_process(frames: Frames, terms: Terms, ax: Any) -> Any:
    """The same of frames. If no term is named and they are all numbers, it is curves over them."""
    variable, estimand = _axis_labels(frames)
    rows = _stacked(frames)
    numbers = pd.to_numeric(rows.term, errors="coerce")
    if terms is None and numbers.notna().all():
        return plots.curves(rows.assign(position=numbers), variable, estimand, ax)
    shown = tidy_frames.select(terms, frames.values(), variable)
    plots.require_grid_size(len(shown))
    rows = rows[rows.term.isin(shown)]
    if isinstance(terms, str | Real) and len(shown) == 1:
        return plots.quantile_process(rows, "Quantile τ", f"{estimand}: {_first(shown)}", ax)
    return plots.process_grid(rows, shown, "Quantile τ", estimand, ax)


# Side by side


def coefficients(
    fits: Mapping[str, Result], terms: Terms, quantiles: Any, interval: Interval, ax: Axes | None
) -> Axes:
    """Many coefficients with their intervals: by horizon, as an event study, or a row for each."""
    shown = labels.select(terms, list(fits.values()))
    if terms is None and len(shown) > 1:
        shown.pop(INTERCEPT, None)
    drawn, intervals = _drawn(fits, shown), _intervals(fits, interval)
    # Coefficients that the user has labelled one by one are not drawn as an event study.
    levels = {} if isinstance(terms, Mapping) and len(terms) > 1 else _levels(fits, drawn)
    wanted = labels.quantiles(quantiles, (tau for fit in fits.values() for tau in fit.loss.labels))
    rows = pd.concat(
        _band(name, fit, drawn[name], [tau], intervals[name], levels.get(name))
        for name, fit in fits.items()
        for tau in sorted(fit.loss.labels)
        if tau in wanted
    )

    if len(shown) == 1 < len(fits) and all(name.removeprefix("-").isdecimal() for name in fits):
        rows = rows.assign(position=rows["name"].astype(int), name="", is_base=False)
        return plots.intervals_by_level(rows, "", f"Coefficient on {_first(shown)}", ax)
    if not levels:
        return plots.intervals_by_term(rows, shown, ax)
    first = _first(levels)
    xlabel = str(_first(terms)) if isinstance(terms, Mapping) else first.variable
    ylabel = f"Coefficient on {first.multiplier}" if first.multiplier else "Coefficient"
    order = [level for own in levels.values() for level in own.levels]
    return plots.intervals_by_level(rows, xlabel, ylabel, ax, order)


def frames_coefficients(frames: Frames, terms: Terms, quantiles: Any, ax: Axes | None) -> Axes:
    """The same of frames: along the terms if those are numbers, or else a row for each."""
    rows = _stacked(frames, quantiles)
    shown = tidy_frames.select(terms, [rows])
    rows = rows[rows.term.isin(shown)]
    numbers = pd.to_numeric(rows.term, errors="coerce")
    if isinstance(terms, Mapping) or numbers.isna().any():
        return plots.intervals_by_term(rows, shown, ax)
    rows = rows.assign(position=numbers, is_base=False)
    return plots.intervals_by_level(rows, *_axis_labels(frames), ax)


# The rows to draw, as ``plots`` describes them


def _band(
    name: str,
    fit: Result,
    terms: Sequence[str],
    taus: Sequence[Any],
    interval: Interval,
    levels: Levels | None = None,
) -> pd.DataFrame:
    """These coefficients, which a uniform band covers at once. Levels are measured from a base."""
    base = levels.base_name if levels else None
    cells = [(term, tau) for term in terms if term != base for tau in taus]
    index, weights = {term: j for j, term in enumerate(fit.panel.terms)}, []
    for term, tau in cells:
        j, k = index[term], fit.loss.labels.index(tau)
        weights.append(levels.contrast(j, k) if levels else {(j, k): 1.0})
    R = restrictions.matrix(weights, fit.estimate.params.shape)
    low = high = np.full(len(cells), np.nan)
    if cells and contrasts.wants_inference(fit, *interval):
        low, high = contrasts.uncertainty_of(fit).contrasts(R).interval(*interval, band=len(cells))

    rows = pd.DataFrame(cells, columns=["term", "quantile"])
    rows = rows.assign(estimate=R @ fit.estimate.reported.ravel(), conf_low=low, conf_high=high)
    if base is not None:
        rows.loc[len(rows)] = [base, taus[0], 0.0, np.nan, np.nan]
    if levels:
        level_of = dict(zip(levels.names, levels.levels, strict=True))
        rows = rows.assign(position=[level_of[t] for t in rows.term], is_base=rows.term == base)
    return rows.assign(name=name, heading=rows["quantile"].map(labels.heading))


def _stacked(frames: Frames, quantiles: Any = None) -> pd.DataFrame:
    """The frames' rows at these quantiles, and those that belong to no one quantile."""
    rows = pd.concat(frame[tidy_frames.COLUMNS].assign(name=name) for name, frame in frames.items())
    rows = rows[rows["quantile"].isin(labels.quantiles(quantiles, rows["quantile"]))]
    return rows.assign(heading=rows["quantile"].map(labels.heading)).reset_index(drop=True)


def _axis_labels(frames: Frames) -> tuple[str, str]:
    variable, estimand = (tidy_frames.common(frames, key) for key in ("variable", "estimand"))
    return variable, estimand or "Estimate"


def _first(by_name: Mapping[str, Any]) -> Any:
    return next(iter(by_name.values()))


def _drawn(fits: Mapping[str, Result], shown: Mapping[str, str]) -> dict[str, list[str]]:
    """Those of the shown coefficients that each fit has. It must have at least one."""
    drawn = {
        name: [term for term in fit.panel.terms if term in shown] for name, fit in fits.items()
    }
    if empty := [name for name in fits if not drawn[name]]:
        raise DataError(f"{validation.listing(empty)} has none of these coefficients.")
    return drawn


def _intervals(fits: Mapping[str, Result], interval: Interval) -> dict[str, Interval]:
    """The interval to ask of each fit. One with no standard errors is drawn without a band.

    If no fit has any, they are all asked, so that a ``level`` or ``method`` is refused.
    """
    any_errors = any(fit.uncertainty for fit in fits.values())
    return {
        name: contrasts.DEFAULT_INTERVAL if any_errors and not fit.uncertainty else interval
        for name, fit in fits.items()
    }


def _levels(fits: Mapping[str, Result], drawn: Mapping[str, list[str]]) -> dict[str, Levels]:
    """Each fit's levels if, in every fit, the coefficients drawn are the dummies of one term."""
    found = {name: labels.levels(fit, drawn[name]) for name, fit in fits.items()}
    levels = {name: own for name, own in found.items() if own}
    return levels if len(levels) == len(fits) else {}
