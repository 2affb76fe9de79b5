"""Saves a frame of any Python code, with no rewriting, and enters it again on a resume.

The frame's own code object is saved with it, so it goes on in the instructions that it began in. That
takes the same minor version of Python.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib.util
import inspect
import marshal
import sys
from collections.abc import Callable
from types import CodeType, FrameType, ModuleType
from typing import Any

from ..interpreter import continuations, frame_memory
from ..interpreter.bytecode import bytecode_of, variables_of
from ..interpreter.continuations import Feed, Position
from ..interpreter.frame_memory import Empty
from ..state import process_bound, reducers
from ..state.packing import UNPACKING, Packer
from ..state.registry import UnsaveableError, reduces, stored
from ..state.unpacking import Purpose, Unpacking
from . import frame_clocks, open_blocks

_UNSUPPORTED = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_ITERABLE_COROUTINE
PYTHON = importlib.util.MAGIC_NUMBER.hex()  # Equal where the same bytecode runs.
Variable = tuple[CodeType, int, str]  # A name, at an offset in some code.
stored("plain.empty")(Empty)


@dataclasses.dataclass
class Stopped:
    """What is known while the main thread is held in plain code for a checkpoint."""

    # The frames of the generators that are running, by the ids of those.
    running: dict[int, PlainFrame] = dataclasses.field(default_factory=dict)
    is_careful: bool = False  # Each variable is tried, to leave out or to name one that fails.
    managers: set[int] = dataclasses.field(default_factory=set)  # The ids of the open blocks'.
    left_out: set[Variable] = dataclasses.field(default_factory=set)  # By this and earlier stops.


stopped: Stopped | None = None


@stored("plain.frame")
class PlainFrame:
    """A frame's code, position, variables and value stack."""

    def __init__(self, frame: FrameType, offset: int, is_in_a_call: bool, depth: int) -> None:
        self.code: Any = continuations.place_of(frame)[0]
        self.namespace: Any = frame.f_globals
        self.offset = offset
        self.is_in_a_call = is_in_a_call
        if self.code.co_flags & _UNSUPPORTED:
            raise UnsaveableError(f"`{self.name}` is a coroutine")
        self.values = frame_memory.values_in(frame, depth)
        self.clocks = frame_clocks.readings_in(self.code)
        # What is called on entering: the next frame, or for the innermost, the end of the resume.
        self.then: Callable[[], Any] | None = None

    @classmethod
    def at(cls, frame: FrameType, offset: int) -> PlainFrame:
        """Save a frame so that it goes on with the instruction at this offset."""
        bytecode = bytecode_of(continuations.place_of(frame)[0])
        here = bytecode.at(offset)
        # What a `yield` hands out, or a `yield from` sends on, has already left the stack.
        has_left = here.name in ("YIELD_VALUE", "SEND")
        saved = cls(frame, here.start, False, bytecode.depths[here.start] - has_left)
        saved.values += [None] * has_left
        return saved

    @classmethod
    def in_a_call(cls, frame: FrameType) -> PlainFrame:
        """Save a frame that is waiting for a call's result."""
        code, offset = continuations.place_of(frame)
        bytecode = bytecode_of(code)
        call = bytecode.call_at(offset)
        assert call
        return cls(frame, call.start, True, bytecode.depths[call.end] - 1)

    def note_exceptions(self, handled: BaseException | None) -> BaseException | None:
        """Take the exception that its innermost `except` block handles. Returns its caller's."""
        count = len(variables_of(self.code))
        for place in reversed(bytecode_of(self.code).open_excepts(self.offset)):
            if handled is None:
                raise UnsaveableError(f"`{self.name}` is handling an exception")
            handled, self.values[count + place] = self.values[count + place], handled
        return handled

    @property
    def name(self) -> str:
        """Its function's, for a message."""
        return str(self.code.co_qualname.rpartition("<locals>.")[2])

    def prepared(self, feed: Feed | None = None) -> CodeType:
        """The code that goes on from here. It takes the values, and can be run once."""
        feed = feed or Feed(self.code, self.position)
        values, self.values = self.values, []
        count = len(variables_of(self.code))
        frame_clocks.move_starts(self.code, values, self.clocks)
        feed.fill(
            values, functools.partial(_go_on, open_blocks.in_stack(values[count:]), self.then)
        )
        return continuations.continuation(feed)

    @property
    def position(self) -> Position:
        filled = tuple(value is not Empty for value in self.values)
        return Position(self.offset, self.is_in_a_call, filled)

    def __call__(self) -> Any:
        """Run the rest of the function."""
        return continuations.start(self.prepared(), self.namespace)


def _go_on(managers: list[Any], then: Callable[[], Any] | None) -> Any:
    while managers:
        open_blocks.enter_again(managers.pop(0))
    # With `then()`, a partial would overwrite itself on the stack, where `links` looks for it.
    return then(*()) if then else None


@stored("plain.constructed")
def constructed(initialize: Callable[[], object], instance: Any) -> Any:
    """Finish a class's call, whose `__init__` was under way."""
    initialize(*())
    return instance


@stored("plain.next")
def next_of(generator: Any, default: tuple[Any, ...]) -> Any:
    """Finish a call of `next` or `send`, whose generator was running."""
    return next(generator, default[0]) if default else next(generator)


# The runner's frames between a continuation and the next.
BETWEEN_FRAMES = {
    function.__code__
    for function in (Feed.__neg__, _go_on, PlainFrame.__call__, continuations.start)
}


