"""What the adapters of gzip, bz2 and xz files share."""

from __future__ import annotations

import io
from typing import Any

from ...state.open_files import FileAdapter
from ...state.packing import Packer
from ...state.registry import UnsaveableError
from ..patching import wrap
from .compressors import end_stream

OPTIONS = "_preempt_options"  # An attribute: the constructor's keywords, which a job notes.


def note_options(kind: type) -> None:
    """Make the files of this type remember how they were opened."""

    def initialize(real: Any, file: Any, *args: Any, **keywords: Any) -> None:
        real(file, *args, **keywords)
        setattr(file, OPTIONS, {k: v for k, v in keywords.items() if k not in ("filename", "mode")})

    wrap(kind, "__init__", initialize)


def reading_position(file: Any, inner: Any) -> int:
    """How far a compressed file has been read. A resume decompresses it again up to there."""
    if not (hasattr(inner, "seekable") and inner.seekable()):
        raise UnsaveableError("holds a stream that cannot go back to its position")
    return int(file.tell())


class ConcatenatedStreams(FileAdapter):
    """A bz2 or xz file. Each checkpoint ends a stream, and readers go on into the next."""

    base: Any

    def compressor(self, options: dict[str, Any]) -> Any:
        """What makes a compressor for a file that was opened with these options."""
        raise NotImplementedError

    def inner(self, file: Any) -> Any:
        return file._fp

    def state(self, packer: Packer, file: Any) -> Any:
        options = getattr(file, OPTIONS, None)
        if not file.writable():
            return file._fp, file._closefp, options or {}, reading_position(file, file._fp), None
        if options is None:  # In a kernel, whose file is not to be changed.
            raise UnsaveableError("holds a compressed file that is being written")
        file._compressor = end_stream(file._compressor, self.compressor(options))
        return file._fp, file._closefp, options, file._pos, file._compressor

    def restore(self, file: Any, state: Any) -> None:
        inner, closes_it, options, position, compressor = state
        if compressor:
            self.base.__init__(file, io.BytesIO(), "wb", **options)
            vars(file).update(_fp=inner, _pos=position, _compressor=compressor)
        else:
            inner.seek(0)
            self.base.__init__(file, inner, "rb", **options)
            file.seek(position)
        file._closefp = closes_it

    def let_go(self, file: Any) -> None:
        vars(file).update(_fp=io.BytesIO(), _closefp=False)
        file.close()
