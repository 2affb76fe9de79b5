"""Notes, for a command whose files are saved as they appear, what only its tracer can see."""

from __future__ import annotations

import os

from ..system import proc
from ..workdir.cut_off_files import CutOffFiles
from ..workdir.outside_files import OutsideFiles
from .run import Run


class Witness:
    """Keeps the records of the files that are cut off, and of those outside the job's folder."""

    @classmethod
    def of(cls, run: Run) -> Witness | None:
        """None for a job that needs neither."""
        is_needed = run.settings.may_lose_its_folder or run.settings.watch
        return cls(run) if run.manifest.command and is_needed else None

    def __init__(self, run: Run) -> None:
        self._cut_off = CutOffFiles(run.layout, run.attempt, run.workdir)
        self._cut_off.begin_record()
        self._emptied: set[str] = set()
        self._outside = (
            OutsideFiles(run.layout, run.workdir) if run.settings.may_lose_its_folder else None
        )

    def interrupted(self, thread: int, dies: bool) -> None:
        """A thread gets a signal to end, or `dies` of one.

        A file that it updates in place, as HDF5 does, is whole if it lives to close that. What it has
        only inherited is not its own.
        """
        paths = {
            path
            for path, flags in proc.overwritten_by(thread).items()
            if dies or flags & os.O_WRONLY or path in self._emptied
        }
        if paths and (process := proc.stat(thread)):
            self._cut_off.note(paths - proc.overwritten_by(process.parent).keys())

    def written_again(self, path: str, flags: int = 0) -> None:
        """A path is about to be opened with these flags, or to be given to another file."""
        self._cut_off.note_written_again(path)
        if flags & os.O_RDWR and flags & os.O_TRUNC and os.path.exists(path):
            self._emptied.add(path)
        else:
            self._emptied.discard(path)

    def written_outside(self, path: str) -> None:
        if self._outside:
            self._outside.note(path)
