"""Saves the frames from the innermost rewritten one down to where the main thread is held."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from ..flow import plain_frames
from ..flow.frames import Frame
from ..flow.plain_frames import PlainFrame, Stopped
from ..flow.set_up_calls import SetUpCalls
from ..interpreter import continuations, links
from ..interpreter.bytecode import bytecode_of
from ..interpreter.links import Link
from ..state.registry import UnsaveableError
from ..system.own_code import is_runner_code, may_be_saved

# The runner's frames that a resume can do without: each only passes its callee's result on.
_PASSED_THROUGH = {
    *plain_frames.BETWEEN_FRAMES,
    plain_frames.constructed.__code__,
    plain_frames.next_of.__code__,
    Frame._call_library.__code__,
    SetUpCalls._watch.__code__,
}


def is_in_the_way(frame: FrameType) -> bool:
    """Whether no checkpoint can be taken in or under this frame: an import's, or the runner's."""
    code = continuations.place_of(frame)[0]
    if not is_runner_code(code.co_filename):
        return code.co_name == "_find_and_load"
    return not (code in may_be_saved or (sys.version_info >= (3, 11) and _is_needless(frame)))


def saved(frames: Sequence[FrameType], arrive: Callable[[], None]) -> tuple[PlainFrame, Stopped]:
    """Save frames that have called each other, outermost first. Entering the last calls `arrive`."""
    stopped = Stopped()
    callee = frames[-1]
    inner = PlainFrame.at(callee, continuations.place_of(callee)[1])
    handled = inner.note_exceptions(sys.exc_info()[1])
    inner.then = arrive
    then: Any = inner
    for frame in reversed(frames[:-1]):
        link = links.link_between(frame, callee)
        if link is None or _is_a_module(callee):
            raise UnsaveableError(f"`{callee.f_code.co_name}` is called by compiled code")
        if link in (Link.ITEM, Link.NEXT):
            stopped.running[id(callee)] = inner
        if link is Link.ITEM:
            then = inner = PlainFrame.at(frame, continuations.place_of(frame)[1])
            handled = inner.note_exceptions(handled)
        else:
            then = _rest_of_the_call(frame, callee, link, then)
            if frame is frames[0] or not _is_needless(frame):
                inner = PlainFrame.in_a_call(frame)
                handled = inner.note_exceptions(handled)
                inner.then, then = then, inner
        callee = frame
    return inner, stopped


def _rest_of_the_call(frame: FrameType, callee: FrameType, link: Link, enter: Any) -> Any:
    """What gives the result that a frame is waiting for. `enter` runs the rest of its callee."""
    if link is Link.NEXT:
        generator, *default = links.given_to_next(frame)
        return functools.partial(plain_frames.next_of, generator, tuple(default))
    if frame.f_code is plain_frames.constructed.__code__:
        return functools.partial(plain_frames.constructed, enter, frame.f_locals["instance"])
    if link is Link.CONSTRUCTOR:
        return functools.partial(plain_frames.constructed, enter, links.instance_in(callee))
    return enter


def _is_needless(frame: FrameType) -> bool:
    """Whether a frame has nothing left to do but to pass on the result of its call."""
    code, offset = continuations.place_of(frame)
    if code in _PASSED_THROUGH:
        return True
    bytecode = bytecode_of(code)
    call = bytecode.call_at(offset)
    return not code.co_flags & inspect.CO_GENERATOR and bool(call and bytecode.only_returns(call))


def _is_a_module(frame: FrameType) -> bool:
    """Whether this runs an import, a class's body or an `exec`."""
    return not frame.f_code.co_flags & inspect.CO_OPTIMIZED
