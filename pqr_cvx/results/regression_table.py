"""A referee's table: the coefficients, what else each model holds, and notes on its errors."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pqr_cvx.inference.jackknife import Jackknife, too_short
from pqr_cvx.report import numbers, tables
from pqr_cvx.report.tables import Row
from pqr_cvx.results import biases, caveats, labels
from pqr_cvx.results.result import Result
from pqr_cvx.validation import listing

Key = tuple[str, Any]  # a column: a fit's name, and a quantile
FitsByName = Mapping[str, Result]  # those of one panel of the table
R2, EFFECTS_ROW = "(Pseudo-)R²", " effects"
ON_THE_METHOD = [
    "Instruments",
    "Weights",
    "Clusters",
    "Loss",
    "Penalty",
    "Constraints",
    "Jackknife",
]
LAST_ROWS = [*ON_THE_METHOD, "Observations", "Individuals", R2]


def build(
    panels: Mapping[str, FitsByName], terms: labels.TermsShown, digits: int, stars: bool
) -> tables.Table:
    """The panels one above another. A single one without a title is an ordinary table."""
    fits = {
        ", ".join(filter(None, (title, name))): fit
        for title, panel in panels.items()
        for name, fit in panel.items()
    }
    shown, keys = labels.chosen(terms, fits.values()), _columns(panels)
    described = {title: _described(panel, keys, shown) for title, panel in panels.items()}
    facts = dict.fromkeys(label for rows in described.values() for label in rows)
    if len({fit.sample.outcome for fit in fits.values()}) == 1:  # the caption names a common one
        del facts["Outcome"]
    order = [label for label in facts if label not in LAST_ROWS]
    order += [label for label in LAST_ROWS if label in facts]
    for title, panel in panels.items():
        for label in order:
            if label not in described[title]:
                described[title][label] = _across(dict.fromkeys(panel, _absent(label)), keys)
    first, *others = described.values()
    common = [label for label in order if all(rows[label] == first[label] for rows in others)]

    body: list[Row] = []
    for title, panel in panels.items():
        if title:
            body.append([title, *[None for _ in keys]])
        entries = {
            (name, c.quantile): c.entries for name, fit in panel.items() for c in fit.to_list()
        }
        own = {term for fit in panel.values() for term in fit.panel.terms}
        rows = {term: label for term, label in shown.items() if term in own}
        body += numbers.coefficient_rows(
            [entries.get(key, {}) for key in keys], rows, digits, stars
        )
        facts_here = [label for label in order if label not in common]
        body += [
            [label, *described[title][label]]
            for label in facts_here
            if any(described[title][label])
        ]
    headings = {c.quantile: c.name for fit in fits.values() for c in fit.to_list()}
    header = [["", *(name for name, _ in keys)], ["", *(headings[tau] for _, tau in keys)]]
    return tables.Table(
        header=[row for row in header if any(row)],
        body=body,
        footer=[[label, *first[label]] for label in common],
        notes=_notes(fits, shown, stars),
    )


def _columns(panels: Mapping[str, FitsByName]) -> list[Key]:
    """Each name's quantiles, over all the panels. Different sets are merged, numbers first."""
    by_name: dict[str, list[Any]] = {}
    for panel in panels.values():
        for name, fit in panel.items():
            own = list(fit.loss.labels)
            if by_name.setdefault(name, own) != own:
                merged = {*by_name[name], *own}
                by_name[name] = sorted(merged, key=lambda tau: (isinstance(tau, str), tau))
    return [(name, tau) for name, taus in by_name.items() for tau in taus]


def _absent(label: str) -> str:
    return "No" if label.endswith(EFFECTS_ROW) or label in ("Constraints", "Jackknife") else ""


def _across(by_name: Mapping[str, str], keys: list[Key]) -> list[str | None]:
    """One cell for each fit, across its quantiles."""
    return [
        None if k and keys[k - 1][0] == name else by_name.get(name, "")
        for k, (name, _) in enumerate(keys)
    ]


def _described(panel: FitsByName, keys: list[Key], shown: Mapping[str, str]) -> dict[str, Row]:
    """The rows below the coefficients, by label."""
    facts = {name: _facts(fit, shown) for name, fit in panel.items()}
    rows: dict[str, Row] = {}
    for label in dict.fromkeys(label for own in facts.values() for label in own):
        rows[label] = _across({k: own.get(label, _absent(label)) for k, own in facts.items()}, keys)
    r2 = {
        (name, tau): f"{round(value, 3) + 0.0:.3f}"
        for name, fit in panel.items()
        for tau, value in zip(fit.loss.labels, fit._pseudo_r2.tolist(), strict=True)
        if not np.isnan(value)
    }
    if r2:
        rows[R2] = [r2.get(key, "") for key in keys]
    return rows


