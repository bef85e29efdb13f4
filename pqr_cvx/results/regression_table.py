"""A regression table: the coefficients of several fits, rows that describe each, and notes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pqr_cvx import validation
from pqr_cvx.inference.jackknife import Jackknife, too_short
from pqr_cvx.report import tables
from pqr_cvx.report.tables import Row
from pqr_cvx.results import labels, notes

if TYPE_CHECKING:
    from pqr_cvx.results.result import Result

Column = tuple[str, Any]  # a fit's name, and a quantile
Cells = dict[str, tuple[str, str]]  # by term: the printed estimate and standard error
R2 = "(Pseudo-)R²"
# These rows close the table, in this order. The outcome and the effects come before them.
LAST_ROWS = (
    *("Instruments", "Weights", "Clusters", "Loss", "Penalty", "Constraints", "Jackknife"),
    *("Observations", "Individuals", R2),
)


def build(
    panels: Mapping[str, Mapping[str, Result]], terms: labels.Terms, digits: int, stars: bool
) -> tables.Table:
    """Panels of named fits, one above another. An ordinary table is one panel without a title."""
    fits = {
        ", ".join(filter(None, (title, name))): fit
        for title, panel in panels.items()
        for name, fit in panel.items()
    }
    shown, columns = labels.select(terms, list(fits.values())), _columns(panels)
    row_labels = _descriptive_labels(list(fits.values()), shown)
    descriptions = [_descriptive_rows(p, row_labels, columns, shown) for p in panels.values()]
    # A descriptive row that is the same in every panel is printed once, at the foot.
    footer = [row for row in descriptions[0] if all(row in rows for rows in descriptions)]

    body: list[Row] = []
    for (title, panel), rows in zip(panels.items(), descriptions, strict=True):
        if title:
            body.append([title, *[None] * len(columns)])
        cells: dict[Column, Cells] = {}
        for name, fit in panel.items():
            own = [(name, tau) for tau in fit.loss.labels]
            cells.update(zip(own, coefficient_columns(fit, digits, stars), strict=True))
        body += coefficient_rows([cells.get(column, {}) for column in columns], shown)
        body += [row for row in rows if row not in footer and any(row[1:])]

    headings: dict[Any, str] = {}
    for fit in fits.values():
        headings.update(zip(fit.loss.labels, fit.loss.headings, strict=True))
    header = [["", *(name for name, _ in columns)], ["", *(headings[tau] for _, tau in columns)]]
    return tables.Table(
        [row for row in header if any(row)], body, footer, _notes(fits, shown, digits, stars)
    )


def _columns(panels: Mapping[str, Mapping[str, Result]]) -> list[Column]:
    """Each name's quantiles. If they differ between panels, their union, with the mean last."""
    quantiles: dict[str, list[Any]] = {}
    for panel in panels.values():
        for name, fit in panel.items():
            own = list(fit.loss.labels)
            if quantiles.setdefault(name, own) != own:
                union = {*quantiles[name], *own}
                quantiles[name] = sorted(union, key=lambda tau: (isinstance(tau, str), tau))
    return [(name, tau) for name, taus in quantiles.items() for tau in taus]


# The coefficients


def coefficient_columns(fit: Result, digits: int, stars: bool) -> list[Cells]:
    """For each quantile, every term's printed estimate and standard error."""
    validation.count("digits", digits, 0)
    estimates = fit.estimate.reported
    errors = pvalues = np.full(estimates.shape, np.nan)
    if fit.uncertainty:
        errors = fit.uncertainty.coefficients.std_errors.reshape(estimates.shape)
        pvalues = fit.uncertainty.coefficients.pvalues.reshape(estimates.shape)

    def cell(j: int, k: int) -> tuple[str, str]:
        return printed(estimates[j, k], errors[j, k], pvalues[j, k], digits, stars)

    terms, quantiles = fit.panel.terms, range(estimates.shape[1])
    return [{term: cell(j, k) for j, term in enumerate(terms)} for k in quantiles]


def printed(
    estimate: float, error: float, pvalue: float, digits: int, stars: bool
) -> tuple[str, str]:
    """An estimate with its stars, and its standard error in parentheses if it has one."""
    number = tables.number(estimate, digits)
    if math.isnan(error):
        return number, ""
    return number + (tables.stars(pvalue) if stars else ""), f"({tables.number(error, digits)})"


def coefficient_rows(columns: Sequence[Cells], shown: Mapping[str, str]) -> list[Row]:
    """A row for each shown term that any column has, over a row of its standard errors."""
    rows: list[Row] = []
    for term, label in shown.items():
        estimates, errors = zip(*(column.get(term, ("", "")) for column in columns), strict=True)
        if any(estimates):
            rows.append([label, *estimates])
        if any(errors):
            rows.append(["", *errors])
    return rows


# The rows that describe each fit


