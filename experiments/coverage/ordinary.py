"""Koenker's location-scale design, in which only a short panel biases the estimates."""

import pandas as pd

import pqr_cvx as pq
from pqr_cvx.experiments.coverage.cases import QUARTILES, Case, fit_of, koenker, scored
from pqr_cvx.experiments.study import Study
from pqr_cvx.simulate import Design

TITLE = "Heteroskedastic errors"
ABOUT = "y = α + z + (1 + 0.5x)u, with x ~ χ²₃ and the rest Gaussian. n = 100, at the quartiles."


def _design(T: int, serial: float) -> Design:
    return Design(100, T, "scale", serial=serial, gamma=0.5, invariant=True)


def _free(data: pd.DataFrame) -> pq.Result:
    return koenker("y ~ x", data).fit()


def _lasso(data: pd.DataFrame) -> pq.Result:
    return koenker("y ~ x + z", data).fit(pq.L1(0.5))


CASES = [
    Case("Fixed effects, T = 5, serial 0", _design(5, 0), _free),
    Case("Fixed effects, T = 5, serial 0.6", _design(5, 0.6), _free),
    Case("Fixed effects, T = 20, serial 0.6", _design(20, 0.6), _free),
    Case("L1(0.5), T = 5, serial 0.6", _design(5, 0.6), _lasso),
    Case("Canay, T = 5, serial 0", _design(5, 0), fit_of(pq.Canay, quantiles=QUARTILES)),
]


def table(study: Study) -> pd.DataFrame:
    return scored(study, "ordinary", CASES)
