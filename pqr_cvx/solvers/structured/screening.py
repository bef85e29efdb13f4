"""Row screening, after Portnoy and Koenker (1997).

Near the optimum, most rows lie so far from the fit that their duals are known. They become one
linear term, and the small problem's answer is exact once each of them is seen on its side. The
nearby point comes from a guess, from a subsample, or from the first few steps on all the rows.
"""

from typing import NamedTuple

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.errors import SolverError
from pqr_cvx.solvers.structured import signs
from pqr_cvx.solvers.structured.elimination import Plan
from pqr_cvx.solvers.structured.interior import Optimum
from pqr_cvx.solvers.structured.margins import Margins
from pqr_cvx.solvers.structured.stack import Stack

# How many standard errors a fitted value may yet move.
REWEIGHTED = 5.5  # from the optimum under other weights
RETUNED = 3.0  # from the optimum under another penalty
NEARLY = 2.0  # from a rough optimum of this very problem

ROUGH = 0.5  # a rough optimum's gap for each unit of weight, in standard errors
FEW = 0.3  # the largest share of rows that is worth solving exactly without a rough stage first
ROUNDS = 4
PATIENCE = 60  # steps on a screened problem
STRAYED = 10.0  # a move in z that suggests a direction which no kept row resists
LOG = []


class Start(NamedTuple):
    z: Array
    reach: float  # in standard errors
    errors: Array | None = None  # as in ``Margins.standard_errors``, if z cannot show them


def solve(whole: Stack, plan: Plan, margins: Margins, start: Start | None) -> Optimum:
    """The optimum, or a ``SolverError`` if a few rounds do not find the rows that matter."""
    LOG.append([])
    if start is None or margins.share(start.reach) > FEW:
        start = rough(whole, plan, margins, start and start.z)
    z, reach, errors = start
    if errors is None:
        errors = margins.standard_errors(whole.times(z))
    for _ in range(ROUNDS):
        z, keep, duals = _screen(whole, margins, z, reach * errors)
        try:
            found, kept = plan.path(whole.keeping(keep, duals), z).finish(PATIENCE)
        except SolverError:  # the rows that would have bounded the problem were left out
            reach *= 2
            LOG[-1].append((keep.mean(), -1))
            continue
        wrong = signs.contradictions(whole.rows, whole.times(found), duals, keep)
        LOG[-1].append((keep.mean(), wrong))
        if not wrong:
            count = np.count_nonzero(keep)
            duals[: len(keep)][keep], duals[len(keep) :] = kept[:count], kept[count:]
            return Optimum(found, duals)
        if 50 * wrong < len(kept) and np.abs(found - z).max() < STRAYED:
            z, reach = found, max(reach / 4, NEARLY)
        else:
            reach *= 2
    raise SolverError("Screening left rows on the wrong side.")


def rough(whole: Stack, plan: Plan, margins: Margins, z: Array | None) -> Start:
    """Follow the central path until its error is small beside the statistical one."""
    path, errors = plan.path(whole, z), np.ones(margins.shape[0])
    while True:
        path.follow(ROUGH * margins.typical(errors) * whole.mass)
        errors = margins.standard_errors(whole.times(path.z))
        if path.gap < 2 * ROUGH * margins.typical(errors) * whole.mass or path.converged():
            return Start(path.z, NEARLY, errors)


def _screen(whole: Stack, margins: Margins, z: Array, errors: Array) -> tuple[Array, Array, Array]:
    """z with its effects settled, which rows to keep, and the duals of the others."""
    z, fit, margin = margins.around(z, errors)
    keep = np.empty(len(margin), bool)
    signs.sort(whole.rows, fit, margin, keep)
    fit[len(keep) :] = 0
    return z, keep, fit
