"""Column screening. Of many coefficients with a kink at zero, most stay there.

The problem is solved with those held at zero. Any whose kink cannot bear the loss's pull on it are
released, until all can.
"""

from typing import NamedTuple

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.solvers.design import column_sums
from pqr_cvx.solvers.problem import Answer, Guess, Problem
from pqr_cvx.solvers.structured.parts import Part, Solver, narrowed

MANY = 100  # columns from which screening pays
FIRST = 30  # columns that may be released at once, beyond as many as are free already
NEAR = 0.9  # the share of its kink's strength at which a column is released, to save a round
ZERO = 1e-7  # a guessed coefficient this small starts out held


class Kinks(NamedTuple):
    """The columns that can be held, and by quantile and column their unknowns and kinks' rows."""

    columns: Array
    unknowns: Array
    rows: Array


def holdable(problem: Problem) -> Kinks | None:
    """The columns whose every row is theirs alone and least at zero, if there are enough."""
    terms, K, (design, _, start) = problem.terms, len(problem.pieces.lo), problem.columns[0]
    N, p = design.shape
    if p < max(MANY, N / 30):
        return None
    A, (b, lo, hi, kappa) = terms.A, terms.rows
    lengths = np.diff(A.indptr)
    plain = (lengths == 1) & (b == 0) & (lo <= 0) & (hi >= 0)
    (kinks,) = (plain & (kappa == 0) & (lo < 0) & (hi > 0)).nonzero()
    row = np.full(len(terms.q), -1)
    row[A.indices[A.indptr[kinks]]] = kinks
    row[A.indices[np.repeat(~plain, lengths)]] = row[terms.P.indices] = row[terms.G.indices] = -1
    unknowns = start + np.arange(K * p).reshape(K, p)
    (columns,) = (row[unknowns] >= 0).all(axis=0).nonzero()
    unknowns = unknowns[:, columns]
    return Kinks(columns, unknowns, row[unknowns]) if len(columns) >= MANY else None


def solve(problem: Problem, guess: Guess | None, kinks: Kinks, inner: Solver) -> Answer:
    free = np.zeros(len(kinks.columns), bool)
    if guess is not None and guess.z is not None:
        free |= (np.abs(guess.z[kinks.unknowns]) > ZERO).any(axis=0)
        if guess.loss_dual is not None:
            _release(free, _strain(problem, kinks, guess.loss_dual)[1])
    free[0] |= len(free) == problem.columns[0].matrix.shape[1] and not free.any()  # never none
    while not free.all():
        answer = _holding(problem, guess, kinks, ~free, inner)
        duals, strain = _strain(problem, kinks, answer.loss_dual)
        if strain[~free].max() <= 1:
            answer.row_dual[kinks.rows[:, ~free]] = duals[:, ~free]
            return answer
        _release(free, strain)
        guess = Guess(answer.z, answer.loss_dual)
    return inner(problem, guess)


def _strain(problem: Problem, kinks: Kinks, loss_dual: Array) -> tuple[Array, Array]:
    """The kinks' duals that balance the loss's, and by column their size against their limit."""
    A, (_, lo, hi, _) = problem.terms.A, problem.terms.rows
    pull = problem.terms.q - column_sums(problem, loss_dual.sum(axis=1))
    duals = pull[kinks.unknowns] / A.data[A.indptr[kinks.rows]]
    return duals, np.maximum(duals / lo[kinks.rows], duals / hi[kinks.rows]).max(axis=0)


def _release(free: Array, strain: Array) -> None:
    worst = np.argsort(np.where(free, 0.0, -strain), kind="stable")[: FIRST + free.sum()]
    free[worst[strain[worst] > NEAR]] = True


def _holding(
    problem: Problem, guess: Guess | None, kinks: Kinks, held: Array, inner: Solver
) -> Answer:
    """The optimum with these columns at zero. Their rows' duals are left at zero."""
    terms, (first, *others) = problem.terms, problem.columns
    gone = np.zeros(len(terms.q), bool)
    gone[kinks.unknowns[:, held]] = True
    rows = np.ones(len(terms.rows.b), bool)
    rows[np.repeat(np.arange(len(rows)), np.diff(terms.A.indptr))[gone[terms.A.indices]]] = False
    part = Part.of(terms, np.flatnonzero(rows), np.flatnonzero(~gone))
    kept = np.delete(np.arange(first.matrix.shape[1]), kinks.columns[held])
    blocks = [first._replace(matrix=first.matrix[:, kept])]
    blocks += [block._replace(start=block.start - int(gone.sum())) for block in others]
    small = Problem(problem.y, problem.weights, problem.pieces, tuple(blocks), part.terms(terms))
    found = inner(small, guess and narrowed(guess, part.unknowns))
    z, row_dual = np.zeros(len(gone)), np.zeros(len(rows))
    z[part.unknowns], row_dual[part.rows] = found.z, found.row_dual
    return found._replace(z=z, row_dual=row_dual)