@reduces(PlainFrame)
def _frame(packer: Packer, frame: PlainFrame) -> Any:
    assert stopped
    packer.note("frame's code", frame.code)
    stack = frame.values[len(variables_of(frame.code)) :]
    stopped.managers.update(map(id, open_blocks.in_stack(stack)))
    state = {
        "offset": frame.offset,
        "is_in_a_call": frame.is_in_a_call,
        "values": _saveable_values(packer, frame),
        "clocks": frame.clocks,
        "then": frame.then,
    }
    return _blank, (UNPACKING, marshal.dumps(frame.code), _home_of(packer, frame)), state


@reduces(contextlib.ExitStack)
def _exit_stack(packer: Packer, stack: Any) -> Any:
    if not (stopped and id(stack) in stopped.managers):
        return reducers.refuse(packer, stack)
    return reducers.by_attributes(stack)


def _home_of(packer: Packer, frame: PlainFrame) -> Any:
    """The notebook's namespace, or the module whose globals the frame has."""
    if frame.namespace is packer.packing.namespace:
        return frame.namespace
    module = sys.modules.get(frame.namespace.get("__name__"))
    if module is None or vars(module) is not frame.namespace:
        raise UnsaveableError(f"`{frame.name}` is generated code, which belongs to no module")
    return module


def _saveable_values(packer: Packer, frame: PlainFrame) -> list[Any]:
    """A frame's values, with None for each one that must not be saved and is not needed."""
    names, values = variables_of(frame.code), list(frame.values)
    assert stopped
    is_careful = stopped.is_careful
    spent = {name for *place, name in stopped.left_out if place == [frame.code, frame.offset]}
    for number, value in enumerate(values):
        name = names[number] if number < len(names) else ""
        if name in spent and value is not Empty:
            values[number] = None
            continue
        reason = packer.why_not(value) if is_careful else None
        if name and type(value) in (int, str, bytes):
            kind = process_bound.kind_of(name, value)
            reason = f"is {kind.value}" if kind and _is_surely(kind, name, value) else None
        if reason is None:
            continue
        if name and not bytecode_of(frame.code).may_read(name, frame.offset):
            values[number] = None
            stopped.left_out.add((frame.code, frame.offset, name))
        else:
            if " in `" in reason:  # It is about a generator's own variable.
                raise UnsaveableError(reason)
            what = f"`{name}`" if name.isidentifier() else "a loop or `with` block"
            raise UnsaveableError(f"{what} in `{frame.name}` {reason}")
    return values


def _is_surely(kind: process_bound.Kind, name: str, value: Any) -> bool:
    # An id is saved along with its object, and a loop over words has a `token`.
    if kind is process_bound.Kind.HANDLE:
        return process_bound.is_named_as_a_handle(name, value)
    return len(value) >= 16


@stored("plain.blank")
def _blank(unpacking: Unpacking, code: bytes, home: Any) -> PlainFrame:
    frame = object.__new__(PlainFrame)
    if unpacking.purpose is Purpose.PULL:
        return frame
    frame.code = marshal.loads(code)
    frame.namespace = vars(home) if isinstance(home, ModuleType) else home
    return frame


def reduce_generator(packer: Packer, generator: Any) -> Any:
    """Tell pickle how to save a generator by its frame, whether it is running, waiting or new."""
    assert stopped
    is_waiting = False
    if generator.gi_running:
        frame = stopped.running.get(id(generator.gi_frame))
        if frame is None:
            raise UnsaveableError("is or holds a generator that another thread is running")
    else:
        code, offset = continuations.place_of(generator.gi_frame)
        bytecode = bytecode_of(code)
        is_waiting = inspect.getgeneratorstate(generator) == inspect.GEN_SUSPENDED
        if is_waiting:  # Since Python 3.13 its position is the instruction after the `yield`.
            is_past = bytecode.at(offset).name != "YIELD_VALUE"
            offset = bytecode.at(offset).start - 1 if is_past else offset
        else:
            offset = next(one.start for one in bytecode.instructions if one.name == "RESUME")
        frame = PlainFrame.at(generator.gi_frame, offset)
        frame.note_exceptions(None)
    _, blank, state = _frame(packer, frame)
    # Its values come second, as they may lead back to the generator.
    made = *blank, tuple(frame.position)
    return _new_generator, made, (UNPACKING, state, is_waiting), None, None, _fill_generator


@stored("plain.generator")
def _new_generator(unpacking: Unpacking, code: bytes, home: Any, position: Any) -> Any:
    if unpacking.purpose is Purpose.PULL:
        return (item for item in range(0))
    frame = _blank(unpacking, code, home)
    feed = Feed(frame.code, Position(*position))
    generator = continuations.start(continuations.continuation(feed), frame.namespace)
    unpacking.revived["plain", id(generator)] = frame, feed, generator
    return generator


@stored("plain.generator-state")
def _fill_generator(generator: Any, saved: tuple[Unpacking, dict[str, Any], bool]) -> None:
    unpacking, state, is_waiting = saved
    if unpacking.purpose is Purpose.PULL:
        return
    frame, feed, _ = unpacking.revived.pop(("plain", id(generator)))
    vars(frame).update(state)

    def fill() -> None:
        frame.prepared(feed)
        if is_waiting:
            next(generator)  # It comes to its `yield` at once.

    unpacking.later(fill)
