"""What all kinds of pool have in common: how one is made again, and how its tasks are held back."""

from __future__ import annotations

import collections
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from ..flow.iterators import DONE
from ..state.packing import UNPACKING, Packer
from ..state.reducers import Missing
from ..state.registry import REDUCERS, UnsaveableError, stored, type_name
from ..state.unpacking import Purpose, Unpacking
from ..system.own_code import saveable
from . import activities, ownership
from .activities import Activity, State, gate

_MADE = "_preempt_made"
_AHEAD = 0.1  # Seconds of work that a pool is sent in advance, if its tasks are short.
_MOST = 256
_GLANCE = 0.1
_SHORT = 1.5  # Seconds since it was sent, up to which a task is waited for.
_backlogs: weakref.WeakKeyDictionary[Any, Backlog] = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_backlogs.clear)


def refuse(packer: Packer, pool: Any) -> Any:
    """The reducer outside a job. The worker makes its own pool, to fit its number of cores."""
    raise UnsaveableError(f"holds a {type_name(pool)}, which cannot be pickled")


def watch(kind: type, how_to_close: Callable[[Any], Any]) -> None:
    """Record how pools of this kind are made, and save them as that.

    `how_to_close(pool)` gives the call that has closed the pool, without the pool, or None.
    """
    real = kind.__init__  # type: ignore[misc]

    @functools.wraps(real)
    def init(pool: Any, *args: Any, **keywords: Any) -> None:
        before = set(vars(pool))
        real(pool, *args, **keywords)
        vars(pool)[_MADE] = kind, args, keywords, vars(pool).keys() - before

    def reduce(packer: Packer, pool: Any) -> Any:
        if _MADE not in vars(pool):
            refuse(packer, pool)
        *made, internals = vars(pool)[_MADE]
        own = {k: v for k, v in vars(pool).items() if k not in internals and k != _MADE}
        own = {name: value for name, value in own.items() if not hasattr(kind, name)}
        saved = UNPACKING, made, own, how_to_close(pool)
        return _blank, (UNPACKING, type(pool)), saved, None, None, _open_later

    kind.__init__ = init  # type: ignore[misc]
    REDUCERS[kind] = reduce


@stored("pool.blank")
def _blank(unpacking: Unpacking, kind: type) -> Any:
    return Missing(kind.__name__) if unpacking.purpose is Purpose.PULL else object.__new__(kind)


@stored("pool.open")
def _open_later(pool: Any, saved: tuple[Unpacking, Any, dict[str, Any], Any]) -> None:
    unpacking, (kind, args, keywords), own, close = saved

    def open_() -> None:
        kind.__init__(pool, *args, **keywords)
        if close and unpacking.purpose is not Purpose.START:
            # It may have tasks left, or a `with` block that is entered again.
            gate.after_restart.append(functools.partial(close, pool))
        elif close:
            close(pool)

    if type(pool) is not Missing:
        vars(pool).update(own)
        unpacking.later(open_)  # Workers are forked, and need the job's variables.


def is_the_jobs_call(pool: Any) -> bool:
    """Whether the task that is being given to this pool is one that a checkpoint has to hold."""
    return (
        os.getpid() == gate.pid
        and _MADE in vars(pool)
        and ownership.is_called_by_the_job()
        and not ownership.is_inside_a_tape()
    )


def has_a_backlog(pool: Any) -> bool:
    """Whether the job has given this pool tasks that are held back."""
    return pool in _backlogs


def task_name(function: Any) -> str:
    """How a message refers to a task."""
    return f"the pool's task `{ownership.name_of(function)}`"


class SentTask(Activity):
    """A task that runs out of our sight. A halt waits for a short one, and a long one runs again."""

    sent_at = 0.0
    _is_settling = False

    def send(self) -> None:
        """Hand the task to the pool, and see that `Backlog.done` is called at its end."""
        raise NotImplementedError

    def is_a_bystander(self) -> bool:
        is_in_flight = self.state is State.BUSY and not self._is_settling
        return is_in_flight and time.monotonic() - self.sent_at > _SHORT

    def begin_to_settle(self) -> None:
        """Call before its result is handed over. A checkpoint has all of that or nothing."""
        with gate.changed:
            while gate.is_frozen and not self.is_retired:
                activities.wait_on(gate.changed)
            self.may_start_over, self._is_settling = False, True

    @property
    def backlog(self) -> Backlog:
        """That of its pool."""
        return Backlog.of(self.owner[0])

    def start_again(self) -> None:
        self.backlog.add(self)


class Backlog:
    """The tasks that a pool has not been sent yet. It gets just enough to keep its workers busy."""

    def __init__(self, workers: int) -> None:
        self.tasks: collections.deque[SentTask] = collections.deque()
        self._fewest = self._most = 2 * workers  # Of tasks that have been sent and have not ended.
        self._sent = 0
        self._is_sending = False

    @staticmethod
    def of(pool: Any) -> Backlog:
        """A pool's backlog."""
        with gate.changed:
            if pool not in _backlogs:
                _backlogs[pool] = Backlog(getattr(pool, "_max_workers", 0) or pool._processes)
            return _backlogs[pool]

    def add(self, task: SentTask) -> None:
        """Take a task, and send it when its turn has come."""
        self.tasks.append(task)
        self.feed()

    def done(self, task: SentTask) -> None:
        """Note that a task which was sent has ended."""
        task.end()
        with gate.changed:
            self._sent -= 1
            is_quick = time.monotonic() - task.sent_at < _AHEAD
            self._most = (
                min(self._most + 1, _MOST) if is_quick else max(self._most - 1, self._fewest)
            )
        self.feed()

    def feed(self, everything: bool = False) -> None:
        """Send as many tasks as there is room for, in their order."""
        with gate.changed:
            while everything and self._is_sending:
                activities.wait_on(gate.changed, 0.001)
            if self._is_sending:
                return
            self._is_sending = True
        try:
            while task := self._take(everything):
                task.send()
        except BaseException:
            self._is_sending = False
            raise

    def _take(self, everything: bool) -> SentTask | None:
        with gate.changed:
            while self.tasks and self.tasks[0].state is State.DONE:
                self.tasks.popleft()
            has_room = self._sent < self._most and not gate.is_halting
            if not (self.tasks and (everything or has_room)):
                self._is_sending = False
                return None
            self._sent += 1
            self.tasks[0].state, self.tasks[0].sent_at = State.BUSY, time.monotonic()
            return self.tasks.popleft()


def _feed_all() -> None:
    for backlog in list(_backlogs.values()):
        backlog.feed()


activities.RELEASES.append(_feed_all)


@saveable
def wait_in_a_loop(has_ended: Callable[[float], object]) -> None:
    """Wait where the main thread can take checkpoints. `has_ended` waits for up to the time given."""
    while not has_ended(_GLANCE):
        pass


def is_the_main_thread() -> bool:
    """Whether this is the job's own thread."""
    return os.getpid() == gate.pid and threading.current_thread() is threading.main_thread()


@stored("pool.chunks")
class Unchunked(Iterator[Any]):
    """The items of each list that an iterator gives."""

    def __init__(self, chunks: Iterator[list[Any]]) -> None:
        self.chunks = chunks
        self.items: Iterator[Any] = iter(())

    def __next__(self) -> Any:
        while (item := next(self.items, DONE)) is DONE:
            self.items = iter(next(self.chunks))
        return item

    def close(self) -> None:
        """Do as a generator would."""
        self.chunks = self.items = iter(())
