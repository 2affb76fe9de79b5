"""How a job's sync is going: `sync.json` in its folder."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path

from ..formats.json_files import FORMAT, read_json
from .spec import Stored

_SIZE = 2048


class Transfer(Stored):
    """The progress of a job's download of checkpoints, and what is wrong with it."""

    bytes_in_flight: int = 0
    rate: float | None = None  # Bytes a second.
    trouble: str = ""
    bucket: str = ""  # What is wrong with the job's bucket.
    notice: str = ""  # Set when a notice is too short for a save.

    @classmethod
    def read(cls, folder: Path) -> Transfer:
        """Read it from a job's folder. A missing or damaged file counts as no transfer."""
        with contextlib.suppress(OSError, ValueError):
            return cls.model_validate(read_json(folder / "sync.json"))
        return cls()

    def write(self, folder: Path) -> None:
        """Write it in place and at a fixed size, so that a full disk can still be reported."""
        texts = {
            n: getattr(self, n).encode("ascii", "replace").decode()[:450]
            for n in ("trouble", "bucket", "notice")
        }
        text = json.dumps({"format": FORMAT, **self.model_dump(), **texts})
        with (
            contextlib.suppress(OSError),
            open(os.open(folder / "sync.json", os.O_WRONLY | os.O_CREAT, 0o666), "w") as file,
        ):
            file.write(text.ljust(_SIZE))
