"""Finds a writer that has no adapter, on top of a file that has one.

In a library's loop and in `preempt.loop` the file would be put back, and the writer would not. So
what it holds back would be lost, as the rest of a zstd frame or the pages of a PDF.
"""

from __future__ import annotations

import functools
import gc
import io
import logging
import types
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from .open_files import adapter_of, path_of, writes
from .registry import FILE_ADAPTERS, UnsaveableError, lookup, type_name
from .unsaved_files import refusal

# A writer may keep its file in one of these.
_CONTAINERS = (
    *(dict, list, tuple, functools.partial),
    *(types.MethodType, types.BuiltinMethodType),
)
_MOST_CONTAINERS = 2
_WRITING = ("write", "flush", "close", "dump")
# These hold nothing back.
_HARMLESS = ("builtins", "contextlib", "tempfile", "mmap", "jupyter_preempt")


def refuse(open_objects: list[Any], is_saved: Callable[[Any], bool]) -> None:
    """Raise `UnsaveableError` if one of these is written through an object that is not saved."""
    inner = {id(adapter_of(value).inner(value)) for value in open_objects}
    outermost = [v for v in open_objects if id(v) not in inner and _may_be_written_through(v)]
    plain = [value for value in outermost if adapter_of(value).is_plain]
    # One search serves them all, and only a refusal needs to know the file.
    for owner in _owners(outermost):
        if not is_saved(owner):
            file = next(v for v in outermost if any(owner is other for other in _owners([v])))
            _refuse(file, owner)
    for owner in _out_of_sight() if plain else ():
        if id(owner) not in inner and not is_saved(owner):
            _refuse(plain[0], owner)


def _refuse(file: Any, owner: Any) -> NoReturn:
    writer = f"a {type_name(owner)} that cannot be saved here"
    raise UnsaveableError(refusal(path_of(file), writer))


def _may_be_written_through(value: Any) -> bool:
    # What wraps a text file, such as a CSV writer, passes each line on at once.
    if isinstance(value, (io.TextIOWrapper, logging.Handler)) or not path_of(value):
        return False
    return writes(value) and not adapter_of(value).is_at_rest(value)


def _owners(values: list[Any]) -> Iterator[Any]:
    """The writers that refer to any of these."""
    level, seen = values, set(map(id, values))
    for _ in range(_MOST_CONTAINERS + 1):
        referrers = gc.get_referrers(*level) if level else []
        referrers = [other for other in referrers if other is not level and id(other) not in seen]
        seen.update(map(id, referrers))
        yield from (other for other in referrers if _is_a_writer(type(other)))
        level = [other for other in referrers if _is_a_container(other)]
        del referrers


def _is_a_container(value: Any) -> bool:
    return type(value) in _CONTAINERS and not (type(value) is dict and "__builtins__" in value)


def _out_of_sight() -> list[Any]:
    """The open writers of C libraries that do not tell the garbage collector what they refer to."""
    objects = gc.get_referents(*gc.get_objects())
    kinds = set(filter(_is_a_writer, set(map(type, objects))))
    kinds = {kind for kind in kinds if hasattr(kind, "write") and hasattr(kind, "flush")}
    found = [other for other in objects if type(other) in kinds] if kinds else []
    return [other for other in found if not gc.is_tracked(other) and _is_writable(other)]


def _is_writable(stream: Any) -> bool:
    is_closed = getattr(stream, "closed", False) is True
    return not is_closed and (not hasattr(stream, "writable") or bool(stream.writable()))


def _is_a_writer(kind: type) -> bool:
    module = str(getattr(kind, "__module__", "builtins"))
    if module.partition(".")[0] in _HARMLESS or lookup(FILE_ADAPTERS, kind):
        return False
    return any(name in vars(base) for base in kind.__mro__ for name in _WRITING)
