"""Saves a writer of Parquet or Arrow files as its calls so far. A resume writes the file again."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass, field
from typing import Any

import pyarrow

from ...state import files
from ...state.open_files import FileAdapter, is_open, path_of, portable
from ...state.packing import Packer
from ...state.registry import UnsaveableError, stored
from ...system import proc
from ..patching import wrap
from .call_log import CallLog

_RECORD = "_preempt_record"
# These close a writer within the call that makes it, so a record would be a needless copy.
_BRIEF_USERS = ("pyarrow.", "pandas.", "datasets.", "dask.", "polars.")


@stored("arrow.record")
@dataclass
class Record:
    """How a writer was made, and what it has been given."""

    sink: Any  # A path, or an open file.
    start: int  # Where in that file it began.
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    calls: CallLog = field(default_factory=CallLog)


def is_made_for_one_call() -> bool:
    """Whether the object that is being made is for a library's use within one of its calls."""
    frame: Any = sys._getframe(1)
    while (module := frame.f_globals.get("__name__", "")).startswith(
        ("jupyter_preempt.runner.adapters", "pyarrow.ipc")
    ):
        frame = frame.f_back
    return bool(module.startswith(_BRIEF_USERS))


def _encoded(value: Any) -> Any:
    """Pickle would save all the memory that a slice of a table points into."""
    if not isinstance(value, (pyarrow.Table, pyarrow.RecordBatch)):
        return "", value
    sink, writer = pyarrow.BufferOutputStream(), pyarrow.lib._RecordBatchStreamWriter()
    writer._open(sink, value.schema)
    writer.write(value)
    writer.close()
    return type(value).__name__, sink.getvalue().to_pybytes()


def _decoded(kind: str, value: Any) -> Any:
    if not kind:
        return value
    reader = pyarrow.ipc.open_stream(value)
    return reader.read_all() if kind == "Table" else reader.read_next_batch()


def record_calls(kind: type, sink_name: str, methods: tuple[str, ...]) -> None:
    """Make the writers of a type keep a `Record`, if they write to a disk."""

    def initialize(real: Any, writer: Any, *args: Any, **keywords: Any) -> None:
        rest = dict(keywords)
        sink = args[0] if args else rest.pop(sink_name, None)
        start = sink.tell() if os.path.isfile(path_of(sink)) else None
        real(writer, *args, **keywords)
        if isinstance(sink, (str, os.PathLike)) and os.path.isfile(sink):
            sink, start = os.path.abspath(sink), 0
        is_recorded = start is not None and not is_made_for_one_call()
        record = Record(sink, start or 0, args[1:], rest)
        vars(writer).update({_RECORD: record if is_recorded else None, "is_open": True})

    def recording(method: str) -> Any:
        def call(real: Any, writer: Any, *args: Any, **keywords: Any) -> Any:
            result = real(writer, *args, **keywords)
            if record := vars(writer).get(_RECORD):
                named = {name: _encoded(value) for name, value in keywords.items()}
                record.calls.add(method, list(map(_encoded, args)), named)
            return result

        return call

    def close(real: Any, writer: Any) -> None:
        if record := vars(writer).pop(_RECORD, None):
            record.calls.clear()
        real(writer)
        vars(writer)["is_open"] = False

    wrap(kind, "__init__", initialize)
    wrap(kind, "close", close)
    for method in methods:
        if hasattr(kind, method):
            wrap(kind, method, recording(method))


class Writer(FileAdapter):
    """A writer whose type has been given to `record_calls`."""

    is_opaque = True

    def base(self, writer: Any) -> Any:
        """The library's own class among the writer's."""
        return next(kind for kind in type(writer).__mro__ if kind.__module__.startswith("pyarrow."))

    def is_open(self, writer: Any) -> bool:
        return bool(vars(writer).get("is_open", True))  # In a kernel, only Parquet's says.

    def writes(self, writer: Any) -> bool:
        return True

    def inner(self, writer: Any) -> Any:
        record = vars(writer).get(_RECORD)
        if record and not isinstance(record.sink, str):
            return record.sink
        return vars(writer).get("file_handle")

    def path(self, writer: Any) -> str:
        record = vars(writer).get(_RECORD)
        if record and isinstance(record.sink, str):
            return os.path.realpath(record.sink)
        return super().path(writer)

    def state(self, packer: Packer, writer: Any) -> Any:
        record = vars(writer).get(_RECORD)
        if not record:
            raise UnsaveableError("holds an Arrow or Parquet writer whose rows are not recorded")
        if isinstance(record.sink, str):
            if not os.path.isfile(record.sink):
                raise UnsaveableError(f"holds the writer of {record.sink}, which has been moved")
            return Record(**{**vars(record), "sink": portable(record.sink)})
        is_plain = files.is_plain(record.sink) or isinstance(record.sink, pyarrow.OSFile)
        if not (is_plain and is_open(record.sink)) or proc.appends(record.sink.fileno()):
            raise UnsaveableError("holds an Arrow or Parquet writer whose file cannot be rewritten")
        return record

    def restore(self, writer: Any, record: Any) -> None:
        base, sink = self.base(writer), record.sink
        if isinstance(sink, pyarrow.OSFile):
            os.lseek(sink.fileno(), record.start, os.SEEK_SET)
        elif not isinstance(sink, str):
            sink.seek(record.start)
        base.__init__(writer, sink, *record.arguments, **record.keywords)
        own = vars(writer)[_RECORD]
        vars(writer)[_RECORD] = None
        for method, args, keywords in record.calls:
            named = {name: _decoded(*value) for name, value in keywords.items()}
            getattr(base, method)(writer, *[_decoded(*value) for value in args], **named)
        own.calls = record.calls
        vars(writer)[_RECORD] = own

    def let_go(self, writer: Any) -> None:
        vars(writer)["_metadata_collector"] = None
        self.base(writer).close(writer)
