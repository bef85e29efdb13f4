"""The split-panel jackknife (Dhaene and Jochmans 2015), which removes a bias of order 1/T.

A fit on half of the periods has twice the bias of the whole fit b. So with b₁ and b₂ from the first
and the last half of each individual's rows, 2b - (b₁ + b₂) / 2 has none of that order.
"""

from dataclasses import replace

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import InferenceError
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.fitting.method import Method
from pqr_cvx.model.blocks import EFFECTS, coefficients

LEAST_PERIODS = 4  # so that each half has two


class Jackknife(Method):
    """A method with the correction as its last step.

    At odd T the halves share the middle row, and the factors change to match their length.
    Individuals too short to split are left out of all three fits.
    """

    def __init__(self, inner: Method) -> None:
        self.inner = inner
        self.spec = replace(inner.spec, name=f"{inner.spec.name}, jackknifed")

    @classmethod
    def of(cls, method: Method, panel: Panel) -> "Jackknife":
        """The jackknife of a method, or an error if it does not suit the method or the data."""
        program = method.program(panel)
        if isinstance(method, Jackknife):
            raise InferenceError(
                "This fit is jackknifed already. The jackknife corrects a fit once."
            )
        if program.active or program.constraints:
            raise InferenceError(
                "The jackknife corrects unpenalized, free effects: a penalty or a constraint would "
                "weigh differently on half of the data. Fit without it."
            )
        if EFFECTS not in method.spec.sharing:
            raise InferenceError(
                "The jackknife corrects the bias of free effects. This fit has none."
            )
        _require_halves(panel)
        return cls(method)

    def estimate(self, panel: Panel) -> Estimate:
        warm, long = self.inner.replace(start=self.spec.start), panel.sizes >= LEAST_PERIODS
        uncorrected = warm(panel)
        if not long.any():  # as can happen in a resample
            return replace(uncorrected, unidentified=np.ones(len(panel.terms), bool))
        splittable = panel if long.all() else panel.keep(long[panel.entity])
        whole = uncorrected if long.all() else warm(splittable)

        t, T = splittable.place, splittable.sizes[splittable.entity]
        first, last = t < (T + 1) // 2, t >= T // 2
        halves = [self.inner(splittable.keep(half)) for half in (first, last)]
        length = np.average(first / 2 + last / 2, weights=splittable.weights)  # ½ at even T

        def extrapolate(b: Array, b1: Array, b2: Array) -> Array:
            return b - ((b1 + b2) / 2 - b) * length / (1 - length)

        corrected = self.inner.jackknifed(whole, halves, extrapolate)
        lost = corrected.unreported  # the terms that a half does not identify
        params = np.where(lost[:, None], uncorrected.params, corrected.params)
        blocks = self._matching_effects(panel, uncorrected, params)
        return replace(corrected, params=params, blocks=blocks, unidentified=lost, objective=np.nan)

    def _matching_effects(self, panel: Panel, fit: Estimate, params: Array) -> dict[str, Array]:
        """A fit's blocks, with effects that keep each individual's mean fit under new params."""
        blocks = dict(fit.blocks)
        if EFFECTS in blocks:
            change = panel.means(coefficients(panel).fitted(fit.params - params))
            shared = blocks[EFFECTS].ndim == 1
            blocks[EFFECTS] = fit.effects + (change @ self.spec.loss.weights if shared else change)
        return blocks

    def facts(self, panel: Panel, estimate: Estimate) -> dict[str, str]:
        facts = self.inner.facts(panel, estimate)
        if short := too_short(panel):
            facts["Too short to split"] = f"{short:,} of the individuals, left out of the slopes"
        return facts

    def notes(self, panel: Panel, estimate: Estimate) -> list[str]:
        return self.inner.notes(panel, estimate)


def too_short(panel: Panel) -> int:
    """How many individuals the jackknife leaves out of the slopes."""
    return int((panel.sizes < LEAST_PERIODS).sum())


def _require_halves(panel: Panel) -> None:
    if not panel.source.chronological or panel.sizes.max() < LEAST_PERIODS:
        raise InferenceError(
            "The jackknife needs four or more periods in a known order: give the model a time= "
            "of numbers, dates or an ordered Categorical."
        )
    sizes = panel.sizes[panel.sizes > 1]  # singletons never inform the slopes
    short = sizes < LEAST_PERIODS
    if sizes[short].sum() > sizes[~short].sum():
        raise InferenceError(
            f"{short.sum():,} individuals with two or three periods are too short to split, and "
            f"they hold most of the data. To correct a fit of the other {(~short).sum():,} alone, "
            "drop them first."
        )
