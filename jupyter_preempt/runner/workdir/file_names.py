"""The names that a command's files have in a checkpoint."""

from __future__ import annotations

from pathlib import Path

from .working_folder import Workdir

OUTSIDE_FOLDER = "preempt-outside"


class FileNames:
    """A file is named relative to the working folder. One elsewhere is under `OUTSIDE_FOLDER`."""

    def __init__(self, workdir: Workdir) -> None:
        self._root = workdir.root
        self._outside = f"{(workdir.cwd / OUTSIDE_FOLDER).relative_to(workdir.root)}/"

    def is_outside(self, name: str) -> bool:
        """Whether this names a file that is not in the working folder."""
        return name.startswith(self._outside)

    def path_of(self, name: str) -> Path:
        """Where the command has this file."""
        if self.is_outside(name):
            return Path("/", name[len(self._outside) :])
        return self._root / name

    def name_of(self, path: str) -> str:
        """The name for an absolute path."""
        if Path(path).is_relative_to(self._root):
            return str(Path(path).relative_to(self._root))
        return self._outside + path.lstrip("/")
