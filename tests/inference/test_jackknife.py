"""The split-panel jackknife."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pqr_cvx as pq


@pytest.fixture
def data():
    frame = pq.simulate.Design(n=20, T=6, model="scale", gamma=0.5).draw(0)
    return frame.assign(w=1 + frame.x / 10).sample(frac=1, random_state=0)


def model(data, time="t", formula="y ~ x"):
    return pq.PanelQR(formula, data, "id", time, quantiles=[0.25, 0.75], weights="w")


def test_it_is_twice_the_fit_less_the_mean_of_the_halves(data, lp):
    whole, early, late = (
        lp(part, ["x"], [0.25, 0.75], lam=0, weights="w")[1][1]
        for part in (data, data[data.t < 3], data[data.t >= 3])
    )
    corrected = model(data).fit().jackknife()
    assert_allclose(corrected.params.loc["x"], 2 * whole - (early + late) / 2, atol=1e-5)
    assert not np.allclose(corrected.bootstrap(4).draws, model(data).fit().bootstrap(4).draws)


def test_it_reduces_the_bias_at_the_outer_quartiles():
    design = pq.simulate.Design(n=6000, T=4, model="scale", gamma=0.5)
    fit = model(design.draw(0).assign(w=1)).fit()
    truth = [design.truth(tau)["x"] for tau in (0.25, 0.75)]
    before, after = (np.abs(f.params.loc["x"] - truth).sum() for f in (fit, fit.jackknife()))
    assert after < before / 2


MONTHS = ["Aug", "Sep", "Oct", "Nov", "Dec", "Jan"]
ORDERED = {
    "digits": lambda t: (t + 8).astype(str),
    "dates": lambda t: pd.to_datetime(40 * t, unit="D"),
    "ISO text": lambda t: pd.to_datetime(40 * t, unit="D").astype(str),
    "categories": lambda t: pd.Categorical.from_codes(t, MONTHS, ordered=True),
}


@pytest.mark.parametrize("held", ORDERED.values(), ids=ORDERED)
def test_the_halves_follow_time_however_it_is_held(data, held):
    other = model(data.assign(t=held(data.t))).fit().jackknife()
    assert_allclose(other.params, model(data).fit().jackknife().params)


@pytest.mark.parametrize("label", [MONTHS.__getitem__, lambda t: f"{t + 7}/1/2020", None])
def test_periods_in_no_known_order_are_refused(data, label):
    fit = (model(data.assign(t=data.t.map(label))) if label else model(data, time=None)).fit()
    with pytest.raises(pq.InferenceError, match="known order"):
        fit.jackknife()


def test_a_term_that_one_half_lacks_is_nan(data):
    params = model(data, formula="y ~ x + I(t == 5)").fit().jackknife().params
    assert params.loc["I(t == 5)"].isna().all()
    assert params.loc["x"].notna().all()


def test_a_penalized_fit_is_refused(data):
    with pytest.raises(pq.InferenceError, match="unpenalized"):
        model(data).fit(pq.L1()).jackknife()


@pytest.mark.parametrize("effects", ["shared", "by_quantile"])
def test_the_effects_follow_the_corrected_slopes(wages, effects):
    few = wages[wages.nr < 1000]
    model = pq.PanelQR(
        "lwage ~ lag(lwage)", few, "nr", "year", quantiles=[0.3, 0.6], effects=effects
    )
    before, after = (
        fit.fitted_values.mean(axis=1).groupby(few.nr).mean()
        for fit in (model.fit(), model.fit().jackknife())
    )
    assert (after - before).abs().max() < 1e-9


def test_individuals_too_short_to_split_are_left_out_and_counted(data):
    short = pq.simulate.Design(n=40, T=2).draw(1).assign(w=1.0, id=lambda d: d.id + 100)
    short = short[(short.t == 0) | (short.id < 105)]
    fit = model(pd.concat([data, short])).fit().jackknife()
    assert_allclose(fit.params.loc["x"], model(data).fit().jackknife().params.loc["x"], atol=1e-6)
    assert "40 of the individuals" in str(fit.summary())
    assert len(fit.effects) == 60


def test_a_panel_that_is_mostly_too_short_to_split_is_refused():
    data = pq.simulate.Design(n=301, T=4).draw(0).assign(w=1.0).query("t < 2 or id == 0")
    with pytest.raises(pq.InferenceError, match="300 individuals with two or three periods"):
        model(data).fit().jackknife()


def test_an_estimator_can_correct_its_own_parts(data):
    class Logged(pq.PanelLS):
        def jackknifed(self, whole, halves, extrapolate):
            logs = (np.log(np.abs(e.params)) for e in (whole, *halves))
            return pq.Estimate(np.exp(extrapolate(*logs)))

    whole, early, late = (
        pq.PanelLS("y ~ x", part, "id").fit().params.abs()
        for part in (data, data[data.t < 3], data[data.t >= 3])
    )
    corrected = Logged("y ~ x", data, "id", "t").fit().jackknife().params
    assert_allclose(corrected, whole**2 / np.sqrt(early * late), rtol=1e-5)


def test_the_summary_says_why_a_term_is_lost():
    data = pq.simulate.Design(n=10, T=6).draw(0).eval("late = t > 3")
    fit = pq.PanelQR("y ~ x + late", data, "id", "t").fit().jackknife()
    assert "Not identified in one half of the panel" in str(fit)
