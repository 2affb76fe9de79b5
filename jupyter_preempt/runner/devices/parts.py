"""Lists and replaces what an object holds, without running any of the object's own code."""

from __future__ import annotations

import collections
import contextlib
import enum
import io
import logging
import threading
from types import CellType, FunctionType, ModuleType
from typing import Any

from ..state.attributes import attributes_of, slots_of
from ..state.packing import ATOMS, is_flat
from ..state.registry import from_notebook
from ..state.variables import closure_of, values_in

ATTRIBUTE, KEY, ITEM, CELL = ".", "key", "item", "cell"
Step = tuple[str, Any]

_SEQUENCES = (list, tuple, collections.deque)
_CONTAINERS = {*_SEQUENCES, dict, set, collections.OrderedDict}
_CLOSED = (ModuleType, io.IOBase, logging.Logger, logging.Handler, threading.Thread, enum.Enum)
_LONG = 64


def is_a(value: Any, kinds: Any) -> bool:
    """`isinstance`, but by the real type, whatever a proxy's `__class__` says."""
    return issubclass(type(value), kinds)


def length_of(value: Any) -> int | None:
    """The length of a built-in container or of a subclass of one. Otherwise None."""
    if type(value) in _CONTAINERS:
        return len(value)
    kind: Any = next((kind for kind in (*_SEQUENCES, dict, set) if is_a(value, kind)), None)
    return kind.__len__(value) if kind else None


def parts_of(value: Any) -> dict[Step, Any]:
    """An object's attributes, entries and items, by the step that leads to each.

    Long sequences of numbers and text are left out, as is whatever belongs to a library's code.
    """
    if type(value) in _CONTAINERS and not (value or getattr(value, "__dict__", None)):
        return {}  # A module has a dozen empty tables of hooks.
    if type(value) in ATOMS or is_a(value, _CLOSED):
        return {}
    if type(value) is FunctionType:
        return _captured_by(value)
    if is_a(value, type):
        return _class_attributes(value) if from_notebook(value) else {}
    found: dict[Step, Any] = {(ATTRIBUTE, name): part for name, part in _attributes(value).items()}
    if is_a(value, dict):
        if dict.__contains__(value, "__builtins__"):  # A module's namespace.
            return {}
        pairs = list(_mapping_kind(value).items(value))  # At once, as a thread may change it.
        found.update({(KEY, key): part for key, part in pairs})
    elif kind := next((kind for kind in _SEQUENCES if is_a(value, kind)), None):
        items = list(kind.__iter__(value))
        if len(items) <= _LONG or not is_flat(items):
            found.update({(ITEM, index): part for index, part in enumerate(items)})
    return found


def _captured_by(function: FunctionType) -> dict[Step, Any]:
    """The closure and the defaults of a function that a call has made, and not an import."""
    if "<" not in function.__qualname__:
        return {}
    found: dict[Step, Any] = {
        (CELL, n): part for n, part in values_in(closure_of(function)).items()
    }
    return {**found, (ATTRIBUTE, "__defaults__"): function.__defaults__}


def _class_attributes(cls: type) -> dict[Step, Any]:
    return {
        (ATTRIBUTE, name): part
        for name, part in vars(cls).items()
        if not name.startswith("_") and not hasattr(type(part), "__get__")
    }


def _attributes(value: Any) -> dict[str, Any]:
    if type(value) is CellType:
        with contextlib.suppress(ValueError):  # It has no value yet.
            return {"cell_contents": value.cell_contents}
    return attributes_of(value)


def put(holder: Any, step: Step, part: Any) -> None:
    """Set an attribute, entry or item. `holder` must not be a tuple."""
    view, key = step
    if view == KEY:
        _mapping_kind(holder).__setitem__(holder, key, part)
    elif view == ITEM:
        kind: Any = list if is_a(holder, list) else collections.deque
        kind.__setitem__(holder, key, part)
    elif view == CELL:
        closure_of(holder)[key].cell_contents = part
    elif is_a(holder, type):
        type.__setattr__(holder, key, part)
    elif type(holder) in (CellType, FunctionType) or key in slots_of(type(holder)):
        object.__setattr__(holder, key, part)
    else:
        object.__getattribute__(holder, "__dict__")[key] = part


def remove(holder: Any, step: Step) -> None:
    """Delete an attribute or an entry."""
    view, key = step
    if view == KEY:
        _mapping_kind(holder).__delitem__(holder, key)
    elif view == CELL:
        del closure_of(holder)[key].cell_contents
    elif is_a(holder, type):
        type.__delattr__(holder, key)
    elif key in slots_of(type(holder)):
        object.__delattr__(holder, key)
    else:
        del object.__getattribute__(holder, "__dict__")[key]


def _mapping_kind(holder: Any) -> Any:
    return collections.OrderedDict if is_a(holder, collections.OrderedDict) else dict
