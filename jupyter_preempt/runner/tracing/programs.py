"""Handles the programs that cannot work under a tracer, or that start processes beyond its sight."""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Callable

from ...formats.run_layout import RunLayout
from ..system import proc
from .paths import Paths, Where
from .ptrace import Call, Handler

_START_OTHERS = ("srun", "sbatch", "salloc", "docker", "podman", "pdsh")
_LITTLE_TO_LOSE = 120.0  # Seconds.


class Programs:
    """The handlers of the calls that give such a program away."""

    def __init__(
        self,
        paths: Paths,
        layout: RunLayout,
        copy_inputs: Callable[[str], object],
        warn: Callable[[str, str], object],
    ) -> None:
        """`copy_inputs` replaces the working folder's links, and gets the reason."""
        self._paths = paths
        self._layout = layout
        self._copy_inputs = copy_inputs
        self._warn = warn
        self._began = time.monotonic()
        self._has_copied = False
        self.handlers: dict[str, Handler] = {
            "execve": self._start,
            "ptrace": lambda call: self._give_way(_name_of(call)),
            **dict.fromkeys(("mount", "move_mount", "chroot", "setns"), self.leaves_our_sight),
        }

    def _start(self, call: Call) -> None:
        path = self._paths.named_in(call, Where(None, 0), call.text(0))
        if not os.access(path, os.X_OK):
            return
        status = os.stat(path)
        if status.st_mode & stat.S_ISUID and status.st_uid != os.geteuid() != 0:
            self._give_way(os.path.basename(path))
        elif os.path.basename(path) in _START_OTHERS:
            self._lose_sight_of(os.path.basename(path))

    def leaves_our_sight(self, call: Call) -> None:
        """Handle a call after which the tracer cannot tell what its process's paths mean."""
        self._lose_sight_of(_name_of(call))

    def _lose_sight_of(self, program: str) -> None:
        if not self._has_copied:
            self._has_copied = True
            self._copy_inputs(f"The job cannot see what `{program}` does to files")

    def _give_way(self, program: str) -> None:
        """Have later attempts run with no tracer. This one ends now, unless that would lose work."""
        self._layout.untraced.write_text(f"`{program}` does not work under it")
        is_young = time.monotonic() - self._began < _LITTLE_TO_LOSE
        then = "The job starts again without it." if is_young else "After a resume it will work."
        self._warn("program", f"`{program}` does not work under the job's file tracer. {then}")
        if is_young:
            os._exit(0)


def _name_of(call: Call) -> str:
    return proc.name(call.thread)
