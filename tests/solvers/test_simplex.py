"""Pivots along a wide path, against the interior-point method and Clarabel."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse

from pqr_cvx.solvers import structured
from pqr_cvx.solvers.certificate import certify
from pqr_cvx.solvers.problem import Columns, WarmStart
from pqr_cvx.solvers.structured import simplex

from .problems import clarabel_objective, pooled


def wide_lasso(seed, ties=False):
    """A function of λ, with rows of any weight and kinks of any slope."""
    rng = np.random.default_rng(seed)
    X = np.column_stack([np.ones(120), rng.normal(size=(120, 159))])
    X = np.round(X) if ties else X
    y = X[:, :6].sum(axis=1) + (rng.integers(3, size=120) if ties else rng.standard_t(3, 120))
    A = sparse.diags_array(rng.choice([-2, 0.5, 1], 160), format="csr")[1:]
    weights = np.ones(120) if ties else rng.exponential(size=120) * (rng.random(120) > 0.1)
    return lambda lam: replace(pooled(X, y, 1, A, (0, -lam, lam, 0)), weights=weights)


@pytest.mark.parametrize("seed", range(5))
def test_pivots_from_another_optimum_reach_the_only_one(seed):
    at = wide_lasso(seed)
    answer = structured.solve(at(5.0))
    for lam in 4.0, 1.5, 6.0:
        answer = simplex.solve(at(lam), WarmStart(answer.z))
        assert certify(at(lam), answer).gap < 1e-12 and answer.iterations > 0
        assert answer.z == pytest.approx(structured.solve(at(lam)).z, abs=1e-5)


def test_pivots_leave_a_choice_among_optima_to_the_interior_point_method():
    problem = wide_lasso(0)(2.0)
    X, z = problem.columns[0].matrix.copy(), structured.solve(problem).z
    used, unused = np.flatnonzero(abs(z) > 1e-6)[1], np.flatnonzero(abs(z) < 1e-9)[0]
    slopes = problem.terms.A.data
    X[:, unused] = X[:, used] * abs(slopes[unused - 1] / slopes[used - 1])  # a twin, at one price
    twins = replace(problem, columns=(Columns(X, False, 0),), cache={})
    assert simplex.solve(twins, WarmStart(z)) is None
    assert abs(structured.solve(twins, WarmStart(z)).z[[used, unused]]).min() > 1e-4


def test_ties_do_not_stop_a_wide_path():
    at, warm_start = wide_lasso(1, ties=True), None
    for lam in 12.0, 8.0, 5.0:
        answer = structured.solve(at(lam), warm_start)
        expected = clarabel_objective(at(lam))
        assert certify(at(lam), answer).objective == pytest.approx(expected, rel=1e-6)
        warm_start = WarmStart(answer.z, answer.loss_dual)


def test_a_vertex_with_every_column_fixed_is_left_quietly(capfd):
    problem = wide_lasso(0)(50.0)
    on_all = pooled(problem.columns[0].matrix, problem.y, 1, sparse.eye_array(160), (0, -99, 99, 0))
    assert simplex.solve(on_all, WarmStart(np.zeros(160))) is None
    assert capfd.readouterr() == ("", "")
