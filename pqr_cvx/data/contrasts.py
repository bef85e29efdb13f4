"""Which dummies a categorical factor makes in each term."""

import itertools
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import pandas as pd
from formulaic import ModelSpec
from formulaic.errors import DataMismatchWarning
from scipy import sparse

from pqr_cvx.data.evaluation import Categories
from pqr_cvx.data.formula import Interaction
from pqr_cvx.errors import DataError

SPARSE = ModelSpec(formula=[], output="sparse")  # type: ignore[arg-type]

Scope = dict[str, bool]  # a product's factors, each with whether it leaves out a base category


@dataclass(frozen=True, eq=False)
class Contrasts:
    names: list[str]
    table: sparse.csr_array  # categories by columns
    base: int | None  # the base category's column, if it has one


def contrasts(text: str, factor: Categories, reduced: bool) -> Contrasts:
    """formulaic's coding, worked out for one row of each category."""
    levels = factor.values.categories
    each = pd.Series(pd.Categorical.from_codes(range(len(levels)), dtype=factor.values.dtype))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", DataMismatchWarning)
            coded: Any = factor.encoder(
                each, reduced_rank=reduced, drop_rows=[], encoder_state={}, model_spec=SPARSE
            )
    except DataMismatchWarning:
        raise DataError(
            f"{text} leaves out some of the categories that occur. List them all, or remove "
            "their rows."
        ) from None
    except (TypeError, ValueError) as error:
        raise DataError(f"Cannot evaluate {text}: {error}") from error
    metadata = coded.__formulaic_metadata__
    fields = list(metadata.column_names)
    return Contrasts(
        names=[metadata.format.format(name=text, field=field) for field in fields],
        table=sparse.csr_array(coded.__wrapped__, dtype=float),
        base=fields.index(metadata.drop_field) if metadata.drop_field in fields else None,
    )


def scopes(
    term: Interaction, categorical: Collection[str], spanned: set[frozenset[str]]
) -> list[Scope]:
    """The products that a term adds to those already ``spanned``, which it then joins.

    All of a factor's dummies span a constant and its contrasts. So a term spans one piece for each
    subset of its categorical factors. It takes the pieces that are new, and wherever two differ
    only by one factor's contrasts, they merge into a product with all of that factor's dummies.
    """
    names = [factor.text for factor in term]
    options = [(name, None) if name in categorical else (name,) for name in names]
    pieces = [frozenset(filter(None, chosen)) for chosen in itertools.product(*options)]
    merged: list[Scope] = []
    for piece in sorted((piece for piece in pieces if piece not in spanned), key=len):
        _merge({name: name in categorical for name in names if name in piece}, merged)
    spanned.update(pieces)
    return merged


def _merge(scope: Scope, merged: list[Scope]) -> None:
    for other, name in itertools.product(merged, scope):
        if scope[name] and other == {key: scope[key] for key in scope if key != name}:
            merged.remove(other)
            return _merge(scope | {name: False}, merged)
    return merged.append(scope)
