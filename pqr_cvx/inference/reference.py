"""The reference fit: the same estimator, changed so that it is free of the usual biases.

    Bias                                              Change
    a penalty on the slopes                           leave it out
    shrunken effects that correlate with x, or        add the individuals' means of the regressors
      shared effects under heteroskedasticity           (Mundlak 1978)
    incidental parameters, of order 1/T               the split-panel jackknife (Dhaene and
                                                        Jochmans 2015)

The last two changes are published. The rules for when to make them are ours, and so is the use of
the reference in intervals and tests: see ``intervals.CoefficientTable``.
"""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import cvxpy as cp
import numpy as np

from pqr_cvx.arrays import Array, dense
from pqr_cvx.data.design import group_means, hstack
from pqr_cvx.data.panel import Panel
from pqr_cvx.data.sample import Sample
from pqr_cvx.errors import PqrWarning
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.fitting.method import Method, Refits, Refitter
from pqr_cvx.fitting.reweighted import ROWS_PER_SLOPE
from pqr_cvx.inference import jackknife
from pqr_cvx.inference.clusters import dummies_of, period_dummies
from pqr_cvx.inference.covariance import Inflated
from pqr_cvx.inference.intervals import Uncertainty
from pqr_cvx.inference.jackknife import Jackknife
from pqr_cvx.least_squares.collinearity import dependencies
from pqr_cvx.model.blocks import EFFECTS, PARAMS, Block
from pqr_cvx.model.losses import MEAN, Check
from pqr_cvx.model.penalties import Sum
from pqr_cvx.model.program import Constraints, Program, Variables
from pqr_cvx.tolerances import SINGULAR

N_OVER_T = 10  # above this n/T, the bias of order 1/T matters (Machado and Santos Silva 2019)
# A term is not jackknifed if that would multiply its variance by more than this. The factor is 1.5
# for a regressor that is independent over four periods, and 4 or more for a trend at even T.
MOST_INFLATION = 3.0
# Under the check loss the factor is about this many times that of least squares, in simulations.
CHECK_LOSS_INFLATION = 1.5
# The reference is refitted on only a share of the draws, to keep its cost under 1.5 times that of
# the fit's bootstrap. One of its draws costs up to five of the fit's, or ten if it has many means.
SHARE, SHARE_WITH_MANY_MEANS, MANY_MEANS = 1 / 4, 1 / 10, 10
MOST_MEANS = 100  # per block, since a mean is a dense column even if its regressor is sparse
# A lagged outcome that the user has stored as a column is detected up to this lag. Detection needs
# at least ``LEAST_PAIRS`` pairs of rows, and compares at most ``PAIRS_COMPARED``.
LONGEST_LAG, LEAST_PAIRS, PAIRS_COMPARED = 4, 10, 200
SINGLE_PRECISION = 1e-6  # the relative precision to which that column may have been rounded

# The biases. Each completes the sentence "The likely cause is ...".
PENALIZED_SLOPES = "the penalty on the slopes"
SHRINKAGE = "shrinkage of effects that correlate with the regressors"
SPREAD = "effects that the quantiles share, though individuals differ in spread"
SHORT_PANEL = "the bias of order 1/T from estimating each individual's effect"


@dataclass(frozen=True, eq=False)
class Reference:
    """A reference fit, and how it differs from the user's. With no ``changes``, there is none."""

    method: Method
    estimate: Estimate
    changes: tuple[str, ...] = ()  # such as "the jackknife"
    shifts: dict[str, Array] = field(default_factory=dict)  # by bias: the change in the estimates
    remaining: dict[str, Array] = field(default_factory=dict)  # by bias: the uncorrected terms

    def asymptotic_uncertainty(self, uncertainty: Uncertainty, sample: Sample) -> Uncertainty:
        """The reference's uncertainty, derived from the asymptotic covariance of the user's fit."""
        covariance, method = uncertainty.covariance, self.method
        if isinstance(method, Jackknife) and method.terms is not None:
            factors = _inflation(method.inner, sample, method.seed)
            if isinstance(method.spec.loss, Check) and method.inner.solves_one_program:
                factors = factors * CHECK_LOSS_INFLATION
            factors = np.where(method.terms, factors, 1)
            covariance = Inflated(covariance, factors.repeat(self.estimate.params.shape[1]))
        return replace(uncertainty, estimate=self.estimate.reported, covariance=covariance)


