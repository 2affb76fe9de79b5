"""Writes one segment of the undo journal, and keeps what the job is about to replace."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import stat
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..workdir.links import target_of
from .segments import BLOCK, BLOCKS, CHANGES, SLOTS, Slot, State, write_slot

MOST_KEPT = 1 << 30  # Bytes that are copied between two checkpoints.
_WORTH_A_LINK = 1 << 20


@dataclass
class Noted:
    """A path that is in the segment."""

    number: int
    path: str
    before: State
    slot: Slot = field(default_factory=Slot)
    kept_blocks: set[int] = field(default_factory=set)
    is_covered: bool = False  # No further change needs anything to be kept.
    is_lost: bool = False
    appended: int = 0
    calls: int = 0  # How many are under way.


class SegmentWriter:
    """A segment that is being written. It takes no room until the job changes something."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._open: dict[str, int] = {}
        self._count = self._time = self._kept = self._linked = self._block_bytes = 0
        self._is_closed = False

    def _file(self, name: str) -> int:
        if name not in self._open:
            self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            self._open[name] = os.open(self.folder / name, os.O_WRONLY | os.O_CREAT, 0o600)
        return self._open[name]

    def _append(self, name: str, data: bytes) -> None:
        while data:
            data = data[os.write(self._file(name), data) :]

    def add(self, noted: Noted, **fields: Any) -> None:
        """Add a line about a change."""
        self._append(CHANGES, f"\n{json.dumps({'number': noted.number, **fields})}".encode())

    def note(self, path: str, before: State, moved_to: str = "") -> Noted:
        """Begin a change."""
        noted = Noted(self._count, path, before, is_covered=before.size <= 0)
        self._count += 1
        self._time = max(self._time + 1, time.time_ns())
        mode = stat.S_IMODE(os.lstat(path).st_mode) if os.path.lexists(path) else 0
        fields = {"before": before, "mode": mode, "target": target_of(path), "moved_to": moved_to}
        self.add(noted, time=self._time, path=path, **fields)
        return noted

    def set_slot(self, noted: Noted, slot: Slot) -> None:
        """Say how the job has left a path. A call that ends after its segment has nothing to add."""
        if not self._is_closed:
            write_slot(self._file(SLOTS), noted.number, slot)
            noted.slot = slot

    def keep_blocks(self, noted: Noted, start: int, end: int) -> None:
        """Keep the bytes of this range that the file had when it was noted."""
        end = min(end, noted.before.size)
        if noted.is_covered or start >= end:
            return
        wanted = set(range(start // BLOCK, (end - 1) // BLOCK + 1)) - noted.kept_blocks
        if not wanted or not self._has_room(noted, len(wanted) * BLOCK):
            return
        with open(noted.path, "rb") as file:
            for offset in (index * BLOCK for index in sorted(wanted)):
                data = os.pread(file.fileno(), min(BLOCK, noted.before.size - offset), offset)
                os.lseek(self._file(BLOCKS), self._block_bytes, os.SEEK_SET)
                self._append(BLOCKS, data)
                self.add(noted, block=[offset, len(data), self._block_bytes])
                self._block_bytes += len(data)
        noted.kept_blocks |= wanted

    def keep_whole(self, noted: Noted, unchanging: Path | None = None) -> None:
        """Keep the whole file. `unchanging` has the same content, and nothing will write to it."""
        copy = self.folder / str(noted.number)
        is_kept = noted.is_covered or (unchanging and self._link(noted, unchanging, copy))
        if not is_kept and self._has_room(noted, os.stat(noted.path).st_size):
            shutil.copyfile(noted.path, copy.with_suffix(".part")).rename(copy)
        noted.is_covered = True

    def _link(self, noted: Noted, source: Path, copy: Path) -> bool:
        """A second name costs no copy, but keeps the space from being freed."""
        self._linked += noted.before.size
        if noted.before.size > _WORTH_A_LINK and self._linked < self._free() // 4:
            with contextlib.suppress(OSError):  # It is on another file system.
                os.link(source, copy)
                return True
        return False

    def _has_room(self, noted: Noted, size: int) -> bool:
        if self._kept + size <= MOST_KEPT and (size <= _WORTH_A_LINK or size < self._free() // 4):
            self._kept += size
            return True
        self.give_up(noted)
        return False

    def give_up(self, noted: Noted) -> None:
        """Note that a path cannot be put back."""
        noted.is_covered = noted.is_lost = True
        self.add(noted, is_lost=True)

    def _free(self) -> int:
        return shutil.disk_usage(self.folder).free

    def sync(self) -> None:
        """Make what is written so far last through a crash of the machine."""
        for descriptor in self._open.values():
            os.fsync(descriptor)

    def close(self) -> None:
        self._is_closed = True
        while self._open:
            os.close(self._open.popitem()[1])
