"""The solvers against an independent linear program, and each other, on awkward panels."""

from pathlib import Path

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pqr_cvx as pq
from pqr_cvx.solvers import solve

from .awkward import awkward
from .programs import program_of

HERE = Path(__file__).parent
SOLVERS = ["auto", "structured", "clarabel", "highs"]
# Seeds that were once refused or wrong. Most have calendar trends, or a large level.
ONCE_HARD = [119, 216, 248, 269, 361, 535, 540, 566, 905, 1063, 1297, 1346, 1405, 1907, 4075, 6904]

# Each takes the unit of y, so that the penalty bites alike at any scale.
LINEAR = {
    "none": lambda s: pq.L1(0),
    "l1": lambda s: pq.L1(),
    "weighted l1": lambda s: pq.L1(weights="v"),
    "fused": lambda s: pq.Fused(),
    "largest": lambda s: pq.Custom(lambda a: cp.norm_inf(a) + cp.sum(cp.pos(a - s))),
    "top three": lambda s: pq.Custom(lambda a: cp.sum_largest(cp.abs(a), 3)),
}
CURVED = {
    "l2": lambda s: pq.L2(1 / s),
    "huber": lambda s: pq.Custom(lambda a: cp.sum(cp.huber(a, 0.3 * s)), 1 / s),
    "elastic net": lambda s: pq.L1(0.5) + pq.L2(0.5 / s),
    "mean": lambda s: pq.L1() + pq.Custom(lambda a: cp.square(cp.sum(a) - s), 1 / s),
    "groups": lambda s: pq.GroupLasso(groups="g"),
    "power": lambda s: pq.Custom(lambda a: cp.sum(cp.abs(a) ** 1.5), s**-0.5),
}
PENALTIES = LINEAR | CURVED


@pytest.mark.parametrize("seed", [*range(60), *ONCE_HARD])
def test_no_solver_passes_a_wrong_answer_and_auto_finds_the_right_one(seed):
    case = awkward(seed)
    optimum = case.optimum()
    outcomes = {solver: case.outcome(solver, optimum) for solver in SOLVERS}
    assert "wrong" not in outcomes.values()
    assert outcomes["auto"] != "refused"


@pytest.mark.parametrize("seed", [4816, 10969, 12999])
def test_the_error_of_a_change_of_variables_is_not_excused_as_rounding(seed):
    """In the first two, effects that should be equal differed by 1e-7, under a λ of 1e4."""
    case = awkward(seed)
    optimum = case.optimum()
    assert case.outcome("auto", optimum) in ("right", "refused")


@pytest.mark.parametrize("seed", [20680, 21318, 21803])
def test_an_outlier_does_not_excuse_rounding_to_zero_at_the_cost_of_heavy_rows(seed):
    case = awkward(seed)
    assert case.outcome("auto", case.optimum()) == "right"


@pytest.mark.parametrize("seed", [23371, 25287])
def test_a_small_gradient_is_not_enough_along_a_nearly_flat_direction(seed):
    case = awkward(seed)
    assert case.outcome("auto", case.optimum()) == "right"


def test_the_comparison_sees_a_small_error_in_a_slope_beside_wild_outcomes():
    plain = (awkward(seed, plain=True) for seed in range(40))
    cases = [case for case in plain if case.label.endswith(" wild")]
    assert cases
    for case in cases:
        optimum = case.optimum()
        assert case.excess(optimum + 0.01 * (np.arange(len(optimum)) == 1), optimum) > 1e-6


@pytest.mark.parametrize("seed", range(60))
def test_penalties_beyond_linear_programs_agree_between_solvers(seed):
    """The wild outcomes' part of the objective is taken out before it is compared."""
    rng = np.random.default_rng(seed)
    data = pq.simulate.Design(n=20, T=6, errors="t3").draw(seed)
    data["w"] = rng.exponential(size=120) * 10 ** rng.uniform(-1, 1, 120)
    data["v"], data["g"] = rng.exponential(size=20)[data.id], data.id % 4
    data.loc[7, ["y", "w"]] = rng.choice([0, -1e4, 1e9]), 1e-3
    data.loc[50, "x"] = rng.choice([1, 1e6])
    unit = 10.0 ** rng.integers(-8, 9)
    penalty = list(PENALTIES.values())[seed % 12](unit) * rng.choice([1e-3, 0.5, 3.0, 1e4])
    program = program_of("y ~ x", data.assign(y=data.y * unit), [0.25, 0.6], penalty)
    mild = np.clip(program.panel.y, -100 * unit, 100 * unit)

    def objective(solver):
        values = solve(program, solver).values
        fit = sum(block.fitted(values[block.name]) for block in program.blocks)
        cost = sum(program.penalty_at(part, values) for part in program.active)
        return cost + program.loss.value(mild[:, None] - fit, program.panel.weights)

    assert objective("auto") == pytest.approx(objective("clarabel"), rel=1e-6)


