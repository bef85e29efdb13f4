"""The bootstrap by individual."""

import numpy as np
import pytest
from joblib import parallel_config
from numpy.testing import assert_allclose, assert_array_equal

import pqr_cvx as pq


@pytest.fixture
def fit(panel):
    return pq.PanelQR("y ~ x + z", panel, "id", quantiles=[0.3, 0.6]).fit(pq.L1(0.4))


def test_draws_depend_on_the_seed_alone(fit):
    serial = fit.bootstrap(20, seed=5).draws
    assert_array_equal(fit.bootstrap(20, seed=5, n_jobs=2).draws, serial)
    with parallel_config("loky"):
        assert_array_equal(fit.bootstrap(20, seed=5, n_jobs=2).draws, serial)
    assert_array_equal(fit.bootstrap(7, seed=5).draws, serial[:7])
    assert not np.isin(fit.bootstrap(20, seed=6).draws, serial).all(axis=1).any()
    assert not serial.duplicated().any()


def test_the_standard_error_of_a_mean_is_the_textbook_one(panel):
    balanced = panel[panel.t < 3]
    ours = pq.PooledLS("y ~ 1", balanced, "id").fit().bootstrap(1000).std_errors.iloc[0, 0]
    assert ours == pytest.approx(balanced.groupby("id").y.mean().std(ddof=0) / 24**0.5, rel=0.07)


def test_standard_errors_match_the_true_spread_for_a_time_invariant_regressor_too():
    design = pq.simulate.Design(n=100, T=5, serial=0.6, invariant=True)

    def estimate(data):
        return pq.PanelQR("y ~ x + z", data, "id").fit(pq.L1(0.5))

    spread = np.std([estimate(design.draw(k)).params[0.5] for k in range(400)], axis=0)
    claimed = [estimate(design.draw(k)).bootstrap(30, seed=k).std_errors[0.5] for k in range(20)]
    assert_allclose(np.mean(claimed, axis=0)[1:], spread[1:], rtol=0.15)


def test_a_cluster_is_drawn_whole(panel):
    by_cluster = pq.PooledLS("y ~ x", panel, "id").fit().bootstrap(300, cluster="region")
    means = panel.groupby("region").y.mean()
    assert len(by_cluster.draws.round(8).drop_duplicates()) <= 35  # multisets of 4 regions from 4
    draws = pq.PooledLS("y ~ 1", panel, "id").fit().bootstrap(1500, cluster="region").draws
    assert_allclose([draws.min(axis=None), draws.max(axis=None)], [means.min(), means.max()])
    assert "4 clusters of region" in str(by_cluster.summary())


def test_a_cluster_cannot_split_an_individual(fit):
    with pytest.raises(pq.DataError, match="kind varies within individuals"):
        fit.bootstrap(5, cluster="kind")


def needs(panel, most):
    """A model whose constraints cannot hold in a draw with more than ``most`` copies of one man."""

    def constraints(v):
        return [v.coef("x") >= (v.panel.entities == 100).sum() - most, v.coef("x") <= 0.5]

    return pq.PanelQR("y ~ x", panel, "id", constraints=constraints)


def test_failed_draws_are_counted_and_shown(panel):
    with pytest.warns(pq.PqrWarning, match=r"\d+ of 20 bootstrap draws failed"):
        fit = needs(panel, 1).fit().bootstrap(20)
    assert 0 < fit.failed_draws == 20 - len(fit.draws)
    assert f"20 draws ({fit.failed_draws} failed)" in str(fit.summary())


def test_a_rare_regressor_is_omitted_from_the_draws_that_lack_it(panel):
    panel["rare"] = (panel.id == 128) * panel.v
    fit = pq.PanelQR("y ~ x + rare", panel, "id").fit().bootstrap(40)
    lacking = fit.draws["rare"][0.5].isna().sum()
    assert 5 < lacking < 25  # one individual is absent from about 1/e of the draws
    assert fit.draws["x"].notna().all(axis=None)
    assert fit.std_errors.loc["rare", 0.5] == pytest.approx(fit.draws["rare"][0.5].std())
    assert f"rare ({lacking})" in str(fit.summary())


@pytest.mark.parametrize("options", [{"reps": 1}, {"reps": 9.5}, {"seed": -1}, {"seed": None}])
def test_bad_counts_are_refused(fit, options):
    with pytest.raises(pq.DataError, match="whole number"):
        fit.bootstrap(**options)
