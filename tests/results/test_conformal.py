"""Prediction intervals cover outcomes that the fit has not seen, at their level."""

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import pqr_cvx as pq


@pytest.mark.parametrize(
    ("effects", "time", "unbalanced"),
    [("shared", "t", False), ("by_quantile", "t", True), ("shared", None, False)],
)
def test_intervals_cover_within_three_points_in_a_short_panel(effects, time, unbalanced):
    rng, n = np.random.default_rng(1), 1000
    i, t = np.divmod(np.arange(2 * n * 5), 5)
    x, spread = rng.uniform(0, 2, len(i)), rng.lognormal(0, 0.5, 2 * n)[i]
    y = rng.normal(size=2 * n)[i] + x + spread * (0.5 + x) * rng.exponential(size=len(i))
    data = pd.DataFrame({"id": i, "t": t, "x": x, "y": y})[t >= unbalanced * (i % 4)]
    model = pq.PanelQR(
        "y ~ x",
        data.query("id < @n and t < 4"),
        "id",
        time,
        quantiles=[0.05, 0.95],
        effects=effects,
    )
    rows = data[data.t == 4]
    covered = rows.y.between(*model.fit().prediction_interval(rows).to_numpy().T)
    assert covered.groupby(rows.id < n).mean().tolist() == pytest.approx([0.9, 0.9], abs=0.03)


def test_the_margin_is_the_order_statistic_of_the_held_out_errors(panel):
    place = panel.groupby("id").t
    first, last = panel.t == place.transform("min"), panel.t == place.transform("max")
    errors = (panel.y - panel.id.map(panel[~last].groupby("id").y.mean()))[last].abs()
    rows = panel[["id"]].drop_duplicates()
    centre = rows.id.map(panel[~first].groupby("id").y.mean())
    margin = np.sort(errors)[19]  # the 20th, since 25 × 0.8 is 20
    fit = pq.PanelLS("y ~ 1", panel, "id", "t").fit()
    expected = pd.DataFrame({"lower": centre - margin, "upper": centre + margin})
    assert_frame_equal(fit.prediction_interval(rows, level=0.8), expected)
    with pytest.raises(pq.InferenceError, match=r"Only 24 rows.*0\.960"):
        fit.prediction_interval(rows, level=0.99)


def test_intervals_do_not_depend_on_the_order_of_the_rows(panel):
    rows = panel.head(3).assign(id=[100, -1, 107], x=[0, 0, np.nan])
    first, second = (
        pq.LocationScale("y ~ x", data, "id", quantiles=[0.1, 0.9]).fit().prediction_interval(rows)
        for data in (panel, panel.sample(frac=1, random_state=0))
    )
    assert_frame_equal(first, second)
    assert first.lower.isna().tolist() == [False, False, True]


def test_a_last_period_with_its_own_dummy_is_refused(panel):
    data = panel[panel.t < 3]
    with pytest.raises(pq.InferenceError, match="after the bar"):
        pq.PanelLS("y ~ x + C(t)", data, "id", "t").fit().prediction_interval(data)
