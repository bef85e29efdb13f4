"""Hypotheses, lincom and nlcom read the user's names, and agree with the textbook formulas."""

import math

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import pqr_cvx as pq

NUMBERS = ["estimate", "std_error", "statistic", "p_value", "conf_low", "conf_high"]


@pytest.fixture
def named(panel):
    data = panel.assign(**{"a b": panel.v, "x-1": panel.z, "2": panel.w})
    formula = "y ~ x + `a b` + `x-1` + `2` + lag(y, 2) + C(kind, Treatment('b'))"
    return pq.PooledLS(formula, data, "id", "t").fit().asymptotic("iid")


@pytest.mark.parametrize(
    ("hypothesis", "weights", "value"),
    [
        ("x = -0.1", {"x": 1}, -0.1),
        ("x=-`a b`", {"x": 1, "a b": 1}, 0),
        ("-x == +2*-a b - -1e-1", {"x": -1, "a b": 2}, 0.1),
        ("lag(y, 2) = -.5", {"lag(y, 2)": 1}, -0.5),
        ("(x + lag( y,2 )) / 2 = 10**-1", {"x": 1, "lag(y, 2)": 1}, 0.2),
        ("`x-1` = x - 1", {"x-1": 1, "x": -1}, -1),
        ("2 * `2` = 2", {"2": 1}, 1),
        ('C(kind,Treatment("b"))[T.a] = −x', {"C(kind, Treatment('b'))[T.a]": 1, "x": 1}, 0),
    ],
)
def test_signs_and_awkward_names_are_read(named, hypothesis, weights, value):
    w = np.array([weights.get(term, 0) for term in named.params.index])
    gap = w @ named.params["mean"] - value
    expected = gap**2 / (w @ named.cov_params().to_numpy() @ w)
    assert named.wald_test(hypothesis).statistic == pytest.approx(expected)


@pytest.mark.parametrize(
    "text",
    ["", "x +", "x, ", "3", "x / 0", "x ^ 2", "x * x", "x = 1", "(x", 3, "x * 1" + "0" * 400],
)
def test_what_is_no_linear_combination_is_refused(named, text):
    with pytest.raises(pq.DataError):
        named.lincom(text)


@pytest.fixture
def fit(panel):
    return pq.QuantReg("y ~ x + v + kind", panel, "id", quantiles=[0.3, 0.7]).fit()


@pytest.mark.parametrize("method", ["normal", "percentile", "uniform"])
def test_one_coefficient_is_its_row_of_tidy(fit, method):
    fit = fit.bootstrap(39)
    tidy = fit.tidy(0.9, method).query("term == 'x'").reset_index(drop=True)
    assert_frame_equal(fit.lincom("x", 0.9, method), tidy)
    assert_frame_equal(fit.nlcom(lambda b: {"x": b["x"]}, 0.9, method), tidy)
    moved = fit.lincom("x + 5", 0.9, method)
    assert_allclose(moved[["estimate", *NUMBERS[4:]]], tidy[["estimate", *NUMBERS[4:]]] + 5)
    assert_allclose(moved.statistic, (tidy.estimate + 5) / tidy.std_error)


def test_a_combination_is_the_coefficient_of_a_reparametrised_model(panel):
    def fitted(formula):
        return pq.PanelLS(formula, panel, "id").fit().asymptotic()

    direct = fitted("y ~ x + I(v - 10*x)").tidy().query("term == 'x'")
    assert_allclose(fitted("y ~ x + v").lincom("x + 10*v")[NUMBERS], direct[NUMBERS], rtol=1e-6)


def test_rows_follow_the_quantiles_and_dummies_named(fit):
    frame = fit.lincom(["x[0.7] - x[0.3]", "v[0.7]", "2*kind"])
    assert frame.columns.tolist() == ["term", "quantile", "estimate"]
    assert frame.term.tolist()[1:4] == ["v[0.7]", "2*kind[T.b]", "2*kind[T.b]"]
    assert_allclose(frame["quantile"], [np.nan, 0.7, 0.3, 0.7, 0.3, 0.7])
    b = fit.params
    expected = [b[0.7].x - b[0.3].x, b[0.7].v, *2 * b.loc[["kind[T.b]", "kind[T.c]"]].stack()]
    assert_allclose(frame.estimate, expected)
    assert fit.lincom({"Sum": "x + v"}).term.tolist() == ["Sum", "Sum"]


