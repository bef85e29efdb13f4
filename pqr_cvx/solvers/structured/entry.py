"""The one door from Python into the compiled code. Importing it imports numba."""

import hashlib
from pathlib import Path
from typing import Any

from numba import njit

from pqr_cvx.arrays import Array
from pqr_cvx.solvers.structured import interior
from pqr_cvx.solvers.structured.newton import Structure


def _compile() -> Any:
    # numba's disk cache watches this file only, but its key includes what the function closes
    # over. The digest makes an edit to the other files recompile too.
    files = [Path(__file__).with_name(f"{name}.py") for name in ("interior", "newton", "kernels")]
    digest = hashlib.sha1(b"".join(file.read_bytes() for file in files)).hexdigest()

    @njit(cache=True, nogil=True)
    def minimise(structure: Any, rows: Any, q: Array, mass: float) -> tuple[Array, float, int]:
        assert digest
        return interior.minimise(Structure(*structure), interior.Rows(*rows), q, mass)

    return minimise


minimise = _compile()
