"""The design's columns: the regressors, their individual means, then the endogenous regressors."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pqr_cvx import validation
from pqr_cvx.arrays import Array
from pqr_cvx.data import matrices
from pqr_cvx.data.encoding import Encoder
from pqr_cvx.data.formula import INTERCEPT, Formula
from pqr_cvx.data.reading import Encoded, Reading
from pqr_cvx.errors import DataError
from pqr_cvx.validation import listing

STILL = 1e-9  # the share of its spread within individuals, under which a column does not vary


@dataclass(frozen=True, eq=False)
class RightSide:
    X: Any
    terms: tuple[str, ...]
    noise: Array
    spare: tuple[int, ...]
    regressors: Encoder
    averaged: list[int]  # the regressors whose means follow them
    means: Any  # those means, by individual
    endogenous: Encoder | None
    instruments: Encoded | None

    @property
    def intercept(self) -> bool:
        return self.terms[:1] == (INTERCEPT,)


def right_side(
    formula: Formula, reading: Reading, who: Array, correlated: bool | Sequence[str]
) -> RightSide:
    stated = reading.columns(formula.regressors)
    X, regressors = stated
    blocks, terms = [X], regressors.terms
    noise, spare = reading.noise(stated), list(regressors.spare)

    averaged, means = _averaged(X, terms, who, correlated), np.zeros((0, 0))
    if averaged:
        means = matrices.means(X[:, averaged], who, reading.weights)
        blocks.append(means[who])
        terms += tuple(f"mean({terms[j]})" for j in averaged)
        noise = np.append(noise, noise[averaged])

    endogenous = instruments = None
    if formula.endogenous and formula.instruments:
        instrumented = reading.columns(formula.endogenous, after=regressors)
        instruments = reading.columns(formula.instruments, after=regressors)
        _check_instruments(formula, instrumented.encoder, instruments.encoder)
        endogenous = instrumented.encoder
        blocks.append(instrumented.X)
        spare += [len(terms) + j for j in endogenous.spare]
        terms += endogenous.terms
        noise = np.append(noise, reading.noise(instrumented))
    return RightSide(
        matrices.beside(blocks),
        terms,
        noise=noise,
        spare=tuple(spare),
        regressors=regressors,
        averaged=averaged,
        means=means,
        endogenous=endogenous,
        instruments=instruments,
    )


def _check_instruments(formula: Formula, endogenous: Encoder, instruments: Encoder) -> None:
    roles: dict[frozenset[str], str] = {}
    for role, side in (
        ("the outcome", formula.outcome),
        ("an exogenous regressor", formula.regressors),
        ("an endogenous regressor", endogenous.side),
        ("an excluded instrument", instruments.side),
    ):
        for term in side.terms:
            names = [factor.text for factor in term]
            if (other := roles.setdefault(frozenset(names), role)) != role:
                raise DataError(
                    f"{':'.join(names)} is both {other} and {role}. In y ~ x + [d ~ z] each term "
                    "stands once, and x is its own instrument."
                )
    if not endogenous.terms:
        raise DataError(
            f"{listing(endogenous.levels)}: one category is left, so none to instrument."
        )
    if len(instruments.terms) < len(endogenous.terms):
        raise DataError(
            f"Each endogenous column needs an instrument: {len(instruments.terms)} cannot identify "
            f"{listing(endogenous.terms)}."
        )


def _averaged(
    X: Any, terms: Sequence[str], who: Array, correlated: bool | Sequence[str]
) -> list[int]:
    """The columns whose individual means join the design."""
    if correlated is False or correlated is np.False_:
        return []
    steps = X[1:] - X[:-1]
    within = steps[np.flatnonzero(np.diff(who) == 0)]
    varies = matrices.sums_of_squares(within) > STILL**2 * matrices.sums_of_squares(steps)
    if correlated is True or correlated is np.True_:
        return np.flatnonzero(varies).tolist()
    if not isinstance(correlated, Iterable):
        raise DataError(f"correlated must be True, False or a list of terms, not {correlated!r}.")
    names = [correlated] if isinstance(correlated, str) else correlated
    found = {name: validation.positions(name, terms) for name in names}
    if fixed := [name for name, at in found.items() if not varies[at].any()]:
        raise DataError(
            f"correlated= takes regressors that vary over time, unlike {listing(fixed)}."
        )
    return sorted({j for at in found.values() for j in at if varies[j]})
