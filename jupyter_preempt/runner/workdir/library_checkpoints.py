"""Keeps the checkpoints that a library writes by itself, during a call that a resume starts again.

A cell's folder is put back as it was at the job's last checkpoint, which would remove them. So while
such a call goes on, they are added to a copy of that checkpoint as they become whole.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import stat
import time
from collections.abc import Callable
from pathlib import Path

from ...formats.checkpoint_details import FROM_THE_START, LIBRARY_FILES, ONLY_A_BASE, Details
from ...formats.checkpoints import Checkpoint
from ..system import completeness
from .call_marker import CallMarker
from .checkpoint_context import CheckpointContext
from .external_checkpoints import ExternalCheckpoints, Shape, age_of, kind_of
from .file_kinds import A_LOG, LOOKS_LIKE_A_CHECKPOINT
from .links import stamp_of
from .saved_files import Entry

_NOT_WHOLE = re.compile(r"(.*/)?(\.|te?mp[-_]).*|.*[._-](te?mp|part)\b.*", re.I)
_OF_A_STEP = re.compile(r"(global_?)?(step|epoch|iter(ation)?|snapshot)[-_=]?\d+", re.I)


class LibraryCheckpoints(ExternalCheckpoints):
    """Adds files that look like a library's checkpoints to the job's last checkpoint."""

    def __init__(
        self,
        context: CheckpointContext,
        commit: Callable[[Callable[[], Checkpoint]], None],
    ) -> None:
        """`commit` gets a function that makes the manifest, and calls it between other writes."""
        super().__init__(context)
        self._commit_with = commit
        self._call: object = None
        self._called_at = self._next_look = 0.0
        self._since: float | None = None  # When the call began, by the file system's clock.
        self._has_ended = False

    def look(self, call: object) -> None:
        """Save new items, once the same `call` has been seen twice. Call several times a second.

        `call` identifies the call that a resume would start again, or is None outside any.
        """
        now = time.time()
        marker = CallMarker(self._context.attempt_folder)
        with contextlib.suppress(OSError):
            if call is None or call != self._call:
                was_marked = self._since is not None
                self._call, self._called_at = call, now
                self._since = None
                if was_marked:
                    marker.remove()
            elif now >= self._next_look:
                if self._since is None:
                    marker.write(self._called_at)
                    self._since = marker.start()
                began = time.thread_time()
                self._try_to_look()
                self._next_look = time.time() + 20 * (time.thread_time() - began)

    def take_those_left_behind(self) -> None:
        """Save the items of a call that was cut off in the last attempt. Call before `lay_out`."""
        with contextlib.suppress(OSError, ValueError):
            marker = CallMarker(self._context.layout.attempt(self._context.attempt - 1))
            self._since, self._has_ended = marker.start(), True
            if not marker.goes_on_inside(self._last_checkpoint()) and self._workdir.take_over():
                self._try_to_look(ended=True, cut_off=True)
        self._since = None
        self._has_ended = False

    def _last_checkpoint(self) -> Checkpoint | None:
        whole = (checkpoint for _, checkpoint in self._checkpoints.whole(self._context.warn))
        return next((one for one in whole if ONLY_A_BASE not in one.details), None)

    def _matches(self, patterns: list[str] | None = None) -> dict[str, Shape]:
        found = super()._matches()
        since_ns = (self._since or 0) * 1e9
        named = tuple(f"{item}/" for item in found)
        new = {
            name: stamp_of(status)
            for name, status in self._workdir.changes().written.items()
            if stat.S_ISREG(status.st_mode) and not f"{name}/".startswith(named)
            if not _NOT_WHOLE.fullmatch(name)
        }
        saves = set(filter(LOOKS_LIKE_A_CHECKPOINT.fullmatch, new))
        folders = {_folder_of(name) for name in saves}
        for name, stamp in new.items():
            if name in saves or (_folder_of(name) in folders and not A_LOG.search(name)):
                found.setdefault(_item_of(name), {})[name] = stamp
        return {item: shape for item, shape in found.items() if age_of(shape) >= since_ns}

    def _is_whole(self, item: str, shape: Shape, quiet: float, sure: bool) -> bool:
        if not self._has_ended:
            return super()._is_whole(item, shape, quiet, sure)
        if False in (completeness.is_whole(self._workdir.root / name) for name in shape):
            return False
        others = [
            (age_of(s), i, s) for i, s in self._matches().items() if kind_of(i) == kind_of(item)
        ]
        _, before, files = max(
            (other for other in others if other[1] != item), default=(0, item, {})
        )
        return sure or {n[len(before) :] for n in files} <= {n[len(item) :] for n in shape}

    def _commit(self, items: dict[str, dict[str, Entry]]) -> None:
        self._commit_with(lambda: self._amended(items))
        self._items = items

    def _amended(self, items: dict[str, dict[str, Entry]]) -> Checkpoint:
        """The job's last checkpoint with these items added, less those that the library has deleted."""
        last = self._last_checkpoint() or Checkpoint(0, details={FROM_THE_START: True})
        earlier = [item for item in last.details.get(LIBRARY_FILES, ()) if item not in items]
        gone = [item for item in earlier if not (self._workdir.root / item).exists()]
        kept = [item for item in earlier if item not in gone]
        files = _with_items(last.files, items, gone)
        size = last.bytes + _size_of(files) - _size_of(last.files)
        details: Details = {**last.details, LIBRARY_FILES: [*kept, *items]}
        return dataclasses.replace(last, bytes=size, files=files, details=details)


def _with_items(
    files: dict[str, Entry], items: dict[str, dict[str, Entry]], gone: list[str]
) -> dict[str, Entry]:
    """A manifest's files with these items and their folders, and without the items that are `gone`."""
    replaced = tuple(f"{item}/" for item in (*gone, *items))
    files = {name: entry for name, entry in files.items() if not f"{name}/".startswith(replaced)}
    for entries in items.values():
        folders = {str(folder) for name in entries for folder in list(Path(name).parents)[:-1]}
        files.update({folder: {"kind": "folder"} for folder in folders}, **entries)
    return files


def _size_of(files: dict[str, Entry]) -> int:
    return sum(entry.get("bytes", 0) for entry in files.values())


def _item_of(name: str) -> str:
    """The item that a file is part of: a numbered folder such as `checkpoint-500`, or itself."""
    folders = Path(name).parts[:-1]
    for depth in range(1, len(folders) + 1):
        folder = "/".join(folders[:depth])
        is_numbered = re.search(r"\d", folders[depth - 1])
        if is_numbered and LOOKS_LIKE_A_CHECKPOINT.fullmatch(folder):
            return folder
        if _OF_A_STEP.fullmatch(folders[depth - 1]):
            return folder
    return name


def _folder_of(name: str) -> str:
    """The files of one save are in this folder. The others there say what the weights are of."""
    item = _item_of(name)
    return os.path.dirname(name) if item == name else item
