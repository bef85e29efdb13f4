"""The reference fit, and the intervals and tests that allow for it."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pqr_cvx as pq
from pqr_cvx.inference.jackknife import variance_inflation
from pqr_cvx.inference.reference import has_lagged_outcome
from pqr_cvx.simulate import Design, frame

TAILS = [0.1, 0.5, 0.9]


def notes(fit):
    return " ".join(fit.summary().notes)


def covers(fit, term, truth):
    limits = fit.conf_int().loc[term]
    return bool(((limits.lower < truth) & (truth < limits.upper)).all())


def treatment(noisier, n=50, T=20):
    """A difference in differences with no effect."""
    rng = np.random.default_rng(1)
    treated, post = np.arange(n)[:, None] % 2, 1 * (np.arange(T) >= T / 2)
    y = rng.normal(size=(n, 1)) + np.where(treated, noisier, 1) * rng.normal(size=(n, T))
    return frame(y, D=treated * post, post=post)


def autoregression(n, T):
    rng = np.random.default_rng(0)
    y = rng.normal(size=(n, 1)) + rng.normal(size=(n, T + 20))
    for t in range(1, T + 20):
        y[:, t] += 0.5 * y[:, t - 1]
    return frame(y[:, 19:])


class TwoStep(pq.Estimator):
    """A user's estimator, with a penalty that only its steps know of."""

    def estimate(self, panel):
        return self.solve(panel, pq.L2(2))


@pytest.fixture(scope="module")
def correlated():
    """Effects that correlate with x, whose true slope is zero."""
    data = Design(60, 8, invariant=True).draw(0)
    return data.assign(y=data.y + data.groupby("id").x.transform("mean"))


@pytest.fixture(scope="module")
def shrunken(correlated):
    model = pq.PanelQR("y ~ x + z", correlated, "id", "t", quantiles=[0.27, 0.71])
    return model.fit(pq.L2(1)).bootstrap(30)


# Which fit it is


def test_under_a_penalty_it_is_the_fit_with_individual_means(correlated, shrunken):
    options = {"quantiles": [0.27, 0.71], "correlated": True}
    by_hand = pq.PanelQR("y ~ x + z", correlated, "id", "t", **options).fit(pq.L2(1)).bootstrap(30)
    reference = shrunken.reference
    assert_allclose(reference.params.loc[["x", "z"]], by_hand.params.loc[["x", "z"]], atol=1e-5)
    assert_allclose(reference.predict(correlated), by_hand.fitted_values, atol=1e-5)
    assert_allclose(reference.draws["x"], by_hand.draws["x"][:20], atol=1e-4)  # the same draws
    assert by_hand.reference is None


def test_in_a_short_panel_it_is_the_jackknife():
    fit = pq.PanelQR("y ~ x", Design(80, 5).draw(0), "id", "t", quantiles=0.31).fit()
    reference, by_hand = fit.bootstrap(9).reference, fit.jackknife().bootstrap(9)
    assert_allclose(reference.params.loc["x"], by_hand.params.loc["x"])
    assert_allclose(reference.draws["x"], by_hand.draws["x"], atol=1e-5)
    assert by_hand.reference is None


def test_penalized_slopes_are_left_free_unless_they_are_too_many(panel):
    model = pq.QuantReg("y ~ x + v", panel, "id", quantiles=0.43)
    penalty = pq.L1(8, on="slopes", weights={"x": 1, "v": 0.5})
    assert_allclose(model.fit(penalty).bootstrap(9).reference.params, model.fit().params)
    wide = pq.QuantReg("y ~ x + v", panel.head(12)).fit(0.01 * penalty).bootstrap(9)
    assert wide.reference is None
    assert "no reference allows for any bias, as the slopes are too many" in notes(wide)


@pytest.mark.parametrize("kind", [pq.QuantReg, pq.PooledLS, pq.PanelLS, pq.UnconditionalQR])
def test_pooled_fits_and_least_squares_have_none(kind):
    fit = kind("y ~ x", Design(80, 5).draw(0), "id", "t").fit().asymptotic()
    assert fit.reference is None
    assert "reference" not in fit.tidy()
    assert "There is no reference fit" in notes(fit)


def test_it_ignores_row_order_labels_and_units_when_rows_are_split_at_random():
    data = Design(70, 5).draw(0)
    other = data.sample(frac=1, random_state=0).assign(id=lambda d: -d.id, x=lambda d: d.x / 1e5)
    one, two = (pq.PanelQR("y ~ x", d, "id", quantiles=0.31).fit() for d in (data, other))
    slope = one.bootstrap(3).reference.params.loc["x"]
    assert_allclose(two.bootstrap(3).reference.params.loc["x"] / 1e5, slope, rtol=1e-5)
    assert (one.bootstrap(3, seed=1).reference.params.loc["x"] != slope).all()


