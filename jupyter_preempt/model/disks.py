"""Says in a line which disk cannot be written, and what to do about it."""

from __future__ import annotations

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..formats.errors import PreemptError

_FIXES = {
    errno.ENOSPC: "Free some space there",
    errno.EDQUOT: "Free some space there, or have your quota raised",
    errno.EROFS: "Have it mounted for writing",
    errno.EACCES: "Give yourself permission to write there",
    errno.EPERM: "Give yourself permission to write there",
}


class DiskError(PreemptError, OSError):
    """A disk is full, or may not be written."""


def is_about_the_disk(error: OSError) -> bool:
    """Whether the error says that a disk is full or read-only."""
    return error.errno in _FIXES


def mount_point(path: Path) -> Path:
    """Where the file system is mounted that holds this path, or would hold it."""
    path = Path(os.path.realpath(path))
    return next(p for p in (path, *path.parents) if os.path.ismount(p))


def disk_error(error: OSError, path: Path, doing: str = "write to", instead: str = "") -> DiskError:
    """Put an error into words that name `path` and its disk. `instead` is another way out."""
    cause, fix = error.strerror or error, _FIXES.get(error.errno or 0, "Check that disk")
    with contextlib.suppress(OSError):
        disk = os.statvfs(path)
        if error.errno == errno.ENOSPC and disk.f_files and not disk.f_favail:
            cause, fix = "It has no inodes left", "Delete some files there"
    named = DiskError(
        f"Cannot {doing} {path}, on the disk at {mount_point(path)}: {cause}. "
        f"{fix}{instead and f', or {instead}'}."
    )
    named.errno = error.errno
    return named


@contextlib.contextmanager
def writing_to(path: Path, instead: str = "") -> Iterator[None]:
    """Raise `DiskError` if the block finds a disk full or read-only."""
    try:
        yield
    except OSError as error:
        if isinstance(error, DiskError) or not is_about_the_disk(error):
            raise
        raise disk_error(error, path, instead=instead) from None


def probe(folder: Path, named: Path | None = None, instead: str = "") -> DiskError | None:
    """Try a small write in the folder, and return what is wrong with its disk.

    The error names `named`, by default that folder.
    """
    try:
        with tempfile.TemporaryFile(dir=folder, prefix=".") as file:
            file.write(os.urandom(4096))
            file.flush()
            os.fsync(file.fileno())  # NFS reports a quota no sooner.
    except OSError as error:
        if is_about_the_disk(error):
            return disk_error(error, named or folder, instead=instead)
    return None
