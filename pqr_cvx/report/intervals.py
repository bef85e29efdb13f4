"""Many estimates side by side, each with its interval: by term, or along a category's levels."""

import math
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from pqr_cvx.report import plots

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_ROW_LABELS = 60
ROOM_FOR_LABELS = 70  # characters along a horizontal axis
CHARACTERS_PER_INCH = 15  # in a legend


class Points(NamedTuple):
    """One fit at one quantile."""

    fit: str
    quantile: str  # its heading
    frame: pd.DataFrame  # position (a term or a level), estimate, conf_low and conf_high
    base: list[Any]  # the level that is zero by construction, if there is one


def by_term(series: Sequence[Points], labels: Mapping[str, str], ax: "Axes | None") -> "Axes":
    """A row for each term, which leaves room for long names."""
    height = 1.3 + len(labels) * (0.16 + 0.07 * len(series))
    ax = plots.axes(ax, "Coefficient", "", size=(6, float(np.clip(height, 2.5, 11))))
    rows = {term: k for k, term in enumerate(labels)}
    ax.axvline(0, color="0.6", lw=0.8, zorder=0)
    for (_, _, frame, _), shift, look in _dodged(series):
        y = frame["position"].map(rows).to_numpy(float) + shift
        ax.hlines(y, frame.conf_low, frame.conf_high, color=look["color"], lw=1.2)
        ax.plot(frame.estimate, y, **look)
    step = math.ceil(len(rows) / MOST_ROW_LABELS)
    ax.set_yticks(range(len(rows))[::step], [*map(plots.text, labels.values())][::step])
    ax.set_ylim(len(rows) - 0.5, -0.5)
    _legend(ax, series)
    return ax


def by_level(
    series: Sequence[Points], levels: Sequence[Any], titles: tuple[str, str], ax: "Axes | None"
) -> "Axes":
    """An event study: the levels from left to right, with the base as a hollow mark at zero."""
    bases = list(dict.fromkeys(level for points in series for level in points.base))
    used = set(bases).union(*(points.frame["position"] for points in series))
    places = _places([level for level in levels if level in used])
    xlabel, ylabel = titles
    if len(bases) == 1 and all(points.base for points in series):
        ylabel += f"\nrelative to {_level(bases[0])}"
    ax = plots.axes(ax, xlabel, ylabel, size=(6.5, 4))
    ax.axhline(0, color="0.6", lw=0.8, zorder=0)
    gap = np.diff(list(places.values())).min() if len(places) > 1 else 1.0
    for (_, _, frame, base), shift, look in _dodged(series):
        x = np.array([places[level] for level in frame["position"]]) + shift * gap
        ax.vlines(x, frame.conf_low, frame.conf_high, color=look["color"], lw=1.2)
        ax.plot(x, frame.estimate, **look)
        hollow: dict[str, Any] = look | {"markerfacecolor": "white", "label": None}
        ax.plot([places[level] + shift * gap for level in base], np.zeros(len(base)), **hollow)
    for k, level in enumerate(bases):
        label = "" if k else plots.text(f"Base: {', '.join(map(_level, bases))}")
        ax.axvline(places[level], color="0.5", linestyle=":", lw=1, zorder=0, label=label)
    _ticks(ax, places, bases)
    _legend(ax, series, always=bool(bases))
    return ax


def _places(levels: list[Any]) -> dict[Any, float]:
    """Numbers stand at their own values, unless a stray one such as -99 would crush the rest."""
    if all(isinstance(level, Real) and math.isfinite(level) for level in levels):
        levels = sorted(levels)
        gaps = np.diff(np.array(levels, float))
        if len(gaps) and gaps.sum() <= 3 * len(levels) * gaps.min():
            return {level: float(level) for level in levels}
    return {level: float(k) for k, level in enumerate(levels)}


def _level(level: Any) -> str:
    if isinstance(level, pd.Timestamp) and level == level.normalize():
        return str(level.date())
    if isinstance(level, Real) and not isinstance(level, bool):
        return f"{level:.10g}".replace("-", "−")
    return str(level)


def _ticks(ax: "Axes", places: Mapping[Any, float], bases: list[Any]) -> None:
    """As many labels as can be read, counted out from the base."""
    levels = list(places)
    longest = max(len(_level(level)) for level in levels)
    slanted = longest > 5 and len(levels) * (longest + 2) > ROOM_FOR_LABELS
    step = math.ceil(len(levels) * (3 if slanted else longest + 2) / ROOM_FOR_LABELS)
    shown = levels[levels.index(bases[0]) % step if bases else 0 :: step]
    slant: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    texts = [plots.text(_level(level)) for level in shown]
    ax.set_xticks([places[level] for level in shown], texts, **(slant if slanted else {}))


def _dodged(series: Sequence[Points]) -> Iterator[tuple[Points, float, dict[str, Any]]]:
    """Each series with its offset and its look. Colour tells fits apart, and shape quantiles."""
    fits = list(dict.fromkeys(points.fit for points in series))
    quantiles = list(dict.fromkeys(points.quantile for points in series))
    spacing = min(0.18, 0.75 / len(series))
    for k, points in enumerate(series):
        fit, quantile = fits.index(points.fit), quantiles.index(points.quantile)
        names = [points.fit] if len(fits) > 1 else []
        names += [points.quantile] if len(quantiles) > 1 else []
        look = {
            "color": plots.style(fit if len(fits) > 1 else quantile)["color"],
            "marker": plots.marker(quantile if len(quantiles) > 1 else fit),
            "markersize": 4.5 if len(series) * len(points.frame) < 60 else 3,
            "linestyle": "none",
            "label": plots.text(", ".join(names)),
        }
        yield points, spacing * (k - (len(series) - 1) / 2), look


def _legend(ax: "Axes", series: Sequence[Points], always: bool = False) -> None:
    """In a strip cleared at the top of the axes, where it hides no interval and no title."""
    if len(series) == 1 and not always:
        return
    names = ax.get_legend_handles_labels()[1]
    inches = ax.bbox.width / ax.figure.dpi
    columns = int(np.clip(CHARACTERS_PER_INCH * inches // (max(map(len, names)) + 4), 1, 5))
    spacing: dict[str, Any] = {"columnspacing": 1.0, "handletextpad": 0.4, "handlelength": 1.2}
    box: dict[str, Any] = {"edgecolor": "none", "framealpha": 1, "borderaxespad": 0.2}
    legend = ax.legend(loc="upper center", ncols=columns, fontsize="small", **spacing, **box)
    share = min(1.2 * legend.get_window_extent().height / ax.bbox.height, 0.6)
    bottom, top = ax.get_ylim()
    top = bottom + (top - bottom) / (1 - share)
    ax.update_datalim([(0, top)], updatex=False)  # so that the strip outlasts any further drawing
    ax.set_ylim(bottom, top, auto=None)
