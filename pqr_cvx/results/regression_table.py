"""A regression table: the coefficients of several fits, rows that describe each, and notes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from pqr_cvx import validation
from pqr_cvx.errors import DataError
from pqr_cvx.inference.jackknife import Jackknife, too_short
from pqr_cvx.report import tables
from pqr_cvx.report.cells import Row
from pqr_cvx.results import labels, notes, tidy_frames
from pqr_cvx.results.tidy_frames import Frames

if TYPE_CHECKING:
    from pqr_cvx.results.result import Result

Column = tuple[str, Any]  # a fit's name, and a quantile
R2 = "(Pseudo-)R²"
# These rows close the table, in this order. The outcome and the effects come before them.
LAST_ROWS = (
    *("Instruments", "Weights", "Clusters", "Loss", "Penalty", "Constraints", "Jackknife"),
    *("Observations", "Individuals", R2),
)
STARS_RULE = "Stars require significance in both fits, with the same sign."


def of_fits(
    panels: Mapping[str, Mapping[str, Result]],
    terms: labels.Terms,
    quantiles: Any,
    digits: int,
    stars: bool,
) -> tables.Table:
    """Panels of named fits, one above another. An ordinary table is one panel without a title."""
    fits = {_joined(t, name): fit for t, panel in panels.items() for name, fit in panel.items()}
    frames = {t: {name: fit.tidy() for name, fit in panel.items()} for t, panel in panels.items()}
    terms, relabelled = _split_labels(terms, list(fits.values()))
    shown, columns = labels.select(terms, list(fits.values())), _columns(frames, quantiles)
    row_labels = {
        label: relabelled.get(label, label)
        for label in _descriptive_labels(list(fits.values()), shown)
    }
    descriptions = [_descriptive_rows(p, row_labels, columns, shown) for p in panels.values()]
    # A descriptive row that is the same in every panel is printed once, at the foot.
    footer = [row for row in descriptions[0] if all(row in rows for rows in descriptions)]

    body: list[Row] = []
    for (title, panel), rows in zip(frames.items(), descriptions, strict=True):
        body += coefficient_rows(panel, columns, shown, digits, stars, title)
        body += [row for row in rows if row not in footer and any(row[1:])]
    taus = [tau for _, tau in columns]
    return tables.Table(_header(columns), body, footer, _notes(fits, shown, taus, digits, stars))


def of_frames(
    panels: Mapping[str, Frames], terms: labels.Terms, quantiles: Any, digits: int, stars: bool
) -> tables.Table:
    """The same of tidy frames, which have no rows that describe them."""
    frames = [frame for panel in panels.values() for frame in panel.values()]
    columns, body = _columns(panels, quantiles), []
    for title, panel in panels.items():
        shown = tidy_frames.select(terms, frames, tidy_frames.common(panel, "variable"))
        body += coefficient_rows(panel, columns, shown, digits, stars, title)

    lines = []
    if any(frame.std_error.notna().any() for frame in frames):
        lines.append("Standard errors in parentheses.")
        if stars and any("reference" in frame for frame in frames):
            lines += ["Estimates are compared with a reference fit that corrects for bias."]
            lines += [STARS_RULE]
        lines += [tables.STAR_NOTE] if stars else []
    return tables.Table(_header(columns), body, notes=lines)


def _joined(title: str, name: str) -> str:
    return ", ".join(filter(None, (title, name)))


def _columns(panels: Mapping[str, Frames], quantiles: Any) -> list[Column]:
    """Each name's quantiles, or those asked for of them, in the order in which they were given.

    If they differ between panels, a name has their union, in order and with the mean last.
    """
    fitted = {
        (title, name): frame["quantile"].unique().tolist()
        for title, panel in panels.items()
        for name, frame in panel.items()
    }
    wanted = labels.quantiles(quantiles, (tau for taus in fitted.values() for tau in taus))
    if empty := [_joined(*key) for key, taus in fitted.items() if set(taus).isdisjoint(wanted)]:
        raise DataError(f"{validation.listing(empty)} has none of these quantiles.")

    by_name: dict[str, list[Any]] = {}
    for (_, name), own in fitted.items():
        if by_name.setdefault(name, own) != own:
            union = {*by_name[name], *own}
            by_name[name] = sorted(union, key=lambda tau: (isinstance(tau, str), tau))
    if quantiles is not None:
        by_name = {name: [t for t in wanted if t in taus] for name, taus in by_name.items()}
    return [(name, tau) for name, taus in by_name.items() for tau in taus]


def _header(columns: list[Column]) -> list[list[str]]:
    lines = [name for name, _ in columns], [labels.heading(tau) for _, tau in columns]
    return [["", *line] for line in lines if any(line)] or [["", "Estimate"]]


def coefficient_rows(
    frames: Frames,
    columns: Sequence[Column],
    shown: Mapping[str, str],
    digits: int,
    stars: bool,
    title: str = "",
) -> list[Row]:
    """Under any title, a row for each shown term that a column has, over its standard errors."""
    validation.count("digits", digits, 0)
    cells = {}
    for name, frame in frames.items():
        numbers = frame.reindex(columns=["term", "quantile", "estimate", "std_error", "p_value"])
        for term, tau, estimate, error, pvalue in numbers.to_numpy(object):
            cells[name, tau, term] = _printed(estimate, error, pvalue if stars else 1, digits)

    rows: list[Row] = [[title, *[None] * len(columns)]] if title else []
    for term, label in shown.items():
        estimates, errors = zip(*(cells.get((*c, term), ("", "")) for c in columns), strict=True)
        if any(estimates):
            rows.append([label, *estimates])
        if any(errors):
            rows.append(["", *errors])
    return rows


def _printed(estimate: float, error: float, pvalue: float, digits: int) -> tuple[str, str]:
    """An estimate with its stars, and its standard error in parentheses if it has one."""
    number = tables.number(estimate, digits)
    if pd.isna(error):
        return number, ""
    return number + tables.stars(pvalue), f"({tables.number(error, digits)})"


# The rows that describe each fit


def _split_labels(terms: Any, fits: Sequence[Result]) -> tuple[Any, dict[str, str]]:
    """``terms`` without the labels that it gives to descriptive rows, and those labels."""
    if not isinstance(terms, Mapping) or not terms:
        return terms, {}
    coefficients = {term for fit in fits for term in fit.panel.terms}
    descriptive = set(_descriptive_labels(fits, shown={})) - coefficients
    others = {term: label for term, label in terms.items() if term not in descriptive}
    return others or None, {row: str(label) for row, label in terms.items() if row in descriptive}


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
    panel: Mapping[str, Result],
    rows: Mapping[str, str],
    columns: list[Column],
    shown: Mapping[str, str],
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

    return [[text, *(cell(row, k) for k in range(len(columns)))] for row, text in rows.items()]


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
        shared = fit.estimate.sharing.get(block.name) and len(fit.loss.labels) > 1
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
            lines.append(STARS_RULE)
    return lines


def _notes_on(fit: Result, shown: Mapping[str, str], wanted: list[Any], digits: int) -> list[str]:
    columns = [k for k, tau in enumerate(fit.loss.labels) if tau in wanted]
    lines = notes.identification(fit, shown) + fit.method.notes(fit.panel, fit.estimate)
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
