"""A row is predicted if the sample identifies its fit, whatever the regressors' origin."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pqr_cvx as pq


@pytest.mark.parametrize("clock", ["date", "seconds", "month"])
@pytest.mark.parametrize("more", ["", "+ kind"])
def test_trends_in_calendar_units_predict_the_fitted_values(panel, clock, more):
    data = panel.assign(
        date=pd.Timestamp("2031-05-01") + pd.to_timedelta(panel.t, "D"),
        seconds=1.9e9 + 3600 * panel.t,
        month=203101 + panel.t,
    )
    fit = pq.PanelQR(f"y ~ x + {clock} | id + id[{clock}] {more}", data).fit()
    assert fit.fitted_values.notna().all(axis=None)
    assert_allclose(fit.predict(data), fit.fitted_values, atol=1e-6)


@pytest.mark.parametrize("model", [pq.PanelLS, pq.LocationScale])
def test_a_new_individual_is_predicted_alike_with_period_effects_or_dummies(panel, model):
    newcomers = panel.head(4).assign(id=-1)
    effects, dummies = (
        model(formula, panel).fit().predict(newcomers, unseen="zero")
        for formula in ("y ~ x | id + t", "y ~ x + C(t) | id")
    )
    assert effects.notna().all(axis=None)
    assert_allclose(effects, dummies, atol=1e-8)


def test_a_worker_at_a_firm_of_another_connected_set_has_no_prediction(panel):
    data = panel.assign(firm=2 * (panel.id > 180) + panel.t % 2)
    fit = pq.PanelQR("y ~ x | id + firm", data).fit()
    moves = pd.DataFrame({"id": 100, "x": 0.0, "firm": [0, 1, 2, 3]})
    assert np.isnan(fit.predict(moves)[0.5]).tolist() == [False, False, True, True]
