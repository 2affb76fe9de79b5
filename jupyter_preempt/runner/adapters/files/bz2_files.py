"""Saves an open bz2 file."""

from __future__ import annotations

import bz2
import functools
from typing import Any

from ...state.open_files import adapts
from ...state.registry import stored
from .compressed_files import ConcatenatedStreams, note_options


@adapts(bz2.BZ2File)
@stored("bz2.file")
class _File(ConcatenatedStreams):
    base = bz2.BZ2File

    def compressor(self, options: dict[str, Any]) -> Any:
        return functools.partial(bz2.BZ2Compressor, options.get("compresslevel", 9))


def install() -> None:
    """Make files remember their level of compression."""
    note_options(bz2.BZ2File)
