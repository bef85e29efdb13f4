"""Canay's estimator against its two steps done by hand, and his published bias."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pqr_cvx as pq


def test_it_is_the_within_regression_and_then_a_pooled_lp(panel, lp):
    root, dummies = np.sqrt(panel[["w"]].to_numpy()), pd.get_dummies(panel.id).to_numpy(float)
    b = np.linalg.lstsq(root * np.c_[panel[["x", "v"]], dummies], root[:, 0] * panel.y)[0]
    effects = b[2:] - np.average(dummies @ b[2:], weights=panel.w)
    objective, params = lp(
        panel.assign(y=panel.y - dummies @ effects), ["x", "v"], [0.3, 0.6], weights="w"
    )
    fit = pq.Canay("y ~ x + v", panel, "id", quantiles=[0.3, 0.6], weights="w").fit()
    assert fit.objective == pytest.approx(objective)
    assert_allclose(fit.params, params, atol=1e-6)
    assert_allclose(fit.effects, effects)
    assert_allclose(fit.predict(panel), fit.fitted_values)


def test_the_bias_at_five_periods_is_the_published_one():
    canay = {"Canay": lambda d: pq.Canay("y ~ x", d, "id", quantiles=0.25).fit()}
    row = pq.simulate.run(pq.simulate.CanayDesign(), canay, reps=200).summary().iloc[0]
    assert row.bias == pytest.approx(0.1494 * 1.3255, abs=3 * row.bias_se)
    assert row.rmse**2 == pytest.approx(0.1473, rel=0.25)


def test_the_bootstrap_repeats_both_steps():
    data = pq.simulate.Design(n=60, T=4).draw(0)
    fit = pq.Canay("y ~ x", data, "id").fit()
    purged = data.assign(y=data.y - fit.effects[data.id].to_numpy())
    second_only = pq.QuantReg("y ~ x", purged, "id").fit()
    assert_allclose(fit.params, second_only.params, atol=1e-6)
    # Here half of x's variance lies between individuals, and the second step alone would use it.
    both, one = (f.bootstrap(150).std_errors.loc["x", 0.5] for f in (fit, second_only))
    assert both > 1.3 * one
    with pytest.raises(pq.InferenceError, match="bootstrap"):
        fit.asymptotic()


def test_a_time_invariant_regressor_is_refused(panel):
    with pytest.raises(pq.DataError, match=r"z does not vary within id.*PanelQR"):
        pq.Canay("y ~ x + z", panel, "id")
