"""Saves `multiprocessing`'s shared values and arrays, so that a resume's children share them too."""

from __future__ import annotations

import ctypes
import multiprocessing
from multiprocessing import heap, sharedctypes, synchronize
from typing import Any

from .memory import Region, Span, view_of
from .packing import Packer
from .registry import HOST_MEMORY, IN_PLACE, content_of, reduces, stored
from .rng import Stream

_CTYPES = ctypes.Array.__mro__[1]  # The base of all of them, which has no public name.


def _is_shared(value: Any) -> bool:
    return isinstance(getattr(value, "__dict__", {}).get("_wrapper"), heap.BufferWrapper)


def _span(value: Any) -> Span | None:
    if not (_is_shared(value) and ctypes.sizeof(value)):
        return None
    size = ctypes.sizeof(value)
    return Span(ctypes.addressof(value), size, value._wrapper, "values.allocate", watchable=False)


def _described(kind: Any) -> tuple[Any, list[int]]:
    """A type as its element's and the lengths around that. Pickle cannot name an array's type."""
    lengths: list[int] = []
    while kind.__bases__ == (ctypes.Array,):
        kind, lengths = kind._type_, [kind._length_, *lengths]
    return kind, lengths


@reduces(_CTYPES)
def _shared(packer: Packer, value: Any) -> Any:
    span = _span(value)
    return (_shared_again, (*_described(type(value)), span)) if span else None


@content_of(_CTYPES)
def _content(value: Any) -> Any:
    return (bytes(value),) if _is_shared(value) else None


@stored("values.allocate")
def _allocate(size: int) -> tuple[int, Any]:
    block = heap.BufferWrapper(size)
    return ctypes.addressof(ctypes.c_char.from_buffer(block.create_memoryview())), block


@stored("values.shared")
def _shared_again(kind: Any, lengths: list[int], memory: tuple[Region, int]) -> Any:
    for length in lengths:
        kind = kind * length
    return sharedctypes.rebuild_ctype(kind, memory[0].owner, None)  # type: ignore[attr-defined]


@reduces(sharedctypes.SynchronizedBase)
def _synchronized(packer: Packer, value: Any) -> Any:
    return _synchronized_again, (value.get_obj(), value.get_lock())


@stored("values.synchronized")
def _synchronized_again(value: Any, lock: Any) -> Any:
    return sharedctypes.synchronized(value, lock)


@reduces(synchronize.Lock, synchronize.RLock)
def _lock(packer: Packer, lock: Any) -> Any:
    # Only one that was made for processes which are not forked has a name.
    return _new_lock, (isinstance(lock, synchronize.RLock), bool(lock._semlock.name))


@stored("values.lock")
def _new_lock(is_reentrant: bool, has_a_name: bool) -> Any:
    context = multiprocessing.get_context("spawn" if has_a_name else "fork")
    return context.RLock() if is_reentrant else context.Lock()


def _in_place(value: Any) -> Stream | None:
    if not (span := _span(value)):
        return None
    view = view_of(span.address, span.size, value)
    return Stream(view.tobytes, lambda data: view.__setitem__(slice(None), data))


IN_PLACE[_CTYPES] = _in_place
IN_PLACE[sharedctypes.SynchronizedBase] = lambda value: None  # Its attributes lead to the content.
HOST_MEMORY[_CTYPES] = _span