@pytest.mark.parametrize(
    "constraint",
    [
        lambda v: cp.diff(v.coef("x")) == 0,
        lambda v: cp.diff(v.slopes, axis=1) == 0,
        lambda v: np.array([0, 1]) @ v.params @ np.array([1, -1]) == 0,
        lambda v: cp.diff(v.fitted[0] - v.fitted[1]) == 0,
    ],
)
def test_it_keeps_the_constraints_on_the_users_terms(correlated, constraint):
    options = {"quantiles": [0.27, 0.71], "constraints": lambda v: [constraint(v)]}
    fit = pq.PanelQR("y ~ x", correlated, "id", "t", **options).fit()
    fit = fit.bootstrap(9, scheme="weights")
    assert_allclose(*fit.reference.params.loc["x"], atol=1e-5)
    assert_allclose(*fit.conf_int().loc["x"].to_numpy(), atol=1e-4)


def test_a_choice_keeps_its_penalty_in_the_reference(correlated):
    choice = pq.PanelQR("y ~ x", correlated, "id").select(pq.L1(), "lamarche")
    assert_allclose(choice.bootstrap(3).reference.params, choice.fit.bootstrap(3).reference.params)
    assert choice.bootstrap(3, conventional=True).reference is None


# What it mends


@pytest.mark.parametrize(
    "fitted",
    [
        lambda data: pq.PanelQR("y ~ x", data, "id", "t").fit(pq.L1(2)),
        lambda data: pq.PanelQR("y ~ x", data, "id").fit(pq.Custom(lambda a: cp.sum_squares(a), 2)),
        lambda data: TwoStep("y ~ x", data, "id", "t").fit(),
    ],
)
def test_intervals_allow_for_shrinkage(correlated, fitted):
    fit = fitted(correlated)
    assert covers(fit.bootstrap(20), "x", 0)
    assert not covers(fit.bootstrap(20, conventional=True), "x", 0)
    assert "The likely cause is shrinkage" in notes(fit.bootstrap(20))


@pytest.mark.parametrize("kind", [pq.PanelQR, pq.Canay])
def test_intervals_and_tests_allow_for_noisier_treated_units(kind):
    fit = kind("y ~ D + post", treatment(noisier=3), "id", "t", quantiles=TAILS).fit()
    default, conventional = fit.bootstrap(20), fit.bootstrap(20, conventional=True)
    assert covers(default, "D", 0)
    assert not covers(conventional, "D", 0)
    assert conventional.test_equal_slopes("D").pvalue < 0.05 < default.test_equal_slopes("D").pvalue
    assert "individuals differ in spread" in str(pq.table(default, "D")).replace("\n", " ")


def test_a_formula_allows_for_the_bias_in_a_lagged_outcome():
    fit = pq.PanelLS("y ~ lag(y) + C(t)", autoregression(200, 10), "id", "t").fit()
    default = fit.asymptotic()
    assert covers(default, "lag(y)", 0.5)
    assert not covers(fit.asymptotic(conventional=True), "lag(y)", 0.5)
    own, other = (f.params.loc["lag(y)", "mean"] for f in (default, default.reference))
    error = default.reference.std_errors.loc["lag(y)", "mean"]
    both = f"lag(y) ({own:.4f} against {other:.4f}, s.e. {error:.4f})"
    assert f"{both}. The likely cause is the bias" in notes(default)
    # No half of the panel identifies the dummies, so they stay as they are.
    assert_allclose(*(f.params.filter(like="C(t)", axis=0) for f in (fit, default.reference)))
    assert "more, no reference allows for the bias of order 1/T" in notes(default)


@pytest.mark.parametrize(
    ("kind", "formula"), [(pq.PanelLS, "y ~ before"), (pq.PooledLS, "y ~ before + C(id)")]
)
def test_a_lag_and_effects_that_the_user_made_get_the_same_allowance(kind, formula):
    data = autoregression(60, 8)
    data["before"] = data.groupby("id").y.shift().astype("float32")
    own = kind(formula, data.sample(frac=1, random_state=0), "id", "t").fit().asymptotic()
    built_in = pq.PanelLS("y ~ lag(y)", data, "id", "t").fit().asymptotic()
    slope = built_in.reference.params.loc["lag(y)"]
    assert_allclose(own.reference.params.loc["before"], slope, atol=1e-5)
    assert covers(own, "before", 0.5)


