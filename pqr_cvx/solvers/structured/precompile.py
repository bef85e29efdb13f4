"""Compiling ahead of need, by solving small examples that between them call every kernel.

numba would compile each kernel when it is first called, and so interrupt a user's work many times.
"""

from functools import cache

import numpy as np
from scipy import sparse

from pqr_cvx.arrays import Indicators
from pqr_cvx.model.piecewise import Pieces
from pqr_cvx.solvers.certificate import certify
from pqr_cvx.solvers.problem import Columns, Cones, Problem, Rows, Terms
from pqr_cvx.solvers.structured import batch, certificate_kernel, driver, jit


@cache
def on_first_solve() -> None:
    """If nothing is compiled yet, compile all that single fits need. Batches are a second pause."""
    if jit.is_cache_empty():
        _single_fits()


def everything() -> None:
    _single_fits()
    small = _example(rows=50, columns=2)
    batch.solve(small, small.weights[None], np.ones((1, 1)))


def _single_fits() -> None:
    # The smallest is last, since its compiled iteration reuses the others' kernels.
    panel = _example(rows=20_000, columns=2, levels=(100, 3), cone=3)
    for problem in panel, _example(3000, 200, kinks=0), _example(50, 2):
        certify(problem, driver.solve(problem, None), sums=certificate_kernel.sums)


def _example(
    rows: int, columns: int, levels: tuple[int, ...] = (), kinks: int = 1, cone: int = 0
) -> Problem:
    """A median regression with blocks of effects, and kinks and a cone on its first unknowns."""
    rng, size = np.random.default_rng(0), columns
    blocks = [Columns(rng.normal(size=(columns, rows)).T, False, 0)]
    for count in levels:
        blocks.append(Columns(Indicators(np.arange(rows) * count // rows, count), True, size))
        size += count
    zero, half = np.zeros((1, 1)), np.full((1, 1), 0.5)
    terms = Terms(
        A=sparse.eye_array(kinks, size, format="csr"),
        rows=Rows(*np.outer([0.0, -1.0, 1.0, 0.0], np.ones(kinks))),
        P=sparse.csr_array((size, size)),
        q=np.zeros(size),
        offset=0.0,
        G=sparse.eye_array(cone, size, k=-1, format="csr") if cone else sparse.csr_array((0, size)),
        h=np.eye(1, cone)[0],
        cones=Cones(np.array([cone] if cone else [], int)),
    )
    pieces = Pieces(zero, -half, half, zero, np.zeros(1))
    return Problem(rng.normal(size=rows), np.ones(rows), pieces, tuple(blocks), terms)
