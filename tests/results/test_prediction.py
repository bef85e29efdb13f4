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


def test_rearranged_quantiles_rise_with_tau_in_any_order_of_columns(engel):
    fit = pq.QuantReg("foodexp ~ income", engel, quantiles=[0.5, 0.9, 0.1]).fit()
    rows = pd.DataFrame({"income": [-1000.0, 1000.0]})
    crossing, monotone = fit.predict(rows), fit.predict(rows, monotone=True)
    assert crossing.loc[0, 0.1] > crossing.loc[0, 0.9]
    assert_allclose(monotone[[0.1, 0.5, 0.9]], np.sort(crossing, axis=1))


def test_a_missing_cell_is_unseen_unless_a_matrix_penalty_completes_it(panel):
    model = pq.PanelQR("y ~ x | id:t", panel, "id", "t", quantiles=[0.3, 0.6])
    cell = pd.DataFrame({"id": [100], "t": [5], "x": [0.0]})
    shrunken = model.fit(pq.L2(1, on="id:t"))
    with pytest.raises(pq.DataError, match=r"id:t = \(100, 5\) was not in the fitted sample"):
        shrunken.predict(cell)
    assert shrunken.predict(cell, unseen="nan").isna().all(axis=None)

    fit = model.fit(pq.Nuclear(0.3, on="id:t"))
    completed = [fit.matrix("id:t", tau).loc[100, 5] for tau in (0.3, 0.6)]
    assert np.abs(completed).max() > 0.01
    assert_allclose(fit.predict(cell).loc[0], fit.params.iloc[0] + fit.effects[100] + completed)
    assert_allclose(fit.predict(panel), fit.fitted_values)


def test_the_counterfactual_distribution_of_engels_data(engel):
    def quantile_effects(fit):
        actual = engel.loc[fit.resids.index]
        moved = actual.assign(income=0.75 * actual.income + 0.25 * engel.income.mean())
        after, before = (fit.predict(rows).stack() for rows in (moved, actual))
        return after.quantile(taus) - before.quantile(taus)

    taus = [0.1, 0.3, 0.5, 0.7, 0.9]
    fit = pq.QuantReg("foodexp ~ income", engel, quantiles=(np.arange(100) + 0.5) / 100).fit()
    effects = fit.bootstrap(30, statistic=quantile_effects).statistics
    # The same recipe with R's rq, and the errors in the vignette of R's Counterfactual.
    assert_allclose(effects.estimate, [55.88, 39.69, 17.20, -5.44, -77.75], atol=0.01)
    assert_allclose(effects.std_error, [5.25, 4.79, 3.93, 5.31, 14.4], rtol=0.3)
