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
from pqr_cvx.solvers.structured.elimination import Elimination, row_seconds
from pqr_cvx.solvers.structured.interior import CentralPath, Optimum
from pqr_cvx.solvers.structured.margins import FINEST, Margin, MarginRule
from pqr_cvx.solvers.structured.rows import HI, LO, STRONG
from pqr_cvx.solvers.structured.sorting import Sorter, Sorting
from pqr_cvx.solvers.structured.stack import Stack

# How many standard errors a fitted value may yet move.
REWEIGHTED = 4.5  # from the optimum under other weights
RETUNED = 1.5  # from the optimum under another penalty, apart from following the effects
REPAIRED = 0.4  # at least, from an optimum that a few rows contradict
ROUGH = 2.0  # from where the steps on all the rows stop

FEW = 0.45  # the largest share of rows that is worth keeping
STAGES = 12
WASTE = 10  # steps on all the rows that stages with a setback may cost, before those are taken
STEPS, LAST_STEPS = 5, 25  # the most in one stage, and in one that should reach the optimum
NEARLY = 1e4  # a gap this many times the last is a step or two away from it
CENTRED = 0.3  # μ on entering a stage afresh, in typical margins times a row's box
PROBED = 3.0  # how far the fit may move along a weak direction, in the barrier's own units
MANY_WRONG = 0.03  # the share of a stage's rows from which its point is no longer near
STRAYED = 10.0  # a move in z that suggests a direction which no kept row resists


class Start(NamedTuple):
    z: Array
    reach: float  # in standard errors
    errors: Array | None = None  # as in ``MarginRule.errors``, if z cannot show them
    is_retuned: bool = False  # whether z is an optimum on the same rows and weights


class Outset(NamedTuple):
    """Where a stage begins."""

    z: Array
    margin: Margin
    sorting: Sorting
    path: CentralPath | None = None  # the one that reached it, if the stage can carry on from it
    sources: Array | None = None  # and each kept row's number on that path, or -1


def solve(
    whole: Stack, plan: Elimination, margins: MarginRule, guess: Callable[[], Start | None]
) -> Optimum:
    stages = Stages(whole, plan, margins)
    # Linked effects move together, by any distance, and a cone cannot be entered near its edge.
    start = None if stages.sorter.is_linked or len(whole.cones[0]) else guess()
    if start and margins.share(start.reach) < FEW:
        if optimum := stages.run(stages.guessed(start)):
            return optimum
        start = None  # it misled
    # Steep kinks hold a guess where it is, and take many steps to let go.
    boxes = whole.rows[HI, whole.losses :] - whole.rows[LO, whole.losses :]
    is_held = 2 * np.count_nonzero(boxes > STRONG) > len(boxes)
    path = plan.path(whole, start.z if start and not is_held else None)
    for reach in ROUGH, ROUGH / 3:
        fit = roughly(path, margins, reach)
        if path.gap < NEARLY * path.least:  # ties can take it all the way
            break
        if optimum := stages.run(stages.reached(path, None, path.z, fit)):
            return optimum
    return path.finish()


def roughly(path: CentralPath, margins: MarginRule, reach: float = ROUGH) -> Array:
    """Follow a path until it is within about this many standard errors. Returns A z."""
    while True:
        path.follow(margins.mu_within(reach) * path.pairs)
        fit = path.stack.times(path.z)
        margins.measure(fit)
        if path.mu < 2 * margins.mu_within(reach) or path.converged():
            return fit


