"""Preprocessing for many separate quantiles, a batch at a time.

Around a smoothed fit, a narrow regression keeps so few rows that Python's calls would outweigh
them. So the reduced problems of a batch of quantiles are solved as one. A quantile that is left
with a wrong sign is then solved alone, starting from its neighbour as in Chernozhukov,
Fernández-Val and Melly (2022).
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.errors import SolverError
from pqr_cvx.model.piecewise import Pieces
from pqr_cvx.solvers.problem import Answer, Problem, WarmStart
from pqr_cvx.solvers.structured import decomposition, stack
from pqr_cvx.solvers.structured.interior_point.mehrotra import CentralPath
from pqr_cvx.solvers.structured.linear_systems.ordering import stack_and_order
from pqr_cvx.solvers.structured.working_set import smoothing
from pqr_cvx.solvers.structured.working_set.bands import NARROW, BandRule
from pqr_cvx.solvers.structured.working_set.globs import Globber
from pqr_cvx.solvers.structured.working_set.preprocessing import START_MU

MIN_QUANTILES = 10  # with fewer, batches save too little
BATCH_ROWS = 200_000  # of the loss. A larger batch waits for memory, and for its slowest quantile
MAX_ITERATIONS = 40  # a batch that needs more lacks rows that matter


def solve(problem: Problem, warm_start: WarmStart | None, inner: decomposition.Solver) -> Answer:
    """Solve in batches if the problem suits, and otherwise by ``inner`` on each separable part."""
    K, (N, p) = len(problem.pieces.lo), problem.columns[0].matrix.shape
    if K < MIN_QUANTILES or p > NARROW or N > BATCH_ROWS / 2 or not smoothing.suits(problem):
        return decomposition.solve(problem, warm_start, inner)
    fit = smoothing.minimise(problem)
    z, loss_dual, iterations = fit.z, np.empty((K, 1, N)), 0
    is_solved, near = np.zeros(K, bool), np.flatnonzero(fit.is_near)
    for batch in smoothing.split(near, BATCH_ROWS // N):
        with suppress(SolverError):
            answer, is_solved[batch] = _reduced(_at(problem, batch), z[batch], fit.h[batch])
            z[batch], loss_dual[batch] = answer.z.reshape(-1, p), answer.loss_dual
            iterations += answer.iterations
    for k in np.flatnonzero(~is_solved).tolist():
        neighbour = WarmStart(z[k - 1]) if k else None
        answer = inner(_at(problem, np.array([k])), neighbour)
        z[k], loss_dual[k] = answer.z, answer.loss_dual[0]
        iterations += answer.iterations
    return Answer(z.ravel(), loss_dual, np.zeros(0), np.zeros(0), iterations)


def _at(problem: Problem, quantiles: Array) -> Problem:
    """The problem at these quantiles. Its terms are empty, so they depend only on how many."""
    terms, key = problem.terms, ("batch", len(quantiles) * problem.columns[0].matrix.shape[1])
    if key not in terms.cache:
        terms.cache[key] = decomposition.Subproblem.of(terms, np.arange(0), np.arange(key[1]))
    pieces = Pieces(*(values[quantiles] for values in problem.pieces))
    cache = problem.cache.setdefault(key, {})
    return replace(problem, pieces=pieces, terms=terms.cache[key].terms(terms), cache=cache)


def _reduced(problem: Problem, z: Array, h: Array) -> tuple[Answer, Array]:
    """The optimum with globs around a smoothed fit, and by quantile whether every sign is right."""
    observations = None if problem.weights.all() else problem.weights.nonzero()[0]
    rows, ordering = stack_and_order(problem, observations)
    bands = BandRule(problem, rows)
    band, z = bands.around_smoothed(h), z.ravel()
    globs = Globber(rows, bands.box_width).glob(z, rows.times(z), band, move_effects=False)
    path = CentralPath(rows.reduced(globs.kept, globs.duals), ordering)
    path.start(z, START_MU * band.typical * bands.box_width).follow(0.0, MAX_ITERATIONS)
    agreement = (rows.boxes[stack.B] - rows.times(path.z)) * globs.duals
    is_right = agreement.reshape(bands.shape).min(axis=1) >= 0
    optimum = stack.Optimum(path.z, globs.all_duals(path.d), path.iterations)
    return stack.answer(problem, rows, optimum), is_right
