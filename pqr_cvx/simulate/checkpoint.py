"""Finished batches on disk, as JSON: ``settings.json``, and one file for each batch.

docs/simulation.md describes both formats. Format 1 is read, and format 2 is read and written.
"""

import hashlib
import json
import math
import os
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pqr_cvx.errors import CheckpointError
from pqr_cvx.simulate.scoring import NAN, Outcome, Outcomes, Row

VERSION = 2
SETTINGS = {"seed": int, "reps": int, "designs": dict, "estimators": list, "versions": dict}
BATCH_NAME = re.compile(r"design(\d+)-reps(\d+)-(\d+)\.json")
MEND = "Restore it from a copy, or move it out of the folder so that the next run computes it."


@dataclass
class Batch:
    """Consecutive replications of one design."""

    design: int
    reps: range
    outcomes: Outcomes = field(default_factory=dict)
    code: dict[str, str] = field(default_factory=dict)  # each estimator's fingerprint, if known
    # Format 1 has no record of an estimator that returned {}, so a lost record looks the same.
    blank: list[tuple[int, str]] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"design{self.design}-reps{self.reps.start}-{self.reps.stop}.json"


class Checkpoint:
    """A folder, and the settings that it holds. They are empty until a study begins there."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        self.settings: dict[str, Any] = {}
        self.version, self.study = VERSION, ""
        path = self.folder / "settings.json"
        if self.folder.is_file():
            raise CheckpointError(f"{self.folder} is a file. A checkpoint is a folder.")
        if not path.exists():
            if any(self.folder.glob("design*-reps*.json")):
                raise CheckpointError(f"{path} is missing. Restore it from a copy.")
            return
        saved = _read(path, "Restore it from a copy, or name a new folder.")
        for key, kind in SETTINGS.items():
            if not isinstance(saved.get(key), kind):
                raise CheckpointError(f"{path} is damaged: it has no {key}. Restore a copy.")
        self.settings = {key: saved[key] for key in SETTINGS}
        self.version, self.study = saved["version"], saved.get("study", "")

    @property
    def how_to_read(self) -> str:
        return f"pq.simulate.load({str(self.folder)!r}) reads it as it was saved."

    def begin(self, settings: dict[str, Any], code: list[dict[str, str]]) -> None:
        """Record the settings of a run that is about to save batches."""
        settings = settings | {"reps": max(settings["reps"], self.settings.get("reps", 0))}
        if (self.version, self.settings) == (VERSION, settings):
            return
        self.study = self.study or _checksum([settings["seed"], settings["designs"], code])
        self.version, self.settings = VERSION, settings
        self.folder.mkdir(parents=True, exist_ok=True)
        self._write("settings.json", {"study": self.study} | settings)

    def save(self, batch: Batch) -> None:
        records = [
            [rep, name, error, [[row.term, *map(_plain, row[1:])] for row in rows], _plains(scores)]
            for (rep, name), (rows, scores, error) in batch.outcomes.items()
        ]
        content = {"study": self.study, "name": batch.name, "code": batch.code, "records": records}
        self._write(batch.name, content | {"checksum": _checksum([batch.code, records])})

    def batches(self) -> dict[tuple[int, int], Batch]:
        """The saved batches, by design and first replication. An extended one counts once."""
        names = (BATCH_NAME.fullmatch(path.name) for path in self.folder.glob("design*.json"))
        longest = {}
        for design, start, stop in sorted([*map(int, name.groups())] for name in names if name):
            longest[design, start] = Batch(design, range(start, stop))
        for batch in longest.values():
            self._fill(batch)
        return longest

    def damaged(self, batch: Batch, how: str) -> CheckpointError:
        return CheckpointError(f"{self.folder / batch.name} {how}. {MEND}")

    def incomplete(self, batch: Batch, cell: tuple[int, str]) -> CheckpointError:
        return self.damaged(batch, f"is incomplete at replication {cell[0]} of {cell[1]!r}")

    def _fill(self, batch: Batch) -> None:
        saved = _read(self.folder / batch.name, MEND)
        if batch.design >= len(self.settings["designs"]):
            raise self.damaged(batch, "belongs to no design of this study")
        try:
            if saved["version"] == 1:
                batch.outcomes = _from_format_1(saved["records"])
            elif saved["study"] != self.study:
                raise self.damaged(batch, "was copied from another study")
            elif saved["name"] != batch.name:
                raise self.damaged(batch, f"is a copy of {saved['name']}")
            elif saved["checksum"] != _checksum([saved["code"], saved["records"]]):
                raise self.damaged(batch, "is damaged: its records are not those that were saved")
            else:
                batch.outcomes, batch.code = _from_format_2(saved["records"]), saved["code"]
        except CheckpointError:
            raise
        except (KeyError, TypeError, ValueError):
            raise self.damaged(batch, "is damaged: its records cannot be read") from None
        expected = {(rep, name) for rep in batch.reps for name in self.settings["estimators"]}
        if batch.outcomes.keys() - expected:
            raise self.damaged(batch, "holds the records of another batch")
        missing = expected - batch.outcomes.keys()
        if saved["version"] == 1:
            fitted = {name for (_, name), outcome in batch.outcomes.items() if outcome.has_fit}
            batch.blank = sorted(cell for cell in missing if cell[1] not in fitted)
            batch.outcomes |= {cell: Outcome([], {}) for cell in batch.blank}
            missing = missing.difference(batch.blank) | _short_of_a_quantile(batch.outcomes)
        if missing:
            raise self.incomplete(batch, min(missing))

    def _write(self, name: str, content: dict[str, Any]) -> None:
        """Write beside the target and rename, so that a killed run leaves no half of a file."""
        partial = self.folder / f"{name}.{os.getpid()}.partial"
        try:
            partial.write_text(json.dumps({"version": VERSION} | content, allow_nan=False))
            partial.replace(self.folder / name)
        finally:
            partial.unlink(missing_ok=True)


def _read(path: Path, remedy: str) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        version = content["version"]
    except (ValueError, KeyError, TypeError):
        raise CheckpointError(f"{path} is damaged. {remedy}") from None
    if version not in (1, VERSION):
        raise CheckpointError(
            f"{path} has format {version}, and this release reads 1 and {VERSION}. Upgrade pqr_cvx."
        )
    return content


def _checksum(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def _plain(number: float) -> float | str | None:
    """JSON has neither NaN nor infinity."""
    if math.isfinite(number):
        return number
    return None if math.isnan(number) else str(number)


def _plains(scores: dict[str, float]) -> dict[str, Any]:
    return {name: _plain(score) for name, score in scores.items()}


def _number(plain: Any) -> float:
    return NAN if plain is None else float(plain)


def _row(stored: list[Any]) -> Row:
    term, *numbers = stored
    if not isinstance(term, str) or len(stored) != len(Row._fields):
        raise ValueError
    return Row(term, *map(_number, numbers))


def _from_format_2(records: list[Any]) -> Outcomes:
    return {
        (rep, name): Outcome([*map(_row, rows)], {k: _number(v) for k, v in scores.items()}, error)
        for rep, name, error, rows, scores in records
    }


def _from_format_1(records: list[Any]) -> Outcomes:
    outcomes: Outcomes = {}
    for rep, name, error, *row in records:
        outcome = outcomes.setdefault((rep, name), Outcome([], {}, error))
        if not error:
            outcome.rows.append(_row(row))
    return outcomes


def _short_of_a_quantile(outcomes: Outcomes) -> set[tuple[int, str]]:
    """The fits that lack a quantile which all the others have. Format 1 has no checksum."""
    quantiles: dict[tuple[str, str], dict[int, set[float]]] = defaultdict(lambda: defaultdict(set))
    for (rep, name), outcome in outcomes.items():
        for row in outcome.rows:
            if not math.isnan(row.quantile):
                quantiles[name, row.term][rep].add(row.quantile)
    return {
        (rep, name)
        for (name, _), by_rep in quantiles.items()
        for rep, own in by_rep.items()
        if len(by_rep) > 1 and all(own < other for k, other in by_rep.items() if k != rep)
    }
