"""Row screening, after Portnoy and Koenker (1997), repeated as the optimum comes nearer.

Near the optimum, most rows lie so far from the fit that their duals are known. They become one
linear term, and the small problem's answer is exact once each of them is seen on its side. The
first nearby point comes from a guess, from a subsample, or from a few steps on all the rows. Each
*stage* then takes a few steps on the rows that are kept, which narrows the margins for the next.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.errors import SolverError
from pqr_cvx.solvers.structured.bordered import Bordered
from pqr_cvx.solvers.structured.elimination import Plan, row_seconds
from pqr_cvx.solvers.structured.interior import Optimum, Path
from pqr_cvx.solvers.structured.margins import FINEST, Margin, Margins
from pqr_cvx.solvers.structured.rows import HI, LO, STRONG
from pqr_cvx.solvers.structured.sorting import Sorter, Sorting
from pqr_cvx.solvers.structured.stack import Stack

# How many standard errors a fitted value may yet move.
REWEIGHTED = 4.5  # from the optimum under other weights
RETUNED = 1.5  # from the optimum under another penalty, apart from following the effects
ROUGH = 2.0  # from where the steps on all the rows stop

FEW = 0.45  # the largest share of rows that is worth keeping
STAGES, SETBACKS = 8, 2  # the most from one point. Wrong rows are a setback, and straying two
STEPS, LAST_STEPS = 5, 25  # the most in one stage, and in one that should reach the optimum
NEARLY = 1e4  # a gap this many times the last is a step or two away from it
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
    sorting: Sorting | None = None  # that path's rows, unless it has them all


def solve(whole: Stack, plan: Plan, margins: Margins, guess: Callable[[], Start | None]) -> Optimum:
    sorter = Sorter(whole, margins.box)
    # Linked effects move together, by any distance, and a cone cannot be entered near its edge.
    start = None if sorter.is_linked or len(whole.cones[0]) else guess()
    if start and margins.share(start.reach) < FEW:
        fit = whole.times(start.z)
        errors = margins.standard_errors(fit) if start.errors is None else start.errors
        stages = Stages(plan, margins, sorter, errors)
        if optimum := stages.run(*stages.guessed(start, fit)):
            return optimum
        start = None  # it misled
    # Steep kinks hold a guess where it is, and take many steps to let go.
    boxes = whole.rows[HI, whole.losses :] - whole.rows[LO, whole.losses :]
    is_held = 2 * np.count_nonzero(boxes > STRONG) > len(boxes)
    path = plan.path(whole, start.z if start and not is_held else None)
    stages = Stages(plan, margins, sorter, roughly(path, margins))
    for _ in range(2):
        if path.gap < NEARLY * path.least:  # as when ties put many rows on their kinks
            break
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

    def run(self, point: Point, sorting: Sorting | None = None) -> Optimum | None:
        """The optimum, or None if too many rows stay in doubt. The point may be sorted already."""
        setbacks, losses = 0, self.whole.losses
        for stage in range(STAGES):
            if stage or not sorting:
                sorting = self.sorter.sort(point.z, point.fit, point.margin, moving=not point.path)
            if not 0 < sorting.kept.searchsorted(losses) < FEW * losses:
                return None
            path = self._stage(point, sorting, is_trusted=not setbacks)
            z, fit = self.sorter.completed(sorting, path.z)
            wrong = self.sorter.contradictions(sorting, fit)
            is_optimal, moved = path.converged(), np.abs(z - sorting.z).max()
            if is_optimal and not wrong:
                return Optimum(z, sorting.with_duals(path.d))
            has_strayed = 30 * wrong > path.count or moved > STRAYED or path.steps >= LAST_STEPS
            setbacks += 2 if has_strayed else bool(wrong)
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

    def guessed(self, start: Start, fit: Array) -> tuple[Point, Sorting | None]:
        """The first point, with margins as wide as the guess needs or as cost next to nothing."""
        by_row, typical = self.margins.within(start.reach, self.errors)
        cheap = min(self.plan.seconds / row_seconds(self.whole), FEW) / 2
        if (wider := cheap / self.margins.share(start.reach)) > 1:
            by_row *= wider
        point = Point(start.z, fit, Margin(by_row, typical))
        if start.reach != RETUNED or not self.whole.A.effects.size:
            return point, None
        sorting = self.sorter.sort(start.z, fit, point.margin, moving=True)
        # The intercepts follow the effects' mean move, and the slopes their chance pattern.
        pattern = np.linalg.norm(sorting.forced) / len(sorting.forced) * len(self.whole.A.X) ** 0.5
        spill = float(sorting.forced.mean() / 2 + 2 * pattern)
        more = spill - typical * max(wider - 1, 0)
        if more < typical / 2:
            return point._replace(margin=Margin(by_row, typical + spill)), sorting
        return point._replace(margin=Margin(by_row + more, typical + spill)), None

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
        return Point(z, fit, margin, path, sorting)

    def _stage(self, point: Point, sorting: Sorting, is_trusted: bool) -> Path:
        """A path on the kept rows after this stage's steps."""
        plan, is_linked = self.plan.without(sorting.settled), self.sorter.is_linked
        stack = self.whole.keeping(sorting.keep, sorting.kept, sorting.duals)
        reach = point.margin.typical / self.margins.typical(self.errors)
        is_last = reach < 3 * FINEST or not plan.gains_from_a_stage(stack, self.whole, is_linked)
        if point.path:
            sources, earlier = sorting.kept, point.sorting
            if earlier:
                sources = np.where(earlier.keep[sources], earlier.kept.searchsorted(sources), -1)
            path = plan.resumed(stack, point.path, sources)
            is_last |= stack.losses > 0.8 * point.path.stack.losses
        elif is_trusted:  # every row is then about as near as the margin says
            path = plan.path(stack, sorting.z, CENTRED * point.margin.typical * self.margins.box)
        else:
            path = plan.path(stack, sorting.z)
        mu = min(self.margins.mu_within(min(reach / 3, 1.0), self.errors), path.mu / 10)
        with suppress(SolverError):  # slow steps suggest that rows which matter are left out
            path.follow(path.gap / 10 if is_last else mu * path.pairs, STEPS)
            if is_last:
                path.follow(0.0, LAST_STEPS)
        return path

    def _widened(self, point: Point, moves: Array) -> Point:
        """The same point, keeping more rows, and above all those that a failed stage moved."""
        moved = np.abs(moves[: self.whole.losses])
        moved *= min(1.0, max(10 * point.margin.typical, 0.5) / (moved.max() + 1e-300))
        by_row, typical = point.margin
        return Point(point.z, point.fit, Margin(1.5 * by_row + moved, 1.5 * typical + moved.mean()))
