"""Work that runs beside the job's main thread, and how all of it is stopped for a checkpoint.

An *activity* is a thread of the job's, or a task that the job has given to a pool. It is *at rest*
where a resume could enter it: before it has begun, between two iterations of a loop, or in a wait
that can be repeated. A *halt* lets each activity run on until it is at rest, and keeps it there.
"""

from __future__ import annotations

import collections
import contextlib
import enum
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from ..flow.blocks import SetUpIsOver
from ..flow.frames import Frame, Loop
from ..rewrite.reach import BackgroundReach, Reach
from ..rewrite.sources import where
from ..state.registry import UnsaveableError
from ..system.own_code import is_runner_code

wait_on = threading.Condition.wait  # As it is before `waits` replaces it.
_PATIENCE = 2.0  # Seconds for which a halt waits for activities that are busy.
_LONGEST_PATIENCE = 120.0  # It grows to fit the job's tasks, up to this.
_CHOOSY = 0.25  # Seconds for which only iterations that have handed something over end in a rest.
_HOLD = 5.0  # Seconds for which an activity that was too late waits for the next halt.
_NO_REACH = BackgroundReach(())
_GLANCE = 0.005
_QUIET_TRIES = 8  # Halts in a row that may find an activity stuck, before the user is told.


class State(enum.Enum):
    """What an activity is doing."""

    NEW = "has not begun"
    BUSY = "runs"
    PARKED = "is held between two iterations"
    WAITING = "is in a wait that can be repeated"
    STUCK = "is in a wait that a resume cannot enter"
    DONE = "has ended"


class _Gate:
    """The activities of this process, and whether they may run."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.activities: dict[Activity, None] = {}  # In the order in which they were made.
        self.is_halting = False
        self.is_frozen = False  # All are at rest, and none may leave a wait.
        self.takes_any_loop = False
        self.turn = 0  # Each change lets the parked ones run one more iteration.
        self.stuck_tries = 0
        self.patience = _PATIENCE
        self.pid = 0  # Of the process whose background work is watched.
        self.saves_processes = False
        # By id: the pipes and queues that a library's processes have been given.
        self.given_to_others: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.names: set[str] = set()  # Of all the activities that there have been.
        self.run_to_their_end: set[str] = set()  # The names of those that could not be saved.
        self.restored: list[Any] = []  # Saved activities that are yet to be started.
        self.after_restart: list[Callable[[], object]] = []


gate = _Gate()
# Each is called when a halt has ended, to restart what was held back outside this module.
RELEASES: list[Callable[[], None]] = []
_running = threading.local()


def _forget_after_fork() -> None:
    gate.__init__()  # type: ignore[misc]
    vars(_running).clear()


os.register_at_fork(after_in_child=_forget_after_fork)


def current() -> Activity | None:
    """The activity that this thread is running."""
    return getattr(_running, "activity", None)


class Activity:
    """One thread or task. Its frames call it as their `flow.frames.Calls`."""

    def __init__(self, owner: Any, call: Callable[[], Any], name: str) -> None:
        self.owner = owner  # The thread, process or future that stands for it in the job's code.
        self.call = call
        self.name = name  # For messages.
        self.state = State.NEW
        self.reach: Reach = _NO_REACH
        self.stack: list[Frame] = []
        self.waiting: list[Frame] = []
        self.can_repeat = False  # Whether the top frame says how to make the present call again.
        self.waits = 0  # How many calls it has made that may wait.
        self.blocked_on: Any = None  # The `Condition` of its wait.
        self.ident = 0
        self.saved: Any = None  # Of another process: its pack, from this halt or to go on from.
        self.is_retired = False  # A restored one has taken its place.
        self.was_late = False  # The last halt gave up on it.
        self.asked_at = 0.0  # When the first such halt began.
        self.may_start_over = False  # It was found to share nothing with the job.
        with gate.changed:
            gate.activities[self] = None
            gate.names.add(name)

    def start_again(self) -> None:
        """On a resume: set it going. Each kind of activity has its own way."""
        raise NotImplementedError

    def is_a_bystander(self) -> bool:
        """Whether a checkpoint need not wait for it, as it can begin again with no harm."""
        return False

    def cannot_be_saved(self, error: UnsaveableError) -> UnsaveableError:
        """The error to raise. Unless it serves a queue in a loop, later halts wait for its end."""
        if self.waits and self.loops():
            return UnsaveableError(f"{self.name} {error}", error.ready)
        gate.run_to_their_end.add(self.name)
        return UnsaveableError(f"{self.name} {error}", lambda: self.state is State.DONE)

    def halt_remotely(self, packs: bool) -> None:
        """For another process: bring it to rest, and once all are, set `saved`."""

    def release_remotely(self) -> None:
        """For another process: end its halt."""

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Wrap the activity's work, in the thread that does it."""
        self.ident = threading.get_ident()
        _running.activity = self
        try:
            with gate.changed:
                while gate.is_halting and self.state is State.NEW and not self.is_retired:
                    wait_on(gate.changed)
                self.become(State.BUSY)
            yield
        finally:
            _running.activity = None
            self.end()

    def end(self) -> None:
        """Note that it is over."""
        with gate.changed:
            if self.was_late and self.state is not State.DONE:  # Others of its kind may follow.
                needed = min(3 * (time.monotonic() - self.asked_at), _LONGEST_PATIENCE)
                gate.patience = max(gate.patience, needed)
            self.state = State.DONE
            gate.activities.pop(self, None)
            gate.changed.notify_all()

    def become(self, state: State) -> None:
        """Change the state. Work goes on only when no checkpoint is being copied."""
        with gate.changed:
            while gate.is_frozen and not (self.is_retired or self.may_start_over):
                wait_on(gate.changed)
            if self.is_retired:
                raise SetUpIsOver
            self.state = state
            if gate.is_halting:
                gate.changed.notify_all()

    def at_a_boundary(self, has_waited: bool) -> None:
        """Called between two iterations. Rests here if a halt asks for that."""
        if not (gate.is_halting or self.was_late or self.is_retired):
            return
        with gate.changed:
            is_urgent = gate.takes_any_loop or self.was_late
            if has_waited or (is_urgent and self.name not in gate.run_to_their_end):
                self.become(State.PARKED)
                turn, deadline = gate.turn, time.monotonic() + _HOLD
                while not self.is_retired and (gate.is_frozen or gate.turn == turn):
                    if not (gate.is_halting or (self.was_late and time.monotonic() < deadline)):
                        break
                    wait_on(gate.changed, _HOLD)
                self.was_late = False
            self.become(State.BUSY)

    def sleep(self, seconds: float) -> None:
        """Rest for a time."""
        deadline = time.monotonic() + seconds
        with gate.changed:
            self.become(State.WAITING)
            while not self.is_retired and (left := deadline - time.monotonic()) > 0:
                wait_on(gate.changed, left)
            self.become(State.BUSY)

    def retire(self) -> None:
        """End it at its next wait or iteration, without its `except` and `finally` blocks."""
        with gate.changed:
            self.is_retired = True
            if self.state is State.NEW:
                self.state = State.DONE
            gate.activities.pop(self, None)
            gate.changed.notify_all()
        if condition := self.blocked_on:
            with condition:
                condition.notify_all()

    def loops(self) -> list[Loop]:
        """Its open loops, outermost first."""
        slots = [value for frame in list(self.stack) for value in list(frame.slots.values())]
        return [value for value in slots if type(value) is Loop]

    def place(self) -> str:
        """Where it is in the user's code, as " at ...", or nothing if it is not in that."""
        frame = sys._current_frames().get(self.ident)
        while frame:
            file = frame.f_code.co_filename
            is_own = file.startswith(("<", os.getcwd())) and "-packages" not in file
            if is_own and not (is_runner_code(file) or file.startswith("<frozen")):
                return f" at {where(file, frame.f_lineno)}"
            frame = frame.f_back
        return ""


