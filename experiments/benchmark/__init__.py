"""The benchmark: side by side with R's quantreg, hand-written cvxpy and Python's other tools."""

import os
import platform
from collections.abc import Iterator

import pandas as pd
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from pqr_cvx.experiments.benchmark import by_hand, calls, peers, processes, quantreg, structure
from pqr_cvx.experiments.benchmark.clock import Timing
from pqr_cvx.experiments.study import Study


def run(study: Study) -> None:
    sections: dict[str, Iterator[Timing]] = {
        # First, since a new process inherits this one's peak memory.
        "processes": processes.rows(study.quick),
        "quantreg": quantreg.rows(study.quick),
        "cvxpy": by_hand.rows(study.quick),
        "python": peers.rows(study.quick),
        "structure": structure.rows(study.quick),
        "calls": calls.rows(study.quick),
    }
    blocks: list[str | pd.DataFrame] = [
        f"{platform.machine()}, {os.cpu_count()} cores. One thread on each side unless stated. "
        "`gap` is the largest relative difference between the two sides' objectives."
    ]
    if not quantreg.installed():
        del sections["quantreg"]
        blocks.append("R's quantreg is absent, so its rows are skipped (Debian: r-cran-quantreg).")
        print(blocks[-1])
    with threadpool_limits(1):
        for name, rows in sections.items():
            frame = pd.DataFrame(list(tqdm(rows, name, leave=False, disable=None)))
            study.save_table(name, frame)
            blocks += [f"## {name}", frame if len(frame) else "No peer is installed."]
    study.save_report("Speed", blocks)
