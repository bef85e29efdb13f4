"""Which penalty wins when the effects are Gaussian, heavy-tailed, sparse or grouped."""

import itertools
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import pqr_cvx as pq
from pqr_cvx.experiments.figures import canvas, line
from pqr_cvx.experiments.study import Study, failure_note

DISTRIBUTIONS = {
    "normal": "Gaussian",
    "t3": "Heavy-tailed",
    "sparse": "Sparse",
    "grouped": "Grouped",
}
PERIODS = (5, 20)
TARGETS = {"slope": "Median slope", "effects": "Effects"}
BASELINE, CHOSEN = "No penalty", "chosen"
KEY = (
    "Each cell has the RMSE with λ chosen by cross-validation, then in parentheses that at the "
    "best fixed λ. A star marks a chosen λ's RMSE within two paired standard errors of the least."
)
PENALTIES: dict[str, pq.Penalty] = {
    "ℓ1": pq.L1(),
    "ℓ2": pq.L2(),
    "Adaptive ℓ1": pq.AdaptiveL1(),
    "SCAD": pq.SCAD(),
    "MCP": pq.MCP(),
    "Adaptive fused": pq.Fused(adaptive=2, neighbours=5),
}


def _squared_errors(name: str, lams: np.ndarray, data: pd.DataFrame) -> dict[str, float]:
    """Each target's squared error at each λ and at the chosen one, keyed "target λ"."""
    model = pq.PanelQR("y ~ x", data, "id", "t", **pq.simulate.koenker_quartiles())
    if name == BASELINE:
        fits = dict.fromkeys(["0", CHOSEN], model.fit())
    else:
        fits = dict(zip(map(str, lams), model.path(PENALTIES[name], lams, n_jobs=1), strict=True))
        fits[CHOSEN] = model.select(PENALTIES[name], lams=np.r_[0, lams], n_jobs=1).fit
    truth, errors = data.groupby("id").effect.first().to_numpy(), {}
    for lam, fit in fits.items():
        errors[f"slope {lam}"] = fit.params.loc["x", 0.5] ** 2  # the true slope is zero
        # The intercept can take any common shift of the effects, so a shift is no error.
        errors[f"effects {lam}"] = np.var(fit.effects.to_numpy() - truth)
    return errors


def blocks(study: Study) -> list[str | pd.DataFrame]:
    reps = study.replications(40, 4)
    designs = {
        f"{kind} {T}": pq.simulate.Design(T=T, effects=kind)
        for T in PERIODS
        for kind in DISTRIBUTIONS
    }
    grid = 2.0 ** (np.arange(-2, 3, 2) if study.quick else np.arange(-5, 6))
    estimators = {name: partial(_squared_errors, name, grid) for name in [BASELINE, *PENALTIES]}
    simulation = study.simulate("penalties", designs, estimators, reps)
    draws = simulation.draws.dropna(subset="term")
    draws[["effects", "T"]] = draws.design.str.split(expand=True)
    draws[["target", "lam"]] = draws.term.str.split(expand=True)
    cells = draws.astype({"T": int}).groupby(["target", "T", "effects"], sort=False)
    table = cells.apply(_compare).reset_index(level=[0, 1, 2]).reset_index(drop=True)
    study.save_figure("penalties", _figure(table), table)

    found: list[str | pd.DataFrame] = [
        "Koenker's location model (n = 50, normal errors, the quartiles weighted 1:2:1) under "
        "four distributions of the effects: N(0, 1); t₃; one in ten N(0, 10) and the rest zero; "
        f"and 1, 2 and 3 in equal shares. {reps:,} replications. {failure_note(simulation)}",
        f"{KEY} The best fixed λ needs the truth: it is picked on the even replications and scored "
        "on the odd ones, and the reverse.",
    ]
    for target, title in TARGETS.items():
        rows = table[table.target == target]
        shown = _ranking(rows)
        note = f"RMSE, {title.lower()}. n = 50, {reps:,} replications. {KEY}"
        study.save_table(target, rows, pq.Table.from_frame(shown, notes=[note]))
        found += [f"## {title}: RMSE", shown]
    return [*found, "![RMSE relative to no penalty](penalties.png)"]


