"""Designs in which a normal law for the t ratio finds significance that is not there."""

from functools import partial

import numpy as np
import pandas as pd

import pqr_cvx as pq
from pqr_cvx.experiments.coverage.cases import Case, Sampler, panel_qr, scored
from pqr_cvx.experiments.study import Study
from pqr_cvx.simulate import frame

TITLE = "Few clusters, few draws and ties"
ABOUT = (
    "y = α + x + u, all standard normal, at the median. D marks some of 30 "
    "individuals in the last five of ten periods, and has no effect. The tied outcome is Poisson."
)


def plain(n: int, T: int, rng: np.random.Generator) -> pd.DataFrame:
    x, u = rng.normal(size=(2, n, T))
    return frame(rng.normal(size=(n, 1)) + x + u, x=x)


def treated(count: int, rng: np.random.Generator) -> pd.DataFrame:
    data = plain(30, 10, rng)
    return data.assign(D=1.0 * ((data.id < count) & (data.t >= 5)))


def unbalanced(rng: np.random.Generator) -> pd.DataFrame:
    """Three individuals with 60 rows, and 47 with one to four."""
    data = plain(50, 60, rng)
    return data[(data.id < 3) | (data.t <= data.id % 4)]


def tied(mean: float, rng: np.random.Generator) -> pd.DataFrame:
    x, D = rng.normal(size=(400, 1)), rng.integers(2, size=(400, 1))
    return frame(rng.poisson(mean, (400, 1)).astype(float), x=x, D=D)


def _pooled(formula: str, data: pd.DataFrame) -> pq.Result:
    return pq.QuantReg(formula, data, "id").fit()


def _within(data: pd.DataFrame) -> pq.Result:
    return pq.PanelLS("y ~ x + D", data, "id").fit()


def _few_treated(count: int) -> list[Case]:
    design, name = Sampler(partial(treated, count), {"D": 0}), f"{count} treated"
    pooled, formula = partial(_pooled, "y ~ x + D"), pq.Result.asymptotic
    return [
        Case(f"{name}: fixed effects, bootstrap", design, panel_qr("y ~ x + D")),
        Case(f"{name}: pooled, clustered formula", design, pooled, formula),
        Case(f"{name}: least squares, clustered formula", design, _within, formula),
    ]


def _sized(n: int, T: int) -> Sampler:
    return Sampler(partial(plain, n, T), {"x": 1})


FIXED = panel_qr("y ~ x")
CASES = [
    *(case for count in (1, 3) for case in _few_treated(count)),
    Case("3 individuals, T = 20", _sized(3, 20), FIXED),
    Case("10 individuals, T = 10", _sized(10, 10), FIXED),
    Case("5 draws, 50 × 5", _sized(50, 5), FIXED, {"reps": 5}),
    Case("100 individuals, T = 2", _sized(100, 2), FIXED),
    Case("T from 1 to 60", Sampler(unbalanced, {"x": 1}), FIXED),
    *(
        # With a mean of 2.674, the median lies on the edge between 2 and 3.
        Case(
            f"Ties, Poisson({mean})",
            Sampler(partial(tied, mean), {"x": 0, "D": 0}),
            partial(_pooled, "y ~ x + D"),
        )
        for mean in (1, 2.674, 30)
    ),
]


def table(study: Study) -> pd.DataFrame:
    return scored(study, "fragile", CASES)