class Stages:
    """Sort the whole stack's rows, step on those kept, check the rest, and go on."""

    def __init__(self, whole: Stack, plan: Elimination, margins: MarginRule) -> None:
        self.whole, self.plan, self.margins = whole, plan, margins
        self.sorter = Sorter(whole, margins.box)

    def run(self, point: Outset) -> Optimum | None:
        """The optimum, or None if too many rows stay in doubt."""
        wasted, losses = 0.0, self.whole.losses
        for _ in range(STAGES):
            sorting = point.sorting
            if not 0 < sorting.kept.searchsorted(losses) < FEW * losses:
                break
            path = self._stage(point, is_trusted=not wasted)
            z, fit = self.sorter.completed(sorting, path.z)
            wrong, moved = self.sorter.contradictions(sorting, fit), np.abs(z - sorting.z).max()
            if not wrong and path.converged():
                return Optimum(z, sorting.with_duals(path.d))
            has_strayed = (
                wrong > MANY_WRONG * path.count or moved > STRAYED or path.steps >= LAST_STEPS
            )
            wasted += self._cost(path) if wrong or has_strayed else 0
            if wasted > WASTE or not moved < np.inf:
                break
            if has_strayed:  # go back
                margin = point.margin.widened(self._moves(sorting, fit))
                point = self._afresh(point.z, self.whole.times(point.z), margin)
            elif wrong:  # go on, though not with a path so far along
                margin = self._repaired(point.margin, wrong / path.count)
                point = self._afresh(z, fit, margin.widened(self._moves(sorting, fit)))
            else:
                del point  # these arrays are as long as the data, so none is kept past its use
                sorting = sorting._replace(duals=np.zeros(0))
                point = self.reached(path, sorting, z, fit)
            del fit
        return None

    def guessed(self, start: Start) -> Outset:
        """The first point, with margins as wide as the guess needs or as cost next to nothing."""
        fit, margins = self.whole.times(start.z), self.margins
        if start.errors is None:
            margins.measure(fit)
        else:
            margins.errors = start.errors
        by_row, typical = margins.within(start.reach)
        cheap = min(self.plan.seconds / row_seconds(self.whole), FEW) / 2
        wider = max(cheap / margins.share(start.reach), 1.0)
        by_row *= wider
        point = self._afresh(start.z, fit, Margin(by_row, typical))
        forced = point.sorting.forced
        if not start.is_retuned or not len(forced):
            return point
        # The intercepts follow the effects' mean move, and the slopes their chance pattern.
        pattern = np.linalg.norm(forced) / len(forced) * len(self.whole.A.X) ** 0.5
        spill = float(forced.mean() / 2 + 2 * pattern)
        missing = spill - typical * (wider - 1)
        if missing < typical / 2:
            return point._replace(margin=Margin(by_row, typical + spill))
        return self._afresh(start.z, fit, Margin(by_row + missing, typical + spill))

    def reached(self, path: CentralPath, earlier: Sorting | None, z: Array, fit: Array) -> Outset:
        """The point z of a path on the rows of an earlier sorting, or on all."""
        margin = self._margin(path, earlier, z, fit)
        sorting = self.sorter.sort(z, fit, margin, moving=False)
        sources = sorting.kept
        if earlier:
            sources = np.where(earlier.keep[sources], earlier.kept.searchsorted(sources), -1)
        return Outset(z, margin, sorting, path, sources)

    def _cost(self, path: CentralPath) -> float:
        """A stage's, in steps on all the rows. Sorting them takes about two."""
        own, whole = (self.plan.seconds + row_seconds(stack) for stack in (path.stack, self.whole))
        return 2 + path.steps * own / whole

    def _moves(self, sorting: Sorting, fit: Array) -> Array:
        """How far a stage has moved the loss's rows."""
        return (fit - self.whole.times(sorting.z))[: self.whole.losses]

    def _repaired(self, margin: Margin, wrong: float) -> Margin:
        """The margin once this share of rows has proved wrong. Their pulls add up by chance."""
        reach = min(wrong / MANY_WRONG, 0.5) ** 0.5 * margin.typical / self.margins.typical
        return self.margins.within(max(reach, REPAIRED))

    def _afresh(self, z: Array, fit: Array, margin: Margin) -> Outset:
        return Outset(z, margin, self.sorter.sort(z, fit, margin, moving=True))

    def _margin(self, path: CentralPath, sorting: Sorting | None, z: Array, fit: Array) -> Margin:
        """The usual margin on a path, and more for the rows that a weak direction moves."""
        margin = self.margins.on_path(path.mu)
        if isinstance(path.system, Bordered):
            # The sorter finds out exactly how far an effect may move, unless others pull on it.
            quiet = np.zeros(0, int) if self.sorter.is_linked else self.whole.A.effects
            # Among many weak directions, some will nearly cancel in a row that they both move.
            length = PROBED * max(self.whole.A.dense.size / 100, 1) ** 0.4 * path.mu**0.5
            near = z + length * path.system.probe(quiet)[: len(z)]
            moves = self.sorter.completed(sorting, near)[1] if sorting else self.whole.times(near)
            moves -= fit
            margin.by_row[:] += np.abs(moves, out=moves)[: self.whole.losses]
        return margin

    def _stage(self, point: Outset, is_trusted: bool) -> CentralPath:
        """A path on the kept rows after this stage's steps."""
        sorting, margins = point.sorting, self.margins
        plan = self.plan.without(sorting.settled)
        stack = self.whole.keeping(sorting.keep, sorting.kept, sorting.duals)
        reach = point.margin.typical / margins.typical
        is_worth_another = plan.gains_from_a_stage(stack, self.whole, self.sorter.is_linked)
        is_last = reach < 3 * FINEST or not is_worth_another
        if point.path and point.sources is not None:
            path = plan.resumed(stack, point.path, point.sources)
            is_last |= stack.losses > 0.8 * point.path.stack.losses
        elif is_trusted:  # every row is then about as near as the margin says
            path = plan.path(stack, sorting.z, CENTRED * point.margin.typical * margins.box)
        else:
            path = plan.path(stack, sorting.z)
        mu = path.mu / 10 if is_last else min(path.mu / 10, margins.mu_within(min(reach / 3, 1.0)))
        with suppress(SolverError):  # slow steps suggest that rows which matter are left out
            path.follow(mu * path.pairs, STEPS)
            if is_last:
                path.follow(0.0, LAST_STEPS)
        return path
