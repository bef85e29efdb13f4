"""The band of Portnoy and Koenker (1997): how far each residual may yet move before the optimum.

Error in the coefficients moves a row by some standard errors of its fitted value, which is

    sparsity × √(τ (1 - τ)) × √leverage,

where the sparsity is the inverse of the residuals' density at zero. A band's *width* is counted in
those standard errors. The allowance for a point on the central path is our own.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from pqr_cvx.arrays import Array
from pqr_cvx.solvers.problem import Problem
from pqr_cvx.solvers.structured import matrix
from pqr_cvx.solvers.structured.linear_systems import dense
from pqr_cvx.solvers.structured.stack import HI, LO, B, Stack

# Wider bands keep more rows, and narrower ones give more wrong signs. Neither changes the optimum.
MIN_WIDTH = 0.1
# A point on the central path fits the loss smoothed over a bandwidth h = μ / (hi - lo). That moves
# a fitted value by up to:
SMOOTHING_NOISE = 12.0  # this many standard errors times √h, by chance
SMOOTHING_BIAS = 1.8  # and this times h / √(τ (1 - τ)), all one way
# Around a smoothed fit, the band is counted in bandwidths. A row with few columns costs little.
NARROW = 50  # columns
NARROW_BAND, WIDE_BAND = 1.3, 0.8

EXACT_FIT = 1e-7  # a residual this small says nothing of the others' density
MAX_WINDOW = 0.2  # the share of the residuals from which their density at zero is estimated
BLOCK_OBSERVATIONS = 4096  # whose leverages are computed at once, while they are in cache
SKETCH = (
    48  # random directions that estimate a leverage's root to a tenth, if there are more columns
)


class Band(NamedTuple):
    """Half-widths, in the units of the residuals."""

    by_row: Array  # of the loss
    typical: float

    def widened(self, moves: Array) -> "Band":
        """1.5 times the band, plus how far a failed stage moved each row, within a limit."""
        moved = np.abs(moves)
        moved *= min(1.0, max(10 * self.typical, 0.5) / (moved.max() + 1e-300))
        return Band(1.5 * self.by_row + moved, 1.5 * self.typical + moved.mean())


class BandRule:
    """The bands for a problem's stack."""

    def __init__(self, problem: Problem, stack: Stack) -> None:
        self.problem, self.stack, observations = problem, stack, stack.observations
        weights = problem.weights if observations is None else problem.weights[observations]
        N, total = len(problem.y), weights.sum()
        self.shape = len(stack.A.spans), len(weights)  # of the loss's rows
        # Uneven or zero weights inflate a standard error by the root of Kish's design effect.
        self.inflation = float(N * (weights @ weights)) ** 0.5 / total
        columns = len(stack.A.X) + sum(int(np.ptp(codes)) for codes in stack.A.codes)
        self.root_mean_leverage = self.inflation * (columns / N) ** 0.5

        # By group:
        lo, hi = stack.boxes[LO : HI + 1, : stack.loss_rows : len(weights)]
        tau = np.where(lo * hi < 0, hi / (hi - lo), 0.5)
        self.box_widths = (hi - lo) * (total / len(weights) / weights[0])  # at the mean weight
        self.sign_sd = np.sqrt(np.maximum(tau * (1 - tau), 0.01))
        self.unit_errors = np.ones(len(tau))  # the standard error at a leverage of one
        self.box_width = float(self.box_widths.mean())

    @property
    def typical_error(self) -> float:
        """The standard error of a typical fitted value."""
        return float(self.unit_errors.sum()) / len(self.unit_errors) * self.root_mean_leverage

    def share_within(self, width: float) -> float:
        """About what share of the rows lies within a band of this width."""
        return 2 * self.root_mean_leverage * width * self.sign_sd.mean()

    def estimate_errors(self, fit: Array) -> None:
        """Set the standard errors from the density of this fit's residuals near zero.

        Every row counts, so that the order of the rows does not choose among several optima.
        """
        N = self.shape[1]
        for g, first in enumerate(range(0, self.stack.loss_rows, N)):
            sizes = self.stack.boxes[B, first : first + N] - fit[first : first + N]
            np.abs(sizes, out=sizes)
            window = min(self.sign_sd[g] ** 2, MAX_WINDOW)
            sparsity = 2 * _rough_quantile(sizes, window, self.unit_errors[g] / 5) / window
            self.unit_errors[g] = sparsity * self.sign_sd[g]

    def of_width(self, width: float) -> Band:
        sizes = width * self.inflation * self._root_leverage()
        return Band(np.multiply.outer(self.unit_errors, sizes).ravel(), width * self.typical_error)

    def on_path(self, mu: float) -> Band:
        """The band around the point of the central path with this μ."""
        width = max(SMOOTHING_NOISE * (mu / self.box_width) ** 0.5, MIN_WIDTH)
        by_row, typical = self.of_width(width)
        bias = SMOOTHING_BIAS * mu / (self.box_widths * self.sign_sd)
        by_row.reshape(self.shape)[:] += bias[:, None]
        return Band(by_row, typical + float(bias.mean()))

    def around_smoothed(self, h: Array) -> Band:
        """The band around a fit to the loss smoothed over these bandwidths, by group.

        Above the mean leverage it grows in proportion, since a coefficient that rests on few rows
        moves by the gap between two of them, however small its standard error.
        """
        leverage = self._root_leverage() ** 2
        typical = h * (NARROW_BAND if len(self.stack.A.X) <= NARROW else WIDE_BAND)
        by_row = np.multiply.outer(typical, np.maximum(leverage / leverage.mean(), 1))
        return Band(by_row.ravel(), float(typical.mean()))

    def mu_for_width(self, width: float) -> float:
        """About the μ at which that band has this width, with the bias a small part of it."""
        by_noise = (width / SMOOTHING_NOISE) ** 2
        by_bias = width * self.typical_error / (5 * SMOOTHING_BIAS)
        return self.box_width * min(by_noise, by_bias)

    def _root_leverage(self) -> Array:
        """By observation, in the whole design with even weights."""
        cache = self.problem.cache
        if "root leverage" not in cache:
            cache["root leverage"] = np.sqrt(_leverage(matrix.loss_matrix(self.problem), cache))
        whole = cache["root leverage"]
        return whole if self.stack.observations is None else whole[self.stack.observations]


