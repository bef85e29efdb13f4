"""Rules that score candidate penalties: cross-validation and the BIC."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple

import numpy as np

from pqr_cvx import parallel, validation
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


class Competitor(NamedTuple):
    """One of several models of the same rows, each of which has its own panel."""

    method: Method
    panel: Panel
    has_own_fit: bool  # whether it gives its fitted values itself, and so only on rows that it has
    outcome_columns: tuple[str, ...]  # the columns of the frame that a row's outcome is made from


@dataclass(frozen=True, eq=False)
class CrossValidation(Rule):
    """The mean loss on held-out rows.

    Folds hold out rows within individuals, since one who is left out whole has no effect to test.
    The training panel does not contain their outcomes, so no penalty or step can read them.
    """

    fold: Array  # by row of the frame, so that a resample holds out all the copies of a row
    split: str
    label = "Held-out loss"

    @classmethod
    def of(cls, panel: Panel, folds: int, split: str, seed: int) -> "CrossValidation":
        validation.choice("split", split, ["random", "time", "forward"])
        validation.count("folds", folds, 2)
        by_row = _time_folds(panel, folds) if split == "time" else _random_folds(panel, folds, seed)
        fold = np.full(panel.source.positions.max() + 1, -1)
        fold[_positions(panel)] = by_row
        return cls(fold, split)

    def __str__(self) -> str:
        units = "blocks of time" if self.split == "time" else "folds"
        return f"cross-validation in {len(np.unique(self.fold[self.fold >= 0]))} {units}"

    def __call__(
        self, candidates: Sequence[Method], panel: Panel, n_jobs: int | None, progress: bool
    ) -> Curves:
        programs = [method.program(panel) for method in candidates]
        residuals = partial(_path_residuals, candidates, panel)
        return self._mean_loss(programs, residuals, n_jobs, progress)

    def compare(self, models: Sequence[Competitor], n_jobs: int | None, progress: bool) -> Curves:
        """The criterion of whole models, which may differ in their formulas and effects."""
        programs = [model.method.program(model.panel) for model in models]
        return self._mean_loss(programs, partial(_model_residuals, models), n_jobs, progress)

    def _mean_loss(
        self,
        programs: list[Program],
        residuals: Callable[[Array], list[Array]],
        n_jobs: int | None,
        progress: bool,
    ) -> Curves:
        """``residuals`` gives each candidate's, on the rows of the frame that a mask holds out."""
        panel = programs[0].panel
        folds = [_predictable(programs, self.fold == k) for k in range(self.fold.max() + 1)]
        weights = [panel.weights[held[_positions(panel)]].sum() for held in folds]
        folds = [held for held, weight in zip(folds, weights, strict=True) if weight]
        if not folds:
            raise DataError(
                "Cross-validation needs individuals, and levels of each free block, that are seen "
                "more than once."
            )
        task = partial(_held_out_loss, residuals, panel, programs[0].loss)
        losses = parallel.run(task, folds, n_jobs, "cross-validation" if progress else None)
        return {"criterion": np.sum(list(losses), axis=0) / sum(weights)}


def _positions(panel: Panel) -> Array:
    """Each row's position in the user's frame."""
    return panel.source.positions[panel.rows]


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
    fold, penalized = fold.copy(), set().union(*(program.penalized for program in programs))
    blocks = {block.name: block for program in programs for block in program.effect_blocks}
    for name, block in blocks.items():
        if name == EFFECTS or name not in penalized:
            rows = _positions(block.panel)
            in_training = block.totals(block.panel.weights * ~fold[rows]) > 0
            fold[rows[~in_training[block.design.codes]]] = False
    return fold


def _held_out_loss(
    residuals_on: Callable[[Array], list[Array]], panel: Panel, loss: Loss, fold: Array
) -> list[float]:
    """By candidate: the loss on a fold's rows, of a fit to the other rows."""
    residuals, held = residuals_on(fold), fold[_positions(panel)]
    counts = panel.counts[held].repeat(len(loss.weights))
    scale = max(typical_size(r.ravel(), counts) for r in residuals)
    return [loss.value(winsorised(r, scale), panel.weights[held]) for r in residuals]


def _path_residuals(candidates: Sequence[Method], panel: Panel, fold: Array) -> list[Array]:
    held = fold[_positions(panel)]
    estimates = warm_started(candidates, panel.keep(~held))
    return [estimate.residuals(panel)[held] for estimate in estimates]


def _model_residuals(models: Sequence[Competitor], fold: Array) -> list[Array]:
    """Each model's held-out residuals, in the row order of the first."""
    first = _positions(models[0].panel)
    residuals = []
    for method, panel, has_own_fit, outcome_columns in models:
        held = fold[_positions(panel)]
        training = _masked(panel, held, outcome_columns) if has_own_fit else panel.keep(~held)
        by_position = np.empty((len(fold), len(method.spec.loss.weights)))
        by_position[_positions(panel)] = method(training).residuals(panel)
        residuals.append(by_position[first[fold[first]]])
        if np.isnan(residuals[-1]).any():
            raise DataError(f"{method.spec.name} gives no fit for some held-out rows.")
    return residuals


def _masked(panel: Panel, held: Array, outcome_columns: Sequence[str]) -> Panel:
    """The panel in which the held-out rows stay, but with no weight and without their outcomes.

    Both in ``y`` and in the columns that it is made from, they repeat the median training row.
    """
    training = np.flatnonzero(~held)
    median_row = training[panel.y[training].argsort()[len(training) // 2]]
    shown = np.where(held, median_row, np.arange(len(held)))
    columns = {name: panel.column(name)[shown] for name in outcome_columns}
    masked = panel._replace(relabelled={**panel.relabelled, **columns})
    return masked.with_outcome(panel.y[shown]).with_weights(panel.weights * ~held)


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
