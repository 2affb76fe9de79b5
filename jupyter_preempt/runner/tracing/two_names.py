"""Notices a job that takes a file in its working folder and the original for the same file."""

from __future__ import annotations

import os
from collections.abc import Callable

from ..workdir.working_folder import Workdir

_MOST_NAMES = 10_000


class TwoNames:
    """Remembers what the job has changed in its copy of the notebook's folder, and in the original."""

    def __init__(self, workdir: Workdir, warn: Callable[[str, str], object]) -> None:
        self._folders = () if workdir.away else (f"{workdir.root}/", f"{workdir.plan['origin']}/")
        self._changed: tuple[set[str], set[str]] = set(), set()
        self._warn = warn

    def note(self, path: str, is_changed: bool) -> None:
        """The job opens or changes this path."""
        side = next((n for n, folder in enumerate(self._folders) if path.startswith(folder)), None)
        if side is None or "__pycache__" in path:
            return
        name = path[len(self._folders[side]) :]
        if name in self._changed[1 - side] and not (is_changed and os.path.isdir(path)):
            self._warn(
                "two names",
                f"The job uses {name} both by a relative path, which names its own copy, and by an "
                "absolute one, which names the original. Neither shows what is written to the other, "
                "so the result may differ from a plain run's. Use one of them throughout.",
            )
        if is_changed and len(self._changed[side]) < _MOST_NAMES:
            self._changed[side].update((name, os.path.dirname(name) or name))
