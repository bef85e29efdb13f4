"""The size and power of tests, and the coverage of the other intervals."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import pqr_cvx as pq
from pqr_cvx.experiments.coverage.cases import QUARTILE_TAUS, Sampler, koenker, panel_qr, seed_of
from pqr_cvx.experiments.coverage.fragile import plain, treated
from pqr_cvx.experiments.study import Study
from pqr_cvx.simulate import Design

TITLE = "Tests, and the other intervals"
ABOUT = (
    "The share of 5% tests that reject, or of 95% intervals that miss, with 99 draws. Unless "
    "stated, the fit is L1(0.5) at the quartiles, in the Gaussian location design on 100 × 5."
)

Verdicts = dict[str, float]
Options = dict[str, Any]


def _rejects(test: Callable[..., pq.TestResult], *args: Any, **options: Any) -> float:
    """1 or 0, or NaN for a refusal."""
    try:
        return float(test(*args, **options).pvalue < 0.05)
    except pq.InferenceError:
        return np.nan


def _misses(fit: pq.Result, method: str, truth: float, quantiles: Any = slice(None)) -> float:
    band = fit.conf_int(method=method).loc["x"].loc[quantiles].dropna()
    return float(((band.lower > truth) | (band.upper < truth)).any()) if len(band) else np.nan


def _penalized(data: pd.DataFrame) -> pq.Result:
    return koenker("y ~ x", data).fit(pq.L1(0.5))


def _location(data: pd.DataFrame, options: Options) -> Verdicts:
    fit = _penalized(data).bootstrap(progress=False, **options)
    return {
        "Wald": _rejects(fit.wald_test, "x = 0"),
        "Equal slopes": _rejects(fit.test_equal_slopes),
        "Percentile interval": _misses(fit, "percentile", 0, [0.5]),
        "Uniform band": _misses(fit, "uniform", 0),
        "Power: Wald, slope off by 0.15": _rejects(fit.wald_test, "x = 0.15"),
    }


def _scale(data: pd.DataFrame, options: Options) -> Verdicts:
    fit = _penalized(data).bootstrap(progress=False, **options)
    return {"Power: equal slopes": _rejects(fit.test_equal_slopes)}


def _shrinkage(label: str, data: pd.DataFrame, options: Options) -> Verdicts:
    return {label: _rejects(_penalized(data).test_shrinkage_bias, **options)}


def _deciles(data: pd.DataFrame, options: Options) -> Verdicts:
    fit = pq.QuantReg("y ~ x", data, "id", quantiles=np.arange(1, 10) / 10).fit()
    drawn = fit.bootstrap(progress=False, **options)
    return {
        "Uniform band": _misses(drawn, "uniform", 1),
        "Uniform band, formula": _misses(fit.asymptotic(), "uniform", 1),
        "Percentile interval": _misses(drawn, "percentile", 1, [0.5]),
        "Equal slopes": _rejects(drawn.test_equal_slopes),
    }


def _few_treated(data: pd.DataFrame, options: Options) -> Verdicts:
    fit = panel_qr("y ~ x + D", quantiles=QUARTILE_TAUS)(data).bootstrap(progress=False, **options)
    formula = pq.QuantReg("y ~ x + D", data, "id", quantiles=QUARTILE_TAUS).fit().asymptotic()
    return {
        "Wald, D at three quantiles": _rejects(fit.wald_test, "D = 0"),
        "Wald, D and x at the median": _rejects(fit.wald_test, "D[0.5] = 0, x[0.5] = 1"),
        "Wald, D at three quantiles, pooled formula": _rejects(formula.wald_test, "D = 0"),
    }


TRIALS: dict[str, tuple[Any, Callable[[pd.DataFrame, Options], Verdicts]]] = {
    "Location": (Design(100, 5), _location),
    "Location, serial 0.6": (Design(100, 5, serial=0.6), _location),
    "Scale 1 + 0.5x": (Design(100, 5, "scale", gamma=0.5), _scale),
    "Independent effects": (Design(100, 5), partial(_shrinkage, "Shrinkage bias")),
    "Correlated effects, ρ = 1": (
        Design(100, 5, rho=1),
        partial(_shrinkage, "Power: shrinkage bias"),
    ),
    "Pooled deciles, 10 × 20": (Sampler(partial(plain, 10, 20), {}), _deciles),
    "Fixed effects, 5 treated of 30": (Sampler(partial(treated, 5), {}), _few_treated),
}


def _verdicts(judge: Callable[..., Verdicts], draws: int, data: pd.DataFrame) -> Verdicts:
    return judge(data, {"reps": draws, "seed": seed_of(data), "n_jobs": 1})


def table(study: Study) -> pd.DataFrame:
    reps, draws = study.replications(200, 4), 19 if study.quick else 99
    parts = []
    for k, (name, (design, judge)) in enumerate(TRIALS.items()):
        estimator = {name: partial(_verdicts, judge, draws)}
        s = study.simulate(f"hypotheses/{k}", design, estimator, reps).summary()
        columns = {
            "estimator": "design",
            "term": "test",
            "mean": "rejects",
            "mean_se": "rejects_se",
        }
        parts.append(s[[*columns, "reps", "failures"]].rename(columns=columns))
    return pd.concat(parts, ignore_index=True)
