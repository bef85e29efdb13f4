"""What a rule for choosing is, and the information criterion."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from pqr_cvx.arrays import Array, typical_size
from pqr_cvx.data.panel import Panel
from pqr_cvx.fitting.method import Method
from pqr_cvx.model.program import Program
from pqr_cvx.tuning.chains import fit_all

Curves = dict[str, Array]  # by name, a value for each candidate
RESIDUAL_CAP = 100  # typical errors. Uncapped, one miscoded outcome would swamp a criterion


def room(program: Program) -> int:
    """How many rows the free effects leave for the slopes to fit."""
    return len(program.panel.y) - sum(block.size for block in program.free)


class Rule(ABC):
    """Scores for candidates, which are methods that differ in their penalty."""

    label: ClassVar[str]  # of the criterion, on a plot
    repeatable = True  # whether a bootstrap can afford it in every draw

    @abstractmethod
    def __call__(
        self, candidates: Sequence[Method], panel: Panel, n_jobs: int | None, progress: bool
    ) -> Curves:
        """What it measures of each candidate. The least "criterion" wins."""

    @abstractmethod
    def __str__(self) -> str:
        """How the choice was made, to follow the word "by"."""


@dataclass(frozen=True)
class BIC(Rule):
    """log(loss / N) + df log(N) / 2N, with df the divergence of the fitted values in y.

    At a unique optimum that divergence is the number of exactly fitted rows, whatever the penalty:
    their fitted values follow y one for one, and no others follow their own y at all. A small
    seeded perturbation of y and the weights makes the optimum unique, so every solver agrees.

    In a ``wide`` model, log(loss) falls without bound as the fit nears an exact one. There df
    is averaged over the quantiles, costs log(p) times as much, and may take half of the room.
    """

    seed: int
    wide: bool
    label = "BIC"

    def __str__(self) -> str:
        return "BIC"

    def __call__(
        self, candidates: Sequence[Method], panel: Panel, n_jobs: int | None, progress: bool
    ) -> Curves:
        first, N = candidates[0], panel.copies.sum()
        pilot = (first if self.wide else first.replace(penalty=None))(panel)
        errors = pilot.residuals(panel)
        # The errors set the scale. That of y would do harm where the model explains most of it.
        unfitted = np.abs(errors) > pilot.tolerance
        size = typical_size(errors[unfitted], panel.copies[unfitted.nonzero()[0]])
        jittered = self._jittered(panel, size)
        loss, df = np.empty(len(candidates)), np.empty(len(candidates))
        for k, fit in enumerate(fit_all(candidates, jittered, n_jobs, progress)):
            residuals = fit.residuals(jittered)
            loss[k] = first.loss.value(
                residuals.clip(-RESIDUAL_CAP * size, RESIDUAL_CAP * size), panel.weights
            )
            exact = np.abs(residuals) < min(10 * fit.tolerance, 2e-5 * size)
            df[k] = panel.copies @ exact.sum(axis=1)
        price, most = np.log(N) / (2 * N), N
        if self.wide:
            K = len(first.loss.weights)
            price *= np.log(len(panel.terms)) / K
            most = K * (N - room(first.program(panel)) / 2)
        value = np.log(np.maximum(loss, 1e-300) / N) + df * price
        return {"criterion": np.where(df < most, value, np.inf), "loss": loss, "df": df}

    def _jittered(self, panel: Panel, size: float) -> Panel:
        rng, rows = np.random.default_rng(self.seed), len(panel.source.positions)
        noise, tilt = rng.standard_normal(rows), rng.uniform(0.995, 1.005, rows)
        moved = panel.with_outcome(panel.y + 2e-3 * size * noise[panel.rows])
        return replace(moved, weights=panel.weights * tilt[panel.rows])
