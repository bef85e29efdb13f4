"""The error of the slope and of the effects under each rule for λ."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import pqr_cvx as pq
from pqr_cvx.experiments.coverage.cases import koenker, seed_of
from pqr_cvx.experiments.study import Study
from pqr_cvx.simulate import Design

TITLE = "Rules for λ"
ABOUT = (
    "`L1` on Koenker's Gaussian design (n = 50, T = 5), as it stands and with effects that "
    "correlate with x, and on sparse effects with serially correlated errors (T = 10). `ratio` is "
    "the RMSE of the median's slope over that with no penalty."
)
DESIGNS = {
    "Independent": Design(),
    "ρ = 0.5": Design(rho=0.5),
    "Serial 0.7": Design(T=10, effects="sparse", serial=0.7),
}
FREE = "No penalty"
RULES: dict[str, dict[str, Any]] = {
    "cv": {},
    "cv, time": {"split": "time"},
    "bic": {"by": "bic"},
    "lamarche": {"by": "lamarche"},
}


def _chosen(options: dict[str, Any], data: pd.DataFrame) -> pq.Choice:
    return koenker("y ~ x", data).select(pq.L1(), seed=seed_of(data), n_jobs=1, **options)


def table(study: Study) -> pd.DataFrame:
    estimators: dict[str, Any] = {FREE: lambda data: koenker("y ~ x", data).fit()}
    estimators |= {name: partial(_chosen, options) for name, options in RULES.items()}
    simulation = study.simulate("rules", DESIGNS, estimators, study.replications(200, 3))
    draws = simulation.draws.query("term == 'x' and quantile == 0.5")
    slopes = draws.pivot(index=["design", "rep"], columns="estimator", values="estimate")
    scores = simulation.scores.groupby(["design", "estimator"])
    rows = []
    for design in DESIGNS:
        squared = slopes.loc[design] ** 2  # the true slope is zero
        for rule in estimators:
            own, free = squared[rule], squared[FREE]
            ratio = np.sqrt(own.mean() / free.mean())
            rows.append(
                {
                    "design": design,
                    "rule": rule,
                    "median λ": scores.lam.median()[design, rule],
                    "rmse": np.sqrt(own.mean()),
                    "ratio": ratio,
                    "ratio_se": ratio * (own / own.mean() - free / free.mean()).sem() / 2,
                    "effects rmse": scores.effects_rmse.mean()[design, rule],
                    "reps": own.count(),
                }
            )
    return pd.DataFrame(rows)
