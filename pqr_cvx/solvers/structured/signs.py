"""Compiled passes over all rows, which decide whose dual is as good as known."""

from typing import Any, NamedTuple

import numpy as np
from numba import uint64

from pqr_cvx.arrays import Array
from pqr_cvx.solvers.structured.compiled import helper, kernel

B, LO, HI, KAPPA = range(4)  # the lines of ``rows``
SLOPE, MARGIN, DUAL = range(4, 7)  # and the further ones of ``own``. The slope is 1 / κ
LINES = 7
MOVE, FORCED, OFFSET = range(3)  # the lines of ``found``
STEEP = 1e30  # stands in for an infinite slope
FAR = 1e4  # an effect that would move this far is not held by its own rows
TIE = 1e-9  # a slope this small may be zero


class Members(NamedTuple):
    """The rows of some effects: a run of observations in each of some groups, and penalty rows."""

    shifts: Array  # by group: its first row
    starts: Array  # by effect: its first observation; then the end
    firsts: Array  # by effect: its first place in the next two; then the end
    singles: Array  # the penalty's rows that hold one effect and nothing else
    entries: Array  # and its entry in each
    slack: float  # how much the pull of any other terms may change, or zero if there are none


@helper
def _max(a: float, b: float) -> float:
    return a if a > b else b


@helper
def _min(a: float, b: float) -> float:
    return a if a < b else b


@helper
def _known(r: float, margin: float, lo: float, hi: float, kappa: float) -> tuple[bool, float]:
    """Whether a row's dual stays at one side while r moves by the margin. That side, or zero."""
    above = (r - margin > kappa * hi) & (hi < STEEP)
    below = (r + margin < kappa * lo) & (lo > -STEEP)
    return above | below, hi if above else (lo if below else 0.0)


@kernel
def sort(rows: Array, fit: Array, margin: Array, keep: Array, duals: Array) -> None:
    """Keep the rows whose dual may change within the margin, and give the others theirs."""
    for j in range(len(margin)):
        r = rows[B, j] - fit[j]
        is_known, duals[j] = _known(r, margin[j], rows[LO, j], rows[HI, j], rows[KAPPA, j])
        keep[j] = not is_known


@helper
def _gather(
    members: Members, effect: int, rows: Array, fit: Array, margin: Array, own: Array, at: Array
) -> Any:
    """Copy one effect's rows to ``own``, in its units, and their numbers to ``at``. Counts them."""
    count, first, end = uint64(0), members.starts[effect], members.starts[effect + 1]
    for shift in members.shifts:
        for i in range(uint64(shift + first), uint64(shift + end)):
            at[count] = i
            count += uint64(1)
    for j in range(count):
        i = uint64(at[j])
        own[B, j], own[KAPPA, j], own[MARGIN, j] = rows[B, i] - fit[i], rows[KAPPA, i], margin[i]
        own[LO, j], own[HI, j] = rows[LO, i], rows[HI, i]
    # The effect itself is as uncertain as a fit to one row of each individual would be.
    between = own[MARGIN, 0] * np.sqrt(end - first)
    for k in range(uint64(members.firsts[effect]), uint64(members.firsts[effect + 1])):
        i, a = uint64(members.singles[k]), members.entries[k]
        own[B, count], own[KAPPA, count] = (rows[B, i] - fit[i]) / a, rows[KAPPA, i] / (a * a)
        own[LO, count] = _min(rows[LO, i] * a, rows[HI, i] * a)
        own[HI, count] = _max(rows[LO, i] * a, rows[HI, i] * a)
        own[MARGIN, count], at[count] = between, i
        count += uint64(1)
    for j in range(count):
        own[SLOPE, j] = 1 / _max(own[KAPPA, j], 1 / STEEP)
    return count


@helper
def _pull(own: Array, count: int, move: float) -> float:
    """The sum of the rows' duals if their effect moves by this much. It falls as move rises."""
    total = 0.0
    for j in range(uint64(count)):
        total += _min(_max((own[B, j] - move) * own[SLOPE, j], own[LO, j]), own[HI, j])
    return total


@helper
def _crossing(own: Array, count: int, level: float, at: float, step: float) -> tuple[float, float]:
    """An interval about one step wide in which the pull falls through level.

    From ``at`` the steps double until they pass that point, and then the interval is halved.
    """
    lo, hi, width = -FAR, FAR, step
    while hi - lo > 1.5 * width:
        if _pull(own, count, at) > level:
            lo, at = at, _min(at + step, (at + hi) / 2)
        else:
            hi, at = at, _max(at - step, (at + lo) / 2)
        step *= 2
    return lo, hi


