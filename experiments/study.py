"""What every study shares: its options, and the files that it writes."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

import pqr_cvx as pq


@dataclass(frozen=True)
class Study:
    """One run of one study, which writes into ``folder``."""

    folder: Path
    quick: bool = False
    reps: int | None = None
    seed: int = 0
    n_jobs: int = -1
    checkpoint: Path | None = None
    sections: tuple[str, ...] = ()  # the parts to run, of a study that has them. By default, all

    def replications(self, full: int, quick: int) -> int:
        return self.reps or (quick if self.quick else full)

    def simulate(
        self, name: str, designs: Any, estimators: Any, reps: int
    ) -> pq.simulate.Simulation:
        """Run a simulation with this study's seed and workers, checkpointed under ``name``."""
        folder = self.checkpoint / name if self.checkpoint else None
        return pq.simulate.run(
            designs, estimators, reps, seed=self.seed, n_jobs=self.n_jobs, checkpoint=folder
        )

    def save_table(self, name: str, frame: pd.DataFrame, latex: pq.Table | None = None) -> None:
        """Write the frame's columns as CSV, and a table as LaTeX."""
        frame.to_csv(self.folder / f"{name}.csv", index=False)
        if latex is not None:
            (self.folder / f"{name}.tex").write_text(latex.to_latex(), encoding="utf-8")

    def save_figure(self, name: str, figure: Figure, data: pd.DataFrame) -> None:
        """Write a figure as PNG and PDF, and its data as CSV."""
        figure.savefig(self.folder / f"{name}.png", dpi=200)
        figure.savefig(self.folder / f"{name}.pdf")
        self.save_table(name, data)

    def save_report(
        self, title: str, blocks: Sequence[str | pd.DataFrame], digits: int = 4
    ) -> None:
        """Write ``report.md`` from paragraphs and frames, and ``run.json`` to repeat the run by."""
        parts = [
            block if isinstance(block, str) else pq.Table.from_frame(block, digits).to_markdown()
            for block in blocks
        ]
        if self.quick:
            parts.insert(0, "This is a `--quick` run, with thinner grids and fewer draws.")
        text = "\n\n".join([f"# {title}", *parts])
        (self.folder / "report.md").write_text(text + "\n", encoding="utf-8")
        record = {"version": 1, "seed": self.seed, "quick": self.quick, "reps": self.reps}
        text = json.dumps(record | {"packages": pq.simulate.versions()}, indent=2)
        (self.folder / "run.json").write_text(text + "\n")


def published(beside: str, name: str = "published") -> pd.DataFrame:
    """Numbers to compare with, never to estimate from. Each file's first lines give its source.

    ``beside`` is the ``__file__`` of a module in the study's folder.
    """
    return pd.read_csv(Path(beside).with_name(f"{name}.csv"), comment="#")


def failure_note(simulation: pq.simulate.Simulation) -> str:
    """A sentence that counts a simulation's failed fits."""
    failures = simulation.failures
    if failures.empty:
        return "No fit failed."
    return f"{len(failures)} fits failed and are left out. The first said: {failures.error[0]}"
