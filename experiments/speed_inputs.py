"""The benchmark's data and its clock."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd


def synthetic(n: int, T: int, p: int, seed: int = 0) -> tuple[str, pd.DataFrame]:
    """A formula and a Gaussian panel with p regressors, each partly constant within individuals."""
    rng, ids = np.random.default_rng(seed), np.repeat(np.arange(n), T)
    x = {f"x{j}": rng.normal(size=n * T) + rng.normal(size=n)[ids] for j in range(p)}
    y = sum(x.values()) / np.sqrt(p) + rng.normal(size=n)[ids] + rng.normal(size=n * T)
    frame = pd.DataFrame({"id": ids, "t": np.tile(np.arange(T), n), "y": y, **x})
    return f"y ~ {' + '.join(x)}", frame


def fastest(call: Callable[[], Any], repeats: int = 3, budget: float = 3.0) -> tuple[float, Any]:
    """The least of several timings, stopping early once they have used the budget, and a result."""
    times: list[float] = []
    while len(times) < repeats and sum(times) < budget:
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
    return min(times), result
