"""The split-panel jackknife (Dhaene and Jochmans 2015), which removes a bias of order 1/T.

A fit on half of the periods has twice the bias of the whole fit b. So with b₁ and b₂ from the first
and the last half of each individual's rows, 2b - (b₁ + b₂) / 2 has none of that order.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import InferenceError
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.fitting.method import Method, Refits, Refitter
from pqr_cvx.inference.clusters import canonical_rows
from pqr_cvx.least_squares.within import WithinRegression
from pqr_cvx.model.blocks import EFFECTS, coefficients
from pqr_cvx.model.program import Program

LEAST_PERIODS = 4  # so that each half has two
TERMS_AT_ONCE = 64  # whose row weights are held in memory together


Extrapolation = Callable[[Array, Array, Array], Array]  # from b, b₁ and b₂ to the corrected value


@dataclass(frozen=True, eq=False, init=False, kw_only=True)
class Jackknifed(Estimate):
    """A corrected estimate, with the whole fit and the two half fits behind it."""

    parts: tuple[tuple[Panel, Estimate], ...]
    extrapolate: Extrapolation


class Jackknife(Method):
    """A method with the correction as its last step.

    At odd T the halves share the middle row, and the factors change to match their length.
    Individuals too short to split are left out of all three fits. Rows with no order in time are
    split at random, by ``seed``. If a mask of ``terms`` is given, the others stay uncorrected.
    Corrections that would have cancelled then shift the whole fit. So we correct the mean of x'β,
    which each half gives well, and let the intercept follow.
    """

    def __init__(self, inner: Method, seed: int = 0, terms: Array | None = None) -> None:
        self.inner, self.seed, self.terms = inner, seed, terms
        self.spec = replace(inner.spec, name=f"{inner.spec.name}, jackknifed")

    @classmethod
    def of(cls, method: Method, panel: Panel) -> "Jackknife":
        """The jackknife of a method, or an error if it does not suit the method or the data."""
        program = method.program(panel)
        if isinstance(method, Jackknife):
            raise InferenceError(
                "This fit is jackknifed already. The jackknife corrects a fit once."
            )
        if program.active or program.constraints:
            raise InferenceError(
                "The jackknife corrects unpenalized, free effects: a penalty or a constraint would "
                "weigh differently on half of the data. Fit without it."
            )
        if EFFECTS not in method.spec.sharing:
            raise InferenceError(
                "The jackknife corrects the bias of free effects. This fit has none."
            )
        _require_halves(panel)
        return cls(method)

    @property
    def is_reference(self) -> bool:
        """Whether it serves as a reference fit, and was not asked for by ``fit.jackknife()``."""
        return self.terms is not None

    def estimate(self, panel: Panel) -> Estimate:
        warm, long = self.inner.replace(start=self.spec.start), panel.sizes >= LEAST_PERIODS
        uncorrected = warm(panel)
        if not panel.weights[long[panel.entity]].any():  # as can happen in a resample
            return replace(uncorrected, unidentified=np.ones(len(panel.terms), bool))
        whole = panel if long.all() else _part(panel, long[panel.entity], "long")

        masks = _halves(panel, self.seed)
        halves = [_part(panel, masks[k], ("half", k, self.seed)) for k in (0, 1)]
        fits = [uncorrected if long.all() else warm(whole), *map(self.inner, halves)]
        extrapolate = _extrapolation(panel.weights, masks)
        corrected = self.inner.jackknifed(fits[0], fits[1:], extrapolate)
        lost = corrected.unreported  # the terms that a half does not identify
        wanted = np.ones_like(lost) if self.terms is None else self.terms
        params = np.where((wanted & ~lost)[:, None], corrected.params, uncorrected.params)
        lost = np.where(wanted, lost, uncorrected.unreported)
        parts = tuple(zip([whole, *halves], fits, strict=True))
        if panel.source.intercept and not wanted.all():
            levels = [_mean_fit(part, part.weights, fit.params) for part, fit in parts]
            offset = _mean_fit(panel, panel.weights, uncorrected.params - params)
            params[0] += np.nan_to_num(offset + extrapolate(*levels) - levels[0])
        matched = self._with_params(panel, uncorrected, params)
        corrected = replace(matched, details=corrected.details, unidentified=lost, objective=np.nan)
        return Jackknifed(**vars(corrected), parts=parts, extrapolate=extrapolate)

    def of_statistic(
        self, function: Callable[[Panel, Estimate], Array], estimate: Jackknifed
    ) -> Array:
        """Correct a function of the effects, such as their variance, for the noise in them.

        Each of the three fits takes the corrected coefficients, so a function of those alone keeps
        its value. This is Dhaene and Jochmans's correction of average effects.
        """
        fits = (
            (part, self._with_params(part, fit, estimate.params)) for part, fit in estimate.parts
        )
        return estimate.extrapolate(
            *(function(part, replace(fit, unidentified=estimate.unreported)) for part, fit in fits)
        )

    def refitter(self, panel: Panel) -> Refitter | None:
        """The coefficients of ``estimate`` from the inner method's refitters, if it has them."""
        of_all = self.inner.replace(start=self.spec.start).refitter(panel)
        if of_all is None:
            return None
        first, second = _halves(panel, self.seed)
        masks = {
            "long": first | second,
            ("half", 0, self.seed): first,
            ("half", 1, self.seed): second,
        }
        parts = []
        for key, mask in masks.items():
            refitter = of_all if mask.all() else self.inner.refitter(_part(panel, mask, key))
            if refitter is None:
                return None
            parts.append((mask, refitter))
        return partial(self._refit, panel, of_all, parts)

    def _refit(
        self,
        panel: Panel,
        of_all: Refitter,
        parts: list[tuple[Array, Refitter]],
        multipliers: Array,
    ) -> Refits:
        """``parts`` are the individuals that can be split, and then the two halves."""
        uncorrected, weights = of_all(multipliers), panel.weights * multipliers.T
        masks = np.array([mask for mask, _ in parts])
        fits = [uncorrected if of is of_all else of(multipliers[mask]) for mask, of in parts]
        with np.errstate(invalid="ignore"):  # a draw may have no individual that can be split
            extrapolate = _extrapolation(weights, masks[1:])
        params = extrapolate(*(fit.params for fit in fits))
        if self.terms is not None:
            params[~self.terms] = uncorrected.params[~self.terms]
        done = np.all([fit.done for fit in (uncorrected, *fits)], axis=0)
        if panel.source.intercept and self.terms is not None and not self.terms.all():
            pairs = zip(masks, fits, strict=True)
            levels = [_mean_fit(panel, weights * mask, fit.params) for mask, fit in pairs]
            offset = _mean_fit(panel, weights, uncorrected.params - params)
            params[0] += offset + extrapolate(*levels) - levels[0]
            done &= np.isfinite(params[0]).all(axis=0)
        return Refits(params, done)

    def __call__(self, panel: Panel) -> Estimate:
        """``estimate``, whose fits the inner method has already checked."""
        return self.estimate(panel)

    def _with_params(self, panel: Panel, fit: Estimate, params: Array) -> Estimate:
        """A fit with other params, and effects that keep each individual's mean fitted value."""
        change = coefficients(panel).fitted(np.nan_to_num(params - fit.params))
        blocks = dict(fit.blocks)
        if EFFECTS in blocks:
            mean, shared = panel.means(change), fit.effects.ndim == 1
            blocks[EFFECTS] = fit.effects - (mean @ self.spec.loss.weights if shared else mean)
        own_fit = None if fit.own_fit is None else fit.own_fit + panel.within(change)
        return replace(fit, params=params, blocks=blocks, own_fit=own_fit)

    def facts(self, panel: Panel, estimate: Estimate) -> dict[str, str]:
        facts = self.inner.facts(panel, estimate)
        if short := too_short(panel):
            facts["Too short to split"] = f"{short:,} of the individuals, left out of the slopes"
        return facts

    def notes(self, panel: Panel, estimate: Estimate) -> list[str]:
        return self.inner.notes(panel, estimate)


