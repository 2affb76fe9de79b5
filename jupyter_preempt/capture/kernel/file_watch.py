"""Sees what each of the kernel's statements does in the notebook's folder, also inside a library."""

from __future__ import annotations

import contextlib
import io
import os
import re
import sys
import threading
import weakref
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...formats.pieces import file_digest
from ...runner.adapters.patching import wrap

_REACHES_OUT = {"socket.connect", "subprocess.Popen", "os.system"}
_REMOVES = {"os.remove", "os.rename", "shutil.rmtree"}
_EVENTS = {"open", "os.listdir", "os.scandir", "os.mkdir", *_REMOVES, *_REACHES_OUT}
_NO_DATA = re.compile(r"(^|/)(\.[^/]|__pycache__|site-packages)|\.(pyc?|ipynb)$")
_LOOKS_FOR_CODE = ("importlib", "_frozen_importlib", "pkg_resources", "pkgutil", "zipimport")
_MOST_EVENTS = 1000  # For each statement. A training may open a million files.
_MOST_NAMES = 100_000
_LARGEST_HASHED = 64 << 10
_LAST_BYTES = 4096


@dataclass(frozen=True)
class Addition:
    """The bytes with which a statement has begun a file, or that it has appended to one."""

    start: int | None  # None: it has begun the file.
    end: int
    checksum: int  # Of the last bytes before the end.

    @classmethod
    def up_to(cls, end: int, path: str, start: int | None) -> Addition:
        """Reads the file for the checksum."""
        with open(path, "rb") as file:
            first = file.seek(max(end - _LAST_BYTES, 0))
            return cls(start, end, zlib.crc32(file.read(end - first)))

    def is_still_in(self, path: str) -> bool:
        """Whether the file has at most been appended to since."""
        return os.path.isfile(path) and self == Addition.up_to(self.end, path, self.start)


@dataclass
class FileActivity:
    """What one statement did with files. Paths are absolute."""

    read: dict[str, Any] = field(default_factory=dict)  # With `stamp_of` at the first read.
    written: set[str] = field(default_factory=set)
    appended: set[str] = field(default_factory=set)
    # The size from which it has written on. None where it has made the file or emptied it.
    starts: dict[str, int | None] = field(default_factory=dict)
    additions: dict[str, Addition] = field(default_factory=dict)
    # By path, the variable of a file that it has opened and left open, or has written through.
    handles: dict[str, str] = field(default_factory=dict)
    removed: set[str] = field(default_factory=set)  # Also both names of what it has renamed.
    listings: dict[str, list[list[str]]] = field(default_factory=dict)  # A folder's, in order.
    made_folders: list[str] = field(default_factory=list)
    reached_out: bool = False  # It used the network or another program, as for a download.


@dataclass
class _OpenFile:
    variable: str
    file: weakref.ref[Any]
    size: int  # After the latest statement.


def stamp_of(path: str) -> Any:
    """Changes with a file's content. A small one that is written again as it was keeps its stamp."""
    try:
        status = os.stat(path)
        if status.st_size <= _LARGEST_HASHED and os.path.isfile(path):
            return file_digest(Path(path))
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


