"""Rules that score candidate penalties: cross-validation and the BIC."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np

from pqr_cvx import parallel
from pqr_cvx.arrays import Array, median, typical_size
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import DataError
from pqr_cvx.fitting.method import Method
from pqr_cvx.model.blocks import EFFECTS, PARAMS
from pqr_cvx.model.losses import Loss
from pqr_cvx.model.program import Program
from pqr_cvx.tolerances import TINY
from pqr_cvx.tuning.warm_start import fit_path, warm_started

Curves = dict[str, Array]  # by name, a value for each candidate

RESIDUAL_CAP = 100  # in typical errors. Uncapped, one miscoded outcome would swamp a criterion

# The BIC perturbs y by this many typical errors, and the weights by this share: enough to break
# ties, and too little to matter otherwise.
OUTCOME_JITTER, WEIGHT_JITTER = 2e-3, 5e-3


class Rule(ABC):
    """A way to score candidates, which are methods that differ only in their penalty."""

    label: ClassVar[str]  # of the criterion, on a plot
    repeatable = True  # whether a bootstrap can afford it in every draw

    @abstractmethod
    def __call__(
        self, candidates: Sequence[Method], panel: Panel, n_jobs: int | None, progress: bool
    ) -> Curves:
        """What it measures of each candidate. The least "criterion" wins."""

    @abstractmethod
    def __str__(self) -> str:
        """Its name, as it follows "chosen by"."""


def winsorised(residuals: Array, scale: float) -> Array:
    return residuals.clip(-RESIDUAL_CAP * scale, RESIDUAL_CAP * scale)


def residual_df(program: Program) -> int:
    """The degrees of freedom that the free effects leave for everything else."""
    return len(program.panel.y) - sum(block.size for block in program.free)


@dataclass(frozen=True, eq=False)
class CrossValidation(Rule):
    """The mean loss on held-out rows.

    Folds hold out rows within individuals, since one who is left out whole has no effect to test.
    The training panel does not contain those rows at all, so no penalty can read them.
    """

    fold: Array  # by row of the source, so that a resample holds out all the copies of a row
    split: str
    label = "Held-out loss"

    @classmethod
    def of(cls, panel: Panel, folds: int, split: str, seed: int) -> "CrossValidation":
        by_row = _time_folds(panel, folds) if split == "time" else _random_folds(panel, folds, seed)
        fold = np.full(len(panel.source.positions), -1)
        fold[panel.rows] = by_row
        return cls(fold, split)

    def __str__(self) -> str:
        units = "blocks of time" if self.split == "time" else "folds"
        return f"cross-validation in {len(np.unique(self.fold))} {units}"

    def __call__(
        self, candidates: Sequence[Method], panel: Panel, n_jobs: int | None, progress: bool
    ) -> Curves:
        fold, programs = self.fold[panel.rows], [method.program(panel) for method in candidates]
        held_out = [_predictable(programs, fold == k) for k in np.unique(fold)]
        held_out = [rows for rows in held_out if panel.weights[rows].any()]
        if not held_out:
            raise DataError(
                "Cross-validation needs individuals, and levels of each free block, that are seen "
                "more than once."
            )
        task = partial(_held_out_loss, candidates, panel, programs[0].loss)
        losses = parallel.run(task, held_out, n_jobs, "cross-validation" if progress else None)
        weight = sum(panel.weights[rows].sum() for rows in held_out)
        return {"criterion": np.sum(list(losses), axis=0) / weight}


def _random_folds(panel: Panel, folds: int, seed: int) -> Array:
    """Each row's fold, stratified by individual."""
    N = len(panel.y)
    fold = np.empty(N, int)
    fold[np.lexsort([np.random.default_rng(seed).random(N), panel.entity])] = np.arange(N) % folds
    return fold


