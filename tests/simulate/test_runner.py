"""Shared draws, counted failures, and the summary's arithmetic."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pqr_cvx as pq
from pqr_cvx.simulate import Design, run

SMALL = Design(n=10, T=4)


def test_estimators_share_draws_and_cannot_change_them():
    def vandal(data):
        total = data.y.sum()
        data.loc[:, "y"] = 0.0
        return {"total": total}

    draws = run(SMALL, {"first": vandal, "second": vandal}, reps=25).draws
    totals = draws.pivot(index="rep", columns="estimator", values="estimate")
    assert totals["first"].equals(totals["second"])
    assert totals["first"].nunique() == 25
    assert set(run(SMALL, {"first": vandal}, reps=25, seed=1).draws.estimate).isdisjoint(
        draws.estimate
    )


def test_failures_are_counted_and_never_redrawn():
    def fussy(data):
        if data.y.mean() > 0:
            raise ArithmeticError("too high")
        return pq.PooledLS("y ~ x", data).fit()

    estimators = {"high": lambda d: {"high": d.y.mean() > 0}, "fussy": fussy, "broken": lambda d: 1}
    with pytest.warns(pq.PqrWarning, match="fits failed"):
        study = run(SMALL, estimators, reps=12)
    high = study.draws.query("estimator == 'high' and estimate == 1").rep.tolist()
    failed, summary = study.failures.query("estimator == 'fussy'"), study.summary()
    assert failed.rep.tolist() == high != []
    assert set(failed.error) == {"ArithmeticError: too high"}
    assert summary.failures.tolist() == [0, len(high), 12]
    assert summary.reps.tolist() == [12, 12 - len(high), 0]
    assert "failures" in repr(study)


def test_the_summary_is_the_textbook_arithmetic():
    ols = {"OLS": lambda d: pq.PooledLS("I(y - effect) ~ x", d).fit().asymptotic()}
    study = run(Design(n=10, T=4, beta=2), ols, reps=200)
    row, error = study.summary().iloc[0], study.draws.estimate - 2
    rmse = np.sqrt(np.mean(error**2))
    expected = [
        error.mean(),
        error.std() / 200**0.5,
        rmse,
        (error**2).std() / 200**0.5 / (2 * rmse),
    ]
    assert_allclose(row[["bias", "bias_se", "rmse", "rmse_se"]].astype(float), expected)
    assert row.coverage == pytest.approx(
        0.95, abs=3 * row.coverage_se
    )  # t intervals are exact here
    assert study.table("rmse").iloc[0, 0] == row.rmse


def test_a_bare_penalty_is_koenkers_pqr():
    estimators = pq.simulate.koenker_estimators() | {"Mine": pq.L1(0.5)}
    table = run({"b": SMALL, "a": Design(n=9)}, estimators, reps=3).table("bias")
    assert (list(table.index), list(table.columns)) == (["b", "a"], list(estimators))
    assert table.Mine.equals(table.PQR)


def test_what_is_no_estimator_or_design_is_refused_at_once():
    for designs, estimators in ((SMALL, {"a": 3}), (SMALL, [pq.L1()]), ([SMALL], {"a": pq.L1()})):
        with pytest.raises(pq.DataError, match="must be"):
            run(designs, estimators, reps=1)


def test_a_penalty_class_is_refused_before_any_draw():
    with pytest.raises(pq.DataError, match=r"as in L1\(0.5\)"):
        run(SMALL, {"Lasso": pq.L1})
