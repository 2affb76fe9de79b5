"""Saves a compressor, whose own state is out of reach, as the bytes that it still owes its file."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable
from typing import Any

from ...state.registry import stored


@stored("compressor.continued")
class Continued:
    """A compressor that first gives out what an earlier one owed, and then starts afresh."""

    def __init__(self, owed: bytes, make: Callable[[], Any]) -> None:
        self.owed = owed
        self.make = make
        self.current: Any = None

    def compress(self, data: Any) -> bytes:
        self.current = self.current or self.make()
        owed, self.owed = self.owed, b""
        return owed + bytes(self.current.compress(data))

    def flush(self, *mode: int) -> bytes:
        return self.compress(b"") + bytes(self.current.flush(*mode))


def _parts(compressor: Any) -> tuple[bytes, Any]:
    if isinstance(compressor, Continued):
        return compressor.owed, compressor.current
    return b"", compressor


def owing(output: bytes, compressor: Any) -> Any:
    """One that takes the place of the given one, and gives out its latest output again."""
    if not output:
        return compressor
    owed, current = _parts(compressor)
    continued = Continued(output + owed, lambda: current)
    continued.current = current
    return continued


def copy_of_deflate(compressor: Any, level: int | None) -> Continued:
    """One that goes on with the same raw deflate stream. The given one is not disturbed."""
    owed, current = _parts(compressor)
    if current:
        owed += current.copy().flush(zlib.Z_SYNC_FLUSH)
    level = zlib.Z_DEFAULT_COMPRESSION if level is None else level
    return Continued(owed, functools.partial(zlib.compressobj, level, zlib.DEFLATED, -15))


def end_stream(compressor: Any, make: Callable[[], Any]) -> Continued:
    """One that takes the place of the given one, for formats whose streams can follow each other."""
    owed, current = _parts(compressor)
    return Continued(owed + current.flush() if current else owed, make)
