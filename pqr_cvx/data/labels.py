"""Columns of ids, periods and categories, as codes into sorted labels."""

import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pqr_cvx.arrays import Array, renumbered
from pqr_cvx.errors import DataError

INVISIBLE = " \t\r\n\0\u200b\ufeff"


class Coded(NamedTuple):
    codes: Array  # each row's position among the labels, or -1 where it is missing
    labels: pd.Index

    def at(self, rows: Array) -> "Coded":
        """These rows, none of them missing or repeated, with only the labels that they use."""
        if len(rows) == len(self.codes):
            return Coded(self.codes.take(rows), self.labels)
        codes, used = renumbered(self.codes.take(rows))
        return Coded(codes, self.labels[used])


def cleaned(values: pd.Series) -> pd.Series:
    """A column of ids or categories, in which no label is spelt in two ways.

    Blank text, as Stata writes a missing string, is missing.
    """
    if values.dtype.kind not in "OU":
        return values
    declared = isinstance(values.dtype, pd.CategoricalDtype)
    levels = _distinct(values)
    texts = [unicodedata.normalize("NFKC", str(level)).strip(INVISIBLE) for level in levels]
    keys = texts if declared else [text.casefold().removesuffix(".") for text in texts]
    if len(set(keys)) == len(keys) and all(texts):
        return values
    first: dict[str, Any] = {}
    for level, text, key in zip(levels, texts, keys, strict=True):
        if text and (other := first.setdefault(key, level)) is not level:
            otherwise = "" if declared else " If they do differ, use .astype('category')."
            raise DataError(
                f"{values.name} holds both {other!a} and {level!a}, which would count as different."
                f" Give them one spelling and type.{otherwise}"
            )
    blanks = [level for level, text in zip(levels, texts, strict=True) if not text]
    return values.mask(values.isin(blanks))


def _distinct(values: pd.Series) -> list[Any]:
    try:
        # pandas compares Python's strings only up to the first NUL.
        if values.dtype == object or getattr(values.dtype, "storage", "") == "python":
            levels: Any = np.fromiter(dict.fromkeys(values.tolist()), object)
        else:
            levels = values.unique()
    except (TypeError, NotImplementedError):
        raise DataError(f"{values.name} must hold one value in each row, not a list.") from None
    return levels[~pd.isna(levels)].tolist()


def coded(values: pd.Series, ordered: bool = False) -> Coded:
    """Each row's position among the sorted labels that occur.

    If ``ordered``, as periods are, ordered categories keep their order, and numbers held as text
    sort as numbers.
    """
    dtype = values.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "iuf":
        codes, numbers = _factorized(values.to_numpy())
        return Coded(codes, pd.Index(numbers, name=values.name, copy=False))
    values = cleaned(values)
    declared = ordered and getattr(dtype, "ordered", False)
    raw: Any = values.to_numpy() if isinstance(dtype, np.dtype) else values.array
    codes, seen = pd.factorize(raw, sort=True)
    ranks = np.arange(len(seen))
    if isinstance(dtype, pd.CategoricalDtype) and not declared:
        ranks, seen = pd.factorize(np.asarray(seen), sort=True)
    labels = pd.Index(seen, name=values.name)
    if ordered and not declared and labels.inferred_type == "string":
        numbers = pd.to_numeric(labels.to_numpy(), errors="coerce")
        if not np.isnan(numbers).any():
            order = np.argsort(numbers)
            ranks, labels = np.argsort(order)[ranks], labels[order]
    return Coded(np.append(ranks, -1)[codes], labels)


def _factorized(numbers: Array) -> tuple[Array, Array]:
    """``pd.factorize``, sorted. Integers that lie close together are counted, and not hashed."""
    if numbers.dtype.kind == "i" and len(numbers):
        least = numbers.min()
        if int(numbers.max()) - int(least) < 2 * len(numbers):
            codes, used = renumbered(np.subtract(numbers, least, dtype=np.intp))
            return codes, (used + least).astype(numbers.dtype)
    return pd.factorize(numbers, sort=True)


def cells(parts: Sequence[Coded]) -> Coded:
    """The combinations that occur of several complete columns' labels, sorted."""
    if len(parts) == 1:
        return parts[0]
    codes = parts[0].codes
    for part in parts[1:]:  # numbering the cells afresh each time prevents overflow
        codes = _factorized(codes * len(part.labels) + part.codes)[0]
    example = np.empty(codes.max() + 1, int)
    example[codes] = np.arange(len(codes))
    levels: Any = [part.labels for part in parts]
    positions: Any = [part.codes[example] for part in parts]
    names = [part.labels.name for part in parts]
    return Coded(codes, pd.MultiIndex(levels, positions, names=names, verify_integrity=False))
