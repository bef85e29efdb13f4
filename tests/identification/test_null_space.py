"""Terms that penalized effects absorb are refused, unless something holds them."""

from functools import partial

import cvxpy as cp
import numpy as np
import pytest

import pqr_cvx as pq

TAILS = [0.1, 0.5, 0.9]


class ToGroupMeans(pq.Penalty):
    def expression(self, effects, panel):
        return cp.sum_squares(effects - cp.Variable(2)[panel.per_entity("half")])


def bends(a):
    return cp.norm1(cp.diff(a, 2))


def small_panel():
    data = pq.simulate.Design(n=12, T=6, invariant=True).draw(0)
    return data.assign(half=data.id % 2, year=data.t + 2000, age=data.t + data.z)


@pytest.mark.parametrize(
    ("right", "penalty", "unheld"),
    [
        ("year + I(year**2) | year", pq.Custom(bends, on="year"), "year"),
        ("age | year", pq.Custom(bends, on="year"), "age"),
        ("z + half", ToGroupMeans(), "half"),
        ("half + z", pq.Fused(edges=[(i, i + 2) for i in range(10)]), "half"),
    ],
)
def test_a_term_that_the_penalty_does_not_hold_is_refused(right, penalty, unheld):
    model = pq.PanelQR(f"y ~ x + {right}", small_panel(), "id")
    with pytest.raises(pq.DataError, match=f"effects absorb {unheld}, and the penalty"):
        model.fit(penalty)
    assert unheld in model.fit(penalty + pq.L2(0.1, on=penalty.on)).rests_on_penalty


@pytest.mark.parametrize(
    ("right", "penalty"),
    [
        ("I(year**2) | year", pq.Custom(bends, on="year")),
        ("year + I(year**2) | year", pq.Fused(on="year")),
        ("I(z * 1e9)", ToGroupMeans()),
        ("z + half", pq.Custom(lambda a: cp.max(a) - cp.min(a))),
        ("z + half", pq.GroupLasso(groups="half")),
    ],
)
def test_a_term_that_the_penalty_holds_is_estimated(right, penalty):
    fit = pq.PanelQR(f"y ~ x + {right}", small_panel(), "id", quantiles=TAILS).fit(penalty)
    assert fit.rests_on_penalty


@pytest.mark.parametrize("term", ["x", "year"])
def test_a_constraint_or_a_penalty_on_slopes_holds_only_the_terms_that_it_bears_on(term):
    model = partial(pq.PanelQR, "y ~ x + year | year", small_panel(), "id", quantiles=TAILS)
    smooth, weights = pq.Custom(bends, on="year"), {"x": 0, "year": 0} | {term: 1}
    for fit in (
        lambda: model(constraints=lambda v: [v.coef(term) == 0.1]).fit(smooth),
        lambda: model().fit(smooth + pq.L2(on="slopes", weights=weights)),
    ):
        if term == "year":
            assert np.isfinite(fit().params.loc["year"]).all()
        else:
            with pytest.raises(pq.DataError, match="effects absorb year, and the penalty"):
                fit()


@pytest.mark.parametrize("solver", ["structured", "clarabel"])
def test_a_level_that_is_open_only_for_all_quantiles_together_is_centred(solver):
    around = pq.Custom(lambda a: cp.sum_squares(a - cp.Variable(name="centre")), on="t")
    fit = pq.PanelQR("y ~ x | id + t", small_panel(), quantiles=TAILS).fit(around, solver=solver)
    assert fit.blocks["t"].to_numpy().mean() == pytest.approx(0, abs=1e-9)
    assert fit.blocks["centre"] == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("kind", [pq.L1, pq.L2])
def test_a_groups_dummy_is_refused_if_its_effects_all_have_a_weight_of_zero(panel, kind):
    data = panel.assign(north=panel.region == "N", others=1.0 * (panel.region != "N"))
    with pytest.raises(pq.DataError, match="The effects absorb north"):
        pq.PanelQR("y ~ x + north", data, "id").fit(kind(weights="others"))
    assert pq.PanelQR("y ~ x + z", data, "id").fit(kind(weights="others")).rests_on_penalty == ["z"]
