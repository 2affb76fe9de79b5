"""Remembers the small, mutable state around an object, and can put it back for a while.

Replaying an iterator needs its data set, sampler and generators as they were when it was made.
"""

from __future__ import annotations

import collections
import contextlib
import io
import logging
from collections.abc import Iterator
from typing import Any

from . import rng
from .definitions import is_code
from .packing import ATOMS
from .registry import FILE_ADAPTERS, lookup, stored

AccessPath = tuple[tuple[bool, Any], ...]  # For each step: whether it is an attribute, and its key.

_MOST_OBJECTS = 300
_WIDEST = 64
_SHORT = 100_000
_GLANCE = 1000


def children(value: Any) -> list[tuple[tuple[bool, Any], Any]]:
    """The items and attributes of a value, each with the step that leads to it."""
    found: list[tuple[tuple[bool, Any], Any]] = []
    if isinstance(value, (list, tuple)) and len(value) <= _WIDEST:
        found = [((False, index), item) for index, item in enumerate(value)]
    elif isinstance(value, dict) and len(value) <= _WIDEST:
        found = [((False, key), item) for key, item in value.items() if type(key) in ATOMS]
    return found + [((True, name), item) for name, item in _attributes(value).items()]


def _attributes(value: Any) -> dict[str, Any]:
    if getattr(lookup(FILE_ADAPTERS, type(value)), "is_opaque", False):
        return {}
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return attributes if type(attributes) is dict else {}


def reachable(root: Any) -> Iterator[tuple[AccessPath, Any]]:
    """The objects nearest to `root`, breadth first. Iterators and files are not entered."""
    waiting: collections.deque[tuple[AccessPath, Any]] = collections.deque([((), root)])
    seen = {id(root)}
    while waiting:
        path, value = waiting.popleft()
        yield path, value
        if is_code(value) or issubclass(type(value), (io.IOBase, logging.Logger)):
            continue
        if path and hasattr(type(value), "__next__"):
            continue
        for step, child in children(value):
            if type(child) not in ATOMS and id(child) not in seen and len(seen) < _MOST_OBJECTS:
                seen.add(id(child))
                waiting.append(((*path, step), child))


def follow(root: Any, path: AccessPath) -> Any:
    """The object at a path from `root`."""
    for is_attribute, key in path:
        root = _attributes(root)[key] if is_attribute else root[key]
    return root


def replace(holder: Any, step: tuple[bool, Any], value: Any) -> None:
    """Set the attribute or item of `holder` that `step` names."""
    (_attributes(holder) if step[0] else holder)[step[1]] = value


def _take(value: Any) -> tuple[str, Any] | None:
    if stream := rng.stream_of(value):
        return "random", stream.get()
    if isinstance(value, (list, dict)):
        kind = list if isinstance(value, list) else dict
        return kind.__name__, kind(value)
    if type(value).__name__ == "ndarray":  # An order that is shuffled in place.
        return ("array", value.copy()) if _may_be_an_order(value) else None
    if is_code(value) or hasattr(type(value), "__next__") or isinstance(value, logging.Logger):
        return None
    return ("attributes", dict(_attributes(value))) if _attributes(value) else None


def _may_be_an_order(array: Any) -> bool:
    """A long array of labels or tokens soon repeats a number, and one of indexes does not."""
    if not (array.ndim == 1 and array.dtype.kind in "iu" and array.flags.writeable):
        return False
    return len(array) <= _SHORT or len(set(array[:_GLANCE].tolist())) > 0.9 * _GLANCE


def _put(value: Any, kind: str, state: Any) -> None:
    if kind == "random":
        stream = rng.stream_of(value)
        assert stream
        stream.set(state)
    elif kind in ("list", "array"):
        value[:] = state
    elif kind == "scalars":
        present = _attributes(value)
        present.update({k: v for k, v in state.items() if not rng.stream_of(present.get(k))})
    else:
        target = value if kind == "dict" else _attributes(value)
        target.clear()
        target.update(state)


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) in ATOMS and type(other) in ATOMS and one == other)


def _has_the_same_items(one: Any, other: Any) -> bool:
    one, other = ([*c, *c.values()] if isinstance(c, dict) else c for c in (one, other))
    return len(one) == len(other) and all(map(_is_same, one, other))


@stored("memento.memento")
class TemporaryState:
    """Shallow copies of some objects' state: attributes, items and random states."""

    def __init__(self, objects: list[Any]) -> None:
        self.entries = [(value, *taken) for value in objects if (taken := _take(value))]

    @classmethod
    def around(cls, root: Any) -> TemporaryState:
        """Remember the objects nearest to `root`."""
        return cls([value for _, value in reachable(root)])

    def generators(self) -> list[Any]:
        """The random generators among the objects."""
        return [value for value, kind, _ in self.entries if kind == "random"]

    def forget_what_is_unchanged(self) -> None:
        """Keep only what has changed since, so that settings which are made anew are not put back."""
        kept = []
        for value, kind, state in self.entries:
            if kind == "attributes":
                now = _attributes(value)
                changed = {k: v for k, v in state.items() if not _is_same(now.get(k, now), v)}
                kept.append((value, "scalars", changed))
            elif kind not in ("list", "dict") or not _has_the_same_items(value, state):
                kept.append((value, kind, state))
        self.entries = kept

    def put_back(self) -> None:
        """Give each object its remembered state."""
        for entry in self.entries:
            _put(*entry)

    @contextlib.contextmanager
    def revisited(self) -> Iterator[None]:
        """Go back to the remembered state, and afterwards return to the present one."""
        present = TemporaryState([value for value, _, _ in self.entries])
        streams = rng.capture()
        self.put_back()
        try:
            yield
        finally:
            present.put_back()
            rng.restore(streams)


def apply_portable(root: Any, states: dict[AccessPath, tuple[str, Any]]) -> None:
    """Apply the states, by path, that older checkpoints have of a DataLoader's worker."""
    for path, (kind, state) in states.items():
        with contextlib.suppress(LookupError, TypeError):  # A cache that this copy lacks so far.
            _put(follow(root, path), kind, state)
