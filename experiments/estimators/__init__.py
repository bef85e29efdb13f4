"""The union premium by quantile under six estimators, on the time-varying regressors."""

from typing import Any

import numpy as np
import pandas as pd

import pqr_cvx as pq
from pqr_cvx.experiments.figures import canvas, line
from pqr_cvx.experiments.study import Study
from pqr_cvx.experiments.wages.model import PREMIUM, QUARTILE_TAUS, WITHIN_FORMULA


def run(study: Study) -> None:
    quantiles = QUARTILE_TAUS if study.quick else (np.arange(1, 10) / 10).tolist()
    reps = study.replications(199, 20)
    fits = _fit_all(study, quantiles, reps)
    frame = pd.concat(
        fit.tidy().query("term == 'union'").assign(estimator=name, setting=setting)
        for name, (fit, setting) in fits.items()
    )[["estimator", "setting", "quantile", "estimate", "conf_low", "conf_high"]]

    figure, ax = canvas(size=(7.2, 5))
    for k, ((name, setting), rows) in enumerate(
        frame.groupby(["estimator", "setting"], sort=False)
    ):
        label = f"{name}: {setting}" if setting else name
        ax.plot(rows["quantile"], rows.estimate, label=label, **line(k, marked=True))
    band = frame.dropna(subset="conf_low")
    style: dict[str, Any] = {"facecolor": "0.5", "alpha": 0.15, "label": "Fixed effects, 95% band"}
    ax.fill_between(band["quantile"], band.conf_low, band.conf_high, **style)
    ax.set(xlabel="Quantile τ", ylabel=PREMIUM, xticks=quantiles)
    figure.legend(loc="outside lower center", ncols=2, frameon=False, handlelength=3.5)
    study.save_figure("union_premium", figure, frame)

    premium = frame.pivot(index="quantile", columns="estimator", values="estimate")[list(fits)]
    table, median = premium.rename(index=str).reset_index(names="τ"), premium.T[0.5]
    settings = " ".join(f"{name}: {setting}." for name, (_, setting) in fits.items() if setting)
    study.save_table("table", table, pq.Table.from_frame(table, 3, notes=[settings]))
    study.save_report(
        "The union premium under six estimators",
        [
            "The wage study's model without its time-invariant regressors, which fixed effects "
            "cannot identify. The quantiles have equal weights and share the effects. ℓ1 and ℓ2 "
            "take the λ chosen by cross-validation over periods, and the groups come from Gu and "
            f"Volgushev's criterion. The band is pointwise, from {reps} bootstrap draws.",
            table,
            settings,
            f"At the median the premium runs from {median.min():.3f} ({median.idxmin()}) to "
            f"{median.max():.3f} ({median.idxmax()}).",
            "![The union premium by quantile](union_premium.png)",
        ],
        digits=3,
    )


def _fit_all(study: Study, quantiles: list[float], reps: int) -> dict[str, tuple[pq.Result, str]]:
    """Each estimator's fit, and the λ behind it."""
    sample = (WITHIN_FORMULA, pq.datasets.wagepan(), "nr", "year")
    model = pq.PanelQR(*sample, quantiles=quantiles)
    workers: dict[str, Any] = {"seed": study.seed, "n_jobs": study.n_jobs}
    lams = [0, *2.0 ** np.arange(-4, 3, 2 if study.quick else 0.5)]
    lasso, ridge = (model.select(p, "cv", lams=lams, **workers) for p in (pq.L1(), pq.L2()))
    grouped = pq.GroupedQR(*sample, quantiles=quantiles).fit()
    return {
        "Pooled": (pq.QuantReg(*sample, quantiles=quantiles).fit(), ""),
        "Fixed effects": (model.fit().bootstrap(reps, conventional=True, **workers), "λ = 0"),
        "ℓ1": (lasso.fit, f"λ = {lasso.lam:.3g} (rqpd's {2 * lasso.lam:.3g})"),
        "ℓ2": (ridge.fit, f"λ = {ridge.lam:.3g}"),
        "Canay": (pq.Canay(*sample, quantiles=quantiles).fit(), ""),
        "Grouped": (grouped, f"λ = {grouped.lam:.3g}, {grouped.n_groups} groups"),
    }
