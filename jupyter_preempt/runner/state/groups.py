"""Sorts variables into groups that share memory. A group is packed, sent and pulled whole."""

from __future__ import annotations

import collections
import enum
import logging
import os
import re
from collections.abc import Mapping
from types import BuiltinFunctionType, CellType, FunctionType, ModuleType
from typing import Any

from . import memory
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
    if (
        kind in ATOMS
        or issubclass(type(value), _UNCHANGING)
        or _UNCHANGING_NAMES.fullmatch(kind.__name__)
    ):
        return False
    return not (kind.__module__ == "numpy" and "ndarray" not in str(kind.__mro__))


def memory_of(packers: Mapping[str, Packer]) -> dict[str, set[Any]]:
    """For each variable, a token for every object and buffer of it that could be changed."""
    tokens: dict[str, set[Any]] = {}
    for name, packer in packers.items():
        fixed = {id(value) for value in packer.found.get("by reference", ())}
        tokens[name] = {k for k, v in packer.objects().items() if k not in fixed and can_change(v)}
    if numbers := set().union(*(packer.addresses for packer in packers.values())):
        # A table by `id()` goes with the objects that have those ids.
        ids = {name: numbers & packer.objects().keys() for name, packer in packers.items()}
        known = set().union(*ids.values())
        for name, packer in packers.items():
            tokens[name] |= ids[name] | (packer.addresses & known)
    spans = [(name, span) for name, packer in packers.items() for span in packer.spans]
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
    for name, owned in tokens.items():
        for token in owned:
            leader[find(name)] = find(holder.setdefault(token, name))
    groups = collections.defaultdict(list)
    for name in tokens:
        groups[find(name)].append(name)
    return list(groups.values())
