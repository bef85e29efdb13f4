"""Many coefficients of several fits and quantiles, made ready for one plot."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pqr_cvx import validation
from pqr_cvx.data.formula import INTERCEPT
from pqr_cvx.errors import DataError
from pqr_cvx.model.losses import MEAN
from pqr_cvx.report import intervals
from pqr_cvx.report.intervals import Points
from pqr_cvx.results import labels, restrictions
from pqr_cvx.results.uncertain import DEFAULT_INTERVAL, UncertainEstimates

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Interval = tuple[float, str]  # its level and method


def intervals_for(fits: Mapping[str, UncertainEstimates], asked: Interval) -> dict[str, Interval]:
    """The interval to ask of each fit. With no errors among them, they refuse a particular one."""
    any_errors = any(fit.uncertainty for fit in fits.values())
    return {
        name: DEFAULT_INTERVAL if any_errors and not fit.uncertainty else asked
        for name, fit in fits.items()
    }


def plot(
    fits: Mapping[str, UncertainEstimates],
    terms: labels.TermsShown,
    quantiles: Any,
    interval: Interval,
    ax: "Axes | None",
) -> "Axes":
    shown = labels.chosen(terms, fits.values())
    if terms is None and len(shown) > 1:
        shown.pop(INTERCEPT, None)
    own = {name: [t for t in fit.panel.terms if t in shown] for name, fit in fits.items()}
    if empty := [name for name in fits if not own[name]]:
        raise DataError(f"{validation.listing(empty)} has none of these coefficients.")
    found = {name: labels.levels(fit, own[name]) for name, fit in fits.items()}
    by_level = {name: levels for name, levels in found.items() if levels}
    named_one_by_one = isinstance(terms, Mapping) and len(terms) > 1
    if len(by_level) < len(fits) or named_one_by_one:
        by_level = {}

    series, positions = [], _quantiles(fits, quantiles)
    for name, asked in intervals_for(fits, interval).items():
        fit, levels = fits[name], by_level.get(name)
        base = None if levels is None or levels.base is None else levels.names[levels.base]
        drawn = [term for term in own[name] if term != base]
        where = dict(zip(levels.names, levels.levels, strict=True)) if levels else {}
        for k in positions[name]:
            frame = _measured(fit, drawn, base, k, asked)
            frame["position"] = [where.get(term, term) for term in drawn]
            at_zero = [] if base is None else [where[base]]
            series.append(Points(name, fit.loss.headings[k], frame, at_zero))
    if len(shown) == 1 < len(fits) and all(name.removeprefix("-").isdecimal() for name in fits):
        return _along_fits(series, next(iter(shown.values())), ax)
    if not by_level:
        if not isinstance(terms, Mapping):
            for fit in fits.values():
                shown |= labels.readable(fit, shown)
        return intervals.by_term(series, shown, ax)
    first = next(iter(by_level.values()))
    order = list(dict.fromkeys(level for levels in by_level.values() for level in levels.levels))
    xlabel = str(next(iter(terms.values()))) if isinstance(terms, Mapping) else first.variable
    ylabel = f"Coefficient on {first.times}" if first.times else "Coefficient"
    return intervals.by_level(series, order, (xlabel, ylabel), ax)


def _along_fits(series: list[Points], label: str, ax: "Axes | None") -> "Axes":
    """One coefficient of fits that are named by whole numbers, such as horizons."""
    by_quantile: dict[str, list[pd.DataFrame]] = {}
    for points in series:
        placed = points.frame.assign(position=int(points.fit))
        by_quantile.setdefault(points.quantile, []).append(placed)
    joined = [Points("", tau, pd.concat(frames), []) for tau, frames in by_quantile.items()]
    order = sorted({int(points.fit) for points in series})
    return intervals.by_level(joined, order, ("", f"Coefficient on {label}"), ax)


def _quantiles(fits: Mapping[str, UncertainEstimates], asked: Any) -> dict[str, list[int]]:
    """The positions of the quantiles to draw, for each fit. A mean is always drawn."""
    known = list(dict.fromkeys(tau for fit in fits.values() for tau in fit.loss.labels))
    wanted = known if asked is None else validation.quantiles(asked).tolist()
    for tau in wanted:
        validation.choice("quantiles", tau, known)
    return {
        name: [
            k
            for k in fit.loss.quantiles.argsort().tolist()
            if fit.loss.estimand == MEAN or fit.loss.labels[k] in wanted
        ]
        for name, fit in fits.items()
    }


def _measured(
    fit: UncertainEstimates, terms: list[str], base: str | None, k: int, interval: Interval
) -> pd.DataFrame:
    """These coefficients at the k-th quantile, less that of the base if it has one."""
    position = {term: j for j, term in enumerate(fit.panel.terms)}
    K = len(fit.loss.labels)
    # A centred base belongs to the whole term, and the others are measured from it already.
    own = base in position and position[base] not in fit.method.centred
    less = {position[str(base)] * K + k: -1.0} if own else {}
    rows = [{position[term] * K + k: 1.0} | less for term in terms]
    R = restrictions.matrix(rows, fit.estimate.params.size)
    low = high = np.full(len(terms), np.nan)
    if terms and fit._wants_errors(*interval):
        low, high = fit._inference.contrasts(R).interval(*interval, band=len(terms))
    estimate = R @ fit.estimate.reported.ravel()
    return pd.DataFrame({"estimate": estimate, "conf_low": low, "conf_high": high})
