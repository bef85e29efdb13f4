"""Singletons leave the slopes alone, and still get the effects that fit them best."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pqr_cvx as pq

TAILS = [0.1, 0.5, 0.9]


@pytest.mark.parametrize("kind", [pq.PanelQR, pq.Canay])
def test_singletons_leave_the_slopes_alone_and_get_an_effect(kind):
    rng = np.random.default_rng(1)
    i = np.r_[np.repeat(np.arange(400), 20), 400 + np.arange(4000)]
    x = rng.uniform(0, 2, len(i))
    y = rng.normal(size=4400)[i] + x + (1 + x) * rng.normal(size=len(i))
    data = pd.DataFrame({"id": i, "x": x, "y": y, "w": rng.uniform(0.9, 1.1, len(i))})
    everyone, repeated = (
        kind("y ~ x", d, "id", quantiles=TAILS, weights="w").fit() for d in (data, data[i < 400])
    )
    assert_allclose(everyone.params, repeated.params, atol=1e-4)
    assert_allclose(everyone.params.loc["x"], [-0.28, 1, 2.28], atol=0.2)
    assert_allclose(everyone.resids[0.5][i >= 400], 0, atol=1e-9)
    assert dict(everyone.summary().facts)["Singletons"].startswith("4,000 individuals")


def test_singletons_in_any_shared_block_are_left_out(panel):
    data = panel.assign(firm=np.where(panel.index % 9, panel.index % 4, 10 + panel.index))
    options = {"quantiles": [0.2, 0.7], "weights": "w", "effects": {"firm": "shared"}}
    everyone, repeated = (
        pq.PanelQR("y ~ x | firm", d, "id", **options).fit() for d in (data, data[data.firm < 10])
    )
    assert_allclose(everyone.params.loc["x"], repeated.params.loc["x"], atol=1e-5)


def workers_and_firms(ids=(), firms=()):
    """Forty workers who move among six firms, and then these further rows, which share one x."""
    rng, extra = np.random.default_rng(0), len(ids)
    firm, (x, y) = rng.integers(6, size=280), rng.normal(size=(2, 280))
    return pd.DataFrame(
        {
            "id": [*np.arange(280) // 7, *ids],
            "firm": [*firm, *firms],
            "x": [*x, *[1.5] * extra],
            "y": [*y, *range(extra)],
            "w": rng.uniform(0.5, 2, 280 + extra),
        }
    )


@pytest.mark.parametrize("kind", [pq.PanelQR, pq.Canay])
@pytest.mark.parametrize("ids", [[99], [98, 99]])
def test_singleton_workers_at_a_firm_with_no_others_are_fitted_exactly(kind, ids):
    data = workers_and_firms(ids, [77] * len(ids))
    fit = kind("y ~ x | id + firm", data, quantiles=TAILS).fit()
    assert_allclose(fit.resids[280:], 0, atol=1e-9)


def test_a_row_that_its_firm_fits_exactly_can_make_its_worker_a_singleton():
    everyone, core = (
        pq.PanelQR("y ~ x | id + firm", data, quantiles=TAILS, weights="w").fit()
        for data in (workers_and_firms([99, 99], [0, 77]), workers_and_firms())
    )
    assert everyone.objective == pytest.approx(core.objective)
    assert_allclose(everyone.params.loc["x"], core.params.loc["x"], atol=1e-6)
    assert_allclose(everyone.resids.iloc[-1], 0, atol=1e-9)
    assert everyone.resids.iloc[-2, 1] == pytest.approx(0, abs=1e-9)
