"""The style that the studies' figures share, without pyplot or any global style."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#000000")
DASHES = ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)), (0, (8, 2)))
MARKERS = "os^DvP"


def canvas(
    rows: int = 1, columns: int = 1, size: tuple[float, float] = (6.4, 4.2), **shared: Any
) -> tuple[Figure, Any]:
    """A figure and its axes, as from ``subplots``."""
    figure = Figure(figsize=size, layout=ConstrainedLayoutEngine(wspace=0.05, hspace=0.04))
    axes = figure.subplots(rows, columns, **shared)
    for ax in figure.axes:
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(axis="y", color="0.92", linewidth=0.6)
        ax.set_axisbelow(True)
    return figure, axes


def line(k: int, marked: bool = False) -> dict[str, Any]:
    """The style of a figure's k-th line, of at most six."""
    style = {"color": COLOURS[k], "linestyle": DASHES[k]}
    return style | {"marker": MARKERS[k], "markersize": 4} if marked else style


def both_scales(ax: Axes) -> None:
    """Label the x axis with our λ, and add the papers' and rqpd's, which is twice ours."""
    ax.set_xlabel("λ in L1(λ)")
    top = ax.secondary_xaxis(
        "top", functions=(lambda x: np.multiply(x, 2), lambda x: np.divide(x, 2))
    )
    top.set_xlabel("λ on the paper's scale (rqpd)")
