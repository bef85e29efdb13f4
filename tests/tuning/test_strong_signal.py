"""Adding a huge multiple of x to y moves that slope, and nothing that is read off the errors."""

import pytest

import pqr_cvx as pq


def steeper(data, slope):
    return data.assign(y=data.y + slope * data.x)


@pytest.fixture
def data():
    return pq.simulate.Design(n=40, T=7).draw(1)


@pytest.mark.parametrize("slope", [1e2, 1e4])
@pytest.mark.parametrize("by", ["bic", "cv"])
def test_a_rule_chooses_the_same_lambda(data, slope, by):
    plain, steep = (pq.PanelQR("y ~ x", d, "id", "t") for d in (data, steeper(data, slope)))
    assert steep.select(pq.L1(), by).lam == plain.select(pq.L1(), by).lam


@pytest.mark.parametrize("by", ["bic", "cv"])
def test_a_rule_ignores_how_wild_an_outcome_is(data, by):
    def curve(value):
        wild = data.assign(y=data.y.mask(data.index == 3, value))
        return pq.PanelQR("y ~ x", wild, "id", "t").select(pq.L1(), by).curve.criterion.tolist()

    assert curve(1e9) == pytest.approx(curve(500), abs=1e-6)


def test_standard_errors_and_zero_effects_stay(data):
    def read(d):
        spread = pq.QuantReg("y ~ x", d).fit().asymptotic().std_errors.loc["x", 0.5]
        return spread, pq.PanelQR("y ~ x", d, "id").fit(pq.L1(1.3)).zero_effects

    assert read(steeper(data, 1e6)) == pytest.approx(read(data), rel=1e-4)


def test_planted_groups_are_still_found():
    data = pq.simulate.Design(n=30, T=60, effects="grouped").draw(1)
    groups = pq.GroupedQR("y ~ x", steeper(data, 1e6), "id").fit().groups
    assert groups.tolist() == [0] * 10 + [1] * 10 + [2] * 10
