"""Makes an activity of each thread that the job starts, and saves `Thread` objects."""

from __future__ import annotations

import functools
import os
import sys
import threading
from typing import Any

from ..flow import frames
from ..flow.blocks import SetUpIsOver
from ..state.packing import Packer
from ..state.registry import UnsaveableError, reduces, stored, type_name
from . import ownership, tracked_code
from .activities import Activity, State, gate
from .channels import IS_THE_JOBS

_ACTIVITY = "_preempt_activity"
_TO_END = 2.0  # Seconds for a retired thread to end.
_start = threading.Thread.start
# What `Thread` keeps for itself, but for the work that it has been given.
_OF_THE_PROCESS = {*vars(threading.Thread()), "_native_id", _ACTIVITY} - {
    *("_target", "_args", "_kwargs", "_name", "_daemonic")
}


@stored("thread.activity")
class ThreadActivity(Activity):
    """The work of one thread."""

    def start_again(self) -> None:
        attributes = attributes_of(self.owner)
        if self.owner.is_alive():  # It has been retired.
            threading.Thread.join(self.owner, _TO_END)
        if self.owner.is_alive():
            self.owner = _blank(type(self.owner))
        threading.Thread.__init__(self.owner)
        vars(self.owner).update(attributes)
        self.state = State.BUSY
        self.start()

    def start(self) -> None:
        """Start the thread, with this as what it runs."""
        thread = self.owner
        vars(thread)[_ACTIVITY] = self
        vars(thread)["run"] = self._run
        try:
            _start(thread)
        except BaseException:
            self.end()
            raise

    def _run(self) -> None:
        try:
            with self.running():
                tracked_code.run(self, of_a_library=_is_tracked_anyway(self.owner))
        except SetUpIsOver:
            pass
        finally:
            if not self.is_retired:  # They would keep its data for as long as the thread is kept.
                for name in ("run", _ACTIVITY, "_target", "_args", "_kwargs"):
                    vars(self.owner).pop(name, None)

    def is_a_bystander(self) -> bool:
        counts = any(loop.length is not None for loop in self.loops()[:1])
        return self.owner.daemon and not counts and not ownership.shares_state(self.call)


def _is_tracked_anyway(thread: Any) -> bool:
    """Whether the thread's code is tracked even if it is a library's: a prefetcher's or a timer's."""
    return hasattr(type(thread), "__next__") or isinstance(thread, threading.Timer)


def _work_of(thread: Any) -> Any:
    if getattr(thread.run, "__func__", None) is not threading.Thread.run:
        return thread.run
    return functools.partial(thread._target or tuple, *thread._args, **thread._kwargs)


def _start_watched(thread: Any) -> None:
    """Takes the place of `Thread.start`."""
    if os.getpid() != gate.pid or not getattr(thread, "_initialized", False) or thread.ident:
        return _start(thread)
    call = _work_of(thread)
    is_the_jobs = frames.unwrap(call) or hasattr(type(thread), "__next__")
    # A library's function that the job runs in a daemon thread, such as a server, never ends.
    if not is_the_jobs and (not thread.daemon or isinstance(thread, threading.Timer)):
        caller = sys._getframe(2).f_globals.get("__name__", "")
        is_a_pools = caller.startswith(("concurrent.", "multiprocessing.", "jupyter_preempt."))
        is_the_jobs = not is_a_pools and ownership.is_called_by_the_job()
    if not is_the_jobs or ownership.is_inside_a_tape():
        return _start(thread)
    vars(thread)[IS_THE_JOBS] = True
    return ThreadActivity(thread, call, f"the thread that runs `{ownership.name_of(call)}`").start()


def runs_the_users_code(thread: Any) -> bool:
    """Whether a running thread was given a function of the user's."""
    return bool(frames.unwrap(getattr(thread, "_target", None)) or frames.unwrap(thread.run))


def is_the_jobs(thread: Any) -> bool:
    """Whether a thread was started for the job's code, or has not been started."""
    return IS_THE_JOBS in vars(thread) or thread.ident is None


def attributes_of(thread: Any) -> dict[str, Any]:
    """A thread's attributes, without those that belong to this process."""
    attributes = dict(vars(thread))
    left_out = _OF_THE_PROCESS | ({"run"} if IS_THE_JOBS in attributes else set())
    return {name: value for name, value in attributes.items() if name not in left_out}


@reduces(threading.Thread)
def _thread(packer: Packer, thread: Any) -> Any:
    if thread is threading.main_thread():
        return threading.main_thread, ()
    activity = vars(thread).get(_ACTIVITY)
    activity = None if activity and activity.is_retired else activity
    if thread.is_alive() and (packer.packing.lenient or not activity) and not _is_ending(thread):
        raise UnsaveableError(f"holds a {type_name(thread)}, which does not outlive its process")
    is_changing = activity and packer.packing.trial and not gate.is_frozen
    state = {} if is_changing else attributes_of(thread)
    return _blank, (type(thread),), (state, thread.ident is not None), None, None, set_state


def _is_ending(thread: Any) -> bool:
    """Whether a thread has done its work, so that nothing is left of it to save."""
    return IS_THE_JOBS in vars(thread) and _ACTIVITY not in vars(thread)


@stored("thread.blank")
def _blank(kind: type) -> Any:
    thread: Any = object.__new__(kind)
    threading.Thread.__init__(thread)
    return thread


@stored("thread.state")
def set_state(thread: Any, saved: tuple[dict[str, Any], bool]) -> None:
    """Give a thread its attributes. One that was started is as if it had ended, until it restarts."""
    attributes, was_started = saved
    if was_started and thread.ident is None:
        vars(thread)["run"] = tuple
        _start(thread)
        threading.Thread.join(thread)
        del vars(thread)["run"]
    vars(thread).update(attributes)


def install() -> None:
    """Watch the threads that this process starts from now on."""

    @functools.wraps(_start)
    def start(thread: Any) -> None:
        _start_watched(thread)

    threading.Thread.start = start  # type: ignore[method-assign, assignment]