def test_the_delta_method_for_a_ratio(fit):
    fit = fit.asymptotic()
    for row in fit.nlcom(lambda b: b["v"] / b["x"]).itertuples():
        pairs = [("v", row.quantile), ("x", row.quantile)]
        v, x = (fit.params.loc[pair] for pair in pairs)
        gradient = np.array([1 / x, -v / x**2])
        variance = gradient @ fit.cov_params().loc[pairs, pairs] @ gradient
        assert (row.estimate, row.std_error) == pytest.approx((v / x, variance**0.5))


def test_a_function_is_applied_to_every_draw(fit):
    fit = fit.bootstrap(29)
    row = fit.nlcom(lambda b: b.loc["x", 0.7] * b.loc["v", 0.3], across_quantiles=True).iloc[0]
    assert row.std_error == pytest.approx((fit.draws["x", 0.7] * fit.draws["v", 0.3]).std())
    floor = fit.draws["x", 0.3].nsmallest(2).mean()
    with pytest.warns(pq.PqrWarning, match="no value in 1 of 29 draws"):
        fit.nlcom(lambda b: math.log(b.loc["x", 0.3] - floor), across_quantiles=True)
    with pytest.raises(pq.DataError, match="no coefficient 'xx'"):
        fit.nlcom(lambda b: b["xx"])


def test_the_delta_method_on_sums_is_lincom_at_every_quantile(panel):
    fit = pq.QuantReg("y ~ x + z", panel, quantiles=[0.25, 0.5, 0.75]).fit().asymptotic("kernel")
    delta = fit.nlcom(lambda b: {"a": b["x"] + 2 * b["z"], "b": b["Intercept"] - b["x"]})
    exact = fit.lincom({"a": "x + 2*z", "b": "Intercept - x"})
    assert delta.std_error.tolist() == pytest.approx(exact.std_error.tolist(), rel=1e-6)


@pytest.mark.parametrize(
    "inference", [lambda f: f, pq.Result.asymptotic, lambda f: f.bootstrap(19)]
)
def test_a_functions_values_are_matched_by_name_in_any_order(fit, inference):
    fit = inference(fit)
    # The two differences change sign between the quantiles, and in some draws.
    middle = fit.params.loc["x"].mean()

    def in_order(b):
        return pd.Series({"up": b["x"] - middle, "down": middle - b["x"]})

    fixed, by_size = (
        fit.nlcom(function).sort_values(["term", "quantile"], ignore_index=True)
        for function in (in_order, lambda b: in_order(b).sort_values())
    )
    assert_frame_equal(by_size, fixed)


def test_a_value_that_one_quantile_lacks_is_nan_there(fit):
    frame = fit.nlcom(lambda b: {"low": b["x"]} if b.name < 0.5 else {"high": b["v"]})
    assert frame.term.tolist() == ["low", "low", "high", "high"]
    assert_allclose(frame.estimate, [fit.params[0.3].x, np.nan, np.nan, fit.params[0.7].v])


@pytest.mark.parametrize(
    "returned", [{}, pd.Series([1, 2], ["a", "a"]), {1: 1, "1": 2}, "a", None, [[1], []]]
)
def test_values_that_cannot_be_labelled_are_refused(fit, returned):
    with pytest.raises(pq.DataError, match="The function must return"):
        fit.nlcom(lambda b: returned)


@pytest.mark.parametrize("on_slopes", [pq.L1(40, on="slopes"), pq.L2(50, on="slopes")])
@pytest.mark.parametrize(("correlation", "rejected"), [(0, False), (2, True)])
def test_shrinkage_bias_is_that_of_the_effects_penalty_alone(on_slopes, correlation, rejected):
    rng = np.random.default_rng(0)
    individual = np.arange(100).repeat(8)
    effect, (x, u) = rng.normal(size=100)[individual], rng.normal(size=(2, 800))
    x += correlation * effect
    model = pq.PanelQR("y ~ x", pd.DataFrame({"id": individual, "x": x, "y": effect + x + u}), "id")
    test = model.fit(pq.L1(0.5) + on_slopes).test_shrinkage_bias(reps=39)
    assert (test.pvalue < 0.05) == rejected
    assert test.pvalue == pytest.approx(model.fit(pq.L1(0.5)).test_shrinkage_bias(reps=39).pvalue)