def test_a_lag_is_found_across_gaps_and_without_time():
    data = autoregression(20, 8).assign(x=np.random.default_rng(1).normal(size=180))
    data[["before", "other"]] = data.groupby("id")[["y", "x"]].shift()
    data.loc[::7, "x"] = np.nan
    assert has_lagged_outcome(pq.PanelLS("y ~ before + x", data, "id", "t").fit().sample)
    assert not has_lagged_outcome(pq.PanelLS("y ~ other + x", data, "id", "t").fit().sample)
    unordered = pq.PanelLS("y ~ before + x", data, "id").fit().asymptotic()
    assert unordered.reference is None
    assert "no reference allows for the bias from a lagged outcome" in notes(unordered)


@pytest.mark.parametrize(("T", "exact"), [(4, 1.5), (5, 1.5), (6, 1.25)])
def test_the_jackknife_inflates_a_variance_by_the_exact_factor(T, exact):
    y, x = np.random.default_rng(0).normal(size=(2, 3000, T))
    program = pq.PanelLS("y ~ x", frame(y, x=x), "id", "t").fit().program
    assert variance_inflation(program, 0)[1] == pytest.approx(exact, rel=0.03)


@pytest.mark.parametrize("T", [5, 6])
def test_under_the_check_loss_it_about_doubles_it(T):
    y, x = np.random.default_rng(0).normal(size=(2, 150, T))
    fit = pq.PanelQR("y ~ x", frame(y, x=x), "id", "t").fit().asymptotic(independent=True)
    assert 1.8 < (fit.reference.std_errors / fit.std_errors).loc["x", 0.5] ** 2 < 2.5


@pytest.mark.parametrize(
    ("blocks", "penalty", "bias"),
    [
        (
            "id:t",
            pq.Nuclear(3, on="id:t"),
            "id:t effects, which the interactive-effects estimator corrects.",
        ),
        ("id + id[x]", pq.L1(1) + pq.L2(9, on="id[x]"), "id[x] effects."),
    ],
)
@pytest.mark.parametrize("n", [8, 44])  # the latter is jackknifed
def test_a_penalized_block_without_means_keeps_its_bias(blocks, penalty, bias, n):
    fit = pq.PanelQR(f"y ~ x | {blocks}", Design(n, 4).draw(0), "id", "t").fit(penalty)
    assert f"no reference allows for shrinkage of the {bias}" in notes(fit.bootstrap(3))


def test_a_panel_too_short_to_split_says_so():
    fit = pq.PanelQR("y ~ x", Design(80, 3).draw(0), "id", "t").fit().bootstrap(9)
    assert fit.reference is None
    assert "x, no reference allows for the bias of order 1/T" in notes(fit)


def test_an_estimator_that_takes_no_further_terms_gets_a_warning(correlated):
    class Rigid(pq.Estimator):
        def estimate(self, panel):
            _, x = panel.within(panel.X).T
            return pq.Estimate([0, x @ panel.y / (x @ x)])

    with pytest.warns(pq.PqrWarning, match="The reference fit failed"):
        fit = Rigid("y ~ x", correlated, "id").fit().bootstrap(9)
    assert fit.reference is None
    assert "as the reference fit failed" in notes(fit)


# How the two are joined


def test_conventional_inference_has_the_same_errors_and_g_minus_one_df(shrunken):
    conventional = shrunken.bootstrap(30, conventional=True)
    assert_array_equal(conventional.draws, shrunken.draws)
    assert_array_equal(conventional.std_errors, shrunken.std_errors)
    assert (conventional.degrees_of_freedom == 59).all(axis=None)
    assert conventional.reference is None
    assert "are conventional" in notes(conventional)
    assert "conventional" not in notes(shrunken.reference)
    assert "reference" not in repr(conventional.wald_test("x = 0"))
    assert "allowing for the reference fit, the largest |t|" in repr(shrunken.wald_test("x = 0"))


def test_a_star_that_only_the_reference_removes_is_explained(correlated):
    fit = pq.PanelQR("y ~ x", correlated, "id", "t").fit(pq.L2(0.1)).bootstrap(20)
    null = fit.reference.params.loc["x", 0.5] - 1.9 * fit.reference.std_errors.loc["x", 0.5]
    moved = correlated.assign(y=correlated.y - null * correlated.x)
    fit = pq.PanelQR("y ~ x", moved, "id", "t").fit(pq.L2(0.1)).bootstrap(20)
    own, other = (f.params.loc["x", 0.5] for f in (fit, fit.reference))
    error = fit.reference.std_errors.loc["x", 0.5]
    assert f"reference fit: x ({own:.4f} against {other:.4f}, s.e. {error:.4f})" in notes(fit)