def _mean_fit(panel: Panel, weights: Array, params: Array) -> Array:
    """The mean of x'β by quantile. With weights by draw and row, it is by quantile and draw."""
    with np.errstate(invalid="ignore"):  # a draw may give these rows no weight
        means = (weights @ panel.source.X[panel.rows]).T / weights.sum(axis=-1)
    return np.einsum("j...,jk...->k...", means, params)


def too_short(panel: Panel) -> int:
    """How many individuals the jackknife leaves out of the slopes."""
    return int((panel.sizes < LEAST_PERIODS).sum())


def can_split(panel: Panel) -> bool:
    """Whether individuals that are long enough hold at least half of the informative rows."""
    sizes = panel.sizes[panel.sizes > 1]  # singletons never inform the slopes
    return bool(0 < sizes.sum() <= 2 * sizes[sizes >= LEAST_PERIODS].sum())


def variance_inflation(program: Program, seed: int) -> Array:
    """By term: about how many times the jackknife would multiply its variance.

    Within least squares is Σ a y, and its jackknife extrapolates the row weights a as it does the
    estimates. With independent errors, each variance is in proportion to Σ a².
    """
    panel, free = program.panel, replace(program, penalty=None)
    halves = _halves(panel, seed)
    masks = np.array([np.ones(len(panel.y), bool), halves.any(axis=0), *halves])
    regressions = [WithinRegression(free.on(panel.keep(mask))) for mask in masks]
    extrapolate, p = _extrapolation(panel.weights, halves), len(panel.terms)

    def factors(contrasts: Array) -> Array:
        a = np.zeros((len(masks), len(panel.y), contrasts.shape[1]))
        for k, (mask, regression) in enumerate(zip(masks, regressions, strict=True)):
            a[k, mask] = regression.weights[:, None] * regression.row_weights(contrasts)
        before, after = (a[0] ** 2).sum(axis=0), (extrapolate(*a[1:]) ** 2).sum(axis=0)
        return np.maximum(after / np.where(before > 0, before, np.inf), 1)

    batches = np.array_split(np.eye(p), 1 + p // TERMS_AT_ONCE, axis=1)
    return np.concatenate([factors(contrasts) for contrasts in batches])


def _extrapolation(weights: Array, halves: Array) -> Extrapolation:
    """The corrected value as a function of b, b₁ and b₂, for these row weights and halves."""
    weights = weights * halves.any(axis=0)
    length = weights @ halves.mean(axis=0) / weights.sum(axis=-1)  # ½ at even T
    return partial(_corrected, length=length)


def _corrected(b: Array, b1: Array, b2: Array, length: float) -> Array:
    return b - ((b1 + b2) / 2 - b) * length / (1 - length)


def _halves(panel: Panel, seed: int) -> Array:
    """Masks of the first and of the last half of the rows of each individual that can be split."""
    t, T = panel.place, panel.sizes[panel.entity]
    if not panel.source.chronological:  # the rows are then sorted by outcome
        keys = np.empty(len(t))
        keys[canonical_rows(panel)] = np.random.default_rng(seed).random(len(t))
        t = t[np.lexsort([keys, panel.entity]).argsort()]
    return np.array([t < (T + 1) // 2, t >= T // 2]) & (T >= LEAST_PERIODS)


def _part(panel: Panel, mask: Array, key: Hashable) -> Panel:
    """``panel.keep(mask)``. Weighted draws share one such part, and so its compiled problem."""
    original = panel.original
    if key not in original.cache:
        original.cache[key] = original.keep(mask)
    part = original.cache[key]
    return part if panel.multipliers is None else part.reweighted(panel.multipliers[mask])


def _require_halves(panel: Panel) -> None:
    if not panel.source.chronological or panel.sizes.max() < LEAST_PERIODS:
        raise InferenceError(
            "The jackknife needs four or more periods in a known order: give the model a time= "
            "of numbers, dates or an ordered Categorical."
        )
    if not can_split(panel):
        short = too_short(panel) - (panel.sizes == 1).sum()
        raise InferenceError(
            f"{short:,} individuals with two or three periods are too short to split, and they "
            "hold most of the data. To correct a fit of the other "
            f"{panel.n_entities - too_short(panel):,} alone, drop them first."
        )
