"""Plots from plain frames. Each draws on the axes given, or on new ones, and returns them."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from pqr_cvx.arrays import Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's colour-blind-safe palette, with line styles that survive a grey print.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#000000", "#56B4E9")
DASHES = ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)), (0, (8, 2)))
MARKERS = "os^DvP<>X"
MOST_LINES = 1000  # more effects than this are thinned to evenly spaced ranks
MOST_LEVELS = 30  # that can be labelled one by one
MOST_TICKS = 12


def text(label: object) -> str:
    """A user's name as a label that matplotlib neither typesets as mathematics nor hides."""
    escaped = str(label).replace("$", r"\$")
    return "\N{ZERO WIDTH SPACE}" + escaped if escaped.startswith("_") else escaped


def style(k: int) -> dict[str, Any]:
    return {"color": COLOURS[k % len(COLOURS)], "linestyle": DASHES[k % len(DASHES)]}


def marker(k: int) -> str:
    return MARKERS[k % len(MARKERS)]


def axes(ax: "Axes | None", xlabel: str, ylabel: str, size: tuple[float, float] = (6, 4)) -> "Axes":
    if ax is None:
        import matplotlib.pyplot as plt  # slow to import, and most fits are never plotted

        ax = plt.subplots(figsize=size, layout="constrained")[1]
        ax.spines[["top", "right"]].set_visible(False)
    ax.set_xlabel(text(xlabel))
    ax.set_ylabel(text(ylabel))
    return ax


def legend(ax: "Axes", where: Any = "best") -> None:
    ax.legend(loc=where, edgecolor="none", framealpha=0.85)


def lambda_axis(ax: "Axes", lams: Any) -> None:
    """A logarithmic axis for a geometric grid, with room for λ = 0."""
    lams = np.sort(lams)
    positive = lams[lams > 0]
    if len(positive) > 2 and np.median(positive) < positive[-1] / 6:
        if lams[0] > 0:
            ax.set_xscale("log")
        else:
            least = 10 ** np.floor(np.log10(positive[0]))
            room = max(0.3, np.log10(positive[-1] / least) / 10)  # so that 0's label stands clear
            ax.set_xscale("symlog", linthresh=least, linscale=room)
            ax.set_xlim(0, positive[-1] * 1.1)


class Process(NamedTuple):
    """One coefficient of one fit, by τ. A limit of its band is NaN where there is none."""

    estimand: str  # such as "quantile"
    taus: Array | None  # None for a mean
    estimate: Array
    low: Array
    high: Array


def process(fits: Mapping[str, Process], term: str, ax: "Axes | None") -> "Axes":
    """Coefficients against τ. A mean is a horizontal line."""
    indexed = [(fit.estimand, fit.taus) for fit in fits.values() if fit.taus is not None]
    estimands = " or ".join(dict.fromkeys(estimand for estimand, _ in indexed)) or "quantile"
    ax = axes(ax, f"{estimands[0].upper()}{estimands[1:]} τ", f"Coefficient on {term}")
    for k, (name, fit) in enumerate(fits.items()):
        look = style(k)
        if fit.taus is None:
            dashes = look["linestyle"]
            ax.axhline(fit.estimate[0], color="0.25", linestyle=dashes, lw=1, label=text(name))
            if not np.isnan(fit.low[0]):
                ax.axhspan(fit.low[0], fit.high[0], color="0.5", alpha=0.12, lw=0)
            continue
        taus, estimate, low, high = np.array(fit[1:])[:, fit.taus.argsort()]
        if len(taus) == 1:  # side by side, or one fit's interval would hide another's
            taus = taus + 0.015 * (k - (len(fits) - 1) / 2)
        ax.plot(taus, estimate, marker=marker(k), markersize=4, label=text(name), **look)
        known = ~np.isnan(low)
        if known.sum() > 1:
            ax.fill_between(taus, low, high, color=look["color"], alpha=0.15, lw=0)
        if (alone := _alone(known)).any():
            ax.vlines(taus[alone], low[alone], high[alone], look["color"])
    ticks = sorted({tau for _, own in indexed for tau in own})
    if 0 < len(ticks) <= 9:
        ax.set_xticks(ticks, [f"{tau:g}" for tau in ticks])
    if len(ticks) == 1:
        ax.set_xlim(0, 1)
    if len(fits) > 1:
        legend(ax)
    return ax


