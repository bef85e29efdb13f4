"""``on=`` names terms, several blocks or a matrix. Each fit is checked against plain cvxpy."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pqr_cvx as pq

TAUS = [0.3, 0.7]


def check(r, tau):
    return cp.sum(cp.pos(r) + (tau - 1) * r)


def optimum(objective):
    return cp.Problem(cp.Minimize(objective)).solve(solver=cp.CLARABEL)


@pytest.fixture
def cells():
    """Eight individuals in six periods, with five cells missing."""
    rng = np.random.default_rng(0)
    x, z, u = rng.normal(size=(3, 8, 6))
    L = 3 * np.outer(rng.normal(size=8), rng.normal(size=6))
    return pq.simulate.frame(x + L + u, x=x, z=z).drop([1, 8, 20, 21, 47]).reset_index(drop=True)


def test_a_term_stands_for_all_its_columns(panel):
    model = pq.QuantReg("y ~ v + bs(x, df=7) + z", panel, quantiles=TAUS)
    roughness = pq.Custom(lambda b: cp.sum_squares(cp.diff(b, 2)), 0.7, on="bs(x, df=7)")
    X, b = model.panel.X, cp.Variable((10, 2))
    loss = sum(check(model.panel.y - X @ b[:, k], tau) / 2 for k, tau in enumerate(TAUS))
    expected = optimum(loss + 0.7 * cp.sum_squares(cp.diff(b[2:9], 2)))
    assert model.fit(roughness).objective == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("kind", [pq.L1, pq.L2, pq.SCAD, pq.AdaptiveL1])
def test_a_list_of_terms_is_a_zero_weight_on_the_others(panel, kind):
    model = pq.PanelQR("y ~ x + C(kind) + v", panel, "id", quantiles=TAUS)
    named = model.fit(kind(3, on=["v", "C(kind)"], weights={"v": 2, "C(kind)": 1}))
    weighted = model.fit(kind(3, on="slopes", weights={"x": 0, "v": 2, "C(kind)": 1}))
    assert named.objective == pytest.approx(weighted.objective, rel=1e-6)


def test_groups_and_edges_are_keyed_by_the_named_terms(panel):
    model = pq.QuantReg("y ~ x + z + v", panel)
    fused = model.fit(pq.Fused(1e4, edges=[("x", "v")], on=["v", "x"])).params[0.5]
    assert fused.x == pytest.approx(fused.v)
    grouped = model.fit(pq.GroupLasso(1e4, groups={"x": 0, "v": 0}, on=["x", "v"])).params[0.5]
    assert grouped.x == grouped.v == 0 != grouped.z


def test_a_term_that_the_penalty_leaves_out_is_still_refused(panel):
    with pytest.raises(pq.DataError, match="z does not vary"):
        pq.PanelQR("y ~ x + z", panel, "id").fit(pq.L1(on="x"))


def breaks(a, b):
    return cp.sum(cp.norm(cp.hstack([cp.diff(a), cp.diff(b)]), axis=1))


def test_a_penalty_spans_two_blocks(cells):
    model = pq.QuantReg("y ~ x + z | t[x] + t[z]", cells, "id", "t")
    t, c, a, b = cells.t.to_numpy(), cp.Variable(), cp.Variable((6, 1)), cp.Variable((6, 1))
    fitted = c + cp.multiply(a[t, 0], cells.x.values) + cp.multiply(b[t, 0], cells.z.values)
    expected = optimum(check(cells.y.values - fitted, 0.5) + 0.4 * breaks(a, b))
    fit = model.fit(pq.Custom(breaks, 0.4, on=["t[x]", "t[z]"]))
    assert fit.objective == pytest.approx(expected, rel=1e-6)
    assert_allclose(fit.params.loc["x", 0.5] + fit.blocks["t[x]"], a.value, atol=1e-3)


@pytest.mark.parametrize("options", [{}, {"scheme": "weights"}, {"cluster": "t"}])
def test_a_sum_over_two_blocks_has_the_draws_of_two_penalties(panel, options):
    model = pq.PanelQR("y ~ x | id[x] + t", panel, "id", "t", weights="w")
    one = pq.Custom(lambda a, t, b: sum(map(cp.sum_squares, (a, t, b))), on=["id", "t", "id[x]"])
    three = pq.L2() + pq.L2(on="t") + pq.L2(on="id[x]")
    joint, apart = (model.fit(p).bootstrap(4, **options).draws for p in (one, three))
    assert_allclose(joint, apart, atol=1e-4)


def nuclear_by_hand(data, lam, rows="id"):
    i, b = pd.factorize(data[rows])[0], cp.Variable(2)
    L = cp.Variable((i.max() + 1, 6))
    r = data.y.values - b[0] - b[1] * data.x.values - L[i, data.t.to_numpy()]
    return optimum(check(r, 0.5) + lam * cp.normNuc(L)), b.value, L.value


@pytest.mark.parametrize("block", ["id:t", "t:id"])
def test_missing_cells_of_a_matrix_are_free(cells, block):
    shuffled = cells.sample(frac=1, random_state=0)
    fit = pq.QuantReg(f"y ~ x | {block}", shuffled, "id", "t").fit(pq.Nuclear(1.5, on=block))
    objective, _, L = nuclear_by_hand(cells, 1.5)
    assert fit.objective == pytest.approx(objective, rel=1e-6)
    assert_allclose(fit.matrix(block), L if block == "id:t" else L.T, atol=5e-3)


@pytest.mark.parametrize("block", ["id:t", "t:id"])
def test_the_nuclear_norm_of_a_tall_matrix_keeps_its_value_when_split(block):
    data = pq.simulate.InteractiveDesign(n=135, T=6).draw(seed=1)
    data = data.assign(t=data.t - data.t.min()).drop([3, 400])
    fit = pq.QuantReg(f"y ~ x | {block}", data, "id", "t").fit(pq.Nuclear(5, on=block))
    b, L = cp.Variable(2), cp.Variable((135, 6))
    r = data.y.values - b[0] - b[1] * data.x.values - L[pd.factorize(data.id)[0], data.t.values]
    whole = cp.Problem(cp.Minimize(check(r, 0.5) + 5 * cp.normNuc(L))).solve("SCS", eps=1e-6)
    assert fit.objective == pytest.approx(whole, rel=1e-5)
    assert_allclose(fit.params[0.5], b.value, atol=5e-3)


@pytest.mark.parametrize("n", [8, 128])
def test_a_nuclear_norm_keeps_its_sign_inside_another_atom(n):
    def squared(L):
        return cp.square(cp.normNuc(L) + cp.sum(cp.abs(L)) / 10) / n

    data = pq.simulate.InteractiveDesign(n=n, T=3).draw(seed=2)
    model = pq.QuantReg("y ~ x | id:t", data, "id", "t")
    penalty = pq.Custom(squared, on="id:t", matrix=True)
    whole = model.problem(penalty).solve("SCS", eps=1e-6)
    assert model.fit(penalty).objective == pytest.approx(whole, rel=1e-4)


@pytest.mark.parametrize("block", ["id:t", "t:id"])
def test_each_copy_in_a_draw_has_its_own_line_of_the_matrix(cells, draw, block):
    fit = pq.QuantReg(f"y ~ x | {block}", cells, "id", "t").fit(pq.Nuclear(1.5, on=block))
    assert_allclose(
        fit.bootstrap(2).draws.iloc[-1], nuclear_by_hand(draw(cells), 1.5)[1], atol=2e-3
    )


def test_a_matrix_has_its_rows_in_the_order_of_the_individuals(cells, draw):
    class ByCost(pq.Penalty):
        def expression(self, effects, panel):
            return cp.sum_squares(cp.multiply(panel.per_entity("cost")[:, None], effects))

    def fit(data):
        return pq.QuantReg("y ~ x | id:t", data, "id", "t").fit(ByCost(on="id:t", matrix=True))

    data = cells.assign(cost=1 + cells.id % 3)
    assert_allclose(fit(data).bootstrap(2).draws.iloc[-1], fit(draw(data)).params[0.5], atol=1e-4)


def test_two_penalties_on_a_matrix_share_its_missing_cells(cells):
    model = pq.QuantReg("y ~ x | id:t", cells, "id", "t", quantiles=TAUS)
    smooth = pq.Custom(lambda L: cp.norm1(cp.diff(L, axis=1)), 0.1, on="id:t", matrix=True)
    both = pq.Custom(lambda L: smooth.function(L) / 10 + cp.normNuc(L), on="id:t", matrix=True)
    summed = model.fit(smooth + pq.Nuclear(on="id:t"))
    assert summed.objective == pytest.approx(model.fit(both).objective, rel=1e-6)


def test_cross_validation_completes_the_held_out_cells():
    rng = np.random.default_rng(0)
    data = pq.simulate.frame(5 * np.outer(*rng.normal(size=(2, 16))) + rng.normal(size=(16, 16)))
    model = pq.QuantReg("y ~ 1 | id:t", data, "id", "t")
    free, middle, pooled = model.select(pq.Nuclear(on="id:t"), lams=[0, 1.5, 50]).curve.criterion
    assert middle < 0.7 * min(free, pooled)


@pytest.mark.parametrize(
    ("penalty", "message"),
    [
        (lambda: pq.L1(on="xx"), "no block 'xx', and no such term.*Did you mean 'x'"),
        (lambda: pq.L1(on=[]), "on= names"),
        (lambda: pq.L1(on=["id", "t"]), "Add a penalty for each block"),
        (lambda: pq.SCAD(on=["id", "x"]), "Add a penalty for each block"),
        (lambda: pq.L1(on="t", matrix=True), "takes no matrix="),
        (lambda: pq.Nuclear(on="t"), "two columns"),
        (lambda: pq.Nuclear(on="x"), "two columns"),
    ],
)
def test_a_target_that_does_not_suit_is_refused(cells, penalty, message):
    with pytest.raises(pq.PenaltyError, match=message):
        pq.PanelQR("y ~ x | t", cells, "id").fit(penalty())


@pytest.mark.parametrize("on", [["x", "x"], ["slopes", "z"]])
def test_a_term_named_twice_is_refused(cells, on):
    with pytest.raises(pq.PenaltyError, match="twice"):
        pq.PanelQR("y ~ x + z", cells, "id").fit(pq.L1(1, on=on))
