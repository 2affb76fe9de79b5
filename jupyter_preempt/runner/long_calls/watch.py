"""Notices that the main thread has been in one call for long, and holds it where a loop there turns.

A thread marks each frame on the main thread's stack with the time at which it first saw it. That
costs the job nothing. The mark is the frame's trace function, and tracing is switched on only from
when a checkpoint is wanted until the innermost old frame has come to a place to stop.
"""

from __future__ import annotations

import _thread
import inspect
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

from ..background.ownership import is_the_jobs_frame
from ..interpreter import continuations
from ..interpreter.bytecode import bytecode_of

# One that nothing else uses. It is only simulated, so that no system call is interrupted.
_SIGNAL = signal.SIGRTMAX - 1 if sys.platform == "linux" else signal.SIGIO
# As the trace function, this is called as `getattr(frame, "call", None)`: it ignores new frames, and
# runs no Python code for them.
_TRACE: Any = getattr
_SHORTEST_PAUSE, _LONGEST_PAUSE = (
    1.0,
    300.0,
)  # Seconds until a frame that has failed is tried again.


class Client(Protocol):
    """What the watch needs of the code that takes the checkpoints."""

    def frames_to_watch(self, innermost: FrameType) -> list[FrameType]:
        """The frames in which the thread may be held, outermost first."""

    def age_wanted(self) -> float | None:
        """How many seconds old a frame has to be for a stop. None if no checkpoint is wanted."""

    def stop_in(self, frame: FrameType) -> bool:
        """In the main thread: take a checkpoint where this frame stands. False if that fails."""

    def note(self, frames: list[FrameType], seconds: float) -> None:
        """Hear of the frames that are watched, and for how long the outermost has been at its line."""


class _Mark:
    """What is known of one frame."""

    def __init__(self, watch: Watch, now: float, is_own: bool) -> None:
        self._watch = watch
        self.seen = now
        self.is_own = is_own  # In the user's code, the end of a long statement is a place to stop.
        self.line = 0
        self.at_line_since = now
        self.at_a_turn: Callable[[FrameType], bool] | None = None  # See `Watch.follow`.
        self._not_before = 0.0
        self._pause = _SHORTEST_PAUSE

    def __call__(self, frame: FrameType, event: str, _: Any) -> _Mark:
        is_idle = self._watch.age is None and self.at_a_turn is None
        if is_idle or event != "line" or continuations.is_in_its_prologue(frame):
            return self
        now, age = time.monotonic(), self._watch.age
        code, offset = continuations.place_of(frame)
        is_a_turn = bytecode_of(code).is_between_iterations(offset)
        if is_a_turn and self.at_a_turn and self.at_a_turn(frame):
            self.at_a_turn = None
            self._watch.end_tracing()
        has_ended_a_long_line = False
        if frame.f_lineno != self.line:
            has_ended_a_long_line = self.is_own and now - self.at_line_since >= (age or 0)
            self.line, self.at_line_since = frame.f_lineno, now
        is_due = age is not None and now - self.seen >= age and now >= self._not_before
        if is_due and (is_a_turn or has_ended_a_long_line) and not self._watch.stop_in(frame):
            failed = time.monotonic()
            self._not_before = failed + max(self._pause, 20 * (failed - now))
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        return self

    def may_stop(self, frame: FrameType, now: float) -> bool:
        """Whether it is worth tracing until this frame's present line has ended."""
        code, offset = continuations.place_of(frame)
        return now >= self._not_before and (self.is_own or bytecode_of(code).is_in_a_loop(offset))

    def __del__(self) -> None:
        # The frame has returned, so its caller is about to go on.
        age = self._watch.age
        if age is not None and time.monotonic() - self.seen >= age:
            self._watch.trace_here()


