"""The second stage of a solve: from a scaled program to its canonical form, and back.

``canonicalize/`` compiles the penalty and the constraints, at λ = 1. This module puts in what
changes between the fits of a path or a bootstrap: each λ, and the weights.
"""

from typing import Any, NamedTuple

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.errors import PenaltyError
from pqr_cvx.model.penalties import Penalty
from pqr_cvx.model.program import Declaration, Program
from pqr_cvx.solvers import preconditioning
from pqr_cvx.solvers.canonicalize.compiler import compile_program
from pqr_cvx.solvers.canonicalize.null_space import free_shifts, unnoticed
from pqr_cvx.solvers.canonicalize.separability import Reach, Shares
from pqr_cvx.solvers.canonicalize.weighting import Compiled
from pqr_cvx.solvers.problem import Problem
from pqr_cvx.solvers.scaling import Scaled, scale, typical_weight


class Prepared(NamedTuple):
    """The work that a program shares with any that differs only in its λs and weights."""

    scaled: Scaled
    compiled: Compiled
    declaration: Declaration

    def problem(self, program: Program) -> tuple[Problem, float]:
        """The canonical form at this program's λs and weights, and the unit of its objective."""
        scaled, weight = self.scaled, typical_weight(program.panel.weights)
        unit = scaled.loss_unit * weight
        lams = [part.lam / unit for part in program.active]
        if program.loss.pieces is None:  # such a loss is compiled as one more term
            lams.append(1 / unit)
        terms = self.compiled.weighted(lams, _shares(program), scaled.scale)
        weights = program.panel.weights / weight
        problem = Problem(scaled.y, weights, scaled.pieces, scaled.columns, terms, scaled.memo)
        return preconditioning.precondition(problem, scaled.weak_directions), unit

    def unscale(self, program: Program, z: Array) -> tuple[dict[str, Array], list[Array]]:
        """The blocks, and the declaration's own variables, in the user's units."""
        scaled, sizes = self.scaled, self.compiled.sizes
        if scaled.weak_directions:
            z = preconditioning.change_of_variables(scaled.weak_directions, len(sizes)) @ z
        return scaled.values(program, z), self.compiled.own_values(z, scaled.scale)


def prepare(program: Program, scaled: Scaled) -> Prepared:
    """The program with its penalty and constraints compiled."""
    return Prepared(scaled, *compile_program(program, scaled))


def reach(program: Program, block: str) -> Reach:
    """How the penalty and the constraints tie this block's levels together."""
    found = program.block(block)
    summands = prepare(program, scale(program)).compiled.summands
    return summands.reach(program.layout.slices[found.name], found.size)


def costless(program: Program, moves: Array) -> Array:
    """Which combinations of these orthonormal moves, laid out as its blocks, a penalty ignores."""
    return unnoticed(
        prepare(program, scale(program)).compiled.without_weightless(_shares(program)), moves
    )


def _shares(program: Program) -> list[Shares | None]:
    pairs = zip(program.active, program.factored, strict=True)
    return [_placed(program, part, values) for part, (_, values) in pairs]


def _placed(program: Program, part: Penalty, shares: Array | None) -> Shares | None:
    """Where a term's block lies in z, and a share for each of its entries."""
    if shares is None:
        return None
    block = program.block(part.on)
    shape = program.layout.shapes[block.name]
    if shares.shape not in (shape, shape[:1]) or not 0 <= shares.min() <= shares.max() < np.inf:
        raise PenaltyError(
            f"{part!r} needs a finite weight, zero or more, for each of the {shape[0]} levels that "
            "it is on."
        )
    if shares.shape != shape:
        shares = np.broadcast_to(shares[:, None], shape)
    return Shares(program.layout.slices[block.name], shares, block.shares)


def level_free(
    program: Program, prepared: Prepared
) -> tuple[dict[str, dict[str, Array]], set[str]]:
    even, K = all(shares is None for _, shares in program.factored), len(program.loss.weights)
    free, shared = {}, set()
    for block in program.effect_blocks:
        shifts = free_shifts(program, prepared.compiled, block, even)
        if shifts is None:
            continue
        if not block.shared and shifts.shape[1] < K:
            shared.add(block.name)
            shifts = np.tile(shifts / K, K)
        free[block.name] = _named(prepared, shifts[:, 0] if block.shared else shifts)
    return free, shared


def _named(prepared: Prepared, x: Array) -> dict[str, Any]:
    """The named variables' entries, from a vector or from the rows of a matrix."""
    return {
        name: x[at].reshape(shape + x.shape[1:], order="F")
        for name, (at, shape) in zip(prepared.declaration.names, prepared.compiled.own, strict=True)
        if name
    }
