"""Saves Arrow's own files, and its writers of the IPC formats."""

from __future__ import annotations

import fcntl
import os
from typing import Any

import pyarrow

from ...state import files
from ...state.open_files import ClosedFile, FileAdapter, adapts
from ...state.packing import UNPACKING, Packer
from ...state.registry import content_of, reduces, stored
from ...state.unpacking import Purpose, Unpacking
from ...system import proc
from .arrow_writers import Writer, record_calls

_WRITERS = (pyarrow.ipc.RecordBatchFileWriter, pyarrow.ipc.RecordBatchStreamWriter)
_OPTIONS = (
    *("metadata_version", "allow_64bit", "use_legacy_format", "compression", "use_threads"),
    *("emit_dictionary_deltas", "unify_dictionaries"),
)


@adapts(*_WRITERS)
@stored("arrow.writer")
class _Writer(Writer):
    pass


@reduces(pyarrow.ipc.IpcWriteOptions)
def _options(packer: Packer, options: Any) -> Any:
    return _options_again, ({name: getattr(options, name) for name in _OPTIONS},)


@stored("arrow.options")
def _options_again(options: dict[str, Any]) -> Any:
    return pyarrow.ipc.IpcWriteOptions(**options)


@adapts(pyarrow.OSFile, pickles=False)
class _File(FileAdapter):
    is_plain = True

    def path(self, file: Any) -> str:
        return proc.path_of(file.fileno())

    def state(self, packer: Packer, file: Any) -> Any:
        return files.path_to(file.fileno(), ""), file.tell()

    def restore(self, file: Any, state: Any) -> None:
        path, position = state
        files.point_at(file.fileno(), path)
        if file.writable():
            os.lseek(file.fileno(), position, os.SEEK_SET)
        else:
            file.seek(position)


@reduces(pyarrow.OSFile)
def _file(packer: Packer, file: Any) -> Any:
    if file.closed:
        return ClosedFile, ("closed OSFile",)
    packer.note("open file", file)
    state = _File().state(packer, file)
    return _open_again, (UNPACKING, file.writable(), proc.appends(file.fileno()), state)


@content_of(pyarrow.OSFile)
def _content(file: Any) -> Any:
    return (file.closed,)


@stored("arrow.file")
def _open_again(unpacking: Unpacking, writes: bool, appends: bool, state: tuple[str, int]) -> Any:
    if unpacking.purpose is Purpose.PULL:
        return ClosedFile(state[0])
    file = pyarrow.OSFile(state[0], "ab" if writes else "rb")  # "wb" would empty it.
    if not appends:
        flags = fcntl.fcntl(file.fileno(), fcntl.F_GETFL)
        fcntl.fcntl(file.fileno(), fcntl.F_SETFL, flags & ~os.O_APPEND)
    _File().restore(file, state)
    return file


def install() -> None:
    """Make the writers record their calls."""
    for kind in _WRITERS:
        record_calls(kind, "sink", ("write_batch", "write_table"))
