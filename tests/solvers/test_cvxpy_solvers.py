"""The solvers that are called through cvxpy, against the default one."""

import cvxpy as cp
import joblib
import numpy as np
import pytest
import scs

import pqr_cvx as pq

# Each takes the unit of y, so that the penalty bites alike at any scale.
PENALTIES = {
    "kinks": lambda s: pq.L1(0.5),
    "squares": lambda s: pq.L2(0.5 / s),
    "second-order cones": lambda s: pq.GroupLasso(0.5, groups="region"),
    "exponential cones": lambda s: pq.Custom(lambda a: cp.sum(cp.exp(a / s) + cp.exp(-a / s)), s),
    "power cones": lambda s: pq.Custom(
        lambda a: cp.sum(cp.power(cp.abs(a), 1.3, approx=False)), s**-0.3
    ),
    "a semidefinite cone": lambda s: pq.Custom(lambda a: cp.normNuc(cp.reshape(a, (6, 4), "F"))),
}


def model_of(data, **options):
    return pq.PanelQR("y ~ x + v", data, "id", quantiles=[0.31, 0.77], **options)


@pytest.mark.parametrize("unit", [1e-8, 1, 1e8])
@pytest.mark.parametrize(
    ("solver", "name"),
    [*(("scs", name) for name in PENALTIES), ("OSQP", "squares"), ("SciPy", "kinks")],
)
def test_an_answer_is_as_accurate_as_it_is_said_to_be(panel, solver, name, unit):
    model, penalty = model_of(panel.assign(y=panel.y * unit)), PENALTIES[name](unit)
    fit, expected = model.fit(penalty, solver=solver), model.fit(penalty)
    stats = fit.solver_stats
    assert stats.route == (solver.lower(),)
    assert stats.iterations > 0
    assert stats.certified == (stats.accuracy == 1e-7)
    assert stats.gap <= stats.accuracy <= 1e-4
    assert fit.objective == pytest.approx(expected.objective, rel=stats.accuracy)
    np.testing.assert_allclose(fit.params[1:] / unit, expected.params[1:] / unit, atol=2e-3)


def test_constraints_own_variables_and_zeros_come_back(panel):
    def around_a_centre(a):
        return cp.norm1(a - cp.Variable(name="centre"))

    model = model_of(panel, constraints=lambda v: [v.coef("x") <= 0.3, v.effects[0] == 1])
    penalty = pq.Custom(around_a_centre, 0.73) + pq.L1(100, on="slopes", weights={"x": 0, "v": 1})
    fit, expected = model.fit(penalty, solver="scs"), model.fit(penalty)
    assert fit.blocks["centre"] == pytest.approx(expected.blocks["centre"], abs=1e-3)
    np.testing.assert_allclose(fit.params.loc["x"], 0.3, atol=1e-5)
    assert (fit.params.loc["v"] == 0).all()


@pytest.mark.parametrize("penalty", [pq.L2(0.5), pq.GroupLasso(0.5, groups="id")], ids=repr)
def test_paths_and_draws_on_threads_match_the_default_solver(panel, penalty):
    model = model_of(panel)

    def results(solver):
        path = model.path(penalty, [0.1, 1.0], solver=solver)
        with joblib.parallel_config("threading"):
            draws = model.fit(penalty, solver=solver).bootstrap(8, seed=0, n_jobs=2)
        return [fit.objective for fit in path], draws.std_errors.loc[["x", "v"]]

    for found, expected in zip(results("scs"), results("auto"), strict=True):
        np.testing.assert_allclose(found, expected, rtol=5e-3)


def test_auto_takes_scs_for_a_large_semidefinite_cone():
    data = pq.simulate.Design(n=25 * 17, T=2).draw(0)
    nuclear = pq.Custom(lambda a: cp.normNuc(cp.reshape(a, (25, 17), "F")), 4)
    model = pq.PanelQR("y ~ x", data, "id")
    fit = model.fit(nuclear)
    assert fit.solver_stats.route == ("scs",)
    assert fit.objective == pytest.approx(model.fit(nuclear, solver="clarabel").objective, rel=1e-5)
    assert "scs" in str(fit.summary())


@pytest.mark.parametrize(("error", "accuracy"), [(0, 1e-7), (1e-5, 1e-4), (100, None)])
def test_the_accuracy_is_measured_whatever_the_solver_reports(panel, monkeypatch, error, accuracy):
    solve = scs.solve

    def spoilt(data, cones, **settings):
        result = solve(data, cones, **settings | {"eps_abs": 1e-10, "eps_rel": 1e-10})
        return result | {"x": result["x"] + error}

    monkeypatch.setattr(scs, "solve", spoilt)
    if accuracy is None:
        with pytest.raises(pq.SolverError, match="SCS did not certify"):
            model_of(panel).fit(pq.L1(0.5), solver="scs")
    else:
        fit = model_of(panel).fit(pq.L1(0.5), solver="scs")
        assert accuracy / 10 <= fit.solver_stats.accuracy <= accuracy
        assert fit.solver_stats.certified == (error == 0)


def test_what_a_solver_cannot_do_is_an_error(panel):
    with pytest.raises(pq.DataError, match=r"'scs'.* not 'no such solver'.* installed"):
        model_of(panel).fit(solver="no such solver")
    with pytest.raises(pq.SolverError, match='solver="osqp" cannot take'):
        model_of(panel).fit(pq.Custom(cp.norm2), solver="osqp")
    impossible = model_of(panel, constraints=lambda v: [v.coef("x") >= 1, v.coef("x") <= 0])
    with pytest.raises(pq.SolverError, match="constraints can all hold"):
        impossible.fit(solver="scs")


def test_ctrl_c_in_scs_is_not_taken_for_a_failure(panel, monkeypatch):
    solve = scs.solve

    def interrupted(*args, **settings):
        result = solve(*args, **settings)
        result["info"] |= {"status": "interrupted", "status_val": scs.SIGINT}
        return result

    monkeypatch.setattr(scs, "solve", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model_of(panel).fit(solver="scs")
