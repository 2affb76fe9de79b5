"""Second copies of the files that say where a job runs, so that damage cannot hide a worker."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path
from typing import Any

from ..formats.json_files import FORMAT


def spare_of(path: Path) -> Path:
    """The path of a file's second copy."""
    return path.with_suffix(".spare.json")


def write_spare(path: Path, content: dict[str, Any]) -> None:
    """Write the second copy of a file that has just been written, if the disk allows."""
    # In place, so that a write which fails leaves a damaged copy and not an outdated one.
    with contextlib.suppress(OSError):
        spare_of(path).write_text(json.dumps({"format": FORMAT, **content}))
