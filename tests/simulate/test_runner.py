"""Shared draws, counted failures, and the summary's arithmetic."""

import warnings

import cvxpy as cp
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


def test_one_result_is_scored_on_both_kinds_of_interval(tmp_path):
    def shrunk(data, **options):
        return pq.PanelQR("y ~ x", data, "id").fit(pq.L1(2)).bootstrap(19, **options)

    design = Design(n=40, rho=1)  # the effects correlate with x, so shrinking them biases its slope
    estimators = {"Default": shrunk, "Conventional": lambda data: shrunk(data, conventional=True)}
    study = run(design, estimators, reps=12, checkpoint=tmp_path)
    default, conventional = (study.draws.query(f"estimator == '{name}'") for name in estimators)
    for draws in (default, conventional):
        limits = draws[["conventional_low", "conventional_high"]]
        assert_allclose(limits, conventional[["conf_low", "conf_high"]])

    summary = study.summary().set_index("estimator")
    for name in ("coverage", "coverage_se", "rejection", "length", "intervals"):
        assert_allclose(summary[f"conventional_{name}"], summary[name].Conventional)
    assert summary.length.Default == pytest.approx((default.conf_high - default.conf_low).mean())
    assert summary.conventional_coverage.Default < 0.3 < 0.8 < summary.coverage.Default
    assert "conventional_coverage" in repr(study)
    assert pq.simulate.load(tmp_path).draws.equals(study.draws)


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


def test_names_that_read_the_same_are_refused():
    with pytest.raises(pq.DataError, match="read the same"):
        run(SMALL, {1: pq.L1(), "1": pq.L2()})


class Confounded:
    """y = α + x + 2 w + u, where w moves with x."""

    def draw(self, seed):
        data = Design(n=40, beta=1).draw(seed)
        data["the w"] = data.x + 0.5 * seed.normal(size=len(data))
        return data.assign(y=data.y + 2 * data["the w"])

    def truth(self, quantile):
        return {"x": 1.0, "the w": 2.0}


def test_the_standard_estimators_fit_every_term_in_the_truth():
    study = run(Confounded(), pq.simulate.koenker_estimators() | {"Bare": pq.L2(0.5)}, reps=8)
    for term in ("x", "the w"):
        assert (study.table("bias", term).abs() < 0.25).all(axis=None)  # 1.9 without w


def test_a_truth_that_is_no_regressor_stays_out_of_the_formula():
    study = run(pq.simulate.InteractiveDesign(n=8, T=6), {"Bare": pq.L2(0.5)}, reps=1)
    assert set(study.draws.term) == {"x"}


class WithExtras(pq.Estimator):
    def estimate(self, panel):
        extras = {"rank": 3, "cut": {0.25: 1.0, 0.75: 4.0}, "x": 9, "unknown": 1, "text": "a"}
        return pq.Estimate(np.ones((2, 2)), extras=extras)


def test_extras_are_scored_where_the_design_knows_their_truth():
    class Knowing:
        draw = SMALL.draw

        def truth(self, quantile):
            return {"x": 0, "rank": 2, "cut": 4 * quantile, "text": 0, "absent": 0}

    estimators = {"E": lambda d: WithExtras("y ~ x", d, "id", quantiles=[0.25, 0.75]).fit()}
    study = run(Knowing(), estimators, reps=2)
    assert study.summary().term.tolist() == ["x", "cut", "x", "cut", "rank"]
    assert study.summary().bias.tolist() == [1, 0, 1, 1, 1]
    assert study.table("mean", "rank", 0.25).E.item() == 3


def test_a_statistic_is_scored_with_both_its_intervals():
    class Knowing:
        draw = Design(n=30, beta=1).draw

        def truth(self, quantile):
            return {"x": 1, "twice": 2, "gap": 0}

    def derived(fit):
        slopes = fit.params.loc["x"]
        return {"twice": 2 * slopes, "gap": slopes[0.75] - slopes[0.25], "unknown": slopes.max()}

    def estimator(data):
        model = pq.PanelQR("y ~ x", data, "id", quantiles=[0.25, 0.75])
        return model.fit(pq.L2(1)).bootstrap(19, statistic=derived)

    draws = run(Knowing(), {"E": estimator}, reps=2).draws.set_index("term")
    assert draws.index[:5].tolist() == ["x", "twice", "x", "twice", "gap"]
    slope, twice = draws.loc["x", "truth":], draws.loc["twice", "truth":]
    assert_allclose(twice, 2 * slope, rtol=1e-6, equal_nan=False)
    assert (
        twice.conf_high - twice.conf_low > twice.conventional_high - twice.conventional_low
    ).all()
    assert draws.loc["gap", "truth":].notna().all(axis=None)


