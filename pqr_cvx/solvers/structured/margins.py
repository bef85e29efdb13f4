"""How far each row's residual may yet move, from a point near the optimum.

The coefficients' error moves a row by some standard errors of its fitted value. However small that
is, they may also go as far as the next few rows, which in a rare category is a long way.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.solvers.structured.design import SplitDesign
from pqr_cvx.solvers.structured.rows import HI, LO, B
from pqr_cvx.solvers.structured.stack import Stack

EXACT = 1e-7  # a row that is fitted this well says nothing of how dense the others are
RARE = 1.5  # the leverage, over the mean, beyond which a row may be in a rare category
NEXT = 3.0  # how many rows such a category's coefficient may yet pass on either side
# Smoothing over a width h, which is μ over a row's box, moves a fitted value by up to:
NOISE = 12.0  # this many standard errors times the root of h, by chance
BIAS = 1.8  # and this times h over the deviation of a sign, all one way
FINEST = 0.1  # standard errors, the least that any margin allows


class Margin(NamedTuple):
    by_row: Array  # of the loss
    typical: float

    def widened(self, moves: Array) -> "Margin":
        """Wider all over, and above all for the rows that a failed stage moved this far."""
        moved = np.abs(moves)
        moved *= min(1.0, max(10 * self.typical, 0.5) / (moved.max() + 1e-300))
        return Margin(1.5 * self.by_row + moved, 1.5 * self.typical + moved.mean())


class MarginRule:
    """For the stack of some observations of a design, or of all."""

    def __init__(
        self, stack: Stack, design: SplitDesign, weights: Array, used: Array | None
    ) -> None:
        self.stack, self.design, self.used = stack, design, used
        weights = weights if used is None else weights[used]
        self.shape = len(stack.A.spans), len(weights)
        lo, hi = stack.rows[LO : HI + 1, : stack.losses : len(weights)]
        tau = np.where(lo * hi < 0, hi / (hi - lo), 0.5)
        mean = weights.sum() / len(weights)
        N = design.X.shape[1]
        self.inflation = float(N * (weights @ weights)) ** 0.5 / (mean * len(weights))
        self.boxes = (hi - lo) * (mean / weights[0])  # by group: a typical row's
        self.box = float(self.boxes.mean())
        self.deviation = np.sqrt(np.maximum(tau * (1 - tau), 0.01))  # by group: a sign's
        self.errors = np.ones(len(tau))  # by group: a fitted value's, for a root leverage of one
        columns = len(stack.A.X) + sum(int(np.ptp(codes)) for codes in stack.A.codes)
        self.mean_root = self.inflation * (columns / N) ** 0.5  # the root of the mean leverage

    @cached_property
    def _root_leverage(self) -> Array:
        """Of the whole design, with even weights. ``inflation`` times that is this stack's."""
        whole = self.design.root_leverage
        return whole if self.used is None else whole[self.used]

    @cached_property
    def _rare(self) -> tuple[Array, Array]:
        """The observations in rare categories, and how far off their next rows are."""
        (rare,) = (self._root_leverage > RARE**0.5 * self.mean_root / self.inflation).nonzero()
        excess = (self.inflation * self._root_leverage[rare]) ** 2 - RARE * self.mean_root**2
        return rare, excess * (NEXT / self.deviation.mean())

    def share(self, reach: float) -> float:
        """About what share of the rows lies within this many standard errors of zero."""
        return 2 * self.mean_root * reach * self.deviation.mean()

    @property
    def typical(self) -> float:
        """A typical fitted value's standard error."""
        return float(self.errors.sum()) / len(self.errors) * self.mean_root

    def measure(self, fit: Array) -> None:
        """Set the errors from how dense this fit's residuals are near zero.

        Every row counts, so that which of several optima is reached does not turn on their order.
        """
        losses, N = self.stack.losses, self.shape[1]
        for g, at in enumerate(range(0, losses, N)):
            sizes = self.stack.rows[B, at : at + N] - fit[at : at + N]
            window = min(self.deviation[g] ** 2, 0.2)
            width = _width(np.abs(sizes, out=sizes), window, self.errors[g] / 5)
            self.errors[g] = 2 * width / window * self.deviation[g]

    def within(self, reach: float) -> Margin:
        """The margin of this many standard errors."""
        (rare, onward), sizes = self._rare, reach * self.inflation * self._root_leverage
        sizes[rare] += onward
        by_row = np.multiply.outer(self.errors, sizes)
        return Margin(by_row.ravel(), reach * self.typical)

    def on_path(self, mu: float) -> Margin:
        """The margin from a point on the central path, which is a fit to a smoothed loss."""
        by_row, typical = self.within(max(NOISE * (mu / self.box) ** 0.5, FINEST))
        bias = BIAS * mu / (self.boxes * self.deviation)
        by_row.reshape(self.shape)[:] += bias[:, None]
        return Margin(by_row, typical + float(bias.mean()))

    def mu_within(self, reach: float) -> float:
        """About the μ at which that margin is this many standard errors."""
        return self.box * min((reach / NOISE) ** 2, reach * self.typical / (5 * BIAS))


def _width(sizes: Array, share: float, width: float) -> float:
    """About the width, from this guess, within which that share of the inexact rows lies."""
    exact = int(np.count_nonzero(sizes < EXACT))
    wanted = max(share * (len(sizes) - exact), 1)
    for _ in range(12):
        within = int(np.count_nonzero(sizes < width)) - exact
        ratio = wanted / max(within, wanted / 4)
        width = min(max(width * ratio, 2 * EXACT), 10)
        if 0.7 < ratio < 1.4:
            break
    return float(width)
