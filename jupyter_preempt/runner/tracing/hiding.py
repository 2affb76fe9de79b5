"""Hides a job's run folders from its repeated set-up, until that has made them again.

The set-up then picks the names that it picked the first time, and `mkdir` does not fail.
"""

from __future__ import annotations

import os
from collections.abc import Iterable

from ..workdir.clock_names import shape_of


class Hiding:
    """The folders that are hidden. `folders` has each with the like-named ones that were before it."""

    def __init__(
        self, folders: dict[str, list[str]] | None = None, ahead: Iterable[str] = ()
    ) -> None:
        self.ahead = set(ahead)  # Files that the loop has written, which cannot be hidden.
        self.folders_ahead = set(map(os.path.dirname, self.ahead))
        self._own = set(folders or ())
        self._hidden = set(self._own)
        for folder, earlier in (folders or {}).items():
            parent = os.path.dirname(folder)
            if os.path.isdir(parent):  # Other jobs may have taken the next numbers since.
                paths = (f"{parent}/{name}" for name in os.listdir(parent) if name not in earlier)
                self._hidden.update(path for path in paths if _is_like(path, folder))

    def __bool__(self) -> bool:
        return bool(self._hidden)

    def hides(self, path: str) -> bool:
        """Whether the job is to be told that there is nothing at this path."""
        return path in self._hidden

    def make(self, path: str) -> bool:
        """The job makes a folder. Returns whether that is one of its own, which is there already."""
        is_own = path in self._hidden and path in self._own and os.path.isdir(path)
        self.use(f"{path}/")
        return is_own

    def use(self, path: str) -> None:
        """The job writes at this path, so it knows of the folders above."""
        self._hidden -= {folder for folder in self._hidden if path.startswith(f"{folder}/")}


def _is_like(path: str, folder: str) -> bool:
    return shape_of(path) == shape_of(folder)
