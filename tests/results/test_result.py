"""What a result reports, and that it stays as it was made."""

import dataclasses
import pickle

import cloudpickle
import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pqr_cvx as pq


@pytest.fixture
def fit(panel):
    panel.loc[0, "x"] = np.nan
    options = {"quantiles": [0.6, 0.5, 0.4], "quantile_weights": [1, 2, 1]}
    return pq.PanelQR("y ~ x + v + z", panel, "id", "t", **options).fit(pq.L1(0.7))


def test_the_summary_states_how_the_fit_was_made(fit):
    facts, fitted = dict(fit.summary().facts), fit.fitted_values.dropna().sort_index(axis=1)
    crossing = (fitted.diff(axis=1) < -1e-6).any(axis=1).mean()
    assert crossing > 0
    assert facts == {
        "Outcome": "y",
        "Rows": "117: n = 24 (id), T = 2 to 7 (mean 4.9)",
        "Dropped": "1 row with missing values",
        "Penalty": "L1(0.7)",
        "Zero effects": f"{(fit.effects.abs() < 1e-6).sum()} of 24",
        "Quantile weights": "0.25, 0.5, 0.25",
        "Crossing quantiles": f"{crossing:.2%} of rows",
        "Solver": f"structured, objective {fit.objective:.8g}",
    }
    for shown in (repr(fit), fit._repr_html_()):
        for part in (*facts.values(), "Pseudo-R²", "only by the penalty: z.", ".bootstrap()"):
            assert part in shown


def test_the_summary_shows_r_s_numbers(engel):
    text = str(pq.QuantReg("foodexp ~ income", engel).fit().asymptotic().summary(digits=5))
    assert "income 0.56018*** (0.02828)" in " ".join(text.split())
    assert "asymptotic, nid" in text


def test_pseudo_r2_is_one_less_the_ratio_of_losses(panel, lp):
    fit = pq.QuantReg("y ~ x", panel, quantiles=[0.2, 0.7], weights="w").fit()
    for tau, r2 in fit.pseudo_r2.items():
        full, null = (lp(panel, names, [tau], weights="w")[0] for names in (["x"], []))
        assert r2 == pytest.approx(1 - full / null)
    ordinary = pq.PooledLS("y ~ x", panel).fit().pseudo_r2["mean"]
    assert ordinary == pytest.approx(panel.y.corr(panel.x) ** 2)


def test_tidy_agrees_with_the_wide_frames(fit):
    fit = fit.bootstrap(5)
    tidy = fit.tidy().set_index(["term", "quantile"])
    for name, wide in {
        "estimate": fit.params,
        "std_error": fit.std_errors,
        "p_value": fit.pvalues,
    }.items():
        assert tidy[name].to_dict() == wide.stack().to_dict()
    assert_allclose(tidy[["conf_low", "conf_high"]], fit.conf_int())


def test_inference_makes_a_new_result(fit):
    assert fit.bootstrap(3).params.equals(fit.params)
    with pytest.raises(pq.InferenceError, match=r"fit = fit\.bootstrap\(\)"):
        _ = fit.std_errors
    with pytest.raises(dataclasses.FrozenInstanceError):
        fit.params = None


@pytest.mark.parametrize(
    "name", ["params", "effects", "resids", "fitted_values", "std_errors", "pvalues", "draws"]
)
def test_editing_a_returned_frame_leaves_the_result_alone(fit, name):
    fit = fit.bootstrap(3)
    frame = getattr(fit, name)
    before = frame.copy(deep=True)
    frame.iloc[:] = 99.0
    assert getattr(fit, name).equals(before)


FITS = {
    "lambda": lambda d: pq.PanelQR(
        "y ~ scale(x) + kind + twice(v)", d, "id", context={"twice": lambda v: 2 * v}
    ).fit(pq.Custom(lambda a: cp.sum(cp.huber(a, 0.1)), 2)),
    "constraint": lambda d: pq.QuantReg("y ~ x", d, constraints=lambda v: [v.slopes <= 0]).fit(),
    "canay": lambda d: pq.Canay("y ~ x", d, "id").fit(),
    "grouped": lambda d: pq.GroupedQR("y ~ x", d, "id", n_groups=2, starts=2).fit(),
    "jackknife": lambda d: pq.PanelLS("y ~ x", d, "id", "t").fit().jackknife(),
}


@pytest.mark.parametrize("make", FITS.values(), ids=FITS)
def test_a_pickled_result_can_still_predict_and_resample(panel, make):
    fit = make(panel)
    copy = pickle.loads(cloudpickle.dumps(fit))
    assert repr(copy) == repr(fit)
    pd.testing.assert_frame_equal(copy.predict(panel.head(3)), fit.predict(panel.head(3)))
    pd.testing.assert_frame_equal(copy.bootstrap(3).draws, fit.bootstrap(3).draws)