def _time_folds(panel: Panel, folds: int) -> Array:
    """Each row's fold, with every individual's history cut into runs of consecutive periods.

    Individuals take turns, so no fold holds out a whole period, whose dummy it could not predict.
    """
    if not panel.source.chronological:
        raise DataError(
            'split="time" needs periods in a known order: give the model a time= of numbers, dates '
            "or an ordered Categorical."
        )
    if panel.sizes.max() == 1:  # one series, or a cross-section in each period
        return panel.period * folds // (panel.period.max() + 1)
    return (panel.place * folds // panel.sizes[panel.entity] + panel.entity) % folds


def _predictable(programs: list[Program], fold: Array) -> Array:
    """A fold's rows, less those of any individual or free level that would have no training row."""
    penalized = set().union(*(program.penalized for program in programs))
    for block in programs[0].effect_blocks:
        if block.name == EFFECTS or block.name not in penalized:
            in_training = block.totals(block.panel.weights * ~fold) > 0
            fold = fold & in_training[block.design.codes]
    return fold


def _held_out_loss(
    candidates: Sequence[Method], panel: Panel, loss: Loss, held: Array
) -> list[float]:
    """By candidate: the loss on the held-out rows, of a fit to the other rows."""
    estimates = warm_started(candidates, panel.keep(~held))
    residuals = [estimate.residuals(panel)[held] for estimate in estimates]
    counts = panel.counts[held].repeat(len(loss.weights))
    scale = max(typical_size(r.ravel(), counts) for r in residuals)
    return [loss.value(winsorised(r, scale), panel.weights[held]) for r in residuals]


@dataclass(frozen=True)
class BIC(Rule):
    """Schwarz's criterion, log(loss / N) + df log(N) / 2N (Koenker, Ng and Portnoy 1994).

    df is the divergence of the fitted values in y. At a unique optimum that is the number of
    exactly fitted rows, whatever the penalty (Li and Zhu 2008). A small seeded perturbation of y
    and the weights makes the optimum unique, so that every solver agrees.

    If the model can fit every row, log(loss) falls without bound, so a candidate may use at most
    half of the residual degrees of freedom. That holds in a ``high_dimensional`` model too, where
    df is also averaged over the quantiles and costs log(p) times as much (Lee, Noh and Park 2014).
    """

    seed: int
    high_dimensional: bool
    label = "BIC"

    @classmethod
    def of(cls, program: Program, seed: int) -> "BIC":
        if not program.loss.estimates_quantiles:
            raise DataError(f'The BIC here is for quantiles. For {program.loss!r}, use by="cv".')
        many_terms = 2 * len(program.panel.terms) > residual_df(program)
        return cls(seed, high_dimensional=many_terms and PARAMS in program.penalized)

    def __str__(self) -> str:
        return "BIC"

    def __call__(
        self, candidates: Sequence[Method], panel: Panel, n_jobs: int | None, progress: bool
    ) -> Curves:
        first, program = candidates[0], candidates[0].program(panel)
        N, K = panel.counts.sum(), len(program.loss.weights)

        # The errors' scale comes from the unpenalized fit, unless that is exact (saturated).
        scale = None if self.high_dimensional else _error_scale(first.replace(penalty=None), panel)
        saturated = scale is None
        scale = scale or _error_scale(first, panel) or typical_size(panel.y - median(panel.y))

        jittered = self._jittered(panel, scale)
        loss, df = np.empty(len(candidates)), np.empty(len(candidates))
        for k, fit in enumerate(fit_path(candidates, jittered, n_jobs, progress)):
            residuals = fit.residuals(jittered)
            loss[k] = program.loss.value(winsorised(residuals, scale), panel.weights)
            # Zero to the solver's accuracy, and far smaller than the jitter.
            exact = np.abs(residuals) < min(10 * fit.tolerance, OUTCOME_JITTER / 100 * scale)
            df[k] = panel.counts @ exact.sum(axis=1)

        price = np.log(N) / (2 * N)
        if self.high_dimensional:
            price *= np.log(len(panel.terms)) / K
        allowed = df < (K * (N - residual_df(program) / 2) if saturated else N)
        if not allowed.any():
            raise DataError(
                "Every candidate fits too many rows exactly for the BIC to compare them. Try "
                'larger values of λ, or by="cv".'
            )
        criterion = np.log(np.maximum(loss, TINY) / N) + df * price
        return {"criterion": np.where(allowed, criterion, np.inf), "loss": loss, "df": df}

    def _jittered(self, panel: Panel, scale: float) -> Panel:
        """The noise is by row of the source, so that the copies in a resample share it."""
        rng, rows = np.random.default_rng(self.seed), len(panel.source.positions)
        noise = OUTCOME_JITTER * scale * rng.standard_normal(rows)
        factors = rng.uniform(1 - WEIGHT_JITTER, 1 + WEIGHT_JITTER, rows)
        jittered = panel.with_outcome(panel.y + noise[panel.rows])
        return jittered.with_weights(panel.weights * factors[panel.rows])


def _error_scale(method: Method, panel: Panel) -> float | None:
    """The typical size of a fit's nonzero residuals, or None if the fit is exact."""
    fit = method(panel)
    residuals = fit.residuals(panel)
    rows, quantiles = np.nonzero(np.abs(residuals) > fit.tolerance)
    return typical_size(residuals[rows, quantiles], panel.counts[rows]) if len(rows) else None
