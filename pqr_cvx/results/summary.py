"""What a summary says about a fit, beyond its coefficients."""

import numpy as np

from pqr_cvx.arguments import listing
from pqr_cvx.inference.uncertainty import Uncertainty
from pqr_cvx.losses import CheckLoss
from pqr_cvx.report import tables
from pqr_cvx.results.column import Column
from pqr_cvx.results.point import PointEstimates

FEW_ROWS = 10


def table(
    fit: PointEstimates,
    columns: list[Column],
    spread: Uncertainty | None,
    stated: list[tuple[str, str]],
    digits: int,
) -> tables.Table:
    terms = {term: term for term in fit.sample.panel.terms}
    name = "Pseudo-R²" if isinstance(fit.program.loss, CheckLoss) else "R²"
    return tables.Table(
        header=[["", *(column.name for column in columns)]],
        body=tables.coefficient_rows([c.frame for c in columns], terms, digits, stars=True),
        footer=[[name, *(tables.number(round(r2, digits) + 0.0, digits) for r2 in fit.pseudo_r2)]],
        notes=notes(fit, spread) + [tables.STAR_NOTE] * bool(spread),
        title=fit.estimator,
        facts=stated,
    )


def facts(fit: PointEstimates) -> list[tuple[str, str]]:
    sample, panel, loss = fit.sample, fit.sample.panel, fit.program.loss
    rows, (low, high) = f"{fit.nobs:,}", (panel.sizes.min(), panel.sizes.max())
    if sample.entity is not None:
        T = f"{low}" if low == high else f"{low} to {high} (mean {panel.sizes.mean():.1f})"
        rows += f": n = {fit.n_entities:,} ({sample.entity}), T = {T}"
    dropped = [
        f"{count:,} {unit}{'s' * (count > 1)} with {cause}"
        for count, unit, cause in (
            (sample.missing_rows, "row", "missing values"),
            (sample.weightless_rows, "row", "zero weight"),
            (sample.dropped_entities, "individual", "no row left"),
        )
        if count
    ]
    penalty = "none"
    if fit.penalty is not None:
        penalty = f"{fit.penalty!r}, λ = {', '.join(f'{p.lam:.6g}' for p in fit.penalty.parts)}"
    stated = [
        ("Outcome", sample.outcome),
        ("Rows", rows),
        ("Dropped", ", ".join(dropped) or "none"),
    ]
    stated.append(("Penalty", penalty + (", with constraints" if fit.program.constraints else "")))
    if len(fit.estimate.effects):
        stated.append(("Zero effects", f"{fit.zero_effects:,} of {fit.n_entities:,}"))
    if len(loss.weights) > 1:
        stated.append(("Quantile weights", ", ".join(f"{w:.3g}" for w in loss.weights)))
        stated.append(("Crossing quantiles", f"{fit.crossing_share:.2%} of rows"))
    objective = "" if np.isnan(fit.objective) else f", objective {fit.objective:.8g}"
    return [*stated, ("Solver", fit.solver + objective)]


def notes(fit: PointEstimates, spread: Uncertainty | None) -> list[str]:
    terms, loss, lines = np.array(fit.sample.panel.terms), fit.program.loss, []
    if fit.rests_on_penalty:
        lines.append(f"Identified only by the penalty: {listing(fit.rests_on_penalty, 50)}.")
    if fit.estimate.unidentified.any():
        lines.append(f"Not identified: {listing(terms[fit.estimate.unidentified])}.")
    if fit.sample.dropped_terms:
        lines.append(f"Dropped as absorbed or collinear: {listing(fit.sample.dropped_terms, 50)}.")
    for tau in loss.quantiles if isinstance(loss, CheckLoss) else ():
        if (beyond := fit.nobs * min(tau, 1 - tau)) < FEW_ROWS:
            lines.append(f"Only about {beyond:.2g} of {fit.nobs} rows lie beyond τ = {tau:g}.")
    if spread is None:
        return [*lines, "For standard errors, call .bootstrap() on this result."]
    if spread.draws is not None:
        lost = np.isnan(spread.draws).sum(axis=0).reshape(len(terms), -1).max(axis=1)
        lost[fit.estimate.unidentified] = 0
        if lost.any():
            counts = [f"{term} ({n})" for term, n in zip(terms, lost, strict=True) if n]
            lines.append(f"Draws that could not identify a term, and omit it: {listing(counts)}.")
    return [*lines, f"Standard errors in parentheses: {spread.description}."]
