"""The certificate rejects answers that are slightly wrong, whatever a solver says of them."""

from dataclasses import replace

import cvxpy as cp
import numpy as np
import pytest

import pqr_cvx as pq
from pqr_cvx.solvers import fenchel_young, solve, structured
from pqr_cvx.solvers.certificate import certify
from pqr_cvx.solvers.prepare import Prepared

from .programs import program_of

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


@pytest.mark.parametrize("size", [1e3, 1e10, 1e17, 1e200])
def test_huge_multipliers_that_cancel_do_not_widen_the_tolerance(panel, size):
    """Opposite inequalities set x's slope to -v's. Zero slopes are feasible, but not optimal."""

    def solved(constraints):
        return solve(program_of("y ~ x + v", panel, [0.5], pq.L1(0.5), constraints))

    right = solved(lambda v: [v.coef("x") >= -v.coef("v"), v.coef("x") <= -v.coef("v")])
    wrong = solved(lambda v: [v.coef("x") == 0, v.coef("v") == 0])
    assert wrong.objective > 1.01 * right.objective
    row_dual = np.r_[wrong.answer.row_dual[:-2], -size, -size]
    assert not certify(right.problem, wrong.answer._replace(row_dual=row_dual))


def test_huge_cone_multipliers_that_cancel_do_not_widen_it_either(panel):
    def solved(constraints):
        return solve(program_of("y ~ x + v", panel, [0.5], None, constraints))

    def opposite(v):  # |1| <= 1 ± the sum of the slopes
        return [cp.SOC(1 + sign * cp.sum(v.slopes), cp.Constant([1.0])) for sign in (1, -1)]

    right, wrong = solved(opposite), solved(lambda v: [v.slopes == 0])
    assert wrong.objective > 1.01 * right.objective
    z = np.zeros_like(right.answer.z)
    z[: len(wrong.answer.z)] = wrong.answer.z
    forged = right.answer._replace(
        z=z, loss_dual=wrong.answer.loss_dual, cone_dual=np.array([1e12, -1e12, 1e12, -1e12])
    )
    assert not certify(right.problem, forged)


@pytest.mark.parametrize("lam", [1e6, 1e10])
def test_multipliers_as_large_as_a_huge_lambda_are_accepted(panel, lam):
    model = pq.PanelQR("y ~ x + v", panel, "id", constraints=lambda v: [v.effects >= 0])
    pooled = pq.QuantReg("y ~ x + v", panel).fit()
    assert model.fit(pq.L1(lam)).objective == pytest.approx(pooled.objective, rel=1e-7)


def test_a_canonical_form_that_differs_from_the_declared_objective_is_caught(panel):
    """The loss's pieces, which the solvers read, are here those of another quantile."""

    class Mislabelled(pq.Loss):
        def expression(self, r, tau):
            return cp.pos(r) + (tau - 1) * r

        @property
        def pieces(self):
            return pq.Check().at([0.4]).pieces

    with pytest.raises(pq.SolverError, match="the declared problem's differs"):
        pq.PanelQR("y ~ x", panel, "id", quantiles=0.7, loss=Mislabelled()).fit(pq.L1())


def test_a_constraint_that_the_solver_was_not_given_is_caught(panel, monkeypatch):
    loose = solve(program_of("y ~ x", panel, [0.5], None, lambda v: [v.coef("x") <= 100]))
    tight = program_of("y ~ x", panel, [0.5], None, lambda v: [v.coef("x") <= -1])
    monkeypatch.setattr(Prepared, "problem", lambda *_: (loose.problem, 1.0))
    with pytest.raises(pq.SolverError, match="violates a declared constraint"):
        solve(tight)


@pytest.mark.parametrize("loss", [pq.Check(), pq.Expectile()])
@pytest.mark.parametrize("penalty", [None, pq.L1(1e12), pq.GroupLasso(1e5, groups="region")])
def test_rounding_error_is_not_mistaken_for_another_problem(panel, loss, penalty):
    def fit(data):
        return pq.PanelQR("y ~ x", data, "id", quantiles=0.31, loss=loss).fit(penalty)

    shifted = fit(panel.assign(y=panel.y + 1e11, x=panel.x + 1e8))
    assert shifted.objective == pytest.approx(fit(panel).objective, rel=1e-4)


@pytest.mark.parametrize("is_loss", [True, False])
def test_the_compiled_row_loop_agrees_with_numpy_on_every_kind_of_row(is_loss):
    rng = np.random.default_rng(0)
    kinds = [(-0.7, 0.3, 0), (-np.inf, np.inf, 1), (-2, 2, 0.5), (-np.inf, 0, 0), (0, 0, 0)]
    r = rng.normal(size=(1, 40)) * 10.0 ** rng.integers(-3, 9, 40)
    weights = rng.exponential(size=40) * (rng.random(40) > 0.2)
    dual = rng.normal(size=r.shape) * weights
    for kind in kinds:
        f, d = np.array(kind, float)[:, None, None], np.empty((2, 1, *r.shape))
        totals = np.empty((2, 3, 1))
        for k, sums in enumerate([fenchel_young.sums, structured.compiled_sums()]):
            sums(r[None], dual[None], f, weights[None], is_loss, d[k], totals[k])
        assert totals[1] == pytest.approx(totals[0], rel=1e-12)
        np.testing.assert_allclose(d[1], d[0], rtol=1e-14)
