"""The functions that rewritten code calls as `RT.name`. The templates refer to them by name."""

from __future__ import annotations

import functools
import sys
import threading
from types import CellType, FunctionType, GeneratorType
from typing import Any

from ..rewrite.instrument_calls import Use
from ..rewrite.sources import FIRST_ITERABLE, SOURCES, Source
from ..state.variables import closure_of
from . import frames, iterators
from .blocks import Block, SetUpIsOver, is_dropping_the_run
from .gathering import gathered

__all__ = [
    "Block",
    "SetUpIsOver",
    "delegate",
    "gathered",
    "generator",
    "generator_expression",
    "is_dropping_the_run",
    "made",
    "plan",
    "set_up",
]


class _Iterating(functools.partial):  # type: ignore[type-arg]
    """A call whose result is going to be iterated."""

    tape: iterators.Tape | None = None
    use = 0


def plan(use: int, function: Any, /, *args: Any, **keywords: Any) -> Any:
    """Prepare a call whose result may have to be saved. `use` is a `Use`."""
    if use == Use.KEPT:
        return functools.partial(function, *args, **keywords)
    if id(function) in iterators.STAND_INS:
        return functools.partial(iterators.STAND_INS[id(function)], *args, **keywords)
    call = _Iterating(function, *args, **keywords)
    call.use = use
    call.tape = iterators.tape_for(functools.partial(function, *args, **keywords))
    return call


def made(call: Any, result: Any, _: None) -> Any:
    """Record the result of a call from `plan`, and return it or its saveable replacement."""
    if type(call) is _Iterating and call.tape:
        any_kind = call.use == Use.LOOPED_OVER or type(result).__module__ == "itertools"
        result = iterators.taped(result, call.tape.call, call.tape, any_kind)
    handles = iterators.handles
    if handles and type(result) not in handles.ordinary and type(call) is not frames.IntoLibrary:
        handles.made(result, call)
    return result


def set_up(function: Any, /, *args: Any, **keywords: Any) -> Any:
    """Prepare a call whose result is thrown away, and which may set a library up."""
    call, run = functools.partial(function, *args, **keywords), frames.tracker
    if not run or threading.current_thread() is not threading.main_thread():
        return call
    return run.set_up_calls.plan(call, run.in_tracked_loop)


def generator(variables: FunctionType) -> Any:
    """Start the generator function that is calling. `variables` closes over all that it sees."""
    code = sys._getframe(1).f_code
    source = SOURCES.of(code)
    assert source, code
    cells = closure_of(variables)
    free = frozenset(cells) - frozenset(code.co_cellvars)
    return frames.frame_for(source, free, variables.__globals__, cells, ticks=False).start()


def generator_expression(source: tuple[Any, ...], variables: FunctionType, first: Any) -> Any:
    """Start a generator expression, in a form that can be saved. `first` is its outer iterable."""
    cells = closure_of(variables)
    free = frozenset(cells)
    cells[FIRST_ITERABLE] = CellType(iterators.onward(first))
    return frames.frame_for(
        Source(*source), free, variables.__globals__, cells, ticks=False
    ).start()


def delegate(iterable: Any) -> Any:
    """The iterator for a `yield from`, in a form that can be saved."""
    own = type(iterable) is GeneratorType
    return iterable if own else iterators.onward(iterable)