class Watch:
    """Looks at the main thread's stack whenever `look` is called from another thread."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._main = threading.get_ident()
        self.age: float | None = None  # As `Client.age_wanted` has last given it.
        self._should_trace = False
        self._is_tracing = False
        self._follows_until = 0.0
        self._looked = time.monotonic()
        signal.signal(_SIGNAL, self._switch)
        os.register_at_fork(after_in_child=self._stop_watching)

    def look(self, is_stepping: bool) -> None:
        """Mark the new frames, and have tracing switched on or off. Steps need neither."""
        now = time.monotonic()
        innermost = None if is_stepping else sys._current_frames().get(self._main)
        frames = self._client.frames_to_watch(innermost) if innermost else []
        marked = [(frame, mark) for frame in frames if (mark := self._mark(frame, now))]
        if innermost and _is_importing(
            innermost
        ):  # That is no work to keep, however long it takes.
            for _, mark in marked:
                mark.seen += now - self._looked
                mark.at_line_since += now - self._looked
        self._looked = now
        self.age = age = self._client.age_wanted() if frames else None
        old = [pair for pair in marked if age is not None and now - pair[1].seen >= age]
        self._should_trace = _is_worth_tracing(old, now)
        if now >= self._follows_until:
            for _, mark in marked:
                mark.at_a_turn = None
        is_wrong = self._is_tracing != (self._should_trace or now < self._follows_until)
        if is_wrong and signal.getsignal(_SIGNAL) == self._switch:
            interrupt: Callable[..., None] = _thread.interrupt_main
            interrupt(_SIGNAL)
        if marked:
            frame, mark = marked[0]
            self._client.note(
                frames, now - mark.at_line_since if mark.line == frame.f_lineno else 0
            )

    def follow(
        self, frame: FrameType, at_a_turn: Callable[[FrameType], bool], seconds: float
    ) -> None:
        """In the main thread: call this at each turn of the frame's loops, until it returns True."""
        now = time.monotonic()
        if mark := self._mark(frame, now):
            self._follows_until, mark.at_a_turn = now + seconds, at_a_turn
            self.trace_here()

    def _mark(self, frame: FrameType, now: float) -> _Mark | None:
        if frame.f_trace is None:
            frame.f_trace = _Mark(self, now, is_the_jobs_frame(frame))
        mark = frame.f_trace
        if type(mark) is not _Mark:  # A debugger's.
            return None
        if mark.line != frame.f_lineno and not self._is_tracing:
            mark.line, mark.at_line_since = frame.f_lineno, now
        return mark

    def _switch(self, *_: Any) -> None:
        if (self._should_trace and self.age is not None) or time.monotonic() < self._follows_until:
            self.trace_here()
        else:
            self.end_tracing()

    def trace_here(self) -> None:
        """Switch tracing on, if this is the main thread and nothing else is tracing it."""
        if threading.get_ident() == self._main and sys.gettrace() is None:
            self._is_tracing = True
            sys.settrace(_TRACE)

    def end_tracing(self) -> None:
        """In the main thread: switch tracing off."""
        self._is_tracing, self._follows_until = False, 0.0
        if sys.gettrace() is _TRACE:
            sys.settrace(None)

    def _stop_watching(self) -> None:
        """Until the next look."""
        self.age = None
        self.end_tracing()

    def stop_in(self, frame: FrameType) -> bool:
        """Let the client take a checkpoint, if it still wants one."""
        self._stop_watching()
        return self._client.age_wanted() is None or self._client.stop_in(frame)


def _is_worth_tracing(old: list[tuple[FrameType, _Mark]], now: float) -> bool:
    """Whether the innermost old frame may stop. If not, its return starts the tracing."""
    for frame, mark in reversed(old):
        if mark.may_stop(frame, now):
            return True
        if not frame.f_code.co_flags & inspect.CO_GENERATOR:  # A generator yields, and stays.
            break
    return False


def _is_importing(innermost: FrameType) -> bool:
    frame: FrameType | None = innermost
    while frame and frame.f_code.co_name != "_find_and_load":
        frame = frame.f_back
    return frame is not None
