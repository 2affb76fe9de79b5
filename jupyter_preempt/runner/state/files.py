"""Saves an open file as its path, mode and position, and opens it again on loading."""

from __future__ import annotations

import _csv
import builtins
import csv
import gc
import io
import os
from typing import Any

from ..system import proc
from .packing import UNPACKING, Packer
from .reducers import Missing
from .registry import UnsaveableError, reduces, stored
from .unpacking import Purpose, Unpacking

_DIALECT = ("delimiter", "doublequote", "escapechar", "lineterminator", "quotechar", "quoting")


@stored("file.closed")
class ClosedFile(io.IOBase):
    """Is loaded in place of a file that was closed, or that a pull does not open."""

    def __init__(self, name: Any) -> None:
        self.name = name
        self.close()

    def __reduce__(self) -> Any:
        return ClosedFile, (self.name,)


@reduces(io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO)
def _file(packer: Packer, file: Any) -> Any:
    name = getattr(file, "name", None)
    if file.closed:
        return ClosedFile, (name,)
    buffered = getattr(file, "buffer", file)
    raw = getattr(buffered, "raw", buffered)
    if type(raw) is not io.FileIO or not isinstance(name, (str, bytes, os.PathLike)):
        raise UnsaveableError("holds a stream that is not a plain file")
    path = os.fsdecode(name)
    if not _is_at(raw, path) and (absolute := proc.path_of(raw.fileno())):
        path = os.path.relpath(absolute)  # The working directory has changed since.
    if not _is_at(raw, path):
        raise UnsaveableError(f"holds the open file {path}, which has been moved or deleted")
    try:
        file.flush()
        position = file.tell() if file.seekable() else None
    except OSError as error:
        raise UnsaveableError(
            f"holds the open file {path}, whose position is unknown ({error})"
        ) from None
    options: dict[str, Any] = {"buffering": 0} if file is raw else {}
    if isinstance(file, io.TextIOWrapper):
        options = {"encoding": file.encoding, "errors": file.errors, "newline": _newline(file)}
        options["buffering"] = 1 if file.line_buffering else -1
    packer.note("path", path)
    size = os.fstat(raw.fileno()).st_size
    return _reopen, (UNPACKING, path, getattr(file, "mode", raw.mode), options, position, size)


def _is_at(raw: io.FileIO, path: str) -> bool:
    return os.path.exists(path) and os.path.samestat(os.stat(path), os.fstat(raw.fileno()))


def _newline(file: io.TextIOWrapper) -> str | None:
    # The `newline` argument has no attribute, but the wrapper keeps a reference to it.
    kept = [part for part in gc.get_referents(file) if type(part) is str]
    return next((part for part in kept if part in ("", "\n", "\r", "\r\n")), None)


@stored("file.open")
def _reopen(
    unpacking: Unpacking, path: str, mode: str, options: dict[str, Any], position: Any, size: int
) -> Any:
    if unpacking.purpose is Purpose.PULL:
        return ClosedFile(path)
    replaces = bool(set(mode) & set("wx"))
    file = builtins.open(path, ("r+b" if "b" in mode else "r+") if replaces else mode, **options)  # noqa: SIM115
    if position is not None and "a" not in mode:
        if replaces and unpacking.purpose is Purpose.RESUME and os.path.isfile(path):
            file.truncate(size)
        file.seek(position)
    return file


@reduces(type(_csv.writer(io.StringIO())), type(_csv.reader(())))
def _csv_stream(packer: Packer, stream: Any) -> Any:
    dialect = {name: getattr(stream.dialect, name) for name in (*_DIALECT, "skipinitialspace")}
    writes = hasattr(stream, "writerow")
    for part in gc.get_referents(stream):
        if writes and getattr(part, "__name__", "") == "write":
            return _csv_again, ("writer", part.__self__, dialect)
        if not writes and hasattr(part, "__next__") and not isinstance(part, type):
            return _csv_again, ("reader", part, dialect)
    return None


@stored("file.csv")
def _csv_again(kind: str, file: Any, dialect: dict[str, Any]) -> Any:
    if isinstance(file, (ClosedFile, Missing)):
        return Missing(f"csv.{kind}")
    return getattr(csv, kind)(file, **dialect)
