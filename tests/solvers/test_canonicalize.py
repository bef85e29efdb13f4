"""Canonicalization: affine parts, weights by level, own variables, cones and reuse."""

from dataclasses import replace

import cvxpy as cp
import numpy as np
import pytest
from scipy import sparse

import pqr_cvx as pq
from pqr_cvx.model import cvxpy_internals as internals
from pqr_cvx.solvers import solve
from pqr_cvx.solvers.canonicalize import affine, conic
from pqr_cvx.solvers.canonicalize.penalty_structure import Structure

n, TAUS = 24, [0.3, 0.8]
GROUP = np.arange(n) % 4
STEPS = np.diff(np.eye(n), axis=0)
C = np.random.default_rng(0).normal(size=(4, 3))


def model_of(formula, data, taus=TAUS, **options):
    return pq.PanelQR(formula, data, "id", quantiles=taus, weights="w", **options)


def program_of(formula, data, taus, penalty=None, constraints=None, **options):
    model = model_of(formula, data, taus, constraints=constraints, **options)
    return model.replace(penalty=penalty).program(model.panel)


def coupling(program, block):
    return Structure.of(program).coupling(block)


AFFINE = [
    lambda x: x[1:, ::-1].T - 2,
    lambda x: x[[2, 0, 2], [0, 1, 1]] / np.array([1, 2, 4]),
    lambda x: cp.multiply(C[:3, :1], x) + x[0],
    lambda x: sparse.csr_array(C) @ x @ C[:2],
    lambda x: C[0] @ x + (x @ C[0, :2])[1:] - C[1] @ x[:, 0],
    lambda x: cp.sum(x, axis=0) + cp.sum(x) - cp.mean(x, axis=1, keepdims=True),
    lambda x: cp.vstack([x, np.ones((1, 2)), cp.diff(x, axis=0)]),
    lambda x: cp.hstack([cp.vec(x, order="C"), x[0, 0], cp.concatenate([x[0], -x[1]])]),
]


@pytest.mark.parametrize("function", AFFINE)
def test_an_affine_expression_is_read_as_cvxpy_evaluates_it(function):
    x, z = cp.Variable((3, 2)), np.random.default_rng(1).normal(size=9)
    x.value = z[2:8].reshape(3, 2, order="F")
    assert affine.is_readable(function(x))
    found = affine.read(function(x), {x.id: 2}, 9)
    np.testing.assert_allclose(found.M @ z + found.c, function(x).value.ravel("F"))


def linked(weights):
    """The one weight of a summand's levels, or else the product of the least and the greatest."""
    return weights.min() * weights.max() if np.ptp(weights) else weights[0]


def link_weights(rows, weights):
    return np.array([linked(weights[row != 0]) for row in rows])


def lava(a, s):
    part = cp.Variable(n)
    return s @ cp.square(a - part) + s @ cp.abs(part) / 2


# Each penalty's summands and their weights, written out by hand; and its widest summand.
WEIGHTED = {
    "kinks": (lambda a, s: s @ cp.abs(a - 0.1), 1),
    "one-sided": (lambda a, s: s @ cp.pos(a) + s @ cp.maximum(-2 * a, a / 3, 0.1), 1),
    "huber": (lambda a, s: s @ cp.huber(a, 0.3), 1),
    "power": (lambda a, s: s @ cp.abs(a) ** 1.5, 1),
    "lava": (lava, 1),
    "free centre": (lambda a, s: s @ cp.abs(a - cp.Variable()), 1),
    "group means": (lambda a, s: s @ cp.square(a - cp.Variable(4)[GROUP]), 1),
    "graph": (lambda a, s: link_weights(STEPS, s) @ cp.abs(STEPS @ a), 2),
    "laplacian": (lambda a, s: cp.quad_form(a, (STEPS.T * link_weights(STEPS, s)) @ STEPS), 2),
    "groups": (
        lambda a, s: sum(linked(s[g == GROUP]) * cp.norm2(a[g == GROUP]) for g in range(4)),
        6,
    ),
    "largest": (lambda a, s: linked(s) * cp.norm_inf(a), n),
}


