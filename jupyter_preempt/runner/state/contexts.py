"""Saves context variables and thread-local objects, with the values that the job's thread sees."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import gc
import sys
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from .packing import UNPACKING, Packer
from .reducers import module_global
from .registry import IN_PLACE, reduces, stored
from .rng import Stream
from .sentinels import is_installed
from .unpacking import Unpacking

_restored: set[contextvars.ContextVar[Any]] = set()


def _home_of(value: Any) -> tuple[str, str] | None:
    """The library's module and the name under which it keeps this object, if one does."""
    for name, module in list(sys.modules.items()):
        is_a_library = type(module) is ModuleType and is_installed(vars(module).get("__file__"))
        if is_a_library and not name.startswith("__"):
            for attribute, found in list(vars(module).items()):
                if found is value and attribute != "_":
                    return name, attribute
    return None


def _value_of(variable: contextvars.ContextVar[Any]) -> tuple[Any, ...]:
    return (variable.get(),) if variable in contextvars.copy_context() else ()


def _give(variable: contextvars.ContextVar[Any], value: tuple[Any, ...]) -> None:
    if value:
        variable.set(*value)
        _restored.add(variable)


@contextlib.contextmanager
def keeping_restored_values() -> Iterator[None]:
    """Undo what the block does to the variables whose values have come from a checkpoint."""
    values = {variable: _value_of(variable) for variable in _restored}
    try:
        yield
    finally:
        for variable, value in values.items():
            _give(variable, value)


@reduces(contextvars.ContextVar)
def _variable(packer: Packer, variable: contextvars.ContextVar[Any]) -> Any:
    state = UNPACKING, _value_of(variable)
    if home := _home_of(variable):
        packer.note("by reference", variable)
        return module_global, home, state, None, None, _set_later
    try:
        default = {"default": contextvars.Context().run(variable.get)}
    except LookupError:
        default = {}
    return _new_variable, (variable.name, default), state, None, None, _set_later


@stored("context.variable")
def _new_variable(name: str, default: dict[str, Any]) -> contextvars.ContextVar[Any]:
    return contextvars.ContextVar(name, **default)


@stored("context.set")
def _set_later(variable: contextvars.ContextVar[Any], state: tuple[Unpacking, Any]) -> None:
    # A token that is loaded meanwhile may need to find it unset.
    state[0].later(functools.partial(_give, variable, state[1]))


@reduces(contextvars.Token)
def _token(packer: Packer, token: contextvars.Token[Any]) -> Any:
    old = () if token.old_value is token.MISSING else (token.old_value,)
    return _new_token, (token.var, old, repr(token).startswith("<Token used"))


@stored("context.token")
def _new_token(variable: contextvars.ContextVar[Any], old: tuple[Any, ...], is_used: bool) -> Any:
    undo = variable.set(*old) if old else None
    token = variable.set(None)
    if is_used:
        variable.reset(token)
    if undo:
        variable.reset(undo)
    return token


def attributes_of(local: threading.local) -> dict[str, Any]:
    """The dict in which a thread-local object keeps this thread's attributes."""
    found: dict[str, Any] = threading.local.__getattribute__(local, "__dict__")
    return found


@reduces(threading.local)
def _local(packer: Packer, local: threading.local) -> Any:
    kind = type(local)
    if kind.__reduce__ is not threading.local.__reduce__:
        return None
    # It keeps its arguments, to call `__init__` with them in each other thread.
    parts = gc.get_referents(local)
    args = next((part for part in parts if type(part) is tuple), ())
    tables = (part for part in parts if type(part) is dict and part is not attributes_of(local))
    keywords = next((table for table in tables if {*map(type, table)} == {str}), {})
    state = dict(attributes_of(local))
    return _new_local, (kind, args, keywords), state, None, None, _set_attributes


@stored("context.local")
def _new_local(kind: type[threading.local], args: Any, keywords: Any) -> threading.local:
    return threading.local.__new__(kind, *args, **keywords)


@stored("context.local-attributes")
def _set_attributes(local: threading.local, attributes: dict[str, Any]) -> None:
    attributes_of(local).update(attributes)


IN_PLACE[contextvars.ContextVar] = lambda variable: Stream(
    functools.partial(_value_of, variable), functools.partial(_give, variable)
)
