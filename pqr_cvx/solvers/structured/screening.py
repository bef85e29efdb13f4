"""Row screening, after Portnoy and Koenker (1997), repeated as the optimum comes nearer.

Near the optimum, most rows lie so far from the fit that their duals are known. They become one
linear term, and the small problem's answer is exact once each of them is seen on its side. The
first nearby point comes from a guess, from a subsample, or from a few steps on all the rows. Each
*stage* then takes a few steps on the rows that are kept, which narrows the margins for the next.
"""

from typing import NamedTuple

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.errors import SolverError
from pqr_cvx.solvers.structured.bordered import Bordered
from pqr_cvx.solvers.structured.elimination import Plan, row_seconds
from pqr_cvx.solvers.structured.interior import Optimum, Path
from pqr_cvx.solvers.structured.margins import FINEST, Margin, Margins
from pqr_cvx.solvers.structured.sorting import Sorter, Sorting
from pqr_cvx.solvers.structured.stack import Stack

# How many standard errors a fitted value may yet move.
REWEIGHTED = 5.0  # from the optimum under other weights
RETUNED = 1.5  # from the optimum under another penalty, apart from following the effects
ROUGH = 2.0  # from where the steps on all the rows stop

FEW = 0.45  # the largest share of rows that is worth keeping
STAGES, SETBACKS = 8, 2  # the most from one point, and the most that may fail
STEPS, LAST_STEPS = 5, 25  # the most in one stage, and in one that should reach the optimum
CENTRED = 0.3  # μ on entering a stage afresh, in typical margins times a row's box
PROBED = 3.0  # how far the fit may move along a weak direction, in the barrier's own units
STRAYED = 10.0  # a move in z that suggests a direction which no kept row resists


class Start(NamedTuple):
    z: Array
    reach: float  # in standard errors
    errors: Array | None = None  # as in ``Margins.standard_errors``, if z cannot show them


class Point(NamedTuple):
    """Where a stage begins."""

    z: Array
    fit: Array
    margin: Margin
    path: Path | None = None  # the path that reached it, if the stage can carry on from there
    keep: Array | None = None  # that path's rows, unless it has them all


def solve(whole: Stack, plan: Plan, margins: Margins, start: Start | None) -> Optimum:
    sorter = Sorter(whole, margins.box)
    if start and margins.share(start.reach) < FEW:
        fit = whole.times(start.z)
        errors = margins.standard_errors(fit) if start.errors is None else start.errors
        stages = Stages(plan, margins, sorter, errors)
        if optimum := stages.run(stages.guessed(start, fit)):
            return optimum
    path = plan.path(whole, start and start.z)
    stages = Stages(plan, margins, sorter, roughly(path, margins))
    for _ in range(2):
        if optimum := stages.run(stages.reached(path, None, path.z, whole.times(path.z))):
            return optimum
        path.follow(path.gap / 30)
    return path.finish()


def roughly(path: Path, margins: Margins) -> Array:
    """Follow a path until its error is about that of the estimates. Returns their errors."""
    errors = np.ones(margins.shape[0])
    while True:
        path.follow(margins.mu_within(ROUGH, errors) * path.pairs)
        errors = margins.standard_errors(path.stack.times(path.z))
        if path.mu < 2 * margins.mu_within(ROUGH, errors) or path.converged():
            return errors