@pytest.mark.parametrize("name", WEIGHTED)
def test_each_summand_follows_the_weights_of_its_levels(panel, name):
    function, widest = WEIGHTED[name]
    program = program_of("y ~ x", panel, TAUS, pq.Custom(lambda a: function(a, np.ones(n)), 0.4))
    weights = np.random.default_rng(2).exponential(size=n) * (GROUP > 0) * (np.arange(n) != 1)
    drawn = program.on(program.panel.reweighted(weights[program.panel.entity]))
    v = drawn.variables()
    loss = drawn.loss.total(drawn.residuals(v), drawn.panel.weights)
    by_hand = cp.Problem(cp.Minimize(loss + 0.4 * function(v.effects, weights))).solve("CLARABEL")
    start = solve(program)
    is_linear = name in ("kinks", "one-sided", "free centre", "graph", "largest")
    for solver in ["structured", "clarabel", "highs"][: 2 + is_linear]:
        assert solve(drawn, solver, start).objective == pytest.approx(by_hand, rel=1e-6)
    assert coupling(program, "effects").widest == widest


def test_weights_on_slopes_follow_the_users_terms_in_any_basis(panel):
    data, v = panel.assign(t=panel.t + 2000.0), {"x": 3.0, "t": 0.0, "I(t ** 2)": 50.0}
    penalty = pq.L1(on="slopes", weights=v)
    model = pq.QuantReg("y ~ x + t + I(t**2)", data, quantiles=TAUS, weights="w")
    by_hand = pq.Custom(lambda b: cp.sum(np.array([3, 0, 50]) @ cp.abs(b)), on="slopes")
    assert model.fit(penalty).objective == pytest.approx(model.fit(by_hand).objective, rel=1e-7)


def test_the_coupling_lists_a_graphs_links_and_counts_constraints(panel):
    chain = pq.Custom(lambda a: cp.norm1(cp.diff(a)))
    links = coupling(program_of("y ~ x", panel, TAUS, chain), "effects").links
    np.testing.assert_array_equal(links.toarray(), np.eye(n, k=1) + np.eye(n, k=-1))
    by_row = program_of("y ~ x | kind", panel, TAUS, pq.GroupLasso(), effects="by_quantile")
    assert (coupling(by_row, "effects").widest, coupling(by_row, "kind").widest) == (1, 0)
    centred = program_of("y ~ x", panel, TAUS, None, lambda v: [cp.sum(v.effects) == 0])
    assert coupling(centred, "effects") == (n, None)


def test_a_grid_over_two_lambdas_compiles_once(panel, monkeypatch):
    model, calls, compile_part = model_of("y ~ x", panel), [], conic.compile_part
    model.fit(pq.L1(1) + pq.L2(1))
    monkeypatch.setattr(conic, "compile_part", lambda *a: calls.append(a) or compile_part(*a))
    for a, b in [(0.1, 3), (2, 0.01)]:
        penalty = pq.L1(a) + pq.L2(b)
        expected = model.problem(penalty).solve("CLARABEL")
        assert model.fit(penalty).objective == pytest.approx(expected, rel=1e-7)
    assert calls == []


