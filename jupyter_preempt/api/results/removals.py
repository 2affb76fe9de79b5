"""At a pull, takes out of the notebook's folder what the job has deleted from its own."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path


class Removals:
    """Moves such files away, unless they have changed since the submit. Nothing is deleted."""

    def __init__(self, submitted: int, places: list[Path]) -> None:
        """A file goes to the first of `places` that is on its disk."""
        self._submitted = submitted
        self._places = places
        self._used: list[Path] = []
        self._kept: list[Path] = []

    def remove(self, path: Path, name: str) -> None:
        """Take away a file, or a folder with its files. `name` is what it is called afterwards."""
        if not os.path.lexists(path):
            return
        if path.is_dir() and not path.is_symlink():
            for entry in os.listdir(path):
                self.remove(path / entry, f"{name}/{entry}")
            with contextlib.suppress(OSError):
                path.rmdir()
        elif path.lstat().st_mtime_ns > self._submitted or not self._move(path, name):
            self._kept.append(path)

    def replace(self, path: Path, name: str) -> None:
        """The same for what the job has put something else in place of. What stays is not reported."""
        count = len(self._kept)
        self.remove(path, name)
        del self._kept[count:]

    def _move(self, path: Path, name: str) -> bool:
        for place in self._places:
            with contextlib.suppress(OSError):
                if (
                    place.parent.stat().st_dev == path.lstat().st_dev
                    and not (place / name).exists()
                ):
                    (place / name).parent.mkdir(parents=True, exist_ok=True)
                    path.rename(place / name)
                    self._used.append(place / name)
                    return True
        return False

    def notes(self) -> list[str]:
        """What to tell the user."""
        notes = []
        if self._used:
            more = f", with {len(self._used) - 1} more" if len(self._used) > 1 else ""
            notes.append(
                f"The job deleted or replaced {self._used[0].name}. It is now {self._used[0]}{more}."
            )
        if self._kept:
            more = f" and {len(self._kept) - 1} more" if len(self._kept) > 1 else ""
            notes.append(
                f"The job deleted {os.path.relpath(self._kept[0])}{more}. That stays here, since it "
                "has changed since the submit or cannot be moved."
            )
        return notes