@pytest.mark.parametrize("method", ["normal", "percentile", "uniform"])
def test_an_interval_holds_that_of_the_reference(shrunken, method):
    joined, other = (fit.conf_int(0.9, method) for fit in (shrunken, shrunken.reference))
    assert (joined.lower <= other.lower).all()
    assert (joined.upper >= other.upper).all()
    assert_array_equal(joined.lower["x"], other.lower["x"])
    assert (joined.upper["x"] > shrunken.params.loc["x"]).all()


def test_a_p_value_is_the_size_at_which_the_interval_reaches_the_null(shrunken):
    tidy = shrunken.lincom("z[0.27] - 1.4").iloc[0]
    at_p = shrunken.lincom("z[0.27] - 1.4", level=1 - tidy.p_value).iloc[0]
    assert at_p.conf_high == pytest.approx(0, abs=1e-8)
    assert shrunken.wald_test("z[0.27] = 1.4").pvalue == pytest.approx(tidy.p_value)


def test_combinations_agree_with_tidy(shrunken):
    tidy = shrunken.tidy().query("term == 'x'").reset_index(drop=True).drop(columns="term")
    assert_allclose(tidy.reference, shrunken.reference.params.loc["x"])
    for combined in (shrunken.lincom("x"), shrunken.nlcom(lambda b: b["x"])):
        pd.testing.assert_frame_equal(combined.drop(columns="term"), tidy)


def test_a_joint_test_accepts_every_weighted_average_of_the_two_fits():
    data = autoregression(200, 6).assign(x=np.random.default_rng(1).normal(size=1400))
    fit = pq.PanelLS("y ~ lag(y) + x", data, "id", "t").fit().asymptotic()
    own, other = fit.params["mean"], fit.reference.params["mean"]

    def at(weight):
        b = (1 - weight) * own + weight * other
        return fit.wald_test(f"lag(y) = {b['lag(y)']}, x = {b['x']}")

    assert at(0.37).kind == "F"
    assert at(0.37).pvalue == pytest.approx(1)
    assert at(2).pvalue < 0.001


def test_a_joint_test_keeps_restrictions_that_only_a_penalty_makes_redundant(correlated):
    model = pq.QuantReg("y ~ x", correlated, "id", quantiles=[0.27, 0.71])
    fused = pq.Custom(lambda b: cp.norm1(cp.diff(b, axis=1)), 1000, on="slopes")
    assert model.fit(fused).bootstrap(9).wald_test("x = 0").df[0] == 2


# The tests that compare two fits


@pytest.mark.parametrize(("noisier", "rejected"), [(1, False), (2, True)])
def test_shared_effects_are_rejected_if_the_treated_are_noisier(noisier, rejected):
    fit = pq.PanelQR("y ~ D + post", treatment(noisier), "id", quantiles=TAILS).fit()
    test = fit.test_shared_effects("D", reps=20)
    assert (test.pvalue < 0.05) == rejected
    assert_allclose(test.estimates["shared"]["D"], fit.params.loc["D"])


def test_shared_effects_are_not_rejected_for_differences_in_persistence():
    rng, n, T = np.random.default_rng(0), 100, 20
    x, u = rng.normal(size=(2, n, T))
    rho = np.arange(n) % 2 * 0.8
    for t in range(1, T):
        u[:, t] = rho * u[:, t - 1] + np.sqrt(1 - rho**2) * u[:, t]
    fit = pq.Canay("y ~ x", frame(x + u, x=x), "id", "t", quantiles=[0.1, 0.9]).fit()
    assert fit.test_shared_effects(reps=20).pvalue > 0.05


def test_seven_individuals_are_enough_to_show_unequal_spreads():
    rng, mean = np.random.default_rng(0), np.linspace(0, 3, 7)[:, None]
    x = mean + rng.normal(size=(7, 100)) / 2
    data = frame(x + (0.2 + mean) * rng.normal(size=(7, 100)), x=x)
    fit = pq.PanelQR("y ~ x", data, "id", "t", quantiles=TAILS).fit().bootstrap(30)
    assert covers(fit, "x", 1)
    assert "individuals differ in spread" in notes(fit)


