"""Raw memory in a pack. Arrays that overlap are stored as one region, and overlap again later."""

from __future__ import annotations

import abc
import ctypes
import functools
import mmap
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Union

from ...formats.parallel import in_parallel
from ...formats.pieces import PIECE_BYTES, Pieces, split
from .registry import resolve

OWN_PART = 64 << 10  # Anything smaller shares one part with the other small things.
_MAP_FIXED = 0x10
_ALIGNMENT = 64  # Vector code can round differently at another alignment, so it is kept.


@dataclass
class Live:
    """A stretch of the host's memory that the job may still change."""

    address: int
    size: int
    watchable: bool
    owners: Any


class OnDevice(abc.ABC):
    """Memory of an accelerator that the job may still change. It is read a piece at a time."""

    address: int
    size: int
    owner: Any

    @abc.abstractmethod
    def read(self, start: int, target: memoryview) -> None:
        """Fill `target` with the bytes from `start` on. Any thread may call this."""

    @classmethod
    @abc.abstractmethod
    def sums(cls, parts: Sequence[Any]) -> list[list[bytes]] | None:
        """A checksum for each piece of each part. None if they cannot be computed."""

    @staticmethod
    def size_behind(checksum: bytes) -> int:
        """The size of the piece that a checksum from `checksums_of` stands for."""
        return int.from_bytes(checksum[:4], "big")


def checksums_of(parts: Sequence[OnDevice]) -> dict[int, list[bytes | None]]:
    """The checksums of each part's pieces, by the part's id. Equal ones mean equal content."""
    found: dict[int, list[bytes | None]] = {}
    for kind in dict.fromkeys(type(part) for part in parts):
        alike = [part for part in parts if type(part) is kind]
        sums = kind.sums(alike)
        for number, part in enumerate(alike):
            sizes = [min(PIECE_BYTES, part.size - at) for at in range(0, part.size, PIECE_BYTES)]
            found[id(part)] = [
                size.to_bytes(4, "big") + sums[number][piece] if sums else None
                for piece, size in enumerate(sizes)
            ]
    return found


@dataclass
class Blob:
    """Bytes that will not change. `chunks` remembers how they were stored."""

    data: bytes
    chunks: list[Any] = field(default_factory=list)


Part = Union[Live, Blob, OnDevice]


@dataclass
class Span:
    """The memory of one array. `allocator` names a stored function that can provide it again."""

    address: int
    size: int
    owner: Any
    allocator: str = ""
    watchable: bool = True
    device: OnDevice | None = None  # Set when the address is not the host's.

    @classmethod
    def of(cls, memory: OnDevice, allocator: str = "") -> Span:
        """The span of some memory on a device."""
        return cls(memory.address, memory.size, memory.owner, allocator, device=memory)


def view_of(address: int, size: int, owner: Any) -> memoryview:
    """A view of host memory that keeps `owner` alive."""
    array: Any = (ctypes.c_char * size).from_address(address)
    array.owner = owner
    return memoryview(array).cast("B")


def data_of(part: Part) -> memoryview:
    """A part's bytes. Those on a device are copied to the host."""
    if isinstance(part, Blob):
        return memoryview(part.data)
    if isinstance(part, OnDevice):
        part.read(0, copy := memoryview(bytearray(part.size)))
        return copy
    return view_of(part.address, part.size, part.owners)


def size_of(parts: Sequence[Part]) -> int:
    """The bytes in these parts."""
    return sum(len(part.data) if isinstance(part, Blob) else part.size for part in parts)


def pieces_of(part: Part) -> Iterator[memoryview]:
    """Yield a part's bytes, a piece at a time."""
    if not isinstance(part, OnDevice):
        yield from split(data_of(part))
        return
    for start in range(0, part.size, PIECE_BYTES):
        part.read(start, copy := memoryview(bytearray(min(PIECE_BYTES, part.size - start))))
        yield copy


def merge(spans: Sequence[Span]) -> list[tuple[Live | OnDevice, str, list[int]]]:
    """Join overlapping spans into regions. Gives each with its allocator and its spans' indexes."""
    on_host: list[tuple[Live, list[int]]] = []
    regions: list[tuple[Live | OnDevice, list[int]]] = []
    for index in sorted(range(len(spans)), key=lambda i: spans[i].address):
        span = spans[index]
        if span.device:
            regions.append((span.device, [index]))
            continue
        if not on_host or span.address >= on_host[-1][0].address + on_host[-1][0].size:
            on_host.append((Live(span.address, 0, True, []), []))
        region, members = on_host[-1]
        region.size = max(region.size, span.address + span.size - region.address)
        region.watchable &= span.watchable
        region.owners.append(span.owner)
        members.append(index)
    return [
        (
            region,
            max(spans[i].allocator if spans[i].size == region.size else "" for i in members),
            members,
        )
        for region, members in sorted([*regions, *on_host], key=lambda entry: min(entry[1]))
    ]


