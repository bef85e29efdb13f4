"""The first stage of a solve: put the data in units where typical values are near one.

A solver's tolerances are partly absolute, so it can call a wrong answer optimal if y is near 1e-8
or 1e8. The scales are medians, so that one miscoded value cannot set them.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy import sparse

from pqr_cvx import tolerances
from pqr_cvx.arrays import Array, Indicators, largest_by_column, median, typical_size
from pqr_cvx.data import scaling
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import DataError
from pqr_cvx.least_squares.orthogonalise import Orthogonalised, has_slopes, orthogonalise_for_solver
from pqr_cvx.model.blocks import PARAMS
from pqr_cvx.model.losses import Loss
from pqr_cvx.model.piecewise import Pieces
from pqr_cvx.model.program import Program
from pqr_cvx.solvers.preconditioning import WEAK, WeakDirection, weak_directions
from pqr_cvx.solvers.problem import Columns

OUTLYING = 1e3  # a regressor's value is an outlier beyond this many typical deviations
SAMPLE = 1000  # rows that are enough to estimate a typical deviation
SKEWED = 100.0  # the ratio of the largest row weight to the median, beyond which the mean misleads
# A quantile's coefficients lose one digit for each factor of ten by which its weight is lighter.
LIGHTEST = 1e-4  # the least quantile weight, relative to the largest


@dataclass(frozen=True, eq=False)
class Scaled:
    """A program's data in the solvers' units. It depends on neither the row weights nor the λs.

    Solvers see (y - centre) / scale, every unknown / scale, and the loss / ``loss_unit``.
    """

    y: Array
    largest: float  # the largest absolute value in that y
    centre: float
    scale: float
    loss_unit: float
    degree: int  # 1 if the loss has linear tails, and otherwise 2
    pieces: Pieces  # empty if the loss has none, and is canonicalized with the penalty instead
    columns: tuple[Columns, ...]
    basis: Any  # the user's coefficients are basis @ b, plus the centre in the intercepts
    slope_sizes: dict[str, float]  # for a block g[x], the typical x, by which its design is divided
    orthogonalised: Orthogonalised  # the basis of the blocks, where some have slopes
    weak_directions: list[WeakDirection]
    cache: dict[Any, Any] = field(default_factory=dict)  # what solvers work out from the columns

    def values(self, program: Program, z: Array) -> dict[str, Array]:
        """Each block in the user's units. A batch lies along a last axis."""
        values = program.layout.unpack(z[: program.layout.size] * self.scale)
        params = values[PARAMS]
        values[PARAMS] = (self.basis @ params.reshape(len(params), -1)).reshape(params.shape)
        values[PARAMS][:1] += self.centre
        for name, size in self.slope_sizes.items():
            values[name] = values[name] / size
        return self.orthogonalised.restore(values)


def scale(program: Program) -> Scaled:
    """The program's scaled data. The fits along a path, and reweighted draws, share one object."""
    panel, key = program.panel.original, _key(program)
    cached_key, scaled = panel.cache.get("scaled", (None, None))
    if cached_key != key:
        scaled = _scale(program if panel is program.panel else program.on(panel))
        panel.cache["scaled"] = key, scaled
    return scaled


def is_scaled_alike(program: Program, other: Program) -> bool:
    """Whether two programs have the same scaled data."""
    return program.panel.original is other.panel.original and _key(program) == _key(other)


def _key(program: Program) -> tuple[Any, ...]:
    """All that scaling depends on, besides the panel."""
    # How blocks of slopes are orthogonalised depends on which blocks are penalized.
    penalized = program.penalized if any(map(has_slopes, program.effect_blocks)) else None
    return program.loss, program.layout.shapes, penalized


def _scale(program: Program) -> Scaled:
    panel, slices = program.panel, program.layout.slices
    centre = median(panel.y) if panel.source.intercept else 0.0
    y = panel.y - centre
    y_scale = typical_size(y)
    y /= y_scale
    loss_unit, degree, pieces = _scaled_loss(program.loss, y_scale)

    design, basis = _scaled_design(panel)
    columns, slope_sizes = [Columns(design, False, slices[PARAMS].start)], {}
    orthogonalised = orthogonalise_for_solver(program)
    for block in program.effect_blocks:
        matrix: Indicators = orthogonalised.designs.get(block.name, block.design)
        if matrix.values is not None:
            size = typical_size(matrix.values)
            if block.name in program.penalized:  # a coarser unit would magnify the penalty's error
                size = min(size / WEAK, typical_size(block.design.entries))
            matrix, slope_sizes[block.name] = replace(matrix, values=matrix.values / size), size
        columns.append(Columns(matrix, block.shared, slices[block.name].start))
    return Scaled(
        y=y,
        largest=max(y.max(), -y.min()),
        centre=centre,
        scale=y_scale,
        loss_unit=loss_unit,
        degree=degree,
        pieces=pieces,
        columns=tuple(columns),
        basis=basis,
        slope_sizes=slope_sizes,
        orthogonalised=orthogonalised,
        weak_directions=weak_directions(program, columns),
    )


def typical_weight(weights: Array) -> Any:
    """Each column's mean, winsorised at the 90th percentile if a few rows would dominate it."""
    is_skewed = (weights < weights.max(axis=0) / SKEWED).sum(axis=0) > len(weights) / 2
    if np.count_nonzero(is_skewed):
        cap = np.nanquantile(np.where(weights > 0, weights, np.nan), 0.9, axis=0, method="lower")
        weights = np.minimum(weights, np.where(is_skewed, cap, np.inf))
    return weights.sum(axis=0) / len(weights)


