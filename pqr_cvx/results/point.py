"""A fit's point estimates, labelled in the user's terms."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pqr_cvx.arrays import Array
from pqr_cvx.data.panel import Panel
from pqr_cvx.data.sample import Sample
from pqr_cvx.errors import DataError
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.fitting.method import Method
from pqr_cvx.identification import normalise
from pqr_cvx.inference import shared_effects
from pqr_cvx.model.blocks import EFFECTS, PARAMS, Block, named
from pqr_cvx.model.losses import Loss
from pqr_cvx.model.penalties import Penalty, Sum
from pqr_cvx.model.program import SLOPES, Program
from pqr_cvx.report import plots
from pqr_cvx.results import prediction
from pqr_cvx.results.indexes import index

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False, repr=False)
class PointEstimates:
    """The part of a ``Result`` that needs no standard errors."""

    method: Method  # the whole estimator, every step of it
    sample: Sample
    estimate: Estimate

    @property
    def panel(self) -> Panel:
        """The cleaned data behind this fit."""
        return self.sample.panel

    @property
    def loss(self) -> Loss:
        """The loss, with its ``quantiles`` and their ``weights``."""
        return self.method.loss

    @cached_property
    def _model(self) -> Program:
        return self.method.program(self.panel)

    @property
    def _terms(self) -> pd.Index:
        return index(self.panel.terms, "term")

    @property
    def _quantiles(self) -> pd.Index:
        return index(self.loss.labels, "quantile")

    def _by_term(self, values: Array) -> pd.DataFrame:
        values = values.reshape(self.estimate.params.shape)
        return pd.DataFrame(values, self._terms, self._quantiles, copy=True)

    @property
    def params(self) -> pd.DataFrame:
        """The coefficients, terms by quantiles. One that the data cannot identify is NaN."""
        return self._by_term(self.estimate.reported)

    def _labelled(self, block: Block, values: Array) -> Any:
        if values.ndim == 2:
            return pd.DataFrame(values, block.labels, self._quantiles, copy=True)
        name = block.name if block.factor else "effect"
        return pd.Series(values, block.labels, name=name, copy=True)

    def _block(self, name: str) -> tuple[Block, Array]:
        """A block of effects by any of its names, and its values."""
        laid_out = {b.name: (b, values) for b, values in self.estimate.laid_out(self.panel)[1:]}
        found = named(name, list(laid_out), self.panel)
        if found is None and name == EFFECTS:
            raise DataError("This fit has no individual effects: it is pooled, or keeps none.")
        if found is None:
            raise DataError(f"This fit has no block {name!r}. Its blocks are {[*laid_out]}.")
        return laid_out[found]

    @property
    def effects(self) -> Any:
        """The effects by entity label: a Series, or a frame if they vary by quantile."""
        return self._labelled(*self._block(EFFECTS))

    @property
    def blocks(self) -> dict[str, Any]:
        """The values of each block of effects, and of each named variable in a penalty.

        A block is a Series by level, or a frame if it varies by quantile. The individuals' is
        there as "effects" and under the entity's name. A variable has its block's labels if it has
        that block's shape.
        """
        laid_out = self.estimate.laid_out(self.panel)
        found = {block.name: self._labelled(block, values) for block, values in laid_out[1:]}
        if EFFECTS in found:
            found[str(self.sample.entity)] = found[EFFECTS]
        like = {SLOPES: self.params.iloc[int(self.panel.source.intercept) :]} | found
        penalized = [like[named(p.on, list(like), self.panel) or p.on] for p in self._model.active]
        for name, values in self.estimate.variables.items():
            found[name] = _variable(name, values, penalized)
        return found

    def _zeros(self, values: Array) -> int:
        """How many levels are zero at every quantile."""
        small = np.abs(values.reshape(len(values), -1)) <= self.estimate.tolerance
        return int(small.all(axis=1).sum())

    @property
    def zero_effects(self) -> int:
        """How many individuals' effects are zero, to a millionth of y's typical deviation."""
        return self._zeros(self.estimate.effects) if EFFECTS in self.estimate.blocks else 0

    @property
    def zero_slopes(self) -> int:
        """How many slopes are exactly zero at every quantile."""
        slopes = self.estimate.reported[int(self.panel.source.intercept) :]
        return int((slopes == 0).all(axis=1).sum())

    @property
    def objective(self) -> float:
        """The minimised loss plus penalty."""
        return float(self.estimate.objective)

    @property
    def solver(self) -> str:
        """The solver that certified the answer, or "none" if the estimate is not a solver's."""
        return self.estimate.solution.solver if self.estimate.solution else "none"

    @property
    def penalty(self) -> Penalty | None:
        """The penalty, at the λ of this fit."""
        return self.method.penalty

    @property
    def nobs(self) -> int:
        """The number of rows used."""
        return len(self.panel.y)

    @property
    def n_entities(self) -> int:
        """The number of individuals used. Without ``entity``, each row is one."""
        return self.panel.n_entities

    @property
    def dropped_rows(self) -> int:
        """The rows left out for a missing value or lag, or a zero weight."""
        sample = self.sample
        return sample.missing_rows + sample.lagless_rows + sample.weightless_rows

    @property
    def fitted_values(self) -> pd.DataFrame:
        """x'β plus the effects on the user's rows, by quantile. Dropped rows hold NaN."""
        prediction.require_blocks(self.estimate, self._model)
        return self.sample.to_rows(self.estimate.fitted(self.panel), self._quantiles)

    @property
    def resids(self) -> pd.DataFrame:
        """y less the fitted values, on the user's rows."""
        prediction.require_blocks(self.estimate, self._model)
        return self.sample.to_rows(self.estimate.residuals(self.panel), self._quantiles)

    def predict(self, data: Any, unseen: str = "raise") -> pd.DataFrame:
        """The fitted quantiles for new rows. A row with a missing value gets NaN.

        An individual, level or category that the fit never saw is an error. ``unseen="zero"`` gives
        a new individual or level an effect of zero, and ``unseen="nan"`` leaves such rows
        unpredicted. A row whose prediction the sample cannot identify gets NaN too.
        """
        rows = self.sample.new_rows(data, unseen, EFFECTS in self.estimate.blocks)
        predicted = prediction.predict(rows, self.estimate, self._model, self.method.centred)
        return pd.DataFrame(predicted, rows.index, self._quantiles, copy=False)

    @property
    def pseudo_r2(self) -> pd.Series:
        """Koenker and Machado's (1999) 1 - loss / loss of a constant. For least squares, R².

        It is NaN where the estimate does not give a fit for each row.
        """
        return pd.Series(self._pseudo_r2, self._quantiles, copy=True)

    @cached_property
    def _pseudo_r2(self) -> Array:
        panel, loss = self.panel, self.loss
        if not self._predicts:
            return np.full(len(loss.labels), np.nan)
        null = loss.best_constant(panel.y, panel.weights)
        left = panel.weights @ loss.pointwise(self.estimate.residuals(panel))
        total = panel.weights @ loss.pointwise((panel.y - null[:, None]).T)
        floor = panel.weights.sum() * loss.least()
        return 1 - (left - floor) / np.where(total > floor, total - floor, np.nan)

    @cached_property
    def _predicts(self) -> bool:
        """Whether the estimate holds all its model's blocks, and they sum to quantiles of y."""
        held = {name for name, values in self.estimate.blocks.items() if not np.isnan(values).any()}
        return self.method.conditional and set(self.method.sharing) <= held

    @property
    def crossing_share(self) -> float:
        """The share of rows in which a higher quantile's fit lies below a lower one's."""
        fitted = self.estimate.fitted(self.panel).T[self.loss.quantiles.argsort()]
        return float((fitted[1:] < fitted[:-1] - self.estimate.tolerance).any(axis=0).mean())

    @cached_property
    def _spread_moments(self) -> shared_effects.SpreadMoments:
        """Every summary and table of a fit with shared effects looks at them."""
        return shared_effects.moments(self.panel, self.estimate, self.sample.lagged_outcome)

    @property
    def rests_on_penalty(self) -> list[str]:
        """The terms that free effects would absorb, so that only the penalty identifies them."""
        model = self._model
        if model.penalized <= {PARAMS}:
            return []
        free = replace(model, penalty=Sum(terms=tuple(model.on_slopes)))
        resting = normalise.unidentified(free, self.method.centred)
        resting &= ~np.isnan(self.estimate.reported[:, 0])
        resting[[b.anchor for b in model.effect_blocks if b.anchor is not None]] = False
        return [term for term, rests in zip(self.panel.terms, resting, strict=True) if rests]

    def plot_effects(
        self, bins: Any = None, ax: "Axes | None" = None, *, on: str = EFFECTS
    ) -> "Axes":
        """A histogram of the individual effects, or of the block named by ``on``.

        Without ``bins``, the periods' block, or another with few levels, is drawn level by level.
        """
        if isinstance(bins, str) and bins in self.blocks:
            raise DataError(f"Name the block with on=, as in plot_effects(on={bins!r}).")
        block, values = self._block(on)
        headings = ["shared"] if block.shared else self.loss.headings
        effects = pd.DataFrame(values, block.labels, headings)
        few = block.factor and not block.factor.nested and block.size <= plots.MOST_LEVELS
        periods = self.panel.source.period_labels
        if bins is None and (few or (periods is not None and block.name == periods.name)):
            return plots.by_level(effects, block.name, ax)
        counted = "Levels" if block.factor else "Individuals"
        return plots.histogram(effects, 40 if bins is None else bins, (block.caption, counted), ax)


def _variable(name: str, values: Array, blocks: list[Any]) -> Any:
    """A penalty's own variable: a number, or labelled like a block of its shape, or by position."""
    if not np.ndim(values):
        return float(values)
    twin = next((block for block in blocks if block.shape == values.shape), None)
    if values.ndim == 1:
        return pd.Series(values, None if twin is None else twin.index, name=name, copy=True)
    if twin is None:
        return pd.DataFrame(values, copy=True) if values.ndim == 2 else values.copy()
    return pd.DataFrame(values, twin.index, twin.columns, copy=True)
