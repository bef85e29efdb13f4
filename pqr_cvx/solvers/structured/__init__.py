"""An interior-point solver that uses the panel's structure. It works on the canonical form alone.

``driver`` lists the stages that a problem passes through. They come from these modules:

- ``decomposition`` solves quantiles separately if nothing links them.
- ``working_set`` leaves out the columns, constraints and rows that seem not to matter, and checks
  afterwards that they did not.
- ``simplex`` reoptimises from a nearby optimum if there are many regressors.
- ``stack`` puts the remaining rows in one matrix, which ``matrix`` stores by its structure.
- ``interior_point`` follows the central path, and ``linear_systems`` solves for each step.

``batch`` bypasses the driver, and solves many small stacks in one compiled call.
"""

from collections.abc import Iterator

from pqr_cvx.errors import SolverError
from pqr_cvx.solvers.fenchel_young import Sums
from pqr_cvx.solvers.problem import Answer, Problem, WarmStart

__all__ = ["answers", "compile_solver", "compiled_sums", "solve"]


def solve(problem: Problem, warm_start: WarmStart | None = None) -> Answer:
    """An optimum with its duals. Raises ``SolverError`` if none is reached."""
    from pqr_cvx.solvers.structured import driver, precompile  # numba loads on the first solve

    precompile.on_first_solve()
    return driver.solve(problem, warm_start)


def answers(problem: Problem, warm_start: WarmStart | None) -> Iterator[Answer]:
    """Yield the answer of ``solve``, then one without preprocessing, which may be more accurate."""
    from pqr_cvx.solvers.structured import driver

    yield solve(problem, warm_start)
    if answer := driver.solve_on_all_rows(problem):
        yield answer


def compile_solver() -> None:
    """Compile the whole solver now, and save it, so that no later fit has to pause.

    The command ``pqr-cvx compile`` does the same. It suits a classroom or a container's build.

    Notes
    -----
    The code is saved in the user's cache folder, or under ``NUMBA_CACHE_DIR``, and serves one
    model of processor and one version of Python, numba and this package.

    Examples
    --------
    >>> pq.compile_solver()
    """
    from pqr_cvx.solvers.structured import jit, precompile

    if jit.IS_DISABLED:
        raise SolverError("Nothing can be compiled while NUMBA_DISABLE_JIT is set.")
    precompile.everything()


def compiled_sums() -> Sums:
    """``fenchel_young.sums``, compiled."""
    from pqr_cvx.solvers.structured import certificate_kernel

    return certificate_kernel.sums
