"""The bootstrap: repeat a method, or any statistic, on panels that a scheme draws."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from pqr_cvx import parallel, validation
from pqr_cvx.arrays import Array
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import InferenceError, PqrWarning, SolverError
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.fitting.method import Method
from pqr_cvx.inference import clusters as clustering
from pqr_cvx.inference.clusters import Cluster
from pqr_cvx.inference.covariances import Draws, TwoWay
from pqr_cvx.inference.effective_clusters import Support
from pqr_cvx.inference.schemes import Counts, Pairs, Scheme, Weights
from pqr_cvx.inference.suitability import scheme_for
from pqr_cvx.inference.uncertainty import Uncertainty, rounding


@dataclass(frozen=True)
class Plan:
    """How to resample, as ``Result.bootstrap`` takes it."""

    reps: int = 499
    seed: int = 0
    n_jobs: int | None = None
    cluster: Cluster = None
    block: int | None = None
    scheme: str = "auto"
    progress: bool = True

    def __post_init__(self) -> None:
        validation.count("reps", self.reps, 2)
        validation.count("seed", self.seed, 0)


class Statistic(NamedTuple):
    """A function from a panel to a matrix, and its value on the sample."""

    function: Callable[[Panel], Array]
    value: Array
    by_term: bool = True  # whether it has a row for each term, in that term's units
    weighted: bool = False  # whether a row of weight 2 is to it the same as two copies


def coefficients(method: Method, panel: Panel) -> Array:
    return method(panel).reported


def bootstrap(
    method: Method, panel: Panel, estimate: Estimate, plan: Plan, statistic: Statistic | None = None
) -> Uncertainty:
    """The uncertainty of a method's coefficients, or of a statistic on the draws that suit it."""
    method = method.replace(start=estimate)
    if statistic is None:
        statistic = Statistic(partial(coefficients, method), estimate.reported, weighted=True)
    ways = clustering.stated(panel, plan.cluster, plan.block)
    schemes = [scheme_for(method, panel, clusters, plan.scheme) for clusters in ways]
    if len(ways) == 2:
        schemes.append(scheme_for(method, panel, ways[0].crossed(ways[1]), plan.scheme))
    if not statistic.weighted:
        schemes = [Pairs(panel, s.clusters) if isinstance(s, Counts) else s for s in schemes]

    sets = [
        resample(statistic.function, scheme, plan, method.workers, first=k * plan.reps)
        for k, scheme in enumerate(schemes)
    ]
    failed = sum(plan.reps - len(draws.values) for draws in sets)
    value = np.reshape(statistic.value, (len(statistic.value), -1))
    noise = rounding(panel, estimate.tolerance) if statistic.by_term else 1e-9 * np.abs(value)
    return Uncertainty(
        estimate=value,
        covariance=sets[0] if len(sets) == 1 else TwoWay(*sets),
        support=Support(method.program(panel), ways),
        noise=noise,
        description=", ".join(filter(None, [_description(schemes, plan, failed), method.in_draws])),
        clusters=" and ".join(clusters.label for clusters in ways),
        failed=failed,
        reps=plan.reps,
        by_term=statistic.by_term,
        linear=not (method.loss.estimates_quantiles and estimate.solution),
    )


def resample(
    function: Callable[[Panel], Array],
    scheme: Scheme,
    plan: Plan,
    workers: str = "threads",
    first: int = 0,
) -> Draws:
    """The function on each draw, flattened. Draws are numbered, so that any worker can make one."""
    size = int(np.clip(min(20_000 // len(scheme.panel.y), plan.reps // 8), 1, 50))
    work = [range(first + at.start, first + at.stop) for at in parallel.batches(plan.reps, size)]
    task = partial(_draws, function, scheme, plan.seed)
    done = parallel.run(task, work, plan.n_jobs, "bootstrap" if plan.progress else None, workers)
    outcomes = [outcome for batch in done for outcome in batch]
    errors = [outcome for outcome in outcomes if isinstance(outcome, str)]
    if errors:
        message = (
            f"{len(errors)} of {plan.reps} bootstrap draws failed. The first said: {errors[0]}"
        )
        if len(errors) > min(plan.reps / 2, plan.reps - 2):
            raise InferenceError(message)
        warnings.warn(message, PqrWarning, stacklevel=5)
    return Draws(np.array([outcome for outcome in outcomes if not isinstance(outcome, str)]))


def _draws(
    function: Callable[[Panel], Array], scheme: Scheme, seed: int, numbers: range
) -> list[Array | str]:
    outcomes: list[Array | str] = []
    for number in numbers:
        try:
            with parallel.interruptible():
                outcomes.append(np.ravel(function(scheme.draw(parallel.generator(seed, number)))))
        except SolverError as error:  # a worker's warnings are lost, so failures travel as data
            outcomes.append(str(error))
    return outcomes


def _description(schemes: list[Scheme], plan: Plan, failed: int) -> str:
    units = []
    for clusters in (scheme.clusters for scheme in schemes[:2]):
        blocks = f" in blocks of {clusters.block}" if clusters.block > 1 else ""
        units.append(f"{clusters.count:,} clusters of {clusters.name}{blocks}")
    by = " and ".join(units) if plan.cluster else "individual"
    kind = "weighted bootstrap" if isinstance(schemes[0], Weights) else "bootstrap"
    draws = f"{plan.reps:,}"
    if len(schemes) > 1:
        kind, draws = "two-way bootstrap", f"3 × {draws}"
    return f"{kind} by {by}, {draws} draws ({failed} failed), seed {plan.seed}"
