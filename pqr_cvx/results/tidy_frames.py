"""Frames like ``tidy()``'s, such as ``statistics`` or a fitted curve, for tables and plots.

A frame's ``attrs`` may name the ``variable`` that its terms are values of, the ``estimand``, and a
column ``by`` which it holds several curves.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from pqr_cvx.errors import DataError
from pqr_cvx.results import labels

Frames = Mapping[str, pd.DataFrame]  # by the name to show
COLUMNS = ["term", "quantile", "estimate", "std_error", "p_value", "conf_low", "conf_high"]


def checked(frames: Frames) -> dict[str, pd.DataFrame]:
    """The user's frames, one for each curve, with every column. A row without a quantile has ""."""
    curves = {}
    for name, frame in frames.items():
        if frame.empty or not {"term", "estimate"} <= set(frame.columns):
            raise DataError("A frame needs rows, and columns term and estimate as in fit.tidy().")
        if frame.attrs.get("by") not in frame:
            curves[name] = _completed(frame)
            continue
        for setting, curve in frame.groupby(frame.attrs["by"], sort=False):
            curves[f"{name}, {setting}" if len(frames) > 1 else str(setting)] = _completed(curve)
    return curves


def _completed(frame: pd.DataFrame) -> pd.DataFrame:
    frame = frame.reindex(columns=frame.columns.union(COLUMNS, sort=False))
    frame = frame.astype({"term": str, "quantile": object})
    frame.loc[frame["quantile"].isna(), "quantile"] = ""
    if frame.duplicated(["term", "quantile"]).any():
        raise DataError("A frame needs one row for each term and quantile.")
    return frame


def select(terms: Any, frames: Iterable[pd.DataFrame], variable: str = "") -> dict[str, str]:
    """The label of each term to show, which is such as "age = 2" for the values of a variable."""
    known = (term for frame in frames for term in frame.term)
    return labels.pick(terms, {t: f"{variable} = {t}" if variable else t for t in known})


def common(frames: Frames, attribute: str) -> str:
    """That one of the frames' ``attrs``, if they all have the same."""
    values = {str(frame.attrs.get(attribute, "")) for frame in frames.values()}
    return values.pop() if len(values) == 1 else ""
