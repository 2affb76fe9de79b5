"""Gathers the results of `joblib.Parallel` in a loop in which checkpoints can be taken.

joblib gathers them with `list()`, whose items are out of reach until it returns.
"""

from __future__ import annotations

import collections
import copy
import functools
import queue
import threading
import time
from collections.abc import Iterator
from typing import Any

import joblib
from joblib.parallel import LokyBackend, SequentialBackend, ThreadingBackend

from ..background.activities import gate
from ..checkpointing import attempt
from ..state.packing import Packer
from ..state.reducers import by_attributes
from ..state.registry import UnsaveableError, reduces, stored
from ..system.numbered_calls import numbered
from ..system.own_code import saveable

_call = joblib.Parallel.__call__
_SHORTEST_WAVE = 20  # Tasks for each thread, so that waiting for a wave's last ones costs little.
_streaming: set[int] = set()  # The ids of the `Parallel`s whose tasks a `_Stream` has.


def _as_a_generator(parallel: Any, tasks: Any) -> Iterator[Any]:
    parallel.return_generator = True
    try:
        return _call(parallel, tasks)
    finally:
        parallel.return_generator = False


@saveable
def _in_turn(parallel: Any, tasks: Any) -> list[Any]:
    results = []
    for result in _as_a_generator(parallel, tasks):
        results.append(result)
    return results


@stored("joblib.stream")
class _Stream:
    """Tasks for processes. A checkpoint has those that are in flight as calls, to be made again."""

    def __init__(self, parallel: Any, tasks: Iterator[Any]) -> None:
        self.parallel = parallel
        self.tasks = tasks
        self.taken = 0
        self.unfinished: dict[int, Any] = {}
        self.results: dict[int, Any] = {}
        self.output: Iterator[Any] | None = None
        self.is_taking = False

    def __getstate__(self) -> dict[str, Any]:
        if self.is_taking:
            raise UnsaveableError("holds a `Parallel` that is making its next task")
        return {**vars(self), "output": None}

    def _numbered_tasks(self) -> Iterator[Any]:
        """Run by joblib's own thread, whenever a worker is about to be free."""
        for number, task in list(self.unfinished.items()):
            yield numbered, (number, *task), {}
        while (task := self._take()) is not None:
            yield numbered, (self.taken - 1, *task), {}

    def _take(self) -> Any:
        while True:
            self.is_taking = True
            try:
                if not gate.is_frozen:
                    if (task := next(self.tasks, None)) is not None:
                        self.unfinished[self.taken] = task
                        self.taken += 1
                    return task
            finally:
                self.is_taking = False
            time.sleep(0.005)

    def has_gathered_one(self) -> bool:
        """Wait for the next task to end, whichever that is. False if all have."""
        parallel = self.parallel
        _streaming.add(id(parallel))
        parallel.return_ordered = False
        if self.output is None:
            self.output = _as_a_generator(parallel, self._numbered_tasks())
        for number, result in self.output:
            self.results[number] = result
            del self.unfinished[number]
            return True
        return False


@saveable
def _streamed(parallel: Any, tasks: Any) -> list[Any]:
    stream = _Stream(parallel, iter(tasks))
    try:
        while stream.has_gathered_one():
            pass
    finally:
        parallel.return_ordered = True
        _streaming.discard(id(parallel))
    return [stream.results[number] for number in sorted(stream.results)]


def _wave(parallel: Any, tasks: Iterator[Any], results: list[Any]) -> bool:
    """Run tasks until a checkpoint is due, and wait for them all. False if there are none left."""
    job, shortest = (
        attempt.of_this_process(),
        _SHORTEST_WAVE * joblib.effective_n_jobs(parallel.n_jobs),
    )
    is_cut_short = False

    def some() -> Iterator[Any]:
        nonlocal is_cut_short
        for count, task in enumerate(tasks, 1):
            yield task
            if job and job.step >= job.alarm and (count >= shortest or job.notice):
                is_cut_short = True
                return

    results += _call(parallel, some())
    return is_cut_short


@saveable
def _in_waves(parallel: Any, tasks: Any) -> list[Any]:
    """A thread's task may have changed shared objects half way, so none can be in flight."""
    results: list[Any] = []
    tasks = iter(tasks)
    while _wave(parallel, tasks, results):
        pass
    return results


@reduces(joblib.Parallel)
def _parallel(packer: Packer, parallel: Any) -> Any:
    """Save it as it is between two calls, with no workers."""
    if type(parallel._backend) is SequentialBackend:
        return None
    if parallel._running and id(parallel) not in _streaming:
        raise UnsaveableError("holds a `Parallel` whose tasks are running")
    backend = copy.copy(parallel._backend)
    vars(backend).update(_workers=None, _pool=None, parallel=None)
    idle = {
        **dict.fromkeys(("_running", "_managed_backend", "_calling", "_iterating"), False),
        **dict.fromkeys(("_call_ref", "_reducer_callback", "_original_iterator", "_pickle_cache")),
        "_backend": backend,
        "_jobs": collections.deque(),
        "_jobs_set": set(),
        "_pending_outputs": [],
        "_ready_batches": queue.Queue(),
    }
    return by_attributes(parallel, {**vars(parallel), **idle})


def install() -> None:
    """Take over the calls that return a list, in the job's main thread."""

    @functools.wraps(_call)
    def call(parallel: Any, iterable: Any) -> Any:
        is_main = (
            attempt.of_this_process() and threading.current_thread() is threading.main_thread()
        )
        kind = type(parallel._backend)
        if not is_main or parallel.return_generator or parallel.timeout or parallel._running:
            return _call(parallel, iterable)
        if kind is SequentialBackend or (
            kind in (LokyBackend, ThreadingBackend) and parallel.n_jobs == 1
        ):
            return _in_turn(parallel, iterable)
        if kind is LokyBackend:
            return _streamed(parallel, iterable)
        if kind is ThreadingBackend:
            return _in_waves(parallel, iterable)
        return _call(parallel, iterable)

    joblib.Parallel.__call__ = call
