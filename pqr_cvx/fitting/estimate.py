"""What an estimator returns."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from pqr_cvx import validation
from pqr_cvx.arrays import Array
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import DataError
from pqr_cvx.model import blocks as kinds
from pqr_cvx.model.blocks import EFFECTS, PARAMS, Block
from pqr_cvx.model.penalty_targets import Grid, missing_cells, term_positions
from pqr_cvx.solvers import Solution


@dataclass(frozen=True, eq=False, init=False)
class Estimate:
    """Values by block, in the user's units: what ``Estimator.estimate`` returns.

    Parameters
    ----------
    params : array
        The coefficients, terms by quantiles.
    blocks : dict, optional
        Maps ``"effects"``, or a name after the formula's bar, to a vector by level if the quantiles
        share it, and otherwise to levels by quantiles.
    fitted : array, optional
        The fit by row and quantile, for an estimator whose fit is not x'β plus those blocks.
    extras : dict, optional
        Anything else by name, such as groups or a rank, for ``fit.extras``.

    Examples
    --------
    >>> panel = pq.QuantReg("foodexp ~ income", engel).panel
    >>> pq.Estimate([[80.0], [0.5]]).residuals(panel).shape
    (235, 1)
    """

    params: Array
    blocks: Mapping[str, Array] = field(default_factory=dict)
    _: KW_ONLY
    own_fit: Array | None = None  # what was passed as ``fitted``
    extras: Mapping[str, Any] = field(default_factory=dict)
    unidentified: Array | None = None  # by term: whether its coefficients are arbitrary
    variables: Mapping[str, Array] = field(default_factory=dict)  # a penalty's own, by name
    objective: float = np.nan
    tolerance: float = 0.0  # an effect, residual or difference below this counts as zero
    solution: Solution | None = None  # the solver's certified answer, if one made it
    details: Any = None  # whatever else the estimator keeps for its result
    origins: Mapping[str, Array] = field(default_factory=dict)  # which levels the blocks hold

    # This is written out because ``fitted`` names both a keyword and a method.
    def __init__(self, params: Any, blocks: Any = None, *, fitted: Any = None, **more: Any) -> None:
        if unknown := more.keys() - self.__dataclass_fields__.keys():
            raise TypeError(f"Estimate has no keyword {unknown.pop()!r}. Put it in extras=.")
        blocks = {} if blocks is None else blocks
        if not isinstance(blocks, Mapping):
            raise DataError('Name the blocks, as in pq.Estimate(params, {"effects": values}).')
        vars(self).update({"extras": {}, "variables": {}, "origins": {}} | more)
        if not isinstance(self.extras, Mapping):
            raise DataError('Name the extras, as in pq.Estimate(params, extras={"rank": 2}).')
        blocks = {name: np.asarray(values, float) for name, values in blocks.items()}
        vars(self).update(params=_as_matrix(params), blocks=blocks)
        if fitted is not None:
            vars(self).update(own_fit=_as_matrix(fitted))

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

    @property
    def sharing(self) -> dict[str, bool]:
        """For each block that was estimated, whether the quantiles share it."""
        return {name: block.ndim == 1 for name, block in self.blocks.items()}

    def laid_out(self, panel: Panel) -> list[tuple[Block, Array]]:
        """Each block as it is on this panel, with its values."""
        values = {PARAMS: self.params, **self.on(panel).blocks}
        return [(block, values[block.name]) for block in kinds.make_blocks(panel, self.sharing)]

    def fitted(self, panel: Panel) -> Array:
        """The fit by row and quantile."""
        if self.own_fit is not None:
            if len(self.own_fit) != len(panel.y):
                raise DataError("This estimate has fitted values for its own rows only.")
            return self.own_fit
        first, *others = (block.fitted(values) for block, values in self.laid_out(panel))
        return sum(others, start=first)

    def coef(self, term: str, panel: Panel) -> Array:
        """The rows of ``params`` that a penalty with ``on=term`` receives: a term, or "slopes"."""
        return self.params[term_positions(term, panel) or validation.positions(term, panel.terms)]

    def matrix(self, name: str, panel: Panel, k: int = 0) -> pd.DataFrame:
        """A block such as ``id:t`` at the k-th quantile, as individuals by periods.

        A missing cell has the value that a penalty with ``matrix=True`` gave it, or else NaN.
        """
        laid_out = {block.name: (block, values) for block, values in self.laid_out(panel)[1:]}
        if (found := kinds.named(name, list(laid_out), panel)) is None:
            raise DataError(f"This fit has no block {name!r}. Its blocks are {[*laid_out]}.")
        block, values = laid_out[found]
        k = 0 if block.shared else k
        missing = self.variables.get(missing_cells(found))
        levels = values.reshape(block.size, -1)[:, k]
        return Grid.of(block).frame(levels, np.nan if missing is None else missing[:, k])

    def residuals(self, panel: Panel) -> Array:
        """y less the fit, by row and quantile."""
        return panel.y[:, None] - self.fitted(panel)


def _as_matrix(values: Any) -> Array:
    """An array with a column for each quantile. A vector is for one quantile."""
    matrix = np.asarray(values, float)
    return matrix[:, None] if matrix.ndim == 1 else matrix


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
