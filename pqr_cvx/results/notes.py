"""The notes on a fit, which both summaries and regression tables print.

Each function returns the sentences that apply, and often none. ``shown`` maps the terms that are
printed to their labels, so that no note mentions a term that the reader cannot see.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from pqr_cvx import tolerances
from pqr_cvx.arrays import Array
from pqr_cvx.errors import InferenceError
from pqr_cvx.identification.null_space import free_by_quantile
from pqr_cvx.inference import clusters, shared_effects
from pqr_cvx.inference.intervals import UNIDENTIFIED, Uncertainty
from pqr_cvx.inference.jackknife import Jackknife
from pqr_cvx.model.blocks import EFFECTS, PARAMS
from pqr_cvx.results import prediction
from pqr_cvx.validation import LEVEL, listing

if TYPE_CHECKING:
    from pqr_cvx.results.result import Result

# Our own thresholds. Each trades a missed warning against a needless one.
FEW_ROWS = 10  # beyond a quantile, below which normal approximations are poor
FEW_DF = 10  # below which the t distribution is far from the normal
LONG_PANEL = 30  # periods, from which the bias in a lagged outcome is under 0.07
MOST_LISTED = 50  # terms that a note on identification names, before it counts the rest

Labels = Mapping[str, str]


# On the estimates


def identification(fit: Result, shown: Labels) -> list[str]:
    """The terms that the data alone do not identify, and what became of them."""
    terms, sample = np.array(fit.panel.terms), fit.sample
    where = " in one half of the panel, or both" if isinstance(fit.method, Jackknife) else ""
    centring = (
        "The effects absorb the common level of these terms, so their coefficients are "
        f"differences from their mean over the {fit.loss.estimand}s"
    )
    cases: dict[str, Iterable[str]] = {
        "Identified only by the penalty": fit.rests_on_penalty,
        f"Not identified{where}": terms[fit.estimate.unreported],
        "Dropped as absorbed or collinear": (*sample.constant_terms, *sample.dropped_terms),
        centring: terms[list(fit.method.spec.centred)],
    }
    notes = []
    for case, names in cases.items():
        if labels := [shown[name] for name in names if name in shown]:
            notes.append(f"{case}: {listing(labels, MOST_LISTED)}.")
    return notes


def non_uniqueness(fit: Result) -> list[str]:
    """The identified terms whose coefficients differ between optima."""
    if fit.estimate.solution is None:
        return []
    not_unique = fit.estimate.solution.not_unique & ~fit.estimate.unreported
    if not not_unique.any():
        return []
    names = listing(np.array(fit.panel.terms)[not_unique])
    return [f"Not unique, as other values fit equally well: {names}."]


def extreme_quantiles(fit: Result) -> list[str]:
    """The quantiles that have too few rows beyond them: in all, or for each individual's effect."""
    if not fit.loss.estimates_quantiles:
        return []
    taus = fit.loss.quantiles
    tails = np.minimum(taus, 1 - taus)
    notes = [
        f"Only about {beyond:.2g} of {fit.nobs} rows lie beyond τ = {tau:g}."
        for tau, beyond in zip(taus, fit.nobs * tails, strict=True)
        if beyond < FEW_ROWS
    ]
    by_quantile = [block.name for block in free_by_quantile(fit.program)]
    if fit.method.solves_one_program and EFFECTS in by_quantile:
        T = _typical_length(fit)
        if len(extreme := taus[T * tails < 1 - tolerances.ROUNDING]):
            notes.append(
                f"τ = {listing(f'{tau:g}' for tau in extreme)} is too extreme for T = {T}: an "
                "individual with so few rows has under one beyond the quantile to fix its effect."
            )
    return notes


def dynamic_bias(fit: Result) -> list[str]:
    """Nickell's (1981) bias in a lagged outcome beside fixed effects, unless it is instrumented.

    For a coefficient ρ, the bias is about (1 + ρ) / T (Hahn and Kuersteiner 2002). Under normal
    errors, the median's standard error is about √(π/2 × (1 - ρ²) / nT). Our rule leaves the note
    out of a long panel in which the bias is the smaller.
    """
    instrumented = [fit.panel.terms[j] for j in fit.panel.source.endogenous]
    lagged = [term for term in fit.sample.lagged_outcome if term not in instrumented]
    if not lagged or not fit.program.has_free_effects:
        return []
    n, T = fit.n_entities, _typical_length(fit)
    rho = fit.params.loc[lagged].sum(skipna=False).max()  # at the most persistent quantile
    if T >= LONG_PANEL and ((1 + rho) / T) ** 2 < np.pi / 2 * (1 - rho**2) / (n * T):
        return []
    remedy = "Use .jackknife(), or InstrumentalQR with a lagged regressor."
    if isinstance(fit.method, Jackknife):
        remedy = "The jackknife removes that only if both halves have the same dynamics."
    return [
        f"With fixed effects, a lagged outcome ({listing(lagged)}) is biased by order 1/T. {remedy}"
    ]


