"""The structured solver against Clarabel and HiGHS, on awkward random panels."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pqr_cvx as pq

# Each takes the unit of y, so that the penalty bites alike at any scale.
LINEAR = {
    "none": lambda s: pq.L1(0),
    "l1": lambda s: pq.L1(),
    "weighted l1": lambda s: pq.L1(weights="v"),
    "fused": lambda s: pq.Fused(),
    "neighbours": lambda s: pq.Fused(10, neighbours=2),
    "largest": lambda s: pq.Custom(lambda a: cp.norm_inf(a) + cp.sum(cp.pos(a - s))),
    "top three": lambda s: pq.Custom(lambda a: cp.sum_largest(cp.abs(a), 3)),
}
QUADRATIC = {
    "l2": lambda s: pq.L2(1 / s),
    "huber": lambda s: pq.Custom(lambda a: cp.sum(cp.huber(a, 0.3 * s)), 1 / s),
    "elastic net": lambda s: pq.L1(0.5) + pq.L2(0.5 / s),
    "mean": lambda s: pq.L1() + pq.Custom(lambda a: cp.square(cp.sum(a) - s), 1 / s),
}
PENALTIES = LINEAR | QUADRATIC


def awkward(seed):
    """A model and a penalty, with a random mix of what troubles solvers."""
    rng = np.random.default_rng(seed)
    ties, singletons, extreme, outliers, weighted, rescaled = rng.random(6) < 0.35
    n = int(rng.integers(8, 60))
    ids = np.repeat(np.arange(n), rng.integers(1 if singletons else 3, 9, n))
    N = len(ids)
    x, dummy = rng.normal(size=N) + rng.normal(size=n)[ids], rng.random(N) < 0.3
    y = rng.normal(size=n)[ids] + x + dummy + rng.standard_t(3, N)
    if ties:
        x, y = x.round(), y.round()
    if outliers:
        crowded = np.flatnonzero(np.bincount(ids)[ids] > 4)
        y[rng.choice(crowded, 2)] = rng.choice([-1e4, 1e6, 1e9], 2)
    unit, x_unit = 10.0 ** rng.integers(-8, 9, 2) if rescaled else (1.0, 1.0)
    w = rng.exponential(size=N) * (rng.random(N) > 0.1) if weighted else 1.0
    data = pd.DataFrame({"id": ids, "y": y * unit, "x": x * x_unit, "d": dummy, "w": w})
    data["v"] = rng.exponential(size=n)[ids]
    pool = [0.01, 0.05, 0.5, 0.95, 0.99] if extreme else [0.2, 0.25, 0.5, 0.6, 0.75]
    quantiles = rng.choice(pool, rng.integers(1, 4), replace=False)
    model = pq.PanelQR("y ~ x + d", data, "id", quantiles=quantiles, weights="w")
    name = str(rng.choice(list(PENALTIES)))
    lam = rng.choice([1e-4, 0.05, 0.5, 1.0, 3.0, 20.0, 1e4])
    return model, name, PENALTIES[name](unit) * lam, unit


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 10**6))
def test_three_solvers_reach_one_objective(seed):
    model, name, penalty, _ = awkward(seed)
    ours = model.fit(penalty, solver="structured")
    for solver in ["clarabel", "highs"] if name in LINEAR else ["clarabel"]:
        other = model.fit(penalty, solver=solver)
        assert ours.objective == pytest.approx(other.objective, rel=1e-7)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 10**6), st.sampled_from(list(LINEAR)))
def test_unique_slopes_agree(seed, name):
    """Continuous data and continuous weights make the optimum a single point."""
    rng = np.random.default_rng(seed)
    data = pq.simulate.Design(n=25, T=5, errors="t3").draw(seed)
    data["w"], data["v"] = rng.uniform(0.5, 2, 125), rng.uniform(0.5, 2, 25)[data.id]
    model = pq.PanelQR("y ~ x", data, "id", quantiles=[0.3, 0.8], weights="w")
    penalty = LINEAR[name](1.0) * rng.uniform(0.05, 2)
    slopes = [model.fit(penalty, solver=s).params.loc["x"] for s in ("structured", "highs")]
    np.testing.assert_allclose(*slopes, atol=1e-5)
