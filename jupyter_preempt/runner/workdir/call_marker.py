"""A file in an attempt's folder, which is there while a call that a resume starts again goes on."""

from __future__ import annotations

import time
from pathlib import Path

from ...formats.checkpoint_details import STOP
from ...formats.checkpoints import Checkpoint
from ...formats.json_files import read_json, write_json


class CallMarker:
    """That of one attempt. Reading one that is not there raises OSError."""

    def __init__(self, attempt_folder: Path) -> None:
        self._file = attempt_folder / "call.json"

    def write(self, began: float) -> None:
        """Note a call that has been going on since this time."""
        write_json(self._file, {"age": time.time() - began, "began": began})

    def remove(self) -> None:
        self._file.unlink()

    def start(self) -> float:
        """When the call began, by the file system's clock."""
        return float(self._file.stat().st_mtime - read_json(self._file)["age"])

    def goes_on_inside(self, checkpoint: Checkpoint | None) -> bool:
        """Whether this checkpoint is from inside the call in which the attempt has ended.

        Such a call must not find the files that it wrote after the checkpoint.
        """
        if not checkpoint or not (stop := checkpoint.details.get(STOP)):
            return False
        try:
            return bool(stop["time"] > read_json(self._file)["began"])
        except (OSError, ValueError, KeyError):
            return stop.get("is_in_a_call", False)
