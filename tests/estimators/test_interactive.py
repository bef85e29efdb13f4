"""Interactive effects: the rank, the bias, and the invariances."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pqr_cvx as pq

DESIGN = pq.simulate.InteractiveDesign(n=36, T=24)


def slope(fit):
    return fit.params.loc["x", 0.5]


def fitted(data, **options):
    return pq.InteractiveQR("y ~ x", data, "id", "t", **options).fit()


def test_the_refit_removes_the_bias_of_two_way_effects():
    samples = [DESIGN.draw(seed) for seed in range(4)]
    assert np.mean([slope(pq.PanelQR("y ~ x | t", d, "id").fit()) for d in samples]) > 1.4
    assert np.mean([slope(fitted(d)) for d in samples]) == pytest.approx(1, abs=0.08)


def test_with_no_factors_it_is_the_fixed_effects_fit():
    data = pq.simulate.Design(n=30, T=21).draw(seed=1)
    fit = fitted(data)
    assert fit.extras["rank"] == 0
    assert slope(fit) == pytest.approx(slope(pq.PanelQR("y ~ x", data, "id").fit()), abs=1e-6)


def test_it_ignores_row_order_and_follows_the_units_of_y_in_an_unbalanced_panel():
    data = DESIGN.draw(1).sample(frac=0.9, random_state=0)
    fit, other = fitted(data.sort_index()), fitted(data.assign(y=1e4 * data.y))
    assert fit.extras["rank"] == other.extras["rank"] == 2
    assert slope(other) == pytest.approx(1e4 * slope(fit), rel=0.02)


def test_the_loadings_and_factors_explain_the_fit_within_individuals():
    data = DESIGN.draw(1)
    fit = fitted(data)
    L = (fit.extras["loadings"] @ fit.extras["factors"].T).to_numpy()
    rest = (fit.fitted_values[0.5] - slope(fit) * data.x).to_numpy().reshape(L.shape)
    assert np.corrcoef(L.ravel(), (rest - rest.mean(axis=1, keepdims=True)).ravel())[0, 1] > 0.95
    with pytest.raises(pq.DataError, match="predict"):
        fit.predict(data)


def test_each_quantile_is_fitted_by_itself():
    data = pq.simulate.InteractiveDesign(n=16, T=12).draw(1)
    both = fitted(data, quantiles=[0.3, 0.5], rank=1)
    assert both.extras["rank"] == {0.3: 1, 0.5: 1}
    assert_allclose(both.params[0.5], fitted(data, rank=1).params[0.5])


def test_a_given_rank_does_not_depend_on_the_solver_when_the_penalty_leaves_no_factor():
    data = pq.simulate.InteractiveDesign(n=14, T=10).draw(1)
    model = pq.InteractiveQR("y ~ x", data, "id", "t", rank=2, lam=100.0)
    first, second = model.fit(solver="clarabel"), model.fit()
    other = fitted(data, rank=2, lam=200.0)
    assert slope(first) == pytest.approx(slope(second), abs=0.01)
    assert slope(other) == pytest.approx(slope(second), abs=0.01)
    assert first.solver_stats.solver == "clarabel"


def test_its_rank_can_be_cross_validated():
    data = DESIGN.draw(1)
    models = {r: pq.InteractiveQR("y ~ x", data, "id", "t", rank=r) for r in (0, 2, 6)}
    assert pq.select(models).best == 2


@pytest.mark.parametrize(
    "options",
    [{"rank": -1}, {"rank": 6}, {"steps": 0}, {"loss": pq.Expectile()}, {"lam": -1}, {"lam": 0}],
)
def test_unsuitable_settings_are_refused(options):
    with pytest.raises(pq.PqrError):
        fitted(pq.simulate.InteractiveDesign(n=12, T=8).draw(1), **options)
