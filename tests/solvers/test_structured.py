"""The structured solver on seeded random problems, against Clarabel on the same arrays."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse

from pqr_cvx.errors import DataError, SolverError
from pqr_cvx.solvers import structured
from pqr_cvx.solvers.structured import decomposition
from pqr_cvx.solvers.structured.interior_point import mehrotra
from pqr_cvx.solvers.structured.linear_systems import dense, ordering, sparse_ldl

from .problems import clarabel_objective, objective, random_problem


@pytest.mark.parametrize("seed", range(40))
def test_blocks_pieces_and_cones_agree_with_clarabel(seed):
    problem = random_problem(seed)
    assert objective(problem) == pytest.approx(clarabel_objective(problem), rel=1e-6, abs=1e-6)


@pytest.mark.parametrize("way", ["quantiles first", "dense core", "sparse core", "iterative core"])
@pytest.mark.parametrize("seed", range(50, 60))
def test_every_ordering_reaches_the_same_optimum(seed, way, monkeypatch):
    expected = objective(random_problem(seed, n=40, K=2, p=3))
    envelope_ordering = ordering._envelope_ordering

    def biased(pattern, is_border, clique):
        wanted = way == "quantiles first" and clique.max() >= 0
        return envelope_ordering(pattern, is_border, clique)._replace(seconds=0 if wanted else 1e9)

    monkeypatch.setattr(ordering, "_envelope_ordering", biased)
    if way == "iterative core":
        monkeypatch.setattr(sparse_ldl, "core_solver", sparse_ldl.IterativeCore)
    if way == "sparse core":
        monkeypatch.setattr(sparse_ldl, "core_solver", sparse_ldl.SparseCore)
    assert objective(random_problem(seed, n=40, K=2, p=3)) == pytest.approx(expected, rel=1e-7)


def test_large_crossed_blocks_are_eliminated_in_levels(paths):
    problem = random_problem(3, n=1500, T=2, K=1, p=2, loss="check", penalty="ridge", further=[900])
    assert objective(problem) == pytest.approx(clarabel_objective(problem), rel=1e-6)
    assert paths[-1].system.S.level_sizes


def test_a_zero_pivot_in_a_later_sparse_factor_is_an_error():
    core, no_ridge = sparse_ldl.SparseCore(sparse.csr_array(np.ones((2, 2)))), np.zeros(2)
    core.factorise(sparse.csr_array([[2.0, 1], [1, 2]]), no_ridge)
    assert core.solve(np.array([[3.0], [3]])).ravel() == pytest.approx([1, 1])
    with pytest.raises(SolverError, match="lost its accuracy"):
        core.factorise(sparse.csr_array(np.ones((2, 2))), no_ridge)


@pytest.mark.parametrize("penalty", ["none", "lasso", "ridge", "form", "ordered"])
def test_the_iteration_is_the_same_compiled_and_in_python(penalty, paths, monkeypatch):
    problem = random_problem(1, p=3, loss="check", penalty=penalty)
    expected = objective(problem)
    assert paths[0].is_compiled
    monkeypatch.setattr(type(paths[0]), "is_compiled", False)
    assert objective(problem) == pytest.approx(expected, rel=1e-10)
    assert paths[1].iterations == paths[0].iterations


def test_a_quadratic_problem_takes_no_steps_beyond_its_start(paths):
    objective(random_problem(0, n=30, p=3, loss="squares", penalty="ridge"))
    assert paths[0].iterations == 0


def test_unknowns_that_nothing_touches_are_zero():
    problem = random_problem(0, n=30, K=1, p=3, penalty="none", further=[])
    _, (individuals, _, start) = problem.columns
    weights = (individuals.codes % 3 > 0).astype(float)
    effects = structured.solve(replace(problem, weights=weights)).z[start:]
    assert not effects[::3].any() and effects[1::3].all()


def test_an_unbounded_problem_is_an_error():
    problem = random_problem(0, n=10, p=2, loss="check", penalty="none")
    with pytest.raises(SolverError):
        structured.solve(replace(problem, terms=replace(problem.terms, q=problem.terms.q + 1e3)))


def test_a_factor_beyond_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(dense, "MAX_ENTRIES", 10_000)
    problem = random_problem(0, n=1000, T=4, K=1, p=2, penalty="none", further=[800])
    with pytest.raises(DataError, match="too large"):
        structured.solve(problem)


@pytest.mark.parametrize("penalty", ["lasso", "ridge", "slopes"])
def test_quantiles_that_share_nothing_reach_the_same_optimum_apart(penalty, paths, monkeypatch):
    drawn = (random_problem(seed, K=3, p=3, penalty=penalty, further=[]) for seed in range(50))
    problem = next(found for found in drawn if not found.columns[1].shared)
    together = objective(problem)
    monkeypatch.setattr(decomposition, "MIN_WORK", 0)
    assert objective(problem) == pytest.approx(together, rel=1e-6)
    assert len(paths) == 1 + 3


def test_a_path_that_stalls_at_the_end_leaves_its_first_close_point(monkeypatch):
    problem = random_problem(5, penalty="groups")
    expected = objective(problem)
    monkeypatch.setattr(mehrotra, "DUAL_RESIDUAL", 0.0)  # which no step can reach
    assert objective(problem) == pytest.approx(expected, rel=1e-8)
