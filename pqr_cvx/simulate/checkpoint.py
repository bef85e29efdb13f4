"""A study on disk, as JSON: ``settings.json``, and one file for each finished batch.

docs/checkpoints.md describes the formats. All three are read, and format 3 is written.
"""

import hashlib
import json
import math
import os
import platform
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any

from pqr_cvx.errors import CheckpointError, PqrWarning
from pqr_cvx.simulate.scores import Record, Row, Simulation, tabulate
from pqr_cvx.validation import listing

FORMAT = 3
# The fields of a row in each format. Format 3 added the two ends of the conventional interval.
ROW_LENGTHS = {1: 7, 2: 7, 3: 9}
BATCH_SIZE = 20  # replications; part of the format
BATCH_NAME = re.compile(r"design(\d+)-reps(\d+)-(\d+)\.json")
SETTINGS = {"seed": int, "reps": int, "designs": dict, "estimators": list, "versions": dict}
PACKAGES = ("pqr_cvx", "numpy", "scipy", "pandas", "numba", "cvxpy", "clarabel", "highspy")
BATCH_REMEDY = (
    "Restore it from a copy, or move it out of the folder so that the next run computes it."
)

Cell = tuple[int, str]  # a replication and an estimator's name
Records = dict[Cell, Record]

_installed_version = cache(version)  # version() reads from disk at every call


def versions() -> dict[str, str]:
    """The versions of Python and of the packages that a study's numbers depend on.

    Examples
    --------
    >>> "cvxpy" in pq.simulate.versions()
    True
    """
    packages = {name: _installed_version(name) for name in PACKAGES}
    return {"python": platform.python_version()} | packages


@dataclass
class Batch:
    """Consecutive replications of one design, which is given by its position."""

    design: int
    reps: range
    records: Records = field(default_factory=dict)
    fingerprints: dict[str, str] = field(default_factory=dict)  # by estimator; none in format 1
    # Cells with no record in format 1: either the estimator returned {}, or the record was lost.
    unrecorded: list[Cell] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"design{self.design}-reps{self.reps.start}-{self.reps.stop}.json"


def assemble(batches: Iterable[Batch], settings: dict[str, Any]) -> Simulation:
    """The study made of the first ``settings["reps"]`` replications in these batches."""
    designs = list(settings["designs"])
    records = (
        ((designs[batch.design], rep, name), batch.records[rep, name])
        for batch in batches
        for rep, name in product(batch.reps, settings["estimators"])
        if rep < settings["reps"]
    )
    return tabulate(records, settings)


def load(folder: str | os.PathLike[str]) -> Simulation:
    """Read the study in a checkpoint folder, made by any release, without its estimators.

    It computes nothing and changes nothing. An unfinished study comes back as far as it got, with
    a warning.

    Examples
    --------
    >>> from tempfile import TemporaryDirectory
    >>> with TemporaryDirectory() as folder:
    ...     study = pq.simulate.run(pq.simulate.Design(), {"L2": pq.L2()}, 2, checkpoint=folder)
    ...     pq.simulate.load(folder).draws.equals(study.draws)
    True
    """
    checkpoint = Checkpoint(folder)
    settings = checkpoint.settings
    if not settings:
        raise CheckpointError(f"{folder} holds no study: it has no settings.json.")
    batches = checkpoint.batches().values()
    # Format 1 keeps the number that was first asked for, even after a study is extended.
    reps = max([settings["reps"], *(batch.reps.stop for batch in batches)])
    saved, planned = sum(len(batch.reps) for batch in batches), reps * len(settings["designs"])
    if saved < planned:
        message = f"The study in {folder} is unfinished: it has {saved} of {planned} samples."
        warnings.warn(message, PqrWarning, stacklevel=2)
    if with_gaps := [batch.name for batch in batches if batch.unrecorded]:
        message = (
            f"Some replications have no measures in {listing(with_gaps)}. Unless an estimator "
            "returned an empty dict, records have been lost."
        )
        warnings.warn(message, PqrWarning, stacklevel=2)
    return assemble(batches, settings | {"reps": reps})


