"""The null space of a program: the directions that change neither the fit nor the penalty.

A coefficient or a prediction is identified (in least squares, "estimable") if and only if no such
direction changes it. The directions are of three kinds:

- a dependency among the terms, which the effects may absorb;
- a constant that is added to a block and subtracted from its alias;
- a dependency among the blocks, such as a constant that one connected set of workers and firms
  moves from the workers to the firms.

This module finds the coefficients and the predictions that they affect. ``normalise`` chooses one
point along them.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from pqr_cvx.arrays import Array, dense, rows_of
from pqr_cvx.least_squares.absorb import Absorber, BlockValues
from pqr_cvx.least_squares.collinearity import Dependencies, dependencies, is_well_conditioned
from pqr_cvx.model.blocks import PARAMS, Block
from pqr_cvx.model.program import Program
from pqr_cvx.solvers.canonicalize.penalty_structure import (
    PenaltyNullSpace,
    Structure,
    level_directions,
)
from pqr_cvx.tolerances import ROUNDING, SOLVER

# The search of a penalty's null space costs the square of the number of candidate directions. Past
# this many terms, a penalty is trusted to identify every term that it involves. Past this many
# dependencies among the terms that remain, the search is skipped.
MANY_TERMS = 200
# A term's entry in a null vector of unit length counts as nonzero if it is larger than this.
LEAST_ENTRY = 1e-4

# By block: each new row's level (-1 if the sample lacks it), and for a block g[x] the row's x.
NewLevels = Mapping[str, tuple[Array, Array | None]]


class NullSpace:
    """The collinearities among the terms and the free effects that the penalty does not resolve.

    Pass the penalty's ``structure`` if a solve has already computed it.
    """

    def __init__(self, program: Program, structure: Structure | None = None) -> None:
        self.program, self._structure = program, structure

    @property
    def nullity(self) -> int:
        """The number of linearly independent dependencies. In most programs it is zero."""
        return self._all.nullity

    @cached_property
    def per_quantile(self) -> Dependencies:
        """The dependencies along which one quantile's coefficients can move without the others."""
        blocks = free_by_quantile(self.program)
        if not self.nullity or len(blocks) == len(self.program.free):
            return self._all
        return self._after_partialling_out(blocks)

    @cached_property
    def joint(self) -> Dependencies:
        """The dependencies that involve shared effects, so that all quantiles move together."""
        return self._all.besides(self.per_quantile.dependent)

    def unidentified(self, centred: Collection[int] = ()) -> Array:
        """By term: whether its coefficients are arbitrary, once the ``centred`` terms are fixed."""
        if not self.nullity:
            return np.zeros(len(self.program.panel.terms), bool)
        program, vectors = self.program, self._null_vectors(centred)
        arbitrary = np.count_nonzero(vectors, axis=1) > 0
        if program.free and vectors.size:
            # If the effects absorb a term, their aliases are unidentified too. The exception is a
            # term that is zero on every row, such as the dummy of an empty category.
            direction = vectors @ np.random.default_rng(0).uniform(1, 2, (vectors.shape[1], 1))
            terms, used = program.blocks[0], program.panel.weights > 0
            change, size = terms.fitted(direction)[used], terms.fitted(np.abs(direction))[used]
            if np.abs(change).max() > SOLVER * np.abs(size).max():
                arbitrary[[b.alias for b in program.free if b.alias is not None]] = True
        return arbitrary

    def estimable(self, X: Any, levels: NewLevels, centred: Collection[int] = ()) -> Array:
        """By new row: whether the sample identifies its fit.

        With probability one, a row that is orthogonal to a random null vector is orthogonal to them
        all. An unseen level stands for an average level of its block.
        """
        panel, direction = self.program.panel, self._random_direction(centred)
        change = (X @ direction[PARAMS])[:, 0]
        size = (abs(X) @ np.abs(direction[PARAMS]))[:, 0]
        for block in self.program.free:
            (codes, x), values = levels[block.name], direction[block.name][:, 0]
            part = values[codes] * (1 if x is None else x)
            part[codes < 0] = np.average(block.design @ values, weights=panel.weights)
            change += part
            size += np.abs(part)
        return np.abs(change) <= SOLVER + ROUNDING * size

    def _random_direction(self, centred: Collection[int]) -> BlockValues:
        """A random null vector, scaled to change the fit of a non-estimable row by about one."""
        rng, terms = np.random.default_rng(0), self.program.blocks[0]
        absorber, vectors = Absorber(self.program.free), self._null_vectors(centred)
        direction = absorber.null_vector(rng) | {PARAMS: np.zeros((terms.size, 1))}
        if vectors.size:
            sizes = np.abs(terms.fitted(np.abs(vectors))).max(axis=0)
            amounts = rng.uniform(1, 2, len(sizes)) / np.where(sizes > 0, sizes, 1)
            direction[PARAMS] = vectors @ amounts[:, None]
            for name, values in absorber.fit(terms.fitted(direction[PARAMS])).items():
                direction[name] -= values
        return direction

    def _null_vectors(self, centred: Collection[int]) -> Array:
        """The null vectors of the terms, without those that centring a term removes."""
        return np.hstack([self.per_quantile.vectors, self.joint.besides(centred).vectors])

    @cached_property
    def _all(self) -> Dependencies:
        return self._after_partialling_out(self.program.free)

    def _after_partialling_out(self, blocks: Sequence[Block]) -> Dependencies:
        """The dependencies, after partialling out these blocks, in the penalty's null space."""
        program = self.program
        if PARAMS not in program.penalized:
            return dependencies(program.panel, blocks)
        found = dependencies(program.panel, blocks, _movable_terms(program, self._penalty))
        if not found.nullity:
            return found
        at_every_quantile = np.ones((len(program.loss.weights), 1))
        directions = _directions(program, {PARAMS: found.vectors}, at_every_quantile)
        return found.where(self._penalty.contains(directions))

    @cached_property
    def _penalty(self) -> PenaltyNullSpace:
        return (self._structure or Structure.of(self.program)).null_space(constraints=False)


