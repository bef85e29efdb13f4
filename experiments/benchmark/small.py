"""Many fits of a small model, as in a class or a Monte Carlo study, against R's quantreg."""

import warnings
from collections.abc import Iterator
from functools import partial

import cvxpy as cp
import numpy as np

import pqr_cvx as pq
from pqr_cvx.experiments.benchmark import inputs, quantreg
from pqr_cvx.experiments.benchmark.clock import Timing, compared, fastest, gap
from pqr_cvx.experiments.benchmark.inputs import LASSO

POINTS, FOLDS = 25, 5
LAMS = np.linspace(0.05, 3, POINTS).tolist()
# quantreg takes only the lasso, so its time under that penalty is the peer's in every row.
PENALTIES = {
    "L1": pq.L1(),
    "L2": pq.L2(),
    "a user's Huber penalty": pq.Custom(lambda effects: cp.sum(cp.huber(effects))),
    "a user's Euclidean norm": pq.Custom(cp.norm2),
}


def _pooled_draws(reps: int) -> Iterator[Timing]:
    for work, model in {
        "Engel's 235 rows": pq.QuantReg("foodexp ~ income", pq.datasets.engel()),
        "500 rows, 5 regressors": pq.QuantReg(*inputs.cross_section(500, 5)),
    }.items():
        draw = partial(model.fit().bootstrap, reps, n_jobs=1, progress=False, conventional=True)
        peer, _ = quantreg.solve_pooled("boot.rq", model.panel, reps)
        yield compared(f"{reps} draws, {work}, against boot.rq", fastest(draw, 5)[0], peer)


def _panel_repeats(reps: int) -> Iterator[Timing]:
    model, rng = inputs.panel_model(50, 5, 1), np.random.default_rng(0)
    whole = quantreg.matrix(model.panel)
    training = [whole[np.arange(len(whole)) % FOLDS != fold] for fold in range(FOLDS)]
    draws, _ = quantreg.solve([quantreg.resampled(model.panel, rng) for _ in range(reps)], [0.5], 3)
    folds, _ = quantreg.solve([*training, whole], LAMS, 3)
    path, _ = quantreg.solve([whole], LAMS, 3)
    for name, penalty in PENALTIES.items():
        fit, quiet = model.fit(penalty * 0.5), {"n_jobs": 1, "progress": False}
        for work, ours, peer in [
            (f"{reps} draws", partial(fit.bootstrap, reps, conventional=True, **quiet), draws),
            (
                f"{FOLDS} folds at {POINTS} λs",
                partial(model.select, penalty, lams=LAMS, **quiet),
                folds,
            ),
            (f"A {POINTS}-point path", partial(model.path, penalty, LAMS, n_jobs=1), path),
        ]:
            with warnings.catch_warnings(
                action="ignore", category=pq.PqrWarning
            ):  # of the grid's edge
                seconds, _ = fastest(ours, 5)
            yield compared(f"{work}, 50 × 5, {name}", seconds, peer)


def _new_panels(reps: int) -> Timing:
    models = [inputs.panel_model(50, 5, 1, seed) for seed in range(reps)]
    ours, fits = fastest(lambda: [model.fit(LASSO) for model in models])
    peer, objectives = quantreg.solve([quantreg.matrix(m.panel) for m in models], [LASSO.lam])
    return compared(f"{reps} separate panels, 50 × 5, L1", ours, peer, gap(fits, objectives))


def rows(quick: bool) -> Iterator[Timing]:
    if quantreg.installed():
        reps = 19 if quick else 499
        yield from _pooled_draws(reps)
        yield from _panel_repeats(reps)
        yield _new_panels(reps)
