"""Undoes segments of the journal, newest change first, as far as the changes are provably the job's.

It can be killed and run again: a change is crossed out in its slot once it is undone.
"""

from __future__ import annotations

import contextlib
import filecmp
import os
import re
import shutil
import stat
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from ...formats.inputs import short_digest
from ...formats.run_layout import RunLayout
from . import mapped_files, places, segments
from .segments import ABSENT, BLOCK, BLOCKS, FOLDER, LINK_SIZE, Change, Slot, Status, state_of

_OF_A_DATABASE = re.compile(
    r"-(wal|journal)$"
)  # SQLite's files are undone together, or not at all.


class Rollback:
    """One pass over some segments. `left` then has a reason for each path that was not put back."""

    def __init__(
        self, layout: RunLayout, spare: Callable[[Change], bool], written: Collection[str] | None
    ) -> None:
        """What `spare` accepts stays. The job is known to have `written` these paths; None is all."""
        self._written = None if written is None else set(written)
        self._layout = layout
        self._spare = spare
        self.left: dict[str, str] = {}
        self._stopped: set[str] = set()

    def run(self, folders: Iterable[Path]) -> None:
        """Undo these segments, and delete them."""
        folders = list(folders)
        changes = [change for folder in folders for change in segments.read(folder)]
        changes.sort(key=lambda c: (segments.mark_of(c.segment), c.time), reverse=True)
        if self._written is not None:
            self._written.update(c.path for c in changes if c.before.size <= 0 or c.is_written)
        self._check_databases(changes)
        for change in changes:
            try:
                self._undo(change)
            except OSError as error:
                self._leave(change, f"it could not be written ({error.strerror})")
            change.set_slot(Slot())
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)

    def _check_databases(self, changes: list[Change]) -> None:
        newest = {change.path: change for change in reversed(changes)}
        databases = {_group(path) for path in newest if _group(path) != path}
        for path, change in newest.items():
            is_in_one = _group(path) in databases and os.path.exists(_group(path))
            if (
                is_in_one
                and not change.moved_to
                and (change.is_lost or not self._is_the_jobs(change))
            ):
                self._refuse(change)

    def _undo(self, change: Change) -> None:
        if self._stopped & {_group(change.path), _group(change.moved_to)}:
            self._stopped.add(_group(change.path))
        elif self._spare(change):
            return
        elif change.moved_to:
            self._move_back(change)
        elif self._is_the_jobs(change) and not change.is_lost:
            self._keep_if_unproven(change)
            change.set_slot(Slot(Status.UNDOING))
            _put_back(
                change, mapped_files.end_of(self._layout, segments.mark_of(change.segment)[0])
            )
        elif (now := state_of(change.path)) == ABSENT and not change.is_lost:
            self._stopped.add(_group(change.path))  # As on another machine. `Outputs` sees to that.
        elif now != change.before:
            self._refuse(change)

    def _is_the_jobs(self, change: Change) -> bool:
        now = state_of(change.path)
        if change.is_mapped and now.size >= 0 and change.slot.status != Status.UNDOING:
            if self._written is not None and change.path not in self._written:
                return False  # Many a program maps for writing an input that it only reads.
            ended = mapped_files.end_of(self._layout, segments.mark_of(change.segment)[0])
            if now.time > ended or mapped_files.is_shared(self._layout, change.path, change.time):
                return False
        return change.slot.allows(now)

    def _keep_if_unproven(self, change: Change) -> None:
        """A program that is no job may have written to a mapped file as well."""
        is_unproven = change.is_mapped and change.slot.status != Status.UNDOING
        can_be_compared = change.copy.exists() and os.path.isfile(change.path)
        if is_unproven and can_be_compared and not filecmp.cmp(change.path, change.copy, False):
            self._layout.displaced.mkdir(exist_ok=True)
            name = f"{short_digest(change.path)}-{os.path.basename(change.path)}"
            shutil.copyfile(change.path, self._layout.displaced / name)

    def _move_back(self, change: Change) -> None:
        if os.path.lexists(change.moved_to) and not os.path.lexists(change.path):
            os.rename(change.moved_to, change.path)
        elif os.path.lexists(change.moved_to) and state_of(change.path) != change.before:
            self._stopped.add(_group(change.moved_to))
            self._leave(
                change, f"the job renamed it to {change.moved_to}, and there is another now"
            )

    def _refuse(self, change: Change) -> None:
        if change.is_lost:
            self._leave(change, "what the job replaced was too large to keep")
            return
        reason = f"something else {'may have' if change.is_mapped else 'has'} changed it too"
        if change.copy.exists():
            beside = free_name(f"{change.path}.at-checkpoint")
            _write_content(change, beside)
            reason += f". The job's earlier version is now {os.path.basename(beside)}"
        self._leave(change, reason)

    def _leave(self, change: Change, reason: str) -> None:
        self._stopped.add(_group(change.path))
        self.left.setdefault(_group(change.path), reason)


def _group(path: str) -> str:
    return _OF_A_DATABASE.sub("", path)


def free_name(path: str) -> str:
    """This path, with a number after it if it is taken."""
    number = 1
    while os.path.lexists(name := f"{path}{number if number > 1 else ''}"):
        number += 1
    return name


def _has_only_what_goes_with_it(folder: str, ended: int) -> bool:
    """Whether all in a folder of the job's making is from its time, and is kept out of the journal."""
    if not all(map(places.GOES_WITH_ITS_FOLDER.fullmatch, os.listdir(folder))):
        return False
    paths = (f"{above}/{name}" for above, _, names in os.walk(folder) for name in names)
    return all(os.lstat(path).st_mtime_ns <= ended for path in paths)


def _put_back(change: Change, ended: int) -> None:
    path, before, now = change.path, change.before, state_of(change.path)
    if now == FOLDER != before:
        if not _has_only_what_goes_with_it(path, ended):
            return  # What is in it is someone else's, or has been spared.
        shutil.rmtree(path)
    elif now not in (ABSENT, FOLDER) and min(now.size, before.size) < 0:
        os.unlink(path)
    if before.size == LINK_SIZE:
        os.symlink(change.target, path)
    elif before == FOLDER:
        os.makedirs(path, exist_ok=True)
    elif before != ABSENT:
        _write_content(change, path)
    if before != ABSENT and before.size != LINK_SIZE:
        with contextlib.suppress(PermissionError):  # It is another user's, in a shared folder.
            os.chmod(path, change.mode)
            if before != FOLDER:
                os.utime(path, ns=(before.time, before.time))


def _write_content(change: Change, path: str) -> None:
    """Written in place, since the job's set-up may have the file open."""
    if os.path.exists(path) and not os.access(path, os.W_OK):
        os.chmod(path, change.mode | stat.S_IWUSR)
    with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0) as file:
        if change.copy.exists():
            with open(change.copy, "rb") as copy:
                for offset in range(0, change.before.size, BLOCK):
                    _write_if_it_differs(file.fileno(), copy.read(BLOCK), offset)
        if change.blocks:
            with open(change.segment / BLOCKS, "rb") as blocks:
                for offset, size, kept_at in change.blocks:
                    data = os.pread(blocks.fileno(), size, kept_at)
                    _write_if_it_differs(file.fileno(), data, offset)
        file.truncate(change.before.size)


def _write_if_it_differs(descriptor: int, data: bytes, offset: int) -> None:
    if os.pread(descriptor, len(data), offset) != data:
        while data:
            written = os.pwrite(descriptor, data, offset)
            data, offset = data[written:], offset + written
