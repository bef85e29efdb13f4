"""The wage study's five figures. Each function saves its figure and returns its data."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy.stats import gaussian_kde

import pqr_cvx as pq
from pqr_cvx.experiments.figures import COLOURS, both_scales, canvas, line
from pqr_cvx.experiments.study import Study, published
from pqr_cvx.experiments.wages.model import PENALTY, PREMIUM, QUARTILE_TAUS

COLUMNS = ["q25", "q50", "q75"]
REFERENCE = [f"reference_{column}" for column in COLUMNS]


def _with_reference(union: pd.DataFrame, key: str, grid: np.ndarray, name: str) -> pd.DataFrame:
    """The premium by quartile along a grid, beside the reference points that lie on it."""
    reference = published(__file__, name)
    points = reference[COLUMNS].to_numpy()
    ours = pd.DataFrame(union.to_numpy(), columns=COLUMNS)
    ours.insert(0, key, grid)
    same = np.abs(grid[:, None] - reference[key].to_numpy()) < 1e-5  # the files round their grids
    ours[REFERENCE] = np.where(same.any(axis=1)[:, None], points[same.argmax(axis=1)], np.nan)
    return ours


def _quartile_lines(ax: Axes, x: pd.Series, frame: pd.DataFrame) -> None:
    for k, (column, tau) in enumerate(zip(COLUMNS, QUARTILE_TAUS, strict=True)):
        ax.plot(x, frame[column], label=f"τ = {tau}", **line(k))
    ax.set(ylabel=PREMIUM, xlim=(x.min(), x.max()))


def premium_by_lambda(study: Study, model: pq.PanelQR) -> pd.DataFrame:
    """Figure 1."""
    grid = np.linspace(0, 12, 50)[:: 7 if study.quick else 1]
    union = model.path(pq.L1(), grid / 2, n_jobs=study.n_jobs).coef("union")
    frame = _with_reference(union, "lambda_rqpd", grid, "figure1")
    frame.insert(0, "lam", grid / 2)
    figure, ax = canvas()
    _quartile_lines(ax, frame.lam, frame)
    ax.axvline(PENALTY.lam, color="0.5", linewidth=0.8)
    note = {"xycoords": "axes fraction", "color": "0.35", "fontsize": 9}
    ax.annotate(" Table 1", (PENALTY.lam / frame.lam.max(), 0.94), **note)
    both_scales(ax)
    ax.legend(frameon=False, loc="lower right")
    study.save_figure("figure1", figure, frame)
    return frame


def premium_by_weight(study: Study, model: pq.PanelQR) -> pd.DataFrame:
    """Figures 2 and 3, which show the same fits."""
    middle = np.linspace(0.1, 0.9, 200)[np.r_[0:200:20, 199] if study.quick else slice(None)]
    weights = np.column_stack([(1 - middle) / 2, middle, (1 - middle) / 2])
    union = model.sweep_weights(PENALTY, weights, n_jobs=study.n_jobs).coef("union")

    figure, axes = canvas(1, 3, (8.4, 3.2), sharey=True)
    for k, (ax, tau) in enumerate(zip(axes, QUARTILE_TAUS, strict=True)):
        ax.plot(weights[:, k], union[tau], color=COLOURS[k])
        ax.set(title=f"τ = {tau}", xlabel=f"Weight on τ = {tau}")
    axes[0].set_ylabel(PREMIUM)
    own = {"quantile": np.repeat(QUARTILE_TAUS, len(middle)), "weight": weights.T.ravel()}
    study.save_figure("figure2", figure, pd.DataFrame(own | {"union": union.to_numpy().T.ravel()}))

    frame = _with_reference(union, "w_median", middle, "figure3")
    figure, ax = canvas()
    _quartile_lines(ax, frame.w_median, frame)
    ax.set_xlabel("Weight on the median (the outer quartiles share the rest)")
    ax.legend(frameon=False, loc="lower left")
    study.save_figure("figure3", figure, frame)
    return frame


def _histogram(ax: Axes, values: pd.Series, width: float, density: bool = False) -> pd.DataFrame:
    """Bins closed on the right, as in R: that decides which bar holds the effects at zero."""
    # Rounding keeps a solver's 1e-10 from carrying a zero over the edge.
    counts = np.ceil((values / width).round(4)).astype(int).value_counts()
    counts = counts.reindex(range(counts.index.min(), counts.index.max() + 1), fill_value=0)
    upper = counts.index.to_numpy() * width
    bins = pd.DataFrame({"lower": upper - width, "upper": upper}).round(10)
    bins["count"] = counts.to_numpy()
    bins["density"] = bins["count"] / (len(values) * width)
    height = bins["density" if density else "count"]
    ax.bar(bins.lower, height, width, align="edge", color="#9CC7E0", edgecolor="white", lw=0.5)
    return bins


def wage_distribution(study: Study, mean_wages: pd.Series) -> pd.DataFrame:
    """Figure 4."""
    figure, ax = canvas()
    bins, kernel = _histogram(ax, mean_wages, 0.1, density=True), gaussian_kde(mean_wages)
    x, median = np.linspace(bins.lower.min(), bins.upper.max(), 300), mean_wages.median()
    ax.plot(x, kernel(x), label="Kernel density", **line(0))
    ax.axvline(median, label=f"Median, {median:.4f}", **line(1))
    ax.set(xlabel="Each man's mean log hourly wage, 1980–1987", ylabel="Density")
    ax.legend(frameon=False)
    bins["kernel_density"] = kernel((bins.lower + bins.upper) / 2)
    study.save_figure("figure4", figure, bins)
    return bins


def effect_distribution(study: Study, fit: pq.Result) -> pd.DataFrame:
    """Figure 5."""
    figure, ax = canvas()
    bins, zeros = _histogram(ax, fit.effects, 0.05), fit.zero_effects
    label = f"Exactly zero ({zeros} men)"
    ax.bar(-0.05, zeros, 0.05, align="edge", color=COLOURS[0], ec="white", lw=0.5, label=label)
    ax.set(ylabel="Number of men")
    ax.set_xlabel(f"Individual effect under {PENALTY!r}, the paper's λ = {2 * PENALTY.lam:g}")
    ax.legend(frameon=False)
    study.save_figure("figure5", figure, bins)
    return bins