def _facts(fit: Result, shown: Mapping[str, str]) -> dict[str, str]:
    facts = {"Outcome": fit.sample.outcome}
    facts |= {name + EFFECTS_ROW: how for name, how in _effects(fit, shown).items()}
    if fit.sample.instrument_terms:
        facts["Instruments"] = ", ".join(fit.sample.instrument_terms)
    if fit.sample.weights is not None:
        facts["Weights"] = str(fit.sample.weights)
    if fit.uncertainty and fit.uncertainty.clusters:
        facts["Clusters"] = fit.uncertainty.clusters
    if fit.loss.description:
        facts["Loss"] = fit.loss.description
    if fit.penalty is not None:
        facts["Penalty"] = repr(fit.penalty)
    if fit.method.constraints:
        facts["Constraints"] = "Yes"
    if isinstance(fit.method, Jackknife):
        facts["Jackknife"] = "Yes"
    facts["Observations"] = f"{fit.nobs:,}"
    if fit.sample.entity is not None:
        facts["Individuals"] = f"{fit.n_entities:,}"
    return facts


def _effects(fit: Result, shown: Mapping[str, str]) -> dict[str, str]:
    """The effects in a model: its blocks, and any set of dummies that the table leaves out."""
    found, several = {}, len(fit.loss.weights) > 1
    for block in fit._model.effect_blocks:
        name = block.title
        found[name] = "Shared" if several and block.shared else "Yes"
        if block.name in fit._model.penalized:
            found[name] = "Shared, penalized" if several and block.shared else "Penalized"
        if block.name == fit.method.grouped:
            found[name] = "Grouped"
    for name, dummies in labels.dummies(fit).items():
        if not any(dummy in shown for dummy in dummies):
            found.setdefault(name, "Yes")
    return found


def _notes(fits: Mapping[str, Result], shown: Mapping[str, str], stars: bool) -> list[str]:
    """Each remark once, after the names of the fits that it concerns unless it concerns all."""
    any_errors = any(fit.uncertainty for fit in fits.values())
    concerned: dict[str, list[str]] = {}
    for name, fit in fits.items():
        if any_errors:
            how = (
                fit.uncertainty.description
                if fit.uncertainty
                else "no standard errors were computed, so no stars"
            )
            concerned.setdefault(f"{how}.", []).append(name)
    for name, fit in fits.items():
        for remark in _remarks(fit, shown):
            concerned.setdefault(remark, []).append(name)
    notes = []
    for remark, names in concerned.items():
        if len(names) == len(fits):
            notes.append(remark[0].upper() + remark[1:])
        else:
            notes.append(f"{listing(names)}: {remark[0].lower()}{remark[1:]}")
    if any_errors:
        notes.insert(0, "Standard errors in parentheses.")
    sharing = [fit for fit in fits.values() if "Shared" in "".join(_effects(fit, shown).values())]
    if sharing:
        notes.append(sharing[0].loss.worded("Shared effects are the same at every quantile."))
    return [*notes, numbers.STAR_NOTE] if stars and any_errors else notes


def _remarks(fit: Result, shown: Mapping[str, str]) -> list[str]:
    terms = np.array(fit.panel.terms)
    kinds = {
        "identified only by the penalty": fit.rests_on_penalty,
        "not identified": terms[fit.estimate.unreported].tolist(),
        "dropped as absorbed or collinear": fit.sample.dropped_terms,
        f"given as differences from their mean over the {fit.loss.estimand}s, which the effects "
        "absorb": (terms[list(fit.method.centred)].tolist()),
    }
    remarks = []
    for kind, names in kinds.items():
        if listed := [shown[name] for name in names if name in shown]:
            remarks.append(f"{kind}: {listing(listed)}.")
    if isinstance(fit.method, Jackknife) and (short := too_short(fit.panel)):
        remarks.append(f"the slopes leave out {short:,} of the individuals, too short to split.")
    remarks += [*biases.lagged_outcome(fit), *biases.unequal_spreads(fit, only_if_found=True)]
    if fit.uncertainty:
        remarks += [*caveats.on_terms(fit, shown), *caveats.on_model(fit, shown)]
    return remarks
