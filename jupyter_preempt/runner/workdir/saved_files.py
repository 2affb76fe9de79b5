"""A file, folder or link as an entry of a checkpoint's manifest, and the way back."""

from __future__ import annotations

import os
import shutil
import stat
import time
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

from ...formats.pieces import Pieces
from ..system import proc
from .links import Stamp, stamp_of

SETTLED_NS = 2_000_000_000  # A newer file could be written again without its times changing.

Entry = dict[str, Any]


class SavedFiles:
    """Makes manifest entries, and reads no file twice while it stays the same."""

    def __init__(self) -> None:
        self._known: dict[Path, tuple[Stamp, Entry]] = {}
        self._locked: set[int] = set()
        self._never_closed: dict[tuple[int, int], IO[bytes]] = {}

    def entries(
        self, found: Mapping[Path, os.stat_result], pieces: Pieces, spool: Path | None
    ) -> dict[Path, Entry]:
        """Describe these paths. New content is copied to `spool`, and is stored by `store`.

        One that has just gone, or is something like a socket, is left out.
        """
        self._locked = proc.locked_inodes() if found and spool else set()
        described = {
            path: self._entry(path, status, pieces, spool) for path, status in found.items()
        }
        return {path: entry for path, entry in described.items() if entry}

    def _entry(
        self, path: Path, status: os.stat_result, pieces: Pieces, spool: Path | None
    ) -> Entry | None:
        if stat.S_ISDIR(status.st_mode):
            return {"kind": "folder", "mode": stat.S_IMODE(status.st_mode)}
        try:
            if stat.S_ISLNK(status.st_mode):
                return {"kind": "link", "target": os.readlink(path)}
            return self._file(path, status, pieces, spool) if stat.S_ISREG(status.st_mode) else None
        except FileNotFoundError:  # A library's thread removed its temporary file.
            return None

    def _file(
        self, path: Path, status: os.stat_result, pieces: Pieces, spool: Path | None
    ) -> Entry:
        stamp, entry = self._known.pop(path, (None, {}))
        is_stored = "pieces" in entry and all(map(pieces.holds, entry["pieces"]))
        if stamp != stamp_of(status) or not is_stored:
            source = self._copy(path, status, spool) if spool else path
            entry = {
                "kind": "file",
                "mode": stat.S_IMODE(status.st_mode),
                "mtime": status.st_mtime_ns,
                "bytes": os.stat(source).st_size,
                "from": source,
            }
        if time.time_ns() - status.st_ctime_ns > SETTLED_NS:
            self._known[path] = stamp_of(status), entry
        return entry

    def _copy(self, path: Path, status: os.stat_result, spool: Path) -> Path:
        spool.mkdir(exist_ok=True)
        target = spool / uuid.uuid4().hex
        if status.st_ino not in self._locked:
            return Path(shutil.copyfile(path, target))
        # Closing the file would drop the locks that a database in this process holds on it.
        key = status.st_dev, status.st_ino
        if key not in self._never_closed:
            self._never_closed[key] = open(path, "rb", buffering=0)  # noqa: SIM115
        self._never_closed[key].seek(0)
        with open(target, "wb") as copy:
            shutil.copyfileobj(self._never_closed[key], copy, 1 << 20)
        return target


def store(
    entries: dict[str, Entry], pieces: Pieces, go_on: Callable[[], None] = lambda: None
) -> None:
    """Store the new content of some entries as pieces, and put their digests into them."""
    for entry in entries.values():
        if "from" in entry:
            entry["pieces"] = pieces.put_file(entry["from"], go_on)
            del entry["from"]


def write_back(path: Path, entry: Entry, pieces: Pieces) -> None:
    """Make `path` what an entry describes. Nothing of another kind may be there."""
    if "target" in entry:
        path.symlink_to(entry["target"])
    elif "pieces" not in entry:
        path.mkdir(exist_ok=True)
        if "mode" in entry:
            path.chmod(entry["mode"] | stat.S_IRWXU)
    else:
        if path.exists():
            path.chmod(entry["mode"] | stat.S_IWUSR)
        # Written in place: a handle that is already open must see the content.
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            for digest in entry["pieces"]:
                file.write(pieces.read([digest]))
            file.truncate()
        path.chmod(entry["mode"])
        if "mtime" in entry:
            os.utime(path, ns=(entry["mtime"], entry["mtime"]))
