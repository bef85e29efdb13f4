"""GroupedQR finds planted groups, and refits on them."""

import numpy as np
import pandas as pd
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
def test_the_bootstrap_repeats_the_search(panel, draw, options):
    def grouped(data):
        return pq.GroupedQR("y ~ x", data, "id", "t", weights="w", **options).fit()

    fit, by_hand = grouped(panel).bootstrap(2), grouped(draw(panel))
    assert fit.draws["x"].iloc[-1, 0] == pytest.approx(by_hand.params.loc["x", 0.5], abs=1e-5)
    assert fit.groups.equals(grouped(panel).groups)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_groups": 25}, "exceeds the 24 individuals"),
        ({"n_groups": 0}, "whole number"),
        ({"n_groups": 2, "lams": [1]}, "go without it"),
        ({"on": "id[x]"}, r"put id\[x\] after the formula's bar"),
        ({"starts": 5}, "goes with n_groups"),
    ],
)
def test_options_that_cannot_apply_are_refused(panel, options, message):
    with pytest.raises(pq.DataError, match=message):
        pq.GroupedQR("y ~ x", panel, "id", **options).fit()


@pytest.fixture
def sloped(planted):
    x = planted.x + 5  # far from zero, so that another slope needs another intercept
    noise = planted.y - planted.x - 2 * planted.effect
    return planted.assign(x=x, y=np.sin(planted.id) + 2 * planted.group * x + noise)


@pytest.mark.parametrize("options", [{}, {"n_groups": 3, "starts": 3}], ids=str)
@pytest.mark.parametrize("unit", [1, 1e5])
def test_planted_groups_of_slopes_are_found(sloped, options, unit):
    data = sloped.assign(x=sloped.x * unit)
    fit = pq.GroupedQR("y ~ x | id[x]", data, "id", on="id[x]", **options).fit()
    known = pq.PanelQR("y ~ C(group):x", data, "id").fit()
    assert_array_equal(fit.groups, truth(data))
    assert fit.objective == pytest.approx(known.objective)
    slopes = fit.group_effects + fit.params.loc["x", 0.5]
    assert_allclose(slopes * unit, known.params[0.5][1:] * unit, atol=1e-4)
    assert_allclose(fit.predict(data), fit.fitted_values)


def test_a_slope_that_the_data_cannot_see_makes_no_group(sloped):
    data = sloped.assign(x=sloped.x.mask(sloped.id == 0, 5))
    fit = pq.GroupedQR("y ~ x | id[x]", data, "id", on="id[x]").fit()
    assert_array_equal(fit.groups[1:], truth(data)[1:])
    assert "not identify 1 of the levels" in str(fit.summary())


def test_further_blocks_and_lags_stay_in_the_refit(planted):
    data = planted.assign(y=planted.y + planted.t % 4, season=planted.t % 4)
    fit = pq.GroupedQR("y ~ x + lag(x) | season", data, "id", "t").fit()
    known = pq.QuantReg("y ~ x + lag(x) + C(season) + C(group)", data, "id", "t").fit()
    assert_array_equal(fit.groups, truth(data))
    assert fit.objective == pytest.approx(known.objective)


def test_individuals_seen_once_join_a_group_and_move_nothing(planted):
    once = planted[planted.t < 3].assign(id=np.arange(100, 154))
    alone, joined = (
        pq.GroupedQR("y ~ x", data, "id", quantiles=[0.25, 0.75]).fit()
        for data in (planted, pd.concat([planted, once]))
    )
    assert_allclose(joined.params, alone.params, atol=1e-5)
    assert (joined.groups[once.id].to_numpy() == once.group).mean() > 0.6


def test_grouping_a_block_drops_what_the_matching_fixed_effects_drop(panel):
    data = panel.assign(firm=panel.t % 3, size=(panel.t % 3) ** 2)
    stated = {"quantiles": [0.25, 0.75], "drop_absorbed": True}
    grouped = pq.GroupedQR("y ~ x + size | firm", data, "id", on="firm", n_groups=2, **stated)
    free = pq.PanelQR("y ~ x + size | firm", data, "id", effects={"firm": "shared"}, **stated)
    assert grouped.fit().panel.terms == free.fit().panel.terms == ("Intercept", "x", "size")