def _scaled_loss(loss: Loss, y_scale: float) -> tuple[float, int, Pieces]:
    """The cost of a typical residual, the loss's degree, and its pieces in units of that cost."""
    if loss.weights.min() < LIGHTEST * loss.weights.max() * (1 - tolerances.ROUNDING):
        raise DataError(
            f"quantile_weights must lie within a factor of {1 / LIGHTEST:,.0f} of each other, or "
            "the lightest quantile cannot be solved accurately. Raise its weight, or leave it out."
        )
    # The second difference ignores any constant or linear term in the loss.
    typical = np.array([[-y_scale], [0.0], [y_scale]]).repeat(len(loss.weights), axis=1)
    below, at_zero, above = loss.pointwise(typical) @ loss.weights
    difference = float(below - 2 * at_zero + above)
    unit = difference if tolerances.ROUNDING * abs(at_zero) < difference < np.inf else y_scale
    if loss.pieces is None:
        none = np.zeros((len(loss.weights), 0))
        return unit, 2, Pieces(none, none, none, none, np.zeros(len(none)))
    knot, lo, hi, kappa, constant = map(np.ascontiguousarray, loss.pieces)
    degree = 1 if np.isfinite(hi - lo).all() else 2
    slope = loss.weights[:, None] * (y_scale / unit)
    pieces = Pieces(
        knot / y_scale,
        lo * slope,
        hi * slope,
        kappa / (slope * y_scale),
        constant * loss.weights / unit,
    )
    return unit, degree, pieces


def _scaled_design(panel: Panel) -> tuple[Any, Any]:
    """A design Z = X T in which the ordinary rows are of size one, and its T.

    That is the panel's standardised design, unless a regressor has outliers. Standardising a
    column with one value of 1e9 would leave its other rows equal up to their ninth digit.
    """
    source = panel.source
    if "robust design" not in source.cache:
        has_outliers = _has_outliers(source.X, source.intercept)
        robust = _robust_design(source.X, source.intercept) if has_outliers else None
        source.cache["robust design"] = robust
    if source.cache["robust design"] is None:
        return panel.design, source.basis
    Z, T = source.cache["robust design"]
    return (np.asfortranarray(Z[panel.rows]) if isinstance(Z, np.ndarray) else Z[panel.rows]), T


def _has_outliers(X: Any, intercept: bool) -> bool:
    """Whether some column's largest deviation is ``OUTLYING`` times most of its nonzero ones."""
    if sparse.issparse(X):
        return bool((largest_by_column(X) > OUTLYING * _typical_entries(X)).any())
    sample = np.sort(X[:: len(X) // SAMPLE + 1], axis=0)
    centre = sample[len(sample) // 2] * _is_centred(sample) if intercept else 0.0
    largest = np.maximum(X.max(axis=0) - centre, centre - X.min(axis=0))
    deviations = np.abs(sample - centre)
    is_small = deviations * OUTLYING < largest
    return bool(((is_small & (deviations > 0)).sum(axis=0) > (~is_small).sum(axis=0)).any())


def _is_centred(X: Array) -> Array:
    """By column: whether to subtract its median. A column with many zeros is not centred.

    A B-spline can be zero on half of the rows. Its median and its deviations from that are then
    nearly zero, and its ordinary values would pass for outliers.
    """
    return (X == 0).sum(axis=0) <= len(X) / 4


def _robust_design(X: Any, intercept: bool) -> tuple[Any, Any]:
    """Z = X T and T, from medians and median absolute deviations."""
    if sparse.issparse(X):
        T = sparse.diags_array(1 / _typical_entries(X), format="csr")
        return X @ T, T
    centre = np.zeros(X.shape[1])
    if intercept:
        centre[1:] = [median(column) for column in X.T[1:]] * _is_centred(X)[1:]
    size = np.array([typical_size(column) for column in (X - centre).T])
    Z, T = (X - centre) / size, np.diag(1 / size)
    T[0] -= centre / size

    # Orthogonalise nearly collinear columns. For this, outlying rows shrink to an ordinary size.
    ordinary = Z / np.maximum(np.abs(Z).max(axis=1, keepdims=True) / 10, 1)
    if len(Z) >= Z.shape[1] and not scaling.well_conditioned(ordinary):
        R = np.linalg.qr(ordinary, mode="r") / np.sqrt(len(Z))
        if np.abs(np.diag(R)).min() > tolerances.SINGULAR:
            inverse = np.linalg.inv(R * np.sign(np.diag(R))[:, None])
            Z, T = Z @ inverse, T @ inverse

    # A row that is huge in two columns hides their difference. Rotate them to the outliers'
    # principal axes, so that the difference has a column of its own.
    is_huge = np.abs(Z) > OUTLYING
    rows = is_huge.sum(axis=1) > 1
    if rows.any():
        columns = is_huge[rows].any(axis=0)
        R = np.linalg.qr(Z[is_huge.any(axis=1)][:, columns], mode="r")
        axes = np.linalg.svd(R)[2].T
        Z[:, columns], T[:, columns] = Z[:, columns] @ axes, T[:, columns] @ axes
    return Z, T


def _typical_entries(X: Any) -> Array:
    """The median size of each sparse column's nonzero entries."""
    by_column = X.tocsc()
    return np.array([typical_size(v) for v in np.split(by_column.data, by_column.indptr[1:-1])])
