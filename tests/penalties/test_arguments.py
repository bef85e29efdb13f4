"""The options of the built-in penalties."""

import numpy as np
import pandas as pd
import pytest

import pqr_cvx as pq


@pytest.fixture
def model(panel):
    return pq.PanelQR("y ~ x + v", panel, "id")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pq.L1(np.nan), "finite number"),
        (lambda: pq.L1([1, 2]), "finite number"),
        (lambda: pq.L1() * -1, "zero or more"),
        (lambda: pq.L1(on="betas"), 'on="slopes" or on="effects"'),
        (lambda: pq.L1(weights=np.ones(24)), "need labels"),
        (lambda: pq.L1(weights={100: 1.0}), "No value for id = 107"),
        (lambda: pq.L1(weights="x"), "x varies within id"),
        (lambda: pq.L1(weights="z"), "zero or more"),
        (lambda: pq.L1(weights="region"), "finite numbers"),
        (lambda: pq.L1(weights={"x": 1}, on="slopes"), "no value for v"),
        (lambda: pq.GroupLasso(), "needs groups="),
        (lambda: pq.Fused(edges=[(100, 5)]), r"edge \(100, 5\) names an individual"),
        (lambda: pq.Fused(edges=[(100, 107, 1), (107, 100, 2)]), "two different weights"),
        (lambda: pq.Fused(edges=[100, 107]), "pairs"),
        (lambda: pq.Fused(edges=[(100, 107)], neighbours=2), "not both"),
        (lambda: pq.Fused(initial="z"), "no effect"),
        (lambda: pq.Custom(0.5), "function first"),
    ],
)
def test_a_penalty_that_cannot_be_meant_is_refused(model, make, message):
    with pytest.raises(pq.PqrError, match=message):
        model.fit(make())


def test_all_pairs_fusion_of_a_large_panel_names_the_way_out():
    model = pq.PanelQR("y ~ x", pq.simulate.Design(n=2001, T=2).draw(), "id")
    with pytest.raises(pq.PenaltyError, match=r"2,000 individuals.*neighbours=5"):
        model.fit(pq.Fused())


def test_edges_may_be_held_in_any_container_and_reused(model):
    triples = [(100, 107, 2.0), (114, 121, 2.0)]
    expected = model.fit(pq.Fused(20, edges=[t[:2] for t in triples])).objective
    by_pair = {t[:2]: t[2] for t in triples}
    for edges in (iter(triples), set(triples), np.array(triples), pd.DataFrame(triples), by_pair):
        path = model.path(pq.Fused(edges=edges), [0, 5, 10])
        assert path[2].objective == pytest.approx(expected)


def test_scaling_a_sum_scales_each_term(model):
    doubled = 2 * (pq.L1(0.1) + pq.L2(0.2))
    assert repr(doubled) == "L1(0.2) + L2(0.4)"
    assert model.fit(doubled).objective == pytest.approx(
        model.fit(pq.L2(0.4) + pq.L1(0.2)).objective
    )


def test_a_pooled_model_has_no_effects_to_penalize(panel):
    with pytest.raises(pq.PenaltyError, match='on="slopes"'):
        pq.QuantReg("y ~ x", panel).fit(pq.L1())
