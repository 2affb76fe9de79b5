"""A lock on a file, which holds between threads, processes and hosts."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import threading
from collections.abc import Iterator
from pathlib import Path

from ..model.disks import DiskError, mount_point

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
# A POSIX lock belongs to the whole process, so its threads need a lock of their own.
_THREAD_LOCKS: dict[Path, threading.RLock] = {}


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold a POSIX lock on `path`. It works on NFS, and ends with the process that holds it."""
    with _THREAD_LOCKS.setdefault(path, threading.RLock()), open(path, "a") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            raise DiskError(
                f"Cannot lock {path}: the disk at {mount_point(path)} gives no file locks, and without "
                "them a job could be started twice. Set JUPYTER_PREEMPT_HOME to a folder on another "
                "disk, or have this one mounted with locks (on Lustre, `flock`)."
            ) from None
        yield


@contextlib.contextmanager
def locked_if_possible(path: Path) -> Iterator[None]:
    """Like `locked`, but go on without the lock if its file cannot be opened for writing."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            stack.enter_context(locked(path))
        yield
