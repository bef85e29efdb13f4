"""What a summary says about a fit, beyond its coefficients and their errors."""

import numpy as np

from pqr_cvx.identification import normalise
from pqr_cvx.inference.jackknife import Jackknife
from pqr_cvx.model.blocks import EFFECTS, PARAMS
from pqr_cvx.report import numbers, tables
from pqr_cvx.results import biases
from pqr_cvx.results.column import Column
from pqr_cvx.results.point import PointEstimates
from pqr_cvx.validation import listing

FEW_ROWS = 10
MOST_ZEROS = 20  # slopes that a penalty has removed are listed up to this many


def table(
    fit: PointEstimates, columns: list[Column], on_errors: list[str], digits: int
) -> tables.Table:
    """The summary. ``on_errors`` are the notes on its standard errors."""
    shown, hidden = np.ones(len(fit.panel.terms), bool), []
    if PARAMS in fit._model.penalized and fit.zero_slopes > MOST_ZEROS:
        shown = (fit.estimate.reported != 0).any(axis=1)
        hidden = [f"The {fit.zero_slopes:,} slopes that are zero are not shown."]
    terms = {term: term for term, show in zip(fit.panel.terms, shown, strict=True) if show}
    r2 = [numbers.number(round(value, digits) + 0.0, digits) for value in fit._pseudo_r2.tolist()]
    return tables.Table(
        header=[["", *(column.name for column in columns)]],
        body=numbers.coefficient_rows([c.entries for c in columns], terms, digits, stars=True),
        footer=[[fit.loss.fit_name, *r2]] if fit._predicts else [],
        notes=[*hidden, *notes(fit), *on_errors],
        title=fit.loss.worded(fit.method.name),
        facts=list(facts(fit).items()),
    )


def _counted(count: int, unit: str) -> str:
    return f"{count:,} {unit}" if count == 1 else f"{count:,} {unit}s"


def facts(fit: PointEstimates) -> dict[str, str]:
    stated = _on_the_sample(fit) | _on_the_model(fit) | _on_zeros(fit)
    if len(fit.loss.weights) > 1:
        if fit.method.one_step or fit.penalty is not None or np.ptp(fit.loss.weights):
            weights = ", ".join(f"{w:.3g}" for w in fit.loss.weights)
            stated[fit.loss.worded("Quantile weights")] = weights
        if fit._predicts:
            stated[fit.loss.worded("Crossing quantiles")] = f"{fit.crossing_share:.2%} of rows"
    if fit.estimate.solution:
        objective = "" if np.isnan(fit.objective) else f", objective {fit.objective:.8g}"
        stated["Solver"] = fit.solver + objective
    return stated | fit.method.facts(fit.panel, fit.estimate)


def _on_the_sample(fit: PointEstimates) -> dict[str, str]:
    sample, sizes = fit.sample, fit.panel.sizes
    rows, low, high = f"{fit.nobs:,}", sizes.min(), sizes.max()
    if sample.entity is not None:
        T = f"{low}" if low == high else f"{low} to {high} (mean {sizes.mean():.1f})"
        rows += f": n = {fit.n_entities:,} ({sample.entity}), T = {T}"
    losses = (
        (sample.missing_rows, "row", "missing values"),
        (sample.lagless_rows, "row", "no lag or lead"),
        (sample.weightless_rows, "row", "zero weight"),
        (sample.dropped_entities, "individual", "no row left"),
    )
    dropped = [f"{_counted(count, unit)} with {cause}" for count, unit, cause in losses if count]
    stated = {"Outcome": sample.outcome, "Rows": rows, "Dropped": ", ".join(dropped) or "none"}
    if sample.weights is not None:
        stated["Weights"] = str(sample.weights)
    if sample.entity is not None and low == 1 < high:
        stated["Seen once"] = _counted(int((sizes == 1).sum()), "individual")
        if fit._model.has_free_effects:
            stated["Seen once"] += ", with no bearing on the slopes"
    return stated


