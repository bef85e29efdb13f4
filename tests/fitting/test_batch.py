"""Draws and paths that are fitted together equal those that are fitted one at a time."""

from itertools import pairwise

import cvxpy as cp
import numpy as np
import pytest

import pqr_cvx as pq
from pqr_cvx.estimators import koenker
from pqr_cvx.solvers.structured import batch

TAUS = [0.23, 0.61]
QUIET = {"progress": False}


class OneAtATime(pq.PanelQR):
    """A subclass may change the steps of a fit, so its fits are never batched."""

    def estimate(self, panel):
        return super().estimate(panel)


@pytest.fixture
def alone(monkeypatch):
    """A list that gains an entry whenever a fit is made alone."""
    fits, solve = [], koenker.solve
    monkeypatch.setattr(koenker, "solve", lambda *given: fits.append(1) or solve(*given))
    return fits


def both(formula, data, **options):
    options = {"quantiles": TAUS} | options
    return (kind(formula, data, "id", "t", **options) for kind in (pq.PanelQR, OneAtATime))


def draws(fit, reps=12, **options):
    return fit.bootstrap(reps, conventional=True, **QUIET, **options).draws


def assert_same(one, other):
    np.testing.assert_allclose(one, other, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("scheme", ["auto", "weights"])
@pytest.mark.parametrize(
    ("formula", "penalty", "options"),
    [
        ("y ~ x + z", pq.L1(0.4, weights="cost"), {"weights": "w"}),
        ("y ~ x + v", pq.L2(0.5) + pq.L1(3, on="slopes"), {}),
        ("y ~ x", pq.Custom(lambda a: cp.sum(cp.huber(a))), {"effects": "by_quantile"}),
        ("y ~ x", pq.L1(0.4), {"loss": pq.CustomLoss(lambda r, tau: cp.huber(r) + tau * r)}),
        ("y ~ x + z", None, {"drop_absorbed": True}),
        ("y ~ x | kind", None, {}),
    ],
)
def test_draws_are_those_fitted_alone(panel, alone, formula, penalty, options, scheme):
    together, apart = (model.fit(penalty) for model in both(formula, panel, **options))
    alone.clear()
    found = draws(together, scheme=scheme)
    assert not alone
    assert_same(found, draws(apart, scheme=scheme))


def test_least_squares_draws_are_those_of_the_closed_form(panel, alone):
    fit = pq.PanelLS("y ~ x + v", panel, "id", weights="w").fit()
    found = draws(fit)
    assert len(alone) == 1
    one_at_a_time = draws(fit, statistic=lambda fit: fit.params.sum())
    np.testing.assert_allclose(found, one_at_a_time, rtol=1e-9)


def test_a_link_takes_the_weights_of_both_its_ends(panel):
    ids = panel.id.unique()
    chain = pq.Fused(3, edges=list(pairwise(ids)))
    together, apart = (model.fit(chain) for model in both("y ~ x", panel))
    assert_same(draws(together), draws(apart))


@pytest.mark.parametrize(
    "change",
    [
        lambda d: d.assign(y=d.y.round(), x=d.x.round()),
        lambda d: d.assign(y=d.y.mask(d.index == 5, 1e9)),
        lambda d: d.assign(x=d.x.mask(d.index == 5, 1e6)),
        lambda d: d.assign(w=d.w * np.where(d.id == 100, 1e5, 1)),
        lambda d: d[(d.t == 0) | (d.id > 130)],
    ],
    ids=["ties", "outlier", "leverage", "heavy weight", "singletons"],
)
def test_awkward_data_give_the_same_slopes(panel, change):
    fits = (model.fit() for model in both("y ~ x + v", change(panel), weights="w"))
    assert_same(*(draws(fit)[["x", "v"]] for fit in fits))


def test_a_draw_without_a_rare_dummy_is_fitted_alone_and_has_no_estimate_of_it(panel, alone):
    data = panel.assign(rare=(panel.id == 107) * (panel.t > 1))
    together, apart = (model.fit(pq.L1(0.4)) for model in both("y ~ x + rare", data))
    alone.clear()
    found = draws(together)
    assert 0 < len(alone) == found["rare"].isna().all(axis=1).sum() < len(found)
    assert_same(found, draws(apart))


@pytest.mark.parametrize("penalty", [None, pq.L1(0.4)])
def test_the_reference_with_means_and_the_jackknife_has_the_same_draws(penalty, alone):
    data = pq.simulate.Design(n=60, T=5, rho=1).draw(1)
    data = data[(data.t < 3) | (data.id > 5)]  # some are too short to split
    together, apart = (model.fit(penalty) for model in both("y ~ x", data))
    found = together.bootstrap(20, **QUIET)
    assert "jackknife" in str(found.summary()) and len(alone) < 20
    assert_same(found.conf_int().loc["x"], apart.bootstrap(20, **QUIET).conf_int().loc["x"])


def test_a_hausman_contrast_has_the_same_draws_and_keeps_them_for_other_terms(panel, alone):
    together, apart = (model.fit(pq.L1(0.4)) for model in both("y ~ x + v", panel))
    for terms in "x", "v":
        alone.clear()
        found, expected = (
            f.test_shrinkage_bias(terms, reps=15, **QUIET) for f in (together, apart)
        )
        assert found.statistic == pytest.approx(expected.statistic, rel=1e-4)
    assert len(alone) == 4  # the two fits of each test, and no draw
    assert together.test_shrinkage_bias("v", reps=15, seed=1, **QUIET).statistic != found.statistic


def test_a_path_reaches_the_optimum_of_a_linear_program(panel, lp, alone):
    lams = [0, 0.1, 0.4, 1, 9]
    model, one_at_a_time = both("y ~ x + v", panel)
    path = model.path(pq.L1(), lams)
    assert len(alone) == 1  # at λ = 0, the effects' level is no longer identified
    for lam, fit, expected in zip(lams, path, one_at_a_time.path(pq.L1(), lams), strict=True):
        assert fit.objective == pytest.approx(lp(panel, ["x", "v"], TAUS, lam=lam)[0], rel=1e-7)
        assert fit.solver_stats.certified and fit.zero_effects == expected.zero_effects
        assert_same(fit.fitted_values, expected.fitted_values)


@pytest.mark.parametrize("error", [1e-4, np.nan])
def test_an_answer_that_fails_the_certificate_is_never_used(panel, alone, monkeypatch, error):
    fit, solve = pq.PanelQR("y ~ x", panel, "id", quantiles=TAUS).fit(pq.L1(0.4)), batch.solve
    expected = draws(fit)

    def spoiled(*given):
        answers = solve(*given)
        answers.z[3, 1] += error
        return answers

    monkeypatch.setattr(batch, "solve", spoiled)
    alone.clear()
    assert_same(draws(fit), expected)
    assert len(alone) == 1


def test_draws_do_not_depend_on_the_number_of_workers(engel):
    fit = pq.QuantReg("foodexp ~ income", engel).fit()
    assert draws(fit, 600, n_jobs=1).equals(draws(fit, 600, n_jobs=2))
