"""Closed-form standard errors, against R's quantreg 5.94 (see quantreg_values.R)."""

import tracemalloc
from pathlib import Path

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pqr_cvx as pq

R = pd.read_csv(Path(__file__).with_name("quantreg_values.csv"))


@pytest.mark.parametrize(
    ("kind", "weighted"),
    [("iid", False), ("nid", False), ("kernel", False), ("nid", True), ("kernel", True)],
)
def test_engel_matches_quantreg(engel, kind, weighted):
    engel["w"] = 1 + np.arange(235) % 7 / 2
    r = R[(R.kind == kind) & (R.weighted == weighted)].sort_values(["term", "quantile"])
    options = {"quantiles": r["quantile"].unique(), "weights": "w" if weighted else None}
    ours = pq.QuantReg("foodexp ~ income", engel, **options).fit().asymptotic(kind).tidy()
    assert_allclose(ours.estimate, r.estimate, rtol=1e-6)
    assert_allclose(ours.std_error, r.std_error, rtol=1e-5)
    assert_allclose(ours.p_value, r.p_value, rtol=1e-3, atol=1e-12)


@pytest.mark.parametrize("kind", ["iid", "nid", "kernel"])
@pytest.mark.parametrize("unit", [1e-8, 1e8])
def test_standard_errors_follow_the_units_of_y(engel, kind, unit):
    plain, scaled = (
        pq.QuantReg("foodexp ~ income", data).fit().asymptotic(kind).std_errors
        for data in (engel, engel.assign(foodexp=engel.foodexp * unit))
    )
    assert_allclose(scaled / unit, plain, rtol=1e-5)


def test_individuals_are_clusters_by_default_and_agree_with_the_bootstrap(wages):
    fit = pq.QuantReg("lwage ~ educ + exper", wages, "nr").fit()
    clustered = fit.asymptotic()
    assert "545 clusters" in str(clustered.summary())
    assert_allclose(clustered.std_errors, fit.bootstrap(200).std_errors, rtol=0.2)
    assert_allclose(clustered.std_errors, fit.asymptotic(cluster="nr").std_errors)
    assert (
        clustered.std_errors.loc["educ", 0.5]
        > 1.5 * fit.asymptotic("nid").std_errors.loc["educ", 0.5]
    )


def test_the_fixed_effects_sandwich_approaches_its_limit():
    n, T = 100, 100
    fit = pq.PanelQR("y ~ x", pq.simulate.Design(n=n, T=T).draw(0), "id").fit()
    limit = 0.5 * np.sqrt(2 * np.pi) / np.sqrt(n * T)  # √(τ(1-τ)) / f(0), with unit within variance
    assert fit.asymptotic(independent=True).std_errors.loc["x", 0.5] == pytest.approx(
        limit, rel=0.1
    )


def test_where_no_formula_holds_it_points_to_the_bootstrap(panel):
    one, two = (pq.PanelQR("y ~ x", panel, "id", quantiles=q) for q in (0.5, [0.3, 0.6]))
    for fit, independent in ((one.fit(), False), (two.fit(), True), (one.fit(pq.L1()), True)):
        with pytest.raises(pq.InferenceError, match=r"fit\.bootstrap\(\)"):
            fit.asymptotic(independent=independent)


def test_too_few_rows_for_a_density_is_said(engel):
    fit = pq.QuantReg("foodexp ~ income", engel.head(20), quantiles=0.99).fit()
    with pytest.raises(pq.InferenceError, match="too few rows"):
        fit.asymptotic()


def spread_and_claim(sample, estimate, reps=150, claims=25, **options):
    """The true spread of x's slope over samples, and the mean of its standard errors."""
    rng = np.random.default_rng(0)
    fits = [estimate(sample(rng)) for _ in range(reps)]
    errors = [fit.asymptotic(**options).std_errors.loc["x"].item() for fit in fits[:claims]]
    return np.std([fit.estimate.params[1, 0] for fit in fits]), np.mean(errors)


@pytest.mark.parametrize(("model", "unit"), [(pq.QuantReg, np.sqrt(np.pi / 2)), (pq.PooledLS, 1)])
def test_iid_errors_allow_for_sampling_weights(model, unit):
    x, u, log_w = np.random.default_rng(0).normal(size=(3, 20_000))
    data = pd.DataFrame({"y": x + u, "x": x, "w": np.exp(log_w)})
    claimed = model("y ~ x", data, weights="w").fit().asymptotic("iid").std_errors.loc["x"].item()
    assert claimed == pytest.approx(unit * np.sqrt(np.e / 20_000), rel=0.12)  # E w² / (E w)² = e


@pytest.mark.parametrize(("T", "tau"), [(2, 0.5), (5, 0.5), (10, 0.25)])
def test_the_fixed_effects_sandwich_holds_in_short_panels(T, tau):
    spread, claimed = spread_and_claim(
        pq.simulate.Design(n=100, T=T).draw,
        lambda data: pq.PanelQR("y ~ x", data, "id", quantiles=tau).fit(),
        independent=True,
    )
    assert claimed == pytest.approx(spread, rel=0.15)


