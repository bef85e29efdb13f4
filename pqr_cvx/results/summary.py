"""The summary of one fit: a header that describes it, the coefficients, and notes."""

from __future__ import annotations

from numbers import Real
from typing import TYPE_CHECKING

import numpy as np

from pqr_cvx.model.blocks import EFFECTS, PARAMS
from pqr_cvx.report import tables
from pqr_cvx.report.tables import Advice
from pqr_cvx.results import notes, prediction, regression_table

if TYPE_CHECKING:
    from pqr_cvx.results.result import Result

MOST_ZEROS = 20  # past this many, the slopes that a penalty has set to zero are not listed


def build(fit: Result, digits: int) -> tables.Table:
    """The table that ``Result.summary`` returns."""
    listed, omission = np.array(fit.panel.terms), []
    if PARAMS in fit.program.penalized and fit.zero_slopes > MOST_ZEROS:
        listed = listed[(fit.estimate.reported != 0).any(axis=1)]
        omission = [f"The {fit.zero_slopes:,} slopes that are zero are not shown."]
    shown = {term: term for term in listed.tolist()}

    columns = [("", tau) for tau in fit.loss.labels]
    body = regression_table.coefficient_rows({"": fit.tidy()}, columns, shown, digits, stars=True)
    footer = []
    if prediction.has_conditional_fit(fit):
        r2 = [tables.number(round(value, digits), digits) for value in fit.pseudo_r2]
        footer = [[fit.loss.fit_name, *r2]]
    facts = _sample_facts(fit) | _model_facts(fit) | _extra_facts(fit) | _solution_facts(fit)
    return tables.Table(
        header=[["", *fit.loss.headings]],
        body=body,
        footer=footer,
        notes=[*omission, *_notes(fit, shown, digits)],
        title=fit.loss.worded(fit.method.spec.name),
        facts=list((facts | fit.method.facts(fit.panel, fit.estimate)).items()),
    )


def _notes(fit: Result, shown: dict[str, str], digits: int) -> list[str]:
    sample = fit.sample
    dropped = {term: term for term in (*sample.constant_terms, *sample.dropped_terms)}
    on_estimates = [
        *notes.identification(fit, shown | dropped),
        *notes.non_uniqueness(fit),
        *notes.extreme_quantiles(fit),
        *fit.method.notes(fit.panel, fit.estimate),
    ]
    if fit.uncertainty is None:
        return [*on_estimates, Advice("For standard errors, call .bootstrap() on this result.")]
    description, columns = fit.uncertainty.description, list(range(len(fit.loss.labels)))
    on_draws = [f"Standard errors in parentheses: {description}."]
    if fit.method.spec.selection_note and description.endswith(fit.method.spec.draws_note):
        on_draws.append(Advice("choice.bootstrap() repeats the choice of λ."))
    return [
        *on_estimates,
        *on_draws,
        *notes.reference_note(fit),
        *notes.bias(fit, shown, columns, digits),
        *notes.standard_errors(fit, shown, columns),
        tables.STAR_NOTE,
    ]


def _sample_facts(fit: Result) -> dict[str, str]:
    sample, sizes = fit.sample, fit.panel.sizes
    rows, shortest, longest = f"{fit.nobs:,}", sizes.min(), sizes.max()
    if sample.entity is not None:
        T = longest if shortest == longest else f"{shortest} to {longest} (mean {sizes.mean():.1f})"
        rows += f": n = {fit.n_entities:,} ({sample.entity}), T = {T}"
    causes = (
        (sample.missing_rows, "row", "missing values"),
        (sample.lagless_rows, "row", "no lag or lead"),
        (sample.weightless_rows, "row", "zero weight"),
        (sample.dropped_entities, "individual", "no row left"),
    )
    dropped = [f"{_counted(count, unit)} with {cause}" for count, unit, cause in causes if count]
    facts = {"Outcome": sample.outcome, "Rows": rows, "Dropped": ", ".join(dropped) or "none"}
    if sample.weights is not None:
        facts["Weights"] = str(sample.weights)
    if shortest == 1 < longest:
        facts["Singletons"] = _counted(int((sizes == 1).sum()), "individual")
        if fit.program.has_free_effects and fit.method.spec.conditional:
            facts["Singletons"] += ", with no bearing on the slopes"
    return facts


def _counted(count: int, unit: str) -> str:
    return f"{count:,} {unit}" if count == 1 else f"{count:,} {unit}s"


def _model_facts(fit: Result) -> dict[str, str]:
    loss, program, facts = fit.loss, fit.program, {}
    several_quantiles = len(loss.labels) > 1
    if fit.panel.factors:
        blocks = []
        for block in program.effect_blocks:
            shared, kind = fit.estimate.sharing.get(block.name), ""
            if several_quantiles and shared is not None:
                kind = ", shared" if shared else loss.worded(", by quantile")
            blocks.append(f"{block.title} ({block.size:,}{kind})")
        facts["Effects"] = ", ".join(blocks)
    if loss.description:
        facts["Loss"] = loss.description

    takes_penalty = fit.method.solves_one_program or fit.penalty is not None
    if takes_penalty:
        facts["Penalty"] = "none" if fit.penalty is None else repr(fit.penalty)
        if program.constraints:
            facts["Penalty"] += ", with constraints"
    # Without any of these, each quantile is a separate problem, and its weight changes nothing.
    coupled = any(fit.method.spec.sharing.values()) or program.active or program.constraints
    if several_quantiles and coupled and (takes_penalty or np.ptp(loss.weights)):
        facts[loss.worded("Quantile weights")] = ", ".join(f"{w:.3g}" for w in loss.weights)
    return facts


def _extra_facts(fit: Result) -> dict[str, str]:
    """The estimator's extras that are a number, or a number for each quantile."""
    facts = {}
    for name, value in fit.estimate.extras.items():
        by_quantile = isinstance(value, dict) and list(value) == list(fit.loss.labels)
        values = list(value.values()) if by_quantile else [value]
        if all(isinstance(number, Real) for number in values):
            facts[str(name)] = ", ".join(f"{number:.6g}" for number in values)
    return facts


def _solution_facts(fit: Result) -> dict[str, str]:
    facts, penalized = {}, fit.program.penalized
    for name, values in fit.estimate.blocks.items():
        if name in penalized and (zeros := fit.zero_levels(name)):
            label = "Zero effects" if name == EFFECTS else f"Zeros in {name}"
            facts[label] = f"{zeros:,} of {len(values):,}"
    if PARAMS in penalized and fit.zero_slopes:
        slopes = len(fit.panel.terms) - fit.panel.source.intercept
        facts["Zero slopes"] = f"{fit.zero_slopes:,} of {slopes:,}"
    if len(fit.loss.labels) > 1 and prediction.has_conditional_fit(fit):
        facts[fit.loss.worded("Crossing quantiles")] = f"{fit.crossing_share:.2%} of rows"
    if stats := fit.solver_stats:
        objective = "" if np.isnan(fit.objective) else f", objective {fit.objective:.8g}"
        facts["Solver"] = stats.solver + objective
        if not stats.certified:
            facts["Accuracy"] = f"not certified; checked to a relative {stats.accuracy:.0e}"
    return facts
