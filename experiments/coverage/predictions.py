"""The coverage of prediction intervals, for known and for new individuals."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

import pqr_cvx as pq
from pqr_cvx.experiments.coverage.cases import Sampler, fit_of, panel_qr, persistent
from pqr_cvx.experiments.study import Study
from pqr_cvx.simulate import frame

TITLE = "Prediction intervals"
ABOUT = (
    "The percentage of outcomes inside `prediction_interval(level=0.9)`, and between the fitted 5% "
    "and 95% quantiles. Those of new individuals are at an effect of zero, and over the "
    "population. Each entry is a range over four estimators: shared effects, effects by quantile, "
    "`L1(0.2)` with `correlated=True`, and `LocationScale`. The intervals' target is 87 to 93, and "
    "their Monte Carlo error is about half a point."
)
REPLICATIONS = 30  # each scores hundreds of outcomes
LIMITS = [0.05, 0.95]
ESTIMATORS = {
    "Shared": panel_qr("y ~ x", quantiles=LIMITS),
    "By quantile": panel_qr("y ~ x", quantiles=LIMITS, effects="by_quantile"),
    "Penalized": panel_qr("y ~ x", pq.L1(0.2), quantiles=LIMITS, correlated=True),
    "Moments": fit_of(pq.LocationScale, quantiles=LIMITS),
}


def sample(
    rng: np.random.Generator,
    n: int = 300,
    T: int = 4,
    serial: float = 0,
    skewed: bool = False,
    unbalanced: bool = False,
) -> pd.DataFrame:
    """n individuals to fit in T periods, their next period, and n new individuals: see ``role``."""
    shape = (2 * n, T + 1)
    effects, x = rng.normal(size=(2 * n, 1)), rng.uniform(0, 2, shape)
    errors = persistent(rng, *shape, serial)
    if skewed:
        x += 0.5 * (effects > 0)
        spread = (0.2 + x) * rng.lognormal(sigma=0.5, size=(2 * n, 1))
        errors = spread * (rng.chisquare(3, shape) - 3) / np.sqrt(6)
    first = rng.integers(0, T, (2 * n, 1)) if unbalanced else 0
    data = frame(effects + x + errors, x=x, first=first)
    known, last = data.id < n, data.t == T
    data["role"] = np.select([known & ~last, known, last], ["fitted", "next", "new"], "")
    return data[data.t >= data["first"]]


DESIGNS = {
    "300 × 4, normal errors": sample,
    "300 × 4, skewed errors whose spread varies": partial(sample, skewed=True),
    "300 × 4, serial correlation of 0.7": partial(sample, serial=0.7),
    "300 individuals with 1 to 6 periods": partial(sample, T=6, unbalanced=True),
    "150 × 10, normal errors": partial(sample, n=150, T=10),
}


def _coverage(
    estimator: Callable[[pd.DataFrame], pq.Result], data: pd.DataFrame
) -> dict[str, float]:
    fitted, known, new = (data[data.role == role] for role in ("fitted", "next", "new"))
    fit = estimator(fitted)
    limits = {
        "Next period: quantiles": fit.predict(known),
        "Next period: interval": fit.prediction_interval(known),
        "New: effect of zero": fit.predict(new, unseen="zero"),
        "New: population": fit.predict(new, unseen="population"),
        "New: interval": fit.prediction_interval(new),
    }
    return {
        name: 100 * data.y[band.index].between(band.iloc[:, 0], band.iloc[:, 1]).mean()
        for name, band in limits.items()
    }


def table(study: Study) -> pd.DataFrame:
    reps, rows = study.replications(REPLICATIONS, 1), []
    estimators = {name: partial(_coverage, fit) for name, fit in ESTIMATORS.items()}
    for k, (case, design) in enumerate(DESIGNS.items()):
        simulation = study.simulate(f"predictions/{k}", Sampler(design, {}), estimators, reps)
        means = simulation.draws.groupby(["term", "estimator"], sort=False).estimate.mean()
        ranges = {
            name: f"{values.min():.1f} to {values.max():.1f}"
            for name, values in means.groupby("term", sort=False)
        }
        rows.append({"Case": case, **ranges, "Failures": len(simulation.failures)})
    return pd.DataFrame(rows)
