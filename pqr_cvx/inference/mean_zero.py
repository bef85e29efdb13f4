"""A test that needs no estimate of a density: do independent units' moments average zero?"""

import numpy as np
from scipy import special

from pqr_cvx.arrays import Array
from pqr_cvx.errors import InferenceError
from pqr_cvx.inference.wald import TestResult


def hotelling(claim: str, moments: Array) -> TestResult:
    """Hotelling's T² for a matrix of units by moments. One that repeats the others is left out."""
    n, sizes = len(moments), np.linalg.norm(moments, axis=0)
    scaled = moments[:, sizes > 0] / sizes[sizes > 0]
    weights, _, q, _ = np.linalg.lstsq(scaled, np.ones(n), rcond=1e-6)
    if not 0 < q < n:
        raise InferenceError(
            f"{n:,} individuals or clusters are too few or too alike for this test."
        )
    r_squared = min(float((scaled @ weights).mean()), 1 - 1e-15)
    F = r_squared / (1 - r_squared) * (n - q) / q
    return TestResult(claim, float(F), (int(q), n - int(q)), float(special.fdtrc(q, n - q, F)))
