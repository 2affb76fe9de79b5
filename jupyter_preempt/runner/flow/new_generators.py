"""Saves a module's generator that has not been started, as its function and its arguments."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from ..state.packing import Packer
from ..state.registry import UnsaveableError, stored


def _within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _within(constant)


def _codes_at(module: ModuleType | None, path: str) -> list[CodeType]:
    """The code of the function at this path in a module, and of all that is defined inside it."""
    found: Any = functools.reduce(lambda at, name: getattr(at, name, None), path.split("."), module)
    function = inspect.unwrap(getattr(found, "__func__", found))
    return list(_within(function.__code__)) if type(function) is FunctionType else []


def reduce(packer: Packer, generator: Any) -> Any:
    """Tell pickle how to make it again, which works on another version of Python too."""
    code, frame = generator.gi_code, generator.gi_frame
    module = sys.modules.get(frame.f_globals.get("__name__"))
    path = generator.__qualname__.partition(".<locals>")[0]
    namesakes = [one for one in _codes_at(module, path) if one.co_name == code.co_name]
    values = dict(frame.f_locals)
    # The variables of a closure are copied, so no other function may be able to change them.
    is_closed = not code.co_freevars or code.co_name == "<genexpr>"
    is_importable = module and module.__name__ != "__main__" and code in namesakes
    is_a_result = packer.packing.lenient  # A pull from a rented machine would not start it.
    if is_a_result or not (is_importable and is_closed and values.keys() >= set(code.co_freevars)):
        raise UnsaveableError("is or holds a generator that has not been started")
    return _make, (module, path, code.co_name, namesakes.index(code), values)


@stored("iterator.new-generator")
def _make(module: ModuleType, path: str, name: str, number: int, values: dict[str, Any]) -> Any:
    code = [one for one in _codes_at(module, path) if one.co_name == name][number]
    cells = tuple(CellType(values[free]) for free in code.co_freevars)
    parameters, varargs, varkw = inspect.getargs(code)
    given = [values[one] for one in parameters[: code.co_argcount]]
    keywords = {one: values[one] for one in parameters[code.co_argcount :]}
    given += values[varargs] if varargs else ()
    keywords.update(values[varkw] if varkw else {})
    return FunctionType(code, vars(module), closure=cells)(*given, **keywords)
