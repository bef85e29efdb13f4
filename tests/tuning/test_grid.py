"""Default grids run from fixed effects to the pooled fit, in any units."""

import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import pqr_cvx as pq

DEGREES = [
    (pq.L1(), 1),
    (pq.L1(3, weights="cost"), 1),
    (pq.L2(), 2),
    (pq.Fused(), 1),
    (pq.Custom(cp.norm_inf), 1),
]


def model(data, estimator=pq.PanelQR):
    return estimator("y ~ x", data, "id", weights="w")


@pytest.mark.parametrize(("penalty", "degree"), DEGREES, ids=repr)
def test_the_grid_spans_the_path_and_follows_the_units_of_y(panel, lp, penalty, degree):
    path = model(panel).path(penalty)
    free, pooled = (lp(panel, ["x"], [0.5], lam=lam, weights="w")[0] for lam in (0, None))
    share = (np.array([fit.objective for fit in path]) - free) / (pooled - free)
    assert share[0] == pytest.approx(0, abs=1e-7)
    assert share[1] < 0.1 and share[-1] > 0.98
    assert ((share > 0.1) & (share < 0.9)).sum() >= 6
    for unit in (1e-5, 1e6):
        scaled = model(panel.assign(y=panel.y * unit)).path(penalty)
        assert_allclose(scaled.lams, path.lams * unit ** (1 - degree), rtol=1e-4)


def test_the_l1_grid_ends_at_the_known_bound(panel):
    path = pq.PanelQR("y ~ x", panel, "id", quantiles=[0.7, 0.9]).path(pq.L1())
    assert path.lams[-1] == pytest.approx(7 * 0.8, rel=0.02)
    assert path[-1].zero_effects == 24


def test_a_least_squares_grid_follows_the_units_of_y(panel):
    plain, scaled = (model(panel.assign(y=panel.y * u), pq.PanelLS).path(pq.L1()) for u in (1, 1e4))
    assert_allclose(scaled.lams, plain.lams * 1e4, rtol=1e-4)


@pytest.mark.parametrize("by", ["bic", "cv"])
def test_the_chosen_fit_follows_the_units_of_y(panel, by):
    plain, scaled = (model(panel.assign(y=panel.y * u)).select(pq.L2(), by) for u in (1, 1e6))
    assert_allclose(scaled.fit.params / 1e6, plain.fit.params, atol=1e-5)


def test_a_path_holds_the_fits_in_the_order_asked(panel):
    path = model(panel).path(pq.L2(2), [1, 0, 0.25], n_jobs=2)
    expected = [model(panel).fit(pq.L2(lam)).params.loc["x", 0.5] for lam in (2, 0, 0.5)]
    assert_allclose(path.coef("x")[0.5], expected, atol=1e-7)
    assert path.tidy().query("term == 'x'").lam.tolist() == [1, 0, 0.25]
    with pytest.raises(pq.DataError, match="by position"):
        path[0.25]


def test_a_subclass_of_l1_does_not_inherit_where_its_path_ends():
    class Faint(pq.L1):
        def expression(self, effects, panel):
            return super().expression(effects, panel) / 100

    path = pq.PanelQR("y ~ x", pq.simulate.Design(n=20).draw(0), "id").path(Faint())
    assert path[-1].zero_effects == 20


@pytest.mark.parametrize("T", [4, 8])
def test_the_grid_ends_where_the_objective_stops_changing_though_the_effects_are_not_unique(T):
    data = pq.simulate.Design(n=40, T=T, model="scale", beta=1.0).draw(1)
    data["z"] = np.random.default_rng(0).normal(size=len(data))
    data["y"] += data.z
    largest_step = pq.Custom(
        lambda b: cp.sum(cp.max(cp.abs(cp.diff(b, axis=1)), axis=1)), on="slopes"
    )
    model = pq.PanelQR("y ~ x + z", data, "id", quantiles=[0.1, 0.3, 0.5, 0.7, 0.9])
    path = model.path(largest_step)
    fused = model.fit(largest_step * 1e4).objective
    assert path[-1].objective == pytest.approx(fused, rel=1e-6)
    assert model.fit(largest_step * (path.lams[-1] / 2.1)).objective < fused - 1e-4
