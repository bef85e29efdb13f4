"""The last check of a solve: the user's own expressions, evaluated at the answer.

The certificate shows that an answer is optimal for the canonical form. This shows that the
canonical form and the declared problem agree there, in their objectives and their constraints.
"""

import numpy as np

from pqr_cvx import tolerances
from pqr_cvx.arrays import Array
from pqr_cvx.errors import SolverError
from pqr_cvx.model.program import Evaluation, Program
from pqr_cvx.solvers.certificate import Certificate
from pqr_cvx.solvers.prepare import Prepared

MARGIN = 10.0  # on the certificate's tolerance, since the two checks measure in different units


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

    # Some penalties take a draw's weights only in canonical form. Then we compare the loss alone.
    if np.isfinite(declared.penalty):
        expected, found = declared.objective, certificate.objective * unit
    elif program.loss.pieces is not None:
        expected, found = declared.loss, certificate.loss * unit
    else:  # the loss is canonicalized with that penalty, so neither has a value of its own
        return values, own
    allowed = tolerance * certificate.size * unit + tolerances.ROUNDING * abs(found)
    excess = abs(expected - found) - allowed
    if not (excess <= 0 or excess <= _sensitivity(program, prepared, z, tolerance, declared)):
        raise SolverError(
            f"The solver's objective is {found:.8g}, but the declared problem's is {expected:.8g} "
            "at the same answer. Check that the loss and the penalty give the same expression each "
            "time that they are called."
        )
    return values, own


def _sensitivity(
    program: Program, prepared: Prepared, z: Array, tolerance: float, declared: Evaluation
) -> float:
    """How much the declared objective changes if the answer moves by its own numerical error.

    That is large under a huge λ, or if large terms cancel in the residuals, as with y + 1e12.
    """
    rng = np.random.default_rng(0)
    values, own = prepared.unscale(program, z + tolerance * rng.choice([-1, 1], len(z)))
    rounded = {
        name: value * (1 + tolerances.ROUNDING * rng.choice([-1, 1], value.shape))
        for name, value in values.items()
    }
    moved = program.evaluate_at(prepared.declaration, rounded, own)
    return float(np.nansum(np.abs([moved.loss - declared.loss, moved.penalty - declared.penalty])))
