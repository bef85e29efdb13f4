"""An estimator as the rest of the library sees it: a rule from a panel to an estimate."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import DataError
from pqr_cvx.fitting.estimate import Estimate, origins
from pqr_cvx.identification import normalise
from pqr_cvx.model import blocks as kinds
from pqr_cvx.model.losses import Loss
from pqr_cvx.model.penalties import Penalty
from pqr_cvx.model.program import Constraints, Program


class Method(ABC):
    """Every step from a panel to an estimate, so that a resample can repeat them all."""

    name: str
    loss: Loss  # with the quantiles, which label the estimate's columns
    sharing: Mapping[str, bool]  # each block of effects, and whether the quantiles share it
    penalty: Penalty | None = None
    constraints: Constraints | None = None
    centred: tuple[int, ...] = ()  # terms whose weighted mean over the quantiles is held at zero
    solver: str = "auto"
    start: Estimate | None = None  # from a similar fit. It may save time, and changes no optimum
    one_step = False  # whether solving ``program(panel)`` is all that it does
    conditional = True  # whether x'β plus the effects is meant as a quantile of y given x
    grouped: str | None = None  # the block whose levels it sorts into groups
    in_draws = ""  # what a reader should know of its bootstrap draws
    workers = "threads"  # what suits its repeats: "processes" if it spends its time in Python
    weights_are_copies = False  # whether a weight of 2 on an individual is the same to it as two
    small_sample = False  # whether errors from ``influence`` take G / (G - 1) × (N - 1) / (N - K)

    @abstractmethod
    def estimate(self, panel: Panel) -> Estimate:
        """The estimate on these data: the sample, or a resample of it."""

    def program(self, panel: Panel) -> Program:
        """The model as a convex program, whether or not the estimate comes from solving it."""
        blocks = kinds.declared(panel, self.sharing)
        return Program(self.loss, blocks, self.penalty, self.constraints)

    @property
    def shares_effects(self) -> bool:
        """Whether it takes an individual's effect to be the same at different quantiles."""
        return self.sharing.get(kinds.EFFECTS, False) and len(self.loss.weights) > 1

    def replace(self, **changes: Any) -> Self:
        """A copy with other settings, such as ``penalty`` or ``start``."""
        other = copy.copy(self)
        vars(other).update(changes)
        return other

    def influence(self, panel: Panel, estimate: Estimate) -> Array | None:
        """Rows by terms by quantiles, whose sum over the rows is about the estimate's error.

        If a method gives it, ``asymptotic()`` makes robust and clustered errors from it.
        """
        return None

    def jackknifed(
        self, whole: Estimate, halves: Sequence[Estimate], extrapolate: Callable[..., Array]
    ) -> Estimate:
        """The estimate less its bias, where ``extrapolate(b, b₁, b₂)`` corrects any array."""
        return replace(whole, params=extrapolate(*(e.reported for e in (whole, *halves))))

    def facts(self, panel: Panel, estimate: Estimate) -> dict[str, str]:
        """Lines of its own for the head of a summary, by label."""
        return {}

    def notes(self, panel: Panel, estimate: Estimate) -> list[str]:
        """Sentences of its own for the foot of a summary."""
        return []

    def __call__(self, panel: Panel) -> Estimate:
        """``estimate``, checked, and with the terms marked that this panel cannot identify."""
        estimate = self.estimate(panel)
        if not isinstance(estimate, Estimate):
            kind = type(estimate).__name__
            raise DataError(
                f"{self.name}'s estimate() must return pq.Estimate(params), not {kind}."
            )
        estimate = estimate.on(panel)
        if self.one_step:
            return estimate
        program = self.program(panel)
        _check(self.name, estimate, program)
        arbitrary = normalise.unidentified(program, self.centred)
        arbitrary |= estimate.unreported
        return replace(estimate, unidentified=arbitrary)


def _check(name: str, estimate: Estimate, program: Program) -> None:
    terms, quantiles = program.layout.shapes[kinds.PARAMS]
    if estimate.params.shape != (terms, quantiles):
        raise DataError(
            f"{name} returned params of shape {estimate.params.shape}. They must be {terms} terms "
            f"by {quantiles} quantiles, in the order of panel.terms, with NaN for any not "
            "estimated."
        )
    sizes = {block: len(levels) for block, levels in origins(program.panel).items()}
    for block, values in estimate.blocks.items():
        if block not in sizes:
            raise DataError(f"{name} returned the block {block!r}. The model has {[*sizes]}.")
        if np.shape(values) not in ((sizes[block],), (sizes[block], quantiles)):
            raise DataError(f"{name}'s block {block!r} must have {sizes[block]:,} rows.")
