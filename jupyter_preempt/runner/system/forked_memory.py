"""What Linux tells of the memory that a forked process has from its parent."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import struct
from collections.abc import Callable

_OWN_OR_SWAPPED = bytes(int(bool(byte & 0x41)) for byte in range(256))  # Bits 56 and 62.
_ENTRY = struct.calcsize("Q")


def shared_test() -> Callable[[int], bool]:
    """A function that says whether writes to an address are seen by other processes."""
    ranges = []
    with contextlib.suppress(OSError), open("/proc/self/maps") as maps:
        for line in maps:
            addresses, access = line.split()[:2]
            if access.endswith("s"):
                ranges.append([int(address, 16) for address in addresses.split("-")])
    return lambda address: any(start <= address < end for start, end in ranges)


def is_still_inherited(address: int, size: int) -> bool:
    """Whether this process has surely not written to these whole pages since it was forked."""
    probe = bytearray(b"written") * mmap.PAGESIZE  # A sandbox may report nothing but zeros.
    try:
        return _has_own_pages(_address_of(probe), len(probe)) and not _has_own_pages(address, size)
    except OSError:
        return False


def _address_of(data: bytearray) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(data))


def _has_own_pages(address: int, size: int) -> bool:
    with open("/proc/self/pagemap", "rb") as pagemap:
        pagemap.seek(address // mmap.PAGESIZE * _ENTRY)
        entries = pagemap.read(size // mmap.PAGESIZE * _ENTRY)
    return 1 in entries[_ENTRY - 1 :: _ENTRY].translate(_OWN_OR_SWAPPED)