def _compare(draws: pd.DataFrame) -> pd.DataFrame:
    """Each penalty's RMSE in one design: at the chosen λ, and at the other half's best."""
    chosen, fixed, lams = {}, {}, {}
    for name, rows in draws.groupby("estimator", sort=False):
        wide = rows.pivot(index="rep", columns="lam", values="estimate")
        chosen[name] = wide.pop(CHOSEN)
        halves = [half for _, half in wide.groupby(wide.index % 2)]
        best = [half.mean().idxmin() for half in reversed(halves)]
        fixed[name] = pd.concat([half[lam] for half, lam in zip(halves, best, strict=True)]).mean()
        lams[name] = float(wide.mean().idxmin())
    squared = pd.DataFrame(chosen)
    rmse = np.sqrt(squared.mean())
    excess = squared.sub(squared[rmse.idxmin()], axis=0)
    columns = {
        "rmse": rmse,
        "rmse_se": squared.sem() / (2 * rmse),
        "relative_rmse": rmse / rmse[BASELINE],
        "tied_for_best": excess.mean() <= 2 * excess.sem(),
        "best_lam": pd.Series(lams),
        "fixed_rmse": np.sqrt(pd.Series(fixed)),
        "fixed_relative_rmse": np.sqrt(pd.Series(fixed)) / rmse[BASELINE],
    }
    return pd.DataFrame(columns).rename_axis("penalty").reset_index()


def _cell(row: pd.Series) -> str:
    star = "*" if row.tied_for_best else ""
    fixed = "" if row.penalty == BASELINE else f" ({row.fixed_rmse:.3f})"
    return f"{row.rmse:.3f}{star}{fixed}"


def _ranking(table: pd.DataFrame) -> pd.DataFrame:
    rows = [
        {"Effects": DISTRIBUTIONS[str(kind)], "T": T}
        | {row.penalty: _cell(row) for _, row in cell.iterrows()}
        for (T, kind), cell in table.groupby(["T", "effects"], sort=False)
    ]
    return pd.DataFrame(rows)


def _figure(table: pd.DataFrame) -> Figure:
    figure, axes = canvas(2, 2, (9.6, 6.4), sharex=True, sharey="row")
    for ax, (target, T) in zip(axes.flat, itertools.product(TARGETS, PERIODS), strict=True):
        cell = table[(table.target == target) & (table["T"] == T)].set_index(["penalty", "effects"])
        ax.axhline(1, color="0.4", linewidth=0.8)
        for k, name in enumerate(PENALTIES):
            x = np.arange(len(DISTRIBUTIONS)) + 0.13 * (k - 2.5)
            own = cell.loc[name].reindex(list(DISTRIBUTIONS))
            style = line(k, marked=True) | {"linestyle": "", "markersize": 5}
            ax.vlines(x, own.relative_rmse, own.fixed_relative_rmse, color=style["color"], lw=0.8)
            ax.plot(x, own.fixed_relative_rmse, markerfacecolor="white", **style)
            ax.plot(x, own.relative_rmse, label=name, **style)
        ax.set_xticks(range(len(DISTRIBUTIONS)), DISTRIBUTIONS.values())
        ax.set_title(f"{TARGETS[target]}, T = {T}")
    label = "Distribution of the effects. Filled: λ by cross-validation. Hollow: the best fixed λ"
    figure.supxlabel(label, fontsize="medium")
    figure.supylabel("RMSE relative to no penalty", fontsize="medium")
    handles, names = axes[0, 0].get_legend_handles_labels()
    figure.legend(handles, names, loc="outside upper center", ncols=6, frameon=False)
    return figure
