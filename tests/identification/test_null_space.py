"""A coefficient or a prediction is given only if no direction in the null space changes it."""

from functools import partial

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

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
    ("right", "penalty", "absorbed"),
    [
        ("year + I(year**2) | year", pq.Custom(bends, on="year"), "year"),
        ("age | year", pq.Custom(bends, on="year"), "age"),
        ("z + half", ToGroupMeans(), "half"),
        ("half + z", pq.Fused(edges=[(i, i + 2) for i in range(10)]), "half"),
    ],
)
def test_a_term_in_the_penaltys_null_space_is_refused(right, penalty, absorbed):
    model = pq.PanelQR(f"y ~ x + {right}", small_panel(), "id")
    with pytest.raises(pq.DataError, match=f"effects absorb {absorbed}, and the penalty"):
        model.fit(penalty)
    assert absorbed in model.fit(penalty + pq.L2(0.1, on=penalty.on)).rests_on_penalty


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
def test_a_term_outside_the_penaltys_null_space_is_estimated(right, penalty):
    fit = pq.PanelQR(f"y ~ x + {right}", small_panel(), "id", quantiles=TAILS).fit(penalty)
    assert fit.rests_on_penalty


@pytest.mark.parametrize("term", ["x", "year"])
def test_a_constraint_or_a_penalty_on_slopes_identifies_only_the_terms_that_it_involves(term):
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
def test_a_level_that_is_free_only_for_all_quantiles_together_is_centred(solver):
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


def on_the_tails(a):
    return cp.norm1(a[:, [0, 2]])


@pytest.mark.parametrize("solver", ["auto", "clarabel"])
def test_a_term_that_is_unidentified_at_one_quantile_is_refused(solver):
    model = pq.PanelQR("y ~ x + z", small_panel(), "id", quantiles=TAILS, effects="by_quantile")
    with pytest.raises(pq.DataError, match="effects absorb z, and the penalty"):
        model.fit(pq.Custom(on_the_tails, 0.2), solver=solver)
    on_the_median = pq.Custom(lambda a: cp.sum_squares(a[:, 1]), 0.2)
    fit = model.fit(pq.Custom(on_the_tails, 0.2) + on_the_median, solver=solver)
    assert fit.rests_on_penalty == ["z"]


@pytest.mark.parametrize(
    ("right", "penalty", "options", "message"),
    [
        # The slopes' penalty leaves out the median, where the free effects absorb z.
        ("z", pq.Custom(on_the_tails, on="slopes"), {"effects": "by_quantile"}, "absorb z"),
        # It ties z to half, but their sum is free.
        ("z + half", pq.Custom(lambda b: cp.norm1(b[1] - b[2]), on="slopes"), {}, "z and half"),
        # It separates x from its double only in the tails.
        ("I(2 * x)", pq.Custom(on_the_tails, on="slopes"), {}, "collinear with other columns"),
        # A loss that is compiled with the penalty does not count as part of it.
        (
            "year | year",
            pq.Custom(bends, on="year"),
            {"loss": pq.CustomLoss(lambda r, tau: cp.abs(r) ** 1.5)},
            "absorb year",
        ),
        # The first block could absorb half too, but only the second does so at no cost.
        ("half | half", pq.L1() + pq.Custom(lambda a: cp.abs(cp.sum(a)), on="half"), {}, "half"),
    ],
)
def test_other_directions_in_the_null_space_are_refused(right, penalty, options, message):
    model = pq.PanelQR(f"y ~ x + {right}", small_panel(), "id", quantiles=TAILS, **options)
    with pytest.raises(pq.DataError, match=message):
        model.fit(penalty)


def test_a_model_whose_every_term_is_absorbed_is_refused(wages):
    model = pq.PanelQR("lwage ~ educ | nr + nr[educ]", wages, drop_absorbed=True)
    with pytest.raises(pq.DataError, match="absorb every term"):
        model.fit(pq.L1(0.5))


@pytest.mark.parametrize("v", ["date", "month", "seconds"])
@pytest.mark.parametrize("more", ["", "+ firm"])
def test_slopes_far_from_zero_are_predicted_where_they_are_identified(v, more):
    rng, (i, t) = np.random.default_rng(0), np.divmod(np.arange(240), 8)
    x, y = rng.normal(size=(2, 240))
    data = pd.DataFrame({"id": i, "firm": rng.integers(6, size=240), "x": x, "y": y})

    def at(days):
        date = pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D")
        return data.assign(date=date, month=202001 + days, seconds=1.7e9 + 86400 * days)

    t = np.where(i == 0, 3, t)  # the first individual's slope is not identified
    fit = pq.PanelQR(f"y ~ x + {v} | id + id[{v}] {more}", at(t)).fit()
    assert_allclose(fit.predict(at(t)), fit.fitted_values, atol=1e-7, equal_nan=False)
    assert (fit.predict(at(t + 1))[0.5].isna() == (i == 0)).all()


@pytest.mark.parametrize("kind", [pq.PanelLS, pq.PanelQR, pq.LocationScale])
def test_a_new_individual_is_predicted_beside_a_second_block(wages, kind):
    new = wages.head(1).assign(nr=-1)
    fit = kind("lwage ~ union | nr + year", wages).fit()
    seen = fit.fitted_values.iloc[0, 0] - np.ravel(fit.effects.loc[wages.nr[0]])[0]
    assert fit.predict(new, unseen="zero").iloc[0, 0] == pytest.approx(seen)
    dummies = kind("lwage ~ union + C(year) | nr", wages).fit()
    assert dummies.predict(new, unseen="zero").iloc[0, 0] == pytest.approx(seen, abs=1e-3)


def test_a_new_worker_is_not_predicted_if_the_firms_are_not_connected(panel):
    data = panel.assign(firm=panel.index % 2 + 2 * (panel.id % 2))
    fit = pq.PanelLS("y ~ x | id + firm", data).fit()
    assert fit.predict(data.assign(id=-1), unseen="zero").isna().all(axis=None)
    assert fit.predict(data.assign(id=-1, firm=-1), unseen="zero").notna().all(axis=None)
