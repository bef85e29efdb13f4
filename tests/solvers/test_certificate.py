"""The certificate rejects answers that are slightly wrong, whatever a solver says of them."""

from dataclasses import replace

import cvxpy as cp
import numpy as np
import pytest

import pqr_cvx as pq
from pqr_cvx.solvers import solve, structured
from pqr_cvx.solvers.certificate import certify

from .awkward import program_of

PENALTIES = {
    "kinks": pq.L1(0.5),
    "squares": pq.L2(0.5),
    "second-order cones": pq.GroupLasso(0.5, groups="region"),
    "exponential cones": pq.Custom(lambda a: cp.sum(cp.logistic(a) + cp.logistic(-a))),
    "power cones": pq.Custom(lambda a: cp.sum(cp.power(cp.abs(a), 1.3, approx=False))),
    "a semidefinite cone": pq.Custom(lambda a: cp.normNuc(cp.reshape(a, (6, 4), order="F"))),
}


@pytest.mark.parametrize("penalty", PENALTIES.values(), ids=PENALTIES)
def test_an_error_in_any_one_unknown_is_seen(panel, penalty):
    program = program_of("y ~ x + v", panel, [0.3, 0.8], penalty)
    solution = solve(program)
    problem, answer = solution.problem, solution.answer
    assert solution.objective == pytest.approx(program.problem().solve("CLARABEL"), rel=1e-7)
    assert 0 <= solution.stats.gap <= 1e-7
    for step in 0.02 * np.eye(len(answer.z))[: program.layout.size]:
        assert not certify(problem, answer._replace(z=answer.z + step))
    assert not certify(problem, answer._replace(z=answer.z * np.nan))
    assert not certify(problem, answer._replace(loss_dual=answer.loss_dual * 0.999))


@pytest.mark.parametrize("penalty", list(PENALTIES.values())[2:], ids=list(PENALTIES)[2:])
def test_a_point_outside_a_cone_is_seen(panel, penalty):
    """Lowering the variables that cvxpy added lowers the objective, and leaves the cones."""
    program = program_of("y ~ x + v", panel, [0.5], penalty)
    solution = solve(program)
    z = solution.answer.z.copy()
    z[program.layout.size :] -= 1e-3 * np.sign(solution.problem.terms.q[program.layout.size :])
    assert not certify(solution.problem, solution.answer._replace(z=z))


def test_the_optimum_of_another_problem_is_not_passed_on(panel, monkeypatch):
    """As when a solver drops a constraint whose coefficients are tiny, and reports success."""
    data = panel.assign(v=panel.v * 1e12)
    loose, tight = (
        program_of("y ~ x + v", data, [0.5], pq.L1(), lambda v, b=bound: [v.coef("v") >= b])
        for bound in (-1e-11, 0)
    )
    other = solve(loose).answer
    monkeypatch.setattr(structured, "solve", lambda *_: other)
    with pytest.raises(pq.SolverError, match="did not certify"):
        solve(tight, "structured")
    assert solve(tight).values["params"][2, 0] == pytest.approx(0, abs=1e-19)


def test_broken_constraints_do_not_cancel(panel):
    def program(sign):
        def bounds(v):
            return [v.coef("x") >= sign * 1e5, v.coef("x") <= -sign * 1e5]

        return program_of("y ~ x", panel, [0.5], None, bounds)

    solution = solve(program(-1))
    terms = solution.problem.terms
    crossed = replace(terms, rows=terms.rows._replace(b=-terms.rows.b))
    assert not certify(replace(solution.problem, terms=crossed), solution.answer)
    with pytest.raises(pq.SolverError):
        solve(program(1))
