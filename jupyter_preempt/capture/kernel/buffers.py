"""Remembers the large buffers of a snapshot, without keeping the user's memory alive.

The smaller ones are copied. Of the others there is only a weak reference and a stamp, which tells at
the submit whether the buffer still has the same numbers.
"""

from __future__ import annotations

import collections
import hashlib
import sys
import weakref
from collections.abc import Sequence
from typing import Any

from ...runner.devices.parts import is_a
from ...runner.state import memory
from ...runner.state.memory import Blob, Live, OnDevice

_MOST_COPIED = 256 << 20  # Bytes, for all snapshots together.
_SAMPLE = 256  # Bytes.


class Copies:
    """Copied bytes by their digest. The oldest are dropped when there are too many."""

    def __init__(self) -> None:
        self._by_digest: collections.OrderedDict[bytes, Blob] = collections.OrderedDict()
        self._size = 0

    def add(self, part: Live | OnDevice) -> bytes:
        """Copy a part, unless its bytes are here already. Returns their digest."""
        data = memory.data_of(part)
        digest = hashlib.sha256(data).digest()
        if digest not in self._by_digest:
            self._by_digest[digest] = Blob(bytes(data))
            self._size += part.size
        self._by_digest.move_to_end(digest)
        while self._size > _MOST_COPIED:
            self._size -= len(self._by_digest.popitem(last=False)[1].data)
        return digest

    def get(self, digest: bytes) -> Blob | None:
        """The copy, if it has not been dropped."""
        return self._by_digest.get(digest)


class Buffer:
    """One large part of a snapshot's pack."""

    def __init__(self, part: Live | OnDevice, tensors: Sequence[Any], copies: Copies) -> None:
        """`tensors` are those that view it."""
        self.size = part.size
        self.digest = b""
        self._copies = copies
        storage = _storage_of(part)
        self._storage = None if storage is None else weakref.ref(storage)
        self._versions = [(weakref.ref(t), t._version) for t in tensors if not t.is_inference()]
        self._sample = _sample_of(part)

    @property
    def is_of_torch(self) -> bool:
        """Whether it is a tensor's memory, so that a worker can see who reads it."""
        return self._storage is not None

    def copy(self) -> Blob | None:
        """Its bytes at the time of the snapshot, if those were copied and are still kept."""
        return self._copies.get(self.digest)

    def live(self) -> Live | OnDevice | None:
        """The same memory as it is now. None if it has been freed."""
        from ...runner.adapters.torch.device_memory import DeviceStorage

        storage = self._storage() if self._storage else None
        if storage is None or storage.nbytes() != self.size:
            return None
        if storage.device.type != "cpu":
            return DeviceStorage(storage)
        return Live(storage.data_ptr(), self.size, True, [storage])

    def is_unchanged(self) -> bool:
        """Whether the live memory has the snapshot's numbers.

        A write through `.data` leaves the versions alone, so some of the bytes are compared too.
        """
        live = self.live()
        versions = ((ref(), version) for ref, version in self._versions)
        is_written = any(t is not None and t._version != version for t, version in versions)
        return live is not None and not is_written and _sample_of(live) == self._sample


def _storage_of(part: Live | OnDevice) -> Any:
    owners = [part.owner] if isinstance(part, OnDevice) else part.owners
    storages = (owner for owner in owners if is_a(owner, sys.modules["torch"].UntypedStorage))
    return next((storage for storage in storages if storage.nbytes() == part.size), None)


def _sample_of(part: Live | OnDevice) -> bytes:
    """A digest of some bytes from its start, its middle and its end."""
    digest = hashlib.sha256()
    for start in (0, part.size // 2, part.size - _SAMPLE):
        if isinstance(part, OnDevice):
            part.read(start, sample := memoryview(bytearray(_SAMPLE)))
        else:
            sample = memory.view_of(part.address + start, _SAMPLE, part.owners)
        digest.update(sample)
    return digest.digest()
