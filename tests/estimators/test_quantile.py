"""QuantReg and PanelQR against R, a published table and an independent linear program."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pqr_cvx as pq

TAUS, WEIGHTS = [0.2, 0.55, 0.7], [1, 3, 2]
every_solver = pytest.mark.parametrize("solver", ["structured", "clarabel", "highs"])


@every_solver
def test_engel_matches_r(engel, solver):
    model = pq.QuantReg("foodexp ~ income", engel, quantiles=[0.1, 0.25, 0.5, 0.75, 0.9])
    intercepts = [110.141574, 95.483540, 81.482247, 62.396586, 67.350872]
    slopes = [0.40176576, 0.47410321, 0.56018055, 0.64401414, 0.68629948]
    assert_allclose(model.fit(solver=solver).params, [intercepts, slopes], rtol=1e-6)


def test_an_intercept_alone_is_the_sample_quantile(engel):
    fit = pq.QuantReg("foodexp ~ 1", engel, quantiles=[0.75, 0.1]).fit()
    assert_allclose(
        fit.params.iloc[0], np.quantile(engel.foodexp, [0.75, 0.1], method="inverted_cdf")
    )


def test_a_line_through_the_origin_is_a_weighted_median_of_ratios(engel):
    ratio = np.quantile(
        engel.foodexp / engel.income, 0.5, method="inverted_cdf", weights=engel.income
    )
    assert pq.QuantReg("foodexp ~ 0 + income", engel).fit().params.iloc[0, 0] == pytest.approx(
        ratio
    )


@every_solver
@pytest.mark.parametrize("lam", [0, 0.37, 1.3])
def test_an_unbalanced_weighted_panel_matches_an_independent_lp(panel, lp, lam, solver):
    model = pq.PanelQR(
        "y ~ x + v", panel, "id", quantiles=TAUS, quantile_weights=WEIGHTS, weights="w"
    )
    fit = model.fit(pq.L1(lam) if lam else None, solver=solver)
    objective, params = lp(panel, ["x", "v"], TAUS, WEIGHTS, lam, "w")
    assert fit.objective == pytest.approx(objective, rel=1e-7)
    assert_allclose(fit.params[int(not lam) :], params[int(not lam) :], atol=1e-5)


def test_the_wage_table_of_the_2015_paper(wages):
    terms = (
        "black exper expersq union hisp poorhlth married nrthcen rur educ hours nrtheast agric bus "
        "construc ent fin min per pro pub tra trad occ1 occ2 occ3 occ4 occ6 occ7 occ8 occ9"
    )
    options = {"quantiles": [0.25, 0.5, 0.75], "quantile_weights": [0.25, 0.5, 0.25]}
    fit = pq.PanelQR(f"lwage ~ {terms.replace(' ', '+')}", wages, "nr", **options).fit(pq.L1(0.5))
    assert fit.objective == pytest.approx(449.27596, abs=1e-5)
    assert_allclose(fit.params.loc["union"], [0.0650, 0.0627, 0.0589], atol=5e-5)


def test_a_whole_weight_is_a_repeated_row(panel):
    weighted = pq.PanelQR("y ~ x", panel.assign(k=panel.t + 1), "id", weights="k").fit(pq.L2(0.5))
    repeated = pq.PanelQR("y ~ x", panel.loc[panel.index.repeat(panel.t + 1)], "id").fit(pq.L2(0.5))
    assert weighted.objective == pytest.approx(repeated.objective)


def test_a_large_l1_penalty_gives_the_pooled_fit(panel):
    shrunk = pq.PanelQR("y ~ x + z", panel, "id", quantiles=TAUS).fit(pq.L1(7))
    assert shrunk.zero_effects == 24
    assert_allclose(
        shrunk.params, pq.QuantReg("y ~ x + z", panel, quantiles=TAUS).fit().params, atol=1e-6
    )


@pytest.mark.parametrize("penalty", [None, pq.Fused(0.5), pq.L1(0.5, on="slopes")], ids=repr)
def test_effects_with_a_free_level_have_median_zero(panel, penalty):
    fit = pq.PanelQR("y ~ x", panel, "id", quantiles=TAUS).fit(penalty)
    assert fit.effects.median() == pytest.approx(0, abs=1e-9)


def test_lambda_zero_keeps_absorbed_columns_and_hides_their_coefficients(panel, lp):
    fit = pq.PanelQR("y ~ x + z", panel, "id", quantiles=TAUS, weights="w").path(pq.L1(), [0, 1])[0]
    objective, params = lp(panel, ["x", "z"], TAUS, lam=0, weights="w")
    assert fit.objective == pytest.approx(objective)
    assert_allclose(fit.params.loc["x"], params[1], atol=1e-5)
    assert fit.params.loc["z"].isna().all()


def test_the_declared_problem_can_be_extended_and_solved_by_hand(panel, lp):
    problem = pq.PanelQR("y ~ x + v", panel, "id", quantiles=TAUS).problem(pq.L1(0.4))
    capped = cp.Problem(problem.objective, [problem.var_dict["params"][1] <= 0.3])
    assert problem.var_dict["effects"].shape == (24,)
    assert capped.solve("HIGHS") == pytest.approx(lp(panel, ["x", "v"], TAUS, lam=0.4, cap=0.3)[0])


def test_individual_means_remove_the_bias_of_shrinkage():
    data = pq.simulate.Design(n=600, T=8, rho=1, beta=1).draw(0)
    plain, corrected = (
        pq.PanelQR("y ~ x", data, "id", correlated=c).fit(pq.L1(2)).params.loc["x", 0.5]
        for c in (False, True)
    )
    assert plain > 1.2
    assert corrected == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("correlated", [True, ["x"], "x"])
def test_correlated_adds_the_means_of_what_varies_over_time(panel, lp, correlated):
    fit = pq.PanelQR("y ~ x + z", panel, "id", correlated=correlated).fit(pq.L1(0.4))
    panel["mean"] = panel.groupby("id").x.transform("mean")
    assert fit.params.index.tolist() == ["Intercept", "x", "z", "mean(x)"]
    assert fit.objective == pytest.approx(lp(panel, ["x", "z", "mean"], [0.5], lam=0.4)[0])


def test_correlated_needs_a_penalty_and_regressors_that_vary(panel):
    with pytest.raises(pq.DataError, match="absorb the means that correlated= adds"):
        pq.PanelQR("y ~ x", panel, "id", correlated=True).fit()
    with pytest.raises(pq.DataError, match="unlike z"):
        pq.PanelQR("y ~ x + z", panel, "id", correlated=["z"])


@every_solver
@pytest.mark.parametrize("lam", [0, 0.2])
def test_effects_by_quantile_are_separate_fits(panel, lp, lam, solver):
    model = pq.PanelQR("y ~ x", panel, "id", quantiles=TAUS, weights="w", effects="by_quantile")
    fit = model.fit(pq.L1(lam), solver=solver)
    apart = [lp(panel, ["x"], [tau], lam=3 * lam, weights="w") for tau in TAUS]
    assert fit.objective == pytest.approx(np.mean([objective for objective, _ in apart]))
    assert_allclose(fit.params.loc["x"], [params[1, 0] for _, params in apart], atol=1e-5)
    assert fit.effects.columns.tolist() == TAUS


def test_a_group_lasso_zeroes_an_individual_at_all_quantiles_together(panel):
    model = pq.PanelQR("y ~ x", panel, "id", quantiles=[0.3, 0.6], effects="by_quantile")
    fit = model.fit(pq.GroupLasso(0.55))
    r, a = fit.resids.to_numpy(), fit.effects.to_numpy()
    loss = (r * ([0.3, 0.6] - (r < 0) * 1.0)).sum() / 2
    assert fit.objective == pytest.approx(loss + 0.55 * np.sqrt(2) * np.hypot(*a.T).sum())
    assert 0 < fit.zero_effects < 24
    assert (np.abs(a) < 1e-4).any(axis=1).sum() == fit.zero_effects


@every_solver
def test_slope_penalties_act_in_the_users_units(panel, lp, solver):
    panel["x"] = 100 * panel.x + 50
    lasso = pq.L1(2, on="slopes")
    pooled = pq.QuantReg("y ~ x + v", panel, quantiles=TAUS).fit(lasso, solver=solver)
    both = pq.PanelQR("y ~ x + v", panel, "id", quantiles=TAUS).fit(
        lasso + pq.L1(0.4), solver=solver
    )
    for fit, lam in ((pooled, None), (both, 0.4)):
        assert fit.objective == pytest.approx(lp(panel, ["x", "v"], TAUS, lam=lam, slope_lam=2)[0])


def test_slope_weights_are_matched_by_name(panel):
    fit = pq.QuantReg("y ~ x + v", panel).fit(pq.L1(1e3, on="slopes", weights={"v": 1, "x": 0}))
    assert_allclose(fit.params[0.5], [*pq.QuantReg("y ~ x", panel).fit().params[0.5], 0], atol=1e-6)


@every_solver
def test_a_constraint_binds_as_in_an_independent_lp(panel, lp, solver):
    capped = {"quantiles": TAUS, "constraints": lambda v: [v.coef("x") <= 0.3]}
    fit = pq.PanelQR("y ~ x + v", panel, "id", **capped).fit(pq.L1(0.4), solver=solver)
    assert fit.objective == pytest.approx(lp(panel, ["x", "v"], TAUS, lam=0.4, cap=0.3)[0])
    assert_allclose(fit.params.loc["x"], 0.3, atol=1e-6)
    assert fit.bootstrap(3).draws["x"].max(axis=None) <= 0.3 + 1e-6


def test_a_constraint_stops_quantiles_from_crossing(panel):
    free, ordered = (
        pq.PanelQR("y ~ x + v + z", panel, "id", quantiles=[0.4, 0.5, 0.6], constraints=c).fit(
            pq.L1()
        )
        for c in (None, lambda v: [cp.diff(v.fitted, axis=1) >= 0])
    )
    assert free.crossing_share > 0 == ordered.crossing_share
    assert ordered.objective > free.objective


@every_solver
def test_impossible_constraints_raise(panel, solver):
    model = pq.QuantReg("y ~ x", panel, constraints=lambda v: [v.coef("x") >= 1, v.coef("x") <= 0])
    with pytest.raises(pq.SolverError):
        model.fit(solver=solver)


def test_a_non_convex_constraint_is_numbered(panel):
    model = pq.QuantReg(
        "y ~ x", panel, constraints=lambda v: [v.slopes <= 9, cp.abs(v.slopes) >= 1]
    )
    with pytest.raises(pq.PenaltyError, match="Constraint 2 is not a convex"):
        model.fit()


def test_a_sweep_refits_under_each_row_of_weights(panel, lp):
    model = pq.PanelQR("y ~ x", panel, "id", quantiles=TAUS)
    sweep = model.sweep_weights(pq.L1(0.4))
    assert_allclose(sweep.weights.iloc[[0, -1]], [[0.45, 0.1, 0.45], [0.05, 0.9, 0.05]])
    assert sweep[0].objective == pytest.approx(lp(panel, ["x"], TAUS, [0.45, 0.1, 0.45], 0.4)[0])


@pytest.mark.parametrize("hold", [dict, pd.Series])
def test_labelled_quantile_weights_follow_their_quantiles(panel, lp, hold):
    keyed = hold({0.7: 2, 0.2: 1, 0.55: 3})
    model = pq.PanelQR("y ~ x", panel, "id", quantiles=TAUS, quantile_weights=keyed)
    expected = pytest.approx(lp(panel, ["x"], TAUS, WEIGHTS, lam=0.5)[0])
    assert model.fit(pq.L1(0.5)).objective == expected
    for rows in (keyed, [keyed], iter([keyed]), pd.DataFrame([keyed]), pd.Series(WEIGHTS)):
        assert model.sweep_weights(pq.L1(0.5), rows)[0].objective == expected
    with pytest.raises(pq.DataError, match=r"keyed by \[0.7, 0.2, 0.55\]"):
        pq.PanelQR("y ~ x", panel, "id", quantiles=[0.2, 0.5, 0.7], quantile_weights=keyed)
