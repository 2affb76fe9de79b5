"""Reads and sets an object's attributes, without running any of the object's own code."""

from __future__ import annotations

import collections
import contextlib
import copyreg
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

T = TypeVar("T")

SEQUENCES = (list, tuple, collections.deque)
_HEAP_TYPE = 1 << 9
_POINTER = tuple.__itemsize__


def by_type(function: Callable[[type], T]) -> Callable[[type], T]:
    """Cache a function of a type. A class that was made for one model must not keep that alive."""
    known: weakref.WeakKeyDictionary[type, T] = weakref.WeakKeyDictionary()

    @functools.wraps(function)
    def cached(kind: type) -> T:
        try:
            return known[kind]
        except KeyError:
            return known.setdefault(kind, function(kind))

    return cached


@by_type
def slots_of(kind: type) -> list[str]:
    """The names of the `__slots__` of a class and its bases."""
    names: list[str] = copyreg._slotnames(kind)  # type: ignore[attr-defined]
    return names


def attributes_of(value: Any) -> dict[str, Any]:
    """A new dict of what an object has in its `__dict__` and its slots."""
    found = {}
    for name in slots_of(type(value)):
        with contextlib.suppress(AttributeError):  # It has no value yet.
            found[name] = object.__getattribute__(value, name)
    with contextlib.suppress(AttributeError, TypeError):
        found.update(object.__getattribute__(value, "__dict__"))
    return found


def set_attributes(value: Any, attributes: Mapping[str, Any]) -> None:
    """Put these into an object's `__dict__` or its slots."""
    slots = slots_of(type(value))
    for name, part in attributes.items():
        if name in slots:
            object.__setattr__(value, name, part)
        else:
            object.__getattribute__(value, "__dict__")[name] = part


def items_of(value: Any) -> list[Any]:
    """The items of a built-in container or of a subclass. A dict gives its keys, then its values."""
    kind = type(value)
    if issubclass(kind, dict):
        base: Any = collections.OrderedDict if issubclass(kind, collections.OrderedDict) else dict
        return [*base.keys(value), *base.values(value)]
    for base in (*SEQUENCES, set, frozenset):
        if issubclass(kind, base):
            return list(base.__iter__(value))
    return []


def leaves_of(value: Any, kinds: tuple[type, ...] = (tuple,)) -> Iterator[Any]:
    """What nested containers of these kinds hold, at any depth. Any other value gives itself."""
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if type(value) in kinds:
            waiting += value
        else:
            yield value


@by_type
def is_only_attributes(kind: type) -> bool:
    """Whether a type's objects have no state but their attributes, as none of its bases is C code."""
    room = object.__basicsize__ + _POINTER * len(slots_of(kind))
    room += _POINTER * ((kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0))
    return (
        bool(kind.__flags__ & _HEAP_TYPE) and kind.__basicsize__ <= room and not kind.__itemsize__
    )
