"""Coverage of intervals, and the size and power of tests.

A section is a module here with ``TITLE``, ``ABOUT`` and ``table(study)``. Most state a list of
``cases.Case``, and hand it to ``cases.scored``.
"""

import importlib

import pandas as pd

import pqr_cvx as pq
from pqr_cvx.experiments.coverage import targets
from pqr_cvx.experiments.study import Study

SECTIONS = ["biased", "untuned", "ordinary", "cost", "hypotheses", "spreads", "fragile", "schemes"]
SECTIONS += ["models", "chosen", "formulas", "applied", "weak", "powell", "predictions", "rules"]


def run(study: Study) -> None:
    for name in study.sections:
        if name not in SECTIONS:
            raise pq.DataError(f"A section of coverage must be one of {SECTIONS}, not {name!r}.")
    frames: dict[str, pd.DataFrame] = {}
    blocks: list[str | pd.DataFrame] = []
    for name in study.sections or SECTIONS:
        section = importlib.import_module(f"{__name__}.{name}")
        frames[name] = frame = section.table(study)
        study.save_table(name, frame, pq.Table.from_frame(frame, 2))
        blocks += [f"## {section.TITLE}\n\nSection `{name}`. {section.ABOUT}", _printed(frame)]
    if not study.sections:
        blocks = ["## Targets", targets.table(frames), *blocks]
    study.save_report("Do the intervals cover?", blocks, digits=2)


def _printed(frame: pd.DataFrame) -> pd.DataFrame:
    """With percentages to one decimal, and no column of failures unless there were any."""
    if "Failures" in frame and not frame.Failures.any():
        frame = frame.drop(columns="Failures")
    percentages = [name for name in frame if name.endswith("%")]
    return frame.assign(**{p: frame[p].map("{:.1f}".format, "ignore") for p in percentages})
