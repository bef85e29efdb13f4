"""Which solver runs, what is refused, and the special routes through the solvers."""

import os
import signal
import subprocess
import sys

import clarabel
import cvxpy as cp
import highspy
import numpy as np
import pandas as pd
import pytest
from cvxpy.transforms.partial_optimize import partial_optimize

import pqr_cvx as pq
from pqr_cvx.solvers import structured

SOLVERS = ["structured", "clarabel", "highs"]


@pytest.fixture
def data():
    return pq.simulate.Design(n=60, T=6, beta=1).draw(3)


def quartiles(data, **options):
    return pq.PanelQR("y ~ x", data, "id", quantiles=[0.25, 0.5, 0.75], **options)


def test_auto_takes_the_structured_solver_unless_other_cones_are_needed(data):
    logistic = pq.Custom(lambda a: cp.sum(cp.logistic(a) + cp.logistic(-a)))
    assert quartiles(data).fit(pq.Custom(lambda a: cp.sum(cp.huber(a)))).solver == "structured"
    assert quartiles(data).fit(pq.Custom(cp.norm2)).solver == "structured"
    assert quartiles(data).fit(logistic).solver == "clarabel"
    with pytest.raises(pq.SolverError, match="needs other cones"):
        quartiles(data).fit(logistic, solver="structured")
    with pytest.raises(pq.SolverError, match="needs cones"):
        quartiles(data).fit(pq.Custom(cp.norm2), solver="highs")


@pytest.mark.parametrize(
    "cost", [lambda r, tau: cp.logistic(r) + (tau - 1) * r, lambda r, tau: cp.abs(r) ** 1.5]
)
def test_a_loss_without_pieces_runs_on_clarabel_and_is_named_by_the_others(data, cost):
    model = pq.PanelQR("y ~ x", data, "id", loss=pq.CustomLoss(cost, name="Mine"))
    fit = model.fit(pq.L1())
    assert fit.solver == "clarabel"
    assert fit.objective == pytest.approx(model.problem(pq.L1()).solve("CLARABEL"), rel=1e-6)
    for solver in ("structured", "highs"):
        with pytest.raises(pq.SolverError, match="the loss Mine is neither"):
            model.fit(pq.L1(), solver=solver)


def nested_atoms():
    x, t = cp.Variable(60), cp.Variable(nonneg=True)
    return {
        "indicator": lambda a: cp.transforms.indicator([a >= 0]),
        "suppfunc": lambda a: cp.suppfunc(x, [cp.norm2(x) <= 1])(a),
        "perspective": lambda a: cp.perspective(cp.sum_squares(a), t) + t,
        "partial_optimize": lambda a: partial_optimize(
            cp.Problem(cp.Minimize(cp.norm1(a - x) + cp.sum_squares(x))), opt_vars=[x]
        ),
    }


@pytest.mark.parametrize("name", nested_atoms())
def test_an_atom_that_holds_a_problem_is_refused_by_name(data, name):
    function = nested_atoms()[name]
    with pytest.raises(pq.PenaltyError, match=f"Custom.* uses .*{name}"):
        quartiles(data).fit(pq.Custom(function))
    with pytest.raises(pq.PenaltyError, match=f"Constraint 1 uses .*{name}"):
        quartiles(data, constraints=lambda v: [function(v.effects) <= 1]).fit()


@pytest.mark.parametrize("solver", ["clarabel", "highs"])
def test_ctrl_c_stops_a_general_solver_at_its_next_iteration(data, solver, monkeypatch):
    polls = []

    def pressing(callback):
        def poll(*args):
            signal.raise_signal(signal.SIGINT)
            polls.append(args)
            return callback(*args)

        return poll

    class Clarabel:
        def __init__(self, *args, solver=clarabel.DefaultSolver):
            self.solver = solver(*args)
            self.solve = self.solver.solve

        def set_termination_callback(self, callback):
            self.solver.set_termination_callback(pressing(callback))

    class Highs(highspy.Highs):
        def setCallback(self, callback, data):
            return super().setCallback(pressing(callback), data)

    monkeypatch.setattr(clarabel, "DefaultSolver", Clarabel)
    monkeypatch.setattr(highspy, "Highs", Highs)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            quartiles(data).fit(pq.L1(), solver=solver)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, handler)
    assert 1 <= len(polls) <= 3


