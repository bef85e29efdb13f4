"""The benchmark: side by side with R's quantreg and conquer, cvxpy, and Python's other tools."""

import os
import platform

import pandas as pd
from threadpoolctl import threadpool_limits
from tqdm import tqdm

import pqr_cvx as pq
from pqr_cvx.experiments.benchmark import (
    by_hand,
    calls,
    peers,
    pooled,
    processes,
    quantreg,
    small,
    structure,
)
from pqr_cvx.experiments.study import Study

SECTIONS = {
    # First, since a new process inherits this one's peak memory.
    "scale": ("How large a panel can I fit?", processes.at_scale),
    "startup": ("How long does it take to start?", processes.starting),
    "panels": ("How fast are panel fits?", quantreg.rows),
    "small": ("How fast are many small fits?", small.rows),
    "pooled": ("How fast are pooled fits?", pooled.rows),
    "cvxpy": ("What would writing it in cvxpy cost?", by_hand.rows),
    "python": ("How do other Python packages compare?", peers.rows),
    "structure": ("What does a harder problem cost?", structure.rows),
    "calls": ("How long does each call take?", calls.rows),
}


def run(study: Study) -> None:
    for name in study.sections:
        if name not in SECTIONS:
            raise pq.DataError(f"A section of speed must be one of {list(SECTIONS)}, not {name!r}.")
    blocks: list[str | pd.DataFrame] = [
        f"{platform.machine()}, {os.cpu_count()} cores. One thread on each side unless stated. "
        "`Gap` is the largest relative difference between the two sides' objectives."
    ]
    for package in "quantreg", "conquer":
        if not quantreg.installed(package):
            blocks.append(f"R's {package} is absent, so its rows are skipped.")
            print(blocks[-1])
    processes.python(processes.COMPILE)  # elsewhere, since compiling would raise the peak memory
    pq.compile_solver()  # only loads it, which no timing should include
    with threadpool_limits(1):
        for name, (title, rows) in SECTIONS.items():
            if name in (study.sections or SECTIONS):
                frame = pd.DataFrame(list(tqdm(rows(study.quick), name, leave=False, disable=None)))
                study.save_table(name, frame)
                blocks += [f"## {title}", _printed(frame) if len(frame) else "Nothing was timed."]
    study.save_report("Speed", blocks)


def _printed(frame: pd.DataFrame) -> pd.DataFrame:
    """With units, and two or three digits."""
    formats = {
        "speed-up": _times,
        "times as long": _times,
        "gap": "{:.0e}".format,
        "peak GB": "{:.2f}".format,
    }
    columns = {}
    for name, values in frame.dropna(axis=1, how="all").items():
        write = _duration if str(name).endswith(" (s)") else formats.get(str(name), str)
        heading = str(name).removesuffix(" (s)")
        columns[heading[0].upper() + heading[1:]] = values.map(write, "ignore").fillna("")
    return pd.DataFrame(columns)


def _duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{_rounded(1000 * seconds)} ms"


def _times(ratio: float) -> str:
    return f"{_rounded(ratio)}x"


def _rounded(value: float) -> str:
    return f"{value:.{0 if value >= 9.95 else 1 if value >= 0.995 else 2}f}"
