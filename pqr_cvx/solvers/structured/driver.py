"""From a problem to a stack of rows, and from the stack's optimum to an answer."""

import numpy as np

from pqr_cvx.errors import SolverError
from pqr_cvx.solvers.problem import Answer, Guess, Problem
from pqr_cvx.solvers.structured import design, elimination, interior, stack
from pqr_cvx.solvers.structured.rows import HI, KAPPA, LO


def solve(problem: Problem, guess: Guess | None) -> Answer:
    terms, weights = problem.terms, problem.weights
    if terms.cones.other:
        raise SolverError('The structured solver takes second-order cones only. Use "clarabel".')
    entity = design.individuals(problem)
    columns, y, used = design.split(problem, entity), problem.y, slice(None)
    plan = elimination.choose(problem, entity, len(columns.X))
    if not weights.all():
        used = np.flatnonzero(weights)
        columns, y, weights = columns.take(used), y[used], weights[used]
    whole = stack.build(problem, columns, y, weights, plan.lifts)
    lo, hi, kappa = whole.rows[LO], whole.rows[HI], whole.rows[KAPPA]
    keep = (lo < hi) & (kappa < np.inf)
    if keep.all():
        z, d = interior.minimise(whole, plan.system(whole))
    else:
        d = np.zeros(whole.height)
        d[: len(keep)] = np.where(keep, 0.0, np.clip(0.0, lo, hi))
        kappa[kappa == np.inf] = 0
        part = whole.keeping(keep, d[: len(keep)])
        z, found = interior.minimise(part, plan.system(part))
        d[np.append(keep, np.ones(len(d) - len(keep), bool))] = found
    losses, count = whole.losses, len(keep)
    d[:count] = d[:count].clip(lo, hi)
    loss_dual = np.zeros((*problem.pieces.lo.shape, len(problem.y)))
    loss_dual[..., used] = d[:losses].reshape(*problem.pieces.lo.shape, -1)
    return Answer(z, loss_dual, d[losses:count], -d[count : count + len(terms.h)])
