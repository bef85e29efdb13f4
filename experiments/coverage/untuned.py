"""Designs that played no part in choosing the reference fit's rules."""

import numpy as np
import pandas as pd

import pqr_cvx as pq
from pqr_cvx.experiments.coverage.biased import moments
from pqr_cvx.experiments.coverage.cases import Case, Sampler, fit_of, panel_qr, persistent, scored
from pqr_cvx.experiments.study import Study
from pqr_cvx.simulate import CanayDesign, Design, frame

TITLE = "Designs that the rules were not tuned on"
ABOUT = (
    "At τ = .25 and .75. With attrition, those with low effects leave sooner, and x trends and "
    "correlates with the effects. Staggered adoption has no effect, and those who adopt earlier "
    "are noisier. The user's estimator is also a test case of the reference fit, so it is not an "
    "independent check."
)
OUTER = [0.25, 0.75]


def attrition(rng: np.random.Generator, n: int = 120, T: int = 9) -> pd.DataFrame:
    a = rng.normal(size=(n, 1))
    x = a + np.arange(T) / 4 + rng.normal(size=(n, T))
    data = frame(a + x + rng.standard_t(3, (n, T)), x=x, stay=np.clip(6 + 2 * a, 2, T))
    return data[data.t < data.stay]


def staggered(rng: np.random.Generator, n: int = 30, T: int = 16) -> pd.DataFrame:
    start = rng.integers(3, T + 6, (n, 1))
    noise = (2.2 - start / 12) * persistent(rng, n, T, 0.3)
    return frame(rng.normal(size=(n, 1)) + noise, x=1.0 * (np.arange(T) >= start))


def firms(rng: np.random.Generator, n: int = 50, T: int = 6, count: int = 25) -> pd.DataFrame:
    firm, premium = rng.integers(count, size=(n, T)), rng.normal(size=count)
    x = premium[firm] + rng.normal(size=(n, T))
    y = rng.normal(size=(n, 1)) + premium[firm] + x + rng.normal(size=(n, T))
    return frame(y, x=x, firm=firm)


def growth(rng: np.random.Generator, n: int = 20, T: int = 25) -> pd.DataFrame:
    return frame(rng.normal(size=(n, 1)) + persistent(rng, n, T + 1, 0.85))


class Ridge(pq.Estimator):
    """A user's own estimator, whose penalty the library cannot see."""

    def estimate(self, panel: pq.Panel) -> pq.Estimate:
        return self.solve(panel, pq.L2(1))


CASES = [
    Case("Canay on his design, 100 × 5", CanayDesign(), fit_of(pq.Canay, quantiles=OUTER)),
    Case(
        "A user's ridge estimator, ρ = 1, 100 × 5",
        Design(100, 5, rho=1),
        fit_of(Ridge, quantiles=OUTER),
    ),
    Case(
        "Attrition, t₃ errors, L1(1), 120 × 2 to 9",
        Sampler(attrition, {"x": 1}),
        panel_qr("y ~ x", pq.L1(1), quantiles=OUTER),
    ),
    Case(
        "Staggered adoption, 30 × 16",
        Sampler(staggered, {"x": 0}),
        panel_qr("y ~ x | t", quantiles=OUTER),
    ),
    Case(
        "Firm effects that correlate with x, ridge on them, 50 × 6",
        Sampler(firms, {"x": 1}),
        panel_qr("y ~ x | firm", pq.L2(1, on="firm"), quantiles=OUTER),
    ),
    Case(
        "A lag of 0.85, 20 × 25",
        Sampler(growth, {"lag(y)": 0.85}),
        panel_qr("y ~ lag(y)", quantiles=OUTER),
    ),
    Case(
        "κ = 1, effects by quantile, no time=, 120 × 8",
        moments(120, 8, kappa=1, serial=0),
        lambda data: pq.PanelQR("y ~ x", data, "id", quantiles=OUTER, effects="by_quantile").fit(),
    ),
    Case(
        "κ = 0, serial 0.9, 200 × 10",
        moments(200, 10, serial=0.9),
        panel_qr("y ~ x", quantiles=OUTER),
    ),
]


def table(study: Study) -> pd.DataFrame:
    return scored(study, "untuned", CASES)