def test_highs_stops_at_its_iteration_limits(data, monkeypatch):
    limits = {}

    class Impatient(highspy.Highs):
        def setOptionValue(self, name, value):
            if name.endswith("iteration_limit"):
                limits[name], value = value, 1
            return super().setOptionValue(name, value)

    monkeypatch.setattr(highspy, "Highs", Impatient)
    with pytest.raises(pq.SolverError, match="HiGHS did not certify"):
        quartiles(data).fit(solver="highs")
    assert {name.split("_")[0] for name in limits} == {"ipm", "simplex", "qp"}
    assert max(limits.values()) < 10**6


def test_an_option_that_highs_no_longer_knows_is_an_error(data, monkeypatch):
    class Renamed(highspy.Highs):
        def setOptionValue(self, name, value):
            return super().setOptionValue(name.replace("small_matrix", "tiny_matrix"), value)

    monkeypatch.setattr(highspy, "Highs", Renamed)
    with pytest.raises(pq.SolverError, match="rejects the option small_matrix_value"):
        quartiles(data).fit(solver="highs")


def test_the_general_solvers_and_the_certificate_do_not_need_numba(data):
    code = (
        "import sys, pqr_cvx as pq;"
        "data = pq.simulate.Design(n=60, T=6, beta=1).draw(3);"
        "model = pq.PanelQR('y ~ x', data, 'id', quantiles=[0.25, 0.5, 0.75]);"
        "print(*(model.fit(pq.L1(), solver=s).objective for s in ('clarabel', 'highs', 'scs')));"
        "assert 'numba' not in sys.modules"
    )
    env = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    objectives = subprocess.check_output([sys.executable, "-c", code], env=env).split()
    expected = quartiles(data).fit(pq.L1()).objective
    assert [*map(float, objectives)] == pytest.approx([expected] * 3, rel=1e-6)


@pytest.mark.parametrize("solver", SOLVERS)
def test_the_statistics_describe_the_solve(data, solver):
    stats = quartiles(data).fit(pq.L1(), solver=solver.upper()).solver_stats
    assert (stats.solver, stats.route, stats.certified) == (solver, (solver,), True)
    assert 0 <= stats.gap <= stats.accuracy == 1e-7
    assert stats.iterations > 0
    assert stats.seconds > 0


def test_auto_hands_an_uncertified_solve_to_clarabel(data, monkeypatch):
    expected = quartiles(data).fit(pq.L1()).objective

    def uncertified(*_):
        raise pq.SolverError("no certificate")

    monkeypatch.setattr(structured, "solve", uncertified)
    fit = quartiles(data).fit(pq.L1())
    assert (fit.solver, fit.objective) == ("clarabel", pytest.approx(expected, rel=1e-8))
    assert fit.solver_stats.route == ("structured", "clarabel")


@pytest.mark.parametrize("solver", ["auto", *SOLVERS])
def test_infeasible_and_unbounded_problems_raise(data, solver):
    impossible = quartiles(data, constraints=lambda v: [v.coef("x") >= 1, v.coef("x") <= 0])
    with pytest.raises(pq.SolverError, match=r"did not .* an optimum"):
        impossible.fit(solver=solver)
    with pytest.raises(pq.SolverError, match=r"did not .* an optimum"):
        quartiles(data).fit(pq.Custom(cp.sum, 100), solver=solver)


def test_an_edited_closure_is_compiled_again(data):
    threshold = np.array([0.1])
    penalty = pq.Custom(lambda a: cp.sum(cp.pos(cp.abs(a) - threshold)))
    first = quartiles(data).fit(penalty).objective
    threshold[0] = 100
    assert first > quartiles(data).fit().objective + 1
    assert quartiles(data).fit(penalty).objective == pytest.approx(quartiles(data).fit().objective)


RING = 2 * np.eye(60) - np.roll(np.eye(60), 1, 0) / 2 - np.roll(np.eye(60), -1, 0) / 2
SHAPES = {
    "a dense quadratic form": lambda a: cp.quad_form(a, RING),
    "a variable of its own": lambda a: cp.norm1(a - cp.Variable()) + cp.abs(a[0]),
    "one hub": lambda a: cp.norm1(a[1:] - a[0]),
    "dense rows": lambda a: cp.norm1(a - cp.mean(a)),
    "three pieces and a constant": lambda a: cp.sum(cp.maximum(a, -2 * a, 0.3)) + 7,
    "a squared kink": lambda a: cp.sum_squares(cp.pos(a)),
    "a form that is not dominant": lambda a: cp.quad_form(a - 1, RING @ RING + 1),
    "a signed variable": lambda a: cp.norm1(a - cp.Variable(60, nonneg=True)) + cp.norm2(a),
    "a bounded variable": lambda a: cp.norm1(a - cp.Variable(60, bounds=[-0.2, 0.4])),
    "the range": lambda a: cp.max(a) - cp.min(a),
}


