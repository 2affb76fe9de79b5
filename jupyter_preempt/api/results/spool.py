"""A list of plain values that is kept in a temporary file once it is large."""

from __future__ import annotations

import itertools
import marshal
import tempfile
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")
_BATCH = 2000
_IN_MEMORY = 4 << 20


class Spool(Generic[T]):
    """Holds what JSON can hold, and tuples. Fill it, then read it any number of times, in turn."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        self._sizes: list[int] = []

    def extend(self, items: Iterable[T]) -> None:
        """Append these items."""
        remaining = iter(items)
        while batch := list(itertools.islice(remaining, _BATCH)):
            self._sizes.append(self._file.write(marshal.dumps(batch)))

    def batches(self) -> Iterator[list[T]]:
        """The items from the first on, a few thousand at a time."""
        self._file.seek(0)
        for size in self._sizes:
            yield marshal.loads(self._file.read(size))

    def __iter__(self) -> Iterator[T]:
        return itertools.chain.from_iterable(self.batches())

    def close(self) -> None:
        """Delete the file."""
        self._file.close()
