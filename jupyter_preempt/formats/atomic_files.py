"""Writes a file so that a crash leaves either its old content or its new content.

The transfer server uses this module on login nodes, so it has to run on Python 3.6.
"""

import contextlib
import os
from pathlib import Path
from typing import IO, Iterator


def sync_folder(folder: Path) -> None:
    """Make the renames and removals in a folder last through a loss of power."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[IO[bytes]]:
    """Write a file that takes the place of `path` whole or not at all.

    The content is synced before the rename. Call `sync_folder` to sync the rename too.
    """
    temporary = path.with_name(f".{os.urandom(16).hex()}.tmp")
    try:
        with os.fdopen(os.open(temporary, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode), "r+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(FileNotFoundError):
            temporary.unlink()
        raise
