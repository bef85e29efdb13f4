"""The benchmark's data."""

from typing import Any

import numpy as np
import pandas as pd

import pqr_cvx as pq
from pqr_cvx.experiments.wages.model import FORMULA

QUARTILES = pq.simulate.koenker_quartiles()
LASSO = pq.L1(0.5)


def synthetic(n: int, T: int, p: int, seed: int = 0) -> tuple[str, pd.DataFrame]:
    """A formula and a Gaussian panel with p regressors, each partly constant within individuals."""
    rng, ids = np.random.default_rng(seed), np.repeat(np.arange(n), T)
    x = {f"x{j}": rng.normal(size=n * T) + rng.normal(size=n)[ids] for j in range(p)}
    y = sum(x.values()) / np.sqrt(p) + rng.normal(size=n)[ids] + rng.normal(size=n * T)
    frame = pd.DataFrame({"id": ids, "t": np.tile(np.arange(T), n), "y": y, **x})
    return f"y ~ {' + '.join(x)}", frame


def matched(workers: int, firms: int, T: int = 6) -> tuple[str, pd.DataFrame]:
    """The same with firm effects. Each period, one worker in five moves to a random firm."""
    formula, data = synthetic(workers, T, 3)
    rng = np.random.default_rng(1)
    spell = np.cumsum((data.t == 0) | (rng.random(len(data)) < 0.2)) - 1
    data["firm"] = rng.integers(firms, size=spell.max() + 1)[spell]
    data["y"] += rng.normal(size=firms)[data.firm]
    return formula, data


def wide(rows: int, columns: int) -> tuple[str, pd.DataFrame]:
    """A cross-section in which ten of the columns matter."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(rows, columns))).add_prefix("x")
    y = X.iloc[:, :10].sum(axis=1) + rng.standard_t(3, rows)
    return f"y ~ {' + '.join(X)}", X.assign(y=y)


def cross_section(rows: int, columns: int, is_awkward: bool = False) -> tuple[str, pd.DataFrame]:
    """Independent Gaussian columns and errors, unless it is to be awkward.

    Then the columns are correlated, a fifth are dummies, and the errors are heteroskedastic t(3).
    """
    rng = np.random.default_rng(2)
    X, errors = rng.normal(size=(rows, columns)), rng.normal(size=rows)
    if is_awkward:
        X += rng.normal(size=(rows, 1))
        X[:, 4::5] = X[:, 4::5] > 1.5
        errors = rng.standard_t(3, rows) * np.exp(X[:, 0] / 4)
    data = pd.DataFrame(X).add_prefix("x")
    return f"y ~ {' + '.join(data)}", data.assign(y=X.sum(axis=1) / np.sqrt(columns) + errors)


def panel_model(n: int, T: int, p: int, seed: int = 0, **options: Any) -> pq.PanelQR:
    return pq.PanelQR(*synthetic(n, T, p, seed), "id", "t", **QUARTILES | options)


def wage_model(data: pd.DataFrame | None = None, **options: Any) -> pq.PanelQR:
    data = pq.datasets.wagepan() if data is None else data
    return pq.PanelQR(FORMULA, data, "nr", "year", **QUARTILES | options)
