"""Walks a graph of objects, and replaces objects in whatever holds them."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import gc
import weakref
from collections.abc import Callable, Iterable
from types import FunctionType, MethodType, ModuleType
from typing import Any

from ..state.definitions import is_importable
from ..state.packing import ATOMS
from .parts import ITEM, KEY, Step, is_a, parts_of, put, remove

Replace = Callable[[Step, Any], Any]
_NO_STEP = "", None


def replace_within(
    roots: Iterable[Any], replace: Replace, enters: Callable[[Any], bool] = lambda value: True
) -> dict[int, Any]:
    """Replace each part under `roots` by `replace(step, part)`. Returns the objects met, by id."""
    met: dict[int, Any] = {}
    waiting = list(roots)
    new_for = _Replacer(replace, enters, waiting)
    while waiting:
        holder = waiting.pop()
        if id(holder) not in met and enters(holder):
            met[id(holder)] = holder
            _replace_in(holder, new_for)
            waiting += _behind(holder)
    return met


@dataclasses.dataclass
class _Replacer:
    """Not a closure, which would refer to itself and so keep a device's memory until a collection."""

    replace: Replace
    enters: Callable[[Any], bool]
    waiting: list[Any]

    def __call__(self, step: Step, part: Any) -> Any:
        other = self.replace(step, part)
        if other is part and self.enters(part):
            other = _rebuilt(part, self)
        if type(other) not in ATOMS:
            self.waiting.append(other)
        return other


def _replace_in(holder: Any, new_for: Replace) -> None:
    parts = parts_of(holder)
    for step, part in parts.items():
        if step[0] == ITEM and is_a(holder, tuple):  # `_rebuilt` deals with those.
            continue
        if (other := new_for(step, part)) is not part:
            put(holder, step, other)
    if keys := [key for view, key in parts if view == KEY]:
        _replace_keys(holder, keys, new_for)
    if is_a(holder, set):
        _replace_members(holder, new_for)
    if type(holder) is functools.partial:
        state = new_for(_NO_STEP, (holder.func, holder.args, holder.keywords))
        holder.__setstate__((*state, vars(holder)))  # type: ignore[attr-defined]
    if type(holder) is FunctionType and holder.__defaults__ and not is_importable(holder):
        holder.__defaults__ = new_for(_NO_STEP, holder.__defaults__)
    if _is_a_plain_iterator(holder):
        for items in (part for part in gc.get_referents(holder) if type(part) is tuple):
            _replace_items_in_place(items, new_for)


def _replace_items_in_place(items: tuple[Any, ...], new_for: Replace) -> None:
    """An iterator cannot be given another tuple, as in `for x in tensor` or `for net in (a, b)`."""
    for index, old in enumerate(items):
        if type(old) not in ATOMS and (new := new_for((ITEM, index), old)) is not old:
            address = id(items) + tuple.__basicsize__ + index * tuple.__itemsize__
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(new))
            ctypes.c_void_p.from_address(address).value = id(new)
            ctypes.pythonapi.Py_DecRef(ctypes.py_object(old))


def _is_a_plain_iterator(value: Any) -> bool:
    return hasattr(type(value), "__next__") and not type(value).__dictoffset__


def _replace_keys(holder: Any, keys: list[Any], new_for: Replace) -> None:
    new_keys = [key if type(key) in ATOMS else new_for(_NO_STEP, key) for key in keys]
    if any(new is not old for new, old in zip(new_keys, keys)):
        values = parts_of(holder)
        for old, new in zip(keys, new_keys):  # All of them, which keeps their order.
            remove(holder, (KEY, old))
            put(holder, (KEY, new), values[KEY, old])


def _replace_members(holder: set[Any], new_for: Replace) -> None:
    for member in [member for member in holder if type(member) not in ATOMS]:
        if (other := new_for(_NO_STEP, member)) is not member:
            holder.remove(member)
            holder.add(other)


def _rebuilt(value: Any, new_for: Replace) -> Any:
    """A copy of a tuple, method or weak reference if one of its parts is replaced. Else itself."""
    if is_a(value, tuple):
        items = {step: part for step, part in parts_of(value).items() if step[0] == ITEM}
        new = [new_for(step, part) for step, part in items.items()]
        if all(other is part for other, part in zip(new, items.values())):
            return value
        return tuple.__new__(type(value), new)
    if type(value) is MethodType:
        owner = new_for(_NO_STEP, value.__self__)
        return value if owner is value.__self__ else MethodType(value.__func__, owner)
    if type(value) is weakref.ref and (target := value()) is not None:
        other = new_for(_NO_STEP, target)
        return value if other is target else weakref.ref(other)
    return value


def _behind(holder: Any) -> list[Any]:
    """The objects that `holder` refers to in places where they cannot be replaced."""
    if type(holder) is FunctionType:
        return [] if is_importable(holder) else [vars(holder), *(holder.__closure__ or ())]
    if type(holder) is MethodType:
        return [holder.__func__]
    if _is_a_plain_iterator(holder):
        return [part for part in gc.get_referents(holder) if not is_a(part, ModuleType)]
    return []
