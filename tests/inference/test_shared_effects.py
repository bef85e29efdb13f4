"""The test and the summary's check that individuals differ in level only."""

import numpy as np
import pandas as pd
import pytest

import pqr_cvx as pq

TAUS = [0.1, 0.5, 0.9]
ALARM = "spread follows their mean of"


def treatment(noisier, n=50, T=20, seed=0):
    """A difference in differences with no effect."""
    rng = np.random.default_rng(seed)
    who, t = np.repeat(np.arange(n), T), np.tile(np.arange(T), n)
    treated, post = who % 2, 1 * (t >= T / 2)
    y = rng.normal(size=n)[who] + np.where(treated, noisier, 1) * rng.normal(size=n * T)
    return pd.DataFrame({"id": who, "t": t, "y": y, "D": treated * post, "post": post})


def says(fit):
    return " ".join(str(fit).split())


@pytest.mark.parametrize(
    "fitted",
    [
        lambda data: pq.PanelQR("y ~ D + post", data, "id", quantiles=TAUS).fit(),
        lambda data: pq.PanelQR("y ~ D | id + t", data, time="t", quantiles=TAUS).fit(pq.L1(0.5)),
        lambda data: pq.Canay("y ~ D + post", data, "id", quantiles=0.9).fit(),
        lambda data: pq.GroupedQR("y ~ D + post", data, "id", quantiles=TAUS, n_groups=3).fit(),
    ],
)
def test_noisier_treated_units_are_found_and_named(fitted):
    fit = fitted(treatment(noisier=2))
    assert fit.test_shared_effects().pvalue < 0.001
    assert f"{ALARM} D," in says(fit)
    assert "No spread was found" in says(fitted(treatment(noisier=1)))


def test_each_remedy_removes_the_false_effect_and_the_alarm():
    data = treatment(noisier=2, T=40)
    shared = pq.PanelQR("y ~ D + post", data, "id", quantiles=TAUS).fit()
    assert shared.params.loc["D", 0.9] > 0.8
    for model in (
        pq.PanelQR("y ~ D + post", data, "id", quantiles=TAUS, effects="by_quantile"),
        pq.PanelQR("y ~ D + post", data, "id", quantiles=TAUS, correlated=True),
        pq.LocationScale("y ~ D + post", data, "id", quantiles=TAUS),
    ):
        fit = model.fit()
        assert (fit.params.loc["D"].abs() < 0.45).all()
        assert ALARM not in says(fit)


@pytest.mark.parametrize("time", ["t", None])
def test_a_spread_that_depends_on_x_is_no_alarm_in_a_short_persistent_panel(time):
    design = pq.simulate.Design(n=200, T=5, model="scale", gamma=1.0, serial=0.5, errors="chi2")
    fits = [pq.Canay("y ~ x", design.draw(seed), "id", time).fit() for seed in range(100)]
    assert sum(fit.test_shared_effects().pvalue < 0.05 for fit in fits) <= 10
    assert sum(ALARM in says(fit) for fit in fits) <= 3


def test_a_spread_that_is_unrelated_to_x_fails_the_test_and_biases_no_slope():
    data = treatment(noisier=1, n=100)
    data["y"] *= np.where(data.id % 4 < 2, 2, 1)
    fit = pq.PanelQR("y ~ D + post", data, "id", "t", quantiles=TAUS).fit()
    assert fit.test_shared_effects().pvalue < 1e-4
    assert ALARM not in says(fit)


def test_the_result_ignores_row_order_labels_and_units(panel):
    other = panel.sample(frac=1, random_state=0).assign(
        id=lambda d: "p" + (1000 - d.id).astype(str),
        y=lambda d: 5 + 1e6 * d.y,
        x=lambda d: d.x / 1e5,
    )
    one, two = (
        pq.Canay("y ~ x + v", data, "id", quantiles=[0.31, 0.77], weights="w").fit()
        for data in (panel, other)
    )
    assert two.test_shared_effects().pvalue == pytest.approx(one.test_shared_effects().pvalue, 1e-4)
    assert one.test_shared_effects("x").df[0] == 1


def test_where_it_does_not_apply(panel):
    alone = pq.PanelQR("y ~ x", panel, "id").fit()
    assert "Shared effects" not in says(alone)
    with pytest.raises(pq.InferenceError, match="does not share"):
        alone.test_shared_effects()
    short = pq.PanelQR("y ~ x", panel[panel.t < 2], "id", quantiles=TAUS).fit()
    assert "That was not checked" in says(short)
    with pytest.raises(pq.InferenceError, match="three or more rows"):
        short.test_shared_effects()