def _on_the_model(fit: PointEstimates) -> dict[str, str]:
    stated, several = {}, len(fit.loss.weights) > 1
    if fit.panel.factors:
        described = []
        for block in fit._model.effect_blocks:
            how = ", shared" if block.shared else fit.loss.worded(", by quantile")
            described.append(f"{block.title} ({block.size:,}{how if several else ''})")
        stated["Effects"] = ", ".join(described)
    if fit.loss.description:
        stated["Loss"] = fit.loss.description
    if fit.method.one_step or fit.penalty is not None:
        stated["Penalty"] = "none"
        if fit.penalty is not None:
            lams = ", ".join(f"{part.lam:.6g}" for part in fit.penalty.parts)
            stated["Penalty"] = f"{fit.penalty!r}, λ = {lams}"
        if fit.method.constraints:
            stated["Penalty"] += ", with constraints"
    return stated


def _on_zeros(fit: PointEstimates) -> dict[str, str]:
    stated, penalized = {}, fit._model.penalized
    for name, values in fit.estimate.blocks.items():
        if name in penalized and (zeros := fit._zeros(values)):
            label = "Zero effects" if name == EFFECTS else f"Zeros in {name}"
            stated[label] = f"{zeros:,} of {len(values):,}"
    if PARAMS in penalized and fit.zero_slopes:
        slopes = len(fit.panel.terms) - fit.panel.source.intercept
        stated["Zero slopes"] = f"{fit.zero_slopes:,} of {slopes:,}"
    return stated


def notes(fit: PointEstimates) -> list[str]:
    own = fit.method.notes(fit.panel, fit.estimate)
    return [
        *_on_terms(fit),
        *_on_quantiles(fit),
        *biases.lagged_outcome(fit),
        *biases.unequal_spreads(fit),
        *own,
    ]


def _on_terms(fit: PointEstimates) -> list[str]:
    terms, lines = np.array(fit.panel.terms), []
    arbitrary = fit.estimate.unreported
    if resting := fit.rests_on_penalty:
        lines.append(f"Identified only by the penalty: {listing(resting, 50)}.")
    if arbitrary.any():
        where = " in one half of the panel, or both" if isinstance(fit.method, Jackknife) else ""
        lines.append(f"Not identified{where}: {listing(terms[arbitrary])}.")
    if dropped := (*fit.sample.constant_terms, *fit.sample.dropped_terms):
        lines.append(f"Dropped as absorbed or collinear: {listing(dropped, 50)}.")
    if centred := list(fit.method.centred):
        lines.append(
            "The effects absorb the common level of these terms, so their coefficients are "
            f"differences from their mean over the {fit.loss.estimand}s: {listing(terms[centred])}."
        )
    if fit.estimate.solution:
        several = fit.estimate.solution.not_unique & ~arbitrary
        if several.any():
            lines.append(
                f"Not unique, as other values fit equally well: {listing(terms[several])}."
            )
    return lines


def _on_quantiles(fit: PointEstimates) -> list[str]:
    if not fit.loss.estimates_quantiles:
        return []
    lines, taus = [], fit.loss.quantiles
    tails = np.minimum(taus, 1 - taus)
    for tau, beyond in zip(taus, fit.nobs * tails, strict=True):
        if beyond < FEW_ROWS:
            lines.append(f"Only about {beyond:.2g} of {fit.nobs} rows lie beyond τ = {tau:g}.")
    own = [block.name for block in normalise.by_quantile(fit._model)]
    if fit.method.one_step and EFFECTS in own:
        T = float(np.median(fit.panel.sizes[fit.panel.sizes > 1]))
        if len(extreme := taus[T * tails < 1 - 1e-9]):
            lines.append(
                f"τ = {listing(f'{tau:g}' for tau in extreme)} is too extreme for T = {T:g}: each "
                "effect sits on its individual's outermost row, so any τ past 1/T fits alike."
            )
    return lines
