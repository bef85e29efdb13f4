"""Least squares against closed forms and R's plm 2.6."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pqr_cvx as pq


@pytest.mark.parametrize("solver", ["auto", "clarabel"])
def test_penalized_least_squares_is_gls(panel, solver):
    """Equation 10 equals equation 9, for an unbalanced panel too."""
    X, Z = np.c_[np.ones(len(panel)), panel[["x", "z"]]], pd.get_dummies(panel.id).to_numpy(float)
    precision = np.linalg.inv(0.8 * np.eye(len(panel)) + 2.0 * Z @ Z.T)
    gls = np.linalg.solve(X.T @ precision @ X, X.T @ precision @ panel.y)
    fit = pq.PanelLS("y ~ x + z", panel, "id").fit(pq.L2(0.8 / 2.0), solver=solver)
    assert_allclose(fit.params["mean"], gls, atol=1e-7)
    assert_allclose(fit.effects, 2.0 * Z.T @ precision @ (panel.y - X @ gls), atol=1e-7)


def test_random_effects_match_plm(wages):
    model = pq.PanelLS("lwage ~ union + exper + expersq + married + educ + black", wages, "nr")
    params = model.fit(pq.L2(0.12338032 / 0.10512225)).params["mean"]
    assert_allclose(params[["union", "educ"]], [0.10762773, 0.10037022], atol=1e-8)


def test_the_within_estimator_and_its_standard_errors_match_plm(wages):
    fit = pq.PanelLS("lwage ~ union + exper + married", wages, "nr").fit()
    assert_allclose(fit.params["mean"][1:], [0.08379095295, 0.05986721876, 0.06103841635])
    iid = [0.019414046117, 0.002583533962, 0.018292878932]
    assert_allclose(fit.asymptotic("iid").std_errors["mean"][1:], iid)
    # vcovHC, which lacks our factor G / (G - 1).
    arellano = np.array([0.023080900061, 0.003367445675, 0.021180823425])
    small_sample = np.sqrt(545 / 544 * 4359 / 4356)  # as in fixest and Stata
    assert_allclose(fit.asymptotic().std_errors["mean"][1:], arellano * small_sample)


def test_weighted_least_squares_is_the_closed_form(panel):
    root, dummies = np.sqrt(panel[["w"]].to_numpy()), pd.get_dummies(panel.id).to_numpy(float)
    for estimator, rest in ((pq.PooledLS, np.ones(len(panel))), (pq.PanelLS, dummies)):
        b, ssr, *_ = np.linalg.lstsq(root * np.c_[panel.x, rest], root[:, 0] * panel.y)
        fit = estimator("y ~ x", panel, "id", weights="w").fit()
        assert (fit.params.loc["x", "mean"], fit.objective) == pytest.approx((b[0], ssr[0]))


def test_the_lasso_soft_thresholds_individual_means(panel):
    fit = pq.PanelLS("y ~ 1", panel, "id").fit(pq.L1(4))
    rest = (panel.y - fit.params.iloc[0, 0]).groupby(panel.id)
    shrunk = np.sign(rest.mean()) * (rest.mean().abs() - 4 / (2 * rest.size())).clip(lower=0)
    assert_allclose(fit.effects, shrunk, atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "bar"),
    [
        (pq.PanelLS, ""),
        (pq.PanelLS, "| t + firm"),
        (pq.PanelLS, "| firm + firm[x]"),
        (pq.PanelLS, "| region:t + region[v]"),
        (pq.PooledLS, "| firm + t"),
    ],
)
def test_sweeping_gives_the_structured_solvers_values_for_every_block(panel, kind, bar):
    rng, region = np.random.default_rng(0), pd.factorize(panel.id)[0] % 2
    data = panel.assign(region=region, firm=3 * region + rng.integers(3, size=len(panel)))
    model = kind(f"y ~ x + v {bar}", data, "id", weights="w")  # no firm spans the two regions
    swept, solved = model.fit(), model.fit(solver="structured")
    assert swept.solver == "sweeping"
    assert swept.objective == pytest.approx(solved.objective)
    assert_allclose(swept.params, solved.params, atol=1e-7)
    for name, values in solved.blocks.items():
        assert_allclose(swept.blocks[name], values, atol=1e-7)


def test_a_sweep_that_stops_short_is_not_accepted(wages, monkeypatch):
    def fit():
        unbalanced = wages[wages.hours > 2000]
        return pq.PanelLS("lwage ~ union | year + educ:exper", unbalanced, "nr").fit()

    exact = fit()
    monkeypatch.setattr("pqr_cvx.least_squares.absorb.CG_TOLERANCE", 1e-2)
    second_try = fit()
    assert (exact.solver, second_try.solver) == ("sweeping", "structured")
    assert second_try.objective == pytest.approx(exact.objective)
