"""Which penalty wins when the effects are Gaussian, heavy-tailed, sparse or grouped."""

import itertools
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import pqr_cvx as pq
from pqr_cvx.experiments.figures import canvas, line
from pqr_cvx.experiments.study import Study, failure_note

LAWS = {"normal": "Gaussian", "t3": "Heavy-tailed", "sparse": "Sparse", "grouped": "Grouped"}
PERIODS = (5, 20)
TARGETS = {"slope": "Median slope", "effects": "Effects"}
BASELINE = "No penalty"
STARS = "A star marks an RMSE within two paired standard errors of the least."
# Each penalty at λ = 1, given the unpenalised effects.
PENALTIES: dict[str, Callable[[pd.Series], pq.Penalty]] = {
    "ℓ1": lambda first: pq.L1(),
    "ℓ2": lambda first: pq.L2(),
    "Adaptive ℓ1": lambda first: pq.L1(weights=1 / (first.abs() + 0.01)),
    "Adaptive fused": lambda first: pq.Fused(adaptive=2, initial=first, neighbours=5),
}


def _squared_errors(name: str, lams: np.ndarray, data: pd.DataFrame) -> dict[str, float]:
    """Each target's squared error at each λ, keyed "target λ"."""
    model = pq.PanelQR(
        "y ~ x", data, "id", "t", quantiles=[0.25, 0.5, 0.75], quantile_weights=[1, 2, 1]
    )
    free, truth, errors = model.fit(), data.groupby("id").effect.first(), {}
    fits = [free] if name == BASELINE else model.path(PENALTIES[name](free.effects), lams)
    for lam, fit in zip(lams, fits, strict=True):
        errors[f"slope {lam}"] = fit.params[0.5]["x"] ** 2  # the true slope is zero
        # The intercept can take any common shift of the effects, so a shift is no error.
        errors[f"effects {lam}"] = np.var(fit.effects.to_numpy() - truth.to_numpy())
    return errors


def run(study: Study) -> None:
    reps = study.replications(200, 10)
    designs = {f"{law} {T}": pq.simulate.Design(T=T, effects=law) for T in PERIODS for law in LAWS}
    grid = 2.0 ** (np.arange(-4, 5, 2) if study.quick else np.arange(-5, 6))
    grids = {BASELINE: np.zeros(1)} | dict.fromkeys(PENALTIES, grid)
    estimators = {name: partial(_squared_errors, name, lams) for name, lams in grids.items()}
    simulation = study.simulate("penalties", designs, estimators, reps)
    draws = simulation.draws
    draws[["effects", "T"]] = draws.design.str.split(expand=True)
    draws[["target", "lam"]] = draws.term.str.split(expand=True)
    cells = draws.astype({"T": int, "lam": float}).groupby(["target", "T", "effects"], sort=False)
    table = cells.apply(_compare).reset_index(level=[0, 1, 2]).reset_index(drop=True)
    study.save_figure("penalties", _figure(table), table)

    blocks: list[str | pd.DataFrame] = []
    for target, title in TARGETS.items():
        rows = table[table.target == target]
        shown = _ranking(rows)
        note = f"RMSE, {title.lower()}. n = 50, {reps:,} replications. {STARS}"
        study.save_table(target, rows, pq.Table.from_frame(shown, notes=[note]))
        blocks += [f"## {title}: RMSE", shown]
    study.save_report(
        "Which penalty wins",
        [
            "Koenker's location model (n = 50, normal errors, the quartiles weighted 1:2:1) under "
            "four laws of the effects: N(0, 1); t₃; one in ten N(0, 10) and the rest zero; and 1, "
            f"2 and 3 in equal shares. {reps:,} replications. {failure_note(simulation)}",
            "Each penalty gets the λ on its grid that does best against the truth, so this "
            "compares penalties and not rules for choosing λ. That λ is chosen on the even "
            f"replications and scored on the odd ones, and the reverse. {STARS}",
            *blocks,
            "![RMSE relative to no penalty](penalties.png)",
        ],
    )


def _compare(draws: pd.DataFrame) -> pd.DataFrame:
    """Each penalty's RMSE in one design, with λ chosen on the other half of the replications."""
    errors, lams = {}, {}
    for name, rows in draws.groupby("estimator", sort=False):
        wide = rows.pivot(index="rep", columns="lam", values="estimate")
        halves = [half for _, half in wide.groupby(wide.index % 2)]
        chosen = [half.mean().idxmin() for half in reversed(halves)]
        errors[name] = pd.concat([half[lam] for half, lam in zip(halves, chosen, strict=True)])
        lams[name] = wide.mean().idxmin()
    squared = pd.DataFrame(errors)
    rmse = np.sqrt(squared.mean())
    behind = squared.sub(squared[rmse.idxmin()], axis=0)
    columns = {
        "best_lam": pd.Series(lams),
        "rmse": rmse,
        "rmse_se": squared.sem() / (2 * rmse),
        "relative_rmse": rmse / rmse[BASELINE],
        "tied_for_best": behind.mean() <= 2 * behind.sem(),
    }
    return pd.DataFrame(columns).rename_axis("penalty").reset_index()


def _ranking(table: pd.DataFrame) -> pd.DataFrame:
    rows = [
        {"Effects": LAWS[str(law)], "T": T}
        | {row.penalty: f"{row.rmse:.3f}" + "*" * row.tied_for_best for _, row in cell.iterrows()}
        | {"Least": cell.penalty.iloc[cell.rmse.argmin()]}
        for (T, law), cell in table.groupby(["T", "effects"], sort=False)
    ]
    return pd.DataFrame(rows)


def _figure(table: pd.DataFrame) -> Figure:
    figure, axes = canvas(2, 2, (8.4, 6), sharex=True, sharey="row")
    for ax, (target, T) in zip(axes.flat, itertools.product(TARGETS, PERIODS), strict=True):
        cell = table[(table.target == target) & (table["T"] == T)]
        ratios = cell.pivot(index="effects", columns="penalty", values="relative_rmse")
        ax.axhline(1, color="0.4", linewidth=0.8)
        for k, name in enumerate(PENALTIES):
            x, look = np.arange(len(LAWS)) + 0.16 * (k - 1.5), line(k, marked=True)
            y = ratios.reindex(index=list(LAWS), columns=list(PENALTIES))[name]
            ax.vlines(x, y, 1, color=look["color"], linewidth=1)
            ax.plot(x, y, label=name, **look | {"linestyle": "", "markersize": 6})
        ax.set_xticks(range(len(LAWS)), LAWS.values())
        ax.set_title(f"{TARGETS[target]}, T = {T}")
    figure.supxlabel("Law of the effects", fontsize="medium")
    figure.supylabel("RMSE relative to no penalty", fontsize="medium")
    handles, names = axes[0, 0].get_legend_handles_labels()
    figure.legend(handles, names, loc="outside upper center", ncols=4, frameon=False)
    return figure
