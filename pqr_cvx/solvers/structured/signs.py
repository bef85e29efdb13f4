"""Compiled passes over all rows, which decide whose dual is as good as known."""

from numba import uint64

from pqr_cvx.arrays import Array
from pqr_cvx.solvers.structured.compiled import helper, kernel

B, LO, HI, KAPPA = range(4)  # the lines of ``rows``
STEEP = 1e30  # stands in for an infinite slope, and for 1 / κ at a kink
FAR = 1e4  # an effect that would move this far is not held by its own rows
TIE = 1e-9  # a slope this small may be zero


@helper
def _max(a: float, b: float) -> float:
    return a if a > b else b


@helper
def _min(a: float, b: float) -> float:
    return a if a < b else b


@helper
def _pull(own: Array, count: int, move: float) -> float:
    """The sum of the rows' duals if their effect moves by this much. It falls as move rises."""
    total = 0.0
    for j in range(uint64(count)):
        total += _min(_max((own[B, j] - move) * own[KAPPA, j], own[LO, j]), own[HI, j])
    return total


@helper
def _crossing(own: Array, count: int, level: float, lo: float, hi: float) -> tuple[float, float]:
    """An interval, about as narrow as the one given, in which the pull falls through level."""
    width = hi - lo
    while hi < FAR and _pull(own, count, hi) > level:
        lo, hi = hi, hi + 2 * (hi - lo)
    while lo > -FAR and _pull(own, count, lo) <= level:
        lo, hi = lo - 2 * (hi - lo), lo
    while hi - lo > 1.5 * width:
        middle = (lo + hi) / 2
        lo, hi = (middle, hi) if _pull(own, count, middle) > level else (lo, middle)
    return lo, hi


@kernel
def settle(
    starts: Array,
    rows: Array,
    fit: Array,
    singles: tuple[Array, Array],
    bounds: tuple[float, float],
    own: Array,
    out: Array,
) -> None:
    """How far each effect's optimum is if nothing else moves: between out[0] and out[1].

    starts gives each effect's run of rows, in each group. singles holds where each effect's own
    penalty rows begin, and those rows as residual, lo, hi and κ. own is work space.

    bounds is the precision wanted, and how much any other terms' pull may change. If that is not
    zero, those terms are taken to balance the rows where the effect is now.
    """
    (firsts, penalty), (width, doubt) = singles, bounds
    for run in range(starts.shape[1] - 1):
        count = uint64(0)
        for g in range(len(starts)):
            for j in range(uint64(starts[g, run]), uint64(starts[g, run + 1])):
                own[B, count], own[KAPPA, count] = rows[B, j] - fit[j], rows[KAPPA, j]
                own[LO, count], own[HI, count] = rows[LO, j], rows[HI, j]
                count += uint64(1)
        for j in range(firsts[run], firsts[run + 1]):
            for line in range(4):
                own[line, count] = penalty[line, j]
            count += uint64(1)
        for j in range(count):
            own[KAPPA, j] = 1 / _max(own[KAPPA, j], 1 / STEEP)
        most = doubt + _pull(own, count, -width / 2) if doubt else TIE
        least = _pull(own, count, width / 2) - doubt if doubt else -TIE
        lo, hi = _crossing(own, count, most, -width / 2, width / 2)
        out[0, run] = lo
        if _pull(own, count, hi) > least:
            lo, hi = _crossing(own, count, least, hi, hi + width)
        out[1, run] = hi


@kernel
def sort(rows: Array, fit: Array, margin: Array, keep: Array) -> None:
    """Keep the rows whose dual may change within the margin. fit becomes the others' duals."""
    for j in range(len(keep)):
        r, lo, hi, kappa = rows[B, j] - fit[j], rows[LO, j], rows[HI, j], rows[KAPPA, j]
        above = (r - margin[j] > kappa * hi) & (hi < STEEP)
        below = (r + margin[j] < kappa * lo) & (lo > -STEEP)
        fit[j] = hi if above else (lo if below else 0.0)
        keep[j] = not (above | below)


@kernel
def contradictions(rows: Array, fit: Array, duals: Array, keep: Array) -> int:
    """How many rows were given a dual that their residual does not bear out."""
    count = 0
    for j in range(len(keep)):
        d = duals[j]
        rest = rows[B, j] - fit[j] - rows[KAPPA, j] * d
        mistaken = ((rest > 0) & (d < rows[HI, j])) | ((rest < 0) & (d > rows[LO, j]))
        count += mistaken & (not keep[j])
    return count


@kernel
def leverage(X: Array, root: Array, work: Array, out: Array) -> None:
    """out += the squared length of each column of root @ X, where root is lower triangular."""
    for lo in range(0, len(out), len(work)):
        first, count = uint64(lo), uint64(_min(len(work), len(out) - lo))
        for a in range(len(X)):
            for j in range(count):
                work[j] = root[a, a] * X[a, first + j]
            for b in range(a):
                factor = root[a, b]
                for j in range(count):
                    work[j] += factor * X[b, first + j]
            for j in range(count):
                out[first + j] += work[j] * work[j]
