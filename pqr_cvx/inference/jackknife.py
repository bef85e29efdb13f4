"""The split-panel jackknife (Dhaene and Jochmans 2015), which removes a bias of order 1/T."""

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
    """2b - (b₁ + b₂) / 2, from the first and the last half of each individual's rows.

    At odd T the halves share the middle row, and the factors change to match their length.
    Individuals too short to split are left out of all three fits.
    """

    def __init__(self, inner: Method) -> None:
        self.inner, self.name = inner, f"{inner.name}, jackknifed"
        self.loss, self.sharing, self.centred = inner.loss, inner.sharing, inner.centred
        self.solver, self.conditional, self.workers = inner.solver, inner.conditional, inner.workers
        self.grouped = inner.grouped

    @property
    def shares_effects(self) -> bool:
        return self.inner.shares_effects

    def estimate(self, panel: Panel) -> Estimate:
        inner, long = self.inner.replace(start=self.start), panel.sizes >= LEAST_PERIODS
        everyone = inner(panel)
        if not long.any():  # as a resample can be
            return replace(everyone, unidentified=np.ones(len(panel.terms), bool))
        split = panel if long.all() else panel.keep(long[panel.entity])
        whole = everyone if long.all() else inner(split)

        place = split.place
        T = split.sizes[split.entity]
        early, late = place < (T + 1) // 2, place >= T // 2
        halves = [self.inner(split.keep(half)) for half in (early, late)]
        share = split.weights @ (early / 2 + late / 2) / split.weights.sum()

        def extrapolate(value: Array, first: Array, second: Array) -> Array:
            return value - ((first + second) / 2 - value) * share / (1 - share)

        corrected = self.inner.jackknifed(whole, halves, extrapolate)
        lost = corrected.unreported
        params = np.where(lost[:, None], everyone.params, corrected.params)
        blocks = dict(everyone.blocks)
        if EFFECTS in blocks:  # they keep each individual's mean fit where it was
            gap = panel.means(coefficients(panel).fitted(everyone.params - params))
            shared = blocks[EFFECTS].ndim == 1
            blocks[EFFECTS] = blocks[EFFECTS] + (gap @ self.loss.weights if shared else gap)
        return replace(corrected, params=params, blocks=blocks, unidentified=lost, objective=np.nan)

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


def checked(method: Method, panel: Panel) -> Jackknife:
    """The jackknife of a method, if it suits that method and these data."""
    program = method.program(panel)
    if isinstance(method, Jackknife):
        raise InferenceError("This fit is jackknifed already. The jackknife corrects a fit once.")
    if program.active or program.constraints:
        raise InferenceError(
            "The jackknife corrects unpenalized, free effects: a penalty or a constraint would "
            "weigh differently on half of the data. Fit without it."
        )
    if EFFECTS not in method.sharing:
        raise InferenceError("The jackknife corrects the bias of free effects. This fit has none.")
    if not panel.source.timed or panel.sizes.max() < LEAST_PERIODS:
        raise InferenceError(
            "The jackknife needs four or more periods in a known order: give the model a time= "
            "of numbers, dates or an ordered Categorical."
        )
    sizes = panel.sizes[panel.sizes > 1]
    short = sizes < LEAST_PERIODS
    if sizes[short].sum() > sizes[~short].sum():
        raise InferenceError(
            f"{short.sum():,} individuals with two or three periods are too short to split, and "
            f"they hold most of the data. To correct a fit of the other {(~short).sum():,} alone, "
            "drop them first."
        )
    return Jackknife(method)
