"""Saves files that are written again so often that they never stay as they are for a second."""

from __future__ import annotations

import collections
import contextlib
import os
import stat
import time
from pathlib import Path
from typing import IO

from ...formats.pieces import PIECE_BYTES, Pieces
from ..system import completeness, proc
from .file_kinds import A_LOG
from .file_names import FileNames
from .links import Stamp, stamp_of
from .saved_files import Entry

_RESTLESS = 4  # Versions of a file that have come and gone unsaved.
_OVERDUE = 60  # After so many, a file no longer waits for those beside it, or to stop growing.
_CALM_NS = 100_000_000  # A shorter pause may be the one between two files of one save.


class RestlessFiles:
    """Counts each file's closed versions, and reads one through a descriptor, which outlasts it."""

    def __init__(self, names: FileNames, pieces: Pieces) -> None:
        self._names = names
        self._pieces = pieces
        self._versions: dict[str, collections.deque[Stamp]] = {}

    def note(self, closed: dict[str, Stamp], unsaved: set[str]) -> None:
        """Take in one look: the files that are not saved, and the stamps of the closed ones."""
        self._versions = {name: v for name, v in self._versions.items() if name in unsaved}
        for name, stamp in closed.items():
            versions = self._versions.setdefault(name, collections.deque(maxlen=_OVERDUE))
            if stamp not in versions:
                versions.append(stamp)

    def forget(self, name: str) -> None:
        self._versions.pop(name, None)

    def store(self, unsaved: set[str], cut_off: set[str], safe: dict[str, int]) -> dict[str, Entry]:
        """Store each restless file with the unsaved ones beside it. `safe` has the saved sizes."""
        groups: dict[str, set[str]] = collections.defaultdict(set)
        for name in unsaved:
            groups[name if A_LOG.search(name) else f"{os.path.dirname(name)}/"].add(name)
        stored = {}
        for names in groups.values():
            count = max(len(self._versions.get(name, ())) for name in names)
            if count >= _RESTLESS:
                with contextlib.suppress(FileNotFoundError):
                    stored.update(self._store_together(names, cut_off, safe, count >= _OVERDUE))
        return stored

    def _store_together(
        self, names: set[str], cut_off: set[str], safe: dict[str, int], is_overdue: bool
    ) -> dict[str, Entry]:
        with contextlib.ExitStack() as stack:
            recent = sorted(names, key=lambda name: -len(self._versions.get(name, ())))[:256]
            files = {n: stack.enter_context(open(self._names.path_of(n), "rb")) for n in recent}
            found = {name: os.fstat(file.fileno()) for name, file in files.items()}
            pause = time.time_ns() - max(status.st_mtime_ns for status in found.values())
            busy = proc.open_for_writing()
            ready = [
                name
                for name, status in found.items()
                if status.st_ino not in busy and name not in cut_off
                if self._is_whole(name, files[name], safe.get(name, 0), is_overdue)
            ]
            is_one_save = len(ready) == len(names) and (len(names) == 1 or pause >= _CALM_NS)
            if not (is_one_save or is_overdue):
                return {}
            read = {name: self._read(files[name], found[name]) for name in ready}
        entries = {name: entry for name, entry in read.items() if entry}
        return entries if is_overdue or len(entries) == len(names) else {}

    def _is_whole(self, name: str, file: IO[bytes], safe_size: int, is_overdue: bool) -> bool:
        """A file may also be closed between the parts of one save, each of which is added to it."""
        if (told := completeness.is_whole_file(file, Path(name).suffix)) is not None:
            return told
        seen = [*self._versions.get(name, ()), stamp_of(os.fstat(file.fileno()))]
        if len({stamp[0] for stamp in seen}) > 1:  # It is replaced by another file.
            return True
        sizes = [stamp[1] for stamp in dict.fromkeys(seen)]
        only_grows = len(sizes) > 1 and sizes == sorted(set(sizes))
        largest = max(sizes) if is_overdue else max(safe_size, *sizes)
        return sizes[-1] >= 0.9 * largest and (is_overdue or not only_grows)

    def store_so_far(self, name: str) -> Entry | None:
        """Store what a file that is being added to has now. None if it has gone."""
        with contextlib.suppress(OSError), open(self._names.path_of(name), "rb") as file:
            status = os.fstat(file.fileno())
            starts = range(0, status.st_size, PIECE_BYTES)
            sizes = (min(PIECE_BYTES, status.st_size - start) for start in starts)
            pieces = [self._pieces.put(file.read(size)) for size in sizes]
            if file.tell() == status.st_size:  # Or it has been emptied meanwhile.
                return _entry(status, pieces)
        return None

    def _read(self, file: IO[bytes], before: os.stat_result) -> Entry | None:
        """None if it has been written meanwhile. Losing its name changes only its `ctime`."""
        file.seek(0)
        pieces = [self._pieces.put(data) for data in iter(lambda: file.read(PIECE_BYTES), b"")]
        if stamp_of(os.fstat(file.fileno()))[:3] != stamp_of(before)[:3]:
            return None
        return _entry(before, pieces)


def _entry(status: os.stat_result, pieces: list[str]) -> Entry:
    return {
        "kind": "file",
        "mode": stat.S_IMODE(status.st_mode),
        "bytes": status.st_size,
        "mtime": status.st_mtime_ns,
        "pieces": pieces,
    }
