"""Plots with matplotlib. Each draws on the axes given, or on new ones, and changes no style.

Coefficients come as a frame of ``rows``, each with the ``name`` of its fit, its ``term``, its
``quantile`` and that one's ``heading``, and its ``estimate``, ``conf_low`` and ``conf_high``. The
limits are NaN if there is no interval. Along an axis, a row also has a ``position``.
"""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pqr_cvx.arrays import Array
from pqr_cvx.errors import DataError
from pqr_cvx.tuning.select import Place

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's colour-blind-safe palette, with line styles that survive a grey print.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#000000", "#56B4E9")
DASHES = ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)), (0, (8, 2)))
MARKERS = "os^DvP<>X"
CHOSEN_MARKER: dict[str, Any] = {
    "marker": "*",
    "ms": 14,
    "color": "white",
    "mec": "black",
    "ls": "",
}

# Limits that keep a figure of the default size legible.
MAX_LINES = 1000  # more paths than this are thinned to evenly spaced ranks
MAX_LEVELS = 30  # labels of categories along the x-axis
MAX_TICKS = 12  # labels of numbers or dates along the x-axis
MAX_ROWS = 60  # labels along the y-axis
AXIS_CHARACTERS = 70  # of labels that fit along the x-axis
LEGEND_CHARACTERS_PER_INCH = 15
MAX_PANELS = 60  # in a grid of coefficients
PANEL_INCHES = (2.6, 2.1)  # the width and height of each
LINE_INCHES = 0.2  # the height of a line of text
TITLE_CHARACTERS = 24  # in each line of a panel's title


# Styles and axes


def _colour(k: int) -> str:
    return COLOURS[k % len(COLOURS)]


def _style(k: int) -> dict[str, Any]:
    """The colour and dashes of the k-th line."""
    return {"color": _colour(k), "linestyle": DASHES[k % len(DASHES)]}


def _marker(k: int) -> str:
    return MARKERS[k % len(MARKERS)]


def _escaped(label: object) -> str:
    """A user's name as a label. matplotlib would typeset $...$, and hide a leading underscore."""
    text = str(label).replace("$", r"\$")
    return "\N{ZERO WIDTH SPACE}" + text if text.startswith("_") else text


def _axes(ax: Axes | None, xlabel: str, ylabel: str, size: tuple[float, float] = (6, 4)) -> Axes:
    if ax is None:
        import matplotlib.pyplot as plt  # slow to import, and most fits are never plotted

        ax = plt.subplots(figsize=size, layout="constrained")[1]
        ax.spines[["top", "right"]].set_visible(False)
    ax.set_xlabel(_escaped(xlabel))
    ax.set_ylabel(_escaped(ylabel))
    return ax


def _legend(ax: Axes, where: Any = "best") -> None:
    ax.legend(loc=where, edgecolor="none", framealpha=0.85)