def test_the_shrinkage_test_shows_both_estimates(correlated, shrunken):
    free = pq.PanelQR("y ~ x", correlated, "id", "t", quantiles=[0.27, 0.71]).fit()
    both = shrunken.test_shrinkage_bias(reps=9).estimates.loc["x"]
    assert_allclose(both["shrunken"], shrunken.params.loc["x"])
    assert_allclose(both["fixed effects"], free.params.loc["x"], atol=0.05)


def test_a_fit_that_shares_no_effects_has_no_such_test(panel):
    with pytest.raises(pq.InferenceError, match="does not share"):
        pq.PanelQR("y ~ x", panel, "id").fit().test_shared_effects()


@pytest.mark.parametrize("effects", ["shared", "by_quantile"])
def test_a_penalty_inside_an_estimator_gets_the_reference_of_that_penalty(effects):
    class Ridge(pq.Estimator):
        def estimate(self, panel):
            return self.solve(panel, pq.L2(1))

    data = pq.simulate.Design(n=40, T=5, rho=1).draw(seed=1)
    stated = {"quantiles": [0.25, 0.75], "effects": effects}
    own = Ridge("y ~ x", data, "id", "t", **stated).fit().bootstrap(2)
    built_in = pq.PanelQR("y ~ x", data, "id", "t", **stated).fit(pq.L2(1)).bootstrap(2)
    slopes = own.reference.params.loc["x"].tolist()
    assert slopes == pytest.approx(built_in.reference.params.loc["x"].tolist(), abs=1e-5)


@pytest.mark.parametrize(("lag", "transform"), [(2, np.positive), (1, np.exp), (3, np.negative)])
def test_a_longer_or_transformed_lag_that_the_user_made_is_jackknifed(lag, transform):
    data = autoregression(20, 12)
    data["before"] = transform(data.groupby("id").y.shift(lag)).astype("float32")
    fit = pq.PanelLS("y ~ before", data, "id", "t").fit().asymptotic()
    assert "with the jackknife" in notes(fit)


def test_the_interval_for_the_effects_variance_allows_for_their_noise():
    rng = np.random.default_rng(0)
    effects, (x, u) = rng.normal(size=(600, 1)), rng.normal(size=(2, 600, 6))
    fit = pq.PanelQR("y ~ x", frame(effects + x + 2 * u, x=x), "id", "t").fit()
    fit = fit.bootstrap(20, statistic=lambda f: {"v": f.effects.var(), "b": f.params.iloc[1, 0]})
    variance, slope = fit.statistics.itertuples()
    assert variance.estimate - 3 * variance.std_error > effects.var() > variance.conf_low
    assert slope.reference == pytest.approx(fit.reference.params.loc["x", 0.5])


def test_a_partly_jackknifed_reference_keeps_the_level_of_the_fit(wages):
    """The origin of a regressor moves the intercept, and so must not move a fitted curve's band."""
    formula, bands = "lwage ~ cr(exper, df=4) + x", []
    for origin in (0, 7.6):
        data = wages.assign(x=np.log(wages.hours) - origin)
        fit = pq.LocationScale(formula, data, "nr", "year", quantiles=0.25).fit().asymptotic()
        bands.append(fit.fitted_curve("exper", at={"exper": [2, 7]}))
    np.testing.assert_allclose(bands[0].reference, bands[1].reference, atol=1e-6)
    assert (bands[0].conf_high - bands[0].conf_low < 10 * bands[0].std_error).all()


def test_an_interaction_with_a_constant_does_not_move_its_reference_far():
    """The mean of x:z is nearly a multiple of z if the individuals' means of x are nearly equal."""
    rng = np.random.default_rng(0)
    z, x = np.arange(40)[:, None] % 2, 50 + np.arange(10) + 0.05 * rng.normal(size=(40, 1))
    data = frame(rng.normal(size=(40, 1)) + rng.normal(size=(40, 10)), x=x, z=z)
    fits = [
        pq.PanelQR("y ~ x * z", data.assign(x=data.x - origin), "id").fit(pq.L1(0.5)).bootstrap(5)
        for origin in (0, 54.5)
    ]
    at_the_centre = fits[0].reference.params.loc[["z", "x:z"]].T @ [1, 54.5]
    assert_allclose(at_the_centre, fits[1].reference.params.loc["z"], atol=0.01)


def test_a_function_of_the_period_is_not_told_to_take_period_effects():
    data = treatment(1).assign(trend=lambda d: d.t)
    said = notes(pq.PanelQR("y ~ trend", data, "id", "t").fit().bootstrap(9))
    assert 'Add "t" to cluster=' in said
    assert "period effects" not in said
