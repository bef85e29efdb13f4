"""A researcher's own penalty: solved correctly, resampled correctly, or refused by name."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pqr_cvx as pq


@pytest.fixture
def model(panel):
    return pq.PanelQR("y ~ x + v", panel, "id", quantiles=[0.3, 0.6], weights="w")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda a: cp.sum(cp.sqrt(cp.abs(a))), "is not convex"),
        (lambda a: -cp.norm1(a), "is not convex"),
        (lambda a: cp.abs(a), "must return one cvxpy scalar"),
        (lambda a: 3.0, "must return one cvxpy scalar"),
        (lambda a: np.abs(a).sum(), "failed on a cvxpy variable"),
        (lambda a: a.abs().sum(), "failed on a cvxpy variable"),
        (lambda a: cp.norm1(a - np.ones(118)), r"failed on a cvxpy variable of shape \(24,\)"),
    ],
)
def test_a_faulty_term_of_a_sum_is_named(model, function, message):
    penalty = pq.L1() + pq.Custom(function, 2, name="Mine")
    for call in (model.fit, model.problem, model.path):
        with pytest.raises(pq.PenaltyError, match=rf"^Mine\(2\) {message}"):
            call(penalty)


def test_a_cone_with_highs_is_refused_before_highs_starts(model, monkeypatch):
    monkeypatch.setattr("highspy.Highs", None)
    with pytest.raises(pq.SolverError, match="needs cones"):
        model.fit(pq.Custom(cp.norm2), solver="highs")


rng = np.random.default_rng(2)
D, WEIGHT = rng.normal(size=(9, 24)) * (rng.random((9, 24)) < 0.5), rng.uniform(0.5, 2, 9)
DENSE = {
    "weighted": lambda a: cp.sum(cp.abs(cp.multiply(WEIGHT, D @ a))),
    "halved": lambda a: cp.sum(cp.abs(0.5 * (1 - D @ a))),
    "on the right": lambda a: cp.sum(cp.abs(0.5 * (a @ D.T))),
    "vector": lambda a: cp.abs(0.5 * (D[0] @ a - 1)) + cp.norm1(a),
    "nested": lambda a: cp.sum(cp.pos(2 * (D.T @ (D @ a)))),
    "maximum": lambda a: cp.max(cp.abs(0.5 * (D @ a))),
}


@pytest.mark.parametrize("function", DENSE.values(), ids=DENSE)
def test_dense_matrices_do_not_mislead_highs(model, panel, function):
    # Clarabel takes no inferred bounds, so a problem written by hand is a safe reference.
    a, b = cp.Variable(24), cp.Variable((3, 2))
    X, who = np.c_[np.ones(len(panel)), panel[["x", "v"]]], pd.factorize(panel.id)[0]
    residuals = {tau: panel.y.to_numpy() - a[who] - X @ b[:, k] for k, tau in enumerate([0.3, 0.6])}
    loss = sum(
        panel.w.to_numpy() @ cp.maximum(t * r, (t - 1) * r) / 2 for t, r in residuals.items()
    )
    with np.errstate(invalid="ignore"):
        expected = cp.Problem(cp.Minimize(loss + 0.7 * function(a))).solve("CLARABEL")
    penalty = pq.Custom(function, 0.7)
    assert model.fit(penalty, solver="highs").objective == pytest.approx(expected, rel=1e-7)
    assert model.problem(penalty).solve("HIGHS") == pytest.approx(expected, rel=1e-7)


class ByCost(pq.Penalty):
    def expression(self, effects, panel):
        return cp.norm1(cp.multiply(panel.per_entity("cost"), effects))


def test_per_individual_weights_follow_their_individuals_in_the_bootstrap(panel, lp, draw):
    cost, copies = panel.groupby("id").cost.first(), draw(panel)
    model = pq.PanelQR("y ~ x + v", panel, "id", "t", quantiles=[0.3, 0.6], weights="w")
    draws, lam = model.fit(ByCost(0.6)).bootstrap(2).draws, 0.6 * copies.groupby("id").cost.first()
    by_hand = lp(copies, ["x", "v"], [0.3, 0.6], lam=lam.to_numpy(), weights="w")[1]
    assert_allclose(draws.iloc[-1], by_hand.ravel(), atol=1e-5)
    for weights in ("cost", cost[::-1], cost.to_dict()):
        assert_allclose(model.fit(pq.L1(0.6, weights=weights)).bootstrap(2).draws, draws, atol=1e-6)


def test_edges_follow_their_individuals_in_a_resample(model):
    resample = model.panel.take(np.array([2, 0, 0, 5]))
    stated = pq.Fused(edges=[(100, 114), (107, 135)]).expression(
        cp.Constant([1, 10, 100, 7]), resample
    )
    assert stated.value == pytest.approx((9 + 99) / 4)


POSITIONAL = {
    "weights": lambda a: cp.norm1(cp.multiply(np.linspace(1, 2, 24), a)),
    "one individual": lambda a: cp.norm1(a) + cp.abs(a[3]),
    "centres": lambda a: cp.sum_squares(a - np.arange(24) / 100),
}


@pytest.mark.parametrize("function", POSITIONAL.values(), ids=POSITIONAL)
def test_data_tied_to_positions_is_refused_by_everything_that_resamples(model, function):
    penalty = pq.L2(0.1) + pq.Custom(function, name="Mine")
    fit, message = model.fit(penalty), r"(?s)Mine\(1\) changes when individuals.*per_entity"
    for call in (fit.bootstrap, fit.test_shrinkage_bias):
        with pytest.raises(pq.PenaltyError, match=message):
            call(reps=5)
    with pytest.raises(pq.PenaltyError, match=message):
        model.select(penalty, "lamarche", lams=[1, 2])


def test_a_chain_by_position_is_a_graph_that_no_draw_reorders(model):
    assert "weighted bootstrap" in str(model.fit(pq.Custom(cp.tv)).bootstrap(3))


def test_an_edited_closure_is_not_served_from_a_cache(model):
    scale = np.ones(24)
    penalty = pq.Custom(lambda a: cp.norm1(cp.multiply(scale, a)), 0.2)
    for value in (1, 3):
        scale[:] = value
        assert model.fit(penalty).objective == pytest.approx(
            model.fit(pq.L1(0.2 * value)).objective
        )


@pytest.mark.parametrize(
    ("constraints", "message"),
    [(lambda v: [v.coef("x") > 0], ">=, <= or =="), (lambda v: None, "Constraint 1 is not")],
)
def test_a_faulty_constraint_is_explained(panel, constraints, message):
    with pytest.raises(pq.PenaltyError, match=message):
        pq.PanelQR("y ~ x", panel, "id", constraints=constraints).fit()


@pytest.mark.parametrize("solver", ["auto", "clarabel"])
def test_an_expression_that_reads_lam_follows_it_along_a_path(model, solver):
    class Tied(pq.Penalty):
        def expression(self, effects, panel):
            return cp.sum(cp.huber(effects, self.lam))

    lams = [0.05, 0.2, 2.0]
    written_out = {lam: pq.Custom(lambda a, lam=lam: cp.sum(cp.huber(a, lam)), lam) for lam in lams}
    expected = [model.fit(penalty).objective for penalty in written_out.values()]
    assert_allclose([fit.objective for fit in model.path(Tied(), lams, solver=solver)], expected)
