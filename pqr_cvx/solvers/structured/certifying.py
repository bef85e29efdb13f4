"""The certificate's loop over the rows, compiled. The formula is that of ``fenchel_young``."""

from pqr_cvx.arrays import Array
from pqr_cvx.solvers import fenchel_young
from pqr_cvx.solvers.structured.jit import helper, kernel

of_row = helper(fenchel_young.of_row)


@kernel
def sums(
    r: Array,
    dual: Array,
    lo: Array,
    hi: Array,
    kappa: Array,
    weights: Array,
    is_loss: bool,
    d: Array,
) -> tuple[float, float, float]:
    """As ``fenchel_young.sums``."""
    value = size = gap = 0.0
    for i in range(len(r)):
        for j in range(len(weights)):
            row = of_row(r[i, j], dual[i, j], lo[i], hi[i], kappa[i], weights[j], is_loss)
            value, size, gap, d[i, j] = value + row[0], size + row[1], gap + row[2], row[3]
    return value, size, gap
