"""The certificate's loop over the rows, compiled. The formula is that of ``fenchel_young``."""

from pqr_cvx.arrays import Array
from pqr_cvx.solvers import fenchel_young
from pqr_cvx.solvers.structured.jit import helper, kernel

of_row = helper(fenchel_young.of_row)


@kernel
def sums(
    r: Array, dual: Array, f: Array, weights: Array, is_loss: bool, d: Array, totals: Array
) -> None:
    """As ``fenchel_young.sums``."""
    for k in range(len(r)):
        value = size = gap = 0.0
        for i in range(r.shape[1]):
            lo, hi, kappa = f[0, k, i], f[1, k, i], f[2, k, i]
            for j in range(r.shape[2]):
                row = of_row(r[k, i, j], dual[k, i, j], lo, hi, kappa, weights[k, j], is_loss)
                value, size, gap, d[k, i, j] = value + row[0], size + row[1], gap + row[2], row[3]
        totals[0, k], totals[1, k], totals[2, k] = value, size, gap
