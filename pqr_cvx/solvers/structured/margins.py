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
STRETCH = 512


class Margins:
    """For a stack whose groups share their observations, which have these weights."""

    def __init__(self, stack: Stack, weights: Array) -> None:
        self.stack, self.weights = stack, weights
        self.shape = len(stack.A.spans), len(weights)
        lo, hi = stack.rows[LO : HI + 1, : stack.losses : len(weights)]
        tau = np.where(lo * hi < 0, hi / (hi - lo), 0.5)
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

    def around(self, z: Array, errors: Array) -> tuple[Array, Array, Array]:
        """z with its effects settled, A times that, and the margins for these errors by group."""
        stack, A = self.stack, self.stack.A
        margin = np.full(stack.rows.shape[1], np.inf)
        by_group = margin[: stack.losses].reshape(self.shape)
        np.multiply(errors[:, None], self.root_leverage, out=by_group)
        fit = stack.times(z)
        if not A.effects.shape[1]:
            return z, fit, margin
        z, sizes = z.copy(), np.diff(A.starts[0])
        width = self.typical(errors) / 2
        fitted = fit[: stack.losses].reshape(self.shape)
        for first in np.unique(A.effects[:, 0]):
            (groups,) = (A.effects[:, 0] == first).nonzero()
            lower, upper = self._settled(slice(groups[0], groups[-1] + 1), fit, width)
            z[A.effects[groups[0]]] += (lower + upper) / 2
            fitted[groups[0] : groups[-1] + 1] += np.repeat((lower + upper) / 2, sizes)
            by_group[groups[0] : groups[-1] + 1] += np.repeat((upper - lower - width) / 2, sizes)
        return z, fit, margin

    def _settled(self, groups: slice, fit: Array, width: float) -> Array:
        """The least and greatest moves that are optimal for the effects that these groups share."""
        stack, A = self.stack, self.stack.A
        effects, starts = A.effects[groups.start], A.starts[groups] + A.spans[groups, 2:]
        run = np.full(len(stack.q), -1)
        run[effects] = np.arange(len(effects))
        count = stack.rows.shape[1] - stack.losses
        (single,) = (np.diff(A.indptr[: count + 1]) == 1).nonzero()
        owner = run[A.indices[A.indptr[single]]]
        order = np.argsort(owner, kind="stable")[np.count_nonzero(owner < 0) :]
        single, firsts = single[order], owner[order].searchsorted(np.arange(len(effects) + 1))
        a, own = A.data[A.indptr[single]], stack.rows.take(stack.losses + single, axis=1)
        own[B] = (own[B] - fit[stack.losses + single]) / a
        lo, hi = own[LO] * a, own[HI] * a
        own[LO], own[HI], own[KAPPA] = np.minimum(lo, hi), np.maximum(lo, hi), own[KAPPA] / a**2
        longest = np.diff(starts[0]).max() * len(starts) + np.diff(firsts).max()
        moves = np.empty((2, len(effects)))
        signs.settle(starts, stack.rows, fit, (firsts, own), width, np.empty((4, longest)), moves)
        held = np.count_nonzero(run[A.indices] >= 0) > len(single)
        if held or len(stack.P[2]) or stack.q[effects].any():
            # Other terms hold the effects somewhere between where they are and where these lead.
            return np.array([np.minimum(moves[0], -width / 2), np.maximum(moves[1], width / 2)])
        return moves
