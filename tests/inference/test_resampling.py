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


class BySize(pq.Penalty):
    def expression(self, effects, panel):
        return cp.norm1(cp.multiply(panel.per_entity("cost") * panel.sizes, effects))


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
        (BySize(0.3), Counts),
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
        (None, {"cluster": ["id", "t", "kind"]}, "names one column"),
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


def test_on_a_graph_a_time_invariant_regressors_error_is_a_little_over_its_spread():
    penalty = pq.Fused(10, edges=designs.EDGES)
    fits = [pq.PanelQR("y ~ x + z", designs.LATTICE.draw(k), "id").fit(penalty) for k in range(100)]
    claimed = [
        fit.bootstrap(25, seed=k, conventional=True).std_errors.loc["z", 0.5]
        for k, fit in enumerate(fits[:12])
    ]
    spread = np.std([fit.params.loc["z", 0.5] for fit in fits])
    assert 0.95 < np.mean(claimed) / spread < 1.35  # the pigeonhole bootstrap is conservative


def mean_check(r, tau):
    return (cp.abs(r) / 2 + (tau - 0.5) * r) / r.size


def worst_rows(r, tau):
    return cp.sum_largest(cp.abs(r), min(24, r.size)) / r.size + 0 * r


class Rescaled(pq.Penalty):
    """Ridge on any block, times a function of the panel that it sees."""

    def __init__(self, factor, on="effects"):
        super().__init__(0.4, on=on)
        vars(self)["factor"] = factor

    def expression(self, effects, panel):
        return cp.sum(cp.multiply(self.factor(panel), cp.square(effects)))


def cost(panel):
    return panel.per_entity("cost")


DEPEND_ON_THE_SAMPLE = {
    "a mean loss": (pq.CustomLoss(mean_check), pq.L2(0.004)),
    "a bandwidth in N": (pq.CustomLoss(lambda r, tau: cp.huber(r, 5 * r.size**-0.4)), pq.L2(0.4)),
    "a loss that couples rows": (pq.CustomLoss(worst_rows), pq.L2(0.4)),
    "weights over their maximum": (None, Rescaled(lambda p: cost(p) / cost(p).max())),
    "weights above the median": (None, Rescaled(lambda p: 0.1 + (cost(p) > np.median(cost(p))))),
    "a penalty per row": (None, Rescaled(lambda p: 100 / len(p.y))),
    "standardised slopes": (None, pq.L2(0.4) + Rescaled(lambda p: 20 * p.X[:, 1].var(), "slopes")),
    "steps that read all sizes": (None, pq.Reweighted(lambda s: 1 / (s + s.mean() + 0.1), 0.3)),
}


@pytest.mark.parametrize("name", DEPEND_ON_THE_SAMPLE)
def test_a_draw_is_the_fit_to_the_copied_data(panel, draw, name):
    loss, penalty = DEPEND_ON_THE_SAMPLE[name]
    options = {"weights": "w"} if loss is None else {"loss": loss}
    fit, copied = (
        pq.PanelQR("y ~ x", data, "id", "t", **options).fit(penalty)
        for data in (panel, draw(panel))
    )
    assert type(chosen(fit)) is Pairs
    drawn = fit.bootstrap(2).draws["x"].iloc[-1].item()
    assert drawn == pytest.approx(copied.params.loc["x"].item(), abs=1e-4)


def test_draws_under_a_loss_that_couples_rows_match_cvxpy(panel, draw):
    data, (a, c, b) = draw(panel), (cp.Variable(24), cp.Variable(), cp.Variable())
    r = data.y.to_numpy() - a[data.id.to_numpy()] - c - b * data.x.to_numpy()
    objective = cp.sum_largest(cp.abs(r), 24) + 0.4 * cp.sum_squares(a)
    cp.Problem(cp.Minimize(objective)).solve(solver="CLARABEL")
    fit = pq.PanelQR("y ~ x", panel, "id", "t", loss=pq.CustomLoss(worst_rows)).fit(pq.L2(0.4))
    assert fit.bootstrap(2).draws["x"].iloc[-1].item() == pytest.approx(b.value, abs=1e-4)
    with pytest.raises(pq.InferenceError, match="not a sum of one function over the rows"):
        fit.bootstrap(2, scheme="weights")


def test_weighted_draws_of_a_mean_loss_are_those_of_the_sum(panel):
    mean = pq.PanelQR("y ~ x", panel, "id", loss=pq.CustomLoss(mean_check))
    fits = mean.fit(pq.L2(0.4 / len(panel))), pq.PanelQR("y ~ x", panel, "id").fit(pq.L2(0.4))
    one, other = (fit.bootstrap(4, scheme="weights").draws for fit in fits)
    assert_allclose(one, other, atol=1e-4)


def test_a_loss_that_holds_data_by_position_is_not_resampled(panel):
    fading = pq.CustomLoss(lambda r, tau: cp.multiply(np.linspace(1, 2, r.size), cp.abs(r)))
    with pytest.raises(pq.InferenceError, match="changes when the rows are reordered"):
        pq.PanelQR("y ~ x", panel, "id", loss=fading).fit().bootstrap(2)


class NormByLabel(pq.Penalty):
    """The sum of Euclidean norms over the groups of levels that share a value of ``column``."""

    def __init__(self, column, on="effects"):
        super().__init__(0.7, on=on)
        vars(self)["column"] = column

    def expression(self, effects, panel):
        labels = panel.per_entity(self.column)
        return sum(cp.norm2(effects[labels == label]) for label in set(labels))


@pytest.mark.parametrize("ids", [lambda i: i, lambda i: "no. " + i.astype(str)], ids=["int", "str"])
def test_copies_of_an_individual_have_ids_of_their_own(panel, draw, ids):
    panel["id"] = ids(panel.id)
    fit, copied = (
        pq.PanelQR("y ~ x | id:t", data, "id", "t").fit(NormByLabel("id", on="id:t"))
        for data in (panel, draw(panel))
    )
    drawn = fit.bootstrap(2).draws["x"].iloc[-1].item()
    assert drawn == pytest.approx(copied.params.loc["x"].item(), abs=1e-4)


def test_copies_of_a_cluster_have_labels_of_their_own():
    data = pq.simulate.Design(n=24, T=5).draw(0).assign(region=lambda d: d.id // 3)
    by_label = NormByLabel("region"), pq.GroupLasso(0.7 / np.sqrt(3), groups="region")
    one, other = (
        pq.PanelQR("y ~ x", data, "id").fit(penalty).bootstrap(4, cluster="region").draws["x"]
        for penalty in by_label
    )
    assert_allclose(one, other, atol=1e-4)  # the group lasso's √size makes it indifferent


@pytest.mark.parametrize(
    "look_up",
    [lambda ids: [{i: 1 + i % 3 for i in IDS}[i] for i in ids], lambda ids: 1 + ids % 3],
    ids=["dict", "arithmetic"],
)
def test_a_penalty_that_needs_the_values_of_the_ids_keeps_them(panel, look_up):
    model = pq.PanelQR("y ~ x", panel, "id", weights="w")
    by_id = Rescaled(lambda p: look_up(p.per_entity("id"))) + pq.Fused(0.5)
    weighted = pq.L2(0.4, weights={i: 1 + i % 3 for i in IDS}) + pq.Fused(0.5)
    one, other = (model.fit(penalty).bootstrap(3).draws["x"] for penalty in (by_id, weighted))
    assert_allclose(one, other, atol=1e-4)
