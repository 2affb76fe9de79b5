"""Sees when an activity waits, and whether a resume could make the same call again.

That is so for calls which have changed nothing while they block, such as `Queue.put` on a full
queue. Most of them block in `Condition.wait`. The others are replaced by a look that does not block.
"""

from __future__ import annotations

import functools
import queue
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from types import BuiltinMethodType, MethodType
from typing import Any

from ..rewrite.syntax import FRAME
from ..system.own_code import is_runner_code
from . import activities, ownership
from .activities import Activity, State

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0001, 0.005
_IS_FED = "_preempt_is_fed"  # Of a queue into which an activity puts items.
_REPEATABLE = {
    function.__code__
    for function in (
        *(queue.Queue.put, queue.Queue.get, queue.Queue.join, Future.result, Future.exception),
        *(threading.Event.wait, threading.Condition.wait_for, threading.Semaphore.acquire),
    )
}
# By a method's qualified name: makes the call for an activity, which is at rest while it blocks.
STAND_INS: dict[str, Callable[..., Any]] = {}


def _wait(condition: threading.Condition, timeout: float | None = None) -> bool:
    """Takes the place of `Condition.wait`."""
    activity = activities.current()
    if activity is None:
        return activities.wait_on(condition, timeout)
    caller: Any = sys._getframe(1)
    while caller.f_code in _REPEATABLE or is_runner_code(caller.f_code.co_filename):
        caller = caller.f_back
    is_tracked = caller.f_code.co_varnames[:1] == (FRAME,)
    if is_tracked and activity.can_repeat:  # Then it is the top frame: no other has run since.
        state = State.WAITING
    elif timeout is None and (is_tracked or ownership.is_the_jobs_frame(caller)):
        state = State.STUCK
    else:  # A library's own wait, which ends by itself.
        return activities.wait_on(condition, timeout)
    activity.blocked_on = condition
    try:
        activity.become(state)
        return activities.wait_on(condition, timeout)
    finally:
        try:
            activity.become(State.BUSY)
        finally:
            activity.blocked_on = None


def _take(waiting: queue.Queue[Any]) -> Any:
    """Takes the place of `Queue._get`. A replay would wait in vain for items that are gone."""
    if _IS_FED in vars(waiting) and (found := ownership.tape_at_work()):
        found[0].spoil("takes items from a queue which one of the job's threads fills")
    return waiting.queue.popleft()


def rest_until(activity: Activity, is_ready: Callable[[], object], timeout: float | None) -> bool:
    """Rest, and look now and then whether a call would return at once. False if time runs out."""
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    pause = _SHORTEST_PAUSE
    while not is_ready():
        if time.monotonic() >= deadline:
            return False
        activity.sleep(pause)
        pause = min(pause * 2, _LONGEST_PAUSE)
    return True


def get(activity: Activity, waiting: Any, block: bool = True, timeout: float | None = None) -> Any:
    """Stands in for the `get` of a queue."""
    items: list[Any] = []

    def take() -> bool:
        try:
            items.append(waiting.get(False))
        except queue.Empty:
            return False
        return True

    if not rest_until(activity, take, timeout if block else 0):
        raise queue.Empty
    return items[0]


def join(activity: Activity, other: Any, timeout: float | None = None) -> None:
    """Stands in for the `join` of a thread or a process."""
    if rest_until(activity, lambda: not other.is_alive(), timeout):
        other.join()


STAND_INS.update({"_queue.SimpleQueue.get": get, "threading.Thread.join": join})


def repeatable(function: Any) -> Callable[..., Any] | None:
    """If this is a call that may wait and can be repeated: `make(activity, *arguments)` for it."""
    if function is time.sleep:
        return Activity.sleep
    if type(function) not in (MethodType, BuiltinMethodType):
        return None
    owner = function.__self__
    code = getattr(getattr(function, "__func__", None), "__code__", None)
    if code is queue.Queue.put.__code__:
        vars(owner)[_IS_FED] = True
    if code in _REPEATABLE or code is _wait.__code__:
        return lambda activity, *args, **keywords: function(*args, **keywords)
    name = getattr(function, "__qualname__", None)
    if owner is None or type(name) is not str:
        return None
    module = getattr(function, "__module__", None) or type(owner).__module__
    if stand_in := STAND_INS.get(f"{module}.{name}"):
        return functools.partial(_on, owner, stand_in)
    return None


def _on(owner: Any, stand_in: Any, activity: Activity, *args: Any, **keywords: Any) -> Any:
    return stand_in(activity, owner, *args, **keywords)


def install() -> None:
    """Begin to watch waits."""
    threading.Condition.wait = _wait  # type: ignore[method-assign, assignment]
    queue.Queue._get = _take  # type: ignore[method-assign, assignment]
