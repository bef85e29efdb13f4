"""Every penalty on every kind of block, and a penalty's own variables."""

import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import pqr_cvx as pq

pytestmark = pytest.mark.filterwarnings("ignore:The choice is at the edge")
KINDS = {
    "L1": pq.L1,
    "SCAD": pq.SCAD,
    "Fused": pq.Fused,
    "adaptive": lambda on: pq.Fused(on=on, neighbours=1, adaptive=1),
    "Custom": lambda on: pq.Custom(lambda a: cp.sum(cp.huber(a, 0.1)), on=on),
}
FORMULAS = {"kind": "y ~ x | id + kind", "id[x]": "y ~ x | id[x]", "slopes": "y ~ x + v"}
MODELS = [
    pq.PanelLS,
    lambda *data: pq.PanelQR(*data, quantiles=[0.3, 0.6]),
    lambda *data: pq.PanelQR(*data, quantiles=0.7, loss=pq.Expectile()),
]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("on", FORMULAS)
def test_the_default_path_runs_from_free_values_to_none_left(panel, on, kind):
    make = MODELS[([*KINDS].index(kind) + [*FORMULAS].index(on)) % 3]  # each meets every other
    model, penalty = make(FORMULAS[on], panel, "id"), KINDS[kind](on=on)
    path = model.path(penalty)
    free, last = (fit.params[1:] if on == "slopes" else fit.blocks[on] for fit in path[::24])
    assert path[0].objective == pytest.approx(model.fit().objective)
    assert np.ptp(last, axis=0).max() < 0.05 * np.ptp(free, axis=0).max()
    ax = path.plot_effects()
    assert len(ax.lines if on == "slopes" else ax.collections[0].get_segments()) == free.size
    assert model.select(penalty, lams=path.lams[::8], folds=2).lam in path.lams


def test_edges_name_a_blocks_levels_or_the_slopes(panel):
    model = pq.PanelLS("y ~ x + v + w | id + kind", panel, "id")
    fit = model.fit(
        pq.Fused(1e4, edges=[("a", "c")], on="kind")
        + pq.Fused(1e4, edges=[("x", "w")], on="slopes")
    )
    merged = panel.assign(kind=panel.kind.replace("c", "a"))
    expected = pq.PanelLS("y ~ I(x + w) + v | id + kind", merged, "id").fit()
    assert_allclose(fit.fitted_values, expected.fitted_values, atol=1e-5)


@pytest.mark.parametrize(
    ("n", "penalty", "options"),
    [
        (700, pq.Fused(), {"quantiles": np.arange(1, 10) / 10, "effects": "by_quantile"}),
        (4000, pq.Fused(neighbours=2000), {}),
    ],
)
def test_too_many_differences_are_refused(n, penalty, options):
    model = pq.PanelQR("y ~ x", pq.simulate.Design(n=n, T=2).draw(), "id", **options)
    for call in (model.fit, model.path, model.select):
        with pytest.raises(pq.PenaltyError, match="the limit is 2,000,000"):
            call(penalty)


def test_a_free_centre_is_the_mean_of_the_effects(panel):
    around = pq.Custom(lambda a: cp.sum_squares(a - cp.Variable(name="centre")), 0.5)
    fit = pq.PanelQR("y ~ x", panel, "id").fit(around)
    assert fit.blocks["centre"] == pytest.approx(fit.effects.mean(), abs=1e-6)


def test_the_sparse_part_of_a_lava_penalty_is_soft_thresholded(panel):
    def lava(a):
        spikes = cp.Variable(a.shape, name="spikes")
        return cp.norm1(spikes) + cp.sum_squares(a - spikes)

    fit = pq.PanelQR("y ~ x", panel, "id").fit(pq.Custom(lava, 0.5))
    expected = np.sign(fit.effects) * (fit.effects.abs() - 0.5).clip(lower=0)
    assert (fit.blocks["spikes"] - expected).abs().max() < 1e-4


def test_a_subclass_of_l1_is_not_trusted_to_hold_a_trend():
    class Bends(pq.L1):
        def expression(self, effects, panel):
            return cp.norm1(cp.diff(effects, 2))

    model = pq.PanelQR("y ~ x + I(1.0 * t) | t", pq.simulate.Design(n=20).draw(0), "id")
    with pytest.raises(pq.DataError, match="the penalty does not change"):
        model.fit(Bends(on="t"))
