"""The default bootstrap under other penalties and other losses."""

import pandas as pd

import pqr_cvx as pq
from pqr_cvx.experiments.coverage.cases import Case, panel_qr, scored
from pqr_cvx.experiments.study import Study
from pqr_cvx.simulate import Design

TITLE = "Other penalties and losses"
ABOUT = (
    "The median in the Gaussian location design with a time-invariant z, on 50 × 5 (30 × 5 for all "
    "pairs). The adaptive lasso has sparse effects, and groups have four members."
)


def _grouped(data: pd.DataFrame) -> pq.Result:
    return panel_qr("y ~ x + z", pq.GroupLasso(1, groups="g"))(data.assign(g=data.id // 4))


PLAIN, SPARSE = (Design(50, 5, effects=law, invariant=True) for law in ("normal", "sparse"))
CASES = [
    Case("L2(0.5)", PLAIN, panel_qr("y ~ x + z", pq.L2(0.5))),
    Case("GroupLasso(1), by group", PLAIN, _grouped, {"cluster": "g"}),
    Case("Fused(1), all pairs", Design(30, 5, invariant=True), panel_qr("y ~ x + z", pq.Fused(1))),
    Case("AdaptiveL1(0.5)", SPARSE, panel_qr("y ~ x + z", pq.AdaptiveL1(0.5))),
    Case(
        "Expectile 0.8, L2(0.5)",
        PLAIN,
        panel_qr("y ~ x + z", pq.L2(0.5), quantiles=0.8, loss=pq.Expectile()),
    ),
]


def table(study: Study) -> pd.DataFrame:
    return scored(study, "models", CASES)
