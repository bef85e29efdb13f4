"""Timing a call, and a row that compares two timings."""

import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import pqr_cvx as pq

Timing = dict[str, Any]
Call = Callable[[], Any]
ONE_THREAD = os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}


def fastest(call: Call, repeats: int = 3, budget: float = 2.0) -> tuple[float, Any]:
    """The least of several timings, stopping early once they have used the budget, and a result."""
    times: list[float] = []
    while len(times) < repeats and sum(times) < budget:
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
    return min(times), result


def compared(work: str, ours: float, peer: float, gap: float = np.nan) -> Timing:
    return {"work": work, "ours (s)": ours, "peer (s)": peer, "speed-up": peer / ours, "gap": gap}


def gap(fits: Sequence[pq.Result], objectives: Sequence[float]) -> float:
    """The relative gap in the objectives. Ours may be the lower, but never higher by 1e-6."""
    excess = np.array([fit.objective for fit in fits]) / objectives[: len(fits)] - 1
    if excess.max() > 1e-6:
        raise pq.SolverError(f"A peer found an objective lower by {excess.max():.1e}.")
    return float(np.abs(excess).max())