def test_a_start_spares_the_expression_and_changes_no_answer(panel):
    calls = []
    penalty = pq.Custom(lambda a: calls.append(a) or cp.sum(cp.huber(a)))
    program = program_of("y ~ x", panel, TAUS, penalty)
    start = solve(program)
    solve(program.on(program.panel.reweighted(1.0 + program.panel.entity % 2)), start=start)
    assert len(calls) == 1
    for factor in (2, 3, 4):
        start = solve(replace(program, penalty=penalty * factor), start=start)
    assert len(calls) == 2  # once more, to see whether the expression reads λ
    for other in (
        replace(program, penalty=pq.L1(0.2)),
        replace(program, constraints=lambda v: [v.coef("x") <= 0]),
        program.on(program.panel.take(np.arange(n) // 2)),
        program.on(program.panel.with_outcome(-program.panel.y)),
        program_of("y ~ x + v", panel, [0.5], penalty),
    ):
        assert solve(other, start=start).objective == pytest.approx(solve(other).objective)


def test_a_named_variable_is_read_in_the_users_units_and_may_serve_two_terms(panel):
    part = cp.Variable(n, name="sparse")
    penalty = pq.Custom(lambda a: cp.sum_squares(a - part), 1e-3) + pq.Custom(
        lambda a: cp.norm1(part), 0.5
    )
    blocks = model_of("y ~ x", panel.assign(y=1000 * panel.y)).fit(penalty).blocks
    a = blocks["effects"]
    thresholded = np.sign(a) * np.maximum(np.abs(a) - 250, 0)
    assert thresholded.any()
    np.testing.assert_allclose(blocks["sparse"], thresholded, atol=0.1)


def test_a_level_is_free_only_if_no_term_notices_it(panel):
    def free(penalty, constraints=None):
        program = program_of("y ~ x | kind + id[x]", panel, TAUS, penalty, constraints)
        shifts = {b.name: Structure.of(program).level_shifts(b) for b in program.effect_blocks}
        return {name: found.variables for name, found in shifts.items() if found.basis.size}

    assert set(free(None)) == set(free(pq.Fused())) == {"effects", "kind", "id[x]"}
    assert set(free(pq.L1())) == {"kind", "id[x]"}
    assert set(free(pq.L1(on="slopes"))) == {"effects", "kind"}
    assert set(free(None, lambda v: [v.coef("Intercept") >= 0])) == {"id[x]"}
    assert "effects" in free(pq.Custom(lambda a: cp.max(a) - cp.min(a)))
    centred = free(pq.Custom(lambda a: cp.norm1(a + 2 * cp.Variable(4, name="means")[GROUP])))
    np.testing.assert_allclose(centred["effects"]["means"], np.full((4, 1), -0.5))


def test_two_variables_of_one_name_are_both_kept(panel):
    def centred(a):
        return cp.sum_squares(a - cp.Variable(name="centre"))

    penalty = pq.Custom(centred) + pq.Custom(centred, on="id[x]")
    blocks = model_of("y ~ x | id[x]", panel, 0.5).fit(penalty).blocks
    for name, block in {"centre": "effects", "centre (2)": "id[x]"}.items():
        assert blocks[name] == pytest.approx(blocks[block].to_numpy().mean(), abs=1e-7)


def test_a_start_lends_its_work_even_after_other_fits_on_its_panel():
    data = pq.simulate.Design(20, 5).draw(0)
    model = pq.PanelQR("y ~ x", data, "id", quantiles=[0.25, 0.75])
    first = model.fit(pq.L1(0.5)).estimate.solution
    model.sweep_weights(pq.L1(0.5), [[0.2, 0.8]])
    drawn = first.program.on(first.program.panel.reweighted(np.full(len(data), 2.0)))
    assert solve(drawn, start=first).prepared is first.prepared


@pytest.mark.parametrize("scale", [1, -3])
def test_hubers_function_is_one_row_for_each_effect(panel, scale):
    penalty = pq.Custom(lambda a: cp.sum(cp.huber(scale * a - 0.2, 0.3)), 0.4)
    program = program_of("y ~ x", panel, TAUS, penalty)
    solution = solve(program, "structured")
    assert solution.problem.terms.A.shape == (program.panel.n_entities, program.layout.size)
    assert solution.objective == pytest.approx(program.problem().solve(cp.CLARABEL), rel=1e-6)


def test_rows_in_a_cone_that_we_do_not_know_are_refused(panel, monkeypatch):
    compile_cones = internals.cone_program
    monkeypatch.setattr(
        internals, "cone_program", lambda p: compile_cones(p)._replace(exponential=0)
    )
    with pytest.raises(pq.SolverError, match="a cone that pqr_cvx does not know"):
        model_of("y ~ x", panel).fit(pq.Custom(lambda a: cp.sum(cp.exp(a)) / 7))
