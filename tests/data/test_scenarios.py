"""A marginal effect is a property of the fitted function, however the formula writes it."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pqr_cvx as pq


@pytest.mark.parametrize(
    "terms",
    [
        "t + np.maximum(t - 2, 0)",
        "t + np.minimum(t, 2)",
        "t + abs(t - 2)",
        "bs(t, knots=[2], degree=1)",
    ],
)
def test_rows_at_a_kink_get_the_mean_of_the_two_slopes(panel, terms):
    X = np.column_stack([np.ones(len(panel)), panel.t, np.maximum(panel.t - 2, 0)])
    _, slope, bend = np.linalg.lstsq(X, panel.y)[0]
    effect = pq.PooledLS(f"y ~ {terms}", panel).fit().marginal_effects("t").estimate
    assert_allclose(effect, slope + bend * np.heaviside(panel.t - 2, 0.5).mean(), rtol=1e-5)


@pytest.mark.parametrize("offset", [-1.5, -1, -0.5, 0, 0.5, 1, 1.5])
def test_a_jump_is_left_out_however_near_a_row_it_is(panel, offset):
    threshold = 3 + offset * 1e-5 * panel.t.std(ddof=0)
    fit = pq.PooledLS(f"y ~ t + I(t > {threshold})", panel).fit()
    assert_allclose(fit.marginal_effects("t").estimate, fit.params.loc["t"])


@pytest.mark.parametrize(
    "term", ["np.sqrt(t)", "np.where(t == 0, 0, np.log(t))", "np.sqrt(last - t)"]
)
def test_an_infinite_derivative_is_refused(panel, term):
    fit = pq.PooledLS(f"y ~ {term}", panel, context={"last": panel.t.max()}).fit()
    with pytest.raises(pq.DataError, match=r"infinitely steep.* at t = "):
        fit.marginal_effects("t")
    assert np.isfinite(fit.marginal_effects("t", at={"t": 2}).estimate).all()


def test_a_slope_of_zero_at_the_end_of_the_range_is_finite(panel):
    fit = pq.PooledLS("y ~ np.cos(t)", panel).fit()
    expected = -np.sin(panel.t).mean() * fit.params.iloc[1]
    assert_allclose(fit.marginal_effects("t").estimate, expected, rtol=1e-3)


def test_a_value_that_a_variable_cannot_take_is_named(panel):
    data = panel.assign(kind=pd.Categorical(panel.kind, list("abcz")))
    fit = pq.PooledLS("y ~ x * kind + v", data).fit()
    with pytest.raises(pq.DataError, match="kind must be one of 'a', 'b', 'c', not 'z'"):
        fit.marginal_effects("x", at={"kind": "z"})
    with pytest.raises(pq.DataError, match="v holds numbers or dates, so it cannot be set to '2'"):
        fit.marginal_effects("x", at={"v": "2"})