@pytest.mark.parametrize("solver", ["auto", "clarabel", "highs"])
def test_one_huge_regressor_among_weights_over_twelve_orders(solver):
    """The values here and in the next test are those of a rescaled linear program."""
    data = pd.read_csv(HERE / "leverage_wide_weights.csv")
    fit = pq.PanelQR("y ~ a + b + c", data, "id", weights="w").fit(pq.L1(0.5), solver=solver)
    assert fit.objective == pytest.approx(116.14528, abs=2e-5)
    np.testing.assert_allclose(fit.params[0.5][1:], [-0.2697, 1.0141, 0.8516], atol=1e-4)


@pytest.mark.parametrize("solver", ["auto", "clarabel", "highs"])
def test_a_missing_value_code_in_two_columns_of_a_row(solver):
    data = pd.read_csv(HERE / "leverage_two_columns.csv")
    program = program_of("y ~ a + b + c", data, [0.001, 0.5, 0.999])
    assert solve(program, solver).objective == pytest.approx(108014.659, rel=1e-7)


@pytest.mark.parametrize(
    ("solver", "penalty"),
    [*((solver, pq.L1(0.5)) for solver in SOLVERS), ("auto", pq.GroupLasso(0.5, groups="g"))],
)
@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_a_constraint_holds_on_a_regressor_in_any_units(solver, penalty, unit):
    data = pq.simulate.Design(n=30, T=6).draw(0)
    z = np.random.default_rng(0).normal(size=180)
    data = data.assign(y=data.y - z, z=z * unit, g=data.id % 5)
    model = pq.PanelQR("y ~ x + z", data, "id", constraints=lambda v: [v.coef("z") >= 0])
    fit, without = model.fit(penalty, solver=solver), pq.PanelQR("y ~ x", data, "id").fit(penalty)
    assert fit.params.loc["z", 0.5] * unit == pytest.approx(0, abs=1e-7)
    assert fit.objective == pytest.approx(without.objective, rel=1e-7)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("far", [np.inf, 1e30])
def test_a_far_bound_is_vacuous(panel, solver, far):
    def bounds(v):
        return [v.slopes >= np.array([[-far], [0]]), v.effects <= far, cp.abs(v.coef("x")) <= far]

    def fit(constraints):
        model = pq.PanelQR("y ~ x + v", panel, "id", constraints=constraints)
        return model.fit(pq.L1(0.3), solver=solver).objective

    assert fit(bounds) == pytest.approx(fit(lambda v: [v.coef("v") >= 0]), rel=1e-8)
    with pytest.raises(pq.SolverError, match="nothing can meet"):
        fit(lambda v: [v.coef("x") >= np.inf])
    with pytest.raises(pq.PenaltyError, match="NaN"):
        fit(lambda v: [cp.SOC(cp.Constant(1), v.coef("x") - np.inf)])


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_bound_that_forces_a_fit_far_from_the_data_is_met(panel, solver):
    model = pq.QuantReg("y ~ x", panel, constraints=lambda v: [v.coef("x") >= 1e5])
    assert model.fit(solver=solver).params.loc["x", 0.5] == pytest.approx(1e5, rel=1e-9)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 10**6), st.sampled_from(list(LINEAR)))
def test_unique_slopes_agree(seed, name):
    """Continuous data and continuous weights make the optimum a single point."""
    rng = np.random.default_rng(seed)
    data = pq.simulate.Design(n=25, T=5, errors="t3").draw(seed)
    data["w"], data["v"] = rng.uniform(0.5, 2, 125), rng.uniform(0.5, 2, 25)[data.id]
    model = pq.PanelQR("y ~ x", data, "id", quantiles=[0.3, 0.8], weights="w")
    penalty = LINEAR[name](1.0) * rng.uniform(0.05, 2)
    slopes = [model.fit(penalty, solver=s).params.loc["x"] for s in ("structured", "highs")]
    np.testing.assert_allclose(*slopes, atol=1e-5)
