"""Leaving out rows, effects, columns and constraints changes no optimum."""

from dataclasses import replace

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import pqr_cvx as pq
from pqr_cvx.experiments.wages.model import FORMULA
from pqr_cvx.solvers import structured
from pqr_cvx.solvers.certificate import certify
from pqr_cvx.solvers.problem import WarmStart
from pqr_cvx.solvers.structured.working_set import preprocessing

from .problems import INF, clarabel_objective, objective, pooled, random_problem


@pytest.fixture(autouse=True)
def preprocessing_sooner(monkeypatch):
    monkeypatch.setattr(preprocessing, "MIN_COLD_ROWS", preprocessing.MIN_ROWS)


def on_all_rows(problem, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(preprocessing, "solve", lambda *_: None)
        return objective(problem)


@pytest.mark.parametrize("seed", range(20))
def test_preprocessing_changes_no_optimum_whatever_the_warm_start(seed, paths, monkeypatch):
    loss = ["check", "check", "smoothed", "dead zone"][seed % 4]
    problem = random_problem(seed, n=120, T=120, K=2, p=3, loss=loss, further=[4][: seed % 3])
    rng, first = np.random.default_rng(seed), structured.solve(problem)
    assert paths[-1].stack.loss_rows < first.loss_dual[..., problem.weights > 0].size
    good, residuals = WarmStart(first.z, first.loss_dual), problem.residuals(first.z)
    drawn = replace(problem, weights=problem.weights * rng.exponential(size=len(problem.y)))
    expected = on_all_rows(drawn, monkeypatch)
    wild = good._replace(z=rng.normal(size=len(first.z)))
    for warm_start in (
        None,
        good,
        good._replace(loss_dual=None),
        WarmStart(None, None, lambda: residuals),
        wild,
    ):
        assert objective(drawn, warm_start) == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize(("n", "T"), [(1, 60_000), (100, 600), (25_000, 4)])
def test_a_subsample_starts_one_large_fit(n, T, monkeypatch):
    problem = random_problem(
        4, n=max(n, 3), T=T, K=1, p=2, loss="check", penalty="lasso", further=[]
    )
    problem = replace(problem, weights=np.ones(len(problem.y)))
    pilots, solve = [], preprocessing.Preprocessor.solve
    monkeypatch.setattr(
        preprocessing.Preprocessor,
        "solve",
        lambda *given: pilots.append(given[-1]) or solve(*given),
    )
    monkeypatch.setattr(preprocessing, "MAX_SUBSAMPLE_BAND", 0.3)
    assert objective(problem) == pytest.approx(on_all_rows(problem, monkeypatch), rel=1e-9)
    assert pilots[0] is not None


@pytest.mark.parametrize("K", [1, 2])
def test_a_wide_lasso_holds_most_columns_at_exactly_zero(K, paths):
    rng, warm_start = np.random.default_rng(K), None
    X = np.column_stack([np.ones(50), rng.normal(size=(50, 199))])
    y, slopes = X[:, :4].sum(axis=1) + rng.normal(size=50), np.arange(200 * K) % 200 > 0
    for lam in 30, 8, 5:
        problem = pooled(
            X, y, K, sparse.eye_array(200 * K, format="csr")[slopes], (0, -lam, lam, 0)
        )
        answer = structured.solve(problem, warm_start)
        assert certify(problem, answer).objective == pytest.approx(
            clarabel_objective(problem), rel=1e-6
        )
        assert np.mean(answer.z == 0) > 0.6
        warm_start = WarmStart(answer.z, answer.loss_dual)
    assert {path.stack.A.spans.shape[0] for path in paths} == {1}  # the quantiles came apart


def test_few_of_many_constraints_are_ever_used(paths):
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(2500), rng.normal(size=(2500, 2))])
    y = X[:, 1] + np.exp(X[:, 2]) * rng.normal(size=2500)
    problem = pooled(X, y, 2, np.hstack([X, -X]), (0, -INF, 0, 0))
    answer = structured.solve(problem)
    assert certify(problem, answer).objective == pytest.approx(
        clarabel_objective(problem), rel=1e-6
    )
    assert answer.row_dual.min() < -1 and max(len(path.stack.augmented) for path in paths) < 1000