def _typical_length(fit: Result) -> int:
    """T for the individual of the median row. Singletons do not count, as they move no slope."""
    sizes = np.sort(fit.panel.sizes)
    rows_so_far = np.cumsum(sizes * (sizes > 1))
    return int(sizes[rows_so_far.searchsorted(rows_so_far[-1] / 2)])


def unequal_spreads(fit: Result, only_if_found: bool = False) -> list[str]:
    """Whether individuals' spreads follow a regressor, where the quantiles share the effects."""
    if not (fit.method.spec.location_shift and prediction.has_conditional_fit(fit)):
        return []
    premise = "Shared effects assume that individuals differ in level, not in spread."
    try:
        moments = shared_effects.moments(fit.panel, fit.estimate, fit.sample.lagged_outcome)
        suspects = moments.suspects()
    except InferenceError as reason:
        return [] if only_if_found else [f"{premise} That was not checked. {reason}"]
    if suspects:
        return [
            f"{premise} Here their spread follows their mean of {listing(suspects)}, which biases "
            'the outer quantiles. Use LocationScale, or PanelQR with effects="by_quantile" or '
            "correlated=True."
        ]
    return [] if only_if_found else [f"{premise} No spread was found to follow a regressor's mean."]


# On the standard errors


def standard_errors(fit: Result, shown: Labels) -> list[str]:
    """Which standard errors are withheld or imprecise, and what the others leave out."""
    uncertainty = fit.uncertainty
    if uncertainty is None:
        return []
    labels = {j: shown[term] for j, term in enumerate(fit.panel.terms) if term in shown}
    return [
        *_withheld(fit, uncertainty, labels),
        *_imprecise(fit, uncertainty, labels),
        *_common_shocks(fit, uncertainty, labels),
        *_penalized_slopes(fit, labels),
    ]


def _withheld(fit: Result, uncertainty: Uncertainty, labels: Mapping[int, str]) -> list[str]:
    """One note for each reason. Terms that are not identified have a note already."""
    reasons = uncertainty.coefficients.reasons.reshape(fit.estimate.params.shape)
    concerned: dict[str, list[str]] = {}
    for j, label in labels.items():
        for reason in dict.fromkeys(reasons[j]):
            if reason and reason != UNIDENTIFIED:
                where = reasons[j] == reason
                taus = ", ".join(map(str, fit.loss.quantiles[where]))
                name = label if where.all() else f"{label} (τ = {taus})"
                concerned.setdefault(reason, []).append(name)
    notes = []
    for reason, names in concerned.items():
        clause = reason if len(names) == 1 else re.sub(r"\bit\b", "each", reason, count=1)
        notes.append(f"No standard error or p-value for {listing(names)}, because {clause}.")
    return notes


def _imprecise(fit: Result, uncertainty: Uncertainty, labels: Mapping[int, str]) -> list[str]:
    """The terms whose standard errors rest on fewer draws, or have few degrees of freedom."""
    table = uncertainty.coefficients

    def least_by_term(values: Array) -> Array:
        given = np.where(table.reasons == "", values, np.inf)
        return given.reshape(fit.estimate.params.shape).min(axis=1)

    draws, df = least_by_term(table.covariance.counts), least_by_term(table.df)
    all_draws, reps, notes = table.covariance.counts.max(), uncertainty.reps, []
    if names := [f"{labels[j]} ({draws[j]:.0f} of {reps})" for j in labels if draws[j] < all_draws]:
        notes.append(
            f"Resting on fewer draws, as the others could not identify them: {listing(names)}. "
            'scheme="weights" loses none.'
        )
    if names := [f"{labels[j]} ({df[j]:.1f})" for j in labels if df[j] < FEW_DF]:
        notes.append(f"Few degrees of freedom, from few clusters or draws: {listing(names)}.")
    return notes


def _common_shocks(fit: Result, uncertainty: Uncertainty, labels: Mapping[int, str]) -> list[str]:
    """The regressors that vary only over time, unless the clusters contain whole periods."""
    panel, clusterings = fit.panel, uncertainty.clusterings
    is_aggregate = clusters.varies_only_over_time(panel)
    aggregate = [panel.terms[j] for j in labels if is_aggregate[j]]
    if not aggregate or any(c.independent.contain(panel.period) for c in clusterings):
        return []
    assert panel.source.period_labels is not None
    names = listing(dict.fromkeys(LEVEL.sub("", term) for term in aggregate))
    return [
        f"Varying only over time: {names}. These errors leave out shocks common to a period, "
        f'so theirs may be far too small. Add "{panel.source.period_labels.name}" to cluster=.'
    ]


def _penalized_slopes(fit: Result, labels: Mapping[int, str]) -> list[str]:
    if PARAMS not in fit.program.penalized:
        return []
    note = (
        "The slopes are penalized. Their errors show how the penalized estimates vary, and leave "
        "out the shrinkage bias, so intervals need not cover the true slopes."
    )
    if (fit.estimate.reported[list(labels)] == 0).any():
        note += " A slope of zero is no evidence of no effect."
    return [note]
