"""A regression table: the coefficients of several fits, rows that describe each, and notes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pqr_cvx import validation
from pqr_cvx.errors import DataError
from pqr_cvx.inference.jackknife import Jackknife, too_short
from pqr_cvx.report import tables
from pqr_cvx.report.cells import Row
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
    panels: Mapping[str, Mapping[str, Result]],
    terms: labels.Terms,
    quantiles: Any,
    digits: int,
    stars: bool,
) -> tables.Table:
    """Panels of named fits, one above another. An ordinary table is one panel without a title."""
    fits = {
        ", ".join(filter(None, (title, name))): fit
        for title, panel in panels.items()
        for name, fit in panel.items()
    }
    shown = labels.select(terms, list(fits.values()))
    wanted = labels.quantiles(quantiles, (tau for fit in fits.values() for tau in fit.loss.labels))
    if empty := [name for name, fit in fits.items() if set(fit.loss.labels).isdisjoint(wanted)]:
        raise DataError(f"{validation.listing(empty)} has none of these quantiles.")
    columns = _columns(panels, None if quantiles is None else wanted)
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
        [row for row in header if any(row)],
        body,
        footer,
        _notes(fits, shown, wanted, digits, stars),
    )


def _columns(panels: Mapping[str, Mapping[str, Result]], wanted: list[Any] | None) -> list[Column]:
    """Each name's quantiles, or those wanted of them, in the order in which they were given.

    If they differ between panels, a name has their union, in order and with the mean last.
    """
    quantiles: dict[str, list[Any]] = {}
    for panel in panels.values():
        for name, fit in panel.items():
            own = list(fit.loss.labels)
            if quantiles.setdefault(name, own) != own:
                union = {*quantiles[name], *own}
                quantiles[name] = sorted(union, key=lambda tau: (isinstance(tau, str), tau))
    return [
        (name, tau) for name, taus in quantiles.items() for tau in wanted or taus if tau in taus
    ]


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
    fits: Mapping[str, Result],
    shown: Mapping[str, str],
    wanted: list[Any],
    digits: int,
    stars: bool,
) -> list[str]:
    """The method, then what qualifies the estimates, then the key to the stars."""
    lines = _method(fits, stars)
    for note, names in _grouped(fits, lambda fit: _notes_on(fit, shown, wanted, digits)).items():
        applies_to_all = len(names) == len(fits) or isinstance(note, tables.Advice)
        lines.append(note if applies_to_all else _attributed(note, names))
    for fit in fits.values():
        if any(kind.startswith("Shared") for kind in _effects(fit, shown).values()):
            lines.append(fit.loss.worded("Shared effects are the same at every quantile."))
            break
    if stars and any(fit.uncertainty for fit in fits.values()):
        lines.append(tables.STAR_NOTE)
    return lines


def _method(fits: Mapping[str, Result], stars: bool) -> list[str]:
    """How the standard errors and the stars were made, stated once for all the fits."""
    if not any(fit.uncertainty for fit in fits.values()):
        return []

    def by_fit(describe: Callable[[Result], str]) -> str:
        """Such as "this, for A and B; that, for C", or "this" if it holds for every fit."""
        groups = _grouped(fits, lambda fit: [describe(fit)])
        if len(groups) == 1:
            return next(iter(groups))
        groups.pop("", None)
        return "; ".join(
            f"{text}, for {validation.listing(names)}" for text, names in groups.items()
        )

    errors = by_fit(lambda fit: fit.uncertainty.description if fit.uncertainty else "")
    lines = [f"Standard errors in parentheses: {errors}."]
    if bare := [name for name, fit in fits.items() if fit.uncertainty is None]:
        lines.append(_attributed("No standard errors were computed, so no stars.", bare))
    if changes := by_fit(notes.reference_changes):
        lines.append(
            f"Estimates are compared with a reference fit that corrects for bias with {changes}."
        )
        if stars:
            lines.append("Stars require significance in both fits, with the same sign.")
    return lines


def _notes_on(fit: Result, shown: Mapping[str, str], wanted: list[Any], digits: int) -> list[str]:
    columns = [k for k, tau in enumerate(fit.loss.labels) if tau in wanted]
    lines = notes.identification(fit, shown)
    if isinstance(fit.method, Jackknife) and (short := too_short(fit.panel)):
        lines.append(f"The slopes leave out {short:,} of the individuals, too short to split.")
    if fit.uncertainty and fit.uncertainty.is_conventional:
        lines.append(notes.CONVENTIONAL)
    lines += notes.bias(fit, shown, columns, digits)
    return lines + notes.standard_errors(fit, shown, columns)


def _grouped(
    fits: Mapping[str, Result], texts: Callable[[Result], list[str]]
) -> dict[str, list[str]]:
    """Each distinct text, and the names of the fits that have it."""
    groups: dict[str, list[str]] = {}
    for name, fit in fits.items():
        for text in texts(fit):
            groups.setdefault(text, []).append(name)
    return groups


def _attributed(note: str, names: list[str]) -> str:
    return f"{validation.listing(names)}: {note[0].lower()}{note[1:]}"