@pytest.mark.parametrize("kind", ["nid", "kernel", "iid", "cluster"])
def test_a_block_gives_the_errors_of_its_dummies(kind):
    data = pq.simulate.Design(n=101, T=3).draw(0)
    block, dummies = (
        pq.QuantReg(formula, data, "id", quantiles=[0.4, 0.6]).fit().asymptotic(kind)
        for formula in ("y ~ x | t", "y ~ x + C(t)")
    )
    assert_allclose(*(fit.cov_params().loc["x", "x"] for fit in (block, dummies)), rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.10812849, 0.09700787]),
        ({"cluster": "t"}, [0.10274683, 0.08385547]),
        ({"kind": "robust"}, [0.10179781, 0.1035775]),
    ],
)
def test_least_squares_matches_fixest(panel, options, expected):
    """From pyfixest's feols("y ~ x + v | id + t", panel, weights="w", vcov=...)."""
    fit = pq.PanelLS("y ~ x + v | id + t", panel, weights="w").fit().asymptotic(**options)
    assert_allclose(fit.std_errors["mean"][1:], expected, rtol=1e-5)
    assert fit.withheld.index.tolist() == [("Intercept", "mean")]


def test_two_way_errors_add_both_ways_and_are_never_below_either(wages):
    fit = pq.PooledLS("lwage ~ union + exper + hours", wages, "nr").fit()
    N, K = len(wages), 4

    def plain(count, **options):  # without the small-sample factor
        variances = fit.asymptotic(**options).std_errors["mean"] ** 2
        return variances * (count - 1) / count * (N - K) / (N - 1)

    men, years, rows = plain(545), plain(8, cluster="year"), plain(N, kind="robust")
    expected = np.max([men + years - rows, men, years], axis=0)
    assert_allclose(plain(8, cluster=["nr", "year"]), expected)
    assert np.linalg.eigvalsh(fit.asymptotic(cluster=["nr", "year"]).cov_params()).min() > 0


def test_expectiles_have_the_sandwich_of_weighted_least_squares(engel):
    fit = pq.QuantReg("foodexp ~ income", engel, quantiles=0.8, loss=pq.Expectile()).fit()
    engel["w"] = np.where(fit.resids[0.8] > 0, 0.8, 0.2)
    weighted = pq.PooledLS("foodexp ~ income", engel, weights="w").fit().asymptotic("robust")
    assert_allclose(fit.asymptotic().std_errors, weighted.std_errors, rtol=1e-5)


def test_formulas_refuse_what_they_do_not_cover(panel):
    tube = pq.CustomLoss(lambda r, tau: cp.pos(cp.abs(r) - 0.1))
    counts = pd.DataFrame({"y": np.arange(300) % 3, "x": np.arange(300) % 7})
    for model, options, message in [
        (pq.QuantReg("y ~ x", panel, loss=tube), {}, "without a kink"),
        (pq.QuantReg("y ~ x | cost", panel, "id"), {}, "too few rows"),
        (pq.QuantReg("y ~ x", counts), {}, "so tied"),
        (pq.PanelQR("y ~ x", panel, "id", weights="w"), {"independent": True}, "one weight"),
        (pq.Canay("y ~ x", panel, "id"), {}, "all of the steps"),
    ]:
        with pytest.raises(pq.InferenceError, match=message):
            model.fit().asymptotic(**options)


def test_an_estimator_that_states_its_influence_gets_clustered_errors(panel):
    class LeastSquares(pq.Estimator):
        effects, small_sample = "none", True

        def estimate(self, panel):
            return pq.Estimate(np.linalg.lstsq(panel.X, panel.y)[0])

        def influence(self, panel, estimate):
            return (np.linalg.pinv(panel.X).T * estimate.residuals(panel))[:, :, None]

    own, ours = (model("y ~ x + z", panel, "id").fit() for model in (LeastSquares, pq.PooledLS))
    for options in ({}, {"kind": "robust"}, {"cluster": ["id", "t"]}):
        assert_allclose(own.asymptotic(**options).pvalues, ours.asymptotic(**options).pvalues, 1e-5)


def test_errors_and_tests_take_no_memory_for_the_whole_covariance():
    X = np.random.default_rng(0).normal(size=(400, 40))
    data = pd.DataFrame(X).add_prefix("x").assign(id=np.arange(400) // 2)
    formula, taus = "x0 ~ " + " + ".join(data.columns[1:-1]), np.linspace(0.3, 0.7, 60)
    fit = pq.UnconditionalQR(formula, data, quantiles=taus).fit().asymptotic(cluster="id")
    tracemalloc.start()
    fit.tidy(), fit.wald_test("x1[0.3] = x2[0.7]")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (40 * 60) ** 2 * 8 / 10
