"""A program's data in the units that solvers need, and the way back to the user's."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pqr_cvx.arrays import Array, Indicators, median, typical_size
from pqr_cvx.model.blocks import PARAMS
from pqr_cvx.model.losses import Loss
from pqr_cvx.model.piecewise import Pieces
from pqr_cvx.model.program import Program
from pqr_cvx.solvers.leverage import robust_basis
from pqr_cvx.solvers.problem import Columns

UNEVEN = 100.0  # the ratio of the largest weight to the median, past which the mean is not typical


@dataclass(frozen=True, eq=False)
class Scaled:
    """All that does not depend on the rows' weights, or on the penalty.

    Solvers see (y - centre) / scale, every unknown / scale, and the loss / ``loss_unit``.
    """

    y: Array
    widest: float  # the largest absolute value in that y
    centre: float
    scale: float
    loss_unit: float
    degree: int  # 1 if the loss has linear tails, and otherwise 2
    pieces: Pieces  # none at all, if the loss is among the compiled terms
    columns: tuple[Columns, ...]
    basis: Any  # the user's coefficients are basis @ b, plus the centre in the intercepts
    slope_sizes: dict[str, float]  # for a block g[x], the typical x, by which its design is divided
    memo: dict[Any, Any] = field(default_factory=dict)  # what solvers work out from the columns

    @classmethod
    def of(cls, program: Program) -> "Scaled":
        """The same object for one loss and set of blocks, on a panel and any reweighting of it."""
        memo, shapes = (program.panel.base or program.panel).memo, program.layout.shapes
        loss, known, scaled = memo.get("scaled", (None, None, None))
        if loss is not program.loss or known != shapes:
            scaled = cls._anew(program)
            memo["scaled"] = program.loss, shapes, scaled
        return scaled

    @classmethod
    def _anew(cls, program: Program) -> "Scaled":
        panel, loss = program.panel, program.loss
        centre = median(panel.y) if panel.source.intercept else 0.0
        y = panel.y - centre
        scale = typical_size(y)
        y /= scale
        design, basis = robust_basis(panel)
        matrices, slope_sizes = {PARAMS: design}, {}
        for block in program.effect_blocks:
            matrix: Indicators = block.design
            if matrix.values is not None:
                slope_sizes[block.name] = typical_size(matrix.values)
                matrix = replace(matrix, values=matrix.values / slope_sizes[block.name])
            matrices[block.name] = matrix
        slices = program.layout.slices
        columns = [
            Columns(matrices[b.name], b.shared, slices[b.name].start) for b in program.blocks
        ]
        loss_unit, degree, pieces = _scaled_loss(loss, scale)
        return cls(
            y=y,
            widest=max(y.max(), -y.min()),
            centre=centre,
            scale=scale,
            loss_unit=loss_unit,
            degree=degree,
            pieces=pieces,
            columns=tuple(columns),
            basis=basis,
            slope_sizes=slope_sizes,
        )

    def values(self, program: Program, z: Array) -> dict[str, Array]:
        """Each block in the user's units."""
        values = program.layout.unpack(z[: program.layout.size] * self.scale)
        values[PARAMS] = self.basis @ values[PARAMS]
        values[PARAMS][0] += self.centre
        for name, size in self.slope_sizes.items():
            values[name] = values[name] / size
        return values


def typical_weight(weights: Array) -> float:
    """The mean of the rows' weights, with the heaviest tenth cut down if they would swamp it."""
    heaviest = weights.max()
    if np.count_nonzero(weights * UNEVEN < heaviest) * 2 > len(weights):
        heaviest = np.quantile(weights[weights > 0], 0.9, method="lower")
        weights = np.minimum(weights, heaviest)
    return float(weights.sum()) / len(weights)


def _scaled_loss(loss: Loss, scale: float) -> tuple[float, int, Pieces]:
    """How much a typical residual costs, the loss's degree, and its pieces in those units."""
    typical = np.array([[-scale], [0.0], [scale]]).repeat(len(loss.weights), axis=1)
    below, at, above = loss.pointwise(typical) @ loss.weights
    bend = float(below - 2 * at + above)
    unit = bend if 1e-12 * abs(at) < bend < np.inf else scale
    if loss.pieces is None:
        none = np.zeros((len(loss.weights), 0))
        return unit, 2, Pieces(none, none, none, none, np.zeros(len(none)))
    knot, lo, hi, kappa, constant = map(np.ascontiguousarray, loss.pieces)
    degree = 1 if np.isfinite(hi - lo).all() else 2
    # A quantile with no weight keeps a trace of one, so that an infinite side stays defined.
    slope = np.maximum(loss.weights[:, None], 1e-100) * (scale / unit)
    pieces = Pieces(
        knot / scale,
        lo * slope,
        hi * slope,
        kappa / (slope * scale),
        constant * loss.weights / unit,
    )
    return unit, degree, pieces
