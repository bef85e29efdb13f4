"""A few slopes among more columns than rows, and individuals' slopes that fall into groups."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import pqr_cvx as pq
from pqr_cvx.experiments.study import Study, failure_note
from pqr_cvx.simulate import frame

SIGNAL = np.array([2, -1.5, 1, 1, 0.7])
PENALTIES = {"ℓ1": pq.L1, "Adaptive ℓ1": pq.AdaptiveL1, "SCAD": pq.SCAD}


@dataclass(frozen=True)
class Wide:
    """Five slopes that matter, among independent normal columns."""

    rows: int
    columns: int

    def draw(self, seed: Any = 0) -> pd.DataFrame:
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(self.rows, self.columns))
        y = X[:, : len(SIGNAL)] @ SIGNAL + rng.normal(size=self.rows)
        return pd.DataFrame(X).add_prefix("x").assign(y=y)

    def truth(self, quantile: float) -> dict[str, float]:
        return {}


@dataclass(frozen=True)
class ThreeSlopes:
    """Slopes of 0, 1 and 2 in equal shares, on an x with a mean of one."""

    T: int
    n: int = 30

    def draw(self, seed: Any = 0) -> pd.DataFrame:
        rng, slope = np.random.default_rng(seed), np.arange(self.n)[:, None] % 3
        x, u = rng.normal(size=(2, self.n, self.T)) + np.array([1, 0])[:, None, None]
        y = rng.normal(size=(self.n, 1)) + slope * x + u
        return frame(y, x=x, **{"effect: id[x]": slope})

    def truth(self, quantile: float) -> dict[str, float]:
        return {"x": 1.0}


def _selected(name: str, by: str, data: pd.DataFrame) -> dict[str, Any]:
    model = pq.QuantReg("y ~ " + " + ".join(data.columns.drop("y")), data)
    slopes = model.select(PENALTIES[name](on="slopes"), by, n_jobs=1).fit.params[0.5].to_numpy()[1:]
    signal, noise = np.split(slopes, [len(SIGNAL)])
    return {
        "True slopes kept": np.count_nonzero(signal),
        "False slopes kept": np.count_nonzero(noise),
        "Error": float(np.linalg.norm(np.r_[signal - SIGNAL, noise])),
    }


def _grouped(n_groups: int | None, data: pd.DataFrame) -> pq.Result:
    return pq.GroupedQR("y ~ x | id[x]", data, "id", on="id[x]", n_groups=n_groups).fit()


def _free(data: pd.DataFrame) -> pq.Result:
    return pq.PanelQR("y ~ x | id[x]", data, "id").fit()


def blocks(study: Study) -> list[str | pd.DataFrame]:
    return [*_wide_blocks(study), *_grouped_blocks(study)]


def _wide_blocks(study: Study) -> list[str | pd.DataFrame]:
    design, reps = Wide(24, 30) if study.quick else Wide(80, 120), study.replications(12, 2)
    rules = ["bic"] if study.quick else ["cv", "bic"]
    estimators = {f"{p}, {by}": partial(_selected, p, by) for by in rules for p in PENALTIES}
    simulation = study.simulate("wide", design, estimators, reps)
    means = simulation.draws.groupby(["estimator", "term"], sort=False).estimate.mean()
    table = means.unstack(sort=False).rename_axis(index="Penalty, rule", columns=None).reset_index()
    study.save_table("wide", table)
    about = (
        f"A pooled median on {design.rows} rows and {design.columns} columns, of which 5 matter. "
        f"The error is the slopes' distance from the truth. Means over {reps:,} replications."
    )
    return [f"## More columns than rows\n\n{about} {failure_note(simulation)}", table]


def _grouped_blocks(study: Study) -> list[str | pd.DataFrame]:
    designs = {f"T = {T}": ThreeSlopes(T) for T in ((15,) if study.quick else (15, 30, 60))}
    estimators = {
        "Free": _free,
        "Fusion": partial(_grouped, None),
        "Alternation": partial(_grouped, 3),
    }
    reps = study.replications(30, 2)
    simulation = study.simulate("groups", designs, estimators, reps)
    scores = simulation.scores.assign(three=lambda s: s["groups: id[x]"] == 3)
    names = {"three": "P(3 groups)", "rand_index: id[x]": "Rand", "effects_rmse: id[x]": "RMSE"}
    means = scores.groupby(["design", "estimator"], sort=False)[list(names)].mean()
    table = means.rename(columns=names).reset_index()
    study.save_table("groups", table)
    about = (
        "30 individuals with slopes of 0, 1 and 2, at the median. Rand is the adjusted Rand index, "
        f"and the RMSE is that of the individuals' slopes. {reps:,} replications."
    )
    return [f"## Groups of slopes\n\n{about} {failure_note(simulation)}", table]