@pytest.mark.parametrize("penalty", ["none", "lasso", "ridge", "slopes"])
@pytest.mark.parametrize("loss", ["check", "dead zone"])
def test_singleton_effects_leave_the_problem_and_return_optimal(penalty, loss, paths, monkeypatch):
    problem = random_problem(7, n=2500, T=4, K=2, p=3, loss=loss, penalty=penalty, further=[])
    monkeypatch.setattr(preprocessing, "ITERATIONS_LEFT", INF)
    found = objective(problem)
    if penalty != "ridge":  # whose own row is always in doubt
        assert paths[-1].system.envelope.leading < paths[0].system.envelope.leading / 2
    assert found == pytest.approx(on_all_rows(problem, monkeypatch), rel=1e-9)


@pytest.mark.parametrize("penalty", [None, pq.L1(0.5)])
def test_the_order_of_individuals_does_not_choose_among_optima(wages, penalty):
    options = {"quantiles": [0.25, 0.5, 0.75], "quantile_weights": [1, 2, 1]}
    formula = "lwage ~ union + exper + married + C(occ2) + C(year > 1983)"
    one, other = (
        pq.PanelQR(formula, data, "nr", "year", **options).fit(penalty)
        for data in (wages, wages.assign(nr=-wages.nr))
    )
    assert one.effects.to_numpy() == pytest.approx(other.effects.to_numpy()[::-1], abs=1e-6)


def test_an_uncertified_answer_is_followed_by_one_on_all_rows(wages, monkeypatch):
    model = pq.PanelQR("lwage ~ union + exper", wages, "nr", quantiles=[0.25, 0.5, 0.75])
    expected, solve = model.fit(pq.L1(0.5)).objective, preprocessing.solve

    def spoilt(*given):
        optimum = solve(*given)
        return optimum._replace(z=optimum.z + 1e-3)

    monkeypatch.setattr(preprocessing, "solve", spoilt)
    fit = model.fit(pq.L1(0.5))
    assert (fit.solver, fit.objective) == ("structured", pytest.approx(expected, rel=1e-9))


def test_iterations_are_summed_over_every_path(paths):
    problem = random_problem(4, n=100, T=600, K=2, p=2, loss="check", penalty="lasso", further=[])
    assert structured.solve(problem).iterations == sum(path.iterations for path in paths)
    assert len(paths) > 1


def skewed_panel(N, seed):
    rng, ids = np.random.default_rng(seed), np.arange(N) // 200
    x = rng.lognormal(0, 1.5, N)
    log_y = np.minimum(rng.normal(size=N // 200)[ids] + x / 2, 6) + rng.normal(size=N) + 8
    return pd.DataFrame({"id": ids, "x": x, "y": np.exp(log_y).round(-2)})


def noncrossing_cubic(data):
    return pq.PanelQR(
        "y ~ x + I(x**2) + I(x**3)",
        data,
        "id",
        quantiles=[0.25, 0.75],
        effects="by_quantile",
        constraints=lambda v: [cp.diff(v.fitted, axis=1) >= 0],
    )


@pytest.mark.parametrize("seed", range(3))
def test_noncrossing_constraints_bind_at_extreme_leverage(seed):
    model = noncrossing_cubic(skewed_panel(2000, seed))
    expected = model.fit(solver="highs").objective
    assert model.fit(solver="structured").objective == pytest.approx(expected, rel=1e-7)


def test_a_large_noncrossing_cubic_is_solved():
    fit = noncrossing_cubic(skewed_panel(22_000, 0)).fit(solver="structured")
    assert fit.objective == pytest.approx(1.15497785e9, rel=1e-7)  # Clarabel's
    assert np.diff(fit.fitted_values, axis=1).min() > -1e-3


def test_the_dikin_band_saves_iterations_and_changes_no_optimum(monkeypatch):
    """Without it, a rare dummy at an extreme quantile loses all its rows, and stages fail."""
    model = pq.PanelQR(FORMULA, pq.datasets.wagepan(), "nr", quantiles=np.arange(1, 20) / 20)

    def objectives_and_iterations():
        fits = [model.fit(pq.L1(lam)) for lam in (0.2, 0.3, 0.5, 1)]
        return [fit.objective for fit in fits], sum(fit.solver_stats.iterations for fit in fits)

    objectives, iterations = objectives_and_iterations()
    monkeypatch.setattr(preprocessing, "MANY_COEFFICIENTS", INF)
    plain_objectives, plain_iterations = objectives_and_iterations()
    assert objectives == pytest.approx(plain_objectives, rel=1e-8)
    assert iterations < plain_iterations
