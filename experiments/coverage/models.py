"""The default bootstrap under other penalties, further blocks and other losses."""

import numpy as np
import pandas as pd

import pqr_cvx as pq
from pqr_cvx.experiments.coverage.cases import Case, Sampler, panel_qr, scored
from pqr_cvx.experiments.study import Study
from pqr_cvx.simulate import Design, frame

TITLE = "Penalties, blocks and losses"
ABOUT = (
    "Koenker's Gaussian location design with a time-invariant z, on 60 × 5 with 49 draws. The "
    "reweighted penalties have sparse effects. With two blocks, each row is in one of 12 firms."
)


def firms(rng: np.random.Generator) -> pd.DataFrame:
    n, T, count = 60, 5, 12
    firm, (x, u) = rng.integers(count, size=(n, T)), rng.normal(size=(2, n, T))
    alpha, z = rng.normal(size=(2, n, 1))
    return frame(alpha + rng.normal(size=count)[firm] + x + z + u, x=x, z=z, firm=firm)


def _grouped(data: pd.DataFrame) -> pq.Result:
    return panel_qr("y ~ x + z", pq.GroupLasso(1, groups="g"))(data.assign(g=data.id // 4))


PLAIN, SPARSE = (Design(60, 5, effects=law, invariant=True) for law in ("normal", "sparse"))
FIRMS = Sampler(firms, {"x": 1, "z": 1})
CASES = [
    Case("L2(0.5)", PLAIN, panel_qr("y ~ x + z", pq.L2(0.5))),
    Case("GroupLasso(1), by individual", PLAIN, _grouped),
    Case("GroupLasso(1), by group", PLAIN, _grouped, {"cluster": "g"}),
    Case("Fused(1), all pairs", Design(30, 5, invariant=True), panel_qr("y ~ x + z", pq.Fused(1))),
    Case("Fused(5, neighbours=5)", PLAIN, panel_qr("y ~ x", pq.Fused(5, neighbours=5))),
    Case("AdaptiveL1(0.5)", SPARSE, panel_qr("y ~ x + z", pq.AdaptiveL1(0.5))),
    Case("SCAD(1)", SPARSE, panel_qr("y ~ x + z", pq.SCAD(1))),
    Case("MCP(1)", SPARSE, panel_qr("y ~ x + z", pq.MCP(1))),
    Case("Two blocks, free", FIRMS, panel_qr("y ~ x | id + firm")),
    Case(
        "Two blocks, L1 + L2",
        FIRMS,
        panel_qr("y ~ x + z | id + firm", pq.L1(0.5) + pq.L2(0.5, on="firm")),
    ),
    Case(
        "Expectile 0.8, L2(0.5)",
        PLAIN,
        panel_qr("y ~ x + z", pq.L2(0.5), quantiles=0.8, loss=pq.Expectile()),
    ),
    Case("Smoothed, L1(0.5)", PLAIN, panel_qr("y ~ x + z", pq.L1(0.5), loss=pq.Smoothed())),
]


def table(study: Study) -> pd.DataFrame:
    return scored(study, "models", CASES, reps=200)
