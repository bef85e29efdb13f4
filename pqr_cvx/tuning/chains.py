"""Similar fits in a row, each of which starts from the one before."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise

from pqr_cvx import parallel
from pqr_cvx.data.panel import Panel
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.fitting.method import Method

RUN = 7  # fits, at least, in one worker's chain. It is fixed, so that no start depends on n_jobs


def chain(
    methods: Sequence[Method], panel: Panel, start: Estimate | None = None
) -> Iterator[Estimate]:
    """Each method's estimate, in order."""
    for method in methods:
        start = method.replace(start=start)(panel)
        yield start


def fit_all(
    methods: Sequence[Method], panel: Panel, n_jobs: int | None, progress: bool = True
) -> list[Estimate]:
    """``chain``, cut into runs for the workers. The runs' first fits make a chain of their own."""
    count = max(len(methods) // RUN, 1)
    firsts = [k * len(methods) // count for k in range(count + 1)]
    heads = chain([methods[first] for first in firsts[:-1]], panel)
    runs = [(next(heads), methods[first + 1 : end]) for first, end in pairwise(firsts)]
    label = "fits" if progress and count > 1 else None
    done = parallel.run(partial(_run, panel), runs, n_jobs, label)
    return [estimate for run in done for estimate in run]


def _run(panel: Panel, run: tuple[Estimate, Sequence[Method]]) -> list[Estimate]:
    head, rest = run
    return [head, *chain(rest, panel, head)]