class Stages:
    """Stages on the sorter's stack, whose fitted values have these standard errors."""

    def __init__(self, plan: Plan, margins: Margins, sorter: Sorter, errors: Array) -> None:
        self.plan, self.margins, self.sorter, self.errors = plan, margins, sorter, errors
        self.whole = sorter.stack

    def run(self, point: Point) -> Optimum | None:
        """The optimum, or None if too many rows stay in doubt."""
        setbacks = 0
        for _ in range(STAGES):
            sorting = self.sorter.sort(point.z, point.fit, point.margin, moving=not point.path)
            if (
                not 0
                < np.count_nonzero(sorting.keep[: self.whole.losses])
                < FEW * self.whole.losses
            ):
                return None
            path, is_last = self._stage(point, sorting)
            z, fit = self.sorter.completed(sorting, path.z)
            wrong = self.sorter.contradictions(sorting, fit)
            is_optimal, moved = path.converged(), np.abs(z - sorting.z).max()
            if is_optimal and not wrong:
                return Optimum(z, sorting.with_duals(path.d))
            has_strayed = 30 * wrong > path.count or moved > STRAYED or (is_last and not is_optimal)
            setbacks += bool(wrong or has_strayed)
            if setbacks > SETBACKS or not moved < np.inf:
                return None
            if has_strayed:
                point = self._widened(point, fit - self.whole.times(sorting.z))
            elif wrong:  # they move the optimum a little, which is too much for a path so far along
                share = min(10 * (wrong / path.count) ** 0.5, 1.0)
                point = Point(
                    z, fit, self.reached(path, sorting, z, fit).margin.at_least(point.margin, share)
                )
            else:
                point = self.reached(path, sorting, z, fit)
        return None

    def guessed(self, start: Start, fit: Array) -> Point:
        """The first point, with margins as wide as the guess needs or as cost next to nothing."""
        margin = self.margins.within(start.reach, self.errors)
        if start.reach == RETUNED and self.whole.A.effects.size and not self.sorter.is_linked:
            forced = self.sorter.sort(start.z, fit, margin, moving=True).forced
            # The intercepts follow the moves' mean size, and the slopes their chance pattern.
            pattern = np.linalg.norm(forced) / len(forced) * len(self.whole.A.X) ** 0.5
            spill = float(forced.mean() / 2 + 2 * pattern)
            margin = Margin(margin.by_row + spill, margin.typical + spill)
        cheap = min(self.plan.seconds / row_seconds(self.whole), FEW) / 2
        share = self.margins.share(margin.typical / self.margins.typical(self.errors))
        if share < cheap:
            margin = margin._replace(by_row=margin.by_row * (cheap / share))
        return Point(start.z, fit, margin)

    def reached(self, path: Path, sorting: Sorting | None, z: Array, fit: Array) -> Point:
        """The point that a path on this sorting's rows has reached, completed to z."""
        margin = self.margins.on_path(path.mu, self.errors)
        if isinstance(path.system, Bordered):
            # The sorter finds out exactly how far an effect may move, unless others pull on it.
            quiet = self.whole.A.effects[: 0 if self.sorter.is_linked else None]
            move = path.system.probe(quiet)[: len(z)]
            near = z + PROBED * path.mu**0.5 * move
            probed = self.sorter.completed(sorting, near)[1] if sorting else self.whole.times(near)
            margin.by_row[:] += np.abs(probed - fit)[: self.whole.losses]
        return Point(z, fit, margin, path, sorting and sorting.keep)

    def _stage(self, point: Point, sorting: Sorting) -> tuple[Path, bool]:
        """A path on the kept rows after this stage's steps, and whether it aimed for the end."""
        plan = self.plan.without(sorting.settled)
        stack = self.whole.keeping(sorting.keep, sorting.duals)
        if point.path:
            path = plan.resumed(stack, sorting.keep, point.path, point.keep)
        else:
            path = plan.path(stack, sorting.z, CENTRED * point.margin.typical * self.margins.box)
        reach = point.margin.typical / self.margins.typical(self.errors)
        is_last = reach < 3 * FINEST or not plan.gains_from_a_stage(
            stack, self.whole, self.sorter.is_linked
        )
        try:
            if is_last:
                path.follow(0.0, LAST_STEPS)
            else:
                mu = self.margins.mu_within(min(reach / 3, 1.0), self.errors)
                path.follow(min(mu, path.mu / 10) * path.pairs, STEPS)
        except SolverError:  # perhaps rows that would have bounded it are left out
            pass
        return path, is_last

    def _widened(self, point: Point, moves: Array) -> Point:
        """The same point, keeping more rows, and above all those that a failed stage moved."""
        moved = np.abs(moves[: self.whole.losses])
        moved *= min(1.0, max(10 * point.margin.typical, 0.5) / (moved.max() + 1e-300))
        by_row, typical = point.margin
        return Point(point.z, point.fit, Margin(1.5 * by_row + moved, 1.5 * typical + moved.mean()))
