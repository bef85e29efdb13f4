"""The bootstrap by individual."""

import numpy as np
import pytest
from joblib import parallel_config
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array

import pqr_cvx as pq
from pqr_cvx.inference.bootstrap import Bootstrap, Plan, Statistic
from pqr_cvx.inference.wald import wald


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


# Release 0.1's objective, and its first three draws of x's first slope with seed 3.
RELEASE_0_1 = {
    "fixed": (pq.PanelQR, "x + v", (), None, 45.213503, [0.573142, 0.89602, 0.774369]),
    "lasso": (pq.PanelQR, "x + z", (pq.L1(0.4),), None, 58.166798, [0.339843, 0.469555, 0.715996]),
    "ridge": (
        pq.PanelQR,
        "x + z",
        (pq.L2(0.4),),
        "region",
        57.791011,
        [0.629212, 0.426181, 0.507654],
    ),
    "fused": (pq.PanelQR, "x + z", (pq.Fused(),), None, 62.482369, [0.339843, 0.469555, 0.715996]),
    "canay": (pq.Canay, "x", (), None, 54.691222, [0.658449, 0.787546, 0.726308]),
}


@pytest.mark.parametrize("name", RELEASE_0_1)
def test_a_seed_gives_the_draws_that_it_always_has(panel, name):
    model, terms, penalty, cluster, objective, draws = RELEASE_0_1[name]
    shuffled = panel.sample(frac=1, random_state=0)
    fit = model(f"y ~ {terms}", shuffled, "id", "t", quantiles=[0.3, 0.6], weights="w").fit(
        *penalty
    )
    assert fit.objective == pytest.approx(objective, abs=1e-5)
    assert_allclose(fit.bootstrap(3, seed=3, cluster=cluster).draws["x", 0.3], draws, atol=1e-5)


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


def test_a_term_that_some_draws_lack_says_so_and_weights_lose_none(panel):
    panel["rare"] = panel.id.isin([128, 163]) * (panel.t % 2)
    fit = pq.PanelQR("y ~ x + rare", panel, "id", weights="w").fit().bootstrap(60)
    kept = fit.draws["rare"][0.5].count()
    assert 44 < kept < 59  # two individuals are both absent from about 1/e² of the draws
    assert fit.draws[["Intercept", "x"]].notna().all(axis=None)
    assert fit.std_errors.loc["rare", 0.5] == pytest.approx(fit.draws["rare"][0.5].std())
    for shown in (fit.summary(), pq.table(fit)):
        assert f"rare ({kept} of 60)" in " ".join(str(shown).split())
    assert fit.bootstrap(20, scheme="weights").draws.notna().all(axis=None)


def test_any_statistic_can_be_bootstrapped_and_tested(panel):
    fit = pq.PooledLS("y ~ 1", panel, "id").fit()
    mean = Statistic(lambda p: p.y.mean(keepdims=True), np.array([panel.y.mean()]), by_term=False)
    drawn = Bootstrap(fit.method, fit.panel, Plan(30), weighted=False).run(
        fit.method, fit.estimate, mean
    )
    expected = fit.bootstrap(30).wald_test("Intercept = 1")
    assert wald("mean", drawn, csr_array([[1.0]]), 1.0).pvalue == pytest.approx(
        expected.pvalue, rel=1e-5
    )


@pytest.mark.parametrize("options", [{"reps": 1}, {"reps": 9.5}, {"seed": -1}, {"seed": None}])
def test_bad_counts_are_refused(fit, options):
    with pytest.raises(pq.DataError, match="whole number"):
        fit.bootstrap(**options)
