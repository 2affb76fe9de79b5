"""Finds the position of a text file that `next()` has been called on.

Such a file refuses `tell()`. After a `flush()` it answers, but with the end of what it has read ahead.
"""

from __future__ import annotations

import codecs
import gc
import io
from typing import Any, NoReturn

_BLOCK = 1 << 20
# Files in other encodings are read again from their start.
_BEGIN_ANYWHERE = ("utf-8", "utf-8-sig", "ascii", "iso8859-1", "cp1252")
_MOST_BYTES = 4  # For one character.
_CONTINUATION = bytes(range(0x80, 0xC0))  # In UTF-8, no character begins with these.


class _ReadAheadIsUsedUpError(Exception):
    pass


def newline_of(file: io.TextIOWrapper) -> str | None:
    """The `newline` argument of a text file. It has no attribute, but the file refers to it."""
    kept = [part for part in gc.get_referents(file) if type(part) is str]
    # What has been read ahead comes later in this list, and may be such a string too.
    after = kept[1:2] if kept[:1] == [file.encoding] else kept
    return next((part for part in after if part in ("", "\n", "\r", "\r\n")), None)


def tell(file: Any) -> int:
    """`file.tell()`. If the file refuses, what it has read last is read again."""
    try:
        return int(file.tell())
    except OSError:
        if not file.seekable():
            raise
    ahead = _use_up_read_ahead(file)
    end = file.buffer.tell()
    start = _a_character_before(file, end - _MOST_BYTES * (ahead + 2))
    left = _characters_between(file, start, end) - ahead
    file.seek(start)
    while left and (text := file.read(min(left, _BLOCK))):
        left -= len(text)
    return int(file.tell())


def _use_up_read_ahead(file: io.TextIOWrapper) -> int:
    def stop(*_: Any) -> NoReturn:
        raise _ReadAheadIsUsedUpError

    count = 0
    vars(file.buffer).update(read=stop, read1=stop)
    try:
        while file.read(1):
            count += 1
    except _ReadAheadIsUsedUpError:
        pass
    finally:
        del vars(file.buffer)["read"], vars(file.buffer)["read1"]
    return count


def _a_character_before(file: Any, offset: int) -> int:
    """An offset at which decoding can begin, at most three bytes after the given one."""
    if offset <= 0 or codecs.lookup(file.encoding).name not in _BEGIN_ANYWHERE:
        return 0
    file.buffer.seek(offset)
    first = file.buffer.read(3)
    return offset + len(first) - len(first.lstrip(_CONTINUATION))


def _characters_between(file: Any, start: int, end: int) -> int:
    decoder: Any = codecs.getincrementaldecoder(file.encoding)(file.errors or "strict")
    if not (newline := newline_of(file)):
        decoder = io.IncrementalNewlineDecoder(decoder, translate=newline is None)
    left, count = end - start, 0
    file.buffer.seek(start)
    while left and (data := file.buffer.read(min(left, _BLOCK))):
        left -= len(data)
        count += len(decoder.decode(data))
    return count
