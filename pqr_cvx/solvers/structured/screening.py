"""Row screening, after Portnoy and Koenker (1997).

Near the optimum, most rows lie so far from the fit that their duals are known. They become one
linear term, and the small problem's answer is exact once each of them is seen on its side. The
nearby point comes from a guess, from a subsample, or from the first few steps on all the rows.
"""

from typing import NamedTuple

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.errors import SolverError
from pqr_cvx.solvers.structured import rows, signs
from pqr_cvx.solvers.structured.elimination import Plan
from pqr_cvx.solvers.structured.interior import Optimum, Path
from pqr_cvx.solvers.structured.margins import Margins
from pqr_cvx.solvers.structured.stack import Stack

# How many standard errors a fitted value may yet move.
REWEIGHTED = 5.5  # from the optimum under other weights
RETUNED = 3.0  # from the optimum under another penalty
NEARLY = 2.0  # from a rough optimum of this very problem

ROUGH = 0.5  # a rough optimum's gap for each unit of weight, in standard errors
FEW = 0.35  # the largest share of rows that is worth solving exactly without a rough stage first
PATIENCE = 35  # steps on a screened problem
STRAYED = 10.0  # a move in z that suggests a direction which no kept row resists


class Start(NamedTuple):
    z: Array
    reach: float  # in standard errors
    errors: Array | None = None  # as in ``Margins.standard_errors``, if z cannot show them


class Sorting(NamedTuple):
    keep: Array
    duals: Array  # by row of the whole stack, and zero where it is kept


class Outcome(NamedTuple):
    optimum: Optimum | None
    near: Array | None  # or else a point that only a few rows contradict


def solve(whole: Stack, plan: Plan, margins: Margins, start: Start | None) -> Optimum:
    if start and margins.share(start.reach) < FEW:
        optimum = _from_point(whole, plan, margins, start)
        if optimum:
            return optimum
    path = plan.path(whole, start and start.z)
    errors = roughly(path, margins)
    for _ in range(2):
        _, fit, margin = margins.around(path.z, NEARLY * errors, settle=False)
        rows.widen(path.x, whole.rows, margin)
        sorting = _sorted(whole, fit, margin)
        part = plan.resumed(whole.keeping(*sorting), path, sorting.keep)
        optimum, near = _checked(whole, part, sorting)
        if near is not None:
            optimum = _from_point(whole, plan, margins, Start(near, NEARLY, errors))
        if optimum:
            return optimum
        path.follow(path.gap / 30)
    return path.finish()


def roughly(path: Path, margins: Margins) -> Array:
    """Follow a path until its error is small beside the standard errors, which are returned."""
    errors, stack = np.ones(margins.shape[0]), path.stack
    while True:
        path.follow(ROUGH * margins.typical(errors) * stack.mass)
        errors = margins.standard_errors(stack.times(path.z))
        if path.gap < 2 * ROUGH * margins.typical(errors) * stack.mass or path.converged():
            return errors


def _from_point(whole: Stack, plan: Plan, margins: Margins, start: Start) -> Optimum | None:
    """The optimum, if the rows near this point or near the next two decide it."""
    z, reach, errors = start
    if errors is None:
        errors = margins.standard_errors(whole.times(z))
    for _ in range(3):
        z, fit, margin = margins.around(z, reach * errors, settle=True, spill=reach == RETUNED)
        sorting = _sorted(whole, fit, margin)
        if sorting.keep.mean() > 1.3 * FEW:
            return None
        optimum, near = _checked(whole, plan.path(whole.keeping(*sorting), z), sorting)
        if near is None:
            return optimum
        z, reach = near, max(reach / 4, NEARLY)
    return None


def _sorted(whole: Stack, fit: Array, margin: Array) -> Sorting:
    keep = np.empty(len(margin), bool)
    signs.sort(whole.rows, fit, margin, keep)
    fit[len(keep) :] = 0
    return Sorting(keep, duals=fit)


def _checked(whole: Stack, part: Path, sorting: Sorting) -> Outcome:
    """Solve on the kept rows, and see whether the others are on their sides."""
    (keep, duals), start = sorting, part.z.copy()
    try:
        z, kept = part.finish(PATIENCE)
    except SolverError:  # the rows that would have bounded the problem were left out
        return Outcome(None, None)
    wrong = signs.contradictions(whole.rows, whole.times(z), duals, keep)
    if wrong:
        is_near = 30 * wrong < len(kept) and np.abs(z - start).max() < STRAYED
        return Outcome(None, z if is_near else None)
    duals[: len(keep)][keep], duals[len(keep) :] = kept[: part.count], kept[part.count :]
    return Outcome(Optimum(z, duals), None)
