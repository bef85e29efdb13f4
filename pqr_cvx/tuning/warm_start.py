"""Sequences of similar fits, each warm-started from the one before."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise

from pqr_cvx import parallel
from pqr_cvx.data.panel import Panel
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.fitting.method import Method

SEGMENT = 7  # the fewest fits in one worker's task. It is fixed, so that no start depends on n_jobs


def warm_started(
    methods: Sequence[Method], panel: Panel, start: Estimate | None = None
) -> Iterator[Estimate]:
    """Each method's estimate, in order."""
    for method in methods:
        start = method.replace(start=start)(panel)
        yield start


def fit_path(
    methods: Sequence[Method], panel: Panel, n_jobs: int | None, progress: bool = True
) -> list[Estimate]:
    """``warm_started``, in parallel segments. Each one's first fit starts from the last one's."""
    count = max(len(methods) // SEGMENT, 1)
    bounds = [k * len(methods) // count for k in range(count + 1)]
    first_fits = warm_started([methods[first] for first in bounds[:-1]], panel)
    segments = [(next(first_fits), methods[first + 1 : end]) for first, end in pairwise(bounds)]
    label = "fits" if progress and count > 1 else None
    done = parallel.run(partial(_fit_segment, panel), segments, n_jobs, label)
    return [estimate for segment in done for estimate in segment]


def _fit_segment(panel: Panel, segment: tuple[Estimate, Sequence[Method]]) -> list[Estimate]:
    first_fit, rest = segment
    return [first_fit, *warm_started(rest, panel, first_fit)]
