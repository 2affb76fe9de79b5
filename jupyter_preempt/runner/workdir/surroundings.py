"""The folders above a working folder, through which `..` leads to what is around the notebook's.

Each has a link for every entry of the real folder. So `../data` is the real one, and `../models` is
written where a plain run writes it, and never among the runner's own files.
"""

from __future__ import annotations

import contextlib
import itertools
import os
from pathlib import Path

from ...formats.folder_plan import LEVELS_ABOVE
from .links import target_for

ELSEWHERE = "preempt-above"  # On another host, what the job makes up there goes into this folder.
_MOST_ENTRIES = 5000, 300, 300  # By level. A folder such as `/home` is not worth a link for each.


class Surroundings:
    """Keeps those links up to date."""

    def __init__(self, root: Path, origin: Path | None) -> None:
        """`origin` is the folder that `root` mirrors, if that is visible."""
        self._root = root
        self._real: dict[str, Path] = {}
        for level in range(LEVELS_ABOVE):
            is_visible = origin and level < len(origin.parents)
            real = (
                origin.parents[level]
                if origin and is_visible
                else root / ELSEWHERE / str(level + 1)
            )
            self._real[str(root.parents[level])] = real

    def holds(self, folder: str) -> bool:
        """Whether this is one of the folders above."""
        return folder in self._real

    def real_path_of(self, path: str) -> Path | None:
        """What an entry of one of these folders stands for. None for any other path."""
        folder, name = os.path.split(path)
        is_the_way_down = self._root.is_relative_to(path)
        return self._real[folder] / name if folder in self._real and not is_the_way_down else None

    def link_all(self) -> None:
        """Make the links that are missing, and remove those whose entry has gone."""
        for (folder, real), most in zip(self._real.items(), _MOST_ENTRIES):
            names: set[str] = set()
            with contextlib.suppress(OSError), os.scandir(real) as entries:
                names = {entry.name for entry in itertools.islice(entries, most + 1)}
            present = set(os.listdir(folder))
            for name in present if len(names) > most else names ^ present:
                self.link(f"{folder}/{name}")

    def link(self, path: str) -> None:
        """The same for one entry."""
        real = self.real_path_of(path)
        if not real or self._root.is_relative_to(real):  # A walk would go round in circles there.
            return
        with contextlib.suppress(OSError):  # Another rank has been quicker.
            if os.path.islink(path) and not os.path.lexists(real):
                os.unlink(path)
            elif os.path.lexists(real) and not os.path.lexists(path):
                os.symlink(real if real.is_symlink() else target_for(str(real)), path)

    def unlink_all(self) -> None:
        """Once the job has ended: a backup that follows links is not to copy all that they show."""
        for folder in filter(os.path.isdir, self._real):
            for path in filter(os.path.islink, (f"{folder}/{name}" for name in os.listdir(folder))):
                os.unlink(path)

    def strays(self) -> list[str]:
        """What a job with no tracer has made in these folders themselves."""
        paths = (
            f"{folder}/{name}"
            for folder in filter(os.path.isdir, self._real)
            for name in os.listdir(folder)
        )
        return [path for path in paths if self.real_path_of(path) and not os.path.islink(path)]
