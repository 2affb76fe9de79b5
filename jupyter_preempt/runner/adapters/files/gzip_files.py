"""Saves an open gzip file. One that is being written stays a single member."""

from __future__ import annotations

import gzip
import io
from typing import Any

from ...state.open_files import FileAdapter, adapts
from ...state.packing import Packer
from ...state.registry import stored
from ..patching import wrap
from .compressed_files import reading_position
from .compressors import copy_of_deflate, owing

_LEVEL = "_preempt_level"
_BEST = 9


@adapts(gzip.GzipFile)
@stored("gzip.file")
class _File(FileAdapter):
    def inner(self, file: Any) -> Any:
        return file.fileobj

    def state(self, packer: Packer, file: Any) -> Any:
        state = {name: getattr(file, name) for name in ("name", "fileobj", "myfileobj")}
        if not file.writable():
            return state, reading_position(file, file.fileobj)
        if hasattr(file, "_buffer"):  # Since Python 3.12.
            _compress_the_buffer(file)
        state.update({name: getattr(file, name) for name in ("crc", "size", "offset")})
        state[_LEVEL] = getattr(file, _LEVEL, _BEST)
        state["compress"] = copy_of_deflate(file.compress, state[_LEVEL])
        return state, None

    def restore(self, file: Any, state: Any) -> None:
        attributes, position = state
        if position is None:
            gzip.GzipFile.__init__(file, fileobj=io.BytesIO(), mode="wb")
        else:
            attributes["fileobj"].seek(0)
            gzip.GzipFile.__init__(file, fileobj=attributes["fileobj"], mode="rb")
            file.seek(position)
        vars(file).update(attributes)

    def let_go(self, file: Any) -> None:
        vars(file).update(fileobj=io.BytesIO(), myfileobj=None)
        file.close()


def _compress_the_buffer(file: Any) -> None:
    """Nothing is written, since the file underneath may have been saved already."""
    inner, file.fileobj = file.fileobj, io.BytesIO()
    try:
        file._buffer.flush()
        file.compress = owing(file.fileobj.getvalue(), file.compress)
    finally:
        file.fileobj = inner


def _write_header(real: Any, file: Any, level: int) -> None:
    setattr(file, _LEVEL, level)
    real(file, level)


def install() -> None:
    """Make files remember their level of compression."""
    wrap(gzip.GzipFile, "_write_gzip_header", _write_header)
