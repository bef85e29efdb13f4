"""A term's name, such as ``kind`` or ``C(t)``, stands for all of its dummies."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pqr_cvx as pq

DUMMIES = ["kind[T.b]", "kind[T.c]"]


@pytest.fixture
def fit(panel):
    return pq.QuantReg("y ~ x * kind + C(t)", panel, quantiles=[0.3, 0.6]).fit().asymptotic("iid")


def test_testing_a_term_is_the_classical_f_test_of_dropping_it(panel):
    full, short = (pq.PooledLS(f, panel).fit() for f in ("y ~ x + kind + C(t)", "y ~ x"))
    df = (8, len(panel) - 10)
    expected = (short.objective / full.objective - 1) * df[1] / df[0]
    test = full.asymptotic("iid").wald_test("kind = 0, C(t) = 0")
    assert (test.statistic, test.df) == (pytest.approx(expected), df)


def test_a_term_is_compared_across_quantiles_dummy_by_dummy(fit):
    spelt = fit.test_equal_slopes(DUMMIES)
    for test in (fit.test_equal_slopes("kind"), fit.wald_test("kind[0.3] = kind[0.6]")):
        assert (test.statistic, test.df) == (pytest.approx(spelt.statistic), spelt.df)


def test_an_interaction_is_a_term_of_its_own(fit):
    spelt = fit.wald_test("x:kind[T.b] = 0, x:kind[T.c] = 0")
    assert fit.wald_test("x:kind = 0").statistic == pytest.approx(spelt.statistic)


@pytest.mark.parametrize(
    ("hypothesis", "message"),
    [
        ("kind = C(t)", "different numbers of coefficients"),
        ("kind[T.d] = 0", r"no coefficient 'kind\[T.d\]'"),
        ("C(year) = 0", r"no coefficient 'C\(year\)'"),
    ],
)
def test_a_faulty_hypothesis_is_named_in_full(fit, hypothesis, message):
    with pytest.raises(pq.DataError, match=message):
        fit.wald_test(hypothesis)


def test_a_table_shows_and_relabels_every_dummy(fit):
    assert pq.table(fit, "kind").to_text() == pq.table(fit, DUMMIES).to_text()
    spelt = pq.table(fit, {"kind[T.b]": "Kind: b", "kind[T.c]": "Kind: c"})
    assert pq.table(fit, {"kind": "Kind"}).to_text() == spelt.to_text()


def test_a_plot_draws_each_dummy_and_a_path_asks_which(fit):
    assert [ax.get_title() for ax in fit.plot("kind").axes] == ["kind = b", "kind = c"]
    with pytest.raises(pq.DataError, match=r"Name one of 'kind\[T.b\]' and 'kind\[T.c\]'"):
        pq.Sweep((fit,)).coef("kind")


def test_correlated_effects_average_the_dummies_that_vary(panel):
    panel.loc[panel.region == "E", "kind"] = "never changes"
    model = pq.PanelQR("y ~ x + kind", panel, "id", correlated="kind")
    assert model.panel.terms[5:] == ("mean(kind[T.b])", "mean(kind[T.c])")
    shares = pd.get_dummies(panel.kind)[["b", "c"]].groupby(panel.id).mean()
    assert_allclose(model.panel.means(model.panel.X[:, 5:]), shares)


def test_a_penalty_weighs_a_term_unless_a_dummy_has_its_own_weight(panel):
    model = pq.PooledLS("y ~ x + kind", panel)
    fit = model.fit(pq.L2(on="slopes", weights={"kind[T.c]": 9, "kind": 4, "x": 0}))
    X = np.c_[np.ones(len(panel)), panel.x, panel.kind == "b", panel.kind == "c"]
    ridge = np.linalg.solve(X.T @ X + np.diag([0, 0, 4, 9]), X.T @ panel.y)
    assert_allclose(fit.params["mean"], ridge, atol=1e-6)


def test_a_table_of_an_unfitted_model_says_to_fit_it(panel):
    with pytest.raises(pq.DataError, match=r"model\.fit\(\)"):
        pq.table(pq.PanelQR("y ~ x", panel, "id"))
