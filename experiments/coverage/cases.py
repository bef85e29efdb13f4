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

QUARTILES, TAILS = [0.25, 0.5, 0.75], [0.1, 0.5, 0.9]
REPLICATIONS, DRAWS = 200, 24
CONVENTIONAL, DEFAULT = "Conventional, %", "Default, %"  # the columns of rejections


@dataclass(frozen=True)
class Case:
    """``errors`` holds arguments for ``bootstrap``, or is a function such as ``asymptotic``."""

    name: str
    design: Any  # with draw(seed) and truth(quantile)
    fit: Callable[[pd.DataFrame], pq.Result]
    errors: Mapping[str, Any] | Callable[[pq.Result], pq.Result] = field(default_factory=dict)


@dataclass(frozen=True)
class Sampler:
    """A design from a function ``sample(rng)``, and its true ``slopes``: fixed, or by quantile."""

    sample: Callable[[np.random.Generator], pd.DataFrame]
    slopes: dict[str, float] | Callable[[float], dict[str, float]]

    def draw(self, seed: Any = 0) -> pd.DataFrame:
        return self.sample(np.random.default_rng(seed))

    def truth(self, quantile: float) -> dict[str, float]:
        return self.slopes(quantile) if callable(self.slopes) else self.slopes


def persistent(rng: np.random.Generator, n: int, T: int, serial: Any) -> np.ndarray:
    """Standard normal errors that are AR(1), with one coefficient or one for each individual."""
    u = rng.normal(size=(n, T))
    for t in range(1, T):
        u[:, t] = serial * u[:, t - 1] + np.sqrt(1 - serial**2) * u[:, t]
    return u


def fit_of(
    model: Any, formula: str = "y ~ x", **options: Any
) -> Callable[[pd.DataFrame], pq.Result]:
    return lambda data: model(formula, data, "id", "t", **options).fit()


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
    study: Study, section: str, cases: Sequence[Case], reps: int = REPLICATIONS
) -> pd.DataFrame:
    """A row for each case and term with a known truth, which scores both kinds of interval."""
    reps, draws = study.replications(reps, 4), 9 if study.quick else DRAWS
    parts = []
    for case in cases:
        folder = f"{section}/{re.sub(r'[^A-Za-z0-9.]+', '-', case.name)}"
        estimator = {case.name: partial(_with_errors, case, draws)}
        parts.append(_scores(study.simulate(folder, case.design, estimator, reps)))
    return pd.concat(parts, ignore_index=True)


def _scores(simulation: pq.simulate.Simulation) -> pd.DataFrame:
    """The bias and the rejections of a term's worst quantile, and the mean of the rest."""
    d = simulation.draws
    by_quantile = d.assign(
        error=d.estimate - d.truth,
        given=100.0 * d.std_error.notna(),
        default=100.0 * ((d.conf_low > d.truth) | (d.conf_high < d.truth)),
        conventional=100.0 * ((d.conventional_low > d.truth) | (d.conventional_high < d.truth)),
        length=d.conf_high - d.conf_low,
        conventional_length=d.conventional_high - d.conventional_low,
    ).groupby([d.estimator.rename("Case"), d.term.rename("Term"), "quantile"], sort=False)
    mean, sd = by_quantile.mean(numeric_only=True), by_quantile.estimate.std()
    columns = {
        "Bias / sd": ((mean.error / sd).abs(), "max"),
        "s.e. / sd": (mean.std_error / sd, "mean"),
        "Given, %": (mean.given, "mean"),
        CONVENTIONAL: (mean.conventional, "max"),
        DEFAULT: (mean.default, "max"),
        "Length": (mean.length / mean.conventional_length, "mean"),
    }
    by_term = {
        name: values.groupby(["Case", "Term"], sort=False).agg(how)
        for name, (values, how) in columns.items()
    }
    return pd.DataFrame(by_term).reset_index().assign(Failures=len(simulation.failures))
