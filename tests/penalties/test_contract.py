"""What every public penalty class must do. A new class fails here until it has a case."""

import os
from typing import NamedTuple

import cvxpy as cp
import numpy as np
import pytest
from joblib import Parallel, delayed
from numpy.testing import assert_allclose

import pqr_cvx as pq
from pqr_cvx.model import penalties


class Case(NamedTuple):
    penalty: pq.Penalty
    value: object  # P(α) in NumPy, from the effects and one row of data per individual
    degree: int  # P(cα) = c**degree P(α)
    cones: bool = False


def gaps(a):
    return np.abs(np.subtract.outer(a, a))


def group_norms(a, people):
    members = (a[people.region == region] for region in "NESW")
    return sum(np.sqrt(len(m)) * np.linalg.norm(m) for m in members)


def chain(a, people):
    ranked = a[np.argsort(people.z)]
    return sum(np.abs(ranked[k:] - ranked[:-k]).sum() for k in (1, 2)) / len(a)


def adaptive(a, people):
    return (gaps(a) / (gaps(people.z.to_numpy()) + np.eye(len(a)))).sum() / 2 / len(a)


CASES = [
    Case(pq.L1(0.6), lambda a, _: np.abs(a).sum(), 1),
    Case(pq.L1(0.6, weights="cost"), lambda a, people: people.cost @ np.abs(a), 1),
    Case(pq.L2(0.4), lambda a, _: a @ a, 2),
    Case(pq.L2(0.4, weights="cost"), lambda a, people: people.cost @ a**2, 2),
    Case(pq.GroupLasso(0.5, groups="region"), group_norms, 1, cones=True),
    Case(pq.Fused(0.9), lambda a, _: gaps(a).sum() / 2 / len(a), 1),
    Case(pq.Fused(3, neighbours=2, initial="z"), chain, 1),
    Case(pq.Fused(0.2, adaptive=1, initial="z"), adaptive, 1),
    Case(
        pq.Fused(7, edges=[(100, 114, 2.0), (121, 107, 1.0), (114, 100, 2.0)]),
        lambda a, _: (2 * abs(a[0] - a[2]) + abs(a[3] - a[1])) / len(a),
        1,
    ),
    Case(pq.Custom(lambda a: cp.norm_inf(a), 3), lambda a, _: np.abs(a).max(), 1),
    Case(pq.L1(0.4) + pq.Fused(0.2), lambda a, _: 0.4 * np.abs(a).sum() + gaps(a).mean() * 2.4, 1),
]
every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: repr(case.penalty))
TAUS = np.array([0.3, 0.6])


def model(data):
    return pq.PanelQR("y ~ x + v", data, "id", quantiles=TAUS, weights="w")


def test_every_public_class_has_a_case():
    exported = [getattr(module, name) for module in (pq, penalties) for name in module.__all__]
    classes = {c for c in exported if isinstance(c, type) and issubclass(c, pq.Penalty)}
    # test_steps.py and test_targets.py have the contracts of these and of Nuclear.
    with_steps = {pq.AdaptiveL1, pq.SCAD, pq.MCP, pq.Reweighted}
    assert classes - {pq.Penalty} == {type(case.penalty) for case in CASES} | with_steps | {
        pq.Nuclear
    }


@every_case
def test_the_value_is_the_documented_formula(panel, case):
    a, people = np.random.default_rng(1).normal(size=24), panel.groupby("id").first()
    stated = case.penalty.expression(cp.Constant(a), model(panel).panel)
    assert stated.value == pytest.approx(case.value(a, people))


@every_case
def test_the_objective_is_the_loss_plus_lambda_times_that_value(panel, case):
    fit = model(panel).fit(case.penalty)
    r, people = fit.resids.to_numpy(), panel.groupby("id").first()
    loss = (panel.w @ (r * (TAUS - (r < 0)))).mean()
    penalty = case.penalty.lam * case.value(fit.effects.to_numpy(), people)
    assert fit.objective == pytest.approx(loss + penalty, rel=1e-7)


@every_case
def test_every_solver_reaches_the_same_objective_or_refuses(panel, case):
    declared = model(panel).problem(case.penalty).solve("CLARABEL")
    for solver in ("auto", "clarabel", "structured", "highs"):
        if case.cones and solver == "highs":
            with pytest.raises(pq.SolverError, match=r'needs cones\. Use "clarabel"'):
                model(panel).fit(case.penalty, solver=solver)
        else:
            fit = model(panel).fit(case.penalty, solver=solver)
            assert fit.objective == pytest.approx(declared, rel=1e-7)
            assert fit.solver == solver or solver == "auto"


@every_case
def test_row_order_does_not_matter(panel, case):
    one, other = (
        model(data).fit(case.penalty).bootstrap(3)
        for data in (panel, panel.sample(frac=1, random_state=0))
    )
    assert one.effects.equals(other.effects)
    assert one.draws.equals(other.draws)


@every_case
@pytest.mark.parametrize("unit", [1e-6, 1e7])
def test_estimates_follow_the_units_of_y(panel, case, unit):
    plain = model(panel).fit(case.penalty)
    scaled = model(panel.assign(y=panel.y * unit)).fit(case.penalty * unit ** (1 - case.degree))
    assert scaled.objective / unit == pytest.approx(plain.objective, rel=1e-7)
    assert_allclose(scaled.params[1:] / unit, plain.params[1:], atol=1e-4)


def test_a_worker_process_gets_the_same_fits(panel):
    shared, penalties = model(panel), [case.penalty for case in CASES]
    task = delayed(lambda penalty: (os.getpid(), shared.fit(penalty)))
    for penalty, (pid, fit) in zip(
        penalties, Parallel(2, "loky")(map(task, penalties)), strict=True
    ):
        assert pid != os.getpid()
        assert_allclose(fit.params, shared.fit(penalty).params, atol=1e-9)
        assert repr(fit.penalty) == repr(penalty)
