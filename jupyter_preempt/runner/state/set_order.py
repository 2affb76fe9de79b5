"""Saves and restores the order of a set, which pickle does not keep.

The order in which a set iterates and pops, now and after later changes, follows from its hash
table: the size, the slot of each member, the slots that removed members have left behind, and the
slot at which `pop` goes on. Python shows none of these, so they are read and written in CPython's
own structure, and only where a probe has shown that it is laid out as expected.
"""

from __future__ import annotations

import array
import collections
import ctypes
import functools
import itertools
import numbers
import struct
import sys
from collections.abc import Iterable
from typing import Any, Optional

from .attributes import leaves_of

SETS = (set, frozenset)
# A byte for each slot that says whether it has been used, the hashes in those slots, where `pop`
# goes on, and the members in order if their hashes do not tell them apart. With no table: only those.
Layout = tuple[bytes, bytes, int, Optional[list[Any]]]

_FIELDS = struct.Struct("nnnPnn")  # PySetObject's fill, used, mask, table, hash and finger.
_START = object.__basicsize__
_SLOT = 16  # A member's address, and its hash.
_SMALL = 8  # A table of so many slots is inside the set itself.
_REMOVED = -1  # The hash in a slot whose member has been removed.


def _fields(members: Any) -> tuple[int, ...]:
    return _FIELDS.unpack(ctypes.string_at(id(members) + _START, _FIELDS.size))


def _slots(members: Any) -> tuple[memoryview, memoryview]:
    """The address and the hash in each slot."""
    _, _, mask, table, _, _ = _fields(members)
    words = memoryview(ctypes.string_at(table, (mask + 1) * _SLOT)).cast("q")
    return words[::2], words[1::2]


def _in_order(members: Any) -> list[Any]:
    base: Any = set if issubclass(type(members), set) else frozenset
    return list(base.__iter__(members))


@functools.cache
def _removed_marker() -> int | None:
    """The address that CPython leaves in place of a removed member. None on an unknown layout."""
    if sys.implementation.name != "cpython" or struct.calcsize("P") != 8:
        return None
    if set.__basicsize__ != _START + _FIELDS.size + _SMALL * _SLOT + 8:
        return None
    probe = {2, 5}
    probe.pop()
    if _fields(probe) != (2, 1, _SMALL - 1, id(probe) + _START + _FIELDS.size, -1, 3):
        return None
    addresses, hashes = _slots(probe)
    return addresses[2] if (hashes[2], hashes[5], addresses[5]) == (_REMOVED, 5, id(5)) else None


def is_available() -> bool:
    """Whether this Python's sets can be read and laid out."""
    return _removed_marker() is not None


def is_portable(member: Any) -> bool:
    """Whether a value has the same hash in every process."""
    if type(member) in (tuple, frozenset):
        return all(map(is_portable, leaves_of(member, (tuple, frozenset))))
    return issubclass(type(member), numbers.Number)


def goes_by_address(members: Any) -> bool:
    """Whether a set's first member shows that no other process can give it this order."""
    base: Any = set if issubclass(type(members), set) else frozenset
    first: Any = type(next(base.__iter__(members), 0))
    return base.__len__(members) > 1 and first.__hash__ is object.__hash__


def layout_of(members: Any) -> Layout | None:
    """What `lay_out` needs to give an equal set this one's order. None if it has never had a member."""
    if _removed_marker() is None:
        return b"", b"", 0, _in_order(members)
    fill, used, mask, _, _, finger = _fields(members)
    if not (fill or finger) and mask < _SMALL:
        return None
    addresses, hashes = _slots(members)
    kept = array.array("q", itertools.compress(hashes, addresses))
    are_distinct = len(set(kept)) - (fill > used) == used
    order = None if are_distinct else _in_order(members)
    return bytes(map(bool, addresses)), kept.tobytes(), finger, order


def lay_out(members: Any, layout: Layout) -> bool:
    """Give a set the saved table. False if that cannot be done, as when its members' hashes differ."""
    is_used, saved, finger, order = layout
    if not issubclass(type(members), SETS):  # A subclass's pickle can give anything.
        return True
    marker, present = _removed_marker(), _in_order(members)
    if marker is None or not is_used:
        return len(present) < 2
    hashes = array.array("q", saved)
    addresses = _addresses_for(hashes, members, order, marker)
    size = len(is_used)
    if addresses is None or size < _SMALL or size & (size - 1) or len(hashes) >= size:
        return len(present) < 2
    table = array.array("q", bytes(size * _SLOT))
    for slot, address, number in zip(itertools.compress(range(size), is_used), addresses, hashes):
        table[2 * slot], table[2 * slot + 1] = address, number
    before = _swap_table(members, table.tobytes(), len(hashes), finger)
    base: Any = set if issubclass(type(members), set) else frozenset
    if all(base.__contains__(members, member) for member in present):
        return True
    _swap_table(members, *before)  # This Python looks for a member in other slots.
    return False


def _addresses_for(
    hashes: Iterable[int], members: Any, order: list[Any] | None, marker: int
) -> list[int] | None:
    """The address that goes with each saved hash. None unless that takes each member just once."""
    present = _in_order(members)
    if order is not None:
        rank = {member: number for number, member in enumerate(order)}
        present.sort(key=lambda member: rank.get(member, 0))
    hash_at = dict(zip(*_slots(members)))
    waiting: dict[int, list[int]] = collections.defaultdict(list)
    for address in map(id, reversed(present)):
        waiting[hash_at[address]].append(address)
    try:
        found = [marker if number == _REMOVED else waiting[number].pop() for number in hashes]
    except IndexError:
        return None
    return None if any(waiting.values()) else found


def _swap_table(members: Any, table: bytes, fill: int, finger: int) -> tuple[bytes, int, int]:
    """Put in a table that has the same members, and takes over the references to them.

    Returns the arguments that would undo it.
    """
    allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)
    free = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)
    old_fill, used, mask, old, cached_hash, old_finger = _fields(members)
    before = ctypes.string_at(old, (mask + 1) * _SLOT), old_fill, old_finger
    size, inside = len(table) // _SLOT, id(members) + _START + _FIELDS.size
    new = inside if size == _SMALL else allocate(("PyMem_Malloc", ctypes.pythonapi))(len(table))
    if not new:
        raise MemoryError
    fields = _FIELDS.pack(fill, used, size - 1, new, cached_hash, finger)
    if new == inside:
        fields += table
    else:
        ctypes.memmove(new, table, len(table))
    # One assignment, under the interpreter's lock, so that no thread or collection sees half of it.
    (ctypes.c_char * len(fields)).from_address(id(members) + _START).raw = fields
    if old != inside:
        free(("PyMem_Free", ctypes.pythonapi))(old)
    return before
