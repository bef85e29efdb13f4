"""The structured solver on seeded random problems, against Clarabel on the same arrays."""

from dataclasses import replace

import numpy as np
import pytest

from pqr_cvx.errors import DataError, SolverError
from pqr_cvx.solvers import structured
from pqr_cvx.solvers.structured import (
    cores,
    elimination,
    interior,
    limits,
    parts,
)

from .problems import clarabel_objective, objective, random_problem


@pytest.mark.parametrize("seed", range(40))
def test_blocks_pieces_and_cones_agree_with_clarabel(seed):
    problem = random_problem(seed)
    assert objective(problem) == pytest.approx(clarabel_objective(problem), rel=1e-6, abs=1e-6)


@pytest.mark.parametrize("way", ["quantiles first", "dense core", "sparse core", "iterative core"])
@pytest.mark.parametrize("seed", range(50, 60))
def test_every_elimination_reaches_the_same_optimum(seed, way, monkeypatch):
    expected, bordered = objective(random_problem(seed, n=40, K=2, p=3)), elimination._bordered

    def biased(where, tail, clique):
        wanted = way == "quantiles first" and clique.max() >= 0
        return bordered(where, tail, clique)._replace(seconds=0 if wanted else 1e9)

    monkeypatch.setattr(elimination, "_bordered", biased)
    if way == "iterative core":
        monkeypatch.setattr(cores, "choose", cores.IterativeCore)
    if way == "sparse core":
        monkeypatch.setattr(cores, "choose", cores.SparseCore)
    assert objective(random_problem(seed, n=40, K=2, p=3)) == pytest.approx(expected, rel=1e-7)


def test_large_crossed_blocks_are_peeled(paths):
    problem = random_problem(3, n=1500, T=2, K=1, p=2, loss="check", penalty="ridge", further=[900])
    assert objective(problem) == pytest.approx(clarabel_objective(problem), rel=1e-6)
    assert paths[-1].system.S.counts


@pytest.mark.parametrize("seed", range(4))
def test_the_compiled_loop_gives_the_same_bits(seed, paths, monkeypatch):
    problem = random_problem(seed, p=3, loss="check", penalty="lasso")
    monkeypatch.setattr(interior, "WARM_UP", 0)
    compiled = structured.solve(problem)
    assert paths[0].is_plain()
    monkeypatch.setattr(interior, "QUICK", 0)
    assert all(map(np.array_equal, structured.solve(problem), compiled))


def test_a_quadratic_problem_takes_no_steps_beyond_its_start(paths):
    objective(random_problem(0, n=30, p=3, loss="squares", penalty="ridge"))
    assert paths[0].steps == 0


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
    monkeypatch.setattr(limits, "MAX_ENTRIES", 10_000)
    problem = random_problem(0, n=1000, T=4, K=1, p=2, penalty="none", further=[800])
    with pytest.raises(DataError, match="too large"):
        structured.solve(problem)


@pytest.mark.parametrize("penalty", ["lasso", "ridge", "slopes"])
def test_quantiles_that_share_nothing_reach_the_same_optimum_apart(penalty, paths, monkeypatch):
    drawn = (random_problem(seed, K=3, p=3, penalty=penalty, further=[]) for seed in range(50))
    problem = next(found for found in drawn if not found.columns[1].shared)
    together = objective(problem)
    monkeypatch.setattr(parts, "SMALL", 0)
    assert objective(problem) == pytest.approx(together, rel=1e-6)
    assert len(paths) == 1 + 3


def test_a_path_that_stalls_at_the_end_leaves_its_first_close_point(monkeypatch):
    problem = random_problem(5, penalty="groups")
    expected = objective(problem)
    monkeypatch.setattr(interior, "FEASIBLE", 0.0)  # a balance that no step can reach
    assert objective(problem) == pytest.approx(expected, rel=1e-8)
