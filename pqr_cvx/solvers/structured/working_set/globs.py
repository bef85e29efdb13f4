"""The globs of Portnoy and Koenker (1997): the rows whose residual's sign is taken as known.

A row whose residual lies outside its band is *globbed*: its dual is fixed at lo or hi, and it
becomes a linear term. The other rows are *kept*.

Individual effects need two additions of our own. An effect rests on few rows, so it may move much
further than the band. Its rows are therefore judged at its *conditional optimum*, the best value
given all other unknowns. And if only one of its rows is then in doubt, the effect is a *singleton*:
that *basic row* takes the dual that balances the others, and the effect follows its residual. Both
leave the problem, which makes large and short panels 1.3 to 2.5 times quicker.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numba import uint64

from pqr_cvx.arrays import Array
from pqr_cvx.solvers.structured import matrix
from pqr_cvx.solvers.structured.interior_point.boxes import clip, maximum, minimum
from pqr_cvx.solvers.structured.jit import helper, kernel
from pqr_cvx.solvers.structured.stack import HI, KAPPA, LO, B, Stack
from pqr_cvx.solvers.structured.working_set.bands import Band

# How far a coupling penalty's gradient in an effect may yet change, in widths of a row's box.
# More keeps more rows, and less gives more wrong signs.
COUPLING_ALLOWANCE = 0.3
HUGE = 1e30  # stands in for infinity
MAX_MOVE = 1e4  # an effect that would move this far is not determined by its own rows
TIE = 1e-9  # a sum of duals this small may be zero

# One effect's rows are copied to the columns of ``own``. Its lines are LO, HI, KAPPA and these.
RESIDUAL, INVERSE_KAPPA, BAND, DUAL = B, 4, 5, 6
# What is found for each effect: the move to its conditional optimum, the least move that reaches
# any such optimum, and the residual of its basic row.
MOVE, LEAST_MOVE, BASIC_RESIDUAL = range(3)


class Singletons(NamedTuple):
    effects: Array
    basic_rows: Array
    residuals: Array  # of the basic rows, in the effects' units


class Globs(NamedTuple):
    z: Array  # where to start the reduced problem
    is_kept: Array  # by box row
    kept: Array  # those rows' numbers
    duals: Array  # by row, and zero where it is kept
    singletons: Singletons
    least_moves: Array  # by effect: how far it was from any conditional optimum

    def all_duals(self, reduced: Array) -> Array:
        """The duals of the whole stack, given those of the reduced one."""
        count = len(self.kept)
        self.duals[self.kept], self.duals[len(self.is_kept) :] = reduced[:count], reduced[count:]
        return self.duals


class EffectRows(NamedTuple):
    """Where each effect's rows are: one run in every group that has it, and its penalty rows."""

    group_rows: Array  # by group: its first row
    starts: Array  # by effect: its first observation; then the end
    penalty_starts: Array  # by effect: its first place in the next two; then the end
    penalty_rows: Array  # those that have one effect and nothing else
    penalty_entries: Array
    allowance: float  # for the gradient of any other terms, or zero if there are none


