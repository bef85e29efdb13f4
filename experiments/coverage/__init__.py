"""Coverage of intervals, and the size and power of tests.

A section is a module here with ``TITLE``, ``ABOUT`` and ``table(study)``. Most state a list of
``cases.Case``, and hand it to ``cases.scored``.
"""

import importlib

import pandas as pd

import pqr_cvx as pq
from pqr_cvx.experiments.study import Study

SECTIONS = ["ordinary", "hypotheses", "fragile", "schemes", "models", "formulas", "chosen", "rules"]
SECTIONS += ["applied", "weak", "spreads"]


def run(study: Study) -> None:
    for name in study.sections:
        if name not in SECTIONS:
            raise pq.DataError(f"A section of coverage must be one of {SECTIONS}, not {name!r}.")
    blocks: list[str | pd.DataFrame] = [
        "`se/sd` is the mean standard error over the true spread, and `bias/sd` says whether an "
        "estimator is centred. `given` is the share of replications with a standard error, and "
        "`rejects` the share of all replications in which the 5% test rejects the truth."
    ]
    for name in study.sections or SECTIONS:
        section = importlib.import_module(f"{__name__}.{name}")
        frame = section.table(study)
        study.save_table(name, frame, pq.Table.from_frame(frame, 3))
        blocks += [f"## {section.TITLE}\n\n{section.ABOUT}", frame]
    study.save_report("Do the intervals cover?", blocks, digits=3)
