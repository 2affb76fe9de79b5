"""Notes which code in the user's modules a statement runs, to tell later if that has been edited."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Iterable, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

from ...runner.devices.parts import is_a
from ...runner.rewrite.sources import signature
from ...runner.state.definitions import find_in, is_constant
from ...runner.state.registry import from_notebook
from .quick_look import is_the_users, names_in

# By a module's name and a path in it: a function's code, or a constant.
UsedCode = dict[tuple[str, str], Any]


def used_by(values: Iterable[Any], mentioned: set[str]) -> UsedCode:
    """What code that mentions these names may run or read through these values."""
    found: UsedCode = {}
    waiting = [(value, mentioned) for value in values]
    while waiting:
        value, names = waiting.pop()
        if not is_the_users(value):
            continue
        if type(value) is ModuleType:
            waiting += _in_a_module(vars(value), names, found)
        elif type(value) is FunctionType:
            function = _unwrapped(value)
            key = function.__module__, function.__qualname__
            if not from_notebook(function) and key not in found:
                found[key] = function.__code__
                waiting += _in_a_module(function.__globals__, names_in(function.__code__), found)
        else:
            called = {"__init__", "__post_init__"} if is_a(value, type) else {"__call__", "forward"}
            for kind in filter(is_the_users, (value if is_a(value, type) else type(value)).__mro__):
                members = (vars(kind)[name] for name in vars(kind).keys() & (names | called))
                waiting += [(member, names) for member in members if type(member) is FunctionType]
    return found


def _unwrapped(function: FunctionType) -> FunctionType:
    inner = inspect.unwrap(function)
    return inner if type(inner) is FunctionType else function


def _in_a_module(
    variables: Mapping[str, Any], names: set[str], found: UsedCode
) -> list[tuple[Any, set[str]]]:
    """Add the constants among these names to `found`. Returns the other values that are new."""
    others = []
    for name in variables.keys() & names:
        key, value = (variables.get("__name__", ""), name), variables[name]
        if is_constant(value):
            found[key] = value
        elif type(value) is not ModuleType:
            others.append((value, names))
        elif key not in found:
            found[key] = None  # Modules may import each other.
            others.append((value, names))
    return others


def edited_since(used: UsedCode, moment: float) -> list[str]:
    """The files that have been edited after this time, so that some of this code differs."""
    found = []
    for (module, path), then in used.items():
        variables = vars(sys.modules.get(module, sys))
        file, now = variables.get("__file__"), find_in(variables, path)
        is_edited = file and os.path.isfile(file) and os.path.getmtime(file) > moment
        if is_edited and "<" not in path and type(now) is not ModuleType and _differ(then, now):
            found.append(str(file))
    return found


def _differ(then: Any, now: Any) -> bool:
    if type(then) is not CodeType:
        return not is_constant(now) or repr(then) != repr(now)
    function = getattr(now, "__wrapped__", now)  # As under `functools.cache`.
    if type(function) is not FunctionType:
        return True
    return signature(_unwrapped(function).__code__) != signature(then)
