"""Finds the objects that libraries keep only to compare with `is`, so that a pack can name them."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
from types import ModuleType
from typing import Any

from ..system.target_folders import is_in_a_target_folder

_STANDARD_LIBRARY = os.path.join(os.path.dirname(os.__file__), "")


class _Plain:
    pass


def is_installed(file: Any) -> bool:
    """Whether a module's `__file__` is a library's or the runner's, and not one of the user's."""
    return not isinstance(file, str) or (
        "-packages" in file
        or file.startswith((_STANDARD_LIBRARY, "<frozen"))
        or ".zip/" in file
        or is_in_a_target_folder(file)
    )


def _has_only_attributes(kind: Any) -> bool:
    """Whether instances hold nothing but a `__dict__`, and pickle would make a new one of each."""
    return (
        kind.__basicsize__ <= _Plain.__basicsize__
        and all(
            base is object or (base.__flags__ & 1 << 9 and not vars(base).get("__slots__"))
            for base in kind.__mro__
        )
        and all(base.__new__ is object.__new__ for base in kind.__mro__)
        and kind.__reduce_ex__ is object.__reduce_ex__
        and kind.__reduce__ is object.__reduce__
    )


def is_empty(value: Any) -> bool:
    """Whether an object has no attributes of its own."""
    try:
        return not object.__getattribute__(value, "__dict__")
    except Exception as error:  # A proxy's `__dict__` can raise anything.
        return isinstance(error, AttributeError)


@functools.lru_cache(maxsize=1)
def _among(modules: int) -> dict[int, tuple[str, str, Any]]:
    found: dict[int, tuple[str, str, Any]] = {}
    fits: dict[int, bool] = {}
    for name, module in list(sys.modules.items()):
        if type(module) is not ModuleType or name.startswith(("jupyter_preempt", "__")):
            continue
        if vars(module).get("__name__") != name or not is_installed(vars(module).get("__file__")):
            continue
        found[id(vars(module))] = name, "__dict__", vars(module)  # Its `globals()`.
        for attribute, value in list(vars(module).items()):
            if (fit := fits.get(id(type(value)))) is None:
                fit = fits[id(type(value))] = _has_only_attributes(type(value))
            if fit and is_empty(value) and attribute != "_":
                found.setdefault(id(value), (name, attribute, value))
    return found


def of_libraries() -> dict[int, tuple[str, str, Any]]:
    """The module, the name and the object of each sentinel of the loaded libraries, by its id."""
    return _among(len(sys.modules))


@functools.lru_cache(maxsize=1)
def _globals_among(modules: int) -> dict[int, tuple[str, str]]:
    found: dict[int, tuple[str, str]] = {}
    for name, module in list(sys.modules.items()):
        is_a_library = type(module) is ModuleType and is_installed(vars(module).get("__file__"))
        if is_a_library and not name.startswith(("jupyter_preempt", "__")):
            for attribute, value in list(vars(module).items()):
                if attribute != "_":
                    found.setdefault(id(value), (name, attribute))
    return found


def home_of(value: Any) -> tuple[str, str] | None:
    """The library's module and the name under which it keeps this object, if one does."""
    home = _globals_among(len(sys.modules)).get(id(value))
    is_there = home and getattr(sys.modules.get(home[0]), "__dict__", {}).get(home[1]) is value
    return home if is_there else None


def find(module: str, name: str, kind: type) -> Any:
    """A library's sentinel, or a new object of its type if this version has none of that name."""
    with contextlib.suppress(ImportError, AttributeError):
        return getattr(importlib.import_module(module), name)
    return object.__new__(kind)
