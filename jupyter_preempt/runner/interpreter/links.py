"""Tells what stands between a frame and the one that it has led to.

C code there may have state of its own, such as the items that `list()` has gathered so far, and that
cannot be read. A *link* is sound if the callee's end is all that the caller is waiting for.
"""

from __future__ import annotations

import enum
import functools
import gc
import inspect
from types import FrameType, FunctionType, GeneratorType, MethodType
from typing import Any

from . import continuations, frame_memory
from .bytecode import bytecode_of, variables_of


class Link(enum.Enum):
    """How a frame is waiting for another."""

    CALL = "for the result of a call"
    CONSTRUCTOR = "for the object whose `__init__` runs"
    ITEM = "for a generator's next item, in a loop or a `yield from`"
    NEXT = "for the same, in a call of `next` or `send`"


def link_between(caller: FrameType, callee: FrameType) -> Link | None:
    """How `caller` is waiting for `callee`. None if C code between them may have work of its own."""
    if continuations.is_in_its_prologue(caller):
        return Link.CALL
    code, offset = continuations.place_of(caller)
    bytecode = bytecode_of(code)
    variables, here = len(variables_of(code)), bytecode.at(offset)
    if here.name in ("FOR_ITER", "SEND"):
        top = variables + bytecode.depths[here.start] - (2 if here.name == "SEND" else 1)
        (address,) = frame_memory.addresses_in(caller, top, 1)
        return Link.ITEM if _runs_in(frame_memory.object_at(address), callee) else None
    call = bytecode.call_at(offset)
    if call is None or callee.f_code.co_name == "__del__":
        return None
    if callee.f_code.co_flags & inspect.CO_GENERATOR:
        return Link.NEXT if _runs_in(next(iter(given_to_next(caller)), None), callee) else None
    if frame_memory.is_called_directly(callee, caller):
        return Link.CALL
    # A call takes two slots for what is called, of which one is empty or holds `self`.
    called = frame_memory.addresses_in(caller, variables + bytecode.depths[call.end] - 1, 2)
    if callee.f_code.co_name == "__init__":
        # The interpreter may have let go of those slots, so they are only compared.
        made = instance_in(callee)
        is_its_class = {id(type(made)), id(made)} & set(called)
        if is_its_class and type(type(made)).__call__ is type.__call__:
            return Link.CONSTRUCTOR
        return Link.CALL if id(frame_memory.function_of(callee)) in called else None
    address = next(filter(None, called))
    if not frame_memory.is_alive(address):  # The call is over, and the callee is a finalizer.
        return None
    found, function = frame_memory.object_at(address), frame_memory.function_of(callee)
    if call.name == "CALL_FUNCTION_EX":
        return Link.CALL if _function_behind(found) is function else None
    # In other calls a partial or a method may have put its first argument into its own slot. A
    # function there is such an argument, as a call of it would have been direct.
    candidates = [] if type(found) in (FunctionType, MethodType) else [found]
    candidates.append(getattr(type(found), "__exit__", None))
    candidates += (v for v in frame_memory.values_in(caller, 0) if _prepends(v, found))
    return Link.CALL if any(_function_behind(one) is function for one in candidates) else None


def given_to_next(frame: FrameType) -> list[Any]:
    """If a frame is in a call of `next` or `send`: the iterator, and the default if there is one."""
    code, offset = continuations.place_of(frame)
    bytecode = bytecode_of(code)
    call = bytecode.call_at(offset)
    if call is None or call.name != "CALL" or call.argument not in (1, 2):
        return []
    first = len(variables_of(code)) + bytecode.depths[call.end] - 1
    called, *given = filter(None, frame_memory.addresses_in(frame, first, 2 + call.argument))
    if called == id(next):
        return list(map(frame_memory.object_at, given))
    return [frame_memory.object_at(given[0])] if called == id(GeneratorType.send) else []


def _prepends(value: Any, argument: Any) -> bool:
    """Whether this is a partial that calls its function with this one argument first."""
    if type(value) is not functools.partial:
        return False
    given = value.args or (getattr(value.func, "__self__", None),)
    return len(given) == 1 and given[0] is argument


def instance_in(frame: FrameType) -> Any:
    """The first argument of a frame, which is `self` in a method."""
    if not frame.f_code.co_argcount:
        return None
    (first,) = frame_memory.addresses_in(frame, 0, 1)
    value = frame_memory.object_at(first)
    is_a_cell = frame.f_code.co_varnames[0] in frame.f_code.co_cellvars
    return value.cell_contents if is_a_cell else value


def _runs_in(iterator: Any, frame: FrameType) -> bool:
    while type(iterator) is enumerate:  # It counts an item only once it has it.
        iterator = next((p for p in gc.get_referents(iterator) if hasattr(p, "__next__")), None)
    return type(iterator) is GeneratorType and iterator.gi_frame is frame


def _function_behind(callee: Any) -> Any:
    """The Python function whose result a callable returns as it is. None if that is not known."""
    while type(callee) is not FunctionType:
        call = getattr(type(callee), "__call__", None)  # noqa: B004
        if type(callee) is MethodType:
            callee = callee.__func__
        elif type(call) is FunctionType:
            callee = call
        elif isinstance(callee, functools.partial):
            callee = callee.func
        else:
            return None
    return callee
