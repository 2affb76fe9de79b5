"""Lets `os.lstat` of an installed file pass the tracer. Importing torch makes thousands of them."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from .syscalls import PASSES_AS_A_FOLDER


def install(own_folder: str) -> None:
    """Replace `os.lstat` in this process. `own_folder` has the job's working folder in it."""
    lstat, stat = os.lstat, os.stat
    libraries = tuple(f"{prefix}/lib/" for prefix in {sys.prefix, sys.base_prefix})
    # `realpath` asks about each folder on the way there too.
    above = {path[:end] for path in libraries for end in range(1, len(path)) if path[end] == "/"}
    if any(
        path.startswith(own_folder) for path in libraries
    ):  # An environment in the working folder.
        return

    @functools.wraps(lstat)
    def quick_lstat(path: Any, *, dir_fd: int | None = None) -> os.stat_result:
        if type(path) is str and (path in above or path.startswith(libraries)):
            return stat(path, dir_fd=PASSES_AS_A_FOLDER, follow_symlinks=False)
        return lstat(path, dir_fd=dir_fd)

    quick_lstat.__module__ = "os"  # Where pickle is to find it.
    os.lstat = quick_lstat
