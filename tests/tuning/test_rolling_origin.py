"""Forecasts from a rolling origin see nothing of later periods."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import pqr_cvx as pq

pytestmark = pytest.mark.filterwarnings("ignore:The choice is at the edge")


@pytest.fixture
def data():
    return (
        pq.simulate.Design(n=7, T=12)
        .draw(seed=0)[["id", "t", "y", "x"]]
        .assign(t=lambda frame: frame.t - frame.t.min())
    )


def forward(models, folds=2):
    return pq.select(models, split="forward", folds=folds)


def test_scores_are_those_of_a_loop_by_hand(data, lp):
    data["w"] = 1 + data.id % 3
    model = pq.QuantReg("lead(y, 3) ~ x", data, "id", "t", quantiles=[0.2, 0.7], weights="w")
    choice = forward({"only": model})

    data["y"], taus, errors = data.groupby("id").y.shift(-3), np.array([0.2, 0.7]), []
    for origin in (7, 8):
        _, b = lp(data[data.t + 3 <= origin], ["x"], taus, weights="w")
        rows = data[data.t == origin]
        errors.append(rows[["y"]].to_numpy() - b[0] - rows[["x"]].to_numpy() * b[1])
    errors, w = np.vstack(errors), np.tile(rows.w, 2)
    loss = np.average(errors * (taus - (errors < 0)), 0, w)
    expected = [loss.mean(), *loss, *np.average(errors <= 0, 0, w)]
    columns = ["criterion", "loss[0.2]", "loss[0.7]", "hit_rate[0.2]", "hit_rate[0.7]"]
    assert_allclose(choice.curve.loc["only", columns], expected, atol=1e-6)


CHOICES = {
    "lead": lambda d: forward({"a": pq.PanelQR("lead(y, 2) ~ y + x", d, "id", "t")}),
    "nested lead": lambda d: forward({"a": pq.Canay("lead(diff(y, 2), 2) ~ x", d, "id", "t")}),
    "means": lambda d: forward(
        {"a": pq.PanelQR("lead(y, 2) ~ x", d, "id", "t", correlated=True).fit(pq.L2(1))}
    ),
    "transforms": lambda d: forward(
        {"a": pq.QuantReg("lead(y, 2) ~ I(center(x) ** 2) + lag(scale(y))", d, "id", "t")}
    ),
    "bandwidth": lambda d: forward(
        {"a": pq.QuantReg("lead(y, 2) ~ x", d, "id", "t", loss=pq.Smoothed())}
    ),
    "grid": lambda d: pq.QuantReg("lead(y, 2) ~ x + y", d, "id", "t").select(
        pq.L1(on="slopes"), split="forward", folds=2
    ),
}


@pytest.mark.parametrize("kind", CHOICES)
def test_later_data_move_only_later_forecasts(data, kind):
    changed = data.copy()
    changed.loc[data.t > 8, ["x", "y"]] *= -3
    before, after = (CHOICES[kind](d).forecasts.drop(columns="outcome") for d in (data, changed))
    assert_frame_equal(before.xs(8, level="t"), after.xs(8, level="t"), check_exact=True)
    assert not np.allclose(before.xs(9, level="t").forecast, after.xs(9, level="t").forecast)


def test_without_a_lead_a_row_is_forecast_from_the_period_before(data):
    forecasts = forward({"a": pq.PanelQR("y ~ lag(y)", data, "id", "t")}, folds=1).forecasts
    earlier = pq.PanelQR("y ~ lag(y)", data[data.t < 11], "id", "t").fit()
    assert_allclose(forecasts.forecast, earlier.predict(data[data.t == 11])[0.5])
    assert_allclose(forecasts.outcome, data.y[data.t == 11])


def test_models_are_scored_on_the_rows_that_all_can_forecast(data):
    first, second = data.id.unique()[:2]
    late, gap = (data.id == first) & (data.t < 10), (data.id == second) & (data.t == 8)
    data = data[~late & ~gap]
    pooled = pq.QuantReg("y ~ lag(x, 2)", data, "id", "t")
    forecasts = forward({"lag": pooled, "effects": pq.PanelQR("y ~ x", data, "id", "t")}).forecasts
    everyone = {(i, t) for i in data.id for t in (10, 11)}
    for _, own in forecasts.groupby("candidate"):
        assert everyone - set(own.index) == {(first, 10), (first, 11), (second, 10)}

    forecasts = forward({"effects": pq.PanelQR("y ~ x", data, "id", "t")}).forecasts
    assert forecasts.loc[first].index.tolist() == [11]


def test_the_form_of_the_data_does_not_matter(data):
    def curve(frame):
        return forward({"a": pq.PanelQR("lead(y) ~ lag(x)", frame, "id", "t")}).curve

    dated = data.assign(t=pd.period_range("2001Q1", periods=12, freq="Q")[data.t])
    shuffled = data.sample(frac=1, random_state=0)
    for other in (dated, shuffled.set_index(["id", "t"]), pl.DataFrame(shuffled.to_dict("list"))):
        assert_frame_equal(curve(other), curve(data))


def test_one_series_is_forecast_over_its_later_half(data):
    series = data[data.id == data.id.min()]
    choice = pq.select({"a": pq.QuantReg("y ~ x", series, time="t")}, split="forward")
    assert choice.forecasts.index.get_level_values("t").tolist() == [6, 7, 8, 9, 10, 11]
    with pytest.raises(pq.InferenceError, match="Hold the choice fixed"):
        choice.bootstrap()


@pytest.mark.parametrize(
    ("formula", "folds", "message"),
    [
        ("y ~ x | t", 2, "effect or dummy of a period"),
        ("y ~ x + C(t)", 2, "effect or dummy of a period"),
        ("y ~ lead(x)", 2, "lead as a regressor"),
        ("scale(y) ~ x", 2, "changes as later rows are added"),
        ("y ~ I(t > 9)", 2, "t = 10, one of the last folds=2 periods, cannot be forecast"),
        ("lead(y, 4) ~ x", 5, "at most 4"),
        ("lead(y, 6) ~ x", None, "No period has an earlier outcome"),
    ],
)
def test_what_cannot_be_forecast_is_refused(data, formula, folds, message):
    with pytest.raises(pq.DataError, match=message):
        forward({"a": pq.PanelQR(formula, data, "id", "t")}, folds)


def test_forecasts_need_periods_and_one_horizon(data):
    with pytest.raises(pq.DataError, match="known order"):
        pq.PanelQR("y ~ x", data, "id").select(pq.L1(), split="forward")
    data["ahead"] = data.groupby("id").y.shift(-2)
    with pytest.raises(pq.DataError, match="same lead"):
        forward({f: pq.PanelQR(f, data, "id", "t") for f in ("ahead ~ x", "lead(y, 2) ~ x")})
