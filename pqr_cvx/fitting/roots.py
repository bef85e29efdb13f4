"""The zero of a continuous function with kinks, in one or two unknowns, without a grid."""

from collections.abc import Callable
from functools import cache

import numpy as np
import scipy  # which loads optimize on first use

from pqr_cvx.arrays import Array


class NoRoot(Exception):
    """The function keeps one sign as far as the search reaches."""


def root(function: Callable[[Array], Array], start: Array, reach: Array, precision: Array) -> Array:
    """A zero within ``reach`` of ``start``, of a function that is roughly the distance to one.

    With several unknowns, the later equations are solved anew for each trial of the first unknown.
    """

    @cache
    def completed(first: float) -> Array:
        if len(start) == 1:
            return np.array([first])
        rest = root(lambda a: function(np.r_[first, a])[1:], start[1:], reach[1:], precision[1:])
        return np.r_[first, rest]

    @cache
    def first_equation(first: float) -> float:
        value = function(completed(first))[0]
        return 0.0 if abs(value) < precision[0] else value

    ends = _bracket(first_equation, start[0], reach[0])
    return completed(scipy.optimize.brentq(first_equation, *ends, xtol=precision[0], maxiter=500))


def _bracket(function: Callable[[float], float], start: float, reach: float) -> tuple[float, float]:
    """Two points on either side of a zero, from ever longer steps in both directions."""
    distance = function(start)
    step, inner = 1.5 * distance, {1: start, -1: start}
    while True:
        step = np.clip(step, -reach, reach)
        for side in (1, -1):
            trial = start + side * step
            if function(trial) * np.sign(distance) <= 0:
                return inner[side], trial
            inner[side] = trial
        if abs(step) == reach:
            raise NoRoot
        step *= 2
