"""The error of the slope under each rule for λ."""

from functools import partial

import numpy as np
import pandas as pd

import pqr_cvx as pq
from pqr_cvx.experiments.coverage.cases import koenker, seed_of
from pqr_cvx.experiments.study import Study
from pqr_cvx.simulate import Design

TITLE = "Rules for λ"
ABOUT = "Koenker's Gaussian design (n = 50, T = 5), and the median's slope."

FIXED_LAMS = [0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.65, 0.8, 1, 1.5]


def _chosen(by: str, data: pd.DataFrame) -> dict[str, float]:
    choice = koenker("y ~ x", data).select(pq.L1(), by=by, seed=seed_of(data), n_jobs=1)
    return {"slope": choice.fit.params.loc["x", 0.5], "lam": choice.lam}


def _fixed(lam: float, data: pd.DataFrame) -> dict[str, float]:
    return {"slope": koenker("y ~ x", data).fit(pq.L1(lam)).params.loc["x", 0.5], "lam": lam}


def table(study: Study) -> pd.DataFrame:
    fixed = {f"λ = {lam}": partial(_fixed, lam) for lam in FIXED_LAMS}
    rules = {by: partial(_chosen, by) for by in ("lamarche", "cv", "bic")}
    draws = study.simulate("rules", Design(), fixed | rules, study.replications(300, 4)).draws
    wide = draws.pivot(index="rep", columns=["term", "estimator"], values="estimate")
    rmse = np.sqrt((wide["slope"] ** 2).mean())  # the true slope is zero
    scores = pd.DataFrame({"median λ": wide["lam"].median(), "rmse": rmse})
    scores["rmse / best fixed"] = rmse / rmse[list(fixed)].min()
    scores["replications"] = wide["slope"].count()
    return scores.rename_axis("rule").reset_index()