@helper
def _optima(own: Array, count: int, width: float, slack: float) -> tuple[float, float]:
    """Bounds, good to this width, on the effect's best moves if nothing else moves.

    Any other terms are taken to balance its rows where it is now, give or take the slack.
    """
    most = slack + _pull(own, count, -width / 2) if slack else TIE
    least = _pull(own, count, width / 2) - slack if slack else -TIE
    lower, upper = _crossing(own, count, most, -width / 2, width)
    if _pull(own, count, upper) > least:
        upper = _crossing(own, count, least, upper, width)[1]
    return lower, upper


@helper
def _nearest(own: Array, count: int, move: float) -> int:
    key, least = 0, np.inf
    for j in range(np.int64(count)):
        if abs(own[B, j] - move) < least:
            key, least = j, abs(own[B, j] - move)
    return key


@helper
def _sort_own(own: Array, count: int, move: float, doubt: float, shared: float) -> int:
    """Give the rows their duals at this move, with NaN for those in doubt, and count these.

    The effect follows one of its rows, whose margin is therefore ``shared`` by all.
    """
    unknown = 0
    for j in range(uint64(count)):
        reach = doubt + _max(own[MARGIN, j], shared)
        is_known, d = _known(own[B, j] - move, reach, own[LO, j], own[HI, j], own[KAPPA, j])
        own[DUAL, j] = d if is_known else np.nan
        unknown += not is_known
    return unknown


@helper
def _settles(own: Array, count: int, key: int) -> bool:
    """Whether the key row alone is in doubt, if any is, and can balance the rest. Then it does."""
    was, own[DUAL, key], balance = own[DUAL, key], 0.0, 0.0
    for j in range(uint64(count)):
        balance -= own[DUAL, j]
    fits = own[LO, key] - TIE <= balance <= own[HI, key] + TIE
    own[DUAL, key] = _min(_max(balance, own[LO, key]), own[HI, key]) if fits else was
    return fits


@helper
def _offset(own: Array, key: int, move: float) -> float:
    """The residual nearest to the key row's own that bears out its dual."""
    d, r = own[DUAL, key], own[B, key] - move
    is_beyond = d >= own[HI, key] - TIE if r > own[KAPPA, key] * d else d <= own[LO, key] + TIE
    return r if is_beyond else own[KAPPA, key] * d


@kernel
def sort_by_effect(
    members: Members,
    rows: Array,
    fit: Array,
    margin: Array,
    width: float,
    moving: bool,
    work: tuple[Array, Array],
    out: tuple[Array, Array, Array, Array],
) -> None:
    """``sort``, where an effect may also jump to its own optimum. It starts there if ``moving``.

    out is keep, the duals, each effect's key row or -1 if it is not settled, and ``found``: its
    move, the part of that which is forced, and its key row's offset in its own units.
    """
    (own, at), (keep, duals, keys, found) = work, out
    for effect in range(len(keys)):
        count = _gather(members, effect, rows, fit, margin, own, at)
        lower, upper = _optima(own, count, width, members.slack)
        middle, half = (lower + upper) / 2, (upper - lower) / 2
        key = _nearest(own, count, middle)
        shared = own[MARGIN, key] if at[key] < len(margin) else 0.0
        unknown = _sort_own(own, count, middle, 0.0, shared)
        if unknown < 2 and not members.slack and _settles(own, count, key):
            keys[effect], found[OFFSET, effect] = at[key], _offset(own, key, middle)
        else:
            if not moving:
                lower, upper = _min(lower, 0.0), _max(upper, 0.0)
            if upper - lower > 1.6 * width:
                doubt = (upper - lower - width) / 2
                _sort_own(own, count, (lower + upper) / 2, doubt, shared)
            keys[effect] = -1
        found[MOVE, effect], found[FORCED, effect] = middle, _max(abs(middle) - half, 0.0)
        for j in range(count):
            i, d = uint64(at[j]), own[DUAL, j]
            keep[i], duals[i] = d != d, d if d == d else 0.0


@kernel
def contradictions(rows: Array, fit: Array, duals: Array, exempt: Array) -> int:
    """How many rows were given a dual that their residual does not bear out."""
    count = 0
    for j in range(len(exempt)):
        d = duals[j]
        rest = rows[B, j] - fit[j] - rows[KAPPA, j] * d
        mistaken = ((rest > 0) & (d < rows[HI, j])) | ((rest < 0) & (d > rows[LO, j]))
        count += mistaken & (not exempt[j])
    return count
