"""Reads a log of any size in pages, from its end, as a terminal would show it."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Generator, Iterator
from typing import IO

from ..api.status.status_text import plain_text
from ..formats import display_marks
from ..formats.run_layout import RunLayout
from .messages import LogLine, LogPosition, LogUpdate

PAGE = 400
_BLOCK = 1 << 18
_LONGEST = 2000
_SEARCH_SECONDS = 0.5
_CLEAR = display_marks.CLEAR.encode()
_COLOUR = re.compile(r"(\x1b\[[0-9;]{0,40}m)")
_COLOUR_BYTES = re.compile(_COLOUR.pattern.encode())


def shown(raw: bytes) -> str:
    """Turn a raw line into what a terminal would show.

    Of a progress bar, that is its last state.
    """
    raw = raw.rstrip(b"\r").rpartition(b"\r")[2]
    text = raw[: 4 * _LONGEST].decode(errors="replace")
    if "\b" in text:  # Keras rubs its bar out.
        text = text.rstrip("\b").rpartition("\b")[2]
    if not text.isprintable():
        parts = _COLOUR.split(text)
        parts[::2] = map(plain_text, parts[::2])
        text = "".join(parts)
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}…"


def _blocks(file: IO[bytes], end: int, floor: int) -> Iterator[tuple[int, bytes]]:
    """Read backwards in blocks, each of which begins with a line unless that is longer than a block."""
    while end > floor:
        start = file.seek(max(floor, end - _BLOCK))
        data = file.read(end - start)
        cut = data.find(b"\n", 0, -1) + 1 if start > floor else 0
        yield start + cut, data[cut:]
        end = start + cut


def _lines(start: int, data: bytes) -> Iterator[tuple[int, bytes]]:
    """The lines of a block with their offsets, last first."""
    end = len(data) - 1 if data.endswith(b"\n") else len(data)
    while end >= 0:
        begin = data.rfind(b"\n", 0, end) + 1
        yield start + begin, data[begin:end]
        end = begin - 1


def _has(data: bytes, wanted: str) -> bool:
    data = _COLOUR_BYTES.sub(b"", data) if b"\x1b" in data else data
    if wanted.isascii():
        return wanted.encode() in data.lower()
    return wanted in data.decode(errors="replace").lower()


def _matching(start: int, data: bytes, wanted: str) -> Iterator[tuple[int, bytes]]:
    """The lines of a block that contain `wanted`, last first."""
    if not wanted:
        yield from _lines(start, data)
    elif _has(data, wanted):
        yield from ((at, raw) for at, raw in _lines(start, data) if _has(raw, wanted))


def _blocks_between(
    layout: RunLayout, floor: LogPosition, before: LogPosition | None
) -> Generator[tuple[int, int, bytes], None, None]:
    """Read the attempts' logs backwards. Yields an attempt's number, an offset and a block."""
    for number in reversed(layout.attempt_numbers()):
        if number < floor[0] or (before and number > before[0]):
            continue
        with contextlib.suppress(FileNotFoundError), open(layout.log(number), "rb") as file:
            end = file.seek(0, os.SEEK_END)
            if before and number == before[0]:
                end = min(end, before[1])
            for start, data in _blocks(file, end, floor[1] if number == floor[0] else 0):
                yield number, start, data


def page(
    layout: RunLayout,
    before: LogPosition | None = None,
    find: str = "",
    count: int = PAGE,
    floor: LogPosition = (0, 0),
    heeds_clears: bool = False,
) -> tuple[list[LogLine], LogPosition | None]:
    """Read the last `count` lines from `floor` up to `before` that contain `find`.

    Also returns where to go on for earlier lines, if there may be any. With `heeds_clears`, it stops
    at the last `clear_output` that something has followed.
    """
    found: list[LogLine] = []
    wanted = find.lower()
    deadline = time.monotonic() + _SEARCH_SECONDS
    with contextlib.closing(_blocks_between(layout, floor, before)) as blocks:
        for number, start, data in blocks:
            for at, raw in _matching(start, data, wanted):
                if len(found) == count:
                    return found[::-1], found[-1][:2]
                _, clear, since = raw.rpartition(_CLEAR) if heeds_clears else (b"", b"", raw)
                if since or not clear:
                    found.append((number, at, shown(since)))
                if clear and found:
                    return found[::-1], (number, at)
            # Before the start of an endless progress bar, there is only more of it.
            endless = not wanted and len(data) >= _BLOCK and b"\n" not in data[:-1]
            if start and (endless or time.monotonic() > deadline):
                return found[::-1], (number, start)
    return found[::-1], None


class Tail:
    """Follows the end of a job's log."""

    def __init__(self, layout: RunLayout, count: int, heeds_clears: bool = False) -> None:
        self._heeds_clears = heeds_clears
        self._layout = layout
        self._count = count
        self._seen: object = None
        self._last: LogPosition | None = None

    def news(self) -> LogUpdate | None:
        """The new lines, or None.

        They begin with the last one sent, which may have been unfinished.
        """
        numbers = self._layout.attempt_numbers()
        sizes = [(n, _size(self._layout, n)) for n in numbers[-2:]]
        if sizes == self._seen:
            return None
        floor = self._last or (0, 0)
        lines, earlier = page(self._layout, None, "", self._count, floor, self._heeds_clears)
        whole = self._last is None or earlier is not None  # A flood is skipped, not queued.
        self._seen = sizes
        if lines:
            self._last = lines[-1][:2]
        return {"whole": whole, "lines": lines, "earlier": earlier}


def _size(layout: RunLayout, number: int) -> int:
    # Opening is what makes NFS look again.
    with contextlib.suppress(FileNotFoundError), open(layout.log(number), "rb", 0) as file:
        return file.seek(0, os.SEEK_END)
    return 0