class Globber:
    """Forms and checks globs, for a stack whose groups share their observations."""

    def __init__(self, stack: Stack, box_width: float) -> None:
        self.stack, self.box_width, A = stack, box_width, stack.A
        self.is_effect = np.zeros(len(stack.q), bool)
        self.is_effect[A.effects] = True
        # The penalty's rows on one unknown, with that unknown and its entry.
        count = stack.box_rows - stack.loss_rows
        (simple,) = (A.indptr[1 : count + 1] - A.indptr[:count] == 1).nonzero()
        self.simple_rows, at = stack.loss_rows + simple, A.indptr[simple]
        self.simple_unknowns, self.simple_entries = A.indices[at], A.data[at]

    @cached_property
    def is_coupled(self) -> bool:
        """Whether any effect is in a term other than the loss and rows on that effect alone."""
        stack, is_effect = self.stack, self.is_effect
        if is_effect[stack.P[0]].any() or stack.q[is_effect].any():
            return True
        return bool(is_effect[stack.A.indices].sum() > is_effect[self.simple_unknowns].sum())

    def glob(self, z: Array, fit: Array, band: Band, *, move_effects: bool) -> Globs:
        """The globs at z, where fit = A z. Effects may be moved to their conditional optima."""
        stack = self.stack
        is_kept, duals = np.ones(stack.box_rows, bool), np.zeros(stack.height)
        if not stack.A.effects.size:
            _glob_rows(stack.boxes, fit, band.by_row, is_kept, duals)
            none = Singletons(np.zeros(0, int), np.zeros(0, int), np.zeros(0))
            return Globs(z, is_kept, is_kept.nonzero()[0], duals, none, np.zeros(0))

        effects = stack.A.effects[:: len(self._effect_rows[0].group_rows)]  # by set and run
        basic_rows = np.empty(effects.shape, int)
        found = np.empty((len(effects), 3, effects.shape[1]))
        given = stack.boxes, fit, band.by_row
        precision = max(band.typical / 3, 1e-10)
        for k, rows in enumerate(self._effect_rows):
            out = is_kept, duals, basic_rows[k], found[k]
            _glob_by_effect(rows, given, precision, move_effects, self._workspace, out)
        duals[self.simple_rows] /= self.simple_entries  # from the effects' units
        if move_effects:
            z = z.copy()
            z[effects] += found[:, MOVE]
        is_singleton = basic_rows >= 0
        singletons = Singletons(
            effects[is_singleton], basic_rows[is_singleton], found[:, BASIC_RESIDUAL][is_singleton]
        )
        least_moves = found[:, LEAST_MOVE].ravel()
        return Globs(z, is_kept, is_kept.nonzero()[0], duals, singletons, least_moves)

    def postsolve(self, globs: Globs, z: Array) -> tuple[Array, Array]:
        """z with each singleton moved to follow its basic row, and A times that z."""
        stack, (effects, rows, wanted), fit = self.stack, globs.singletons, self.stack.times(z)
        if not len(effects):
            return z, fit
        residuals, is_penalty = stack.boxes[B, rows] - fit[rows], rows >= stack.loss_rows
        residuals[is_penalty] /= stack.A.data[stack.A.indptr[rows[is_penalty] - stack.loss_rows]]
        z = z.copy()
        z[effects] += residuals - wanted
        matrix.multiply(stack.A, z, fit)
        return z, fit

    def wrong_signs(self, globs: Globs, fit: Array) -> int:
        """How many globbed rows have a residual that contradicts their dual."""
        is_exempt = globs.is_kept.copy()
        is_exempt[globs.singletons.basic_rows] = True
        return _count_wrong_signs(self.stack.boxes, fit, globs.duals, is_exempt)

    @cached_property
    def _effect_rows(self) -> list[EffectRows]:
        """One set of effects if the quantiles share them, and otherwise one for each quantile."""
        A = self.stack.A
        groups_per_set = int(np.count_nonzero(A.effects[:, 0] == A.effects[0, 0]))
        allowance = COUPLING_ALLOWANCE * self.box_width if self.is_coupled else 0.0
        (on_effects,) = self.is_effect[self.simple_unknowns].nonzero()
        by_effect = on_effects[self.simple_unknowns[on_effects].argsort(kind="stable")]
        unknowns = self.simple_unknowns[by_effect]
        penalty = self.simple_rows[by_effect], self.simple_entries[by_effect]
        sets = []
        for g in range(0, len(A.spans), groups_per_set):
            group_rows = A.spans[g : g + groups_per_set, 2].copy()
            penalty_starts = unknowns.searchsorted(np.append(A.effects[g], A.effects[g, -1] + 1))
            sets.append(EffectRows(group_rows, A.starts, penalty_starts, *penalty, allowance))
        return sets

    @cached_property
    def _workspace(self) -> tuple[Array, Array]:
        """Space for the rows of any one effect, and for their numbers."""
        sets = self._effect_rows
        size = int(np.diff(self.stack.A.starts).max()) * len(sets[0].group_rows)
        size += max(int(np.diff(rows.penalty_starts).max()) for rows in sets)
        return np.empty((DUAL + 1, size)), np.empty(size, int)


