"""Quantiles via moments against its steps done with dummies, and another program's values."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pqr_cvx as pq
from pqr_cvx.experiments.moments.designs import DynamicDesign

WAGES = "lwage ~ union + married + exper + expersq"
TAUS = [0.21, 0.83]


def by_hand(data, effects, taus):
    """b and g for x and v, q, and the fitted quantiles."""
    dummies = [pd.get_dummies(data[name]) for name in effects]
    X = np.column_stack([data[["x", "v"]], np.ones(len(data)), *dummies]).astype(float)
    root = np.sqrt(data.w.to_numpy())
    b = np.linalg.lstsq(X * root[:, None], data.y * root)[0]
    r = data.y.to_numpy() - X @ b
    g = np.linalg.lstsq(X * root[:, None], np.abs(r) * root)[0]
    q = np.quantile(r / (X @ g), taus, weights=data.w, method="inverted_cdf")
    return b[:2], g[:2], q, (X @ b)[:, None] + np.outer(X @ g, q)


@pytest.mark.parametrize("effects", [[], ["id"], ["id", "t"], ["id", "t", "kind"]])
def test_it_is_two_regressions_with_dummies(panel, effects):
    formula = " | ".join(["y ~ x + v", " + ".join(effects)]).rstrip(" |")
    fit = pq.LocationScale(formula, panel, quantiles=TAUS, weights="w").fit()
    b, g, q, fitted = by_hand(panel, effects, TAUS)
    assert_allclose(fit.location.params["mean"][1:], b)
    assert_allclose(fit.scale.params["mean"][1:], g)
    assert_allclose(fit.error_quantiles, q)
    assert_allclose(fit.params[1:], b[:, None] + np.outer(g, q))
    assert_allclose(fit.predict(panel), fitted)
    assert fit.negative_scales == (fitted[:, 1] < fitted[:, 0]).sum()


def test_the_union_premium_and_its_clustered_errors(wages):
    fit = pq.LocationScale(WAGES, wages, "nr", quantiles=[0.25, 0.5, 0.75]).fit().asymptotic()
    assert_allclose(fit.params.loc["union"], [0.078415, 0.082364, 0.085771], atol=5e-6)
    assert_allclose(fit.std_errors.loc["union"], [0.028189, 0.022535, 0.021684], atol=5e-6)


def test_the_formula_agrees_with_the_bootstrap_jointly_and_by_part(wages):
    wages = wages.assign(w=1 + wages.nr % 3)
    fit = pq.LocationScale("lwage ~ union | nr + year", wages, quantiles=TAUS, weights="w").fit()
    for part in (fit, fit.location, fit.scale):
        formula, draws = part.asymptotic(), part.bootstrap(200, n_jobs=1)
        assert_allclose(formula.std_errors, draws.std_errors, rtol=0.15)
        joint, drawn = (each.cov_params().loc["union", "union"] for each in (formula, draws))
        assert_allclose(joint, drawn, rtol=0.3)


def test_individuals_seen_once_change_nothing(panel):
    once = panel.assign(id=-1 - np.arange(len(panel)), y=panel.y * 7)
    fits = [
        pq.LocationScale("y ~ x + v | id + kind", data, quantiles=TAUS).fit().asymptotic()
        for data in (panel, pd.concat([panel, once]))
    ]
    assert_allclose(fits[1].params[1:], fits[0].params[1:])
    assert_allclose(fits[1].std_errors[1:], fits[0].std_errors[1:])
    assert "Singletons" in str(fits[1])


def test_a_weight_is_a_count_of_rows_and_estimates_follow_the_units(panel):
    counts = 1 + np.arange(len(panel)) % 3
    weighted = panel.assign(w=counts / 10, y=1e6 + panel.y * 1e-2, x=panel.x * 1e7)
    one = pq.LocationScale("y ~ x + v", weighted, "id", quantiles=0.25, weights="w").fit()
    repeated = panel.loc[panel.index.repeat(counts)]
    other = pq.LocationScale("y ~ x + v", repeated, "id", quantiles=0.25).fit()
    assert_allclose(one.params[0.25][1:] * [1e9, 1e2], other.params[0.25][1:], rtol=1e-5)


def test_nearly_collinear_columns_give_the_fit_of_their_span(wages):
    raw, centred = (
        pq.LocationScale(f"lwage ~ union + {t} + I({t}**2) + I({t}**3)", wages, "nr").fit()
        for t in ("year", "I(year - 1983)")
    )
    assert_allclose(raw.params.loc["union"], centred.params.loc["union"], rtol=1e-4)


def test_the_jackknife_corrects_g_and_q_and_leaves_b(wages):
    data = wages.assign(y=wages.lwage, x=wages.union, v=wages.hours / 1000, w=1.0)
    data = data.assign(v=data.v + np.random.default_rng(0).normal(size=len(data)) / 10)
    b, g, q, _ = by_hand(data := data[data.nr < 2000], ["nr"], TAUS)
    halves = [by_hand(half, ["nr"], TAUS) for _, half in data.groupby(data.year > 1983)]
    g = 2 * g - (halves[0][1] + halves[1][1]) / 2
    q = 2 * q - (halves[0][2] + halves[1][2]) / 2
    fit = pq.LocationScale("y ~ x + v", data, "nr", "year", quantiles=TAUS).fit().jackknife()
    assert_allclose(fit.params[1:], b[:, None] + np.outer(g, q))
    assert_allclose(fit.scale.params["mean"][1:], g)
    assert_allclose(fit.location.params["mean"][1:], b)
    assert_allclose(fit.error_quantiles, q)
    assert "Use .jackknife()" not in str(fit)


def test_with_a_lagged_outcome_the_jackknife_corrects_b_too():
    data = DynamicDesign(n=1000, T=9).draw(0)
    fit = pq.LocationScale("y ~ lag(y) + x", data, "id", "t").fit()
    assert fit.params.loc["lag(y)", 0.5] < 0.44
    assert fit.jackknife().params.loc["lag(y)", 0.5] == pytest.approx(0.5, abs=0.03)
    assert "Use .jackknife()" not in " ".join(fit.jackknife().summary().notes)


def test_an_exact_fit_has_the_same_slopes_at_every_quantile(panel):
    fit = pq.LocationScale("y ~ x", panel.assign(y=panel.z + 2 * panel.x), "id", quantiles=TAUS)
    assert_allclose(fit.fit().params.loc["x"], 2)


def test_what_it_cannot_fit_is_refused(panel):
    with pytest.raises(pq.DataError, match="No id has over two rows"):
        pq.LocationScale("y ~ x", panel[panel.t < 2], "id")
    with pytest.raises(pq.DataError, match="z does not vary within id"):
        pq.LocationScale("y ~ x + z", panel, "id").fit()
    with pytest.raises(pq.DataError, match="effects must be one of"):
        pq.LocationScale("y ~ x", panel, "id", effects="shared")


@pytest.mark.parametrize("hypothesis", ["union = 0", "union = married = 0", None])
def test_inner_quantiles_add_nothing_to_a_joint_test(wages, hypothesis):
    def tested(taus):
        fit = pq.LocationScale(WAGES, wages, "nr", quantiles=taus).fit().asymptotic()
        return fit.wald_test(hypothesis) if hypothesis else fit.test_equal_slopes()

    two, five = tested([0.1, 0.9]), tested([0.5, 0.9, 0.25, 0.1, 0.75])
    assert five.df == pytest.approx(two.df)
    assert five.statistic == pytest.approx(two.statistic)


def test_equal_slopes_is_a_test_of_the_scale(wages):
    fit = pq.LocationScale(WAGES, wages, "nr", quantiles=[0.25, 0.5, 0.75]).fit()
    across = fit.asymptotic().test_equal_slopes("married")
    scale = fit.scale.asymptotic().wald_test("married = 0")
    assert across.df[0] == 1
    assert across.statistic == pytest.approx(scale.statistic, rel=0.05)


@pytest.mark.parametrize(
    "with_errors",
    [
        lambda fit: fit,
        lambda fit: fit.asymptotic(cluster="region"),
        lambda fit: fit.asymptotic().bootstrap(5, seed=3, conventional=True),
    ],
)
def test_one_call_tables_the_parts_with_the_fits_own_kind_of_errors(panel, with_errors):
    fit = pq.LocationScale("y ~ x + v", panel, "id", quantiles=[0.25, 0.5, 0.75]).fit()
    table = with_errors(fit).table("x", quantiles=[0.25, 0.75])
    parts = [with_errors(part) for part in (fit.location, fit.scale, fit)]
    assert table.header == [["", "Location", "Scale", "τ = 0.25", "τ = 0.75"]]
    assert table.body == pq.table(parts, "x", quantiles=[0.25, 0.75]).body


def test_the_scale_of_a_jackknifed_fit_is_corrected_once_in_every_draw(wages):
    model = pq.LocationScale("lwage ~ union", wages, "nr", "year", quantiles=[0.25, 0.75])
    corrected, by_itself = model.fit().jackknife().scale, model.fit().scale.jackknife()
    assert_allclose(corrected.params, by_itself.params)
    assert_allclose(corrected.bootstrap(3).draws, by_itself.bootstrap(3).draws)
    assert corrected.bootstrap(3).reference is None
