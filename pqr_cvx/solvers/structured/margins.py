"""How far each row's residual may yet move, from a point near the optimum.

The coefficients' error moves a row by some standard errors of its fitted value. An individual's
effect may also jump from one of its rows to another, and that is worked out exactly.
"""

from functools import cached_property

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.solvers.structured import dense, signs
from pqr_cvx.solvers.structured.rows import HI, KAPPA, LO, B
from pqr_cvx.solvers.structured.stack import Stack

SAMPLE = 500  # rows per group that show how dense the residuals are near zero
STRETCH = 512  # observations in each stretch that stands for a long design
DOUBT = 0.3  # how far a linking penalty's pull on an effect may change, in widths of a row's box


class Margins:
    """For a stack whose groups share their observations, which have these weights."""

    def __init__(self, stack: Stack, weights: Array) -> None:
        self.stack, self.weights = stack, weights
        self.shape = len(stack.A.spans), len(weights)
        lo, hi = stack.rows[LO : HI + 1, : stack.losses : len(weights)]
        tau = np.where(lo * hi < 0, hi / (hi - lo), 0.5)
        self.box = float((hi - lo).mean() / weights[0] * weights.mean())
        self.spread = np.sqrt(np.maximum(tau * (1 - tau), 0.01))

    @cached_property
    def root_leverage(self) -> Array:
        """By observation. The ridge gives a huge one to a row that a sample knows nothing about."""
        A, (_, N) = self.stack.A, self.shape
        weights, p = self.weights / self.weights.mean(), len(A.X)
        # Stretches of observations from all over stand for the whole of a long design.
        firsts = np.arange(0, N, max(STRETCH, N // 100))
        spans = np.column_stack([firsts, np.minimum(firsts + STRETCH, N), firsts])
        spans = spans if N > 200 * STRETCH and p < 30 else A.spans[:1]
        grams = np.zeros((len(spans), p, p))
        dense.gram(A.X, spans, weights, grams)
        gram = grams.sum(axis=0) * (N / (spans[:, 1] - spans[:, 0]).sum())
        root = np.linalg.inv(np.linalg.cholesky(gram + np.diag(1e-9 * gram.diagonal() + 1e-6)))
        leverage = np.zeros(N)
        signs.leverage(A.X, root, np.empty(256), leverage)
        for codes, values in zip(A.codes, A.values, strict=True):
            leverage += values**2 / (np.bincount(codes, weights * values**2)[codes] + 1e-10)
        if A.effects.size:  # an effect follows the fit at one of its other rows
            leverage = (leverage + self.mean_root**2) / 2
        return np.sqrt(leverage, out=leverage)

    @cached_property
    def mean_root(self) -> float:
        """The root of the mean leverage, which is known from the number of columns."""
        A = self.stack.A
        columns = len(A.X) + sum(int(np.ptp(codes)) for codes in A.codes)
        return (columns / self.shape[1]) ** 0.5

    def share(self, reach: float) -> float:
        """About what share of the rows lies within this many standard errors of zero."""
        return 2 * reach * self.spread.mean() * self.mean_root

    def typical(self, errors: Array) -> float:
        """A typical fitted value's standard error."""
        return float(errors.mean()) * self.mean_root

    def standard_errors(self, fit: Array) -> Array:
        """By group: a fitted value's standard error, per unit of root leverage."""
        losses, stride = self.stack.losses, 1 + 2 * (self.shape[1] // (2 * SAMPLE))
        b, fitted = (part[:losses].reshape(self.shape) for part in (self.stack.rows[B], fit))
        sizes = np.abs(b[:, ::stride] - fitted[:, ::stride])
        sizes[sizes < 1e-7] = np.inf  # rows that are fitted exactly say nothing of the density
        sizes.sort(axis=1)
        window = np.minimum(self.spread**2, 0.2)
        ranks = (window * np.isfinite(sizes).sum(axis=1)).astype(int)
        return np.minimum(sizes[np.arange(len(sizes)), ranks], 10) * 2 / window * self.spread

    @cached_property
    def is_linked(self) -> bool:
        """Whether anything but the loss, and rows of its own, pulls on an effect."""
        stack, A = self.stack, self.stack.A
        is_effect = np.zeros(len(stack.q), bool)
        is_effect[A.effects] = True
        own = np.count_nonzero(is_effect[A.indices[A.indptr[self._singles]]])
        others = is_effect[stack.P[0]].any() or stack.q[is_effect].any()
        return bool(others or np.count_nonzero(is_effect[A.indices]) > own)

    @cached_property
    def _singles(self) -> Array:
        """The penalty's rows that hold one unknown."""
        count = self.stack.rows.shape[1] - self.stack.losses
        return np.flatnonzero(np.diff(self.stack.A.indptr[: count + 1]) == 1)

    def around(
        self, z: Array, errors: Array, *, settle: bool, spill: bool = False
    ) -> tuple[Array, Array, Array]:
        """A centre, A times that, and the margins there for these errors by group.

        The centre is z, with its effects moved to their own optima if ``settle`` is set. With
        ``spill``, z had other effects at its optimum, and the coefficients may follow their moves.
        """
        stack, A = self.stack, self.stack.A
        fit, z, sizes = stack.times(z), z.copy(), np.diff(A.starts[0])
        margin = np.empty(stack.rows.shape[1])
        margin[stack.losses :] = np.inf
        fitted, margins = (part[: stack.losses].reshape(self.shape) for part in (fit, margin))
        np.multiply(errors[:, None], self.root_leverage, out=margins)
        if not A.effects.size:
            return z, fit, margin
        width = self.typical(errors) / 2
        together = np.count_nonzero(A.effects[:, 0] == A.effects[0, 0])
        for first in range(0, len(errors), together):
            groups = slice(first, first + together)
            lower, upper = self._settled(groups, fit, width)
            move = (lower + upper) / 2 if settle else np.zeros(len(lower))
            doubt = np.maximum(upper - move, move - lower) - width / 2
            if spill and not self.is_linked:
                forced = (np.maximum(lower, 0) - np.minimum(upper, 0)) * sizes / self.shape[1]
                # The intercepts follow the moves' mean size, and the slopes their chance pattern.
                doubt += forced.sum() / 2 + 2 * np.linalg.norm(forced) * len(A.X) ** 0.5
            z[A.effects[first]] += move
            fitted[groups] += np.repeat(move, sizes)
            margins[groups] += np.repeat(doubt, sizes)
        return z, fit, margin

    def _settled(self, groups: slice, fit: Array, width: float) -> Array:
        """The least and greatest moves that are optimal for the effects that these groups share."""
        stack, A, single = self.stack, self.stack.A, self._singles
        effects, starts = A.effects[groups.start], A.starts[groups] + A.spans[groups, 2:]
        run = np.full(len(stack.q), -1)
        run[effects] = np.arange(len(effects))
        owner = run[A.indices[A.indptr[single]]]
        order = np.argsort(owner, kind="stable")[np.count_nonzero(owner < 0) :]
        single, firsts = single[order], owner[order].searchsorted(np.arange(len(effects) + 1))
        a, own = A.data[A.indptr[single]], stack.rows.take(stack.losses + single, axis=1)
        own[B] = (own[B] - fit[stack.losses + single]) / a
        lo, hi = own[LO] * a, own[HI] * a
        own[LO], own[HI], own[KAPPA] = np.minimum(lo, hi), np.maximum(lo, hi), own[KAPPA] / a**2
        longest = np.diff(starts[0]).max() * len(starts) + np.diff(firsts).max()
        bounds = width, DOUBT * self.box if self.is_linked else 0.0
        work, moves = np.empty((4, longest)), np.empty((2, len(effects)))
        signs.settle(starts, stack.rows, fit, (firsts, own), bounds, work, moves)
        return moves
