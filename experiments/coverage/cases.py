"""One row of the study: a design, a fit, and the way to its standard errors."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import pqr_cvx as pq
from pqr_cvx.experiments.study import Study

QUARTILE_TAUS = list(pq.simulate.koenker_quartiles()["quantiles"])


@dataclass(frozen=True)
class Case:
    """``errors`` holds arguments for ``bootstrap``, or is a function such as ``asymptotic``."""

    name: str
    design: Any  # with draw(seed) and truth(quantile)
    fit: Callable[[pd.DataFrame], pq.Result]
    errors: Mapping[str, Any] | Callable[[pq.Result], pq.Result] = field(default_factory=dict)


@dataclass(frozen=True)
class Sampler:
    """A design from a function ``sample(rng)``, whose true ``slopes`` hold at every quantile."""

    sample: Callable[[np.random.Generator], pd.DataFrame]
    slopes: dict[str, float]

    def draw(self, seed: Any = 0) -> pd.DataFrame:
        return self.sample(np.random.default_rng(seed))

    def truth(self, quantile: float) -> dict[str, float]:
        return self.slopes


def panel_qr(
    formula: str, penalty: pq.Penalty | None = None, **options: Any
) -> Callable[[pd.DataFrame], pq.Result]:
    return lambda data: pq.PanelQR(formula, data, "id", "t", **options).fit(penalty)


def koenker(formula: str, data: pd.DataFrame) -> pq.PanelQR:
    """The quartiles, with Koenker's weights."""
    return pq.PanelQR(formula, data, "id", "t", **pq.simulate.koenker_quartiles())


def seed_of(data: pd.DataFrame) -> int:
    """A seed from the sample, so that replications do not all share one set of draws."""
    return int(np.abs(data.y.to_numpy()) @ np.sqrt(np.arange(len(data))) * 1e6) % 2**32


def _with_errors(case: Case, draws: int, data: pd.DataFrame) -> pq.Result:
    """The fit, without standard errors if they are refused."""
    fit = case.fit(data)
    try:
        if callable(case.errors):
            return case.errors(fit)
        options: dict[str, Any] = {"reps": draws, "seed": seed_of(data), **case.errors}
        return fit.bootstrap(**options, n_jobs=1, progress=False)
    except pq.InferenceError:
        return fit


def scored(
    study: Study, section: str, cases: Sequence[Case], reps: int = 200, draws: int = 49
) -> pd.DataFrame:
    """A row for each case, term with a known truth, and quantile."""
    reps, draws = study.replications(reps, 4), 9 if study.quick else draws
    parts = []
    for case in cases:
        folder = f"{section}/{re.sub(r'[^A-Za-z0-9.]+', '-', case.name)}"
        estimator = {case.name: partial(_with_errors, case, draws)}
        parts.append(_scores(study.simulate(folder, case.design, estimator, reps)))
    return pd.concat(parts, ignore_index=True)


def _scores(simulation: pq.simulate.Simulation) -> pd.DataFrame:
    d = simulation.draws
    given = d.std_error.notna()
    missed = ((d.conf_low > d.truth) | (d.conf_high < d.truth)).astype(float)
    d = d.assign(error=d.estimate - d.truth, given=given, missed=missed)
    by = d.groupby([d.estimator.rename("case"), "term", "quantile"])
    sd = by.estimate.std()
    columns = {
        "bias/sd": by.error.mean() / sd,
        "se/sd": by.std_error.mean() / sd,
        "given": by.given.mean(),
        "rejects": by.missed.mean(),
        "rejects_se": by.missed.sem(),
        "reps": by.size(),
    }
    return pd.DataFrame(columns).reset_index().assign(failures=len(simulation.failures))
