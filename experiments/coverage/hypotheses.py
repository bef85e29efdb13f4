"""The size and power of joint tests, and the coverage of the other intervals."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

import pqr_cvx as pq
from pqr_cvx.experiments.coverage.biased import treatment
from pqr_cvx.experiments.coverage.cases import (
    CONVENTIONAL,
    DEFAULT,
    QUARTILES,
    REPLICATIONS,
    TAILS,
    Sampler,
    panel_qr,
    seed_of,
)
from pqr_cvx.experiments.coverage.fragile import treated
from pqr_cvx.experiments.study import Study
from pqr_cvx.simulate import Design, frame

TITLE = "Joint tests, and the other intervals"
ABOUT = (
    "Rejections by 5% tests, and misses by 95% intervals, with 39 draws. A refusal counts as no "
    "rejection. The 18 countries have 19 years, and fixed effects that the nine deciles share. The "
    "best contrast is the most powerful of the 36 between two deciles, chosen with hindsight."
)
DECILES = np.arange(1, 10) / 10
JOINT_POWER, SINGLE_POWER = "Equal slopes, if they differ", "The best single contrast"
POWER = "Power: "  # starts the name of a verdict on a false null

Verdicts = dict[str, bool]


def countries(fan: float, rng: np.random.Generator, n: int = 18, T: int = 19) -> pd.DataFrame:
    """Half of the variance of x lies between countries. The errors' scale is 1 + fan × x."""
    x = rng.uniform(size=(n, 1)) + rng.uniform(size=(n, T))
    return frame(rng.normal(size=(n, 1)) + x + (1 + fan * x) * rng.normal(size=(n, T)), x=x)


def _rejects(test: Callable[..., pq.TestResult], *args: Any) -> bool:
    try:
        return test(*args).pvalue < 0.05
    except pq.InferenceError:
        return False


def _misses(fit: pq.Result, method: str, truth: float, quantiles: Any = slice(None)) -> bool:
    band = fit.conf_int(method=method).loc["x"].loc[quantiles]
    return bool(((band.lower > truth) | (band.upper < truth)).any())


def _true_nulls(truth: float, fit: pq.Result) -> Verdicts:
    return {
        "The slope at every quantile": _rejects(fit.wald_test, f"x = {truth}"),
        "Equal slopes": _rejects(fit.test_equal_slopes, "x"),
        "Uniform band": _misses(fit, "uniform", truth),
        "Percentile interval, at the median": _misses(fit, "percentile", truth, [0.5]),
    }


def _unequal_slopes(fit: pq.Result) -> Verdicts:
    pairs = fit.lincom([f"x[{a}] - x[{b}]" for a, b in combinations(DECILES, 2)])
    single = {f"{POWER}{SINGLE_POWER}#{k}": p < 0.05 for k, p in enumerate(pairs.p_value)}
    return {POWER + JOINT_POWER: _rejects(fit.test_equal_slopes), **single}


def _few_treated(fit: pq.Result) -> Verdicts:
    return {"D at every quantile": _rejects(fit.wald_test, "D = 0")}


AT_DECILES = panel_qr("y ~ x", quantiles=DECILES)
TRIALS: dict[str, tuple[Any, Callable[[pd.DataFrame], pq.Result], Callable[..., Verdicts]]] = {
    "L1(0.5), ρ = 1, 60 × 6": (
        Design(60, 6, rho=1),
        panel_qr("y ~ x", pq.L1(0.5), quantiles=QUARTILES),
        partial(_true_nulls, 0),
    ),
    "The treated twice as noisy, 40 × 10": (
        Sampler(partial(treatment, 40, 10, 2), {}),
        panel_qr("y ~ x + post", quantiles=TAILS),
        partial(_true_nulls, 0),
    ),
    "5 treated of 30": (
        Sampler(partial(treated, 5), {}),
        panel_qr("y ~ x + D", quantiles=QUARTILES),
        _few_treated,
    ),
    "18 countries": (Sampler(partial(countries, 0), {}), AT_DECILES, partial(_true_nulls, 1)),
    "18 countries, scale 1 + 0.7x": (
        Sampler(partial(countries, 0.7), {}),
        AT_DECILES,
        _unequal_slopes,
    ),
}


def _verdicts(name: str, draws: int, data: pd.DataFrame) -> Verdicts:
    """Each verdict under both kinds of inference, from one set of draws."""
    _, fitted, judge = TRIALS[name]
    fit = fitted(data).bootstrap(draws, seed=seed_of(data), n_jobs=1, progress=False)
    assert fit.uncertainty is not None
    kinds = {CONVENTIONAL: replace(fit, uncertainty=fit.uncertainty.conventional), DEFAULT: fit}
    return {f"{kind}|{test}": v for kind, f in kinds.items() for test, v in judge(f).items()}


def table(study: Study) -> pd.DataFrame:
    reps, draws = study.replications(REPLICATIONS, 2), 19 if study.quick else 39
    rows: dict[tuple[str, str], dict[str, Any]] = {}
    for k, (name, (design, _, _)) in enumerate(TRIALS.items()):
        estimator = {name: partial(_verdicts, name, draws)}
        simulation = study.simulate(f"hypotheses/{k}", design, estimator, reps)
        for key, share in simulation.draws.groupby("term", sort=False).estimate.mean().items():
            kind, test = key.split("#")[0].split("|")  # the single contrasts share a row
            null = "false" if test.startswith(POWER) else "true"
            row = rows.setdefault((name, test.removeprefix(POWER)), {"Null": null})
            row[kind] = max(row.get(kind, 0), 100 * share)
            row["Failures"] = len(simulation.failures)
    frame = pd.DataFrame.from_dict(rows, "index").rename_axis(["Case", "Test"]).reset_index()
    return frame[["Case", "Test", "Null", CONVENTIONAL, DEFAULT, "Failures"]]
