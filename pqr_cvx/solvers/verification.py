"""The last check of a solve: the user's own expressions, evaluated at the answer.

The certificate shows that an answer is optimal for the canonical form. This shows that the
canonical form and the declared problem agree there, in their objectives and their constraints.
"""

from collections.abc import Iterator

import numpy as np

from pqr_cvx import tolerances
from pqr_cvx.arrays import Array, typical_size
from pqr_cvx.errors import SolverError
from pqr_cvx.model.blocks import PARAMS
from pqr_cvx.model.program import Evaluation, Program
from pqr_cvx.solvers.certificate import Certificate
from pqr_cvx.solvers.prepare import Prepared
from pqr_cvx.solvers.problem import Answer

# This check's tolerance is this multiple of the certificate's, since the two use different units.
MARGIN = 5.0
# An unknown at a kink of a penalty with a huge λ may be in error by this multiple of the tolerance.
KINK_ERROR = 4e-5


def first_verified(
    program: Program, prepared: Prepared, answers: Iterator[tuple[Answer, Certificate]], unit: float
) -> tuple[Answer, Certificate, dict[str, Array], list[Array]]:
    """The first of these certified answers to be ``verified``, with its values.

    ``answers`` raises a ``SolverError`` when it runs out. If an answer failed verification before
    then, that error is raised instead, since it is the more informative.
    """
    mismatch = None
    while True:
        try:
            answer, certificate = next(answers)
        except SolverError as no_more:
            raise mismatch or no_more from None
        try:
            return answer, certificate, *verified(program, prepared, answer.z, certificate, unit)
        except SolverError as error:
            mismatch = error


def verified(
    program: Program, prepared: Prepared, z: Array, certificate: Certificate, unit: float
) -> tuple[dict[str, Array], list[Array]]:
    """The blocks and own variables at z, if the declared problem agrees with the certificate.

    ``unit`` takes the certificate's objective to the user's units.
    """
    values, own = prepared.unscale(program, z)
    declared = program.evaluate_at(prepared.declaration, values, own)
    tolerance = MARGIN * certificate.tolerance
    if not declared.violation <= tolerance:
        raise SolverError(
            f"The solver's answer violates a declared constraint, by {declared.violation:.1e} of "
            "its size. Try another solver."
        )

    # The penalty is NaN if its expression cannot take bootstrap weights. Then compare the loss.
    if np.isfinite(declared.penalty):
        expected, found = declared.objective, certificate.objective * unit
    elif program.loss.pieces is not None:
        expected, found = declared.loss, certificate.loss * unit
    else:  # the loss is canonicalized with that penalty, so neither has a value of its own
        return values, own
    allowed = tolerance * certificate.size * unit + tolerances.ROUNDING * abs(found)
    excess = abs(expected - found) - allowed
    if excess > 0:
        # Allow for numerical error. The allowance for the loss is capped at the loss's own
        # discrepancy, so that it cannot hide a discrepancy in the penalty.
        loss_error = _loss_sensitivity(program, prepared, z, tolerance, declared)
        if program.loss.pieces is not None:
            loss_error = min(loss_error, abs(declared.loss - certificate.loss * unit))
        penalty_error = _penalty_sensitivity(program, prepared, z, tolerance, declared)
        excess -= np.nansum([loss_error, penalty_error])
    if not excess <= 0:
        raise SolverError(
            f"The solver's objective is {found:.8g}, but the declared problem's differs by "
            f"{expected - found:.1e} at the same answer. Look for a λ of extreme size, and check "
            "that the loss and the penalty give the same expression each time that they are called."
        )
    return values, own


def _loss_sensitivity(
    program: Program, prepared: Prepared, z: Array, tolerance: float, declared: Evaluation
) -> float:
    """How much the declared loss changes if the answer moves by its own numerical error.

    That is large if large terms cancel in the residuals, as with y + 1e12.
    """
    rng = np.random.default_rng(0)
    values, own = prepared.unscale(program, z + tolerance * rng.choice([-1, 1], len(z)))
    rounded = {
        name: value * (1 + tolerances.ROUNDING * rng.choice([-1, 1], value.shape))
        for name, value in values.items()
    }
    return abs(program.evaluate_at(prepared.declaration, rounded, own).loss - declared.loss)


def _penalty_sensitivity(
    program: Program, prepared: Prepared, z: Array, tolerance: float, declared: Evaluation
) -> float:
    """How much the declared penalty changes if the unknowns move in their last digits.

    That is large under a huge λ. The move is in the user's units, since a change of variables can
    turn a small error in z into a large one in the penalty, and that error must not be excused.
    """
    rng, scaled = np.random.default_rng(0), prepared.scaled

    def moved(value: Array, typical: Array | float) -> Array:
        error = KINK_ERROR * tolerance * typical + tolerances.MACHINE * np.abs(value)
        return value + error * rng.uniform(-1, 1, value.shape)

    # An unknown's typical size is that at which it moves the fit by the scale of y.
    typical = {b.name: scaled.scale / typical_size(b.design.entries) for b in program.effect_blocks}
    typical[PARAMS] = scaled.scale * abs(scaled.basis) @ np.ones((len(program.panel.terms), 1))
    typical_own = prepared.compiled.own_values(np.ones(len(z)), scaled.scale)

    values, own = prepared.unscale(program, z)
    values = {name: moved(value, typical[name]) for name, value in values.items()}
    own = list(map(moved, own, typical_own))
    return abs(program.evaluate_at(prepared.declaration, values, own).penalty - declared.penalty)
