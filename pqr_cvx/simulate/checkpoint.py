"""Finished batches on disk, as JSON: ``settings.json``, and one file for each batch."""

import json
import os
from pathlib import Path
from typing import Any

from pqr_cvx.errors import CheckpointError

VERSION = 1
COMPARED = ("seed", "designs", "estimators")


class Checkpoint:
    def __init__(self, folder: str | os.PathLike[str], settings: dict[str, Any]) -> None:
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        saved = self._read("settings")
        if saved is None:
            if any(self.folder.glob("design*-reps*.json")):
                raise self.stale("it has batches but no settings.json")
            self._write("settings", settings)
            return
        for key in COMPARED:
            # Compared as text, since the order of the designs numbers their files.
            if json.dumps(saved.get(key)) != json.dumps(settings[key]):
                raise self.stale(f"it was made with {key} = {saved.get(key)}")

    def stale(self, why: str) -> CheckpointError:
        return CheckpointError(
            f"The checkpoint in {self.folder} belongs to a different simulation: {why}. "
            "Delete the folder, or name a new one."
        )

    def load(self, design: int, reps: range) -> list[list[Any]] | None:
        saved = self._read(_name(design, reps))
        return None if saved is None else saved["records"]

    def save(self, design: int, reps: range, records: list[list[Any]]) -> None:
        self._write(_name(design, reps), {"records": records})

    def _read(self, name: str) -> dict[str, Any] | None:
        path = self.folder / f"{name}.json"
        if not path.exists():
            return None
        try:
            content = json.loads(path.read_bytes())
            version = content["version"]
        except (ValueError, KeyError, TypeError):
            raise CheckpointError(f"{path} is damaged. Delete it, and run again.") from None
        if version != VERSION:
            raise self.stale(f"{path.name} has format {version}, not {VERSION}")
        return content

    def _write(self, name: str, content: dict[str, Any]) -> None:
        """Write beside the target and rename, so that a killed run leaves no half of a file."""
        partial = self.folder / f"{name}.{os.getpid()}.partial"
        partial.write_text(json.dumps({"version": VERSION} | content))
        partial.replace(self.folder / f"{name}.json")


def _name(design: int, reps: range) -> str:
    return f"design{design}-reps{reps.start}-{reps.stop}"
