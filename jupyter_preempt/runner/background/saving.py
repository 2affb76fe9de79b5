"""Puts the activities into a checkpoint, and starts them again on a resume.

On a resume the job's code may have started its threads a second time: in the prelude, or in a
library's set-up. Those are retired, and the saved ones take their place.
"""

from __future__ import annotations

import functools
import importlib
import os
import queue
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

from ..state import registry
from ..state.packing import UNPACKING, Packer, why_unsaveable
from ..state.registry import UnsaveableError, reduces, stored
from ..state.unpacking import Purpose, Unpacking
from ..system.import_hooks import when_imported
from . import activities, channels, threads, tracked_code, waits
from .activities import Activity, State, gate

_ADAPTERS = {
    "concurrent.futures": "executors",
    "multiprocessing.pool": "process_pools",
    "multiprocessing": "processes",
}
_CHANNELS = (queue.Queue, queue.SimpleQueue, threading.Event, threading.Semaphore)


def install() -> None:
    """Watch the background work that this process starts from now on."""
    gate.pid = os.getpid()
    waits.install()
    threads.install()
    registry.OF_THE_JOB.append(_is_of_the_job)
    for library, adapter in _ADAPTERS.items():
        when_imported(library, functools.partial(_install, adapter))


def _install(adapter: str) -> None:
    importlib.import_module(f"{__package__}.{adapter}").install()


def _is_of_the_job(value: Any) -> bool:
    """Whether this is a thread, pool or channel whose state is the job's, and not a library's."""
    if isinstance(value, threading.Thread):
        return threads.is_the_jobs(value)
    if isinstance(value, (queue.Queue, queue.SimpleQueue)):
        return not channels.is_used_by_an_unknown_thread(value)
    marks = {"_preempt_made", "_preempt_is_ours", "_preempt_tasks"}
    is_marked = not marks.isdisjoint(getattr(value, "__dict__", ()))
    return is_marked or isinstance(value, (*_CHANNELS, threading.Condition))


class Background:
    """Stands for all activities in a pack. Loading that puts them in the place of the present ones.

    `anchored` are the objects that a resume inside a library's loop does not make anew. If it
    `is_careful`, each part is tried first: to leave out what is spent, and to name what is not.
    """

    def __init__(self, anchored: Iterable[Any] | None = None, is_careful: bool = False) -> None:
        self.anchored = anchored
        self.is_careful = is_careful


def kept_in_place(objects: Iterable[Any]) -> list[Any]:
    """Those of an anchor's objects whose content only a `Background` can save."""
    return [v for v in objects if issubclass(type(v), (*_CHANNELS, Future, threading.Thread))]


@reduces(Background)
def _background(packer: Packer, background: Background) -> Any:
    children = [activity.name for activity in gate.activities if activity.saved]
    if children and background.anchored is not None:
        raise UnsaveableError(f"{children[0]} cannot be started again inside a library's loop")
    saved = [_saved(packer, activity, background.is_careful) for activity in list(gate.activities)]
    contents = [
        (value, (threads.attributes_of(value), value.ident is not None))
        if isinstance(value, threading.Thread)
        else (value, channels.content_of(value))
        for value in background.anchored or ()
        if _is_of_the_job(value)
    ]
    return _load, (UNPACKING, saved, contents, sorted(gate.names))


def _saved(packer: Packer, activity: Activity, is_careful: bool) -> tuple[Any, ...]:
    made = type(activity), activity.owner, activity.call, activity.name
    if activity.may_start_over:
        return *made, [], [], None, False
    try:
        frames = tracked_code.saved_frames(activity, packer.packing if is_careful else None)
        if is_careful and (reason := why_unsaveable(made, packer.packing)):
            raise UnsaveableError(reason)
    except UnsaveableError as error:
        if not activity.is_a_bystander():
            raise activity.cannot_be_saved(error) from None
        frames = []
    return (
        *made,
        sorted(activity.reach.leading),
        frames,
        activity.saved,
        activity.state is State.WAITING,
    )


@stored("background.load")
def _load(unpacking: Unpacking, saved: list[Any], contents: list[Any], names: list[str]) -> None:
    if unpacking.purpose is Purpose.PULL:
        return
    for activity in list(gate.activities):
        # Edited code may start threads that the other job never had.
        if unpacking.purpose is not Purpose.EDIT or activity.name in names:
            activity.retire()
    for value, content in contents:
        put_back = threads.set_state if isinstance(value, threading.Thread) else channels.refill
        put_back(value, content)
    gate.restored = saved


def restart() -> None:
    """Start the activities that have been loaded. Call when all else is as it was at the checkpoint."""
    restored, gate.restored = gate.restored, []
    # Processes are forked before there are threads. Those that were waiting come before other
    # threads, so that they miss no notification.
    for kind, owner, call, name, leading, frames, pack, was_waiting in sorted(restored, key=_order):
        activity = kind(owner, call, name)
        activity.saved = pack
        if frames:
            tracked_code.restore_frames(activity, leading, frames)
            activity.state = State.BUSY
        activity.start_again()
        if was_waiting and frames:
            activities.settle()
    activities.release()
    while gate.after_restart:
        gate.after_restart.pop(0)()


def _order(saved: tuple[Any, ...]) -> tuple[bool, bool, bool]:
    *_, frames, pack, was_waiting = saved
    return not pack, not was_waiting, not frames
