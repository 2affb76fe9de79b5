"""Copies the memory that may have changed since the last checkpoint, so that training can go on.

Page tables tell which host memory has not changed, and a checksum taken on the device tells which
device memory has not. Where the host has no room for the copy, the chunks keep pointing at the live
memory, and training waits while they are stored.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import mmap
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...formats.parallel import in_parallel
from ...formats.pieces import PIECE_BYTES, Bytes, Pieces, split
from ..state.memory import Blob, Live, OnDevice, Part, checksums_of, view_of
from ..system.dirty_pages import PAGE, PageWatch
from ..system.host_memory import room_for_a_copy

_WORTH_WATCHING = 1 << 20
_COPY_THREADS = 4
_scratch = threading.local()

# Given this rank's checksums, returns those of every rank and this one's place among them.
Compare = Callable[[list[bytes]], tuple[list[list[bytes]], int]]


@dataclass(eq=False)
class Chunk:
    """Bytes that will become one piece. It has `data` or a `source` until stored, then a digest."""

    data: Bytes | None = None
    source: Live | OnDevice | None = None  # Memory that training changes when it goes on.
    start: int = 0
    size: int = 0
    checksum: bytes | None = None
    digest: str = ""

    def copy_to(self, target: memoryview) -> None:
        """Copy the source into `target`, and keep that as the data."""
        if isinstance(self.source, OnDevice):
            self.source.read(self.start, target)
        else:
            assert self.source
            address = ctypes.addressof(ctypes.c_char.from_buffer(target))
            ctypes.memmove(address, self.source.address + self.start, self.size)
        self.data, self.source = target, None

    def store(self, pieces: Pieces) -> None:
        """Write it as a piece, and drop the reference to its memory."""
        data = self.data
        if isinstance(self.source, Live):
            data = view_of(self.source.address + self.start, self.size, self.source.owners)
        elif self.source:
            if not hasattr(_scratch, "buffer"):
                _scratch.buffer = memoryview(mmap.mmap(-1, PIECE_BYTES, flags=mmap.MAP_PRIVATE))
            data = _scratch.buffer[: self.size]
            self.source.read(self.start, data)
        assert data is not None
        self.digest = pieces.put(data)
        self.data = self.source = None
        if self.checksum:
            pieces.by_checksum[self.checksum] = self.digest


@dataclass
class Staged:
    """The packs of one checkpoint, cut into chunks."""

    packs: list[list[list[Chunk]]]  # For each part of each pack.
    own: list[Chunk]  # Those that this rank has to store. Other ranks store the rest.
    copied: int  # The bytes of live memory that may have changed.
    is_detached: bool  # Whether training may go on while they are stored.


def all_chunks(packs: list[list[list[Chunk]]]) -> list[Chunk]:
    """The chunks of every part of every pack. One that several parts share is repeated."""
    return [chunk for pack in packs for part in pack for chunk in part]


@dataclass
class _Seen:
    """What the last checkpoint found in a stretch of host memory."""

    chunk: Chunk
    earlier_digest: str
    edges: bytes | None  # The partial pages at both ends; None when the stretch is not watched.
    is_untouched: bool = False  # Whether its whole pages had no write until this checkpoint.


def _pages_in(address: int, size: int) -> tuple[int, int]:
    """Where the whole pages in a stretch begin and end."""
    return -(-address // PAGE) * PAGE, (address + size) // PAGE * PAGE


class Staging:
    """Cuts packs into chunks, and remembers enough to skip the unchanged ones next time."""

    def __init__(self, pieces: Pieces, compare: Compare | None = None) -> None:
        self._pieces = pieces
        self._compare = compare
        self._pages = PageWatch()
        self._buffer: mmap.mmap | None = None
        self._seen: dict[tuple[int, int], _Seen] = {}
        self._from_devices: dict[bytes, Chunk] = {}

    def stage(self, packs: Sequence[list[Part]], copy: bool, together: bool) -> Staged:
        """Find the chunks that have to be stored. With `copy`, copy those in live memory.

        With `together`, every rank is making this call, and one of them stores what several have.
        """
        # All is asked before anything is watched anew, since two packs can hold the same memory.
        seen, is_blind = self._seen, bool(self._seen) and self._pages.is_blind()
        for (address, size), stretch in seen.items():
            is_watched = stretch.edges is not None and not is_blind
            stretch.is_untouched = is_watched and self._pages.untouched(*_pages_in(address, size))
        # A write that was given up has left copies, which last until the buffer is used again.
        copies = {} if copy else self._from_devices
        self._seen, self._from_devices = {}, {}
        on_devices = [part for pack in packs for part in pack if isinstance(part, OnDevice)]
        checksums = checksums_of(on_devices)

        staged = [[self._chunks_of(p, seen, checksums, copies) for p in pack] for pack in packs]
        own = [chunk for chunk in dict.fromkeys(all_chunks(staged)) if not chunk.digest]
        if together and self._compare:
            own = _own_share(own, self._compare)
        live = [chunk for chunk in own if chunk.source]
        size = sum(chunk.size for chunk in live)
        is_detached = not live
        if live and copy:
            is_detached = self._copy(live, size)
        return Staged(staged, own, size, is_detached)

    def _chunks_of(
        self,
        part: Part,
        seen: dict[tuple[int, int], _Seen],
        checksums: dict[int, list[bytes | None]],
        copies: dict[bytes, Chunk],
    ) -> list[Chunk]:
        if isinstance(part, Blob):
            return self._of_a_blob(part)
        if isinstance(part, Live):
            return self._of_the_host(part, seen)
        return self._of_a_device(part, checksums[id(part)], copies)

    def _of_a_blob(self, blob: Blob) -> list[Chunk]:
        if not blob.chunks or not all(map(self._is_stored, blob.chunks)):
            blob.chunks = [Chunk(piece) for piece in split(blob.data)]
        return blob.chunks

    def _of_a_device(
        self, part: OnDevice, checksums: list[bytes | None], copies: dict[bytes, Chunk]
    ) -> list[Chunk]:
        chunks = []
        for start, checksum in zip(range(0, part.size, PIECE_BYTES), checksums):
            chunk = Chunk(None, part, start, min(PIECE_BYTES, part.size - start), checksum)
            if checksum:
                digest = self._pieces.by_checksum.get(checksum)
                if digest and self._pieces.holds(digest):
                    chunk = Chunk(digest=digest)
                elif checksum in copies and copies[checksum].data is not None:
                    chunk = copies[checksum]
                chunk = self._from_devices.setdefault(checksum, chunk)
            chunks.append(chunk)
        return chunks

    def _of_the_host(self, part: Live, earlier: dict[tuple[int, int], _Seen]) -> list[Chunk]:
        chunks = []
        for start in range(0, part.size, PIECE_BYTES):
            address, size = key = part.address + start, min(PIECE_BYTES, part.size - start)
            first, last = _pages_in(address, size)
            watchable = part.watchable and size >= _WORTH_WATCHING
            edges = b""
            if watchable:
                edges = ctypes.string_at(address, first - address)
                edges += ctypes.string_at(last, address + size - last)
            seen = earlier.get(key)
            if not (
                seen
                and watchable
                and seen.is_untouched
                and seen.edges == edges
                and self._is_stored(seen.chunk)
            ):
                # Each write to a watched page costs a fault, so memory that was seen to change is
                # watched again only after it has held still between two checkpoints.
                still = seen is None or seen.chunk.digest == seen.earlier_digest
                watched = watchable and still and self._pages.watch(first, last)
                chunk = Chunk(None, part, start, size)
                seen = _Seen(chunk, seen.chunk.digest if seen else "", edges if watched else None)
            self._seen[key] = seen
            chunks.append(seen.chunk)
        return chunks

    def _is_stored(self, chunk: Chunk) -> bool:
        return bool(chunk.digest) and self._pieces.holds(chunk.digest)

    def _copy(self, chunks: list[Chunk], size: int) -> bool:
        """Copy the chunks into the staging buffer. False if the host has no room for it."""
        buffer = self._reserve(size)
        if buffer is None:
            return False
        moves, offset = [], 0
        for chunk in chunks:
            moves.append((chunk, memoryview(buffer)[offset : offset + chunk.size]))
            offset += chunk.size
        threads = _COPY_THREADS if size > PIECE_BYTES else 1
        in_parallel(lambda move: move[0].copy_to(move[1]), moves, threads)
        return True

    def _reserve(self, size: int) -> mmap.mmap | None:
        """A buffer of `size` bytes. It is reused: touching fresh memory takes longer than the copy."""
        if self._buffer is not None and size <= len(self._buffer) <= 2 * size + PIECE_BYTES:
            return self._buffer
        self._buffer = None
        if size > room_for_a_copy():
            return None
        try:
            # Untouched pages cost nothing, and the slack absorbs state that grows a little.
            self._buffer = mmap.mmap(-1, size + size // 8, flags=mmap.MAP_PRIVATE)
        except (OSError, MemoryError):
            return None
        # DataLoader workers fork each epoch, which would make every page copy-on-write.
        for advice in ("MADV_DONTFORK", "MADV_HUGEPAGE"):
            with contextlib.suppress(AttributeError, OSError):
                self._buffer.madvise(getattr(mmap, advice))
        return self._buffer


def _own_share(chunks: list[Chunk], compare: Compare) -> list[Chunk]:
    """The chunks that this rank has to store. A shared one goes to the rank with the least so far."""
    lists, rank = compare([chunk.checksum for chunk in chunks if chunk.checksum])
    holders = collections.defaultdict(list)
    for holder, checksums in enumerate(lists):
        for checksum in checksums:
            holders[checksum].append(holder)
    load, owners = [0] * len(lists), {}
    for checksum in sorted(holders, key=lambda checksum: (len(holders[checksum]), checksum)):
        owners[checksum] = min(holders[checksum], key=load.__getitem__)
        load[owners[checksum]] += OnDevice.size_behind(checksum)
    for chunk in chunks:
        if chunk.checksum and owners[chunk.checksum] != rank:
            chunk.data = chunk.source = None
    return [chunk for chunk in chunks if chunk.source or chunk.data is not None]


def store_all(chunks: list[Chunk], pieces: Pieces, go_on: Callable[[], None]) -> None:
    """Store chunks in parallel. `go_on` is called before each, and raises to stop."""

    def store(chunk: Chunk) -> None:
        go_on()
        chunk.store(pieces)

    threads = len(chunks)
    if any(isinstance(chunk.source, OnDevice) for chunk in chunks):  # Each thread needs a buffer.
        threads = int(max(1, min(threads, room_for_a_copy() / PIECE_BYTES)))
    try:
        in_parallel(store, chunks, threads)
    finally:
        vars(_scratch).clear()
        for chunk in chunks:
            chunk.source = None  # It would keep memory that the job has freed.
