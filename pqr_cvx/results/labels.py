"""Which coefficients a user asks to see, and what to call them."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pqr_cvx import validation
from pqr_cvx.data.contrasts import Contrasts
from pqr_cvx.errors import DataError

if TYPE_CHECKING:
    from pqr_cvx.results.result import Result

Terms = str | Sequence[str] | Mapping[str, str] | None


def select(asked: Terms, fits: list[Result]) -> dict[str, str]:
    """Each coefficient to show, and its label. The dummies of a relabelled term add their level."""
    known = dict.fromkeys(term for fit in fits for term in fit.panel.terms)
    if asked is None:
        return {term: term for term in known}
    if not isinstance(asked, Iterable):
        raise DataError("terms names coefficients. Several fits go together, in a list or a dict.")
    names, labels = list(known), {}
    for term in [asked] if isinstance(asked, str) else asked:
        found = [term] if term in known else _coefficients(term, names, fits)
        for name in found:
            if not isinstance(asked, Mapping):
                labels[name] = name if len(found) > 1 else term
            elif len(found) > 1:
                labels[name] = f"{asked[term]}: {', '.join(validation.LEVEL.findall(name))}"
            else:
                labels[name] = str(asked[term])
    if not labels:
        raise DataError("terms is empty. Name at least one, or leave it out to show them all.")
    return labels


def _coefficients(term: str, names: list[str], fits: list[Result]) -> list[str]:
    """A term's coefficients. ``year:treated`` will do for ``C(year, Treatment(1983)):treated``."""
    try:
        return [names[j] for j in validation.positions(term, names)]
    except DataError:
        wanted = sorted(str(term).replace(" ", "").split(":"))
        found = [
            name
            for fit in fits
            for name, parts in variables(fit).items()
            if sorted(part.replace(" ", "") for part in parts) == wanted and name in fit.panel.terms
        ]
        if not found:
            raise
        return list(dict.fromkeys(found))


def variables(fit: Result) -> dict[str, list[str]]:
    """The variables that each coefficient's term multiplies, without any ``C()`` around them."""
    encoder = fit.sample.regressors
    return {
        name: [factor.subject for factor in term]
        for name, term in zip(encoder.terms, encoder.origins, strict=True)
    }


def readable(fit: Result, names: Collection[str]) -> dict[str, str]:
    """For those of these coefficients that are dummies: "year = 1981" for ``C(year)[T.1981]``."""
    encoder, labels = fit.sample.regressors, dict[str, str]()
    for name, term in zip(encoder.terms, encoder.origins, strict=True):
        for factor in term if name in names else ():
            if factor.text in encoder.levels:
                dummy = rf"{re.escape(factor.text)}\[(?:T\.)?(.*?)\](?=:|$)"
                subject = factor.subject.replace("\\", r"\\")
                labels[name] = re.sub(dummy, rf"{subject} = \g<1>", labels.get(name, name))
    return labels


def dummies(fit: Result) -> dict[str, list[str]]:
    """The coefficients of each term that is made of categories alone, by a name such as "year"."""
    encoder, present = fit.sample.regressors, set(fit.panel.terms)
    found: dict[str, list[str]] = {}
    for name, term in zip(encoder.terms, encoder.origins, strict=True):
        if term and name in present and all(factor.text in encoder.levels for factor in term):
            found.setdefault(":".join(factor.subject for factor in term), []).append(name)
    return found


class Levels(NamedTuple):
    """Coefficients that differ only in the level of one category, as an event study's do."""

    variable: str
    multiplier: str  # what its dummies are multiplied by, if anything
    levels: list[Any]  # in order
    names: list[str]  # the coefficient that each level has, or would have
    base: int | None  # the position of the level that the others are measured from, if any


def levels(fit: Result, names: Iterable[str]) -> Levels | None:
    """The category that these coefficients run over, if they are dummies of a single term."""
    encoder, names = fit.sample.regressors, list(names)
    origins = dict(zip(encoder.terms, encoder.origins, strict=True))
    terms = {origins.get(name) for name in names}
    term = terms.pop() if len(terms) == 1 else None
    if not term:
        return None
    for factor, reduced in itertools.product(term, (True, False)):
        coding = encoder.contrasts.get((factor.text, reduced))
        spelt = _by_level(names[0], coding) if coding else []
        if coding and set(names) <= set(spelt):
            multiplier = " × ".join(other.subject for other in term if other is not factor)
            base = spelt.index("") if reduced else _base(fit, factor.text, spelt, coding.base)
            return Levels(
                factor.subject, multiplier, encoder.levels[factor.text].tolist(), spelt, base
            )
    return None


def _by_level(name: str, coding: Contrasts) -> list[str]:
    """A coefficient's name with each level in place of its own, or "" for one with no column."""
    own = next((dummy for dummy in coding.names if dummy in name), None)
    # Other codings, such as Sum or Poly, give no level a coefficient of its own.
    if own is None or coding.table.nnz != len(coding.names) or (coding.table.data != 1).any():
        return []
    spelt = [""] * coding.table.shape[0]
    for level, column in zip(*coding.table.nonzero(), strict=True):
        spelt[level] = name.replace(own, coding.names[column])
    return spelt


def _base(fit: Result, factor: str, names: list[str], base: int | None) -> int | None:
    """Where every level has a column, one is a base if the user named it or effects absorb it."""
    if base is None or "treatment(" in factor.lower():
        return base
    centred = np.array(fit.panel.terms)[list(fit.method.spec.centred)]
    return base if names[base] in (*centred, *fit.sample.dropped_terms) else None
