"""Saves an open xz file."""

from __future__ import annotations

import functools
import lzma
from typing import Any

from ...state.open_files import adapts
from ...state.registry import UnsaveableError, stored
from .compressed_files import ConcatenatedStreams, note_options


@adapts(lzma.LZMAFile)
@stored("lzma.file")
class _File(ConcatenatedStreams):
    base = lzma.LZMAFile

    def compressor(self, options: dict[str, Any]) -> Any:
        if options.get("format") not in (None, lzma.FORMAT_XZ):
            raise UnsaveableError("holds an lzma file that is being written, and is not an xz file")
        return functools.partial(lzma.LZMACompressor, **{**options, "format": lzma.FORMAT_XZ})


def install() -> None:
    """Make files remember their format and filters."""
    note_options(lzma.LZMAFile)
