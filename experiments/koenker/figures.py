"""The Koenker study's two figures."""

import numpy as np
import pandas as pd

import pqr_cvx as pq
from pqr_cvx.experiments.figures import COLOURS, both_scales, canvas, line
from pqr_cvx.experiments.study import Study

CORRELATIONS = {0.0: "Effects independent of x (ρ = 0)", 0.5: "Effects correlated with x (ρ = 0.5)"}


def shrinkage(study: Study) -> None:
    """One sample's effects: ℓ1 with the check loss, beside ℓ2 with squared loss."""
    data = pq.simulate.Design(errors="chi2").draw(study.seed)
    # On the paper's scale, and just past its 5, where the last ℓ1 effects fall to zero.
    grid = np.linspace(0, 5.2, 27 if study.quick else 209)
    quantile = pq.PanelQR("y ~ x", data, "id", **pq.simulate.koenker_quartiles())
    paths = {
        "L1": quantile.path(pq.L1(), grid / 2),
        "L2": pq.PanelLS("y ~ x", data, "id").path(pq.L2(), grid**2),
    }
    figure, axes = canvas(1, 2, (8.4, 4.2), sharey=True)
    frames = []
    for k, (name, path) in enumerate(paths.items()):
        effects = pd.DataFrame([fit.effects for fit in path], pd.Index(path.lams, name="lam"))
        x = path.lams if name == "L1" else grid
        axes[k].plot(x, effects.to_numpy(), color=COLOURS[k], linewidth=0.7, alpha=0.7)
        axes[k].set_xlim(0, x[-1])
        frames.append(effects.melt(value_name="effect", ignore_index=False).assign(penalty=name))
    axes[0].set(title="ℓ1 penalty, check loss", ylabel="Individual effect")
    both_scales(axes[0])
    axes[1].set(title="ℓ2 penalty, squared loss", xlabel="√λ in L2(λ)")
    ridge = axes[1].secondary_xaxis("top")
    ridge.set_xticks(range(6), [str(root**2) for root in range(6)])
    ridge.set_xlabel("λ in L2(λ)")
    study.save_figure("shrinkage", figure, pd.concat(frames).reset_index())


def lambda_and_periods(study: Study, reps: int) -> pd.DataFrame:
    """PQR's bias and RMSE against λ, for several T, with and without correlated effects."""
    lams = [0, 0.5, 1.5] if study.quick else [0, 0.125, 0.25, 0.5, 0.75, 1, 1.5]
    designs = {
        f"rho={rho}, T={T}": pq.simulate.Design(T=T, rho=rho)
        for rho in CORRELATIONS
        for T in (3, 5, 10)
    }
    penalties = {f"{lam:g}": pq.L1(lam) for lam in lams}
    summary = study.simulate("lambda_and_T", designs, penalties, reps).summary()
    frame = summary[summary["quantile"].fillna(0.5) == 0.5].reset_index(drop=True)
    frame = frame.assign(
        rho=[designs[name].rho for name in frame.design],
        T=[designs[name].T for name in frame.design],
        lam=frame.estimator.astype(float),
    )[["rho", "T", "lam", "bias", "bias_se", "rmse", "rmse_se", "reps", "failures"]]

    figure, axes = canvas(2, 2, (8.4, 6), sharex=True, sharey="row")
    for column, (rho, title) in zip(axes.T, CORRELATIONS.items(), strict=True):
        for ax, statistic in zip(column, ("bias", "rmse"), strict=True):
            for k, (T, rows) in enumerate(frame[frame.rho == rho].groupby("T")):
                y, margin = rows[statistic], 1.96 * rows[f"{statistic}_se"]
                ax.plot(rows.lam, y, label=f"T = {T}", **line(k, marked=True))
                ax.fill_between(rows.lam, y - margin, y + margin, fc=COLOURS[k], alpha=0.15)
        both_scales(column[0])
        column[1].set_xlabel(column[0].get_xlabel())
        column[0].set(title=title, xlabel="", xticks=np.arange(7) / 4)
    axes[0, 0].set_ylabel("Bias of the median slope")
    axes[1, 0].set(ylabel="RMSE of the median slope", ylim=(0, None))
    title = "Bands: 95% Monte Carlo intervals"
    axes[0, 0].legend(frameon=False, loc="upper left", title=title, alignment="left")
    study.save_figure("lambda_and_T", figure, frame)
    return frame
