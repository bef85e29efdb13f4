"""How panels are drawn, and which scheme a method gets."""

import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import pqr_cvx as pq
from pqr_cvx.experiments.coverage import schemes as designs
from pqr_cvx.inference import clusters
from pqr_cvx.inference.resampling import Counts, Pairs, Weights, scheme_for

IDS = 100 + 7 * np.arange(24)
CHAIN = np.c_[IDS[:-1], IDS[1:]]


class Chain(pq.Penalty):
    def expression(self, effects, panel):
        return cp.sum_squares(cp.diff(effects[panel.entities.argsort()]))


class Relative(pq.Penalty):
    """A sum over individuals, whose weights depend on who else is in the sample."""

    def expression(self, effects, panel):
        cost = panel.per_entity("cost")
        return cp.norm1(cp.multiply(cost / cost.mean(), effects))


def lava(a):
    sparse = cp.Variable(a.shape)
    return cp.norm1(sparse) + cp.sum_squares(a - sparse)


def chosen(fit, cluster=None):
    method = fit.method.replace(start=fit.estimate)
    return scheme_for(method, fit.panel, clusters.clusterings(fit.panel, cluster)[0])


@pytest.mark.parametrize(
    ("penalty", "scheme"),
    [
        (None, Counts),
        (pq.L1(0.3) + pq.L2(0.1), Counts),
        (pq.Custom(lava, 0.3), Counts),
        (pq.AdaptiveL1(0.3), Counts),
        (Relative(0.3), Pairs),
        (pq.GroupLasso(0.3, groups="cost"), Counts),
        (pq.GroupLasso(0.3, groups=dict(zip(IDS, IDS % 6, strict=True))), Pairs),
        (pq.Fused(1), Pairs),
        (pq.Fused(1, neighbours=2), Pairs),
        (pq.Fused(3, edges=CHAIN), Weights),
        (pq.Fused(3, edges=CHAIN, adaptive=1) + pq.L1(0.1), Weights),
        (Chain(0.3), Weights),
    ],
    ids=repr,
)
def test_the_scheme_suits_the_penalty(panel, penalty, scheme):
    assert type(chosen(pq.PanelQR("y ~ x", panel, "id", weights="w").fit(penalty))) is scheme


@pytest.mark.parametrize("cluster", [None, "region"])
def test_counts_give_the_draws_of_copies_with_nested_and_crossed_blocks(panel, cluster):
    model = pq.PanelQR("y ~ x | id[x] + region:t + kind", panel, "id", quantiles=[0.3, 0.6])
    fit = model.fit(sum((pq.L2(1, on=on) for on in ("id[x]", "region:t", "kind")), pq.L2(0.5)))
    counts = chosen(fit, cluster)
    assert type(counts) is Counts
    for seed in (1, 2):
        one, other = (
            fit.method(scheme.draw(np.random.default_rng(seed)))
            for scheme in (counts, Pairs(fit.panel, counts.clusters))
        )
        assert one.objective == pytest.approx(other.objective, rel=1e-6)
        assert_allclose(one.params[1], other.params[1], atol=1e-3)


def test_data_held_by_position_is_refused(panel):
    group = np.arange(24) % 4
    means = pq.Custom(lambda a: cp.norm1(a - cp.Variable(4)[group]), 0.5)
    capped = pq.PanelQR("y ~ x", panel, "id", constraints=lambda v: [v.effects[0] <= 99])
    for fit in (pq.PanelQR("y ~ x", panel, "id").fit(means), capped.fit()):
        with pytest.raises(pq.PenaltyError, match="changes when individuals are reordered"):
            fit.bootstrap(5)


@pytest.mark.parametrize(
    ("penalty", "options", "message"),
    [
        (pq.Custom(cp.norm2), {"scheme": "weights"}, "ties 24 levels together"),
        (pq.Custom(lambda a: cp.norm1(cp.diff(a, 2))), {}, "Nor can they be drawn"),
        (pq.Fused(edges=CHAIN), {"scheme": "pairs"}, "deletes over a third"),
        (None, {"scheme": "pairs", "cluster": "t"}, "split individuals"),
        (None, {"scheme": "wild"}, "scheme must be one of"),
        (None, {"block": 2}, "block= counts periods"),
        (None, {"cluster": "region", "block": 2}, "must be the model's time="),
        (None, {"cluster": "t", "block": 4}, "at least two"),
        (None, {"cluster": ["id", "t", "kind"]}, "one column, or two"),
    ],
)
def test_a_scheme_that_would_mislead_is_refused(panel, penalty, options, message):
    with pytest.raises(pq.PqrError, match=message):
        pq.PanelQR("y ~ x", panel, "id", "t").fit(penalty).bootstrap(5, **options)


def test_weights_for_blocks_are_exponential_and_fade_with_distance(panel):
    rows = pq.PanelQR("y ~ x", panel, "id", "t").panel
    scheme, rng = Weights(rows, clusters.clusterings(rows, "t", 3)[0]), np.random.default_rng(0)
    longest = rows.entity == rows.sizes.argmax()
    weights = np.array([scheme.draw(rng).weights[longest] for _ in range(4000)])
    assert_allclose(weights.mean(axis=0), 1, atol=0.06)
    assert_allclose(np.cov(weights.T)[0], [1, 2 / 3, 1 / 3, 0, 0, 0, 0], atol=0.1)


@pytest.mark.parametrize("options", [{"cluster": "kind"}, {"cluster": ["id", "t"], "block": 2}])
def test_weighted_draws_ignore_row_order_labels_and_workers(panel, options):
    other = panel.sample(frac=1, random_state=0).assign(
        id=lambda d: -d.id, kind=lambda d: d.kind.map({"a": 3, "b": 1, "c": 2})
    )
    one, two = (
        pq.PanelLS("y ~ x", data, "id", "t").fit().bootstrap(8, n_jobs=jobs, **options).std_errors
        for data, jobs in ((panel, 1), (other, 2))
    )
    assert one.loc["x"].notna().all()
    assert_allclose(one, two, rtol=1e-5)


def test_the_two_way_bootstrap_agrees_with_the_formula_under_common_shocks():
    fit = pq.PanelLS("y ~ x + m", designs.COMMON.draw(0), "id", "t").fit()
    drawn, formula = fit.bootstrap(100, cluster=["id", "t"]), fit.asymptotic(cluster=["id", "t"])
    assert_allclose(drawn.std_errors[1:], formula.std_errors[1:], rtol=0.25)
    assert drawn.std_errors.loc["m", "mean"] > 3 * fit.asymptotic().std_errors.loc["m", "mean"]
    with pytest.raises(pq.InferenceError, match="one set of them"):
        drawn.conf_int(method="percentile")


def test_on_a_graph_a_time_invariant_regressors_error_is_near_its_spread():
    penalty = pq.Fused(10, edges=designs.EDGES)
    fits = [pq.PanelQR("y ~ x + z", designs.LATTICE.draw(k), "id").fit(penalty) for k in range(100)]
    claimed = [
        fit.bootstrap(25, seed=k).std_errors.loc["z", 0.5] for k, fit in enumerate(fits[:12])
    ]
    spread = np.std([fit.params.loc["z", 0.5] for fit in fits])
    assert np.mean(claimed) == pytest.approx(spread, rel=0.2)
