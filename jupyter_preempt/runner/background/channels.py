"""Saves the queues, events and conditions through which threads work together."""

from __future__ import annotations

import collections
import contextlib
import copy
import queue
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from types import FrameType
from typing import Any

from ..state.packing import Packer
from ..state.reducers import by_attributes
from ..state.registry import CONTENTS, SUMMARIES, UnsaveableError, reduces, stored
from ..system.own_code import is_runner_code
from .activities import gate

IS_THE_JOBS = "_preempt_is_the_jobs"  # Marks a thread that was started as an activity.
_WIDEST = 200  # Attributes of one object.


def _frames_of_unknown_threads() -> Iterator[FrameType]:
    """The frames of the threads that a resume does not start again."""
    known = {activity.ident for activity in list(gate.activities)}
    known |= {threading.get_ident(), threading.main_thread().ident or 0}
    known |= {thread.ident or 0 for thread in threading.enumerate() if IS_THE_JOBS in vars(thread)}
    for ident, top in sys._current_frames().items():
        frames = []
        frame: FrameType | None = top
        while frame and ident not in known:
            frames.append(frame)
            frame = frame.f_back
        if not any(is_runner_code(frame.f_code.co_filename) for frame in frames[1:]):
            yield from frames


def is_used_by_an_unknown_thread(channel: Any) -> bool:
    """Whether such a thread has this in a variable, or in an attribute of one."""
    for frame in _frames_of_unknown_threads():
        named = [frame.f_globals.get(name) for name in frame.f_code.co_names]
        for value in (*frame.f_locals.values(), *named):
            attributes: Any = {}
            with contextlib.suppress(AttributeError, TypeError):
                attributes = object.__getattribute__(value, "__dict__")
            inside = list(attributes.values()) if len(attributes) <= _WIDEST else []
            if any(part is channel for part in (value, *inside)):
                return True
    return False


def _check(packer: Packer, waiting: Any) -> None:
    if not packer.packing.lenient and is_used_by_an_unknown_thread(waiting):
        raise UnsaveableError("holds a queue that another thread is using")


def content_of(channel: Any) -> dict[str, Any]:
    """What a queue, event, semaphore or future holds at present, as `refill` takes it."""
    if isinstance(channel, queue.SimpleQueue):
        items = [channel.get() for _ in range(channel.qsize())]  # It has no way to look inside.
        for item in items:
            channel.put(item)
        return {"items": items}
    kept = ("queue", "unfinished_tasks", "_flag", "_value", "_state", "_result", "_exception")
    content = {name: value for name, value in vars(channel).items() if name in kept}
    return {**content, "queue": copy.copy(content["queue"])} if "queue" in content else content


@stored("channel.refill")
def refill(channel: Any, content: dict[str, Any]) -> None:
    """Make a queue, event, semaphore or future hold what `content_of` has returned."""
    if not isinstance(channel, queue.SimpleQueue):
        vars(channel).update(content)
        return
    while not channel.empty():
        channel.get()
    for item in content["items"]:
        channel.put(item)


def compare_by_type(*kinds: type) -> None:
    """Let only their type count in comparisons, while their content depends on timing."""
    CONTENTS.update(dict.fromkeys(kinds, lambda value: ("in use",) if gate.activities else None))
    SUMMARIES.update(dict.fromkeys(kinds, lambda value: ("in use",)))


compare_by_type(queue.Queue, queue.SimpleQueue, threading.Thread, Executor, Future)


@reduces(queue.Queue)
def _queue(packer: Packer, waiting: queue.Queue[Any]) -> Any:
    _check(packer, waiting)
    attributes = {**vars(waiting), **content_of(waiting)}
    if packer.packing.trial and gate.activities and not gate.is_frozen:
        attributes["queue"] = collections.deque()  # Its items may be changing.
    return by_attributes(waiting, attributes)


@reduces(queue.SimpleQueue)
def _simple_queue(packer: Packer, waiting: queue.SimpleQueue[Any]) -> Any:
    _check(packer, waiting)
    is_changing = gate.activities and not gate.is_frozen
    content = {"items": []} if is_changing else content_of(waiting)
    if is_changing and not packer.packing.trial:
        raise UnsaveableError("holds a queue that another thread is using")
    return type(waiting), (), content, None, None, refill


@reduces(threading.Condition)
def _condition(packer: Packer, condition: Any) -> Any:
    # Without its waiters, which would take the notifications that are meant for new ones.
    arguments = (condition._lock,)
    return (threading.Condition, arguments) if type(condition) is threading.Condition else None
