"""What allowing for bias costs where there is none: in the intervals' length, and in time."""

import time

import numpy as np
import pandas as pd

import pqr_cvx as pq
from pqr_cvx.experiments.coverage.cases import QUARTILES, Case, panel_qr
from pqr_cvx.experiments.study import Study
from pqr_cvx.simulate import Design

TITLE = "The cost where nothing is biased"
ABOUT = (
    "The default over the conventional bootstrap, in the Gaussian location design at the "
    "quartiles: the mean length of x's 95% intervals, and the CPU time. A length needs few "
    "replications but many draws, so these have 10 of 199."
)
FITS = {"Fixed effects": None, "L1(0.5)": pq.L1(0.5)}
CASES = [
    Case(f"{name}, {n} × {T}", Design(n, T), panel_qr("y ~ x", penalty, quantiles=QUARTILES))
    for n, T in ((18, 19), (100, 10), (100, 4), (100, 6), (150, 8))
    for name, penalty in FITS.items()
]


def _length_and_time(fit: pq.Result, draws: int, seed: int, conventional: bool) -> list[float]:
    start = time.process_time()
    drawn = fit.bootstrap(draws, seed=seed, n_jobs=1, progress=False, conventional=conventional)
    limits = drawn.conf_int().loc["x"]
    return [(limits.upper - limits.lower).mean(), time.process_time() - start]


def table(study: Study) -> pd.DataFrame:
    reps, draws, rows = (2, 9, []) if study.quick else (10, 199, [])
    for case in CASES:
        totals = np.zeros((2, 2))
        for seed in range(study.seed, study.seed + reps):
            fit = case.fit(case.design.draw(seed))
            totals += [_length_and_time(fit, draws, seed, kind) for kind in (False, True)]
        rows.append([case.name, case.design.n / case.design.T, *totals[0] / totals[1]])
    return pd.DataFrame(rows, columns=["Case", "n/T", "Length", "Time"])