def _alone(known: Any) -> Any:
    """Which intervals have no neighbour to form a band with."""
    padded = np.pad(known, 1)
    return known & ~padded[:-2] & ~padded[2:]


def by_quantile(values: pd.DataFrame, x: Any, xlabel: str, term: str, ax: "Axes | None") -> "Axes":
    """One line per column of values, against x: a vector, or one column for each line."""
    ax = axes(ax, xlabel, f"Coefficient on {term}")
    places = np.broadcast_to(x.T, values.shape[::-1])
    for k, (name, own, line) in enumerate(zip(values, places, values.to_numpy().T, strict=True)):
        order = np.argsort(own)
        ax.plot(own[order], line[order], label=name, **style(k))
    legend(ax)
    return ax


def effect_paths(
    lams: Any, effects: Any, label: str, ax: "Axes | None", groups: Any = None
) -> "Axes":
    """One line per row of effects (individuals by λ), coloured by group if there are any."""
    from matplotlib.collections import LineCollection

    ax, order = axes(ax, "λ", label), np.argsort(lams)
    ranks = np.linspace(0, len(effects) - 1, min(len(effects), MOST_LINES)).astype(int)
    shown = np.argsort(effects[:, order[0]])[ranks]
    lines = np.stack(np.broadcast_arrays(lams[order], effects[shown][:, order]), axis=-1)
    colours = [COLOURS[0 if groups is None else groups[i] % len(COLOURS)] for i in shown]
    alpha = float(np.clip(60 / len(shown), 0.2, 0.8))
    ax.add_collection(LineCollection(list(lines), colors=colours, linewidths=0.7, alpha=alpha))
    ax.autoscale_view()
    lambda_axis(ax, lams)
    return ax


def named_paths(lams: Any, values: Any, names: Sequence[str], ax: "Axes | None") -> "Axes":
    """A colour for each name, and a line for each quantile. ``values`` is λ by name by quantile."""
    ax, order = axes(ax, "λ", "Slope"), np.argsort(lams)
    for k, name in enumerate(names):
        first, *_ = ax.plot(lams[order], values[order, k], **style(k))
        first.set_label(text(name))
    legend(ax)
    lambda_axis(ax, lams)
    return ax


def criterion(curve: pd.Series, chosen: float, label: str, ax: "Axes | None") -> "Axes":
    ax, curve = axes(ax, "λ", label), curve.sort_index()
    ax.plot(curve.index, curve.to_numpy(), marker="o", markersize=3, **style(0))
    mark(ax, chosen)
    lambda_axis(ax, curve.index.to_numpy())
    return ax


def mark(ax: "Axes", chosen: float, where: str = "best") -> None:
    ax.axvline(chosen, color="0.3", linestyle=":", label=f"chosen λ = {chosen:.3g}")
    legend(ax, where)


def by_level(effects: pd.DataFrame, name: str, ax: "Axes | None") -> "Axes":
    """Each level's effect above its label. Numbers and dates have an order, and are joined."""
    ax, levels = axes(ax, name, f"Effect of {name}"), effects.index
    ordered = levels.dtype.kind in "iufM"
    at = levels if ordered else np.arange(len(levels))
    for k, heading in enumerate(effects):
        look = style(k) if ordered else style(k) | {"linestyle": "none"}
        ax.plot(
            at, effects[heading].to_numpy(), marker=marker(k), markersize=4, label=heading, **look
        )
    if not ordered or len(levels) <= MOST_TICKS:
        every = -(-len(levels) // MOST_LEVELS)
        parts = levels[::every].to_frame().astype(str).to_numpy()
        labels = [text(", ".join(part)) for part in parts]
        ax.set_xticks(at[::every], labels, rotation=90 if sum(map(len, labels)) > 50 else 0)
    if effects.shape[1] > 1:
        legend(ax)
    return ax


def histogram(
    effects: pd.DataFrame, bins: Any, titles: tuple[str, str], ax: "Axes | None"
) -> "Axes":
    ax = axes(ax, *titles)
    if effects.shape[1] == 1:
        ax.hist(effects.iloc[:, 0], bins=bins, color=COLOURS[0], edgecolor="white", lw=0.4)
        return ax
    edges = np.histogram_bin_edges(effects, bins).tolist()
    for k, heading in enumerate(effects):
        ax.hist(effects[heading], bins=edges, histtype="step", label=heading, **style(k))
    legend(ax)
    return ax