class Checkpoint:
    """A folder, and the settings that it holds. They are empty until a study begins there."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        self.settings: dict[str, Any] = {}
        self.format, self.study_id = FORMAT, ""
        if self.folder.is_file():
            raise CheckpointError(f"{self.folder} is a file. A checkpoint is a folder.")
        path = self.folder / "settings.json"
        if not path.exists():
            if any(self.folder.glob("design*-reps*.json")):
                raise CheckpointError(f"{path} is missing. Restore it from a copy.")
            return
        saved = _read(path, "Restore it from a copy, or name a new folder.")
        for key, kind in SETTINGS.items():
            if not isinstance(saved.get(key), kind):
                raise CheckpointError(f"{path} is damaged: it has no {key}. Restore a copy.")
        self.settings = {key: saved[key] for key in SETTINGS}
        self.format, self.study_id = saved["version"], saved.get("study", "")

    def save_settings(self, settings: dict[str, Any], fingerprints: list[dict[str, str]]) -> None:
        """Record the settings of a run that is about to save batches."""
        settings = settings | {"reps": max(settings["reps"], self.settings.get("reps", 0))}
        if (self.format, self.settings) == (FORMAT, settings):
            return
        if not self.study_id:
            self.study_id = _checksum([settings["seed"], settings["designs"], fingerprints])
        self.format, self.settings = FORMAT, settings
        self.folder.mkdir(parents=True, exist_ok=True)
        self._write("settings.json", settings)

    def save(self, batch: Batch) -> None:
        records = _encode_records(batch.records)
        content = {"name": batch.name, "code": batch.fingerprints, "records": records}
        self._write(batch.name, content | {"checksum": _checksum([batch.fingerprints, records])})

    def _write(self, name: str, content: dict[str, Any]) -> None:
        """Write atomically, by renaming, so that a killed run leaves no truncated file."""
        header = {"version": FORMAT, "study": self.study_id}
        partial = self.folder / f"{name}.{os.getpid()}.partial"
        try:
            partial.write_text(json.dumps(header | content, allow_nan=False))
            partial.replace(self.folder / name)
        finally:
            partial.unlink(missing_ok=True)

    def batches(self) -> dict[tuple[int, int], Batch]:
        """The saved batches, by design and first replication. A longer one replaces a shorter."""
        names = (BATCH_NAME.fullmatch(path.name) for path in self.folder.glob("design*.json"))
        longest = {}
        for design, start, stop in sorted([*map(int, name.groups())] for name in names if name):
            longest[design, start] = Batch(design, range(start, stop))
        for batch in longest.values():
            self._read_into(batch)
            self._check_cells(batch)
        return longest

    def _read_into(self, batch: Batch) -> None:
        saved = _read(self.folder / batch.name, BATCH_REMEDY)
        if batch.design >= len(self.settings["designs"]):
            raise self.bad_batch(batch, "belongs to no design of this study")
        try:
            if saved["version"] == 1:
                batch.records = _decode_format_1(saved["records"])
                return
            study_id, name, checksum = saved["study"], saved["name"], saved["checksum"]
            batch.records = _decode_records(saved["records"], saved["version"])
            batch.fingerprints = saved["code"]
        except (AttributeError, KeyError, TypeError, ValueError):
            raise self.bad_batch(batch, "is damaged: its records cannot be read") from None
        if study_id != self.study_id:
            raise self.bad_batch(batch, "was copied from another study")
        if name != batch.name:
            raise self.bad_batch(batch, f"is a copy of {name}")
        if checksum != _checksum([saved["code"], saved["records"]]):
            raise self.bad_batch(batch, "is damaged: its records are not those that were saved")

    def _check_cells(self, batch: Batch) -> None:
        """Check that the batch has each of its cells, and no other."""
        expected = set(product(batch.reps, self.settings["estimators"]))
        if batch.records.keys() - expected:
            raise self.bad_batch(batch, "holds the records of another batch")
        if not batch.fingerprints:  # format 1, which has no checksum to show a lost record
            return_fits = {name for (_, name), saved in batch.records.items() if saved.coefficients}
            absent = sorted(expected - batch.records.keys())
            batch.unrecorded = [(rep, name) for rep, name in absent if name not in return_fits]
            batch.records |= {cell: Record([], {}) for cell in batch.unrecorded}
            if truncated := _lacking_a_quantile(batch.records):
                raise self.incomplete(batch, min(truncated))
        if missing := expected - batch.records.keys():
            raise self.incomplete(batch, min(missing))

    def bad_batch(self, batch: Batch, fault: str) -> CheckpointError:
        return CheckpointError(f"{self.folder / batch.name} {fault}. {BATCH_REMEDY}")

    def incomplete(self, batch: Batch, cell: Cell) -> CheckpointError:
        return self.bad_batch(batch, f"is incomplete at replication {cell[0]} of {cell[1]!r}")


def _read(path: Path, remedy: str) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        found = content["version"]
    except (ValueError, KeyError, TypeError):
        raise CheckpointError(f"{path} is damaged. {remedy}") from None
    if found not in range(1, FORMAT + 1):
        raise CheckpointError(
            f"{path} has format {found}, and this release reads 1 to {FORMAT}. Upgrade pqr_cvx."
        )
    return content


def _checksum(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def _encode(number: float) -> float | str | None:
    """JSON has neither NaN nor infinity."""
    if math.isfinite(number):
        return number
    return None if math.isnan(number) else str(number)


def _decode(stored: Any) -> float:
    return math.nan if stored is None else float(stored)


def _decode_row(stored: list[Any], format_version: int) -> Row:
    """The fields that an earlier format lacks are NaN."""
    term, *numbers = stored
    if not isinstance(term, str) or len(stored) != ROW_LENGTHS[format_version]:
        raise ValueError(f"{stored} is not a row")
    return Row(term, *map(_decode, numbers))


def _encode_records(records: Records) -> list[Any]:
    stored = []
    for (rep, name), record in records.items():
        rows = [[term, *map(_encode, numbers)] for term, *numbers in record.rows]
        scores = {key: _encode(value) for key, value in record.scores.items()}
        stored.append([rep, name, record.error, rows, scores])
    return stored


def _decode_records(stored: list[Any], format_version: int) -> Records:
    records = {}
    for rep, name, error, stored_rows, stored_scores in stored:
        rows = [_decode_row(row, format_version) for row in stored_rows]
        scores = {key: _decode(value) for key, value in stored_scores.items()}
        records[rep, name] = Record(rows, scores, error)
    return records


def _decode_format_1(stored: list[Any]) -> Records:
    """Format 1 stores each row on its own, and no scores."""
    records: Records = {}
    for rep, name, error, *row in stored:
        record = records.setdefault((rep, name), Record([], {}, error))
        if not error:
            record.rows.append(_decode_row(row, format_version=1))
    return records


def _lacking_a_quantile(records: Records) -> set[Cell]:
    """The cells in which a term has fewer quantiles than in every other replication."""
    quantiles: dict[tuple[str, str], dict[int, set[float]]] = defaultdict(lambda: defaultdict(set))
    for (rep, name), record in records.items():
        for row in record.coefficients:
            quantiles[name, row.term][rep].add(row.quantile)
    lacking = set()
    for (name, _), by_rep in quantiles.items():
        for rep, own in by_rep.items():
            others = [taus for other, taus in by_rep.items() if other != rep]
            if others and all(own < taus for taus in others):
                lacking.add((rep, name))
    return lacking
