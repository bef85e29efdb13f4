"""GroupedQR finds planted groups, and refits on them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pqr_cvx as pq


@pytest.fixture
def planted():
    data = pq.simulate.Design(n=18, T=31, effects="grouped", beta=1).draw(4)
    return data.assign(y=data.y + data.effect, group=data.effect.astype(int) - 1)


def truth(data):
    return data.groupby("id").group.first()


@pytest.mark.parametrize("options", [{}, {"neighbours": 3}, {"n_groups": 3}], ids=str)
@pytest.mark.parametrize("unit", [1e-6, 1, 1e7])
def test_planted_groups_are_found_whatever_the_units(planted, lp, options, unit):
    fit = pq.GroupedQR("y ~ x", planted.assign(y=planted.y * unit), "id", **options).fit()
    objective, params = lp(planted.assign(id=planted.group), ["x"], [0.5], lam=0)
    assert_array_equal(fit.groups, truth(planted))
    assert fit.objective / unit == pytest.approx(objective)
    assert fit.params.loc["x", 0.5] / unit == pytest.approx(params[1, 0], abs=1e-5)
    assert_allclose(fit.group_effects / unit, [-2, 0, 2], atol=0.3)


def test_several_quantiles_share_the_groups(planted, lp):
    planted["w"] = 1 + planted.t % 3
    fit = pq.GroupedQR("y ~ x", planted, "id", quantiles=[0.25, 0.75], weights="w").fit()
    expected = lp(planted.assign(id=planted.group), ["x"], [0.25, 0.75], lam=0, weights="w")[0]
    assert_array_equal(fit.groups, truth(planted))
    assert fit.objective == pytest.approx(expected)
    assert_allclose(fit.predict(planted), fit.fitted_values)


def test_the_path_ends_at_one_group_and_the_least_criterion_wins(planted, lp):
    fit = pq.GroupedQR("y ~ x", planted, "id").fit()
    assert fit.curve.n_groups.iloc[0] > 9
    assert fit.curve.n_groups.iloc[-1] == 1
    assert fit.curve.loss.iloc[-1] == pytest.approx(lp(planted, ["x"], [0.5])[0])
    assert fit.lam == fit.curve.criterion.idxmin()
    assert "3, chosen at λ" in str(fit.summary())


def test_equal_effects_make_one_group(planted):
    fit = pq.GroupedQR("y ~ x", planted.assign(y=planted.y - 2 * planted.effect), "id").fit()
    assert fit.n_groups == 1


def test_n_groups_runs_from_the_pooled_fit_to_fixed_effects(panel, lp):
    fits = [pq.GroupedQR("y ~ x", panel, "id", n_groups=g, starts=3).fit() for g in (1, 4, 24)]
    assert [fit.n_groups for fit in fits] == [1, 4, 24]
    assert fits[0].objective == pytest.approx(lp(panel, ["x"], [0.5])[0])
    assert fits[2].objective == pytest.approx(lp(panel, ["x"], [0.5], lam=0)[0])


def test_no_individual_would_rather_change_group(panel):
    fit = pq.GroupedQR("y ~ x", panel, "id", n_groups=3).fit()
    rest = fit.resids[0.5] + fit.effects[panel.id].to_numpy()
    costs = np.array([(rest - a).abs().groupby(panel.id).sum() for a in fit.group_effects])
    assert_allclose(costs[fit.groups, np.arange(24)], costs.min(axis=0), atol=1e-6)


@pytest.mark.parametrize("options", [{}, {"n_groups": 3, "starts": 3}], ids=str)
def test_the_bootstrap_repeats_the_search(panel, options):
    drawn = []

    class Spy(pq.Penalty):
        def expression(self, effects, panel):
            drawn.append(panel.entities.tolist())
            return 0 * effects[0]

    def grouped(data):
        return pq.GroupedQR("y ~ x", data, "id", weights="w", **options).fit()

    pq.PanelQR("y ~ x", panel, "id", weights="w").fit(Spy()).bootstrap(
        2
    )  # one seed, the same draws
    rows = [panel.index[panel.id == i] for i in drawn[-1]]
    copies = panel.loc[np.concatenate(rows)].assign(id=np.repeat(range(24), [*map(len, rows)]))
    fit = grouped(panel).bootstrap(2)
    assert fit.draws["x"].iloc[-1, 0] == pytest.approx(
        grouped(copies).params.loc["x", 0.5], abs=1e-5
    )
    assert fit.groups.equals(grouped(panel).groups)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_groups": 25}, "exceeds the 24 individuals"),
        ({"n_groups": 0}, "whole number"),
        ({"n_groups": 2, "lams": [1]}, "go without it"),
        ({"starts": 5}, "goes with n_groups"),
    ],
)
def test_options_that_cannot_apply_are_refused(panel, options, message):
    with pytest.raises(pq.DataError, match=message):
        pq.GroupedQR("y ~ x", panel, "id", **options).fit()
