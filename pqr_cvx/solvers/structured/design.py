"""The loss's columns, sorted by how they are best held: dense, by individual, or in layers."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from pqr_cvx.arrays import Array, Indicators
from pqr_cvx.solvers.problem import Columns, Problem
from pqr_cvx.solvers.structured import dense, matrix

NARROW = 40  # up to this many columns, dense products are the quicker whatever the zeros
MOSTLY_ZERO = 0.1  # the share of nonzeros below which a column is held sparse
STRETCH = 512  # observations in each stretch that stands for a long design


@dataclass(frozen=True, eq=False)
class SplitDesign:
    """The arrays are those of ``Matrix``, with every group on the same observations."""

    X: Array
    dense: Array
    starts: Array  # by run, and then the end
    effects: Array
    codes: Array
    values: Array
    offsets: Array
    entity: Columns | None  # the block of the effects

    def take(self, observations: Array) -> "SplitDesign":
        """The design of some observations, which are in order. Runs left empty are dropped."""
        starts = observations.searchsorted(self.starts)
        (runs,) = (starts[1:] > starts[:-1]).nonzero()
        return replace(
            self,
            X=self.X.take(observations, axis=1),
            starts=np.concatenate([starts[runs], starts[-1:]]),
            effects=self.effects.take(runs, axis=1),
            codes=self.codes.take(observations, axis=1),
            values=self.values.take(observations, axis=1),
        )

    @cached_property
    def root_leverage(self) -> Array:
        """By observation, roughly. The ridge gives a huge one to a row that a sample misses."""
        p, N = self.X.shape
        spans = np.array([[0, N, 0]])
        if N > 200 * STRETCH and p < 30:  # stretches from all over stand for a long design
            firsts = np.arange(0, N, N // 100)
            spans = np.column_stack([firsts, np.minimum(firsts + STRETCH, N), firsts])
        grams = np.zeros((len(spans), p, p))
        dense.gram(self.X, spans, np.ones(N), grams)
        gram = grams.sum(axis=0) * (N / (spans[:, 1] - spans[:, 0]).sum())
        root = np.linalg.inv(np.linalg.cholesky(gram + np.diag(1e-9 * gram.diagonal() + 1e-6)))
        leverage = np.zeros(N)
        matrix.add_squares(self.X, root, np.empty(256), leverage)
        for codes, values in zip(self.codes, self.values, strict=True):
            leverage += values**2 / (np.bincount(codes, values**2)[codes] + 1e-10)
        return np.sqrt(leverage, out=leverage)


def of(problem: Problem) -> SplitDesign:
    if "design" not in problem.memo:
        problem.memo["design"] = _split(problem, _individuals(problem))
    return problem.memo["design"]


def _individuals(problem: Problem) -> Columns | None:
    """The block whose levels each hold one run of observations, if there is one."""
    if len(problem.columns) == 1:
        return None
    block = problem.columns[1]
    codes = block.matrix.codes
    return block if block.matrix.values is None and (codes[1:] >= codes[:-1]).all() else None


def _split(problem: Problem, entity: Columns | None) -> SplitDesign:
    N, (K, pieces) = len(problem.y), problem.pieces.lo.shape
    quantile = np.arange(K * pieces)[:, None] // pieces

    def offset(block: Columns) -> Array:
        return quantile * (0 if block.shared else block.matrix.shape[1]) + block.start

    X, columns, layers = _by_density(problem.columns[0].matrix)
    owners = [problem.columns[0]] * len(layers)
    for block in problem.columns[1 + (entity is not None) :]:
        layers.append(block.matrix)
        owners.append(block)
    codes, values = np.empty((len(layers), N), np.int64), np.empty((len(layers), N))
    offsets = np.empty((len(quantile), len(layers)), np.int64)
    for at, (layer, owner) in enumerate(zip(layers, owners, strict=True)):
        codes[at], values[at] = layer.codes, 1.0 if layer.values is None else layer.values
        offsets[:, at] = offset(owner)[:, 0]
    if entity is None:
        starts, effects = np.array([N]), np.empty((len(quantile), 0), np.int64)
    else:
        levels = np.arange(entity.matrix.size + 1)
        starts, effects = entity.matrix.codes.searchsorted(levels), offset(entity) + levels[:-1]
    unknowns = offset(problem.columns[0]) + columns
    return SplitDesign(X, unknowns, starts, effects, codes, values, offsets, entity)


def _by_density(columns: Any) -> tuple[Array, Array, list[Indicators]]:
    """The dense columns, transposed; which they are; and the others as layers."""
    N, width = columns.shape
    if sparse.issparse(columns):
        full = np.bincount(columns.indices, minlength=width) > MOSTLY_ZERO * N
        X = columns[:, np.flatnonzero(full)].toarray(order="F").T
    else:
        full = np.ones(width, bool)
        if width > NARROW:
            full = np.count_nonzero(columns, axis=0) > MOSTLY_ZERO * N
        X = columns.T if full.all() else columns.T[full]
    if X.dtype != float or not (X.flags.c_contiguous and X.flags.writeable):
        X = np.array(X, float, order="C")
    if len(X) == width:
        return X, np.arange(width), []
    thin = np.flatnonzero(~full)
    rest = sparse.csr_array(columns[:, thin])
    lengths = np.diff(rest.indptr)
    layers = []
    for depth in range(lengths.max()):
        codes, values, deep = np.full(N, thin[0]), np.zeros(N), np.flatnonzero(lengths > depth)
        at = rest.indptr[deep] + depth
        codes[deep], values[deep] = thin[rest.indices[at]], rest.data[at]
        layers.append(Indicators(codes, width, values))
    return X, np.flatnonzero(full), layers
