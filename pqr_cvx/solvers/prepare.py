"""From a program to its canonical form, and from an answer back to the user's units.

``scaling`` scales the data. ``canonicalize/`` compiles the penalty and the constraints, at λ = 1.
This module adds what changes between the fits of a path or a bootstrap: each λ, and the weights.
"""

from dataclasses import dataclass, replace
from functools import cached_property

from pqr_cvx.arrays import Array
from pqr_cvx.model.program import Declaration, Program
from pqr_cvx.solvers import preconditioning
from pqr_cvx.solvers.canonicalize import cache
from pqr_cvx.solvers.canonicalize.compiler import Compiled, compile_program
from pqr_cvx.solvers.canonicalize.separability import penalty_weights
from pqr_cvx.solvers.problem import Problem
from pqr_cvx.solvers.scaling import Scaled, is_scaled_alike, scale, typical_weight


@dataclass(frozen=True, eq=False)
class Prepared:
    """The scaled data and compiled form, shared by programs that differ only in λs and weights."""

    scaled: Scaled
    compiled: Compiled
    declaration: Declaration

    @cached_property
    def is_linear_in_lam(self) -> bool:
        """False if a penalty's own expression reads λ, as a Huber threshold tied to λ would."""
        program = self.declaration.program
        with cache.LOCK:
            doubled = replace(program, penalty=program.penalty and 2 * program.penalty).declare()
        one, other = (
            [term.expression for term in d.penalties] for d in (self.declaration, doubled)
        )
        return cache.fingerprint(one) == cache.fingerprint(other)

    def serves(self, program: Program) -> bool:
        """Whether another program on the same scaled data can reuse this compiled form."""
        if not self.declaration.serves(program):
            return False
        pairs = zip(program.active, self.declaration.program.active, strict=True)
        return all(one.lam == other.lam for one, other in pairs) or self.is_linear_in_lam

    def problem(self, program: Program) -> tuple[Problem, float]:
        """The canonical form at this program's λs and weights, and the unit of its objective.

        The canonical objective times that unit is the objective in the user's units.
        """
        scaled, weight = self.scaled, float(typical_weight(program.panel.weights))
        unit = scaled.loss_unit * weight
        lams = [part.lam / unit for part in program.active]
        if program.loss.pieces is None:  # such a loss is compiled as one more term
            lams.append(1 / unit)
        terms = self.compiled.weighted(lams, penalty_weights(program), scaled.scale)
        weights = program.panel.weights / weight
        problem = Problem(scaled.y, weights, scaled.pieces, scaled.columns, terms, scaled.cache)
        return preconditioning.precondition(problem, scaled.weak_directions), unit

    def unscale(self, program: Program, z: Array) -> tuple[dict[str, Array], list[Array]]:
        """The blocks, and the declaration's own variables, in the user's units."""
        scaled, sizes = self.scaled, self.compiled.sizes
        if scaled.weak_directions:
            z = preconditioning.change_of_variables(scaled.weak_directions, len(sizes)) @ z
        return scaled.values(program, z), self.compiled.own_values(z, scaled.scale)


def prepare(program: Program, like: Prepared | None = None) -> Prepared:
    """Scale and compile the program, reusing whichever of those steps it shares with ``like``."""
    if like is None or not is_scaled_alike(program, like.declaration.program):
        scaled = scale(program)
    elif like.serves(program):
        return like
    else:
        scaled = like.scaled
    return Prepared(scaled, *compile_program(program, scaled))