def _rough_quantile(sizes: Array, share: float, guess: float) -> float:
    """Roughly this quantile of the nonzero sizes, by rescaling a guess, which beats sorting."""
    exact = int(np.count_nonzero(sizes < EXACT_FIT))
    wanted = max(share * (len(sizes) - exact), 1)
    for _ in range(12):
        below = int(np.count_nonzero(sizes < guess)) - exact
        ratio = wanted / max(below, wanted / 4)
        guess = min(max(guess * ratio, 2 * EXACT_FIT), 10)
        if 0.7 < ratio < 1.4:
            break
    return float(guess)


def gram_factor(X: Array, cache: dict) -> Array:
    """The lower Cholesky factor of X X', for the design's dense columns or for all of them."""
    p, N = X.shape
    if ("gram factor", p) not in cache:
        gram = np.zeros((p, p))
        dense.gram(np.require(X, float, ["C", "W"]), np.array([[0, N, 0]]), np.ones(N), gram[None])
        gram += np.diag(1e-9 * gram.diagonal() + 1e-6)  # a ridge, in case columns are collinear
        cache["gram factor", p] = np.linalg.cholesky(gram)
    return cache["gram factor", p]


def _leverage(A: matrix.Matrix, cache: dict) -> Array:
    """By observation, roughly: x' inv(X'X) x, plus its leverage in each layer taken alone.

    Many columns are projected on a few random directions, as in Drineas et al. (2012).
    """
    p, N = A.X.shape
    directions = np.eye(p)
    if p > SKETCH:
        directions = np.random.default_rng(0).normal(size=(p, SKETCH)) / SKETCH**0.5
    whitening = solve_triangular(gram_factor(A.X, cache).T, directions).T
    leverage = np.empty(N)
    for first in range(0, N, BLOCK_OBSERVATIONS):
        block = slice(first, first + BLOCK_OBSERVATIONS)
        whitened = whitening @ A.X[:, block]
        leverage[block] = np.einsum("ij,ij->j", whitened, whitened)
    for codes, values in zip(A.codes, A.values, strict=True):
        leverage += values**2 / (np.bincount(codes, values**2)[codes] + 1e-10)
    return leverage
