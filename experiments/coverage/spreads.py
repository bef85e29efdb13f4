"""The size and power of the tests that compare two fits."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

import pqr_cvx as pq
from pqr_cvx.experiments.coverage.biased import moments, rising_spread, treatment
from pqr_cvx.experiments.coverage.cases import DEFAULT, REPLICATIONS, Sampler, persistent, seed_of
from pqr_cvx.experiments.study import Study
from pqr_cvx.simulate import Design, frame

TITLE = "Tests of shared effects and of shrinkage"
ABOUT = (
    "Rejections by `test_shared_effects` at τ = .1 and .9, and by `test_shrinkage_bias` under "
    "`L1(1)` at the median, with 19 draws."
)


def mixed_persistence(rng: np.random.Generator, n: int = 40, T: int = 12) -> pd.DataFrame:
    x, u = rng.normal(size=(n, T)), persistent(rng, n, T, np.arange(n) % 2 * 0.8)
    return frame(rng.normal(size=(n, 1)) + x + u, x=x)


def _sampler(function: Callable[..., pd.DataFrame], *args: float) -> Sampler:
    return Sampler(partial(function, *args), {})


SHARED, SHRINKAGE = "Shared effects", "Shrinkage"
CASES = [  # the test, the case, its design, and whether the null is true
    (SHARED, "The treated equally noisy, 40 × 10", _sampler(treatment, 40, 10, 1), True),
    (SHARED, "Persistence differs, 40 × 12", _sampler(mixed_persistence), True),
    (SHARED, "κ = 0, 100 × 6", moments(100, 6), True),
    (SHARED, "The treated twice as noisy, 40 × 10", _sampler(treatment, 40, 10, 2), False),
    (SHARED, "Spread rises with the mean of x, 7 × 30", _sampler(rising_spread, 7, 30), False),
    (SHRINKAGE, "Independent effects, 100 × 5", Design(100, 5), True),
    (SHRINKAGE, "ρ = 1, 100 × 5", Design(100, 5, rho=1), False),
]


def _rejects(test: str, data: pd.DataFrame) -> dict[str, float]:
    formula = "y ~ x + post" if "post" in data else "y ~ x"
    if test == SHARED:
        run = pq.PanelQR(formula, data, "id", "t", quantiles=[0.1, 0.9]).fit().test_shared_effects
    else:
        run = pq.PanelQR(formula, data, "id", "t").fit(pq.L1(1)).test_shrinkage_bias
    try:
        return {
            "rejects": run("x", reps=19, seed=seed_of(data), n_jobs=1, progress=False).pvalue < 0.05
        }
    except pq.InferenceError:  # a refusal is no rejection
        return {"rejects": False}


def table(study: Study) -> pd.DataFrame:
    reps, rows = study.replications(REPLICATIONS, 2), []
    for k, (test, case, design, null) in enumerate(CASES):
        simulation = study.simulate(f"spreads/{k}", design, {test: partial(_rejects, test)}, reps)
        rejections = 100 * simulation.draws.estimate.mean()
        rows.append([test, case, str(null).lower(), rejections, len(simulation.failures)])
    return pd.DataFrame(rows, columns=["Test", "Case", "Null", DEFAULT, "Failures"])
