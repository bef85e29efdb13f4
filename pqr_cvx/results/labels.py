"""Which coefficients and quantiles a table or a plot shows, and what it calls them.

A formula's term, such as ``C(year):treated``, is a product of factors. If one of those is
categorical, the term has several coefficients, such as ``C(year)[T.1981]:treated``.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

from pqr_cvx import validation
from pqr_cvx.errors import DataError

if TYPE_CHECKING:
    from pqr_cvx.data.design import Contrasts
    from pqr_cvx.data.formula import Term
    from pqr_cvx.results.result import Result

Terms = str | Sequence[str] | Mapping[str, str] | None  # what a user gives as terms=


def select(terms: Terms, fits: Sequence[Result]) -> dict[str, str]:
    """The label of each of the fits' coefficients to show."""
    default = {name: name for fit in fits for name in fit.panel.terms}
    for fit in fits:
        default |= _readable(fit)
    return pick(terms, default, fits)


def pick(terms: Any, default: dict[str, str], fits: Sequence[Result] = ()) -> dict[str, str]:
    """Those of the default labels that ``terms`` asks for, or its own if it is a dict."""
    if terms is None:
        return default
    if not isinstance(terms, Iterable | Real):
        raise DataError("terms names coefficients. Several fits go together, in a list or a dict.")
    known, labels = list(default), {}
    for term in [terms] if isinstance(terms, str | Real) else terms:
        names = _coefficients_of(str(term), known, fits)
        for name in names:
            if not isinstance(terms, Mapping):
                labels[name] = default[name]
            elif len(names) == 1:
                labels[name] = str(terms[term])
            else:
                labels[name] = f"{terms[term]}: {', '.join(validation.LEVEL.findall(name))}"
    if not labels:
        raise DataError("terms is empty. Name at least one, or leave it out to show them all.")
    return labels


def quantiles(asked: Any, fitted: Iterable[Any]) -> list[Any]:
    """The quantiles to show: those asked for, or else all. A column with no τ is always shown."""
    known = list(dict.fromkeys(fitted))
    if asked is None:
        return known
    wanted = validation.quantiles(asked).tolist()
    for tau in wanted:
        validation.choice("quantiles", tau, [label for label in known if label])
    return wanted + [label for label in known if isinstance(label, str)]


def heading(tau: Any) -> str:
    """What a table or a legend calls a quantile, or a column such as the mean's."""
    return f"τ = {tau:g}" if isinstance(tau, Real) else str(tau)


def _coefficients_of(term: str, known: list[str], fits: Sequence[Result]) -> list[str]:
    """A term's coefficients. ``treated:year`` will do for ``C(year, Treatment(1983)):treated``."""
    try:
        return [known[j] for j in validation.positions(term, known)]
    except DataError:
        variables = sorted(term.replace(" ", "").split(":"))
        names = [
            name
            for fit in fits
            for name, factors in _factors(fit).items()
            if sorted(factor.subject.replace(" ", "") for factor in factors) == variables
        ]
        if not names:
            raise
        return list(dict.fromkeys(names))


def _factors(fit: Result) -> dict[str, Term]:
    """The factors of each coefficient that comes from the formula and has not been dropped."""
    design, kept = fit.sample.regressors, set(fit.panel.terms)
    columns = zip(design.terms, design.origins, strict=True)
    return {name: factors for name, factors in columns if name in kept}


def _readable(fit: Result) -> dict[str, str]:
    """Labels for the dummies: "year = 1981" for ``C(year)[T.1981]``."""
    categorical, labels = fit.sample.regressors.levels, dict[str, str]()
    for name, factors in _factors(fit).items():
        for factor in factors:
            if factor.text in categorical:
                dummy = rf"{re.escape(factor.text)}\[(?:T\.)?(.*?)\](?=:|$)"
                variable = factor.subject.replace("\\", r"\\")  # re.sub would read an escape
                labels[name] = re.sub(dummy, rf"{variable} = \g<1>", labels.get(name, name))
    return labels


def dummies(fit: Result) -> dict[str, list[str]]:
    """The coefficients of each wholly categorical term, by a name such as "year"."""
    categorical, by_term = fit.sample.regressors.levels, dict[str, list[str]]()
    for name, factors in _factors(fit).items():
        if factors and all(factor.text in categorical for factor in factors):
            by_term.setdefault(":".join(factor.subject for factor in factors), []).append(name)
    return by_term


class Levels(NamedTuple):
    """Coefficients that differ only in the level of one factor, as an event study's do."""

    variable: str
    multiplier: str  # what its dummies are multiplied by, if anything
    levels: list[Any]  # in order
    names: list[str]  # each level's coefficient, or "" for a level that the coding omits
    base: int | None  # the position of the level that the others are measured from, if any
    subtracted: int | None  # the base's coefficient, unless the others are differences from it

    @property
    def base_name(self) -> str | None:
        return None if self.base is None else self.names[self.base]

    def contrast(self, j: int, k: int) -> dict[tuple[int, int], float]:
        """The weights that measure coefficient j from the base, at the k-th quantile."""
        return {(j, k): 1.0} | ({} if self.subtracted is None else {(self.subtracted, k): -1.0})


def levels(fit: Result, names: Sequence[str]) -> Levels | None:
    """The factor whose levels these coefficients run over, if they are dummies of one term."""
    design, factors_of = fit.sample.regressors, _factors(fit)
    factors = factors_of.get(names[0])
    if not factors or any(factors_of.get(name) != factors for name in names):
        return None
    # A factor's coding is reduced if it omits the reference level, and full otherwise.
    for factor, reduced in itertools.product(factors, (True, False)):
        coding = design.contrasts.get((factor.text, reduced))
        by_level = _names_by_level(names[0], coding) if coding else []
        if not coding or not set(names) <= set(by_level):
            continue
        base = by_level.index("") if reduced else _implied_base(fit, factor.text, coding, by_level)
        multiplier = " × ".join(other.subject for other in factors if other is not factor)
        in_order = design.levels[factor.text].tolist()
        # A base with no coefficient, or with a centred one, has been subtracted already.
        free = {t: j for j, t in enumerate(fit.panel.terms) if j not in fit.method.spec.centred}
        subtracted = None if base is None else free.get(by_level[base])
        return Levels(factor.subject, multiplier, in_order, by_level, base, subtracted)
    return None


def _names_by_level(name: str, coding: Contrasts) -> list[str]:
    """The name with each level in place of its own, or [] if it is no dummy of this coding."""
    own_dummy = next((dummy for dummy in coding.names if dummy in name), None)
    # Other codings, such as Sum or Poly, give no level a coefficient of its own.
    are_dummies = coding.table.nnz == len(coding.names) and (coding.table.data == 1).all()
    if own_dummy is None or not are_dummies:
        return []
    names = [""] * coding.table.shape[0]
    for level, column in zip(*coding.table.nonzero(), strict=True):
        names[level] = name.replace(own_dummy, coding.names[column])
    return names


def _implied_base(fit: Result, factor: str, coding: Contrasts, names: list[str]) -> int | None:
    """A full coding's reference level is a base if the user named it or the effects absorb it."""
    reference = coding.reference
    if reference is None or "treatment(" in factor.lower():
        return reference
    centred = [fit.panel.terms[j] for j in fit.method.spec.centred]
    return reference if names[reference] in (*centred, *fit.sample.dropped_terms) else None
