"""Badly scaled problems: regressors that the effects nearly absorb, and light quantiles."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest

import pqr_cvx as pq
from pqr_cvx.solvers.certificate import certify

SOLVERS = ["auto", "clarabel", "highs"]


@pytest.fixture
def data():
    """y depends on x and on w. ``level`` is constant within individuals."""
    rng, ids = np.random.default_rng(0), np.repeat(np.arange(60), 6)
    x, w = rng.normal(size=(2, 360))
    y = x + w + rng.normal(size=60)[ids] + rng.normal(size=360)
    level = rng.normal(size=60)[ids]
    return pd.DataFrame(
        {"id": ids, "t": np.arange(360) % 6, "x": x, "w": w, "y": y, "level": level}
    )


def assert_same_fit(fit, expected):
    assert fit.objective == pytest.approx(expected.objective, rel=1e-7)
    np.testing.assert_allclose(fit.params.loc["v"], expected.params.loc["v"], atol=1e-4)


@pytest.mark.parametrize("solver", [*SOLVERS, "scs"])
@pytest.mark.parametrize("size", [1e4, 1e7, 1e8])
def test_free_effects_absorb_a_regressors_level_however_large(data, size, solver):
    fit = pq.PanelQR("y ~ x + v", data.assign(v=size * data.level + data.w), "id").fit(
        solver=solver
    )
    assert fit.objective == pytest.approx(111.93106, abs=1e-4)  # as with v = w
    assert fit.params.loc["v", 0.5] == pytest.approx(0.9967, abs=1e-3)


@pytest.mark.parametrize("solver", SOLVERS)
def test_shared_effects_absorb_the_level_if_the_slopes_are_equal(data, solver):
    """A level of 1e7 forces the quantiles' slopes to be equal, to seven digits."""
    options = {"entity": "id", "quantiles": [0.25, 0.5, 0.8]}
    large = pq.PanelQR("y ~ x + v", data.assign(v=1e7 * data.level + data.w), **options)
    # Differences between the slopes of 1e-7 act as a slope on the level for each quantile.
    same = pq.PanelQR(
        "y ~ x + v + level",
        data.assign(v=data.w),
        constraints=lambda v: [cp.diff(v.coef("v")) == 0, v.coef("level")[0] == 0],
        **options,
    )
    assert_same_fit(large.fit(solver=solver), same.fit(pq.L1(1e-12)))


@pytest.mark.parametrize(
    ("formula", "level", "penalty"),
    [
        ("y ~ x + v | id + t", "level + sin(t)", None),
        ("y ~ x + v | id + t", "sin(t)", pq.L1(0.5)),
        ("y ~ x + v | id + id[t]", "level * t", None),
        ("y ~ x + v", "sin(id % 5)", pq.Custom(lambda a: cp.norm1(a[5:] - a[:-5]), 0.5)),
        ("y ~ x + v", "level", pq.L1(0.5, on="slopes")),
    ],
    ids=["two-way", "free years", "trends", "the penalty's null space", "penalized slopes"],
)
def test_a_level_that_costs_nothing_to_absorb_leaves_the_fit_alone(data, formula, level, penalty):
    def fit(v):
        return pq.PanelQR(formula, data.assign(v=v), "id", quantiles=0.37).fit(penalty)

    assert_same_fit(fit(1e7 * data.eval(level) + data.w), fit(data.w))


@pytest.mark.parametrize(
    "normalisation", [lambda a: a[0] == 0, lambda a: cp.sum(a) == 0, lambda a: a >= 0]
)
def test_so_does_a_level_beside_a_constraint_that_only_normalises(data, normalisation):
    data["v"] = 1e7 * data.level + data.w
    model = pq.PanelQR("y ~ x + v", data, "id", constraints=lambda v: [normalisation(v.effects)])
    assert model.fit().objective == pytest.approx(111.93106, abs=1e-4)


def test_so_does_a_level_in_least_squares_and_in_draws(data):
    large, small = data.assign(v=1e7 * data.level + data.w), data.assign(v=data.w)
    assert_same_fit(*(pq.PanelLS("y ~ x + v", d, "id").fit() for d in (large, small)))
    fits = (pq.PanelQR("y ~ x + v", d, "id", quantiles=0.37).fit() for d in (large, small))
    errors = [fit.bootstrap(20, seed=0).std_errors.loc["v"] for fit in fits]
    np.testing.assert_allclose(*errors, rtol=1e-3)


def test_the_certificate_rejects_a_slope_of_zero_beside_a_large_level(data):
    """The point is optimal in every unknown but the slope that v has within individuals."""
    data["v"] = 1e7 * data.level + data.w
    right = pq.PanelQR("y ~ x + v", data, "id").fit().estimate.solution
    held = pq.PanelQR("y ~ x + v", data, "id", constraints=lambda v: [v.coef("v") == 0])
    wrong = held.fit().estimate.solution
    assert wrong.objective == pytest.approx(175.49, abs=0.01)
    forged = wrong.answer._replace(row_dual=np.zeros_like(right.answer.row_dual))
    assert not certify(right.problem, forged)


@pytest.mark.parametrize("solver", SOLVERS)
def test_the_lightest_quantile_that_is_allowed_is_solved_accurately(data, solver):
    """Given the effects, its coefficients are an ordinary regression quantile."""
    model = pq.PanelQR("y ~ x + w", data, "id", quantiles=[0.31, 0.83], quantile_weights=[1, 1e-4])
    fit = model.fit(pq.L1(0.5), solver=solver)
    data["y"] -= fit.effects[data.id].to_numpy()
    alone = pq.QuantReg("y ~ x + w", data, quantiles=0.83).fit()
    np.testing.assert_allclose(fit.params[0.83], alone.params[0.83], atol=1e-4)


@pytest.mark.parametrize("weight", [1e-5, 1e-7, 1e-11])
def test_a_lighter_quantile_is_refused(data, weight):
    model = pq.PanelQR("y ~ x", data, "id", quantiles=[0.3, 0.8], quantile_weights=[1, weight])
    with pytest.raises(pq.DataError, match="within a factor of 10,000"):
        model.fit(pq.L1())


@pytest.mark.parametrize("law", ["normal", "uniform", "lognormal"])
def test_a_spline_that_is_zero_on_half_of_the_rows_has_no_outliers(law):
    rng, spline = np.random.default_rng(0), "bs(x, df=10)"
    x = getattr(rng, law)(size=151)
    data = pd.DataFrame({"x": x, "y": np.sin(2 * x) + rng.normal(size=len(x))})
    model = pq.QuantReg(f"y ~ {spline}", data)
    roughness = pq.Custom(lambda b: cp.sum_squares(cp.diff(b, 2)), on=spline)
    fit = model.fit(roughness)
    assert fit.solver_stats.route == ("structured",)
    assert fit.objective == pytest.approx(model.problem(roughness).solve("CLARABEL"), rel=1e-6)