def _descriptive_labels(fits: Sequence[Result], shown: Mapping[str, str]) -> list[str]:
    """The rows that at least one fit has an entry for, in the order in which they are printed."""
    present = dict.fromkeys(label for fit in fits for label in _description(fit, shown))
    if any(fit.pseudo_r2.notna().any() for fit in fits):
        present[R2] = None
    if len({fit.sample.outcome for fit in fits}) == 1:  # a common outcome belongs in the caption
        del present["Outcome"]
    first_rows = [label for label in present if label not in LAST_ROWS]
    return first_rows + [label for label in LAST_ROWS if label in present]


def _descriptive_rows(
    panel: Mapping[str, Result], labels: list[str], columns: list[Column], shown: Mapping[str, str]
) -> list[Row]:
    """These rows for one panel. But for the R², a fit's entry spans all of its columns."""
    descriptions = {name: _description(fit, shown) for name, fit in panel.items()}
    r2 = {
        (name, tau): tables.number(round(value, 3), 3)
        for name, fit in panel.items()
        for tau, value in fit.pseudo_r2.items()
        if not math.isnan(value)
    }

    def cell(label: str, position: int) -> str | None:
        name, tau = columns[position]
        if label == R2:
            return r2.get((name, tau), "")
        if position > 0 and columns[position - 1][0] == name:
            return None  # extends the cell to its left
        if name not in panel:
            return ""
        is_yes_or_no = label.endswith(" effects") or label in ("Constraints", "Jackknife")
        return descriptions[name].get(label, "No" if is_yes_or_no else "")

    return [[label, *(cell(label, k) for k in range(len(columns)))] for label in labels]


def _description(fit: Result, shown: Mapping[str, str]) -> dict[str, str]:
    """A fit's entries by the row's label, without those that do not apply to it."""
    sample = fit.sample
    entries = {
        "Outcome": sample.outcome,
        **{f"{name} effects": kind for name, kind in _effects(fit, shown).items()},
        "Instruments": ", ".join(sample.instrument_terms),
        "Weights": "" if sample.weights is None else str(sample.weights),
        "Clusters": fit.uncertainty.clusters if fit.uncertainty else "",
        "Loss": fit.loss.description,
        "Penalty": "" if fit.penalty is None else repr(fit.penalty),
        "Constraints": "Yes" if fit.program.constraints else "",
        "Jackknife": "Yes" if isinstance(fit.method, Jackknife) else "",
        "Observations": f"{fit.nobs:,}",
        "Individuals": "" if sample.entity is None else f"{fit.n_entities:,}",
    }
    return {label: entry for label, entry in entries.items() if entry}


def _effects(fit: Result, shown: Mapping[str, str]) -> dict[str, str]:
    """The kind of each block of effects, and "Yes" for each set of dummies that is not shown."""
    kinds = {}
    for block in fit.program.effect_blocks:
        shared = block.shared and len(fit.loss.labels) > 1
        if block.name == fit.method.spec.grouped:
            kinds[block.title] = "Grouped"
        elif block.name in fit.program.penalized:
            kinds[block.title] = "Shared, penalized" if shared else "Penalized"
        else:
            kinds[block.title] = "Shared" if shared else "Yes"
    for variable, dummies in labels.dummies(fit).items():
        if not any(dummy in shown for dummy in dummies):
            kinds.setdefault(variable, "Yes")
    return kinds


# The notes


def _notes(
    fits: Mapping[str, Result], shown: Mapping[str, str], digits: int, stars: bool
) -> list[str]:
    """Each note once, after the names of the fits that it concerns unless it concerns them all."""
    any_errors = any(fit.uncertainty for fit in fits.values())
    concerned: dict[str, list[str]] = {}
    if any_errors:
        for name, fit in fits.items():
            concerned.setdefault(_how_errors_were_made(fit), []).append(name)
    for name, fit in fits.items():
        for note in _notes_on(fit, shown, digits):
            concerned.setdefault(note, []).append(name)

    lines = ["Standard errors in parentheses."] if any_errors else []
    for note, names in concerned.items():
        if len(names) == len(fits):
            lines.append(note[0].upper() + note[1:])
        else:
            lines.append(f"{validation.listing(names)}: {note[0].lower()}{note[1:]}")
    for fit in fits.values():
        if any(kind.startswith("Shared") for kind in _effects(fit, shown).values()):
            lines.append(fit.loss.worded("Shared effects are the same at every quantile."))
            break
    return [*lines, tables.STAR_NOTE] if stars and any_errors else lines


def _how_errors_were_made(fit: Result) -> str:
    if fit.uncertainty is None:
        return "No standard errors were computed, so no stars."
    return f"{fit.uncertainty.description}."


def _notes_on(fit: Result, shown: Mapping[str, str], digits: int) -> list[str]:
    lines = notes.identification(fit, shown)
    if isinstance(fit.method, Jackknife) and (short := too_short(fit.panel)):
        lines.append(f"The slopes leave out {short:,} of the individuals, too short to split.")
    return lines + notes.bias(fit, shown, digits) + notes.standard_errors(fit, shown)
