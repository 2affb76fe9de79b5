"""The memory of the arrays and tensors that an `Anchor` has recorded: where it is, and its digest."""

from __future__ import annotations

import bisect
import hashlib
from collections.abc import Iterable
from typing import Any

from .memory import Span
from .registry import GLANCES, HOST_MEMORY, lookup


def span_of(value: Any) -> Span | None:
    """The memory on the host that a value holds, if a checkpoint can be read into it."""
    find = lookup(HOST_MEMORY, type(value))
    return find(value) if find else None


def glance_at(value: Any) -> tuple[Any, int] | None:
    """The layout of a small array or tensor, and a digest of its content. None for anything else.

    This takes a fraction of the time that pickling it does.
    """
    glance = GLANCES.get(type(value))
    if not (seen := glance(value) if glance else None):
        return None
    return seen[0], int.from_bytes(hashlib.blake2b(seen[1], digest_size=16).digest(), "big")


class Homes:
    """Finds the recorded object whose memory a saved region lies in.

    A resume reads the region into that object's memory. Whatever shares it then goes on doing so,
    such as a tensor and its array.
    """

    def __init__(self, named: Iterable[tuple[Any, Any]]) -> None:
        """`named` has each object after its path."""
        spans = ((span, path, value) for path, value in named if (span := span_of(value)))
        entries = [(span.address, span.size, path, value) for span, path, value in spans]
        self._widest: list[tuple[int, int, Any, Any]] = []  # None of these is inside another.
        for entry in sorted(entries, key=lambda entry: (entry[0], -entry[1])):
            if not self._widest or sum(entry[:2]) > sum(self._widest[-1][:2]):
                self._widest.append(entry)
        self._starts = [entry[0] for entry in self._widest]

    def of(self, address: int, size: int) -> tuple[Any, int, int] | None:
        """The path of an object that has had this memory all along, its size, and the offset in it."""
        if not (number := bisect.bisect_right(self._starts, address)):
            return None
        start, length, path, value = self._widest[number - 1]
        span = span_of(value) if address + size <= start + length else None
        is_there = span is not None and (span.address, span.size) == (start, length)
        return (path, length, address - start) if is_there else None
