"""Terms that penalized effects absorb at no cost, as second differences let a trend go free."""

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.identification.normalise import MANY_TERMS
from pqr_cvx.least_squares import collinearity
from pqr_cvx.least_squares.absorb import Absorber
from pqr_cvx.model.blocks import PARAMS, Block
from pqr_cvx.model.program import Program
from pqr_cvx.solvers import costless


def unheld_terms(program: Program) -> Array:
    """The terms whose coefficients can trade places with effects, under the penalty too.

    A penalty or a constraint that bears on a term's coefficient is trusted to hold it.
    """
    panel, blocks, none = program.panel, program.effect_blocks, np.zeros(0, int)
    held = [block for block in blocks if block.name in program.penalized]
    if _holds_every_level(program) or (program.on_slopes and len(panel.terms) > MANY_TERMS):
        return none
    resting = collinearity.relations(panel, blocks).besides(
        collinearity.relations(panel, program.free).dependent
    )
    if not 0 < len(resting.dependent) <= MANY_TERMS:
        return none
    if program.on_slopes or program.constraints:
        borne = [j for j in np.flatnonzero(resting.involved).tolist() if _is_borne_on(program, j)]
        resting = resting.where(np.count_nonzero(resting.null[borne], axis=0) == 0)
        if not len(resting.dependent):
            return none

    # A move for each block's level, which its anchor takes up, and then one for each term.
    levels = [_placed(program, b, np.ones((b.size, 1))) for b in held if b.anchor is not None]
    taken_up = Absorber(blocks).fit(program.blocks[0].fitted(resting.null))
    moves = np.hstack([*levels, sum(_placed(program, b, taken_up[b.name]) for b in held)])
    orthonormal, triangle = np.linalg.qr(moves)

    free = np.linalg.solve(triangle, costless(program, orthonormal))
    parts = np.abs(free * np.diag(triangle)[:, None])[len(levels) :]
    return resting.dependent[(parts > 1e-4).any(axis=1)]


def _holds_every_level(program: Program) -> bool:
    """Whether each penalty on effects is a plain norm with no weight of zero."""
    return all(
        plain.is_plain_norm and (shares is None or shares.all())
        for plain, shares in program.factored
        if program.block(plain.on).name != PARAMS
    )


def _is_borne_on(program: Program, term: int) -> bool:
    move = _placed(program, program.blocks[0], np.eye(len(program.panel.terms))[:, [term]])
    return not costless(program, move / np.linalg.norm(move)).size


def _placed(program: Program, block: Block, moves: Array) -> Array:
    """A block's moves, the same at every quantile, among all of the program's unknowns."""
    columns = 1 if block.shared else len(program.loss.weights)
    placed = np.zeros((program.layout.size, moves.shape[1]))
    placed[program.layout.slices[block.name]] = np.tile(moves, (columns, 1))
    return placed
