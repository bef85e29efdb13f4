"""Terms that are not identified are refused, dropped or centred, whatever their order."""

import itertools

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pqr_cvx as pq

TAILS = [0.1, 0.5, 0.9]


@pytest.mark.parametrize("last", ["exper + C(year)", "C(year) + exper"])
def test_the_order_of_absorbed_terms_changes_nothing(wages, last):
    formula = f"lwage ~ union + married + {last}"
    fit = pq.PanelQR(formula, wages, "nr", quantiles=TAILS, drop_absorbed=True).fit()
    assert fit.objective == pytest.approx(304.44030, abs=1e-5)
    assert_allclose(fit.params.loc["union"], [0.1133, 0.0666, 0.0243], atol=1e-4)


@pytest.mark.parametrize("quantiles", [0.4, [0.3, 0.8]])
@pytest.mark.parametrize("penalty", [None, pq.L1(0.4)], ids=repr)
def test_every_order_gives_one_fit_with_or_without_a_penalty(panel, quantiles, penalty):
    data = panel.assign(age=panel.t + panel.id % 11)
    options = {"quantiles": quantiles, "weights": "w", "drop_absorbed": True}
    fits = [
        pq.PanelQR("y ~ x + " + " + ".join(terms), data, "id", **options).fit(penalty)
        for terms in itertools.permutations(["age", "t", "z"])
    ]
    for fit in fits[1:]:
        assert fit.objective == pytest.approx(fits[0].objective, rel=1e-8)
        assert_allclose(fit.params.loc["x"], fits[0].params.loc["x"], atol=1e-5)


@pytest.fixture(scope="module")
def noisier_treated():
    rng, (i, t) = np.random.default_rng(0), np.divmod(np.arange(600 * 40), 40)
    data = pd.DataFrame({"id": i, "t": t, "treated": i < 300, "post": t >= 20})
    return data.assign(y=rng.normal(size=600)[i] + (1 + data.treated) * rng.normal(size=len(i)))


@pytest.mark.parametrize("kind", [pq.PanelQR, pq.Canay])
def test_a_group_with_more_spread_shows_no_false_effect(noisier_treated, kind):
    fit = kind("y ~ treated*post", noisier_treated, "id", quantiles=TAILS, drop_absorbed=True).fit()
    assert_allclose(fit.params.loc["treated:post"], 0, atol=0.25)
    assert_allclose(fit.params.loc["treated"], [-1.28, 0, 1.28], atol=0.25)
    assert fit.params.loc["treated"].sum() == pytest.approx(0, abs=1e-9)
    assert "differences from their mean over the quantiles: treated" in str(fit.summary())


