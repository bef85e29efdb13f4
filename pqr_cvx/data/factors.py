"""The terms after a formula's bar sort the rows into levels."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from pqr_cvx.arrays import Array


def cells(parts: Sequence[tuple[Array, pd.Index]]) -> tuple[Array, pd.Index]:
    """Each row's cell and the sorted cells that occur, from each column's codes and labels."""
    if len(parts) == 1:
        return parts[0]
    codes = parts[0][0]
    for more, labels in parts[1:]:  # numbering the cells afresh each time prevents overflow
        codes = pd.factorize(codes * len(labels) + more, sort=True)[0]
    example = np.empty(codes.max() + 1, int)
    example[codes] = np.arange(len(codes))
    return codes, pd.MultiIndex(
        levels=[labels for _, labels in parts],  # type: ignore[misc]
        codes=[more[example] for more, _ in parts],  # type: ignore[misc]
        names=[labels.name for _, labels in parts],
        verify_integrity=False,
    )


def nested(codes: Array, who: Array) -> bool:
    """Whether each level lies within one individual."""
    owner = np.empty(codes.max() + 1, who.dtype)
    owner[codes] = who
    return bool((owner[codes] == who).all())
