"""The memory of a column of small arrays, which is stored as one run of bytes.

An array that shares memory with anything else in its pack is taken out of its batch and becomes a
`Span`, so that it shares that memory again.
"""

from __future__ import annotations

import io
import itertools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .memory import Region, Span

# A batch as it is loaded: the bytes of the arrays that are on their own, and the others by index.
Loaded = tuple[memoryview, dict[int, tuple[Region, int]]]


@dataclass(eq=False)
class ArrayBatch:
    """Stretches of the host's memory that have one size. Only a process with NumPy has batches."""

    owners: list[Any]
    addresses: Any  # An array of int64.
    size: int
    read: Callable[[Any], bytes]  # Gives an owner's bytes.
    span_of: Callable[[Any], Span]

    def data(self, without: Sequence[int]) -> bytes:
        """The bytes of all but those with these indexes."""
        owners = self.owners
        if left_out := set(without):
            owners = [owner for index, owner in enumerate(owners) if index not in left_out]
        data = io.BytesIO()
        data.writelines(map(self.read, owners))
        if data.tell() != len(owners) * self.size:
            raise RuntimeError("an array has changed its size meanwhile")
        return data.getvalue()


def sharing(batches: Sequence[ArrayBatch], spans: Sequence[Span]) -> list[list[int]]:
    """For each batch, the indexes of the arrays that overlap another array or one of the spans."""
    if not batches:
        return []
    numpy = sys.modules["numpy"]
    on_host = [(span.address, span.address + span.size) for span in spans if not span.device]
    others = numpy.array(on_host, "int64").reshape(-1, 2)
    starts = numpy.concatenate([*(batch.addresses for batch in batches), others[:, 0]])
    ends = numpy.concatenate([*(batch.addresses + batch.size for batch in batches), others[:, 1]])
    order = starts.argsort()
    follows = starts[order][1:] < numpy.maximum.accumulate(ends[order])[:-1]
    overlaps = numpy.zeros(len(order), bool)
    overlaps[order[1:][follows]] = overlaps[order[:-1][follows]] = True
    bounds = [0, *itertools.accumulate(len(batch.owners) for batch in batches)]
    return [overlaps[start:end].nonzero()[0].tolist() for start, end in zip(bounds, bounds[1:])]


def each_of(
    batch: Loaded,
    count: int,
    size: int,
    alone: Callable[[memoryview], Any],
    shared: Callable[[tuple[Region, int]], Any],
) -> list[Any]:
    """Make a loaded batch's arrays: from their bytes, or in the memory that they share."""
    data, regions = batch
    own = (data[start : start + size] for start in itertools.count(0, size))
    return [shared(regions[n]) if n in regions else alone(next(own)) for n in range(count)]
