"""Normalising keeps the fit, and makes the reported values independent of the solver."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import pqr_cvx as pq


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 10**6))
def test_normalising_keeps_the_fit_and_drops_what_a_dense_rank_would(seed):
    rng, (i, t) = np.random.default_rng(seed), np.divmod(np.arange(90), 6)
    firm = rng.integers(3, size=90) + 3 * (i % 2)
    x, y = rng.normal(size=(2, 90))
    data = pd.DataFrame({"id": i, "t": t, "firm": firm, "x": x, "y": y + x, "z": np.sin(i)})
    data = data.assign(age=t + i % 4, size=1e6 * np.cos(firm), mix=2000 + x - t, one=7.0)
    terms = ["x", *rng.permutation(["z", "age", "size", "mix", "one"])[: rng.integers(1, 6)]]
    bars = rng.permutation(["t", "firm"])[: rng.integers(1, 3)].tolist()
    effects = {name: rng.choice(["shared", "by_quantile"]) for name in ["id", *bars]}
    formula = f"y ~ {' + '.join(terms)} | {' + '.join(bars)}"
    options = {"quantiles": [0.3, 0.6], "effects": effects, "drop_absorbed": True}
    fit = pq.PanelQR(formula, data, "id", **options).fit()
    assert fit.loss.value(fit.resids.to_numpy(), np.ones(90)) == pytest.approx(fit.objective, 1e-6)
    assert fit.params.notna().to_numpy().all()
    assert_allclose(fit.predict(data), fit.fitted_values, atol=1e-6)

    own = [pd.get_dummies(data[name]) for name, how in effects.items() if how != "shared"]
    dummies = np.hstack([np.ones((90, 1)), *own])
    scaled = data[terms] / data[terms].abs().max()
    gained = np.linalg.matrix_rank(np.c_[dummies, scaled]) - np.linalg.matrix_rank(dummies)
    assert len(fit.params) - 1 == gained


@pytest.mark.parametrize("solver", ["auto", "clarabel"])
@pytest.mark.parametrize("x", ["union", "I(1 - union)"])
def test_the_mean_slope_is_that_of_the_individuals_whose_x_varies(wages, x, solver):
    data = wages[wages.nr < 1000]
    means = data.pivot_table("lwage", "nr", "union")
    premium = (means[1] - means[0]).mean()  # NaN for a man who never changes
    fit = pq.PanelLS(f"lwage ~ {x} | nr[{x}]", data, "nr").fit(solver=solver)
    assert fit.params.iloc[1, 0] == pytest.approx(premium if x == "union" else -premium)


def test_free_slopes_do_not_depend_on_the_solver(panel):
    data = panel.assign(x=panel.x.where(panel.id > 130, 1.0))
    model = pq.PanelQR("y ~ x | id[x]", data, "id", quantiles=[0.3, 0.6], weights="w")
    assert_allclose(model.fit().params, model.fit(solver="clarabel").params, atol=1e-6)


@pytest.mark.parametrize("solver", ["structured", "clarabel"])
def test_a_level_that_is_free_at_one_quantile_is_centred_there(panel, solver):
    model = pq.PanelQR("y ~ x", panel, "id", quantiles=[0.2, 0.45, 0.8], effects="by_quantile")
    tails = pq.Custom(lambda a: cp.sum_squares(a[:, [0, 2]]), 0.2)
    effects = model.fit(tails, solver=solver).effects
    assert effects[0.45].median() == pytest.approx(0, abs=1e-9)
    assert_allclose(effects[[0.2, 0.8]].mean(), 0, atol=1e-6)  # as the ridge penalty has them
