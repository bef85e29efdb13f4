"""Wald tests, intervals and bands."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import pqr_cvx as pq


@pytest.fixture
def quartiles(engel):
    return pq.QuantReg("foodexp ~ income", engel, quantiles=[0.25, 0.5, 0.75]).fit()


def test_equal_slopes_matches_anova_rq(quartiles):
    fit = quartiles.asymptotic()
    spelt_out = fit.wald_test("income[0.25] = income[0.5], income[0.75] - income[.25] = 0")
    for test in (fit.test_equal_slopes(), fit.test_equal_slopes("income"), spelt_out):
        assert (test.statistic, test.df) == (pytest.approx(15.557, abs=5e-4), (2, 703))
        assert test.pvalue == pytest.approx(stats.f.sf(test.statistic, 2, 703))


@pytest.mark.parametrize(
    "hypothesis", ["income[0.5] = 0.5", "2 * income[0.5] - 1 = 0", "income[0.5] = 5e-1"]
)
def test_one_restriction_is_a_squared_t_ratio(quartiles, hypothesis):
    t = (0.56018055 - 0.5) / 0.02827721  # from R
    assert quartiles.asymptotic().wald_test(hypothesis).statistic == pytest.approx(t**2, rel=1e-5)


def test_a_bare_name_is_tested_at_every_quantile():
    data = pq.simulate.Design(n=400, T=1).draw(0).assign(x=[0, 1] * 200)
    fit = pq.QuantReg("y ~ x", data, quantiles=[0.25, 0.5, 0.75]).fit().bootstrap(50)
    gap, cov = fit.params.loc["x"] - 0.5, fit.draws["x"].cov()
    nu = 1 / (1 / 399 + 1 / 49)
    hotelling = gap @ np.linalg.solve(cov, gap) * (nu - 2) / (3 * nu)
    test = fit.wald_test("x = 0.5")
    assert (test.statistic, *test.df) == pytest.approx((hotelling, 3, nu - 2))


def test_a_test_at_one_quantile_has_the_df_of_its_p_value():
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(25, 7)), columns=list("yabcdef"))
    fit = pq.QuantReg("y ~ a + b + c + d + e + f", data, quantiles=[0.4, 0.5]).fit()
    fit = fit.asymptotic("kernel")
    test = fit.wald_test("a[0.5] = 0")
    assert (test.df, test.pvalue) == ((1, 18), pytest.approx(fit.pvalues.loc["a", 0.5]))


def test_slopes_that_a_constraint_makes_equal_are_not_tested(panel):
    def equal(v):
        return [cp.diff(v.coef("v")) == 0]

    model = pq.QuantReg("y ~ x + v", panel, "id", quantiles=[0.25, 0.5, 0.75], constraints=equal)
    fit = model.fit().bootstrap(30)
    test, alone = fit.test_equal_slopes(), fit.test_equal_slopes("x")
    assert (test.df[0], test.pvalue) == (2, alone.pvalue)
    assert "not v" in test.hypothesis
    with pytest.raises(pq.InferenceError, match="stays at one value"):
        fit.test_equal_slopes("v")


def test_least_squares_gives_the_classical_f_test(panel):
    full, short = (pq.PooledLS(f, panel).fit() for f in ("y ~ x + kind + I(x**2)", "y ~ x"))
    classical = (short.objective / full.objective - 1) * (len(panel) - 5) / 3
    test = full.asymptotic().wald_test("kind[T.b] = 0, kind[T.c] = 0, I(x**2) = 0")
    assert (test.statistic, test.df) == (pytest.approx(classical), (3, len(panel) - 5))


@pytest.mark.parametrize(
    ("hypothesis", "message"),
    [
        ("incme = 0", "Did you mean 'income'"),
        ("income[0.3] = 0", "0.25, 0.5, 0.75"),
        ("income * Intercept = 0", "linear equations"),
        ("income[0.5] = 0, income[0.5] = 1", "repeat one another"),
    ],
)
def test_a_hypothesis_that_cannot_be_tested_is_refused(quartiles, hypothesis, message):
    with pytest.raises(pq.PqrError, match=message):
        quartiles.asymptotic().wald_test(hypothesis)


def test_normal_and_percentile_intervals(quartiles):
    fit = quartiles.bootstrap(99)
    b, se = fit.params.to_numpy().ravel(), fit.draws.std().to_numpy()
    law = stats.t(fit.degrees_of_freedom.to_numpy().ravel())
    assert_allclose(fit.conf_int(0.9), np.c_[b - law.ppf(0.95) * se, b + law.ppf(0.95) * se])
    low, middle, high = np.sort(fit.draws, axis=0)[[4, 49, 94]]
    stretched = middle + (np.array([low, high]) - middle) * law.ppf(0.95) / stats.norm.ppf(0.95)
    assert_allclose(fit.conf_int(0.9, "percentile").T, stretched)
    assert_allclose(fit.pvalues.to_numpy().ravel(), 2 * law.sf(abs(b / se)), atol=1e-12)
    assert_allclose(fit.cov_params(), fit.draws.cov())


def test_a_uniform_band_covers_all_quantiles_at_once(engel):
    fit = pq.QuantReg("foodexp ~ income", engel, quantiles=np.arange(1, 10) / 10).fit().asymptotic()
    band, cov = fit.conf_int(0.9, "uniform").loc["income"], fit.cov_params().loc["income", "income"]
    draws = np.random.default_rng(1).multivariate_normal(fit.params.loc["income"], cov, 20_000)
    inside = (band.lower.to_numpy() < draws) & (draws < band.upper.to_numpy())
    assert inside.all(axis=1).mean() == pytest.approx(0.9, abs=0.01)


def test_a_band_from_few_clusters_allows_for_their_degrees_of_freedom():
    data = pq.simulate.Design(n=10, T=60).draw(0).assign(x=[-1, 1] * 300)
    fit = pq.QuantReg("y ~ x", data, "id", quantiles=np.arange(1, 10) / 10).fit().bootstrap(150)
    band = fit.conf_int(method="uniform").loc["x"]
    critical = (band.upper - band.lower) / 2 / fit.std_errors.loc["x"]
    assert_allclose(critical, 3.45, atol=0.15)  # the normal law would give 2.66


def test_intervals_need_their_ingredients(quartiles):
    with pytest.raises(pq.InferenceError, match="no standard errors yet"):
        quartiles.conf_int()
    with pytest.raises(pq.InferenceError, match="needs bootstrap draws"):
        quartiles.asymptotic().conf_int(method="percentile")
    with pytest.raises(pq.DataError, match=r"such as 0\.95"):
        quartiles.asymptotic().conf_int(95)


@pytest.mark.parametrize(("rho", "rejects"), [(0, False), (1, True)])
def test_shrinkage_bias_is_found_when_effects_correlate_with_x(rho, rejects):
    data = pq.simulate.Design(n=150, rho=rho, invariant=True).draw(0)
    test = pq.PanelQR("y ~ x + z", data, "id").fit(pq.L1(1)).test_shrinkage_bias(reps=60)
    assert test.df[0] == 1  # fixed effects cannot speak about z
    assert test.pvalue < 0.001 if rejects else test.pvalue > 0.05


def test_a_test_prints_its_hypothesis_as_the_null_and_gives_the_verdict(panel):
    fit = pq.PooledLS("y ~ x", panel).fit().asymptotic()
    assert repr(fit.wald_test("x = 9")).startswith('The null "x = 9" is rejected at 5%: F(1, ')
    assert "is not rejected at 5%" in repr(fit.wald_test(f"x = {fit.params.iloc[1, 0]}"))


def test_percentile_limits_use_the_draws_that_have_a_value(panel):
    panel["rare"] = panel.id.isin([128, 163]) * (panel.t % 2)
    fit = pq.PanelQR("y ~ x + rare", panel, "id", weights="w").fit().bootstrap(60)
    assert fit.draws["rare"].isna().any(axis=None)
    low, middle, high = np.nanquantile(fit.draws, [0.1, 0.5, 0.9], axis=0, method="weibull")
    stretch = stats.t.ppf(0.9, fit.degrees_of_freedom[0.5]) / stats.norm.ppf(0.9)
    expected = middle + stretch * (np.array([low, high]) - middle)
    assert_allclose(fit.conf_int(0.8, "percentile").T, expected)


@pytest.mark.parametrize("solver", ["auto", "clarabel", "highs"])
@pytest.mark.parametrize("cluster", [None, ["id", "t"]], ids=str)
def test_restrictions_that_a_constraint_makes_redundant_count_once(panel, solver, cluster):
    def equal(v):
        return [cp.diff(v.coef("v")) == 0]

    model = pq.QuantReg("y ~ x + v", panel, "id", quantiles=[0.25, 0.5, 0.75], constraints=equal)
    fit = model.fit(solver=solver).bootstrap(20, cluster=cluster)
    test = fit.wald_test("v = 0")
    assert (test.df[0], test.pvalue) == (1, pytest.approx(fit.pvalues.loc["v", 0.5], rel=1e-4))
    with_x, single = (fit.wald_test(f"{v} = 0, x[0.5] = 1") for v in ("v", "v[0.25]"))
    assert (with_x.df[0], with_x.pvalue) == (2, pytest.approx(single.pvalue, rel=1e-4))
    with pytest.raises(pq.InferenceError, match="contradict"):
        fit.bootstrap(20, cluster=cluster, conventional=True).wald_test("v[0.25] = 0, v[0.75] = 1")


def test_a_restriction_that_follows_from_the_others_is_dropped(panel):
    fit = pq.PooledLS("y ~ x + v + z", panel, "id").fit().asymptotic()
    stated, plain = fit.wald_test("x = 1, v = -0.5, x + v = 0.5"), fit.wald_test("x = 1, v = -0.5")
    assert (stated.statistic, *stated.df) == pytest.approx((plain.statistic, *plain.df))


def test_with_few_clusters_the_t_tests_are_combined_by_simes_method(panel):
    fit = pq.QuantReg("y ~ x + v", panel, "id", quantiles=[0.25, 0.5, 0.75]).fit().bootstrap(30)
    test, single = fit.wald_test("v = 0"), fit.pvalues.loc["v"]
    assert test.pvalue == pytest.approx(stats.false_discovery_control(single).min())
    assert test.statistic**0.5 == pytest.approx(fit.lincom("v").statistic.abs().max())
    assert "the largest |t| of 3" in repr(test)


def test_equal_slopes_has_power_at_nine_deciles_on_18_individuals():
    design = pq.simulate.Design(18, 19, "scale", gamma=0.2)
    joint = single = 0
    for seed in range(40):
        model = pq.QuantReg("y ~ x", design.draw(seed), "id", quantiles=np.arange(1, 10) / 10)
        fit = model.fit().asymptotic()
        joint += fit.test_equal_slopes().pvalue < 0.05
        single += fit.wald_test("x[0.1] = x[0.9]").pvalue < 0.05
    assert joint >= 0.75 * single > 7


def test_the_conventional_test_is_w_over_q_with_g_minus_one_df(panel):
    fit = pq.PooledLS("y ~ x + v", panel, "id").fit().asymptotic(conventional=True)
    b, V = fit.params["mean"].to_numpy()[1:], fit.cov_params().to_numpy()[1:, 1:]
    test = fit.wald_test("x = v = 0")
    assert (test.statistic, *test.df) == pytest.approx((b @ np.linalg.solve(V, b) / 2, 2, 23))
