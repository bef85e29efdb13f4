"""Sequences of similar fits: as a batch if they are small, or each from the one before."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

from pqr_cvx import parallel
from pqr_cvx.data.panel import Panel
from pqr_cvx.fitting.batch import along_path
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.fitting.method import Method

Known = Sequence[Estimate | None]

SEGMENT = 7  # the fewest fits in one worker's task. It is fixed, so that no start depends on n_jobs


def warm_started(methods: Sequence[Method], panel: Panel) -> list[Estimate]:
    """Each method's estimate, in order."""
    return _completed(methods, panel, along_path(methods, panel))


def fit_path(
    methods: Sequence[Method], panel: Panel, n_jobs: int | None, progress: bool = True
) -> list[Estimate]:
    """``warm_started``, in parallel segments. Each one's first fit starts from the last one's."""
    known = along_path(methods, panel)
    count = max(len(methods) // SEGMENT, 1)
    bounds = [k * len(methods) // count for k in range(count + 1)]
    firsts = bounds[:-1]
    first_fits = _completed([methods[k] for k in firsts], panel, [known[k] for k in firsts])
    segments = [
        (methods[first:end], [first_fit, *known[first + 1 : end]])
        for first_fit, (first, end) in zip(first_fits, pairwise(bounds), strict=True)
    ]
    label = "fits" if progress and count > 1 else None
    done = parallel.run(partial(_fit_segment, panel), segments, n_jobs, label)
    return [estimate for segment in done for estimate in segment]


def _completed(methods: Sequence[Method], panel: Panel, known: Known) -> list[Estimate]:
    """The known estimates, and in place of each None a fit that starts from the one before."""
    estimates: list[Estimate] = []
    for method, estimate in zip(methods, known, strict=True):
        start = estimates[-1] if estimates else None
        estimates.append(estimate or method.replace(start=start)(panel))
    return estimates


def _fit_segment(panel: Panel, segment: tuple[Sequence[Method], Known]) -> list[Estimate]:
    methods, known = segment
    return _completed(methods, panel, known)