def _legend_columns(labels: Sequence[str], inches: float) -> int:
    """How many of the longest label fit side by side."""
    characters = LEGEND_CHARACTERS_PER_INCH * inches
    return int(np.clip(characters // (max(map(len, labels)) + 4), 1, 5))


def lambda_axis(ax: Axes, lams: Array) -> None:
    """Make the x-axis logarithmic if the grid of λ is geometric, or symlog if it includes 0."""
    positive = lams[lams > 0]
    if len(positive) <= 2 or np.median(positive) >= positive.max() / 6:  # about evenly spaced
        return
    if len(positive) == len(lams):
        ax.set_xscale("log")
        return
    threshold = 10 ** np.floor(np.log10(positive.min()))
    decades = np.log10(positive.max() / threshold)
    # The linear part must be wide enough that the label 0 does not overlap the next one.
    ax.set_xscale("symlog", linthresh=threshold, linscale=max(0.3, decades / 10))
    ax.set_xlim(0, positive.max() * 1.1)


def mark(ax: Axes, chosen: float, where: str = "best") -> None:
    """Mark the chosen λ with a vertical line, and put a legend at ``where``."""
    ax.axvline(chosen, color="0.3", linestyle=":", label=f"chosen λ = {chosen:.3g}")
    _legend(ax, where)


# Coefficients against τ


def quantile_process(rows: pd.DataFrame, xlabel: str, ylabel: str, ax: Axes | None) -> Axes:
    """One coefficient of each fit against τ, with its band. A mean is a horizontal line."""
    ax, names = _axes(ax, xlabel, ylabel), rows["name"].unique().tolist()
    _draw_processes(ax, rows, names, most_ticks=9)
    if len(names) > 1:
        _legend(ax)
    return ax


def require_grid_size(count: int) -> None:
    """Refuse a grid whose panels could not be read."""
    if count > MAX_PANELS:
        raise DataError(
            f"A grid holds up to {MAX_PANELS} coefficients, and there are {count:,}. List those "
            "to draw, or use plot_coefficients."
        )


def process_grid(
    rows: pd.DataFrame, labels: Mapping[str, str], xlabel: str, ylabel: str, axes: Any
) -> Figure:
    """A titled panel for each coefficient, and one legend of the fits' names."""
    own_figure, names = axes is None, rows["name"].unique().tolist()
    titles = [textwrap.fill(label, TITLE_CHARACTERS) for label in labels.values()]
    axes = _grid_axes(titles) if own_figure else np.ravel(axes)[: len(titles)]
    if len(axes) < len(titles):
        raise DataError(f"ax needs {len(titles)} axes, one for each coefficient, not {len(axes)}.")
    lines: dict[str, Any] = {}  # one of each fit's, by its label in the legend
    for ax, title, term in zip(axes, titles, labels, strict=True):
        _draw_processes(ax, rows[rows.term == term], names, most_ticks=5)
        ax.set_title(_escaped(title), fontsize="medium")
        lines |= {line.get_label(): line for line in ax.lines}
        if ax.get_ylim()[0] < 0 < ax.get_ylim()[1]:
            ax.axhline(0, color="0.6", lw=0.8, zorder=0)

    figure, handles = axes[0].figure, [lines[_escaped(name)] for name in names]
    for ax in axes[-axes[0].get_gridspec().ncols :] if own_figure else axes:
        ax.set_xlabel(xlabel)
    if own_figure:
        figure.supylabel(_escaped(ylabel), fontsize="medium")
        if len(names) > 1:
            _legend_below(figure, handles)
    elif len(names) > 1:  # the rest of the figure is the user's
        axes[0].legend(handles=handles, frameon=False, fontsize="small")
    return figure


def _grid_axes(titles: list[str]) -> list[Axes]:
    """Axes for these titles, on a new figure: a row of up to three, or else about square."""
    import matplotlib.pyplot as plt

    count = len(titles)
    columns = count if count <= 3 else min(math.ceil(math.sqrt(count)), 6)
    rows, (width, height) = math.ceil(count / columns), PANEL_INCHES
    height += LINE_INCHES * max(title.count("\n") for title in titles)
    size = max(columns * width, 5), max(rows * height, 2.5) + LINE_INCHES
    figure = plt.figure(figsize=size, layout="constrained")
    grid = figure.add_gridspec(rows, columns)
    axes = [figure.add_subplot(grid[k]) for k in range(count)]
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
        ax.tick_params(labelsize="small")
        ax.ticklabel_format(axis="y", scilimits=(-4, 5), useMathText=True)
    return axes


def _legend_below(figure: Figure, lines: list[Any]) -> None:
    """Add a strip to the foot of the figure, with the legend in it."""
    columns = _legend_columns([line.get_label() for line in lines], 0.8 * figure.get_figwidth())
    figure.set_figheight(figure.get_figheight() + LINE_INCHES * math.ceil(len(lines) / columns))
    style: dict[str, Any] = {"frameon": False, "fontsize": "small", "columnspacing": 1.2}
    figure.legend(handles=lines, loc="outside lower center", ncols=columns, **style)


def _draw_processes(ax: Axes, rows: pd.DataFrame, names: list[str], most_ticks: int) -> None:
    """A fit's style follows its place among ``names``, so that it is the same in every panel."""
    rows = rows.assign(position=pd.to_numeric(rows["quantile"], errors="coerce"))
    for (name, is_mean), own in rows.groupby(["name", rows.position.isna()], sort=False):
        k = names.index(name)
        style: dict[str, Any] = _style(k) | {"label": _escaped(name)}
        if is_mean:
            style["color"] = "0.25"
            ax.axhline(own.estimate.iloc[0], lw=1, **style)
            for low, high in own[["conf_low", "conf_high"]].dropna().to_numpy():
                ax.axhspan(low, high, color="0.5", alpha=0.12, lw=0)
            continue
        if len(own) == 1:  # side by side, or one fit's interval would hide another's
            own = own.assign(position=own.position + 0.015 * (k - (len(names) - 1) / 2))
        _banded_line(ax, own, marker=_marker(k), markersize=4, **style)
    ticks = np.unique(rows.position.dropna())
    if 0 < len(ticks) <= most_ticks:
        ax.set_xticks(ticks, [f"{tau:g}" for tau in ticks])
    if len(ticks) <= 1:
        ax.set_xlim(0, 1)


def _banded_line(ax: Axes, rows: pd.DataFrame, color: str, **style: Any) -> None:
    """The estimates and their confidence band, or an error bar for an isolated interval."""
    columns = ["position", "estimate", "conf_low", "conf_high"]
    x, estimate, low, high = rows.sort_values("position")[columns].to_numpy(float).T
    ax.plot(x, estimate, color=color, **style)
    has_interval = ~np.isnan(low)
    if has_interval.sum() > 1:
        ax.fill_between(x, low, high, color=color, alpha=0.15, lw=0)
    padded = np.pad(has_interval, 1)
    isolated = has_interval & ~padded[:-2] & ~padded[2:]
    if isolated.any():
        ax.vlines(x[isolated], low[isolated], high[isolated], color)


# Many coefficients, each with its interval


def intervals_by_term(rows: pd.DataFrame, labels: Mapping[str, str], ax: Axes | None) -> Axes:
    """A forest plot: a line for each term, which leaves room for long names."""
    series = list(_dodged(rows))
    height = 1.3 + len(labels) * (0.16 + 0.07 * len(series))
    ax = _axes(ax, "Coefficient", "", size=(6, float(np.clip(height, 2.5, 11))))
    y_of = {term: k for k, term in enumerate(labels)}
    ax.axvline(0, color="0.6", lw=0.8, zorder=0)
    for own, offset, options in series:
        y = own.term.map(y_of).to_numpy(float) + offset
        ax.hlines(y, own.conf_low, own.conf_high, color=options["color"], lw=1.2)
        ax.plot(own.estimate, y, **options)
    step = math.ceil(len(labels) / MAX_ROWS)
    ax.set_yticks(range(len(labels))[::step], [*map(_escaped, labels.values())][::step])
    ax.set_ylim(len(labels) - 0.5, -0.5)
    if len(series) > 1:
        _legend_in_top_strip(ax)
    return ax


def curves(rows: pd.DataFrame, xlabel: str, ylabel: str, ax: Axes | None) -> Axes:
    """Estimates at numeric positions, as a line with its band for each fit and quantile."""
    ax, series = _axes(ax, xlabel, ylabel), list(_dodged(rows))
    for k, (own, _, options) in enumerate(series):
        _banded_line(ax, own, **_style(k) | {"color": options["color"], "label": options["label"]})
    if len(series) > 1:
        _legend(ax)
    return ax


def intervals_by_level(
    rows: pd.DataFrame, xlabel: str, ylabel: str, ax: Axes | None, order: Sequence[Any] = ()
) -> Axes:
    """An event study: the positions, in this order unless they are numbers.

    A row whose ``is_base`` is true is zero by construction, and gets a hollow marker.
    """
    series, used = list(_dodged(rows)), set(rows.position)
    bases = list(dict.fromkeys(rows.position[rows.is_base]))
    x_of = _coordinates([level for level in dict.fromkeys(order or used) if level in used])
    if len(bases) == 1 and all(own.is_base.any() for own, _, _ in series):
        ylabel += f"\nrelative to {_level_label(bases[0])}"
    ax = _axes(ax, xlabel, ylabel, size=(6.5, 4))
    ax.axhline(0, color="0.6", lw=0.8, zorder=0)
    gap = np.diff(list(x_of.values())).min() if len(x_of) > 1 else 1.0
    for own, offset, options in series:
        own = own.assign(x=[x_of[level] + offset * gap for level in own.position])
        base, others = own[own.is_base], own[~own.is_base]
        ax.vlines(others.x, others.conf_low, others.conf_high, color=options["color"], lw=1.2)
        ax.plot(others.x, others.estimate, **options)
        options.update(markerfacecolor="white", label=None)
        ax.plot(base.x, base.estimate, **options)
    for k, level in enumerate(bases):
        label = "" if k else _escaped(f"Base: {', '.join(map(_level_label, bases))}")
        ax.axvline(x_of[level], color="0.5", linestyle=":", lw=1, zorder=0, label=label)
    _level_ticks(ax, x_of, bases)
    if len(series) > 1 or bases:
        _legend_in_top_strip(ax)
    return ax


def _coordinates(levels: list[Any]) -> dict[Any, float]:
    """Each level's x: its rank, or its value if it is a number and none is an outlier like -99."""
    if all(isinstance(level, Real) and math.isfinite(level) for level in levels):
        levels = sorted(levels)
        gaps = np.diff(np.array(levels, float))
        if len(gaps) and gaps.sum() <= 3 * len(levels) * gaps.min():
            return {level: float(level) for level in levels}
    return {level: float(k) for k, level in enumerate(levels)}


def _level_label(level: Any) -> str:
    if isinstance(level, pd.Timestamp) and level == level.normalize():
        return str(level.date())
    if isinstance(level, Real) and not isinstance(level, bool):
        return f"{level:.10g}".replace("-", "−")
    return str(level)


def _level_ticks(ax: Axes, x_of: Mapping[Any, float], bases: list[Any]) -> None:
    """Label as many evenly spaced levels as can be read, with the base among them."""
    levels = list(x_of)
    longest = max(len(_level_label(level)) for level in levels)
    slanted = longest > 5 and len(levels) * (longest + 2) > AXIS_CHARACTERS
    step = math.ceil(len(levels) * (3 if slanted else longest + 2) / AXIS_CHARACTERS)
    first = levels.index(bases[0]) % step if bases else 0
    shown = levels[first::step]
    slant: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    texts = [_escaped(_level_label(level)) for level in shown]
    ax.set_xticks([x_of[level] for level in shown], texts, **(slant if slanted else {}))


def _dodged(rows: pd.DataFrame) -> Iterator[tuple[pd.DataFrame, float, dict[str, Any]]]:
    """The rows of each fit and quantile, an offset that keeps them apart, and options for ``plot``.

    The colour shows the fit, and the marker the quantile. If only one varies, both show that one.
    """
    fits, quantiles = rows["name"].unique().tolist(), rows.heading.unique().tolist()
    series = rows.groupby(["name", "heading"], sort=False)
    spacing = min(0.18, 0.75 / len(series))
    for k, ((name, heading), own) in enumerate(series):
        fit, quantile = fits.index(name), quantiles.index(heading)
        names = [name] if len(fits) > 1 else []
        names += [heading] if len(quantiles) > 1 else []
        options = {
            "color": _colour(fit if len(fits) > 1 else quantile),
            "marker": _marker(quantile if len(quantiles) > 1 else fit),
            "markersize": 4.5 if len(rows) < 60 else 3,
            "linestyle": "none",
            "label": _escaped(", ".join(names)),
        }
        yield own, spacing * (k - (len(series) - 1) / 2), options


def _legend_in_top_strip(ax: Axes) -> None:
    """Extend the y-axis by a strip for the legend, where it hides no interval and no title."""
    columns = _legend_columns(ax.get_legend_handles_labels()[1], ax.bbox.width / ax.figure.dpi)
    spacing: dict[str, Any] = {"columnspacing": 1.0, "handletextpad": 0.4, "handlelength": 1.2}
    box: dict[str, Any] = {"edgecolor": "none", "framealpha": 1, "borderaxespad": 0.2}
    legend = ax.legend(loc="upper center", ncols=columns, fontsize="small", **spacing, **box)
    fraction = min(1.2 * legend.get_window_extent().height / ax.bbox.height, 0.6)
    bottom, top = ax.get_ylim()
    top = bottom + (top - bottom) / (1 - fraction)
    ax.update_datalim([(0, top)], updatex=False)  # so that autoscaling later keeps the strip
    ax.set_ylim(bottom, top, auto=None)


# Effects


def effects_by_level(effects: pd.DataFrame, name: str, ax: Axes | None) -> Axes:
    """Each level's effect, joined by a line if the levels are numbers or dates."""
    ax, levels = _axes(ax, name, f"Effect of {name}"), effects.index
    ordered = levels.dtype.kind in "iufM"
    x = levels if ordered else np.arange(len(levels))
    for k, (heading, values) in enumerate(effects.items()):
        line = _style(k) if ordered else _style(k) | {"linestyle": "none"}
        ax.plot(x, values.to_numpy(), marker=_marker(k), markersize=4, label=heading, **line)
    if not ordered or len(levels) <= MAX_TICKS:
        step = math.ceil(len(levels) / MAX_LEVELS)
        parts = levels[::step].to_frame().astype(str).to_numpy()  # an interaction has several
        labels = [_escaped(", ".join(part)) for part in parts]
        ax.set_xticks(x[::step], labels, rotation=90 if sum(map(len, labels)) > 50 else 0)
    if effects.shape[1] > 1:
        _legend(ax)
    return ax


def histogram(effects: pd.DataFrame, bins: Any, xlabel: str, ylabel: str, ax: Axes | None) -> Axes:
    """Filled bars for one column of effects, or an outline for each of several."""
    ax = _axes(ax, xlabel, ylabel)
    if effects.shape[1] == 1:
        ax.hist(effects.iloc[:, 0], bins=bins, color=COLOURS[0], edgecolor="white", lw=0.4)
        return ax
    edges = np.histogram_bin_edges(effects, bins).tolist()
    for k, heading in enumerate(effects):
        ax.hist(effects[heading], bins=edges, histtype="step", label=heading, **_style(k))
    _legend(ax)
    return ax


# Paths


def lines_by_quantile(
    values: pd.DataFrame, x: Array, xlabel: str, term: str, ax: Axes | None
) -> Axes:
    """A line for each column of values, against x: a vector, or a column for each line."""
    ax = _axes(ax, xlabel, f"Coefficient on {term}")
    for k, (heading, y) in enumerate(values.items()):
        own_x = x if x.ndim == 1 else x[:, k]
        order = own_x.argsort()
        ax.plot(own_x[order], y.to_numpy()[order], label=heading, **_style(k))
    _legend(ax)
    return ax


def effect_paths(
    lams: Array, effects: Array, label: str, ax: Axes | None, groups: Array | None = None
) -> Axes:
    """A line for each row of effects (individuals by λ), coloured by group if there are any."""
    from matplotlib.collections import LineCollection

    ax, order = _axes(ax, "λ", label), np.argsort(lams)
    ranks = np.linspace(0, len(effects) - 1, min(len(effects), MAX_LINES)).astype(int)
    shown = np.argsort(effects[:, order[0]])[ranks]
    lines = [np.column_stack([lams[order], effects[i, order]]) for i in shown]
    colours = [_colour(0 if groups is None else groups[i]) for i in shown]
    opacity = float(np.clip(60 / len(shown), 0.2, 0.8))
    ax.add_collection(LineCollection(lines, colors=colours, linewidths=0.7, alpha=opacity))
    ax.autoscale_view()
    lambda_axis(ax, lams)
    return ax


def slope_paths(lams: Array, slopes: Array, names: Sequence[str], ax: Axes | None) -> Axes:
    """A colour for each term, and a line for each quantile. ``slopes`` is λ by term by quantile."""
    ax, order = _axes(ax, "λ", "Slope"), np.argsort(lams)
    for k, name in enumerate(names):
        first, *_ = ax.plot(lams[order], slopes[order, k], **_style(k))
        first.set_label(_escaped(name))
    _legend(ax)
    lambda_axis(ax, lams)
    return ax


# Selection criteria


def criterion(curve: pd.Series, chosen: float, label: str, ax: Axes | None) -> Axes:
    """A criterion against λ, with the chosen λ marked."""
    ax = _axes(ax, "λ", label)
    ax.plot(curve.sort_index(), marker="o", markersize=3, **_style(0))
    mark(ax, chosen)
    lambda_axis(ax, curve.index.to_numpy())
    return ax


def criterion_by_candidate(
    places: Sequence[Place], curve: pd.DataFrame, chosen: int, label: str, ax: Axes | None
) -> Axes:
    """A heat map if the candidates have two λs, lines if they have one, or else a dot plot."""
    values = curve.criterion.replace(np.inf, np.nan).to_numpy()
    if "penalty" not in curve:  # models, whose keys are no λs even if they are numbers
        return _dots([*curve.index], values, chosen, label, ax)
    families, dimensions = {p.family for p in places}, {len(p.numbers) for p in places}
    distinct = len(set(places)) == len(places)
    if distinct and dimensions == {2} and len(families) == 1:
        return _heat_map(np.array([p.numbers for p in places]), values, chosen, label, ax)
    if distinct and dimensions <= {0, 1} and len(families) < len(places):
        return _lines_by_family(places, values, chosen, label, ax)
    unnamed = curve.index.equals(pd.RangeIndex(len(curve)))  # the candidates came as a list
    return _dots([*(curve.penalty if unnamed else curve.index)], values, chosen, label, ax)


def _heat_map(points: Array, values: Array, chosen: int, label: str, ax: Axes | None) -> Axes:
    ax = _axes(ax, "First λ", "Second λ")
    (xs, x), (ys, y) = (np.unique(column, return_inverse=True) for column in points.T)
    cells = np.full((len(ys), len(xs)), np.nan)
    cells[y, x] = values
    image = ax.imshow(cells, origin="lower", aspect="auto", cmap="viridis")
    for axis, ticks in ((ax.xaxis, xs), (ax.yaxis, ys)):
        shown = range(0, len(ticks), math.ceil(len(ticks) / 10))
        axis.set_ticks(shown, [f"{ticks[k]:.3g}" for k in shown])
    ax.plot(x[chosen], y[chosen], **CHOSEN_MARKER)
    ax.figure.colorbar(image, ax=ax, label=label)
    return ax


def _lines_by_family(
    places: Sequence[Place], values: Array, chosen: int, label: str, ax: Axes | None
) -> Axes:
    """A line for each family of penalties. One without a λ, such as no penalty, is horizontal."""
    ax = _axes(ax, "λ", label)
    lams = np.array([p.numbers[0] if p.numbers else np.nan for p in places])
    families = pd.Series(values, lams).groupby(np.array([p.family for p in places]), sort=False)
    for k, (family, curve) in enumerate(families):
        options = {"label": _escaped(family), **_style(k)}
        if curve.index.isna().all():
            ax.axhline(curve.iloc[0], linewidth=1, **options)
        else:
            ax.plot(curve.sort_index(), marker="o", markersize=3, **options)
    x = np.nanmin(lams) if np.isnan(lams[chosen]) else lams[chosen]
    ax.plot(x, values[chosen], label="chosen", **CHOSEN_MARKER)
    lambda_axis(ax, np.unique(lams[~np.isnan(lams)]))
    _legend(ax)
    return ax


def _dots(names: Sequence[object], values: Array, chosen: int, label: str, ax: Axes | None) -> Axes:
    ax, rows = _axes(ax, label, ""), np.arange(len(names))
    ax.plot(values, rows, "o", color=COLOURS[0])
    ax.plot(values[chosen], chosen, **CHOSEN_MARKER)
    ax.set_yticks(rows, [_escaped(name) for name in names])
    ax.set_ylim(len(names) - 0.5, -0.5)
    ax.grid(axis="y", color="0.9")
    return ax
