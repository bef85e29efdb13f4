"""Standard errors from formulas."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import pqr_cvx as pq
from pqr_cvx.experiments.coverage.cases import Case, Sampler, panel_qr, scored
from pqr_cvx.experiments.moments.designs import DynamicDesign
from pqr_cvx.experiments.study import Study
from pqr_cvx.simulate import Design, frame

TITLE = "Formulas"
ABOUT = (
    "The Gaussian location design with n = 100, at the median unless stated. Cross-sections have "
    "500 rows. Weights are lognormal and independent of the errors."
)


def weighted(n: int, T: int, rng: np.random.Generator) -> pd.DataFrame:
    x, u = rng.normal(size=(2, n, T))
    return frame(x + u, x=x, w=rng.lognormal(size=(n, 1)))


def rare(count: int, rng: np.random.Generator) -> pd.DataFrame:
    """A dummy, with no effect, that marks a few of 500 rows."""
    return frame(rng.normal(size=(500, 1)), x=1.0 * (np.arange(500) < count)[:, None])


def _fit(model: Any, data: pd.DataFrame, formula: str = "y ~ x", **options: Any) -> pq.Result:
    return model(formula, data, "id", "t", **options).fit()


def _by(kind: str | None = None, **options: Any) -> Any:
    return partial(pq.Result.asymptotic, kind=kind, **options)


POOLED = partial(_fit, pq.QuantReg)
INDEPENDENT = _by(independent=True)
KINDS = ("iid", "nid", "kernel")
WEIGHTED = Sampler(partial(weighted, 500, 1), {"x": 1})
RARE = Sampler(partial(rare, 15), {"x": 0})
CASES = [
    *(
        Case(
            f"Fixed effects, T = {T}, τ = {tau}",
            Design(100, T),
            panel_qr("y ~ x", quantiles=tau),
            INDEPENDENT,
        )
        for T, tau in ((2, 0.5), (5, 0.1), (10, 0.25), (50, 0.9))
    ),
    Case(
        "Fixed effects, T = 8, scale 1 + 0.5x",
        Design(100, 8, "scale", gamma=0.5),
        panel_qr("y ~ x"),
        INDEPENDENT,
    ),
    Case(
        "Least squares, a lagged outcome, 200 × 10",
        DynamicDesign(200, 10),
        partial(_fit, pq.PanelLS, formula="y ~ lag(y) + x", weights="used"),
        _by(),
    ),
    Case(
        "Fixed and period effects, T = 8", Design(100, 8), panel_qr("y ~ x | id + t"), INDEPENDENT
    ),
    Case(
        "Fixed effects, T = 8, weighted",
        Sampler(partial(weighted, 100, 8), {"x": 1}),
        panel_qr("y ~ x", weights="w"),
        INDEPENDENT,
    ),
    *(Case(f"Pooled, cluster, T = {T}", Design(100, T), POOLED, _by()) for T in (5, 20)),
    Case(
        "Pooled with period effects, cluster, T = 5",
        Design(100, 5),
        partial(POOLED, formula="y ~ x | t"),
        _by(),
    ),
    *(Case(f"Cross-section, {kind}", Design(500, 1), POOLED, _by(kind)) for kind in KINDS),
    *(
        Case(f"Weighted, {kind}", WEIGHTED, partial(POOLED, weights="w"), _by(kind))
        for kind in KINDS
    ),
    *(Case(f"A dummy for 15 rows, {kind}", RARE, POOLED, _by(kind)) for kind in KINDS),
    *(
        Case(
            f"Weighted least squares, {kind}",
            WEIGHTED,
            partial(_fit, pq.PooledLS, weights="w"),
            _by(kind),
        )
        for kind in ("iid", "robust")
    ),
    Case(
        "Expectile 0.8, fixed effects, T = 5",
        Design(100, 5),
        panel_qr("y ~ x", quantiles=0.8, loss=pq.Expectile()),
        _by(),
    ),
    Case(
        "Smoothed, fixed effects, T = 5",
        Design(100, 5),
        panel_qr("y ~ x", loss=pq.Smoothed()),
        _by(),
    ),
    Case("Smoothed, cross-section", Design(500, 1), partial(POOLED, loss=pq.Smoothed()), _by()),
]


def table(study: Study) -> pd.DataFrame:
    return scored(study, "formulas", CASES)
