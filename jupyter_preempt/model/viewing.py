"""Tells the supervisor that somebody is looking at a job, for what is costly to find out."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

_FILE = "viewed"
_LASTS = 120.0


def _age(folder: Path) -> float:
    with contextlib.suppress(OSError):
        return time.time() - (folder / _FILE).stat().st_mtime
    return float("inf")


def note_view(folder: Path) -> None:
    """Note a look at the job in this folder."""
    if _age(folder) > _LASTS / 4:
        with contextlib.suppress(OSError):
            (folder / _FILE).touch()


def is_viewed(folder: Path) -> bool:
    """Whether the job in this folder has been looked at lately."""
    return _age(folder) < _LASTS
