"""The study's data generators."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from pqr_cvx.simulate import frame

DISTRIBUTIONS = {"normal": stats.norm(), "chi2": stats.chi2(5), "t5": stats.t(5)}
BURN_IN = 30


@dataclass(frozen=True)
class MomentsDesign:
    """Machado and Santos Silva's y = a + x + (1 + x + κa) U, with x = (a + χ²₁) / 2 and a ~ χ²₁.

    U has a mean of zero and a variance of one. With κ = 0, individuals differ in level only.
    """

    n: int
    T: int
    errors: str = "normal"
    kappa: float = 0.0

    def draw(self, seed: Any = 0) -> pd.DataFrame:
        rng, errors, shape = (
            np.random.default_rng(seed),
            DISTRIBUTIONS[self.errors],
            (self.n, self.T),
        )
        a = rng.chisquare(1, (self.n, 1))
        x = (a + rng.chisquare(1, shape)) / 2
        U = (errors.rvs(shape, random_state=rng) - errors.mean()) / errors.std()
        return frame(a + x + (1 + x + self.kappa * a) * U, x=x)

    def truth(self, quantile: float) -> dict[str, float]:
        errors = DISTRIBUTIONS[self.errors]
        return {"x": 1 + float((errors.ppf(quantile) - errors.mean()) / errors.std())}


@dataclass(frozen=True)
class DynamicDesign:
    """y_t = α + 0.5 y_{t-1} + x_t + u_t, with α, x and u standard normal.

    It has two periods more than T, so that every fit can use the same T rows.
    """

    n: int
    T: int

    def draw(self, seed: Any = 0) -> pd.DataFrame:
        rng = np.random.default_rng(seed)
        x, u = rng.normal(size=(2, self.n, BURN_IN + self.T + 2))
        y = rng.normal(size=(self.n, 1)) + x + u
        for t in range(1, y.shape[1]):
            y[:, t] += 0.5 * y[:, t - 1]
        data = frame(y[:, BURN_IN:], x=x[:, BURN_IN:])
        return data.assign(used=1.0 * (data.t >= 2))

    def truth(self, quantile: float) -> dict[str, float]:
        return {"lag(y)": 0.5}
