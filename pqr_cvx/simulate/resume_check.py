"""Before a study resumes, saved cells are recomputed, to check that today's code reproduces them.

A cell is one estimator on one sample. One is replayed for each design and estimator, the first
batch after an upgrade, and all of them after an edit. An edit that changes no number is accepted.
"""

import json
import math
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pqr_cvx import tolerances
from pqr_cvx.errors import CheckpointError, PqrWarning
from pqr_cvx.simulate.checkpoint import FORMAT, Batch, Cell, Checkpoint, Records, versions
from pqr_cvx.simulate.scores import Record
from pqr_cvx.validation import listing

Task = tuple[Batch, list[Cell]]  # some cells of a batch, to be computed


class Difference(NamedTuple):
    """A saved cell that today's estimator does not reproduce."""

    batch: Batch
    rep: int
    estimator: str
    error: str  # what the estimator raises today, if it does


@dataclass(frozen=True)
class Replay:
    """A comparison of a checkpoint with today's designs and estimators."""

    checkpoint: Checkpoint
    fingerprints: list[dict[str, str]]  # today's, by design and estimator
    draw: Callable[[int, int], pd.DataFrame]  # the sample of a design and a replication
    compute: Callable[[list[Task]], Generator[tuple[Batch, Records], None, None]]

    def require_same_settings(self, settings: dict[str, Any]) -> None:
        saved = self.checkpoint.settings
        for key in ("seed", "designs", "estimators"):
            # Compared as text, since the order of the designs numbers their files.
            if json.dumps(saved[key]) != json.dumps(settings[key]):
                raise self._other_study(f"it was made with {key} = {saved[key]}")

    def reproduces(self, batches: list[Batch], finished: bool) -> bool:
        """Whether today's code reproduces the saved batches.

        If it does not, that is an error, with one exception. A finished study gives only a warning
        when the cause is an upgrade or a broken environment, and not the user's edit.
        """
        self._require_no_copies(batches)
        self._require_no_lost_records(batches)
        found = self._first_difference(batches)
        if found is None:
            return True
        folder, upgraded = self.checkpoint.folder, self._upgraded
        now = f"now raises {found.error}" if found.error else "now gives other numbers"
        where = f"replication {found.rep} in {folder / found.batch.name}"
        what = f"for {where}, {found.estimator!r} {now}"
        # An upgrade of Python or of this package can change a fingerprint without any edit.
        if self._edited(found.batch, found.estimator) and not upgraded & {"python", "pqr_cvx"}:
            raise self._other_study(f"an estimator changed, or its design did: {what}")
        if not upgraded and not found.error:
            cause = "an estimator changed, or something that it reads did, or it has no seed"
            raise self._other_study(f"{cause}: {what}")

        saved = self.checkpoint.settings["versions"]
        made_with = listing(f"{name} {saved.get(name)}" for name in sorted({"pqr_cvx", *upgraded}))
        if finished:
            message = f"This study is returned as it was saved, with {made_with}. Note that {what}."
            warnings.warn(message, PqrWarning, stacklevel=4)
            return False
        remedy = "Install those versions to finish it" if upgraded else "Fix that to resume"
        raise CheckpointError(
            f"The study in {folder} was made with {made_with}, and cannot be continued: {what}. "
            f"{remedy}, or name a new folder to start afresh. {self._how_to_read}"
        )

    @property
    def _upgraded(self) -> set[str]:
        """The packages whose version has changed since the study was saved."""
        saved, today = self.checkpoint.settings["versions"], versions()
        changed = {name for name in saved if saved[name] != today.get(name)}
        return changed | {"pqr_cvx"} if self.checkpoint.format < FORMAT else changed

    def _edited(self, batch: Batch, estimator: str) -> bool:
        today = self.fingerprints[batch.design][estimator]
        return batch.fingerprints.get(estimator, today) != today

    def _first_difference(self, batches: list[Batch]) -> Difference | None:
        with closing(self.compute(list(self._tasks(batches)))) as replayed:
            for batch, records in replayed:
                for (rep, name), record in records.items():
                    if not _same(batch.records[rep, name], record):
                        return Difference(batch, rep, name, record.error)
        return None

    def _tasks(self, batches: list[Batch]) -> Iterator[Task]:
        """The cells to replay, by the table in docs/checkpoints.md. Failures are left out."""
        upgraded, visited = self._upgraded, set()
        for batch in batches:
            spot_checks, rest = [], []
            for name in self.checkpoint.settings["estimators"]:
                cells = [(rep, name) for rep in batch.reps if not batch.records[rep, name].error]
                if not cells:
                    continue
                is_first_batch = (batch.design, name) not in visited
                visited.add((batch.design, name))
                if self._edited(batch, name) or (is_first_batch and upgraded):
                    spot_checks.append(cells[0])
                    rest += cells[1:]
                elif is_first_batch or not batch.fingerprints:
                    spot_checks.append(cells[0])
            yield batch, spot_checks  # most differences show here, without waiting for the rest
            yield batch, rest

    def _require_no_copies(self, batches: list[Batch]) -> None:
        """In format 1, only this reveals a copied batch: equal estimates from different samples."""
        first_with: dict[str, Batch] = {}
        for batch in batches:
            estimates = [row.estimate for r in batch.records.values() for row in r.coefficients]
            if batch.fingerprints or not any(estimates):  # a lasso may give zeros in any design
                continue
            first, rep = first_with.setdefault(repr(batch.records), batch), batch.reps.start
            if first is batch or self.draw(first.design, rep).equals(self.draw(batch.design, rep)):
                continue
            fault = f"has the same records as {first.name}, so one is a copy"
            raise self.checkpoint.bad_batch(batch, fault)

    def _require_no_lost_records(self, batches: list[Batch]) -> None:
        """Where format 1 has no record of a cell, its estimator must return an empty dict."""
        with closing(self.compute([(batch, batch.unrecorded) for batch in batches])) as replayed:
            for batch, records in replayed:
                if lost := [cell for cell, record in records.items() if record.rows]:
                    raise self.checkpoint.incomplete(batch, min(lost))

    def _other_study(self, reason: str) -> CheckpointError:
        return CheckpointError(
            f"The checkpoint in {self.checkpoint.folder} belongs to a different simulation: "
            f"{reason}. Name a new folder for this one. {self._how_to_read}"
        )

    @property
    def _how_to_read(self) -> str:
        return f"pq.simulate.load({str(self.checkpoint.folder)!r}) reads it as it was saved."


def _same(saved: Record, replayed: Record) -> bool:
    """Whether each saved score and row is reproduced, to the solver's relative accuracy."""
    if replayed.error or [row.term for row in saved.rows] != [row.term for row in replayed.rows]:
        return False
    for name, score in saved.scores.items():
        if not math.isclose(score, replayed.scores.get(name, math.nan), rel_tol=tolerances.SOLVER):
            return False
    for old, new in zip(saved.rows, replayed.rows, strict=True):
        if np.isnan(old.conventional_low):  # formats 1 and 2 did not store it
            new = new._replace(conventional_low=np.nan, conventional_high=np.nan)
        _term, _quantile, *numbers = old
        largest = max((abs(number) for number in numbers if np.isfinite(number)), default=0)
        allowed = tolerances.SOLVER * largest
        if not np.allclose(old[1:], new[1:], rtol=0, atol=allowed, equal_nan=True):
            return False
    return True