def test_a_bare_penalty_may_name_terms_and_blocks():
    def stated(data):
        model = pq.PanelQR("y ~ x | t", data, "id", "t", **pq.simulate.koenker_quartiles())
        return model.fit(penalty)

    penalty = pq.Custom(lambda b, g: cp.sum_squares(b) + cp.sum_squares(g), on=["x", "t"])
    table = run(SMALL, {"Bare": penalty, "Stated": stated}, reps=2).table()
    assert_allclose(table.Bare, table.Stated, equal_nan=False)


def test_a_term_that_free_effects_absorb_is_not_scored():
    study = run(Design(n=10, invariant=True), pq.simulate.koenker_estimators(), reps=2)
    assert set(study.draws.query("term == 'z'").estimator) == {"LS", "PLS", "QR", "PQR"}


def test_a_bare_penalty_brings_its_block():
    def stated(data):
        model = pq.PanelQR("y ~ x | id[x]", data, "id", **pq.simulate.koenker_quartiles())
        return model.fit(pq.L2(1, on="id[x]"))

    table = run(SMALL, {"Bare": pq.L2(1, on="id[x]"), "Stated": stated}, reps=2).table()
    assert_allclose(table.Bare, table.Stated, equal_nan=False)


def test_a_fit_and_measures_are_scored_together():
    def both(data):
        fit = pq.PooledLS("y ~ x", data).fit()
        return fit, {"twice": 2 * fit.params.loc["x", "mean"], "unknown": None}

    study = run(SMALL, {"LS": both}, reps=4)
    assert_allclose(study.table("mean", "twice"), 2 * study.table("mean"))
    assert study.table("reps", "unknown").LS.item() == 0


def test_a_choice_is_scored_as_its_fit_with_its_lambda():
    def choose(data):
        return pq.PanelQR("y ~ x", data, "id", "t").select(pq.L2(), "bic", lams=[0.1, 1, 10])

    estimators = {"Choice": choose, "Fit": lambda d: (choose(d).fit, {"λ": choose(d).lam})}
    with warnings.catch_warnings(action="ignore"):  # a λ at the edge of the grid
        study = run(SMALL, estimators, reps=3)
    assert study.table().Choice.equals(study.table().Fit)
    assert study.table("lam").Choice.item() == study.table("mean", "λ").Fit.item()


class Told(pq.Estimator):
    """Returns the effects in the column ``guess``."""

    def estimate(self, panel):
        return pq.Estimate(np.zeros(2), {"effects": panel.per_entity("guess")}, tolerance=1e-9)


class Known:
    def draw(self, seed):
        data = Design(n=6).draw(seed)
        return data.assign(effect=np.array([0, 0, 0, 0, 2, 2])[data.id])

    def truth(self, quantile):
        return {"x": 0.0}


def test_effects_are_scored_against_the_truth():
    def told(guess):
        return lambda d: Told("y ~ x", d.assign(guess=np.array(guess, float)[d.id]), "id").fit()

    estimators = {"Shifted": told([1, 1, 1, 1, 3, 3]), "Off": told([0, 0, 0, 1, 1, 0])}
    scores = run(Known(), estimators, reps=1).scores.set_index("estimator")
    names = ["effects_rmse", "zeros_found", "nonzeros_found", "groups", "rand_index"]
    assert_allclose(scores.loc["Shifted", names].astype(float), [0, 0, 1, 2, 1])
    # Of 15 pairs, 7 are together in each grouping and 3 in both.
    rand = (3 - 49 / 15) / (7 - 49 / 15)
    expected = [np.std([0, 0, 0, 1, -1, -2]), 3 / 4, 1 / 2, 2, rand]
    assert_allclose(scores.loc["Off", names].astype(float), expected)


def test_another_block_is_scored_against_its_own_column():
    class Seasons(Known):
        def draw(self, seed):
            data = Design(n=200, T=4).draw(seed)
            return data.assign(**{"y": data.y + data.t**2, "effect: t": data.t**2})

    study = run(Seasons(), {"LS": lambda d: pq.PanelLS("y ~ x | t", d, "id").fit()}, reps=2)
    assert 0 < study.table("effects_rmse: t").LS.item() < 0.15


def test_a_term_without_an_interval_neither_covers_nor_rejects():
    def sometimes_in_one_cluster(data):
        if data.y.mean() > 0:
            data["x"] *= data.id == 0
        return pq.PanelLS("y ~ x", data, "id").fit().bootstrap(19)

    study = run(SMALL, {"LS": sometimes_in_one_cluster}, reps=8)
    row, given = study.summary().iloc[0], study.draws.dropna(subset="conf_low")
    assert 0 < row.intervals == len(given) < row.reps
    assert row.coverage == ((given.conf_low <= 0) & (given.conf_high >= 0)).mean()
    assert row.rejection == pytest.approx(1 - row.coverage)
    assert "intervals" in repr(study)
