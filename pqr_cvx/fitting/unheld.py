"""Terms that penalized effects absorb at no cost, as second differences let a trend go free."""

from dataclasses import replace
from functools import partial

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.model import rank
from pqr_cvx.model.absorbing import Absorber
from pqr_cvx.model.blocks import PARAMS, Block
from pqr_cvx.model.identification import MANY_TERMS
from pqr_cvx.model.penalties import L1, L2, Custom, Sum
from pqr_cvx.model.program import Program
from pqr_cvx.solvers import costless


def unheld_terms(program: Program) -> Array:
    """The terms whose coefficients can trade places with effects, under the penalty too.

    A penalty on the slopes, or a constraint, is trusted to hold them.
    """
    none = np.zeros(0, int)
    if PARAMS in program.penalized or program.constraints:
        return none
    program = _with_zero_weights_stated(program)
    if all(type(part) in (L1, L2) for part in program.active):  # a subclass may not be a norm
        return none
    panel, blocks = program.panel, program.effect_blocks
    resting = rank.relations(panel, blocks).besides(rank.relations(panel, program.free).dependent)
    if not 0 < len(resting.dependent) <= MANY_TERMS:
        return none

    # A move for each block's level, which its anchor takes up, and then one for each term.
    held = [block for block in blocks if block.name in program.penalized]
    levels = [_placed(program, b, np.ones((b.size, 1))) for b in held if b.anchor is not None]
    taken_up = Absorber(blocks).fit(program.blocks[0].fitted(resting.null))
    moves = np.hstack([*levels, sum(_placed(program, b, taken_up[b.name]) for b in held)])
    orthonormal, triangle = np.linalg.qr(moves)

    free = np.linalg.solve(triangle, costless(program, orthonormal))
    parts = np.abs(free * np.diag(triangle)[:, None])[len(levels) :]
    return resting.dependent[(parts > 1e-4).any(axis=1)]


def _with_zero_weights_stated(program: Program) -> Program:
    """The program with any weights of zero inside their terms' expressions, where they are seen."""
    parts = list(program.active)
    for k, part in enumerate(parts):
        if isinstance(part, L1 | L2) and part.weights is not None:
            levels = program.block(part.on).levels
            if not part.v(levels).all():
                parts[k] = Custom(partial(part.expression, panel=levels), part.lam, on=part.on)
    return program if parts == program.active else replace(program, penalty=Sum(terms=tuple(parts)))


def _placed(program: Program, block: Block, moves: Array) -> Array:
    """A block's moves, the same at every quantile, among all of the program's unknowns."""
    columns = 1 if block.shared else len(program.loss.weights)
    placed = np.zeros((program.layout.size, moves.shape[1]))
    placed[program.layout.slices[block.name]] = np.tile(moves, (columns, 1))
    return placed