@helper
def _known_dual(r: float, band: float, lo: float, hi: float, kappa: float) -> tuple[bool, float]:
    """Whether the dual stays at one bound while r moves within the band, and the bound if so."""
    above = (r - band > kappa * hi) & (hi < HUGE)
    below = (r + band < kappa * lo) & (lo > -HUGE)
    return above | below, hi if above else (lo if below else 0.0)


@kernel
def _glob_rows(boxes: Array, fit: Array, band: Array, is_kept: Array, duals: Array) -> None:
    """Glob each of the loss's rows that lies outside its band."""
    for j in range(len(band)):
        r = boxes[B, j] - fit[j]
        is_known, duals[j] = _known_dual(r, band[j], boxes[LO, j], boxes[HI, j], boxes[KAPPA, j])
        is_kept[j] = not is_known


@kernel
def _count_wrong_signs(boxes: Array, fit: Array, duals: Array, is_exempt: Array) -> int:
    count = 0
    for j in range(len(is_exempt)):
        d = duals[j]
        excess = boxes[B, j] - fit[j] - boxes[KAPPA, j] * d
        is_wrong = ((excess > 0) & (d < boxes[HI, j])) | ((excess < 0) & (d > boxes[LO, j]))
        count += is_wrong & (not is_exempt[j])
    return count


@kernel
def _glob_by_effect(
    rows: EffectRows,
    given: tuple[Array, Array, Array],
    precision: float,
    move_effects: bool,
    workspace: tuple[Array, Array],
    out: tuple[Array, Array, Array, Array],
) -> None:
    """Glob each effect's rows at its conditional optimum, which is found to this precision.

    ``given`` is the boxes, the fit and the band. An effect's basic row is -1 unless it is a
    singleton.
    """
    (boxes, fit, band), (own, numbers), (is_kept, duals, basic_rows, found) = given, workspace, out
    for effect in range(len(basic_rows)):
        count = _gather(rows, effect, boxes, fit, band, own, numbers)
        lower, upper = _conditional_optima(own, count, precision, rows.allowance)
        move = (lower + upper) / 2
        found[MOVE, effect] = move
        found[LEAST_MOVE, effect] = maximum(abs(move) - (upper - lower) / 2, 0.0)

        # The effect follows its nearest row, so every row's band is at least as wide as that one's.
        nearest = _nearest_row(own, count, move)
        least_band = own[BAND, nearest] if numbers[nearest] < len(band) else 0.0
        in_doubt = _set_duals(own, count, move, least_band, 0.0)
        if in_doubt < 2 and not rows.allowance and _balance(own, count, nearest):
            basic_rows[effect] = numbers[nearest]
            found[BASIC_RESIDUAL, effect] = _basic_residual(own, nearest, move)
        else:  # keep every row that the effect may pass, among its optima or on its way to them
            basic_rows[effect] = -1
            if not move_effects:
                lower, upper = minimum(lower, 0.0), maximum(upper, 0.0)
            if upper - lower > 1.6 * precision:  # more than the search alone leaves
                widening = (upper - lower - precision) / 2
                _set_duals(own, count, (lower + upper) / 2, least_band, widening)

        for j in range(count):
            i, is_in_doubt = uint64(numbers[j]), np.isnan(own[DUAL, j])
            is_kept[i], duals[i] = is_in_doubt, 0.0 if is_in_doubt else own[DUAL, j]


@helper
def _gather(
    rows: EffectRows, effect: int, boxes: Array, fit: Array, band: Array, own: Array, numbers: Array
) -> Any:
    """Copy one effect's rows to ``own``, rescaled so that its entries are one. Counts them."""
    count, first, end = uint64(0), rows.starts[effect], rows.starts[effect + 1]
    for g in range(len(rows.group_rows)):
        for i in range(uint64(rows.group_rows[g] + first), uint64(rows.group_rows[g] + end)):
            numbers[count] = i
            count += uint64(1)
    for j in range(count):
        i = uint64(numbers[j])
        own[RESIDUAL, j], own[BAND, j] = boxes[B, i] - fit[i], band[i]
        own[LO, j], own[HI, j], own[KAPPA, j] = boxes[LO, i], boxes[HI, i], boxes[KAPPA, i]
    # The effect itself is as uncertain as a fit to one row of each individual would be.
    effect_band = own[BAND, 0] * np.sqrt(end - first)
    for k in range(uint64(rows.penalty_starts[effect]), uint64(rows.penalty_starts[effect + 1])):
        i, a = uint64(rows.penalty_rows[k]), rows.penalty_entries[k]
        own[RESIDUAL, count], own[BAND, count] = (boxes[B, i] - fit[i]) / a, effect_band
        own[LO, count] = minimum(boxes[LO, i] * a, boxes[HI, i] * a)
        own[HI, count] = maximum(boxes[LO, i] * a, boxes[HI, i] * a)
        own[KAPPA, count], numbers[count] = boxes[KAPPA, i] / (a * a), i
        count += uint64(1)
    for j in range(count):
        own[INVERSE_KAPPA, j] = 1 / maximum(own[KAPPA, j], 1 / HUGE)
    return count


