"""Trends in calendar years are the same model as trends in years from 2000."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pqr_cvx as pq

TRENDS = "id + id[{v}] + id[I({v}**2)]"
BY_QUANTILE = {"quantiles": [0.3, 0.7], "effects": "by_quantile"}


def short_panel(n=40, T=7, seed=0):
    rng, (i, t) = np.random.default_rng(seed), np.divmod(np.arange(n * T), T)
    x, u = rng.normal(size=(2, n * T))
    data = pd.DataFrame({"id": i, "state": i % 7, "t": t + 1, "x": x, "y": x + np.sin(i) + u})
    return data.assign(year=2001 + t, month=202001 + t, w=rng.uniform(0.5, 2, n * T))


@pytest.mark.parametrize(
    ("kind", "n", "T"), [(pq.PanelLS, 100, 4), (pq.PanelQR, 60, 5), (pq.LocationScale, 60, 5)]
)
def test_quadratic_trends_on_a_short_panel(kind, n, T):
    centred, calendar = (
        kind("y ~ x | " + TRENDS.format(v=v), short_panel(n, T), "id").fit() for v in ("t", "year")
    )
    assert_allclose(calendar.params.loc["x"], centred.params.loc["x"], atol=1e-7)


def a_gap_between_the_quantiles(v):
    return [v.fitted[:, 1] >= v.fitted[:, 0] + 0.1]


CASES = {
    "weights": (f"x | {TRENDS}", {"weights": "w", "quantiles": 0.3}),
    "mean trends": (f"x + {{v}} + I({{v}}**2) | {TRENDS}", {}),
    "period effects": (f"x | {TRENDS} + t", {}),
    "trends by state": ("x | id + state[{v}] + state[I({v}**2)]", {}),
    "by quantile": (f"x | {TRENDS}", BY_QUANTILE),
    "constraints": (f"x | {TRENDS}", BY_QUANTILE | {"constraints": a_gap_between_the_quantiles}),
    "own loss": (f"x | {TRENDS}", {"loss": pq.CustomLoss(lambda r, tau: cp.abs(r) ** 1.5)}),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("calendar", ["year", "month"])
def test_the_origin_of_time_changes_nothing_on_an_unbalanced_panel(case, calendar):
    right, options = CASES[case]
    data = short_panel().sample(frac=0.85, random_state=1)
    centred, far = (
        pq.PanelQR("y ~ " + right.format(v=v), data, "id", **options).fit() for v in ("t", calendar)
    )
    assert far.objective == pytest.approx(centred.objective, rel=1e-7)
    assert_allclose(far.params.loc["x"], centred.params.loc["x"], atol=1e-5)


def test_a_penalty_on_a_block_of_slopes_sees_the_users_units():
    data = short_panel()
    formula = "y ~ x | " + TRENDS.format(v="year")
    fit = pq.PanelLS(formula, data, "id").fit(pq.L2(30, on="id[I(year**2)]"))

    # The coefficient of t² is that of year², so this is the same ridge regression.
    dummies, t = np.eye(40)[data.id], data[["t"]].to_numpy()
    X = np.c_[data.x, dummies, dummies * t, dummies * t**2]
    expected = np.linalg.solve(X.T @ X + np.diag([0] * 81 + [30] * 40), X.T @ data.y)
    assert fit.params.loc["x"].item() == pytest.approx(expected[0], abs=1e-7)
    assert_allclose(fit.blocks["id[I(year**2)]"].squeeze(), expected[81:], atol=1e-7)


@pytest.mark.parametrize("penalty", [None, pq.Fused(1.0)], ids=repr)
def test_shared_effects_beside_trends_that_vary_by_quantile(penalty):
    """Here the origin of time is part of the model, so the reference is the same span, rescaled."""
    data = short_panel(n=15)
    data = data.assign(line=data.year / 2000, bend=data.year * (data.year - 2004) / 2000)
    calendar, rescaled = (
        pq.PanelQR(f"y ~ x | id + {trends}", data, "id", quantiles=[0.05, 0.5]).fit(penalty)
        for trends in ("id[year] + id[I(year**2)]", "id[line] + id[bend]")
    )
    assert calendar.solver == "structured"
    assert calendar.objective == pytest.approx(rescaled.objective, rel=1e-7)
    if penalty is None:
        loss = calendar.loss.value(calendar.resids.to_numpy(), np.ones(len(data)))
        assert loss == pytest.approx(calendar.objective, rel=1e-7)


def test_penalized_slopes_by_quantile_beside_free_shared_effects():
    model = pq.PanelQR("y ~ x | id[x]", short_panel(n=10), "id", quantiles=[0.25, 0.5, 0.75])
    penalty = pq.L2(1, on="id[x]")
    expected = model.problem(penalty).solve(solver=cp.CLARABEL)
    assert model.fit(penalty).objective == pytest.approx(expected, rel=1e-6)