def test_a_result_without_a_lambda_needs_only_pickle(fit):
    assert repr(pickle.loads(pickle.dumps(fit))) == repr(fit)


def test_a_pooled_fit_has_no_effects(engel):
    with pytest.raises(pq.DataError, match="no individual effects"):
        _ = pq.QuantReg("foodexp ~ income", engel).fit().effects


@pytest.mark.parametrize("hypothesis", ["x = v = 0", "x == 0, v == 0", "0 = x = v", "x, v"])
def test_a_chain_of_equalities_tests_every_link(panel, hypothesis):
    full, short = (pq.PooledLS(f, panel).fit() for f in ("y ~ x + v + z", "y ~ z"))
    df = (2, len(panel) - 4)
    expected = (short.objective / full.objective - 1) * df[1] / df[0]
    test = full.asymptotic("iid").wald_test(hypothesis)
    assert (test.statistic, test.df) == (pytest.approx(expected), df)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.wald_test(["x = 0", "v = 0"]), "commas between equations"),
        (lambda fit: fit.wald_test("x > 0"), r"Cannot read 'x > 0'.*only \+ -"),
        (lambda fit: fit.test_equal_slopes(1), "no coefficient 1"),
        (lambda fit: fit.nlcom(sum, across_quantiles="no"), "True or False"),
        (lambda fit: pq.table(fit, stars="no"), "True or False"),
        (lambda fit: pq.Table.from_frame(fit.withheld), "reset_index"),
        (lambda fit: fit.conf_int("95%"), "such as 0.95"),
        (lambda fit: fit.test_shrinkage_bias("z"), "Fixed effects absorb z"),
    ],
)
def test_a_faulty_request_for_inference_is_explained(fit, call, message):
    with pytest.raises(pq.PqrError, match=message):
        call(fit.bootstrap(5))


def test_renaming_one_frames_axes_leaves_the_next_alone(fit):
    params = fit.params
    params.index.name = params.columns.name = "mine"
    assert (fit.params.index.name, fit.params.columns.name) == ("term", "quantile")


def test_one_frames_labels_share_no_memory_with_the_next(panel):
    first, second = (pq.QuantReg("y ~ x", panel, quantiles=[0.25, 0.5]).fit().params for _ in "12")
    assert not np.shares_memory(first.columns.to_numpy(), second.columns.to_numpy())


def test_solver_stats_describe_the_solve_and_a_closed_form_has_none(panel):
    fit = pq.PanelQR("y ~ x", panel, "id").fit(pq.L1(0.5), solver="clarabel")
    stats = fit.solver_stats
    assert (stats.solver, stats.route, stats.certified) == ("clarabel", ("clarabel",), True)
    assert stats.iterations > 0 and stats.seconds > 0 and stats.gap < 1e-7
    assert fit.bootstrap(2).solver_stats == stats
    assert pq.LocationScale("y ~ x", panel, "id").fit().solver_stats is None


@pytest.mark.parametrize(("unit", "level"), [(1, 0), (1e-9, 0), (1e9, 0), (1, 1e6)])
@pytest.mark.parametrize("formula", ["y ~ x + v | id", "y ~ x + v | id + t"])
def test_a_singletons_rounding_error_is_not_a_crossing(panel, formula, unit, level):
    singletons = panel.assign(id=-1 - np.arange(len(panel)))
    data = pd.concat([panel, singletons], ignore_index=True)
    data["y"] = unit * data.y + level
    fit = pq.LocationScale(formula, data, quantiles=[0.9, 0.1, 0.5]).fit()
    scales = fit.scale.fitted_values["mean"][: len(panel)]  # a singleton's is zero
    assert fit.crossing_share * fit.nobs == pytest.approx((scales < 0).sum())


def test_an_estimator_without_a_solver_counts_rounding_error_as_zero(panel):
    class Rounded(pq.Estimator):
        def estimate(self, panel):
            effects = np.full(panel.n_entities, 0.1 + 0.2 - 0.3)
            effects[:4] = 1
            return pq.Estimate([0.0, 1.0], {"effects": effects})

    assert Rounded("y ~ x", panel, "id").fit().zero_effects == 20


def test_unstacking_keeps_the_order_of_terms_and_quantiles(fit):
    lower = fit.bootstrap(3).conf_int().lower.unstack()
    assert lower.index.equals(fit.params.index)
    assert lower.columns.equals(fit.params.columns)


def test_pseudo_r2_is_the_same_for_a_mean_loss_as_for_a_sum(panel):
    mean = pq.CustomLoss(lambda r, tau: (cp.pos(r) + (tau - 1) * r) / r.size)
    summed, averaged = (
        pq.QuantReg("y ~ x", panel, quantiles=[0.2, 0.7], loss=loss).fit() for loss in (None, mean)
    )
    assert_allclose(averaged.pseudo_r2, summed.pseudo_r2, rtol=1e-5)
