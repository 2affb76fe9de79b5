"""JSON files that carry the version of the stored format."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .atomic_files import replacing, sync_folder
from .errors import DamagedFileError, NewerFormatError

FORMAT = 1


def write_json(
    path: Path, content: dict[str, Any], mode: int = 0o666, fence: Callable[[], None] = lambda: None
) -> None:
    """Write a versioned file atomically. `fence` may raise to stop it before it takes effect."""
    with replacing(path, mode) as file:
        fence()
        file.write(json.dumps({"format": FORMAT, **content}, indent=1).encode() + b"\n")
    sync_folder(path.parent)


@contextlib.contextmanager
def checking(path: Path) -> Iterator[None]:
    """Raise `DamagedFileError` if the block finds that this file has the wrong shape."""
    try:
        yield
    except (ValueError, KeyError, TypeError, RecursionError, IsADirectoryError):
        raise DamagedFileError(
            f"{path} is damaged. Put it back from a backup, or `preempt pull` the job and remove it "
            "with `preempt rm --force`."
        ) from None


def read_json(path: Path) -> dict[str, Any]:
    """Read a versioned file. Raises `DamagedFileError`, which is a ValueError."""
    with checking(path):
        return parse_json(path.read_bytes(), path)


def parse_json(data: bytes, path: object) -> dict[str, Any]:
    """`read_json` for content that has been read already. `path` is for messages."""
    content = json.loads(data)
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise ValueError(f"{path} has no format version")
    version = content.pop("format")
    if version > FORMAT:
        raise NewerFormatError(
            f"{path} has format {version}, and this release reads up to {FORMAT}. "
            "Upgrade jupyter-preempt to open it."
        )
    return content