class HasOwnReference(ABC):
    """A method with a bias that is specific to it, and its own correction for that bias."""

    @abstractmethod
    def own_reference(self, panel: Panel) -> tuple[Method, str, str] | None:
        """The corrected method, and names for the change and the bias. None if it has no bias."""


def share_of_draws(method: Method) -> float:
    """The share of a bootstrap's draws on which this reference method is refitted."""
    inner = method.inner if isinstance(method, Jackknife) else method
    many = isinstance(inner, Mundlak) and len(inner.names) > MANY_MEANS
    return SHARE_WITH_MANY_MEANS if many else SHARE


def reference_fit(method: Method, sample: Sample, estimate: Estimate, seed: int = 0) -> Reference:
    """Apply each bias correction that the fit needs. ``seed`` splits rows with no time order."""
    reference, panel = Reference(method, estimate), sample.panel
    if isinstance(method, Jackknife):  # apply the other corrections first, and the jackknife last
        reference = replace(reference, method=method.inner)
    if isinstance(reference.method, Mundlak):  # it is a reference already
        return reference
    penalized_slopes = PARAMS in method.program(panel).penalized
    if penalized_slopes and len(panel.terms) * ROWS_PER_SLOPE > len(panel.y):
        return _without_reference(reference, "any bias, as the slopes are too many to leave free")
    try:
        reference = _with_means(_with_free_slopes(reference, panel), panel)
        reference = _with_own_change(reference, panel)
        if isinstance(method, Jackknife) and not reference.changes:
            return reference
        if isinstance(method, Jackknife) or has_incidental_parameter_bias(method, sample):
            reference = _jackknifed(reference, sample, seed)
    except Exception as error:  # a user's estimator may raise anything on unexpected data
        return failed(reference, error)
    return reference


def failed(reference: Reference, error: Exception) -> Reference:
    """Warn that the reference fit failed, and record that no term is corrected for bias."""
    message = f"The reference fit failed, so the intervals allow for no bias: {error}"
    warnings.warn(message, PqrWarning, stacklevel=4)
    return _without_reference(reference, "any bias, as the reference fit failed")


def _without_reference(reference: Reference, bias: str) -> Reference:
    return _uncorrected(Reference(reference.method, reference.estimate), bias)


def _refitted(
    reference: Reference, method: Method, panel: Panel, change: str, *biases: str
) -> Reference:
    """Fit the changed method, and attribute the shift in its coefficients to these biases."""
    estimate = method(panel)
    shift = estimate.reported - reference.estimate.reported
    parts = [shift]
    if len(biases) == 2:  # shrinkage moves all the quantiles alike, and spread moves them apart
        common = np.broadcast_to(shift.mean(axis=1, keepdims=True), shift.shape)
        parts = [common, shift - common]
    shifts = reference.shifts | dict(zip(biases, parts, strict=True))
    return Reference(method, estimate, (*reference.changes, change), shifts, reference.remaining)


def _with_own_change(reference: Reference, panel: Panel) -> Reference:
    if isinstance(reference.method, HasOwnReference) and (
        own := reference.method.own_reference(panel)
    ):
        method, change, bias = own
        return _refitted(reference, method, panel, change, bias)
    return reference


def _uncorrected(reference: Reference, bias: str, terms: Array | bool = True) -> Reference:
    """The reference, with a record that these terms are not corrected for this bias."""
    where = np.full(len(reference.estimate.params), terms)
    return replace(reference, remaining=reference.remaining | {bias: where})


# 1. The penalty on the slopes


def _with_free_slopes(reference: Reference, panel: Panel) -> Reference:
    if PARAMS not in reference.method.program(panel).penalized:
        return reference
    method = with_free_slopes(reference.method, panel)
    return _refitted(reference, method, panel, "unpenalized slopes", PENALIZED_SLOPES)


def with_free_slopes(method: Method, panel: Panel) -> Method:
    """The method with only those terms of its penalty that are on effects."""
    program = method.program(panel)
    others = tuple(
        term
        for term in program.active
        if all(block.name != PARAMS for block, _ in program.targets(term.on))
    )
    return method.replace(penalty=Sum(terms=others) if others else None)


