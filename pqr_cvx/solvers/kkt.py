"""The certificate's two loops over rows, compiled. Importing this loads numba.

Each returns the rows' value, that value without outliers, and their part of the duality gap.
"""

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.solvers.structured.compiled import helper, kernel

FEASIBLE = 1e-8  # a constraint's violation, relative to its size
ROUNDING = 1e-14  # what floating point leaves in a residual, relative to the terms in it
TYPICAL = 5.0  # the most that a residual counts for in the value without outliers
FAR = 1e3  # a residual past which its own slope is a better dual than the solver's
STEEP = 1e3  # a slope this many times the dual makes a kink as good as a constraint
TINY = 1e-150  # stands in for κ = 0, so that one formula serves kinks and squares


@helper
def _clipped(x: float, lo: float, hi: float) -> float:
    x = x if x > lo else lo
    return x if x < hi else hi


@helper
def _fenchel(r: float, d: float, lo: float, hi: float, kappa: float) -> tuple[float, float, float]:
    """f(r), by how much d falls short of attaining it, and that d, which is put in its box."""
    best = _clipped(r / (kappa + TINY), lo, hi)
    is_finite = abs(best) * TINY < 1  # unlike the slope of a broken constraint
    d = best if abs(r) > FAR and is_finite else _clipped(d, lo, hi)
    return best * (r - kappa * best / 2), (best - d) * (r - kappa * (best + d) / 2), d


@kernel
def of_loss(
    r: Array, dual: Array, c: Array, pieces: tuple[Array, ...], total: Array
) -> tuple[float, float, float]:
    """r is by quantile and row. Adds each residual's duals, over the pieces, to ``total``."""
    value = size = gap = 0.0
    for k in range(len(r)):
        for m in range(dual.shape[1]):
            knot, lo, hi, kappa = pieces[0][k, m], pieces[1][k, m], pieces[2][k, m], pieces[3][k, m]
            # Under a loss that grows like a square, an outlier does move the optimum in proportion.
            most = TYPICAL if hi - lo < np.inf else 1 / TINY
            for j in range(len(c)):
                f, short, d = _fenchel(r[k, j] - knot, dual[k, m, j] / (c[j] + TINY), lo, hi, kappa)
                value += c[j] * f
                size += c[j] * _clipped(abs(f), 0.0, most * abs(d))
                gap += c[j] * short
                total[k, j] += c[j] * d
    return value, size, gap


@kernel
def of_rows(
    A: tuple[Array, ...], rows: tuple[Array, ...], dual: Array, z: Array, reach: float, sums: Array
) -> tuple[float, float, float]:
    """A is a CSR matrix's arrays. Adds -A'd to ``sums[0]``, and |A|'|d| to ``sums[1]``.

    An entry of z counts for no more than ``reach`` in a row's size.
    """
    (starts, columns, entries), (b, lo, hi, kappa) = A, rows
    value = size = gap = 0.0
    for j in range(len(b)):
        r, extent, d = b[j], 1 + abs(b[j]), dual[j]
        for at in range(starts[j], starts[j + 1]):
            r -= entries[at] * z[columns[at]]
            extent += abs(entries[at]) * _clipped(abs(z[columns[at]]), 0.0, reach)
        r -= _clipped(r, -ROUNDING * extent, ROUNDING * extent)
        # A constraint holds to within its slack, and a steep kink to a thousandth of that.
        side = hi[j] if r > 0 else -lo[j]
        slack = FEASIBLE * extent / (1 if side == np.inf else 1000)
        if kappa[j] == 0 and side > STEEP * (1 + abs(d)) and abs(r) <= slack:
            gap += abs(d * r)
            r = 0.0
        f, short, d = _fenchel(r, d, lo[j], hi[j], kappa[j])
        value += f
        size += _clipped(abs(f), 0.0, TYPICAL * abs(d))
        gap += short
        for at in range(starts[j], starts[j + 1]):
            sums[0, columns[at]] -= entries[at] * d
            sums[1, columns[at]] += abs(entries[at] * d)
    return value, size, gap
