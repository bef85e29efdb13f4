"""Predictions and marginal effects are the contrasts that calculus gives, with their inference."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pqr_cvx as pq

NUMBERS = ["estimate", "std_error", "p_value", "conf_low", "conf_high", "reference"]


@pytest.fixture(scope="module")
def wages():
    return pq.datasets.wagepan().query("nr < 2000")


@pytest.fixture(scope="module")
def fit(wages):
    formula = "lwage ~ exper*union + I(exper**2) + np.log(hours)"
    model = pq.PanelQR(formula, wages, "nr", "year", quantiles=[0.25, 0.75])
    return model.fit(pq.L1(0.5)).bootstrap(8)


def assert_same(frame, expected):
    assert_allclose(frame[NUMBERS], expected[NUMBERS], rtol=1e-3, atol=1e-7)


def test_marginal_effects_are_the_derivatives_of_the_formula(fit, wages):
    exper, union = wages.exper.mean(), wages.union.mean()
    by_calculus = [
        f"exper + {2 * exper}*I(exper**2) + {union}*exper:union",
        f"union + {exper}*exper:union",
        f"{(1 / wages.hours).mean()}*np.log(hours)",
    ]
    effects = fit.marginal_effects()
    assert effects.term.unique().tolist() == ["exper", "union", "hours"]
    assert_same(effects, fit.lincom(by_calculus))

    at = fit.marginal_effects("exper", at={"exper": [2, 10], "union": 1})
    assert_same(at, fit.lincom([f"exper + {2 * x}*I(exper**2) + exper:union" for x in (2, 10)]))
    assert at.exper.tolist() == [2, 2, 10, 10]
    change = fit.marginal_effects("exper", at={"union": 0}, change=(2, 10))
    assert_same(change, fit.lincom("8*exper + 96*I(exper**2)"))


def test_predictions_on_a_grid_need_no_id(fit):
    grid = pd.DataFrame({"exper": [2, 10], "union": 0, "hours": np.e})
    sums = [f"Intercept + {x}*exper + {x * x}*I(exper**2) + np.log(hours)" for x in (2, 10)]
    assert_same(fit.predictions(grid), fit.lincom(sums))
    curve = fit.fitted_curve("exper", at={"exper": [2, 10], "union": 0, "hours": np.e})
    assert_same(curve, fit.lincom(sums))
    assert pq.plot(fit.predictions(grid)).get_xlabel() == "exper"


def test_a_known_individuals_prediction_has_no_standard_error(fit, wages):
    rows = wages.head(2).assign(nr=[13, -1])
    with pytest.warns(pq.PqrWarning, match="includes its estimated effect"):
        frame = fit.predictions(rows, unseen="zero")
    assert_allclose(frame.estimate, fit.predict(rows, unseen="zero").to_numpy().ravel())
    assert frame.std_error.isna().tolist() == [True, True, False, False]
    with pytest.raises(pq.DataError, match="was not in the fitted sample"):
        fit.predictions(rows)


def test_least_squares_predictions_have_the_textbook_errors(panel):
    fit = pq.PooledLS("y ~ x + v", panel).fit().asymptotic("iid")
    X = np.column_stack([np.ones(len(panel)), panel.x, panel.v])
    variance = (fit.resids**2).sum().item() / (len(X) - 3)
    leverage = np.diag(X @ np.linalg.solve(X.T @ X, X.T))
    assert_allclose(fit.predictions(panel).std_error, np.sqrt(variance * leverage))


@pytest.mark.parametrize("basis", ["bs(x, df=3)", "poly(x, 3)"])
@pytest.mark.parametrize(("origin", "unit"), [(0, 1), (2000, 1), (0, 1e-8)])
def test_any_basis_of_a_cubic_has_its_derivative(panel, basis, origin, unit):
    slope = np.polynomial.Polynomial.fit(panel.x, panel.y, 3, w=panel.w**0.5).deriv()
    data = panel.assign(x=origin + unit * panel.x)
    fit = pq.PooledLS(f"y ~ {basis}", data, weights="w").fit()
    average = fit.marginal_effects("x").estimate * unit
    assert_allclose(average, np.average(slope(panel.x), weights=panel.w), rtol=1e-4)
    at_ends = fit.marginal_effects("x", at={"x": [data.x.min(), data.x.max()]}).estimate * unit
    assert_allclose(at_ends, slope(np.array([panel.x.min(), panel.x.max()])), rtol=1e-3)


def test_categories_change_from_their_reference_level(panel):
    fit = pq.PanelLS("y ~ C(kind, Treatment('b'))*x + C(t)", panel, "id").fit()
    means = {kind: fit.predict(panel.assign(kind=kind)).mean().item() for kind in "abc"}
    effects = fit.marginal_effects("kind").set_index("term").estimate
    expected = {f"kind: {kind} vs b": means[kind] - means["b"] for kind in "ac"}
    assert effects.to_dict() == pytest.approx(expected)
    assert_allclose(
        fit.marginal_effects("t").estimate, fit.params.filter(like="C(t)", axis=0)["mean"]
    )


def test_a_derivative_leaves_out_jumps(panel):
    fit = pq.PooledLS("y ~ t + I(t > 0) + I(t >= 3) + I(x > 0)", panel).fit()
    assert_allclose(fit.marginal_effects("t").estimate, fit.params.loc["t"])
    with pytest.raises(pq.DataError, match="step function"):
        fit.marginal_effects("x")
    assert_allclose(fit.marginal_effects("x", change=(-1, 1)).estimate, fit.params.iloc[-1])


def test_a_lag_is_a_variable_of_its_own(panel):
    fit = pq.PanelLS("y ~ x + lag(x)", panel, "id", "t").fit()
    assert_allclose(fit.marginal_effects().estimate, fit.params["mean"][1:])
    grid = pd.DataFrame({"x": [1.0], "lag(x)": [1.0]})
    assert_allclose(fit.predictions(grid).estimate, fit.params.sum())


def test_a_wide_sparse_design_gives_the_within_effect(wages):
    dummies = pq.PooledLS("lwage ~ np.log(hours) + C(nr)", wages).fit()
    within = pq.PanelLS("lwage ~ np.log(hours)", wages, "nr").fit()
    assert_allclose(*(fit.marginal_effects("hours").estimate for fit in (dummies, within)))


def test_individuals_means_are_held_fixed(panel):
    fit = pq.PanelQR("y ~ x", panel, "id", correlated=True).fit(pq.L2(1))
    assert_allclose(fit.marginal_effects("x").estimate, fit.params.loc["x"])
    at_average = fit.params.T @ [1, 0, panel.groupby("id").x.mean().mean()]
    assert_allclose(fit.predictions(pd.DataFrame({"x": [0]})).estimate, at_average)


def test_free_slopes_by_individual_need_a_common_slope(panel):
    fit = pq.PanelLS("y ~ I(x**2) | id + id[x]", panel).fit()
    with pytest.raises(pq.DataError, match="common slope"):
        fit.marginal_effects("x")


def test_an_absorbed_variable_has_no_marginal_effect(panel):
    fit = pq.PanelLS("y ~ x*z", panel, "id", drop_absorbed=True).fit()
    assert_allclose(
        fit.marginal_effects("x", at={"z": 2}).estimate, fit.lincom("x + 2*x:z").estimate
    )
    for ask in (fit.marginal_effects, fit.fitted_curve):
        with pytest.raises(pq.DataError, match="z is not identified"):
            ask("z")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"variables": "educ"}, "They use exper, union and hours"),
        ({"at": [1, 2]}, "at is a dict"),
        ({"at": {"exper": []}}, "combinations"),
        ({"at": {"exper": "high"}}, "holds numbers"),
        ({"variables": "union", "at": {"union": 1}}, "cannot fix it"),
        ({"variables": "exper", "change": 1}, "a pair"),
        ({"change": (0, 1)}, "only one"),
    ],
)
def test_bad_arguments_are_named(fit, arguments, message):
    with pytest.raises(pq.DataError, match=message):
        fit.marginal_effects(**arguments)


def test_several_values_of_another_variable_give_a_curve_for_each(fit):
    curves = fit.fitted_curve("exper", at={"union": [0, 1], "hours": 2000})
    apart = {f"union = {u}": fit.fitted_curve("exper", {"union": u, "hours": 2000}) for u in (0, 1)}
    assert pq.table(curves) == pq.table(apart)
    ax = pq.plot(curves)
    assert (ax.get_xlabel(), ax.lines[-1].get_label()) == ("exper", "union = 1, τ = 0.75")
    assert_allclose(ax.lines[-1].get_ydata(), apart["union = 1"].estimate[1::2])
    slopes = fit.marginal_effects("exper", at={"exper": [2, 5, 9], "union": [0, 1]})
    assert len(pq.plot(slopes).lines) == 4
