"""Constraint screening. Of many inequalities on few unknowns, few bind.

The problem is solved under the tightest. Any that its optimum breaks are added, until none is.
"""

from dataclasses import replace

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.errors import SolverError
from pqr_cvx.solvers.problem import Answer, Guess, Problem, Rows, Terms
from pqr_cvx.solvers.structured.parts import Solver

MANY = 2000  # inequalities from which screening pays
PER_UNKNOWN = 20  # inequalities that are added at once, for each unknown that they hold
BROKEN = 1e-10  # by how much an unused inequality may miss


def optional(terms: Terms) -> tuple[Array, int] | None:
    """Which rows to screen and how many to add at once, if that would save work."""
    _, lo, hi, kappa = terms.rows
    if len(lo) < MANY:
        return None
    inequality = (lo == -np.inf) & (hi == 0) & (kappa == 0)
    if np.count_nonzero(inequality) < MANY:
        return None
    held = np.zeros(len(terms.q), bool)
    held[terms.A.indices[np.repeat(inequality, np.diff(terms.A.indptr))]] = True
    batch = PER_UNKNOWN * int(held.sum())
    return (inequality, batch) if np.count_nonzero(inequality) > 3 * batch else None


def solve(
    problem: Problem, guess: Guess | None, screen: tuple[Array, int], inner: Solver
) -> Answer:
    terms, (inequality, batch) = problem.terms, screen
    used = ~inequality
    if guess is None or guess.z is None:  # a few from all over keep the problem bounded
        used[np.flatnonzero(inequality)[:: np.count_nonzero(inequality) // batch * 4 + 1]] = True
    else:
        _add_tightest(used, terms.rows.b - terms.A @ guess.z, batch)
    while not used.all():
        rows = np.flatnonzero(used)
        lines = Rows(*(line[rows] for line in terms.rows))
        try:
            answer = inner(
                replace(problem, terms=replace(terms, A=terms.A[rows], rows=lines, memo={})), guess
            )
        except SolverError:
            break
        slack = terms.rows.b - terms.A @ answer.z
        if slack[~used].min() > -BROKEN:
            row_dual = np.zeros(len(used))
            row_dual[rows] = answer.row_dual
            return answer._replace(row_dual=row_dual)
        _add_tightest(used, slack, batch)
        guess, batch = None, 2 * batch  # a binding constraint can move the fit far
    return inner(problem, None)


def _add_tightest(used: Array, slack: Array, count: int) -> None:
    unused = np.flatnonzero(~used)
    if count < len(unused):
        unused = unused[np.argpartition(slack[unused], count)[:count]]
    used[unused] = True
