"""Saves an open file as its path, mode and position, and opens it again on loading."""

from __future__ import annotations

import _csv
import builtins
import contextlib
import csv
import fcntl
import gc
import io
import os
import tempfile
import weakref
from typing import Any

from ..system import proc
from . import text_position
from .open_files import ClosedFile, FileAdapter, adapter_of, adapts, depth, is_open
from .packing import UNPACKING, Packer
from .reducers import Missing
from .registry import FLUSHES, UnsaveableError, reduces, stored
from .unpacking import Purpose, Unpacking

_DIALECT = ("delimiter", "doublequote", "escapechar", "lineterminator", "quotechar", "quoting")
_BUFFERED = (io.BufferedReader, io.BufferedWriter, io.BufferedRandom)
_STREAMS = (io.TextIOWrapper, *_BUFFERED, io.FileIO)

# The layers over other streams that have been saved. They are flushed before anything is packed.
_wrappers: weakref.WeakSet[Any] = weakref.WeakSet()


@reduces(*_STREAMS)
def _file(packer: Packer, file: Any) -> Any:
    name = getattr(file, "name", None)
    if file.closed:
        return ClosedFile, (name,)
    raw = _raw(file)
    if raw is None:
        return _wrapper(packer, file)
    if not isinstance(name, (str, bytes, os.PathLike)):
        raise UnsaveableError("holds a stream that is not a plain file")
    path = path_to(raw.fileno(), os.fsdecode(name))
    position = _position(file)
    options: dict[str, Any] = {"buffering": 0} if file is raw else {}
    if isinstance(file, io.TextIOWrapper):
        options = {**text_options(file), "buffering": 1 if file.line_buffering else -1}
    packer.note("path", path)
    packer.note("open file", file)
    return _reopen, (UNPACKING, path, getattr(file, "mode", raw.mode), options, position)


@reduces(tempfile._TemporaryFileWrapper)
def _temporary_file(packer: Packer, file: Any) -> Any:
    if file.closed:
        return ClosedFile, (file.name,)
    # Such a one is only there for its name.
    if file._closer.delete or file.mode != "wb" or file.tell():
        raise UnsaveableError("holds a temporary file that is open")
    packer.note("path", file.name)
    return _named_temporary_file, (UNPACKING, file.name)


@stored("file.temporary")
def _named_temporary_file(unpacking: Unpacking, name: str) -> Any:
    if unpacking.purpose is Purpose.PULL:
        return ClosedFile(name)
    os.makedirs(os.path.dirname(name), exist_ok=True)
    file = os.fdopen(os.open(name, os.O_WRONLY | os.O_CREAT, 0o600), "wb")
    return tempfile._TemporaryFileWrapper(file, name, delete=False)


def _raw(file: Any) -> io.FileIO | None:
    """The unbuffered file under a plain one. None if something else is in between."""
    buffered = file.buffer if isinstance(file, io.TextIOWrapper) else file
    raw = buffered.raw if isinstance(buffered, _BUFFERED) else buffered
    return raw if type(raw) is io.FileIO else None


def is_plain(file: Any) -> bool:
    """Whether this is an open file such as `open` gives."""
    return isinstance(file, _STREAMS) and not file.closed and _raw(file) is not None


def path_to(descriptor: int, name: str) -> str:
    """The path by which to open a file again: its `name`, if that still leads to it."""
    path = name
    if not _is_at(descriptor, path) and (absolute := proc.path_of(descriptor)):
        if absolute.endswith(" (deleted)"):
            raise UnsaveableError("holds an open file that is temporary, or has been deleted")
        path = os.path.relpath(absolute)  # The working directory has changed since.
    if not _is_at(descriptor, path):
        raise UnsaveableError(f"holds the open file {path}, which has been moved or deleted")
    return path


def _is_at(descriptor: int, path: str) -> bool:
    return os.path.exists(path) and os.path.samestat(os.stat(path), os.fstat(descriptor))


def point_at(descriptor: int, path: str) -> None:
    """Make an open descriptor refer to the file that is at `path` now, with the flags that it has."""
    if not _is_at(descriptor, path):
        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
        other = os.open(path, flags)
        os.dup2(other, descriptor, inheritable=False)
        os.close(other)


def text_options(file: io.TextIOWrapper) -> dict[str, Any]:
    """The arguments with which a text file turns text into bytes."""
    newline = text_position.newline_of(file)
    return {"encoding": file.encoding, "errors": file.errors, "newline": newline}