@helper
def _dual_sum(own: Array, count: int, move: float) -> float:
    """The sum of the rows' duals after their effect moves. It decreases, and is 0 at an optimum."""
    total = 0.0
    for j in range(uint64(count)):
        total += clip((own[RESIDUAL, j] - move) * own[INVERSE_KAPPA, j], own[LO, j], own[HI, j])
    return total


@helper
def _bracket(own: Array, count: int, level: float, at: float, step: float) -> tuple[float, float]:
    """An interval about one step wide in which that sum falls through a level.

    From ``at`` the steps double until they pass the point, and then the interval is bisected.
    """
    lo, hi, precision = -MAX_MOVE, MAX_MOVE, step
    while hi - lo > 1.5 * precision:
        if _dual_sum(own, count, at) > level:
            lo, at = at, minimum(at + step, (at + hi) / 2)
        else:
            hi, at = at, maximum(at - step, (at + lo) / 2)
        step *= 2
    return lo, hi


@helper
def _conditional_optima(
    own: Array, count: int, precision: float, allowance: float
) -> tuple[float, float]:
    """Bounds on the moves that take the effect to a conditional optimum.

    Any other terms are taken to balance its rows where it is now, give or take the allowance.
    """
    most = _dual_sum(own, count, -precision / 2) + allowance if allowance else TIE
    least = _dual_sum(own, count, precision / 2) - allowance if allowance else -TIE
    lower, upper = _bracket(own, count, most, -precision / 2, precision)
    if _dual_sum(own, count, upper) > least:
        upper = _bracket(own, count, least, upper, precision)[1]
    return lower, upper


@helper
def _nearest_row(own: Array, count: int, move: float) -> int:
    nearest, least = 0, np.inf
    for j in range(np.int64(count)):
        if abs(own[RESIDUAL, j] - move) < least:
            nearest, least = j, abs(own[RESIDUAL, j] - move)
    return nearest


@helper
def _set_duals(own: Array, count: int, move: float, least_band: float, widening: float) -> int:
    """Give the rows their duals after this move, with NaN for those in doubt, and count those."""
    in_doubt = 0
    for j in range(uint64(count)):
        r, band = own[RESIDUAL, j] - move, maximum(own[BAND, j], least_band) + widening
        is_known, d = _known_dual(r, band, own[LO, j], own[HI, j], own[KAPPA, j])
        own[DUAL, j] = d if is_known else np.nan
        in_doubt += not is_known
    return in_doubt


@helper
def _balance(own: Array, count: int, basic: int) -> bool:
    """Give one row the dual that balances the others, if those are known and its box allows."""
    before, own[DUAL, basic], needed = own[DUAL, basic], 0.0, 0.0
    for j in range(uint64(count)):
        needed -= own[DUAL, j]
    lo, hi = own[LO, basic], own[HI, basic]
    is_possible = (lo - TIE <= needed) & (needed <= hi + TIE)
    own[DUAL, basic] = clip(needed, lo, hi) if is_possible else before
    return is_possible


@helper
def _basic_residual(own: Array, basic: int, move: float) -> float:
    """The residual that agrees with the basic row's dual: κ d, or any beyond if d is at a bound."""
    d, r = own[DUAL, basic], own[RESIDUAL, basic] - move
    interior = own[KAPPA, basic] * d
    is_at_bound = d >= own[HI, basic] - TIE if r > interior else d <= own[LO, basic] + TIE
    return r if is_at_bound else interior
