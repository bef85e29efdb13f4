"""The notes on a fit, which both summaries and regression tables print.

Each function returns the sentences that apply, and often none. ``shown`` maps the terms that are
printed to their labels, and ``columns`` has the positions of the printed quantiles, so that no
note mentions what the reader cannot see.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from pqr_cvx import tolerances
from pqr_cvx.arrays import Array, lies_within
from pqr_cvx.identification.null_space import free_by_quantile
from pqr_cvx.inference import clusters
from pqr_cvx.inference.intervals import UNIDENTIFIED, Uncertainty
from pqr_cvx.inference.jackknife import Jackknife
from pqr_cvx.model.blocks import EFFECTS
from pqr_cvx.report import tables
from pqr_cvx.report.tables import Advice
from pqr_cvx.validation import LEVEL, listing

if TYPE_CHECKING:
    from pqr_cvx.results.result import Result

# Our own thresholds. Each trades a missed warning against a needless one.
FEW_ROWS = 10  # with fewer rows beyond a quantile, normal approximations are poor
FEW_DF = 10  # with fewer degrees of freedom, the t distribution is far from the normal
# A note shows an estimate beside its reference if they differ by more than ``FAR_APART`` of the
# reference's standard errors, or if only the reference prevents rejection in a test of this size.
FAR_APART = 2
SIZE = 0.05
# Period shocks may invalidate a standard error if this share of the regressor's variance, or more,
# is common to periods.
COMMON_SHARE = 0.1
ALL_COMMON = 0.99  # the share above which a term is a function of the period
MOST_LISTED = 50  # terms that a note on identification names, before it counts the rest

CONVENTIONAL = "Intervals and stars are conventional: they allow for no bias."

Labels = Mapping[str, str]
Columns = list[int]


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


def _typical_length(fit: Result) -> int:
    """T for the individual of the median row. Singletons do not count, as they move no slope."""
    sizes = np.sort(fit.panel.sizes)
    rows_so_far = np.cumsum(sizes * (sizes > 1))
    return int(sizes[rows_so_far.searchsorted(rows_so_far[-1] / 2)])


# On the bias


def reference_changes(fit: Result) -> str:
    """How the reference fit differs from this one, or nothing if there is none."""
    has_reference = fit.uncertainty and fit.uncertainty.reference
    return listing(fit.bias_correction.changes) if fit.bias_correction and has_reference else ""


def reference_note(fit: Result) -> list[str]:
    """Whether the intervals and stars allow for bias, and how."""
    if fit.uncertainty and fit.uncertainty.is_conventional:
        return [CONVENTIONAL]
    if fit.bias_correction is None:
        return ["This is a reference fit. Its intervals and stars allow for no further bias."]
    if changes := reference_changes(fit):
        return [f"Intervals and stars also allow for a reference fit, with {changes}."]
    if fit.bias_correction.remaining:  # ``bias`` says why
        return []
    return ["There is no reference fit: intervals and stars allow for no bias."]


def bias(fit: Result, shown: Labels, columns: Columns, digits: int) -> list[str]:
    """The terms for which the reference fit matters most, and those that it leaves out."""
    if fit.uncertainty is None or fit.bias_correction is None:
        return []
    terms, table, notes = np.array(fit.panel.terms), fit.uncertainty.coefficients, []
    remaining = dict(fit.bias_correction.remaining)
    given = _by_term(fit, table.reasons, columns) == ""
    if table.reference:
        notes += _both_estimates(fit, shown, columns, digits)
        lacking = (given & (_by_term(fit, table.reference.reasons, columns) != "")).any(axis=1)
        remaining = {bias: where & ~lacking for bias, where in remaining.items()}
        remaining["any bias, as the reference fit gives no estimate or no error"] = lacking
    for cause, where in remaining.items():
        if names := [shown[term] for term in terms[where & given.any(axis=1)] if term in shown]:
            notes.append(f"For {listing(names)}, no reference allows for {cause}.")
    return notes


def _by_term(fit: Result, values: Array, columns: Columns) -> Array:
    """A value for each coefficient, as terms by the quantiles that are shown."""
    return values.reshape(fit.estimate.params.shape)[:, columns]


def _both_estimates(fit: Result, shown: Labels, columns: Columns, digits: int) -> list[str]:
    """The slopes that are far from their reference, by likely cause, and others that lose stars."""
    assert fit.bias_correction and fit.uncertainty
    table, shifts = fit.uncertainty.coefficients, fit.bias_correction.shifts
    assert table.reference
    own, other = (e.reported[:, columns] for e in (fit.estimate, fit.bias_correction.estimate))
    errors = _by_term(fit, table.reference.std_errors, columns)
    gaps = np.nan_to_num(np.abs(own - other) / errors)
    alone = replace(table, reference=None).pvalues
    overturned = _by_term(fit, (alone < SIZE) & (table.pvalues >= SIZE), columns)

    def both(j: int, k: np.intp) -> str:
        where = f" at {fit.loss.headings[columns[k]]}" if len(fit.loss.labels) > 1 else ""
        ours, theirs, error = (tables.number(b[j, k], digits) for b in (own, other, errors))
        return f"{shown[fit.panel.terms[j]]}{where} ({ours} against {theirs}, s.e. {error})"

    far: dict[str, list[str]] = {}
    unstarred = []
    for j, term in enumerate(fit.panel.terms):
        if term not in shown or j < fit.panel.source.intercept:
            continue
        if gaps[j].max() > FAR_APART:
            k = gaps[j].argmax()
            cause = max(shifts, key=lambda bias: abs(shifts[bias][j, columns[k]]))
            far.setdefault(cause, []).append(both(j, k))
        elif overturned[j].any():
            unstarred.append(both(j, np.where(overturned[j], gaps[j], -1).argmax()))
    notes = [
        f"Far from the reference fit: {listing(slopes)}. The likely cause is {cause}."
        for cause, slopes in far.items()
    ]
    if unstarred:
        notes.append(f"Not significant at {SIZE:.0%} in the reference fit: {listing(unstarred)}.")
    return notes


# On the standard errors


def standard_errors(fit: Result, shown: Labels, columns: Columns) -> list[str]:
    """Which standard errors are withheld or imprecise, and what the others leave out."""
    uncertainty = fit.uncertainty
    if uncertainty is None:
        return []
    labels = {j: shown[term] for j, term in enumerate(fit.panel.terms) if term in shown}
    return [
        *_withheld(fit, uncertainty, labels, columns),
        *_imprecise(fit, uncertainty, labels, columns),
        *_common_shocks(fit, uncertainty, labels),
    ]


def _withheld(
    fit: Result, uncertainty: Uncertainty, labels: Mapping[int, str], columns: Columns
) -> list[str]:
    """One note for each reason. Terms that are not identified have a note already."""
    reasons = _by_term(fit, uncertainty.coefficients.reasons, columns)
    concerned: dict[str, list[str]] = {}
    for j, label in labels.items():
        for reason in dict.fromkeys(reasons[j]):
            if reason and reason != UNIDENTIFIED:
                where = reasons[j] == reason
                taus = ", ".join(map(str, fit.loss.quantiles[columns][where]))
                name = label if where.all() else f"{label} (τ = {taus})"
                concerned.setdefault(reason, []).append(name)
    notes = []
    for reason, names in concerned.items():
        clause = reason if len(names) == 1 else re.sub(r"\bit\b", "each", reason, count=1)
        notes.append(f"No standard error or p-value for {listing(names)}, because {clause}.")
    return notes


def _imprecise(
    fit: Result, uncertainty: Uncertainty, labels: Mapping[int, str], columns: Columns
) -> list[str]:
    """The terms whose standard errors rest on fewer draws, or have few degrees of freedom."""
    table = uncertainty.coefficients

    def least_by_term(values: Array) -> Array:
        given = np.where(table.reasons == "", values, np.inf)
        return _by_term(fit, given, columns).min(axis=1)

    draws, df = least_by_term(table.covariance.counts), least_by_term(table.df)
    all_draws, reps, notes = table.covariance.counts.max(), uncertainty.reps, []
    if names := [f"{labels[j]} ({draws[j]:.0f} of {reps})" for j in labels if draws[j] < all_draws]:
        notes.append(
            f"Resting on fewer draws, as the others could not identify them: {listing(names)}."
        )
        notes.append(Advice('The bootstrap with scheme="weights" loses none.'))
    if names := [f"{labels[j]} ({df[j]:.1f})" for j in labels if df[j] < FEW_DF]:
        notes.append(f"Few degrees of freedom, from few clusters or draws: {listing(names)}.")
    return notes


def _common_shocks(fit: Result, uncertainty: Uncertainty, labels: Mapping[int, str]) -> list[str]:
    """The regressors that are partly common to a period, unless errors or effects allow for it."""
    panel, program = fit.panel, fit.program
    if panel.source.period_labels is None or panel.n_entities < 2:
        return []
    period, dummies = panel.period, clusters.period_dummies(panel)
    by_period = [c.independent.contain(period) for c in uncertainty.clusterings]
    effects = [lies_within(b.design.codes, period) for b in program.free if b.design.values is None]
    if any(by_period + effects) or dummies.sum() >= max(len(np.unique(period)) - 2, 1):
        return []
    within = EFFECTS in program.layout.shapes
    nonzero = np.ravel((panel.source.X != 0).sum(axis=0))
    widespread = nonzero >= COMMON_SHARE * np.bincount(period).max()  # rare dummies cannot be
    shares = {
        j: clusters.share_common_to_periods(panel, j, within)
        for j in labels
        if widespread[j] and not dummies[j]
    }
    common = [
        LEVEL.sub("", panel.terms[j]) if LEVEL.search(panel.terms[j]) else labels[j]
        for j, share in shares.items()
        if share >= COMMON_SHARE
    ]
    if not common:
        return []
    names = listing(dict.fromkeys(common))
    cluster = f'"{panel.source.period_labels.name}" to cluster='
    absorbed = max(shares.values()) > ALL_COMMON  # period effects would leave no such term
    return [
        f"Much of the variation in {names} is common to a period. These errors leave out shocks to "
        "a period, and so may be far too small.",
        Advice(f"Add {cluster}." if absorbed else f"Add period effects, or add {cluster}."),
    ]