@pytest.mark.parametrize("kind", [pq.PanelQR, pq.Canay])
def test_an_event_study_is_measured_from_its_base_at_every_quantile(noisier_treated, kind):
    data = noisier_treated.assign(era=noisier_treated.t // 14)
    options = {"quantiles": TAILS, "drop_absorbed": True}
    fit = kind("y ~ C(era) + C(era, Treatment(1)):treated", data, "id", **options).fit()
    gaps = fit.params.filter(like="treated", axis=0)
    assert_allclose(gaps, [[0, 0, 0], [-1.28, 0, 1.28], [0, 0, 0]], atol=0.25)
    assert_allclose(fit.predict(data), fit.fitted_values, atol=1e-9)


def test_individual_means_need_no_penalty_at_several_quantiles(noisier_treated):
    data = noisier_treated.assign(D=noisier_treated.treated & noisier_treated.post)
    fit = pq.PanelQR("y ~ D + post", data, "id", quantiles=TAILS, correlated=True).fit()
    assert_allclose(fit.params.loc["D"], 0, atol=0.25)
    with pytest.raises(pq.DataError, match="Free effects absorb the means"):
        pq.PanelQR("y ~ D + post", data, "id", correlated=True).fit()


def test_the_declared_base_category_is_the_one_dropped(wages):
    formula = "lwage ~ C(year) + C(year, Treatment(1983)):black"
    fit = pq.PanelLS(formula, wages, "nr", drop_absorbed=True).fit()
    gaps = fit.params["mean"].filter(like="black")
    assert not gaps.index.str.contains(r"\[(?:T\.)?1983\]").any()
    means = wages.pivot_table("lwage", "year", "black")
    gap = means[1] - means[0]
    assert_allclose(gaps, (gap - gap[1983]).drop(1983), atol=1e-7)
    # At the median, 1980's coefficient is not unique. Holding it at .0735 costs nothing.
    free, held = (
        pq.PanelQR(formula, wages, "nr", drop_absorbed=True, constraints=constraints).fit()
        for constraints in (None, lambda v: [v.coef(gaps.index[0]) == 0.0735])
    )
    assert free.params.loc[gaps.index[0], 0.5] == pytest.approx(0.0735, abs=5e-3)
    assert held.objective == pytest.approx(free.objective, rel=1e-8)


def test_a_missing_dummy_does_not_cost_the_intercept_its_draws(panel):
    data = panel.assign(rare=(panel.id == 114) & (panel.t < 2))
    draws = pq.PanelQR("y ~ x + rare", data, "id").fit().bootstrap(30).draws
    assert draws["rare"].isna().to_numpy().any()
    assert draws[["Intercept", "x"]].notna().to_numpy().all()


def wide(N=60, p=150):
    rng = np.random.default_rng(2)
    data = pd.DataFrame(rng.normal(size=(N, p))).add_prefix("x")
    formula = "y ~ " + " + ".join(data)
    return formula, data.assign(
        y=3 * data.x0 - 2 * data.x1 + rng.normal(size=N) / 2, id=data.index // 6
    )


@pytest.mark.parametrize("solver", ["structured", "clarabel", "highs"])
@pytest.mark.parametrize("p", [150, 300])
def test_a_lasso_takes_more_columns_than_rows_and_its_zeros_are_exact(lp, solver, p):
    formula, data = wide(p=p)
    fit = pq.QuantReg(formula, data).fit(pq.L1(6, on="slopes"), solver=solver)
    objective, params = lp(data, list(data)[:p], [0.5], slope_lam=6)
    assert fit.objective == pytest.approx(objective, rel=1e-7)
    assert ((fit.params.to_numpy() == 0) == (params == 0)).all()
    assert fit.zero_slopes == (params[1:] == 0).sum() > 100
    assert dict(fit.summary().facts)["Zero slopes"] == f"{fit.zero_slopes} of {p}"


def test_a_wide_lasso_goes_with_effects_and_selection():
    formula, data = wide()
    choice = pq.PanelQR(formula, data, "id").select(pq.L1(on="slopes"), by="cv", folds=3)
    assert set(choice.fit.params[0.5][1:].abs().nlargest(2).index) == {"x0", "x1"}
    with pytest.raises(pq.DataError, match=r'151 columns and only 60.*on="slopes"'):
        pq.PanelQR(formula, data, "id").fit(pq.L1())


def test_a_penalty_identifies_only_the_directions_that_it_holds(panel):
    model = pq.PanelQR("y ~ x + z", panel, "id", quantiles=[0.3, 0.7])
    assert model.fit(pq.L2(on="slopes")).params.notna().to_numpy().all()
    alike = pq.Custom(lambda b: cp.norm1(cp.diff(b, axis=1)), on="slopes")
    for penalty in (alike, pq.L1(on="slopes", weights={"x": 1, "z": 0})):
        with pytest.raises(pq.DataError, match="z does not vary within id"):
            model.fit(penalty)


def test_the_summary_says_what_is_weighted_not_unique_or_too_extreme(wages, panel):
    assert (
        dict(pq.PanelQR("y ~ x", panel, "id", weights="w").fit().summary().facts)["Weights"] == "w"
    )
    even = pd.DataFrame({"d": [0, 0, 0, 1, 1], "y": [0.0, 1, 2, 3, 9]})
    for solver in ("structured", "clarabel", "highs"):
        text = str(pq.QuantReg("y ~ d", even).fit(solver=solver).summary())
        assert "Not unique, as other values fit equally well: d." in text
    for tau, extreme in ((0.05, True), (0.25, False)):
        text = str(pq.PanelQR("lwage ~ exper", wages, "nr", quantiles=tau).fit().summary())
        assert ("too extreme for T = 8" in text) == extreme


@pytest.mark.parametrize("formula", ["lwage ~ educ | nr[educ]", "lwage ~ exper | nr[exper] + year"])
def test_a_mean_slope_that_the_other_effects_absorb_is_refused(wages, formula):
    with pytest.raises(pq.DataError, match=f"absorb {formula.split()[2]}"):
        pq.PanelLS(formula, wages, "nr").fit()