def _position(file: Any) -> int | None:
    try:
        is_text = isinstance(file, io.TextIOWrapper)
        if is_text and file.readable() and file.seekable():
            return text_position.tell(file)  # Which flushes it too.
        file.flush()
        return int(file.tell()) if file.seekable() else None
    except OSError as error:
        name = getattr(file, "name", "")
        raise UnsaveableError(
            f"holds the open file {name}, whose position is unknown ({error})"
        ) from None


@stored("file.open")
def _reopen(
    unpacking: Unpacking, path: str, mode: str, options: dict[str, Any], position: Any, *older: int
) -> Any:
    """`older` is the file's size, which checkpoints of format 1 give too."""
    if unpacking.purpose is Purpose.PULL:
        return ClosedFile(path)
    with contextlib.ExitStack() as stack:
        if set(mode) & set("wx"):  # It keeps its mode, but is not emptied.
            kept = stack.enter_context(builtins.open(path, "r+b", buffering=0))
            options = {**options, "opener": lambda *_: os.dup(kept.fileno())}
        file = builtins.open(path, mode, **options)  # noqa: SIM115
    if position is not None and ("a" not in mode or "+" in mode):
        file.seek(position)
    return file


def _inner(file: Any) -> Any:
    return file.buffer if isinstance(file, io.TextIOWrapper) else getattr(file, "raw", None)


def _wrapper(packer: Packer, file: Any) -> Any:
    """Reduce a text or buffered layer over a stream that has an adapter, such as a gzip file."""
    inner = _inner(file)
    if not adapter_of(inner):
        raise UnsaveableError("holds a stream that is not a plain file")
    options = {}
    if isinstance(file, io.TextIOWrapper):
        options = {**text_options(file), "line_buffering": file.line_buffering}
    position = _settle(packer, file)
    packer.note("open file", file)
    kind = next(kind for kind in _STREAMS if isinstance(file, kind))
    return _wrap_again, (kind, inner, options, position)


def _settle(packer: Packer, wrapper: Any) -> int | None:
    """Pass on what a layer holds back. Returns its position, if it is a reader."""
    inner = _inner(wrapper)
    if not wrapper.writable():
        if not wrapper.seekable():
            raise UnsaveableError("holds a stream that cannot go back to its position")
        return _position(wrapper)
    is_new = wrapper not in _wrappers
    _wrappers.add(wrapper)
    _pass_on(wrapper)
    packed = packer.objects() if is_new else {}
    while is_open(inner):
        if id(inner) in packed:  # Without what has just been passed on.
            raise UnsaveableError("holds a stream that was not flushed", ready=lambda: True)
        inner = adapter_of(inner).inner(inner)
    return None


def _pass_on(wrapper: Any) -> None:
    inner = _inner(wrapper)
    if isinstance(inner, _STREAMS):
        wrapper.flush()
        return
    vars(inner)["flush"] = lambda: None  # A compressor's own flush would change the file's bytes.
    try:
        wrapper.flush()
    finally:
        del vars(inner)["flush"]


def _flush_wrappers() -> None:
    for wrapper in sorted(filter(is_open, _wrappers), key=depth, reverse=True):
        _pass_on(wrapper)


FLUSHES.append(_flush_wrappers)


@stored("file.wrapper")
def _wrap_again(kind: type, inner: Any, options: dict[str, Any], position: int | None) -> Any:
    if isinstance(inner, (ClosedFile, Missing)):
        return inner
    wrapper = kind(inner, **options)
    if position is not None:
        wrapper.seek(position)
    return wrapper


@adapts(*_STREAMS, pickles=False)
class _Stream(FileAdapter):
    """Plain files and their layers. A new one is made by `_file`, so this only moves a live one."""

    is_plain = True

    def inner(self, file: Any) -> Any:
        return _inner(file)

    def path(self, file: Any) -> str:
        return proc.path_of(file.fileno()) if type(file) is io.FileIO else super().path(file)

    def state(self, packer: Packer, file: Any) -> Any:
        if not is_plain(file):
            return None, _settle(packer, file)
        return path_to(file.fileno(), str(file.name)), _position(file)

    def restore(self, file: Any, state: Any) -> None:
        path, position = state
        if path:
            point_at(file.fileno(), path)
        elif isinstance(file, io.TextIOWrapper) and file.writable() and "".encode(file.encoding):
            file.reconfigure(encoding=file.encoding, errors=file.errors)  # No second BOM.
        if position is not None:
            if path:
                file.seek(0, os.SEEK_END)  # Or a buffered file would trust what it remembers.
            file.seek(position)

    def let_go(self, file: Any) -> None:
        with contextlib.suppress(OSError):
            file.flush()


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