@pytest.mark.parametrize("method", ["normal", "uniform"])
@pytest.mark.parametrize(
    "inference", [pq.Result.asymptotic, lambda f: f.asymptotic("iid"), lambda f: f.bootstrap(9)]
)
def test_a_constant_has_its_value_and_a_reason_for_no_standard_error(fit, inference, method):
    fit = inference(fit)
    for call in (
        lambda: fit.lincom("0*x + 2", method=method),
        lambda: fit.lincom("x - x + 2", method=method),
        lambda: fit.nlcom(lambda b: max(2, b["x"] - 99), method=method),
    ):
        with pytest.warns(pq.PqrWarning, match="No standard error for .*, because it"):
            frame = call()
        assert frame.estimate.tolist() == [2, 2]
        assert frame.std_error.isna().all()


def staggered_adoption():
    """40 states over 6 years. Cohorts of 10, 10 and 1 are treated from years 2, 3 and 5."""
    rng = np.random.default_rng(0)
    state, year = np.divmod(np.arange(240), 6)
    cohort = np.repeat([2, 3, 5, 99], [10, 10, 1, 19])[state]
    cell = np.where(year >= cohort, [f"g{g}_{t}" for g, t in zip(cohort, year, strict=True)], "a")
    y = rng.normal(size=40)[state] + 0.5 * (year >= cohort) + rng.normal(size=240)
    return pd.DataFrame({"state": state, "year": year, "cell": cell, "y": y})


def test_an_average_has_a_standard_error_though_one_of_its_cohorts_is_one_state():
    data = staggered_adoption()
    shares = data.cell[data.cell != "a"].value_counts(normalize=True).rename("cell[T.{}]".format)
    average = " + ".join(f"{share}*{cell}" for cell, share in shares.items())
    fit = pq.PanelLS("y ~ cell | state + year", data).fit().asymptotic()

    X = pd.get_dummies(data[["cell", "state", "year"]].astype(str), drop_first=True).assign(one=1)
    projector = np.linalg.pinv(X.to_numpy(float))
    residuals = data.y - X.to_numpy(float) @ projector @ data.y
    row_weights = shares.sort_index().to_numpy() @ projector[: len(shares)]
    scores = (row_weights * residuals).groupby(data.state).sum()
    small_sample = 40 / 39 * 239 / (240 - len(shares) - 6)
    expected = [row_weights @ data.y, np.sqrt(small_sample * scores @ scores)]
    for frame in (fit.lincom(average), fit.nlcom(lambda b: b[shares.index] @ shares)):
        assert_allclose(frame[["estimate", "std_error"]].iloc[0], expected, rtol=1e-6)

    with pytest.warns(pq.PqrWarning, match="one cluster of state"):
        assert fit.lincom("cell[T.g5_5] - cell[T.g3_5]").std_error.isna().all()


def test_slopes_that_a_constraint_makes_equal_are_one_restriction(panel):
    def equal_slopes(v):
        return [cp.diff(v.coef("x")) == 0]

    model = pq.QuantReg("y ~ x + v", panel, quantiles=[0.25, 0.5, 0.75], constraints=equal_slopes)
    fit = model.fit().bootstrap(29)
    joint, single = fit.wald_test("x = 1"), fit.wald_test("x[0.5] = 1")
    t = (fit.params.loc["x", 0.5] - 1) / fit.draws["x", 0.5].std()
    assert joint.df[0] == 1
    assert (joint.statistic, joint.pvalue) == pytest.approx((t**2, single.pvalue), rel=1e-4)
    assert fit.wald_test("x = 1, v = 0").df[0] == 4


def test_a_range_of_leads_is_tested_as_its_members_are(wages):
    fit = pq.PanelLS("lwage ~ union + lead(union, 1:2)", wages, "nr", "year").fit().asymptotic()
    listed = fit.wald_test("lead(union, 1) = 0, lead(union, 2) = 0")
    assert fit.wald_test("lead(union,1:2) = 0").pvalue == listed.pvalue
    with pytest.raises(pq.DataError, match="no coefficient"):
        fit.wald_test("lead(union, 1:3) = 0")


def test_the_leads_test_does_not_depend_on_the_coding(wages):
    def fit(terms):
        model = pq.PanelLS(f"lwage ~ {terms} | year", wages, "nr", drop_absorbed=True)
        return model.fit().asymptotic()

    named = " + ".join(f"I(black * (year == {year}))" for year in range(1981, 1988))
    expected = fit(named).wald_test(", ".join(named.split(" + ")[:3])).pvalue
    based, plain = fit("C(year, Treatment(1983)):black"), fit("C(year):black")
    assert based.test_leads("year:black").pvalue == pytest.approx(expected)
    assert plain.test_leads("year:black", before=1984).pvalue == pytest.approx(expected)
    with pytest.raises(pq.DataError, match="before="):
        plain.test_leads("year:black")
