"""Saves a Parquet writer as its calls so far, and a reader as the way in which it was opened."""

from __future__ import annotations

import os
from typing import Any

from pyarrow import parquet

from ...state.open_files import FileAdapter, adapts, path_of, portable
from ...state.packing import Packer
from ...state.registry import UnsaveableError, stored
from ..patching import wrap
from .arrow_writers import Writer, record_calls

_OPENED = "_preempt_opened"


@adapts(parquet.ParquetWriter)
@stored("parquet.writer")
class _Writer(Writer):
    pass


@adapts(parquet.ParquetFile)
@stored("parquet.reader")
class _Reader(FileAdapter):
    is_opaque = True

    def writes(self, reader: Any) -> bool:
        return False

    def path(self, reader: Any) -> str:
        source, _, local = getattr(reader, _OPENED, (None, None, ""))
        return local or path_of(source)

    def state(self, packer: Packer, reader: Any) -> Any:
        if not hasattr(reader, _OPENED):
            raise UnsaveableError("holds a Parquet file that is open")
        source, keywords, local = getattr(reader, _OPENED)
        return portable(local) if local else source, keywords

    def restore(self, reader: Any, state: Any) -> None:
        parquet.ParquetFile.__init__(reader, state[0], **state[1])


def _open(real: Any, reader: Any, source: Any, **keywords: Any) -> None:
    real(reader, source, **keywords)
    is_local = isinstance(source, (str, os.PathLike)) and os.path.isfile(source)
    setattr(reader, _OPENED, (source, keywords, os.path.abspath(source) if is_local else ""))


def install() -> None:
    """Make writers record their calls, and readers their source."""
    record_calls(parquet.ParquetWriter, "where", ("write_table", "add_key_value_metadata"))
    wrap(parquet.ParquetFile, "__init__", _open)
