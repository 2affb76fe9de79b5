"""Saves the writer into which `Dataset.map` and its kin put their rows.

Its file is in a cache, which no checkpoint has. So the rows so far are saved, and written again.
"""

from __future__ import annotations

import io
import itertools
import mmap
import os
import sys
from collections.abc import Iterator
from typing import Any

import numpy
import pyarrow
from datasets.arrow_writer import ArrowWriter
from datasets.table import Table

from ..state.packing import UNPACKING, Packer
from ..state.registry import UnsaveableError, reduces, stored
from ..state.unpacking import Purpose, Unpacking
from .patching import wrap

_BUFFER = (
    "_preempt_buffer"  # The buffer that it was given, which gets the rows when they are whole.
)
_MOST_BYTES = 16 << 30  # A resume reads them into memory.


def _initialize(real: Any, writer: Any, *args: Any, **keywords: Any) -> None:
    real(writer, *args, **keywords)
    # Arrow's buffer cannot be read until it is closed.
    if type(writer) is ArrowWriter and type(writer.stream) is pyarrow.BufferOutputStream:
        vars(writer)[_BUFFER], writer.stream = writer.stream, io.BytesIO()


def _hand_over(real: Any, writer: Any, *args: Any, **keywords: Any) -> Any:
    if _BUFFER not in vars(writer):
        return real(writer, *args, **keywords)
    rows, buffer = writer.stream, vars(writer).pop(_BUFFER)
    close, is_closed = rows.close, []
    rows.close = lambda: is_closed.append(True)
    try:
        return real(writer, *args, **keywords)
    finally:
        buffer.write(rows.getbuffer())
        writer.stream = buffer
        if is_closed:
            buffer.close()
        close()


@reduces(pyarrow.BufferOutputStream)
def _buffer(packer: Packer, buffer: Any) -> Any:
    return None if buffer.closed or buffer.tell() else (pyarrow.BufferOutputStream, ())


@reduces(ArrowWriter)
def _writer(packer: Packer, writer: Any) -> Any:
    is_local = writer._fs is not None and "file" in writer._fs.protocol
    if type(writer) is not ArrowWriter or not (is_local or _BUFFER in vars(writer)):
        return None
    if writer.stream.closed:
        return None
    writer.stream.flush()
    if writer.stream.tell() > _MOST_BYTES:
        raise UnsaveableError(f"has written over {_MOST_BYTES >> 30} GB of rows")
    if not is_local:
        content: Any = writer.stream.getvalue()
    elif writer.stream.tell():
        packer.note("path", writer._path)
        with open(writer._path, "rb") as file:
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    else:
        packer.note("path", writer._path)
        content = b""
    attributes = {**vars(writer), "stream": None, "pa_writer": writer.pa_writer is not None}
    state = UNPACKING, attributes, numpy.frombuffer(content, numpy.uint8)
    return object.__new__, (ArrowWriter,), state, None, None, _write_again


@stored("datasets.writer")
def _write_again(writer: Any, saved: tuple[Unpacking, dict[str, Any], Any]) -> None:
    unpacking, attributes, rows = saved
    vars(writer).update(attributes, pa_writer=None)
    if unpacking.purpose is Purpose.PULL:
        return
    if _BUFFER in attributes:
        writer.stream = io.BytesIO()
    else:
        os.makedirs(os.path.dirname(writer._path), exist_ok=True)
        writer.stream = writer._fs.open(writer._path, "wb")
    if attributes["pa_writer"]:
        writer.pa_writer = pyarrow.RecordBatchStreamWriter(writer.stream, writer._schema)
        for batch in pyarrow.ipc.open_stream(pyarrow.py_buffer(rows)) if rows.size else ():
            writer.pa_writer.write_batch(batch)


@stored("datasets.batches")
class _Batches(Iterator[Any]):
    """What a table's reader gives, in a form that can be saved."""

    def __init__(self, table: Any, size: int | None) -> None:
        self.table = table
        self.size = size
        self.count = 0
        self.reader: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "reader": None}

    def __next__(self) -> Any:
        if self.reader is None:  # Skipping only slices the table, and reads none of its rows.
            self.reader = itertools.islice(self.table.table.to_reader(self.size), self.count, None)
        self.count += 1
        return next(self.reader)


def _to_reader(real: Any, table: Any, max_chunksize: int | None = None) -> Any:
    is_only_iterated = sys._getframe(2).f_code.co_name == "table_iter"
    return _Batches(table, max_chunksize) if is_only_iterated else real(table, max_chunksize)


def install() -> None:
    """Make the writers and the readers of tables such as can be saved."""
    wrap(Table, "to_reader", _to_reader)
    wrap(ArrowWriter, "__init__", _initialize)
    wrap(ArrowWriter, "finalize", _hand_over)
    wrap(ArrowWriter, "close", _hand_over)
