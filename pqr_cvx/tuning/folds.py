"""Cross-validation within individuals, since one who is left out has no effect to test."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from pqr_cvx import parallel
from pqr_cvx.arrays import Array, typical_size
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import DataError
from pqr_cvx.fitting.method import Method
from pqr_cvx.model.blocks import EFFECTS
from pqr_cvx.tuning.chains import chain
from pqr_cvx.tuning.criteria import RESIDUAL_CAP, Curves, Rule

SPLITS = ("random", "time")


def at_random(panel: Panel, folds: int, seed: int) -> Array:
    """Each row's fold, with every individual's rows dealt out evenly."""
    N = len(panel.y)
    fold = np.empty(N, int)
    fold[np.lexsort([np.random.default_rng(seed).random(N), panel.entity])] = np.arange(N) % folds
    return fold


def in_time(panel: Panel, folds: int) -> Array:
    """Each row's fold, with every individual's history cut into runs of consecutive periods.

    Individuals take turns, so no fold holds out a whole period, whose dummy it could not predict.
    """
    if not panel.source.timed:
        raise DataError(
            'split="time" needs periods in a known order: give the model a time= of numbers, dates '
            "or an ordered Categorical."
        )
    if panel.sizes.max() == 1:  # one series, or a cross-section in each period
        return panel.period * folds // (panel.period.max() + 1)
    place = panel.place
    return (place * folds // panel.sizes[panel.entity] + panel.entity) % folds


@dataclass(frozen=True, eq=False)
class CrossValidation(Rule):
    """The mean loss on held-out rows. The training panel does not contain them at all."""

    fold: Array  # by row of the source, so that a resample holds out all the copies of a row
    split: str
    label = "Held-out loss"

    @classmethod
    def of(cls, panel: Panel, folds: int, split: str, seed: int) -> "CrossValidation":
        fold = np.full(len(panel.source.positions), -1)
        by_row = in_time(panel, folds) if split == "time" else at_random(panel, folds, seed)
        fold[panel.rows] = by_row
        return cls(fold, split)

    def __str__(self) -> str:
        units = "blocks of time" if self.split == "time" else "folds"
        return f"cross-validation in {len(np.unique(self.fold))} {units}"

    def __call__(
        self, candidates: Sequence[Method], panel: Panel, n_jobs: int | None, progress: bool
    ) -> Curves:
        fold = self.fold[panel.rows]
        tested = [_testable(candidates, panel, fold == k) for k in np.unique(fold)]
        tested = [held for held in tested if panel.weights[held].any()]
        if not tested:
            raise DataError(
                "Cross-validation needs individuals, and levels of each free block, that are seen "
                "more than once."
            )
        task = partial(_held_out_loss, candidates, panel)
        label = "cross-validation" if progress else None
        total = np.sum(list(parallel.run(task, tested, n_jobs, label)), axis=0)
        return {"criterion": total / sum(panel.weights[held].sum() for held in tested)}


def _testable(candidates: Sequence[Method], panel: Panel, held: Array) -> Array:
    """The held-out rows, less any that its individual, or a free level, cannot do without."""
    programs = [method.program(panel) for method in candidates]
    penalized = set().union(*(program.penalized for program in programs))
    for block in programs[0].effect_blocks:
        if block.name == EFFECTS or block.name not in penalized:
            codes = block.design.codes
            held = held & (np.bincount(codes, panel.weights * ~held, block.size) > 0)[codes]
    return held


def _held_out_loss(candidates: Sequence[Method], panel: Panel, held: Array) -> list[float]:
    loss, weights = candidates[0].loss, panel.weights[held]
    estimates = chain(candidates, panel.keep(~held))
    errors = [estimate.residuals(panel)[held] for estimate in estimates]
    copies = np.repeat(panel.copies[held], len(loss.weights))
    limit = RESIDUAL_CAP * max(typical_size(e.ravel(), copies) for e in errors)
    return [loss.value(e.clip(-limit, limit), weights) for e in errors]