def free_by_quantile(program: Program) -> list[Block]:
    """The unpenalized blocks that vary by quantile. With one quantile, that is all of them."""
    return _by_quantile(program, program.free)


def _by_quantile(program: Program, blocks: Sequence[Block]) -> list[Block]:
    one_quantile = len(program.loss.weights) == 1
    return [block for block in blocks if one_quantile or not block.shared]


def absorbed_despite_penalty(program: Program, centred: Collection[int]) -> Array:
    """The indices of the terms that the effects absorb and the penalty fails to identify.

    For example, year effects can offset any slope on a linear trend, and a penalty on their second
    differences does not change when they do. We list the directions that leave the fit unchanged,
    and find their combinations that lie in the null space of the penalty and the constraints. A
    term is returned if such a combination moves it at any quantile.
    """
    none = np.zeros(0, int)
    if not program.active or is_well_conditioned(program.panel, program.effect_blocks):
        return none
    panel, slices, quantiles = program.panel, program.layout.slices, len(program.loss.weights)
    space = Structure.of(program).null_space()
    blocks = [b for b in program.effect_blocks if not space.excludes(slices[b.name]).all()]
    if not program.penalized & {PARAMS, *(block.name for block in blocks)}:
        return none

    terms, varying = _movable_terms(program, space), _by_quantile(program, blocks)
    found = dependencies(panel, blocks, terms).besides(centred)
    if not 0 < found.nullity <= MANY_TERMS:
        return none
    per_quantile = dependencies(panel, varying, terms).besides(centred)
    joint = found.besides(per_quantile.dependent)

    # The fit is unchanged if the effects offset a term at one quantile, or at all the quantiles
    # together, or if a block's alias offsets a shift in its location.
    directions = [
        _directions(program, _with_offsets(program, varying, per_quantile), np.eye(quantiles)),
        _directions(program, _with_offsets(program, blocks, joint), np.ones((quantiles, 1))),
        *(level_directions(program, block) for block in blocks if block.alias is not None),
    ]
    term_of_direction = np.r_[np.tile(per_quantile.dependent, quantiles), joint.dependent]
    entries = space.intersection(np.hstack(directions))[: len(term_of_direction)]
    return np.unique(term_of_direction[np.linalg.norm(entries, axis=1) > LEAST_ENTRY])


def _movable_terms(program: Program, space: PenaltyNullSpace) -> list[int] | None:
    """The terms that a direction in the penalty's null space may move, or None if all are."""
    panel, at = program.panel, program.layout.slices[PARAMS]
    fixed = space.excludes(at) if len(panel.terms) <= MANY_TERMS else space.involves(at)
    fixed = fixed.reshape(-1, len(panel.terms)).min(axis=0)  # at every quantile
    fixed[0] &= not panel.source.intercept  # the intercept is needed to centre the other columns
    return np.flatnonzero(~fixed).tolist() if fixed.any() else None


def _with_offsets(program: Program, blocks: Sequence[Block], found: Dependencies) -> BlockValues:
    """Each dependency, scaled by its term's standard deviation, and the effects that offset it."""
    panel = program.panel
    if not found.nullity:
        return {PARAMS: found.vectors}
    spreads = dense(rows_of(panel.source.X[:, found.dependent], panel.rows)).std(axis=0)
    vectors = found.vectors / np.where(spreads > 0, spreads, 1)
    fit = program.blocks[0].fitted(vectors)
    if panel.source.intercept and any(block.alias == 0 for block in blocks):
        # The intercept offsets the mean, which for a term such as the year dwarfs the variation.
        means = fit.mean(axis=0)
        fit, vectors[0] = fit - means, vectors[0] - means
    return {PARAMS: vectors} | Absorber(blocks).fit(-fit)


def _directions(program: Program, changes: Mapping[str, Array], patterns: Array) -> Array:
    """Changes in some blocks as directions in the vector of all the unknowns.

    Each column of ``changes`` moves the levels, and each column of ``patterns`` says at which
    quantiles. The result has a column for each pair of them: their Kronecker product.
    """
    layout = program.layout
    directions = np.zeros((layout.size, patterns.shape[1] * changes[PARAMS].shape[1]))
    for name, change in changes.items():
        is_shared = len(layout.shapes[name]) == 1
        directions[layout.slices[name]] = np.kron(patterns[:1] if is_shared else patterns, change)
    return directions
