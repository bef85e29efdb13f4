"""A criterion over any candidates, drawn in the way that suits how they are laid out."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pqr_cvx.arrays import Array
from pqr_cvx.report import plots
from pqr_cvx.tuning.candidates import Place

if TYPE_CHECKING:
    from matplotlib.axes import Axes

STAR: dict[str, Any] = {"marker": "*", "ms": 14, "color": "white", "mec": "black", "ls": ""}


def draw(
    places: Sequence[Place], curve: pd.DataFrame, chosen: int, label: str, ax: "Axes | None"
) -> "Axes":
    """A map over two numbers, a line for each family with one, or else a dot for each candidate."""
    values = curve.criterion.replace(np.inf, np.nan).to_numpy()
    families, counts = {p.family for p in places}, {len(p.numbers) for p in places}
    distinct = len(set(places)) == len(places)
    if distinct and counts == {2} and len(families) == 1:
        return _map(np.array([p.numbers for p in places]), values, chosen, label, ax)
    if distinct and counts <= {0, 1} and len(families) < len(places):
        return _lines(places, values, chosen, label, ax)
    by_position = curve.index.equals(pd.RangeIndex(len(curve)))
    return _dots([*(curve.penalty if by_position else curve.index)], values, chosen, label, ax)


def _map(points: Array, values: Array, chosen: int, label: str, ax: "Axes | None") -> "Axes":
    ax = plots.axes(ax, "First λ", "Second λ")
    (xs, x), (ys, y) = (np.unique(column, return_inverse=True) for column in points.T)
    cells = np.full((len(ys), len(xs)), np.nan)
    cells[y, x] = values
    image = ax.imshow(cells, origin="lower", aspect="auto", cmap="viridis")
    for axis, ticks in ((ax.xaxis, xs), (ax.yaxis, ys)):
        shown = range(0, len(ticks), -(-len(ticks) // 10))
        axis.set_ticks(shown, [f"{ticks[k]:.3g}" for k in shown])
    ax.plot(x[chosen], y[chosen], **STAR)
    ax.figure.colorbar(image, ax=ax, label=label)
    return ax


def _lines(
    places: Sequence[Place], values: Array, chosen: int, label: str, ax: "Axes | None"
) -> "Axes":
    ax = plots.axes(ax, "λ", label)
    lams = np.array([p.numbers[0] if p.numbers else np.nan for p in places])
    names = np.array([p.family for p in places])
    for k, family in enumerate(dict.fromkeys(names)):
        own = np.flatnonzero(names == family)
        own, look = own[np.argsort(lams[own])], {"label": plots.text(family), **plots.style(k)}
        if np.isnan(lams[own[0]]):
            ax.axhline(values[own[0]], linewidth=1, **look)
        else:
            ax.plot(lams[own], values[own], marker="o", markersize=3, **look)
    ax.plot(
        np.nan_to_num(lams[chosen], nan=np.nanmin(lams)), values[chosen], label="chosen", **STAR
    )
    plots.lambda_axis(ax, np.unique(lams[~np.isnan(lams)]))
    plots.legend(ax)
    return ax


def _dots(
    names: Sequence[object], values: Array, chosen: int, label: str, ax: "Axes | None"
) -> "Axes":
    ax, rows = plots.axes(ax, label, ""), np.arange(len(names))
    ax.plot(values, rows, "o", color=plots.COLOURS[0])
    ax.plot(values[chosen], chosen, **STAR)
    ax.set_yticks(rows, [plots.text(name) for name in names])
    ax.set_ylim(len(names) - 0.5, -0.5)
    ax.grid(axis="y", color="0.9")
    return ax
