"""Tells which numbers may be the `id()` of an object, as the keys of a table often are.

A pack holds such a number as "the id of that object", if it holds the object too.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

# Python's small objects are all above the lowest. A number below it could be one by chance.
_LOWEST, _HIGHEST = 1 << 32, 1 << 48
_PICKLED = re.compile(rb"\x8a[\x05-\x07]")  # How pickle begins a number of that size.
NOT_CARRIED = (
    "The job keeps the `id()` of objects in a way that cannot be saved: in a long chain, or among "
    "the arguments that they are made from. After an eviction those numbers match nothing. Use the "
    "objects themselves as keys, or numbers of your own."
)


def may_be_one(number: int) -> bool:
    """Whether an object could have this number as its id."""
    return _LOWEST < number < _HIGHEST and not number & 7


def among(flat: Iterable[Any], pickled: bytes) -> set[int]:
    """The numbers that may be ids, in a sequence of atoms or of tuples of atoms."""
    if isinstance(flat, (str, bytes)) or not _PICKLED.search(pickled):
        return set()
    kinds = set(map(type, flat))
    if tuple in kinds:
        flat = (atom for item in flat for atom in item)
    elif int not in kinds:
        return set()
    return {atom for atom in flat if type(atom) is int and may_be_one(atom)}