def _unsettled() -> list[Activity]:
    """The activities that are running, or that have been woken and are about to."""
    live = [activity for activity in gate.activities if not activity.may_start_over]
    conditions = [activity.blocked_on for activity in live]
    counts = collections.Counter(filter(None, conditions))
    return [
        activity
        for activity, condition in zip(live, conditions)
        if activity.state is State.BUSY
        or (condition and counts[condition] > len(condition._waiters))
    ]


def _in_state(state: State) -> list[Activity]:
    return [one for one in gate.activities if one.state is state and not one.may_start_over]


def let_run_ahead() -> None:
    """Wait a little until the activities can do no more, as they will have in an idle kernel."""
    deadline = time.monotonic() + _PATIENCE
    with gate.changed:
        while (_unsettled() or _in_state(State.NEW)) and time.monotonic() < deadline:
            wait_on(gate.changed, _GLANCE)


def settle(seconds: float = _PATIENCE) -> None:
    """Begin a halt, and wait for up to this long until no activity is running."""
    began = time.monotonic()
    with gate.changed:
        gate.is_halting = True
        while (waited := time.monotonic() - began) < seconds:
            busy = _unsettled()
            gate.takes_any_loop = waited > _CHOOSY
            is_hopeless = waited > _GLANCE and any(one.was_late for one in busy)
            is_needless = waited > _CHOOSY and all(one.is_a_bystander() for one in busy)
            if not busy and _in_state(State.STUCK) and _in_state(State.PARKED) and waited < _CHOOSY:
                gate.turn += 1  # The stuck one may be waiting for one that is parked.
                gate.changed.notify_all()
            elif not busy or is_hopeless or is_needless:
                return
            wait_on(gate.changed, _GLANCE)


def halt() -> None:
    """Bring all activities to rest, until `release`. Raises `UnsaveableError` if that fails."""
    with gate.changed:
        for activity in gate.activities:
            activity.may_start_over &= activity.state is State.BUSY
        began = time.monotonic()
        settle(gate.patience)
        for activity in (*_unsettled(), *_in_state(State.STUCK)):
            activity.may_start_over = activity.is_a_bystander()
        if busy := _unsettled():
            for activity in busy:
                activity.asked_at = activity.asked_at if activity.was_late else began
                activity.was_late = True
            raise UnsaveableError(
                f"{busy[0].name} is busy{busy[0].place()}",
                ready=lambda: all(activity.state is not State.BUSY for activity in busy),
            )
        if stuck := _in_state(State.STUCK):
            gate.stuck_tries += 1
            raise UnsaveableError(
                f"{stuck[0].name} waits{stuck[0].place()}, where it cannot be started again (let it "
                "wait in a statement of its own function, such as `item = queue.get()`)",
                ready=(lambda: True) if gate.stuck_tries < _QUIET_TRIES else None,
            )
        gate.is_frozen, gate.stuck_tries = True, 0
        for activity in gate.activities:
            activity.was_late = False
    for packs in (False, True):
        for activity in list(gate.activities):
            activity.halt_remotely(packs)


def release() -> None:
    """End a halt, whether or not it has succeeded."""
    with gate.changed:
        was_halting = gate.is_halting
        gate.is_halting = gate.is_frozen = gate.takes_any_loop = False
        gate.changed.notify_all()
    if was_halting:
        for activity in list(gate.activities):
            activity.release_remotely()
        for restart in RELEASES:
            restart()
