"""The default bootstrap, where the theory is on its side."""

import pandas as pd

import pqr_cvx as pq
from pqr_cvx.experiments.coverage.cases import QUARTILE_TAUS, Case, koenker, scored
from pqr_cvx.experiments.study import Study
from pqr_cvx.simulate import Design

TITLE = "The default bootstrap"
ABOUT = "y = α + z + (1 + 0.5x)u, with x ~ χ²₃ and the rest Gaussian. n = 100, and 49 draws."

FITS = {
    "Fixed effects": lambda d: koenker("y ~ x", d).fit(),
    "Jackknifed": lambda d: koenker("y ~ x", d).fit().jackknife(),
    "L1(0.5)": lambda d: koenker("y ~ x + z", d).fit(pq.L1(0.5)),
    "Canay": lambda d: pq.Canay("y ~ x", d, "id", "t", quantiles=QUARTILE_TAUS).fit(),
}
CASES = [
    Case(
        f"{name}, T = {T}, serial {serial}",
        Design(100, T, "scale", serial=serial, gamma=0.5, invariant=True),
        fit,
    )
    for name, fit in FITS.items()
    for T, serial in ((5, 0), (5, 0.6), (20, 0.6))
    if not serial or name in ("Fixed effects", "L1(0.5)")
]


def table(study: Study) -> pd.DataFrame:
    return scored(study, "ordinary", CASES, reps=200)
