"""A user's own estimator gets what the built-in ones get."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pqr_cvx as pq


class MinimumDistance(pq.Estimator):
    def estimate(self, panel):
        own = [self.solve(one, effects="none").fitted(one) for one in panel.individuals()]
        second = [self.solve(panel.with_outcome(q), loss=pq.Squared()) for q in np.vstack(own).T]
        return pq.Estimate(np.hstack([fit.params for fit in second]))


DESIGN = pq.simulate.Design(n=12, T=21, model="scale", gamma=0.5)


def fitted(data):
    return MinimumDistance("y ~ x", data, "id", "t", quantiles=[0.3, 0.5]).fit()


def test_it_matches_the_same_steps_taken_on_frames():
    data = DESIGN.draw(0)
    each = [
        pq.QuantReg("y ~ x", d, quantiles=0.3).fit().fitted_values for _, d in data.groupby("id")
    ]
    expected = pq.PanelLS("q ~ x", data.assign(q=np.vstack(each)), "id").fit()
    assert_allclose(fitted(data).params[0.3], expected.params["mean"], atol=1e-5)


def test_it_gets_errors_tests_the_jackknife_and_tables():
    fit = fitted(DESIGN.draw(0))
    booted = fit.bootstrap(19, seed=1)
    assert booted.std_errors.loc["x"].between(0.03, 1).all()
    assert 0 < booted.test_equal_slopes().pvalue < 1
    assert not np.allclose(fit.jackknife().params.loc["x"], fit.params.loc["x"])
    assert "MinimumDistance" in str(booted.summary())
    assert "Mine" in pq.table({"Mine": booted}).to_latex()
    with pytest.raises(pq.DataError, match="cannot predict"):
        fit.predict(DESIGN.draw(1))
    with pytest.raises(pq.InferenceError, match="bootstrap"):
        fit.asymptotic()


def test_it_gets_a_monte_carlo_column():
    study = pq.simulate.run(DESIGN, {"Mine": fitted}, reps=5)
    assert study.table("rmse").loc["design", "Mine"] < 0.5


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (lambda panel: np.zeros((2, 1)), r"must return pq.Estimate\(params\)"),
        (lambda panel: pq.Estimate(np.zeros((1, 1))), "2 terms by 1 quantiles"),
        (lambda panel: pq.Estimate(np.zeros(2), {"effects": np.zeros(3)}), "must have 12 rows"),
        (lambda panel: pq.Estimate(np.zeros(2), {"alpha": np.zeros(12)}), "block 'alpha'"),
    ],
)
def test_a_faulty_estimate_is_explained(returned, message):
    class Mine(pq.Estimator):
        def estimate(self, panel):
            return returned(panel)

    with pytest.raises(pq.DataError, match=message):
        Mine("y ~ x", DESIGN.draw(0), "id").fit()


class WithoutTheFirst(pq.Estimator):
    def estimate(self, panel):
        return self.solve(panel.keep(panel.entity > 0))


def test_an_estimate_from_some_individuals_keeps_their_labels():
    data = DESIGN.draw(0)
    fit = WithoutTheFirst("y ~ x", data, "id", "t", quantiles=[0.3, 0.6]).fit()
    expected = pq.PanelQR("y ~ x", data[data.id > 0], "id", quantiles=[0.3, 0.6]).fit()
    assert_allclose(fit.effects, expected.effects.reindex(range(12)), atol=1e-6)
    assert_allclose(fit.predict(data), expected.predict(data, unseen="nan"), atol=1e-6)
    assert "(0 failed)" in str(fit.jackknife().bootstrap(5))


def test_an_estimate_gives_the_residuals_of_any_part_of_its_panel():
    model = WithoutTheFirst("y ~ x | id + id[x]", DESIGN.draw(0))
    panel = model.panel
    whole = model.solve(panel, pq.L2(on="id[x]"))
    each = [whole.residuals(one) for one in panel.individuals()]
    assert_allclose(np.vstack(each), whole.residuals(panel))
    late = panel.entity > 4
    assert_allclose(whole.residuals(panel.keep(late)), whole.residuals(panel)[late])


def test_slips_in_an_estimator_are_named():
    model = WithoutTheFirst("y ~ x", DESIGN.draw(0), "id")
    with pytest.raises(pq.DataError, match="True or False"):
        model.panel.keep(np.arange(5))
    with pytest.raises(pq.DataError, match="Name the blocks"):
        pq.Estimate(np.zeros(2), np.zeros(12))
    with pytest.raises(pq.DataError, match="cannot predict"):
        fitted(DESIGN.draw(0)).resids  # noqa: B018


@pytest.mark.parametrize("kind", [WithoutTheFirst, pq.Canay, pq.GroupedQR, pq.LocationScale])
def test_a_penalty_is_refused_by_name(kind):
    with pytest.raises(pq.PenaltyError, match=f"{kind.__name__} takes no penalty"):
        kind("y ~ x", DESIGN.draw(0), "id").fit(pq.L1())


def test_a_step_cannot_change_the_sample_in_place():
    class Careless(pq.Estimator):
        def estimate(self, panel):
            y = panel.y
            y -= panel.means(y)[panel.entity]
            return self.solve(panel.with_outcome(y))

    with pytest.raises(ValueError, match="read-only"):
        Careless("y ~ x", DESIGN.draw(0), "id").fit()


def test_a_constructor_of_your_own_is_never_skipped():
    class Scaled(pq.Estimator):
        def __init__(self, *arguments, factor):
            super().__init__(*arguments)
            self.factor = factor

        def estimate(self, panel):
            return pq.Estimate(self.factor * self.solve(panel).params + self.shift)

    class Shifted(Scaled):
        shift: float = 1.0

    fit = Shifted("y ~ x", DESIGN.draw(0), "id", factor=0).fit()
    assert fit.params.loc["x", 0.5] == 1


@pytest.mark.parametrize("name", ["spec", "sample", "panel", "fit", "time"])
def test_a_setting_cannot_hide_a_part_of_the_model(name):
    with pytest.raises(pq.DataError, match="Rename that setting"):
        type("Mine", (pq.Estimator,), {"__annotations__": {name: int}, name: 3})
