"""The indexes of a result's frames. pandas takes longer to make one than to make its frame."""

from collections.abc import Hashable
from functools import lru_cache

import numpy as np
import pandas as pd


@lru_cache(maxsize=32)
def _made(labels: tuple[Hashable, ...], name: str | None) -> pd.Index:
    return pd.Index(labels, name=name)


def index(labels: tuple[Hashable, ...], name: str | None = None) -> pd.Index:
    """An index of its own, so that editing it touches no other frame."""
    return _made(labels, name).copy(deep=True)


def pairs(outer: pd.Index, inner: pd.Index) -> pd.MultiIndex:
    """Every pair of labels, in the order given."""
    codes = np.divmod(np.arange(len(outer) * len(inner)), len(inner))
    return pd.MultiIndex(
        [outer, inner], codes, names=[outer.name, inner.name], verify_integrity=False
    )
