"""Confidence sets under weak instruments."""

from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import pqr_cvx as pq
from pqr_cvx.experiments.coverage.applied import panel
from pqr_cvx.experiments.coverage.cases import Sampler
from pqr_cvx.experiments.study import Study

TITLE = "Weak instruments"
ABOUT = (
    "The share of 95% sets that miss the truth at τ = 0.25, on 100 × 5, and the mean first-stage "
    "F. The usual interval is scored where the fit has a solution."
)
# The design's options, the instruments and the effects.
CASES: dict[str, tuple[dict[str, Any], str, str]] = {
    "Pooled, strong": ({"T": 5}, "z", "none"),
    "Pooled, weak": ({"T": 5, "strength": 0.06}, "z", "none"),
    "Pooled, three weak instruments": ({"T": 5, "strength": 0.06}, "z + z2 + z3", "none"),
    "Effects, weak": ({"T": 5, "strength": 0.06}, "z", "by_quantile"),
}


def _verdicts(instruments: str, effects: str, data: pd.DataFrame) -> dict[str, float]:
    formula = f"y ~ x + [d ~ {instruments}]"
    model = pq.InstrumentalQR(formula, data, "id", quantiles=0.25, weights="w", effects=effects)
    found, usual = model.robust_set(), np.nan
    with suppress(pq.SolverError, pq.InferenceError):
        if effects == "none":
            usual = model.fit().asymptotic().pvalues.loc["d", 0.25] < 0.05
    return {
        "F": model.first_stage.F["d"],
        "The robust set misses, %": 100 * (not ((found.lower <= 0) & (found.upper >= 0)).any()),
        "It is unbounded, %": 100 * np.isinf(found.to_numpy()).any(),
        "The usual interval misses, %": 100 * usual,
    }


def table(study: Study) -> pd.DataFrame:
    reps, rows = study.replications(200, 2), []
    for k, (name, (options, instruments, effects)) in enumerate(CASES.items()):
        design = Sampler(partial(panel, **options), {})
        verdicts = partial(_verdicts, instruments, effects)
        simulation = study.simulate(f"weak/{k}", design, {name: verdicts}, reps)
        means = simulation.draws.groupby("term", sort=False).estimate.mean()
        rows.append({"Case": name, **means, "Failures": len(simulation.failures)})
    return pd.DataFrame(rows)