def alignment_of(region: Live | OnDevice) -> int:
    """How far a region begins after an aligned address."""
    return region.address % _ALIGNMENT


@dataclass
class Region:
    """Saved memory. It is read into the host's only if `view` or `owner` is asked for."""

    size: int
    alignment: int
    allocator: str
    users: int
    pieces: Pieces
    digests: Sequence[str] = ()
    small: memoryview | None = None  # With neither this nor digests, its content is not wanted.
    home: tuple[int, Any] | None = None  # The address and owner of live memory that it goes into.

    @functools.cached_property
    def _in_memory(self) -> tuple[memoryview, Any]:
        if self.home:
            return self._at_home(*self.home)
        view, owner = self._allocate()
        if self.small is not None:
            view[:] = self.small
        in_parallel(
            lambda n: self.pieces.read_into([self.digests[n]], view[n * PIECE_BYTES :]),
            range(len(self.digests)),
        )
        return view, owner

    def _at_home(self, address: int, owner: Any) -> tuple[memoryview, Any]:
        view = view_of(address, self.size, owner)
        saved = [bytes(self.small)] if self.small is not None else []
        for number, data in enumerate(saved or (self.pieces.read([one]) for one in self.digests)):
            target = view[number * PIECE_BYTES :][: len(data)]
            if target.tobytes() != data:  # Memory that has not changed may be read-only.
                target[:] = data
        return view, owner

    def _allocate(self) -> tuple[memoryview, Any]:
        size = self.size
        if self.allocator:
            address, owner = resolve(self.allocator)(size)
            return view_of(address, size, owner), owner
        room = size + _ALIGNMENT
        is_large = size >= 1 << 20
        buffer = mmap.mmap(-1, room, flags=mmap.MAP_PRIVATE) if is_large else bytearray(room)
        start = (self.alignment - ctypes.addressof(ctypes.c_char.from_buffer(buffer))) % _ALIGNMENT
        return memoryview(buffer)[start : start + size], None

    @property
    def view(self) -> memoryview:
        """The content, in the host's memory."""
        return self._in_memory[0]

    @property
    def owner(self) -> Any:
        """What the allocator returned, if there was one."""
        return self._in_memory[1]

    @property
    def is_hollow(self) -> bool:
        """Whether its content was left out: see `selection`."""
        return self.small is None and not self.digests

    def mapped(self) -> memoryview:
        """The content, mapped from the pieces' files, so that the system can reclaim the memory."""
        if not self.digests or self.size < 1 << 20:
            return self.view
        whole = mmap.mmap(-1, self.size, flags=mmap.MAP_PRIVATE)
        address = ctypes.addressof(ctypes.c_char.from_buffer(whole))
        for start, digest in zip(range(0, self.size, PIECE_BYTES), self.digests):
            with open(self.pieces.locate(digest), "rb") as file:
                _map_at(address + start, min(PIECE_BYTES, self.size - start), file.fileno())
        return memoryview(whole)


def _map_at(address: int, size: int, descriptor: int) -> None:
    """Map a file at a given address, which Python's `mmap` cannot do."""
    call = ctypes.CDLL(None, use_errno=True).mmap
    call.restype = ctypes.c_void_p
    call.argtypes = (
        ctypes.c_void_p,
        ctypes.c_size_t,
        ctypes.c_int,
        ctypes.c_int,
        ctypes.c_int,
        ctypes.c_long,
    )
    access = mmap.PROT_READ | mmap.PROT_WRITE
    if call(address, size, access, mmap.MAP_PRIVATE | _MAP_FIXED, descriptor, 0) != address:
        raise OSError(ctypes.get_errno(), "A checkpoint's piece cannot be mapped")


class Places:
    """Names the memory that every attempt has before it restores, such as a model's weights.

    A checkpoint is restored into that memory, so the device never holds two copies.
    """

    def __init__(self, named: Iterable[tuple[Any, Any]] = ()) -> None:
        self._names: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        for name, owner in named:
            self._names.setdefault(owner, name)
        self._unclaimed = weakref.WeakValueDictionary({n: o for o, n in self._names.items()})

    @classmethod
    def in_order(cls, owners: Mapping[str, Sequence[Any]]) -> Places:
        """Name memory by its variable and its number in that. Read-only memory has no hash or name."""
        numbered = (((name, n), one) for name, own in owners.items() for n, one in enumerate(own))
        return cls((place, owner) for place, owner in numbered if isinstance(owner, Hashable))

    def __len__(self) -> int:
        return len(self._names)

    def name_of(self, owner: Any) -> Any:
        """The name of this owner's memory, or None."""
        return self._names.get(owner)

    def claim(self, name: Any) -> Any:
        """The owner of the memory of that name, for the first caller only. Otherwise None."""
        return self._unclaimed.pop(name, None)
