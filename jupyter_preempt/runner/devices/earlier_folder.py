"""Shows a repeated statement the folder as it was when the kernel ran it.

The job's folder is that of the submit. A statement that counts runs, or looks for a free name, would
find the entries that it has made itself, and those of later statements. They are only hidden from this
process, since other ranks share the folder.
"""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from typing import Any, TypedDict

from ..adapters.patching import replaced


class NewerEntries(TypedDict):
    """What a statement did not find in the kernel. Paths are relative to its working directory."""

    unlisted: dict[str, list[list[str]]]  # By folder: the names that each listing of it lacked.
    folders: list[str]  # Those that it has made itself.
    files: list[str]  # The same.


class _Scan:
    """Stands for the result of `os.scandir`."""

    def __init__(self, entries: list[Any]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> _Scan:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> _Scan:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def close(self) -> None:
        pass


def absolute(path: Any) -> str:
    """What a function of `os` is given, as a full path. Empty for a descriptor."""
    return "" if isinstance(path, int) else os.path.abspath(os.fsdecode(path or "."))


class _View:
    """Its public methods go around those of `os`."""

    def __init__(self, newer: NewerEntries) -> None:
        self._unlisted = {absolute(folder): names for folder, names in newer["unlisted"].items()}
        self._unmade = set(map(absolute, newer["folders"]))
        files = filter(os.path.isfile, newer["files"])
        self._unwritten = {absolute(path): os.stat(path).st_mtime_ns for path in files}

    def _hidden_in(self, folder: Any) -> set[str]:
        listings = self._unlisted.get(absolute(folder))
        return set(listings.pop(0)) if listings else set()

    def listdir(self, real: Any, path: Any = None) -> list[Any]:
        hidden = self._hidden_in(path)
        return [name for name in real(path) if os.fsdecode(name) not in hidden]

    def scandir(self, real: Any, path: Any = None) -> Any:
        if not (hidden := self._hidden_in(path)):
            return real(path)
        with real(path) as entries:
            return _Scan([entry for entry in entries if os.fsdecode(entry.name) not in hidden])

    def stat(self, real: Any, path: Any, **options: Any) -> Any:
        status, full = real(path, **options), absolute(path)
        if full in self._unmade or self._unwritten.get(full) == status.st_mtime_ns:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        return status

    def mkdir(self, real: Any, path: Any, *given: Any, **options: Any) -> None:
        is_hidden = absolute(path) in self._unmade
        self._unmade.discard(absolute(path))
        with contextlib.suppress(FileExistsError) if is_hidden else contextlib.nullcontext():
            real(path, *given, **options)

    def close(self) -> None:
        """Hide nothing more. A module that was imported meanwhile may have kept a method."""
        self._unlisted, self._unmade, self._unwritten = {}, set(), {}


@contextlib.contextmanager
def hiding(newer: NewerEntries) -> Iterator[None]:
    """In the block, listings lack these entries, and a folder or file is absent until it is made."""
    with contextlib.ExitStack() as stack:
        view = stack.enter_context(contextlib.closing(_View(newer)))
        for name in ("listdir", "scandir", "stat", "mkdir"):
            stack.enter_context(replaced(os, name, getattr(view, name)))
        yield