# 2. The means


def _with_means(reference: Reference, panel: Panel) -> Reference:
    """Refit with the regressors' means by level as further regressors (Mundlak 1978).

    A block gets means if its effects are shrunken, or are shared by several quantiles. If a
    penalized block gets none, as a block of slopes never does, its bias is recorded as uncorrected.
    """
    method = reference.method
    program = method.program(panel)
    blocks = [block for block in program.effect_blocks if block.design.values is None]
    shrunken = [block for block in blocks if block.name in program.penalized]
    shared = [block for block in blocks if block.shared and len(program.loss.weights) > 1]
    if not method.solves_one_program and not program.active:
        # A multi-step estimator declares no penalty, yet may shrink the effects. Its shared blocks
        # count as shrunken unless they are ungrouped location shifts. If its last step penalizes
        # some blocks, those count instead.
        shared = [block for block in blocks if block.shared]
        shrunken = [] if method.spec.location_shift and not method.spec.grouped else shared
        if last_step := reference.estimate.solution:
            penalized = [block for block in blocks if block.name in last_step.program.penalized]
            shrunken = penalized or shrunken
    mundlak = Mundlak(method, panel, list(dict.fromkeys(shrunken + shared)))
    for block in program.effect_blocks:
        if block.name in program.penalized and block.name not in mundlak.blocks:
            reference = _uncorrected(reference, _shrinkage_of(block, program))
    if not mundlak.names:
        return reference
    causes = {SHRINKAGE: shrunken, SPREAD: shared}
    biases = [bias for bias in causes if any(b.name in mundlak.blocks for b in causes[bias])]
    return _refitted(reference, mundlak, panel, "the regressors' means (Mundlak)", *biases)


def _shrinkage_of(block: Block, program: Program) -> str:
    """The bias from a penalty on a block that has no means, such as id:t or id[x]."""
    bias = f"shrinkage of the {block.title} effects"
    as_matrix = any(part.matrix and program.block(part.on) is block for part in program.active)
    return f"{bias}, which the interactive-effects estimator corrects" if as_matrix else bias


class Mundlak(Method):
    """A method that also regresses on the means of x by the levels of some blocks.

    The means are computed once, on the whole sample, and are centred. Their contribution to the fit
    is added to the reported effects, so the estimate has only the user's terms. Constraints apply
    to those terms, and to the effects before that addition.
    """

    def __init__(self, inner: Method, panel: Panel, blocks: list[Block]) -> None:
        self.spec = replace(inner.spec, name=f"{inner.spec.name}, with means")
        candidates = [mean for block in blocks for mean in _means(panel, block)]
        self.names = tuple(name for _, name, _ in candidates)
        self.blocks = np.array([block for block, *_ in candidates], str)  # each mean's block
        if not candidates:
            return
        p, columns = len(panel.terms), np.column_stack([column for *_, column in candidates])
        redundant = dependencies(_augmented(panel, self.names, columns), []).dependent - p
        kept = np.setdiff1d(np.arange(len(candidates)), redundant)
        self.names, self.columns = tuple(self.names[j] for j in kept), columns[:, kept]
        self.blocks = self.blocks[kept]
        # Free shared effects absorb a mean's average coefficient over the quantiles, so centre it.
        program = inner.program(panel)
        free = [b.name for b in program.free if b.shared and len(program.loss.weights) > 1]
        centred = (p + np.flatnonzero(np.isin(self.blocks, free))).tolist()
        constraints = inner.spec.constraints and _OnFirstTerms(inner.spec.constraints, p)
        self.inner = inner.replace(constraints=constraints, centred=(*inner.spec.centred, *centred))

    def _augment(self, panel: Panel) -> tuple[Method, Panel]:
        """The inner method with its warm start, and the panel with the means as regressors."""
        original, start = panel.original, self.spec.start
        if self.names not in original.cache:  # so that weighted draws share one compiled problem
            original.cache[self.names] = _augmented(original, self.names, self.columns)
        wide = original.cache[self.names]
        if panel.multipliers is not None:
            wide = wide.reweighted(panel.multipliers)
        return self.inner.replace(start=start.details if start else None), wide

    def refitter(self, panel: Panel) -> Refitter | None:
        inner, wide = self._augment(panel)
        refitter = inner.refitter(wide)
        return refitter and partial(_first_terms, refitter, len(panel.terms))

    def estimate(self, panel: Panel) -> Estimate:
        inner, wide = self._augment(panel)
        fit, p = inner(wide), len(panel.terms)

        blocks = dict(fit.blocks)
        for block, values in fit.laid_out(wide)[1:]:
            if (own := self.blocks == block.name).any():
                means = np.zeros((block.size, own.sum()))
                means[block.design.codes] = self.columns[panel.rows][:, own]
                slopes = np.nan_to_num(fit.params[p:][own])
                total = values.reshape(block.size, -1) + means @ slopes
                blocks[block.name] = total.reshape(values.shape) if total.shape[1] == 1 else total
        return Estimate(
            fit.params[:p],
            blocks,
            fitted=fit.own_fit,
            extras=fit.extras,
            variables=fit.variables,
            unidentified=fit.unreported[:p],
            objective=fit.objective,
            tolerance=fit.tolerance,
            details=fit,
        )

    def __call__(self, panel: Panel) -> Estimate:
        """Call ``estimate`` without checking its result, as the inner method has done that."""
        return self.estimate(panel)


