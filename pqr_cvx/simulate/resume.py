"""Whether the batches in a checkpoint are those that today's designs and estimators would give."""

import json
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pqr_cvx.errors import CheckpointError, PqrWarning
from pqr_cvx.simulate.checkpoint import Batch, Checkpoint
from pqr_cvx.simulate.scoring import Outcome, Outcomes
from pqr_cvx.validation import listing

TOLERANCE = 1e-6  # of the largest number in a row, which leaves room for another machine's rounding


class Work(NamedTuple):
    """Some replications and estimators of one design."""

    design: int
    cells: list[tuple[int, str]]


class Difference(NamedTuple):
    """A saved outcome that today's estimator does not repeat."""

    batch: Batch
    rep: int
    estimator: str
    error: str  # what the estimator raises today, if it does


def require_same_study(store: Checkpoint, settings: dict[str, Any]) -> None:
    for key in ("seed", "designs", "estimators"):
        # Compared as text, since the order of the designs numbers their files.
        if json.dumps(store.settings[key]) != json.dumps(settings[key]):
            raise _other_study(store, f"it was made with {key} = {store.settings[key]}")


def _other_study(store: Checkpoint, why: str) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint in {store.folder} belongs to a different simulation: {why}. "
        f"Name a new folder for this one. {store.how_to_read}"
    )


@dataclass(frozen=True)
class Audit:
    """A comparison of saved batches with what today's code computes."""

    store: Checkpoint
    versions: dict[str, str]  # of today's packages
    code: list[dict[str, str]]  # today's fingerprints, by design and estimator
    compute: Callable[[list[Work]], Generator[Outcomes, None, None]]

    def passes(self, batches: list[Batch], finished: bool) -> bool:
        """Whether they agree. If not, a finished, unedited study stands, with a warning."""
        self._require_blanks(batches)
        found = self._first_difference(batches)
        if found is None:
            return True
        where = f"replication {found.rep} in {self.store.folder / found.batch.name}"
        now = f"now raises {found.error}" if found.error else "now gives other numbers"
        what = f"for {where}, {found.estimator!r} {now}"
        # Another Python compiles the same source to other code.
        comparable = not self._upgraded & {"python", "pqr_cvx"}
        if comparable and self._edited(found.batch, found.estimator):
            raise _other_study(self.store, f"an estimator changed, or its design did: {what}")
        if not self._upgraded and not found.error:
            cause = "an estimator changed, or something that it reads did, or it has no seed"
            raise _other_study(self.store, f"{cause}: {what}")
        made = self.store.settings["versions"]
        maker = listing(f"{name} {made.get(name)}" for name in sorted({"pqr_cvx", *self._upgraded}))
        if finished:
            message = f"This study is returned as it was saved, with {maker}. Note that {what}."
            warnings.warn(message, PqrWarning, stacklevel=4)
            return False
        remedy = "Install those versions to finish it" if self._upgraded else "Mend that to resume"
        raise CheckpointError(
            f"The study in {self.store.folder} was made with {maker}, and cannot be continued: "
            f"{what}. {remedy}, or name a new folder to start afresh. {self.store.how_to_read}"
        )

    @property
    def _upgraded(self) -> set[str]:
        """The packages that have changed since the study was saved."""
        made = self.store.settings["versions"]
        changed = {name for name in made if made[name] != self.versions.get(name)}
        return changed | {"pqr_cvx"} if self.store.version == 1 else changed

    def _edited(self, batch: Batch, estimator: str) -> bool:
        return bool(batch.code) and batch.code[estimator] != self.code[batch.design][estimator]

    def _require_blanks(self, batches: list[Batch]) -> None:
        doubtful = [batch for batch in batches if batch.blank]
        with closing(self.compute([Work(b.design, b.blank) for b in doubtful])) as computed:
            for batch, outcomes in zip(doubtful, computed, strict=True):
                if lost := [cell for cell, outcome in outcomes.items() if outcome.rows]:
                    raise self.store.incomplete(batch, min(lost))

    def _first_difference(self, batches: list[Batch]) -> Difference | None:
        plan = [(batch, cells) for batch, cells in self._plan(batches) if cells]
        with closing(self.compute([Work(b.design, cells) for b, cells in plan])) as computed:
            for (batch, _), outcomes in zip(plan, computed, strict=True):
                for (rep, name), outcome in outcomes.items():
                    if not _same(batch.outcomes[rep, name], outcome):
                        return Difference(batch, rep, name, outcome.error)
        return None

    def _plan(self, batches: list[Batch]) -> Iterator[tuple[Batch, list[tuple[int, str]]]]:
        """What to compute again: the less that is known of the code behind a batch, the more."""
        met = set()
        for batch in batches:
            at_once, later = [], []
            for name in self.code[batch.design]:
                cells = [(r, name) for r in batch.reps if not batch.outcomes[r, name].error]
                first = bool(cells) and (batch.design, name) not in met
                if self._edited(batch, name) or (first and self._upgraded):
                    later += cells[1:]
                elif batch.code and not first:
                    continue
                if cells:
                    met.add((batch.design, name))
                    at_once.append(cells[0])
            yield batch, at_once  # most differences show here, without waiting for the rest
            yield batch, later


def _same(saved: Outcome, fresh: Outcome) -> bool:
    if fresh.error or [row.term for row in saved.rows] != [row.term for row in fresh.rows]:
        return False
    pairs = [(old[1:], new[1:]) for old, new in zip(saved.rows, fresh.rows, strict=True)]
    for old, new in np.array(pairs):
        values = np.abs(old[1:])  # after the quantile
        room = TOLERANCE * values[np.isfinite(values)].max(initial=0)
        if not np.allclose(old, new, rtol=0, atol=room, equal_nan=True):
            return False
    return True


def require_no_twins(store: Checkpoint, batches: list[Batch], draw: Callable[..., Any]) -> None:
    """Format 1 does not name a batch's design, so a copy shows as the same fits to other data."""
    holders: dict[str, Batch] = {}
    for batch in batches:
        rows = [row for outcome in batch.outcomes.values() for row in outcome.rows]
        if batch.code or not any(row.estimate and not np.isnan(row.quantile) for row in rows):
            continue
        twin, rep = holders.setdefault(repr(batch.outcomes), batch), batch.reps.start
        if twin is not batch and not draw(twin.design, rep).equals(draw(batch.design, rep)):
            raise store.damaged(batch, f"has the same records as {twin.name}, so one is a copy")
