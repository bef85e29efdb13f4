"""A first point for one large fit: the optimum on a subsample."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.solvers.problem import Columns, Problem, Rows

ENOUGH = 25  # observations for each individual, if all individuals are to be in the subsample
BAND = 0.18  # the largest share of rows that a subsample may leave in doubt


class Pilot(NamedTuple):
    problem: Problem  # with its penalty in proportion to the subsample
    observations: Array
    reach: float  # how far its optimum may be off, in the whole problem's standard errors


def subsample(problem: Problem, entity: Columns | None) -> Pilot | None:
    """The pilot, if the problem is large enough and its penalty can be divided."""
    terms, N = problem.terms, np.count_nonzero(problem.weights)
    width = sum(block.matrix.shape[1] for block in problem.columns if block is not entity)
    share = 0.8 * np.sqrt(width) / N ** (1 / 3)  # Portnoy and Koenker's choice
    by_individual = entity is not None and share * N < ENOUGH * entity.matrix.size
    share *= 2 if by_individual else 1
    reach = (6.0 if by_individual else 4.0) / np.sqrt(share)
    if share > 0.2 or reach * np.sqrt(width / N) > BAND or terms.P.nnz or len(terms.h):
        return None
    rng = np.random.default_rng(0)  # steers the work, not the answer
    shares = np.full(len(terms.rows.b), share)
    if entity is not None and by_individual:
        drawn = rng.random(entity.matrix.size) < share
        if not _share_by_individual(problem, entity, drawn, shares):
            return None
        chosen = np.flatnonzero(drawn[entity.matrix.codes])
    else:
        total = len(problem.y)
        chosen = np.sort(rng.choice(total, int(share * total), replace=False, shuffle=False))
    chosen = chosen[problem.weights[chosen] > 0]
    if len(chosen) < 10 * width:
        return None
    b, lo, hi, kappa = terms.rows
    lo, hi = (np.where(shares > 0, side, 0.0) * shares for side in (lo, hi))
    rows = Rows(b, lo, hi, kappa / np.where(shares > 0, shares, 1.0))
    return Pilot(
        replace(problem, terms=replace(terms, rows=rows, q=terms.q * share)), chosen, reach
    )


def _share_by_individual(problem: Problem, entity: Columns, drawn: Array, shares: Array) -> bool:
    """Give each effect's rows a share of one if it is drawn, or else zero. False if any link."""
    A, copies = problem.terms.A, 1 if entity.shared else len(problem.pieces.lo)
    own = A.indices - entity.start
    (entries,) = ((own >= 0) & (own < copies * len(drawn))).nonzero()
    rows = A.indptr.searchsorted(entries, side="right") - 1
    shares[rows] = drawn[own[entries] % len(drawn)]
    linear = problem.terms.q[entity.start : entity.start + copies * len(drawn)]
    return bool((np.diff(A.indptr)[rows] == 1).all() and not linear.any())
