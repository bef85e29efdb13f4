"""One declaration: what is printed, what is solved, and what an answer is checked against."""

import cvxpy as cp
import numpy as np
import pytest

import pqr_cvx as pq

TAUS = [0.3, 0.8]
DENSE = np.random.default_rng(0).normal(size=(10, 24))


def lava(a):
    spikes = cp.Variable(a.shape, name="spikes")
    return cp.norm1(spikes) + 2 * cp.sum_squares(a - spikes)


def model(data, formula="y ~ x", **options):
    return pq.PanelQR(formula, data, "id", "t", quantiles=TAUS, **options)


def test_a_printed_problem_reads_like_the_equation(wages):
    declared = pq.PanelQR("lwage ~ union + exper", wages, "nr", quantiles=[0.25, 0.5, 0.75])
    problem = declared.problem(pq.L1(0.5))
    assert str(problem) == (
        "minimize sum_k w[k] * weights @ Check(y - X @ params[:, k] - Z @ effects, tau[k])"
        " + lambda * norm1(effects)"
    )
    shapes = {name: variable.shape for name, variable in problem.var_dict.items()}
    assert shapes == {"params": (3, 3), "effects": (545,)}
    assert {"y", "X", "Z", "weights", "lambda"} <= {str(c) for c in problem.constants()}


def test_a_printed_problem_names_its_data_and_shows_none(panel):
    ordered = model(panel, "y ~ x | kind", constraints=lambda v: [cp.diff(v.fitted, axis=1) >= 0])
    penalty = pq.L2(2, on="kind") + pq.Custom(lambda a: cp.sum(cp.huber(DENSE @ a - 1)))
    objective, constraint = str(ordered.problem(penalty + pq.Fused())).splitlines()
    assert "- Z_kind @ kind[:, k], tau[k]) + lambda_1 * sum_squares(kind) + lambda_2" in objective
    assert "array[10, 24] @ effects" in objective
    assert "X @ params" in constraint


@pytest.mark.parametrize(
    "function",
    [
        lambda a: cp.sum(cp.abs(cp.multiply(np.arange(1, 11) / 10, DENSE @ a))),
        lambda a: cp.sum(cp.abs(0.5 * (1 - a @ DENSE.T))) + cp.abs(2 * (DENSE[0] @ a)),
    ],
)
def test_highs_solves_the_declared_problem_despite_dense_products(panel, function):
    declared, penalty = model(panel, weights="w"), pq.Custom(function, 0.3)
    by_highs = declared.problem(penalty).solve("HIGHS")
    assert by_highs == pytest.approx(declared.problem(penalty).solve("CLARABEL"), rel=1e-6)
    assert by_highs == pytest.approx(declared.fit(penalty).objective, rel=1e-6)


@pytest.mark.parametrize(
    "penalty",
    [
        pq.L1(0.3, weights={i: i % 3 for i in range(24)}) + pq.L2(2, on="kind"),
        pq.L2(0.4, on="slopes", weights={"x": 2.0, "v": 0.5}),
        pq.Custom(lava, 0.5) + pq.GroupLasso(on="kind"),
    ],
    ids=repr,
)
def test_the_evaluation_is_the_problems_objective_at_any_point(panel, penalty):
    declared = model(panel.assign(id=panel.id.rank(method="dense") - 1), "y ~ x + v | kind")
    program = declared.replace(penalty=penalty).program(declared.panel)
    problem, rng = program.problem(), np.random.default_rng(1)
    values = {name: rng.normal(size=x.shape) for name, x in problem.var_dict.items()}
    for name, x in problem.var_dict.items():
        x.value = values[name]
    declaration = program.declare()
    found = program.evaluate_at(
        declaration, values, [values[x.name()] for x in declaration.own_variables]
    )
    assert found.objective == pytest.approx(problem.objective.value, rel=1e-12)


