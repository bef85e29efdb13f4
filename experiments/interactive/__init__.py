"""Interactive effects against two-way effects, when x is correlated with two latent factors."""

from functools import partial

import numpy as np
import pandas as pd

import pqr_cvx as pq
from pqr_cvx.experiments.study import Study, failure_note

DRAWS = 19  # each repeats the nuclear-norm fit, which takes most of the time


def _two_way(data: pd.DataFrame, draws: int) -> pq.Result:
    return pq.PanelQR("y ~ x | t", data, "id", "t").fit().bootstrap(draws, progress=False)


def _nuclear(data: pd.DataFrame, draws: int) -> pq.Result:
    lam = 0.4 * (np.sqrt(data.id.nunique()) + np.sqrt(data.t.nunique()))
    return pq.PanelQR("y ~ x | id:t", data, "id", "t").fit(pq.Nuclear(lam, on="id:t"))


def _refitted(data: pd.DataFrame, draws: int) -> pq.Result:
    return pq.InteractiveQR("y ~ x", data, "id", "t").fit().bootstrap(draws, progress=False)


def run(study: Study) -> None:
    reps, draws = study.replications(100, 2), 3 if study.quick else DRAWS
    n, T = (24, 16) if study.quick else (60, 40)
    fits = {"Two-way effects": _two_way, "Nuclear norm": _nuclear, "InteractiveQR": _refitted}
    estimators = {name: partial(fit, draws=draws) for name, fit in fits.items()}
    simulation = study.simulate("table", pq.simulate.InteractiveDesign(n=n, T=T), estimators, reps)

    summary = simulation.summary()
    columns = ["estimator", "bias", "bias_se", "rmse", "coverage", "coverage_se"]
    table = summary.loc[summary.term == "x", columns]
    ranks = simulation.draws.query("term == 'rank'")
    note = (
        f"The median slope, whose true value is 1. n = {n}, T = {T}, {reps:,} replications, and "
        f"95% intervals from {draws} bootstrap draws. Each _se is a Monte Carlo standard error."
    )
    study.save_table("table", table, pq.Table.from_frame(table, notes=[note]))
    study.save_report(
        "Interactive effects",
        [
            f"y = x + L + u and x = L / 2 + v, where L has rank 2. {note}",
            table,
            f"InteractiveQR chose the true rank in {(ranks.estimate == 2).mean():.0%} of the "
            f"samples. {failure_note(simulation)}",
        ],
    )
