"""Powell's estimator, on a nonadditive design and on awkward additive ones."""

from functools import partial

import numpy as np
import pandas as pd

import pqr_cvx as pq
from pqr_cvx.experiments.coverage.cases import Case, Sampler, fit_of, scored
from pqr_cvx.experiments.study import Study
from pqr_cvx.simulate import frame

TITLE = "Powell's estimator"
ABOUT = (
    "At τ = .25. The nonadditive design is y = U(1 + x), where x and the uniform rank U share an "
    "effect. With attrition, x has a trend, and the half with lower effects leave midway."
)


def nonadditive(rng: np.random.Generator, n: int, T: int) -> pd.DataFrame:
    effect = rng.random((n, 1))
    x, total = effect + rng.random((2, n, T))
    rank = np.where(total < 1, total**2 / 2, 1 - (2 - total) ** 2 / 2)  # the triangular CDF
    return frame(rank * (1 + x), x=x)


def attrition(rng: np.random.Generator, n: int = 150, T: int = 6) -> pd.DataFrame:
    effect = rng.normal(size=(n, 1))
    x = effect + np.arange(T) / 2 + rng.normal(size=(n, T))
    data = frame(effect + x + rng.normal(size=(n, T)), x=x, effect=effect)
    return data[(data.effect > 0) | (data.t < T / 2)]


def _design(n: int, T: int) -> Sampler:
    return Sampler(partial(nonadditive, n=n, T=T), lambda tau: {"x": tau})


FIT = fit_of(pq.Powell, quantiles=0.25)
CASES = [
    Case("Nonadditive, 300 × 2", _design(300, 2), FIT),
    Case("The same, by formula", _design(300, 2), FIT, pq.Result.asymptotic),
    Case("Nonadditive, 18 × 20", _design(18, 20), FIT),
    Case("Attrition, 150 × 6, by formula", Sampler(attrition, {"x": 1}), FIT, pq.Result.asymptotic),
]


def table(study: Study) -> pd.DataFrame:
    return scored(study, "powell", CASES)
