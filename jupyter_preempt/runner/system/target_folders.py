"""Recognizes the libraries that `pip install --target` has put into a folder of any name."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from pathlib import Path


@functools.cache
def _installed_in(folder: str) -> frozenset[str]:
    """The names of the files and folders that an installer has recorded as its own there."""
    names = set()
    with contextlib.suppress(OSError):
        for record in Path(folder).glob("*.dist-info/RECORD"):
            for row in record.read_text(errors="replace").splitlines():
                names.add(row.partition(",")[0].partition("/")[0])
    return frozenset(names)


def is_in_a_target_folder(file: str) -> bool:
    """Whether a module's file belongs to a package that was installed into a folder of `sys.path`."""
    folders = (os.path.join(entry, "") for entry in sys.path if entry and isinstance(entry, str))
    return any(
        file.removeprefix(folder).partition(os.sep)[0] in _installed_in(folder)
        for folder in folders
        if file.startswith(folder)
    )
