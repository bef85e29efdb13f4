"""Designs in which the estimators are biased. The reference fit's rules were chosen on these."""

from functools import partial

import numpy as np
import pandas as pd
from scipy import special

import pqr_cvx as pq
from pqr_cvx.experiments.coverage.cases import (
    QUARTILES,
    TAILS,
    Case,
    Sampler,
    panel_qr,
    persistent,
    scored,
)
from pqr_cvx.experiments.moments.designs import DynamicDesign
from pqr_cvx.experiments.study import Study
from pqr_cvx.simulate import frame

TITLE = "Biased estimators"
ABOUT = (
    "Cases with κ are y = a + x + (1 + x + κa)u at the quartiles, with a ~ χ²₁, x = (a + χ²₁) / 2, "
    "and normal u with a serial correlation of 0.5 (none at T = 20). The others are at τ = .1, .5 "
    "and .9. Effects are free and shared unless a penalty is named."
)


def moments(n: int, T: int, kappa: float = 0, serial: float = 0.5, related: bool = True) -> Sampler:
    def sample(rng: np.random.Generator) -> pd.DataFrame:
        a, other = rng.chisquare(1, (2, n, 1))
        x = ((a if related else other) + rng.chisquare(1, (n, T))) / 2
        return frame(a + x + (1 + x + kappa * a) * persistent(rng, n, T, serial), x=x)

    return Sampler(sample, lambda tau: {"x": 1 + float(special.ndtri(tau))})


def treatment(n: int, T: int, noisier: float, rng: np.random.Generator) -> pd.DataFrame:
    """A difference in differences with no effect, in which the treated may be noisier."""
    treated, post = np.arange(n)[:, None] % 2, np.arange(T) >= T / 2
    y = rng.normal(size=(n, 1)) + np.where(treated, noisier, 1) * rng.normal(size=(n, T))
    return frame(y, x=1.0 * treated * post, post=1.0 * post)


def rising_spread(n: int, T: int, rng: np.random.Generator) -> pd.DataFrame:
    mean = np.linspace(0, 3, n)[:, None]
    x = mean + rng.normal(size=(n, T)) / 2
    return frame(rng.normal(size=(n, 1)) + x + (0.2 + mean) * rng.normal(size=(n, T)), x=x)


def _treatment(n: int, T: int, noisier: float) -> Sampler:
    return Sampler(partial(treatment, n, T, noisier), {"x": 0})


FREE, LASSO = (panel_qr("y ~ x", p, quantiles=QUARTILES) for p in (None, pq.L1(0.5)))
DIFFERENCES = panel_qr("y ~ x + post", quantiles=TAILS)
LAG, LAG_LASSO = (
    panel_qr("y ~ lag(y) + x", p, quantiles=TAILS, weights="used") for p in (None, pq.L1(0.5))
)
CASES = [
    Case("κ = 0, 300 × 6", moments(300, 6), FREE),
    Case("κ = 1, 300 × 6", moments(300, 6, kappa=1), FREE),
    Case("κ = 1, 200 × 20", moments(200, 20, kappa=1, serial=0), FREE),
    Case("κ = 0, 300 × 6, L1(0.5)", moments(300, 6), LASSO),
    Case("κ = 0, 300 × 6, L1(0.5), x free of a", moments(300, 6, related=False), LASSO),
    Case("κ = 0, 30 × 30", moments(30, 30), FREE),
    Case("κ = 0, 40 × 10", moments(40, 10), FREE),
    Case("The treated twice as noisy, 50 × 40", _treatment(50, 40, 2), DIFFERENCES),
    Case("The treated twice as noisy, 300 × 6", _treatment(300, 6, 2), DIFFERENCES),
    Case("The treated equally noisy, 50 × 40", _treatment(50, 40, 1), DIFFERENCES),
    Case("A lagged outcome, 200 × 10", DynamicDesign(200, 10), LAG),
    Case("A lagged outcome, 200 × 10, L1(0.5)", DynamicDesign(200, 10), LAG_LASSO),
    Case(
        "Spread rises with the mean of x, 7 × 30",
        Sampler(partial(rising_spread, 7, 30), {"x": 1}),
        panel_qr("y ~ x", quantiles=TAILS),
    ),
]


def table(study: Study) -> pd.DataFrame:
    return scored(study, "biased", CASES)
