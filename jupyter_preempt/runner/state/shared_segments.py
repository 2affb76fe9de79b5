"""Warns of a `SharedMemory`, whose own pickle holds only its name."""

from __future__ import annotations

from multiprocessing.shared_memory import SharedMemory

from .packing import Packer
from .registry import reduces


@reduces(SharedMemory)
def _segment(packer: Packer, segment: SharedMemory) -> None:
    if segment.buf is not None:
        packer.note(
            "warning",
            "A `SharedMemory` is saved by its name, without its content. After an eviction it may "
            "be gone or hold other values, and arrays no longer look into it. Use a "
            "`multiprocessing.RawArray`, which is saved.",
        )
