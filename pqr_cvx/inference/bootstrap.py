"""The cluster bootstrap: repeat a whole method, or any statistic, on resamples of the panel.

Each draw has its own random stream, keyed by the seed and its number. So the draws do not depend on
how many workers share them.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from itertools import compress
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy import sparse

from pqr_cvx import parallel, validation
from pqr_cvx.arrays import Array
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import InferenceError, PqrWarning, SolverError
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.fitting.method import Method, Refits, Refitter
from pqr_cvx.inference.clusters import Cluster, clusterings
from pqr_cvx.inference.covariance import Covariance, Draws, TwoWay
from pqr_cvx.inference.effective_clusters import EffectiveClusters
from pqr_cvx.inference.intervals import CoefficientTable, Uncertainty, rounding_error
from pqr_cvx.inference.reference import share_of_draws
from pqr_cvx.inference.resampling import Reweighting, Scheme, Weights, scheme_for
from pqr_cvx.tolerances import SINGULAR

# Each draw's value or error message, by number. Errors are returned, as workers' warnings are lost.
Outcomes = dict[int, Array | str]

# A worker's task has several draws. Larger tasks cost less to dispatch, and smaller ones balance
# the load better.
TASK_ROWS, TASK_DRAWS, LEAST_TASKS = 20_000, 50, 8
REFITTED_ROWS = 60_000  # the rows in a task whose draws are fitted as a batch
LEAST_REFERENCE_DRAWS = 20  # with fewer, its t critical value would lengthen the intervals
# By our own rule, a statistic gets no standard error if it is undefined in more than this share of
# the draws, as the rest are a selected sample. Any one individual is missing from 37% of the draws.
MOST_UNDEFINED = 0.1
UNDEFINED_DRAWS = (
    "it has no value in over a tenth of the draws, as happens to an individual's own effect, to a "
    "summary of individuals or rows under weighted draws, and wherever the function raises an error"
)


@dataclass(frozen=True)
class Plan:
    """The arguments of ``Result.bootstrap``."""

    reps: int = 499
    seed: int = 0
    n_jobs: int | None = None
    cluster: Cluster = None
    block: int | None = None
    scheme: str = "auto"
    progress: bool = True
    conventional: bool = False
    statistic: Callable[[Any], Any] | None = None

    def __post_init__(self) -> None:
        validation.count("reps", self.reps, 2)
        validation.count("seed", self.seed, 0)
        validation.switch("conventional", self.conventional)


class Statistic(NamedTuple):
    """A function from a panel to a matrix, and its value on the sample."""

    function: Callable[[Panel], Array]
    value: Array
    by_term: bool = True  # whether it has a row for each term, in that term's units
    refitter: Refitter | None = None  # the same function, on many reweightings at once


class Derived(Protocol):
    """A labelled vector that is computed from an estimate, on the sample or on a draw."""

    @property
    def labels(self) -> list[tuple[str, Any]]: ...

    @property
    def variable(self) -> str: ...

    def __call__(self, panel: Panel, estimate: Estimate) -> Array: ...


@dataclass(frozen=True, eq=False, kw_only=True)
class WithStatistic(Uncertainty):
    """The coefficients' uncertainty, and that of a derived vector from the same draws."""

    labels: list[tuple[str, Any]]  # a term, and a quantile or None
    variable: str  # what the terms are values of, for the axis of a plot
    values: Array
    value_covariance: Covariance
    value_jacobian: sparse.csr_array  # in the coefficients, which sets the effective clusters
    value_rounding: Array  # what the rounding error in the effects adds

    @cached_property
    def statistics(self) -> CoefficientTable:
        """The table of the derived vector."""
        covariance = self.value_covariance
        table = self._derived(self.values, covariance, self.value_jacobian, self.value_rounding)
        undefined = covariance.counts < (1 - MOST_UNDEFINED) * self.covariance.counts.max()
        reasons = np.where(undefined & np.isfinite(self.values), UNDEFINED_DRAWS, table.reasons)
        reference = self.reference.statistics if isinstance(self.reference, WithStatistic) else None
        return replace(table, reasons=reasons.astype(object), reference=reference)


