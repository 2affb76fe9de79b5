"""Remembers a cancel that the job's record has no room for, so that nothing restarts the job.

On a full disk the mark is the record's modification time, which takes no space and which every
host sees. On a read-only disk it is a file on this host's own disk. Either holds only until the
record is written again.
"""

from __future__ import annotations

import contextlib
import enum
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

_LOCAL_DISKS = ("/var/tmp", "/tmp")  # Not TMPDIR, which each process may have its own of.


class Mark(enum.Enum):
    """How far a cancel has come. A value is a time in 2036, since old files may be purged."""

    ASKED = 2_100_000_002
    DONE = 2_100_000_004  # The job's worker has gone.


class Reach(enum.Enum):
    """Which supervisors see a mark."""

    ALL_HOSTS = enum.auto()
    THIS_HOST = enum.auto()
    NONE = enum.auto()


def set_mark(record: Path, mark: Mark) -> Reach:
    """Mark the job whose record is this file."""
    with contextlib.suppress(OSError):
        os.utime(record, (mark.value, mark.value))
        return Reach.ALL_HOSTS
    for note in _notes(record, create=True):
        with contextlib.suppress(OSError):
            note.write_text(f"{_version(record.stat())} {mark.name}")
            return Reach.THIS_HOST
    return Reach.NONE


def mark_of(record: Path) -> Mark | None:
    """The mark of the job whose record is this file, if it has one."""
    try:
        status = record.stat()
    except OSError:
        return None
    with contextlib.suppress(ValueError):
        return Mark(status.st_mtime)
    for note in _notes(record):
        with contextlib.suppress(OSError, ValueError, KeyError):
            version, name = note.read_text().split()
            if version == _version(status):
                return Mark[name]
    return None


def forget(record: Path) -> None:
    """Delete what this host has noted about a record that has been replaced or removed."""
    for note in _notes(record):
        with contextlib.suppress(OSError):
            note.unlink()


def _version(status: os.stat_result) -> str:
    return f"{status.st_mtime_ns}-{status.st_size}"


def _notes(record: Path, create: bool = False) -> Iterator[Path]:
    """The places for a note, in folders that nobody else can write to."""
    name = f"cancelled-{hashlib.sha256(os.fsencode(record)).hexdigest()[:20]}"
    for disk in _LOCAL_DISKS:
        folder = Path(disk, f"jupyter-preempt-{os.getuid()}")
        try:
            if create:
                folder.mkdir(mode=0o700, exist_ok=True)
            status = folder.lstat()
        except OSError:
            continue
        is_private = status.st_uid == os.getuid() and not status.st_mode & 0o077
        if is_private and (create or os.path.lexists(folder / name)):
            yield folder / name