def _first_terms(refitter: Refitter, p: int, multipliers: Array) -> Refits:
    params, done = refitter(multipliers)
    return Refits(params[:p], done)


@dataclass(frozen=True)
class _OnFirstTerms:
    """Constraints that see a model as if it had only its first p terms."""

    stated: Constraints
    p: int

    def __call__(self, v: Variables) -> list[cp.Constraint]:
        panel, first = v.panel, slice(self.p)
        narrow = panel.with_design(panel.source.X[panel.rows][:, first], panel.terms[first])
        program = replace(v.program.on(narrow), constraints=self.stated)
        blocks = {**v.blocks, PARAMS: v.params[first]}
        return program.constraints_on(replace(v, program=program, blocks=blocks))


def _means(panel: Panel, block: Block) -> Iterator[tuple[str, str, Array]]:
    """Yield (block, name, column) for each regressor whose mean differs between the levels."""
    X, w = panel.source.X, panel.weights
    nonzero = np.ravel((X != 0).sum(axis=0)) * ~period_dummies(panel)
    densest = np.argsort(-nonzero, kind="stable")[: min(MOST_MEANS, np.count_nonzero(nonzero))]
    codes = np.unique(block.design.codes, return_inverse=True)[1]
    for j in np.sort(densest):
        x = dense(X[:, [j]])
        x = x - w @ x / w.sum()
        mean = group_means(x, codes, w)[codes, 0]
        if (z := _invariant_factors(panel, j, codes)).size:
            mean = mean - z @ np.linalg.lstsq(z.T * w @ z, z.T * w @ mean)[0]
        if j >= panel.source.intercept and np.ptp(mean) > SINGULAR * np.ptp(x):
            yield block.name, f"mean({panel.terms[j]} | {block.title})", mean


def _invariant_factors(panel: Panel, j: int, codes: Array) -> Array:
    """If term j is an interaction x:z, each centred z that is constant within the levels.

    The mean of x:z is z times that of x. Unless z is partialled out of it, the reference's
    coefficient of z is extrapolated to individuals whose mean of x is zero.
    """
    factors, w = set(panel.terms[j].split(":")), panel.weights
    if len(factors) == 1:
        return np.empty(0)
    parts = [k for k, term in enumerate(panel.terms) if set(term.split(":")) < factors]
    z = dense(panel.source.X[:, parts])
    z = z - w @ z / w.sum()
    within = z - group_means(z, codes, w)[codes]
    return z[:, np.ptp(within, axis=0) < SINGULAR * np.ptp(z, axis=0)]


def _augmented(panel: Panel, names: tuple[str, ...], columns: Array) -> Panel:
    X = hstack([panel.source.X[panel.rows], columns[panel.rows]])
    return panel.with_design(X, (*panel.terms, *names))


# 3. The jackknife


