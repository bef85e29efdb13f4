"""The size and power of the test that individuals differ in level only."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import pqr_cvx as pq
from pqr_cvx.experiments.coverage.applied import panel
from pqr_cvx.experiments.coverage.cases import Sampler
from pqr_cvx.experiments.moments.designs import MomentsDesign
from pqr_cvx.experiments.study import Study
from pqr_cvx.simulate import Design, frame

TITLE = "Shared effects"
ABOUT = (
    "The share of samples in which `test_shared_effects()` rejects at 5%, and in which the summary "
    "warns, for free effects shared by τ = 0.1, 0.5 and 0.9. In the first seven cases individuals "
    "differ in level only."
)


def treatment(
    n: int, T: int, treated: float, anyone: float, rng: np.random.Generator
) -> pd.DataFrame:
    """A difference in differences with no effect. The treated, or a random half, can be noisier."""
    group, post = np.arange(n)[:, None] % 2, np.arange(T) >= T / 2
    spread = np.where(group, treated, 1) * rng.choice([1, anyone], (n, 1))
    y = rng.normal(size=(n, 1)) + spread * rng.normal(size=(n, T))
    return frame(y, x=1.0 * group * post, post=1.0 * post)


def _sampler(function: Any, *args: Any, **options: Any) -> Sampler:
    return Sampler(partial(function, *args, **options), {})


CASES = {
    "Difference in differences, 50 × 40": _sampler(treatment, 50, 40, 1, 1),
    "Spread 1 + x, 30 × 10": MomentsDesign(30, 10),
    "Spread 1 + x, 500 × 5": MomentsDesign(500, 5),
    "Spread 1 + x, χ² errors, 500 × 5": MomentsDesign(500, 5, "chi2"),
    "Spread 1 + x, t₃ errors that persist, 200 × 10": Design(
        200, 10, "scale", "t3", serial=0.6, gamma=1
    ),
    "Awkward": _sampler(panel, awkward=True),
    "Rounded": _sampler(panel, rounded=True),
    "The treated twice as noisy, 50 × 40": _sampler(treatment, 50, 40, 2, 1),
    "The treated 1.3 times as noisy, 100 × 10": _sampler(treatment, 100, 10, 1.3, 1),
    "Spread 1 + x + a, 200 × 10": MomentsDesign(200, 10, kappa=1),
    "A random half twice as noisy, 100 × 10": _sampler(treatment, 100, 10, 1, 2),
}


def _verdicts(data: pd.DataFrame) -> dict[str, float]:
    formula = "y ~ x + post" if "post" in data else "y ~ x"
    weights = "w" if "w" in data else None
    fit = pq.PanelQR(formula, data, "id", "t", quantiles=[0.1, 0.5, 0.9], weights=weights).fit()
    warns = any("spread follows" in note for note in fit.summary().notes)
    return {"rejects": fit.test_shared_effects().pvalue < 0.05, "warns": warns}


def table(study: Study) -> pd.DataFrame:
    reps = study.replications(400, 2)
    simulation = study.simulate("spreads", CASES, {"Shared": _verdicts}, reps)
    shares = simulation.draws.pivot_table("estimate", "design", "term", sort=False)
    shares = shares.rename_axis(index="case", columns=None).reset_index()
    return shares.assign(reps=reps, failures=len(simulation.failures))
