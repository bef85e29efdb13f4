"""What a harder problem costs, beside a plain one on the same data."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import cvxpy as cp
import numpy as np

import pqr_cvx as pq
from pqr_cvx.experiments.benchmark import inputs
from pqr_cvx.experiments.benchmark.clock import Call, Timing, fastest
from pqr_cvx.experiments.benchmark.inputs import LASSO, QUARTILES


class _ByCost(pq.Penalty):
    def expression(self, effects: cp.Expression, panel: pq.Panel) -> cp.Expression:
        return cp.norm1(cp.multiply(panel.per_entity("cost"), effects))


def no_crossing(v: pq.Variables) -> list[Any]:
    return [cp.diff(v.fitted, axis=1) >= 0]


def _pairs(quick: bool) -> Iterator[tuple[str, Call, str, Call]]:
    n = 200 if quick else 5000
    formula, data = inputs.synthetic(n, 12, 4, seed=7)
    data["region"] = data.id % 25

    def fit(penalty: pq.Penalty, **options: Any) -> Call:
        return partial(pq.PanelQR(formula, data, "id", **QUARTILES | options).fit, penalty)

    size, plain, varying = f"{n:,} × 12", ("L1", fit(LASSO)), {"effects": "by_quantile"}
    yield f"GroupLasso, {size}", fit(pq.GroupLasso(0.5, groups="region")), *plain
    yield f"A user's Euclidean norm, {size}", fit(pq.Custom(cp.norm2, 20)), *plain
    yield f"GroupLasso across quantiles, {size}", fit(pq.GroupLasso(0.3), **varying), *plain
    yield f"No crossing, {size}", fit(LASSO, constraints=no_crossing), *plain

    def wages(count: int, **options: Any) -> pq.PanelQR:
        taus = np.arange(1, count + 1) / (count + 1)
        return inputs.wage_model(quantiles=taus, quantile_weights=None, **options)

    many = 19 if quick else 99
    yield (
        f"Wages at {many} quantiles",
        partial(wages(many).fit, LASSO),
        "9 quantiles",
        partial(wages(9).fit, LASSO),
    )
    apart = [inputs.wage_model(quantiles=k / 20, quantile_weights=None) for k in range(1, 20)]
    yield (
        "Wages with effects by quantile, at 19",
        partial(wages(19, **varying).fit, LASSO * (1 / 19)),
        "19 separate fits",
        lambda: [model.fit(LASSO) for model in apart],
    )

    small_formula, small = inputs.synthetic(100, 5, 1)
    model = pq.PanelQR(small_formula, small.assign(cost=1 + small.id / 100), "id", **QUARTILES)
    yield (
        "200 draws under a user's per-individual weights, 100 × 5",
        partial(model.fit(_ByCost(0.5)).bootstrap, 200, conventional=True),
        "L1",
        partial(model.fit(LASSO).bootstrap, 200, conventional=True),
    )


def rows(quick: bool) -> Iterator[Timing]:
    for work, harder, against, plain in _pairs(quick):
        seconds, base = fastest(harder)[0], fastest(plain)[0]
        yield {
            "work": work,
            "time (s)": seconds,
            "against": against,
            "times as long": seconds / base,
        }