@pytest.mark.parametrize("name", SHAPES)
def test_any_shape_of_penalty_matches_the_declared_problem(data, name):
    model, penalty = quartiles(data), pq.Custom(SHAPES[name], 0.7)
    by_hand = model.problem(penalty).solve("CLARABEL")
    assert model.fit(penalty, solver="structured").objective == pytest.approx(by_hand, rel=1e-7)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("penalty", [None, pq.L1(0.3)])
def test_a_wild_outcome_that_an_effect_absorbs_leaves_the_slopes_alone(data, solver, penalty):
    data["w"] = np.random.default_rng(0).uniform(1, 2, len(data))

    def slopes(value):
        alone = pd.DataFrame({"id": [999], "y": [value], "x": [0.0], "w": [2.0]})
        return quartiles(pd.concat([data, alone]), weights="w").fit(penalty, solver=solver).params

    np.testing.assert_allclose(slopes(1e9).loc["x"], slopes(20.0).loc["x"], atol=1e-4)


@pytest.mark.parametrize("tau", [0.02, 0.5, 0.9])
def test_screening_large_pooled_fits_changes_nothing(tau):
    rng, N = np.random.default_rng(1), 20_000
    data = pd.DataFrame({"x": rng.lognormal(size=N), "rare": np.arange(N) < 4})
    data["y"], data["w"] = data.x * rng.standard_t(2, N), rng.exponential(size=N)
    screened = pq.QuantReg("y ~ x + rare", data, quantiles=tau, weights="w")
    # A slack constraint sends the same problem through the solver whole.
    whole = pq.QuantReg(
        "y ~ x + rare", data, quantiles=tau, weights="w", constraints=lambda v: [v.coef("x") <= 99]
    )
    assert screened.fit().objective == pytest.approx(whole.fit().objective, rel=1e-8)
    np.testing.assert_allclose(screened.fit().params, whole.fit().params, atol=1e-4)


def test_sums_over_all_effects_stay_on_the_structured_solver():
    data = pq.simulate.Design(n=3000, T=4).draw(0)
    free = quartiles(data).fit()
    centred = quartiles(data, constraints=lambda v: [cp.sum(v.effects) == 0]).fit()
    assert centred.objective == pytest.approx(free.objective, rel=1e-8)
    assert centred.effects.mean() == pytest.approx(0, abs=1e-9)
    # The intercepts are free, so shrinking to the mean is the same as shrinking to zero.
    to_mean = quartiles(data).fit(pq.Custom(lambda a: cp.sum_squares(a - cp.mean(a))))
    assert to_mean.objective == pytest.approx(quartiles(data).fit(pq.L2()).objective, rel=1e-8)
    assert to_mean.effects.median() == pytest.approx(0, abs=1e-9)
    assert centred.solver == to_mean.solver == "structured"


@pytest.mark.parametrize("unit", [1e-8, 1e-2, 1e4, 1e10])
@pytest.mark.parametrize("power", [1.5, 4])
def test_a_power_penalty_follows_the_units_of_y(data, power, unit):
    def bridge(a):
        return cp.sum(cp.power(cp.abs(a), power))

    expected = quartiles(data).problem(pq.Custom(bridge)).solve("CLARABEL")
    fit = quartiles(data.assign(y=data.y * unit)).fit(pq.Custom(bridge, unit ** (1 - power)))
    assert fit.objective / unit == pytest.approx(expected, rel=1e-6)


def test_an_atom_that_depends_on_the_units_sees_the_users(data):
    model = quartiles(data.assign(y=data.y * 5))
    penalty = pq.Custom(lambda a: cp.sum(cp.logistic(a) + cp.logistic(-a) + cp.huber(a / 3, 2)))
    expected = model.problem(penalty).solve("CLARABEL")
    assert model.fit(penalty).objective == pytest.approx(expected, rel=1e-6)


def test_the_process_that_compiles_gets_the_same_bits_as_those_that_load(tmp_path):
    code = (
        "import pqr_cvx as pq; model = pq.PanelQR('y ~ x', pq.simulate.Design().draw(), 'id');"
        "print(model.fit(pq.L1()).effects.tolist(), model.fit(pq.L2()).effects.tolist())"
    )
    env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    compiled = subprocess.check_output([sys.executable, "-c", code], env=env)
    assert any(tmp_path.rglob("*.nbc"))
    assert subprocess.check_output([sys.executable, "-c", code], env=env) == compiled
