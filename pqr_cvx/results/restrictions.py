"""Hypotheses in the user's words become the matrices of R b = r."""

import functools
import re
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from formulaic.errors import FormulaicError
from formulaic.utils.constraints import LinearConstraints

from pqr_cvx import arguments
from pqr_cvx.arrays import Array
from pqr_cvx.errors import DataError

NAME = re.compile(r"(?<![\w.])[^\W\d]\w*(\([^()]*\))?(\[T\.[^\]]*\])?")
SEVERAL = re.compile(r"(b\d+(?:\|b\d+)+)")


def _equations(text: str) -> str:
    """Plain equations. Left whole, formulaic would read ``a = b = 0`` as ``a - b - 0 = 0``."""
    chains = [re.split("==?", chain) for chain in text.split(",")]
    links = [link for sides in chains for link in [*map("=".join, pairwise(sides))] or sides]
    return ",".join(map(_each, links))


def _each(equation: str) -> str:
    """``b1|b2 = b3|b4`` becomes ``b1 = b3,b2 = b4``."""
    groups = [group.split("|") for group in SEVERAL.findall(equation)]
    if len({len(group) for group in groups}) > 1:
        raise DataError("An equation joins terms with different numbers of coefficients.")
    template = SEVERAL.sub("%s", equation.replace("%", "%%"))
    return ",".join(template % names for names in zip(*groups, strict=True)) or equation


def parse(
    hypothesis: str, terms: Sequence[str], quantiles: Sequence[object]
) -> tuple[Array, Array]:
    """Equations such as ``union[0.25] = union[0.75]``.

    A bare name stands for every quantile, and a term such as ``C(year)`` for each of its dummies.
    """
    if not isinstance(hypothesis, str):
        raise DataError('A hypothesis is one text, with commas between equations: "x = 0, z = 1".')
    members: dict[str, list[int]] = {}
    for j, term in enumerate(terms):
        members.setdefault(arguments.LEVEL.sub("", term), []).append(j)
    members |= {term: [j] for j, term in enumerate(terms)}
    spellings = {s: at for t, at in members.items() for s in (t, t.replace(" ", ""), f"`{t}`")}
    names = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
    pattern = re.compile(rf"(?<![\w.])({names})(?![\w.]|\[T\.)(?:\[([\d.]+)\])?")
    K, rows = len(quantiles), []

    def column(found: re.Match[str], k: int) -> str:
        if found[2]:
            arguments.choice("The quantile", float(found[2]), quantiles)
            k = quantiles.index(float(found[2]))
        return "|".join(f"b{j * K + k}" for j in spellings[found[1]])

    if unknown := NAME.search(pattern.sub(" ", hypothesis)):
        arguments.position(unknown[0], terms)
    # formulaic reads no exponents, as in 1e-3.
    exponent = re.compile(r"(?<![\w.])[\d.]+[eE][-+]?\d+")
    labels = [f"b{j}" for j in range(len(terms) * K)]
    for k in range(K):
        try:
            stated = pattern.sub(functools.partial(column, k=k), hypothesis)
            stated = exponent.sub(lambda m: np.format_float_positional(float(m[0])), stated)
            found = LinearConstraints.from_spec(_equations(stated), labels)
        except (FormulaicError, KeyError, RuntimeError, SyntaxError) as error:
            reason = str(error).partition("\n")[0]
            raise DataError(f"Cannot read {hypothesis!r} as linear equations: {reason}") from None
        rows.append(np.column_stack([found.constraint_matrix, found.constraint_values]))
    system = np.unique(np.vstack(rows), axis=0)
    return system[:, :-1], system[:, -1]