def has_incidental_parameter_bias(method: Method, sample: Sample) -> bool:
    """Whether the model has individual effects, and is dynamic, or nonlinear with small T."""
    spec, sizes = method.spec, sample.panel.sizes
    if sizes.max() == 1 or not (EFFECTS in spec.sharing or _has_individual_dummies(sample.panel)):
        return False
    if has_lagged_outcome(sample) or sample.lagged_instruments:
        return True
    # Two cases are linear, and have no such bias: least squares for the conditional mean of y, and
    # an unconditional quantile's RIF regression. A least-squares fit of the scale does have it.
    linear = spec.conditional if spec.loss.estimand == MEAN else not spec.conditional
    return not linear and (sizes > 1).sum() > N_OVER_T * sizes[sizes > 1].mean()


def _has_individual_dummies(panel: Panel) -> bool:
    """Whether most individuals have a term of their own, as under C(id)."""
    half = panel.n_entities / 2
    return len(panel.terms) > half and dummies_of(panel, panel.entity).sum() > half


def has_lagged_outcome(sample: Sample) -> bool:
    """Whether the formula lags the outcome, or a column is a monotone function of an earlier y.

    If the periods have no known order, the order of the rows in the user's frame is used.
    """
    if sample.lagged_outcome:
        return True
    panel, source = sample.panel, sample.panel.source
    time = panel.period if source.chronological else source.positions[panel.rows]
    order = np.lexsort([time, panel.entity])
    entity, time, y, rows = panel.entity[order], time[order], panel.y[order], panel.rows[order]
    for lag in range(1, LONGEST_LAG + 1):
        gaps = np.where(entity[lag:] == entity[:-lag], time[lag:] - time[:-lag], np.inf)
        # Keep the pairs that are closest in time, since the others span a gap in the panel.
        earlier = np.flatnonzero(np.isfinite(gaps) & (gaps == gaps.min(initial=np.inf)))
        earlier = earlier[:: 1 + len(earlier) // PAIRS_COMPARED]
        if _is_monotone_in(y[earlier], dense(source.X[rows[earlier + lag]])).any():
            return True
    return False


def _is_monotone_in(y: Array, X: Array) -> Array:
    """By column of X: whether it is a strictly monotone function of y."""
    order = y.argsort()
    dy, dX = np.diff(y[order]), np.diff(X[order], axis=0)
    rises = dy > SINGLE_PRECISION * np.abs(y).max(initial=0)
    is_monotone = (dX[rises] > 0).all(axis=0) | (dX[rises] < 0).all(axis=0)
    ties_agree = (dX[dy == 0] == 0).all(axis=0)
    return is_monotone & ties_agree & (rises.any() and len(y) >= LEAST_PAIRS)


def terms_to_jackknife(method: Method, sample: Sample, seed: int) -> Array:
    """By term: whether both half panels estimate it precisely enough. Never the intercept alone."""
    panel, none = sample.panel, np.zeros(len(sample.panel.terms), bool)
    if not jackknife.can_split(panel):
        return none
    slopes = slice(int(panel.source.intercept), None)
    terms = _inflation(method, sample, seed) <= MOST_INFLATION
    if terms[slopes].any():
        terms &= ~Jackknife(method, seed)(panel).unreported
    return terms if terms[slopes].any() else none


def _inflation(method: Method, sample: Sample, seed: int) -> Array:
    """By term: the factor by which the jackknife multiplies its variance.

    With a lagged outcome the formula understates the factor, and the bias is too large to ignore.
    We then use ``MOST_INFLATION``, since in simulated AR(1) panels the factor ran from 1.9 to 3.5.
    """
    if has_lagged_outcome(sample):
        return np.full(len(sample.panel.terms), MOST_INFLATION)
    return jackknife.variance_inflation(method.program(sample.panel), seed)


def _jackknifed(reference: Reference, sample: Sample, seed: int) -> Reference:
    if has_lagged_outcome(sample) and not sample.panel.source.chronological:
        # Random halves span as many periods as the whole, and so have the same bias.
        return _uncorrected(
            reference, "the bias from a lagged outcome, as the periods have no known order"
        )
    corrected = terms_to_jackknife(reference.method, sample, seed)
    if corrected.any():
        method = Jackknife(reference.method, seed, corrected)
        reference = _refitted(reference, method, sample.panel, "the jackknife", SHORT_PANEL)
    bias = "the bias of order 1/T, as half of the periods say too little"
    return _uncorrected(reference, bias, ~corrected)
