"""The split-panel jackknife (Dhaene and Jochmans 2015), which removes a bias of order 1/T."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pqr_cvx.data.panel import Panel
from pqr_cvx.fitting.estimate import Estimate


def jackknife(refit: Callable[[Panel], Estimate], panel: Panel) -> Estimate:
    """2b - (b₁ + b₂) / 2, from the first and the last half of each individual's rows.

    At odd T the halves share the middle row, and the factors change to match their length.
    """
    period = np.arange(len(panel.y)) - panel.starts[panel.entity]
    T = panel.sizes[panel.entity]
    early, late = period < (T + 1) // 2, period >= T // 2
    halves = [refit(panel.keep(half)).reported for half in (early, late)]
    whole = refit(panel)
    bias = (np.mean(halves, axis=0) - whole.params) * early.sum() / (~early).sum()
    return replace(
        whole,
        params=whole.params - np.nan_to_num(bias),
        objective=np.nan,
        unidentified=whole.unidentified | np.isnan(bias).any(axis=1),
    )
