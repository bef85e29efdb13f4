"""Hypotheses in the user's words become the matrices of R b = r."""

import functools
import re
from collections.abc import Sequence

import numpy as np
from formulaic.errors import FormulaicError
from formulaic.utils.constraints import LinearConstraints

from pqr_cvx import arguments
from pqr_cvx.arrays import Array
from pqr_cvx.errors import DataError


def parse(
    hypothesis: str, terms: Sequence[str], quantiles: Sequence[object]
) -> tuple[Array, Array]:
    """Equations such as ``union[0.25] = union[0.75]``. A bare name stands for every quantile."""
    spellings = {form: j for j, t in enumerate(terms) for form in (t, t.replace(" ", ""), f"`{t}`")}
    names = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
    pattern = re.compile(rf"(?<![\w.])({names})(?![\w.])(?:\[([\d.]+)\])?")
    K, rows = len(quantiles), []

    def column(found: re.Match[str], k: int) -> str:
        if found[2]:
            arguments.choice("The quantile", float(found[2]), quantiles)
            k = quantiles.index(float(found[2]))
        return f"b{spellings[found[1]] * K + k}"

    if unknown := re.search(r"(?<![\w.])[^\W\d]\w*", pattern.sub(" ", hypothesis)):
        arguments.position(unknown[0], terms)
    # formulaic reads no exponents, as in 1e-3.
    exponent = re.compile(r"(?<![\w.])[\d.]+[eE][-+]?\d+")
    labels = [f"b{j}" for j in range(len(terms) * K)]
    for k in range(K):
        try:
            stated = pattern.sub(functools.partial(column, k=k), hypothesis)
            stated = exponent.sub(lambda m: np.format_float_positional(float(m[0])), stated)
            found = LinearConstraints.from_spec(stated, labels)
        except (FormulaicError, KeyError, RuntimeError, SyntaxError) as error:
            raise DataError(f"Cannot read {hypothesis!r} as linear equations: {error}") from None
        rows.append(np.column_stack([found.constraint_matrix, found.constraint_values]))
    system = np.unique(np.vstack(rows), axis=0)
    return system[:, :-1], system[:, -1]