class Bootstrap:
    """A method's bootstrap, with one set of draws, or three for two-way clustering.

    ``weighted`` says whether the statistic treats a row of weight 2 as it would two copies.
    """

    def __init__(self, method: Method, panel: Panel, plan: Plan, weighted: bool = True) -> None:
        self.panel, self.plan = panel, plan
        self.ways = ways = clusterings(panel, plan.cluster, plan.block)  # one-way or two-way
        resampled = ways if len(ways) == 1 else (*ways, ways[0].intersection(ways[1]))
        self.schemes = [scheme_for(method, panel, c, plan.scheme, weighted) for c in resampled]

    def of_reference(
        self, method: Method, estimate: Estimate, derived: Derived | None = None
    ) -> Uncertainty:
        """The uncertainty of a reference fit, from an initial subset of the fit's own draws."""
        reps = max(int(self.plan.reps * share_of_draws(method)), LEAST_REFERENCE_DRAWS)
        drawn = self.of_fit(method, estimate, derived, reps=min(reps, self.plan.reps))
        # It uses only within variation, so its effective clusters are those of fixed effects.
        within = replace(method.program(self.panel), penalty=None)
        return replace(drawn, effective_clusters=EffectiveClusters(within, self.ways))

    def of_fit(
        self, method: Method, estimate: Estimate, derived: Derived | None = None, reps: int = 0
    ) -> Uncertainty:
        """The uncertainty of the coefficients and of any derived vector, with one fit per draw."""
        if derived is None:
            return self.run(method, estimate, reps=reps)
        both = partial(_with_derived, method.replace(start=estimate), derived)
        joint = self.run(method, estimate, Statistic(both, estimate.reported), reps)
        values, size = derived(self.panel, estimate), estimate.params.size
        parts = sparse.eye_array(size + len(values), format="csr")
        own = replace(joint, covariance=joint.covariance.linear(parts[:size]))

        def of_coefficients(b: Array) -> Array:
            params = np.where(np.isnan(b), estimate.params.ravel(), b).reshape(own.estimate.shape)
            return derived(self.panel, replace(estimate, params=params))

        return WithStatistic(
            **{field.name: getattr(own, field.name) for field in fields(own)},
            labels=derived.labels,
            variable=derived.variable,
            values=values,
            value_covariance=joint.covariance.linear(parts[size:]),
            value_jacobian=own.jacobian(of_coefficients),
            value_rounding=np.nan_to_num(abs(derived(self.panel, _perturbed(estimate)) - values)),
        )

    def of_difference(self, methods: Sequence[Method], fits: Sequence[Estimate]) -> Uncertainty:
        """The uncertainty of a difference of two fits, with the second one's effective clusters."""
        first, second = (m.replace(start=fit) for m, fit in zip(methods, fits, strict=True))
        one, other = self._refitter(first), self._refitter(second)
        statistic = Statistic(
            partial(_difference, first, second),
            fits[0].reported - fits[1].reported,
            refitter=partial(_refitted_difference, one, other) if one and other else None,
        )
        return self.run(second, fits[1], statistic)

    def run(
        self, method: Method, estimate: Estimate, statistic: Statistic | None = None, reps: int = 0
    ) -> Uncertainty:
        """Bootstrap a method's coefficients, or a statistic. ``reps=0`` takes the plan's number."""
        method, plan = (
            method.replace(start=estimate),
            replace(self.plan, reps=reps or self.plan.reps),
        )
        if statistic is None:
            refit = partial(_coefficients, method)
            statistic = Statistic(refit, estimate.reported, refitter=self._refitter(method))
        function, refitter, prefer = statistic.function, statistic.refitter, method.spec.prefer
        draws = [
            resample(function, scheme, plan, prefer, k * self.plan.reps, refitter)
            for k, scheme in enumerate(self.schemes)
        ]

        failed = sum(plan.reps - len(one_set.values) for one_set in draws)
        value = np.reshape(statistic.value, (len(statistic.value), -1))
        if statistic.by_term:
            rounding = rounding_error(self.panel, estimate.tolerance)
        else:
            rounding = SINGULAR * np.abs(value)
        return Uncertainty(
            estimate=value,
            covariance=draws[0] if len(draws) == 1 else TwoWay(*draws),
            effective_clusters=EffectiveClusters(method.program(self.panel), self.ways),
            rounding=rounding,
            description=_description(self.schemes, plan, failed, method.spec.draws_note),
            clusters=" and ".join(clusters.label for clusters in self.ways),
            reps=plan.reps,
            failed=failed,
            by_term=statistic.by_term,
        )

    def _refitter(self, method: Method) -> Refitter | None:
        reweights = any(isinstance(scheme, Reweighting) for scheme in self.schemes)
        return method.refitter(self.panel) if reweights else None


