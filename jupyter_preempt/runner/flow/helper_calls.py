"""Finds the functions and comprehensions that are only a part of a step, so that they run as written.

Such a *helper* is found by its first calls from inside a loop. Its iterations are then not counted as
steps, and cost nothing. Should a later call of it run for long, it is saved as any long call is.
"""

from __future__ import annotations

import functools
import time
from typing import Any, NamedTuple, Protocol

from ..rewrite import names
from ..rewrite.reach import does_long_work
from ..rewrite.sources import Source

_BRIEF = 0.02  # Seconds. A call that is over sooner has no steps of its own.
_MANY, _TINY = 50, 20e-6  # Nor has one with this many iterations, of under this many seconds each.
_FIRST_CALLS = 4
_ON_TRIAL = 0.5  # Seconds for which a checkpoint waits for the end of what looks like a helper.


class Job(Protocol):
    """What is needed of the attempt."""

    step: int
    saved_step: int
    saves: int
    stalled: float
    logged: int
    notice: bool
    can_stop: bool
    settings: Any

    @property
    def in_tracked_loop(self) -> bool: ...
    def take_steps_back(self, latest: int, earlier: int) -> None: ...


class Entry(NamedTuple):
    """How things stood when a call began."""

    step: int
    seconds: float
    saves: int
    logged: int


def name_of(source: Source) -> str:
    """What a checkpoint calls a function."""
    return f"{source.path} {source.line}"


@functools.cache
def may_be_one(source: Source) -> bool:
    """Whether nothing in a function's code rules out that it is a helper."""
    return not does_long_work(names.body_of(source.node()))


class HelperCalls:
    """The helpers that have been found, and the calls that are being looked at."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.names: set[str] = set()
        self._counted: dict[str, list[int]] = {}  # The steps of each function's first calls.
        self._entries: list[Entry] = []

    def _now(self) -> Entry:
        job = self._job
        return Entry(job.step, time.monotonic() - job.stalled, job.saves, job.logged)

    def begins(self) -> None:
        """Call before what may be a helper runs, and `ends` after it."""
        if self._job.can_stop and self._job.in_tracked_loop:
            self._entries.append(self._now())

    def ends(self, name: str) -> None:
        """Decide whether the call has been a helper's, and if so take its steps back."""
        if not self._entries:  # It began outside any loop, or in an earlier attempt.
            return
        entry, now = self._entries.pop(), self._now()
        steps = now.step - entry.step
        is_brief = now.seconds - entry.seconds < _BRIEF and now.saves == entry.saves
        # One that calls itself is known before its outer calls have ended.
        is_one = name in self.names or is_brief or _has_tiny_steps(entry, now)
        earlier = self._counted.setdefault(name, [])
        if is_one and now.logged == entry.logged:
            self.names.add(name)
            # Its first calls may have been slowed by what they had to load.
            taken = sum(earlier) if len(earlier) < _FIRST_CALLS and not self._entries else 0
            self._job.take_steps_back(steps, taken)
            earlier.clear()
        elif len(earlier) < _FIRST_CALLS:
            earlier.append(steps)

    def is_in_one(self) -> bool:
        """Whether a checkpoint should wait a moment, as the call that is under way looks like one."""
        job = self._job
        if not self._entries or job.notice:
            return False
        entry, now = self._entries[-1], self._now()
        seconds = now.seconds - entry.seconds
        is_the_first = job.saved_step < 0 and not job.settings.every_steps
        return (is_the_first and seconds < _BRIEF) or (
            seconds < _ON_TRIAL and _has_tiny_steps(entry, now)
        )


def _has_tiny_steps(entry: Entry, now: Entry) -> bool:
    steps = now.step - entry.step
    return steps >= _MANY and now.seconds - entry.seconds < steps * _TINY