class FileWatch:
    """Fills a `FileActivity` for each statement, from Python's audit events."""

    def __init__(self) -> None:
        self._seen: FileActivity | None = None
        self._is_installed = False
        self._is_noting = threading.local()  # What the hook does has events too.
        self._folder = ""
        self._left_open: dict[str, _OpenFile] = {}  # By path.
        self._events = self._names = 0

    def install(self) -> None:
        """Start listening, once torch is imported. An audit hook cannot be removed."""
        if self._is_installed:
            return
        self._is_installed = True

        def hook(event: str, arguments: Any) -> None:
            if event in _EVENTS and (seen := self._seen) and not vars(self._is_noting):
                self._is_noting.now = True
                try:
                    with contextlib.suppress(OSError, ValueError):
                        self._note(seen, event, arguments)
                finally:
                    del self._is_noting.now

        def save(real: Any, obj: Any, f: Any, *given: Any, **options: Any) -> Any:
            if isinstance(f, str | os.PathLike):  # torch opens it in C++, which has no event.
                hook("open", (f, "w", os.O_WRONLY))
            return real(obj, f, *given, **options)

        sys.addaudithook(hook)
        torch: Any = sys.modules["torch"]
        if hasattr(torch, "serialization"):  # Or it is something else of that name.
            wrap(torch.serialization, "save", save)
            torch.save = torch.serialization.save

    @contextlib.contextmanager
    def statement(
        self, folder: str, seen: FileActivity, names: Iterable[str], variables: Mapping[str, Any]
    ) -> Iterator[None]:
        """Record in `seen` what the block does below this folder. It may bind these names."""
        outer = self._seen
        self._seen, self._folder = seen, os.path.join(folder, "")
        self._events = self._names = 0
        try:
            yield
        finally:
            self._seen = None
            self._note_writes_through_open_files(seen)
            if seen.starts:
                self._note_files_left_open(seen, {name: variables.get(name) for name in names})
            for path in filter(os.path.isfile, seen.starts):
                with contextlib.suppress(OSError):
                    size = os.path.getsize(path)
                    seen.additions[path] = Addition.up_to(size, path, seen.starts[path])
            self._seen = outer

    def _note_files_left_open(self, seen: FileActivity, variables: Mapping[str, Any]) -> None:
        for name, value in variables.items():
            raw = value.buffer if type(value) is io.TextIOWrapper else value
            if type(raw) is not io.BufferedWriter or raw.closed or isinstance(raw.name, int):
                continue
            if (path := os.path.abspath(os.fsdecode(raw.name))) in seen.starts:
                with contextlib.suppress(OSError):
                    value.flush()
                    self._left_open[path] = _OpenFile(
                        name, weakref.ref(value), os.path.getsize(path)
                    )
                    seen.handles[path] = name

    def _note_writes_through_open_files(self, seen: FileActivity) -> None:
        """To write through a file that an earlier statement has opened is to append to it."""
        for path, known in list(self._left_open.items()):
            file = known.file()
            with contextlib.suppress(OSError):
                if file and not file.closed:
                    file.flush()
                else:
                    del self._left_open[path]
                before, known.size = known.size, os.path.getsize(path)
                if known.size > before and path not in seen.starts:
                    seen.appended.add(path)
                    seen.starts[path], seen.handles[path] = before, known.variable

    def _note(self, seen: FileActivity, event: str, arguments: Any) -> None:
        if event in _REACHES_OUT:
            seen.reached_out = True
            return
        if self._events >= _MOST_EVENTS or isinstance(arguments[0], int):
            return
        path = os.path.abspath(os.fsdecode(arguments[0] or "."))
        inside = os.path.join(path, "").removeprefix(self._folder)
        if os.path.isabs(inside) or _NO_DATA.search(inside.removesuffix("/")):
            return
        self._events += 1
        if event == "open":
            _note_opening(seen, path, flags=arguments[2])
        elif event in _REMOVES:
            seen.removed.add(path)
            if event == "os.rename":
                seen.removed.add(os.path.abspath(os.fsdecode(arguments[1])))
        elif event == "os.mkdir":
            seen.made_folders += [] if os.path.lexists(path) else [path]
        elif self._names < _MOST_NAMES and not _is_called_to_find_code():
            seen.listings.setdefault(path, []).append(names := os.listdir(path))
            self._names += len(names)


def _note_opening(seen: FileActivity, path: str, flags: int) -> None:
    if flags & (os.O_TRUNC | os.O_EXCL):
        seen.starts[path] = None
    if flags & os.O_APPEND:
        seen.appended.add(path)
        seen.starts.setdefault(path, os.path.getsize(path) if os.path.exists(path) else None)
    elif flags & (os.O_WRONLY | os.O_RDWR):
        seen.written.add(path)
    elif path not in seen.read and path not in seen.written and not os.path.isdir(path):
        seen.read[path] = stamp_of(path)


def _is_called_to_find_code() -> bool:
    caller = sys._getframe(3)  # Past `_note` and the hook.
    return str(caller.f_globals.get("__name__")).startswith(_LOOKS_FOR_CODE)


def is_data(name: str) -> bool:
    """Whether an entry of a folder is neither hidden nor code."""
    return not _NO_DATA.search(name)