def resample(
    function: Callable[[Panel], Array],
    scheme: Scheme,
    plan: Plan,
    prefer: str = "threads",
    first: int = 0,
    refitter: Refitter | None = None,
) -> Draws:
    """Evaluate the function on the draws numbered from ``first``, and drop those that fail.

    A ``refitter`` computes the same values in batches. Any draw that it cannot fit is then passed
    to the function.
    """
    numbers, rows = range(first, first + plan.reps), len(scheme.panel.y)
    found: Outcomes = {}
    if refitter and isinstance(scheme, Reweighting):
        task = partial(_together, refitter, scheme, plan.seed)
        found |= _in_tasks(task, numbers, max(REFITTED_ROWS // rows, 1), plan, "threads")
    if left := [number for number in numbers if number not in found]:
        size = min(TASK_ROWS // rows, TASK_DRAWS, len(left) // LEAST_TASKS) or 1
        found |= _in_tasks(
            partial(_one_by_one, function, scheme, plan.seed), left, size, plan, prefer
        )
    outcomes = [found[number] for number in numbers]

    values = [outcome for outcome in outcomes if not isinstance(outcome, str)]
    errors = [outcome for outcome in outcomes if isinstance(outcome, str)]
    if errors:
        message = (
            f"{len(errors)} of {plan.reps} bootstrap draws failed. The first said: {errors[0]}"
        )
        if len(values) < max(plan.reps / 2, 2):
            raise InferenceError(message)
        warnings.warn(message, PqrWarning, stacklevel=6)
    return Draws(np.array(values))


def _coefficients(method: Method, panel: Panel) -> Array:
    return method(panel).reported


def _difference(first: Method, second: Method, panel: Panel) -> Array:
    return first(panel).reported - second(panel).reported


def _refitted_difference(first: Refitter, second: Refitter, multipliers: Array) -> Refits:
    one, other = first(multipliers), second(multipliers)
    return Refits(one.params - other.params, one.done & other.done)


def _with_derived(method: Method, derived: Derived, panel: Panel) -> Array:
    estimate = method(panel)
    return np.concatenate([estimate.reported.ravel(), derived(panel, estimate)])


def _perturbed(estimate: Estimate) -> Estimate:
    """The estimate with each effect moved at random, within the solver's tolerance."""
    rng, most = np.random.default_rng(0), estimate.tolerance / 2
    blocks = {name: x + rng.uniform(-most, most, x.shape) for name, x in estimate.blocks.items()}
    return replace(estimate, blocks=blocks)


def _in_tasks(
    task: Callable[[Sequence[int]], Outcomes],
    numbers: Sequence[int],
    size: int,
    plan: Plan,
    prefer: str,
) -> Outcomes:
    """The outcomes of these draws, which the workers take ``size`` at a time."""
    items = [numbers[start : start + size] for start in range(0, len(numbers), size)]
    done = parallel.run(task, items, plan.n_jobs, "bootstrap" if plan.progress else None, prefer)
    return {number: outcome for outcomes in done for number, outcome in outcomes.items()}


def _together(
    refitter: Refitter, scheme: Reweighting, seed: int, numbers: Sequence[int]
) -> Outcomes:
    by_cluster = np.array([scheme.multipliers(parallel.generator(seed, k)) for k in numbers], float)
    params, done = refitter(by_cluster.take(scheme.clusters.codes, axis=1).T)
    by_draw = params.reshape(-1, len(numbers)).T
    return dict(compress(zip(numbers, by_draw, strict=True), done))


def _one_by_one(
    function: Callable[[Panel], Array], scheme: Scheme, seed: int, numbers: Sequence[int]
) -> Outcomes:
    outcomes: Outcomes = {}
    for number in numbers:
        try:
            with parallel.interruptible():
                outcomes[number] = np.ravel(function(scheme.draw(parallel.generator(seed, number))))
        except SolverError as error:
            outcomes[number] = str(error)
    return outcomes


def _description(schemes: list[Scheme], plan: Plan, failed: int, note: str) -> str:
    """Such as "bootstrap by individual, 499 draws (0 failed), seed 0"."""
    units = []
    for clusters in (scheme.clusters for scheme in schemes[:2]):
        blocks = f" in blocks of {clusters.block}" if clusters.block > 1 else ""
        units.append(f"{clusters.count:,} clusters of {clusters.name}{blocks}")
    by = " and ".join(units) if plan.cluster else "individual"
    kind = "weighted bootstrap" if isinstance(schemes[0], Weights) else "bootstrap"
    draws = f"{plan.reps:,}"
    if len(schemes) > 1:
        kind, draws = "two-way bootstrap", f"3 × {draws}"
    description = f"{kind} by {by}, {draws} draws ({failed} failed), seed {plan.seed}"
    return f"{description}, {note}" if note else description
