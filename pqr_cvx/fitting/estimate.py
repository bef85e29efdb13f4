"""What an estimator returns."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from pqr_cvx.arrays import Array
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import DataError
from pqr_cvx.model import blocks as kinds
from pqr_cvx.model.blocks import EFFECTS, PARAMS, Block
from pqr_cvx.solvers import Solution


@dataclass(frozen=True, eq=False)
class Estimate:
    """Values by block, in the user's units: what ``Estimator.estimate`` returns.

    ``params`` is terms by quantiles. ``blocks`` maps ``"effects"``, or a name after the formula's
    bar, to a vector by level if the quantiles share it, and otherwise to levels by quantiles.

    >>> panel = pq.QuantReg("foodexp ~ income", engel).panel
    >>> pq.Estimate([[80.0], [0.5]]).residuals(panel).shape
    (235, 1)
    """

    params: Array
    blocks: Mapping[str, Array] = field(default_factory=dict)
    _: KW_ONLY
    unidentified: Array | None = None  # by term: whether its coefficients are arbitrary
    variables: Mapping[str, Array] = field(default_factory=dict)  # a penalty's own, by name
    objective: float = np.nan
    tolerance: float = 0.0  # an effect, residual or difference below this counts as zero
    solution: Solution | None = None  # the solver's certified answer, if one made it
    details: Any = None  # whatever else the estimator keeps for its result
    origins: Mapping[str, Array] = field(default_factory=dict)  # which levels the blocks hold

    def __post_init__(self) -> None:
        params = np.asarray(self.params, float)
        object.__setattr__(self, "params", params[:, None] if params.ndim == 1 else params)
        if not isinstance(self.blocks, Mapping):
            raise DataError('Name the blocks, as in pq.Estimate(params, {"effects": values}).')
        blocks = {name: np.asarray(values, float) for name, values in self.blocks.items()}
        object.__setattr__(self, "blocks", blocks)

    @property
    def effects(self) -> Array:
        """The individual effects."""
        return self.blocks[EFFECTS]

    @property
    def reported(self) -> Array:
        """The coefficients, with NaN for the arbitrary ones."""
        if self.unidentified is None:
            return self.params.copy()
        return np.where(self.unidentified[:, None], np.nan, self.params)

    @property
    def unreported(self) -> Array:
        """By term: whether ``reported`` has NaN for it at any quantile."""
        return np.count_nonzero(np.isnan(self.reported), axis=1) > 0

    def on(self, panel: Panel) -> "Estimate":
        """This estimate for another panel's individuals and levels, with NaN for any it lacks."""
        if not self.origins:
            return self
        blocks, wanted = dict(self.blocks), origins(panel)
        for name in blocks.keys() & self.origins.keys() & wanted.keys():
            blocks[name] = _reordered(blocks[name], self.origins[name], wanted[name])
        return replace(self, blocks=blocks, origins={})

    def laid_out(self, panel: Panel) -> list[tuple[Block, Array]]:
        """Each block as it is on this panel, with its values."""
        values = {PARAMS: self.params, **self.on(panel).blocks}
        sharing = {name: block.ndim == 1 for name, block in self.blocks.items()}
        return [(block, values[block.name]) for block in kinds.declared(panel, sharing)]

    def fitted(self, panel: Panel) -> Array:
        """The fit by row and quantile."""
        first, *others = (block.fitted(values) for block, values in self.laid_out(panel))
        return sum(others, start=first)

    def residuals(self, panel: Panel) -> Array:
        """y less the fit, by row and quantile."""
        return panel.y[:, None] - self.fitted(panel)


def origins(panel: Panel) -> dict[str, Array]:
    """By block, the position of each of this panel's levels among the whole sample's."""
    return {EFFECTS: panel.origin} | {factor.name: factor.origin for factor in panel.factors}


def _reordered(values: Array, present: Array, wanted: Array) -> Array:
    """The values of the wanted levels. Copies of one level in a resample are interchangeable."""
    if np.array_equal(present, wanted):
        return values
    distinct, first = np.unique(present, return_index=True)
    found = pd.Index(distinct).get_indexer(wanted)
    reordered = values[first[found]]
    reordered[found < 0] = np.nan
    return reordered