def test_a_draw_is_evaluated_on_the_samples_declaration_with_its_own_weights(panel):
    declared = model(panel)
    sample, rng = declared.panel, np.random.default_rng(2)
    program = declared.replace(penalty=pq.L1(0.3) + pq.L2(0.2)).program(sample)
    counts, a, b = rng.poisson(size=24).astype(float), rng.normal(size=24), rng.normal(size=(2, 2))
    drawn, declaration = program.on(sample.reweighted(counts[sample.entity])), program.declare()
    assert declaration.serves(drawn)
    r = sample.y[:, None] - sample.X @ b - a[sample.entity, None]
    loss = counts[sample.entity] @ (r * (np.array(TAUS) - (r < 0))).mean(axis=1)
    expected = loss + counts @ (0.3 * np.abs(a) + 0.2 * a**2)
    found = drawn.evaluate_at(declaration, {"params": b, "effects": a})
    assert found.objective == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    "constraint",
    [
        lambda v, unit: v.coef("x") <= 1 / unit,
        lambda v, unit: 1e-9 * v.coef("x") == 1e-9 / unit,
        lambda v, unit: cp.SOC(cp.Constant(2**0.5 / unit), v.coef("x")),
    ],
)
@pytest.mark.parametrize("unit", [1e-7, 1, 1e7])
def test_a_violation_is_measured_whatever_the_units(panel, constraint, unit):
    declared = model(panel.assign(x=panel.x * unit), constraints=lambda v: [constraint(v, unit)])
    program = declared.program(declared.panel)

    def violation(slope):
        values = {"params": np.array([[0, 0], [slope, slope]]) / unit, "effects": np.zeros(24)}
        return program.evaluate_at(program.declare(), values).violation

    assert violation(1) < 1e-12
    assert 1e-3 < violation(1.02) < 1e-1


def test_a_point_outside_a_penaltys_domain_is_a_violation(panel):
    declared = model(panel)
    entropy = pq.Custom(lambda a: -cp.sum(cp.entr(a + 1)))
    program = declared.replace(penalty=entropy).program(declared.panel)
    inside, outside = (
        program.evaluate_at(program.declare(), {"params": np.ones((2, 2)), "effects": a})
        for a in (np.zeros(24), np.full(24, -2.0))
    )
    assert inside.violation == 0
    assert outside.violation > 0.1


def test_a_parameter_in_a_penalty_or_a_constraint_is_read_at_every_fit(panel):
    bend, cap = cp.Parameter(nonneg=True), cp.Parameter()
    declared = model(panel, constraints=lambda v: [v.coef("x") <= cap])
    penalty = pq.Custom(lambda a: cp.sum(cp.huber(a, bend)))
    with pytest.raises(pq.PenaltyError, match="has no value"):
        declared.fit(penalty)
    for bend.value, cap.value in [(0.01, 0.5), (5.0, 0.5), (5.0, 0.1)]:
        fixed = model(panel, constraints=lambda v: [v.coef("x") <= cap.value])
        expected = fixed.problem(pq.Custom(lambda a: cp.sum(cp.huber(a, bend.value))))
        assert declared.fit(penalty).objective == pytest.approx(expected.solve("CLARABEL"))


@pytest.mark.parametrize("scheme", ["pairs", "weights"])
def test_a_fit_keeps_the_values_of_its_parameters(panel, scheme):
    bend, cap = cp.Parameter(nonneg=True, value=0.1), cp.Parameter(2, value=np.array([0.9, 1.0]))

    def fit(bend, cap):
        loss = pq.CustomLoss(lambda r, tau: cp.huber(r - tau, bend))
        declared = model(panel, loss=loss, constraints=lambda v: [v.coef("x") <= cap])
        return declared.fit(pq.Custom(lambda a: cp.sum(cp.huber(a, bend))))

    early, by_numbers = fit(bend, cap), fit(bend.value, cap.value)
    bend.value, cap.value = 3.0, np.zeros(2)
    found, expected = (f.bootstrap(4, scheme=scheme).draws for f in (early, by_numbers))
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_the_exported_problem_follows_its_parameters(panel):
    bend = cp.Parameter(nonneg=True, value=0.1)
    declared = model(panel, loss=pq.CustomLoss(lambda r, tau: cp.huber(r - tau, bend)))
    penalty = pq.Custom(lambda a: bend * cp.norm1(a))
    problem = declared.problem(penalty)
    bend.value = 3.0
    solved = problem.solve("CLARABEL", ignore_dpp=True)
    assert solved == pytest.approx(declared.fit(penalty).objective)


def test_a_warm_start_does_not_hide_a_changed_parameter(panel):
    bend = cp.Parameter(nonneg=True, value=0.01)
    penalty = pq.Custom(lambda a: cp.sum(cp.huber(a, bend)))
    declared = model(panel)
    first = declared.solve(declared.panel, penalty)
    bend.value = 5.0
    second = declared.solve(declared.panel, penalty, start=first)
    assert second.objective == pytest.approx(declared.problem(penalty).solve("CLARABEL"))
