"""Against the faster of two primal forms, as a practised cvxpy user would write them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cvxpy as cp
import numpy as np
from scipy import sparse

import pqr_cvx as pq
from pqr_cvx.experiments.benchmark import inputs
from pqr_cvx.experiments.benchmark.clock import Timing, compared, fastest, gap
from pqr_cvx.experiments.benchmark.inputs import LASSO, QUARTILES


def _solve(panel: pq.Panel, penalty: Callable[[Any], Any], solver: str, form: str) -> float:
    X, N = sparse.csr_array(panel.X), len(panel.y)
    dummies = sparse.csr_array((np.ones(N), (np.arange(N), panel.entity)))
    alpha, loss, constraints = cp.Variable(panel.n_entities), 0, []
    weights = np.array(QUARTILES["quantile_weights"])
    for tau, w in zip(QUARTILES["quantiles"], weights / weights.sum(), strict=True):
        r = panel.y - dummies @ alpha - X @ cp.Variable(X.shape[1])
        if form == "pos":
            loss += w * cp.sum(cp.pos(r) + (tau - 1) * r)
        else:
            above, below = cp.Variable(N, nonneg=True), cp.Variable(N, nonneg=True)
            loss += w * cp.sum(tau * above + (1 - tau) * below)
            constraints.append(above - below == r)
    problem = cp.Problem(cp.Minimize(loss + penalty(alpha)), constraints)
    if solver == "highs":
        return problem.solve("HIGHS", highs_options={"solver": "ipx"})
    return problem.solve("CLARABEL", max_threads=1)


def _huber(alpha: Any) -> Any:
    return cp.sum(cp.huber(alpha, 0.1))


def _all_pairs(alpha: Any) -> Any:
    i, j = np.triu_indices(alpha.size, 1)
    eye = sparse.eye_array(alpha.size, format="csr")
    return cp.norm1((eye[i] - eye[j]) @ alpha) / alpha.size


def rows(quick: bool) -> Iterator[Timing]:
    cases: list[tuple[str, pq.Penalty, Callable[[Any], Any], str]] = [
        ("L2", pq.L2(), cp.sum_squares, "auto"),
        ("Custom Huber", pq.Custom(_huber), _huber, "auto"),
        ("One Euclidean norm", pq.Custom(cp.norm2), cp.norm2, "auto"),
        ("All-pairs Fused", pq.Fused(), _all_pairs, "auto"),
        ('L1, solver="clarabel"', LASSO, lambda a: cp.norm1(a) / 2, "clarabel"),
        ('L1, solver="highs"', LASSO, lambda a: cp.norm1(a) / 2, "highs"),
    ]
    wages = pq.datasets.wagepan()
    # Each timing drops another man, so that our side too compiles its penalty every time.
    models = (inputs.wage_model(wages[8 * men :]) for men in range(1, 100))
    for name, penalty, by_hand, solver in cases[: 2 if quick else None]:
        timings = [fastest(partial(next(models).fit, penalty, solver=solver), 1) for _ in range(3)]
        ours, fit = min(timings, key=lambda timing: timing[0])
        theirs = partial(_solve, fit.panel, by_hand, solver)
        peer, objective = min(fastest(partial(theirs, form)) for form in ("pos", "split"))
        yield compared(f"{name}, wages", ours, peer, gap([fit], [objective]))
