"""Sorts variables into groups that share memory. A group is packed, sent and pulled whole."""

from __future__ import annotations

import collections
import enum
import itertools
import logging
import os
import re
from collections.abc import Mapping
from types import BuiltinFunctionType, CellType, FunctionType, ModuleType
from typing import Any

from . import array_batches, memory
from .attributes import by_type
from .packing import ATOMS, Packer

_UNCHANGING = (
    *(tuple, frozenset, range, slice, type, enum.Enum, re.Pattern, os.PathLike),
    *(FunctionType, BuiltinFunctionType, ModuleType, logging.Logger),
)
# These have no state of their own, or are pickled as a reference to something that a library keeps.
_UNCHANGING_NAMES = re.compile(r"(dtype|device|layout|ufunc|memory_format|.*DType|.*GenericAlias)")


def can_change(value: Any) -> bool:
    """Whether a value is mutable, so that it matters if two variables share it."""
    kind = type(value)
    if kind is CellType:
        try:
            return not isinstance(value.cell_contents, type)
        except ValueError:
            return True
    return _is_mutable(kind)


@by_type
def _is_mutable(kind: type) -> bool:
    if kind in ATOMS or issubclass(kind, _UNCHANGING) or _UNCHANGING_NAMES.fullmatch(kind.__name__):
        return False
    return not (kind.__module__ == "numpy" and "ndarray" not in str(kind.__mro__))


def _mutable_in(packer: Packer) -> set[Any]:
    found = set(map(id, packer.objects_of(lambda kind: kind is not CellType and _is_mutable(kind))))
    found.update(map(id, filter(can_change, packer.objects_of(lambda kind: kind is CellType))))
    return found - {id(value) for value in packer.found.get("by reference", ())}


def memory_of(packers: Mapping[str, Packer]) -> dict[str, set[Any]]:
    """For each variable, a token for every object and buffer of it that could be changed."""
    tokens = {name: _mutable_in(packer) for name, packer in packers.items()}
    if numbers := set().union(*(packer.addresses for packer in packers.values())):
        # A table by `id()` goes with the objects that have those ids.
        ids = {name: numbers & packer.objects().keys() for name, packer in packers.items()}
        known = set().union(*ids.values())
        for name, packer in packers.items():
            tokens[name] |= ids[name] | (packer.addresses & known)
    spans = [(name, span) for name, packer in packers.items() for span in packer.spans]
    batches = [(name, batch) for name, packer in packers.items() for batch in packer.batches]
    shared = array_batches.sharing([batch for _, batch in batches], [span for _, span in spans])
    for (name, batch), indexes in zip(batches, shared):
        spans += [(name, batch.span_of(batch.owners[index])) for index in indexes]
    for region, _, members in memory.merge([span for _, span in spans]):
        for index in members:
            tokens[spans[index][0]].add(("memory", region.address))
    return tokens


def groups_of(tokens: Mapping[str, set[Any]]) -> list[list[str]]:
    """Group the variables that share a token of `memory_of`, directly or through others."""
    leader = {name: name for name in tokens}

    def find(name: str) -> str:
        while leader[name] != name:
            leader[name] = leader[leader[name]]
            name = leader[name]
        return name

    holder: dict[Any, str] = {}
    largest = max(tokens, key=lambda name: len(tokens[name]), default=None)
    for name in sorted(tokens, key=lambda name: name == largest):
        # No variable comes after the largest, so its own tokens need not be noted.
        owned = tokens[name].intersection(holder) if name == largest else tokens[name]
        for other in set(map(holder.setdefault, owned, itertools.repeat(name))):
            leader[find(name)] = find(other)
    groups = collections.defaultdict(list)
    for name in tokens:
        groups[find(name)].append(name)
    return list(groups.values())
